"""The global random generators, which an import may seed or draw from after the script's seeding.

A module that seeds one is not preloaded. One that draws would hold other numbers than in
a cold start, which shows only if the script has seeded the generator first.
"""

from __future__ import annotations

import _random
import sys

from .effects import NotReproducible, bind

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

    from .effects import Effect

TWISTER_WORDS = 624
WORD_BITS = 32
# A module that draws more than this many rounds of words is taken to have seeded.
MAX_TWISTS = 200
# Modules that make no use of their numbers that a script could see, and the words that they take
# from `random`. Paddle, transformers and Lightning all import this one, which numbers its links.
HARMLESS_DRAWS = {"rich.style": 1}


def words_between(old: Any, new: Any) -> int | None:
    """For two states of a Mersenne Twister. None if drawing does not lead from one to the other."""
    twister: Any = _random.Random(0)  # type: ignore[call-arg,unused-ignore]
    twister.setstate(old)
    for twists in range(MAX_TWISTS):
        if twister.getstate()[:-1] == new[:-1]:
            words: int = twists * TWISTER_WORDS + new[-1] - old[-1]
            return words if words >= 0 else None
        twister.getrandbits(TWISTER_WORDS * WORD_BITS)
    return None


def draws_between(old: Any, new: Any) -> int | None:
    """The same for states that begin with their seed, which tell only whether there were any."""
    return int(old != new) if old[0] == new[0] else None


def python_state(random: Any) -> object:
    return random.getstate()[1]


def numpy_state(random: Any) -> object:
    _, words, position, *_ = random.get_state()
    return (*words.tolist(), position)


def torch_state(torch: Any) -> object:
    return torch.default_generator.initial_seed(), torch.default_generator.get_state().tolist()


def paddle_state(paddle: Any) -> object:
    state = paddle.base.core.default_cpu_generator().get_state()
    # Among the numbers is the address of this copy of them.
    return state.current_seed(), [word for word in str(state).split() if not word.startswith("0x")]


KINDS: dict[str, tuple[Callable[[Any], object], Callable[[Any, Any], int | None]]] = {
    "random": (python_state, words_between),
    "numpy.random": (numpy_state, words_between),
    "torch": (torch_state, draws_between),
    "paddle": (paddle_state, draws_between),
}


class Rng:
    def __init__(self, name: str) -> None:
        self.name = name
        self.module = sys.modules[name]
        self.read, self.between = KINDS[name]
        self.last_state = self.state()

    def state(self) -> object:
        try:
            return self.read(self.module)
        except Exception:  # another version, or another kind of generator
            return None

    def drawn(self, state: object) -> int | None:
        """How much was drawn since `last_state`, or None if it has been seeded."""
        if state == self.last_state:
            return 0
        return self.between(self.last_state, state) if state and self.last_state else None

    def require_unseeded(self, importer: str) -> None:
        if self.drawn(self.state()) is None:
            raise NotReproducible(
                f"importing {importer} draws from {self.name}'s generator, which the script has "
                "seeded; seed it after the imports"
            )


class RngTracker:
    def __init__(self) -> None:
        self.all = [Rng(name) for name in KINDS if name in sys.modules]

    def watch_import(self, name: str, loader: Any) -> None:
        """Reads a generator once its module has run, since the importer may seed it at once."""

        def exec_module(module: object) -> None:
            del loader.exec_module
            loader.exec_module(module)
            self.all.append(Rng(name))

        if name in KINDS and getattr(loader, "name", None) == name:  # it loads nothing else
            loader.exec_module = exec_module

    def take(self, root: str, loaded: Container[str]) -> list[tuple[str, Effect]]:
        """What to do in place of a step's draws, by module. Raises if it has seeded."""
        effects: list[tuple[str, Effect]] = []
        harmless = {name: words for name, words in HARMLESS_DRAWS.items() if name in loaded}
        for generator in self.all:
            state = generator.state()
            drawn = generator.drawn(state)
            generator.last_state = state
            if drawn is None:
                raise NotReproducible(
                    f"{root} seeds {generator.name}'s generator when it is imported"
                )
            if drawn and generator.name == "random" and drawn == sum(harmless.values()):
                draw = generator.module.getrandbits
                effects += [(name, bind(draw, n * WORD_BITS)) for name, n in harmless.items()]
            elif drawn:
                effects.append((root, bind(generator.require_unseeded, root)))
        return effects
