"""State with Paddle. Most cases are in support/resuming_paddle.py."""

import sys

import pytest
from fleets import PACKAGE
from harness import ROOT

pytestmark = pytest.mark.framework

DATA_PARALLEL = """
import paddle, longboat
from resuming_paddle import Samples, bits, new_model, seed

paddle.distributed.init_parallel_env()

def train(directory, kill_at):
    seed(RANK)
    inner = new_model()
    model = paddle.DataParallel(inner)
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    sampler = paddle.io.DistributedBatchSampler(range(14), 2, shuffle=True, drop_last=True)
    loader = paddle.io.DataLoader(Samples(True), batch_sampler=sampler)
    with longboat.State(directory, every=1, model=inner, optimizer=optimizer) as state:
        first = state.step
        for x, _ in state.batches(loader, epochs=2):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
            if state.step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            state.commit()
    return first, bits(inner)

first, weights = train("killed", 4 if (RANK, ATTEMPT) == (1, 0) else None)
tell(f"result.{RANK}", [first, weights == train("undisturbed", None)[1]])
"""


def test_a_restarted_run_ends_with_the_same_bits(box):
    box.run("", program=(sys.executable, ROOT / "tests/support/resuming_paddle.py"), env=PACKAGE)


def test_data_parallel_goes_on_from_the_launchers_memory(box):
    line = "run --backend gloo --nproc_per_node 2 --max-restarts 1"
    box.run(line, box.script(DATA_PARALLEL), env=PACKAGE)
    assert box.told("result.0") == box.told("result.1") in ([3, True], [4, True])
