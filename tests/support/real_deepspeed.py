"""DeepSpeed's own launcher, for a ForkServer. It would import DeepSpeed again for each node, so
here that part is forked too. In place of pdsh, a shell on this machine runs each host's command."""

import json
import os
import runpy
import shlex
import subprocess
import sys
import time
from types import SimpleNamespace

from frameworks import DEEPSPEED

sys.path.append(str(DEEPSPEED))
from deepspeed.launcher import launch

NODE = [sys.executable, "-u", "-m", "deepspeed.launcher.launch"]
TELL = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
popen, sleep = subprocess.Popen, time.sleep


def run_node(args, env):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        os.environ.clear()
        os.environ.update({"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **env})  # as the import would
        sys.argv[1:] = args
        time.sleep = lambda _: sleep(0.01)
        launch.main()
        os._exit(0)
    finally:
        os._exit(1)


def run_host(rank, host, words):
    line = " ".join(words).replace("%n", str(rank))
    line = line.replace(" ".join(NODE), shlex.join([sys.executable, "-c", TELL]))
    return run_node(*json.loads(subprocess.check_output(["ssh", host, line])))


def start(command, **options):
    if command[:4] == NODE:
        status = run_node(command[4:], options["env"])
    elif command[0] == "pdsh":
        hosts = command[5].split(",")
        status = max(run_host(rank, host, command[6:]) for rank, host in enumerate(hosts))
    else:
        return popen(command, **options)
    return SimpleNamespace(wait=lambda: status, returncode=status)


if __name__ == "__main__":
    subprocess.Popen = start
    runpy.run_module("deepspeed.launcher.runner", run_name="__main__")
