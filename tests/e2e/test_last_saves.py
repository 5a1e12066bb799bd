"""Saves that servers make by themselves: each is complete, or the user is told that it is not."""

import json
import os
import re
import signal
import subprocess
import threading

import numpy as np
import pytest
from fleets import PACKAGE, await_server, fleet_script, saved_values, start_fleet, sums
from harness import FOREVER, PATIENCE, ROOT, wait_until
from nodes import Nodes, await_words
from test_metrics import fetch, samples_in

from longboat import Fleet, FleetError

TABLES = [sums(), {"id": 1, "size": 4, "rule": "sum"}]
SAVED = {"tables": TABLES, "checkpoint_dir": "saved"}
KEYS, ONES = np.arange(1000), np.ones((1000, 2))
PUSH = "fleet.table(0).push(np.arange(1000), np.ones((1000, 2)))"
STOPPED = 128 + signal.SIGTERM
TOKEN = "correct-horse-battery-staple"


@pytest.fixture(scope="session")
def slow_disk(tmp_path_factory):
    library = tmp_path_factory.mktemp("slow") / "slow_saves.so"
    source = ROOT / "tests/e2e/slow_saves.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return {"LD_PRELOAD": library}


def serve(box, flags, env=None, **options):
    (box.path / "tables.json").write_text(json.dumps({"tables": TABLES, "threads": 2, **options}))
    env = {"LONGBOAT_TOKEN": TOKEN, **(env or {})}
    server = box.start(f"serve --config tables.json {flags}", env=env)
    await_words(server, "serving 2 tables")
    return server


def connect(*ports):
    fleet = Fleet([f"127.0.0.1:{port}" for port in ports], TOKEN)
    fleet.init_worker({"tables": TABLES})
    return fleet


@pytest.mark.parametrize("count", [1, 2])
def test_stopping_and_starting_serve_under_load_loses_and_repeats_nothing(box, two_ports, count):
    ports = range(two_ports, two_ports + count)
    listed = ",".join(f"127.0.0.1:{port}" for port in ports)

    def start(index):
        return serve(box, f"--servers {listed} --index {index} --checkpoint-dir saved")

    servers = [start(index) for index in range(count)]
    fleet, pushes, done = connect(*ports), [], threading.Event()

    def push_on():
        while not done.is_set():
            fleet.table(0).push(KEYS, ONES)
            pushes.append(1)

    pusher = threading.Thread(target=push_on)
    pusher.start()
    for turn in range(6):
        goal = len(pushes) + 20
        wait_until(lambda goal=goal: len(pushes) > goal)
        servers[turn % count].send(signal.SIGTERM)
        servers[turn % count].finish(STOPPED)  # with 125 if its save had failed
        servers[turn % count] = start(turn % count)
    done.set()
    pusher.join()
    assert (fleet.table(0).pull(KEYS) == len(pushes)).all()
    fleet.stop()
    for server in servers:
        server.send(signal.SIGTERM)
        server.finish(STOPPED)
    assert saved_values(box, "saved", TABLES) == {len(pushes)}


@pytest.mark.parametrize("options", [{}, {"checkpoint_dir": "saved"}])
def test_a_worker_is_told_once_that_its_server_has_lost_pushes(box, port, options):
    server = serve(box, f"--listen {port}", **options)
    fleet = connect(port)
    fleet.table(0).push(KEYS, ONES)
    server.send(signal.SIGKILL)
    server.finish(-signal.SIGKILL)
    server = serve(box, f"--listen {port}", **options)
    with pytest.raises(FleetError, match="has lost pushes that it had acknowledged"):
        fleet.table(0).push(KEYS, ONES)
    assert (fleet.table(0).pull(KEYS) == 0).all()
    fleet.stop()
    server.send(signal.SIGTERM)
    server.finish(STOPPED)


def test_an_interval_accepts_that_loss(box, port):
    flags = f"--listen {port} --checkpoint-dir saved --checkpoint-interval {FOREVER}"
    server = serve(box, flags)
    fleet = connect(port)
    fleet.table(0).push(KEYS, ONES)
    server.send(signal.SIGKILL)
    server.finish(-signal.SIGKILL)
    server = serve(box, flags)
    fleet.table(0).push(KEYS, ONES)
    assert (fleet.table(0).pull(KEYS) == 1).all()
    fleet.stop()
    server.send(signal.SIGTERM)
    server.finish(STOPPED)


def test_the_next_job_on_a_server_keeps_its_trained_dense_table(box, port):
    server = serve(box, f"--listen {port}")
    for expected in (11, 12):
        fleet = connect(port)
        fleet.init_pserver_model(dense={1: np.full(4, 10)})
        fleet.dense(1).push(np.ones(4))
        assert (fleet.dense(1).pull() == expected).all()
        fleet.stop()
    server.send(signal.SIGTERM)
    server.finish(STOPPED)


@pytest.mark.parametrize("second", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
@pytest.mark.release_build
def test_signals_during_a_periodic_save_do_not_pass_it_off_as_the_last(
    box, port, slow_disk, second
):
    server = serve(
        box, f"--listen {port} --checkpoint-dir saved --checkpoint-interval 0.05", slow_disk
    )
    fleet = connect(port)
    box.touch("hold")
    fleet.table(0).push(KEYS, ONES)
    wait_until((box.path / "saving").exists)
    fleet.table(0).push(KEYS, ONES)
    fleet.stop()
    server.send(signal.SIGTERM)
    server.send(second)
    (box.path / "hold").unlink()
    assert server.process.wait() in (STOPPED, 128 + second)
    assert saved_values(box, "saved", TABLES) == {2}


def test_serve_whose_last_save_fails_says_so_in_its_status(box, port):
    server = serve(box, f"--listen {port} --checkpoint-dir saved")
    os.rename(box.path / "saved", box.path / "moved")
    box.touch("saved")
    server.send(signal.SIGTERM)
    assert "could not save" in server.finish(125).err and "has saved" not in server.err


def test_each_server_of_one_process_saves(box):
    script = box.script(f"""
        import numpy as np
        from longboat import Fleet
        fleets = [Fleet(), Fleet()]
        for fleet, directory in zip(fleets, ["saved", "second"]):
            fleet.init_worker({{"tables": {TABLES}, "checkpoint_dir": directory}})
            {PUSH}
        os.kill(os.getpid(), signal.SIGTERM)
        hang()
    """)
    box.run(script, program=["python"], env=PACKAGE, status=-signal.SIGTERM)
    assert (
        saved_values(box, "saved", TABLES) == {1} and (box.path / "second/manifest.json").exists()
    )


@pytest.mark.parametrize(("ending", "status"), [("os._exit(0)", 0), ("ready(); hang()", STOPPED)])
@pytest.mark.release_build
def test_the_launcher_waits_for_a_save_that_makes_progress(box, slow_disk, ending, status):
    script = fleet_script(box, SAVED, f"{PUSH}; {ending}")
    flags = "--server-timeout 0.1 --shutdown-timeout 0.5"
    job = start_fleet(box, script, trainers=1, flags=flags, env={**slow_disk, "SYNC_SECONDS": 1})
    if status:
        box.ready(1)
        job.send(signal.SIGTERM)
    job.finish(status)
    assert saved_values(box, "saved", TABLES) == {1}


@pytest.mark.parametrize("ending", ["os._exit(0)", "ready(); hang()"])
@pytest.mark.release_build
def test_all_nodes_fail_when_a_stalled_last_save_is_killed(box, port, slow_disk, ending):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --server-timeout 0.1")
    nodes.script = fleet_script(box, SAVED, f"{PUSH}; {ending}")
    box.touch("hold")
    env = {**PACKAGE, **slow_disk}
    nodes.start("a", "--rank 0 --server_num 0 --trainer_num 1 --shutdown-timeout 1", env=env)
    nodes.start("b", "--rank 1 --server_num 2 --trainer_num 0 --shutdown-timeout 1", env=env)
    if "hang" in ending:
        box.ready(1)
        nodes.jobs["a"].send(signal.SIGTERM)
    for job in nodes.finish(125):
        assert "was killed before its last save was complete" in job.err


@pytest.mark.parametrize("directory", [None, "auto"])
def test_servers_that_are_signalled_with_their_trainers_outlive_them(box, directory):
    worker = f"""
        signal.signal(signal.SIGTERM, lambda *_: tell("told"))
        ready()
        wait_for("told", "go on")
        {PUSH}
        fleet.save_model("saved")
        sys.exit(0)
    """
    script = fleet_script(box, {"tables": TABLES, "checkpoint_dir": directory}, worker)
    job = start_fleet(box, script, trainers=1, flags=f"--shutdown-timeout {FOREVER}")
    for pid in [box.told("server.0.0"), box.told("server.1.0"), *box.ready(1), job.pid]:
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: "waits for its workers to end first" in job.out)
    box.touch("go on")
    job.finish(STOPPED)
    assert saved_values(box, "saved", TABLES) == {1}


def test_a_failed_periodic_save_is_shown_everywhere_and_no_server_restarts_alone(box):
    worker = f"""
        while ATTEMPT == 0:
            {PUSH}
            time.sleep(0.01)
    """
    script = fleet_script(box, {**SAVED, "checkpoint_interval": 0.05}, worker)
    job = start_fleet(box, script, flags="--metrics-port 0 --max_restart 1 --show-ranks 1")
    await_words(job, "metrics are at")
    wait_until((box.path / "saved/manifest.json").exists)
    lock = box.path / "saved/.longboat-lock"
    wait_until(lambda: subprocess.run(["mkdir", lock], stderr=subprocess.DEVNULL).returncode == 0)
    server = await_server(box, lambda server: server["failed_saves"] and server["last_save_age"])
    assert "cannot write" in server["save_error"]
    assert re.search(r"a periodic save failed, and the last good one is \d+ s old", job.err)
    assert "The latest periodic save failed: cannot write" in box.run("status log").out
    (event,) = box.events("save_failed")
    assert event["server"] == 0 and event["last_saved"] < event["time"]
    samples = samples_in(fetch(job)[1])
    labels = '{rank="2",role="server"}'
    assert samples[f"server_failed_saves_total{labels}"] > 0
    assert samples[f"server_last_save_age_seconds{labels}"] > 0
    os.kill(box.told("server.1.0"), signal.SIGKILL)
    wait_until(lambda: box.events("attempt_failed"))
    assert box.events("attempt_failed")[0]["cause"]["rank"] == 3
    lock.rmdir()
    job.finish()


@pytest.mark.parametrize("cause", ["restart", "stop", "crash"])
def test_a_failed_last_save_fails_the_job_and_the_command_that_led_to_it(box, cause):
    script = fleet_script(box, SAVED, f"{PUSH}; ready(); wait_for('crash'); sys.exit(3)")
    job = start_fleet(box, script, trainers=1, flags="--max_restart 1")
    box.ready(1)
    (box.path / "saved/.longboat-lock").mkdir()
    if cause == "crash":
        box.touch("crash")
    else:
        box.run(f"{cause} log", status=125)
    job.finish(125)
    assert "has ended without its last save" in job.err and len(box.events("attempt_started")) == 1
    assert ("rank 0 exited with status 3" in job.err) == (cause == "crash")


@pytest.mark.release_build
def test_a_save_that_the_end_of_a_lease_kills_is_no_clean_stop(box, port, slow_disk):
    head = box.start(f"coordinator --master {port}")
    await_words(head, "waiting")
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --node-timeout 2")
    nodes.script = fleet_script(box, SAVED, f"{PUSH}; ready(); hang()")
    box.touch("hold")
    env = {**PACKAGE, **slow_disk}
    trainer = nodes.start("a", "--server_num 0 --trainer_num 1", env=env)
    server = nodes.start(
        "b", f"--server_num 1 --trainer_num 0 --shutdown-timeout {FOREVER}", env=env
    )
    box.ready(1)
    server.send(signal.SIGTERM)
    wait_until((box.path / "saving").exists)
    head.send(signal.SIGKILL)
    assert "was killed before its last save was complete" in server.finish(125).err
    trainer.send(signal.SIGTERM)
    trainer.process.wait(PATIENCE)
