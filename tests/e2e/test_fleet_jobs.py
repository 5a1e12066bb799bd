"""Fleet under the launcher: roles, barriers, training modes, and who can connect."""

import json
import os
import re
import signal
import subprocess

import numpy as np
import pytest
from fleets import PACKAGE, fleet_script, run_fleet, start_fleet, sums
from harness import FOREVER, LONGBOAT, wait_until
from nodes import await_words

import longboat

SUMS = {"tables": [sums(), {"id": 1, "size": 3, "rule": "sum"}]}


def test_workers_share_tables_that_are_spread_over_the_servers(box):
    worker = """
        assert (fleet.worker_index(), fleet.worker_num(), fleet.server_num()) == (RANK, 2, 3)
        fleet.init_pserver_model(dense={1: np.full(3, RANK + 10)})
        assert fleet.dense(1).pull().tolist() == [10] * 3
        fleet.barrier_worker()
        keys = np.arange(30000, dtype=np.uint64) * 3072
        fleet.table(0).push(keys, np.ones((30000, 2)))
        fleet.dense(1).push([1, 2, 3])
        if RANK == 1:
            tell("late")
        fleet.barrier_all()
        assert (fleet.table(0).pull(keys) == 2).all()
        assert fleet.dense(1).pull().tolist() == [12, 14, 16]
        fleet.save_pserver_model("model")
    """
    server = "fleet.barrier_worker(); fleet.barrier_all(); assert os.path.exists('late')"
    script = fleet_script(box, {**SUMS, "threads": 1, "encrypt": True}, worker, server)
    job = start_fleet(box, script, servers=3, flags=f"--server-timeout {FOREVER}").finish()
    assert job.out + job.err == ""
    parts = json.loads(box.read("model/manifest.json"))["tables"][0]["parts"]
    assert [part["rows"] for part in parts] == pytest.approx([10000] * 3, rel=0.03)


SYNC = {
    "mode": "sync",
    "tables": [
        {"id": 0, "dim": 4, "rule": "sgd", "learning_rate": 0.5, "initial_range": 0},
        {"id": 1, "size": 4, "rule": "sgd", "learning_rate": 0.5},
    ],
}
STEPS = [5, 2, 4]

SYNC_WORKER = f"""
    for epoch in range(2):
        for step in range({STEPS}[RANK]):
            rng = np.random.default_rng([epoch, step, RANK])
            keys = rng.permutation(50)[:30]
            rows = fleet.table(0).pull(keys)
            fleet.table(0).push(keys, rows + rng.random((30, 4), np.float32))
            fleet.dense(1).push(fleet.dense(1).pull() + rng.random(4, np.float32))
            assert np.array_equal(rows, fleet.table(0).pull(keys))
            fleet.step()
        fleet.barrier_worker()
    weights = np.vstack([fleet.table(0).pull(range(50)), fleet.dense(1).pull()])
    np.save(f"result.{{RANK}}.npy", weights)
"""


def sync_by_hand():
    """Row 50 is the dense table."""
    weights = np.zeros((51, 4), np.float32)
    for epoch, step in np.ndindex(2, max(STEPS)):
        participants = [rank for rank, steps in enumerate(STEPS) if step < steps]
        total = np.zeros_like(weights)
        for rank in participants:
            rng = np.random.default_rng([epoch, step, rank])
            keys = rng.permutation(50)[:30]
            total[keys] += weights[keys] + rng.random((30, 4), np.float32)
            total[50] += weights[50] + rng.random(4, np.float32)
        weights -= np.float32(0.5) * (total / np.float32(len(participants)))
    return weights


@pytest.mark.parametrize(("servers", "threads"), [(1, 1), (2, 3)])
def test_sync_averages_in_worker_order_and_goes_on_without_idle_workers(box, servers, threads):
    run_fleet(box, {**SYNC, "threads": threads}, SYNC_WORKER, servers=servers, trainers=3)
    for rank in range(3):
        assert np.array_equal(np.load(box.path / f"result.{rank}.npy"), sync_by_hand())


def test_geo_exchanges_deltas_every_few_steps(box):
    worker = """
        table, dense = fleet.table(0), fleet.dense(1)
        for step in range(2):
            if step == 1 and RANK == 1:
                wait_for("first has synced")
            table.push([5], [[RANK * 10 + 2, 0]])
            dense.push([RANK * 10 + 2, 0, 0])
            tell(f"pushed.{RANK}")
            wait_for("pushed.0", "pushed.1")
            if step == 0:
                assert table.pull([5])[0, 0] == dense.pull()[0] == RANK * 10 + 2
            fleet.step()
        # Each has sent half of its change, and only the second has seen the other's.
        assert table.pull([5])[0, 0] == [4, 26][RANK]
        if RANK == 0:
            tell("first has synced")
        fleet.barrier_worker()
        assert table.pull([5], create=False)[0, 0] == dense.pull()[0] == [16, 26][RANK]
        fleet.save_model("model")
        fleet.load_model("model")
        assert table.pull([5])[0, 0] == dense.pull()[0] == 14
    """
    run_fleet(box, {**SUMS, "mode": "geo", "geo_steps": 2}, worker)


VANISH = "os._exit(0) if os.fork() else hang()"


@pytest.mark.parametrize("ending", ["fleet.stop()", "sys.exit()", VANISH])
def test_a_worker_that_ends_early_leaves_nobody_at_a_barrier(box, ending):
    worker = f"""
        if RANK == 0:
            {ending}
        else:
            for _ in range(3):
                fleet.table(0).push([1], [[1, 0]])
                fleet.step()
            fleet.barrier_all()
            fleet.save_model("model")
            fleet.load_model("model")
            assert fleet.table(0).pull([1])[0, 0] == 3
    """
    job = run_fleet(box, {**SUMS, "mode": "sync"}, worker, flags=f"--server-timeout {FOREVER}")
    assert ("worker 0 has gone without stopping" in job.err + job.out) == (ending == VANISH)


def test_a_worker_with_nothing_to_do_need_not_connect_and_a_server_need_not_stop(box):
    script = box.script(f"""
        from longboat import Fleet
        if Fleet().is_server():
            Fleet().init_pserver({SUMS})
        elif RANK == 1:
            Fleet().init_worker({SUMS})
            Fleet().table(0).pull([1])
    """)
    start_fleet(box, script, flags=f"--server-timeout {FOREVER}").finish()


def test_a_barrier_that_is_not_reached_names_the_missing_worker(box):
    script = box.script(f"""
        from longboat import Fleet
        fleet = Fleet()
        if fleet.is_server():
            fleet.init_pserver({SUMS})
        else:
            fleet.init_worker({{**{SUMS}, "wait_timeout": 0.2}}) if RANK == 0 else hang()
    """)
    report = start_fleet(box, script, trainers=3).finish(1).report
    assert "after 0.2 s (wait_timeout) waiting for workers 1-2 to reach init_worker" in report


def test_the_failure_of_a_collective_call_is_raised_on_every_worker(box):
    worker = """
        for call in (lambda: fleet.load_model("none"), lambda: fleet.init_pserver_model({1: [1]})):
            try:
                call()
            except ValueError as error:
                print(error)
    """
    job = run_fleet(box, SUMS, worker)
    assert job.out.count("there is no checkpoint at") == job.out.count("3 elements, not 1") == 2


@pytest.mark.parametrize("wait", ["fleet.barrier_worker()", "table.pull(range(100))"])
def test_python_handles_signals_while_a_call_waits(box, wait):
    worker = f"""
        import threading
        table = fleet.table(0)
        if RANK == 0:
            wait_for("server.1.0")
            server = json.loads(Path("server.1.0").read_text())
            os.kill(server, signal.SIGSTOP)
            while ") T " not in Path(f"/proc/{{server}}/stat").read_text():
                pass
            try:
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
                {wait}
            except KeyboardInterrupt:
                tell("interrupted")
            os.kill(server, signal.SIGCONT)
        wait_for("interrupted")
        fleet.barrier_worker()
        table.pull(range(100))
    """
    run_fleet(box, SUMS, worker)


def test_workers_that_make_different_collective_calls_are_told_and_nothing_is_done(box):
    worker = """
        fleet.table(0).pull([1])
        try:
            fleet.save_model("model") if RANK else fleet.clear_model()
        except ValueError as error:
            print(error)
        fleet.barrier_worker()
        assert fleet.table(0).statistics()["rows"] == 1
    """
    job = run_fleet(box, SUMS, worker)
    assert job.out.count("worker 0 has called clear_model(), and worker 1 save_model(model)") == 2


def test_a_collective_job_is_told_that_it_has_no_server(box):
    script = box.script("from longboat import Fleet; Fleet()")
    job = box.run("run --nproc_per_node 2", script, env=PACKAGE, status=1)
    assert "no parameter server; start it with longboat run --server_num 1" in job.report


def test_a_one_node_job_listens_on_loopback_and_admits_only_its_own(box):
    worker = "tell('env', dict(os.environ)); wait_for('finish')"
    job = start_fleet(box, fleet_script(box, SUMS, worker), servers=1, trainers=1)
    env = box.told("env")
    (server,) = env["PADDLE_PSERVERS_IP_PORT_LIST"].split(",")
    listening = [
        fields[1]
        for name in ("tcp", "tcp6")
        for fields in map(str.split, box.read(f"/proc/net/{name}").splitlines())
        if fields[1].endswith(f":{int(server.split(':')[1]):04X}") and fields[3] == "0A"
    ]
    assert [address.split(":")[0] for address in listening] == ["0100007F"]

    client = box.script(
        f"from longboat import Fleet; Fleet('{server}').init_worker({SUMS})", "g.py"
    )
    for variables, cause in [
        ({}, "it has another token"),
        ({"LONGBOAT_TOKEN": "a guess"}, "it has another token"),
        ({"LONGBOAT_NO_TOKEN": 1}, "it has a token"),
    ]:
        refused = box.run(client, program=["python"], env={**PACKAGE, **variables}, status=1)
        assert cause in refused.err
    box.run(client, program=["python"], env={**PACKAGE, "LONGBOAT_TOKEN": env["LONGBOAT_TOKEN"]})
    box.touch("finish")
    job.finish()
    found = subprocess.run(["grep", "-r", env["LONGBOAT_TOKEN"], box.path / "log"], check=False)
    assert found.returncode == 1 and env["LONGBOAT_TOKEN"] not in job.err + job.out


def test_a_job_on_two_nodes_takes_its_token_from_a_file(box, port):
    (box.path / "token").write_text("a long and secret token\n")
    worker = """
        assert os.environ["LONGBOAT_TOKEN"] == "a long and secret token"
        fleet.table(0).push(range(99), np.ones((99, 2)))
        fleet.barrier_worker()
        assert (fleet.table(0).pull(range(99)) == 2).all()
    """
    script = fleet_script(box, SUMS, worker)
    flags = f"--master 127.0.0.1:{port} --nnodes 2 --token-file token"
    for job in [start_fleet(box, script, 1, 1, f"{flags} --log_dir {name}") for name in "ab"]:
        job.finish()


def address_of(server):
    await_words(server, "serving 2 tables at")
    return re.search(r"serving 2 tables at (127.0.0.1:\d+)", server.err)[1]


def test_serve_outlives_its_workers_and_resumes_after_sigterm(box):
    (box.path / "tables.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(SUMS, indent=1).encode())
    script = box.script(f"""
        from longboat import Fleet
        fleet = Fleet(sys.argv[1:] or None)
        fleet.init_worker({SUMS})
        fleet.table(0).push([1], [[1, 0]])
        fleet.barrier_all()
        print(fleet.table(0).pull([1])[0, 0])
        fleet.stop()
    """)
    counts = []
    for number in (signal.SIGTERM, signal.SIGINT):
        server = box.start("serve --config tables.json --checkpoint-dir saved")
        address = address_of(server)
        counts.append(box.run(script, address, program=["python"], env=PACKAGE).out)
        role = {"TRAINING_ROLE": "TRAINER", "PADDLE_PSERVERS_IP_PORT_LIST": address}
        counts += [box.run(script, program=["python"], env={**PACKAGE, **role}).out for _ in "ab"]
        server.send(number)
        server.finish(128 + number)
    assert list(map(float, counts)) == [1, 2, 3, 4, 5, 6]


def test_serve_forgets_the_step_that_a_dead_job_left_unfinished(box):
    options = {**SUMS, "mode": "sync"}
    (box.path / "tables.json").write_text(json.dumps(options))
    worker = """
        if RANK == 1 and sys.argv[1] == "100":
            hang()
        fleet.table(0).push([1], [[float(sys.argv[1]), 0]])
        fleet.dense(1).push([float(sys.argv[1])] * 3)
        fleet.step()
        tell(f"result.{RANK}", [fleet.table(0).pull([1]).tolist(), fleet.dense(1).pull().tolist()])
    """
    script = fleet_script(box, options, worker)
    server = box.start("serve --config tables.json")
    role = {"TRAINING_ROLE": "TRAINER", "PADDLE_PSERVERS_IP_PORT_LIST": address_of(server)}
    env = {**PACKAGE, **role, "PADDLE_TRAINERS_NUM": 2}

    def start_workers(pushed):
        ranks = [{**env, "PADDLE_TRAINER_ID": rank} for rank in range(2)]
        return [box.start(script, pushed, program=["python"], env=own) for own in ranks]

    doomed = start_workers(100)
    await_words(doomed[0], "waiting for worker 1 to end the step")
    for job in doomed:
        job.send(signal.SIGKILL)
        job.finish(-signal.SIGKILL)
    for job in start_workers(1):
        job.finish()
    server.send(signal.SIGTERM)
    server.finish(128 + signal.SIGTERM)
    assert box.told("result.0") == box.told("result.1") == [[[1, 0]], [1, 1, 1]]


def test_a_token_may_be_passed_as_it_was_read_from_its_file(box):
    (box.path / "tables.json").write_text(json.dumps(SUMS))
    (box.path / "token").write_text("a long and secret token\n")
    server = box.start("serve --config tables.json --token-file token")
    fleet = longboat.Fleet(address_of(server), token=box.read("token"))
    fleet.init_worker(SUMS)
    assert fleet.table(0).pull([1]).tolist() == [[0, 0]]
    fleet.stop()
    server.send(signal.SIGTERM)
    server.finish(128 + signal.SIGTERM)


def test_serve_takes_its_index_from_the_launcher(box):
    (box.path / "tables.json").write_text(json.dumps(SUMS))
    worker = fleet_script(box, SUMS, "fleet.table(0).pull(range(99)); fleet.barrier_all()")
    script = box.shell_script(f"""
        [ "$TRAINING_ROLE" = TRAINER ] && exec python {worker}
        exec {LONGBOAT} serve --config tables.json
    """)
    start_fleet(box, script, flags=f"--server-timeout {FOREVER}").finish()


def test_a_failed_push_that_is_found_at_exit_fails_the_job(box):
    worker = "fleet.table(0).push_async([1], [[np.nan, 0]]); sys.exit()"
    report = run_fleet(box, SUMS, worker, status=1, servers=1, trainers=1).report
    assert "exited with status 1" in report and "NaN" in report


def test_a_signal_handler_may_save_while_a_ticket_is_waited_for(box):
    worker = """
        wait_for("server.0.0")
        server = json.loads(Path("server.0.0").read_text())
        os.kill(server, signal.SIGSTOP)
        def save(*_):
            os.kill(server, signal.SIGCONT)
            fleet.save_pserver_model("model")
        signal.signal(signal.SIGALRM, save)
        ticket = fleet.table(0).push_async(np.arange(10**6), np.ones((10**6, 2)))
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        ticket.wait()
        wait_for("model/manifest.json")
        fleet.load_model("model")
        assert (fleet.table(0).pull(np.arange(10**6)) == 1).all()
    """
    run_fleet(box, SUMS, worker, servers=1, trainers=1)


def test_helper_processes_and_second_tries_do_not_upset_the_barriers(box):
    script = box.script(f"""
        import multiprocessing
        from longboat import Fleet
        fleet = Fleet()
        if __name__ == "__main__" and fleet.is_server():
            fleet.init_pserver({SUMS})
        elif __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=print)
            child.start()
            child.join()
            if RANK == 1:
                wait_for("gave up")
                tell("late")
            while True:
                try:
                    fleet.init_worker({{**{SUMS}, "wait_timeout": 0.05}})
                    break
                except TimeoutError:
                    tell("gave up")
            assert os.path.exists("late")
    """)
    start_fleet(box, script, servers=1).finish()


def test_a_collective_call_fails_if_its_worker_is_lost(box):
    worker = """
        if RANK == 0:
            import fcntl
            os.mkdir("model")
            lock = open("model/.longboat-lock", "w")
            fcntl.flock(lock, fcntl.LOCK_EX)
            signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
            ready()
        try:
            fleet.save_model("model")
        except FleetError as error:
            print(error)
    """
    job = start_fleet(box, fleet_script(box, SUMS, worker), servers=1)
    (leader,) = box.ready(1)
    wait_until(lambda: "the servers to save" in job.out + job.err)
    os.kill(leader, signal.SIGUSR1)
    assert "worker 0 was interrupted while it did this for all" in job.finish().out


def test_a_sync_job_waits_for_a_live_worker_whose_connection_is_down(box):
    script = box.script(f"""
        import select, socket, threading
        import numpy as np
        from longboat import Fleet

        def relay(client):
            wait_for("open")
            with client, socket.create_connection(("127.0.0.1", server_port)) as server:
                while os.path.exists("open"):
                    for side in select.select([client, server], [], [], 0.01)[0]:
                        if not (data := side.recv(65536)):
                            return
                        (server if side is client else client).sendall(data)

        def accept():
            while True:
                threading.Thread(target=relay, args=listener.accept()[:1], daemon=True).start()

        if RANK == 1:
            server_port = int(os.environ["PADDLE_PSERVERS_IP_PORT_LIST"].split(":")[1])
            listener = socket.create_server(("127.0.0.1", 0))
            os.environ["PADDLE_PSERVERS_IP_PORT_LIST"] = "127.0.0.1:%d" % listener.getsockname()[1]
            threading.Thread(target=accept, daemon=True).start()
        fleet = Fleet()
        options = {{**{SUMS}, "mode": "sync"}}
        if fleet.is_server():
            fleet.init_pserver(options)
        else:
            fleet.init_worker(options)
            for step in range(3):
                if (RANK, step) == (1, 1):
                    os.remove("open")
                    time.sleep(4)  # longer than a lost worker's grace
                    tell("open")
                fleet.table(0).push([1], [[2 * RANK, 0]])
                fleet.step()
                assert fleet.table(0).pull([1])[0, 0] == step + 1
                fleet.barrier_worker()
        fleet.stop()
    """)
    box.touch("open")
    start_fleet(box, script, servers=1, env={"LONGBOAT_PS_TRANSPORT": "tcp"}).finish()
