import signal
import socket

import pytest
from harness import Sandbox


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
    assert list(sandbox.tmp.glob("longboat*")) == []


@pytest.fixture
def port():
    """A port that is kept from other tests, in the way that Longboat keeps its own."""
    with socket.socket() as holder:
        holder.bind(("", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield holder.getsockname()[1]
