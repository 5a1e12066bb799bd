"""--name, and the run id."""

import json
import shutil

import pytest
from harness import column
from nodes import Nodes


@pytest.mark.parametrize("launcher", ["torchrun", "run", "run --compat 1.2"])
def test_the_commands_find_a_job_by_its_name(box, launcher):
    script = box.script("""
        name = os.environ["LONGBOAT_JOB_NAME"]
        print("I am", name, flush=True)
        tell(f"{name}.runs")
        hang()
    """)
    jobs = {name: box.start(f"{launcher} --name", name, script) for name in ("one", "größer 2")}
    for name in jobs:
        box.told(f"{name}.runs")
    (box.path / "one").mkdir()  # such as its checkpoints
    listed = json.loads(box.run("status --json").out)["jobs"]
    assert sorted(column(listed, "job_name")) == sorted(jobs)
    for name, job in jobs.items():
        status = json.loads(box.run("status --json", name).out)
        assert (status["job_name"], status["nodes"][0]["pid"]) == (name, job.pid)
        assert name in box.run("status").out
        box.run("stop", name)
        job.finish(143)
        assert f"I am {name}" in box.run("logs", name).out
        box.run("report --output report.html", name)
        assert name in box.read("report.html")


def test_a_submitted_job_is_found_by_its_name(box):
    def submission():
        return json.loads(box.run("status --json Sent").out).get("submission")

    script = box.script("tell(f'runs.{sys.argv[1]}'); hang()")
    sent = box.run("submit --on local --detach -- torchrun --name Sent", script, 1).out.strip()
    box.told("runs.1")
    assert submission()["id"] == sent
    launched = box.start("torchrun --name Sent", script, 2)
    box.told("runs.2")
    assert sent in box.run("stop Sent", status=2).err
    box.run("stop", launched.pid)
    launched.finish(143)
    box.run("stop Sent")
    box.await_silence()
    assert submission() is None  # the one that was launched is the later


@pytest.mark.parametrize("name", ["", " ", "-x", "two\nlines", "x" * 101])
def test_a_name_that_cannot_be_typed_is_refused(box, name):
    assert "--name" in box.refused("torchrun", f"--name={name}", "worker.py")


def test_the_run_id_is_one_for_all_nodes_and_restarts(box, port):
    nodes = Nodes(box, f"run --nnodes 2 --master 127.0.0.1:{port} --max_restart 2")
    nodes.join("ab")
    workers = nodes.generation(0, 2)
    box.touch("fail.0.1")
    workers += nodes.generation(1, 2)
    nodes.kill("a")  # with the coordinator
    nodes.start("c")
    workers += nodes.generation(2, 2)
    nodes.finish()
    (run_id,) = set(column(workers, "LONGBOAT_RUN_ID"))
    assert run_id.isalnum()


def test_any_node_may_bring_the_run_id(box, port):
    """Such as when a new machine is first, and the state directory is on each one's own disk."""
    earlier = box.variables("run --state-dir old")[0]["LONGBOAT_RUN_ID"]
    nodes = Nodes(box, f"run --nnodes 2 --master 127.0.0.1:{port}")
    nodes.start("a", "--rank 0 --state-dir new")
    nodes.start("b", "--rank 1 --state-dir old")
    assert column(nodes.generation(0, 2), "LONGBOAT_RUN_ID") == [earlier] * 2
    nodes.finish()


def test_the_run_id_lasts_as_long_as_the_state_directory(box):
    def run_id(flags=""):
        return box.variables(f"torchrun --name same {flags}")[0]["LONGBOAT_RUN_ID"]

    first = run_id("--state-dir ckpt")
    assert run_id("--state-dir ckpt") == first
    others = [run_id(), run_id(), run_id("--state-dir other")]
    shutil.rmtree(box.path / "ckpt")
    others.append(run_id("--state-dir ckpt"))
    (box.path / "ckpt" / "run_id").write_text("damaged")
    others.append(run_id("--state-dir ckpt"))
    assert len({first, *others}) == 6
    assert run_id("--state-dir ckpt") == others[-1]
