"""How the launchers of a job find each other, and whom they refuse."""

import os
import re
import signal
import socket
from contextlib import suppress

import pytest
from harness import DUMP, FOREVER, PATIENCE, column
from nodes import Nodes, await_words, connect, greeting

ENDPOINTS = [
    "run --master 127.0.0.1:{port}",
    "run --master http://localhost:{port}",
    "torchrun --master-addr 127.0.0.1 --master-port {port}",
    "torchrun --rdzv-endpoint localhost:{port}",
    "torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-id seven",
]


@pytest.mark.parametrize("line", ENDPOINTS)
def test_nodes_with_different_numbers_of_workers_form_one_job(box, port, line):
    nodes = Nodes(box, line.format(port=port) + " --nnodes 3")
    for name, workers in zip("abc", (2, 1, 3)):
        nodes.join(name, flags=f"--nproc_per_node {workers}")
    workers = nodes.generation(0, 6)
    assert column(workers, "NODE") == list("aabccc")
    assert column(workers, "RANK") == list("012345")
    assert column(workers, "LOCAL_RANK") == list("010012")
    assert column(workers, "GROUP_RANK") == list("001222")
    assert column(workers, "LOCAL_WORLD_SIZE") == list("221333")
    shared = ["WORLD_SIZE", "GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
    (values,) = {tuple(worker[name] for name in shared) for worker in workers}
    assert values[:3] == ("6", "3", "127.0.0.1") and values[3] != str(port)
    assert "GLOO_SOCKET_IFNAME" not in workers[0]
    assert all("token" not in job.err for job in nodes.finish())


def test_paddles_variables_span_the_nodes(box, port):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --job_id j")
    nodes.start("b", "--rank 1 --host 127.0.0.3 --gpus 5", env={"CUDA_VISIBLE_DEVICES": "4,5"})
    nodes.start("a", "--rank 0 --host 127.0.0.2", env={"CUDA_VISIBLE_DEVICES": "0,1"})
    workers = nodes.generation(0, 3)
    endpoints = column(workers, "PADDLE_CURRENT_ENDPOINT")
    assert [endpoint.split(":")[0][-1] for endpoint in endpoints] == list("223")
    assert set(column(workers, "PADDLE_TRAINER_ENDPOINTS")) == {",".join(endpoints)}
    assert set(column(workers, "PADDLE_MASTER")) == {f"127.0.0.2:{workers[0]['MASTER_PORT']}"}
    assert column(workers, "PADDLE_GLOBAL_RANK") == list("012")
    assert column(workers, "FLAGS_selected_gpus") == list("011")
    assert column(workers, "PADDLE_LOCAL_SIZE") == list("221")
    assert set(column(workers, "PADDLE_NNODES")) == {"2"}
    nodes.finish()
    assert (box.path / "log/b/workerlog.0").exists()


@pytest.mark.parametrize(
    ("line", "flags", "order"),
    [
        ("run --master {at}", ["--rank 2", "--rank 0", "--rank 1"], "bca"),
        ("run --master {at}", ["", "--rank 0", ""], "bac"),
        ("torchrun --rdzv-endpoint {at}", ["--node-rank 1", "--node-rank 2", ""], "cab"),
        ("torchrun --rdzv-backend c10d --rdzv-endpoint {at}", ["--node-rank 0"] * 3, "abc"),
        (
            "torchrun --rdzv-backend c10d --rdzv-endpoint {at}",
            [f"--local-addr 127.0.0.{host}" for host in (9, 200, 10)],  # sorted as texts
            "cba",
        ),
        (
            "run --master {at} --sort_ip true",
            [f"--host 127.0.0.{host} --rank {rank}" for rank, host in enumerate((10, 200, 9))],
            "cab",
        ),
    ],
)
def test_the_order_of_nodes(box, port, line, flags, order):
    nodes = Nodes(box, line.format(at=f"127.0.0.1:{port}") + " --nnodes 3")
    for name, own in zip("abc", flags):
        nodes.join(name, flags=own)
    assert nodes.names(0, 3) == order
    nodes.finish()


def test_launchers_on_one_host_are_ranked_by_their_gpus(box, port):
    nodes = Nodes(box, f"torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --nnodes 3")
    for name, gpu in zip("abc", (10, 0, 2)):
        nodes.join(name, env={"CUDA_VISIBLE_DEVICES": gpu})
    assert nodes.names(0, 3) == "bca"
    nodes.finish()


def test_a_node_may_come_before_its_coordinator(box, port):
    nodes = Nodes(box, f"torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:{port}")
    early = nodes.start("b", "--rdzv-conf is_host=0")
    await_words(early, f"more for the coordinator at localhost:{port}")
    assert "Connection refused" in early.err
    nodes.start("a")
    assert nodes.names(0, 2) == "ab"
    nodes.finish()


def test_the_wait_is_announced_and_ends_for_all(box, port):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 5")
    first = nodes.start("a", "--rank 0")
    await_words(first, "1 of 5 nodes joined; missing node ranks 1-4")
    nodes.start("b", "--rank 3 --join-timeout 4")
    for job in nodes.finish(124):
        assert "timed out" in job.err.splitlines()[-1]
        assert "2 of 5 nodes joined; missing node ranks 1-2,4" in job.err.splitlines()[-1]


@pytest.mark.parametrize("line", ["run --master", "torchrun --rdzv-backend c10d --rdzv-endpoint"])
def test_a_loopback_endpoint_is_named_while_other_nodes_are_awaited(box, port, line):
    script = box.script(DUMP)
    job = box.start(f"{line} localhost:{port} --nnodes 2", script)
    await_words(job, "localhost is a loopback address, so only nodes on this machine can join")
    job.send(signal.SIGTERM)
    job.finish(143)
    job = box.run(f"{line} 127.0.0.1:{port} --nnodes 2 --join-timeout 0.1", script, status=124)
    assert "127.0.0.1 is a loopback address" in job.err.splitlines()[-2]


@pytest.mark.parametrize(
    ("backend", "conf", "seconds"),
    [
        ("static", "--rdzv-conf timeout=5000,join_timeout=7000", 5000),
        ("static", "", 900),
        ("c10d", "--rdzv-conf join_timeout=7000,timeout=5000", 7000),
        ("c10d", "--rdzv-conf timeout=5000", 600),
    ],
)
def test_each_back_end_reads_the_time_out_that_torchruns_does(box, port, backend, conf, seconds):
    line = f"torchrun --nnodes 2 --rdzv-backend {backend} --rdzv-endpoint 127.0.0.1:{port} {conf}"
    job = box.start(line, box.script(DUMP))
    await_words(job, "(--join-timeout)")
    assert seconds - PATIENCE <= int(re.search(r"waiting (\d+) s more", job.err)[1]) <= seconds
    job.send(signal.SIGTERM)
    job.finish(143)


def test_the_wait_for_a_coordinator_ends(box, port):
    line = f"torchrun --nnodes 2 --master-port {port} --rdzv-conf is_host=false,join_timeout=3"
    job = box.run(line, box.script(DUMP), status=124)
    assert f"cannot reach the coordinator at 127.0.0.1:{port}: Connection refused" in job.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --nnodes 2 --job_id one --rank 0", "duplicate node rank 0"),
        ("run --nnodes 2 --job_id two", "its job id is 'two', and the coordinator's job is 'one'"),
        ("run --nnodes 3 --job_id one", "node count (--nnodes) is 3, and the job's is 2"),
        ("run --nnodes 1:2 --job_id one", "is 1:2, and the job's is 2"),
        ("run --nnodes 2 --job_id one --run_mode rpc", "paddle-rpc, and the job's are paddle"),
    ],
)
def test_a_wrong_node_is_refused_and_the_job_goes_on(box, port, line, message):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --job_id one")
    (first,) = nodes.join("a", flags="--rank 0")
    wrong = box.run(f"{line} --master 127.0.0.1:{port} --log_dir wrong", nodes.script, status=2)
    assert message in wrong.err
    await_words(first, message)
    nodes.start("b")
    assert nodes.names(0, 2) == "ab"
    nodes.finish()


def test_another_protocol_version_is_refused_by_both_sides(box, port):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2")
    with socket.create_server(("127.0.0.1", port)) as newer:
        job = nodes.start("x")
        with newer.accept()[0] as connection:
            connection.sendall(greeting(version=7, side=1)[:10])
            assert "protocol version 7, and this Longboat version 5" in job.finish(2).err
    first = nodes.start("a")
    with connect(port) as connection:
        connection.sendall(greeting(version=7))
        assert connection.recv(10) == b"LONGBOAT\0\5"
    await_words(first, "refused a connection from 127.0.0.1: it speaks protocol version 7")
    first.send(signal.SIGINT)
    first.finish(130)


def test_another_program_on_the_port_is_named(box, port):
    with socket.create_server(("", port)) as other_program:
        job = box.start(f"run --master 127.0.0.1:{port} --nnodes 2", box.script(DUMP))
        with other_program.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            assert f"port {port}, which another program has" in job.finish(2).err


def test_a_silent_program_on_the_port_is_named_too(box, port):
    with socket.create_server(("", port)):
        job = box.run(f"run --master 127.0.0.1:{port} --nnodes 2", box.script(DUMP), status=2)
    assert f"port {port}, which another program has" in job.err


def test_a_coordinator_alone_needs_no_reader_and_ends_on_sigterm(box, port):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    head = box.start(f"coordinator --master {port}", stderr=writer)
    connect(port).close()
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --elastic_level 0")
    jobs = nodes.join("ab")
    nodes.generation(0, 2)
    head.send(signal.SIGTERM)
    head.finish(143)
    for job in jobs:
        await_words(job, "lost the coordinator")
        job.send(signal.SIGTERM)
    nodes.finish(143)
    os.close(reader), os.close(writer)


def test_a_node_that_is_interrupted_before_the_start_leaves_the_others_waiting(box, port):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 3")
    _, mistaken = nodes.join("ax")
    mistaken.send(signal.SIGINT)
    nodes.jobs.pop("x").finish(130)
    nodes.join("bc")
    assert nodes.names(0, 3) == "abc"
    nodes.finish()


def test_without_a_master_the_first_node_says_where_it_is(box):
    nodes = Nodes(box, "run --nnodes 2 --host 127.0.0.1")
    first = nodes.start("a")
    await_words(first, "start the others with")
    nodes.start("b", re.search(r"--master \S+", first.err)[0])
    assert nodes.names(0, 2) == "ab"
    nodes.finish()


def test_a_clusters_endpoint_list_stands_for_master_and_nnodes(box, port):
    listed = {"PADDLE_TRAINER_ENDPOINTS": f"127.0.0.2:{port},127.0.0.2:1,127.0.0.3:1"}
    nodes = Nodes(box, "run")
    nodes.start("b", env={**listed, "PADDLE_TRAINER_ID": 1})
    nodes.start("a", env={**listed, "PADDLE_TRAINER_ID": 0})
    assert nodes.names(0, 2) == "ab"
    nodes.finish()


def test_a_coordinator_alone_serves_a_job_and_ends_with_its_status(box, port):
    head = box.start(f"coordinator --master 127.0.0.1:{port} --nnodes 2 --job_id j")
    await_words(head, "coordinating at")
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2")
    assert "job id is 'default'" in box.run(nodes.line, nodes.script, status=2).err
    nodes.join("ab", flags="--job_id j")
    assert nodes.names(0, 2) == "ab"
    box.touch("fail.0.1")
    assert head.finish(1).report == nodes.jobs["a"].finish(1).report
    nodes.finish(1)


def test_a_coordinator_listens_only_on_the_address_that_listen_names(box, port):
    head = box.start(f"coordinator --listen 127.0.0.2:{port}")
    await_words(head, "coordinating at")
    socket.create_connection(("127.0.0.2", port)).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    head.send(signal.SIGTERM)
    head.finish(143)


def test_a_coordinator_alone_does_not_wait_for_ever(box, port):
    job = box.run(f"coordinator --listen {port} --join-timeout 0.1", status=124)
    assert "no node has joined" in job.err


def test_jobs_follow_each_other_on_one_port(box, port):
    line = f"run --master 127.0.0.1:{port} --nnodes 3 --join-timeout {FOREVER}"
    loop = box.shell_script('for i in 1 2 3 4 5 6 7 8 9 10; do "$@" || exit; done', "loop.sh")
    program = [loop, box.start("--version").finish().process.args[0]]
    jobs = [box.start(f"{line} --log_dir {name} true", program=program) for name in "abc"]
    assert all(job.finish().err.count("generation 0 starts") == 10 for job in jobs)


def test_a_dry_run_assumes_nodes_like_this_one(box):
    line = "run --master 127.0.0.1:1 --nnodes 4 --rank 2 --nproc_per_node 2 --dry-run"
    out = box.run(line, box.script(DUMP)).out
    assert "As node 2 of 4" in out and "\nRANK=5 " in out and "\nWORLD_SIZE=8 " in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --nnodes 2 --master host", "--master: expected HOST:PORT"),
        ("run --nnodes 2 --master etcd://a:x", "expected etcd's endpoints"),
        ("run --nnodes 2 --master etcd://root:hunter2@a", "has a user or password in it"),
        ("run --nnodes 2 --master https://me:hunter2@a:1", "has a user or password in it"),
        ("torchrun --nnodes 2 --rdzv-conf store_type=file", "store_type=file is not supported"),
        ("run --servers localhost:1 --trainers 127.0.0.1:2", "name each machine in one way"),
        ("run --nnodes 2 --master [fe80::1]:8000", "fe80::1 is a link-local address with no scope"),
        ("run --nnodes 2 --master etcd://[fe80::1]", "link-local address with no scope"),
        ("torchrun --nnodes 2 --master-addr fe80::1", "as in fe80::1%eth0"),
        ("torchrun --local-addr fe80::1", "link-local address with no scope"),
        ("run --nnodes 3:2", "--nnodes: expected a number of nodes"),
        ("torchrun --nnodes 2,,4", "a list such as 2,4,8"),
        ("run --nnodes 16385", "up to 16384"),
        ("run --nnodes 2 --rank 2", "a job of 2 nodes has ranks 0 to 1"),
        ("run --nnodes 2 --port-range 9:1", "--port-range: expected LOW:HIGH"),
        ("run --nnodes 2 --node-timeout 0", "0.1 seconds or more"),
        ("run --nnodes auto", "needs Slurm's"),
        ("run --nnodes 2 --master etcd://a --etcd-user me", "LONGBOAT_ETCD_PASSWORD"),
        ("run --nnodes 2 --master etcd://a --etcd-cacert none.pem", "cannot read none.pem"),
        ("run --np 2", "needs --elastic_server, --job_id and --np"),
        ("torchrun --nnodes 2 --standalone", "runs one node"),
        (
            "torchrun --nnodes 2 --rdzv-conf join_timeout=soon",
            "--rdzv-conf: join_timeout: expected",
        ),
        ("coordinator", "runs no script"),
    ],
)
def test_refusals(box, line, message):
    err = box.refused(line)
    assert message in err and "hunter2" not in err


SLURM = {"SLURM_JOB_ID": 41, "SLURM_STEP_ID": 0, "SLURM_JOB_NUM_NODES": 2, "SLURM_NODEID": 1}


def test_slurms_variables_count_only_when_asked_for(box):
    assert column(box.variables("run", env=SLURM), "WORLD_SIZE") == ["1"]
    crowded = {**SLURM, "SLURM_STEP_NUM_TASKS": 4}
    assert "--ntasks-per-node=1" in box.refused("torchrun --nnodes auto", env=crowded)
