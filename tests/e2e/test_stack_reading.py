"""Stacks read from outside are those that Python itself reports."""

import os
import signal
import sys
from contextlib import contextmanager

import pytest
from frameworks import QUIET
from harness import state_of, wait_until
from watching import stacks

PYTHONS = [
    sys.executable,
    "/usr/bin/python3",
    *filter(None, os.environ.get("LONGBOAT_TEST_PYTHONS", "").split(":")),
]

# park() tells what Python makes of the stack, and stays on that line. With the GIL it blocks every
# other thread too.
PARK = """
import ctypes, threading, traceback

def own_stack():
    frames = traceback.walk_stack(sys._getframe(1))
    return [[f.f_code.co_name, f.f_code.co_filename, line] for f, line in frames]

def park(name, library=ctypes.CDLL):
    tell(name, own_stack()) or library(None).pause()
"""

# Long jumps between lines, a loop that goes back, and names of each width of character.
VARIED = (
    PARK
    + """
class Hot:
    def __init__(self, is_last):
        if is_last:
            park("main", ctypes.PyDLL)

def größe():
    for i in range(3000):
        Hot("""
    + "\n" * 300
    + """
            i == 2999
        )

def 生成():
    yield größe()

async def 𠀀():
    try:
        raise ValueError
    except ValueError:
        return [item for item in 生成()]

def down(depth):
    return down(depth - 1) if depth else park("thread")

threading.Thread(target=down, args=[500]).start()
wait_for("thread")
𠀀().send(None)
"""
)


@contextmanager
def running(box, line, *words, **options):
    job = box.start(line, *words, **options)
    yield
    for pid in box.processes():
        if state_of(pid) == "T":
            os.kill(pid, signal.SIGCONT)
    job.send(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)


def frames_of(thread):
    return [[frame["function"], frame["file"], frame["line"]] for frame in thread["frames"]]


def once_parked(box, process_of=lambda rank: rank):
    """A worker tells its stack just before it parks."""

    def parked_rank():
        rank = stacks(box)["groups"][0]["first"]
        innermost = [thread["frames"][0]["function"] for thread in process_of(rank)["threads"]]
        return set(innermost) == {"park"} and rank

    return wait_until(parked_rank)


@pytest.mark.parametrize("python", PYTHONS)
def test_every_thread_has_the_frames_and_lines_that_python_reports(box, python):
    with running(box, "run --python", python, box.script(VARIED, "übung.py")):
        expected, deep = box.told("main"), box.told("thread")
        main, thread = once_parked(box)["threads"]
        assert frames_of(main) == expected
        kept = frames_of(thread)
        assert (kept[:10], kept[-10:]) == (deep[:10], deep[-10:])
        assert len(kept) + sum(frame.get("omitted", 0) for frame in thread["frames"]) == len(deep)


@pytest.mark.parametrize("python", PYTHONS)
def test_a_running_stack_is_read_from_its_root(box, python):
    script = box.script("""
        def dive(depth):
            return dive(depth - 1) + 1 if depth else sum(i for i in range(20))

        def spin():
            ready()
            while True:
                dive(8)

        spin()
        """)
    with running(box, "run --python", python, script):
        box.ready(1)
        for _ in range(10):
            (thread,) = stacks(box)["groups"][0]["first"]["threads"]
            assert [name for name, _, _ in frames_of(thread)[-2:]] == ["spin", "<module>"]


def test_the_trainer_is_found_behind_a_wrapper_with_its_child(box):
    box.script(PARK + 'park("main" if os.fork() else "child")')
    wrapper = box.shell_script("python worker.py; exit")
    with running(box, "torchrun --no-python", wrapper):
        expected = box.told("main")
        box.told("child")
        (child,) = once_parked(box, lambda rank: rank["children"][0])["children"]
        assert frames_of(once_parked(box)["threads"][0]) == expected
        assert frames_of(child["threads"][0]) == expected


def test_a_stopped_rank_is_read_and_named(box):
    with running(box, "run --nproc_per_node 3", box.script("ready(); hang()")):
        pid = box.ready(3)[1]
        wait_until(lambda: stacks(box)["summary"].startswith("ranks 0-2 are in `hang`"))
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: state_of(pid) == "T")
        assert stacks(box)["summary"].startswith("rank 1 is stopped (SIGSTOP) in `hang` at worker")


def test_an_uninterruptible_thread_is_noticed(box):
    # posix_spawn() waits uninterruptibly for its child, which first opens a FIFO with no writer.
    script = box.script("""
        import ctypes, threading
        libc, actions = ctypes.CDLL(None), ctypes.create_string_buffer(256)
        os.mkfifo("fifo")
        libc.posix_spawn_file_actions_init(actions)
        libc.posix_spawn_file_actions_addopen(actions, 9, b"fifo", os.O_RDONLY, 0)
        words = (ctypes.c_char_p * 2)(b"true")
        arguments = [None, b"/bin/true", actions, None, words, None]
        threading.Thread(target=libc.posix_spawn, args=arguments).start()
        ready()
        hang()
        """)
    with running(box, "run", script):
        box.ready(1)
        wait_until(lambda: stacks(box)["summary"].startswith("rank 0 is uninterruptible"))
        (box.path / "fifo").write_text("")


def test_another_program_is_described_by_its_state(box):
    script = box.shell_script("echo 0 > .ready; mv .ready ready.0; exec sleep 3600")
    with running(box, "torchrun --no-python", script):
        box.ready(1)
        expected = "rank 0 is sleeping (no stack: it is not Python)"
        wait_until(lambda: stacks(box)["summary"] == expected)


LOADING = """
class Data(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 0:
            ready()
            signal.pause()
        return index

def load_batch():
    next(iter(DataLoader(Data(), num_workers=2)))

load_batch() if RANK == 1 else loss.backward()
"""

FRAMEWORKS = {
    "torch": """
import torch
from torch.utils.data import DataLoader, Dataset
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
loss = model(torch.ones(2)).sum()
""",
    "paddle": """
import paddle
from paddle.io import DataLoader, Dataset
paddle.distributed.init_parallel_env()
model = paddle.DataParallel(paddle.nn.Linear(2, 2))
loss = model(paddle.ones([1, 2])).sum()
""",
}


@pytest.mark.framework
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_stuck_data_loader_is_blamed_and_not_the_rank_that_waits(box, framework):
    script = box.script(FRAMEWORKS[framework] + LOADING)
    with running(box, "run --backend gloo --nproc_per_node 2", script, env=QUIET):
        loader = box.told("ready.1")
        lines = box.read(script).splitlines()
        call = lines.index("def load_batch():") + 2
        pause = lines.index("            signal.pause()") + 1
        expected = (
            f"rank 1 is in `load_batch` at worker.py:{call}, waiting for its data loader, whose "
            f"process {loader} is in `__getitem__` at worker.py:{pause}; rank 0 waits in `backward`"
        )
        wait_until(lambda: stacks(box)["summary"] == expected)
