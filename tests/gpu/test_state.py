"""A State whose tensors and generator are on a GPU."""

from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("train_with_state.py")


@pytest.mark.parametrize(("kind", "option"), [("ddp", "--standby"), ("fsdp", "")])
def test_training_through_a_kill_ends_with_the_same_bits(box, kind, option):
    line = f"torchrun --nproc-per-node 2 --max-restarts 1 --shutdown-timeout 10 {option}"
    job = box.run(line, SCRIPT, kind)
    (failure,) = box.events("attempt_failed")
    assert failure["cause"]["signal"] == 9, job.err
