"""The state of DeepSpeed's engines.

Its own state dicts hold pickled objects, and those of ZeRO are meant to be loaded from the files of
all ranks. But each of its optimizers is a PyTorch optimizer over master weights, with a loss scale.
So this keeps those, as each rank has them."""

from __future__ import annotations

from operator import attrgetter
from typing import TYPE_CHECKING, Any, Callable

import torch

from longboat._state_decoder import Misfit, kind_of, misfit
from longboat._state_encoder import AS_IT_IS
from longboat._state_native import ANY_RANK, BACKGROUND, FINITE, REPLICATED, InvalidState
from longboat._state_tensors import Node, overrides, unstorable
from longboat._state_torch_optimizers import Optimizers, parameters_of, unwrapped
from longboat._state_torch_tensors import addresses, is_a

if TYPE_CHECKING:
    from longboat._state_decoder import Decoder, Later
    from longboat._state_encoder import Encoder

_COUNTERS = (
    "global_steps",
    "global_samples",
    "skipped_steps",
    "micro_steps",
    "_is_gradient_accumulation_boundary",
)
_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# The optimizers whose whole state is known, and where each has its master weights.
_MASTERS: dict[str, Callable[[Any], list[Any]]] = {
    **dict.fromkeys(
        ("FP16_Optimizer", "FP16_UnfusedOptimizer", "BF16_Optimizer", "DeepSpeedZeroOptimizer"),
        lambda each: parameters_of(each.optimizer),
    ),
    "DeepSpeedZeroOptimizer_Stage3": attrgetter("fp32_partitioned_groups_flat"),
}


def is_engine(value: Any) -> bool:
    return is_a(value, "DeepSpeedEngine")


def is_optimizer(value: Any) -> bool:
    return is_a(unwrapped(value), "DeepSpeedOptimizer")


def _unknown_feature(engine: Any) -> str | None:
    """One that has more state than is kept here."""
    optimizer = engine.optimizer
    features = {
        "pipeline parallelism": is_a(engine, "PipelineEngine"),
        type(optimizer).__name__: is_optimizer(optimizer)
        and type(optimizer).__name__ not in _MASTERS,
        "Muon": "Muon" in type(getattr(optimizer, "optimizer", None)).__name__
        or engine.optimizer_name() == "muon",
        "offloading to NVMe": getattr(optimizer, "swap_optimizer", False)
        or getattr(optimizer, "params_in_nvme_and_cpu", False),
        "partial offloading": hasattr(optimizer, "backup_optimizer"),
        "extra state under ZeRO-3": _is_sharded(engine)
        and any(overrides(x, torch.nn.Module, "get_extra_state") for x in engine.module.modules()),
        "curriculum learning": engine.curriculum_learning_enabled(),
        "random layerwise token dropping": engine.random_ltd_enabled(),
    }
    return next((name for name, is_used in features.items() if is_used), None)


def _is_between_updates(engine: Any) -> bool:
    if getattr(engine, "_unmanaged_backward_count", 0):
        return False
    if engine._is_gradient_accumulation_boundary is not None:  # the script decides, as accelerate
        return bool(engine._is_gradient_accumulation_boundary)
    is_managed = getattr(engine, "managed_gradient_accumulation", lambda: True)()
    return not is_managed or engine.micro_steps % engine.gradient_accumulation_steps() == 0


def _is_sharded(engine: Any) -> bool:
    return bool(engine.zero_optimization_partition_weights())


def _shards(module: Any) -> dict[str, Any]:
    """Under ZeRO-3 a parameter has its values only while it is used."""
    return {name: getattr(each, "ds_tensor", each) for name, each in module.named_parameters()}


def _buffers(module: Any) -> dict[str, Any]:
    return {
        f"{prefix}.{name}": each
        for prefix, owner in module.named_modules()
        for name, each in owner._buffers.items()
        if each is not None and name not in owner._non_persistent_buffers_set
    }


def _scaler(optimizer: Any) -> Any:
    """What has the loss scale as its attributes."""
    return getattr(optimizer, "loss_scaler", getattr(optimizer, "loss_scale_config", optimizer))


def _attributes(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: vars(owner)[name] for name in names if name in vars(owner)}


def _others(engine: Any) -> dict[str, Any]:
    """The parts that a State can keep as they are, by what they add to the engine's path. The
    module adds nothing, so that an export has the model's own keys."""
    optimizer = engine.optimizer
    scaler = getattr(optimizer, "torch_autocast_gradscaler", None)
    return {
        "": None if _is_sharded(engine) else engine.module,
        ".optimizer": optimizer if is_a(optimizer, "Optimizer") else None,
        ".scheduler": engine.lr_scheduler,
        ".scaler": scaler or getattr(engine, "torch_autocast_z0_gradscaler", None),
    }


class Engines:
    def __init__(self, optimizers: Optimizers) -> None:
        self.optimizers = optimizers
        self.by_path: dict[str, Any] = {}
        self.given_optimizers: dict[str, Any] = {}  # beside their engines, which keep them

    def check_optimizers(self) -> None:
        for path, optimizer in self.given_optimizers.items():
            if not any(each.optimizer is optimizer for each in self.by_path.values()):
                raise unstorable(path, "DeepSpeed's optimizer", "give the State its engine")

    def _flags(self) -> int:
        return FINITE | (BACKGROUND if self.optimizers.has_stepped else 0)

    def _trained(self, engine: Any) -> list[Any]:
        return [each for each in engine.module.parameters() if each.requires_grad]

    def owned(self) -> list[tuple[int, list[int]]]:
        """The flags and the addresses of the weights that each one updates."""
        whole = [each for each in self.by_path.values() if not _is_sharded(each)]
        return [
            (
                self._flags() | (0 if each.mpu or each.has_moe_layers else REPLICATED),
                addresses(self._trained(each)),
            )
            for each in whole
        ]

    def end_step(self) -> set[int]:
        """The ids of the parameters whose gradients have been used."""
        for path, engine in self.by_path.items():
            if not _is_between_updates(engine):
                raise InvalidState(
                    f"`{path}` is accumulating gradients, which DeepSpeed does not show; call "
                    "commit() only after an update, as under `if engine.micro_steps % "
                    "engine.gradient_accumulation_steps() == 0` or `if accelerator.sync_gradients`"
                )
        return {id(x) for each in self.by_path.values() for x in self._trained(each)}

    def encode(self, encoder: Encoder, engine: Any, path: str) -> Node:
        if not is_engine(engine):
            self.given_optimizers[path] = unwrapped(engine)
            return AS_IT_IS
        if feature := _unknown_feature(engine):
            raise unstorable(path, f"a DeepSpeed engine with {feature}", "use its own checkpoints")
        self.by_path[path] = engine
        with encoder.setting("skips_code", True):
            others = {k: encoder.encode(v, path + k) for k, v in _others(engine).items()}
        node = {"others": others, "counters": _attributes(engine, _COUNTERS)}
        if _is_sharded(engine):
            node["shards"] = encoder.encode(_shards(engine.module), f"{path}.shards", self._flags())
            node["buffers"] = encoder.encode(_buffers(engine.module), f"{path}.buffers", ANY_RANK)
        if is_optimizer(engine.optimizer):
            node["zero"] = self._encode_optimizer(encoder, engine.optimizer, f"{path}.optimizer")
        return {"is": "torch", "engine": node}

    def _encode_optimizer(self, encoder: Encoder, optimizer: Any, path: str) -> Node:
        base, masters = optimizer.optimizer, _MASTERS[type(optimizer).__name__](optimizer)
        options = [{k: v for k, v in x.items() if k != "params"} for x in base.param_groups]
        states = [base.state.get(each, {}) for each in masters]
        with encoder.setting("must_fit", False):
            return {
                "kind": _describe(optimizer),
                "sizes": [each.numel() for each in masters],
                "masters": encoder.encode(masters, f"{path}.masters", self._flags()),
                "states": encoder.encode(states, f"{path}.state", self._flags()),
                "groups": encoder.encode(options, f"{path}.param_groups"),
                "scale": encoder.encode(_attributes(_scaler(optimizer), _SCALE), path),
            }

    def decode(self, decoder: Decoder, node: Node, engine: Any, path: str) -> Later:
        if not is_engine(engine):
            raise misfit(path, "a DeepSpeed engine", kind_of(engine))
        saved_kind = node.get("zero", {}).get("kind")
        kind = _describe(engine.optimizer) if is_optimizer(engine.optimizer) else None
        if saved_kind != kind:
            raise misfit(f"{path}.optimizer", saved_kind or "a plain one", kind or "a plain one")
        others = _others(engine)
        parts = [decoder.decode(v, others[k], path + k) for k, v in node["others"].items()]
        if kind:
            parts.append(self._decode_optimizer(decoder, node["zero"], engine.optimizer, path))
        if "shards" in node:
            parts.append(decoder.decode(node["shards"], _shards(engine.module), path))
            parts.append(decoder.decode(node["buffers"], _buffers(engine.module), path))

        def finish() -> Any:
            for part in parts:
                part()
            vars(engine).update(node["counters"])
            if "shards" in node and kind:  # small parameters stay gathered, with their old values
                engine.optimizer.checkpoint_event_prologue()
                engine.optimizer.checkpoint_event_epilogue()
            return engine

        return finish

    def _decode_optimizer(self, decoder: Decoder, node: Node, optimizer: Any, path: str) -> Later:
        base, masters = optimizer.optimizer, _MASTERS[type(optimizer).__name__](optimizer)
        if decoder.has_other_world_size and is_a(optimizer, "ZeROOptimizer"):
            raise Misfit(f"{path} shares its optimizer out by ZeRO, and the world size has changed")
        if (sizes := [each.numel() for each in masters]) != node["sizes"]:
            raise misfit(f"{path}.optimizer", f"of sizes {node['sizes']}", f"of sizes {sizes}")
        weights = decoder.decode(node["masters"], list(masters), path)
        options = decoder.decode(node["groups"], None, path)
        scale = decoder.decode(node["scale"], None, path)
        states = []
        for master, tree in zip(masters, node["states"]):
            with decoder.making_new(master):
                states.append(decoder.decode(tree, None, path))

        def finish() -> None:
            weights()
            for group, saved in zip(base.param_groups, options()):
                group.update(saved)
            for master, state in zip(masters, states):
                base.state[master] = state()
            vars(_scaler(optimizer)).update(scale())

        return finish


def _describe(optimizer: Any) -> str:
    return f"a {type(optimizer).__name__} over {type(optimizer.optimizer).__name__}"
