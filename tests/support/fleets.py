"""What the tests of the parameter server share. They use the checkout's package and library."""

import json
import os
import textwrap
import uuid
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from harness import ASAN_RUNTIME, LONGBOAT, ROOT, wait_until

import longboat

LIBRARY = os.environ.setdefault("LONGBOAT_LIBRARY", str(Path(LONGBOAT).with_name("liblongboat.so")))

# For a job's processes.
PACKAGE = {
    "PYTHONPATH": f"{ROOT / 'python'}:{Path(__file__).parent}",
    "PYTHONDONTWRITEBYTECODE": 1,
    "LONGBOAT_LIBRARY": LIBRARY,
    "OPENBLAS_NUM_THREADS": 1,
    **ASAN_RUNTIME,
}

SKELETON = """
import numpy as np
from longboat import Fleet, FleetError

fleet = Fleet()
opt_info = {opt_info!r}
if fleet.is_server():
{before_server}
    fleet.init_pserver(opt_info)
    tell(f"server.{{fleet.server_index()}}.{{ATTEMPT}}", os.getpid())
{server}
else:
    fleet.init_worker(opt_info)
{worker}
fleet.stop()
"""


def fleet_script(box, opt_info, worker, server="", before_server=""):
    parts = {"worker": worker, "server": server, "before_server": before_server}
    blocks = {name: textwrap.indent(textwrap.dedent(text), "    ") for name, text in parts.items()}
    return box.script(SKELETON.format(opt_info=opt_info, **blocks))


def start_fleet(box, script, servers=2, trainers=2, flags="", env=None, **options):
    line = f"run --server_num {servers} --trainer_num {trainers} --show-ranks all {flags}"
    return box.start(line, script, env={**PACKAGE, **(env or {})}, **options)


def run_fleet(box, opt_info, worker, status=0, **options):
    return start_fleet(box, fleet_script(box, opt_info, worker), **options).finish(status)


def sums(table_id=0, dim=2, **more):
    """A table that adds up what is pushed, so that a test can count."""
    return {"id": table_id, "dim": dim, "rule": "sum", "initial_range": 0, **more}


@contextmanager
def embedded(root, *tables, **options):
    """A worker with its server, in this process."""
    fleet = longboat.Fleet()
    fleet.init_worker({"root": root, "threads": 2, "tables": list(tables) or None, **options})
    try:
        yield fleet
    finally:
        fleet.stop()


def contents(box, checkpoint):
    """All that a checkpoint holds, as bytes by table and column, with rows in the order of keys."""
    directory = box.path / f"export-{uuid.uuid4().hex}"
    box.run("checkpoint export", checkpoint, directory)
    found = {}
    for table in directory.iterdir():
        columns = {path.stem: np.load(path) for path in table.iterdir()}
        order = np.argsort(columns["keys"]) if "keys" in columns else slice(None)
        found[table.name] = {name: values[order].tobytes() for name, values in columns.items()}
    return found


def one_of_each():
    return [
        {"id": 0, "dim": 5, "rule": "adam", "initial_range": 0.1, "shard_num": 7},
        {"id": 3, "type": "ctr", "dim": 2, "embedx_threshold": 1, "shard_num": 4},
        {"id": 4, "size": 70001, "rule": "adam_d2sum", "learning_rate": 0.1},
    ]


def train_each(fleet, seed, keys=3000):
    """Steps on the tables of one_of_each(), which leave some CTR keys without an embedx."""
    rng = np.random.default_rng(seed)
    for _ in range(3):
        batch = rng.integers(0, keys, keys).astype(np.uint64) * np.uint64(2**64 // keys)
        fleet.table(0).push(batch, rng.normal(size=(keys, 5)))
        pushed = rng.normal(size=(keys, 6))
        pushed[:, :3] = np.stack([batch % 7, np.ones(keys), rng.random(keys) < 0.2], axis=1)
        fleet.table(3).push(batch, pushed)
        fleet.dense(4).push(rng.normal(size=70001))


def await_server(box, condition):
    """Server 0's part of `longboat status`, once that satisfies `condition`."""

    def find():
        ranks = json.loads(box.run("status log --json").out)["ranks"]
        found = [rank["server"] for rank in ranks if rank["server"] and rank["index"] == 0]
        return found and condition(found[0]) and found[0]

    return wait_until(find)


def saved_values(box, checkpoint, tables):
    """The first weights that a checkpoint has for the first 1000 keys of table 0."""
    with embedded(box.path, *tables) as fleet:
        fleet.load_model(checkpoint)
        return set(fleet.table(0).pull(np.arange(1000))[:, 0].tolist())
