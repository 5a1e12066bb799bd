"""Restarts: how many, how soon, and what each attempt keeps."""

import os
import re
import signal
from pathlib import Path

import pytest
from fleets import PACKAGE
from harness import FOREVER, column, wait_until
from nodes import Nodes, supervisor_of
from watching import status

FAIL_TWICE = """
print("attempt", os.environ["TORCHELASTIC_RESTART_COUNT"])
tell(f"port.{ATTEMPT}.{RANK}", os.environ.get("MASTER_PORT"))
wait_for(f"port.{ATTEMPT}.0", f"port.{ATTEMPT}.1")
if ATTEMPT < 2:
    sys.exit(5) if RANK else hang()
"""
ALL_ATTEMPTS = "attempt 0\nattempt 1\nattempt 2\n"
QUICKLY = "--restart-backoff 0"


def attempts(box):
    return len(box.events("attempt_started"))


@pytest.mark.parametrize(
    ("line", "log"),
    [
        ("run --nproc_per_node 2 --max_restart 2 --log_overwrite true", "log"),
        ("run --nproc_per_node 2 --max-restarts 2 --backend gloo", "log"),
        ("run --compat 1.2 --gpus 2 --max-restarts 2", "mylog"),
    ],
)
def test_paddles_logs_keep_every_attempt(box, line, log):
    box.run(f"{line} {QUICKLY}", box.script(FAIL_TWICE))
    assert box.read(f"{log}/workerlog.0") == box.read(f"{log}/workerlog.1") == ALL_ATTEMPTS


@pytest.mark.parametrize("flag", ["--max-restarts", "--max_restarts", "--max_restart"])
def test_each_torchrun_attempt_has_its_own_logs_and_port(box, flag):
    box.run(
        f"torchrun --nproc-per-node 2 {flag} 2 -r 1 --log-dir log {QUICKLY}", box.script(FAIL_TWICE)
    )
    logs = sorted(box.path.glob("log/*/attempt_*/1/stdout.log"))
    assert "".join(path.read_text() for path in logs) == ALL_ATTEMPTS
    assert box.told("port.0.0") != box.told("port.1.0") != box.told("port.2.0")


def test_a_fixed_port_stays(box, port):
    box.run(
        f"torchrun --nproc-per-node 2 --max-restarts 2 --master-port {port} {QUICKLY}",
        box.script(FAIL_TWICE),
    )
    assert {box.told(f"port.{attempt}.0") for attempt in range(3)} == {str(port)}


@pytest.mark.parametrize(
    ("flags", "env", "starts"),
    [
        ("", {}, 1),
        ("--max_restart 0", {}, 1),
        ("--max_restart 2", {}, 3),
        ("", {"PADDLE_MAX_RESTART": 1}, 2),
        ("--elastic_level 1", {}, 4),
        ("--elastic_timeout 10", {}, 4),
        ("--elastic_level 0 --elastic_timeout 10", {}, 1),
        ("--elastic_level 1 --max_restart 1", {}, 2),
    ],
)
def test_run_restarts_only_when_asked_and_exactly_as_often(box, flags, env, starts):
    box.run(f"run {flags} {QUICKLY} false", env=env, status=1)
    assert attempts(box) == starts


def test_the_first_restart_is_immediate_and_a_crash_loop_backs_off(box):
    box.run("run --max_restart 4 --restart-backoff 0.05 false", status=1)
    failures, starts = box.events("attempt_failed"), box.events("attempt_started")
    assert [failure["next"]["delay"] for failure in failures] == [0, 0.05, 0.1, 0.2, 0]
    assert starts[4]["time"] - starts[3]["time"] >= 0.19
    assert failures[-1]["next"]["restarts"] == 4
    assert column(box.events("job_ended"), "outcome") == ["failed"]


def test_a_signal_ends_the_pause(box):
    job = box.start(f"run --max_restart 9 --restart-backoff {FOREVER} false")
    wait_until(lambda: "restart 2 of 9" in job.err)
    job.send(signal.SIGTERM)
    job.finish(143)
    assert attempts(box) == 2


def test_fatal_statuses_are_not_restarted(box):
    script = box.script("sys.exit([3, 70][ATTEMPT])")
    job = box.run("torchrun --max-restarts 9 --fatal-exit-codes 2,64-78", script, status=70)
    assert attempts(box) == 2
    assert "--fatal-exit-codes" in job.report


def test_a_budget_with_a_window_refills_while_the_count_rises(box):
    # The pause of a crash loop outlasts the window from the second restart on.
    line = "torchrun --max-restarts 2 --restart-window 0.2 --restart-backoff 0.25"
    script = box.shell_script(
        'echo "$TORCHELASTIC_RESTART_COUNT"; exit $((3 - $LONGBOAT_RESTART_COUNT))'
    )
    assert box.run(f"{line} --no-python", script).out.split() == list("0123")
    last = box.events("attempt_failed")[-1]["next"]
    assert (last["restarts"], last["restarts_in_window"], last["window"]) == (2, 0, 0.2)


def test_a_budget_with_a_window_can_run_out(box):
    job = box.run(f"run --elastic_level 1 --restart-window 1h {QUICKLY} false", status=1)
    assert attempts(box) == 4 and "restart 2 of 3 within 1 h" in job.err
    assert status(box, "log")["restart_window"] == 3600
    assert "--max-restarts" in box.refused("torchrun --restart-window 1h")


def ends_for_the_same_error(failures):
    return [failure["next"].get("same_error", False) for failure in failures]


@pytest.mark.parametrize(
    ("launcher", "body", "code"),
    [
        ("torchrun", "print('Epoch 1/3'), prnit(1)", 1),
        ("torchrun", "def (", 1),
        ("torchrun", "print('Loading weights: 2/2 [00:01, 1.2it/s]'), open('data')", 1),
        ("torchrun", "print('2/2 [00:01, 1.2it/s]'), prnit(1)", 1),
        ("torchrun", "time.sleep(RANK / 10), open(f'shard.{RANK}.{os.getpid()}')", 1),
        ("torchrun", "sys.exit('the config is wrong')", 1),
        ("run", "import argparse; argparse.ArgumentParser().parse_args(['--timeout'])", 2),
    ],
)
def test_an_error_that_all_ranks_repeat_before_any_progress_ends_the_job(box, launcher, body, code):
    line = f"{launcher} --nproc_per_node 3 --max-restarts 9 --cause-timeout {FOREVER}"
    job = box.run(line, box.script(body), status=code)
    assert ends_for_the_same_error(box.events("attempt_failed")) == [False, True]
    assert column(box.events("job_ended"), "outcome") == ["failed"]
    assert "--always-restart" in job.report


@pytest.mark.parametrize(
    ("flags", "body"),
    [
        ("--always-restart", "prnit(1)"),
        ("--cause-timeout 0.2", "prnit(1) if RANK else hang()"),
        ("", "raise ValueError(f'batch {ATTEMPT}')"),
        ("", "print('step 7'), prnit(1)"),
        ("", "import longboat; longboat.heartbeat(), prnit(1)"),
        ("", "raise OSError(98, 'Address already in use')"),
        ("", "print('2/9 [00:01, 1.2it/s]'), open('data')"),
        ("", "raise TimeoutError('no answer') from KeyError('not in the cache')"),
        ("--cause-timeout 0", "raise ConnectionResetError('Connection reset by peer')"),
        ("", "print('error', file=sys.stderr), os.kill(os.getpid(), signal.SIGKILL)"),
    ],
)
def test_any_other_failure_gets_all_its_restarts(box, flags, body):
    line = f"torchrun --nproc-per-node 2 --max-restarts 2 {QUICKLY} {flags}"
    box.run(line, box.script(f"if ATTEMPT < 2: {body}"), env=PACKAGE)
    assert attempts(box) == 3


def test_all_ranks_means_those_of_all_nodes(box, port):
    line = f"run --master 127.0.0.1:{port} --nnodes 2 --max_restart 9 {QUICKLY}"
    script = """
        if ATTEMPT < 2 and RANK == 0:
            wait_for(f"failed.{ATTEMPT}"), sys.exit(0)
        import atexit
        atexit.register(tell, f"failed.{ATTEMPT}")
        time.sleep(RANK / 5), prnit(1) if ATTEMPT < 2 else improt(1)
    """
    nodes = Nodes(box, f"{line} --cause-timeout {FOREVER}", script)
    nodes.join("ab")
    nodes.finish(1)
    for name in "ab":
        assert ends_for_the_same_error(nodes.events(name, "attempt_failed")) == [0, 0, 0, 1]


def test_restarts_leak_no_descriptor(box):
    script = box.shell_script('ls /proc/$PPID/fd | wc -l; test "$LONGBOAT_RESTART_COUNT" = 40')
    counts = [int(line) for line in box.run(f"run --max_restart 40 {QUICKLY}", script).out.split()]
    assert len(counts) == 41
    assert max(counts) <= min(counts) + 4  # the few that are open only while a worker starts


def test_restarts_leave_no_log_open_in_the_thread_that_writes_them(box):
    script = box.script("""
        if ATTEMPT < 3:
            sys.exit(1)
        print("last", flush=True), wait_for("finish")
    """)
    job = box.start(f"torchrun --max-restarts 3 {QUICKLY} --log-dir log --tee 1", script)
    wait_until(lambda: job.out.endswith("last\n"))
    links = Path(f"/proc/{supervisor_of(job)}/task").glob("*/fd/*")
    logs = {os.path.realpath(link) for link in links if "stdout.log" in os.path.realpath(link)}
    assert logs == {str(path) for path in box.path.glob("log/*/attempt_3/0/stdout.log")}
    box.touch("finish")
    job.finish()


LAST = 105
KEPT = [0, *range(LAST - 99, LAST + 1)]
CRASH_LOOP = f"""
echo "attempt $LONGBOAT_GENERATION"
echo '{{}}' > "$TORCHELASTIC_ERROR_FILE"
test "$LONGBOAT_GENERATION" = {LAST} || exit 1
echo 0 > .ready && mv .ready ready.0
while ! test -e finish; do sleep 0.01; done
"""


def numbers_in(paths):
    return sorted(int(re.search(r"\d+", path.name)[0]) for path in paths)


@pytest.mark.parametrize("directory", ["--log-dir log", ""])
def test_only_the_first_and_the_latest_attempts_keep_their_dirs(box, directory):
    line = f"torchrun --no-python --max-restarts {LAST} {QUICKLY} --redirects 1 {directory}"
    saves_its_own = 'for run in log/*_*; do echo >> "$run/output.$LONGBOAT_GENERATION.txt"; done'
    job = box.start(line, box.shell_script(saves_its_own * bool(directory) + CRASH_LOOP))
    box.ready(1)
    running = box.run("logs")
    box.touch("finish")
    job.finish()
    ended = box.run("logs")
    files = box.path if directory else box.state
    assert numbers_in(files.rglob("attempt_*")) == KEPT
    assert numbers_in(files.rglob("output.*[0-9]")) == KEPT
    assert len(list(files.rglob("output.*.txt"))) == (LAST + 1 if directory else 0)
    assert running.out == ended.out == "".join(f"attempt {number}\n" for number in KEPT)
    assert "first generation and its latest 100" in running.err and "skipping" not in running.err
    assert "in generations 1-5 have been removed" in ended.err
    assert len(status(box, job.pid)["restarts"]) == LAST
    assert "attempt 3" in box.run("report -o -").out


@pytest.mark.parametrize("flags", ["", "--backend gloo"])
def test_paddles_files_of_old_attempts_stop_growing(box, flags):
    box.shell_script(CRASH_LOOP)
    script = box.script("", "empty.py")
    job = box.start(f"run {flags} --max_restart {LAST} {QUICKLY} --python ./worker.sh", script)
    box.ready(1)
    if flags:
        wait_until(lambda: numbers_in(box.tmp.glob("*/gloo.*")) == KEPT)
    box.touch("finish")
    job.finish()
    assert numbers_in(box.path.rglob("error.*.json")) == KEPT
    assert box.read("log/workerlog.0").count("attempt") == LAST + 1
    if not flags:
        assert box.read("log/envlog.0").count("LONGBOAT_GENERATION=") == 100
