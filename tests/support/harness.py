"""Running the program, and watching it from outside."""

import fnmatch
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LONGBOAT = str(Path(os.environ.get("LONGBOAT", ROOT / "build" / "longboat")).resolve())

# Far longer than anything takes. A test that needs a grace time to be cut short sets it to FOREVER.
PATIENCE = int(os.environ.get("LONGBOAT_TEST_PATIENCE", "120"))
FOREVER = 3600

# `make test-sanitized` starts pytest with ASan's runtime preloaded, which any Python needs in order
# to load the sanitized library.
PRELOADED = os.environ.get("LD_PRELOAD", "")
ASAN_RUNTIME = {"LD_PRELOAD": PRELOADED} if "libasan" in PRELOADED else {}
IS_SANITIZED = Path(LONGBOAT).parent.name in ("asan", "tsan")

# Its prefix gets it past the 1.2 launcher's short list.
MARK = "NCCL_LONGBOAT_TEST"

PRELUDE = """\
import json, os, signal, subprocess, sys, time
from pathlib import Path

RANK = int(os.environ.get("PADDLE_TRAINER_ID") or os.environ.get("ROLE_RANK") or 0)
ATTEMPT = int(os.environ.get("LONGBOAT_RESTART_COUNT", 0))

def tell(name, value=None):
    Path(f".{name}.{os.getpid()}").write_text(json.dumps(value))
    os.replace(f".{name}.{os.getpid()}", name)

def wait_for(*names):
    while not all(os.path.exists(name) for name in names):
        time.sleep(0.005)

def ready():
    tell(f"ready.{RANK}", os.getpid())

def hang():
    while True:
        time.sleep(0.05)

"""

DUMP = 'tell(f"seen.{RANK}", {"env": dict(os.environ), "argv": sys.argv, "python": sys.executable})'


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return result


def state_of(pid):
    """The letter that ps shows, or None for a process that is gone or a zombie."""
    with suppress(OSError):
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        return None if state in "ZX" else state
    return None


def read_each(directory, name, read=Path.read_bytes):
    """A file of each process or thread in a directory of /proc, by id. Any may end meanwhile."""
    found = {}
    with suppress(OSError):
        for id_ in filter(str.isdigit, os.listdir(directory)):
            with suppress(OSError):
                found[int(id_)] = read(Path(directory, id_, name))
    return found


def children_of(pid):
    lists = read_each(f"/proc/{pid}/task", "children").values()
    return [int(child) for text in lists for child in text.split()]


def files_like(directory, pattern):
    """At any depth. Unlike rglob, it passes over a directory that is removed meanwhile."""
    paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    return [path for path in paths if path.match(pattern)]


def read_events(path, name=None):
    """Without a last line that is still being written."""
    events = [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    return [event for event in events if name in (None, event["event"])]


class Job:
    """A running launcher. Unless told otherwise, its output goes to files."""

    def __init__(self, command, directory, env, **options):
        name = uuid.uuid4().hex
        self.paths = [directory.parent / f"{name}.out", directory.parent / f"{name}.err"]
        with self.paths[0].open("wb") as out, self.paths[1].open("wb") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **options}
            options.setdefault("start_new_session", True)
            self.process = subprocess.Popen(command, cwd=directory, env=env, **options)
        self.pid = self.process.pid

    @property
    def out(self):
        return self.paths[0].read_bytes().decode(errors="replace")

    @property
    def err(self):
        return self.paths[1].read_bytes().decode(errors="replace")

    @property
    def report(self):
        """From the last report's first line to the end of standard error."""
        lines = self.err.splitlines()
        starts = [i for i, line in enumerate(lines) if line.startswith("longboat: job failed")]
        assert starts, self.err
        return "\n".join(lines[starts[-1] :])

    def send(self, number):
        self.process.send_signal(number)

    def finish(self, status=0):
        actual = self.process.wait(PATIENCE)
        assert actual == status, f"exit status {actual}\n{self.out[-3000:]}\n{self.err[-6000:]}"
        assert "Sanitizer" not in self.err and "runtime error:" not in self.err, self.err
        return self


def sanitizer_options(log_path):
    """Reports go to files, so that those of workers and of killed jobs are seen too. Python and the
    shell never free their memory, so leaks count only in the programs that `leak_checked` names."""
    leaks = f"detect_leaks=0:include_if_exists={Path(__file__).parent}/leak_checked/%b"
    log = f"log_path={log_path}"
    return {"ASAN_OPTIONS": f"{leaks}:{log}", "UBSAN_OPTIONS": log, "TSAN_OPTIONS": log}


class Sandbox:
    """A working directory with a clean environment, in which every process can be found again."""

    def __init__(self, base):
        self.path = base / "work"
        self.tmp = base / "tmp"
        self.state = base / "state" / "longboat"
        self.path.mkdir(parents=True)
        self.tmp.mkdir()
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin:/usr/sbin:/sbin",
            "HOME": str(base),
            "LANG": "C.UTF-8",
            "TMPDIR": str(self.tmp),
            "XDG_STATE_HOME": str(self.state.parent),
            # NVML is hidden, so that the tests see no GPU unless they act one out.
            "LD_LIBRARY_PATH": str(base),
            MARK: uuid.uuid4().hex,
        }
        (base / "libnvidia-ml.so.1").touch()
        if IS_SANITIZED:
            self.env.update(sanitizer_options(base / "sanitizer"))

    def sanitizer_reports(self):
        return [path.read_text() for path in self.path.parent.glob("sanitizer.*")]

    def script(self, body, name="worker.py"):
        (self.path / name).write_text(PRELUDE + textwrap.dedent(body) + "\n")
        return name

    def shell_script(self, body, name="worker.sh"):
        (self.path / name).write_text("#!/bin/sh\n" + textwrap.dedent(body) + "\n")
        (self.path / name).chmod(0o755)
        return f"./{name}"

    def start(self, line, *words, env=None, program=(LONGBOAT,), **options):
        """`line` is split at blanks, and `words` are not. A variable set to None is removed."""
        merged = {k: str(v) for k, v in {**self.env, **(env or {})}.items() if v is not None}
        command = [*program, *line.split(), *map(str, words)]
        return Job(command, self.path, merged, **options)

    def run(self, line, *words, status=0, **options):
        return self.start(line, *words, **options).finish(status)

    def refused(self, line, *words, status=2, **options):
        """The message of a launch that must fail before it has started or created anything."""
        script = self.script(DUMP)
        before = set(self.path.iterdir())
        job = self.run(line, *(words or [script]), status=status, **options)
        assert set(self.path.iterdir()) == before
        return job.err

    def seen(self):
        """What each worker of DUMP saw, in the order of their ranks."""
        paths = sorted(self.path.glob("seen.*"), key=lambda path: int(path.suffix[1:]))
        return [json.loads(path.read_text()) for path in paths]

    def variables(self, line, **options):
        for path in self.path.glob("seen.*"):
            path.unlink()
        self.run(line, self.script(DUMP), **options)
        return [worker["env"] for worker in self.seen()]

    def told(self, name):
        wait_until((self.path / name).exists)
        return json.loads((self.path / name).read_text())

    def ready(self, count):
        """Waits for that many workers to call ready(), and returns their pids."""
        return [self.told(f"ready.{rank}") for rank in range(count)]

    def touch(self, name):
        (self.path / name).touch()

    def read(self, name):
        return (self.path / name).read_text()

    def events(self, name=None):
        (path,) = [*self.path.rglob("events.jsonl"), *self.state.rglob("events.jsonl")]
        return read_events(path, name)

    def processes(self):
        mark = f"{MARK}={self.env[MARK]}".encode()
        environments = read_each("/proc", "environ")
        return [pid for pid, text in environments.items() if mark in text and state_of(pid)]

    def await_silence(self):
        wait_until(lambda: not self.processes())

    def kill_all(self):
        found = self.processes()
        for pid in found:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return found


def column(workers, name):
    return [worker.get(name) for worker in workers]


def counted_files(directory):
    """Paddle's tests count the plain files in the log directory, except for these."""
    names = [path.name for path in directory.iterdir() if path.is_file()]
    skipped = ["*gpu.log", "envlog*", "backup_env*"]
    return [name for name in names if not any(fnmatch.fnmatch(name, skip) for skip in skipped)]
