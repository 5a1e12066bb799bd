"""The training state in the launcher and in its directory, through the C API."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from harness import ASAN_RUNTIME, LONGBOAT, ROOT, read_events, wait_until
from nodes import Nodes, await_words, supervisor_of

ENDLESS = {"STEPS": 10**6}
STATUS_ERROR = 3
STATUS_FAILED_ON_PURPOSE = 5


@pytest.fixture(scope="session")
def worker(tmp_path_factory):
    """Under a sanitizer its runtime must come first, so a script starts the program."""
    directory = tmp_path_factory.mktemp("state")
    library = Path(os.environ.get("LONGBOAT_LIBRARY") or LONGBOAT).parent
    source = ROOT / "tests/e2e/state_worker.c"
    flags = [f"-I{ROOT}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-llongboat"]
    flags += ["-Wl,--allow-shlib-undefined", "-O1"]
    subprocess.run(["cc", source, "-o", directory / "program", *flags], check=True)
    preload = ASAN_RUNTIME.get("LD_PRELOAD", "")
    (directory / "worker").write_text(f"#!/bin/sh\nLD_PRELOAD={preload} exec {directory}/program\n")
    (directory / "worker").chmod(0o755)
    return directory / "worker"


def launch(box, worker, ranks=2, flags="", **env):
    line = f"torchrun --no-python --nproc-per-node {ranks} --restart-backoff 0 {flags}"
    return box.start(line, worker, env=env)


def alone(box, worker, **env):
    return box.start("", program=[worker], env=env)


def hold(box, step):
    (box.path / "hold.new").write_text(str(step))
    (box.path / "hold.new").rename(box.path / "hold")


def told(box, what, ranks, generation=0):
    """The one step that all ranks tell of."""
    (step,) = {box.told(f"{what}.{generation}.{rank}") for rank in range(ranks)}
    return step


def manifest(box, directory="saves"):
    path = box.path / directory / "manifest.json"
    return json.loads(path.read_text()) if path.exists() else None


def saved_step(box, directory="saves"):
    return (manifest(box, directory) or {"snapshot": {"step": None}})["snapshot"]["step"]


def events(box, name):
    paths = sorted(box.state.rglob("events.jsonl"), key=lambda path: read_events(path)[0]["time"])
    return [event for path in paths for event in read_events(path, name)]


def restores(found):
    return [(event["step"], event["source"]) for event in found]


def worker_pids(job):
    return sorted(
        map(
            int,
            Path(f"/proc/{(pid := supervisor_of(job))}/task/{pid}/children").read_text().split(),
        )
    )


def flip_a_bit(path):
    with open(path, "r+b") as file:
        file.seek(2060)
        byte = file.read(1)[0]
        file.seek(2060)
        file.write(bytes([byte ^ 1]))


def damage_memory(job):
    for path in Path(f"/proc/{supervisor_of(job)}/fd").iterdir():
        if path.is_symlink() and "lb-state" in os.readlink(path):
            flip_a_bit(path)


# One node


def test_a_killed_worker_goes_on_from_memory_and_the_end_is_saved(box, worker):
    hold(box, 6)
    job = launch(box, worker, flags="--max-restarts 1")
    assert told(box, "held", 2) == 6
    os.kill(worker_pids(job)[1], signal.SIGKILL)
    assert told(box, "held", 2, generation=1) == 6
    assert manifest(box) is None
    hold(box, -1)
    job.finish()
    assert restores(events(box, "state_restored")) == [(0, "none"), (6, "memory")]
    assert saved_step(box) == 10


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_the_same_command_goes_on_from_the_directory_with_any_world_size(box, worker, ranks):
    launch(box, worker, EVERY=0, STEPS=500).finish()
    launch(box, worker, ranks, STEPS=505).finish()
    assert restores(events(box, "state_restored")) == [(0, "none"), (500, "directory")]
    assert (saved_step(box), manifest(box)["world_size"]) == (505, ranks)


@pytest.mark.parametrize("every", [0, 1, 1000000])
def test_a_stop_loses_no_step(box, worker, every):
    job = launch(box, worker, 1, EVERY=every, FLOATS=200000, STEP_US=1000, **ENDLESS)
    wait_until(lambda: box.told("made.0.0") > 50)
    job.send(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert 0 <= saved_step(box) - box.told("made.0.0") <= 1


def test_a_job_that_gives_up_saves_its_last_step(box, worker):
    launch(box, worker, FAIL_AFTER=7).finish(STATUS_FAILED_ON_PURPOSE)
    assert saved_step(box) == 7


def test_the_workers_state_is_saved_if_only_the_guardian_is_killed(box, worker):
    hold(box, 4)
    job = launch(box, worker)
    told(box, "held", 2)
    job.send(signal.SIGKILL)
    job.process.wait()
    box.await_silence()
    assert saved_step(box) == 4


def test_saves_come_in_the_background_and_are_pruned(box, worker):
    job = launch(box, worker, SAVE_MS=20, STEP_US=1000, **ENDLESS)
    wait_until(lambda: (manifest(box) or {"number": 0})["number"] > 5)
    job.send(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    names = [path.name for path in (box.path / "saves").iterdir()]
    assert sum(name.startswith("save-") for name in names) == 3
    assert sum(name.startswith("manifest") for name in names) == 3


def test_commits_count_as_progress(box, worker):
    job = launch(box, worker, 1, "--hang-timeout 2 --startup-timeout 3", STEP_US=10000, **ENDLESS)
    wait_until(lambda: job.process.poll() is not None or box.told("made.0.0") > 350)
    hold(box, box.told("made.0.0") + 50)
    job.finish(124)
    assert saved_step(box) > 350


def test_closing_waits_for_the_save(box, worker):
    launch(box, worker, EVERY=4, CLOSES=1).finish()
    assert (told(box, "closed", 2), saved_step(box), manifest(box)["number"]) == (1, 10, 1)


def test_damaged_memory_gives_way_to_the_directory(box, worker):
    launch(box, worker, STEPS=3).finish()
    hold(box, 6)
    job = launch(box, worker, flags="--max-restarts 1")
    told(box, "held", 2)
    damage_memory(job)
    os.kill(worker_pids(job)[0], signal.SIGKILL)
    assert told(box, "restored", 2, generation=1) == 3
    hold(box, -1)
    assert "is damaged" in job.finish().err


def test_damaged_memory_does_not_replace_a_good_save(box, worker):
    launch(box, worker, STEPS=3).finish()
    hold(box, 6)
    job = launch(box, worker)
    told(box, "held", 2)
    damage_memory(job)
    job.send(signal.SIGTERM)
    assert "is damaged" in job.finish(125).err
    assert saved_step(box) == 3


@pytest.mark.parametrize("start", [launch, alone])
@pytest.mark.parametrize("damaged", ["file", "manifest"])
def test_a_damaged_save_gives_way_to_an_older_one_and_never_to_a_fresh_start(
    box, worker, start, damaged
):
    def damage(name):
        path = box.path / "saves" / name
        if damaged == "file":
            flip_a_bit(box.path / "saves" / json.loads(path.read_text())["files"][-1]["name"])
        else:
            path.write_text(path.read_text().replace('"step": ', '"step": 1'))

    for steps in (3, 5):
        start(box, worker, EVERY=100, STEPS=steps).finish()
    damage("manifest.json")
    assert "is damaged" in start(box, worker, STEPS=0).finish().err
    assert box.told("restored.0.0") == 3
    damage("manifest-00000001.json")
    assert "no older save" in start(box, worker).finish(STATUS_ERROR).err


def test_a_step_that_keeps_failing_at_once_gives_way_to_an_older_save(box, worker):
    launch(box, worker, STEPS=3).finish()
    job = launch(box, worker, 1, "--max-restarts 3", FAIL_AFTER=6)
    job.finish(STATUS_FAILED_ON_PURPOSE)
    assert [event["step"] for event in events(box, "state_restored")] == [0, 3, 6, 6, 3]


def test_such_a_step_does_not_replace_the_last_good_save(box, worker):
    launch(box, worker, STEPS=3).finish()
    launch(box, worker, 1, "--max-restarts 2", FAIL_AFTER=6).finish(STATUS_FAILED_ON_PURPOSE)
    assert saved_step(box) == 3
    extra = json.loads(box.read("saves/manifest-00000002.json"))
    assert (extra["origin"], extra["snapshot"]["step"]) == ("extra", 6)
    assert "manifest-00000002.json" in launch(box, worker, STEPS=0).finish().err
    (box.path / "saves/manifest-00000002.json").rename(box.path / "saves/manifest.json")
    launch(box, worker).finish()
    assert [event["step"] for event in events(box, "state_restored")][-2:] == [3, 6]


def test_with_no_older_save_such_a_step_is_tried_again(box, worker):
    launch(box, worker, 1, "--max-restarts 3", FAIL_AFTER=6).finish(STATUS_FAILED_ON_PURPOSE)
    assert [event["step"] for event in events(box, "state_restored")] == [0, 6, 6, 6]
    assert saved_step(box) == 6


@pytest.mark.parametrize("start", [launch, alone])
def test_weights_that_are_not_finite_are_not_kept(box, worker, start):
    start(box, worker, NAN_AFTER=4).finish()
    assert saved_step(box) == 4
    assert len(list(box.path.glob("saves/staging-*"))) <= 2


def test_replicated_tensors_that_differ_are_kept_by_each_rank(box, worker):
    launch(box, worker, SKEW=1).finish()
    launch(box, worker, SKEW=1, STEPS=12).finish()
    assert told(box, "restored", 2) == 10
    assert "a differs between" in launch(box, worker, 3, SKEW=1).finish(STATUS_ERROR).err


def test_closing_keeps_the_last_step_again_if_its_round_finds_that_ranks_differ(box, worker):
    launch(box, worker, SKEW=1, STEPS=1, CLOSES=1).finish()
    launch(box, worker, SKEW=1, STEPS=1).finish()
    assert told(box, "restored", 2) == 1


@pytest.mark.parametrize(("closes", "status"), [(0, 125), (1, STATUS_ERROR)])
def test_a_last_step_that_differs_between_ranks_is_no_success(box, worker, closes, status):
    job = launch(box, worker, SKEW=1, EVERY=100, CLOSES=closes).finish(status)
    assert "step 10 cannot be saved" in job.err


def test_a_stop_is_not_taken_for_the_plan_of_a_restore(box, worker):
    launch(box, worker).finish()
    late = f'trap "" TERM; until [ $RANK = 0 -o -e go ]; do sleep 0.01; done; exec {worker}'
    (box.path / "opened.0.0").unlink()
    job = box.start("torchrun --no-python --nproc-per-node 2 sh -c", late, env={"STEPS": 12})
    box.told("opened.0.0")
    job.send(signal.SIGTERM)
    wait_until(lambda: events(box, "workers_signalled"))
    box.touch("go")
    job.finish(128 + signal.SIGTERM)
    assert (told(box, "restored", 2), saved_step(box)) == (10, 12)


def test_state_that_does_not_fit_names_the_tensor(box, worker):
    launch(box, worker).finish()
    job = launch(box, worker, flags="--max-restarts 3", FLOATS=999).finish(STATUS_ERROR)
    assert "a is F32[1000] in the saved step 10, and F32[999] here" in job.err
    assert saved_step(box) == 10


def test_a_last_save_that_fails_is_no_success(box, worker):
    hold(box, 4)
    job = launch(box, worker)
    told(box, "held", 2)
    shutil.rmtree(box.path / "saves")
    box.touch("saves")
    hold(box, -1)
    job.finish(125)
    assert len(events(box, "state_save_failed")) == 1


def test_a_second_job_waits_for_the_first_to_leave_the_directory(box, worker):
    box.shell_script("sleep 0.3", "pause")  # in which the first job has no worker
    hold(box, 4)
    first = launch(box, worker, 1, "--max-restarts 1 --health-check ./pause", STEPS=6)
    told(box, "held", 1)
    second = launch(box, worker, 1)
    await_words(second, "another job")
    os.kill(worker_pids(first)[0], signal.SIGKILL)
    told(box, "held", 1, generation=1)
    hold(box, -1)
    first.finish()
    second.finish()
    assert restores(events(box, "state_restored")) == [(0, "none"), (4, "memory"), (6, "directory")]


def test_a_rank_that_finishes_without_a_state_ends_the_others_wait(box, worker):
    script = box.shell_script(f'[ "$RANK" = 1 ] || exec {worker}')
    assert "rank 1 has finished" in launch(box, script).finish(STATUS_ERROR).err


def test_ranks_that_commit_unequally_are_named(box, worker):
    script = box.shell_script(f"STEPS=$((3 + RANK)) exec {worker}")
    assert "every rank must commit" in launch(box, script).finish().err
    assert saved_step(box) == 3


@pytest.mark.release_build
def test_state_that_does_not_fit_in_memory_goes_to_the_directory(box, worker, small_cgroup):
    hold(box, 5)
    enter = ["sh", "-c", f'echo $$ >{small_cgroup} && exec "$@"', "sh", LONGBOAT]
    line = "torchrun --no-python --max-restarts 1"
    job = box.start(line, worker, env={"FLOATS": 5 << 20, "STEPS": 6}, program=enter)
    told(box, "held", 1)
    os.kill(worker_pids(job)[0], signal.SIGKILL)
    told(box, "held", 1, generation=1)
    hold(box, -1)
    assert "does not fit in memory" in job.finish().err
    assert restores(events(box, "state_restored")) == [(0, "none"), (5, "directory")]
    assert saved_step(box) == 6


@pytest.mark.release_build
@pytest.mark.parametrize(("every", "closes"), [(100, 0), (100, 1), (2, 1)])
def test_so_does_a_last_step_that_is_the_first_not_to_fit(box, worker, small_cgroup, every, closes):
    enter = ["sh", "-c", f'echo $$ >{small_cgroup} && exec "$@"', "sh", LONGBOAT]
    env = {"FLOATS": 7 << 20, "STEPS": 2, "EVERY": every, "CLOSES": closes}
    assert "lacks" in box.start("torchrun --no-python", worker, env=env, program=enter).finish().err
    assert saved_step(box) == 2


@pytest.mark.parametrize("start", [launch, alone])
def test_tensors_on_a_gpu_are_copied_by_its_driver(box, worker, tmp_path, start):
    source = ROOT / "tests/e2e/fake_cuda_copies.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    start(box, worker, GPU=1, NAN_AFTER=8).finish()
    launch(box, worker, 3, GPU=1).finish()
    assert (told(box, "restored", 3), saved_step(box)) == (8, 10)


# No launcher


@pytest.mark.parametrize("every", [0, 1])
def test_ranks_with_no_launcher_save_together(box, worker, every):
    def start_ranks(count, steps):
        shared = {"WORLD_SIZE": count, "EVERY": every, "STEPS": steps}
        return [alone(box, worker, RANK=rank, **shared) for rank in range(count)]

    hold(box, 7)
    jobs = start_ranks(3, 20)
    told(box, "held", 3)
    for job in jobs:
        job.send(signal.SIGKILL)
        job.finish(-signal.SIGKILL)
    hold(box, -1)
    for job in start_ranks(2, 20):
        job.finish()
    assert told(box, "restored", 2) in ([7] if every else range(1, 8))
    assert saved_step(box) == 20
    assert list(box.path.glob("saves/staging-*")) == []


# Several nodes


class StateNodes(Nodes):
    def __init__(self, box, worker, port, flags):
        line = f"torchrun --no-python --rdzv-endpoint 127.0.0.1:{port} --rdzv-backend c10d"
        super().__init__(box, f"{line} --nproc-per-node 2 --restart-backoff 0 {flags}")
        self.script = worker

    def restores(self, name):
        return restores(self.events(name, "state_restored"))


def test_a_spare_takes_a_lost_nodes_state_from_its_peer(box, worker, port):
    nodes = StateNodes(box, worker, port, "--nnodes 3")
    hold(box, 6)
    nodes.join("abcd")
    told(box, "held", 6)
    nodes.kill("b")
    assert told(box, "held", 6, generation=1) == 6
    hold(box, -1)
    nodes.finish()
    assert nodes.restores("a") == [(0, "none"), (6, "memory")]
    assert nodes.restores("d") == [(6, "peer")]
    assert (saved_step(box), manifest(box)["number"]) == (10, 1)


def test_an_elastic_job_shrinks_and_grows_and_loses_no_step(box, worker, port):
    nodes = StateNodes(box, worker, port, "--nnodes 2:3 --rdzv-conf last_call_timeout=0.1")
    hold(box, 6)
    nodes.join("ab")
    told(box, "held", 4)
    nodes.join("c")
    assert told(box, "held", 6, generation=1) == 6
    hold(box, 8)
    wait_until(lambda: told_all(box, 8, 6))
    nodes.kill("b")
    assert told(box, "held", 4, generation=2) == 8
    hold(box, -1)
    nodes.finish()
    assert nodes.restores("c") == [(6, "peer"), (8, "memory")]


@pytest.mark.parametrize(("sizes", "source"), [("2,4", "peer"), ("1,4", "directory")])
def test_nor_does_one_that_leaves_nodes_as_spares(box, worker, port, sizes, source):
    flags = f"--nnodes {sizes} --nproc-per-node 1 --rdzv-conf last_call_timeout=999"
    nodes = StateNodes(box, worker, port, flags)
    hold(box, 6)
    nodes.join("abcd")
    told(box, "held", 4)
    nodes.kill("d")
    assert told(box, "held", int(sizes[0]), generation=1) == 6
    hold(box, -1)
    nodes.finish()
    assert nodes.restores("a")[1] == (6, source)
    assert saved_step(box) == 10


def test_a_node_that_leaves_is_on_record_as_the_cause(box, worker, port):
    """Though the workers' signal comes late, after the wait for a final snapshot."""
    flags = "--nnodes 2,4 --nproc-per-node 1 --rdzv-conf last_call_timeout=999"
    nodes = StateNodes(box, worker, port, flags)
    hold(box, 6)
    nodes.join("abcd")
    told(box, "held", 4)
    leaving = nodes.jobs.pop("d")
    leaving.send(signal.SIGTERM)
    leaving.finish(143)
    assert told(box, "held", 2, generation=1) == 6
    hold(box, -1)
    nodes.finish()
    (restart,) = json.loads(box.run("status --json log/a").out)["restarts"]
    assert "SIGTERM" in restart["cause"]


def told_all(box, step, ranks):
    return all(box.told(f"held.1.{rank}") == step for rank in range(ranks))


@pytest.mark.parametrize("lost", "ab")
def test_the_others_save_for_a_lost_node_when_the_job_gives_up(box, worker, port, lost):
    nodes = StateNodes(box, worker, port, "--nnodes 3 --node-timeout 1")
    hold(box, 6)
    nodes.join("abc")
    told(box, "held", 6)
    nodes.kill(lost)
    nodes.finish(125)
    assert saved_step(box) == 6


@pytest.mark.parametrize("size", ["2", "1:2"])
def test_pre_emption_of_all_nodes_saves_the_step(box, worker, port, size):
    nodes = StateNodes(box, worker, port, f"--nnodes {size}")
    hold(box, 6)
    jobs = nodes.join("ab")
    told(box, "held", 4)
    for job in jobs:
        job.send(signal.SIGTERM)
    nodes.finish(128 + signal.SIGTERM)
    assert saved_step(box) == 6


def test_nodes_that_share_no_directory_each_save_everything(box, worker, port):
    nodes = StateNodes(box, worker, port, "--nnodes 3")
    for name in "abc":
        (box.path / name).mkdir()
        enter = ["sh", "-c", f'cd {name} && exec "$@"', "sh", LONGBOAT]
        nodes.start(name, env={"EVERY": 4}, program=enter)
    nodes.finish()
    assert [saved_step(box, f"{name}/saves") for name in "abc"] == [10] * 3
