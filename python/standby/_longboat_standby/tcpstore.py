"""Keeps the frameworks' TCPStores from sleeping during the ranks' rendezvous.

A client that finds nobody listening sleeps: PyTorch's for about half a second, Paddle's for three.
Paddle's also sends each request in pieces with Nagle's algorithm on, which costs 40 ms a request.
"""

from __future__ import annotations

import _socket
import os
import sys
import time

from .launcher import descriptors
from .patches import restore_fault_handler, skip_sigterm_backtrace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# After this the framework's own waiting takes over, with its messages and its time-out.
PROBING_SECONDS = 20.0
PADDLE_STORE_SECONDS = 900
PADDLE_COUNTER = "init/"


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(0.0005 + waited / 50, 0.05))
    return True


def refuses(address: Any) -> bool:
    """Both servers take a connection that ends at once in silence."""
    probe = _socket.socket(*address[:3])
    try:
        # It may be given the very port as its own and reach itself, which must not bar the server.
        probe.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        probe.settimeout(1)
        probe.connect(address[4])
        return bool(probe.getsockname() == probe.getpeername())
    finally:
        probe.close()


def await_listener(host: str, port: int, seconds: float = PROBING_SECONDS) -> None:
    def nothing_to_wait_for() -> bool:
        refused = False
        for address in addresses:
            try:
                if not refuses(address):
                    return True
                refused = True
            except OSError as error:
                refused = refused or isinstance(error, ConnectionRefusedError)
        return not refused

    addresses = _socket.getaddrinfo(host.encode(), port, 0, _socket.SOCK_STREAM)
    wait_until(nothing_to_wait_for, seconds)


def patch_torch(rendezvous: Any) -> None:
    """Wraps a function that is called just before the store is made, and so is in no traceback."""
    original = rendezvous._torchelastic_use_agent_store

    def _torchelastic_use_agent_store() -> object:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "_agent_store_serves":  # as in 2.16
            caller = sys._getframe(2)
        try:
            is_client = caller.f_code.co_name == "_create_c10d_store" and caller.f_locals["rank"]
            if is_client and not original():  # the launcher's store is listening already
                given = caller.f_locals
                seconds = min(PROBING_SECONDS, given["timeout"].total_seconds())
                await_listener(given["hostname"], given["port"], seconds)
        except Exception:  # PyTorch has its own message for a bad address
            return original()
        return original()

    rendezvous._torchelastic_use_agent_store = _torchelastic_use_agent_store


def disable_nagle(port: int) -> None:
    """Turns Nagle's algorithm off for this process's sockets to and from a port."""
    for descriptor in [d for d, target in descriptors().items() if target.startswith("socket:")]:
        try:
            copy = os.dup(descriptor)
        except OSError:  # the server's thread has closed a probe's connection meanwhile
            continue
        try:
            disable_nagle_on(copy, port)
        except OSError:
            continue
        finally:
            os.close(copy)


def disable_nagle_on(descriptor: int, port: int) -> None:
    # Told that it does not block, Python leaves the mode alone even with a default time-out.
    borrowed = _socket.socket(type=_socket.SOCK_STREAM | _socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        if borrowed.family != _socket.AF_INET:
            return
        if borrowed.getsockname()[1] == port or borrowed.getpeername()[1] == port:
            borrowed.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    finally:
        borrowed.detach()


class PaddleStore:
    """Stands in for create_or_get_global_tcp_store."""

    def __init__(self, original: Callable[[], Any]) -> None:
        self.original = original
        self.made = False

    def __call__(self) -> Any:
        try:
            return self.original() if self.made else self.make()
        except BaseException as error:
            while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
                error.__traceback__ = error.__traceback__.tb_next
            raise

    def make(self) -> Any:
        self.made = True
        skip_sigterm_backtrace()
        restore_fault_handler()
        try:
            endpoints = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"]
            host, _, digits = endpoints.split(",")[0].partition(":")
            port, size = int(digits), int(os.environ["PADDLE_TRAINERS_NUM"])
            is_rank_0 = int(os.environ["PADDLE_TRAINER_ID"]) == 0
            if not is_rank_0:
                await_listener(host, port)
        except (KeyError, ValueError, OverflowError, OSError):
            port = 0
        if not port:
            return self.original()
        if is_rank_0 and getattr(sys.modules.get("paddle"), "__version__", "").startswith("3."):
            return self.make_on_rank_0(port, size)
        store = self.original()
        disable_nagle(port)
        return store

    def make_on_rank_0(self, port: int, size: int) -> Any:
        """Rank 0's constructor counts the ranks over the slow socket, unless it expects none."""
        os.putenv("PADDLE_TRAINERS_NUM", "0")
        try:
            store = self.original()
        finally:
            os.putenv("PADDLE_TRAINERS_NUM", os.environ["PADDLE_TRAINERS_NUM"])
        disable_nagle(port)
        store.add(PADDLE_COUNTER, 1)
        if not wait_until(lambda: store.add(PADDLE_COUNTER, 0) >= size, PADDLE_STORE_SECONDS):
            raise TimeoutError(f"not all {size} ranks reached the store on port {port}")
        return store


def patch_paddle(core: Any) -> None:
    core.create_or_get_global_tcp_store = PaddleStore(core.create_or_get_global_tcp_store)


class StorePatches:
    def __init__(self) -> None:
        self.pending = {
            ("torch.distributed.rendezvous", "_torchelastic_use_agent_store"): patch_torch,
            ("paddle.base.core", "create_or_get_global_tcp_store"): patch_paddle,
        }

    def patch(self) -> None:
        """Called at every import. Both frameworks import much more after these modules."""
        for name, attribute in list(self.pending):
            module = sys.modules.get(name)
            if hasattr(module, attribute) and (patch := self.pending.pop((name, attribute), None)):
                patch(module)
