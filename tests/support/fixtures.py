import signal
import socket
from contextlib import ExitStack, suppress

import pytest
from harness import PATIENCE, Sandbox

socket.setdefaulttimeout(PATIENCE)


@pytest.fixture(scope="session", autouse=True)
def ordinary_signals():
    """Jobs would otherwise inherit what nohup, or a CI runner, has ignored or blocked."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


@pytest.fixture
def box(tmp_path):
    """Every test also checks that its jobs left no process and no temporary folder."""
    sandbox = Sandbox(tmp_path)
    yield sandbox
    assert sandbox.kill_all() == []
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
