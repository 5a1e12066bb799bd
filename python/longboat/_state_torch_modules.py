"""The state of PyTorch's modules."""

from __future__ import annotations

import collections
import functools
from itertools import chain
from typing import TYPE_CHECKING, Any, Callable

import torch

from longboat._state_decoder import Misfit, kind_of, misfit
from longboat._state_native import ANY_RANK, BACKGROUND, FINITE, MODEL
from longboat._state_tensors import (
    Encoded,
    Node,
    overrides,
    unstorable,
)
from longboat._state_torch_tensors import TorchTensors, addresses, local

if TYPE_CHECKING:
    from longboat._state_decoder import Decoder, Later
    from longboat._state_encoder import Encoder
    from longboat._state_parameters import Parameters

# The attributes in which they hold the module that they wrap.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
}
_FIRST_VERSION = {"version": 1}


@functools.lru_cache(maxsize=1024)
def _wrapped_in(kind: Any) -> str | None:
    return next((_WRAPPERS[x.__name__] for x in kind.__mro__ if x.__name__ in _WRAPPERS), None)


def _bare(module: Any) -> Any:
    while attribute := _wrapped_in(module.__class__):
        module = getattr(module, attribute)
    return module


def _renamer(module: Any) -> Callable[[str], str]:
    """Takes the inner wrappers out of a state dict's keys."""
    prefixes = [
        (f"{name}.{attribute}.", f"{name}.")
        for name, inner in module.named_modules(remove_duplicate=False)
        if (attribute := _wrapped_in(inner.__class__))
    ][::-1]

    def rename(key: str) -> str:
        for old, new in prefixes:
            if key.startswith(old):
                key = new + key[len(old) :]
        return key

    return rename


@functools.lru_cache(maxsize=1024)
def _overrides_saving(kind: type) -> bool:
    names = ("state_dict", "_save_to_state_dict", "get_extra_state")
    return any(getattr(kind, name) is not getattr(torch.nn.Module, name) for name in names)


def _has_computed_state(module: Any) -> bool:
    if _overrides_saving(module.__class__) or "state_dict" in vars(module):
        return True
    hooks = getattr(module, "_state_dict_pre_hooks", {}).values()
    return not all(getattr(hook, "__module__", "").startswith("torch.") for hook in hooks)


def _has_loading_code(module: Any) -> bool:
    """PyTorch's own only converts older state dicts."""
    inner = list(module.modules())
    if any(x._load_state_dict_pre_hooks or x._load_state_dict_post_hooks for x in inner):
        return True
    kinds = {each.__class__ for each in inner}
    methods = [x for kind in kinds for x in (kind.load_state_dict, kind._load_from_state_dict)]
    return not all(each.__module__.startswith("torch.nn.") for each in methods)


def _state_dict(module: Any) -> Any:
    is_plain = not overrides(module, torch.nn.Module, "state_dict")
    state = module.state_dict(keep_vars=True) if is_plain else module.state_dict()
    for key in [key for key, value in state.items() if torch.nn.parameter.is_lazy(value)]:
        del state[key]
    return state


def _is_alias(one: Any, other: Any) -> bool:
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)) or one.is_sparse:
        return False
    return bool(addresses([one]) == addresses([other]) and one.shape == other.shape)


def _register_late_buffer(module: Any, key: str, value: Any) -> None:
    """One that is None, or not there, until a step has set it."""
    prefix, _, name = key.rpartition(".")
    try:
        owner = module.get_submodule(prefix)
    except AttributeError:
        return
    is_free = name not in owner._parameters and getattr(owner, name, None) is None
    if is_free and isinstance(value, torch.Tensor) and name != "_extra_state":
        vars(owner).pop(name, None)
        owner.register_buffer(name, value)


def _fsdp_parameters(modules: list[Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """FSDP2's records of these parameters, by name."""
    names = {id(each): name for name, each in parameters.items()}
    states = [each._get_fsdp_state() for each in modules if hasattr(type(each), "_get_fsdp_state")]
    return {
        names[id(each.sharded_param)]: each
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for each in (group.fsdp_params if group else ())
        if id(each.sharded_param) in names
    }


def _unreduced_gradient(record: Any) -> Any:
    """What FSDP2 has added up while set_requires_gradient_sync() was off."""
    total = record.unsharded_accumulated_grad
    latest = getattr(getattr(record, "_unsharded_param", None), "grad", None)
    return latest if total is None else total if latest is None else total + latest


class Modules:
    def __init__(self, tensors: TorchTensors, parameters: Parameters) -> None:
        self.tensors, self.parameters = tensors, parameters
        self.by_path: dict[str, Any] = {}
        self._fsdp_parameters: dict[str, dict[str, Any]] = {}
        self._plain_states: dict[str, dict[str, Any]] = {}

    def encode(self, encoder: Encoder, outer: Any, path: str) -> Node:
        is_same, self.by_path[path] = self.by_path.get(path) is outer, outer
        anew = functools.partial(self._encode_anew, encoder, _bare(outer), path)
        return {"is": "torch", "module": encoder.cached(path, is_same, anew)}

    def _encode_anew(self, encoder: Encoder, module: Any, path: str, last: Any) -> Encoded:
        inner = list(module.modules())
        if any(type(each).__name__ == "FullyShardedDataParallel" for each in inner):
            raise unstorable(path, "wrapped in FullyShardedDataParallel", "use fully_shard()")
        if any(hasattr(each, "ds_tensor") for each in module.parameters()):
            raise unstorable(path, "shared out by ZeRO-3", "give the State its DeepSpeed engine")
        state, rename = _state_dict(module), _renamer(module)
        parameters = {f"{path}.{rename(key)}": each for key, each in module.named_parameters()}
        self.parameters.hold(path, parameters)
        self._fsdp_parameters[path] = _fsdp_parameters(inner, parameters)
        ready = [each for each in parameters.values() if not torch.nn.parameter.is_lazy(each)]
        by_address = dict(zip(addresses(ready), ready))
        is_trained = any(encoder.roles.get(address, 0) & BACKGROUND for address in by_address)

        def flags_of(value: Any) -> int | None:
            if not isinstance(value, torch.Tensor) or value.is_sparse:
                return None
            parameter = by_address.get(local(value).data_ptr())
            if parameter is None:
                return MODEL | ANY_RANK
            if parameter.requires_grad:
                return MODEL | FINITE
            # It may be a moving average. Only on the CPU is a write through `.data` noticed.
            return MODEL | (BACKGROUND if is_trained and parameter.is_cpu else 0)

        names = {rename(key): value for key, value in state.items()}

        def encode() -> Node:
            nodes = {k: encoder.encode(v, f"{path}.{k}", flags_of(v)) for k, v in names.items()}
            versions = {
                rename(f"{key}."): encoder.encode(dict(value), f"{path}._metadata")
                for key, value in getattr(state, "_metadata", {}).items()
                if value != _FIRST_VERSION
            }
            return {"state": nodes, "metadata": versions}

        dicts = [
            part for each in inner for part in (each._parameters, each._buffers, each._modules)
        ]
        own = {id(value) for part in dicts for value in part.values()}
        is_fixed = len(ready) == len(parameters) and not any(map(_has_computed_state, inner))
        is_fixed = is_fixed and all(id(v) in own and not v.is_sparse for v in state.values())
        tree, group = encoder.group(encode, last and last.group)
        self._plain_states[path] = names if is_fixed else {}
        return Encoded(tree, group, dicts, is_fixed, ready, local)

    def decode(self, decoder: Decoder, node: Node, outer: Any, path: str) -> Later:
        if not isinstance(outer, torch.nn.Module):
            raise misfit(path, "a module", kind_of(outer))
        module = _bare(outer)
        # The tensors that inspecting it found are its whole state, and nothing hooks their loading.
        known = self._plain_states.get(path, {}) if self.by_path.get(path) is outer else {}
        is_plain = known.keys() == node["state"].keys() and all(
            map(self.tensors.is_writable, known.values())
        )
        if known and is_plain and decoder.in_place and not _has_loading_code(module):
            tensors = decoder.decode({"is": "dict", "items": node["state"]}, dict(known), path)
            return lambda: (tensors(), outer)[1]
        live, rename = _state_dict(module), _renamer(module)
        keys = {rename(key): key for key in live}
        own = {
            f"{prefix}.{name}".lstrip("."): tensor
            for prefix, each in module.named_modules(remove_duplicate=False)
            for name, tensor in chain(each._parameters.items(), each._buffers.items())
        }
        values = {}
        for name, saved in node["state"].items():
            key = keys.get(name, name)
            if _is_alias(live.get(key), own.get(key)):
                values[key] = decoder.decode(saved, own[key], f"{path}.{name}")
            else:
                with decoder.making_new(like=next(module.parameters(), None)):
                    values[key] = decoder.decode(saved, live.get(key), f"{path}.{name}")

        def finish() -> Any:
            state: Any = collections.OrderedDict((key, value()) for key, value in values.items())
            state._metadata = {
                key: decoder.decode(saved, None, path)() if saved else dict(_FIRST_VERSION)
                for key in getattr(live, "_metadata", ())
                for saved in [node["metadata"].get(rename(f"{key}."))]
            }
            for key in state.keys() - live.keys():
                _register_late_buffer(module, key, state[key])
            # Most tensors are in place by now, and PyTorch copies none of them onto itself.
            try:
                module.load_state_dict(state)
            except RuntimeError as error:
                raise Misfit(f"{path} cannot load it: {error}") from error
            return outer

        return finish

    def _fsdp_records(self) -> dict[str, Any]:
        return {name: x for some in self._fsdp_parameters.values() for name, x in some.items()}

    def encode_unreduced(self, encoder: Encoder) -> Node:
        return {
            name: encoder.encode(gradient, f"{name}.unreduced_grad", ANY_RANK)
            for name, record in self._fsdp_records().items()
            if (gradient := _unreduced_gradient(record)) is not None
        }

    def decode_unreduced(self, decoder: Decoder, node: Node) -> Later:
        records, gradients = self._fsdp_records(), {}
        for name, tree in node.items():
            if name not in records:
                raise misfit(name, "under fully_shard(), with a gradient to reduce", "not")
            with decoder.making_new(local(records[name].sharded_param)):
                gradients[name] = decoder.decode(tree, None, name)

        def finish() -> None:
            for name, gradient in gradients.items():
                records[name].unsharded_accumulated_grad = gradient()

        return finish
