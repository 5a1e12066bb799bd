"""The connection to the launcher: its settings, the socket, and running the command again.

src/supervise/standby/shim.h describes the other end.
"""

from __future__ import annotations

import _json
import _signal  # type: ignore[import-not-found]
import fcntl
import os
import select
import sys

from .variables import changed, difference

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

HIGH_DESCRIPTOR = 200  # so that the script's descriptors get their usual numbers
MAX_LINE_BYTES = 900
FOREVER = -1


class JsonOptions:
    strict = True
    object_hook = object_pairs_hook = None
    parse_int = int
    parse_float = parse_constant = float


def to_json(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{to_json(k)}:{to_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, str):
        return _json.encode_basestring_ascii(value)
    return "null" if value is None else str(value).lower()


def read_file(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def parse_variables(block: bytes) -> dict[bytes, bytes]:
    pairs = (entry.partition(b"=") for entry in block.split(b"\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def dup_high(descriptor: int) -> int:
    """A copy that children do not inherit."""
    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, HIGH_DESCRIPTOR)
    except OSError:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)


def descriptors() -> dict[int, str]:
    """What each open descriptor refers to."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        try:
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
        except OSError:  # that of the listing itself
            continue
    return found


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except Exception:
            continue


class Launcher:
    def __init__(self, settings: str, directory: str) -> None:
        options: Any = JsonOptions()
        self.settings: dict[str, Any] = _json.make_scanner(options)(settings.strip(), 0)[0]
        self.role: str = self.settings["role"]
        self.directory = directory
        self.pid = os.getpid()
        self.command = read_file("/proc/self/cmdline").split(b"\0")[:-1]
        self.program = sys.executable
        self.cwd = os.getcwd()
        self.mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [])
        self.ignored = {n for n in range(1, 32) if _signal.getsignal(n) == _signal.SIG_IGN}
        self.socket = self.variables_fd = -1
        self.taken_over = False
        # As the launcher gave them, without what Python and .pth files have added.
        self.variables = parse_variables(read_file("/proc/self/environ"))
        self.variables.pop(b"LONGBOAT_STANDBY", None)

    def is_helper(self) -> bool:
        """Whether a wrapper has run this Python for its own purposes. In doubt it has not, since a
        standby that is taken for a helper would run the script."""
        name = os.path.splitext(os.path.basename(self.settings["script"] or ""))[0]
        return (
            self.pid != os.getsid(0)
            and sys.argv[0] in ("-c", "-m")
            and not any(name.encode() in word for word in self.command)
        )

    def hide_settings(self) -> None:
        """Hides the descriptors and the PYTHONPATH entry that the launcher added for the shim."""
        self.socket = dup_high(self.settings["socket"])
        self.socket_inode = os.fstat(self.socket).st_ino
        if self.role == "standby":
            self.variables_fd = dup_high(self.settings["variables"])
            os.close(self.settings["variables"])
        os.close(self.settings["socket"])
        self.inherited = descriptors()
        for variables in (self.variables, os.environb):
            # A wrapper around Python may have added directories of its own.
            directories = variables.pop(b"PYTHONPATH", b"").split(b":")
            rest = [f for f in directories if os.path.abspath(os.fsdecode(f)) != self.directory]
            if rest or self.settings["pythonpath"] is not None:
                variables[b"PYTHONPATH"] = b":".join(rest)

    def connected(self) -> bool:
        """The script may have closed the socket, and given its number to something else."""
        try:
            return os.fstat(self.socket).st_ino == self.socket_inode
        except OSError:
            return False

    def close(self) -> None:
        if self.connected():
            os.close(self.socket)
        self.socket = -1

    def send(self, line: str) -> bool:
        text = " ".join(line.split()).encode(errors="replace")[:MAX_LINE_BYTES]
        valid_utf8 = text.decode(errors="ignore").encode()
        try:
            return self.connected() and os.write(self.socket, valid_utf8 + b"\n") > 0
        except OSError:
            return False

    def poll_socket(self, seconds: float) -> int:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return sum(events for _, events in poll.poll(seconds * 1000))

    def wants_takeover(self, seconds: float = 0) -> bool:
        """True too if the launcher has gone."""
        return bool(self.poll_socket(seconds))

    def accept_takeover(self) -> None:
        """Takes the worker's variables, or exits if this standby is not wanted."""
        # The byte stays unread, or a wrapper's next Python would wait for ever for another.
        if self.poll_socket(FOREVER) != select.POLLIN:
            os._exit(0)
        self.taken_over = True
        # Only what has changed is taken, since a wrapper such as pyenv's has added its own.
        both = os.pread(self.variables_fd, os.fstat(self.variables_fd).st_size, 0)
        old, new = map(parse_variables, both.split(b"\0\0", 1))
        self.variables = changed(self.variables, difference(old, new))
        os.close(self.variables_fd)

    def start_cold(self, reason: str) -> NoReturn:
        """After a takeover this process does it. Before one it exits, and the launcher does."""
        if not self.taken_over:
            if not self.wants_takeover():
                self.send(f"unfit {reason}")
                os._exit(0)
            self.accept_takeover()
        # Now, since the launcher may start the next standby before this has begun a new one.
        try:  # noqa: SIM105 - the shim imports as little as it can
            os.unlink(self.settings["import_log"])
        except OSError:
            pass
        if not self.send(f"cold {reason}"):
            os.write(2, f"longboat: starting cold: {reason}\n".encode(errors="replace"))
            self.socket = os.open(os.devnull, os.O_RDWR)
        self.reexec({"role": "worker"})

    def reexec(self, changes: dict[str, object]) -> NoReturn:
        _signal.setitimer(_signal.ITIMER_REAL, 0)
        for number in set(range(1, 32)) - self.ignored:
            if _signal.getsignal(number) == _signal.SIG_IGN:
                _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, self.mask)
        os.chdir(self.cwd)
        kept = {
            "socket": self.socket,
            **({} if self.taken_over else {"variables": self.variables_fd}),
        }
        for descriptor, target in descriptors().items():
            stays = descriptor <= 2 or self.inherited.get(descriptor) == target
            os.set_inheritable(descriptor, stays or descriptor in kept.values())
        own = self.variables.get(b"PYTHONPATH")
        variables = {
            **self.variables,
            b"PYTHONPATH": os.fsencode(self.directory) + (b":" + own if own else b""),
            b"LONGBOAT_STANDBY": to_json({**self.settings, **kept, **changes}).encode(),
        }
        os.execve(self.program, self.command, variables)
