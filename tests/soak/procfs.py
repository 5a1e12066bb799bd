"""What the kernel says of processes and sockets. Trainers import this, so it imports little."""

import os
import signal
from contextlib import suppress
from pathlib import Path

EXITING = 0x4  # among a task's flags


def status_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def state_of(pid):
    with suppress(OSError):
        return status_of(pid)["State"][0]
    return "X"


def is_live(pid):
    """It is neither stopped nor dead, and no signal has doomed it."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        status = status_of(pid)
        pending = int(status["SigPnd"], 16) | int(status["ShdPnd"], 16)
        is_doomed = int(fields[5]) & EXITING or pending & 1 << signal.SIGKILL - 1
        return state not in "TZX" and not is_doomed
    return False


def are_gone(pids):
    return all(state_of(pid) in "ZX" for pid in pids)


def dying():
    """The processes that are on their way out, and may still have sockets."""
    tasks = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            tasks += os.listdir(f"/proc/{pid}/task")
    return [task for task in tasks if not is_live(task) and state_of(task) not in "TZX"]


def tree_of(pid):
    """Parents come before their children."""
    with suppress(OSError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [pid, *(other for child in children for other in tree_of(int(child)))]
    return []


def send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def open_files(pid):
    found = []
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                found.append(os.readlink(link))
    return found


def count_descriptors(pid):
    """A thread may have a table of its own."""
    found = set()
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/task").glob("*/fd/*"):
            with suppress(OSError):
                found.add((link.name, os.readlink(link)))
    return len(found)


def private_kib(pid):
    with suppress(OSError, KeyError):
        return int(status_of(pid)["RssAnon"].split()[0])
    return 0


def command_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ").strip()
    return ""


def variables_of(pid):
    with suppress(OSError):
        entries = Path(f"/proc/{pid}/environ").read_text().split("\0")
        return dict(entry.partition("=")[::2] for entry in entries)
    return {}


def held_ports(pid):
    """In that process's network. A connection that only the kernel still has is left out."""
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return sorted({int(row[1].rpartition(":")[2], 16) for row in rows if row[9] != "0"})
