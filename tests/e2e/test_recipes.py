"""Each recipe of the guide runs. tests/cluster has the one for Slurm."""

import pytest
from frameworks import DEEPSPEED
from guide import run_page, sections
from harness import ROOT, files_like, read_events

TRAINS = [pytest.mark.framework, pytest.mark.slow]
PLAIN = ["", "A notebook"]
TRAINING = ["Trainer", "Lightning"]


def test_no_recipe_is_left_out():
    assert set(sections("recipes")) == {
        *PLAIN,
        *TRAINING,
        "accelerate",
        "DeepSpeed",
        "Kubeflow",
        "Slurm",
    }


@pytest.mark.parametrize("name", [*PLAIN, *(pytest.param(name, marks=TRAINS) for name in TRAINING)])
def test_a_recipe_does_what_it_shows(box, name):
    run_page(box, "recipes", section=name)
    (events,) = files_like(box.state.parent, "events.jsonl")
    assert read_events(events, "job_started")[0]["workers"] == 2


@pytest.mark.framework
@pytest.mark.slow
def test_the_accelerate_recipe(box, port):
    box.env["ACCELERATE_USE_CPU"] = "true"
    replacements = {"num_processes: 2": f"num_processes: 2\nmain_process_port: {port}"}
    run_page(box, "recipes", replacements, section="accelerate")


@pytest.mark.framework
@pytest.mark.slow
def test_the_deepspeed_recipe(box):
    # On CPUs, DeepSpeed would first compile an extension.
    imports = f"""import sys; sys.path.append("{DEEPSPEED}")
import deepspeed, torch
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False"""
    run_page(box, "recipes", {"import deepspeed, torch": imports}, section="DeepSpeed")


@pytest.mark.framework
@pytest.mark.slow
def test_the_kubeflow_recipe(box, port):
    box.shell_script(f'exec python {ROOT}/tests/support/kubeflow.py "$@"', "kubectl")
    box.env.update(PATH=f"{box.path}:{box.env['PATH']}", TRAINER_PORT=port)
    run_page(box, "recipes", section="Kubeflow")
    assert "step 4: loss" in box.read("pod-0.log")
    logs = files_like(box.state.parent, "events.jsonl")
    started = [read_events(path, "job_started")[0] for path in logs]
    assert sorted((job["node_rank"], job["nodes"], job["standby"]) for job in started) == [
        (0, 2, True),
        (1, 2, True),
    ]
