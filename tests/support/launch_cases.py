"""Runs many command lines of accelerate and torch.distributed.launch for the cost of one import.

Run as `python launch_cases.py CASES.json`, bare or under `longboat exec`. A case has a directory,
a module with a main(), and a command line for each machine. The first machine starts last, since
accelerate checks there that no other has taken its port.
"""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path


def start(case, words):
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.chdir(case["directory"])
        sys.argv[1:] = words
        sys.modules[case["module"]].main()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    for name in ["deepspeed", *(case["module"] for case in cases)]:
        importlib.import_module(name)
    for case in cases:
        pids = [start(case, words) for words in reversed(case["lines"])]
        statuses = [os.waitpid(pid, 0)[1] for pid in pids]
        Path(case["directory"], "statuses").write_text(json.dumps(statuses))
