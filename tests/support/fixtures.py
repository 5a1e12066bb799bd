import os
import shutil
import signal
import socket
import subprocess
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from harness import ASAN_RUNTIME, PATIENCE, Sandbox

socket.setdefaulttimeout(PATIENCE)


@pytest.fixture(scope="session", autouse=True)
def clean_process():
    """Jobs would otherwise inherit the signals that nohup or a CI runner has ignored or blocked,
    and tools such as the compiler would inherit ASan's runtime."""
    if ASAN_RUNTIME:
        del os.environ["LD_PRELOAD"]
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


@pytest.fixture
def tmp_path(tmp_path_factory):
    """Without the test's name. With it and a long user's, the sockets that Python's multiprocessing
    makes in TMPDIR would pass the 107 bytes that their paths may have."""
    return tmp_path_factory.mktemp("t")


@pytest.fixture
def box(tmp_path):
    """Every test also checks that its jobs left no process and no temporary directory."""
    sandbox = Sandbox(tmp_path)
    yield sandbox
    assert sandbox.kill_all() == []
    assert not (reports := sandbox.sanitizer_reports()), "\n".join(reports)
    assert list(sandbox.tmp.rglob("longboat*")) == []


def hold(stack, number=0):
    """Keeps a port from other tests, in the way that Longboat keeps its own."""
    holder = stack.enter_context(socket.socket())
    holder.bind(("", number))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder.getsockname()[1]


@pytest.fixture
def more_ports():
    with ExitStack() as stack:
        yield lambda count: [hold(stack) for _ in range(count)]


@pytest.fixture
def port(more_ports):
    return more_ports(1)[0]


@pytest.fixture
def two_ports():
    """The first of two in a row."""
    with ExitStack() as stack:
        while True:
            with suppress(OSError):
                first = hold(stack, 0)
                hold(stack, first + 1)
                break
        yield first


@pytest.fixture
def small_cgroup():
    """The file that takes a process into a new cgroup with 100 MiB of memory."""
    groups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().split())
    version_1 = "memory" in groups
    parent = f"/sys/fs/cgroup/memory{groups['memory']}" if version_1 else "/sys/fs/cgroup"
    directory = Path(parent, f"longboat-test-{uuid.uuid4().hex}")
    limits = ["limit_in_bytes", "memsw.limit_in_bytes"] if version_1 else ["max", "swap.max"]
    try:
        directory.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    for limit in (directory / f"memory.{name}" for name in limits):
        if limit.exists():
            limit.write_text(str(100 << 20))
    yield directory / "cgroup.procs"
    directory.rmdir()


@pytest.fixture
def unshare():
    """What goes before a command that is to have mounts of its own."""
    command = [shutil.which("unshare"), "--mount", *(["--map-root-user"] if os.getuid() else [])]
    if subprocess.run([*command, "true"], check=False).returncode:
        pytest.skip("cannot make a mount namespace")
    return command
