"""`--nnodes auto` under a real Slurm, whose node names do not resolve."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import DUMP, LONGBOAT, column, wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost=n3(10.77.0.3)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
MailProg=/bin/true
NodeName=n[1-2] NodeAddr=10.77.0.[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def srun(network):
    """Returns the options with which the sandbox starts srun."""
    hosts = [network.host() for _ in range(3)]
    folder = Path(tempfile.mkdtemp(dir="/tmp"))  # munge wants all above its socket open to all
    folder.chmod(0o755)
    env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": "/usr/bin:/bin:/usr/sbin:/sbin"}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    daemons = []

    def start(command):
        with (network.folder / "slurm.log").open("ab") as log:
            daemons.append(subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd=folder))

    def idle_nodes():
        command = hosts[2].command("sinfo", "--noheader", "--states=idle", "--format=%D")
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()

    try:
        subprocess.run(["mungekey", "-c", "-k", folder / "key"], check=True, env=env)
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        start(["munged", "--foreground", f"--socket={folder}/munge.sock", *files])
        wait_until((folder / "munge.sock").exists)
        start(hosts[2].command("slurmctld", "-D"))
        for host in hosts[:2]:
            (folder / host.name).mkdir()
            start(host.command("slurmd", "-D", "-N", host.name))
        wait_until(lambda: idle_nodes() == "2")
        yield {"program": hosts[2].command("srun"), "env": {"SLURM_CONF": env["SLURM_CONF"]}}
    finally:
        for daemon in reversed(daemons):
            daemon.kill()
            daemon.wait()
        shutil.rmtree(folder)


def test_srun_and_nnodes_auto_are_a_whole_job(box, srun):
    for command in ("run", "torchrun"):
        line = f"-N2 {LONGBOAT} {command} --nnodes auto --nproc_per_node 2"
        box.run(line, box.script(DUMP), **srun)
        workers = [worker["env"] for worker in box.seen()]
        assert column(workers, "SLURMD_NODENAME") == ["n1", "n1", "n2", "n2"]
        assert {(w["WORLD_SIZE"], w["MASTER_ADDR"]) for w in workers} == {("4", "10.77.0.1")}
        for path in box.path.glob("seen.*"):
            path.unlink()

    box.run(f"-N1 -w n2 {LONGBOAT} run --nnodes auto", box.script(DUMP), **srun)
    assert json.loads(box.read("seen.0"))["env"]["WORLD_SIZE"] == "1"

    script = box.script("sys.exit(5) if RANK else hang()")
    failed = box.run(f"-N2 {LONGBOAT} run --nnodes auto", script, status=5, **srun)
    assert failed.err.count("job failed: rank 1 exited with status 5") == 2
