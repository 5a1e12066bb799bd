"""All that needs a GPU. CONTRIBUTING.md says how to run it, and --on-cpu runs it without one."""

import importlib.util
import json
import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = importlib.util.find_spec("longboat")
if PACKAGE is None:
    raise pytest.UsageError("install Longboat's wheel first, or run `make test-gpu`")
os.environ.setdefault("LONGBOAT", str(Path(PACKAGE.origin).with_name("longboat-program")))

# The harness reads that variable as it loads.
from fixtures import box, clean_process, tmp_path  # noqa: E402, F401

# What a machine may need for its GPU, its PyTorch or its Python to work.
INHERITED = ("PATH", "LD_", "PYTHON", "CUDA_", "NVIDIA_", "LONGBOAT_LIBRARY")

# In a process of its own, so that pytest holds no context.
PROBE = """
import json, torch
gpu = None
if torch.cuda.is_available():
    found = torch.cuda.get_device_properties(0)
    gpu = {"uuid": f"GPU-{found.uuid}", "name": found.name, "memory": found.total_memory}
print(json.dumps(gpu))
"""


def pytest_addoption(parser):
    parser.addoption(
        "--on-cpu",
        action="store_true",
        help="check these tests themselves, with gloo and stand-ins for NVML and the CUDA driver",
    )


@pytest.fixture(scope="session")
def on_cpu(request):
    return request.config.getoption("--on-cpu")


@pytest.fixture(scope="session")
def variables(on_cpu, tmp_path_factory):
    """Jobs get the first visible GPU, and no other."""
    env = {name: value for name, value in os.environ.items() if name.startswith(INHERITED)}
    env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    env.update(PYTHON_EXEC=sys.executable, PYTHONUSERBASE=site.getuserbase())
    env["TEST_DEVICE"] = "cpu" if on_cpu else "cuda"
    if on_cpu:
        directory = tmp_path_factory.mktemp("drivers")
        for name, library in ("fake_nvml.c", "libnvidia-ml.so.1"), ("fake_cuda.c", "libcuda.so.1"):
            source = Path(__file__).parents[1] / "e2e" / name
            subprocess.run(
                ["cc", "-shared", "-fPIC", source, "-o", directory / library], check=True
            )
        env.update(LD_LIBRARY_PATH=str(directory), CUDA_VISIBLE_DEVICES="0")
    return env


@pytest.fixture(scope="session")
def gpu(on_cpu, variables):
    """As PyTorch describes it."""
    if on_cpu:
        return {"uuid": "GPU-00000000-fake", "name": "Model 0", "memory": 100 << 20}
    output = subprocess.check_output([sys.executable, "-c", PROBE], env=variables, text=True)
    return json.loads(output.splitlines()[-1]) or pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def give_the_box_the_gpu(gpu, variables, box):  # noqa: F811
    del box.env["LD_LIBRARY_PATH"]  # with which it hides NVML
    box.env.update(variables)


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("passed", ()):
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{name}: {value}")
