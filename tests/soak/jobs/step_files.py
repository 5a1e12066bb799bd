"""The checkpoints of a collective job: a file of weights for each saved step."""

import os
from pathlib import Path

import numpy as np

from jobs import model


def saved_steps(directory):
    return sorted(int(path.suffix[1:]) for path in Path(directory).glob("step.*"))


def load(directory):
    for step in saved_steps(directory)[-1:]:
        return step, np.fromfile(f"{directory}/step.{step}", np.float32).reshape(model.SHAPE)
    return 0, np.zeros(model.SHAPE, np.float32)


def save(directory, step, weights, midway=lambda: None):
    draft = f"{directory}/draft.{os.getpid()}"
    with open(draft, "wb") as file:
        midway()
        file.write(weights.tobytes())
    os.replace(draft, f"{directory}/step.{step}")
    for earlier in saved_steps(directory)[:-2]:
        Path(f"{directory}/step.{earlier}").unlink(missing_ok=True)
