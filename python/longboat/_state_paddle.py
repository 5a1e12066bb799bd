"""Paddle's tensors, layers and optimizers in dynamic mode."""

from __future__ import annotations

import ctypes
import functools
import gc
import types
from typing import TYPE_CHECKING, Any, Callable, Hashable

import paddle

from longboat._state_decoder import kind_of, misfit
from longboat._state_native import ANY_RANK, BACKGROUND, FINITE, MODEL, REPLICATED, Layout
from longboat._state_parameters import Access, Parameters
from longboat._state_tensors import (
    DTYPE_NAMES,
    DTYPES,
    Encoded,
    Entry,
    Framework,
    Node,
    are_same,
    overrides,
    unstorable,
)

if TYPE_CHECKING:
    from longboat._state_decoder import Decoder, Later
    from longboat._state_encoder import Encoder

Optimizer = paddle.optimizer.Optimizer
Parameter = paddle.base.framework.EagerParamBase
# step() and minimize() both call the last, also when the script has taken them before the State.
_STEP_METHODS = ("step", "minimize", "_apply_optimize")


def _dtype_name(tensor: Any) -> str:
    name = str(tensor.dtype).split(".")[-1].lower()
    return {"fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16"}.get(
        name, name
    )


def _address(tensor: Any) -> int:
    return int(tensor.data_ptr()) if tensor._is_initialized() else 0


def _trained_addresses(parameters: list[Any]) -> list[int]:
    return [_address(each) for each in parameters if not each.stop_gradient]


def _bare(layer: Any) -> Any:
    while isinstance(layer, paddle.DataParallel):
        layer = layer._layers
    return layer


def _unwrapped(optimizer: Any) -> Any:
    """Fleet's wrapper for data parallelism has no state of its own."""
    while type(optimizer).__name__ == "HybridParallelOptimizer":
        optimizer = optimizer._inner_opt
    return optimizer


def _parameters(optimizer: Any) -> list[Any]:
    given = getattr(optimizer, "_param_groups", None) or optimizer._parameter_list or ()
    return [p for each in given for p in (each["params"] if isinstance(each, dict) else [each])]


def _group_sizes(optimizer: Any) -> list[int]:
    groups = [each for each in optimizer._param_groups or () if isinstance(each, dict)]
    return [len(each["params"]) for each in groups] or [len(_parameters(optimizer))]


def _gradient(parameter: Any) -> Any:
    gradient = parameter._grad_ivar()
    return gradient if gradient is not None and gradient._is_initialized() else None


def _last_gradient(optimizer: Any) -> bytes:
    """The start of one gradient, which tells whether a backward pass has followed a step."""
    for parameter in reversed(_parameters(optimizer)):
        if (gradient := _gradient(parameter)) is not None and gradient.is_dense():
            return bytes(gradient.flatten()[:64].numpy().tobytes())
    return b""


class Paddle(Framework):
    name = "paddle"
    tensor_type = paddle.Tensor

    def __init__(self, before_step: Callable[[], None]) -> None:
        self.before_step = before_step
        self.optimizers: dict[str, Any] = {}
        self.layers: dict[str, Any] = {}
        access = Access(
            gradient=_gradient,
            set_gradient=lambda parameter, gradient: parameter._copy_gradient_from(gradient),
            zeros_like=paddle.zeros_like,
            is_dense=lambda tensor: tensor.is_dense(),
            flag="stop_gradient",
        )
        self.parameters = Parameters(access)
        self._replicated: list[Any] = []
        self._roles: dict[int, int] = {}
        self._stepped: dict[Any, bytes] = {}  # optimizers, since the last commit
        self._hooks: dict[tuple[Any, str], tuple[Any, Any]] = {}

    def measure(self, tensor: Any) -> tuple[int, int, Hashable]:
        details = (tuple(tensor.shape), tensor.is_contiguous(), tensor.dtype)
        return _address(tensor), int(tensor._numel()) * tensor.element_size(), details

    def entry(self, name: str, tensor: Any, flags: int, copy: bool = False) -> Entry:
        entry = Entry(name, tensor, _dtype_name(tensor), tensor.element_size(), tensor.shape, flags)
        entry.version = "inplace_version"
        if 0 in tensor.shape:
            return entry
        is_direct = tensor.place.is_cpu_place() and tensor.is_contiguous()
        if is_direct:
            # An operation may give the tensor new memory, and this keeps the old.
            entry.owner = paddle.base.core.DenseTensor()
            entry.owner._share_data_with(tensor.value().get_tensor())
            entry.address = tensor.data_ptr()
            entry.sampled = tensor, entry.address, int(tensor._numel())
        if copy or not is_direct:
            buffer = paddle.empty(tensor.shape, tensor.dtype).cpu()
            entry.owner, entry.address = (entry.owner, buffer), buffer.data_ptr()
            size = int(tensor._numel()) * tensor.element_size()

            def fill(source: Any) -> None:
                dense = source.detach().contiguous().cpu()
                ctypes.memmove(buffer.data_ptr(), dense.data_ptr(), size)

            entry.fill = fill
            entry.write_back = lambda source: paddle.assign(buffer, source.detach())
        return entry

    def describe(self, tensor: Any) -> Node:
        node: Node = {} if _dtype_name(tensor) in DTYPES else {"dtype": _dtype_name(tensor)}
        return node if tensor.place.is_cpu_place() else {**node, "is_on_device": True}

    def empty(self, node: Node, layout: Layout, like: Any) -> Any:
        shape = layout.shape[:-1] if "dtype" in node else layout.shape
        tensor = paddle.empty(shape, node.get("dtype") or DTYPE_NAMES[layout.dtype])
        return tensor if "is_on_device" in node else tensor.cpu()

    def replace(self, live: Any, tensor: Any) -> Any:
        live.value().get_tensor()._share_data_with(tensor.value().get_tensor())
        return live

    def on_first_commit(self) -> None:
        inner = [each for top in self.layers.values() for each in top.sublayers(include_self=True)]
        wrappers = [each for each in inner if isinstance(each, paddle.DataParallel)]
        world_size = paddle.distributed.get_world_size()
        if inner and not wrappers and world_size > 1:
            found = gc.get_referrers(paddle.DataParallel)
            wrappers = [each for each in found if type(each) is paddle.DataParallel]
        self._replicated = [
            parameter
            for wrapper in wrappers
            if getattr(wrapper.group, "nranks", 0) == world_size
            for parameter in wrapper.parameters()
            if not getattr(parameter, "no_sync", False) and not parameter.is_distributed
        ]

    def roles(self) -> dict[int, int]:
        roles = dict.fromkeys(_trained_addresses(self._replicated), REPLICATED)
        for optimizer in self.optimizers.values():
            for address in _trained_addresses(_parameters(optimizer)):
                roles[address] = roles.get(address, 0) | BACKGROUND | FINITE
        roles.pop(0, None)
        if roles != self._roles:
            self._roles = roles
        return self._roles

    def _hook(self, optimizer: Any, method: str) -> None:
        original = getattr(optimizer, method)

        @functools.wraps(original)
        def hook(owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if owner is not optimizer:  # a deep copy, which binds a method to itself
                return getattr(type(owner), method)(owner, *arguments, **keywords)
            self.before_step()
            self._stepped.pop(optimizer, None)
            result = original(*arguments, **keywords)
            if optimizer not in self._stepped:  # one of these methods calls another
                self._stepped[optimizer] = _last_gradient(optimizer)
            return result

        hook.__name__ = method  # by which pickle finds it
        hooked = types.MethodType(hook, optimizer)
        self._hooks[optimizer, method] = hooked, vars(optimizer).get(method)
        setattr(optimizer, method, hooked)

    def close(self) -> None:
        for (optimizer, method), (hooked, before) in self._hooks.items():
            if vars(optimizer).get(method) is hooked:
                delattr(optimizer, method)
                if before:
                    setattr(optimizer, method, before)

    def encode(self, encoder: Encoder, value: Any, path: str, flags: int | None) -> Node | None:
        if isinstance(value, paddle.Tensor):
            if not value.is_dense() or value.is_dist():
                raise unstorable(path, "a sparse or distributed tensor")
            if not value._is_initialized() and 0 not in value.shape:
                raise unstorable(path, "a tensor with no data")
            if flags is None and value.is_leaf and not value.stop_gradient:
                self.parameters.hold(path, {path: value})
            return encoder.tensor(self, value, path, flags)
        if isinstance(value, paddle.nn.Layer):
            return self._encode_layer(encoder, value, path)
        if isinstance(_unwrapped(value), Optimizer):
            with encoder.setting("must_fit", False):
                return self._encode_optimizer(encoder, _unwrapped(value), path)
        return None

    def decode(self, decoder: Decoder, node: Node, live: Any, path: str) -> Later:
        if "optimizer" in node:
            return self._decode_optimizer(decoder, node, live, path)
        if not isinstance(live, paddle.nn.Layer):
            raise misfit(path, "a layer", kind_of(live))
        layer = _bare(live)
        state = layer.state_dict()
        values = {
            key: decoder.decode(tree, state.get(key), f"{path}.{key}")
            for key, tree in node["layer"].items()
        }

        def finish() -> Any:
            restored = {key: value() for key, value in values.items()}
            is_in_place = all(value is state.get(key) for key, value in restored.items())
            if not is_in_place or overrides(layer, paddle.nn.Layer, "set_state_dict"):
                layer.set_state_dict(restored)
            return live

        return finish

    def _encode_layer(self, encoder: Encoder, outer: Any, path: str) -> Node:
        is_same, self.layers[path] = self.layers.get(path) is outer, outer
        anew = functools.partial(self._encode_new_layer, encoder, _bare(outer), path)
        return {"is": "paddle", "layer": encoder.cached(path, is_same, anew)}

    def _encode_new_layer(self, encoder: Encoder, layer: Any, path: str, last: Any) -> Encoded:
        state = layer.state_dict()
        named = {f"{path}.{k}": v for k, v in state.items() if isinstance(v, Parameter)}
        self.parameters.hold(path, named)

        def flags_of(value: Any) -> int | None:
            if not isinstance(value, paddle.Tensor):
                return None
            # The statistics of batch normalization are parameters, which forward passes change.
            return MODEL | (ANY_RANK if value.stop_gradient else FINITE)

        def encode() -> Node:
            return {k: encoder.encode(v, f"{path}.{k}", flags_of(v)) for k, v in state.items()}

        inner = layer.sublayers(include_self=True)
        dicts = [part for x in inner for part in (x._parameters, x._buffers, x._sub_layers)]
        own = {id(value) for part in dicts for value in part.values()}
        is_fixed = all(id(value) in own for value in state.values()) and not any(
            overrides(each, paddle.nn.Layer, "state_dict") for each in inner
        )
        return Encoded(
            *encoder.group(encode, last and last.group), dicts, is_fixed, [*named.values()]
        )

    def _encode_state(self, encoder: Encoder, optimizer: Any, path: str, last: Any) -> Encoded:
        """Its own keys count the layers that the process has made, so positions replace them."""
        accumulators, masters = optimizer._accumulators, optimizer._master_weights

        def encode_one(index: int, parameter: Any) -> Any:
            master = masters.get(parameter.name)
            key = (parameter if master is None else master).name
            state = {name: each[key] for name, each in accumulators.items() if key in each}
            if master is not None:
                state["master_weight"] = master
            flags = BACKGROUND | FINITE | encoder.roles.get(_address(parameter), 0) & REPLICATED
            return encoder.encode(state, f"{path}.state.{index}", flags)

        def encode() -> Node:
            parameters = _parameters(optimizer)
            return {
                "params": [list(each.shape) for each in parameters],
                "state": [encode_one(*each) for each in enumerate(parameters)],
            }

        dicts = [accumulators, masters, *accumulators.values()]
        return Encoded(*encoder.group(encode, last and last.group), dicts, True, [])

    def _encode_optimizer(self, encoder: Encoder, optimizer: Any, path: str) -> Node:
        self.optimizers[path] = optimizer
        for method in _STEP_METHODS:
            if (optimizer, method) not in self._hooks:
                self._hook(optimizer, method)
        if self.parameters.hold_for_optimizer(path, _parameters(optimizer)):
            encoder.cache.pop(path, None)
        if overrides(optimizer, Optimizer, "state_dict"):
            return encoder.state_dict(optimizer, path, FINITE)
        tables = [optimizer._accumulators, optimizer._master_weights]
        is_same = path in encoder.cache and are_same(encoder.cache[path].dicts[:2], tables)
        anew = functools.partial(self._encode_state, encoder, optimizer, path)
        last = encoder.cached(path, is_same, anew)
        node = {
            "is": "paddle",
            "optimizer": type(optimizer).__name__,
            "groups": _group_sizes(optimizer),
            "contents": last,
            "learning_rate": encoder.encode(optimizer._learning_rate, f"{path}.learning_rate"),
        }
        if optimizer._accumulators_holder:  # what set_state_dict() has left for the first step
            node["loaded"] = encoder.encode(
                optimizer._accumulators_holder, f"{path}.loaded", FINITE
            )
        if isinstance(inner := getattr(optimizer, "inner_optimizer", None), Optimizer):  # LookAhead
            node["inner"] = self._encode_optimizer(encoder, inner, f"{path}.inner")
            node["count"] = encoder.encode(optimizer._global_step_var, f"{path}.count")
        return node

    def _decode_optimizer(self, decoder: Decoder, node: Node, live: Any, path: str) -> Later:
        optimizer = _unwrapped(live)
        if type(optimizer).__name__ != node["optimizer"]:
            raise misfit(path, f"a {node['optimizer']}", kind_of(optimizer))
        if (sizes := _group_sizes(optimizer)) != node["groups"]:
            raise misfit(f"{path}.param_groups", f"of sizes {node['groups']}", f"of sizes {sizes}")
        parameters = _parameters(optimizer)
        for index, (parameter, shape) in enumerate(zip(parameters, node["contents"]["params"])):
            if (own := list(parameter.shape)) != shape:
                raise misfit(f"{path}.params.{index}", f"of shape {shape}", f"of shape {own}")
        states = decoder.decode(node["contents"]["state"], None, f"{path}.state")
        rate = decoder.decode(node["learning_rate"], optimizer._learning_rate, path)
        loaded = decoder.decode(node.get("loaded"), None, path)
        inner = decoder.decode(node.get("inner"), getattr(optimizer, "inner_optimizer", None), path)
        count = decoder.decode(node.get("count"), None, path)

        def finish() -> Any:
            for parameter, state in zip(parameters, states()):
                key = parameter.name
                if (master := state.pop("master_weight", None)) is not None:
                    known = optimizer._master_weights.get(key)
                    master.name = f"{key}_fp32_master_0" if known is None else known.name
                    optimizer._master_weights[key] = master
                    key = master.name
                for name, tensor in state.items():
                    tensor.name = f"{key}_{name}_0"  # as it would have named it
                    optimizer._accumulators[name][key] = tensor
            optimizer._accumulators_holder = loaded() or {}
            if isinstance(value := rate(), float):
                optimizer.set_lr(value)
            if inner() is not None:
                optimizer._global_step_var = count()
            return live

        return finish

    def encode_step(self, encoder: Encoder) -> Node | None:
        used = {
            id(parameter)
            for optimizer, before in self._stepped.items()
            if (now := _last_gradient(optimizer)) == before or not now.strip(b"\0")
            for parameter in _parameters(optimizer)
        }
        self._stepped = {}
        return self.parameters.encode(encoder, used)

    def decode_step(self, decoder: Decoder, node: Node) -> Later:
        return self.parameters.decode(decoder, node)
