"""Which save a job's tables resume from, after a restart and in the next job."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
from fleets import PACKAGE, await_server, embedded, fleet_script, saved_values, start_fleet, sums
from harness import wait_until
from nodes import Nodes, await_words, supervisor_of

from longboat import FleetError

TABLES = [sums(), {"id": 1, "size": 4, "rule": "sum"}]

HELPERS = """
    keys = np.arange(1000)
    def push(table=0):
        fleet.table(table).push(keys, np.full((1000, 2), RANK == 0))
        fleet.barrier_worker()
    def values(table=0):
        return sorted(set(fleet.table(table).pull(keys)[:, 0].tolist()))
"""

# Ten steps, with a save after every fourth. It waits at the step that STOPS names for its attempt.
RESUMING = """
    GENERATION = int(os.environ["LONGBOAT_GENERATION"])
    fleet.init_pserver_model(dense={1: np.full(4, 10)})
    start = fleet.resumed.metadata.get("step", 0) if fleet.resumed else 0
    tell(f"start.{GENERATION}.{RANK}", [start, values(), fleet.resumed and fleet.resumed.path])
    fleet.barrier_worker()
    for step in range(start + 1, 11):
        fleet.dense(1).push(np.full(4, RANK == 0))
        push()
        if step % 4 == 0:
            fleet.save_model(SAVE_TO, metadata={"step": step})
        if STOPS[GENERATION:][:1] == [step]:
            tell(f"stopped.{GENERATION}.{RANK}", os.getpid())
            hang()
    tell(f"result.{RANK}", [values(), fleet.dense(1).pull().tolist()])
"""
EXACT = [[10], [20] * 4]


def resuming_script(box, stops, save_to="model", **options):
    worker = f"\n    STOPS, SAVE_TO = {stops}, {save_to!r}{HELPERS}{RESUMING}"
    return fleet_script(box, {"tables": TABLES, **options}, worker)


def crash_at_stop(box, generation, victim=None):
    trainer = [box.told(f"stopped.{generation}.{rank}") for rank in range(2)][1]
    os.kill(box.told(victim) if victim else trainer, signal.SIGKILL)


def saves_in(box, directory):
    paths = sorted((box.path / directory).glob("manifest*.json"))
    return [json.loads(path.read_text()) for path in paths]


@pytest.mark.parametrize("victim", [None, "server.1.0"])
@pytest.mark.parametrize(
    ("save_to", "directory"), [("model", None), ("model", "auto"), ("auto", "auto"), (None, "auto")]
)
def test_a_restart_goes_back_to_the_scripts_save(box, save_to, directory, victim):
    script = resuming_script(box, [7], save_to, checkpoint_dir=directory)
    job = start_fleet(box, script, flags="--max_restart 1")
    crash_at_stop(box, 0, victim)
    job.finish()
    path = str(box.path / (save_to or directory))
    assert box.told("start.0.1") == [0, [0], None] and box.told("start.1.1") == [4, [4], path]
    assert box.told("result.0") == EXACT
    assert f"the tables resume from the script's save 1 at {path}" in job.out + job.err
    event = box.events("tables_resumed")[-1]
    assert (event["checkpoint"], event["save"], event["origin"]) == (path, 1, "script")


def test_a_crash_loop_does_not_rotate_out_the_scripts_save(box):
    script = resuming_script(box, [5, 6, 7, 5, 6], None, checkpoint_dir="auto", checkpoint_keep=1)
    job = start_fleet(box, script, flags="--max_restart 5 --restart-backoff 0")
    for generation in range(5):
        crash_at_stop(box, generation)
    job.finish()
    assert box.told("start.5.0")[:2] == [4, [4]] and box.told("result.0") == EXACT
    assert len(saves_in(box, "auto")) <= 2


def test_with_nothing_saved_the_tables_start_empty_and_the_console_says_so(box):
    job = start_fleet(box, resuming_script(box, [3]), flags="--max_restart 1")
    crash_at_stop(box, 0)
    assert "nothing has been saved" in job.finish().out
    assert box.events("tables_resumed")[-1]["save"] is None
    assert box.told("start.1.0") == [0, [0], None] and box.told("result.0") == EXACT


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda path: (path / "manifest.json").unlink()])
def test_a_save_that_should_be_there_and_is_not_fails_the_job(box, harm):
    job = start_fleet(box, resuming_script(box, [7]), flags="--max_restart 1")
    box.told("stopped.0.0")
    harm(box.path / "model")
    crash_at_stop(box, 0)
    assert "are to resume from save 1" in job.finish(1).report
    assert not (box.path / "start.1.0").exists()


@pytest.mark.parametrize(
    ("options", "start"),
    [({}, [4]), ({"resume": "latest"}, [7]), ({"checkpoint_interval": 3600}, [4])],
)
def test_the_next_job_takes_a_later_automatic_save_only_if_asked(box, options, start):
    job = start_fleet(box, resuming_script(box, [7], checkpoint_dir="auto"))
    box.told("stopped.0.0"), box.told("stopped.0.1")
    job.send(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    again = start_fleet(box, resuming_script(box, [], checkpoint_dir="auto", **options)).finish()
    assert box.told("start.0.0")[1] == start
    assert ('which "resume": "latest" would take' in again.out) == (start == [4])


def test_the_next_job_resumes_from_the_last_save_of_one_that_finished(box):
    script = resuming_script(box, [], checkpoint_dir="auto")
    start_fleet(box, script).finish()
    worker = HELPERS + "    tell('seen', values())"
    start_fleet(
        box, fleet_script(box, {"tables": TABLES, "checkpoint_dir": "auto"}, worker)
    ).finish()
    assert box.told("seen") == [10]


def test_a_job_that_fails_at_its_end_has_not_finished(box):
    script = resuming_script(box, [], checkpoint_dir="auto")
    (box.path / script).write_text(box.read(script) + "sys.exit(3 * (fleet.is_worker() and RANK))")
    start_fleet(box, script).finish(3)
    start_fleet(box, resuming_script(box, [], checkpoint_dir="auto")).finish()
    assert box.told("start.0.0")[:2] == [8, [8]] and box.told("result.0") == EXACT


def test_periodic_saves_count(box):
    script = resuming_script(box, [7], checkpoint_dir="auto", checkpoint_interval=0.05)
    job = start_fleet(box, script, flags="--max_restart 1")
    box.told("stopped.0.0")
    wait_until(
        lambda: (
            (box.path / "auto/manifest.json").exists() and saved_values(box, "auto", TABLES) == {7}
        )
    )
    crash_at_stop(box, 0)
    job.finish()
    assert box.told("start.1.0")[1] == [7]


def test_restart_asks_for_force_before_it_drops_updates(box):
    job = start_fleet(box, resuming_script(box, [7, 8]))
    box.told("stopped.0.0"), box.told("stopped.0.1")
    assert "give --force" in box.run("restart", status=2).err
    box.run("restart --force")
    assert box.told("start.1.0")[:2] == [4, [4]]
    box.told("stopped.1.0"), box.told("stopped.1.1")
    box.run("restart")
    job.finish()
    assert box.told("start.2.0")[:2] == [8, [8]] and box.told("result.0") == EXACT


def test_a_load_counts_as_a_save_does(box):
    with embedded(box.path, *TABLES) as fleet:
        fleet.table(0).push(np.arange(1000), np.full((1000, 2), 50))
        fleet.save_model("pretrained", metadata={"epoch": "ü"})
    worker = """
    if ATTEMPT == 0:
        assert fleet.resumed is None
        fleet.load_model("pretrained")
        push()
        sys.exit(1)
    tell("seen", [values(), *fleet.resumed])
    """
    script = fleet_script(box, {"tables": TABLES, "checkpoint_dir": "auto"}, HELPERS + worker)
    start_fleet(box, script, trainers=1, flags="--max_restart 1").finish()
    assert box.told("seen") == [[50], str(box.path / "pretrained"), {"epoch": "ü"}]


@pytest.mark.parametrize("restarts_alone", [False, True])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("fleet.clear_one_table(2)", [[1], [0]]),
        ("fleet.load_one_table(2, 'other')", [[1], [50]]),
        ("fleet.load_model('other', merge=True)", [[1], [50]]),
    ],
)
def test_clears_and_partial_loads_are_done_again(box, change, expected, restarts_alone):
    tables = [sums(), sums(2)]
    with embedded(box.path, *tables) as fleet:
        fleet.table(2).push(np.arange(1000), np.full((1000, 2), 50))
        fleet.save_model("other")
    worker = f"""
    if ATTEMPT == 0:
        push(0), push(2)
        fleet.save_model("model")
        {change}
        ready()
        wait_for("server.1.1")
    tell("seen", [values(0), values(2)])
    """
    options = {"checkpoint_dir": "auto", "checkpoint_interval": 3600} if restarts_alone else {}
    script = fleet_script(box, {"tables": tables, **options}, HELPERS + worker)
    job = start_fleet(box, script, trainers=1, flags="--max_restart 1")
    box.ready(1)
    os.kill(box.told("server.1.0"), signal.SIGKILL)
    job.finish()
    assert box.told("seen") == expected
    assert len(box.events("server_restarted")) == restarts_alone


def test_the_save_is_found_though_the_servers_node_is_lost(box, port):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --max_restart 1")
    nodes.script = resuming_script(box, [7])
    nodes.start("a", "--rank 0 --server_num 0 --trainer_num 2", env=PACKAGE)
    nodes.start("b", "--rank 1 --server_num 2 --trainer_num 0", env=PACKAGE)
    box.told("stopped.0.0"), box.told("stopped.0.1")
    nodes.kill("b")
    nodes.start("c", "--rank 1 --server_num 2 --trainer_num 0", env=PACKAGE)
    nodes.finish()
    assert box.told("start.1.0")[:2] == [4, [4]] and box.told("result.0") == EXACT


def test_a_node_that_is_late_for_a_new_coordinator_does_not_lock_its_own_job_out(box, port):
    """The new coordinator begins a new job, while the late launcher has the earlier one's lock."""
    worker = """
        fleet.resumed or fleet.save_model(metadata={"step": 5})
        tell(f"trains.{os.environ['NODE']}", fleet.resumed and fleet.resumed.metadata)
        wait_for("finish")
    """
    flags = "--nnodes 1:2 --elastic_timeout 0 --node-timeout 2 --max_restart 1000"
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} {flags} --server_num 1 --trainer_num 1")
    nodes.script = fleet_script(box, {"tables": TABLES, "checkpoint_dir": "auto"}, worker)
    head = box.start(f"coordinator --master {port}")
    await_words(head, str(port))
    late = nodes.start("late", env=PACKAGE)
    assert box.told("trains.late") is None
    head.send(signal.SIGKILL)
    await_words(late, "for the coordinator")
    wait_until(lambda: nodes.events("late", "attempt_ended"))
    os.kill(supervisor_of(late), signal.SIGSTOP)
    head = box.start(f"coordinator --master {port}")
    await_words(head, str(port))
    await_words(nodes.start("new", env=PACKAGE), "starts: this is node 0 of 1")
    os.kill(supervisor_of(late), signal.SIGCONT)
    assert box.told("trains.new") == {"step": 5}
    nodes.finish()
    head.finish()


def test_a_job_that_slurm_requeues_finds_its_save(box):
    slurm = {"SLURM_JOB_ID": 7}
    job = start_fleet(box, resuming_script(box, [7]), env=slurm)
    box.told("stopped.0.0"), box.told("stopped.0.1")
    job.send(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    start_fleet(box, resuming_script(box, []), env={**slurm, "SLURM_RESTART_COUNT": 1}).finish()
    assert box.told("start.0.0")[:2] == [4, [4]] and box.told("result.0") == EXACT
    assert not list(box.path.glob(".longboat-resume*"))


def test_two_jobs_never_save_into_one_dir(box):
    job = start_fleet(box, resuming_script(box, [5]), flags="--max_restart 1")
    box.told("stopped.0.0")
    other = fleet_script(box, {"tables": TABLES, "timeout": 5}, "fleet.save_model('model')")
    before = box.read("model/manifest.json")
    assert (
        "each would save over" in start_fleet(box, other, flags="--log_dir other").finish(1).report
    )
    assert box.read("model/manifest.json") == before
    job.send(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)


@pytest.mark.parametrize(
    "metadata", [[1], {"a": float("nan")}, {"a": object()}, {"a": "x" * 70000}]
)
def test_bad_metadata_is_refused_and_the_last_save_stands(tmp_path, metadata):
    with embedded(tmp_path, *TABLES) as fleet:
        fleet.save_model("model", metadata={"step": 2**63 + 1})
        with pytest.raises(ValueError, match="metadata"):
            fleet.save_model("model", metadata=metadata)
        fleet.load_model("model")
        assert fleet.resumed.metadata == {"step": 2**63 + 1}


def test_a_script_with_its_own_server_goes_back_to_its_save_too(box):
    script = box.script(f"""
        import numpy as np
        from longboat import Fleet
        fleets = [Fleet(), Fleet()]
        for fleet in fleets:
            fleet.init_worker({{"tables": {TABLES}}})
        tell(f"start.{{ATTEMPT}}", [
            [fleet.resumed and fleet.resumed.metadata, fleet.table(0).pull([1]).item(0)]
            for fleet in fleets
        ])
        fleets[0].table(0).push([1], [[4, 4]])
        fleets[0].save_model("model", metadata={{"step": 4}})
        fleets[0].table(0).push([1], [[3, 3]])
        sys.exit(ATTEMPT == 0)
    """)
    for _ in range(2):
        job = box.run("run --nproc_per_node 1 --max_restart 1", script, env=PACKAGE)
        assert box.told("start.0") == [[None, 0], [None, 0]]
        assert box.told("start.1") == [[{"step": 4}, 4], [None, 0]]
        assert "resume from the script's save" in job.out


@pytest.mark.parametrize("first_end", ["sys.exit(1)", "fleet.stop(); sys.exit(1)"])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_script_that_loads_the_checkpoint_dir_gets_its_own_save(box, first_end, is_old):
    """An old save has no origin, as after a conversion."""
    with embedded(box.path, TABLES[0]) as fleet:
        fleet.table(0).push(np.arange(1000), np.full((1000, 2), 4))
        fleet.save_model("first" if is_old else "auto")
    options = {"tables": TABLES[:1], "checkpoint_dir": "auto"}
    if is_old:
        (box.path / "tables.json").write_text(json.dumps(options))
        box.run("checkpoint to-paddle first text")
        box.run("checkpoint from-paddle text auto --config tables.json")
    worker = f"""
    fleet.load_model("auto")
    tell(f"start.{{ATTEMPT}}", values())
    push()
    if ATTEMPT == 0:
        {first_end}
    sys.exit(ATTEMPT < 3)
    """
    script = fleet_script(box, options, HELPERS + worker)
    start_fleet(box, script, trainers=1, flags="--max_restart 3 --restart-backoff 0").finish()
    assert [box.told(f"start.{attempt}") for attempt in range(4)] == [[4]] * 4


def test_the_next_job_goes_back_to_a_load_as_a_restart_does(box):
    with embedded(box.path, *TABLES) as fleet:
        fleet.table(0).push(np.arange(1000), np.full((1000, 2), 50))
        fleet.save_model("pretrained")
    worker = """
    fleet.resumed or fleet.load_model("pretrained")
    tell("seen", values())
    push()
    sys.exit(1)
    """
    script = fleet_script(box, {"tables": TABLES, "checkpoint_dir": "auto"}, HELPERS + worker)
    for _ in range(2):
        start_fleet(box, script, trainers=1).finish(1)
        assert box.told("seen") == [50]


def test_no_save_takes_the_metadata_of_an_earlier_one(box):
    with embedded(box.path, *TABLES, checkpoint_dir="auto") as fleet:
        fleet.save_model("model", metadata={"step": 4})
        fleet.table(0).push([1], [[6, 6]])
        fleet.save_model("day", mode=3)
    with embedded(box.path, *TABLES, checkpoint_dir="auto") as fleet:
        assert fleet.table(0).pull([1]).item(0) == 6 and fleet.resumed.metadata == {}


def test_a_server_that_another_launcher_starts_again_brings_no_cleared_row_back(box, port):
    worker = """
    push(), fleet.save_model(), push(), fleet.clear_model()
    tell("cleared"), wait_for("server.0.1")
    tell("seen", values())
    """
    options = {"tables": TABLES, "checkpoint_dir": "auto", "checkpoint_interval": 3600}
    script = fleet_script(box, options, HELPERS + worker)

    def start(role, attempt=0):
        address = {"POD_IP": "127.0.0.1", "PADDLE_PORT": port, "PADDLE_TRAINER_ID": 0}
        job = {"PADDLE_PSERVERS_IP_PORT_LIST": f"127.0.0.1:{port}", "PADDLE_TRAINERS_NUM": 1}
        own = {"TRAINING_ROLE": role, "LONGBOAT_RESTART_COUNT": attempt}
        return box.start(script, program=["python"], env={**PACKAGE, **address, **job, **own})

    server, trainer = start("PSERVER"), start("TRAINER")
    box.told("cleared")
    server.send(signal.SIGKILL)
    server.finish(-signal.SIGKILL)
    start("PSERVER", attempt=1).finish()
    trainer.finish()
    assert box.told("seen") == [0]


@pytest.mark.parametrize(
    ("afterwards", "second"),
    [
        ("fleet.save_inference_model(None, 'export')", 5),
        ("fleet.save_model('delta', 1)", 5),
        ("fleet.save_one_table(0, 'one'), fleet.save_one_table(2, 'two')", 5),
        ("fleet.load_one_table(2, 'pretrained')", 50),
        ("pytest.raises(InvalidRequest, fleet.save_one_table, 0, 'model')", 5),
    ],
)
def test_only_a_whole_save_moves_the_scripts_position(box, afterwards, second):
    tables = [sums(), sums(2)]
    with embedded(box.path, *tables) as fleet:
        fleet.table(2).push(np.arange(1000), np.full((1000, 2), 50))
        fleet.save_model("pretrained", metadata={"step": 900})
    worker = f"""
    import pytest
    from longboat import InvalidRequest
    if ATTEMPT == 0:
        for _ in range(5):
            push(0), push(2)
        fleet.save_model("model", metadata={{"step": 5}})
        push(0), push(2)
        {afterwards}
        tell("done"), sys.exit(1)
    tell("seen", [values(0), values(2), *fleet.resumed])
    """
    script = fleet_script(box, {"tables": tables}, HELPERS + worker)
    start_fleet(box, script, trainers=1, flags="--max_restart 1").finish()
    assert (box.path / "done").exists()
    assert box.told("seen") == [[5], [second], str(box.path / "model"), {"step": 5}]


def test_a_dir_stays_locked_between_two_attempts(box):
    worker = "fleet.resumed or fleet.save_model('model'); sys.exit(1)"
    script = fleet_script(box, {"tables": TABLES}, worker)
    job = start_fleet(box, script, trainers=1, flags="--max_restart 2 --restart-backoff 30")
    wait_until(lambda: "restart 2 of 2" in job.err)
    with embedded(box.path, *TABLES) as fleet:
        with pytest.raises(FleetError, match="another server keeps its checkpoints"):
            fleet.save_model("model")
        job.send(signal.SIGTERM)
        job.finish(128 + signal.SIGTERM)
        fleet.save_model("model")


def test_a_script_that_stops_on_ctrl_c_has_not_finished(box):
    script = box.script(f"""
        from longboat import Fleet
        fleet = Fleet()
        fleet.init_worker({{"tables": {TABLES}, "checkpoint_dir": "auto"}})
        tell("seen", fleet.table(0).pull([1]).item(0))
        try:
            fleet.table(0).push([1], [[5, 5]]), fleet.save_model(metadata={{"step": 5}})
            fleet.table(0).push([1], [[3, 3]]), signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            fleet.stop()
    """)
    for _ in range(2):
        box.run(script, program=["python"], env=PACKAGE)
    assert box.told("seen") == 5


def test_restart_asks_for_force_before_it_goes_back_to_a_load(box):
    with embedded(box.path, *TABLES) as fleet:
        fleet.save_model("pretrained")
    worker = HELPERS + "    fleet.load_model('pretrained'), push(), ready(), hang()"
    script = fleet_script(box, {"tables": TABLES, "checkpoint_dir": "auto"}, worker)
    job = start_fleet(box, script, trainers=1)
    box.ready(1)
    await_server(box, lambda server: server["pushed_keys"])
    assert "--force" in box.run("restart log", status=2).err
    box.run("stop log")
    job.finish(128 + signal.SIGTERM)
