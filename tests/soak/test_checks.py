"""Each of the campaign's checks passes what is right, and finds what it is there to find."""

import os
import signal
import socket
import subprocess
from itertools import product
from types import SimpleNamespace

import checks
import numpy as np
import procfs
import pytest
import schedule
import state_checks
from fleets import embedded
from harness import state_of, wait_until
from jobs import model, step_files, tables

import longboat


def weights_after(steps, world=1):
    weights = np.zeros(model.SHAPE, np.float32)
    for step in steps:
        batches = [model.batch(step, rank, world) for rank in range(world)]
        keys = batches[0][0]
        weights[keys] -= model.RATE * sum(model.gradient(weights[keys], *b[1:]) for b in batches)
    return weights


def state(what, *progress, **more):
    return {"what": what, "progress": list(progress), **more}


def record(attempt, what="began", rank=0, pid=1, **more):
    who = {"attempt": attempt, "generation": attempt, "rank": rank, "pid": pid}
    return {"what": what, **who, "rivals": [], **more}


def finds(problems, words):
    problems = list(problems)
    return len(problems) == 1 and words in problems[0]


def test_weights_show_any_step_that_was_skipped_or_repeated():
    def check(steps, world=1):
        digest = model.digest(weights_after(steps, world))
        return list(checks.exact_weights([state("saved", 200, digest=digest)]))

    assert check(range(200)) == check(range(200), world=3) == []
    assert finds(check(range(1, 200)), "not those of an undisturbed run")
    assert finds(check([0, *range(200)]), "not those of an undisturbed run")
    assert finds(checks.exact_weights([state("loaded", 3, 4, digest=0)]), "different steps")


def test_going_back_behind_a_save_is_found():
    saved = [state("saved", 2, 2), state("saved", 4, 6)]
    assert not list(checks.nothing_saved_is_lost([*saved, state("resumed", 5, 6)]))
    assert finds(checks.nothing_saved_is_lost([*saved, state("loaded", 5, 5)]), "is behind")


def test_generations_that_overlap_or_count_down_are_found():
    def check(numbers, must_rise):
        return list(checks.one_generation_at_a_time([record(n) for n in numbers], must_rise))

    assert check([0, 0, 2, 2], True) == check([3, 0, 0], False) == []
    assert finds(check([0, 1, 0, 1], False), "came after 1 had begun")
    assert finds(check([3, 0], True), "0 followed 3")
    assert finds(checks.one_generation_at_a_time([record(1, rivals=[9])], True), "still running")


def test_only_the_workers_of_a_frozen_host_are_excused():
    journal = [
        record(0),
        {"what": "frozen", "pids": [1]},
        record(0),
        record(1, pid=2, rivals=[1, 3]),
    ]
    assert list(checks.without_thawed(journal)) == [record(0), record(1, pid=2, rivals=[3])]


def test_a_rank_that_is_given_twice_is_found():
    records = [record(0), record(0, rank=1), record(1)]
    assert not list(checks.ranks_are_dealt_once(records))
    assert finds(checks.ranks_are_dealt_once([*records, record(1)]), "rank 0 of 1")


def test_a_push_may_be_lost_only_unsaved_and_with_a_word():
    def check(found, revived):
        differs = record(7, "differs", saved=[2, 2], found=[5, found], pushed=[5, 5])
        return list(checks.pushes_count_once([differs], revived))

    assert check(2, {7}) == []
    assert finds(check(6, {7}), "twice")
    assert finds(check(1, {7}), "a saved push was lost")
    assert finds(check(4, {6}), "without a word")


def test_a_success_needs_every_rank_and_the_result_saved():
    records = [record(0, world=2), *(record(0, "finished", n, progress=[8]) for n in (0, 1))]
    assert not list(checks.all_ranks_finished(records, state("loaded", 8)))
    assert finds(checks.all_ranks_finished(records[:2], state("loaded", 8)), "not all ranks")
    assert list(checks.all_ranks_finished(records, state("loaded", 6)))


def test_a_failure_must_name_its_cause():
    blow = SimpleNamespace(statuses=(137,), words="pid 12,")
    assert not list(checks.cause_is_named("n1", 137, "pid 12, rank 0", blow))
    assert finds(checks.cause_is_named("n1", 0, "pid 12, rank 0", blow), "exited with 0")
    assert finds(checks.cause_is_named("n1", 137, "pid 13, rank 1", blow), "did not name")
    assert not list(checks.killed_worker_is_blamed([{"cause": {"pid": 12}}], 12))
    assert finds(checks.killed_worker_is_blamed([{"cause": {"pid": 13}}], 12), "blames")
    assert not list(checks.death_is_reported([[], [{"attempt": 3}]], 3))
    assert finds(checks.death_is_reported([[], [{"attempt": 2}]], 3), "no launcher reports")


def test_damage_and_remains_in_a_checkpoint_are_found(tmp_path):
    checkpoint = tmp_path / tables.CHECKPOINT
    with embedded(tmp_path, *tables.TABLES) as fleet:
        tables.push_counts(fleet, np.ones(2 * tables.COUNTS))
        fleet.save_model(tables.CHECKPOINT)
    assert checks.load_checkpoint(tmp_path, "sync")["progress"] == [1]
    assert not list(checks.no_remains_of_saves(checkpoint))
    next(checkpoint.glob("save-*/table-1*")).write_bytes(b"")
    assert "damaged" in checks.load_checkpoint(tmp_path, "sync")["error"]
    (checkpoint / "save-00000002-abcdef").mkdir()
    assert finds(checks.no_remains_of_saves(checkpoint), "save-00000002")


def test_a_torn_file_of_weights_is_found(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    step_files.save(tmp_path / "checkpoints", 2, weights_after(range(2)))
    assert not list(checks.exact_weights([checks.load_checkpoint(tmp_path, "torch")]))
    os.truncate(tmp_path / "checkpoints/step.2", 100)
    assert "error" in checks.load_checkpoint(tmp_path, "torch")


def test_a_process_a_port_and_a_file_that_are_left_are_found(tmp_path):
    (tmp_path / "longboat-abc").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        found = list(checks.nothing_is_left([os.getpid()], {"here": os.getpid()}, [tmp_path]))
    assert found[0].startswith(f"process {os.getpid()} is left")
    assert f"port {port} of here is still held" in found
    assert found[-1] == f"{tmp_path}/longboat-abc is left"


@pytest.mark.parametrize(
    ("unit", "leak"), [("descriptors", socket.socket), ("KiB", lambda: b"x" * 2**25)]
)
def test_a_steady_leak_is_found(unit, leak):
    leaked = [(leak(), checks.measure([os.getpid()])) for _ in range(8)]
    problems = checks.nothing_grew({"n1": [sample for _, sample in leaked]})
    assert any(f"n1 grew, in {unit}" in problem for problem in problems)


def test_a_passing_peak_is_no_leak():
    samples = [{"descriptors": count, "KiB": 900} for count in (20, 20, 21, 20, 20, 90)]
    assert not list(checks.nothing_grew({"n1": samples}))


def test_a_stopped_or_dying_process_is_no_live_target():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        assert procfs.is_live(process.pid)
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: state_of(process.pid) == "T")
        assert not procfs.is_live(process.pid)
        process.kill()
        assert not procfs.is_live(process.pid)


def start(attempt, first, *lasts):
    """The records of ranks that each made the steps from `first` to its own last."""
    began = [record(attempt, rank=rank, world=len(lasts)) for rank in range(len(lasts))]
    return began + [
        record(attempt, "stepped", rank, step=step, digest=step)
        for step in range(first, max(lasts) + 1)
        for rank, last in enumerate(lasts)
        if step <= last
    ]


def test_weights_that_differ_on_any_rank_after_any_step_are_found():
    journal = start(0, 1, 5, 5) + start(1, 5, 9, 9)
    assert not list(state_checks.equal_weights(journal, start(0, 1, 9, 9)))
    assert finds(state_checks.equal_weights(journal, start(0, 1, 9, 8)), "not those")
    journal[5]["digest"] += 1
    assert finds(state_checks.equal_weights(journal, start(0, 1, 9, 9)), "not those")


def test_a_worker_may_cost_one_step_and_a_node_two():
    def check(kind, resumed, before=()):
        fault = {"what": "fault", "kind": kind}
        journal = [*before, *start(1, 8, 11, 10), fault, *start(2, resumed + 1, 12, 12)]
        return list(state_checks.little_is_lost(journal))

    assert check("kill trainer", 9) == check("kill host", 8) == []
    assert finds(check("kill trainer", 8), "a lost worker cost 2 steps")
    assert finds(check("kill launcher", 7), "a lost node cost 3 steps")
    earlier_loss = [*start(0, 1, 7, 7), {"what": "fault", "kind": "kill host"}]
    assert finds(check("kill trainer", 8, earlier_loss), "a lost worker cost 2 steps")


def test_a_damaged_or_missing_last_save_is_found(tmp_path):
    with longboat.State(tmp_path, weights=np.ones(1000)) as kept:
        kept.commit()
    assert not list(state_checks.result_is_saved(tmp_path, [{"step": 1}], 1))
    assert finds(state_checks.result_is_saved(tmp_path, [{"step": 1}], 2), "the last step")
    for path in tmp_path.rglob("*.safetensors"):
        os.truncate(path, 100)
    assert finds(state_checks.result_is_saved(tmp_path, [{"step": 1}], 1), "does not verify")


def test_jobs_with_a_state_get_every_kill_at_every_moment():
    drawn = [schedule.draw_with_state(1, n, 50, "state", None, schedule.KINDS) for n in range(20)]
    assert len({(job.workload, job.nnodes, job.hosts) for job, _ in drawn}) == 4 * 3
    kills = {(fault.kind, fault.moment) for _, faults in drawn for fault in faults}
    assert kills == set(product(schedule.STATE_KINDS, schedule.STATE_MOMENTS))


def test_a_seed_gives_the_same_schedule_however_long():
    job, faults = schedule.draw(5, 0, 40)
    assert schedule.draw(5, 0, 10) == (job, faults[:10])
    assert schedule.draw(6, 0, 40) != (job, faults)


def test_a_campaign_has_every_workload_at_every_meeting_and_every_kind_of_fault():
    drawn = [schedule.draw(1, number, 40) for number in range(schedule.VARIETY)]
    assert len({(job.workload, job.meeting, job.restarts) for job, _ in drawn}) == 5 * 3 * 2
    assert {fault.kind for _, faults in drawn for fault in faults} == set(schedule.KINDS)
