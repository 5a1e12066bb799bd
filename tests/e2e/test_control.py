"""`longboat stop`, `restart` and `stacks`, and who may use them."""

import json
import re

import pytest
from harness import FOREVER, column, state_of, wait_until
from nodes import await_words
from watching import NO_TOKEN, TALKER, TOKEN, another_user, cluster, far_away, stacks, status

COMMANDS = ["status", "logs", "stacks", "stop", "restart"]

IGNORES_SIGTERM = "signal.signal(signal.SIGTERM, lambda *_: tell(f'asked.{RANK}'))\nready()\nhang()"

STUCK = """
def load_batch():
    ready()
    time.sleep(3600)

def all_reduce():
    ready()
    time.sleep(3600)

load_batch() if RANK == 2 else all_reduce()
"""


def test_stop_returns_when_every_node_is_gone(box, port):
    nodes = cluster(box, port, "2:2")
    launchers = nodes.join("abc")
    workers = nodes.generation(0, 2)
    box.run("stop", launchers[1].pid)
    assert not any(
        state_of(pid) for pid in [*column(workers, "pid"), *(job.pid for job in launchers)]
    )
    for job in launchers:
        job.finish(143)
    seen = status(box, "log")
    assert (seen["state"], seen["outcome"]) == ("ended", "signalled")
    assert "you have no running job" in box.run("stop", status=2).err
    assert "has ended: stopped" in box.run("restart log", status=2).err


def test_stop_says_what_it_waits_for_and_now_does_not_wait(box):
    job = box.start(
        f"run --nproc_per_node 2 --shutdown-timeout {FOREVER}", box.script(IGNORES_SIGTERM)
    )
    box.ready(2)
    assert "has not ended in time" in box.run("stop --timeout 0", status=124).err
    box.told("asked.0"), box.told("asked.1")
    waiting_stop = box.start("stop")
    await_words(waiting_stop, "waiting for ranks 0-1 to exit")
    assert status(box, "log")["state"] == "stopping"
    assert "no workers to restart" in box.run("restart", status=2).err
    box.run("stop --now")
    waiting_stop.finish()
    assert job.process.wait() in (137, 143)


def test_with_several_jobs_none_is_guessed(box):
    script = box.script(TALKER)
    jobs = []
    for name in ("one", "two"):
        jobs.append(box.start(f"run --job_id same --log_dir log/{name}", script))
        box.ready(1)
        (box.path / "ready.0").unlink()
    for line in ("stop", "restart", "stacks", "logs", "stop same", "stop log"):
        refusal = box.run(line, status=2).err
        assert "2 jobs are running" in refusal
        assert all(f"pid {job.pid} " in refusal for job in jobs)
    box.run("stop log/two")
    jobs[1].finish(143)
    box.touch("finish")
    jobs[0].finish()


def test_restart_runs_the_edited_script_on_all_nodes_and_is_free(box, port):
    nodes = cluster(box, port, "2", "--max_restart 0")
    nodes.join("ab")
    old = column(nodes.generation(0, 2), "pid")
    box.script('tell(f"edited.{RANK}")' + TALKER)
    assert re.search(r"generation 1 has started, after [\d.]+ s", box.run("restart").err)
    assert not any(map(state_of, old)) and all(
        len(nodes.events(name, "attempt_started")) == 2 for name in "ab"
    )
    box.told("edited.0"), box.told("edited.1")
    assert box.run("restart --no-wait").err == ""
    nodes.generation(2, 2)
    seen = status(box, "log")
    assert column(seen["restarts"], "kind") == ["requested"] * 2 and seen["counted_restarts"] == 0
    nodes.finish()


def test_restart_sees_a_generation_that_ends_at_once(box):
    body = "[ -e ready.0 ] && exit; echo 0 > .ready; mv .ready ready.0; exec sleep 3600"
    job = box.start("run", box.shell_script(body))
    box.ready(1)
    assert "generation 1 has started" in box.run("restart").err
    job.finish()


def test_restart_does_not_call_a_script_that_dies_at_once_a_success(box):
    body = "[ -e ready.0 ] && exit 3; echo 0 > .ready; mv .ready ready.0; exec sleep 3600"
    job = box.start("run", box.shell_script(body))
    box.ready(1)
    restart = box.start("restart")
    job.finish(3)
    # It may have seen the generation in the moment that it ran.
    words = {0: "shows whether it keeps running", 3: "started again, and has ended"}
    status = restart.process.wait()
    assert words[status] in restart.finish(status).err


def test_restart_reports_a_job_that_ends_instead(box):
    job = box.start(f"run --shutdown-timeout {FOREVER}", box.script(IGNORES_SIGTERM))
    box.ready(1)
    restart = box.start("restart")
    box.told("asked.0")
    box.run("stop --now")
    assert "not started again" in restart.finish(job.process.wait()).err


def test_stacks_name_the_odd_rank_first_and_leave_the_job_running(box, port):
    nodes = cluster(box, port, "2", "--nproc_per_node 2", STUCK)
    nodes.join("ab")
    pids = box.ready(4)
    # Until then a rank may still be in ready().
    parked = ("rank 2 is in `load_batch`", "ranks 0, 1, 3 are in `all_reduce`")
    wait_until(lambda: all(words in stacks(box)["summary"] for words in parked))
    text = box.run("stacks").out
    assert text.startswith("rank 2 ") and text.index("load_batch") < text.index("all_reduce")
    seen = stacks(box)
    assert (seen["version"], seen["odd_rank"], len(seen["groups"])) == (1, 2, 2)
    assert "load_batch" not in box.run("stacks --rank 0-1").out
    assert "has no rank 9" in box.run("stacks --rank 9", status=2).err
    assert column(status(box, "log")["ranks"], "pid") == pids
    box.run("stop")
    nodes.finish(143)


@pytest.mark.parametrize("token", [TOKEN, NO_TOKEN], ids=["with a token", "with none"])
def test_an_address_lets_in_only_the_jobs_token(box, port, token):
    nodes = cluster(box, port, "2")
    nodes.join("ab", env=token)
    pids = column(nodes.generation(0, 2), "pid")
    wrong = {**far_away(box), "LONGBOAT_TOKEN": "not-the-token-of-this-job"}
    for line in [f"{command} 127.0.0.1:{port}" for command in COMMANDS]:
        assert "token" in box.run(line, env=far_away(box), status=2).err
        assert "only to a token" in box.run(line, "--no-token", env=far_away(box), status=2).err
        refused = box.run(line, env=wrong, status=2)
        assert "token" in refused.err and refused.out == ""
    assert all(map(state_of, pids))
    nodes.finish()


def test_another_user_gets_in_only_with_the_token(box, port):
    with another_user(box) as (shared, as_other_user):
        line = f"run --master 127.0.0.1:{port} --nnodes 2 --log_dir {shared}/log"
        script = box.script(TALKER)
        jobs = [box.start(line, script, env=TOKEN, umask=0o022) for _ in range(2)]
        pids = box.ready(2)
        assert json.loads(box.run("status --json", **as_other_user).out)["jobs"] == []
        for command in COMMANDS:
            refused = box.run(command, shared / "log", status=2, **as_other_user)
            assert "another user's" in refused.err and refused.out == ""
        assert all(map(state_of, pids))
        (shared / "token").write_text(TOKEN["LONGBOAT_TOKEN"])
        address = f"127.0.0.1:{port} --token-file {shared}/token"
        box.run(f"restart {address}", **as_other_user)
        assert status(box, shared / "log")["generation"] == 1
        assert "hello 0.1" in box.run(f"logs {address}", **as_other_user).out
        box.run(f"stop {address}", **as_other_user)
        for job in jobs:
            job.finish(143)
    assert str(port) in box.run(f"status 127.0.0.1:{port}", env=TOKEN, status=127).err
