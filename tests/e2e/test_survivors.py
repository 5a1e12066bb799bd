"""However a job ends, nothing of it is left."""

import ctypes
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import FOREVER, LONGBOAT, children_of, column, state_of, wait_until

# Each worker leaves a daemon and a child, which both ignore SIGTERM and hold its output open.
LEAVES_PROCESSES = """
def leave(name, detach):
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if detach:
            os.setsid()
            if os.fork():
                os._exit(0)
        tell(name)
        hang()
    wait_for(name)
leave(f"daemon.{RANK}", detach=True)
leave(f"child.{RANK}", detach=False)
ready()
wait_for(f"exit.{RANK}")
sys.exit(int(sys.argv[1]))
"""


def start_with_leftovers(box, status=0):
    line = f"run --backend gloo --nproc_per_node 2 --shutdown-timeout {FOREVER}"
    job = box.start(line, box.script(LEAVES_PROCESSES), status)
    box.ready(2)
    assert len(box.processes()) >= 8
    assert list(box.tmp.iterdir())
    return job


def assert_clean(box):
    assert box.processes() == []
    assert list(box.tmp.iterdir()) == []


def test_after_success(box):
    job = start_with_leftovers(box)
    box.touch("exit.0")
    box.touch("exit.1")
    job.finish(0)
    assert_clean(box)


def test_after_a_failure(box):
    job = start_with_leftovers(box, status=3)
    box.touch("exit.1")
    job.finish(3)
    assert_clean(box)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_after_a_signal(box, number):
    job = start_with_leftovers(box)
    job.send(number)
    job.finish(128 + number)
    assert_clean(box)


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_after_the_launcher_is_killed(box, kill):
    job = start_with_leftovers(box)
    kill(job.pid, signal.SIGKILL)
    job.finish(-signal.SIGKILL)
    box.await_silence()
    assert_clean(box)


def test_after_the_supervisor_is_killed(box):
    job = start_with_leftovers(box)
    (supervisor,) = children_of(job.pid)
    os.kill(supervisor, signal.SIGKILL)
    assert "supervising process was killed" in job.finish(125).err
    assert_clean(box)


def test_the_supervisor_does_not_match_what_people_give_to_pkill(box):
    job = box.start("run", box.script("ready(); wait_for('go')"))
    box.ready(1)
    (supervisor,) = children_of(job.pid)
    names = [
        Path(f"/proc/{supervisor}/{name}").read_text().strip("\0\n") for name in ("comm", "cmdline")
    ]
    box.touch("go")
    job.finish()
    assert names == ["lb-supervisor"] * 2


def test_workers_die_even_when_both_launcher_processes_are_killed(box):
    job = box.start("run --nproc_per_node 2", box.script("ready(); hang()"))
    box.ready(2)
    both = [job.pid, *children_of(job.pid)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in both:
            os.kill(pid, number)
    job.finish(-signal.SIGKILL)
    box.await_silence()
    (left,) = box.tmp.iterdir()
    shutil.rmtree(left)


def test_a_process_that_keeps_forking_away_is_caught(box):
    script = box.script("""
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ready()
            for _ in range(200000):
                os.setsid()
                if os.fork():
                    os._exit(0)
            tell("gave up")
        wait_for("ready.0")
    """)
    job = box.start("run --shutdown-timeout 0", script, stdin=subprocess.PIPE)
    job.finish()
    with pytest.raises(BrokenPipeError):  # so nobody holds the other end
        os.write(job.process.stdin.fileno(), b"x")
    assert not (box.path / "gave up").exists()


def test_nothing_of_one_attempt_meets_the_next(box):
    script = box.script("""
        if ATTEMPT == 0:
            tell("daemon", subprocess.Popen(["sleep", "3600"], start_new_session=True).pid)
            sys.exit(1)
        assert not os.path.exists(f"/proc/{Path('daemon').read_text()}")
    """)
    box.run("run --max_restart 1", script)
    assert [event["attempt"] for event in box.events("attempt_started")] == [0, 1]


PTRACE_SEIZE = 0x4206


def test_the_next_attempt_waits_for_a_dead_worker_that_cannot_be_reaped_yet(box):
    """A tracer learns of an exit first, and the parent only once the tracer has waited."""
    line = f"torchrun --nproc-per-node 2 --max-restarts 1 --shutdown-timeout {FOREVER}"
    job = box.start(line, box.script("ATTEMPT or (ready(), hang())"))
    pids = box.ready(2)
    assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, pids[1], None, None) == 0
    try:
        for pid in reversed(pids):
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: "waiting for rank 1" in job.err)
        assert column(box.events("worker_exited"), "rank") == [0]
        assert len(box.events("attempt_started")) == 1
    finally:
        os.waitpid(pids[1], 0)
    job.finish()
    assert len(box.events("attempt_started")) == 2


@pytest.mark.parametrize("end", ["sys.exit(125)", "os.kill(os.getppid(), 9); hang()"])
@pytest.mark.parametrize("detach", ["", "setsid"])
def test_a_child_that_the_launcher_inherited_is_left_alone(box, detach, end):
    start = f"{detach} sh -c 'echo $$ >bystander; exec sleep 3600' &"
    line = f"{start} until test -s bystander; do :; done; exec {LONGBOAT} run {box.script(end)}"
    box.run("-c", line, program=["sh"], status=125)
    bystander = box.told("bystander")
    assert state_of(bystander)
    os.kill(bystander, signal.SIGKILL)
    wait_until(lambda: not state_of(bystander))


def test_no_privilege_is_needed(box):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, 0o777)
        program = shutil.copy(LONGBOAT, directory)
        user = {"user": 65534, "group": 65534} if os.getuid() == 0 else {}
        daemon = "setsid sh -c 'trap \"\" TERM; echo up; sleep 3600' & wait"
        job = box.start(f"run --log_dir {directory}/log sh -c", daemon, program=[program], **user)
        wait_until(lambda: "up" in job.out)
        os.killpg(job.pid, signal.SIGKILL)
        job.finish(-signal.SIGKILL)
        box.await_silence()
