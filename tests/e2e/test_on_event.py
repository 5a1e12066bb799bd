"""--on-event: each event reaches the command once, and the command cannot hold the job up."""

import os
import signal

import pytest
from chat import chat_webhook
from fleets import fleet_script, start_fleet, sums
from guide import run_page
from harness import FOREVER, read_events, state_of, wait_until
from nodes import Nodes, await_words, supervisor_of

RECORD = "cat >> heard"
FAIL_ONCE = 'if ATTEMPT == 0 and RANK == 0: raise ValueError("bad batch")'


def heard(box, name=None):
    path = box.path / "heard"
    return read_events(path, name) if path.exists() else []


def names(box):
    return [event["event"] for event in heard(box)]


def recording_nodes(box, line):
    """Nodes.start() splits its line at blanks."""
    return Nodes(box, f"{line} --name big --on-event {box.shell_script(RECORD, 'record.sh')}")


@pytest.mark.parametrize("launcher", ["torchrun --nproc-per-node 2", "run", "run --compat 1.2"])
def test_a_failure_a_restart_and_the_end_come_in_order(box, launcher):
    line = f"{launcher} --max-restarts 1 --restart-backoff 0 --name tiny --on-event"
    box.run(line, 'cat >> "$FILE"', box.script(FAIL_ONCE), env={"FILE": "heard"})
    assert names(box) == ["attempt_failed", "job_restarted", "job_ended"]
    failure, restart, end = heard(box)
    assert failure["cause"] == box.events("attempt_failed")[0]["cause"]
    assert "ValueError: bad batch" in failure["text"]
    assert (restart["attempt"], restart["restarts"]) == (1, 1)
    assert (end["status"], end["outcome"]) == (0, "succeeded")
    for event in heard(box):
        assert event["job_name"] == "tiny" and event["text"].startswith("tiny: ")
        assert event["run_id"] == box.events("attempt_started")[0]["run_id"]


def test_a_hang_warning_and_a_stop_are_events(box):
    job = box.start("torchrun --hang-warning 0.2 --on-event", RECORD, box.script("hang()"))
    wait_until(lambda: heard(box, "hang_warning"))
    job.send(signal.SIGTERM)
    job.finish(143)
    assert set(names(box)[:-1]) == {"hang_warning"}
    assert heard(box)[-1]["outcome"] == "signalled"


def test_a_server_that_starts_again_alone_is_an_event(box):
    options = {"tables": [sums()], "checkpoint_dir": "auto", "checkpoint_interval": 3600}
    script = fleet_script(box, options, 'ready(), wait_for("server.0.1")')
    flags = f"--max_restart 1 --on-event {box.shell_script(RECORD, 'record.sh')}"
    job = start_fleet(box, script, servers=1, trainers=1, flags=flags)
    box.ready(1)
    os.kill(box.told("server.0.0"), signal.SIGKILL)
    job.finish()
    assert names(box) == ["server_restarted", "job_ended"]
    assert (heard(box)[0]["server"], heard(box)[0]["restarts"]) == (0, 1)


def test_a_job_that_never_starts_has_an_end(box):
    box.run("torchrun --health-check false --on-event", RECORD, box.script(""), status=125)
    assert [event["outcome"] for event in heard(box, "job_ended")] == ["unhealthy"]


@pytest.mark.parametrize("launcher", ["torchrun", "run", "deepspeed"])
def test_a_launch_that_is_refused_has_an_end(box, launcher):
    line = f"{launcher} --name tiny --fatal-exit-codes x --on-event"
    box.run(line, RECORD, "--dry-run", box.script(""), status=2)
    box.run(line, RECORD, box.script(""), status=2)
    (end,) = heard(box)
    assert (end["event"], end["status"], end["job_name"]) == ("job_ended", 2, "tiny")


@pytest.mark.parametrize(("find", "status"), [(lambda job: job.pid, 137), (supervisor_of, 125)])
def test_the_end_is_told_when_either_half_of_the_launcher_is_killed(box, find, status):
    job = box.start("torchrun --on-event", RECORD, box.script("ready(); hang()"))
    box.ready(1)
    os.kill(find(job), signal.SIGKILL)
    box.await_silence()
    assert [event["status"] for event in heard(box, "job_ended")] == [status]


@pytest.mark.parametrize("standby", ["", "--standby"])
def test_restarts_neither_wait_for_the_command_nor_kill_it(box, standby):
    # What it leaves in the background is an orphan, as the workers' leftovers are.
    command = "event=$(cat); (until [ -e go ]; do sleep 0.01; done; echo $event >> heard) &"
    script = box.script("sys.exit(1) if ATTEMPT < 3 else ready()")
    line = f"torchrun {standby} --max-restarts 3 --restart-backoff 0 --always-restart"
    job = box.start(line, f"--on-event-timeout={FOREVER}", "--on-event", command, script)
    box.ready(1)
    wait_until(lambda: box.events("job_ended"))
    assert job.process.poll() is None and not heard(box)
    box.touch("go")
    job.finish()
    assert names(box) == ["attempt_failed", "job_restarted"] * 3 + ["job_ended"]


def test_the_end_overtakes_events_that_are_stuck(box):
    command = "grep job_ended >> heard || { echo $$ >> stuck; exec sleep 1000; }"
    line = "torchrun --max-restarts 120 --restart-backoff 0 --always-restart --on-event-timeout 1"
    box.run(
        line, "--on-event", command, "--no-python", "sh", "-c", 'test "$LONGBOAT_GENERATION" = 120'
    )
    assert names(box) == ["job_ended"]
    assert not any(state_of(pid) for pid in box.read("stuck").split())


def test_ctrl_c_ends_the_wait_for_the_command(box):
    line = f"torchrun --on-event-timeout {FOREVER} --on-event"
    job = box.start(line, "echo 0 > begun; sleep 1000", box.script("sys.exit(3)"))
    wait_until(lambda: (box.path / "begun").exists() and box.events("job_ended"))
    job.send(signal.SIGINT)
    job.finish(3)


def test_a_failing_command_is_a_warning_with_little_output_and_no_secret(box):
    command = (
        'echo "cannot reach https://chat.example/hooks/first-secret"; echo "$HOOK";'
        'echo "no route for /${HOOK#*//*/}"; seq 300000; exit 7'
    )
    env = {"HOOK": "https://chat.example/hooks/second-secret"}
    job = box.run("run --log_level debug --on-event", command, box.script(""), env=env)
    assert "status 7" in job.err and "cannot reach" in job.err and len(job.err) < 50_000
    texts = [job.out, job.err, box.run("status log --json").out]
    texts.append(box.run("run --dry-run --on-event", command, "worker.py", env=env).out)
    box.run("report log --output report.html")
    texts += [path.read_text() for path in box.path.rglob("*") if path.is_file()]
    assert not any("-secret" in text for text in texts)


def test_the_commands_output_is_shown_line_by_line(box):
    job = box.run("torchrun --on-event", "echo one; echo two", box.script(""))
    assert [line.split()[-1] for line in job.err.splitlines()] == ["one", "two"]


def test_the_command_is_not_on_its_shells_command_line(box):
    options = "--on-event 'cat /proc/$$/cmdline > seen; env >> seen # hooks/'-secret"
    box.run("torchrun", box.script(""), env={"LONGBOAT_OPTIONS": options})
    assert "PATH=" in box.read("seen") and "hooks/-secret" not in box.read("seen")


def test_the_guides_page_posts_to_a_chat(box):
    with chat_webhook() as (url, posts):
        # curl hangs under ASan's runtime.
        changes = {"https://chat.example/hooks/secret": url, "'curl": "'LD_PRELOAD= curl"}
        run_page(box, "unattended", changes)
    assert [post["event"] for post in posts] == ["job_ended"]
    assert posts[0]["text"].endswith("succeeded")


@pytest.mark.parametrize("flags", ["--on-event=", "--on-event-timeout 5"])
def test_a_setting_with_no_effect_is_refused(box, flags):
    assert "--on-event" in box.refused(f"torchrun {flags}")


def test_three_nodes_tell_each_event_once(box, port):
    nodes = recording_nodes(box, f"run --nnodes 3 --master 127.0.0.1:{port} --max_restart 1")
    nodes.join("abc")
    nodes.generation(0, 3)
    box.touch("fail.0.2")
    nodes.generation(1, 3)
    nodes.finish()
    assert names(box) == ["attempt_failed", "job_restarted", "job_ended"]


def test_one_node_with_the_option_hears_of_the_whole_job(box, port):
    nodes = Nodes(box, f"run --nnodes 2 --master 127.0.0.1:{port} --hang-warning 0.2")
    nodes.start("a", "--rank 0")
    nodes.start("b", f"--rank 1 --on-event {box.shell_script(RECORD, 'record.sh')}")
    wait_until(lambda: heard(box, "hang_warning"))
    nodes.finish()
    assert len(heard(box, "job_ended")) == 1


def test_another_node_takes_over_from_one_that_is_lost(box, port):
    coordinator = box.start(f"coordinator --listen 127.0.0.1:{port}")
    await_words(coordinator, "no node has joined")
    nodes = recording_nodes(box, f"run --nnodes 2:3 --master 127.0.0.1:{port}")
    nodes.join("abc")
    nodes.generation(0, 3)
    nodes.kill("a")
    nodes.generation(1, 2)
    nodes.finish()
    coordinator.finish()
    assert names(box) == ["membership_changed", "job_restarted", "job_ended"]


def test_the_loss_of_the_coordinators_node_is_told_once(box, port):
    nodes = recording_nodes(box, f"run --nnodes 3 --master 127.0.0.1:{port} --max_restart 0")
    nodes.join("abc")
    nodes.generation(0, 3)
    nodes.kill("a")
    for job in nodes.jobs.values():
        job.finish(125)
    assert names(box) == ["membership_changed", "job_ended"]


def test_an_elastic_job_ends_with_its_last_node(box, port):
    nodes = recording_nodes(box, f"run --nnodes 1:2 --master 127.0.0.1:{port}")
    first, second = nodes.join("ab")
    nodes.generation(0, 2)
    second.send(signal.SIGTERM)
    second.finish(143)
    nodes.generation(1, 1)
    first.send(signal.SIGTERM)
    first.finish(143)
    assert names(box) == ["membership_changed", "job_restarted", "membership_changed", "job_ended"]
