"""Random generators of each kind, with their states as JSON values."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib
import os
import random
import struct
import sys
from base64 import b64decode, b64encode
from typing import Any, Dict, Mapping

import numpy as np

States = Dict[str, Any]

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class Captured(Dict[str, Any]):
    """The states of generators, by name. They need no further encoding."""


def text_of(data: bytes | bytearray) -> str:
    return b64encode(data).decode()


def seed_from(*values: object) -> int:
    digest = hashlib.blake2b(repr(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class Generator:
    def __init__(self, generator: Any) -> None:
        self.generator = generator
        self.last: tuple[Any, Any] = None, None

    def read(self) -> Any:
        """Something quick to get that differs whenever the state does, or None."""
        return None

    def encode(self, raw: Any) -> Any:
        raise NotImplementedError

    def get(self) -> Any:
        raw = self.read()
        if raw is None or raw != self.last[0]:
            self.last = raw, self.encode(raw)
        return self.last[1]

    def set(self, state: Any) -> None:
        raise NotImplementedError

    def seed(self, seed: int) -> None:
        self.generator.manual_seed(seed)


class _Python(Generator):
    WORDS = struct.Struct("<625I")

    def read(self) -> Any:
        return self.generator.getstate()

    def encode(self, raw: Any) -> Any:
        return [raw[0], text_of(self.WORDS.pack(*raw[1])), raw[2]]

    def set(self, state: Any) -> None:
        self.generator.setstate((state[0], self.WORDS.unpack(b64decode(state[1])), state[2]))

    def seed(self, seed: int) -> None:
        self.generator.seed(seed)


def _flatten(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _flatten(each) for key, each in value.items()}
    if isinstance(value, np.ndarray):
        return [value.itemsize, text_of(value.tobytes())]
    return [hex(value)] if isinstance(value, int) else value


def _unflatten(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unflatten(each) for key, each in value.items()}
    if not isinstance(value, list):
        return value
    if len(value) == 1:
        return int(value[0], 16)
    return np.frombuffer(b64decode(value[1]), f"u{value[0]}").tolist()


class _Bits(Generator):
    def encode(self, raw: Any) -> Any:
        return _flatten(self.generator.state)

    def set(self, state: Any) -> None:
        self.generator.state = _unflatten(state)

    def seed(self, seed: int) -> None:
        self.generator.state = type(self.generator)(seed).state


class _RandomState(Generator):
    TWISTER_BYTES = 625 * 4

    def read(self) -> Any:
        """get_state() copies word by word, so this looks at the twister's memory. That does not
        show the use of the second of a pair of normal numbers."""
        bits = self.generator._bit_generator
        if type(bits) is not np.random.MT19937 or (
            self.last[1] and self.last[1]["has_gauss"] != ["0x0"]
        ):
            return None
        return ctypes.string_at(bits.ctypes.state_address, self.TWISTER_BYTES)

    def encode(self, raw: Any) -> Any:
        return _flatten(self.generator.get_state(legacy=False))

    def set(self, state: Any) -> None:
        self.generator.set_state(_unflatten(state))
        self.last = None, None

    def seed(self, seed: int) -> None:
        try:
            self.generator.seed(divmod(seed, 1 << 32))
        except TypeError:  # it is not a Mersenne Twister
            _Bits(self.generator._bit_generator).seed(seed)


class _Torch(Generator):
    def read(self) -> Any:
        return self.generator.get_state().numpy().tobytes()

    def encode(self, raw: Any) -> Any:
        return text_of(raw)

    def set(self, state: Any) -> None:
        data = np.frombuffer(b64decode(state), np.uint8).copy()
        self.generator.set_state(sys.modules["torch"].from_numpy(data))


class _Paddle(Generator):
    def read(self) -> Any:
        return self.generator.get_state().__getstate__()

    def encode(self, raw: Any) -> Any:
        _, seed, offset, engine = raw
        return [hex(seed), hex(offset), text_of(bytes(engine))]

    def set(self, state: Any) -> None:
        current = self.generator.get_state()
        kind: Any = type(current)
        new = kind.__new__(kind)
        device = current.__getstate__()[0]
        new.__setstate__((device, int(state[0], 16), int(state[1], 16), list(b64decode(state[2]))))
        self.generator.set_state(new)


def wrap(value: Any) -> Generator | None:
    """None if it is no generator, or one without a state."""
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else _Python(value)
    if "numpy.random" in sys.modules:
        if isinstance(value, np.random.RandomState):
            return _RandomState(value)
        if isinstance(value, (np.random.Generator, np.random.BitGenerator)):
            return _Bits(getattr(value, "bit_generator", value))
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Generator):
        return _Torch(value)
    if "paddle" in sys.modules and isinstance(value, sys.modules["paddle"].base.core.Generator):
        return _Paddle(value)
    return None


def new(class_name: str, state: Any) -> Any:
    """A generator that can take this state, or None."""
    package, name = class_name.split(".")[0], class_name.split(".")[-1]
    if package == "numpy" and state["bit_generator"] in _BIT_GENERATORS:
        bits = getattr(np.random, state["bit_generator"])()
        return getattr(np.random, name)(bits) if name in ("Generator", "RandomState") else bits
    if package == "torch" and package in sys.modules:
        return sys.modules["torch"].Generator()
    return random.Random() if class_name == "random.Random" else None


@functools.lru_cache(maxsize=None)
def _global(kind: type[Generator], generator: Any) -> Generator:
    return kind(generator)


def on_host() -> dict[str, Generator]:
    """The global generators of the packages that the script has imported."""
    found: dict[str, Generator] = {"python": _global(_Python, random)}
    if "numpy.random" in sys.modules:
        found["numpy"] = _global(_RandomState, np.random.mtrand._rand)
    if "torch" in sys.modules:
        found["torch"] = _global(_Torch, sys.modules["torch"].default_generator)
    if "paddle" in sys.modules:
        found["paddle"] = _Paddle(sys.modules["paddle"].base.core.default_cpu_generator())
    return found


def on_host_and_devices() -> dict[str, Generator]:
    """Reading a device's generator makes no context on that device."""
    found = on_host()
    for kind in ("cuda", "xpu") if "torch" in found else ():
        module = getattr(sys.modules["torch"], kind, None)
        if module and module.is_initialized():
            generators = module.default_generators
            # Counted from the rank's own device, which may be another one after a restart.
            own = int(os.environ.get("LOCAL_RANK") or 0)
            for index in range(len(generators)):
                found[f"torch.{kind}.{index}"] = _Torch(generators[(own + index) % len(generators)])
    if "paddle" in found:
        paddle = sys.modules["paddle"]
        place = paddle.framework._current_expected_place_()
        if isinstance(place, paddle.CUDAPlace):
            generator = paddle.base.core.default_cuda_generator(place.get_device_id())
            found["paddle.cuda"] = _Paddle(generator)
    return found


def get_states(generators: Mapping[str, Generator]) -> States:
    return Captured({name: generator.get() for name, generator in generators.items()})


def set_states(generators: Mapping[str, Generator], states: States) -> None:
    for name in generators.keys() & states.keys():
        generators[name].set(states[name])


def restore_global(states: States, new_rank: int | None = None) -> None:
    """A rank that the saved job did not have gets generators of its own."""
    if "numpy" in states:
        importlib.import_module("numpy.random")
    for kind in ("cuda", "xpu"):
        # The script is going to use it, and a seed that it has queued would replace the state.
        module = getattr(sys.modules.get("torch"), kind, None)
        if f"torch.{kind}.0" in states and module and module.is_available():
            module.init()
    generators = on_host_and_devices()
    if new_rank is None:
        set_states(generators, states)
    else:
        for name in generators.keys() & states.keys():
            generators[name].seed(seed_from(states[name], new_rank))


def _of_class(kind: type) -> dict[str, Any]:
    attributes = (each for base in reversed(kind.__mro__) for each in vars(base).items())
    return {name: value for name, value in attributes if wrap(value)}


def held_by(*objects: Any) -> dict[str, Generator]:
    """The generators in the attributes of a loader, its samplers, datasets and transforms."""
    found: dict[str, Generator] = {}
    seen = {id(each.generator) for each in on_host().values()}
    level = [(str(index), each) for index, each in enumerate(objects)]
    for _ in range(6):
        inner: list[tuple[str, Any]] = []
        for path, value in level:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if generator := wrap(value):
                found[path] = generator
            elif isinstance(value, (list, tuple)) and len(value) <= 64:  # longer ones hold samples
                inner += [(f"{path}.{index}", each) for index, each in enumerate(value)]
            elif not isinstance(value, (type, type(sys))) and hasattr(value, "__dict__"):
                attributes = {**_of_class(type(value)), **vars(value)}.items()
                inner += [(f"{path}.{key}", each) for key, each in attributes if key != "_iterator"]
        level = inner
    return found
