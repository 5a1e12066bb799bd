"""PyTorch's modules and optimizers, and the gradients that a step leaves."""

from __future__ import annotations

import collections
import functools
import weakref
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Callable, Iterable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from longboat._state_ddp import Replicas
from longboat._state_decoder import Misfit, kind_of, misfit
from longboat._state_native import ANY_RANK, BACKGROUND, FINITE, MODEL, REPLICATED
from longboat._state_tensors import (
    Arena,
    Encoded,
    Node,
    are_same,
    data_ptr,
    each_once,
    overrides,
    unstorable,
)
from longboat._state_torch_tensors import TorchTensors, local

if TYPE_CHECKING:
    from longboat._state_decoder import Decoder, Later
    from longboat._state_encoder import Encoder

# The attributes in which they hold the module that they wrap.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
}
_FIRST_VERSION = {"version": 1}

_grad = attrgetter("grad")


def _is_a(value: Any, name: str) -> bool:
    """For classes that are slow to import."""
    return any(each.__name__ == name for each in type(value).__mro__)


@functools.lru_cache(maxsize=1024)
def _wrapped_in(kind: type) -> str | None:
    return next((_WRAPPERS[x.__name__] for x in kind.__mro__ if x.__name__ in _WRAPPERS), None)


def _bare(module: Any) -> Any:
    while attribute := _wrapped_in(type(module)):
        module = getattr(module, attribute)
    return module


def _renamer(module: Any) -> Callable[[str], str]:
    """Takes the inner wrappers out of a state dict's keys."""
    prefixes = [
        (f"{name}.{attribute}.", f"{name}.")
        for name, inner in module.named_modules(remove_duplicate=False)
        if (attribute := _wrapped_in(type(inner)))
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
    if _overrides_saving(type(module)) or "state_dict" in vars(module):
        return True
    hooks = getattr(module, "_state_dict_pre_hooks", {}).values()
    return not all(getattr(hook, "__module__", "").startswith("torch.") for hook in hooks)


def _has_loading_code(module: Any) -> bool:
    """PyTorch's own only converts older state dicts."""
    inner = list(module.modules())
    if any(x._load_state_dict_pre_hooks or x._load_state_dict_post_hooks for x in inner):
        return True
    kinds = set(map(type, inner))
    methods = [x for kind in kinds for x in (kind.load_state_dict, kind._load_from_state_dict)]
    return not all(each.__module__.startswith("torch.nn.") for each in methods)


def _state_dict(module: Any) -> Any:
    is_plain = not overrides(module, torch.nn.Module, "state_dict")
    state = module.state_dict(keep_vars=True) if is_plain else module.state_dict()
    for key in [key for key, value in state.items() if torch.nn.parameter.is_lazy(value)]:
        del state[key]
    return state


def _parameters(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _addresses(tensors: Iterable[Any]) -> list[int]:
    return list(map(data_ptr, map(local, tensors)))


class _Probe:
    """One parameter of a step, which tells whether a backward pass has followed that step."""

    def __init__(self, parameters: list[Any]) -> None:
        used = (each for each in reversed(parameters) if each.grad is not None)
        self.parameter: Any = next((each for each in used if local(each).numel()), None)
        if self.parameter is not None:
            self.gradient = weakref.ref(self.parameter.grad)
            self.version = self.parameter.grad._version

    def has_new_gradient(self) -> bool:
        if self.parameter is None:
            return True
        gradient = self.parameter.grad
        if gradient is None or gradient is not self.gradient():
            return gradient is not None
        # Setting it to zero is one change.
        return gradient._version > self.version + 1 and bool(local(gradient).any())


class Torch(TorchTensors):
    def __init__(self, before_step: Callable[[], None]) -> None:
        super().__init__()
        self.before_step = before_step
        self.optimizers: dict[str, Any] = {}
        self.modules: dict[str, Any] = {}
        self.replicas = Replicas(lambda: list(self.modules.values()))
        # Parameters by the path of what holds them, and then by name.
        self._held: dict[str, dict[str, Any]] = {}
        self._named: dict[str, Any] | None = None
        self._fsdp_parameters: dict[str, dict[str, Any]] = {}
        self._plain_states: dict[str, dict[str, Any]] = {}
        self._roles: dict[int, int] = {}
        self._roles_key: object = None
        self._has_stepped = False
        self._stepped: dict[Any, _Probe] = {}  # optimizers, since the last commit
        hook: Any = lambda optimizer, *_: self._on_step(optimizer)  # noqa: E731
        # All optimizers, since one that the state lacks, or a wrapped one, may change its weights.
        self._hook = register_optimizer_step_pre_hook(
            getattr(torch, "_disable_dynamo", _same)(hook)
        )

    def on_open(self) -> None:
        self.replicas.look()

    def on_first_commit(self) -> None:
        self.replicas.stop_looking()

    def close(self) -> None:
        self._hook.remove()
        self.replicas.stop_looking()

    def _on_step(self, optimizer: Any) -> None:
        self.before_step()
        self._has_stepped = True
        self._stepped[optimizer] = _Probe(_parameters(optimizer))

    def roles(self) -> dict[int, int]:
        owned = [_addresses(_parameters(each)) for each in self.optimizers.values()]
        key = owned, self._has_stepped, self.replicas.version
        if key != self._roles_key:
            self._roles_key = key
            self._roles = dict.fromkeys(_addresses(self.replicas.parameters()), REPLICATED)
            for optimizer, addresses in zip(self.optimizers.values(), owned):
                for address in addresses:
                    self._roles[address] = self._roles.get(address, 0) | self._flags_of(optimizer)
            self._roles.pop(0, None)
        return self._roles

    def _flags_of(self, optimizer: Any) -> int:
        # A step that a CUDA graph replays calls no hook.
        is_graph = any(group.get("capturable") for group in optimizer.param_groups)
        return FINITE | (BACKGROUND if self._has_stepped and not is_graph else 0)

    def _hold(self, path: str, parameters: dict[str, Any]) -> None:
        self._held[path] = parameters
        self._named = None

    def named_parameters(self) -> dict[str, Any]:
        if self._named is None:
            self._named = each_once(self._held, self.optimizers)
        return self._named

    def encode(self, encoder: Encoder, value: Any, path: str, flags: int | None) -> Node | None:
        if isinstance(value, torch.Tensor):
            if value.is_sparse:
                parts = [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
                return {"is": "torch", "sparse": encoder.encode(parts, path, flags)}
            self.check(value, path)
            return encoder.tensor(self, value, path, flags)
        if isinstance(value, torch.nn.Module):
            return self._encode_module(encoder, value, path)
        if isinstance(value, Optimizer):
            return self._encode_optimizer(encoder, _unwrapped(value), path)
        if isinstance(value, (torch.dtype, torch.device)):
            return {"is": "torch", type(value).__name__: str(value).split(".")[-1]}
        if _is_a(value, "LRScheduler") or _is_a(value, "_LRScheduler"):
            with encoder.setting("skips_code", True):  # its state dict has all its attributes
                return encoder.state_dict(value, path, flags)
        return None

    def decode(self, decoder: Decoder, node: Node, live: Any, path: str) -> Later:
        if "module" in node:
            return self._decode_module(decoder, node["module"], live, path)
        if "optimizer" in node:
            return self._decode_optimizer(decoder, node, live, path)
        if "sparse" in node:
            parts = decoder.decode(node["sparse"], None, path)
            return lambda: _sparse(*parts())
        value = torch.device(node["device"]) if "device" in node else getattr(torch, node["dtype"])
        return lambda: value

    def _encode_module(self, encoder: Encoder, outer: Any, path: str) -> Node:
        last = encoder.cache.get(path)
        if not (last and self.modules.get(path) is outer and last.holds()):
            self.modules[path] = outer
            last = encoder.cache[path] = self._encode_new_module(encoder, _bare(outer), path, last)
        encoder.groups.append(last.group)
        return {"is": "torch", "module": last}

    def _encode_new_module(self, encoder: Encoder, module: Any, path: str, last: Any) -> Encoded:
        inner = list(module.modules())
        if any(type(each).__name__ == "FullyShardedDataParallel" for each in inner):
            raise unstorable(path, "wrapped in FullyShardedDataParallel", "use fully_shard()")
        state, rename = _state_dict(module), _renamer(module)
        parameters = {f"{path}.{rename(key)}": each for key, each in module.named_parameters()}
        self._hold(path, parameters)
        self._fsdp_parameters[path] = _fsdp_parameters(inner, parameters)
        ready = [each for each in parameters.values() if not torch.nn.parameter.is_lazy(each)]
        by_address = dict(zip(_addresses(ready), ready))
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

    def _decode_module(self, decoder: Decoder, node: Node, outer: Any, path: str) -> Later:
        if not isinstance(outer, torch.nn.Module):
            raise misfit(path, "a module", kind_of(outer))
        module = _bare(outer)
        # The tensors that inspecting it found are its whole state, and nothing hooks their loading.
        known = self._plain_states.get(path, {}) if self.modules.get(path) is outer else {}
        is_plain = known.keys() == node["state"].keys() and all(
            map(self.is_writable, known.values())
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

    def _encode_optimizer(self, encoder: Encoder, optimizer: Any, path: str) -> Node:
        self.optimizers[path] = optimizer
        is_zero = _is_a(optimizer, "ZeroRedundancyOptimizer")
        parameters = _parameters(optimizer)
        held = self._held.get(path, {}).values()
        if not are_same(held, parameters):
            self._hold(path, {f"{path}.params.{i}": each for i, each in enumerate(parameters)})
            encoder.cache.pop(path, None)
        if not is_zero and _has_own_format(optimizer):
            with encoder.setting("must_fit", False):
                return encoder.state_dict(optimizer, path, FINITE)
        last = encoder.cache.get(path)
        # ZeRO has each parameter's state on one rank.
        state = optimizer.optim.state if is_zero else optimizer.state
        if not (last and last.dicts[0] is state and last.holds()):
            flags = self._flags_of(optimizer)
            with encoder.setting("must_fit", False):
                last = self._encode_state(encoder, state, parameters, path, flags, is_zero)
            encoder.cache[path] = last
        encoder.groups.append(last.group)
        options = [
            {
                **{k: v for k, v in group.items() if k != "param_names"},
                "params": len(group["params"]),
            }
            for group in optimizer.param_groups
        ]
        return {
            "is": "torch",
            "optimizer": type(optimizer).__name__,
            "groups": encoder.encode(options, f"{path}.param_groups"),
            "contents": last,
        }

    def _encode_state(
        self,
        encoder: Encoder,
        state: Any,
        parameters: list[Any],
        path: str,
        flags: int,
        is_per_rank: bool,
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

        dicts = [state, *state.values()]
        is_fixed = all(
            type(each) is dict and all(map(_is_dense_or_scalar, each.values()))
            for each in dicts[1:]
        )
        last = encoder.cache.get(path)
        tree, group = encoder.group(encode, last and last.group)
        return Encoded(tree, group, dicts, is_fixed, [], local)

    def _describe_parameters(self, parameters: list[Any]) -> list[list[Any]]:
        names = {id(each): name for name, each in self.named_parameters().items()}
        is_lazy = torch.nn.parameter.is_lazy
        return [[names[id(p)], None if is_lazy(p) else list(p.shape)] for p in parameters]

    def _decode_optimizer(self, decoder: Decoder, node: Node, outer: Any, path: str) -> Later:
        optimizer = _unwrapped(outer)
        if type(optimizer).__name__ != node["optimizer"]:
            raise misfit(path, f"a {node['optimizer']}", kind_of(optimizer))
        groups = optimizer.param_groups
        sizes = [len(group["params"]) for group in groups]
        saved_sizes = [group["items"]["params"] for group in node["groups"]]
        if sizes != saved_sizes:
            raise misfit(f"{path}.param_groups", f"of sizes {saved_sizes}", f"of sizes {sizes}")
        parameters = self._match_parameters(
            node["contents"]["params"], _parameters(optimizer), sizes, path
        )
        is_zero = _is_a(optimizer, "ZeroRedundancyOptimizer")
        if is_zero and decoder.has_other_world_size:
            raise Misfit(f"{path} is a ZeroRedundancyOptimizer, and the world size has changed")
        options = decoder.decode(node["groups"], [dict(group) for group in groups], path)
        values = {}
        for key, tree in node["contents"]["state"]:
            like = None if isinstance(key, list) else parameters[key]
            with decoder.making_new(like):
                value = decoder.decode(tree, None, f"{path}.state.{key}")
            values[decoder.decode(key[0], None, path)() if like is None else like] = value

        def finish() -> Any:
            # load_state_dict() would round the state to the parameters' type, and copy the groups.
            for group, saved in zip(groups, options()):
                group.update({key: value for key, value in saved.items() if key != "params"})
            state = optimizer.optim.state if is_zero else optimizer.state
            state.clear()
            state.update({key: value() for key, value in values.items()})
            if not is_zero and _has_own_loading(optimizer):
                optimizer.load_state_dict(optimizer.state_dict())
            return outer

        return finish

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

    def encode_step(self, encoder: Encoder) -> Node | None:
        # Gradients that an optimizer has used are dropped before the next backward pass.
        used = {
            id(parameter)
            for optimizer, probe in self._stepped.items()
            if not probe.has_new_gradient()
            for parameter in _parameters(optimizer)
        }
        self._stepped = {}
        gradients, zeros = {}, []
        named = self.named_parameters()
        for (name, parameter), gradient in zip(named.items(), map(_grad, named.values())):
            if gradient is not None and id(parameter) not in used:
                gradients[name] = encoder.encode(gradient, f"{name}.grad", ANY_RANK)
            elif gradient is not None and not gradient.is_sparse:
                zeros.append(name)  # an optimizer passes over None, but not over zeros
        unreduced = {
            name: encoder.encode(gradient, f"{name}.unreduced_grad", ANY_RANK)
            for some in self._fsdp_parameters.values()
            for name, each in some.items()
            if (gradient := _unreduced_gradient(each)) is not None
        }
        return {
            "gradients": gradients,
            "zeros": zeros,
            "unreduced": unreduced,
            "ddp": self.replicas.encode(named),
        }

    def decode_step(self, decoder: Decoder, node: Node) -> Later:
        named = self.named_parameters()
        fsdp = {
            name: each for some in self._fsdp_parameters.values() for name, each in some.items()
        }
        gradients, unreduced = {}, {}
        for name, tree in node["gradients"].items():
            if name not in named:
                raise misfit(name, "a parameter with a gradient", None)
            with decoder.making_new(named[name]):
                gradients[name] = decoder.decode(tree, None, name)
        for name, tree in node["unreduced"].items():
            if name not in fsdp:
                raise misfit(name, "under fully_shard(), with a gradient to reduce", "not")
            with decoder.making_new(local(named[name])):
                unreduced[name] = decoder.decode(tree, None, name)

        def finish() -> None:
            for name in named.keys() & node["zeros"]:
                if named[name].grad is None:
                    named[name].grad = self.zeros_like(named[name])
            for name, gradient in gradients.items():
                named[name].grad = gradient()
            for name, gradient in unreduced.items():
                fsdp[name].unsharded_accumulated_grad = gradient()
            self.replicas.restore(node["ddp"], named)
            self.arena = Arena()

        return finish


def _same(function: Any) -> Any:
    return function


def _is_alias(one: Any, other: Any) -> bool:
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)) or one.is_sparse:
        return False
    return bool(_addresses([one]) == _addresses([other]) and one.shape == other.shape)


def _sparse(indices: Any, values: Any, shape: list[int], is_coalesced: bool) -> Any:
    tensor = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
    return tensor._coalesced_(is_coalesced)


def _is_dense_or_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.is_sparse
    return value is None or isinstance(value, (int, float, str))


def _unwrapped(optimizer: Any) -> Any:
    while _is_a(optimizer, "AcceleratedOptimizer") or _is_a(optimizer, "LightningOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _has_own_format(optimizer: Any) -> bool:
    hooks = (f"_optimizer_state_dict_{when}_hooks" for when in ("pre", "post"))
    return overrides(optimizer, Optimizer, "state_dict") or any(map(vars(optimizer).get, hooks))


def _has_own_loading(optimizer: Any) -> bool:
    hooks = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
    is_own = overrides(optimizer, Optimizer, "load_state_dict")
    return is_own or any(map(vars(optimizer).get, hooks))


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
