import json

from harness import ROOT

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


def test_events_keep_every_field_of_the_first_format(box):
    events = record_a_job(box)
    stored = [json.loads(line) for line in (FIXTURES / "events-v1.jsonl").read_text().splitlines()]
    shapes = {event["event"]: shape(event) for event in events}
    for old in stored:
        assert contains(shapes[old["event"]], shape(old)), old
    assert {event["version"] for event in events} == {1}
    assert "hunter2" not in json.dumps(events)


def test_the_docs_name_every_event_and_field(box):
    page = (ROOT / "docs" / "events.md").read_text()
    for event in record_a_job(box):
        nested = [key for value in event.values() if isinstance(value, dict) for key in value]
        for name in (event["event"], *event, *nested):
            assert f"`{name}`" in page
