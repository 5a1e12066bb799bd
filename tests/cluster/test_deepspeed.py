"""`longboat deepspeed` with a hostfile, through real sshd hosts."""

import json
import os
import re
import signal

import pytest
from harness import read_each, wait_until
from sshd import Site

TRAINING = """
import longboat, torch, torch.distributed as dist

dist.init_process_group("gloo")
RANK = dist.get_rank()
model = torch.nn.Linear(1, 1, bias=False)
ddp = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
with longboat.State(model=ddp, optimizer=optimizer, every=1) as state:
    first = state.step
    for step in range(first, 40):
        if (ATTEMPT, RANK, step) == (0, 2, 20):
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        (ddp(torch.ones(1)) - RANK).square().backward()
        optimizer.step()
        state.commit()
names = "HOST_ALIAS CUDA_VISIBLE_DEVICES CROSS_RANK HF_TOKEN NCCL_DEBUG"
tell(f"result.{RANK}", [first > 0, round(model.weight.item(), 3), *map(os.getenv, names.split())])
dist.destroy_process_group()
"""


@pytest.fixture
def site(box, network):
    """Its hosts have the working directory, and no Longboat."""
    site = Site(box, network)
    site.hidden.remove(box.path.resolve())
    site.host("one", "tcsh"), site.host("two", "bash")
    (box.path / "hostfile").write_text("one slots=1\nunused slots=8\ntwo slots=4\n")
    yield site
    try:
        box.await_silence()
    finally:
        site.close()


def start(site, flags, script, **env):
    line = f"deepspeed --hostfile hostfile --include one@two:1,3 {flags}"
    env["PDSH_SSH_ARGS_APPEND"] = f"-F {site.config}"
    return site.start(line, site.box.script(script), env=env)


def test_hosts_of_two_sizes_train_through_a_kill(site, box):
    (box.path / ".deepspeed_env").write_text("HF_TOKEN=it's ${HOST_ALIAS}!\n")
    start(site, "--max-restarts 1 --state-dir kept", TRAINING, NCCL_DEBUG="WARN").finish()
    assert [box.told(f"result.{rank}") for rank in range(3)] == [
        [True, 1.0, host, devices, node, f"it's {host}!", "WARN"]
        for host, devices, node in [("one", "0", "0"), ("two", "1,3", "1"), ("two", "1,3", "1")]
    ]
    assert json.loads(box.run("checkpoint inspect kept --json").out)
    assert [host.logins for host in site.hosts] == [1, 1]


def test_a_secret_is_on_no_command_line_and_stop_reaches_every_host(site, box):
    secret = os.urandom(8).hex()
    (box.path / ".deepspeed_env").write_text(f"HF_TOKEN={secret}\nWANDB_API_KEY={secret}$HOME\n")
    job = start(site, "--name sweep", 'RANK = os.environ["RANK"]; ready(); hang()')
    box.ready(3)
    assert not any(secret.encode() in words for words in read_each("/proc", "cmdline").values())
    site.run("stop", wait_until(lambda: re.search(r"job (sweep-\S+) runs on", job.err))[1])
    job.finish(128 + signal.SIGTERM)
    wait_until(lambda: not [path for host in site.hosts for path in host.jobs.rglob("job.json")])


def test_the_report_names_the_rank_and_the_line_on_another_host(site):
    job = start(site, "", 'assert os.environ["RANK"] != "2", "on purpose"\nhang()').finish(1)
    assert "rank 2" in job.err and 'worker.py", line' in job.err


@pytest.mark.parametrize("is_stopped", [False, True])
def test_an_elastic_job_goes_on_without_a_host(site, box, is_stopped):
    script = 'tell("{RANK}.of.{WORLD_SIZE}.{CROSS_SIZE}".format(**os.environ)); wait_for("finish")'
    job = start(site, "--nnodes 1:2 --name sweep", script)
    box.told("2.of.3.2")
    assert not (box.path / "0.of.1.1").exists()
    site.hosts[1].power_off()
    box.told("0.of.1.1")
    if is_stopped:
        site.run("stop", re.search(r"job (sweep-\S+) runs on", job.err)[1])
    else:
        box.touch("finish")
    job.finish(128 + signal.SIGTERM if is_stopped else 0)
