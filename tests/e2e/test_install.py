"""The package, which `make test` has installed beside this interpreter, and `make install`."""

import subprocess
import sys
from pathlib import Path

import pytest
from harness import DUMP, LONGBOAT, ROOT

pytestmark = pytest.mark.release_build

BIN = Path(sys.executable).parent


@pytest.mark.parametrize("program", [[BIN / "longboat"], [sys.executable, "-m", "longboat"]])
def test_the_installed_commands_use_their_own_python(box, program):
    box.run("torchrun", box.script(DUMP), program=program, env={"PATH": "/nowhere"})
    (worker,) = box.seen()
    assert Path(worker["python"]).parent == BIN
    assert "LONGBOAT_CALLING_PYTHON" not in worker["env"]


def test_make_install_gives_a_program_that_needs_no_python(box, tmp_path):
    subprocess.run(["make", "-C", ROOT, "install", f"DESTDIR={tmp_path}/root"], check=True)
    installed = {path.name: path for path in (tmp_path / "root").rglob("*") if path.is_file()}
    assert set(installed) == {
        "longboat",
        "longboat.1",
        "longboat.bash",
        "_longboat",
        "longboat.fish",
    }
    job = box.run("run /bin/echo hi", program=[installed["longboat"]], env={"PATH": "/nowhere"})
    assert job.out == "hi\n"


def test_the_program_needs_only_libc():
    libraries = subprocess.run(["ldd", LONGBOAT], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in libraries
    assert "libuv" not in libraries and "jansson" not in libraries
