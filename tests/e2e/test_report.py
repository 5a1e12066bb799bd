import os
import resource
import signal

import pytest
from browser import Browser
from fake_jobs import FakeJob, eventful_job, long_job_with_failures
from harness import ROOT, wait_until
from nodes import Nodes

# Each would run, or fetch a file, if it were taken for HTML.
HOSTILE = "\"'></title></style></pre><script>ran=1</script><img src=x onerror=ran=1>&amp;"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = Browser(tmp_path_factory.mktemp("browser"))
    yield chromium
    chromium.close()


@pytest.fixture
def show(box, browser):
    def open_report(*job, **view):
        box.run("report", *job, env={"TZ": "UTC"})
        browser.open(box.path / "report.html", **view)
        assert browser.requests() == [(box.path / "report.html").as_uri()]
        assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
        links = browser.each("a", "document.querySelectorAll(it.getAttribute('href')).length")
        assert set(links) <= {1}
        return browser

    return open_report


def headline(page):
    return page.texts(".figures b")


def time_ranges(page, selector, seconds):
    """Where each begins and ends, in the job's seconds."""
    (track,) = page.boxes(".job .track")
    scale = seconds / track["width"]
    return [
        [(box[side] - track["left"]) * scale for side in ("left", "right")]
        for box in page.boxes(selector)
    ]


def test_the_page_shows_what_happened_where_it_happened(box, show):
    page = show(eventful_job().write(box.path / "log"))
    assert headline(page) == ["Succeeded", "16 min 40 s", "89.0%", "3", "6 s"]
    assert page.texts("#time .number")[::2] == ["14 min 50 s", "15 s", "30 s", "1 min", "5 s"]
    assert page.texts(".lane small") == ["node 0", "node 1, lost", "node 2", "spare, then node 1"]
    assert page.texts(".notice") == []
    assert page.texts("#changes .words") == ["gpu-001 was lost"]
    assert page.texts(".failure b") == [
        "rank 1 exited with status 1: ValueError: bad batch",
        "no progress for 60 s: rank 2 is in load_batch",
    ]
    assert 'File "train.py", line 27' in page.texts(".failure pre")[0]

    bars = {3: [5, 200, 201, 500, 501, 750], 5: [750, 1000]}
    for row, times in bars.items():
        found = time_ranges(page, f".lane:nth-child({row}) .bar", 1000)
        assert [time for bar in found for time in bar] == pytest.approx(times, abs=2)
    for mark, time in [("3) .failed", 200), ("4) .hung", 500), ("3) .lost", 750)]:
        (found,) = time_ranges(page, f".lane:nth-child({mark}", 1000)
        assert sum(found) / 2 == pytest.approx(time, abs=2)

    page.click(".lane .hung")
    assert page.texts(":target b") == ["no progress for 60 s: rank 2 is in load_batch"]
    width = page.boxes(".chart")[0]["width"]
    page.click("[for=zoom-1]")
    assert page.boxes(".chart")[0]["width"] == pytest.approx(8 * width)
    page.click(".lane .lost")  # which scrolls to it, with the lanes' names staying in sight
    assert page.texts(":target td")[0] == "2"
    assert 0 < page.boxes(".lane .label")[0]["left"] < 100


def brightness(colour):
    return sum(map(float, colour.partition("(")[2].rstrip(")").split(",")[:3])) / 3


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_readable_on_a_narrow_screen(box, show, scheme):
    page = show(eventful_job().write(box.path / "log"), width=340, scheme=scheme)
    (background,) = map(brightness, page.each("body", "getComputedStyle(it).backgroundColor"))
    assert (background < 128) == (scheme == "dark")
    colours = map(brightness, page.each("h1, b, small, pre, td", "getComputedStyle(it).color"))
    assert min(abs(colour - background) for colour in colours) > 120
    ticks = [tick for tick in page.boxes(".axis span") if tick["width"]]
    assert len(ticks) > 1
    assert all(a["right"] < b["left"] for a, b in zip(ticks, ticks[1:]))


def test_users_text_stays_text(box, show):
    fake = FakeJob(2, script=HOSTILE, job_id=HOSTILE, host=HOSTILE + "{}")
    fake.start(1)
    fake.add([0], 1, "worker_started_cold", attempt=0, rank=0, why=HOSTILE)
    fake.add([0], 2, "rank_late", attempt=0, rank=0, seconds=1, text=HOSTILE)
    fake.add([0], 3, "server_restarted", attempt=0, rank=0, server=0, checkpoint=HOSTILE)
    for time in range(4, 14):
        fake.fail(time, first=time - 0.5, error=HOSTILE + "\x1b[2J" + "long" * 500)
        fake.start(time)
    fake.add([1], 15, "node_set_aside", why=HOSTILE)
    fake.lose(15, first=14, node=1)
    fake.end(16, outcome=HOSTILE, status=1, error=HOSTILE)
    page = show(fake.write(box.path / "log"))
    assert page.evaluate("typeof ran") == "undefined"
    assert page.texts("script, img") == []
    assert page.evaluate("document.title") == f"{HOSTILE}: Longboat report"
    for selector in ["h1", "#outcome b", ".notice.bad", "#late_ranks .words"]:
        assert page.texts(selector) == [HOSTILE]
    assert page.each(".lane .label", "it.title") == [HOSTILE + "0", HOSTILE + "1"]
    assert HOSTILE + "\N{SYMBOL FOR ESCAPE}[2J" in page.texts(".failure b")[0]
    assert page.texts(".failure pre")[0].count(HOSTILE) == 3


def test_a_thousand_failures_in_three_weeks(box, show):
    page = show(long_job_with_failures(nodes=2, failures=1000).write(box.path / "log"))
    assert headline(page) == ["Succeeded", "21 d", "97.7%", "1000", "41 s"]
    assert len(page.texts(".failure")) == len(page.texts(".lane .mark")) == 1000
    assert page.texts(".tallies td")[:4] == ["RuntimeError", "666", "OSError", "334"]
    assert page.evaluate("document.documentElement.scrollHeight") < 4000


def test_a_thousand_nodes_share_lanes_but_for_those_that_failed(box, show):
    page = show(long_job_with_failures(nodes=1000, failures=2).write(box.path / "log"))
    assert page.texts(".lane .label") == [
        "gpu-000node 0",
        "gpu-001node 1",
        "gpu-002and 997 more like it",
    ]
    assert len(page.texts("#launchers tbody tr")) == 1000


def test_one_nodes_events_are_shown_as_such(box, show):
    page = show(eventful_job().write(box.path / "log", only=[3]))
    assert "as 1 launcher saw it" in page.texts(".notice")[0]
    assert page.texts("#time tr:last-child .number") == ["12 min 30 s", "75.0%"]


def test_a_job_that_never_ran(box, show):
    fake = FakeJob(1)
    fake.end(0, outcome="start_failed", status=127, error="cannot run train.py")
    page = show(fake.write(box.path / "log"))
    assert headline(page) == ["Could not start", "0 ms", "0%", "0", "\N{EN DASH}"]
    assert page.texts(".notice") == ["cannot run train.py"]


@pytest.mark.parametrize(
    "name, outcome, endings",
    [
        ("events-v1", "Stopped", ["ValueError: boom", "stopped by SIGTERM"]),
        ("events-v1-nodes", "Succeeded", ["ValueError: bad batch", "was lost", "finished"]),
    ],
)
def test_the_first_format_opens_whole(show, name, outcome, endings):
    page = show(ROOT / "tests" / "fixtures" / f"{name}.jsonl")
    assert headline(page)[0] == outcome
    shown = page.texts("#generations td:last-child")
    assert len(shown) == len(endings)
    assert all(words in text for words, text in zip(endings, shown))
    assert not any("Damaged" in notice for notice in page.texts(".notice"))


def test_the_first_format_of_a_recovery_opens_whole(show):
    page = show(ROOT / "tests" / "fixtures" / "events-v1-recovery.jsonl")
    crash, hang = page.texts(".failure b")
    assert "ValueError: bad batch" in crash and "rank 1 is in `load_batch`" in hang
    assert page.texts("#generations td:nth-child(4)") == ["cold", "warm"]
    assert page.texts(".lane small") == ["node 1, set aside"]
    assert not any("Damaged" in notice for notice in page.texts(".notice"))


def test_a_real_job_while_it_runs_and_afterwards(box, show, port):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --max_restart 1")
    nodes.join("abc")
    nodes.generation(0, 2)
    box.touch("fail.0.1")
    nodes.generation(1, 2)
    wait_until(lambda: len(nodes.events("b", "attempt_started")) == 2)
    page = show("log/a")  # whose launcher asks the others
    assert headline(page)[0] == "Running"
    assert page.texts(".lane small") == ["node 0", "node 1", "never ran"]
    nodes.kill("b")
    nodes.generation(2, 2)
    nodes.finish()
    page = show("log")
    assert headline(page)[0] == "Succeeded"
    assert page.texts("#restarts small") == ["1\xa0failure, 1\xa0node\xa0change"]
    assert page.texts(".lane small") == ["node 0", "node 1, lost", "spare, then node 1"]
    assert page.texts(".failure b") == ["rank 1 exited with status 1: ValueError: bad batch"]
    assert len(page.texts("#changes tbody tr")) == len(nodes.events("a", "membership_changed"))


def test_where_the_page_goes(box):
    eventful_job().write(box.path / "log")
    page = box.run("report log -o -").out
    assert page.endswith("</html>\n")
    (box.path / "private.html").touch(0o600)
    (box.path / "link.html").symlink_to("private.html")
    assert "link.html" in box.run("report -o link.html log").err
    assert box.read("private.html") == page
    assert (box.path / "private.html").stat().st_mode & 0o777 == 0o600
    assert "No space left" in box.run("report log -o /dev/full", status=125).err
    assert "none/page: No such file" in box.run("report log -o none/page", status=125).err
    assert "Is a directory" in box.run("report log -o log", status=125).err


def test_a_failure_leaves_the_old_page(box):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    eventful_job().write(box.path / "log")
    (box.path / "report.html").write_text("old")
    (box.path / "newer.jsonl").write_text('{"version": 2}\n')
    assert "File too large" in box.run("report log", status=125, preexec_fn=limit_files).err
    assert "version 2" in box.run("report newer.jsonl", status=2).err
    assert box.read("report.html") == "old"
    assert sorted(os.listdir(box.path)) == ["log", "newer.jsonl", "report.html"]


def test_without_heartbeats_it_shows_first_output_and_not_recovery(box):
    script = box.script("print('step'); time.sleep(0.05); sys.exit(0 if ATTEMPT else 3)")
    job = box.run("torchrun --max-restarts 1", script)
    page = box.run("report -o -").out
    assert "Restart to first output" in page and "first output after" in page
    assert "training again" not in page and "Typical recovery" not in page
    assert " s to first output" in box.run("status", job.pid).out
