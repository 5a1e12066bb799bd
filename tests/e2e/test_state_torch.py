"""State with PyTorch. The cases are in support/resuming_torch.py."""

import sys

import pytest
from fleets import PACKAGE
from harness import ROOT

pytestmark = pytest.mark.framework


@pytest.mark.parametrize(
    "checks",
    ["steps loaders fit tensors last_commit change_during_copy", "ddp fsdp"],
    ids=["one-rank", "several-ranks"],
)
def test_a_restarted_run_ends_with_the_same_bits(box, checks):
    program = (sys.executable, ROOT / "tests/support/resuming_torch.py")
    box.run(checks, program=program, env={**PACKAGE, "GLOO_SOCKET_IFNAME": "lo"})
