"""What must hold of a job, whatever was done to it. Each check yields what it finds wrong."""

import json
import re
import subprocess
from collections import Counter

import procfs
from fleets import embedded
from harness import LONGBOAT
from jobs import model, step_files, tables

from longboat import FleetError

# A launcher may come to have a connection to each member of etcd, and a heap for each thread.
MOST_GROWTH = {"descriptors": 2, "KiB": 1024}


def of_kinds(journal, *kinds):
    return [record for record in journal if record["what"] in kinds]


def without_thawed(journal):
    """A paused machine's workers may take a last step when it wakes, before they can be killed."""
    frozen = set()
    for record in journal:
        frozen.update(record["pids"] if record["what"] == "frozen" else [])
        if "attempt" in record and record["pid"] not in frozen:
            yield record | {"rivals": sorted(set(record.get("rivals", [])) - frozen)}


def exact_weights(states):
    """Wherever a digest is promised, it is that of an undisturbed run of as many steps."""
    states = [state for state in states if "digest" in state]
    right = model.undisturbed_digests(max((max(s["progress"]) for s in states), default=0))
    for state in states:
        if len(state["progress"]) > 1:
            yield f"the tables are from different steps: {state}"
        elif state["digest"] != right[state["progress"][0]]:
            yield f"the weights are not those of an undisturbed run: {state}"


def nothing_saved_is_lost(states):
    acknowledged = None
    for state in states:
        if acknowledged and any(map(int.__lt__, state["progress"], acknowledged["progress"])):
            yield f"{state} is behind the acknowledged save {acknowledged}"
        if state["what"] == "saved":
            acknowledged = state


def one_generation_at_a_time(records, numbers_must_rise):
    latest, over = None, set()
    for record in records:
        if record["rivals"]:
            yield f"trainers of another generation were still running: {record}"
        if record["attempt"] in over:
            yield f"{record} came after {latest['attempt']} had begun"
        elif latest and record["attempt"] != latest["attempt"]:
            over.add(latest["attempt"])
            if numbers_must_rise and record["generation"] <= latest["generation"]:
                yield f"{record['attempt']} followed {latest['attempt']}"
        latest = latest if record["attempt"] in over else record


def ranks_are_dealt_once(records):
    seats = Counter((record["attempt"], record["rank"]) for record in of_kinds(records, "began"))
    for (attempt, rank), count in seats.items():
        if count > 1:
            yield f"rank {rank} of {attempt} was started {count} times"


def pushes_count_once(records, generations_with_a_server_restart):
    """Only a server that says that it restarted may lack pushes, and only unsaved ones."""
    for record in of_kinds(records, "differs"):
        rows = list(zip(record["saved"], record["found"], record["pushed"]))
        if any(found > pushed for _, found, pushed in rows):
            yield f"a push was applied twice: {record}"
        elif any(found < saved for saved, found, _ in rows):
            yield f"a saved push was lost: {record}"
        elif record["generation"] not in generations_with_a_server_restart:
            yield f"pushes were lost without a word: {record}"


def all_ranks_finished(records, loaded):
    last = [record for record in records if record["attempt"] == records[-1]["attempt"]]
    finished = of_kinds(last, "finished")
    if {record["rank"] for record in finished} != set(range(last[0]["world"])):
        yield f"the job succeeded, though not all ranks of {last[0]['attempt']} had finished"
    for record in finished:
        if record["progress"] != loaded["progress"]:
            yield f"the checkpoint {loaded} is not the result {record}"


def cause_is_named(name, status, said, blow):
    if status not in blow.statuses:
        yield f"{name} exited with {status}, and not with one of {blow.statuses}"
    if not re.search(blow.words, said):
        yield f"{name} did not name the cause, /{blow.words}/, but said:\n{said[-1500:]}"


def death_is_reported(records, attempt):
    """Each record has one launcher's failures."""
    if not any(failure["attempt"] == attempt for record in records for failure in record):
        yield f"a trainer was killed, and no launcher reports that attempt {attempt} failed"


def killed_worker_is_blamed(failures, killed):
    """Of the attempt that it was in. A busy machine may have hung it first."""
    for failure in failures:
        if not failure.get("hang") and failure["cause"]["pid"] != killed:
            yield f"pid {killed} was killed, and the report blames {failure['cause']}"


def load_checkpoint(directory, workload):
    """As a state of the journal, or else with an `error`."""
    if workload not in tables.OPT_INFO:
        try:
            step, weights = step_files.load(directory / "checkpoints")
        except ValueError as error:
            return {"error": str(error)}
        return {"what": "loaded", "progress": [step], "digest": model.digest(weights)}
    command = [LONGBOAT, "checkpoint", "verify", directory / tables.CHECKPOINT]
    verified = subprocess.run(command, capture_output=True, text=True)
    if verified.returncode:
        return {"error": verified.stderr}
    try:
        with embedded(directory, *tables.TABLES) as fleet:
            fleet.load_model(tables.CHECKPOINT)
            if workload != "async":
                return {"what": "loaded", **tables.exact_state(fleet)}
            return {"what": "loaded", "progress": tables.pull_counts(fleet).tolist()}
    except FleetError as error:
        return {"error": str(error)}


def no_remains_of_saves(checkpoint):
    """A save that succeeds clears away what failed ones have left."""
    manifests = list(checkpoint.glob("manifest*.json"))
    parts = [
        part
        for manifest in manifests
        for table in json.loads(manifest.read_text())["tables"]
        for part in table["parts"]
    ]
    files = [file for part in parts for file in part["files"]]
    files += [
        file for path in manifests for file in json.loads(path.read_text()).get("handovers", [])
    ]
    needed = {checkpoint / file["name"] for file in files}
    needed |= {checkpoint / ".longboat-claim", *manifests, *(path.parent for path in needed)}
    for path in sorted(set(checkpoint.rglob("*")) - needed):
        yield f"a save left {path}"


def nothing_is_left(processes, networks, temporary_dirs):
    """`networks` gives a process in each host's network, by the host's name."""
    for pid in processes:
        yield f"process {pid} is left: {procfs.command_of(pid)}"
    for name, pid in networks.items():
        for port in procfs.held_ports(pid):
            yield f"port {port} of {name} is still held"
    for directory in temporary_dirs:
        for path in directory.iterdir():
            if not path.name.startswith("torchinductor_"):  # PyTorch's cache
                yield f"{path} is left"


def measure(pids):
    return {
        "descriptors": sum(map(procfs.count_descriptors, pids)),
        "KiB": sum(map(procfs.private_kib, pids)),
    }


def growth(samples, unit):
    """From the first third's highest to the last third's lowest, whatever peaks pass."""
    values, third = [sample[unit] for sample in samples], max(len(samples) // 3, 2)
    return min(values[-third:]) - max(values[:third])


def nothing_grew(footprints):
    """Each series is of one launcher in one role, whenever the job had recovered."""
    for name, samples in footprints.items():
        for unit, most in MOST_GROWTH.items():
            if growth(samples, unit) > most:
                yield f"{name} grew, in {unit}: {[sample[unit] for sample in samples]}"
