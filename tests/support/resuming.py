"""Checks that training which is killed and restarted ends as if it had not been.

A script imports its framework once, and each run is a forked child, so that many cases cost one
import. A case is a function that takes a Run, trains, and returns what must be equal."""

import contextlib
import itertools
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path

import longboat.state  # once, rather than in each child

_numbers = itertools.count()


class Run:
    def __init__(self, directory, kill_at, rank, ranks, store):
        self.directory, self.kill_at = directory, kill_at
        self.rank, self.ranks, self.store = rank, ranks, store
        self.first_step = None

    def state(self, **objects):
        self._state = longboat.State(self.directory, **{"every": 1, **objects})
        self.first_step = self._state.step
        return self._state

    def commit(self):
        self._state.commit()
        if self._state.step == self.kill_at:
            self._state.save()
            os.kill(os.getpid(), signal.SIGKILL)


def start(case, directory, kill_at=None, ranks=1):
    """Runs each rank in a child. Returns their results, or nothing if they were to be killed."""
    name = f"run-{next(_numbers)}"
    children = []
    for rank in range(ranks):
        sys.stdout.flush()
        if pid := os.fork():
            children.append(pid)
            continue
        try:
            os.setpgid(0, 0)
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
            run = Run(directory, kill_at, rank, ranks, Path(f"{name}.store").absolute())
            result = case(run)
            with contextlib.suppress(AttributeError):
                run._state.close()
            Path(f"{name}.{rank}").write_bytes(pickle.dumps((run.first_step, result)))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    statuses = []
    for _ in children:
        pid, status = os.wait()
        statuses.append(os.waitstatus_to_exitcode(status))
        for group in children if statuses[-1] == 1 else [pid]:  # with its loader's workers
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
    assert statuses == [-signal.SIGKILL if kill_at else 0] * ranks, (name_of(case), statuses)
    if kill_at:
        return None
    return [pickle.loads(Path(f"{name}.{rank}").read_bytes()) for rank in range(ranks)]


def name_of(case):
    return f"{case.func.__name__}{case.keywords}" if hasattr(case, "func") else case.__name__


def new_directory():
    return f"state-{next(_numbers)}"


def check_exact(case, kills, ranks=1):
    """Returns rank 0's result."""
    expected = [result for _, result in start(case, new_directory(), ranks=ranks)]
    directory = new_directory()
    for step in kills:
        start(case, directory, step, ranks)
    assert start(case, directory, ranks=ranks) == [(kills[-1], each) for each in expected], (
        f"{name_of(case)} ends differently after kills at {kills}"
    )
    return expected[0]


class Plain:
    """Stands in for a Run and its State, to show what a case does without Longboat."""

    step = epoch = rank = 0

    def state(self, **objects):
        vars(self).update(objects)
        return self

    def commit(self):
        self.step += 1

    def batches(self, loader, epochs=1):
        for _ in range(epochs):
            for name in ("sampler", "batch_sampler"):
                if hasattr(sampler := getattr(loader, name, None), "set_epoch"):
                    sampler.set_epoch(self.epoch)
            yield from loader
            self.epoch += 1


def without_longboat(case, ranks=1):
    def plain(run):
        stand_in = Plain()
        stand_in.rank, stand_in.ranks, stand_in.store = run.rank, run.ranks, run.store
        return case(stand_in)

    return start(plain, None, ranks=ranks)[0][1]


@contextlib.contextmanager
def raises(kind, *words):
    try:
        yield
    except kind as error:
        assert all(word in str(error) for word in words), error
    else:
        raise AssertionError(f"no {kind.__name__} about {words}")
