"""The report names the cause. Real frameworks' errors are in test_training.py."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from failures import cause_of, last_failure, quoted, run_to_failure
from harness import FOREVER, wait_until

GLOO = "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:544]"
CLOSED = f"raise RuntimeError('{GLOO} Connection closed by peer [127.0.0.1]:4')"
AFTER_RANK_0 = """
def outlive_rank_0():
    wait_for("ready.0")
    while os.path.exists(f"/proc/{Path('ready.0').read_text()}"):
        time.sleep(0.005)
ready()
"""


@pytest.mark.parametrize("dialect", ["run", "torchrun"])
def test_the_report_says_who_what_and_where(box, dialect):
    script = box.script("""
        ready()
        if RANK == 2:
            for step in range(5000):
                print("step", step)
            raise ValueError("boom")
        hang()
    """)
    job = box.run(f"{dialect} --nproc_per_node 4", script, status=1)
    lines = job.report.splitlines()
    assert lines[0] == "longboat: job failed: rank 2 exited with status 1"
    assert f"host {socket.gethostname()}, pid {box.told('ready.2')}," in lines[1]
    assert "worker.py" in lines[2] and lines[4].endswith("ValueError: boom")
    assert "ValueError: boom" in Path(lines[5].split()[1]).read_text()
    assert lines[6:] == ["  followed  ranks 0-1,3 (stopped by Longboat)"]


def test_the_report_stays_short_and_clean(box):
    script = box.script(r"""
        noise = "\033[31mred\033[0m \0 \udcff " + "数" * 1000 + "\n"
        sys.stdout.buffer.write(noise.encode(errors="surrogateescape") * 100)
        raise ValueError("first\n" + "more\n" * 15 + "last")
    """)
    report = box.run(
        "run --nproc_per_node 64 --max_restart 1 --show-ranks none", script, status=1
    ).report
    assert len(report.splitlines()) <= 15
    assert "ValueError: first" in report and "last" in report
    report = box.run(
        "run sh -c", r"printf '\033[31m10%%\r\033[0mdone\t\377\n'; exit 4", status=4
    ).report
    assert "output    done \ufffd\n" in report


@pytest.mark.parametrize("ending", ["raise ValueError(CONTROLS)", "print(CONTROLS); sys.exit(1)"])
def test_the_report_has_no_character_that_commands_a_terminal(box, ending):
    controls = "\x9b\x85\u202e\u2066\u200f\u061c"
    script = box.script(f"CONTROLS = {f'<{controls}>'!a}; {ending}")
    job = box.run("run --show-ranks none --log_dir", f"a{controls}", script, status=1)
    assert "<??????>" in job.report and "a??????/workerlog.0" in job.report
    assert not set(controls) & set(job.err)


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "kill -9"), (signal.SIGSEGV, "segmentation fault")]
)
def test_a_signal_is_put_in_words(box, number, words):
    job = box.start("torchrun --nproc-per-node 2", box.script("ready(); hang()"))
    os.kill(box.ready(2)[1], number)
    job.finish(128 + number)
    assert f"rank 1 was killed by {number.name}" in job.report and words in job.report
    assert "memory" not in job.report.splitlines()[0]


@pytest.mark.release_build
def test_an_out_of_memory_kill_reads_differently(box, small_cgroup):
    script = box.script("hog = b'x' * (1 << 30) if RANK else hang()")
    job = box.start(
        "run --nproc_per_node 2", script, preexec_fn=lambda: small_cgroup.write_text("0")
    )
    assert "rank 1 ran out of memory" in job.finish(137).report
    assert "kill -9" not in job.report
    peak = box.events("attempt_failed")[0]["cause"]["peak_memory"]
    assert 16 << 20 < peak < 1 << 30 and f"its peak was {peak / (1 << 20):.0f} MiB" in job.report


@pytest.mark.parametrize(
    "victim",
    [
        CLOSED,
        "raise ConnectionResetError(104, 'Connection reset by peer')",
        "print('what():  [Rank 0] Watchdog caught collective operation timeout'); os.abort()",
    ],
)
@pytest.mark.parametrize(
    ("cause", "status"), [("sys.exit(42)", 42), ("os.kill(os.getpid(), 9)", 137)]
)
def test_a_victim_that_exits_first_is_not_blamed(box, victim, cause, status):
    body = f"if RANK == 0:\n    {victim}\nif RANK == 1:\n    outlive_rank_0(); {cause}\nhang()"
    line = f"torchrun --nproc-per-node 3 --cause-timeout {FOREVER}"
    failure = run_to_failure(box, line, box.script(AFTER_RANK_0 + body), status=status)
    assert cause_of(failure) == (1, "exit")
    assert (failure["followed"], failure["stopped"]) == ("0", "2")


def test_a_real_cause_is_not_waited_on(box):
    script = box.script("hang() if RANK else int('a connection')")
    box.run(f"run --nproc_per_node 2 --cause-timeout {FOREVER}", script, status=1)
    assert box.events("attempt_failed")[0]["stopped"] == "1"


def test_a_rank_that_raised_and_then_hangs_is_still_the_cause(box):
    script = box.script(f"""
        import atexit
        if RANK == 0:
            wait_for("raised")
            {CLOSED}
        atexit.register(lambda: (tell("raised"), hang()))
        raise KeyError("the real one")
    """)
    failure = run_to_failure(box, "run --nproc_per_node 2 --cause-timeout 0.1", script)
    assert cause_of(failure) == (1, "stuck_raising")
    assert "KeyError: 'the real one'" in quoted(failure)


def test_a_rank_that_left_early_is_the_cause(box):
    script = box.script(AFTER_RANK_0 + f"if RANK:\n    outlive_rank_0()\n    {CLOSED}")
    failure = run_to_failure(box, "run --nproc_per_node 2", script)
    assert cause_of(failure) == (0, "left_early")
    assert (failure["followed"], failure["witness"]) == ("1", 1)


def test_with_no_cause_in_sight_the_silent_ranks_are_suspected(box):
    job = box.start(
        "run --nproc_per_node 3 --cause-timeout 2.5", box.script(f"if RANK == 1: {CLOSED}\nhang()")
    )
    job.finish(1)
    failure = last_failure(box)
    assert cause_of(failure) == (1, "lost_peer") and failure["suspect"]["ranks"] == "0,2"
    assert "for ranks 0,2 to show why" in job.err


def test_an_error_while_stopping_does_not_take_the_blame(box):
    script = box.script("""
        signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
        ready()
        if RANK == 1:
            wait_for("ready.0")
            sys.exit(9)
        hang()
    """)
    job = box.run("run --nproc_per_node 2", script, status=9, stderr=subprocess.STDOUT)
    assert job.out.index("ZeroDivisionError") < job.out.index(
        "job failed: rank 1 exited with status 9"
    )


def test_one_rank_may_outlive_the_others(box):
    job = box.start(
        "run --nproc_per_node 2 --cause-timeout 0", box.script("ready(); RANK or wait_for('saved')")
    )
    box.ready(2)
    wait_until(lambda: box.events("worker_exited"))
    box.touch("saved")
    job.finish(0)
    assert box.events("workers_signalled") == []


def test_a_logged_exception_does_not_make_a_rank_the_cause(box):
    script = box.script(f"""
        import logging
        if RANK == 0:
            try:
                open("no checkpoint")
            except OSError:
                logging.exception("starting afresh")
            ready(), hang()
        wait_for("ready.0")
        {CLOSED}
    """)
    failure = run_to_failure(box, "run --nproc_per_node 2 --cause-timeout 0.1", script)
    assert cause_of(failure) == (1, "lost_peer") and "FileNotFoundError" not in str(failure)
    suspect = failure["suspect"]
    assert (suspect["rank"], suspect["pid"]) == (0, box.told("ready.0"))
    assert suspect["log"] == f"{box.path}/log/workerlog.0"
