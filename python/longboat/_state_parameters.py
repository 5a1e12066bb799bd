"""What a state's parameters have that no state dict holds, such as their gradients."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Collection, NamedTuple

from longboat._state_native import ANY_RANK
from longboat._state_tensors import Node, are_same

if TYPE_CHECKING:
    from longboat._state_decoder import Decoder, Later
    from longboat._state_encoder import Encoder


class Access(NamedTuple):
    """A framework's ways with a parameter."""

    gradient: Callable[[Any], Any]
    set_gradient: Callable[[Any, Any], None]
    zeros_like: Callable[[Any], Any]
    is_dense: Callable[[Any], bool]
    flag: str  # the attribute that says whether it is frozen


class Parameters:
    def __init__(self, access: Access) -> None:
        self.access = access
        self._held: dict[str, dict[str, Any]] = {}  # by the path of what holds them
        self._optimizers: set[str] = set()
        self._named: dict[str, Any] | None = None
        self._unsaved: dict[str, Any] = {}  # those that only an optimizer holds
        self._first_flags: dict[str, bool] = {}

    def hold(self, path: str, parameters: dict[str, Any]) -> None:
        if not are_same(self._held.get(path, {}).values(), parameters.values()):
            self._held[path], self._named = parameters, None
            for name, each in parameters.items():
                self._first_flags.setdefault(name, getattr(each, self.access.flag))

    def hold_for_optimizer(self, path: str, parameters: list[Any]) -> bool:
        """Whether they have changed."""
        if are_same(self._held.get(path, {}).values(), parameters):
            return False
        self._optimizers.add(path)
        self.hold(path, {f"{path}.params.{index}": each for index, each in enumerate(parameters)})
        return True

    def named(self) -> dict[str, Any]:
        """Each once, by its name in a model if it has one."""
        if self._named is None:
            found: dict[int, str] = {}
            self._named, self._unsaved = {}, {}
            for path in sorted(self._held, key=lambda path: (path in self._optimizers, path)):
                for name, each in self._held[path].items():
                    if found.setdefault(id(each), name) is name:
                        self._named[name] = each
                        if path in self._optimizers:
                            self._unsaved[name] = each
        return self._named

    def encode(self, encoder: Encoder, used: Collection[int]) -> Node:
        """`used` has the ids of those whose gradients an optimizer has used. The script drops these
        or sets them to zero, and an optimizer passes over the first kind but not the second."""
        gradients, zeros, flags = {}, [], {}
        gradient_of, flag = self.access.gradient, self.access.flag
        for name, each in self.named().items():
            if getattr(each, flag) != self._first_flags[name]:
                flags[name] = getattr(each, flag)
            if (gradient := gradient_of(each)) is None:
                continue
            if id(each) not in used:
                gradients[name] = encoder.encode(gradient, f"{name}.grad", ANY_RANK)
            elif self.access.is_dense(gradient):
                zeros.append(name)
        values = {name: encoder.encode(each, name, 0) for name, each in self._unsaved.items()}
        return {"values": values, "gradients": gradients, "zeros": zeros, "flags": flags}

    def decode(self, decoder: Decoder, node: Node) -> Later:
        named, gradients = self.named(), {}
        values = [
            decoder.decode(tree, self._unsaved[name], name)
            for name, tree in node["values"].items()
            if name in self._unsaved
        ]
        for name, tree in node["gradients"].items():
            # A script may keep a tensor with a gradient that it did not have at its start.
            if name in named:
                with decoder.making_new(named[name]):
                    gradients[name] = decoder.decode(tree, None, name)

        def finish() -> None:
            for value in values:
                value()
            for name in named.keys() & node["flags"].keys():
                setattr(named[name], self.access.flag, node["flags"][name])
            for name in named.keys() & node["zeros"]:
                self.access.set_gradient(named[name], self.access.zeros_like(named[name]))
            for name, gradient in gradients.items():
                self.access.set_gradient(named[name], gradient())

        return finish
