"""--state-dir, and its hook in the workers' Python. Made-up packages stand in for the real ones."""

import pytest
from harness import column
from standbys import Attempts, write_script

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
