"""What the adapters for Hugging Face's Trainer and for Lightning share."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from typing import Any, Callable

import torch.distributed as dist
from torch.nn.parameter import is_lazy

from longboat._heartbeat import heartbeat, section
from longboat._runs import Run, checksum
from longboat._state_keeper import Keeper
from longboat._state_native import ANY_RANK, InvalidState
from longboat.state import State, check_arguments

# The least limit for phases that send no heartbeats. It is that of PyTorch's collectives.
QUIET_SECONDS = 1800
_MISSING = object()

# Once there have been heartbeats, output no longer shows progress. So that --hang-timeout does not
# end what an unedited script does after training, that is a section, until it trains again.
_after_training = contextlib.ExitStack()


def _quiet_timeout() -> float | None:
    """A section's time-out would also end a job that has no --hang-timeout."""
    seconds = os.environ.get("LONGBOAT_HANG_TIMEOUT")
    return max(float(seconds), QUIET_SECONDS) if seconds else None


def saving() -> Any:
    return section("save", _quiet_timeout(), saving=True)


def say(text: str) -> None:
    rank = dist.get_rank() if _is_distributed() else int(os.environ.get("RANK") or 0)
    if rank == 0:
        print(f"longboat: {text}", file=sys.stderr, flush=True)


def say_unsupported(reason: str) -> None:
    say(f"warning: {reason}; training without Longboat's state, so a restart will not resume")


def _is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def why_unknown(package: str, first: str, beyond: str) -> str | None:
    """The adapters rely on private methods."""
    version = str(getattr(sys.modules[package], "__version__", "of no version"))
    numbers = [[int(x) for x in re.findall(r"\d+", v)[:2]] for v in (first, version, beyond)]
    if numbers[0] <= numbers[1] < numbers[2]:
        return None
    return f"Longboat does not know {package} {version}, only those from {first} to below {beyond}"


def why_not_launched(world_size: int) -> str | None:
    launched = int(os.environ.get("WORLD_SIZE") or 1)
    if "LONGBOAT_JOB" in os.environ and world_size > launched:
        return "the script starts ranks of its own, which Longboat can do with --nproc-per-node"
    # The others may never come, as when rank 0 alone fits a probe.
    if world_size < (ranks := dist.get_world_size() if _is_distributed() else launched):
        return f"this trainer has only {world_size} of the job's {ranks} ranks"
    return None


def _why_unstorable(**objects: Any) -> str | None:
    keeper = Keeper("", objects, dict)
    try:
        keeper.inspect()
    except (InvalidState, TypeError) as error:
        return str(error)
    finally:
        keeper.free()
    return None


def flags_of(objects: Any, name: str) -> str:
    return "".join("1" if getattr(each, name) else "0" for each in objects)


def set_flags(objects: Any, name: str, flags: str) -> None:
    objects = list(objects)
    for each, flag in zip(objects, flags if len(flags) == len(objects) else ""):
        if getattr(each, name) != (flag == "1"):
            setattr(each, name, flag == "1")


class Settings:
    """The arguments of a StateCallback."""

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        every: int | None = None,
        keep: int = 3,
        save_interval: float = 600,
    ) -> None:
        self.directory = os.path.abspath(check_arguments(directory, every, keep, save_interval))
        self.options: dict[str, Any] = {
            "every": every,
            "keep": keep,
            "save_interval": save_interval,
        }


class Overrides(contextlib.ExitStack):
    """Changes to single objects of a framework, which close() undoes."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _MISSING)
        if before is _MISSING:
            self.callback(vars(owner).pop, name, None)
        else:
            self.callback(setattr, owner, name, before)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the method, and then the arguments."""
        self.set(owner, name, functools.partial(wrapper, getattr(owner, name)))


class _Pieces:
    """The parts of the state that the adapter puts back itself, when the framework is ready."""

    _state_flags = ANY_RANK

    def __init__(self) -> None:
        self.collect: Callable[[], dict[str, Any]] = dict
        self.left_out: set[str] = set()
        self.saved: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {name: each for name, each in self.collect().items() if name not in self.left_out}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.saved = saved


def choose_run(settings: Settings, model: Any, what: dict[str, Any]) -> Run:
    shapes = [tuple(each.shape) for each in model.parameters() if not is_lazy(each)]
    chosen: list[Any] = [None]
    if not _is_distributed() or dist.get_rank() == 0:
        chosen = [Run(settings.directory, {**what, "shapes": checksum(shapes)})]
    if _is_distributed():
        dist.broadcast_object_list(chosen)
    run: Run = chosen[0]
    changes = " and ".join(run.changes)
    if changes and run.is_known:
        say(
            f"going on with the unfinished run in {run.directory}, which had another {changes}; "
            f"remove {run.base} to start afresh"
        )
    elif changes:
        say(
            f"the run in {run.base} had another {changes}, so this is a new one, in {run.directory}"
        )
    return run


class Training:
    """The State of one call of train() or fit()."""

    def __init__(
        self, settings: Settings, run: Run, collect: Callable[[], dict[str, Any]], **objects: Any
    ) -> None:
        """`collect` gives the pieces for a commit. If a step is restored, `saved` has them."""
        self.run, self.objects, self.pieces = run, objects, _Pieces()
        self.state: State | None = None
        try:
            self.state = State(run.directory, **settings.options, **objects, trainer=self.pieces)
        except (InvalidState, TypeError):
            if not self._give_up_if_unstorable():
                raise
        self.step = self.state.step if self.state else 0
        self.saved, self.pieces.saved = self.pieces.saved, {}
        if self.saved and run.has_finished:
            say(
                f"the run in {run.directory} had finished at step {self.step}, and trains only if "
                f"it now has more steps; remove {run.base} to start afresh"
            )
        self.pieces.collect = collect
        self.is_open = True

    def set_step(self, step: int) -> None:
        self.step = step
        if self.state:
            self.state._set_step(step)

    def beat(self) -> None:
        if self.is_open:
            _after_training.close()
        heartbeat(self.step)

    def commit(self, must_keep: bool) -> None:
        self._store(State.commit)
        self.step += 1
        if must_keep:
            self._keep_last()
        self.beat()

    def _keep_last(self) -> None:
        self._store(lambda state: state._keeper.keep_last(is_between_steps=True))

    def _store(self, action: Callable[[State], object]) -> None:
        """A script that was written for pickle must still train."""
        try:
            if self.state:
                action(self.state)
        except (InvalidState, TypeError):
            if not (self._give_up_if_unstorable() or self._leave_out_unstorable()):
                raise
            self._store(action)

    def _give_up_if_unstorable(self) -> bool:
        """A restart without the model or an optimizer would give a wrong result."""
        if reason := _why_unstorable(**self.objects):
            say_unsupported(reason)
            state, self.state = self.state, None
            if state:
                state._keeper.free()
        return bool(reason)

    def _leave_out_unstorable(self) -> bool:
        count = len(self.pieces.left_out)
        for name, piece in self.pieces.state_dict().items():
            if reason := _why_unstorable(**{name: piece}):
                say(f"warning: a restart will not restore the state of {name}: {reason}")
                self.pieces.left_out.add(name)
        return len(self.pieces.left_out) > count

    def wait(self) -> None:
        """Before the script's hooks that may change weights, as a moving average's do."""
        if self.is_open and self.state:
            self.state._keeper.wait()

    def finish(self) -> None:
        if not self.is_open:
            return
        _after_training.close()
        _after_training.enter_context(section("after training", _quiet_timeout()))
        with saving():
            self._keep_last()
            self.close()
        if not _is_distributed() or dist.get_rank() == 0:
            self.run.mark_finished()

    def close(self) -> None:
        """While an exception is being handled, it waits for no other rank."""
        self.is_open = False
        if self.state:
            self.state.close()
