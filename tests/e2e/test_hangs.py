"""Hangs, late ranks, and survivors that are stuck."""

import os
import re
import signal
import subprocess

import pytest
from fleets import PACKAGE
from frameworks import QUIET
from harness import FOREVER, column, state_of, wait_until
from nodes import Nodes, await_words
from watching import await_status, stacks, status

# Output is progress, so nothing is printed until every rank is where it will stay.
HANGING = """
import ctypes
def load_batch():
    ready(); ctypes.PyDLL(None).sleep(3600)
def all_reduce():
    ready(); time.sleep(3600)
if ATTEMPT == 0:
    if RANK == 0:
        subprocess.Popen(["sh", "-c", "until [ -e go ]; do sleep 0.01; done; echo step"])
    load_batch() if RANK == 2 else all_reduce()
"""
HANGS = f"--hang-timeout 0.3 --startup-timeout {FOREVER} --shutdown-timeout {FOREVER}"


def hung_in_startup(box, line, script, **options):
    """Runs a job that must hang, and returns whether --startup-timeout was the limit."""
    report = box.run(line, script, status=124, **options).report
    (failure,) = box.events("attempt_failed")
    assert failure["cause"]["reason"] == "hung"
    in_startup = failure["hang"]["in_startup"]
    assert ("--startup-timeout" if in_startup else "--hang-timeout") in report
    return in_startup


def test_a_hang_names_the_odd_rank_out_and_exits_124(box):
    job = box.start(f"torchrun --nproc-per-node 4 {HANGS}", box.script(HANGING))
    pids = box.ready(4)
    box.touch("go")
    report = job.finish(124).report
    assert report.startswith("longboat: job failed: it hung, with no progress for 0.3 s")
    assert "rank 2 is in `load_batch` at worker.py:" in report and "ranks 0, 1, 3 " in report
    assert f"pid {pids[2]}" in report and len(report.splitlines()) <= 15
    (failure,) = box.events("attempt_failed")
    assert (failure["cause"]["reason"], failure["cause"]["rank"]) == ("hung", 2)
    (stacks,) = box.state.rglob("stacks.0.txt")
    assert "load_batch" in stacks.read_text() and "all_reduce" in stacks.read_text()


def test_a_hang_on_another_node_is_found_and_followed_by_a_restart(box, port):
    line = f"run --master 127.0.0.1:{port} --nnodes 2 --nproc_per_node 2 --max_restart 1 {HANGS}"
    nodes = Nodes(box, line, HANGING)
    nodes.join("ab")
    box.ready(4)
    box.touch("go")
    nodes.finish()
    for name in "ab":
        (failure,) = nodes.events(name, "attempt_failed")
        cause = failure["cause"]
        assert (cause["reason"], cause["rank"], cause["node_rank"]) == ("hung", 2, 1)
        assert "load_batch" in failure["hang"]["summary"]
    assert column(nodes.events("b", "attempt_started"), "restarts") == [0, 1]


def test_a_stopped_rank_is_named_as_such(box):
    job = box.start(f"run --nproc_per_node 2 {HANGS}", box.script(HANGING))
    stopped = box.ready(2)[1]
    os.kill(stopped, signal.SIGSTOP)
    wait_until(lambda: state_of(stopped) == "T")
    box.touch("go")
    assert "rank 1 is stopped" in job.finish(124).report


def test_a_hung_program_with_no_stack_gets_no_empty_row(box):
    script = box.shell_script("echo started; exec sleep 3600")
    report = box.run("run --hang-timeout 0.1", script, status=124).report
    assert "it hung" in report and "(none)" not in report


def test_a_rank_that_has_ended_is_named_as_such(box):
    job = box.start(
        f"run --nproc_per_node 3 {HANGS}", box.script(f"RANK == 2 and sys.exit(){HANGING}")
    )
    box.ready(2)
    wait_until(lambda: box.events("worker_exited"))
    box.touch("go")
    assert "rank 2 has ended" in job.finish(124).report


def test_the_hang_timeout_does_not_apply_to_start_up(box):
    box.run(f"torchrun {HANGS}", box.script("time.sleep(1)"))


def test_start_up_has_its_own_timeout(box):
    line = f"torchrun --hang-timeout {FOREVER} --startup-timeout 0.2"
    assert hung_in_startup(box, line, box.script("hang()"))
    assert "needs --hang-timeout" in box.refused("run --startup-timeout 5")


def test_output_from_one_rank_on_another_node_is_progress(box, port):
    body = """
        for _ in range(350 * RANK):
            print("step"); time.sleep(0.01)
        tell("done") if RANK else (wait_for("done"), time.sleep(0.7))
        os._exit(0)
    """
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --hang-timeout 2", body)
    nodes.join("ab")
    nodes.finish()
    assert nodes.events("a", "attempt_failed") == []


def test_once_there_are_heartbeats_output_is_no_progress(box):
    body = """
        import longboat
        longboat.heartbeat(7)
        while True:
            print("still here"); time.sleep(0.01)
    """
    box.run(f"torchrun {HANGS}", box.script(body), env=PACKAGE, status=124)
    assert box.events("attempt_ended")[0]["step"] == 7


WARNINGS = """
import logging, warnings
warnings.simplefilter("always")
print("step 1")
for count in range(10**9):
    warnings.warn(f"the loader is slow: {count}")
    logging.getLogger("library").log(30, "Retrying after %d s", count)
    os.write(2, f"[rank0]:[W103 {time.strftime('%T')}.{count} TCPStore.cpp:125] recvValue failed\\n"
             f"Exception raised from recvBytes\\nframe #0: f + {count:#x}\\n\\n".encode())
    time.sleep(0.01)
"""


def test_repeated_warnings_are_no_progress(box):
    assert not hung_in_startup(box, f"torchrun {HANGS}", box.script(WARNINGS))


BEATER = "import longboat\ndef train():\n    longboat.heartbeat(); tell('stepped'); hang()\n"
NOISY_IMPORTS = {
    "in the script": f"print('a notice'); time.sleep(1)\n{BEATER}train()",
    "in a module": "import beater; print('a notice'); time.sleep(1); beater.train()",
    "after a slow import": "import slow, beater; beater.train()",
}


@pytest.mark.parametrize("name", NOISY_IMPORTS)
def test_output_before_the_first_heartbeat_does_not_end_start_up(box, name):
    box.script(BEATER, "beater.py")
    box.script("print('a notice'); time.sleep(1)", "slow.py")
    script = box.script(NOISY_IMPORTS[name])
    assert not hung_in_startup(box, f"torchrun {HANGS}", script, env=PACKAGE)
    assert (box.path / "stepped").exists()


def test_a_script_that_prints_and_never_reaches_its_heartbeat_hangs_in_start_up(box):
    line = f"torchrun --hang-timeout {FOREVER} --startup-timeout 0.3"
    script = box.script(f"print('a notice')\n{BEATER}hang()")
    assert hung_in_startup(box, line, script, env=PACKAGE)


def test_a_script_that_imports_the_package_for_something_else_goes_by_its_output(box):
    script = box.script("import longboat  # no longboat.heartbeat() here\nprint('step'); hang()")
    box.run(f"torchrun {HANGS}", script, env=PACKAGE, status=124)


def test_a_silence_is_warned_of_once_and_nothing_is_stopped(box, port):
    body = """
        import longboat
        def load_batch():
            wait_for("go")
        ready(); wait_for("ready.0", "ready.1")
        if RANK == 1:
            longboat.heartbeat(); load_batch(); longboat.heartbeat()
        wait_for("finish")
    """
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --hang-warning 500ms", body)
    first, second = nodes.join("ab", env=PACKAGE)

    def warnings():
        return [each for each in nodes.events("a", "hang_warning") if not each["in_startup"]]

    wait_until(warnings)
    await_status(box, second.pid, lambda seen: seen["progress_age"] > 1.5)
    assert re.search(r"last progress [\d.]+ s ago", box.run("status", second.pid).out)
    (warning,) = warnings()
    assert warning["seconds"] >= 0.5 and "rank 1 is in `" in warning["summary"]
    assert f"no progress for 0.5 s (--hang-warning): {warning['summary']}\n" in first.err
    box.touch("go")
    wait_until(lambda: len(warnings()) == 2)
    assert nodes.events("a", "progress_resumed")[-1]["seconds"] > 1.5
    nodes.finish()
    page = box.run("report log -o -").out
    assert "Hang warnings" in page and '<i class="hang"' in page


def test_the_warning_comes_after_ten_minutes_unless_it_is_switched_off(box):
    assert re.search(r"--hang-warning SECONDS[^-]*Default:\s+10m", box.run("run --help").out)
    job = box.start("torchrun --hang-warning 0", box.script("ready(); wait_for('finish')"))
    box.ready(1)
    assert status(box, job.pid)["progress_age"] is None
    assert "no progress yet" in box.run("status", job.pid).out
    box.touch("finish")
    job.finish()
    assert box.events("hang_warning") == []


def test_a_hung_job_whose_workers_then_exit_with_0_has_still_failed(box):
    body = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)); print('step'); hang()"
    box.run(f"torchrun {HANGS}", box.script(body), status=124)


def test_after_a_hang_a_worker_that_stays_idle_loses_its_grace_time(box):
    body = "signal.signal(signal.SIGTERM, lambda *_: 0); print('step'); time.sleep(3600)"
    job = box.run(f"torchrun {HANGS}", box.script(body), status=124)
    assert "rank 0 is stuck in a call, and has not moved since SIGTERM" in job.err


def test_a_stopped_rank_is_named_and_the_headline_shows_that_the_others_go_on(box):
    body = """
        import longboat
        longboat.heartbeat(0); ready()
        for step in range(10**9):
            if os.path.exists("finish"):
                break
            longboat.heartbeat(step); time.sleep(0.01)
    """
    job = box.start("torchrun --nproc-per-node 2", box.script(body), env=PACKAGE)
    pid = box.told("ready.1")
    os.kill(pid, signal.SIGSTOP)
    await_words(job, f"rank 1 was stopped by SIGSTOP; 'kill -CONT {pid}'")
    wait_until(lambda: re.search(r" to [\d.]+ steps a second", box.run("status", job.pid).out))
    os.kill(pid, signal.SIGCONT)
    box.touch("finish")
    assert job.finish().err.count("was stopped") == 1


def test_options_that_would_do_nothing_or_something_else_are_refused(box):
    assert "needs --health-check" in box.refused("run --health-check-timeout 5")
    assert "--standby takes no value" in box.refused("torchrun --standby true")
    assert "script" not in box.run("restart job --now", status=2).err


def test_a_rank_that_is_persistently_late_is_named(box):
    body = """
        import longboat
        ready(); wait_for("ready.0", "ready.1", "ready.2")
        while not os.path.exists("finish"):
            step = int(time.time() * 5) + 1
            time.sleep(max(step / 5 + (0.1 if RANK == 1 else 0) - time.time(), 0))
            longboat.heartbeat(step)
    """
    job = box.start("torchrun --nproc-per-node 3", box.script(body), env=PACKAGE)
    box.ready(3)
    wait_until(lambda: box.events("rank_late"))
    box.touch("finish")
    job.finish()
    assert set(column(box.events("rank_late"), "rank")) == {1}
    assert box.events("rank_late")[0]["text"] in job.err


SURVIVOR = """
import ctypes
if ATTEMPT == 0 and RANK == 0:
    wait_for("ready.1", "crash"); sys.exit(3)
def save(*_):
    time.sleep(1.5); tell("saved"); sys.exit(0)
def block():
    # As a collective does, it carries on when a signal interrupts it.
    libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(lock); ready(); libc.pthread_mutex_lock(lock)
if ATTEMPT == 0:
"""


def crash_beside(box, body, flags):
    line = f"torchrun --nproc-per-node 2 --max-restarts 1 --shutdown-timeout {FOREVER} {flags}"
    job = box.start(line, box.script(f"{SURVIVOR}    {body}"), env=PACKAGE)
    survivor = box.told("ready.1")
    wait_until(lambda: state_of(survivor) == "S")
    box.touch("crash")
    return job.finish()


@pytest.mark.parametrize(
    ("handler", "words"),
    [("save", "is stuck in a call"), ("signal.SIG_IGN", "is idle, and ignores SIGTERM")],
)
def test_a_survivor_that_cannot_act_on_its_signal_does_not_hold_up_a_restart(box, handler, words):
    body = f"signal.signal(signal.SIGTERM, {handler}); block()"
    assert f"rank 1 {words}" in crash_beside(box, body, "--stuck-timeout 0.2").err
    assert box.events("attempt_failed")[0]["cause"]["rank"] == 0


SAVING_SECTION = "__import__('longboat').section('dump', saving=True)(save)()"
WRITER = "['sh', '-c', 'for i in $(seq 150); do echo >> part; sleep 0.01; done; touch saved']"


@pytest.mark.parametrize(
    ("body", "flags"),
    [
        ("signal.signal(15, save); ready(); hang()", "--stuck-timeout 1"),
        (
            f"signal.signal(15, signal.SIG_IGN); ready(); subprocess.run({WRITER})",
            "--stuck-timeout 1",
        ),
        (f"signal.signal(15, lambda *_: {SAVING_SECTION}); ready(); hang()", "--stuck-timeout 0.2"),
        (
            "signal.signal(15, lambda *_: 0); ready(); time.sleep(4); tell('saved')",
            "--standby --hang-timeout 3600",
        ),
    ],
)
def test_a_survivor_that_may_be_saving_keeps_its_grace_time(box, body, flags):
    crash_beside(box, body, flags)
    assert (box.path / "saved").exists()


SPINNER = """
#include <pthread.h>
#include <time.h>
#include <unistd.h>
static void *watch(void *name) { pthread_setname_np(pthread_self(), name); for (;;) pause(); }
void start_group(void) { pthread_create(&(pthread_t){0}, 0, watch, "pt_nccl_watchdg"); }
void spin(int seconds) { for (time_t end = time(0) + seconds; time(0) < end;); }
"""


@pytest.mark.parametrize("is_used", [False, True])
def test_a_busy_survivor_is_taken_to_wait_for_nccl_only_if_that_is_in_use(box, is_used):
    (box.path / "nccl.c").write_text(SPINNER)
    build = "cc -D_GNU_SOURCE -shared -fPIC -o libnccl.so.2 nccl.c"
    subprocess.run(build.split(), cwd=box.path, check=True)
    body = f"""
        import ctypes
        RANK == 0 and (wait_for("ready.1"), sys.exit(0 if ATTEMPT else 3))
        if RANK == 1 and ATTEMPT == 0:
            nccl = ctypes.CDLL("./libnccl.so.2")
            {is_used} and (nccl.start_group(), time.sleep(0.1))
            signal.signal(signal.SIGTERM, lambda *_: 0)
            ready(); nccl.spin({FOREVER if is_used else 3}); tell("computed")
    """
    line = f"torchrun --nproc-per-node 2 --max-restarts 1 --shutdown-timeout {FOREVER}"
    job = box.run(f"{line} --stuck-timeout 1", box.script(body))
    assert ("rank 1 is stuck in a call" in job.err) == is_used
    assert (box.path / "computed").exists() != is_used


@pytest.mark.framework
def test_real_ranks_that_wait_in_a_collective_are_told_from_the_odd_one_and_killed(box):
    body = """
        out = os.dup(1)
        for fd in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
        import torch, torch.distributed as dist
        def load_batch():
            ready(); wait_for("go"); os.write(out, b"step"); time.sleep(3600)
        def stay(*_):
            time.sleep(3600) if RANK != 1 else (wait_for("finish"), sys.exit(0))
        dist.init_process_group("gloo")
        signal.signal(signal.SIGTERM, stay)
        load_batch() if RANK == 1 else ready()
        dist.all_reduce(torch.ones(1))
    """
    line = f"run --nproc_per_node 3 {HANGS} --stuck-timeout {FOREVER}"
    job = box.start(line, box.script(body), env=QUIET)
    box.ready(3)
    wait_until(lambda: "ranks 0, 2 wait in `all_reduce`" in stacks(box)["summary"])
    box.touch("go")
    await_words(job, "rank 0 is stuck in a collective")
    await_words(job, "rank 2 is stuck in a collective")
    box.touch("finish")
    report = job.finish(124).report
    assert "rank 1 is in `load_batch` at worker.py:" in report
    assert "ranks 0, 2 wait in `all_reduce`" in report
