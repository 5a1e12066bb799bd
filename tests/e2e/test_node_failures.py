"""Failures and signals in a job of a fixed size."""

import os
import select
import signal
import socket
import threading
from contextlib import contextmanager, suppress

import pytest
from failures import cause_of, quoted, shared_failure
from harness import FOREVER, column, state_of, wait_until
from nodes import REPORTER, Nodes, await_words, connect, supervisor_of

LOST_PEER = 'RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer")'


def pair(box, port, flags="", script=REPORTER, command="run --master"):
    nodes = Nodes(box, f"{command} 127.0.0.1:{port} --nnodes 2 {flags}", script)
    nodes.start("a", "--rank 0" if command.startswith("run") else "--node-rank 0")
    await_words(nodes.jobs["a"], "1 of 2")
    nodes.start("b")
    return nodes


@contextmanager
def breakable_relay(target):
    """Yields its port, and a function that ends the connection which it is carrying."""
    ends = []

    def carry():
        while True:
            side = ends.index(select.select(ends, [], [])[0][0])
            if not (data := ends[side].recv(65536)):
                return
            ends[1 - side].sendall(data)

    def relay():
        for _ in range(2):
            with suppress(OSError), listener.accept()[0] as client, connect(target) as server:
                ends[:] = client, server
                carry()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield listener.getsockname()[1], lambda: ends[0].shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("command", ["run --master", "torchrun --rdzv-endpoint"])
def test_all_nodes_report_the_same_cause_and_exit_alike(box, port, command):
    nodes = pair(box, port, "--nproc_per_node 2", command=command)
    os.kill(nodes.generation(0, 4)[3]["pid"], signal.SIGSEGV)
    failure = shared_failure(nodes, 128 + signal.SIGSEGV)
    assert cause_of(failure) == (3, "exit") and failure["stopped"] == "0-2"
    assert (failure["cause"]["signal"], failure["cause"]["node_rank"]) == (signal.SIGSEGV, 1)


def test_with_replace_nodes_a_stopped_or_lost_node_is_waited_for(box, port):
    nodes = pair(box, port, "--replace-nodes")
    nodes.generation(0, 2)
    for number, (name, signalled) in enumerate([("b", True), ("a", True), ("a", False)], 1):
        if signalled:
            nodes.jobs[name].send(signal.SIGTERM)
            nodes.jobs[name].finish(128 + signal.SIGTERM)
        else:
            nodes.kill(name)
        nodes.start(name, f"--rank {'ab'.index(name)}")
        workers = nodes.generation(number, 2)
        assert column(workers, "NODE") == ["a", "b"]
        assert column(workers, "LONGBOAT_RESTART_COUNT") == ["0", "0"]
    box.run("stop")
    for job in nodes.jobs.values():
        job.finish(128 + signal.SIGTERM)


def test_a_victim_on_one_node_does_not_hide_the_cause_on_another(box, port):
    script = f"""
        if RANK == 0:
            wait_for("ready.1")
            ready()
            raise {LOST_PEER}
        ready(), wait_for("go")
        sys.exit(7)
    """
    nodes = pair(box, port, f"--cause-timeout {FOREVER}", script)
    await_words(nodes.jobs["b"], "a rank has lost its peers")
    box.touch("go")
    failure = shared_failure(nodes, 7)
    assert cause_of(failure) == (1, "exit") and failure["followed"] == "0"


@pytest.mark.parametrize(
    ("other", "reason", "blamed"),
    [
        ("hang()", "lost_peer", "suspect"),
        ("sys.exit(0)", "left_early", "cause"),
    ],
)
def test_a_victim_points_to_the_other_node(box, port, other, reason, blamed):
    script = f"""
        if RANK == 1:
            ready()
            {other}
        wait_for("go")
        raise {LOST_PEER}
    """
    nodes = pair(box, port, "--cause-timeout 0.1", script)
    pid = box.told("ready.1")
    wait_until(lambda: other == "hang()" or nodes.events("b", "worker_exited"))
    box.touch("go")
    failure = shared_failure(nodes, 1)
    assert failure["cause"]["reason"] == reason and "Connection closed by peer" in quoted(failure)
    assert (failure[blamed]["rank"], failure[blamed]["pid"]) == (1, pid)


def test_a_rank_that_is_stuck_raising_is_found_from_another_node(box, port):
    script = f"""
        if RANK == 1:
            import threading
            main = threading.main_thread()
            threading.Thread(target=lambda: (main.join(), ready(), hang())).start()
            raise ValueError("empty shard")
        wait_for("ready.1")
        raise {LOST_PEER}
    """
    failure = shared_failure(pair(box, port, "--cause-timeout 0.1", script), 1)
    assert cause_of(failure) == (1, "stuck_raising") and "empty shard" in quoted(failure)


def test_restarts_are_job_wide_with_fresh_ports_and_one_budget(box, port):
    nodes = pair(box, port, "--max_restart 2 --restart-backoff 0")
    ports = []
    for generation in range(3):
        workers = nodes.generation(generation, 2)
        assert column(workers, "NODE") == ["a", "b"]
        assert column(workers, "TORCHELASTIC_RESTART_COUNT") == [str(generation)] * 2
        ports.append(workers[0]["MASTER_PORT"])
        box.touch(f"fail.{generation}.{generation % 2}")
    last = shared_failure(nodes, 1)["next"]
    assert (last["action"], last["restarts"]) == ("failed", 2)
    assert ports[0] != ports[1] != ports[2]


@pytest.mark.parametrize("lost", "ab")
def test_a_killed_node_fails_the_job_at_once(box, port, lost):
    nodes = pair(box, port, f"--node-timeout {FOREVER}")
    nodes.generation(0, 2)
    nodes.kill(lost)
    (survivor,) = nodes.jobs.values()
    assert f"job failed: node {'ab'.index(lost)} " in survivor.finish(125).report


@pytest.mark.parametrize("lost", "ab")
def test_with_restarts_a_killed_node_is_waited_for(box, port, lost):
    nodes = pair(box, port, f"--max_restart 1 --node-timeout {FOREVER}")
    nodes.generation(0, 2)
    nodes.kill(lost)
    await_words(*nodes.jobs.values(), "restart 1 of 1 follows")
    nodes.start("c")
    assert column(nodes.generation(1, 2), "LONGBOAT_RESTART_COUNT") == ["1", "1"]
    nodes.finish()


def test_a_spare_that_could_take_the_coordinators_port_fails_with_the_job(box, port):
    nodes = pair(box, port, f"--node-timeout {FOREVER}")
    nodes.generation(0, 2)
    await_words(nodes.start("c"), "waits as a spare")
    nodes.kill("a")
    assert all("job failed: node 0 " in job.finish(125).report for job in nodes.jobs.values())


def test_a_spare_whose_connection_breaks_comes_back(box, port):
    nodes = pair(box, port, f"--node-timeout {FOREVER}")
    nodes.generation(0, 2)
    with breakable_relay(port) as (relay, break_off):
        spare = nodes.start("c", f"--master 127.0.0.1:{relay}")
        await_words(spare, "waits as a spare")
        break_off()
        wait_until(lambda: spare.err.count("waits as a spare") == 2 or spare.process.poll())
        nodes.finish()


def test_a_node_whose_connection_breaks_comes_back_and_spends_no_restart(box, port):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --node-timeout {FOREVER}")
    nodes.join("a")
    with breakable_relay(port) as (relay, break_off):
        nodes.start("b", f"--master 127.0.0.1:{relay}")
        nodes.generation(0, 2)
        break_off()
        await_words(nodes.jobs["a"], "generation 1 starts")
        assert column(nodes.generation(1, 2), "LONGBOAT_RESTART_COUNT") == ["0", "0"]
        nodes.finish()


def test_a_stuck_launchers_workers_are_killed_before_it_is_given_up(box, port):
    nodes = pair(box, port, "--node-timeout 10")
    worker = nodes.generation(0, 2)[1]["pid"]
    stuck = supervisor_of(nodes.jobs["b"])
    os.kill(stuck, signal.SIGSTOP)
    assert "nothing came from it for 10 s" in nodes.jobs["a"].finish(124).report
    assert state_of(worker) is None
    os.kill(stuck, signal.SIGCONT)
    nodes.jobs["b"].finish(124)


def test_a_node_that_cannot_start_its_workers_ends_the_job(box, port):
    line = f"run --master 127.0.0.1:{port} --nnodes 2 --max_restart 3"
    missing = box.shell_script("exit 0", "missing.sh")
    first = box.start(f"{line} --log_dir a", missing)
    await_words(first, "1 of 2")
    (box.path / missing).unlink()
    second = box.start(f"{line} --log_dir b sleep {FOREVER}")
    assert "missing.sh" in first.finish(127).err
    assert "node 0 " in second.finish(127).err and "missing.sh" in second.err


SAVER = """
    def save(number, frame):
        tell(f"saved.{RANK}", number)
        sys.exit(0)
    signal.signal(signal.SIGTERM, save), signal.signal(signal.SIGINT, save)
    ready(), hang()
"""


@pytest.mark.parametrize("name", "ab")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_node_reaches_all_ranks(box, port, name, number):
    nodes = pair(box, port, "--nproc_per_node 2 --max_restart 3", SAVER)
    box.ready(4)
    nodes.jobs[name].send(number)
    assert len({job.err.splitlines()[-1] for job in nodes.finish(128 + number)}) == 1
    assert [box.told(f"saved.{rank}") for rank in range(4)] == [number] * 4


def test_only_a_second_interrupt_on_the_same_node_kills_all(box, port):
    script = """
        signal.signal(signal.SIGINT, lambda *_: tell(f"saving.{RANK}"))
        ready(), hang()
    """
    nodes = pair(box, port, f"--shutdown-timeout {FOREVER}", script)
    pids = box.ready(2)
    for job in nodes.jobs.values():
        job.send(signal.SIGINT)
    for job in nodes.jobs.values():
        await_words(job, "to exit after SIGINT")
    assert all(map(state_of, pids))
    nodes.jobs["b"].send(signal.SIGINT)
    nodes.finish(130)


@pytest.mark.parametrize("receivers", ["b", "ab"])
def test_sigusr1_reaches_each_rank(box, port, receivers):
    script = """
        signal.signal(signal.SIGUSR1, lambda *_: tell(f"told.{RANK}"))
        ready(), wait_for("finish")
    """
    nodes = pair(box, port, script=script)
    box.ready(2)
    for name in receivers:
        nodes.jobs[name].send(signal.SIGUSR1)
    box.told("told.0"), box.told("told.1")
    nodes.finish()


def test_one_rank_outlives_the_others_and_all_wait_for_its_status(box, port):
    script = 'ready()\nif RANK == 1:\n    wait_for("finish")\n    sys.exit(9)'
    nodes = pair(box, port, "--node-timeout 4", script)
    await_words(nodes.jobs["a"], "to finish")
    assert state_of(box.told("ready.1"))
    box.touch("finish")
    assert cause_of(shared_failure(nodes, 9)) == (1, "exit")


def test_a_suspended_node_does_not_hold_up_a_failure(box, port):
    script = "signal.signal(signal.SIGTERM, signal.SIG_IGN)" + REPORTER
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --shutdown-timeout 0.1", script)
    nodes.join("a")
    # Only a group that a shell could resume is ever suspended.
    nodes.start("b", start_new_session=False, preexec_fn=os.setpgrp)
    pid = nodes.generation(0, 2)[1]["pid"]
    nodes.jobs["b"].send(signal.SIGTSTP)
    wait_until(lambda: state_of(pid) == "T" == state_of(nodes.jobs["b"].pid))
    box.touch("fail.0.0")
    nodes.jobs["a"].finish(1)
    assert cause_of(nodes.events("a", "attempt_failed")[0]) == (0, "exit")
    nodes.jobs["b"].send(signal.SIGCONT)
    nodes.jobs["b"].finish(1)


def test_a_job_that_was_told_to_stop_stops_even_if_its_coordinator_is_then_killed(box, port):
    script = """
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda number, _: tell(f"told.{RANK}.{number}"))
        ready(), wait_for("finish")
    """
    nodes = pair(box, port, f"--max_restart 1 --shutdown-timeout {FOREVER}", script)
    box.ready(2)
    for number in signal.SIGINT, signal.SIGTERM:
        nodes.jobs["a"].send(number)
        box.told(f"told.1.{number:d}")
    nodes.kill("a")
    assert "job stopped by SIGINT: node 0 " in nodes.finish(130)[0].err


def test_the_last_output_of_a_rank_that_left_early_is_saved_once(box, port):
    script = f"""
        if RANK == 0:
            print("all done")
            sys.exit(0)
        wait_for("go" if RANK == 1 else "never")
        raise {LOST_PEER}
    """
    flags = "--nproc-per-node 2 --cause-timeout 0"
    nodes = pair(box, port, flags, script, "torchrun --rdzv-backend c10d --rdzv-endpoint")
    wait_until(lambda: nodes.events("a", "worker_exited"))
    box.touch("go")
    assert cause_of(shared_failure(nodes, 1)) == (0, "left_early")
    (saved,) = box.path.rglob("output.0/rank0.log")
    assert saved.read_text() == "all done\n"
