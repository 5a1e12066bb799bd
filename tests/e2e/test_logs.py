"""`longboat logs`."""

import os
import pty
import re
import shutil
import subprocess

import pytest
from harness import LONGBOAT, wait_until
from watching import TALKER, TOKEN, cluster, far_away

COUNTER = """
GENERATION = int(os.environ["LONGBOAT_GENERATION"])
tell(f"run.{GENERATION}.{os.getpid()}", {**os.environ, "pid": os.getpid()})
number = 0
while not os.path.exists("finish"):
    line = f"{GENERATION} {RANK} {number} {'x' * (number % 50)}.\\n".encode()
    os.write(1, line[:3]), time.sleep(0.001), os.write(1, line[3:])
    number += 1
print("done", RANK)
"""


def lines(generations, ranks, word="hello"):
    return [f"[rank {rank}] {word} {number}.{rank}" for number in generations for rank in ranks]


def talk(text):
    return [line for line in text.splitlines() if "hello" in line or "bye" in line]


def await_logs(box, count, *words, **options):
    def enough():
        return len(found := talk(box.run("logs", *words, **options).out)) >= count and found

    return wait_until(enough)


@pytest.mark.parametrize("launch", ["run", "torchrun", "torchrun --log-dir log --tee 3"])
def test_all_generations_and_ranks_come_in_order(box, launch):
    job = box.start(f"{launch} --nproc_per_node 2 --max_restarts 1", box.script(TALKER))
    box.ready(2)
    box.touch("fail.0.1")
    assert await_logs(box, 4) == lines([0, 1], [0, 1])
    one = box.run("logs --rank 1")
    assert talk(one.out) == ["hello 0.1", "hello 1.1"] and "ValueError" in one.out
    assert one.err == "longboat: generation 1\n"
    assert talk(box.run("logs -n 1 --no-prefix").out) == ["hello 1.0", "hello 1.1"]
    assert "has had no rank 2-3" in box.run("logs -r 2,3", status=2).err
    box.touch("finish")
    job.finish()
    after = box.run("logs")
    if launch == "torchrun":
        assert "output of ranks 0-1 was not kept" in after.err and "ValueError" in after.out
    else:
        assert sorted(talk(after.out)) == sorted(lines([0, 1], [0, 1]) + lines([1], [0, 1], "bye"))


def test_any_bytes_and_any_amount_survive(box):
    data = b"".join(os.urandom(size % 3000).replace(b"\n", b"") + b"\n" for size in range(2500))
    data += b"y" * 2_000_000 + b"\n\n\0\xff unfinished"
    (box.path / "data").write_bytes(data)
    script = box.shell_script("cat data; exec sleep 3600")
    job = box.start("run --show-ranks none", script)
    log = box.path / "log" / "workerlog.0"
    wait_until(lambda: log.exists() and log.stat().st_size == len(data))
    expected = [line + b"\n" for line in data.split(b"\n")]
    for _ in ("running", "ended"):
        assert box.run("logs").paths[0].read_bytes() == b"".join(expected)
        for count in (0, 1, 2, 3, 700, len(expected), len(expected) + 1):
            shown = box.run("logs -n", count).paths[0].read_bytes()
            assert shown == b"".join(expected[max(len(expected) - count, 0) :])
        job.process.terminate()
        job.finish(143)


def test_a_line_of_any_length_stays_whole_while_another_rank_speaks(box):
    line = os.urandom(1 << 20).replace(b"\n", b"") * 40
    (box.path / "line").write_bytes(line)
    script = box.script("""
        if RANK == 0:
            os.system("cat line")
        wait_for(f"go.{RANK}")
        print("end")
    """)
    job = box.start("run --nproc_per_node 2 --show-ranks none", script)
    log = box.path / "log" / "workerlog.0"
    wait_until(lambda: log.exists() and log.stat().st_size == len(line))
    follower = box.start("logs -f")
    box.touch("go.1")
    wait_until(follower.paths[0].read_bytes)
    box.touch("go.0")
    job.finish()
    long, short = b"[rank 0] " + line + b"end\n", b"[rank 1] end\n"
    # Not in the assertion, which would take minutes to show a difference.
    are_whole = [
        follower.finish().paths[0].read_bytes() == short + long,
        box.run("logs").paths[0].read_bytes() == long + short,
        box.run("logs", env={"TMPDIR": "/nonexistent"}).paths[0].read_bytes() == long + short,
    ]
    assert are_whole == [True] * 3


def test_output_with_no_log_is_cut_at_a_line_and_the_gap_is_told_of(box):
    job = box.start("torchrun --no-python", box.shell_script("seq 100000 199999; exec sleep 3600"))
    wait_until(lambda: job.out.endswith("199999\n"))
    for shown in (box.run("logs"), box.run("logs -n 90000")):
        numbers = list(map(int, shown.out.split()))
        assert numbers == list(range(200000 - 32768 // 7, 200000))
        assert "skipping 652 KiB from rank 0" in shown.err and "--tee 3" in shown.err
    assert box.run("logs -n 2").err == ""
    job.process.terminate()
    job.finish(143)


def test_each_job_in_a_dir_has_only_its_own_output(box):
    for word in ("first", "second", "third"):
        box.run(f"run --job_id {word} echo {word}")
    assert [box.run("logs", word).out for word in ("first", "second")] == ["first\n", "second\n"]
    shutil.copytree(box.path / "log", box.path / "copy")
    box.run("run --log_overwrite 1 echo", "a longer line than all of those")
    assert box.run("logs log").out == "a longer line than all of those\n"
    for word in ("first", "third"):
        lost = box.run("logs", word)
        assert lost.out == "" and "overwritten" in lost.err
    assert box.run("logs copy").out == "third\n"


@pytest.mark.parametrize("launch", ["run", "torchrun"])
def test_following_ends_with_the_jobs_last_words(box, launch):
    job = box.start(f"{launch} --nproc_per_node 2", box.script(TALKER))
    box.ready(2)
    follower = box.start("logs -f")
    wait_until(lambda: len(talk(follower.out)) == 2)
    box.touch("finish")
    job.finish()
    expected = lines([0], [0, 1]) + lines([0], [0, 1], "bye")
    assert sorted(follower.finish().out.splitlines()) == sorted(expected)
    assert follower.err == ""


def test_following_loses_and_doubles_nothing_as_nodes_come_and_go(box, port):
    nodes = cluster(box, port, "2:3", "--nproc_per_node 2", COUNTER)
    nodes.join("abc")
    nodes.generation(0, 6)
    follower = box.start("logs --follow log/b")
    wait_until(lambda: "] 0 5 9 " in follower.out)
    nodes.kill("b")
    wait_until(lambda: "] 1 3 9 " in follower.out)
    nodes.start("d")
    wait_until(lambda: "] 2 5 9 " in follower.out)
    box.run("restart")
    wait_until(lambda: "] 3 5 9 " in follower.out)
    nodes.finish()
    shown = follower.finish().out.splitlines()
    assert sorted(shown) == sorted(box.run("logs log").out.splitlines())
    whole = r"\[rank (\d)\] (\d \1( \d+ x*\.)?|done \1)"
    assert all(re.fullmatch(whole, line) for line in shown)
    written = [path.read_text().count(".\n") for path in box.path.glob("log/*/workerlog.*")]
    assert sum(line.endswith(".") for line in shown) == sum(written)


def test_a_holder_of_the_token_follows_from_afar(box, port):
    nodes = cluster(box, port, "2")
    nodes.join("ab", env=TOKEN)
    afar = {"env": {**TOKEN, **far_away(box)}}
    nodes.generation(0, 2)
    assert await_logs(box, 2, f"127.0.0.1:{port}", **afar) == lines([0], [0, 1])
    follower = box.start(f"logs -f -r 1 127.0.0.1:{port}", **afar)
    wait_until(lambda: follower.out)
    nodes.finish()
    follower.finish()
    assert follower.out == "hello 0.1\nbye 0.1\n" or "may be missing" in follower.err
    part = box.run("logs log/b")
    assert part.out == "hello 0.1\nbye 0.1\n" and "nodes are left out" in part.err
    assert "whose files are not here" in box.run("status log/b").out


def test_a_terminal_sees_a_progress_bar_and_a_closed_pipe_ends_the_follower(box):
    body = """
    os.write(1, b"\\r 10%")
    ready()
    wait_for("go")
    while True:
        print("y" * 99, flush=True)
        time.sleep(0.001)
    """
    job = box.start("run", box.script(body))
    box.ready(1)
    ours, theirs = pty.openpty()
    follower = box.start("logs -f", stdout=theirs)
    os.close(theirs)
    seen = b""
    while b"10%" not in seen:
        seen += os.read(ours, 4096)
    follower.process.kill()
    follower.process.wait()
    os.close(ours)
    box.touch("go")
    pipeline = box.run(
        "-c", f"{LONGBOAT} logs -f | head -n 2", program=["sh"], stderr=subprocess.STDOUT
    )
    assert len(pipeline.out.split("\n")) == 3
    job.process.terminate()
    job.finish(143)
