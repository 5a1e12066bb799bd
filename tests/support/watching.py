"""What the tests of the commands that watch a job share."""

import json
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import FOREVER, LONGBOAT, wait_until
from nodes import Nodes

TOKEN = {"LONGBOAT_TOKEN": "correct-horse-battery-staple"}
NO_TOKEN = {"LONGBOAT_NO_TOKEN": 1}
NOBODY = 65534

# For a program whose memory is measured: AddressSanitizer would hold on to what it frees.
LEAN = {"ASAN_OPTIONS": "quarantine_size_mb=0"}

# It says who it is, and runs until `finish` exists or it is asked to fail.
TALKER = """
GENERATION = int(os.environ["LONGBOAT_GENERATION"])
print(f"hello {GENERATION}.{RANK}", flush=True)
tell(f"run.{GENERATION}.{os.getpid()}", {**os.environ, "pid": os.getpid()})
ready()
while not os.path.exists("finish"):
    if os.path.exists(f"fail.{GENERATION}.{RANK}"):
        raise ValueError("bad \\x9b2J batch")
    time.sleep(0.005)
print(f"bye {GENERATION}.{RANK}")
"""


def stacks(box):
    return json.loads(box.run("stacks --json").out)


def status(box, *words, **options):
    return json.loads(box.run("status --json", *words, **options).out)


def await_status(box, name, condition, **options):
    return wait_until(lambda: condition(seen := status(box, name, **options)) and seen)


def memory_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon:"))


def cluster(box, port, size, flags="", script=TALKER):
    line = f"run --master 127.0.0.1:{port} --nnodes {size} --node-timeout {FOREVER}"
    return Nodes(box, f"{line} --elastic_timeout {FOREVER} {flags}", script)


def far_away(box):
    """The environment of a machine that shares no directory with the job."""
    return {"XDG_STATE_HOME": box.path / "elsewhere", "TMPDIR": box.path / "elsewhere"}


@contextmanager
def another_user(box):
    """Yields options for box.run(). The job's log directory is open to all, as most are."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, 0o755)
        program = shutil.copy(LONGBOAT, directory)
        env = {"HOME": "/nonexistent", "XDG_STATE_HOME": None, "LD_LIBRARY_PATH": None}
        yield (
            Path(directory),
            {"program": [program], "user": NOBODY, "extra_groups": [], "env": env},
        )
