"""Jobs whose log dir, state directory or console is on a file system that hangs or is slow."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from hanging_disk import HangingDisk
from harness import FOREVER, LONGBOAT, read_each, read_events, state_of, wait_until
from nodes import Nodes, await_words, supervisor_of
from test_metrics import fetch
from test_output import flood_text
from watching import LEAN

# Each attempt uses the files that it is given, and the first one fails when it is told to.
RESTARTER = """
json.load(open(os.environ.get("PADDLE_BACKUP_ENV_PATH", "ready.0" if ATTEMPT else "empty")))
print("attempt", ATTEMPT, flush=True)
if ATTEMPT == 0:
    ready(), wait_for("fail")
    raise ValueError("from the output")
if ATTEMPT == 1:
    text = 'Traceback (most recent call last):\\n  File "a", line 1\\nKeyError: recorded'
    Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text(json.dumps({"message": text}))
    sys.exit(3)
tell("restarted"), wait_for("finish")
"""
FLOOD = """
ready(), wait_for("go")
for block in range(int(sys.argv[1]) * 16):
    os.write(1, b"%063d\\n" % block * 1024)
tell("flooded")
while not os.path.exists("finish"):
    time.sleep(0.01), os.write(2, b"." * ("beat" in sys.argv))
print("end")
"""


@pytest.fixture
def disk(box, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("only root can mount the file system")
    (box.path / "empty").write_text("{}")
    disk = HangingDisk(tmp_path, box.path)
    disk.program = [*disk.enter, LONGBOAT]
    yield disk
    running = [pid for pid in box.processes() if state_of(pid) != "D"]
    disk.close()
    box.kill_all()
    box.await_silence()  # what was blocked can die only now
    assert running == []


def status(box, disk, *words, **options):
    return json.loads(box.run("status --json", *words, program=disk.program, **options).out)


def events(disk, name=None):
    (path,) = disk.path.rglob("events.jsonl")
    return read_events(path, name)


@pytest.mark.parametrize(
    ("launch", "mode"),
    [("run", "hangs"), ("run", "writes hang"), ("torchrun --tee 3", "hangs")],
)
def test_a_job_restarts_and_answers_during_a_hang_and_its_files_catch_up(box, disk, launch, mode):
    line = f"{launch} --log_dir {disk.mount} --max_restarts 2 --restart-backoff 0 --metrics-port 0"
    job = box.start(f"{line} --health-check true", box.script(RESTARTER), program=disk.program)
    box.ready(1)
    await_words(job, "metrics are at")
    wait_until(lambda: "attempt 0" in job.out)
    disk.set(mode)
    box.touch("fail")
    box.told("restarted")
    # Only the state directory leads to the job from another TMPDIR.
    seen = status(box, disk, disk.mount, env={"TMPDIR": box.path})
    assert (seen["state"], seen["generation"]) == ("running", 2)
    causes = [restart["cause"] for restart in seen["restarts"]]
    assert "from the output" in causes[0] and "KeyError: recorded" in causes[1]
    assert 'longboat_failures_total{reason="exit"} 2' in fetch(job)[1]
    assert "is slow or hangs" in box.run("logs", job.pid, program=disk.program, status=124).err
    assert len(events(disk, "attempt_started")) == 1

    disk.set("works")
    box.touch("finish")
    job.finish()
    assert [event["attempt"] for event in events(disk, "attempt_started")] == [0, 1, 2]
    assert events(disk)[-1]["event"] == "job_ended"
    assert ["recorded" in path.read_text() for path in disk.path.rglob("error*.json")] == [True]
    shown = box.run("logs", disk.mount, program=disk.program)
    assert re.findall(r"^attempt (\d)", shown.out, re.M) == ["0", "1", "2"]
    assert re.findall(r"generation (\d)", shown.err) == ["1", "2"]


def test_a_job_on_two_nodes_outlasts_its_lease_and_ends_with_its_own_status(box, disk, port):
    line = f"run --master 127.0.0.1:{port} --nnodes 2 --node-timeout 2 --shutdown-timeout 1"
    nodes = Nodes(box, line, "ready()\nwhile not os.path.exists('finish'): print(time.sleep(0.01))")
    for name in "ab":
        nodes.start(name, f"--log_dir {disk.mount}/{name}", program=disk.program)
    box.ready(2)
    disk.set("hangs")
    for job in nodes.jobs.values():
        await_words(job, "has not answered for 5 s")
    for job in nodes.finish():
        assert job.err.count("generation") == 1 and "giving up on the directory" in job.err


def test_a_signal_ends_a_launcher_whose_console_and_state_dir_hang(box, disk):
    env = {"XDG_STATE_HOME": disk.mount}
    script = box.script("ready()\nwhile True: print(time.sleep(0.01))")
    command = f"exec {LONGBOAT} torchrun --shutdown-timeout 1 --health-check 'echo fine' {script}"
    shell = [*disk.enter, "sh", "-c"]
    job = box.start("", f"{command} > {disk.mount}/console 2>&1", env=env, program=shell)
    box.ready(1)
    disk.set("hangs")
    assert [seen["state"] for seen in status(box, disk, env=env)["jobs"]] == ["running"]
    (box.path / "ready.0").unlink()
    box.run("restart", job.pid, program=disk.program, env=env)
    box.ready(1)
    job.send(signal.SIGTERM)
    job.finish(143)
    assert (disk.path / "console").read_text().startswith("fine\n")


def test_a_hung_state_dir_holds_up_no_worker_and_gets_the_newest_output_later(box, disk):
    options = {"program": disk.program, "env": {"XDG_STATE_HOME": disk.mount, **LEAN}}
    job = box.start("torchrun --show-ranks none", box.script(FLOOD), 199, **options)
    box.ready(1)
    disk.set("hangs")
    box.touch("go")
    box.told("flooded")
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{supervisor_of(job)}/status").read_text())
    assert int(peak[1]) < 64 << 10
    disk.set("works")
    last = f"{199 * 16 - 1:063}\n"

    def has_caught_up():
        with contextlib.suppress(FileNotFoundError):  # in the middle of a rotation
            return any(log.read_text().endswith(last) for log in disk.path.rglob("rank0.log"))

    wait_until(has_caught_up)
    box.touch("finish")
    job.finish()
    assert box.run("logs -n 2", **options).out == last + "end\n"


def test_output_is_kept_if_the_state_dir_answers_while_the_launcher_waits_to_exit(box, disk):
    options = {"program": disk.program, "env": {"XDG_STATE_HOME": disk.mount}}
    script = box.script("ready(), wait_for('go'), print('last words')")
    job = box.start("torchrun --redirects 3", script, **options)
    box.ready(1)
    disk.set("hangs")
    box.touch("go")
    wait_until(lambda: "waiting for the directory" in job.err)
    disk.set("works")
    job.finish()
    assert box.run("logs", **options).out == "last words\n"


def test_standard_error_on_another_disk_does_not_hang_with_standard_output(box, disk):
    script = box.script("ready(), wait_for('go'), print('lost'), sys.exit(3)")
    command = f"exec {LONGBOAT} run --shutdown-timeout 1 {script} > {disk.mount}/out"
    job = box.start("", command, program=[*disk.enter, "sh", "-c"])
    box.ready(1)
    disk.set("hangs")
    box.touch("go")
    assert "rank 0 exited with status 3" in job.finish(3).report
    assert "giving up on the console's file" in job.err


def test_a_blocked_thread_keeps_no_pipe_open_and_no_killed_supervisor_alive(box, disk):
    script = box.script("ready(), wait_for('go'), print('late', flush=True), hang()")
    job = box.start(
        f"run --log_dir {disk.mount}", script, program=disk.program, stdout=subprocess.PIPE
    )
    box.ready(1)
    disk.set("hangs")
    box.touch("go")
    supervisor = supervisor_of(job)
    waits = f"/proc/{supervisor}/task"
    wait_until(lambda: b"request_wait_answer" in read_each(waits, "wchan").values())
    os.kill(supervisor, signal.SIGKILL)
    assert "killed by SIGKILL" in job.finish(125).err
    assert job.process.stdout.read() in (b"", b"late\n")


def test_a_signal_ends_a_launcher_that_cannot_open_its_dir(box, disk):
    disk.set("hangs")
    job = box.start(f"run --log_dir {disk.mount}/log true", program=disk.program)
    wait_until(lambda: list(box.tmp.iterdir()))
    job.send(signal.SIGTERM)
    job.finish(143)


def test_what_does_not_fit_is_dropped_with_a_note_and_is_no_hang_of_the_job(box, disk):
    script = box.script(FLOOD)
    line = f"torchrun --log_dir {disk.mount} --redirects 1 --hang-timeout 3"
    job = box.start(line, script, 200, "beat", program=disk.program, env=LEAN)
    box.ready(1)
    disk.set("hangs")
    box.touch("go")
    box.told("flooded")
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{supervisor_of(job)}/status").read_text())
    assert int(peak[1]) < 100 << 10
    disk.set("works")
    await_words(job, "answers again")
    (log,) = disk.path.rglob("stdout.log")
    wait_until(lambda: log.stat().st_size > 30 << 20)
    box.touch("finish")
    assert job.finish().err.count("with gaps in its logs") == 1
    kept, lost, last = re.split(
        rb"\nlongboat: (\d+) bytes could not be written here\n", log.read_bytes()
    )
    assert len(kept) + int(lost) == 200 << 20 and last == b"end\n"
    assert flood_text(40).startswith(kept)


def test_a_slow_disk_loses_nothing_and_takes_little_memory(box, disk):
    disk.set("slow")
    line = f"run --log_dir {disk.mount} --shutdown-timeout {FOREVER}"
    job = box.start(line, box.script(FLOOD), 48, program=disk.program, env=LEAN)
    box.ready(1)
    memory = Path(f"/proc/{supervisor_of(job)}/status")
    before = int(re.search(r"VmHWM:\s*(\d+)", memory.read_text())[1])
    box.touch("go")
    box.told("flooded")
    assert int(re.search(r"VmHWM:\s*(\d+)", memory.read_text())[1]) < before + (24 << 10)
    box.touch("finish")
    assert job.finish().err == ""
    whole = flood_text(48) + b"end\n"
    assert (disk.path / "workerlog.0").read_bytes() == whole == job.paths[0].read_bytes()


@pytest.mark.parametrize("command", ["status --all", "status {log}", "logs {log}", "report {log}"])
def test_a_dir_that_cannot_be_listed_is_not_taken_for_an_empty_one(box, disk, command):
    log = disk.mount / "log"
    options = {"program": disk.program, "env": {"XDG_STATE_HOME": disk.mount}}
    box.run(f"run --log_dir {log} /bin/true", **options)
    box.run(command.format(log=log), **options)
    disk.set("listings fail")
    job = box.run(command.format(log=log), status=125, **options)
    assert re.search("cannot list .*: Input/output error", job.err)


@pytest.mark.framework
def test_a_save_that_waits_for_the_disk_is_finished(box, disk):
    """Only its stack shows it. On FUSE a write becomes uninterruptible with the first signal."""
    body = f"""
        if RANK:
            wait_for("fail"), sys.exit(3)
        import torch
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        ready(), torch.save(torch.ones(1 << 16), "{disk.mount}/model"), tell("saved"), hang()
    """
    disk.set("writes hang")
    line = f"torchrun --nproc-per-node 2 --shutdown-timeout {FOREVER}"
    job = box.start(line, box.script(body), program=disk.program)
    pid = box.told("ready.0")
    wait_until(lambda: (disk.path / "model").exists() and state_of(pid) == "D")
    box.touch("fail")
    await_words(job, "rank 0 is saving (`save` in serialization.py)")
    disk.set("works")
    job.finish(3)
    assert (box.path / "saved").exists()


def test_a_rank_whose_source_is_on_a_hung_disk_hides_no_other_that_has_raised(box, disk):
    """Rank 0 is handling an exception, so the launcher wants to read its source."""
    source = "try:\n    1 / 0\nfinally:\n    ready(), hang()\n"
    (disk.path / "module.py").write_text(source)
    body = f"""
        if RANK == 0:
            wait_for("hung")
            exec(compile({source!r}, "{disk.mount}/module.py", "exec"))
        import atexit
        atexit.register(hang), wait_for("ready.0")
        raise KeyError("label")
    """
    line = "torchrun --nproc-per-node 2 --exit-timeout 0.3"
    job = box.start(line, box.script(body), program=disk.program)
    disk.set("hangs")
    box.touch("hung")
    await_words(job, "rank 1 raised an exception")
    disk.set("works")
    job.finish(1)
