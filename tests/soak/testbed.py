"""The hosts, disks, etcd and launchers of one job."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from disk import Disk
from etcd import Etcd
from fleets import PACKAGE
from hanging_disk import HangingDisk
from harness import LONGBOAT, Sandbox
from jobs import tables
from network import Network
from node import EVENT_PREFIX, Node
from tail import Tail

HERE = Path(__file__).resolve().parent
SCRIPTS = {
    "torch": "with_torch.py",
    "paddle": "with_paddle.py",
    "sync": "with_sync_fleet.py",
    "async": "with_async_fleet.py",
    "resuming": "with_resuming_fleet.py",
}
# For what should never run out, however busy the machine is.
AMPLE = 60


class Testbed:
    def __init__(self, directory, job, node_timeout, hang_timeout):
        self.job, self.node_timeout, self.hang_timeout = job, node_timeout, hang_timeout
        self.join_timeout = 10 * AMPLE if job.restarts else 3 * node_timeout
        self.box = Sandbox(directory)
        self.path = self.box.path
        self.box.touch("journal")
        (self.path / "trainers").mkdir()
        self.journal = Tail(self.path / "journal")
        self.network = Network(directory)
        self.checkpoints = Disk(self.path / "checkpoints", 64 if job.has_state else 8)
        self.disks = [self.checkpoints]
        self.etcd = self.start_etcd(directory) if job.has_etcd else None
        hosts = [self.network.host() for _ in range(job.hosts)]
        self.head = self.make_head() if job.meeting == "alone" else None
        first = self.head.host if self.head else hosts[0]
        self.place = self.etcd.endpoints if self.etcd else f"{first.address}:7000"
        self.hanging_disk = None
        self.launchers = [self.make_launcher(host) for host in hosts]
        self.nodes = self.launchers + [self.head] * bool(self.head)

    def start_etcd(self, directory):
        etcd = Etcd(self.network, 3)
        self.disks.append(Disk(directory / "etcd", 1024))  # it reserves much, and syncs often
        etcd.directory = self.disks[-1].path
        return etcd.start()

    def environment(self, **more):
        package = {**PACKAGE, "PYTHONPATH": f"{PACKAGE['PYTHONPATH']}:{HERE}"}
        del package["PYTHONDONTWRITEBYTECODE"]  # each of a thousand starts would compile it anew
        merged = {**self.box.env, **package, "OMP_NUM_THREADS": 1, "LONGBOAT_TOKEN": "soak" * 8}
        return {name: str(value) for name, value in {**merged, **more}.items()}

    def make_head(self):
        words = ["coordinator", "--master", 7000, "--join-timeout", self.join_timeout]
        return Node(self.network.host(), words, self.path, self.environment())

    def make_launcher(self, host):
        disk = Disk(self.path / host.name, 32)
        self.disks.append(disk)
        (disk.path / "tmp").mkdir()
        line = f"{self.dialect()} {self.rules()} --show-ranks none"
        logs = disk.path / "log"
        if self.job.has_hanging_disk and not self.hanging_disk:
            self.hanging_disk = HangingDisk(disk.path)
            logs = self.hanging_disk.mount / "log"
        words = [*line.split(), "--log_dir", logs, *self.program()]
        return Node(host, words, self.path, self.environment(TMPDIR=disk.path / "tmp"), disk)

    def dialect(self):
        if self.job.uses_torch:
            return f"""torchrun --rdzv-backend {"etcd" if self.etcd else "c10d"} --rdzv-id soak
                --rdzv-endpoint {self.place} --rdzv-conf last_call_timeout=1 --redirects 3
                --event-log-handler console"""
        return f"""run --master {"etcd://" * bool(self.etcd)}{self.place} --job_id soak
            --log_level DEBUG {"--server_num 1 --trainer_num 1" * self.job.has_servers}
            {"--elastic_timeout 1" * (len(self.job.sizes) > 1)}"""

    def rules(self):
        job = self.job
        return f"""--nnodes {job.nnodes} --max-restarts {10000 * job.restarts} --restart-backoff 0
            --max-node-failures 0 --node-timeout {self.node_timeout}
            --hang-timeout {self.hang_timeout} --startup-timeout {AMPLE}
            --shutdown-timeout {2 * self.node_timeout} --port-check-timeout {AMPLE}
            --join-timeout {self.join_timeout}
            {"--replace-nodes" * job.replaces_nodes} {"--standby" * job.standby}"""

    def program(self):
        """Servers are `longboat serve`, which needs no Python. Its greeting goes to a file, since
        any output ends the time that a job has for its start."""
        trainer = HERE / "jobs" / SCRIPTS[self.job.workload]
        if not self.job.has_servers:
            return [trainer]
        (self.path / "tables.json").write_text(json.dumps(tables.OPT_INFO[self.job.workload]))
        script = self.box.shell_script(f"""
            [ "$TRAINING_ROLE" = TRAINER ] && exec {shlex.join([sys.executable, str(trainer)])}
            exec {shlex.quote(LONGBOAT)} serve --config tables.json 2>>servers.log
        """)
        return [script]

    def coordinator(self):
        """Its node, or None while there is none."""
        if not self.etcd:
            return self.head or self.launchers[0]
        answer = self.etcd.ctl("get --consistency=s --print-value-only /longboat/soak/coordinator")
        address = json.loads(answer.stdout or "{}").get("host")
        return next((node for node in self.launchers if node.host.address == address), None)

    def trainers(self):
        return [pid for node in self.launchers for pid in node.workers("trainer")]

    def all_events(self, name):
        """Of launchers that are gone too."""
        tails = [Tail(path, EVENT_PREFIX) for path in self.path.glob("*.console")]
        return [event for tail in tails for event in tail.read() if event["event"] == name]

    def note(self, what, **facts):
        """Among the trainers' records, so that the journal tells the whole story in order."""
        with self.journal.path.open("ab", buffering=0) as file:
            record = {"time": round(time.time(), 3), "what": what, **facts}
            file.write(json.dumps(record).encode() + b"\n")

    def watch_for(self, what):
        """Returns a function that gives the records of that kind from now on."""
        start = len(self.journal.read())
        return lambda: [record for record in self.journal.read()[start:] if record["what"] == what]

    def close(self):
        self.box.kill_all()
        if self.hanging_disk:
            self.hanging_disk.close()
            subprocess.run(["umount", "--lazy", self.hanging_disk.mount], check=True)
        if self.etcd:
            self.etcd.close()
            for member in self.etcd.directory.glob("*/member"):
                shutil.rmtree(member)
        self.network.close()
        for disk in self.disks:
            disk.keep_files()
