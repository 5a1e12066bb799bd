"""Workers that start with their framework imported, so that a restart takes little CPU time.

`forking.py serve SOCKET MODULE...` imports the modules once. The launcher starts `forking.py run
SOCKET SCRIPT`, for which the server forks a worker with the same namespaces, descriptors and
variables. Each of the two ends when the other does, and in the same way.
"""

import fcntl
import json
import os
import signal
import socket
import sys

MOST_DESCRIPTORS, REQUEST_BYTES = 64, 1 << 17
ABOVE_ALL_INHERITED = 500
NAMESPACES = "net", "uts", "mnt"


def run(address, script):
    inherited = [int(name) for name in os.listdir("/proc/self/fd")]
    inherited = [fd for fd in inherited if os.path.exists(f"/proc/self/fd/{fd}")]
    namespaces = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in NAMESPACES]
    lifeline, _ = os.pipe()
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line.connect(address)
    request = {"script": script, "cwd": os.getcwd(), "env": dict(os.environ), "fds": inherited}
    socket.send_fds(line, [json.dumps(request).encode()], [*inherited, *namespaces, lifeline])
    worker = int(line.recv(32))
    signal.signal(signal.SIGTERM, lambda number, _: os.killpg(worker, number))
    status = int(line.recv(32))
    if status < 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def die_with_writer_of(pipe):
    """The kernel kills the whole process group as the writer exits, before anyone has reaped it."""
    import select

    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([pipe], [], [], 0)[0]:
        os.kill(0, signal.SIGKILL)


def become_worker(request, received):
    import ctypes
    import tempfile

    os.setsid()
    *fds, lifeline = [fcntl.fcntl(fd, fcntl.F_DUPFD, ABOVE_ALL_INHERITED) for fd in received]
    for fd in received:
        os.close(fd)
    die_with_writer_of(lifeline)
    for fd in fds[-len(NAMESPACES) :]:
        if ctypes.CDLL(None, use_errno=True).setns(fd, 0):
            raise OSError(ctypes.get_errno(), "cannot enter the host's namespaces")
    for fd, number in zip(fds, request["fds"]):
        os.dup2(fd, number)
    for fd in fds:
        os.close(fd)
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    tempfile.tempdir = None
    sys.argv = [request["script"]]


def serve(address, *modules):
    """Returns only in a worker, with its script."""
    import gc
    import importlib
    import select

    for name in modules:
        importlib.import_module(name)
    # As in a standby, or a rank that comes early would sleep for seconds.
    sys.path.append(os.path.join(os.path.dirname(__file__), "../../python/standby"))
    importlib.import_module("_longboat_standby.tcpstore").StorePatches().patch()
    gc.freeze()
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen()
    print("ready", flush=True)
    workers = {}  # each one's pid and connection, by its pidfd
    while True:
        for ready in select.select([listener, *workers], [], [])[0]:
            if ready is not listener:
                pid, line = workers.pop(ready)
                os.close(ready)
                with line:
                    tell(line, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                continue
            line = listener.accept()[0]
            request, received, *_ = socket.recv_fds(line, REQUEST_BYTES, MOST_DESCRIPTORS)
            if not request:
                line.close()
                continue
            if (pid := os.fork()) == 0:
                for each in [listener, line, *(other for _, other in workers.values())]:
                    each.close()
                for pidfd in workers:
                    os.close(pidfd)
                become_worker(json.loads(request), received)
                return sys.argv[0]
            for fd in received:
                os.close(fd)
            workers[os.pidfd_open(pid)] = pid, line
            tell(line, pid)


def tell(line, number):
    try:  # noqa: SIM105 (contextlib would slow each start)
        line.send(str(number).encode())
    except OSError:
        pass


if __name__ == "__main__":
    if sys.argv[1] == "run":
        run(*sys.argv[2:])
    else:
        import runpy

        runpy.run_path(serve(*sys.argv[2:]), run_name="__main__")
