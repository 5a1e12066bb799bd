"""State with PyTorch. The cases are in support/resuming_torch.py."""

import sys

import pytest
from fleets import PACKAGE
from frameworks import DEEPSPEED
from harness import ROOT

pytestmark = pytest.mark.framework


@pytest.mark.parametrize(
    "checks",
    [
        pytest.param("steps fit tensors last_commit change_during_copy advice", id="objects"),
        pytest.param("loaders unfinished_epoch accelerate", id="loaders", marks=pytest.mark.slow),
        pytest.param("ddp", marks=pytest.mark.slow),
        pytest.param("fsdp", marks=pytest.mark.slow),
    ],
)
def test_a_restarted_run_ends_with_the_same_bits(box, checks):
    program = (sys.executable, ROOT / "tests/support/resuming_torch.py")
    box.run(checks, program=program, env={**PACKAGE, "GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.slow
@pytest.mark.parametrize("checks", ["engine", "trainer"])
def test_deepspeed_ends_with_the_same_bits(box, checks):
    program = (sys.executable, ROOT / "tests/support/deepspeed_cases.py")
    paths = f"{PACKAGE['PYTHONPATH']}:{DEEPSPEED}"
    box.run(
        checks, program=program, env={**PACKAGE, "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
    )
