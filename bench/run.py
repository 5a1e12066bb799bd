"""Runs Longboat's benchmarks. Every ratio is to a peer measured in the same run."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import exec_start
import launch
import parameter_server
import recovery
import store
import training_state


def main() -> None:
    suites = [*launch.SUITES, exec_start.exec_start, store.store, *recovery.SUITES]
    suites += [*training_state.SUITES, *parameter_server.SUITES]
    choices = {**{suite.__name__: [suite] for suite in suites}, "recovery": recovery.SUITES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=list(choices))
    parser.add_argument("--framework", choices=list(recovery.TITLES), help="for recovery alone")
    parser.add_argument("--repeats", type=int, help="for recovery and state: kills for a figure")
    parser.add_argument("--transformer", action="store_true", help="recover 25M parameters")
    parser.add_argument("--gpu", action="store_true", help="recover on a GPU, with NCCL")
    parser.add_argument("--state-mib", type=int, nargs="+", metavar="MIB", help="sizes of state")
    keepers = ["Longboat", *training_state.INTERVALS]
    parser.add_argument("--state-with", nargs="+", choices=keepers, help="only these")
    options = parser.parse_args()
    if min(options.state_mib or [1]) < 1:
        parser.error("--state-mib must be at least 1")
    training_state.CHOSEN.sizes = options.state_mib
    training_state.CHOSEN.keepers = options.state_with
    training_state.CHOSEN.repeats = options.repeats
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be at least 1")
    recovery.CHOSEN.repeats = options.repeats
    recovery.CHOSEN.model = "transformer" if options.transformer else "small"
    recovery.CHOSEN.device = "cuda" if options.gpu else "cpu"
    if options.transformer or options.gpu:
        if options.framework == "paddle":
            parser.error("--transformer and --gpu are for PyTorch")
        options.framework = "torch"
    if options.framework:
        recovery.CHOSEN.frameworks = [options.framework]
    chosen = [suite for name in options.only for suite in choices[name]] if options.only else suites
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in lines if "model name" in line), "CPU")
    print(f"{len(os.sched_getaffinity(0))} cores of {model}, Linux {os.uname().release}")
    for suite in chosen:
        suite()


if __name__ == "__main__":
    main()
