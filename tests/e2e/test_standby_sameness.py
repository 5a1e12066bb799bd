"""A script cannot tell a warm start from a cold one. The "installed packages" here are made up.

LONGBOAT_TEST_PYTHON names another Python for the workers.
"""

import os
import random
import re
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from harness import FOREVER, ROOT, column, wait_until
from nodes import Nodes
from standbys import Attempts, report_of, write_script

PACKAGE_OPENING = """\
import os, sys
EARLY = not hasattr(sys, "script_has_begun")
if EARLY:
    with open(f"early/{__name__}", "a") as file:
        file.write(".")
"""


class Project:
    """A working directory with a virtual environment inside it."""

    def __init__(self, box, empty_venv):
        self.box = box
        shutil.copytree(empty_venv, box.path / "venv", symlinks=True)
        (self.site,) = box.path.glob("venv/lib/*/site-packages")
        self.python = box.path / "venv/bin/python"
        (box.path / "early").mkdir()

    def module(self, path, body=""):
        path = self.box.path / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PACKAGE_OPENING + textwrap.dedent(body) + "\n")

    def install(self, path, body=""):
        self.module(self.site / path, body)

    def script(self, body, name="train.py"):
        return write_script(self.box, body, name)

    def start(self, *words, line="torchrun --standby", restarts=2, **options):
        line = f"{line} --max-restarts {restarts} --python {self.python}"
        return Attempts(self.box, line, *words, **options)

    def run(self, body, *early, **options):
        """Starts a script, and waits until its standby has imported the given modules."""
        attempts = self.start(self.script(body), **options)
        self.await_early(*early)
        attempts.await_standbys()
        return attempts

    def early(self):
        return {path.name for path in (self.box.path / "early").iterdir()}

    def await_early(self, *names):
        wait_until(lambda: self.early() >= set(names))

    def forget_job(self):
        for directory in ("reports", "log", "mylog", self.box.state):
            shutil.rmtree(self.box.path / directory, ignore_errors=True)
        (self.box.path / "reports").mkdir()


@pytest.fixture(scope="module")
def empty_venv(tmp_path_factory):
    path = tmp_path_factory.mktemp("venv")
    python = os.environ.get("LONGBOAT_TEST_PYTHON", sys.executable)
    subprocess.run([python, "-m", "venv", "--without-pip", path], check=True)
    return path


@pytest.fixture
def project(box, empty_venv):
    return Project(box, empty_venv)


HEAVY = """
import atexit, ctypes, json, logging, signal, warnings
from . import core
print("heavy says hello")
os.write(2, b"heavy grumbles\\n")
warnings.warn("heavy is old")
warnings.warn("heavy is meant to be ignored")
warnings.warn("heavy blames its importer", stacklevel=2)
os.environ["HEAVY_MODE"] = "on"
os.environ.setdefault("HEAVY_SIZE", "default")
sys.path.append("/heavy/plugins")
signal.signal(signal.SIGUSR1, print)
ctypes.CDLL(None).signal(signal.SIGUSR2, 1)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
logging.basicConfig(level="INFO")
ARGUMENTS = sys.argv[1:]

def lazily():
    from . import lazy
    return lazy
"""

OBSERVER = """
def look():
    with open("/proc/self/status") as file:
        signals = [line for line in file if line.startswith(("SigBlk", "SigIgn", "SigCgt"))]
    return {
        "argv": sys.argv[:],
        "orig_argv": getattr(sys, "orig_argv", None),
        "path": sys.path[:],
        "environ": dict(os.environ),
        "signals": signals,
        "loaded": [name for name in ("heavy", "heavy.core", "json") if name in sys.modules],
        "shim": [n for n in [*sys.modules, *sys.path_importer_cache] if "standby" in n],
        "next_descriptor": os.open("/dev/null", os.O_RDONLY),
        "main": (__name__, __file__, __spec__ and __spec__.name),
    }

# Where runpy runs the script, the lazily imported parts of the packages that it uses show too.
at_start = "runpy" in sys.modules or sorted(sys.modules)
before = look()
import importlib.util, warnings
assert importlib.util.find_spec("heavy") and "heavy" not in sys.modules
warnings.filterwarnings("ignore", "heavy is meant")
print("script starts")
print("script starts", file=sys.stderr)
import heavy
print("script has imported")
import logging, signal, subprocess, traceback
try:
    heavy.core.fail()
except ValueError:
    trace = traceback.format_exc()
children = subprocess.run(["env", "-0"], capture_output=True, text=True).stdout.split("\\0")
assert dict(entry.split("=", 1) for entry in children if entry) == dict(os.environ)
seen = [at_start, before, look(), trace, heavy.ARGUMENTS, sorted(os.listdir("/proc/self/fd"))]
seen += [signal.getsignal(signal.SIGUSR1) is print, logging.root.level, len(logging.root.handlers)]
seen += [type(heavy.__loader__).__name__, heavy.__spec__.origin, heavy.__name__]
report((heavy.lazily().EARLY, seen))
"""

# These differ between any two jobs, so only their presence is compared.
OF_ONE_JOB = re.compile(
    r"PORT|ENDPOINT|MASTER|_ID$|FILE|HEARTBEAT|LONGBOAT_JOB|POD_NAME|BACKUP|GLOO|TOKEN"
)


def comparable(seen):
    for look in seen[1:3]:
        variables = look["environ"].items()
        look["environ"] = {name: bool(OF_ONE_JOB.search(name)) or v for name, v in variables}
    return seen


def output_of(project, job):
    logs = sorted(project.box.path.glob("*log/workerlog.0"))
    text = logs[0].read_text() if logs else job.out + job.err
    return sorted(
        line for line in text.splitlines() if "heavy" in line.lower() and "SIG" not in line
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("torchrun", ["train.py"]),
        ("torchrun --run-path", ["train.py"]),
        ("torchrun --module", ["own.train"]),
        ("torchrun --module", ["tool.train"]),
        ("run", ["own/train.py"]),
        ("run --backend gloo --nproc_per_node 1", ["train.py"]),
        ("run --compat 1.2 --gpus 1", ["train.py"]),
    ],
)
def test_a_warm_start_looks_like_one_without_standbys(project, line, words):
    project.install("heavy/__init__.py", HEAVY)
    project.install("heavy/core.py", "def fail(): raise ValueError")
    project.install("heavy/lazy.py")
    project.install("tool/__init__.py")
    for name in ("train.py", "own/train.py", project.site / "tool/train.py"):
        project.script(OBSERVER, name)
    options = {"env": {"PYTHONPATH": "/nowhere"} if "run-path" in line else {}}

    plain = project.start(*words, "a b", "", line=line, **options)
    expected = [plain.reports()[0], plain.kill()[0]]
    plain.finish()
    expected_output = output_of(project, plain.job)
    project.forget_job()

    attempts = project.start(*words, "a b", "", line=f"{line} --standby", **options)
    first = attempts.reports()[0]
    project.await_early("heavy.lazy")
    second = attempts.again()[0]
    assert attempts.finish() == []
    assert (first[0], second[0]) == (False, True)
    assert comparable(first[1]) == comparable(expected[0][1])
    assert comparable(second[1]) == comparable(expected[1][1])
    assert output_of(project, attempts.job) == expected_output


def test_what_an_import_prints_comes_at_the_import_or_not_at_all(project):
    project.install("loud.py", "print('loud'); COPY = os.dup(1)")
    project.install("dropped.py", "print('dropped')")
    body = "print('before'); import loud; os.write(loud.COPY, b'copy\\n'); {}; report(loud.EARLY)"
    attempts = project.run(body.format("import dropped"), "dropped")
    project.script(body.format("pass"))
    assert attempts.kill() == [True] and attempts.finish() == []
    assert attempts.job.out.split() == "before loud copy dropped before loud copy".split()  # noqa: SIM905


def same_when_warm(project, body, *early, **options):
    """The script reports whether its packages were preloaded, and what must not differ."""
    attempts = project.run(body, *early, **options)
    ((was_early, cold),) = attempts.reports()
    assert not was_early and attempts.kill() == [[True, cold]]
    assert (
        attempts.finish() == attempts.partly_warm_reasons() == []
        and "too late" not in attempts.job.err
    )
    return cold, attempts.job


def install_rich(project):
    project.install("rich/__init__.py")
    project.install("rich/style.py", "from random import getrandbits; FIRST_ID = getrandbits(24)")


@pytest.mark.parametrize(
    "reach",
    [
        "import heavy.lazy.part",
        "from heavy import lazy",
        "importlib.import_module('heavy.lazy')",
        "heavy.Model",
    ],
)
def test_a_lazy_part_draws_prints_and_filters_when_the_script_reaches_it(project, reach):
    install_rich(project)
    project.install(
        "heavy/__init__.py",
        """
        def __getattr__(name):
            if name != "Model":
                raise AttributeError(name)
            from .lazy import Model
            globals()[name] = Model
            return Model
        """,
    )
    lazy = "import rich.style, warnings; print('lazy'); warnings.simplefilter('once')"
    project.install("heavy/lazy/__init__.py", f"{lazy}\nclass Model: pass")
    project.install("heavy/lazy/part.py", "print('part')")
    project.install("last.py", "from heavy import Model")
    body = f"""
        import contextlib, importlib, io, random, warnings
        import heavy
        random.seed(0)
        seen = [random.random(), hasattr(heavy, "other"), warnings.filters[0][0]]
        with contextlib.redirect_stdout(io.StringIO()) as text:
            {reach}
        seen += [random.random(), text.getvalue(), warnings.filters[0][0]]
        import last, heavy.lazy
        seen += [random.random(), heavy.__getattr__.__module__, heavy.lazy.__spec__._initializing]
        report([heavy.lazy.EARLY, seen])
    """
    seen, job = same_when_warm(project, body, "last")
    assert seen[4].startswith("lazy\n") and job.out == ""


def test_an_import_meets_the_seed_streams_filters_and_blocks_that_the_script_has_made(project):
    install_rich(project)
    project.install("optional.py")
    quiet = "import logging; handler = logging.StreamHandler()"
    project.install("quiet.py", f"{quiet}; print('quiet'); os.write(1, b'native\\n')")
    heavy = """
        import importlib.util, logging, rich.style, warnings
        from sys import stdout
        handler = logging.StreamHandler()
        handler.flush = sys.stderr.flush
        logging.getLogger("heavy").addHandler(handler)
        warnings.filterwarnings("ignore", "first")
        warnings.filterwarnings("ignore", "second")
        warnings.filterwarnings("ignore", "last", append=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "passing")
        warnings.warn("heavy is going", PendingDeprecationWarning)
        HAS_OPTIONAL = bool(importlib.util.find_spec("optional"))
    """
    project.install("heavy.py", heavy)
    body = """
        import contextlib, io, logging, random, warnings
        random.seed(0)
        warnings.simplefilter("always")
        sys.modules["optional"] = None
        sys.stdout, sys.stderr = io.StringIO(), io.StringIO()
        import heavy
        with contextlib.redirect_stdout(None):
            import quiet
        logging.getLogger("heavy").error("logged")
        heavy.stdout.write("written")
        seen = [heavy.HAS_OPTIONAL, sys.stdout.getvalue(), sys.stderr.getvalue(), random.random()]
        seen += [heavy.handler.flush == sys.stderr.flush, repr(warnings.filters)]
        assert quiet.handler.stream is sys.stderr
        report([heavy.EARLY and quiet.EARLY, seen])
    """
    seen, job = same_when_warm(project, body, "quiet")
    assert seen[:2] == [False, "written"] and "heavy is going" in seen[2] and "logged" in seen[2]
    assert job.out == "native\n" * 2 and "logged" not in job.err


@pytest.mark.parametrize(
    ("edit", "seen", "why"),
    [
        ("random.seed(0)", [random.Random(0).random(), True, False], "seed it after the imports"),
        ("sys.modules['optional'] = None", [None, False, False], "optional was not blocked"),
        ("sys.modules['absent'] = sys", [None, True, False], "absent, which the script provides"),
        ("warnings.simplefilter('error')", [None, True, True], "the script makes that an error"),
    ],
)
def test_what_a_preloaded_package_could_not_know_means_a_cold_start(project, edit, seen, why):
    project.install("optional.py")
    heavy = """
        import importlib.util, random, warnings
        DRAWN = random.random()
        HAS_OPTIONAL = bool(importlib.util.find_spec("optional"))
        try:
            import absent
        except ImportError:
            pass
        try:
            RAISED = bool(warnings.warn("old", DeprecationWarning))
        except DeprecationWarning:
            RAISED = True
    """
    project.install("heavy.py", heavy)
    body = "import random, warnings; {}; import heavy\n"
    body += "report([heavy.EARLY, heavy.DRAWN, heavy.HAS_OPTIONAL, heavy.RAISED])"
    attempts = project.run(body.format("random.random()"), "heavy")
    assert attempts.kill()[0][0]
    attempts.await_standbys()
    project.script(body.format(edit))
    ((early, drawn, *rest),) = attempts.kill()
    assert not early and [seen[0] and drawn, *rest] == seen
    (reason,) = attempts.finish()
    assert why in reason


def test_a_variable_that_nothing_reads_at_import_may_differ_in_every_start(project):
    project.install("heavy.py", "def name(): return os.environ['NAME_OF_THE_RUN']")
    body = """
        os.environ["NAME_OF_THE_RUN"] = str(GENERATION)
        os.environ["TZDIR"] = str(GENERATION // 2)
        import heavy
        report([heavy.EARLY, heavy.name()])
    """
    attempts = project.run(body, "heavy")
    assert attempts.kill() == [[True, "1"]]
    assert attempts.again() == [[False, "2"]]
    (reason,) = attempts.finish()  # the C library knows this one
    assert reason.startswith("TZDIR had another value") and "set it after the imports" in reason


def test_an_uncaught_exception_in_an_import_has_the_same_traceback(project):
    project.install("heavy.py")
    project.install("broken.py", "import heavy; raise ValueError('broken')")
    attempts = project.run("import heavy; report(); import broken", "heavy", restarts=1)
    attempts.kill()
    (project.box.path / "reports/finish").touch()
    attempts.job.finish(1)
    direct = subprocess.run(
        [project.python, "train.py"],
        cwd=project.box.path,
        env={"RANK": "0", "LONGBOAT_GENERATION": "99"},
        capture_output=True,
        text=True,
    )
    assert direct.stderr.endswith("ValueError: broken\n")
    assert attempts.job.err.count(direct.stderr) == 1


def test_multiprocessing_works_and_children_are_not_recorded(project):
    for name in ("heavy", "childs", "last"):
        project.install(f"{name}.py")
    body = """
        import multiprocessing, heavy

        class Answer(int):
            pass

        def work(_):
            import childs
            return Answer(heavy.EARLY)

        if __name__ == "__main__":
            answers = []
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    answers += map(int, pool.map(work, [0]))
            import last
            report(answers)
    """
    attempts = project.run(body, "last")
    assert attempts.reports() == [[0, 0, 0]]
    assert attempts.kill() == [[1, 0, 0]] and attempts.finish() == []
    assert "childs" not in project.early()


def test_start_up_hooks_run_once_with_the_workers_variables(project):
    project.install("heavy.py", "HOOKED = os.environ['HOOKED']")
    (project.site / "extra.pth").write_text("import sys; sys.pth_ran = True\n")
    hook = "import os; print('hook', os.environ['LONGBOAT_GENERATION']); os.environ['HOOKED'] = '1'"
    (project.box.path / "hooks").mkdir()
    (project.box.path / "hooks/sitecustomize.py").write_text(hook)
    body = """
        import heavy
        report([heavy.EARLY, heavy.HOOKED, sys.pth_ran, sys.modules["sitecustomize"].__file__])
    """
    attempts = project.run(body, "heavy", env={"PYTHONPATH": "hooks"})
    assert attempts.kill() == [[True, "1", True, str(project.box.path / "hooks/sitecustomize.py")]]
    assert attempts.finish() == []
    assert attempts.job.out == "hook 0\nhook 1\n"


def test_dirs_that_a_wrapper_adds_to_pythonpath_are_kept(project):
    project.install("heavy.py")
    project.module("added/extra.py")
    wrapper = project.box.path / "python"
    wrapper.write_text(f'#!/bin/sh\nPYTHONPATH=added:$PYTHONPATH exec {project.python} "$@"\n')
    wrapper.chmod(0o755)
    project.python = wrapper
    body = "import extra, heavy; report([heavy.EARLY, os.environ['PYTHONPATH']])"
    attempts = project.run(body, "heavy", env={"PYTHONPATH": "own"})
    assert attempts.reports() == [[False, "added:own"]]
    project.install("heavy.py", "CHANGED = True")
    assert attempts.kill() == [[False, "added:own"]]
    assert len(attempts.finish()) == 1


def test_a_wrapper_that_closes_descriptors_costs_only_the_standby(project):
    project.install("heavy.py")
    wrapper = project.box.path / "python"
    closing = "for fd in /proc/$$/fd/*; do fd=${fd##*/}; ((fd > 2)) && exec {fd}>&-; done"
    wrapper.write_text(
        f'#!/bin/bash\n{{ {closing}; PYTHONPATH=added:$PYTHONPATH exec {project.python} "$@"; }}\n'
    )
    wrapper.chmod(0o755)
    project.python = wrapper
    body = "import heavy; report([heavy.EARLY, os.environ['PYTHONPATH']])"
    attempts = project.start(project.script(body), env={"PYTHONPATH": "own"})
    assert attempts.reports() == attempts.kill() == [[False, "added:own"]]
    assert len(attempts.finish()) == 1 and "sitecustomize" not in attempts.job.err


DELEGATING_HOOK = """
class Hook:
    def find_spec(self, name, path=None, target=None):
        for finder in sys.meta_path if name == "heavy" else ():
            if finder is not self and (spec := finder.find_spec(name, path, target)):
                spec.loader_state = (spec.loader_state or 0) + 1
                return spec

sys.meta_path.insert(0, Hook())
"""


def test_an_import_hook_that_asks_all_other_finders_acts_once(project):
    project.install("hook.py", DELEGATING_HOOK)
    (project.site / "hook.pth").write_text("import hook\n")
    project.install("heavy.py")
    body = "import heavy; report([heavy.EARLY, heavy.__spec__.loader_state])"
    attempts = project.start(project.script(body))
    assert attempts.reports() == [[False, 1]]
    project.await_early("heavy")
    assert attempts.again() == [[True, 1]] and attempts.finish() == []


def test_a_python_that_keeps_its_module_locks_in_another_way_starts_cold(project):
    hook = [
        "import collections, os, _frozen_importlib",
        "_frozen_importlib._module_locks = collections.UserDict()",
        "open(f'early/{os.getpid()}', 'a').close()",
    ]
    (project.site / "other.pth").write_text("; ".join(hook) + "\n")
    attempts = project.start(project.script("report()"))
    wait_until(lambda: len(project.early()) == 2)
    attempts.await_no_standby()
    attempts.kill()
    assert "_module_locks" in attempts.finish()[0]


def test_a_lazy_import_does_not_get_ahead_of_the_scripts_logging(project):
    project.install("heavy/__init__.py")
    project.install("heavy/lazy.py", "import logging; logging.info('this sets up logging')")
    body = """
        import heavy, logging
        logging.basicConfig(level="INFO")
        import heavy.lazy
        report([heavy.lazy.EARLY, logging.root.level, len(logging.root.handlers)])
    """
    attempts = project.run(body, "heavy.lazy")
    assert attempts.kill() == [[True, 20, 1]] and attempts.finish() == []


def test_the_users_modules_are_never_imported_early_and_edits_take_effect(project):
    own = ["beside.py", "extra/on_path.py", "source/editable.py", "plugin.py", "src/linked/a.py"]
    for path in own:
        project.module(path, "VALUE = 1")
    (project.site / "editable.pth").write_text(f"{project.box.path / 'source'}\n")
    (project.site / "linked").symlink_to(project.box.path / "src/linked")
    project.install("heavy.py", "import json")
    project.install("host.py", "import heavy, plugin")
    project.install("last.py")
    body = """
        import beside, on_path, editable, host, heavy, linked.a, last
        values = [module.VALUE for module in (beside, on_path, editable, host.plugin, linked.a)]
        report([values, host.EARLY, heavy.EARLY])
    """
    attempts = project.run(body, "last", env={"PYTHONPATH": "extra"})
    for path in own:
        project.module(path, "VALUE = 22")
    assert attempts.kill() == [[[22] * 5, False, True]] and attempts.finish() == []
    assert project.early() == {"heavy", "host", "last"}


def record_installation(directory, name, *files):
    (directory / f"{name}-1.0.dist-info").mkdir()
    if files:
        (directory / f"{name}-1.0.dist-info/RECORD").write_text("".join(f"{f},,\n" for f in files))


@pytest.mark.parametrize("way", ["PYTHONPATH", "pth", "sitecustomize", "script"])
def test_packages_that_were_installed_elsewhere_are_preloaded(project, way):
    """As cluster modules give them. A file of the user's may lie among them."""
    names = ["prefixed", "recorded", "unrecorded", "viewed", "torch", "own"]
    directories = [project.box.path / name for name in ("lib/python3/site-packages", "target")]
    project.module(directories[0] / "prefixed.py")
    for name in ("recorded/__init__", "unrecorded", "torch/__init__", "own"):
        project.module(directories[1] / f"{name}.py")
    project.module("store/viewed.py")
    (directories[1] / "viewed.py").symlink_to(project.box.path / "store/viewed.py")
    (directories[1] / "own.egg-info").mkdir()
    record_installation(directories[1], "other_name", "recorded/__init__.py")
    record_installation(directories[1], "Unrecorded")
    record_installation(project.box.path / "store", "viewed", "viewed.py")
    paths = [str(directory) for directory in directories]
    addition = f"import sys; sys.path += {paths}\n"
    if way == "pth":
        (project.site / "module.pth").write_text("\n".join(paths))
    if way == "sitecustomize":
        (project.site / "sitecustomize.py").write_text(addition)
    body = f"report([__import__(name).EARLY for name in {names}])"
    env = {"PYTHONPATH": ":".join(paths) if way == "PYTHONPATH" else None}
    attempts = project.run(addition * (way == "script") + body, "torch", env=env)
    assert attempts.kill() == [[True] * 5 + [False]]
    assert attempts.finish() == attempts.partly_warm_reasons() == []


def test_only_an_installation_in_such_a_dir_means_a_cold_start(project):
    target = project.box.path / "target"
    project.module(target / "heavy.py")
    record_installation(target, "heavy", "heavy.py")
    attempts = project.run("import heavy; report(heavy.EARLY)", "heavy", env={"PYTHONPATH": target})
    (target / "results.txt").touch()
    assert attempts.kill() == [True]
    attempts.await_standbys()
    record_installation(target, "plugin")
    assert attempts.kill() == [False]
    assert "plugin-1.0.dist-info was installed" in attempts.finish()[0]


FINALISED = """
import {previous}
NAME = __name__

class Holder:
    def __del__(self, write=os.write, previous={previous}):
        write(1, f"{{previous.NAME}} {{NAME}}\\n".encode())

holder = Holder()
"""


@pytest.mark.parametrize("is_held", [False, True])
def test_objects_find_the_same_modules_alive_at_exit(project, is_held):
    """Python frees modules that nothing holds, and blanks the others from the last to the first."""
    project.install("heavy/__init__.py", "NAME = __name__")
    names = ["heavy", *(f"heavy.part{number}" for number in range(8)), "last"]
    for previous, name in zip(names, names[1:]):
        project.install(name.replace(".", "/") + ".py", FINALISED.format(previous=previous))
    body = f"""
        import heavy, last
        if {is_held}:
            import ctypes
            ctypes.pythonapi.Py_IncRef(ctypes.py_object([sys.modules[n] for n in {names}]))
        report([last.EARLY, [name for name in sys.modules if name in {names}]])
    """
    script = project.script(body.replace("import heavy, last", "import heavy; import last"))
    cold = project.start(script, line="torchrun")
    ((_, order),) = cold.reports()
    cold.finish()
    project.forget_job()
    warm = project.start(script)
    project.await_early("last")
    assert warm.again() == [[True, order]] and warm.finish() == []
    assert sorted(warm.job.out.splitlines()) == sorted(cold.job.out.splitlines())
    assert len(cold.job.out.splitlines()) == 9 and "Exception" not in warm.job.err


def test_modules_imported_later_are_followed_and_outlast_a_takeover(project):
    project.install("first.py")
    project.install("later.py")
    body = """
        import first
        while not os.path.exists("go"):
            time.sleep(0.005)
        import later
        report([first.EARLY, later.EARLY])
    """
    attempts = project.start(project.script(body))
    project.await_early("first")
    project.box.touch("go")
    project.await_early("later")
    assert attempts.again() == attempts.again() == [[True, True]]
    assert attempts.finish() == []


SHADOWED = """
sys.path.insert(0, "vendor")
import heavy
report([heavy.EARLY, heavy.VALUE])
"""


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("heavy.py", "/heavy.py now comes before the preloaded heavy"),
        ("vendor/heavy.py", "vendor/heavy.py now comes before the preloaded heavy"),
        ("inner.py", "/inner.py now comes before the preloaded inner"),
        ("optional.py", "heavy looks for optional, which now exists"),
        ("{site}/optional.py", "optional.py was installed or removed"),
        ("{site}/inner.py", "inner.py has changed since the standby imported it"),
    ],
)
def test_a_new_or_reinstalled_module_means_a_cold_start(project, path, why):
    project.install("inner.py", "VALUE = 1")
    fallback = "try:\n    from optional import VALUE\nexcept ImportError:\n    pass"
    project.install("heavy.py", f"from inner import VALUE\n{fallback}")
    attempts = project.run(SHADOWED, "inner")
    project.module(path.format(site=project.site), "VALUE = 22")
    assert attempts.kill() == [[False, 22]]
    (reason,) = attempts.finish()
    assert why in reason and reason in attempts.job.err


READER = "import ctypes; getenv = ctypes.CDLL(None).getenv; getenv.restype = ctypes.c_char_p\n"
THREADS = """
{}
import first
COUNT = "{}"
os.environ["THREADS"] = COUNT
os.environ["DEVICE"] = os.environ["LOCAL_RANK"]
import heavy
report([heavy.EARLY, first.THREADS, heavy.THREADS, heavy.DEVICE])
"""


def install_readers(project):
    project.install("first.py", "THREADS = os.environ.get('THREADS')")
    project.install("heavy.py", READER + "THREADS, DEVICE = getenv(b'THREADS'), getenv(b'DEVICE')")


def test_variables_that_the_script_sets_are_replayed_in_order(project):
    install_readers(project)
    line = "torchrun --standby --nproc-per-node 2"
    attempts = project.run(THREADS.format("", 4), "heavy", line=line, workers=2)
    wait_until(lambda: project.box.read("early/heavy") == "..")
    project.script(THREADS.format("print(os.environ['RANK'], 'edited')", 4))
    assert attempts.kill() == [[True, None, b"4", b"0"], [True, None, b"4", b"1"]]
    assert attempts.finish() == []


@pytest.mark.parametrize(
    ("line", "count", "seen", "why"),
    [
        ("", 8, [None, b"8"], "THREADS had another value when the standby imported heavy"),
        ("os.environ['THREADS'] = '2'", 4, ["2", b"4"], "train.py changed how it sets variables"),
        ("getattr(os, 'env' + 'iron')['THREADS'] = '2'", 4, ["2", b"4"], "first reads THREADS"),
    ],
)
def test_an_edit_to_those_variables_means_one_cold_start(project, line, count, seen, why):
    install_readers(project)
    attempts = project.run(THREADS.format("", 4), "heavy")
    project.script(THREADS.format(line, count))
    assert attempts.kill() == [[False, *seen, b"0"]]
    wait_until(lambda: project.box.read("early/heavy") == "..")
    assert attempts.again() == [[True, *seen, b"0"]]
    (reason,) = attempts.finish()
    assert why in reason


def test_a_variable_set_between_a_package_and_its_lazy_part_is_checked(project):
    project.install("heavy/__init__.py")
    project.install("heavy/lazy.py", "MODE = os.environ['MODE']")
    body = """
        import heavy
        os.environ["MODE"] = str(GENERATION // 2)
        import heavy.lazy
        report([heavy.lazy.EARLY, heavy.lazy.MODE])
    """
    attempts = project.run(body, "heavy.lazy")
    assert attempts.kill() == [[True, "0"]]
    assert attempts.again() == [[False, "1"]]
    assert attempts.finish() == ["heavy.lazy reads MODE when it is imported, and that has changed"]


def test_a_script_that_has_met_its_peers_is_not_run_twice(project):
    project.install("late.py", "MODE = os.environ['MODE']")
    body = """
        import socket
        connection = socket.socket()
        print("working")
        os.environ["MODE"] = str(GENERATION)
        import late
        report()
    """
    attempts = project.run(body, "late")
    attempts.kill()
    assert attempts.finish() == [] and attempts.job.out == "working\n" * 2
    assert "late reads MODE when it is imported, and that has changed, but" in attempts.job.err


def test_putenv_means_a_cold_start(project):
    project.install("heavy.py", READER + "MODE = getenv(b'MODE')")
    attempts = project.run("os.putenv('MODE', 'a'); import heavy; report(heavy.MODE)")
    assert attempts.kill() == [b"a"]
    assert "putenv" in attempts.finish()[0]


@pytest.mark.parametrize(
    "body",
    [
        "SEEN = os.environ['LONGBOAT_GENERATION']",
        "COPY = dict(os.environ); SEEN = COPY['LONGBOAT_GENERATION']",
        "import json.tool\nif EARLY: raise ValueError",
        "if EARLY: sys.exit(3)",
        "import random; random.seed(1)",
        "sys.stdout = open(1, 'w', buffering=1, closefd=False); sys.__stdout__.flush()",
    ],
)
def test_a_module_that_cannot_be_preloaded_is_left_out(project, body):
    project.install("heavy.py", "import email.message; FOUND = [*os.environ.items()]")
    trace = "print('awkward'); sys.traces = [*getattr(sys, 'traces', []), EARLY]"
    project.install("awkward.py", f"{trace}\n{body}")
    project.install("dependent.py", "import awkward")
    project.install("last.py")
    script = """
        import dependent, awkward, heavy, last
        seen = getattr(awkward, "SEEN", "1")
        report([awkward.EARLY, dependent.EARLY, heavy.EARLY, seen, sys.traces])
    """
    attempts = project.run(script, "last")
    assert attempts.kill() == [[False, False, True, "1", [False]]]
    assert attempts.finish() == [] and attempts.job.out == "awkward\n" * 2
    (why,) = attempts.partly_warm_reasons()
    assert re.search("awkward|dependent", why)
    assert f"rank 0 starts only partly warm: {why}" in attempts.job.err


def test_if_little_is_left_the_start_is_cold_and_the_reader_is_named(project):
    project.install("heavy/__init__.py", "PORT = os.environ['MASTER_PORT']; from . import a, b")
    project.install("heavy/a.py")
    project.install("heavy/b.py")
    script = project.script("import heavy; report(heavy.PORT == os.environ['MASTER_PORT'])")
    attempts = project.start(script)
    project.await_early("heavy")
    attempts.await_no_standby()
    assert attempts.kill() == [True]
    assert attempts.finish() == ["heavy reads MASTER_PORT when it is imported"]


def test_a_module_that_hangs_in_a_standby_does_not_hold_up_the_restart(project):
    project.install("stuck.py", f"import time; time.sleep({FOREVER} * EARLY)")
    attempts = project.start(project.script("import stuck; report(stuck.EARLY)"))
    project.await_early("stuck")
    assert attempts.kill() == [False]
    assert attempts.finish()[0].startswith("importing stuck took more than")


def test_a_damaged_import_log_means_a_cold_start(project):
    project.install("heavy.py")
    attempts = project.run("import heavy; report(heavy.EARLY)", "heavy")
    (log,) = project.box.tmp.glob("*/imports.0")
    with log.open("ab") as file:
        file.write(b"\1\0\0\0?")
    attempts.await_no_standby()
    assert attempts.kill() == [False]
    assert attempts.again() == [True]
    assert attempts.finish()[0].startswith("the standby failed: ")


def remove_shim(project):
    """As a cleaner of old temporary files does in a long job."""
    (directory,) = project.box.tmp.glob("*/standby")
    shutil.rmtree(directory)


def test_a_shim_that_was_removed_is_put_back_for_the_next_standby(project):
    project.install("heavy.py")
    attempts = project.run("import heavy; print('runs'); report(heavy.EARLY)", "heavy")
    remove_shim(project)
    assert attempts.kill() == attempts.again() == [True]
    assert attempts.finish() == [] and attempts.job.out == "runs\n" * 3


def test_a_standby_whose_shim_was_removed_does_not_restart_into_the_script(project):
    project.install("heavy.py")
    project.install("awkward.py", "PORT = os.environ['MASTER_PORT']")
    body = """
        import heavy
        while not os.path.exists("go"):
            time.sleep(0.005)
        import awkward
        report()
    """
    attempts = project.start(project.script(body))
    project.await_early("heavy")
    remove_shim(project)
    project.box.touch("go")
    attempts.await_no_standby()
    attempts.kill()
    assert attempts.finish() == ["awkward reads MASTER_PORT when it is imported"]


@pytest.mark.parametrize("seed", range(5))
def test_an_import_log_reads_the_same_however_its_growth_is_cut(tmp_path, monkeypatch, seed):
    monkeypatch.syspath_prepend(ROOT / "python" / "standby")
    from _longboat_standby.import_log import ImportContext, ImportLogReader, ImportLogWriter

    chance = random.Random(seed)
    contexts = [
        ImportContext({b"A": value}, ["/p"], ["\udcff"], "/") for value in (None, b"", b"\xff\n")
    ]
    entries = [(f"m{number}", chance.choice(contexts)) for number in range(100)]
    writer = ImportLogWriter(str(tmp_path / "whole"), str(tmp_path / "modules"))
    writer.begin()
    writer.add_modules(entries)
    whole = (tmp_path / "whole").read_bytes()
    reader, read = ImportLogReader(str(tmp_path / "growing"), contexts[0]), []
    for end in [*sorted(chance.sample(range(len(whole)), 100)), len(whole)]:
        (tmp_path / "growing").write_bytes(whole[:end])
        read += reader.read_new()
    assert [(name, c.record()) for name, c in read] == [(name, c.record()) for name, c in entries]


@pytest.fixture
def tcpstore(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "python" / "standby")
    from _longboat_standby import tcpstore

    return tcpstore


def test_a_probe_that_reaches_itself_leaves_the_port_to_the_server(tcpstore, monkeypatch, port):
    class Unlucky(tcpstore._socket.socket):
        def connect(self, address):
            self.bind(address)
            super().connect(address)

    with monkeypatch.context() as patch:
        patch.setattr(tcpstore._socket, "socket", Unlucky)
        assert tcpstore.refuses((socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port)))
    socket.create_server(("127.0.0.1", port)).close()


def test_a_stores_socket_stays_blocking_in_spite_of_a_default_time_out(tcpstore):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert socket.getdefaulttimeout()
        server.setblocking(True)
        tcpstore.disable_nagle(server.getsockname()[1])
        assert os.get_blocking(server.fileno())
        assert server.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


SHORTCUTS = """
import ctypes, os, signal, sys, types
sys.path.append(sys.argv[1])
from _longboat_standby.patches import skip_sigterm_backtrace, handler_of, load_blas

libc = ctypes.CDLL(None)
def survives(sigterm, sigill):
    for number, handler in ((signal.SIGTERM, sigterm), (signal.SIGILL, sigill)):
        is_native = isinstance(handler, ctypes._CFuncPtr)
        signal.signal(number, signal.SIG_DFL if is_native else handler)
        if is_native:
            libc.signal(number, handler)
    skip_sigterm_backtrace()
    return any(handler_of(signal.SIGTERM))

assert not survives(libc.getpid, libc.getpid)  # one native handler for both, as Paddle has
assert survives(libc.getppid, libc.getpid)
assert survives(print, print)
assert survives(signal.SIG_IGN, signal.SIG_IGN)

def has_blas():
    load_blas()
    return "libmklml_intel.so" in open("/proc/self/maps").read()

assert not has_blas()
sys.modules["paddle"] = types.SimpleNamespace(__file__="/nowhere/__init__.py")
assert not has_blas()
sys.modules["paddle"].__file__ = os.path.abspath("__init__.py")
assert has_blas()
"""


def test_paddles_patches_leave_a_scripts_handlers_alone_and_need_no_blas(tmp_path, driver):
    (tmp_path / "libs").mkdir()
    shutil.copy(driver["LD_LIBRARY_PATH"] / "libcuda.so.1", tmp_path / "libs/libmklml_intel.so")
    shim = ROOT / "python" / "standby"
    subprocess.run([sys.executable, "-B", "-c", SHORTCUTS, shim], cwd=tmp_path, check=True)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cuda")
    source = Path(__file__).with_name("fake_cuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", directory / "libcuda.so.1"], check=True)
    (directory / "libnvidia-ml.so.1").touch()
    return {"LD_LIBRARY_PATH": directory}


GPU = "import ctypes; driver = ctypes.CDLL('libcuda.so.1'); driver.cuInit(0)"


def test_a_standby_holds_no_context(project, driver):
    project.install("gpu.py", GPU)
    retain = "driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)"
    project.install("eager.py", f"from gpu import ctypes, driver; {retain}")
    project.install("last.py")
    body = """
        import gpu
        before = gpu.driver.active_devices()
        import eager, last
        report([gpu.EARLY, before, eager.EARLY])
    """
    attempts = project.run(body, "last", env=driver)
    assert attempts.kill() == [[True, 0, False]] and attempts.finish() == []


def test_a_context_is_made_on_request_unless_the_script_then_chooses_devices(project, driver):
    project.install("gpu.py", GPU)
    body = """
        import gpu
        if GENERATION == 2:
            os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        report(gpu.driver.active_devices())
    """
    line = "torchrun --standby --standby-cuda --nproc-per-node 2"
    attempts = project.run(body, "gpu", line=line, workers=2, env=driver)
    assert attempts.reports() == [0, 0] and attempts.kill() == [1, 2]
    assert attempts.again() == [0, 0]
    assert all("CUDA_VISIBLE_DEVICES" in reason for reason in attempts.finish())


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("os.environ['CUDA_LAUNCH_BLOCKING'] = '1'", "CUDA_LAUNCH_BLOCKING"),
        ("del os.environ['CUDA_CACHE_DISABLE']", "CUDA_CACHE_DISABLE"),
        ("os.environ.update(CUDA_CACHE_DISABLE='0')", "CUDA_CACHE_DISABLE"),
    ],
)
def test_any_cuda_variable_that_changes_after_the_context_means_a_cold_start(
    project, driver, change, name
):
    project.install("gpu.py", GPU)
    body = f"""
        import gpu
        os.environ["CUDA_CACHE_DISABLE"] = "1"
        if GENERATION == 2:
            {change}
        report(gpu.driver.active_devices())
    """
    env = {**driver, "CUDA_CACHE_DISABLE": "1"}
    attempts = project.run(body, "gpu", line="torchrun --standby-cuda", env=env)
    assert attempts.kill() == [1] and attempts.again() == [0]
    assert attempts.finish() == [f"the script changes {name}, and the standby has started CUDA"]


def test_a_standby_starts_again_if_a_later_import_changes_a_cuda_variable(project, driver):
    project.install("gpu.py", GPU)
    project.install("late.py", "os.environ['CUDA_LAUNCH_BLOCKING'] = '1'")
    body = """
        import gpu
        while not os.path.exists("go"):
            time.sleep(0.005)
        import late
        report(gpu.driver.active_devices())
    """
    attempts = project.start(project.script(body), line="torchrun --standby-cuda", env=driver)
    project.await_early("gpu")
    wait_until(lambda: attempts.events("standbys_ready"))
    project.box.touch("go")
    wait_until(lambda: len(attempts.events("standbys_ready")) == 2)
    assert project.box.read("early/late") == ".."
    assert attempts.kill() == [1] and attempts.finish() == []


def test_pytorchs_own_choice_of_lazy_loading_keeps_the_context(project, driver):
    project.install("torch/__init__.py", GPU)
    body = """
        import torch
        os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")
        report(torch.driver.active_devices())
    """
    attempts = project.run(body, "torch", line="torchrun --standby-cuda", env=driver)
    assert attempts.kill() == [1] and attempts.finish() == []


def test_a_standby_leaves_a_gpu_in_exclusive_mode_to_the_worker(project, driver):
    project.install("gpu.py", GPU)
    line = "torchrun --standby-cuda --nproc-per-node 2"
    env = {**driver, "FAKE_CUDA_EXCLUSIVE": 1}
    body = "import gpu; report([gpu.EARLY, gpu.driver.active_devices()])"
    attempts = project.run(body, "gpu", line=line, workers=2, env=env)
    assert attempts.kill() == [[True, 1], [True, 0]] and attempts.finish() == []
    assert attempts.partly_warm_reasons() == [
        "its standby has no CUDA context, since its GPU is in exclusive mode"
    ]


def start_nodes(project, port, size, body, names):
    line = f"run --master 127.0.0.1:{port} --nnodes {size} --standby --python {project.python}"
    nodes = Nodes(project.box, f"{line} --elastic_timeout {FOREVER}")
    nodes.script = project.script(body)
    nodes.join(names)
    return nodes


def finish_nodes(project, nodes):
    project.box.touch("reports/finish")
    nodes.finish()


def test_a_package_that_reads_the_rank_goes_cold_only_where_that_changes(project, port):
    project.install("ranked.py", "RANK = int(os.environ['RANK'])")
    nodes = start_nodes(project, port, "2:3", "import ranked; report(ranked.RANK)", "abc")
    wait_until(lambda: all(nodes.events(name, "standbys_ready") for name in "abc"))
    project.await_early("ranked")
    wait_until(lambda: project.box.read("early/ranked") == "...")
    nodes.kill("b")
    assert [report_of(project.box, 1, rank, nodes.jobs.values())[1] for rank in (0, 1)] == [0, 1]
    finish_nodes(project, nodes)
    assert nodes.events("a", "worker_started_warm") and not nodes.events("a", "worker_started_cold")
    assert column(nodes.events("c", "worker_started_cold"), "why") == [
        "ranked reads RANK when it is imported, and that has changed"
    ]


SPARE = """
os.environ.update({"A": "4"}, B="x")
os.environ.setdefault("A", "5")
os.environ["THREADS"] = os.environ["A"]
from own import helper
if os.environ["NODE"] != "c":
    __import__("stran" + "ger")
    import heavy.__main__, heavy.test, heavy.test_all, this
if os.environ["NODE"] == "nobody":
    import unused

def main():
    import inside
    lazy = __import__("heavy.lazy").lazy
    import last
    report([helper.heavy.THREADS, helper.EARLY, helper.heavy.EARLY, lazy.EARLY, inside.EARLY])

if __name__ == "__main__":
    main()
"""


def test_a_spare_preloads_from_the_script_and_only_harmless_hints(project, port):
    note = "open(f'early/{os.environ[\"NODE\"]}.{__name__}', 'a').close() if EARLY else None\n"
    for name in ("heavy/lazy", "heavy/__main__", "stranger", "unused", "inside", "last"):
        project.install(f"{name}.py", note)
    for name in ("test", "test_all"):
        project.install(f"heavy/{name}.py", note)
    project.install("heavy/__init__.py", note + "THREADS = os.environ.get('THREADS')")
    project.module("own/__init__.py", note)
    project.module("own/helper.py", note + "import heavy")
    nodes = start_nodes(project, port, "2:2", SPARE, "abc")
    project.await_early("c.last")
    on_spare = {name[2:] for name in project.early() if name.startswith("c.")}
    assert on_spare == {"heavy", "heavy.lazy", "inside", "last"}
    (project.box.path / "early/c.last").unlink()
    nodes.kill("b")
    assert report_of(project.box, 1, 1, nodes.jobs.values())[1] == ["4", False, True, True, True]
    project.await_early("c.last")
    finish_nodes(project, nodes)
    assert nodes.events("c", "worker_started_warm") and not nodes.events("c", "worker_started_cold")


def test_a_spare_does_not_repeat_the_warnings_of_reading_the_script(project, port):
    project.install("heavy.py")
    (project.site / "warn.pth").write_text("import warnings; warnings.simplefilter('default')\n")
    nodes = start_nodes(project, port, "2:2", "import heavy; report('\\d')", "abc")
    wait_until(lambda: nodes.events("c", "standbys_ready"))
    nodes.kill("b")
    report_of(project.box, 1, 1, nodes.jobs.values())
    finish_nodes(project, nodes)
    assert nodes.events("c", "worker_started_warm")
    assert (nodes.jobs["c"].out + nodes.jobs["c"].err).count("invalid escape") == 1
