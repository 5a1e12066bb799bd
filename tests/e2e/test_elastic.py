"""Jobs whose nodes come and go. A time-out of FOREVER shows that no step waits for it."""

import json
import os
import signal
import socket
import time

import pytest
from failures import shared_failure
from harness import FOREVER, column, state_of, wait_until
from nodes import REPORTER, Nodes, await_words, supervisor_of
from watching import status


def elastic(box, port, size, flags="", script=REPORTER):
    line = f"run --master 127.0.0.1:{port} --nnodes {size} --node-timeout {FOREVER}"
    return Nodes(box, f"{line} --elastic_timeout {FOREVER} --max_restart 0 {flags}", script)


def test_survivors_keep_their_order_and_newcomers_go_last(box, port):
    nodes = elastic(box, port, "2:4", "--nproc_per_node 2")
    nodes.join("abcd")
    assert nodes.names(0, 8) == "aabbccdd"
    nodes.kill("b")
    workers = nodes.generation(1, 6)
    assert column(workers, "NODE") == list("aaccdd") and column(workers, "RANK") == list("012345")
    assert set(column(workers, "WORLD_SIZE")) == {"6"}
    nodes.start("e")
    assert nodes.names(2, 8) == "aaccddee"
    assert set(column(nodes.generation(2, 8), "TORCHELASTIC_RESTART_COUNT")) == {"0"}
    nodes.finish()
    assert not any(nodes.events(name, "attempt_failed") for name in nodes.jobs)
    lost, joined = column(nodes.events("d", "membership_changed"), "what")
    assert lost.startswith("node 1 ") and "was lost" in lost and "1 more node joined" in joined


def test_a_job_below_its_largest_size_starts_and_grows_after_the_last_call(box, port):
    line = f"torchrun --nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port}"
    nodes = Nodes(box, f"{line} --rdzv-conf last_call_timeout=0.2")
    nodes.start("a")
    assert nodes.names(0, 1) == "a"
    nodes.start("b")
    assert nodes.names(1, 2) == "ab"
    nodes.finish()


def test_a_job_runs_only_on_the_listed_numbers_of_nodes(box, port):
    nodes = elastic(box, port, "2,4")
    *_, demoted = nodes.join("abcd")
    assert nodes.names(0, 4) == "abcd"
    nodes.kill("b")
    assert nodes.names(1, 2) == "ac"
    await_words(demoted, "as a spare")
    assert [node["state"] for node in status(box, "log/a")["nodes"]] == [
        "running",
        "running",
        "spare",
    ]
    assert status(box, "log/a")["node_sizes"] == "2,4"
    nodes.jobs.pop("d").send(signal.SIGTERM)
    demoted.finish(143)
    await_words(nodes.start("e"), "as a spare")
    assert all(state_of(worker["pid"]) for worker in nodes.generation(1, 2))
    refused = nodes.start("x", "--nnodes 2:4")
    assert "2,4" in nodes.jobs.pop("x").finish(2).err and "generation" not in refused.err
    nodes.start("f")
    assert nodes.names(2, 4) == "acef"
    nodes.finish()


def test_deepspeed_and_a_lone_coordinator_take_a_list_of_sizes(box, port):
    head = box.start(f"coordinator --master {port} --nnodes 1,3")
    await_words(head, str(port))
    nodes = Nodes(box, f"deepspeed --nnodes 1,3 --master_addr 127.0.0.1 --master_port {port}")
    nodes.join("abc")
    nodes.generation(0, 3)
    nodes.kill("b")
    assert nodes.names(1, 1) == "a"
    nodes.finish()
    head.finish()


def test_the_run_id_outlasts_a_coordinator_that_starts_before_its_node_is_back(box, port):
    nodes = elastic(box, port, "1:2", "--elastic_timeout 0 --node-timeout 2")
    head = box.start(f"coordinator --master {port}")
    await_words(head, str(port))
    late = nodes.start("late", "--host 127.0.0.2")
    (before,) = nodes.generation(0, 1)
    head.send(signal.SIGKILL)
    wait_until(lambda: nodes.events("late", "attempt_ended"))
    os.kill(supervisor_of(late), signal.SIGSTOP)
    (box.path / f"run.0.{before['pid']}").unlink()
    head = box.start(f"coordinator --master {port}")
    await_words(head, str(port))
    nodes.start("new")
    (after,) = nodes.generation(0, 1)
    assert after["LONGBOAT_RUN_ID"] == before["LONGBOAT_RUN_ID"]
    os.kill(supervisor_of(late), signal.SIGCONT)
    nodes.generation(1, 2)
    nodes.finish()
    head.finish()


def test_a_spare_disturbs_nobody_and_steps_in_at_once(box, port):
    nodes = elastic(box, port, "2:2")
    *_, spare, unused = nodes.join("abcd")
    await_words(spare, "waits as a spare")
    assert all(state_of(worker["pid"]) for worker in nodes.generation(0, 2))
    nodes.kill("b")
    assert nodes.names(1, 2) == "ac"
    nodes.finish()
    assert "generation" not in unused.err


def test_below_its_smallest_size_a_job_waits_and_says_for_whom(box, port):
    nodes = elastic(box, port, "2:3")
    first, *_ = nodes.join("abc")
    nodes.generation(0, 3)
    nodes.kill("c")
    nodes.generation(1, 2)
    nodes.kill("b")
    await_words(first, "1 of 2 nodes joined (and up to 3 may); missing node 1 ")
    nodes.start("d")
    assert nodes.names(2, 2) == "ad"
    nodes.finish()


def test_sigterm_is_a_clean_departure_with_time_to_save(box, port):
    script = f"""
def save(*_):
    tell(f"saving.{{RANK}}"), wait_for("saved"), sys.exit(0)
signal.signal(signal.SIGTERM, save)
{REPORTER}"""
    nodes = elastic(box, port, "1:3", script=script)
    nodes.join("abc")
    nodes.generation(0, 3)
    leaving = nodes.jobs.pop("b")
    leaving.send(signal.SIGTERM)
    for rank in range(3):
        box.told(f"saving.{rank}")
    assert not list(box.path.glob("run.1.*"))
    box.touch("saved")
    assert "this node left the job on SIGTERM" in leaving.finish(143).err
    assert nodes.names(1, 2) == "ac"
    assert all("failed" not in job.err for job in nodes.finish())


def test_failures_spend_the_budget_and_scaling_does_not(box, port):
    nodes = elastic(box, port, "1:3", "--max_restart 1")
    nodes.join("abc")
    nodes.generation(0, 3)
    box.touch("fail.0.2")
    nodes.generation(1, 3)
    nodes.kill("c")
    assert column(nodes.generation(2, 2), "LONGBOAT_RESTART_COUNT") == ["1", "1"]
    box.touch("fail.2.0")
    last = shared_failure(nodes, 1)["next"]
    assert (last["action"], last["restarts"]) == ("failed", 1)


def test_elastic_level_0_replaces_a_node_in_a_job_of_a_fixed_size(box, port):
    nodes = elastic(box, port, "2", "--elastic_level 0")
    first, _ = nodes.join("ab")
    nodes.generation(0, 2)
    nodes.kill("b")
    await_words(first, "missing node 1")
    nodes.start("c")
    assert nodes.names(1, 2) == "ac"
    nodes.finish()


def test_a_silent_node_is_dropped_and_taken_in_again(box, port):
    nodes = elastic(box, port, "1:2", "--node-timeout 10")
    _, second = nodes.join("ab")
    old = nodes.generation(0, 2)[1]["pid"]
    os.kill(supervisor_of(second), signal.SIGSTOP)
    assert nodes.names(1, 1) == "a" and state_of(old) is None
    os.kill(supervisor_of(second), signal.SIGCONT)
    assert nodes.names(2, 2) == "ab"
    nodes.finish()


def test_the_replacement_of_a_silent_node_is_no_duplicate(box, port):
    nodes = elastic(box, port, "2", "--elastic_level 0 --node-timeout 4")
    nodes.join("a", flags="--rank 0")
    silent = nodes.start("b", "--rank 1")
    nodes.generation(0, 2)
    os.kill(supervisor_of(silent), signal.SIGSTOP)
    nodes.start("c", "--rank 1")
    assert nodes.names(1, 2) == "ac"
    os.kill(supervisor_of(silent), signal.SIGCONT)
    assert "duplicate node rank 1" in nodes.jobs.pop("b").finish(2).err
    nodes.finish()


def test_nodes_wait_for_a_lost_coordinator_and_go_on_with_a_higher_generation(box, port):
    standalone = box.start(f"coordinator --master {port}")
    await_words(standalone, "coordinating at")
    nodes = elastic(box, port, "2", "--max_restart 1")
    nodes.join("ab")
    nodes.generation(0, 2)
    box.touch("fail.0.0")
    pids = column(nodes.generation(1, 2), "pid")
    standalone.send(signal.SIGKILL)
    standalone.finish(-signal.SIGKILL)
    wait_until(lambda: not any(map(state_of, pids)))
    await_words(nodes.jobs["a"], "more for the coordinator")
    standalone = box.start(f"coordinator --master {port}")
    workers = nodes.generation(2, 2)
    assert column(workers, "NODE") == ["a", "b"]
    assert column(workers, "LONGBOAT_RESTART_COUNT") == ["1", "1"]
    nodes.finish()
    standalone.finish()


def test_the_wait_for_a_lost_coordinator_ends(box, port):
    nodes = Nodes(box, f"torchrun --nnodes 1:2 --master-port {port}")
    nodes.join("a")
    survivor = nodes.start("b", "--rdzv-conf is_host=0,join_timeout=4")
    nodes.generation(0, 2)
    nodes.kill("a")
    assert "cannot reach the coordinator" in survivor.finish(124).err


@pytest.mark.parametrize("lost", "ab")
def test_the_rejoin_timeout_ends_the_wait_for_a_lost_node(box, port, lost):
    nodes = elastic(box, port, "2", "--max_restart 1")
    nodes.join("a", flags="--rejoin-timeout 0.2")
    nodes.start("b", "--rejoin-timeout 0.2")
    nodes.generation(0, 2)
    nodes.kill(lost)
    (survivor,) = nodes.jobs.values()
    assert "--rejoin-timeout" in survivor.finish(125).report


def test_the_coordinating_node_leaves_and_comes_back(box, port):
    nodes = Nodes(box, f"torchrun --nnodes 2:3 --master-port {port} --node-timeout {FOREVER}")
    nodes.join("a")
    nodes.join("bc", flags="--rdzv-conf is_host=0")
    nodes.generation(0, 3)
    nodes.jobs["a"].send(signal.SIGTERM)
    nodes.jobs.pop("a").finish(143)
    nodes.start("d")
    assert nodes.names(1, 3) == "bcd"
    nodes.finish()


def test_a_job_whose_nodes_are_all_told_to_stop_ends(box, port):
    standalone = box.start(f"coordinator --master {port}")
    await_words(standalone, "coordinating at")
    nodes = elastic(box, port, "2:3", script=REPORTER.replace('"finish"', '"never"'))
    jobs = nodes.join("abc")
    nodes.generation(0, 3)
    for job in jobs:
        job.send(signal.SIGTERM)
    nodes.finish(143)
    standalone.finish(143)


def test_a_coordinator_alone_waits_for_a_silent_node_when_the_last_other_leaves(box, port):
    standalone = box.start(f"coordinator --master {port}")
    await_words(standalone, "coordinating at")
    nodes = elastic(box, port, "1:2", "--node-timeout 3")
    first, second = nodes.join("ab")
    nodes.generation(0, 2)
    os.kill(supervisor_of(second), signal.SIGSTOP)
    nodes.generation(1, 1)
    first.send(signal.SIGTERM)
    nodes.jobs.pop("a").finish(143)
    await_words(standalone, "others may be cut off")
    os.kill(supervisor_of(second), signal.SIGCONT)
    assert nodes.names(2, 1) == "b"
    nodes.finish()
    standalone.finish()


def record_of(box, port):
    (box.state / "coordinators").mkdir(parents=True, exist_ok=True)
    return box.state / "coordinators" / f"{socket.gethostname()}.{port}"


def test_a_killed_job_leaves_a_record_that_does_not_hold_up_the_next(box, port):
    nodes = elastic(box, port, "2")
    nodes.join("ab")
    nodes.generation(0, 2)
    os.kill(supervisor_of(nodes.jobs["b"]), signal.SIGSTOP)
    nodes.kill("a")
    nodes.kill("b")
    assert len(json.loads(record_of(box, port).read_text())["nodes"]) == 1
    nodes.join("cd")
    assert sorted(nodes.names(0, 4)) == list("abcd")
    nodes.finish()
    assert not record_of(box, port).exists()


@pytest.mark.parametrize(
    ("text", "words"), [("{", "it is damaged"), ('{"version": 2}', "is in format version 2")]
)
def test_a_record_that_cannot_be_read_costs_a_node_timeout_until_it_is_old(box, port, text, words):
    record = record_of(box, port)
    record.write_text(text)
    nodes = elastic(box, port, "2")
    nodes.join("a")
    await_words(nodes.start("b"), "no record of an earlier coordinator could be read")
    assert words in nodes.jobs["a"].err and not list(box.path.glob("run.*"))
    nodes.kill("b")
    nodes.kill("a")
    forgotten = record.with_name("elsewhere.1")
    forgotten.touch()
    os.utime(forgotten, (0, 0))
    os.utime(record, (time.time() - 3600,) * 2)
    nodes.join("cd")
    assert nodes.names(0, 2) == "cd" and not forgotten.exists()
    nodes.finish()


def test_a_record_that_hangs_stops_no_job(box, port):
    nodes = elastic(box, port, "2", "--max_restart 1")
    first, _ = nodes.join("ab")
    nodes.generation(0, 2)
    record_of(box, port).unlink()
    os.mkfifo(record_of(box, port))
    box.touch("fail.0.0")
    nodes.generation(1, 2)
    nodes.finish()
    assert "its file system does not answer" in first.err
