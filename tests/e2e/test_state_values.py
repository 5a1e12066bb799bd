"""State with plain values, arrays and iterables, which need no framework."""

import argparse
import collections
import contextlib
import dataclasses
import datetime
import enum
import itertools
import pathlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fleets import PACKAGE

import longboat


class Color(enum.Enum):
    RED = 1
    BLUE = "b"


@dataclasses.dataclass(frozen=True)
class Record:
    loss: float
    tags: tuple = ()


Pair = collections.namedtuple("Pair", "left right")


class Meter:
    def __init__(self):
        self.values = {}

    def state_dict(self):
        return self.values

    def load_state_dict(self, state):
        self.values.clear()
        self.values.update(state)


LEAVES = [
    *(None, True, 0, -(1 << 63), 1 << 63, -(10**40), 1.0, -0.0, 0.1, 5e-324, 2j),
    *(float("inf"), float("-inf"), float("nan"), "", "é\0\udc80", "is", b"\xff", range(1, 9, 2)),
    *(Color.BLUE, pathlib.Path("/a/b"), datetime.timedelta(days=-1.5), frozenset([1])),
    *(np.float32(0.1), np.float64(2), np.int8(-3), np.bool_(True), np.str_("x")),
]
ARRAYS = [
    *(np.array(3), np.empty((0, 2)), np.arange(12.0).reshape(3, 4).T, np.arange(9)[::2]),
    *(np.array(["ab", "c"]), np.array([1], ">i4"), np.array([1j]), np.array([1], "M8[s]")),
    np.array([(1, [2, 3])], [("a", "u1"), ("b", "f4", 2)]),
]


def random_value(rng, depth):
    if not depth:
        return rng.choice(LEAVES + ARRAYS)
    items = [random_value(rng, rng.randrange(depth)) for _ in range(rng.randrange(4))]
    keys = rng.choice([["is", "tensor", "items"], [1, "1", (1, None)], ["a.b", "a", "\0"]])
    pairs = dict(zip(keys, items))
    return rng.choice(
        [
            *(items, tuple(items), collections.deque(items, 5), Pair(items, 1), {rng.choice(keys)}),
            *(pairs, collections.OrderedDict(pairs), collections.defaultdict(list, pairs)),
            *(collections.Counter(keys), Record(0.5, tuple(items)), argparse.Namespace(x=items)),
            bytearray(b"ab"),
        ]
    )


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_random_values_come_back_with_their_types():
    rng = random.Random(0)
    values = [random_value(rng, 3) for _ in range(300)]
    with longboat.State("state", values=None) as state:
        assert (state.step, state.restored) == (0, False)
        state.values = values
        state.commit()
    with longboat.State("state", values=None) as state:
        assert (state.step, state.restored) == (1, True)
        assert list(map(repr, state["values"])) == list(map(repr, values))


def test_objects_are_restored_in_place():
    def objects(seed):
        generators = [random.Random(seed), np.random.default_rng(seed), np.random.RandomState(seed)]
        return {
            "nested": {"weights": np.full((300, 300), seed)[:, ::2], "list": [seed]},
            "counts": collections.defaultdict(lambda: 7, {seed: 1}),
            "options": argparse.Namespace(rate=seed),
            "meter": Meter(),
            "generators": generators,
        }

    def draw(generators):
        return [each.random() for each in (*generators, random, np.random)]

    saved, live = objects(1), objects(2)
    weights, generators = live["nested"]["weights"], list(live["generators"])
    with longboat.State("state", **saved) as state:
        state.meter.values["a"] = np.arange(3)
        state.commit()
        expected = draw(saved["generators"])
    with longboat.State("state", **live) as state:
        assert all(state[name] is value for name, value in live.items())
        assert draw(generators) == expected
    assert (weights == 1).all() and live["nested"]["list"] == [1] and live["options"].rate == 1
    assert live["counts"] == {1: 1} and live["counts"][5] == 7
    assert live["meter"].values["a"].tolist() == [0, 1, 2]


def test_what_cannot_be_stored_is_refused_before_anything_is_made(tmp_path):
    loop = []
    loop.append(loop)
    for value in (object(), len, np.array([None]), np.zeros((1,) * 9), loop):
        with pytest.raises(TypeError, match=r"config\.hooks\.1"):
            longboat.State("state", config={"hooks": [1, value]})
    for options in ({"every": 0}, {"keep": 0}, {"save_interval": 0}, {"step": 0}, {"epoch": 0}):
        with pytest.raises(longboat.InvalidState, match=next(iter(options))):
            longboat.State("state", **options)
    assert list(tmp_path.iterdir()) == []
    with longboat.State("state", best=1.0, meter=None) as state:
        with pytest.raises(TypeError, match="meter"):
            state.meter = Meter()
        with pytest.raises(AttributeError, match="bset"):
            state.bset = 0.5
        with pytest.raises(TypeError, match="best"):
            state.best = object()


def test_state_that_does_not_fit_is_an_error():
    with longboat.State("state", weights={"a": np.zeros(3), "b": np.zeros(1)}, count=0) as state:
        state.weights["b"] = np.ones(2)
        state.commit()
    for weights, name in (
        ({"a": np.zeros(4), "b": np.zeros(1)}, "weights.a"),
        ({"a": np.zeros(3, "f4"), "b": np.zeros(1)}, "weights.a"),
        ({"a": np.zeros(3), "b": np.zeros(5)}, "weights.b"),
        ({"a": np.zeros(3)}, "weights.b"),
        ({"a": np.zeros(3), "b": np.zeros(1), "c": np.zeros(1)}, "weights.c"),
    ):
        with pytest.raises(longboat.InvalidState, match=name):
            longboat.State("state", weights=weights, count=0)
    weights = {"a": np.zeros(3), "b": np.zeros(1)}
    with pytest.raises(longboat.InvalidState, match="count"):
        longboat.State("state", weights=weights)
    longboat.State("state", weights=weights, count=0).close()
    assert weights["b"].tolist() == [1, 1]


def test_a_second_state_in_a_directory_replaces_the_first():
    first = longboat.State("state", every=100, count=0)
    first.count = 1
    first.commit()
    first.count = 2
    with longboat.State("./state", count=0) as second:
        assert (second.step, second.count) == (1, 1)
    with pytest.raises(longboat.StateError, match="replaced"):
        first.commit()


def test_a_commit_is_not_kept_once_its_arrays_have_changed():
    with longboat.State("state", every=2, weights=np.zeros(1 << 20)) as state:
        for _ in range(3):
            state.weights += 0.5
            state.commit()
        state.weights += 0.5
        with pytest.raises(longboat.StateError, match="step 3"):
            state.save()
        state.weights -= 0.5
    with longboat.State("state", weights=np.zeros(1 << 20)) as state:
        assert (state.step, state.weights[-1]) == (3, 1.5)


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("raise KeyError", 1)])
def test_the_last_commit_is_kept_at_exit(box, ending, status):
    script = box.script(f"""
        import longboat, numpy as np
        state = longboat.State("state", every=100, weights=np.zeros(3))
        tell("restored", [state.step, state.weights.sum()])
        state.weights += 1
        state.commit()
        if not os.fork():
            sys.exit()
        os.wait()
        state.weights += 1
        {ending}
    """)
    for _ in range(2):
        box.run(script, program=(sys.executable,), env=PACKAGE, status=status)
    assert box.told("restored") == [1, 3]


@pytest.mark.parametrize(("rows", "kept"), [(slice(None), 6), (slice(0), 6), (slice(1, 2), 4)])
@pytest.mark.filterwarnings("ignore:step 6 is not kept")
def test_an_unclosed_state_keeps_no_step_whose_change_it_could_miss(rows, kept):
    state = longboat.State("state", every=4, table=np.zeros((1 << 16, 2)))
    for _ in range(6):
        state.table[rows] += 0.1
        state.commit()
    if kept < state.step:
        state.table[rows] += 0.1
    with longboat.State("state", table=np.zeros((1 << 16, 2))) as state:
        assert state.step == kept
        assert np.allclose(state.table[rows], 0.1 * kept)


@pytest.mark.parametrize(
    "loop", ["range(state.step, total)", "state.batches([1], max_steps=total)"]
)
def test_a_failure_after_the_loop_is_not_blamed_on_the_last_step(box, loop):
    script = box.script(f"""
        import longboat
        state, total = longboat.State("state", every=1), int(os.environ["TOTAL"])
        for _ in {loop}:
            state.commit()
        assert total == 1
    """)
    line = "torchrun --max-restarts 2 --restart-backoff 0"
    box.run(line, script, env={**PACKAGE, "TOTAL": 1})
    box.run(line, script, env={**PACKAGE, "TOTAL": 3}, status=1)
    with longboat.State(box.path / "state") as state:
        assert state.step == 3


class Stop(Exception):
    pass


class Shuffling:
    def __init__(self):
        self.items = list(range(4))

    def __iter__(self):
        random.shuffle(self.items)
        return (each + random.random() for each in self.items)


class Stateful:
    def __init__(self):
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]

    def __iter__(self):
        while True:
            self.next += 1
            if self.next % 5 == 0:
                return
            yield self.next


def one_call(state, loader, step):
    for batch in state.batches(loader, epochs=3):
        step([state.epoch, batch])


def epochs_that_are_left(state, loader, step):
    for batch in state.batches(loader, epochs=3 - state.epoch):
        step([state.epoch, batch])


def a_call_for_each_epoch(state, loader, step):
    for epoch in range(state.epoch, 3):
        for batch in state.batches(loader):
            step([epoch, batch])
        state.log.append([random.random() for _ in state.batches(range(2))])


def a_call_for_each_epoch_that_is_left(state, loader, step):
    for _ in range(4 - state.epoch):
        for batch in state.batches(loader):
            step([state.epoch, batch])


def commits_after_each_epoch_that_is_left(state, loader, step):
    first = state.epoch
    left = 4 - first
    for _ in range(left):
        step(list(state.batches(loader)))


def calls_from_the_first_epoch(state, loader, step):
    print(state.epoch, f"{3 - state.epoch} are left")
    for epoch in range(3):
        for batch in state.batches(loader):
            step([epoch, batch])
        state.log.append(sum(state.batches(range(3))) + random.random())


def commits_after_each_epoch(state, loader, step):
    for epoch in range(state.epoch, 3):
        step([epoch, *state.batches(loader)])


def commits_in_and_after_each_epoch(state, loader, step):
    for epoch in range(3):
        for batch in state.batches(loader):
            step(batch)
        step(epoch)


def two_phases(state, loader, step):
    for batch in state.batches("ab", epochs=2):
        step([batch, *state.batches(range(2))])
    state.log.append("between")
    for batch in state.batches(loader):
        step([state.epoch, batch])


def steps_after_the_batches(state, loader, step):
    for batch in state.batches(loader):
        step(batch)
    for number in range(state.step, 8):
        step(number)


def changes_before_each_epoch(state, loader, step):
    for epoch in range(state.epoch, 3):
        state.log.append([epoch, random.random()])
        for batch in state.batches(loader):
            step(batch)


def draws_after_each_commit(state, loader, step):
    drawn = []
    for batch in state.batches(loader, epochs=2):
        step([batch, np.random.rand() if state.step == 4 else 0])
        drawn += [random.random(), np.random.rand()]
    assert len(set(drawn)) == len(drawn)


def calls_of_next(state, loader, step):
    batches = state.batches(loader, epochs=3)
    for _ in range(state.step, 8):
        step([random.random(), next(batches)])


def draws_before_the_steps(state, loader, step):
    fixed = random.random()
    for _ in range(state.step, 3):
        step(fixed)


def seeds_before_the_steps(state, loader, step):
    random.seed(1)
    while state.step < 3:
        step(random.random())


def draws_before_the_batches(state, loader, step):
    fixed = random.random()
    for batch in state.batches(loader, epochs=2):
        step([fixed, batch])


def endless_batches(state, loader, step):
    def endless():
        while True:
            yield from state.batches(loader)

    batches = endless()
    for _ in range(state.step, 10):
        step([random.random(), next(batches)])


def a_new_call_when_the_batches_end(state, loader, step):
    batches = state.batches(loader)
    for _ in range(state.step, 10):
        drawn, batch = random.random(), next(batches, None)
        while batch is None:
            batches = state.batches(loader)
            batch = next(batches, None)
        step([drawn, batch])


def a_limit_of_steps(state, loader, step):
    for batch in state.batches(loader, max_steps=7):
        step([state.epoch, state.batch, batch])
    for batch in state.batches(loader, epochs=2, max_steps=9):
        step(batch)
    assert state.step == 9


def breaks_after_the_commit(state, loader, step):
    for batch in state.batches(loader, epochs=9):
        step(batch)
        if state.step == 5:
            break
    count, options = state.step, argparse.Namespace(limit=7)
    for batch in state.batches(loader, epochs=9):
        step(batch)
        count += 1
        if options.limit and count >= options.limit:
            break


def leaving_early(state, loader, step):
    while state.epoch < 3:
        for batch in state.batches(loader):
            if len(state.log) % 4 == 2:
                break
            step(batch)
        state.log.append("end")


@pytest.mark.parametrize("loader", [lambda: [3, 1, 2], Shuffling, Stateful])
@pytest.mark.parametrize(
    "script",
    [
        one_call,
        epochs_that_are_left,
        a_call_for_each_epoch,
        a_call_for_each_epoch_that_is_left,
        commits_after_each_epoch_that_is_left,
        calls_from_the_first_epoch,
        commits_after_each_epoch,
        commits_in_and_after_each_epoch,
        two_phases,
        changes_before_each_epoch,
        draws_after_each_commit,
        calls_of_next,
        steps_after_the_batches,
        leaving_early,
        a_limit_of_steps,
        breaks_after_the_commit,
        draws_before_the_steps,
        seeds_before_the_steps,
        draws_before_the_batches,
        endless_batches,
        a_new_call_when_the_batches_end,
    ],
)
def test_a_script_that_fails_after_every_commit_does_the_same(script, loader):
    def run(directory, fails):
        def step(value):
            state.log.append([value, random.random()])
            before = state.step
            state.commit()
            if fails and state.step > before:
                raise Stop

        random.seed(0)
        np.random.seed(0)
        try:
            with longboat.State(directory, every=1000, log=[]) as state:
                script(state, loader(), step)
        except Stop:
            return None
        return state.step, state.log

    expected = run("undisturbed", False)
    for _ in range(expected[0]):
        assert run("failing", True) is None
    assert run("failing", True) == expected


def test_a_loop_that_may_count_the_epochs_that_are_left_is_refused():
    def train(state, epochs):
        for _ in range(epochs):
            for _ in state.batches([1]):
                state.commit()

    for total in (2, 4):
        refusal = pytest.raises(longboat.InvalidState, match="subtracted")
        with refusal if total == 4 else contextlib.nullcontext(), longboat.State("state") as state:
            train(state, total - state.epoch)


def test_a_finished_loop_goes_on_only_with_a_higher_limit():
    for limit in (3, 3, 6):
        with longboat.State("break", log=[]) as first, longboat.State("max", log=[]) as second:
            for _ in first.batches("abcd", epochs=9):
                first.log.append(first.batch)
                first.commit()
                if first.step >= limit:
                    break
            for batch in second.batches(range(4), max_steps=limit):
                second.log.append(batch)
                second.commit()
            assert first.log == second.log == [0, 1, 2, 3, 0, 1][:limit]


def test_a_restart_that_would_pass_a_return_is_refused():
    def train():
        with longboat.State("state") as state:
            for _ in state.batches(range(4)):
                state.commit()
                if state.step == 2:
                    return

    train()
    with pytest.raises(longboat.InvalidState, match="max_steps"):
        train()


def test_loops_that_would_not_resume_are_reported():
    with longboat.State("state") as state, pytest.raises(longboat.InvalidState, match="stays 0"):
        for _ in range(state.epoch, 2):
            state.commit()
    with pytest.warns(UserWarning, match="no commit"), longboat.State("state") as state:
        list(state.batches([1]))
    with longboat.State("state") as state, pytest.raises(longboat.InvalidState, match="no batch"):
        for _ in state.batches(iter([1]), max_steps=2):
            state.commit()


def one_ahead(batches):
    held = next(batches)
    for batch in batches:
        yield held
        held = batch
    yield held


def on_a_thread(batches):
    with ThreadPoolExecutor(1) as pool:
        while (batch := pool.submit(next, batches, None).result()) is not None:
            yield batch


def in_shrinking_groups(batches):
    for size in (3, 2, 1):
        yield list(itertools.islice(batches, size))


def in_pairs(batches):
    for first in batches:
        yield first, next(batches)


@pytest.mark.parametrize(
    ("wrap", "is_refused"),
    [(one_ahead, True), (on_a_thread, True), (in_shrinking_groups, False), (in_pairs, False)],
)
def test_batches_that_are_taken_ahead_of_their_steps_are_refused(wrap, is_refused):
    refusal = pytest.raises(longboat.InvalidState, match="skip")
    with refusal if is_refused else contextlib.nullcontext(), longboat.State("state") as state:
        for _ in wrap(state.batches(range(6))):
            state.commit()
    assert (state.step == 3) != is_refused


def test_a_batch_before_the_loop_is_refused_and_an_extra_one_in_a_step_is_not():
    with longboat.State("extra") as state:
        batches = state.batches(range(9))
        for step in range(4):
            if step % 3 == 0:
                next(batches)
            next(batches)
            state.commit()
    with longboat.State("ahead") as state, pytest.raises(longboat.InvalidState, match="skip"):
        batches = state.batches(range(9))
        next(batches)
        for _ in range(4):
            next(batches)
            state.commit()


def test_a_prefetcher_inside_batches_resumes():
    for limit in (2, 6):
        with longboat.State("state", log=[]) as state:
            for batch in state.batches(one_ahead(iter(range(6))), epochs=1, max_steps=limit):
                state.log.append(batch)
                state.commit()
    assert state.log == list(range(6))


class Counting:
    """An iterator that may start again, as DeepSpeed's loader does."""

    def __init__(self, starts_again):
        self.starts_again, self.items = starts_again, iter(range(2))

    def __iter__(self):
        self.items = iter(range(2)) if self.starts_again else self.items
        return self

    def __next__(self):
        return next(self.items)


def test_an_iterator_serves_several_epochs_only_if_it_starts_again():
    for limit in (3, 9):
        with longboat.State("state", log=[]) as state:
            for batch in state.batches(Counting(True), epochs=3, max_steps=limit):
                state.log.append(batch)
                state.commit()
    assert state.log == [0, 1] * 3
    with longboat.State("once") as state, pytest.raises(longboat.InvalidState, match="no batch"):
        for _ in state.batches(Counting(False), epochs=2):
            state.commit()


def test_batches_refuses_what_it_cannot_resume():
    with longboat.State("state") as state:
        with pytest.raises(longboat.InvalidState, match="only once"):
            state.batches(iter([1]), epochs=2)
        with pytest.raises(longboat.InvalidState, match="two loops"):
            for _ in zip(state.batches([1]), state.batches([2])):
                state.commit()
