"""Real training in every mode, on two hosts that have the same name, no DNS and a dead proxy."""

import re

import pytest
from fleets import PACKAGE, fleet_script, sums
from frameworks import older_paddle, results
from harness import ROOT

EXAMPLES = ROOT / "examples"
PROXY = dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY"], "http://10.77.0.99:3128")


def run_on_both(box, network, line, *words, env=None, name_maps_to="127.0.1.1"):
    hosts = network.host("worker", name_maps_to), network.host("worker", name_maps_to)
    first = f"[{hosts[0].address6}]" if network.ipv6 else hosts[0].address
    line = line.format(first=first, second=hosts[1].address)
    env = {**PACKAGE, **PROXY, "LONGBOAT_TOKEN": "a" * 32, **(env or {})}
    jobs = [
        box.start(f"{line} --log_dir {name}", *words, program=host.longboat, env=env)
        for name, host in zip("ab", hosts)
    ]
    return [job.finish() for job in jobs]


def accuracy(job):
    return float(re.search(r"test accuracy: (\S+)", job.out)[1])


@pytest.mark.parametrize(
    ("line", "example"),
    [
        ("run --master {first}:7000 --max_restart 1", "train_paddle.py"),
        ("torchrun --master-addr {first} --max-restarts 1", "train_torch.py"),
    ],
)
def test_collective_training_recovers_from_a_crash_on_the_other_host(box, network, line, example):
    words = EXAMPLES / example, "--epochs", 8, "--checkpoint", "saved", "--crash-at", 4
    jobs = run_on_both(box, network, f"{line} --nnodes 2", *words)
    assert all("attempt failed: rank 1 was killed by SIGKILL" in job.err for job in jobs)
    assert re.search(r"training from step 7[67], ", jobs[0].out) and accuracy(jobs[0]) > 0.9


def test_paddle_trains_on_listed_nodes(box, network):
    words = EXAMPLES / "train_paddle.py", "--epochs", 4
    assert accuracy(run_on_both(box, network, "run --ips {first},{second}", *words)[0]) > 0.85


def test_pytorch_trains_over_ipv6(box, network):
    network.ipv6 = True
    line = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint {first}:7000"
    jobs = run_on_both(box, network, line, EXAMPLES / "train_torch.py", "--epochs", 4)
    assert "at fd77::2" in jobs[1].err and accuracy(jobs[0]) > 0.85


def test_paddles_check_runs_on_two_nodes(box, network):
    jobs = run_on_both(box, network, "run --master {first}:7000", "run_check")
    assert all("Distributed training completed" in job.out for job in jobs)


RPC = "run --run_mode rpc --master {first}:7000 --nnodes 2"
ASK_THE_OTHER = """
print("peer", rpc.rpc_sync(f"worker{1 - RANK}", os.getenv, ("PADDLE_WORKER_ENDPOINT",)))
rpc.shutdown()
"""


@pytest.mark.parametrize(
    ("start", "env"),
    [
        (
            "import torch.distributed.rpc as rpc\n"
            'rpc.init_rpc(f"worker{RANK}", rank=RANK, world_size=2)',
            {},
        ),
        (
            'import paddle.distributed.rpc as rpc\nrpc.init_rpc(f"worker{RANK}")',
            older_paddle("3.1.0"),
        ),
    ],
    ids=["torch", "paddle"],
)
def test_rpc(box, network, start, env):
    run_on_both(box, network, RPC, box.script(start + ASK_THE_OTHER), env=env)
    assert "peer 10.77.0.2:" in box.read("a/workerlog.0")
    assert "peer 10.77.0.1:" in box.read("b/workerlog.1")


@pytest.mark.parametrize(
    "cast",
    [
        "--master {first}:7000 --nnodes 2 --server_num 1 --trainer_num 1",
        "--servers {first}:6170,{second}:6170 --trainers {first}:6171,{second}:6171",
        "--servers {first}:6170,{second}:6170 --workers {first},{second}",
    ],
    ids=["counts", "lists", "legacy"],
)
def test_paddles_own_parameter_server(box, network, cast):
    env = {**older_paddle("3.0.0"), "PADDLE_WITH_GLOO": 1}
    words = EXAMPLES / "train_paddle_ps.py", "--epochs", 15
    line = f"run {cast} --server-timeout 0"
    jobs = run_on_both(box, network, line, *words, env=env, name_maps_to="address")
    assert "/etc/hosts" not in jobs[0].err
    logs = [results(box.read(f"{name}/workerlog.0")) for name in "ab"]
    losses = [[float(line.split()[-1]) for line in log] for log in logs]
    untrained = max(own[0] for own in losses)  # a trainer that is late finds a trained model
    assert all(len(own) == 15 and own[-1] < untrained * 0.8 for own in losses)


def test_longboats_servers_train_across_hosts_and_one_starts_again_alone(box, network):
    worker = """
        fleet.table(0).push(range(1000), np.ones((1000, 2)))
        fleet.save_model("model")
        if RANK == 0:
            wait_for("server.1.0")
            os.kill(json.loads(Path("server.1.0").read_text()), signal.SIGKILL)
            wait_for("server.1.1")
        fleet.barrier_worker()
        assert ATTEMPT == 0 and (fleet.table(0).pull(range(1000)) == 2).all()
    """
    options = {"tables": [sums()], "checkpoint_dir": "auto", "checkpoint_interval": 3600}
    script = fleet_script(box, options, worker)
    line = "run --master {first}:7000 --nnodes 2 --server_num 1 --trainer_num 1 --max_restart 1"
    jobs = run_on_both(box, network, line, script, env=PACKAGE)
    assert sum("starts again alone" in job.err for job in jobs) == 1
