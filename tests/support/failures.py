"""Reading "attempt_failed" events."""

from harness import read_events


def last_failure(box):
    """Of whichever job or node in the box recorded one last."""
    paths = [*box.path.rglob("events.jsonl"), *box.state.rglob("events.jsonl")]
    events = [event for path in paths for event in read_events(path, "attempt_failed")]
    return max(events, key=lambda event: event["time"])


def run_to_failure(box, *arguments, status=1, **options):
    box.run(*arguments, status=status, **options)
    return last_failure(box)


def shared_failure(nodes, status):
    """Waits for the nodes to exit with that status, the same report and the same last failure."""
    assert len({job.finish(status).report for job in nodes.jobs.values()}) == 1
    first, *others = (nodes.events(name, "attempt_failed")[-1] | {"time": 0} for name in nodes.jobs)
    assert all(other == first for other in others)
    return first


def cause_of(failure):
    return failure["cause"]["rank"], failure["cause"]["reason"]


def quoted(failure):
    return "\n".join(failure["cause"]["lines"])
