"""The cause is found from when errors began, main threads, stacks and sequence numbers."""

import os
import re
import signal
import sys

import pytest
from failures import cause_of, last_failure, quoted, run_to_failure, shared_failure
from fleets import PACKAGE
from frameworks import QUIET
from harness import FOREVER, wait_until
from nodes import Nodes, await_words

PYTHONS = [sys.executable, *filter(None, os.environ.get("LONGBOAT_TEST_PYTHONS", "").split(":"))]

# Errors closer together than the pause count as simultaneous.
HELPERS = """
import atexit, contextlib, threading, traceback
def linger():
    tell("raised")
    hang()
def some_time_after(name):
    wait_for(name)
    time.sleep(0.5)
def load():
    raise KeyError("label")
"""


def script_of(box, body):
    return box.script(HELPERS + body)


def on_two_nodes(box, port, flags, body, status=1):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 {flags}", HELPERS + body)
    await_words(nodes.start("a", "--rank 0"), "1 of 2")
    nodes.start("b")
    return shared_failure(nodes, status)


@pytest.fixture(params=["run", "torchrun", "two nodes"])
def failure_of_four(request, box, port):
    def run(body, flags="--cause-timeout 0.1", status=1):
        if request.param == "two nodes":
            return on_two_nodes(box, port, f"--nproc_per_node 2 {flags}", body, status)
        line = f"{request.param} --nproc_per_node 4 {flags}"
        return run_to_failure(box, line, script_of(box, body), status=status)

    return run


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("KeyError('label')", "RuntimeError('fabric said 0x1f')"),
        ("RuntimeError('shard 12 is gone')", "ValueError('fabric said 0x1f')"),
        ("ConnectionResetError('shard 12 is gone')", "RuntimeError('fabric said 0x1f')"),
    ],
)
def test_the_first_to_raise_is_the_cause_whatever_its_peers_print(failure_of_four, first, later):
    failure = failure_of_four(f"""
if RANK == 2:
    atexit.register(linger)
    raise {first}
some_time_after("raised") if RANK == 1 else hang()
raise {later}
""")
    assert cause_of(failure) == (2, "stuck_raising") and f"raise {first}" in quoted(failure)
    (error,) = failure["errors"]
    assert error["ranks"] == "1" and error["exception"].endswith(": fabric said 0x1f")


def test_an_exception_in_a_finally_block_is_found_before_it_is_printed(failure_of_four):
    failure = failure_of_four("""
if RANK == 3:
    try:
        load()
    finally:
        linger()
wait_for("raised")
raise RuntimeError("fabric said 0x1f")
""")
    assert cause_of(failure) == (3, "stuck_raising")
    assert "KeyError: 'label'" in quoted(failure) and "in load" in quoted(failure)


def test_a_rank_that_survived_its_traceback_is_no_cause(failure_of_four):
    failure = failure_of_four("""
if RANK == 2:
    try:
        load()
    except KeyError:
        traceback.print_exc()
    linger()
some_time_after("raised") if RANK == 1 else hang()
raise RuntimeError("loss is NaN")
""")
    assert cause_of(failure) == (1, "exit") and "label" not in str(failure)


def test_a_later_connection_error_of_a_rank_that_stays_is_shown_too(box):
    body = """
atexit.register(lambda: (ready(), hang()))
some_time_after("ready.0") if RANK else load()
raise ConnectionResetError("the bucket hung up")
"""
    failure = run_to_failure(box, "run --nproc_per_node 2 --exit-timeout 3", script_of(box, body))
    assert failure["errors"] == [
        {"ranks": "1", "exception": "ConnectionResetError: the bucket hung up"}
    ]


def test_the_first_to_raise_may_exit_by_itself(box):
    script = script_of(
        box,
        """
if RANK == 1:
    atexit.register(lambda: (tell("raised"), wait_for("go"), os._exit(7)))
    load()
some_time_after("raised")
raise RuntimeError("fabric said 0x1f")
""",
    )
    job = box.start(f"run --nproc_per_node 2 --cause-timeout {FOREVER} --exit-timeout 0", script)
    box.told("raised")
    wait_until(lambda: box.events("worker_exited"))
    box.touch("go")
    job.finish(7)
    assert cause_of(last_failure(box)) == (1, "exit")


@pytest.mark.parametrize("count", [3, 24])
def test_no_ranks_exception_is_dropped(box, count):
    script = script_of(
        box,
        f"""
atexit.register(lambda: (ready(), wait_for(*(f"ready.{{i}}" for i in range({count})))))
raise ValueError(f"shard <{{RANK}}>" + "\\nadvice" * 20)
""",
    )
    report = box.run(f"run --nproc_per_node {count}", script, status=1).report
    assert all(f"ValueError: shard <{rank}>" in report for rank in range(count))
    assert len(report.splitlines()) <= 15


STAYS = {
    "atexit": "atexit.register(hang); load()",
    "atexit in C": "atexit.register(time.sleep, 3600); load()",
    "thread": "threading.Thread(target=hang).start(); load()",
    "finally": "try:\n    load()\nfinally:\n    hang()",
    "nested": """
def train():
    try:
        load()
    finally:
        try:
            hang()
        except Exception:
            pass
try:
    train()
except (OSError, KeyboardInterrupt):
    pass
except Exception:
    raise
""",
    "except": "try:\n    load()\nexcept KeyError:\n    hang()\n    raise",
    "with": """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor() as pool:
    pool.submit(hang)
    load()
""",
    "generator": """
@contextlib.contextmanager
def group():
    try:
        yield
    finally:
        hang()
with group():
    load()
""",
    "sys.exit": """
def main():
    try:
        load()
    except Exception:
        traceback.print_exc()
        sys.exit(1)
threading.Thread(target=hang).start()
main()
""",
    "sys.exit at the top": """
threading.Thread(target=hang).start()
try:
    load()
except KeyboardInterrupt:
    pass
except Exception:
    traceback.print_exc()
    raise SystemExit(2)
""",
    "logged and returned": """
def main():
    try:
        load()
    except Exception:
        import logging
        logging.exception("training failed")
        return 1
atexit.register(time.sleep, 3600)
sys.exit(main())
""",
    "a thread that prints": """
def monitor():
    while True:
        print("idle", flush=True), time.sleep(0.05)
threading.Thread(target=monitor).start()
try:
    load()
except Exception:
    traceback.print_exc()
    sys.exit("giving up")
""",
    "deep": """
def dive(depth):
    dive(depth - 1) if depth else load()
sys.excepthook = lambda *_: None
atexit.register(hang)
dive(300)
""",
    "silent hook": "sys.excepthook = lambda *_: None; atexit.register(hang); load()",
}


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("how", STAYS)
def test_a_rank_that_raised_and_stays_fails_the_job(box, python, how):
    script = script_of(box, f"RANK or hang()\n{STAYS[how]}")
    line = "torchrun --nproc-per-node 2 --exit-timeout 0.3 --python"
    failure = run_to_failure(box, line, python, script)
    line = box.read(script).splitlines().index('    raise KeyError("label")') + 1
    assert cause_of(failure) == (1, "stuck_raising") and failure["stopped"] == "0"
    assert "KeyError: 'label'" in quoted(failure) and f"line {line}, in load" in quoted(failure)


def test_it_does_so_on_any_node_and_behind_a_wrapper(box, port):
    body = f"RANK or hang()\n{STAYS['thread']}"
    assert cause_of(on_two_nodes(box, port, "--exit-timeout 0.3", body)) == (1, "stuck_raising")
    wrapper = box.shell_script(f"python3 {script_of(box, STAYS['finally'])}; echo done")
    assert "KeyError" in box.run("run --exit-timeout 0.3", wrapper, status=1).report


def test_it_is_restarted_and_is_no_hang(box):
    script = script_of(box, f"ATTEMPT and sys.exit(0)\n{STAYS['thread']}")
    box.run("run --exit-timeout 0 --hang-timeout 1 --max-restarts 1", script)
    assert box.events("attempt_failed")[0]["cause"]["reason"] == "stuck_raising"


def test_a_wrapper_may_go_on_after_its_python_has_failed(box):
    first = box.script(HELPERS + "atexit.register(time.sleep, 0.1); load()", "first.py")
    second = box.script("raise ValueError('the last word')", "second.py")
    wrapper = box.shell_script(f"python3 {first}; sleep 4.5; python3 {second}")
    failure = run_to_failure(box, "run --exit-timeout 4", wrapper)
    assert cause_of(failure) == (0, "exit")
    assert "last word" in quoted(failure) and "label" not in quoted(failure)


def test_a_worker_that_started_warm_is_watched_too(box):
    body = f"ATTEMPT or (wait_for('go'), sys.exit(3))\n{STAYS['finally']}"
    job = box.start("torchrun --standby --max-restarts 1 --exit-timeout 0.3", script_of(box, body))
    wait_until(lambda: list(box.state.rglob("events.jsonl")) and box.events("standbys_ready"))
    box.touch("go")
    assert "KeyError: 'label'" in job.finish(1).report and box.events("worker_started_warm")


# Each does its work where a failing rank would linger. The last shows that the limit has passed.
SURVIVORS = """
def work():
    ready()
    hang()
def in_finally():
    try:
        load()
    finally:
        work()
class Retry:
    def __enter__(self):
        pass
    def __exit__(self, *_):
        work()
        return True
if RANK == 0:
    try:
        load()
    except KeyError:
        traceback.print_exc()
        work()
if RANK == 1:
    try:
        in_finally()
    except LookupError:
        pass
if RANK == 2:
    with contextlib.suppress(KeyError):
        in_finally()
if RANK == 3:
    with Retry():
        load()
if RANK == 4:
    try:
        load()
    except KeyError:
        traceback.print_exc()
    threading.Thread(target=work).start()
if RANK == 5:
    try:
        sys.exit(0)
    finally:
        work()
if RANK == 6:
    atexit.register(work)
    sys.exit(0)
if RANK == 7:
    with Retry():
        in_finally()
if RANK == 8:
    class Transient(RuntimeError, LookupError):
        pass
    try:
        try:
            raise Transient
        finally:
            work()
    except IndexError:
        raise
    except LookupError:
        pass
if RANK == 9:
    class Loader:
        def __del__(self):
            in_finally()
    Loader()
if RANK == 10:
    import subprocess
    def run_tool():
        threading.main_thread().join()
        subprocess.run([sys.executable, "tool.py"])
        work()
    threading.Thread(target=run_tool).start()
if RANK == 11:
    def attempt():
        try:
            load()
        except KeyError:
            traceback.print_exc()
            raise
    with contextlib.suppress(KeyError):
        attempt()
    threading.Thread(target=work).start()
if RANK == 12:
    code = compile(open("edited.py").read(), os.path.abspath("edited.py"), "exec")
    time.sleep(0.05)  # a process's start is known to a tick
    with open("edited.py", "a") as file:
        file.write("    raise\\n")
    exec(code)
if RANK == 14:
    try:
        load()
    except KeyError:
        if RANK:
            work()
        raise
if RANK == 15:
    from longboat import heartbeat
    def train():
        ready()
        while True:
            heartbeat(), time.sleep(0.01)
    try:
        load()
    except KeyError:
        train()
        raise
if RANK in (16, 17):
    class Items:
        def fail(self, error):
            try:
                raise error
            finally:
                work()
        def __getattr__(self, name):
            self.fail(AttributeError(name))
        def __getitem__(self, index):
            self.fail(IndexError(index))
    hasattr(Items(), "size") if RANK == 16 else list(Items())
if RANK == 13:
    some_time_after("ready.0"), wait_for(*(f"ready.{rank}" for rank in range(18) if rank != 13))
    time.sleep(1)
    atexit.register(hang)
    raise ValueError("the only failure")
"""


@pytest.mark.parametrize("python", PYTHONS)
def test_a_rank_that_may_survive_is_left_alone(box, python):
    box.script("try:\n    1 / 0\nexcept Exception:\n    work()\n", "edited.py")
    box.script("raise OSError('no network')", "tool.py")
    line = "run --nproc_per_node 18 --exit-timeout 0.3 --python"
    failure = run_to_failure(box, line, python, script_of(box, SURVIVORS), env=PACKAGE)
    assert cause_of(failure) == (13, "stuck_raising")


def test_an_uncaught_group_fails_the_job_too(box):
    body = "atexit.register(hang)\nsys.excepthook = lambda *_: None\n"
    script = script_of(box, body + "raise ExceptionGroup('tasks', [KeyError()])")
    assert "ExceptionGroup: tasks" in box.run("run --exit-timeout 0.3", script, status=1).report


def test_a_rank_that_has_raised_finishes_the_save_that_it_is_in(box):
    body = """
try:
    load()
finally:
    with open("last.pt", "w") as file:
        wait_for("go")
        file.write("whole")
"""
    job = box.start("run --exit-timeout 1", script_of(box, body))
    wait_until(lambda: (box.path / "last.pt").exists() and box.events("signal_deferred"))
    box.touch("go")
    assert "KeyError: 'label'" in job.finish(1).report and box.read("last.pt") == "whole"


PRINTERS = {
    "cpython": "main()",
    "rich": "import rich.traceback; rich.traceback.install(show_locals=True); main()",
    "typer": "import typer; typer.run(main)",
}
DEEP = """
def dive(depth):
    dive(depth - 1) if depth else fail()
def main():
    dive(40)
def chatter():
    advice = "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\\n"
    warning = "[rank0]:[W103 10:00:00.1 TCPStore.cpp:125] recvValue: Connection reset by peer\\n"
    sys.stderr.write((advice + warning) * 3000)
atexit.register(chatter)
"""
LONG = "shard 12 of /data/corpus/part-000000000000000000000012.arrow has no column named label"


@pytest.mark.framework
@pytest.mark.parametrize("printer", PRINTERS)
@pytest.mark.parametrize(
    "env",
    [
        {"COLUMNS": 30},
        {"COLUMNS": 61, "PYTHONIOENCODING": "ascii"},
        {"COLUMNS": 200, "FORCE_COLOR": 1},
    ],
    ids=str,
)
def test_a_traceback_is_read_from_any_printer_at_any_width(box, printer, env):
    body = f"def fail():\n    raise ValueError({LONG!r})\n{DEEP}{PRINTERS[printer]}"
    report = box.run("run --show-ranks none", script_of(box, body), status=1, env=env).report
    assert re.search(r'error +File ".*/worker.py", line \d+, in fail\n +raise', report)
    assert box.events("attempt_failed")[0]["cause"]["exception"] == f"ValueError: {LONG}"
    assert "TCPStore" not in report and "CUDA" not in report


@pytest.mark.framework
@pytest.mark.parametrize("printer", ["cpython", "rich"])
def test_a_group_is_classified_by_its_members_and_a_note_is_kept(box, printer):
    body = """
def fail():
    try:
        load()
    except KeyError as error:
        error.add_note("in shard 12")
        if RANK == 0:
            raise
        inner = ExceptionGroup("inner", [error])
    raise ExceptionGroup("tasks", [inner, ConnectionResetError("peer")])
"""
    script = script_of(box, f"RANK = int(sys.argv[1])\n{body}{DEEP}{PRINTERS[printer]}")
    assert "in shard 12" in box.run("run --show-ranks none", script, 0, status=1).report
    report = box.run("run --show-ranks none", script, 1, status=1).report
    assert "ExceptionGroup: tasks" in report and "in load" in report
    assert re.search(r"  KeyError: 'label'\n +ConnectionResetError: peer", report)


CRASH = """
import ctypes
def crash():
    {}
others = [threading.Thread(target=hang, daemon=True).start() for _ in range(80)]
thread = threading.Thread(target=crash)
thread.start(), thread.join()
"""


def location_of(box, code):
    return f'worker.py", line {box.read("worker.py").splitlines().index("    " + code) + 1}'


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize(
    ("code", "number"), [("ctypes.string_at(0)", signal.SIGSEGV), ("os.abort()", signal.SIGABRT)]
)
def test_a_crash_shows_the_line_of_its_thread(box, python, code, number):
    script = script_of(box, CRASH.format(code))
    report = box.run("torchrun --python", python, script, status=128 + number).report
    assert f"{location_of(box, code)}, in crash" in report


def test_a_crash_outside_python_shows_the_main_threads_line(box):
    code = (
        "libc.pthread_create(ctypes.byref(ctypes.c_long()), None, libc.abort, None), libc.pause()"
    )
    script = script_of(box, f"import ctypes\nlibc = ctypes.CDLL(None)\nif True:\n    {code}")
    report = box.run("run", script, status=128 + signal.SIGABRT).report
    assert "in a thread with no Python code" in report and location_of(box, code) in report


def test_the_crash_of_a_child_does_not_hide_the_ranks_exception(box):
    body = """
try:
    load()
except KeyError:
    traceback.print_exc()
    os.fork() or os.abort()
    os.wait()
    sys.exit(1)
"""
    box.run("run", script_of(box, body), status=1)
    assert box.events("attempt_failed")[0]["cause"]["exception"] == "KeyError: 'label'"


@pytest.mark.framework
def test_paddles_signal_handler_does_not_hide_the_line(box):
    (box.path / "site").mkdir()
    (box.path / "site/sitecustomize.py").write_text("import sys; sys.is_customized = True")
    checks = "assert sys.is_customized and os.environ['PYTHONPATH'] == 'site'\n"
    script = script_of(box, checks + "import paddle\n" + CRASH.format("ctypes.string_at(0)"))
    job = box.run("run", script, status=128 + signal.SIGSEGV, env={"PYTHONPATH": "site", **QUIET})
    assert f"{location_of(box, 'ctypes.string_at(0)')}, in crash" in job.report
    assert "detected by the operating system" in box.read("log/workerlog.0")


@pytest.mark.framework
def test_nor_does_it_with_standbys(box):
    body = "import paddle\npaddle.distributed.init_parallel_env()\nRANK or hang()\n"
    script = script_of(box, body + CRASH.format("ctypes.string_at(0)"))
    line = "run --nproc_per_node 2 --standby --max-restarts 1"
    env = {"PADDLE_DISTRI_BACKEND": "gloo", **QUIET}
    job = box.run(line, script, status=128 + signal.SIGSEGV, env=env)
    assert f"{location_of(box, 'ctypes.string_at(0)')}, in crash" in job.report


def test_the_fault_handler_can_be_turned_off(box):
    script = box.script("import faulthandler; sys.exit(faulthandler.is_enabled())")
    box.run("run", script, env={"PYTHONFAULTHANDLER": ""})


# Rank 0 gives up first. Ranks 1 and 3 would wait for much longer, in another group.
GLOO = """
import datetime, torch, torch.distributed as dist
dist.init_process_group("gloo")
short_group = dist.new_group([0, 2])
dist.barrier()
def load_batch():
    time.sleep(3600)
if RANK == 2:
    load_batch()
if RANK == 0:
    some_time_after(".")
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1), short_group)
dist.all_reduce(torch.ones(1), group=short_group if RANK == 0 else None)
"""


@pytest.mark.framework
def test_after_a_real_time_out_the_suspect_is_outside_the_collective(box, port):
    failure = on_two_nodes(box, port, "--nproc_per_node 2 --cause-timeout 0", GLOO)
    suspect = failure["suspect"]
    assert cause_of(failure) == (0, "timed_out")
    assert (suspect["ranks"], suspect["other_stopped"]) == ("2", "1,3")
    assert suspect["was_stopped"] and suspect["is_outside"]
    assert "`load_batch` at worker.py" in suspect["where"]


# As NCCL's watchdog logs a time-out. Every rank's stack is the same, as on GPUs it often is.
WATCHDOG = """
def log(text):
    group = f"[PG ID 0 PG GUID 0(default_pg) Rank {RANK}]"
    stamp = f"[rank{RANK}]:[E103 10:00:00.1 ProcessGroupNCCL.cpp:632]"
    os.write(2, f"{stamp} {group} {text}\\n".encode())
entered = 41 if RANK == 2 else 44
log("Received a dump signal due to a collective timeout from  rank 0 and we will try our best to "
    f"dump the debug info. Last enqueued NCCL work: {entered}, last completed NCCL work: 41.")
ready()
wait_for("ready.0", "ready.1", "ready.2", "ready.3")
if RANK in ABORTING:
    os.write(2, b"terminate called after throwing an instance of 'c10::DistBackendError'\\n"
        b"  what():  Process group watchdog thread terminated with exception: Watchdog caught "
        b"collective operation timeout: WorkNCCL(SeqNum=42, OpType=ALLREDUCE)\\n")
    os.abort()
hang()
"""


@pytest.mark.parametrize("aborting", [[0], [0, 1, 3]])
def test_after_a_time_out_the_suspect_is_behind_in_sequence(failure_of_four, aborting):
    failure = failure_of_four(f"ABORTING = {aborting}" + WATCHDOG, status=128 + signal.SIGABRT)
    assert failure["cause"]["reason"] == "timed_out"
    assert (failure["suspect"]["ranks"], failure["suspect"]["awaited"]) == ("2", 42)
