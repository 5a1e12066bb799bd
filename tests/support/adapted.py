"""What the cases for the Trainer and for Lightning share.

The script that has them is launched with --state-dir, so it has the hook. It imports its framework
once, and each start of a case is a forked child with no launcher and a directory of its own."""

import contextlib
import faulthandler
import hashlib
import itertools
import json
import os
import random
import signal
import socket
import sys
import traceback
from pathlib import Path

import torch

PATIENCE = int(os.environ.get("LONGBOAT_TEST_PATIENCE", "100"))

_numbers = itertools.count()


class Start:
    """One start of a case. It is killed when it reaches the point `kill_at`."""

    def __init__(self, kill_at=None, is_plain=False):
        self.kill_at, self.is_plain = kill_at, is_plain
        self.steps = []  # that it has trained

    def reach(self, *point):
        if point == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


class Rows(torch.utils.data.Dataset):
    loaded = 0

    def __init__(self, count, noise=0.0):
        self.rows = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))
        self.noise = noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        Rows.loaded += 1
        row = self.rows[index]
        if self.noise:
            row = row + self.noise * (torch.randn(5) + random.random())
        return {"x": row[:4], "labels": row[4:]}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.rows = Rows(count)

    def __iter__(self):
        return (self.rows[index] for index in torch.randperm(len(self.rows)))


def layers(width=8):
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, width), nn.Dropout(0.3), nn.Tanh(), nn.Linear(width, 1))


def digest(model):
    tensors = (getattr(x, "full_tensor", x.detach)() for x in model.state_dict().values())
    return hashlib.sha1(b"".join(x.detach().numpy().tobytes() for x in tensors)).hexdigest()


def new_directory():
    path = Path(f"case-{next(_numbers)}").absolute()
    path.mkdir()
    return path


def _child(case, directory, start, place):
    os.setpgid(0, 0)
    os.chdir(directory)
    output = os.open(f"output.{place.get('RANK', 0)}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    launchers = ("LONGBOAT_", "TORCHELASTIC_", "MASTER_", "RANK", "LOCAL_", "WORLD_", "GROUP_")
    for name in list(os.environ):
        if name.startswith(launchers) and name != "LONGBOAT_LIBRARY":
            del os.environ[name]
    os.environ.update(place, **({} if start.is_plain else {"LONGBOAT_STATE_DIR": "state"}))
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    random.seed(0)
    torch.manual_seed(0)
    result = case(start)
    Path(f"result.{place.get('RANK', 0)}").write_text(json.dumps([result, start.steps]))


def _places(ranks):
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": server.getsockname()[1]}
    shared.update(WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks, GROUP_RANK=0, TORCHELASTIC_RUN_ID="x")
    places = [{**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]
    return [{k: str(v) for k, v in place.items()} for place in places] if ranks > 1 else [{}]


def run(case, directory, kill_at=None, ranks=1, is_plain=False, fails=False):
    """Returns rank 0's result and steps, unless it is killed or fails."""
    children = []
    for place in _places(ranks):
        if pid := os.fork():
            children.append(pid)
            continue
        try:
            _child(case, directory, Start(kill_at, is_plain), place)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    statuses = []
    for _ in children:
        pid, status = os.wait()
        statuses.append(os.waitstatus_to_exitcode(status))
        for group in children if statuses[-1] else [pid]:  # with its loader's workers
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
    expected = -signal.SIGKILL if kill_at else int(fails)
    assert expected in statuses and (expected or not any(statuses)), (
        f"{case}, killed at {kill_at}: {statuses}\n{output(directory, ranks - 1)}"
    )
    return None if expected else json.loads((directory / "result.0").read_text())


def output(directory, rank=0):
    return (directory / f"output.{rank}").read_text()


def check_exact(case, kills, ranks=1, as_plain=True, most_lost=2):
    """Each kill is at (event, step). `as_plain` compares with a start that has no Longboat."""
    expected, _ = run(case, new_directory(), ranks=ranks, is_plain=as_plain)
    directory = new_directory()
    for point in kills:
        run(case, directory, point, ranks)
    result, steps = run(case, directory, ranks=ranks)
    assert result == expected, f"{case}\n{result}\n{expected}"
    assert not steps or steps[0] > kills[-1][1] - most_lost, (case, steps)
    again = run(case, directory, ranks=ranks)
    assert again == [expected, []], f"{case}\n{again}\n{expected}"
    return directory


def main(names):
    """Share 0 has the cases that the module lists in QUICK, and shares 1 to 3 have the others."""
    torch.set_num_threads(1)
    share, quick = int(sys.argv[1]), names["QUICK"]
    cases = [each for name, each in names.items() if name.startswith("check_")]
    rest = [each for each in cases if each not in (*quick, check_exact)]
    for case in rest[share - 1 :: 3] if share else quick:
        case()
        print(case.__name__, flush=True)
