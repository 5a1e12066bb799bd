"""Runs `python -m MODULE` many times for the cost of one import, by forking after it."""

import atexit
import importlib
import json
import os
import runpy
import select
import subprocess
import sys
import tempfile
import traceback
from types import SimpleNamespace

from harness import PATIENCE, Sandbox


class ForkServer:
    def __init__(self, module, base):
        self.box = Sandbox(base)
        self.process = subprocess.Popen(
            [sys.executable, __file__, module],
            cwd=self.box.path,
            env=self.box.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, box, line, *words, env):
        """As box.run() with that program. Returns its `out` and `err`."""
        paths = [box.path.parent / "forked.out", box.path.parent / "forked.err"]
        request = {
            "args": [*line.split(), *words],
            "cwd": str(box.path),
            "env": {name: str(value) for name, value in (box.env | env).items()},
            "outputs": [str(path) for path in paths],
        }
        print(json.dumps(request), file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "timed out"
        status = int(self.process.stdout.readline())
        out, err = (path.read_text(errors="replace") for path in paths)
        assert status == 0, f"exit status {status}\n{out[-3000:]}\n{err[-6000:]}"
        return SimpleNamespace(out=out, err=err)

    def close(self):
        self.box.kill_all()
        self.process.communicate()


def run_module(module, request, set_by_import):
    os.setsid()
    os.chdir(request["cwd"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for fd, path in enumerate(request["outputs"], start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), fd)
    os.environ.clear()
    os.environ.update(request["env"] | set_by_import)
    tempfile.tempdir = None
    sys.path[0] = request["cwd"]
    sys.argv[1:] = request["args"]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as error:
        return error.code or 0
    return 0


def serve(module):
    """Reads a request from each line of the input, and replies with its exit status."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    before = dict(os.environ)
    importlib.import_module(module)
    set_by_import = dict(os.environ.items() - before.items())
    for line in sys.stdin:
        pid = os.fork()
        if pid == 0:
            status = 1
            try:
                status = run_module(module, json.loads(line), set_by_import)
                atexit._run_exitfuncs()
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status if isinstance(status, int) else 1)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
