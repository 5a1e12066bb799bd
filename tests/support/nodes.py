"""Jobs on several nodes, which here are launchers on one machine."""

import json
import os
import shutil
import signal
import socket
import struct

from harness import children_of, read_events, state_of, wait_until

# Each worker tells what it was given. It then runs until `finish` exists, or fails when asked to.
REPORTER = """
GENERATION = int(os.environ["LONGBOAT_GENERATION"])
tell(f"run.{GENERATION}.{os.getpid()}", {**os.environ, "pid": os.getpid()})
while not os.path.exists("finish"):
    if os.path.exists(f"fail.{GENERATION}.{RANK}"):
        raise ValueError("bad batch")
    time.sleep(0.005)
"""


class Nodes:
    """Starts launchers with the same command, and finds out what their workers saw."""

    def __init__(self, box, line, script=REPORTER):
        self.box = box
        self.line = line
        self.script = box.script(script)
        self.jobs = {}

    def start(self, name, flags="", env=None, **options):
        line = f"{self.line} --log_dir log/{name} {flags}"
        (self.box.tmp / name).mkdir(exist_ok=True)
        env = {"NODE": name, "TMPDIR": self.box.tmp / name, **(env or {})}
        self.jobs[name] = self.box.start(line, self.script, env=env, **options)
        return self.jobs[name]

    def join(self, names, **options):
        """One after another, so that their order is known."""
        for name in names:
            job = self.start(name, **options)
            await_words(job, "nodes joined", "generation", "waits")
        return [self.jobs[name] for name in names]

    def generation(self, number, size):
        """What each of its workers saw, in the order of their ranks."""
        pattern = f"run.{number}.*"
        paths = wait_until(
            lambda: len(found := list(self.box.path.glob(pattern))) >= size and found
        )
        workers = [json.loads(path.read_text()) for path in paths]
        assert len(workers) == size
        return sorted(workers, key=lambda worker: int(worker.get("RANK", 1 << 30)))

    def names(self, number, size):
        return "".join(worker["NODE"] for worker in self.generation(number, size))

    def kill(self, name):
        """As when a container is killed."""
        job = self.jobs.pop(name)
        job.send(signal.SIGSTOP)
        supervisor = supervisor_of(job)
        os.kill(supervisor, signal.SIGSTOP)
        processes = [supervisor, *children_of(supervisor)]
        os.kill(supervisor, signal.SIGKILL)
        job.send(signal.SIGKILL)
        job.process.wait()
        wait_until(lambda: not any(map(state_of, processes)))  # a standby writes in the directory
        shutil.rmtree(self.box.tmp / name)

    def finish(self, status=0):
        self.box.touch("finish")
        return [job.finish(status) for job in self.jobs.values()]

    def events(self, name, event=None):
        (path,) = (self.box.path / "log" / name).rglob("events.jsonl")
        return read_events(path, event)


def await_words(job, *choices):
    def is_printed():
        ended = job.process.poll() is not None
        found = any(words in job.err for words in choices)
        assert found or not ended, job.err
        return found

    wait_until(is_printed)


def supervisor_of(job):
    (pid,) = children_of(job.pid)
    return pid


def greeting(version=5, side=0, token=0):
    return b"LONGBOAT" + struct.pack(">HBB", version, side, token) + os.urandom(32)


def connect(port):
    def attempt():
        try:
            return socket.create_connection(("127.0.0.1", port))
        except ConnectionRefusedError:
            return None

    return wait_until(attempt)
