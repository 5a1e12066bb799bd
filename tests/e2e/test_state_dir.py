"""--state-dir, and its hook in the workers' Python. Made-up packages stand in for the real ones."""

import json
import shutil
import sys

import numpy as np
import pytest
from harness import ROOT, column
from standbys import Attempts, write_script

from longboat import _runs

UNUSED = "nothing used --state-dir"

TRAINS = """
before = sorted(name for name in sys.modules if name.startswith(("longboat", "transformers")))
from transformers.trainer import Trainer
report([before, Trainer().train(5), getattr(sys, "customized", None)])
"""


def make_packages(box, with_longboat=True):
    files = {
        "transformers/__init__.py": "",
        "transformers/trainer.py": "class Trainer:\n def train(self, x): return x",
        "sitecustomize.py": "import sys; sys.customized = True",
        "longboat/__init__.py": "",
    }
    if with_longboat:
        files["longboat/transformers.py"] = "_train_with_callback = lambda f, *a: ['kept', f(*a)]"
    site = box.path / "site-packages"
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    return {"PYTHONPATH": site}


@pytest.mark.parametrize("command", ["run", "torchrun"])
def test_workers_get_an_absolute_path(box, command):
    expected = str(box.path / "a/b")
    assert column(box.variables(f"{command} --state-dir a//b/"), "LONGBOAT_STATE_DIR") == [expected]
    assert column(box.variables(command), "LONGBOAT_STATE_DIR") == [None]
    shown = box.run(f"{command} --state-dir a/b --dry-run worker.py").out
    assert f"LONGBOAT_STATE_DIR={expected}" in shown


@pytest.mark.parametrize("value", ["", " ", "worker.py", "s3://bucket/run"])
def test_what_is_no_directory_is_refused(box, value):
    assert "--state-dir" in box.refused("torchrun", "--state-dir", value, "worker.py")


def test_workers_learn_of_a_hang_timeout_only_if_there_is_one(box):
    name = "LONGBOAT_HANG_TIMEOUT"
    assert column(box.variables("torchrun --hang-timeout 2h"), name) == ["7200.000"]
    assert column(box.variables("torchrun --state-dir kept"), name) == [None]


def test_a_submission_passes_it_on(box):
    (seen,) = box.variables(f"submit --on local -- torchrun --state-dir {box.path}/kept")
    assert seen["LONGBOAT_STATE_DIR"] == f"{box.path}/kept"


def test_a_job_that_never_uses_it_is_told(box):
    assert UNUSED in box.run("torchrun --state-dir kept", box.script("pass")).err
    assert UNUSED not in box.run("torchrun", box.script("pass")).err


@pytest.mark.parametrize(
    "line",
    ["torchrun --standby train.py", "torchrun --standby -m train", "run train.py"],
)
def test_the_hook_acts_in_each_start(box, line):
    write_script(box, TRAINS)
    line = line.replace(" ", " --state-dir kept --max-restarts 2 --restart-backoff 0 ", 1)
    job = Attempts(box, line, env=make_packages(box))
    expected = [[[], ["kept", 5], True]]
    assert job.reports() == expected
    for _ in range(2):
        assert (job.again() if "--standby" in line else job.kill()) == expected
    assert job.finish() == []


def test_the_hook_reaches_a_python_that_a_wrapper_starts(box):
    write_script(box, TRAINS)
    wrapper = box.script("subprocess.run([sys.executable, 'train.py'], check=True)")
    job = Attempts(box, "torchrun --state-dir kept", wrapper, env=make_packages(box))
    assert job.reports() == [[[], ["kept", 5], True]]
    job.finish()


def test_a_python_without_the_adapters_is_named(box):
    env = make_packages(box, with_longboat=False)
    job = box.run("torchrun --state-dir kept", write_script(box, TRAINS), env=env, status=1)
    assert "--state-dir needs" in job.err and "--python" in job.err


@pytest.mark.parametrize(
    ("script", "changes", "directory"),
    [
        ("folds.py", {}, ""),
        ("folds.py", {"dataset": [80, 22]}, "run-2"),
        ("folds.py", {"dataset": [80, 22], "output_dir": "/later"}, "run-2"),
        ("folds.py", {"learning_rate": 0.5}, "run-3"),
        ("folds.py", {"shapes": 1}, ""),
        ("other.py", {"dataset": [80, 22]}, "run-3"),
    ],
)
def test_runs_of_version_1_are_found(tmp_path, monkeypatch, script, changes, directory):
    shutil.copy(ROOT / "tests/fixtures/runs-v1.json", tmp_path / "runs.json")
    monkeypatch.setattr(sys, "argv", [script])
    what = _runs.read_index(str(tmp_path))[0]["what"]
    del what["script"]
    assert _runs.Run(str(tmp_path), {**what, **changes}).directory == str(tmp_path / directory)


def test_another_script_does_not_take_an_unfinished_run(tmp_path, monkeypatch):
    for number, script in enumerate(["pretrain.py", "finetune.py"]):
        monkeypatch.setattr(sys, "argv", [script])
        _runs._begun.clear()
        assert _runs.Run(str(tmp_path), {}).number == number


@pytest.mark.parametrize(
    "index",
    [
        [],
        {"version": 2, "runs": []},
        {"version": 1, "runs": [{"order": 0, "finished": True, "what": None}]},
        {"version": 1, "runs": [{"order": 0, "finished": "no", "what": {}}]},
    ],
)
def test_a_bad_list_of_runs_is_named(tmp_path, index):
    (tmp_path / "runs.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=r"cannot read .*runs\.json"):
        _runs.read_index(str(tmp_path))


def test_folds_of_one_size_are_told_apart():
    rows = np.arange(6000).reshape(1000, 2, 3)
    for make in (np.copy, np.ndarray.tolist, lambda some: [{"x": row} for row in some]):
        first, again, other = (_runs.describe_data(make(rows[n : n + 800])) for n in (0, 0, 200))
        assert first == again != other
