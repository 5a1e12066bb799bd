"""A host with the launcher or coordinator that it runs, which can be started again and again."""

import json
import os
import socket
import subprocess
from contextlib import suppress

import procfs
from tail import Tail

EVENT_PREFIX = b"longboat: "
NEW_PIDS = "server_restarted", "worker_replaced"
STATUS = 0  # the control socket's topic


class Node:
    def __init__(self, host, words, directory, env, disk=None):
        """A lone coordinator has no disk."""
        self.host, self.name, self.disk = host, host.name, disk
        self.words, self.directory, self.env = words, directory, env
        self.lives = 0
        self.is_down = False  # by a fault

    def start(self):
        self.lives += 1
        self.is_down = False
        self.console = self.directory / f"{self.name}.{self.lives}.console"
        with self.console.open("wb") as console:
            self.process = subprocess.Popen(
                [*self.host.longboat, *map(str, self.words)],
                cwd=self.directory,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=console,
                start_new_session=True,
            )
        self.pid = self.process.pid
        # From the console, which a full disk does not touch.
        self.tail = Tail(self.console, EVENT_PREFIX)

    def events(self, *names):
        return [event for event in self.tail.read() if event["event"] in names]

    def has_started(self):
        if self.disk:
            return bool(self.events("job_started"))
        return "coordinating at" in self.said()

    def said(self):
        lines = self.console.read_text(errors="replace").splitlines()
        return "\n".join(line for line in lines if not line.startswith("longboat: {"))

    def own_processes(self):
        """The guardian and the supervisor."""
        return procfs.tree_of(self.pid)[:2]

    def attempt(self):
        """The latest `attempt_started`, with the pids of now, unless that attempt has ended."""
        attempt = None
        for event in self.events("attempt_started", "attempt_ended", *NEW_PIDS):
            if event["event"] in NEW_PIDS:
                attempt["pids"][attempt["ranks"].index(event["rank"])] = event["pid"]
            else:
                attempt = {**event, "pids": [*event["pids"]]} if "pids" in event else None
        return attempt

    def workers(self, role, is_live=procfs.is_live):
        attempt = self.attempt() or {"pids": [], "ranks": []}
        return [
            pid
            for pid, rank in zip(attempt["pids"], attempt["ranks"])
            if (rank < attempt["roles"]["trainer"]) == (role == "trainer") and is_live(pid)
        ]

    def roll_call(self):
        """What each launcher that this one can reach says of itself, by its pid."""
        (started,) = self.events("job_started")
        with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as line:
            directory = os.open(started["control"], os.O_PATH)  # its path may be too long to dial
            try:
                line.connect(f"/proc/self/fd/{directory}/control")
            finally:
                os.close(directory)
            line.sendall(json.dumps({"query": STATUS, "params": {}}).encode() + b"\n")
            reply = json.loads(line.makefile().readline())
            return {answer["pid"]: answer for answer in reply.get("answers", [])}
        return {}
