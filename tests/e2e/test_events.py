import json

import pytest
from harness import ROOT
from nodes import Nodes

FIXTURES = ROOT / "tests" / "fixtures"


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return "number" if isinstance(value, (int, float)) else type(value).__name__


def contains(new, old):
    if isinstance(old, dict):
        return all(key in new and contains(new[key], old[key]) for key in old)
    return new == old


def record_a_job(box):
    script = box.script("""
        if ATTEMPT == 0:
            raise ValueError("boom") if RANK else hang()
        if RANK == 0:
            os.kill(os.getppid(), signal.SIGTERM)
        hang()
    """)
    box.run("run --nproc_per_node 2 --max_restart 1", script, "--token=hunter2", status=143)
    return box.events()


def record_a_job_on_two_nodes(box, port):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 1:2 --max_restart 1")
    nodes.join("ab")
    nodes.generation(0, 2)
    box.touch("fail.0.1")
    nodes.generation(1, 2)
    nodes.kill("b")
    nodes.generation(2, 1)
    nodes.finish()
    return nodes.events("a")


@pytest.fixture(params=["events-v1.jsonl", "events-v1-nodes.jsonl"])
def stored_and_fresh(request, box, port):
    lines = (FIXTURES / request.param).read_text().splitlines()
    fresh = record_a_job_on_two_nodes(box, port) if "nodes" in request.param else record_a_job(box)
    return [json.loads(line) for line in lines], fresh


def test_events_keep_every_field_of_the_first_format_and_the_docs_name_all(stored_and_fresh):
    stored, events = stored_and_fresh
    shapes = {event["event"]: shape(event) for event in events}
    for old in stored:
        assert contains(shapes[old["event"]], shape(old)), old
    assert {event["version"] for event in events} == {1}
    assert "hunter2" not in json.dumps(events)

    page = (ROOT / "docs/reference/events.md").read_text()
    for event in events:
        nested = [key for value in event.values() if isinstance(value, dict) for key in value]
        for name in (event["event"], *event, *nested):
            assert f"`{name}`" in page
