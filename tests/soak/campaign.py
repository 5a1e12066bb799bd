"""Runs seeded schedules of faults against real training: docs/internals/fault-campaign.md."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from itertools import count
from pathlib import Path

import checks
import schedule
import summary
from harness import ROOT
from state_trial import StateTestbed, StateTrial
from testbed import Testbed
from trial import Trial

# Whatever a schedule starts or mounts ends with it, and it with the campaign.
ENCLOSURE = "setpriv --pdeathsig KILL unshare --mount --pid --fork --kill-child --mount-proc"
# A job that may not restart must not be taken for silent or hung merely on a busy machine.
CAUTION = 3
ETCD_ELECTION = 1


def parse_options():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1, help="default: 1")
    add("--faults", type=int, default=1000, help="go on until so many have hit; default: 1000")
    add("--only", type=int, metavar="N", help="run only the schedule with this number")
    workloads = [*schedule.WORKLOADS, "state", *schedule.STATE_WORKLOADS]
    add("--workload", choices=workloads, help="for every schedule; `state` takes the four in turn")
    add("--standby", action="store_true", help="jobs with a State use standbys, and are not forked")
    add("--meeting", choices=schedule.MEETINGS, help="for every schedule")
    add("--kind", choices=schedule.KINDS, action="append", help="only this kind; may be repeated")
    add("--fragile", action="store_true", help="only the schedules of jobs that may not restart")
    add("--timeout", type=float, default=1, metavar="S", help="the node time-out; default: 1")
    add("--parallel", type=int, default=3, metavar="N", help="schedules at once; default: 3")
    add("--logs", type=Path, default=ROOT / "build/soak", help="default: build/soak")
    add("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.standby and not has_state(options):
        parser.error("--standby needs a --workload with a State")
    if options.fragile and has_state(options):
        parser.error("the jobs with a State always restart, so none is --fragile")
    return options


def has_state(options):
    return (options.workload or "").startswith("state")


def draw(options, number, most_faults):
    kinds = options.kind or schedule.KINDS
    choices = options.seed, number, most_faults, options.workload, options.meeting, kinds
    if has_state(options):
        return schedule.draw_with_state(*choices, options.standby)
    return schedule.draw(*choices)


def dir_of(options, number):
    return options.logs.resolve() / f"{'state.' * has_state(options)}{options.seed}.{number}"


def run_inside(options):
    directory = dir_of(options, options.only)
    job, faults = draw(options, options.only, options.faults)
    timeout = options.timeout * (1 if job.restarts else CAUTION)
    timeout += ETCD_ELECTION * job.has_etcd
    if job.has_state:
        trial = StateTrial(StateTestbed(directory, job, node_timeout=timeout))
    else:
        trial = Trial(Testbed(directory, job, node_timeout=timeout, hang_timeout=1.5 * timeout))
    try:
        trial.run(faults)
    finally:
        trial.bed.close()
    series = trial.footprints.values()
    outcome = {
        "faults": trial.results,
        "problems": trial.problems,
        "growth": {
            unit: max((checks.growth(samples, unit) for samples in series), default=0)
            for unit in checks.MOST_GROWTH
        },
        "longest_series": max(map(len, series), default=0),
        "losses": trial.losses if job.has_state else [],
    }
    (directory / "outcome.json").write_text(json.dumps(outcome))


def options_to_repeat(options, number, faults):
    words = ["--seed", options.seed, "--only", number, "--faults", faults]
    for name in ("workload", "meeting"):
        words += [f"--{name}", getattr(options, name)] if getattr(options, name) else []
    words += [word for kind in options.kind or [] for word in ("--kind", kind)]
    words += ["--standby"] * options.standby
    return [*map(str, words), "--timeout", f"{options.timeout:g}"]


def run_schedule(options, number, job, faults):
    directory, began = dir_of(options, number), time.monotonic()
    words = options_to_repeat(options, number, len(faults))
    shutil.rmtree(directory, ignore_errors=True)
    command = [sys.executable, Path(__file__).parent, "--inside", "--logs", options.logs, *words]
    ended = subprocess.run([*ENCLOSURE.split(), *command], stderr=subprocess.PIPE, text=True)
    if ended.returncode == 0:
        outcome = json.loads((directory / "outcome.json").read_text())
    else:
        outcome = {"faults": [], "problems": [f"the campaign itself failed:\n{ended.stderr}"]}
    took = time.monotonic() - began
    lines = [f"schedule {number} ({job}): {summary.hits([outcome])} faults in {took:.0f} s"]
    if outcome["problems"]:
        lines += [f"  FAILED: {problem}" for problem in outcome["problems"][:5]]
        lines.append(f"  seed {options.seed}; logs in {directory}; to repeat it:")
        lines.append(f'  make soak SOAK_OPTIONS="{shlex.join(words)}"')
    else:
        shutil.rmtree(directory)
    print("\n".join(lines), flush=True)
    return outcome


def run_campaign(options):
    """Makes up for faults that missed, but not for those of a schedule that failed."""
    outcomes, running, left = [], {}, options.faults
    numbers, barren = count(1, 2) if options.fragile else count(), 0
    with ThreadPoolExecutor(options.parallel) as pool:
        while running or (left > 0 and barren < schedule.VARIETY):
            if left > 0 and barren < schedule.VARIETY and len(running) < options.parallel:
                job, faults = draw(options, number := next(numbers), left)
                barren = 0 if faults else barren + 1
                if faults:
                    running[pool.submit(run_schedule, options, number, job, faults)] = len(faults)
                    left -= len(faults)
                continue
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                outcomes.append(future.result())
                planned = running.pop(future)
                left += 0 if outcomes[-1]["problems"] else planned - summary.hits(outcomes[-1:])
    return outcomes


def main():
    options = parse_options()
    if os.geteuid():
        sys.exit("the campaign needs root, for its namespaces")
    if options.inside:
        return run_inside(options)
    has_failed = run_and_describe(options)
    if options.only is None and not (options.workload or options.kind or options.fragile):
        options.workload = "state"
        has_failed |= run_and_describe(options)
    return has_failed


def run_and_describe(options):
    if options.only is None:
        outcomes = run_campaign(options)
    else:
        outcomes = [
            run_schedule(options, options.only, *draw(options, options.only, options.faults))
        ]
    if not outcomes:
        sys.exit("no fault of those kinds suits those jobs")
    print(summary.describe(outcomes))
    return any(outcome["problems"] for outcome in outcomes)
