"""Tokens, and what unauthenticated connections can do at a job's ports."""

import os
import random
import resource
import select
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest
from harness import FOREVER, column, state_of, wait_until
from nodes import REPORTER, Nodes, await_words, connect, greeting, supervisor_of
from watching import far_away

SECRET = "correct-horse-battery-staple"
TOKEN = {"LONGBOAT_TOKEN": SECRET}


@contextmanager
def recording_relay(target):
    """Yields its port, and what one connection through it carried each way."""
    recorded = [bytearray(), bytearray()]

    def relay():
        with listener.accept()[0] as client, connect(target) as server, suppress(OSError):
            ends = [client, server]
            while True:
                side = ends.index(select.select(ends, [], [])[0][0])
                if not (data := ends[side].recv(65536)):
                    return
                recorded[side] += data
                ends[1 - side].sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield listener.getsockname()[1], recorded


def test_a_token_file_as_people_save_it_matches_the_variable_and_a_pipe(box, port):
    (box.path / "token").write_bytes(b"\xef\xbb\xbf" + SECRET.encode() + b" \r\n\r\n")
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 3", "ready()")
    nodes.start("a", "--token-file token")
    nodes.start("b", env=TOKEN)
    nodes.start("c", "--token-file /dev/stdin", stdin=subprocess.PIPE)
    with nodes.jobs["c"].process.stdin as pipe:
        pipe.write(SECRET.encode())
    assert all("token" not in job.err for job in nodes.finish())
    logs = [path for path in (box.path / "log").rglob("*") if path.is_file()]
    assert logs and not any(SECRET.encode() in path.read_bytes() for path in logs)


def given(token):
    return {"LONGBOAT_TOKEN": token, "LONGBOAT_NO_TOKEN": 1}


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (SECRET, SECRET + "!", "it has another token"),
        (SECRET, None, "it has a token, and this side has none"),
        (None, SECRET, "it has no token, and this side has one"),
    ],
)
def test_a_node_with_another_token_is_refused(box, port, ours, theirs, message):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2")
    (first,) = nodes.join("a", env=given(ours))
    nodes.start("x", env=given(theirs))
    assert message in nodes.jobs.pop("x").finish(2).err
    await_words(first, "refused a connection from 127.0.0.1")
    nodes.start("b", env=given(ours))
    assert nodes.names(0, 2) == "ab"
    assert all(("has no token, as asked" in job.err) == (not ours) for job in nodes.finish())


def test_nodes_that_share_a_home_make_one_private_token_and_keep_others_out(box, port):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 6")
    for name in "abcdef":
        nodes.start(name)
    nodes.generation(0, 6)
    (path,) = (box.path.parent / ".config/longboat").iterdir()
    assert (path.name, path.stat().st_mode & 0o777) == ("token", 0o600)
    assert "running" in box.run(f"status 127.0.0.1:{port}", env=far_away(box)).out
    other_user = {**far_away(box), "XDG_CONFIG_HOME": box.path / "other_user"}
    assert "another token" in box.run(f"stop 127.0.0.1:{port}", env=other_user, status=2).err
    assert not any(path.read_text().strip() in job.err for job in nodes.finish())


def test_where_homes_differ_both_ends_give_the_command_that_fixes_it(box, port):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2")
    homes = [box.path / "one", box.path / "it's another"]
    ours, theirs = (str(home / ".config/longboat/token") for home in homes)
    (first,) = nodes.join("a", env={"HOME": homes[0]})
    refused = nodes.start("b", env={"HOME": homes[1]}).finish(2)
    await_words(first, "refused a connection")
    remote = "127.0.0.1:.config/longboat/token"
    commands = [shlex.split(job.err.split("`")[1]) for job in (first, refused)]
    assert commands == [["scp", "-p", ours, remote], ["scp", "-p", remote, theirs]]
    shutil.copy(ours, theirs)
    nodes.start("b", env={"HOME": homes[1]})
    nodes.finish()


def test_the_per_user_token_is_made_only_where_it_is_needed(box, port):
    homeless = {"HOME": "/dev/null"}
    script = box.script("")
    box.run(f"run --master 127.0.0.1:{port} --nnodes 2 --dry-run", script)
    box.run("run --server_num 1 --trainer_num 1", script)
    assert not (box.path.parent / ".config").exists()
    box.run(f"torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port}", script, env=homeless)
    line = f"run --master 127.0.0.1:{port} --nnodes 2"
    assert "cannot make the per-user token" in box.refused(line, env=homeless)
    assert "contradict" in box.refused(f"{line} --no-token", env=TOKEN)
    assert "LONGBOAT_NO_TOKEN: expected" in box.refused(line, env={"LONGBOAT_NO_TOKEN": "perhaps"})
    (box.path / "longboat").mkdir()
    (box.path / "longboat/token").write_text(SECRET)
    assert "chmod 600" in box.refused(line, env={"XDG_CONFIG_HOME": box.path})


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b" \n", "is empty"),
        (b"ab\0cd", "is not text"),
        (b"x" * 5000, "up to 4096"),
        (None, "No such"),
    ],
)
def test_a_bad_token_file_is_refused(box, contents, message):
    if contents:
        (box.path / "token").write_bytes(contents)
    for nodes in (1, 2):
        assert message in box.refused(f"run --nnodes {nodes} --token-file token")


@pytest.mark.parametrize("env", [TOKEN, {}], ids=["token", "none"])
def test_a_recording_shows_nothing_and_its_replay_does_nothing(box, port, env):
    nodes = Nodes(box, "run --nnodes 2:3 --elastic_timeout 0 --job_id visible-job-name")
    nodes.join("a", flags=f"--master 127.0.0.1:{port}", env=env)
    with recording_relay(port) as (relay, recorded):
        nodes.start("b", f"--master 127.0.0.1:{relay}", env=env)
        pids = column(nodes.generation(0, 2), "pid")
        assert not any(word in b"".join(recorded) for word in (b"horse", b"visible", b"127.0"))
        with connect(port) as replay, suppress(ConnectionResetError):
            replay.sendall(bytes(recorded[0]))
            assert len(replay.makefile("rb").read()) <= 48
        assert all(map(state_of, pids))
        assert all("generation 1" not in job.err for job in nodes.finish())


def test_a_holder_of_the_token_gets_answers_that_are_longer_than_a_handshake(box, port):
    script = f'print(("x" * 99 + "\\n") * 100, end="", flush=True)\n{REPORTER}'
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2", script)
    nodes.join("ab", env=TOKEN)
    nodes.generation(0, 2)
    afar = {**TOKEN, **far_away(box)}
    wait_until(lambda: box.run(f"logs 127.0.0.1:{port}", env=afar).out.count("x" * 99) == 200)
    nodes.finish()


def test_a_waiting_node_says_that_the_new_coordinator_has_another_token(box, port):
    head = box.start(f"coordinator --master {port}", env=TOKEN)
    await_words(head, "coordinating at")
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --node-timeout {FOREVER}")
    (waiting,) = nodes.join("a", env=TOKEN)
    os.kill(supervisor_of(waiting), signal.SIGSTOP)
    head.send(signal.SIGTERM)
    head.finish(143)
    head = box.start(f"coordinator --master {port}", env={"LONGBOAT_TOKEN": SECRET + "!"})
    await_words(head, "coordinating at")
    os.kill(supervisor_of(waiting), signal.SIGCONT)
    await_words(waiting, "(--join-timeout): it has another token")
    for job in (waiting, head):
        job.send(signal.SIGTERM)
        job.finish(143)


def send_garbage(port, stack, count):
    generator = random.Random(1)
    payloads = [
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        greeting(token=1)[:20],
        greeting(token=1),
        greeting(token=1)[:12] + bytes(32),
        greeting(token=1) + struct.pack(">I", 0xFFFFFFFF),
        greeting(token=1) + struct.pack(">I", 4000) + b"slow",
        greeting(token=1) + struct.pack(">I", 16) + os.urandom(32),
        greeting(version=65535),
        generator.randbytes(100_000),
    ]
    for _ in range(count):
        with suppress(ConnectionError):
            stack.enter_context(connect(port)).sendall(generator.choice(payloads))


def test_unauthenticated_connections_disturb_no_job_as_it_forms_or_runs(box, port):
    """There are more of them than the coordinator may open files."""

    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))

    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --max_restart 1")
    (first,) = nodes.join("a", env=TOKEN, preexec_fn=few_files)
    with ExitStack() as stack:
        send_garbage(port, stack, 400)
        nodes.start("b", env=TOKEN)
        pids = column(nodes.generation(0, 2), "pid")
        send_garbage(port, stack, 400)
        assert all(map(state_of, pids))
        box.touch("fail.0.1")
        nodes.generation(1, 2)
        nodes.finish()
    assert first.err.count("refused a connection") < 10
