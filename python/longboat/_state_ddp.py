"""DistributedDataParallel: which parameters it replicates, and the state of its reducer.

After its first backward pass, DDP sorts the gradients into new buckets. On three or more ranks a
gradient's place in its bucket decides the order of its sum, so a restart needs the same buckets."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Collection, Iterator

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from longboat._state_tensors import Node
from longboat._state_torch_tensors import instances_of

_listeners: list[Replicas] = []
_original_init = DistributedDataParallel.__init__


@functools.wraps(_original_init)
def _init_and_tell(self: Any, *arguments: Any, **keywords: Any) -> None:
    _original_init(self, *arguments, **keywords)
    for listener in _listeners:
        listener.adopt(self)


class Replicas:
    """The wrappers of a state's modules, whether it was given them or not."""

    def __init__(self, modules: Collection[Any]) -> None:
        self.modules = modules
        self.wrappers: list[Any] = []
        self._orders: dict[int, str] = {}
        self._views: dict[Any, Any] = {}  # into the buckets of a static graph, by parameter
        self._saved: list[Node] = []
        self._named: dict[str, Any] = {}

    def look(self) -> None:
        """Finds those that exist, and until stop_looking() those that the script makes."""
        inner = [each for module in self.modules for each in module.modules()]
        found = [each for each in inner if isinstance(each, DistributedDataParallel)]
        covered = {id(each) for wrapper in found for each in wrapper.modules()}
        is_bare = any(each._parameters and id(each) not in covered for each in inner)
        if is_bare and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            found += instances_of(DistributedDataParallel)
        for wrapper in found:
            self.adopt(wrapper)
        if DistributedDataParallel.__init__ is _original_init:
            DistributedDataParallel.__init__ = _init_and_tell
        _listeners.append(self)

    def stop_looking(self) -> None:
        if self in _listeners:
            _listeners.remove(self)
        if not _listeners and DistributedDataParallel.__init__ is _init_and_tell:
            DistributedDataParallel.__init__ = _original_init

    def adopt(self, wrapper: Any) -> None:
        if wrapper in self.wrappers or not hasattr(wrapper, "reducer"):
            return
        ours = {id(each) for module in self.modules for each in module.parameters()}
        if not any(id(each) in ours for each in wrapper.parameters()):
            return
        self.wrappers.append(wrapper)
        # With a static graph it would rebuild them in its third step, from counts that cannot be
        # restored. So every run gets the order of the parameters.
        if wrapper.static_graph and _order_matters(wrapper):
            wrapper.reducer._push_all_rebuilt_params()
            parameters = _reduced(wrapper)[0] if wrapper.gradient_as_bucket_view else []
            with _without_gradients(parameters):
                for each in parameters:
                    each.grad = torch.zeros_like(each)
                _rebuild(wrapper)
                self._views.update({each: each.grad for each in parameters})
        self._restore(wrapper)

    def parameters(self) -> list[Any]:
        return [
            parameter
            for wrapper in self.wrappers
            if wrapper.process_group.size() == dist.get_world_size()
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        ]

    def encode(self, named: dict[str, Any]) -> list[Node]:
        nodes = []
        for index, wrapper in enumerate(self.wrappers):
            # Its next forward pass would rebuild them, but this step has to know the order.
            if index not in self._orders and _can_rebuild(wrapper) and _rebuild(wrapper):
                buckets = wrapper.reducer._get_zeros_like_grad_buckets()
                indices = {id(each): i for i, each in enumerate(_reduced(wrapper)[0])}
                order = [indices[id(each)] for bucket in buckets for each in bucket.parameters()]
                self._orders[index] = " ".join(map(str, order))
            nodes.append(
                {
                    "first": _first_name(wrapper, named),
                    "order": self._orders.get(index),
                    "is_synced": wrapper.require_forward_param_sync,
                    "has_views": wrapper.gradient_as_bucket_view and _has_views(wrapper),
                }
            )
        return nodes

    def restore(self, nodes: list[Node], named: dict[str, Any]) -> None:
        self._saved, self._named = nodes, named
        for wrapper in self.wrappers:
            self._restore(wrapper)

    def _restore(self, wrapper: Any) -> None:
        first = _first_name(wrapper, self._named)
        for node in (each for each in self._saved if each["first"] == first):
            parameters, sparse = _reduced(wrapper)
            for each in () if node["has_views"] else parameters:
                if each.grad is not None and each.grad._base is not None:  # a new wrapper's doing
                    each.grad = each.grad.clone()
            order = [int(index) for index in (node["order"] or "").split()]
            is_whole = sorted(order) == list(range(len(parameters)))
            if is_whole and _can_rebuild(wrapper) and not wrapper._has_rebuilt_buckets:
                wrapper.reducer.prepare_for_forward()
                wrapper.reducer.prepare_for_backward([])
                with _without_gradients(parameters):
                    _run_backward([(parameters[index], sparse[index]) for index in order])
                # It moves gradients into its buckets, where it divides them with other rounding.
                with _without_gradients([] if node["has_views"] else parameters):
                    _rebuild(wrapper)
            elif node["has_views"] and wrapper.gradient_as_bucket_view:
                self._move_into_buckets(wrapper)
            wrapper.require_forward_param_sync = node["is_synced"]
            if wrapper.find_unused_parameters and not node["is_synced"]:
                # It reduces only the gradients that it has seen being made.
                used = [each for each in zip(parameters, sparse) if each[0].grad is not None]
                with _without_gradients(parameters):
                    _run_backward(used)

    def _move_into_buckets(self, wrapper: Any) -> None:
        """The gradients, where no rebuilding of the buckets does it."""
        (parameters, sparse), views = _reduced(wrapper), self._views
        if wrapper.find_unused_parameters and not wrapper.static_graph and _order_matters(wrapper):
            # Only a backward pass shows the views. It warns of one that uses all parameters.
            pairs = list(zip(parameters, sparse))
            with _without_gradients(parameters), torch.enable_grad():
                for some in filter(None, (pairs[:1], pairs[1:])):
                    wrapper.reducer.prepare_for_forward()
                    wrapper.reducer.prepare_for_backward([each.view_as(each) for each, _ in some])
                    _run_backward(some)
                views = {each: each.grad for each in parameters}
        for each in parameters:
            if each in views and each.grad is not None and not each.grad.is_sparse:
                each.grad = views[each].copy_(each.grad)


def _order_matters(wrapper: Any) -> bool:
    return wrapper.process_group.size() > 2 and not getattr(wrapper, "_use_python_reducer", False)


def _can_rebuild(wrapper: Any) -> bool:
    return _order_matters(wrapper) and not (wrapper.static_graph or wrapper.find_unused_parameters)


def _rebuild(wrapper: Any) -> bool:
    """Whether it has its final buckets. It is a collective once, after a backward pass that was."""
    if wrapper.reducer._rebuild_buckets():
        wrapper._has_rebuilt_buckets = True
    return bool(wrapper._has_rebuilt_buckets)


def _reduced(wrapper: Any) -> tuple[list[Any], list[bool]]:
    """The parameters that it reduces, and whether their gradients are sparse."""
    return wrapper._build_params_for_reducer()  # type: ignore[no-any-return]


def _first_name(wrapper: Any, named: dict[str, Any]) -> str | None:
    first = next(wrapper.module.parameters())
    return next((name for name, each in named.items() if each is first), None)


def _has_views(wrapper: Any) -> bool:
    gradients = (each.grad for each in wrapper.parameters() if each.grad is not None)
    return any(each._base is not None for each in gradients)


def _run_backward(parameters: list[tuple[Any, bool]]) -> None:
    """Shows the reducer a gradient for each in turn."""
    with torch.enable_grad():
        for parameter, is_sparse in parameters:
            zeros = torch.zeros_like(parameter)
            parameter.backward(zeros.to_sparse(1) if is_sparse else zeros)


@contextlib.contextmanager
def _without_gradients(parameters: list[Any]) -> Iterator[None]:
    """And without the script's hooks on them."""
    names = ("_backward_hooks", "_post_accumulate_grad_hooks")
    tables = [getattr(each, name, None) for each in parameters for name in names]
    hooks = [(table, dict(table)) for table in tables if table]
    gradients = [each.grad for each in parameters]
    for table, _ in hooks:
        table.clear()
    for each in parameters:
        each.grad = None
    try:
        yield
    finally:
        for each, gradient in zip(parameters, gradients):
            each.grad = gradient
        for table, saved in hooks:
            table.update(saved)
