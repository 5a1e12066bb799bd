"""Training state that outlives its process."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import sys
import threading
import traceback
import warnings
import weakref
from numbers import Integral, Real
from types import FunctionType
from typing import Any, Iterable, Iterator, TypeVar

from longboat._batches import ENDLESS, Batches
from longboat._calls import Call
from longboat._library import library
from longboat._state_keeper import Keeper
from longboat._state_native import InvalidState, StateError

__all__ = ["InvalidState", "State", "StateError"]

Batch = TypeVar("Batch")

_ends: dict[str, Any] = {}  # the finalizer of the State in each directory


def _require_count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= int(value) < 1 << 31:
        raise InvalidState(f"{name} must be from {least} to {(1 << 31) - 1}, not {value}")
    return int(value)


def check_arguments(directory: Any, every: Any, keep: Any, save_interval: Any) -> str:
    """Returns the directory."""
    if directory is None and not (directory := os.environ.get("LONGBOAT_STATE_DIR")):
        raise InvalidState("give a checkpoint directory, or launch the script with --state-dir")
    path = os.fsdecode(directory)
    if not path or "\0" in path:
        raise InvalidState(f"{path!r} cannot be a State's directory")
    if every is not None:
        _require_count("every", every, 1)
    _require_count("keep", keep, 1)
    if not isinstance(save_interval, Real):
        raise TypeError(f"save_interval must be a number of seconds, not {save_interval!r}")
    if not 0 < float(save_interval) < math.inf:
        raise InvalidState(f"save_interval must be finite and above 0, not {save_interval}")
    return path


def _changed(keeper: Keeper) -> str:
    return (
        f"step {keeper.step} cannot be kept, since the script has changed the state after its "
        "commit(); call save() before the change"
    )


def _unclear(keeper: Keeper) -> str:
    return (
        f"step {keeper.step} is not kept, since the script may have changed part of a large array "
        "after its commit(); call close() after the last step"
    )


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A restore makes thousands of objects, and one full garbage collection would take longer."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _end(keeper: Keeper, batches: Batches, has_failed: bool = False) -> None:
    """For a State that was not closed. It waits for no other rank, since one may have died."""
    if keeper.process != os.getpid() or keeper.core is None:
        return
    if keeper.checking_thread == threading.get_ident():  # the garbage collector runs on any thread
        threading.Thread(target=_end, args=(keeper, batches, True)).start()
        return
    has_failed = has_failed or hasattr(sys, "last_value") or sys.exc_info()[0] is not None
    is_between_steps = not has_failed and not batches.has_begun_step
    batches.note_failure(getattr(sys, "last_traceback", None))
    try:
        try:
            is_unclear = is_between_steps and keeper.may_miss_a_step()
            if not keeper.keep_last(is_between_steps and not is_unclear) and is_between_steps:
                warnings.warn(_unclear(keeper) if is_unclear else _changed(keeper), stacklevel=1)
            if is_between_steps:
                batches.warn_if_never_committed()
        finally:
            keeper.free()
    except StateError:
        traceback.print_exc()
        library.lb_fail_at_exit()  # what is raised here would not change the status


class State:
    """Keeps `objects` and the random generators, and restores the newest step when it is made.

        state = longboat.State("checkpoints", model=model, optimizer=optimizer)
        for x, y in state.batches(loader, epochs=3):
            ...
            state.commit()

    An object is anything with a state dict, a tensor, an array, a plain value or a container of
    those. Each is restored in place where it can be, and is an attribute that can be set.

    With no directory, it has that of the launcher's --state-dir.
    `every` keeps each step that is a multiple of it; by default as many are kept as cost 1% of the
    time. The directory gets a save each `save_interval` seconds, and holds the last `keep`.
    Every rank must make the State, and call commit(), save() and close(), in the same order.
    """

    __slots__ = ("__weakref__", "_batches", "_keeper", "_restored")

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        /,
        *,
        every: int | None = None,
        keep: int = 3,
        save_interval: float = 600,
        **objects: Any,
    ) -> None:
        path = check_arguments(directory, every, keep, save_interval)
        for name in objects:
            if (
                hasattr(State, name)
                or name == "longboat"
                or not name.replace("-", "_").isidentifier()
            ):
                raise InvalidState(
                    f"{name!r} cannot name an object of a State; use another keyword"
                )
        batches = self._batches = Batches(sys._getframe(1))
        keeper = self._keeper = batches.keeper = Keeper(path, objects, batches.position)
        try:
            keeper.inspect()
            if earlier := _ends.pop(os.path.realpath(path), None):  # a notebook's cell is run again
                earlier()
            keeper.open(int(every or 0), int(keep), float(save_interval))
            with _without_collections():
                restored = keeper.restore()
        except BaseException:
            keeper.free()
            raise
        self._restored = restored is not None
        if restored:
            position, decoder = restored
            batches.restore(position, decoder.has_other_world_size, decoder.new_rank is not None)
        _ends[os.path.realpath(path)] = weakref.finalize(self, _end, keeper, batches)

    @property
    def step(self) -> int:
        """The number of commits so far, over all runs."""
        self._batches.note_step_read(sys._getframe(1))
        return self._keeper.step

    @property
    def epoch(self) -> int:
        """The epoch of batches() that is under way, or else the next one."""
        return self._batches.epoch(sys._getframe(1))

    @property
    def batch(self) -> int:
        """The index in its epoch of the batch that batches() gave last, or 0 outside it."""
        return self._batches.batch()

    @property
    def restored(self) -> bool:
        return self._restored

    def commit(self) -> None:
        """Ends a step. A restart goes on from here, so make it the last thing in the step."""
        if self._batches.before_commit(sys._getframe(1)):
            self._keeper.commit()
            self._batches.after_commit()

    def batches(
        self, loader: Iterable[Batch], epochs: int | None = None, max_steps: int | None = None
    ) -> Iterator[Batch]:
        """The loader's batches, from where the restored step left off.

        It ends after `epochs`, or once `step` reaches `max_steps`. The default is one epoch."""
        limit = math.inf if max_steps is None else _require_count("max_steps", max_steps, 0)
        if epochs is None:
            epochs = 1 if max_steps is None else ENDLESS
        else:
            epochs = _require_count("epochs", epochs, 0)
        if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
            raise TypeError(f"batches() needs a loader or another iterable, not {loader!r}")
        if (
            1 < epochs < ENDLESS
            and isinstance(loader, Iterator)
            and not hasattr(loader, "state_dict")
            and not isinstance(type(loader).__iter__, FunctionType)  # which may start again
        ):
            raise InvalidState(
                f"a {type(loader).__name__} can be read only once, not for {epochs} epochs; "
                "pass the loader itself"
            )
        self._batches.prepare()
        return self._run(Call(sys._getframe(1), self._batches.origin), loader, epochs, limit)

    def _run(self, call: Call, loader: Any, epochs: int, max_steps: float) -> Iterator[Any]:
        # The generator keeps the State alive.
        yield from self._batches.run(call, loader, epochs, max_steps)

    def save(self) -> None:
        """Keeps the last commit, and waits until it is in the directory."""
        if not self._keeper.keep_last(is_between_steps=True):
            raise StateError(_changed(self._keeper))
        self._keeper.save()

    def close(self) -> None:
        """Saves as save() does, and frees the State."""
        keeper = self._keeper
        if keeper.core is None or keeper.process != os.getpid():
            return
        try:
            # In a `finally` block the other ranks may be gone, and the step half done.
            if sys.exc_info()[0] is not None:
                self._batches.note_failure(sys.exc_info()[2])
                keeper.keep_last(is_between_steps=False)
                return
            keeper.set_in_loop(False)
            if not keeper.keep_last(is_between_steps=True):
                warnings.warn(_changed(keeper), stacklevel=2)
            keeper.save()
            self._batches.warn_if_never_committed()
        finally:
            keeper.free()

    def __enter__(self) -> State:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _set_step(self, step: int) -> None:
        """For a script that has loaded a checkpoint of its own, before the first commit."""
        self._keeper.set_step(step)

    def __getitem__(self, name: str) -> Any:
        return self._keeper.objects[name]

    def __setitem__(self, name: str, value: Any) -> None:
        objects = self._keeper.objects
        if name not in objects:
            raise KeyError(
                f"this State has no {name!r}; give it as a keyword when making the State"
            )
        if type(value) is not type(objects[name]):
            self._keeper.check(name, value)
        objects[name] = value

    def __getattr__(self, name: str) -> Any:
        if name not in self.__slots__ and name in self._keeper.objects:
            return self[name]
        raise AttributeError(f"this State has no {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(State, name):
            object.__setattr__(self, name, value)
            return
        try:
            self[name] = value
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __reduce__(self) -> Any:
        raise TypeError("a State cannot be pickled or copied")

    def __repr__(self) -> str:
        return f"<longboat.State {self._keeper.directory!r} at step {self.step}>"
