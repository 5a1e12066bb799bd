"""The training state in `status`, the metrics and the report, and the warning for scripts without
one."""

import re

import pytest
from fleets import PACKAGE
from harness import ROOT, column, wait_until
from test_metrics import scrape_until
from watching import await_status, cluster, status

# It saves step 10, and fails after 24 with 20 in memory. The next attempt waits after 33.
FAILS_ONCE = """
import longboat, numpy as np

state = longboat.State("saves", every=10, weights=np.zeros(1000))
while state.step < (33 if ATTEMPT else 24):
    state.weights += 1
    state.commit()
    if state.step == 10:
        state.save()
tell(f"made.{ATTEMPT}.{RANK}")
if ATTEMPT == 0:
    wait_for("fail")
    sys.exit(3) if RANK == 0 else hang()
wait_for("finish")
state.close()
"""


def steps_of(seen):
    state = seen["training_state"] or {}
    return [state.get(name) for name in ("step", "memory_step", "disk_step")]


def figures(box, job):
    page = box.run("report -o -", job).out
    return dict(re.findall(r"<dt>(.*?)</dt><dd><b>(.*?)</b>", page)), page


def assert_documented(page, names):
    text = (ROOT / "docs/reference" / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_a_failures_cost_is_shown_during_the_job_and_after_it(box):
    line = "torchrun --nproc-per-node 2 --max-restarts 1 --metrics-port 0"
    job = box.start(line, box.script(FAILS_ONCE), env=PACKAGE)
    box.told("made.0.0")
    await_status(box, job.pid, lambda seen: steps_of(seen) == [24, 20, 10])
    box.touch("fail")
    seen = await_status(box, job.pid, lambda seen: steps_of(seen) == [33, 30, 10])
    assert (seen["step"], seen["lost_steps"]) == (33, 4) and 0 < seen["training_share"] < 1
    (restart,) = seen["restarts"]
    assert (restart["lost_steps"], restart["recovery_until"]) == (4, "restore")
    assert seen["training_state"]["memory_bytes"] >= 2 * 8000
    assert_documented("json.md", [*seen, *restart, *seen["training_state"]])
    text = " ".join(box.run("status", job.pid).out.split())
    assert re.search(r"step 30 in memory \(.*\), step 10 on disk in \S*saves", text)
    assert "% of the time went into new steps; 4 steps were lost" in text and "STEPS LOST" in text

    samples = scrape_until(job, "lost_steps_total", 4)
    assert [samples[f"{name}_step"] for name in ("committed", "memory", "disk")] == [33, 30, 10]
    assert samples['generation_lost_steps{generation="0"}'] == 4
    assert samples['lost_seconds{to="lost_steps"}'] > 0 and 0 < samples["training_ratio"] < 1
    shown, _ = figures(box, job.pid)
    assert (shown["Last step in memory"], shown["Last step on disk"]) == ("30", "10")

    box.touch("finish")
    assert "gone back" not in job.finish().err
    seen = status(box, seen["name"])
    assert (seen["step"], seen["lost_steps"], seen["training_state"]["disk_step"]) == (33, 4, 33)
    shown, page = figures(box, seen["name"])
    assert (shown["Steps lost"], shown["Last step on disk"]) == ("4", "33")
    assert "Spent on new steps" in shown and "step 24 &middot; 4 steps lost" in page
    events = [event for event in box.events() if event["event"].startswith("state_")]
    assert_documented("events.md", [name for event in events for name in (event["event"], *event)])


def test_a_step_counts_once_all_nodes_have_made_it(box, port):
    script = """
        import longboat, numpy as np
        state = longboat.State("saves", every=10, weights=np.zeros(10))
        while state.step < 13 + 4 * RANK:
            state.commit()
        ready()
        wait_for("fail")
        sys.exit(3) if RANK == 0 else hang()
    """
    nodes = cluster(box, port, 2, "--nproc_per_node 1 --max_restart 0", script)
    first, _ = nodes.join("ab", env=PACKAGE)
    box.ready(2)
    seen = await_status(box, "log", lambda seen: steps_of(seen) == [13, 10, None])
    assert [node["training_state"]["step"] for node in seen["nodes"]] == [13, 17]
    box.touch("fail")
    nodes.finish(3)
    seen = status(box, "log")
    disk_step = seen["training_state"]["disk_step"]
    assert (seen["step"], disk_step, seen["lost_steps"]) == (13, 10, 3), first.err


def test_a_failed_save_is_shown_until_one_succeeds(box):
    script = """
        import longboat, pytest
        state = longboat.State("saves", best=1)
        state.commit()
        os.mkdir("saves/manifest.json")
        pytest.raises(longboat.StateError, state.save)
        ready()
        wait_for("again")
        os.rmdir("saves/manifest.json")
        state.save()
        wait_for("finish")
    """
    job = box.start("torchrun", box.script(script), env=PACKAGE)
    box.ready(1)
    assert "manifest.json" in status(box, job.pid)["training_state"]["save_error"]
    box.touch("again")
    seen = await_status(box, job.pid, lambda seen: steps_of(seen)[2] == 1)
    assert seen["training_state"]["save_error"] is None
    box.touch("finish")
    job.finish()


def test_a_script_that_goes_far_back_is_warned_once_for_each_restart(box):
    script = """
        from longboat import heartbeat
        for step in range(*[(1, 501), (200, 901), (1, 50)][ATTEMPT]):
            heartbeat(step)
        if ATTEMPT < 2:
            tell(f"done.{ATTEMPT}.{RANK}")
            wait_for(f"done.{ATTEMPT}.0", f"done.{ATTEMPT}.1")
            sys.exit(3)
        wait_for("finish")
    """
    job = box.start("torchrun --nproc-per-node 2 --max-restarts 2", box.script(script), env=PACKAGE)
    wait_until(lambda: "had reached step 900, and has gone back to step 1 " in job.err)
    box.touch("finish")
    assert job.finish().err.count("longboat.State") == 2
    events = box.events("steps_went_back")
    assert column(events, "from_step") == [500, 900] and column(events, "to_step") == [200, 1]
    assert_documented("events.md", ["steps_went_back", *events[0]])
    assert status(box, box.events("job_started")[0]["name"])["training_state"] is None


@pytest.mark.parametrize(
    "loop",
    [
        "for step in range(500): heartbeat()",
        "for step in range(800): heartbeat(step % 500)",
        "for step in [0, *range(495 * ATTEMPT, 500 + 20 * ATTEMPT)]: heartbeat(step)",
        "state = longboat.State('saves', best=1)\nfor step in range(500): heartbeat(step)",
    ],
    ids=["unnumbered", "by epoch", "resumed", "with a State"],
)
def test_there_is_no_false_alarm(box, loop):
    script = f"import longboat\nfrom longboat import heartbeat\n{loop}\nsys.exit(1 - ATTEMPT)"
    box.run("torchrun --max-restarts 1", box.script(script), env=PACKAGE)
    assert len(box.events("attempt_ended")) == 2 and box.events("steps_went_back") == []
