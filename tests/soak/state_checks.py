"""What must hold of a job with a State. Each check yields what it finds wrong."""

import subprocess
from collections import defaultdict

from checks import of_kinds
from harness import LONGBOAT

MOST_LOST = {"worker": 1, "node": 2}


def equal_weights(journal, undisturbed):
    """Of every rank, after every step."""
    right = {(r["rank"], r["step"]): r["digest"] for r in of_kinds(undisturbed, "stepped")}
    for record in of_kinds(journal, "stepped"):
        if record["digest"] != right.get((record["rank"], record["step"])):
            yield f"the weights are not those of an undisturbed run: {record}"
            return


def losses(journal):
    """For each start that came to a step: what had been lost since the one before, the last step
    that all ranks had made, and the step from which it went on."""
    began, resumed, steps, worlds = {}, {}, defaultdict(dict), {}
    nodes_lost_at, previous = [], None
    for place, record in enumerate(journal):
        attempt = record.get("attempt")
        if record["what"] == "fault" and record["kind"] != "kill trainer":
            nodes_lost_at.append(place)
        elif record["what"] == "began":
            began.setdefault(attempt, place)
            worlds[attempt] = record["world"]
        elif record["what"] == "stepped":
            steps[attempt][record["rank"]] = record["step"]
            if attempt in resumed:
                continue
            resumed[attempt] = record["step"] - 1
            if previous is not None:
                made = min(
                    steps[previous].get(n, resumed[previous]) for n in range(worlds[previous])
                )
                lost = "node" if any(at > began[previous] for at in nodes_lost_at) else "worker"
                yield {"lost": lost, "made": made, "resumed": resumed[attempt], "attempt": attempt}
            previous = attempt


def little_is_lost(journal):
    for loss in losses(journal):
        if loss["made"] - loss["resumed"] > MOST_LOST[loss["lost"]]:
            yield f"a lost {loss['lost']} cost {loss['made'] - loss['resumed']} steps: {loss}"


def result_is_saved(directory, saves, step):
    """`saves` are the launchers' events."""
    if step not in [save["step"] for save in saves]:
        yield f"no launcher has saved the last step, {step}"
    command = [LONGBOAT, "checkpoint", "verify", directory]
    verified = subprocess.run(command, capture_output=True, text=True)
    if verified.returncode:
        yield f"the checkpoint does not verify: {verified.stderr}"
