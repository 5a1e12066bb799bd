"""A job with Longboat's servers, when one of its processes dies or is told to end."""

import fcntl
import json
import os
import signal

import numpy as np
import pytest
from fleets import PACKAGE, contents, embedded, fleet_script, start_fleet, sums
from harness import FOREVER, PATIENCE, wait_until

TABLES = [sums(), {"id": 1, "size": 4, "rule": "sum"}]
KILLED = 128 + signal.SIGKILL
# With these, a server may start again alone.
INTERVAL = {"checkpoint_dir": "auto", "checkpoint_interval": FOREVER}

# One push is saved and one is not. A third comes after whatever the test does.
THREE_PUSHES = """
    fleet.init_pserver_model(dense={1: np.full(4, 10)})
    def push():
        fleet.table(0).push(np.arange(1000), np.full((1000, 2), RANK == 0))
        fleet.dense(1).push(np.full(4, RANK == 0))
        fleet.barrier_worker()
    push()
    fleet.save_model("model")
    push()
    tell(f"ready.{RANK}", os.getpid())
    if ATTEMPT == 0:
        wait_for("go on")
    push()
    rows = fleet.table(0).pull(np.arange(1000))[:, 0]
    tell(f"result.{RANK}", [ATTEMPT, sorted(set(rows.tolist())), fleet.dense(1).pull().tolist()])
"""


def start_three_pushes(box, flags, **options):
    script = fleet_script(box, {"tables": TABLES, **options}, THREE_PUSHES)
    job = start_fleet(box, script, flags=flags)
    box.ready(2)
    return job


def kill_server(box, index, attempt=0):
    os.kill(box.told(f"server.{index}.{attempt}"), signal.SIGKILL)


def failed_server(box):
    """The index of the server that failed the last attempt to fail, and the signal or 0."""
    cause = box.events("attempt_failed")[-1]["cause"]
    return cause["rank"] - 2, cause["signal"]  # the servers' ranks follow those of two trainers


@pytest.mark.parametrize(("victim", "dense"), [(0, [12, 12, 13, 13]), (1, [13, 13, 12, 12])])
def test_a_dead_server_starts_again_alone_from_the_last_checkpoint(box, victim, dense):
    job = start_three_pushes(box, "--max_restart 1", **INTERVAL)
    kill_server(box, victim)
    box.touch("go on")
    job.finish()
    assert box.told("result.0") == box.told("result.1") == [0, [2, 3], dense]
    assert "are lost" in job.err  # the user must be told, and not only the event log
    (event,) = box.events("server_restarted")
    assert (event["server"], event["checkpoint"]) == (victim, str(box.path / "model"))
    assert box.events("attempt_started")[0]["time"] < event["lost_from"] < event["lost_to"]


def test_a_restart_alone_counts_against_the_limit(box):
    job = start_three_pushes(box, "--max_restart 1", **INTERVAL)
    kill_server(box, 1)
    kill_server(box, 1, attempt=1)
    job.finish(KILLED)
    assert failed_server(box) == (1, signal.SIGKILL)
    assert len(box.events("attempt_started")) == 1


def test_without_restarts_a_dead_server_fails_the_job(box):
    job = start_three_pushes(box, "")
    kill_server(box, 1)
    box.touch("go on")
    job.finish(KILLED)
    assert failed_server(box) == (1, signal.SIGKILL)


@pytest.mark.parametrize(
    ("options", "victim"),
    [({}, "server.1.0"), ({**INTERVAL, "mode": "sync"}, "server.1.0"), (INTERVAL, "ready.1")],
)
def test_any_other_death_restarts_the_whole_job(box, options, victim):
    job = start_three_pushes(box, "--max_restart 1", **options)
    os.kill(box.told(victim), signal.SIGKILL)
    job.finish()
    resumed = box.events("tables_resumed")[-1]
    assert (resumed["origin"], resumed["save"]) == ("script", 1)
    assert box.told("result.0")[0] == 1 and not box.events("server_restarted")


def test_a_server_that_cannot_be_started_again_alone_fails_the_job_with_its_output(box):
    server = (
        "wait_for('ready.0'), print('last words', flush=True), os.remove('run.sh'), os._exit(3)"
    )
    script = fleet_script(box, {"tables": TABLES, **INTERVAL}, "ready(), hang()", server)
    wrapper = box.shell_script(f"exec python {script}", "run.sh")
    job = start_fleet(box, wrapper, servers=1, trainers=1, flags="--max_restart 1").finish(127)
    assert "server 0 exited with status 3" in job.err and "last words" in job.err


def test_a_server_whose_dense_values_were_never_saved_does_not_start_alone(box):
    worker = """
        fleet.init_pserver_model(dense={1: np.ones(4)})
        ready()
        while ATTEMPT == 0:
            fleet.dense(1).pull()
    """
    script = fleet_script(box, {"tables": TABLES, **INTERVAL}, worker)
    job = start_fleet(box, script, flags="--max_restart 1")
    box.ready(2)
    kill_server(box, 1)
    job.finish()
    assert failed_server(box) == (1, signal.SIGKILL) and not box.events("server_restarted")


def test_a_new_server_0_carries_on_with_the_barrier_that_workers_wait_at(box):
    worker = """
        if RANK == 0:
            # This frame is entered only while a call waits.
            signal.signal(signal.SIGALRM, lambda _, frame: "_run_signal" in str(frame) and ready())
            signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
        else:
            ready()
            wait_for("server.0.1")
            tell("late")
        fleet.barrier_worker()
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert os.path.exists("late")
    """
    script = fleet_script(box, {"tables": TABLES, **INTERVAL}, worker)
    job = start_fleet(box, script, flags="--max_restart 1")
    box.ready(2)
    kill_server(box, 0)
    job.finish()
    (event,) = box.events("server_restarted")
    assert (event["server"], event["checkpoint"]) == (0, None)


def test_servers_save_when_told_to_end_and_the_next_job_resumes(box):
    """Each job resumes from the one before, so the last count shows that no save was lost."""
    signals = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT]
    for number in signals:
        job = start_three_pushes(box, "", checkpoint_dir="saved", resume="latest")
        job.send(number)
        assert job.process.wait(PATIENCE) in (128 + number, -number)
        assert (job.out + job.err).count(f"has saved its tables on {number.name}") >= 2
        for path in box.path.glob("ready.*"):
            path.unlink()

    box.touch("go on")
    start_three_pushes(box, "", checkpoint_dir="saved").finish()
    pushes = 2 * len(signals) + 3
    assert box.told("result.0") == [0, [pushes], [10 + pushes] * 4]
    with embedded(box.path, *TABLES) as fleet:
        fleet.load_model("saved")
        assert (fleet.table(0).pull(np.arange(1000)) == pushes).all()


def test_a_second_job_is_kept_from_the_checkpoint_dir(box):
    job = start_three_pushes(box, "", checkpoint_dir="saved")
    (box.path / "tables.json").write_text(json.dumps({"tables": TABLES, "timeout": 0.1}))
    second = box.run("serve --config tables.json --checkpoint-dir saved", status=2)
    assert "another server keeps its checkpoints in" in second.err
    box.touch("go on")
    job.finish()
    (box.path / "tables.json").write_text(json.dumps({"tables": TABLES}))
    second = box.start("serve --config tables.json --checkpoint-dir saved")
    wait_until(lambda: "serving 2 tables" in second.err)
    before = (box.path / "saved/manifest.json").read_text()
    second.send(signal.SIGHUP)
    second.finish(128 + signal.SIGHUP)
    assert (box.path / "saved/manifest.json").read_text() != before


@pytest.mark.parametrize("first_attempt", ["pass", "ATTEMPT or sys.exit(1)"])
def test_a_job_does_not_get_anothers_checkpoint_dir_by_restarting(box, first_attempt):
    (box.path / "saved").mkdir()
    options = {"tables": TABLES, "checkpoint_dir": "saved", "timeout": PATIENCE}
    script = fleet_script(
        box, options, "pass", before_server=f"opt_info['timeout'] = 0.1; {first_attempt}"
    )
    with open(box.path / "saved/.longboat-claim", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        job = start_fleet(box, script, servers=1, flags="--max_restart 1")
        assert "another server keeps its checkpoints" in job.finish(1).err
    assert os.listdir(box.path / "saved") == [".longboat-claim"]


def test_a_server_that_exits_without_serving_is_named(box):
    script = fleet_script(box, {"tables": TABLES}, "pass", before_server="sys.exit()")
    job = start_fleet(box, script, flags="--server-timeout 0.1")
    wait_until(lambda: all(f"server {i} has exited with 0" in job.err for i in range(2)))
    job.send(signal.SIGTERM)
    assert job.finish(128 + signal.SIGTERM).err.count("has exited with 0") == 2


def test_servers_outlive_a_trainer_that_handles_sigterm(box):
    worker = """
        signal.signal(signal.SIGTERM, lambda *_: tell("told"))
        wait_for("server.0.0", "server.1.0")
        ready()
        wait_for("told", "saved/manifest.json")
        fleet.table(0).push(range(99), np.ones((99, 2)))
        fleet.save_pserver_model("own")
        os._exit(0)
    """
    script = fleet_script(box, {"tables": TABLES, "checkpoint_dir": "saved"}, worker)
    job = start_fleet(box, script, trainers=1, flags=f"--shutdown-timeout {FOREVER}")
    box.ready(1)
    job.send(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert (
        contents(box, "own") == contents(box, "saved") and contents(box, "own")["table-0"]["keys"]
    )


def test_a_last_save_does_not_wait_for_a_dead_server(box):
    job = start_three_pushes(box, "--shutdown-timeout 3600", checkpoint_dir="saved")
    kill_server(box, 1)
    job.finish(KILLED)
    assert "could not save on SIGTERM" in job.out + job.err


def test_a_damaged_checkpoint_dir_is_not_trained_over(box):
    with embedded(box.path, *TABLES, checkpoint_dir="saved") as fleet:
        fleet.table(0).pull(np.arange(1000))
    next(box.path.glob("saved/*/table-0*")).write_bytes(b"")
    before = box.read("saved/manifest.json")
    script = fleet_script(box, {"tables": TABLES, "checkpoint_dir": "saved"}, "")
    assert "is damaged: it has 0 bytes" in start_fleet(box, script).finish(1).report
    assert box.read("saved/manifest.json") == before


def test_a_worker_says_which_server_it_waits_for(box):
    script = fleet_script(box, {"tables": TABLES, "timeout": 0.2}, "", before_server="hang()")
    flags = "--cause-timeout 0.01 --server-start-timeout 0"
    job = start_fleet(box, script, servers=1, trainers=1, flags=flags)
    assert "server 0 at 127.0.0.1" in job.finish(1).report
    assert "gave up after 0.2 s (timeout)" in job.report


def test_a_script_that_lives_through_sigterm_saves_again_when_it_stops(box):
    script = box.script(f"""
        from longboat import Fleet
        signal.signal(signal.SIGTERM, lambda *_: tell("handled"))
        fleet = Fleet()
        fleet.init_worker({{"tables": {TABLES}, "checkpoint_dir": "saved"}})
        os.kill(os.getpid(), signal.SIGTERM)
        wait_for("handled")
        assert os.path.exists("saved/manifest.json")
        fleet.table(0).pull([1])
        fleet.stop()
    """)
    box.run(script, program=["python"], env=PACKAGE)
    assert contents(box, "saved")["table-0"]["keys"]


@pytest.mark.parametrize("ending", ["", "sys.exit()"])
def test_trainers_stay_for_the_last_save_and_fail_with_it(box, ending):
    worker = f"""
        fleet.table(0).pull(range(99))
        if RANK == 0:
            os.rename("saved", "moved")
            tell("saved")
        {ending}
    """
    quiet = "sys.excepthook = lambda *_: os._exit(0)"
    script = fleet_script(box, {"tables": TABLES, "checkpoint_dir": "saved"}, worker, server=quiet)
    assert (
        "the last save failed: cannot write"
        in start_fleet(box, script).finish(125 if ending else 1).report
    )


def test_a_server_that_exits_with_an_error_does_not_serve_on(box):
    script = fleet_script(box, {"tables": TABLES}, "hang()", server="sys.exit(3)")
    start_fleet(box, script, servers=1).finish(3)
    assert failed_server(box) == (0, 0)
