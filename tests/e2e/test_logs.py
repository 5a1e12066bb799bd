"""`longboat logs`."""

import os
import pty
import re
import resource
import shutil
import signal
import socket
import stat
import subprocess
from pathlib import Path

import pytest
from harness import LONGBOAT, wait_until
from nodes import await_words, supervisor_of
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


SEGMENT = 4 << 20  # of a rotating log


def numbered(first, end):
    """Lines of 64 bytes, as NUMBERED writes them."""
    return "".join(f"{number:063}\n" for number in range(first, end))


NUMBERED = """
def write_numbered(first, end):
    print("".join(f"{number:063}\\n" for number in range(first, end)), end="", flush=True)
"""


def lines(generations, ranks, word="hello"):
    return [f"[rank {rank}] {word} {number}.{rank}" for number in generations for rank in ranks]


def greetings(text):
    return [line for line in text.splitlines() if "hello" in line or "bye" in line]


def await_logs(box, count, *words, **options):
    def enough():
        return len(found := greetings(box.run("logs", *words, **options).out)) >= count and found

    return wait_until(enough)


@pytest.mark.parametrize(
    "launch",
    ["run", "torchrun", "torchrun --log-dir log --tee 3", "torchrun --log-dir log --redirects 0:1"],
)
def test_all_generations_and_ranks_come_in_order(box, launch):
    job = box.start(f"{launch} --nproc_per_node 2 --max_restarts 1", box.script(TALKER))
    box.ready(2)
    box.touch("fail.0.1")
    assert await_logs(box, 4) == lines([0, 1], [0, 1])
    one = box.run("logs --rank 1")
    assert greetings(one.out) == ["hello 0.1", "hello 1.1"] and "ValueError" in one.out
    assert one.err == "longboat: generation 1\n"
    assert greetings(box.run("logs -n 1 --no-prefix").out) == ["hello 1.0", "hello 1.1"]
    assert "has had no rank 2-3" in box.run("logs -r 2,3", status=2).err
    box.touch("finish")
    job.finish()
    after = box.run("logs", job.pid)
    assert sorted(greetings(after.out)) == sorted(lines([0, 1], [0, 1]) + lines([1], [0, 1], "bye"))
    assert "ValueError" in after.out and after.err == "longboat: generation 1\n"


def test_a_failed_job_keeps_private_logs_and_its_report_names_one(box):
    script = box.shell_script("echo out $RANK; echo err $RANK >&2; exit 3")
    job = box.run("torchrun --no-python", script, status=3, umask=0)
    ((out, err),) = box.events("attempt_started")[0]["logs"]
    assert box.events("attempt_failed")[0]["cause"]["log"] == err and err in job.report
    (own,) = box.state.iterdir()
    files = sorted(own.glob("output.0/*"))
    assert list(map(str, files)) == [out, err]
    assert [stat.S_IMODE(path.stat().st_mode) for path in files] == [0o600] * 2
    shown = box.run("logs", job.pid)
    assert (shown.out, shown.err) == ("out 0\nerr 0\n", "")
    assert box.run("logs", own.rename(box.path / "moved")).out == shown.out


def test_a_killed_launcher_leaves_its_logs_and_ends_its_follower(box):
    job = box.start("torchrun --nproc-per-node 2", box.script(TALKER))
    box.ready(2)
    follower = box.start("logs -f")
    wait_until(lambda: len(greetings(follower.out)) == 2)
    supervisor = supervisor_of(job)
    os.kill(supervisor, signal.SIGSTOP)  # so that neither records the end
    job.send(signal.SIGKILL)
    os.kill(supervisor, signal.SIGKILL)
    job.process.wait()
    assert sorted(follower.finish().out.splitlines()) == lines([0], [0, 1])
    shown = box.run("logs", job.pid)
    assert (shown.out.splitlines(), shown.err) == (lines([0], [0, 1]), "")
    assert box.events("job_ended") == []
    box.await_silence()
    shutil.rmtree(*box.tmp.glob("longboat-*"))


def test_a_job_with_no_state_dir_has_logs_while_it_runs(box):
    env = {"XDG_STATE_HOME": "/dev/null/state"}
    job = box.start("torchrun", box.script(TALKER), env=env)
    box.ready(1)
    assert await_logs(box, 1, env=env) == ["hello 0.0"]
    box.touch("fail.0.0")
    assert str(box.tmp) not in job.finish(1).report
    assert "logs are deleted when it ends" in job.err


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


def test_a_line_of_any_length_stays_whole_while_another_rank_writes(box):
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


@pytest.mark.parametrize("flags", ["", "--redirects 1"])
def test_a_log_in_the_state_dir_keeps_its_newest_output_and_the_gap_is_reported(box, flags):
    per_segment = SEGMENT // 64
    end = 5 * per_segment + 10
    script = box.script(NUMBERED + f"write_numbered(0, {end}), ready(), hang()")
    job = box.start(f"torchrun {flags}", script)
    box.ready(1)
    wait_until(lambda: box.run("logs -n 1").out == numbered(end - 1, end))
    kept = numbered(4 * per_segment + 1, end)  # a line that may be cut is skipped too
    for _ in ("running", "ended"):
        for shown in (box.run("logs"), box.run(f"logs -n {end}")):
            is_kept = shown.out == kept
            assert is_kept and "skipping 16.0 MiB from rank 0" in shown.err
            assert "--tee 3" in shown.err
        across = box.run("logs -n 20", job.pid)
        assert (across.out, across.err) == (numbered(end - 20, end), "")
        job.process.terminate()
        job.finish(143)
    log = Path(box.events("attempt_started")[0]["logs"][0][0])
    assert log.read_text() == numbered(end - 10, end)
    assert sum(path.lstat().st_size for path in log.parent.iterdir()) < SEGMENT + 4096


def test_a_log_that_the_user_asked_for_is_never_cut(box):
    end = 3 * SEGMENT // 64
    box.run("torchrun --log-dir log -r 1", box.script(NUMBERED + f"write_numbered(0, {end})"))
    (log,) = box.path.rglob("stdout.log*")
    is_whole = log.read_text() == box.run("logs").out == numbered(0, end)
    assert is_whole


def test_following_loses_nothing_across_rotations_and_a_restart(box):
    step = SEGMENT // 64 - 1000  # so a follower that keeps up needs only the segments that are kept
    body = f"""
for burst in range(ATTEMPT * 3, ATTEMPT * 3 + 3):
    ready(), wait_for(f"go.{{burst}}"), write_numbered(burst * {step}, (burst + 1) * {step})
sys.exit(ATTEMPT == 0)
"""
    line = "torchrun --max-restarts 1 --restart-backoff 0 --show-ranks none"
    job = box.start(line, box.script(NUMBERED + body))
    box.ready(1)
    follower = box.start("logs -f")
    for burst in range(6):
        box.touch(f"go.{burst}")
        wait_until(lambda: follower.paths[0].stat().st_size >= (burst + 1) * step * 64)  # noqa: B023
    job.finish()
    is_whole = follower.finish().out == numbered(0, 6 * step)
    assert is_whole and follower.err == "longboat: generation 1\n"


def test_a_job_removes_the_output_of_the_oldest_jobs_when_all_are_too_large(box):
    logs = [box.state / f"2000010{day}-000000-aaaaaa/output.0/rank0.log" for day in (1, 2)]
    for log in logs:
        log.parent.mkdir(parents=True)
        with log.open("wb") as sparse:
            sparse.truncate(600 << 20)
    job = box.start("torchrun", box.script("wait_for('finish')"))
    wait_until(lambda: not logs[0].parent.exists())
    box.touch("finish")
    job.finish()
    assert logs[1].exists()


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
def test_following_ends_with_the_jobs_last_output(box, launch):
    job = box.start(f"{launch} --nproc_per_node 2", box.script(TALKER))
    box.ready(2)
    follower = box.start("logs -f")
    wait_until(lambda: len(greetings(follower.out)) == 2)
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
    # Such a follower cannot read the files, so the job stays until it has its last line.
    nodes = cluster(box, port, "2", script=TALKER + "sys.stdout.flush(), wait_for('followed')")
    nodes.join("ab", env=TOKEN)
    afar = {"env": {**TOKEN, **far_away(box)}}
    nodes.generation(0, 2)
    assert await_logs(box, 2, f"127.0.0.1:{port}", **afar) == lines([0], [0, 1])
    follower = box.start(f"logs -f -r 1 127.0.0.1:{port}", **afar)
    wait_until(lambda: follower.out)
    box.touch("finish")
    wait_until(lambda: "bye" in follower.out)
    box.touch("followed")
    nodes.finish()
    assert follower.finish().out == "hello 0.1\nbye 0.1\n"
    assert "of rank 1 may be missing" in follower.err
    assert f"{socket.gethostname()}:{box.path}/log/b/longboat/" in follower.err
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


@pytest.mark.parametrize("shares_files", [False, True])
def test_a_follower_reads_or_names_a_node_that_came_and_went_unseen(box, port, shares_files):
    line = f"torchrun --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --no-python"
    script = box.shell_script("echo last $RANK")
    first = box.start(f"{line} --node-rank 0", script)
    await_words(first, "nodes joined", "waits")
    follower = box.start("logs -f --no-prefix")
    await_words(follower, "waiting for the workers")
    follower.send(signal.SIGSTOP)
    env = {} if shares_files else {"XDG_STATE_HOME": box.path / "other"}
    box.run(f"{line} --node-rank 1", script, env=env)
    first.finish()
    follower.send(signal.SIGCONT)
    follower.finish()
    both = "last 0\nlast 1\n"
    if shares_files:
        assert follower.out == both and "not here" not in follower.err
        return
    assert follower.out == "last 0\n"
    for err in (follower.err, box.run("logs -r 1", status=2).err):
        assert "rank 1 ran in generation 0" in err and "host of node 1" in err
    assert "has had no rank 2" in box.run("logs -r 2", status=2).err
    for own in (*box.state.iterdir(), *box.path.glob("other/longboat/*")):
        shutil.copytree(own, box.path / "copies" / own.name)
    assert box.run("logs --no-prefix copies").out == both


def test_an_ended_job_that_was_not_named_is_named(box):
    box.run("torchrun --no-python echo older")
    (own,) = box.state.iterdir()
    box.run("run echo newer")
    shutil.rmtree(box.path / "log")
    shown = box.run("logs")
    assert shown.out == "older\n" and own.name in shown.err


STEPS = """
for step in ("a long first line", "second", "third", "4"):
    print(step, flush=True)
    wait_for(f"after {step}")
"""


def test_following_goes_on_after_a_truncation(box):
    job = box.start("run", box.script(STEPS))
    wait_until(lambda: job.out)
    follower = box.start("logs -f")
    wait_until(lambda: follower.out)
    os.truncate(box.path / "log/workerlog.0", 0)
    box.touch("after a long first line"), box.touch("after second")
    wait_until(lambda: "third" in follower.out)
    shown = box.run("logs")
    assert "third" in shown.out and "truncated" in shown.err and "--tee" not in shown.err
    follower.send(signal.SIGSTOP)  # so that it finds the second truncation in the file
    os.truncate(box.path / "log/workerlog.0", 0)
    box.touch("after third"), box.touch("after 4")
    job.finish()
    follower.send(signal.SIGCONT)
    assert follower.finish().out == "a long first line\nsecond\nthird\n4\n"


def test_a_removed_log_is_reported_as_such(box):
    job = box.start("run", box.script(TALKER))
    box.ready(1)
    await_logs(box, 1)
    (box.path / "log/workerlog.0").unlink()
    shown = box.run("logs")
    assert "has been removed" in shown.err and "--tee" not in shown.err
    box.touch("finish")
    job.finish()


@pytest.mark.parametrize("launch", ["run", "torchrun"])
def test_output_that_could_not_be_written_is_reported_after_the_job(box, launch):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000))

    script = box.script(NUMBERED + "write_numbered(0, 1000)")
    box.run(f"{launch} --show-ranks none", script, preexec_fn=limit)
    assert "could not write it" in box.run("logs").err
