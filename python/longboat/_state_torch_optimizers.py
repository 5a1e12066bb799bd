"""The state of PyTorch's optimizers, and the hook that comes before their steps."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Callable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from longboat._state_decoder import Misfit, kind_of, misfit
from longboat._state_native import BACKGROUND, FINITE, REPLICATED
from longboat._state_tensors import (
    Encoded,
    Node,
    overrides,
)
from longboat._state_torch_tensors import addresses, is_a, local

if TYPE_CHECKING:
    from longboat._state_decoder import Decoder, Later
    from longboat._state_encoder import Encoder
    from longboat._state_parameters import Parameters


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _same(function: Any) -> Any:
    return function


def _is_dense_or_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.is_sparse
    return value is None or isinstance(value, (int, float, str))


def unwrapped(optimizer: Any) -> Any:
    while is_a(optimizer, "AcceleratedOptimizer") or is_a(optimizer, "LightningOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _inner(optimizer: Any) -> dict[str, Any]:
    """Those that it leaves its steps to, as sharpness-aware minimization does."""
    return {name: x for name, x in vars(optimizer).items() if isinstance(x, Optimizer)}


def _has_own_format(optimizer: Any) -> bool:
    hooks = (f"_optimizer_state_dict_{when}_hooks" for when in ("pre", "post"))
    return overrides(optimizer, Optimizer, "state_dict") or any(map(vars(optimizer).get, hooks))


def _has_own_loading(optimizer: Any) -> bool:
    hooks = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
    is_own = overrides(optimizer, Optimizer, "load_state_dict")
    return is_own or any(map(vars(optimizer).get, hooks))


def has_scheduler(optimizer: Any) -> bool:
    """One of PyTorch's, which wrap step(). Others may compute the rate from the step alone."""
    return "step" in vars(optimizer) and any("initial_lr" in x for x in optimizer.param_groups)


def _settings(optimizer: Any) -> dict[str, str]:
    """The numbers that the script gave its constructor."""
    return {
        name: str(value)
        for name, value in getattr(optimizer, "defaults", {}).items()
        if isinstance(value[0] if isinstance(value, tuple) and value else value, (int, float))
    }


class _Probe:
    """One parameter of a step, which tells whether a backward pass has followed that step."""

    def __init__(self, parameters: list[Any]) -> None:
        used = (each for each in reversed(parameters) if each.grad is not None)
        self.parameter: Any = next((each for each in used if local(each).numel()), None)
        gradient: Any = getattr(self.parameter, "grad", None)
        self.gradient: Any = None if gradient is None else weakref.ref(gradient)
        self.version = getattr(gradient, "_version", 0)

    def has_new_gradient(self) -> bool:
        if self.parameter is None:
            return True
        gradient = self.parameter.grad
        if gradient is None or gradient is not self.gradient():
            return gradient is not None
        # Setting it to zero is one change.
        return gradient._version > self.version + 1 and bool(local(gradient).any())


class Optimizers:
    def __init__(self, parameters: Parameters, before_step: Callable[[], None]) -> None:
        self.parameters = parameters
        self.by_path: dict[str, Any] = {}
        self.has_stepped = False
        self._stepped: dict[Any, _Probe] = {}  # since the last commit
        self._first_group_counts: dict[str, int] = {}
        self._first_settings: dict[str, dict[str, str]] = {}  # of the first run
        self._extended: list[Any] = []  # those to which a restore has added groups

        def on_step(optimizer: Any, *_: object) -> None:
            before_step()
            self.has_stepped = True
            self._stop_ignoring_groups()
            self._stepped[optimizer] = _Probe(parameters_of(optimizer))

        # All optimizers, since one that the state lacks, or a wrapped one, may change its weights.
        self.hook = register_optimizer_step_pre_hook(
            getattr(torch, "_disable_dynamo", _same)(on_step)
        )

    def close(self) -> None:
        self.hook.remove()
        self._stop_ignoring_groups()

    def _add_groups(self, optimizer: Any, added: list[dict[str, Any]]) -> None:
        """The script may add them again, as at the start of the epoch that it resumes."""
        optimizer.param_groups.extend(added)
        known = [{id(each) for each in group["params"]} for group in added]

        def add_param_group(group: dict[str, Any]) -> None:
            given = group["params"]
            group["params"] = given = [given] if isinstance(given, torch.Tensor) else list(given)
            if {id(x[1] if isinstance(x, tuple) else x) for x in given} not in known:
                type(optimizer).add_param_group(optimizer, group)

        optimizer.add_param_group = add_param_group
        self._extended.append(optimizer)

    def _stop_ignoring_groups(self) -> None:
        while self._extended:
            vars(self._extended.pop()).pop("add_param_group", None)

    def owned(self) -> list[tuple[int, list[int]]]:
        """The flags and the addresses of each one's parameters."""
        return [(self._flags_of(x), addresses(parameters_of(x))) for x in self.by_path.values()]

    def _flags_of(self, optimizer: Any) -> int:
        # A step that a CUDA graph replays calls no hook.
        is_graph = any(group.get("capturable") for group in optimizer.param_groups)
        return FINITE | (BACKGROUND if self.has_stepped and not is_graph else 0)

    def end_step(self) -> set[int]:
        """The ids of the parameters whose gradients have been used."""
        stepped, self._stepped = self._stepped, {}
        done = [each for each, probe in stepped.items() if not probe.has_new_gradient()]
        return {id(parameter) for each in done for parameter in parameters_of(each)}

    def encode(self, encoder: Encoder, outer: Any, path: str) -> Node:
        optimizer = self.by_path[path] = unwrapped(outer)
        is_zero = is_a(optimizer, "ZeroRedundancyOptimizer")
        parameters = parameters_of(optimizer)
        if self.parameters.hold_for_optimizer(path, parameters):
            encoder.cache.pop(path, None)
        if not is_zero and _has_own_format(optimizer):
            with encoder.setting("must_fit", False):
                return encoder.state_dict(optimizer, path, FINITE)
        # ZeRO has each parameter's state on one rank.
        state = optimizer.optim.state if is_zero else optimizer.state

        def anew(last: Encoded | None) -> Encoded:
            flags = self._flags_of(optimizer)
            with encoder.setting("must_fit", False):
                return self._encode_state(encoder, state, parameters, path, flags, is_zero, last)

        is_same = path in encoder.cache and encoder.cache[path].dicts[0] is state
        contents = encoder.cached(path, is_same, anew)
        options = [
            {
                **{k: v for k, v in group.items() if k != "param_names"},
                "params": len(group["params"]),
            }
            for group in optimizer.param_groups
        ]
        if path not in self._first_settings:
            self._first_settings[path] = _settings(optimizer)
        return {
            "is": "torch",
            "settings": self._first_settings[path],
            "optimizer": type(optimizer).__name__,
            "groups": encoder.encode(options, f"{path}.param_groups"),
            "first_groups": self._first_group_counts.setdefault(path, len(options)),
            "contents": contents,
            "inner": encoder.encode({} if is_zero else _inner(optimizer), path),
        }

    def _encode_state(
        self,
        encoder: Encoder,
        state: Any,
        parameters: list[Any],
        path: str,
        flags: int,
        is_per_rank: bool,
        last: Encoded | None,
    ) -> Encoded:
        indices = {id(each): index for index, each in enumerate(parameters)}

        def encode() -> Node:
            items = []
            for key, value in state.items():
                is_parameter = isinstance(key, torch.Tensor)
                if is_parameter and id(key) not in indices:
                    continue
                role = encoder.roles.get(local(key).data_ptr(), 0) if is_parameter else 0
                name = indices[id(key)] if is_parameter else key
                own_flags = flags | (0 if is_per_rank else role & REPLICATED)
                tree = encoder.encode(value, f"{path}.state.{name}", own_flags)
                items.append([name if is_parameter else [encoder.encode(key, path)], tree])
            return {"params": self._describe_parameters(parameters), "state": items}

        dicts = [state, *(each for each in state.values() if isinstance(each, dict))]
        is_fixed = all(
            type(each) is dict and all(map(_is_dense_or_scalar, each.values()))
            for each in state.values()
        )
        tree, group = encoder.group(encode, last.group if last else None)
        return Encoded(tree, group, dicts, is_fixed, [], local)

    def _describe_parameters(self, parameters: list[Any]) -> list[list[Any]]:
        names = {id(each): name for name, each in self.parameters.named().items()}
        is_lazy = torch.nn.parameter.is_lazy
        return [[names[id(p)], None if is_lazy(p) else list(p.shape)] for p in parameters]

    def decode(self, decoder: Decoder, node: Node, outer: Any, path: str) -> Later:
        optimizer = unwrapped(outer)
        if type(optimizer).__name__ != node["optimizer"]:
            raise misfit(path, f"a {node['optimizer']}", kind_of(optimizer))
        groups = optimizer.param_groups
        is_zero = is_a(optimizer, "ZeroRedundancyOptimizer")
        saved_sizes = [group["items"]["params"] for group in node["groups"]]
        added = []
        if len(groups) == node.get("first_groups") and not is_zero:
            added = self._added_groups(groups, saved_sizes, node["contents"]["params"])
        groups = [*groups, *added]
        sizes = [len(group["params"]) for group in groups]
        if sizes != saved_sizes:
            raise misfit(f"{path}.param_groups", f"of sizes {saved_sizes}", f"of sizes {sizes}")
        parameters = [each for group in groups for each in group["params"]]
        parameters = self._match_parameters(node["contents"]["params"], parameters, sizes, path)
        if is_zero and decoder.has_other_world_size:
            raise Misfit(f"{path} is a ZeroRedundancyOptimizer, and the world size has changed")
        options = decoder.decode(node["groups"], [dict(group) for group in groups], path)
        inner = decoder.decode(node["inner"], _inner(optimizer), path)
        values = {}
        for key, tree in node["contents"]["state"]:
            like = None if isinstance(key, list) else parameters[key]
            with decoder.making_new(like):
                value = decoder.decode(tree, None, f"{path}.state.{key}")
            values[decoder.decode(key[0], None, path)() if like is None else like] = value

        settings = _settings(optimizer)
        first_settings = node.get("settings", settings)
        decoder.overridden += [
            f"{path}'s {name} is {value} in the script, but was {first_settings[name]}"
            for name, value in settings.items()
            if first_settings.get(name, value) != value
        ]

        def finish() -> Any:
            self._first_settings[path] = first_settings
            # load_state_dict() would round the state to the parameters' type, and copy the groups.
            for group, saved in zip(groups, options()):
                group.update({key: value for key, value in saved.items() if key != "params"})
            if added:
                self._add_groups(optimizer, added)
            state = optimizer.optim.state if is_zero else optimizer.state
            inner()
            state.clear()
            state.update({key: value() for key, value in values.items()})
            if not is_zero and _has_own_loading(optimizer):
                optimizer.load_state_dict(optimizer.state_dict())
            return outer

        return finish

    def _added_groups(
        self, groups: list[Any], sizes: list[int], saved: list[list[Any]]
    ) -> list[dict[str, Any]]:
        """Those that the saved run added, with the parameters that the state's modules have."""
        named, added = self.parameters.named(), []
        for index in range(len(groups), len(sizes)):
            some = saved[sum(sizes[:index]) :][: sizes[index]]
            names = [name for name, _ in some if name in named]
            added.append({"params": [named[name] for name in names]})
            if "param_names" in groups[0]:
                added[-1]["param_names"] = [name.partition(".")[2] for name in names]
        return added

    def _match_parameters(
        self, saved: list[list[Any]], parameters: list[Any], sizes: list[int], path: str
    ) -> list[Any]:
        """In the saved order. A script that takes them from a set has another in each start."""
        live = self._describe_parameters(parameters)
        group_of = [index for index, size in enumerate(sizes) for _ in range(size)]
        places = {name: index for index, (name, _) in enumerate(live)}
        matched = []
        for index, (name, shape) in enumerate(saved):
            place = places.get(name, index)
            is_named = not any(each.startswith(f"{path}.") for each in (name, live[place][0]))
            if group_of[place] != group_of[index] or (is_named and live[place][0] != name):
                raise Misfit(f"{name} is in group {group_of[index]} of {path} only there")
            if not is_named and live[place][1] not in (shape, None):
                raise misfit(name, f"of shape {shape}", f"of shape {live[place][1]}")
            matched.append(parameters[place])
        return matched
