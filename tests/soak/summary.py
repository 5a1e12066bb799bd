"""The table that ends a campaign."""

from collections import Counter

import checks
import schedule

OUTCOMES = ["trained on", "server restarted", "restarted", "failed, named", "WRONG", "missed"]


def faults_of(outcomes):
    return [fault for outcome in outcomes for fault in outcome["faults"]]


def hits(outcomes):
    return sum(fault["outcome"] != "missed" for fault in faults_of(outcomes))


def row(name, cells):
    return f"{name:22}" + "".join(f"{c:>{len(title) + 2}}" for c, title in zip(cells, OUTCOMES))


def count_row(name, faults):
    counts = Counter(fault["outcome"] for fault in faults)
    return row(name, [counts[outcome] for outcome in OUTCOMES])


def describe_losses(losses):
    for lost in ("worker", "node"):
        costs = Counter(max(0, x["made"] - x["resumed"]) for x in losses if x["lost"] == lost)
        if costs:
            counts = ", ".join(f"{steps} in {n} restarts" for steps, n in sorted(costs.items()))
            yield f"Steps that a lost {lost} cost: {counts}."


def describe(outcomes):
    faults = faults_of(outcomes)
    lines = ["", row("", OUTCOMES)]
    moments = {**schedule.MOMENTS, **schedule.STATE_MOMENTS}
    for column, names in (("kind", schedule.KINDS), ("moment", moments)):
        for name in names:
            if some := [fault for fault in faults if fault[column] == name]:
                lines.append(count_row(name if column == "kind" else f"while {name}", some))
        lines.append("")
    lines += [count_row("all", faults), ""]
    if measured := [outcome for outcome in outcomes if "growth" in outcome]:
        most = {unit: max(o["growth"][unit] for o in measured) for unit in checks.MOST_GROWTH}
        growth = " and ".join(f"{max(value, 0)} {unit}" for unit, value in most.items())
        longest = max(outcome["longest_series"] for outcome in measured)
        lines.append(f"Launchers grew by {growth} at most, over up to {longest} recoveries.")
    lines += describe_losses([loss for o in outcomes for loss in o.get("losses", [])])
    failed = sum(bool(outcome["problems"]) for outcome in outcomes)
    lines.append(f"{hits(outcomes)} faults hit in {len(outcomes)} schedules; {failed} failed.")
    return "\n".join(lines)
