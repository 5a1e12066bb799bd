"""Made-up events, for jobs that are too long or too large to run."""

import json

EPOCH = 1_798_200_000


class FakeJob:
    """Each call adds what launchers would record. Times are seconds from the job's start."""

    def __init__(self, nodes, spares=0, script="train.py", job_id="fake-job", host="gpu-{:03}"):
        self.hosts = [host.format(node) for node in range(nodes + spares)]
        self.events = [[] for _ in self.hosts]
        self.members = list(range(nodes))
        self.number = -1
        for node, name in enumerate(self.hosts):
            self.add(
                [node],
                0,
                "job_started",
                name=f"20261225-120000-{node:06}",
                dialect="torchrun",
                job_id=job_id,
                host=name,
                pid=4000 + node,
                script=script,
                nodes=nodes,
                node_rank=-1 if len(self.hosts) > 1 else 0,
                max_restarts=5000,
                log_dir=f"/logs/{name}",
            )

    def add(self, indexes, time, event, **fields):
        for node in indexes:
            self.events[node].append({"version": 1, "time": EPOCH + time, "event": event, **fields})

    def start(self, time, members=None):
        self.members = members or self.members
        self.number += 1
        self.started = time
        for rank, node in enumerate(self.members):
            self.add(
                [node],
                time,
                "attempt_started",
                attempt=self.number,
                store_port=20000 + self.number,
                first_rank=rank,
                pids=[5000 + self.number],
                nodes=len(self.members),
                node_rank=rank,
            )

    def stop(self, time, first, last=None):
        """`first` and `last` are the times of heartbeats."""
        self.add(self.members, time, "workers_signalled", attempt=self.number, signal=15)
        beats = {"first_heartbeat": EPOCH + first, "last_heartbeat": EPOCH + (last or time)}
        self.add(self.members, time, "attempt_ended", attempt=self.number, step=int(time), **beats)

    def fail(self, time, first, rank=0, error="ValueError: bad batch", **more):
        self.stop(time, first, time - more.get("hang", {}).get("seconds", 0))
        cause = {
            "rank": rank,
            "node_rank": rank,
            "host": self.hosts[self.members[rank]],
            "reason": "hung" if "hang" in more else "exit",
            "exit_code": 1,
            "exception": error,
            "lines": ['File "train.py", line 27, in <module>', error],
            "log": f"/logs/{self.hosts[self.members[rank]]}/workerlog.0",
        }
        self.add(
            self.members,
            time,
            "attempt_failed",
            attempt=self.number,
            seconds=time - self.started,
            status=1,
            cause=cause,
            witness=rank,
            nodes=len(self.members),
            next={"action": "restart", "restarts": self.number, "max_restarts": 5000},
            **more,
        )

    def lose(self, time, first, node):
        self.members = [member for member in self.members if member != node]
        self.add(self.members, time, "membership_changed", what=f"{self.hosts[node]} was lost")
        self.stop(time, first)

    def end(self, time, first=None, outcome="succeeded", status=0, error=None):
        if first is not None:
            self.stop(time, first)
        self.add(self.members, time, "job_ended", status=status, outcome=outcome, error=error)

    def write(self, directory, only=None):
        """As a log directory that the launchers share."""
        for node in range(len(self.hosts)) if only is None else only:
            own = directory / f"host.{node}" / "longboat" / self.events[node][0]["name"]
            own.mkdir(parents=True)
            lines = [json.dumps(event) + "\n" for event in self.events[node]]
            (own / "events.jsonl").write_text("".join(lines))
        return directory


def eventful_job():
    """1,000 s: 5 waiting, 15 starting, 30 recovering, 60 hung, and 890 training."""
    fake = FakeJob(nodes=3, spares=1)
    fake.start(5)
    fake.fail(200, first=20, rank=1)
    fake.start(201)
    fake.fail(500, first=204, rank=2, hang={"seconds": 60, "summary": "rank 2 is in load_batch"})
    fake.start(501)
    fake.lose(750, first=506, node=1)
    fake.start(750, members=[0, 3, 2])
    fake.end(1000, first=770)
    return fake


def long_job_with_failures(nodes, failures, seconds=21 * 86400):
    fake = FakeJob(nodes)
    each = seconds / (failures + 1)
    for i in range(failures):
        fake.start(i * each)
        error = "RuntimeError: CUDA error" if i % 3 else "OSError: [Errno 5] Input/output error"
        fake.fail((i + 1) * each - 1, first=i * each + 40, rank=i * i % nodes, error=error)
    fake.start(failures * each)
    fake.end(seconds, first=failures * each + 40)
    return fake
