"""Parameter-server and RPC jobs on several nodes."""

import os
import signal

import pytest
from failures import cause_of, shared_failure
from harness import FOREVER, column
from nodes import REPORTER, Nodes, await_words

# The servers here never listen.
RUN = "run --server-start-timeout 0"

# Servers never exit by themselves.
ROLE_SCRIPT = f"""
if os.environ["TRAINING_ROLE"] != "TRAINER":
    signal.signal(signal.SIGTERM, lambda *_: (tell(f"stopped.{{os.getpid()}}"), sys.exit(3)))
{REPORTER}
if os.environ["TRAINING_ROLE"] != "TRAINER":
    hang()
"""


def with_role(workers, role):
    return [worker for worker in workers if worker["TRAINING_ROLE"] == role]


def endpoint_of(worker):
    return f"{worker['POD_IP']}:{worker['PADDLE_PORT']}"


def counted(box, port, flags=""):
    nodes = Nodes(
        box, f"{RUN} --master 127.0.0.1:{port} --nnodes 3 --server-timeout 0 {flags}", ROLE_SCRIPT
    )
    for rank, (servers, trainers) in enumerate([(2, 0), (1, 1), (0, 2)]):
        counts = f"--run_mode ps --server_num {servers} --trainer_num {trainers}"
        own = f"{counts} --rank {rank} --host 127.0.0.{rank + 2}"
        nodes.join("abc"[rank], flags=own, env={"CUDA_VISIBLE_DEVICES": "4,5"})
    return nodes


def test_counts_are_for_each_node_and_the_job_ends_with_its_trainers(box, port):
    nodes = counted(box, port)
    workers = nodes.generation(0, 6)
    trainers, servers = with_role(workers, "TRAINER"), with_role(workers, "PSERVER")
    (listed,) = set(column(workers, "PADDLE_PSERVERS_IP_PORT_LIST"))
    assert sorted(listed.split(",")) == sorted(map(endpoint_of, servers))
    assert [entry[8] for entry in listed.split(",")] == list("223")
    assert set(column(workers, "PADDLE_TRAINER_ENDPOINTS")) == {
        ",".join(map(endpoint_of, trainers))
    }
    assert column(trainers, "PADDLE_TRAINER_ID") == column(trainers, "RANK") == list("012")
    assert column(trainers, "FLAGS_selected_gpus") == column(trainers, "LOCAL_RANK") == list("001")
    assert column(trainers, "GROUP_RANK") == list("011")
    assert {(t["WORLD_SIZE"], t["MASTER_ADDR"]) for t in trainers} == {("3", "127.0.0.3")}
    (barrier,) = set(column(workers, "PADDLE_GLOO_HTTP_ENDPOINT"))
    assert barrier.startswith("127.0.0.2:")
    nodes.finish()
    assert all((box.path / f"stopped.{server['pid']}").exists() for server in servers)
    logs = sorted(
        str(path.relative_to(box.path / "log")) for path in box.path.glob("log/*/*rlog.*")
    )
    assert logs == [
        *("a/serverlog.0", "a/serverlog.1", "b/serverlog.0"),
        *("b/workerlog.0", "c/workerlog.0", "c/workerlog.1"),
    ]


def test_a_server_that_dies_restarts_or_fails_all_nodes(box, port):
    nodes = counted(box, port, "--max_restart 1")
    for generation in (0, 1):
        servers = with_role(nodes.generation(generation, 6), "PSERVER")
        os.kill(next(server["pid"] for server in servers if server["NODE"] == "b"), signal.SIGKILL)
    failure = shared_failure(nodes, 137)
    assert failure["roles"] == {"trainer": 3, "server": 3}
    assert cause_of(failure) == (5, "exit") and failure["stopped"] == "0-4"


def test_a_node_whose_server_exits_with_0_waits_for_the_trainers(box, port):
    script = f'if os.environ["TRAINING_ROLE"] == "PSERVER":\n    sys.exit(ready())\n{REPORTER}'
    nodes = Nodes(box, f"{RUN} --master 127.0.0.1:{port} --nnodes 2 --run_mode ps", script)
    (server,) = nodes.join("a", flags="--trainer_num 0")
    nodes.start("b", "--server_num 0")
    await_words(server, "to finish")
    nodes.finish()


@pytest.fixture
def lists(port):
    """Hosts that interleave, and whose names begin alike. Servers need ports that are free."""
    return f"--servers 127.0.0.10:{port}", "127.0.0.1:1,127.0.0.11:2,127.0.0.1:3"


@pytest.mark.parametrize("trainers", ["--gloo_port {} --trainers", "--http_port {} --workers"])
def test_lists_need_no_master(box, lists, two_ports, trainers):
    line = f"{RUN} --server-timeout 0 {lists[0]} {trainers.format(two_ports)} {lists[1]}"
    nodes = Nodes(box, line, ROLE_SCRIPT)
    nodes.start("a", env={"POD_IP": "127.0.0.1"})
    server = nodes.start("s", "--host 127.0.0.10")
    await_words(server, "2 of 3 nodes joined; missing 127.0.0.11")
    other = box.run(f"{line},127.0.0.1:4 --host 127.0.0.11", nodes.script, status=2)
    assert "it was started with lists of 5 workers" in other.err
    nodes.start("b", "--host 127.0.0.11")
    workers = nodes.generation(0, 4)
    assert column(workers, "NODE") == list("abas")
    assert column(workers, "PADDLE_TRAINER_ID") == ["0", "1", "2", None]
    assert ",".join(map(endpoint_of, workers[:3])) == lists[1]
    assert set(column(workers, "PADDLE_GLOO_HTTP_ENDPOINT")) == {f"127.0.0.10:{two_ports}"}
    box.touch("fail.0.1")
    failure = shared_failure(nodes, 1)
    assert cause_of(failure) == (1, "exit") and failure["stopped"] == "0,2-3"


def test_heter_workers_and_coordinators_on_their_own_nodes(box, port, two_ports, more_ports):
    heter, coordinator = more_ports(2)
    line = f"""{RUN} --servers 127.0.0.2:{port} --workers 127.0.0.2:1 --http_port {two_ports}
        --heter_workers 127.0.0.3:{heter} --heter_devices cpu --server-timeout 0
        --coordinators 127.0.0.3:{coordinator}"""
    nodes = Nodes(box, line, ROLE_SCRIPT)
    nodes.start("a", "--host 127.0.0.2")
    nodes.start("b", "--host 127.0.0.3")
    workers = {worker["TRAINING_ROLE"]: worker for worker in nodes.generation(0, 4)}
    assert workers["HETER_TRAINER"]["NODE"] == workers["COORDINATOR"]["NODE"] == "b"
    assert workers["TRAINER"]["PADDLE_NEXT_HETER_TRAINER_IP_PORT_LIST"] == f"127.0.0.3:{heter}"
    assert workers["HETER_TRAINER"]["PADDLE_PREVIOUS_HETER_TRAINER_IP_PORT_LIST"] == "127.0.0.2:1"
    assert workers["PSERVER"]["PADDLE_COORDINATOR_ENDPOINTS"] == f"127.0.0.3:{coordinator}"
    nodes.finish()


def test_on_paddle_cloud_the_legacy_launcher_runs_the_script_once(box):
    cloud = {"PADDLE_TRAINERS": "10.0.0.1,10.0.0.2", "POD_IP": "10.0.0.2", "PADDLE_TRAINER_ID": 1}
    cloud |= {"TRAINER_PORTS_NUM": 2, "TRAINING_ROLE": "PSERVER"}
    (worker,) = box.variables("run --server_num 2 --worker_num 2", env=cloud)
    assert all(worker[name] == str(value) for name, value in cloud.items())


def test_rpc_logs_are_named_by_global_rank(box, port):
    line = f"run --run_mode rpc --master 127.0.0.1:{port} --nnodes 2 --nproc_per_node 2"
    nodes = Nodes(box, f"{line} --join-timeout {FOREVER}")
    nodes.join("ab")
    workers = nodes.generation(0, 4)
    assert column(workers, "PADDLE_TRAINER_ID") == list("0123")
    assert len(set(column(workers, "PADDLE_WORKER_ENDPOINT"))) == 4
    (master,) = set(column(workers, "PADDLE_MASTER_ENDPOINT"))
    assert master != f"127.0.0.1:{port}"
    nodes.finish()
    assert sorted(path.name for path in box.path.glob("log/b/workerlog.*")) == [
        "workerlog.2",
        "workerlog.3",
    ]


def test_trainers_that_have_finished_are_not_run_again_for_a_lost_coordinator(box, port):
    head = box.start(f"coordinator --master {port}")
    await_words(head, "coordinating at")
    line = f"{RUN} --master 127.0.0.1:{port} --nnodes 2 --run_mode ps --server-timeout {FOREVER}"
    nodes = Nodes(box, line, ROLE_SCRIPT)
    jobs = nodes.join("ab")
    nodes.generation(0, 4)
    box.touch("finish")
    for job in jobs:
        await_words(job, "the trainers have finished")
    head.send(signal.SIGKILL)
    head.finish(-signal.SIGKILL)
    nodes.finish()


def test_an_elastic_job_waits_for_a_role_that_it_has_lost(box, port):
    line = f"{RUN} --master 127.0.0.1:{port} --nnodes 1:2 --run_mode ps --server-timeout 0"
    nodes = Nodes(box, line, ROLE_SCRIPT)
    (trainer,) = nodes.join("a", flags="--server_num 0")
    nodes.start("b", "--trainer_num 0")
    nodes.generation(0, 2)
    nodes.kill("b")
    await_words(trainer, "no node with a server is left")
    nodes.start("c", "--trainer_num 0")
    assert nodes.names(1, 2) == "ac"
    nodes.finish()


def test_the_spare_that_has_the_lost_role_steps_in(box, port):
    line = f"{RUN} --master 127.0.0.1:{port} --nnodes 2 --run_mode ps --server-timeout 0"
    nodes = Nodes(box, line, ROLE_SCRIPT)
    for name, without in zip("abcd", ["server", "trainer"] * 2):
        nodes.join(name, flags=f"--{without}_num 0")
    nodes.generation(0, 2)
    nodes.kill("b")
    assert nodes.names(1, 2) == "ad"
    nodes.finish()


def test_a_barrier_that_is_chosen_keeps_off_the_listed_ports(box):
    line = "run --servers a:25000,a:25001 --workers b --host a --dry-run"
    assert "PADDLE_GLOO_HTTP_ENDPOINT=a:25002 " in box.run(line, box.script("")).out
