"""The parameter-server job that each back end runs: examples/ctr/config.yaml, on generated data."""

import random
import re
import shutil
from pathlib import Path

from harness import LONGBOAT, ROOT

EXAMPLE = ROOT / "examples" / "ctr"
PROGRAM = Path(LONGBOAT).with_name("ctr-fm")

# What must travel to a node. The program also needs liblongboat there.
FILES = ["ctr-fm", "data"]
TRAIN_FILES = 4


def sample_lines(chance, count):
    """A click needs a user and an ad that match, which no linear model can see. Each part of the
    training data has users of its own, so a model that has missed one scores too low."""
    for _ in range(count):
        user, ad = chance.randrange(1, 17), chance.randrange(1, 9)
        yield (user - 1) // 4, f"click:{user % 2 == ad % 2:d} user:{user} ad:{ad}\n"


def lay_out(directory):
    """Writes config.yaml and FILES. The runner `laptop` is the default, and `cluster` the other."""
    directory = Path(directory)
    chance = random.Random(0)
    for name in ("train", "test"):
        (directory / "data" / name).mkdir(parents=True, exist_ok=True)
    samples = list(sample_lines(chance, 8000))
    for part in range(TRAIN_FILES):
        lines = (line for owner, line in samples if owner == part)
        (directory / "data" / "train" / f"part-{part}").write_text("".join(lines))
    held_out = (line for _, line in sample_lines(chance, 1000))
    (directory / "data" / "test" / "part-0").write_text("".join(held_out))
    shutil.copy(EXAMPLE / "config.yaml", directory)
    shutil.copy(PROGRAM, directory)
    # The program also looks beside itself, which serves where the nodes share this directory.
    shutil.copy(PROGRAM.with_name("liblongboat.so.0"), directory)


def check(output):
    """Takes text that has the first trainer's output in it."""
    areas = re.findall(r"held-out AUC: ([\d.]+)", output)
    assert areas, f"no held-out AUC in:\n{output[-3000:]}"
    assert float(areas[-1]) > 0.99, output[-3000:]
