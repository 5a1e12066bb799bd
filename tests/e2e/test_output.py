import os
import re
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import FOREVER, LONGBOAT, children_of, wait_until

PIPE = subprocess.PIPE
HOLD_TIME = 0.5  # for which other ranks wait for the end of a line
FLOOD = """
for block in range(int(sys.argv[1]) * 16):
    os.write(1, b"%063d\\n" % block * 1024)
ready()
"""


def flood_text(mebibytes):
    return b"".join(b"%063d\n" % block * 1024 for block in range(mebibytes * 16))


def test_lines_written_in_pieces_do_not_tear(box):
    script = box.script("""
        import random
        random.seed(RANK)
        sizes = random.choices([1, 80, 5000, 200000], k=30)  # three ranks' fit in what is held
        text = "".join(str(RANK) * size + "\\n" for size in sizes).encode()
        tell(f"sizes.{RANK}", sizes)
        while text:
            text = text[os.write(1, text[: random.choice([1, 100, 70000])]) :]
    """)
    began = time.monotonic()
    lines = box.run("torchrun --nproc-per-node 4", script).out.splitlines()
    assert all(len(set(line)) <= 1 for line in lines)
    # A line is broken off each time that a busy machine stalls its rank for the whole hold time.
    breaks = len(lines) - 4 * 30
    assert 0 <= breaks <= (time.monotonic() - began) / HOLD_TIME
    for rank in range(4):
        lengths = [len(line) for line in lines if line.startswith(str(rank))]
        sizes = box.told(f"sizes.{rank}")
        assert sum(lengths) >= sum(sizes) if breaks else lengths == sizes


def test_prefixes_and_the_choice_of_ranks(box):
    script = box.script("print('a\\n\\nb')")
    lines = box.run("run --nproc_per_node 3 --rank-prefix", script).out.splitlines()
    assert sorted(lines) == sorted(
        f"[rank {r}] {text}" for r in range(3) for text in ("a", "", "b")
    )
    assert box.read("log/workerlog.2") == "a\n\nb\n"
    assert box.run("run --nproc_per_node 3 --show-ranks 2 printenv RANK").out == "2\n"
    assert (
        box.run("torchrun --nproc-per-node 3 --show-ranks 1 --no-python printenv RANK").out == "1\n"
    )


def test_bytes_pass_unchanged(box):
    data = bytes(range(256)) * 1000
    (box.path / "data").write_bytes(data)
    job = box.run("run cat data")
    assert job.paths[0].read_bytes() == (box.path / "log/workerlog.0").read_bytes() == data


def test_a_progress_bar_shows_before_its_line_ends(box):
    script = box.script("""
        for percent in (10, 20):
            print(f"\\r{percent}%", end="")
            wait_for(f"saw {percent}")
    """)
    job = box.start("run --rank-prefix", script)
    for percent in (10, 20):
        wait_until(lambda: job.out.endswith(f"\r[rank 0] {percent}%"))  # noqa: B023
        box.touch(f"saw {percent}")
    job.finish()


@pytest.mark.parametrize("dialect", ["run", "torchrun"])
def test_pdb_works_in_the_rank_that_gets_the_input(box, dialect):
    script = box.script("""
        if RANK == 1:
            breakpoint()
            sys.exit(0)
        assert sys.stdin.read() == ""
    """)
    job = box.start(f"{dialect} --nproc_per_node 2 --stdin-rank 1", script, stdin=PIPE)
    wait_until(lambda: job.out.endswith("(Pdb) "))
    job.process.communicate(b"p RANK + 41\nc\n")
    assert "(Pdb) 42\n" in job.finish().out


def test_an_open_prompt_does_not_keep_other_ranks_off_the_console(box):
    script = box.script("""
        if RANK == 0:
            print("name? ", end=""), wait_for("answered"), print("ok")
        else:
            wait_for("asked"), print("news")
    """)
    job = box.start("torchrun --nproc-per-node 2", script)
    wait_until(lambda: job.out == "name? ")
    box.touch("asked")
    wait_until(lambda: "news" in job.out)
    box.touch("answered")
    assert job.finish().out == "name? \nnews\nname? ok\n"


def test_a_slow_console_loses_nothing_and_holds_nobody_up(box):
    job = box.start(f"torchrun --console-timeout {FOREVER}", box.script(FLOOD), 20, stdout=PIPE)
    box.ready(1)
    assert job.process.stdout.read() == flood_text(20)
    job.finish()


@pytest.mark.release_build
def test_a_stalled_console_stops_nothing_and_memory_stays_bounded(box):
    script = box.script(FLOOD + "wait_for('measured')")
    job = box.start(f"torchrun --console-timeout {FOREVER}", script, 300, stdout=PIPE)
    box.ready(1)
    (supervisor,) = children_of(job.pid)
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{supervisor}/status").read_text())
    box.touch("measured")
    assert int(peak[1]) < 16 * 1024
    shown = job.process.stdout.read()
    job.finish()
    (note,) = re.findall(
        rb"\nlongboat: the console fell behind and missed (\d+) bytes\n", shown[250 << 20 :]
    )
    assert int(note) == pytest.approx((300 << 20) - len(shown), abs=100)


def test_what_a_console_never_takes_is_saved(box):
    job = box.run("torchrun --console-timeout 0.1", box.script(FLOOD), 2, stdout=PIPE)
    (path,) = box.state.glob("*/unshown-stdout.log")
    shown, saved = job.process.stdout.read(), path.read_bytes()
    assert str(path) in job.err
    assert flood_text(2).startswith(shown) and flood_text(2).endswith(saved)
    assert len(shown) + len(saved) >= 2 << 20


def test_a_stalled_console_does_not_keep_a_signal_from_ending_the_job(box):
    job = box.start(f"run --console-timeout {FOREVER}", box.script(FLOOD), 2, stdout=PIPE)
    wait_until(lambda: "waiting for whatever reads" in job.err)
    job.send(signal.SIGTERM)
    job.finish(143)


def test_a_closed_console_does_not_kill_training(box):
    reader, writer = os.pipe()
    os.close(reader)
    box.run("run", box.script(FLOOD), 2, stdout=writer, stderr=writer)
    os.close(writer)
    assert (box.path / "log/workerlog.0").read_bytes() == flood_text(2)


def test_closed_descriptors_are_no_trouble(box):
    box.run("-c", f"exec {LONGBOAT} run echo hi <&- >&- 2>&-", program=["sh"])
    assert box.read("log/workerlog.0") == "hi\n"


def test_a_log_that_cannot_be_written_is_reported_once(box):
    (box.path / "log").mkdir()
    (box.path / "log/workerlog.0").symlink_to("/dev/full")
    job = box.run("run", box.script(FLOOD), 2)
    assert job.paths[0].read_bytes() == flood_text(2)
    assert job.err.count("No space left on device") == 1


def test_a_limit_on_file_size_does_not_kill_the_launcher(box):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100000, 100000))

    job = box.run("run", box.script(FLOOD + "sys.exit(3)"), 2, preexec_fn=limit, status=3)
    assert "File too large" in job.err and "rank 0 exited with status 3" in job.report


@pytest.mark.parametrize("options", ["size=64k", "ro"])
def test_a_full_or_read_only_state_dir_does_not_hold_up_the_console(box, unshare, options):
    box.state.mkdir(parents=True)
    mount = f"mount -t tmpfs -o {options} none {box.state}"
    line = f"{mount} && exec {LONGBOAT} torchrun {box.script(FLOOD)} 10"
    job = box.run("sh -c", line, program=unshare)
    is_whole = job.paths[0].read_bytes() == flood_text(10)
    cause = "no state directory" if options == "ro" else "No space left on device"
    assert is_whole and job.err.count(cause) == len(job.err.splitlines())
    assert len(job.err.splitlines()) == 1


@pytest.mark.parametrize("size", ["size=64k", "size=4k,nr_inodes=2"])
def test_a_really_full_disk(box, unshare, size):
    script = box.script(
        FLOOD + 'json.load(open(os.environ.get("PADDLE_BACKUP_ENV_PATH", "ready.0")))'
    )
    line = f"mkdir log; mount -t tmpfs -o {size} none log && exec {LONGBOAT} run {script} 2"
    job = box.run("sh -c", line, program=unshare)
    assert job.paths[0].read_bytes() == flood_text(2)
    assert "No space left on device" in job.err
    if "nr_inodes" in size:  # with no room for a directory, the events go to the state directory
        assert box.events()[-1]["event"] == "job_ended"
