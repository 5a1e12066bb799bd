"""What the tests with real Paddle and PyTorch share."""

import re

from harness import ROOT

QUIET = {"PYTHONDONTWRITEBYTECODE": 1}
DEEPSPEED = ROOT / ".venv" / "deepspeed-0.20.4"


def results(text):
    return re.findall(r"^(?:epoch \d+: loss|test accuracy:) [\d.]+$", text, re.M)


def older_paddle(version):
    return {"PYTHONPATH": ROOT / ".venv" / f"paddle-{version}", "FLAGS_enable_pir_api": 0, **QUIET}
