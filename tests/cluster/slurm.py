"""A real Slurm: the nodes n1 and n2, whose names do not resolve, and a login node n3."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from harness import PATIENCE, read_each, state_of, wait_until

# A requeued job is held for cred_expire seconds, which cannot be fewer.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=n3(10.77.0.3)
SlurmUser=root
AuthInfo=socket={directory}/munge.sock,cred_expire=5
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/%n
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
KillWait=600
MailProg=/bin/true
NodeName=n[1-2] NodeAddr=10.77.0.[1-2] CPUs=4 RealMemory=1000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, network):
        self.network = network
        self.hosts = {host.name: host for host in (network.host() for _ in range(3))}
        self.login = self.hosts["n3"]
        # munge wants all above its socket open to all.
        self.directory = Path(tempfile.mkdtemp(dir="/tmp"))
        self.directory.chmod(0o755)
        self.env = {"SLURM_CONF": str(self.directory / "slurm.conf")}
        self.own_env = {**self.env, "PATH": "/usr/bin:/bin:/usr/sbin:/sbin"}
        self.daemons = {}

    def start(self):
        directory = self.directory
        (directory / "slurm.conf").write_text(CONFIGURATION.format(directory=directory))
        # Any devices can stand in for GPUs.
        (directory / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        subprocess.run(["mungekey", "-c", "-k", directory / "key"], check=True, env=self.own_env)
        files = [f"--{name}-file={directory}/{name}" for name in ("key", "pid", "seed")]
        self.spawn("munge", ["munged", "--foreground", f"--socket={directory}/munge.sock", *files])
        wait_until((directory / "munge.sock").exists)
        self.start_controller()
        self.mend()

    def spawn(self, name, command):
        with (self.network.directory / f"{name}.log").open("ab") as log:
            self.daemons[name] = subprocess.Popen(
                command, env=self.own_env, stdout=log, stderr=log, cwd=self.directory
            )

    def start_controller(self):
        self.spawn("controller", self.login.command("slurmctld", "-D"))

    def stop_controller(self):
        self.daemons["controller"].terminate()
        self.daemons.pop("controller").wait(PATIENCE)

    def hidden_from(self, node):
        """A directory whose contents that node cannot see."""
        return self.directory / f"not-on-{node}"

    def start_node(self, node):
        for path in (self.directory / node, self.hidden_from(node)):
            path.mkdir(exist_ok=True)
        script = 'mount -t tmpfs tmpfs "$0" && exec slurmd -D -N "$1"'
        self.spawn(node, self.hosts[node].command("sh", "-c", script, self.hidden_from(node), node))

    def processes_on(self, node):
        """Only what these tests have started is in its namespace."""
        host = self.hosts[node]
        namespace = os.readlink(f"/proc/{host.pid}/ns/net")
        namespaces = read_each("/proc", "ns/net", os.readlink)
        found = [pid for pid, own in namespaces.items() if own == namespace]
        return [pid for pid in found if pid != host.pid and state_of(pid)]

    def crash(self, node):
        """All of its processes stop before any dies, so none can tell of the others."""
        while pids := self.processes_on(node):
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    with suppress(ProcessLookupError):
                        os.kill(pid, number)
        if node in self.daemons:
            self.daemons.pop(node).wait()

    def mend(self):
        """Starts the nodes that have crashed, and waits until both are idle."""
        for node in {"n1", "n2"} - set(self.daemons):
            self.start_node(node)
        wait_until(lambda: self.ask("sinfo -h -p all -o %D,%t", check=False) == "2,idle")

    def ask(self, line, *words, check=True):
        command = self.login.command(*line.split(), *words)
        options = {"env": self.own_env, "cwd": self.directory, "timeout": PATIENCE}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def close(self):
        for node in self.hosts:
            self.crash(node)
        for daemon in self.daemons.values():
            daemon.kill()
            daemon.wait()
        shutil.rmtree(self.directory)
