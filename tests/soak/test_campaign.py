"""A short run of the campaign. Time-outs are long, so most of its faults wait for none."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from fleets import LIBRARY
from harness import LONGBOAT

QUICK = " ".join(
    f"--kind '{kind}'"
    for kind in (
        *(f"kill {name}" for name in ("trainer", "server", "launcher", "supervisor", "host")),
        *("kill coordinator", "reset connections", "fill checkpoint disk", "fill log disk"),
    )
)


def soak(logs, options, status=0, **env):
    command = [sys.executable, Path(__file__).parent, "--logs", logs, *shlex.split(options)]
    ended = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended.stdout


@pytest.mark.parametrize(
    ("faults", "options"),
    [
        (12, f"--workload sync --meeting hosted {QUICK}"),
        (8, f"--workload async --meeting etcd {QUICK}"),
        (1, "--workload async --meeting alone --kind 'cut off host' --timeout 3"),
        (6, "--workload resuming --kind 'crash trainer' --kind 'kill server'"),
        (1, "--workload sync --meeting hosted --kind 'cut off server 0'"),
        (1, "--workload torch --meeting hosted --kind 'kill trainer'"),
        (1, "--workload paddle --meeting alone --kind 'kill host'"),
        (1, "--only 1 --kind 'kill server'"),
        (6, "--workload state-torch --meeting alone --timeout 3"),
    ],
    ids=[
        "sync",
        "async",
        "partition",
        "resuming",
        "cut off server 0",
        "torch",
        "paddle",
        "no restarts",
        "state",
    ],
)
def test_a_short_run(tmp_path, faults, options):
    said = soak(tmp_path, f"--seed 4 --faults {faults} --timeout 10 {options}")
    assert said.splitlines()[-1].startswith(f"{faults} faults hit")
    assert faults < 12 or int(re.search(r"over up to (\d+) recoveries", said)[1]) >= 4
    assert not list(tmp_path.iterdir())


def test_a_failed_schedule_keeps_its_logs_and_says_how_to_repeat_it(tmp_path):
    untidy = tmp_path / "longboat"
    untidy.write_text(f'#!/bin/sh\n[ $1 = run ] && touch "$TMPDIR/litter"\nexec {LONGBOAT} "$@"\n')
    untidy.chmod(0o755)
    options = "--seed 4 --only 0 --faults 1 --kind 'kill trainer' --timeout 10"
    said = soak(tmp_path, options, 1, LONGBOAT=str(untidy), LONGBOAT_LIBRARY=LIBRARY)
    assert "litter is left" in said and f'make soak SOAK_OPTIONS="{options}"' in said
    assert list(tmp_path.glob("4.0/work/n1/log/workerlog.0"))
