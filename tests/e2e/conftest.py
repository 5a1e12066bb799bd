import socket

import pytest
from harness import Sandbox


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
