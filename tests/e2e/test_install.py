"""The package, which `make test` has installed beside this interpreter, and `make install`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DUMP, LONGBOAT, ROOT
from installed import build_c_program, check_interface, files_under, run_python_fleet

pytestmark = pytest.mark.release_build

BIN = Path(sys.executable).parent


@pytest.mark.parametrize("program", [[BIN / "longboat"], [sys.executable, "-m", "longboat"]])
def test_the_installed_commands_use_their_own_python(box, program):
    box.run("torchrun", box.script(DUMP), program=program, env={"PATH": "/nowhere"})
    (worker,) = box.seen()
    assert Path(worker["python"]).parent == BIN
    assert "LONGBOAT_CALLING_PYTHON" not in worker["env"]


def test_the_installed_package_trains_through_its_own_library(box):
    run_python_fleet(box, BIN.parent)


def test_the_installed_package_beats_through_its_own_library(box):
    script = box.script("""
        import longboat
        longboat.heartbeat(7)
        assert os.path.getsize(os.environ["LONGBOAT_HEARTBEAT"]) > 0
    """)
    box.run("run", script, program=[BIN / "longboat"])


def test_embedded_files_are_written_again_only_when_they_change(tmp_path):
    """Otherwise the program is linked again, under the tests that are running it."""
    (tmp_path / "package").mkdir()
    source, output = tmp_path / "package/a.py", tmp_path / "files.c"

    def is_written():
        if output.exists():
            os.utime(output, (0, 0))
        line = [ROOT / "scripts/embed", "package", output, "files.d", "files.h", "file"]
        subprocess.run(line, cwd=tmp_path, check=True)
        return output.stat().st_mtime > 0

    source.write_text("one")
    assert is_written()
    (tmp_path / "package/__pycache__").mkdir()
    assert not is_written()
    source.write_text("two")
    assert is_written()


def test_make_install_gives_a_program_and_a_library_that_need_no_python(box, tmp_path):
    subprocess.run(["make", "-C", ROOT, "install", f"DESTDIR={tmp_path}/root"], check=True)
    installed = files_under(tmp_path / "root")
    assert set(installed) == {
        "longboat",
        "longboat.1",
        "longboat.bash",
        "_longboat",
        "longboat.fish",
        "config.h",
        "fleet.h",
        "heartbeat.h",
        "state.h",
        "longboat.pc",
        "liblongboat.so",
        "liblongboat.so.0",
        "liblongboat.so.0.1.0",
    }
    job = box.run("run /bin/echo hi", program=[installed["longboat"]], env={"PATH": "/nowhere"})
    assert job.out == "hi\n"
    check_interface(box, installed)
    build_c_program(box, installed, PKG_CONFIG_SYSROOT_DIR=tmp_path / "root")
    env = {"LD_LIBRARY_PATH": installed["liblongboat.so"].parent}
    assert box.run("", program=["./a.out"], env=env).out == "4.00"


@pytest.mark.parametrize(
    ("variable", "command"),
    [
        ({"CC": "/nowhere/cc"}, "apt-get install gcc libc6-dev\n"),
        ({"CFLAGS": "-I{}"}, "apt-get install libuv1-dev libyaml-dev\n"),
    ],
)
def test_meson_names_what_is_missing_and_the_command_for_it(tmp_path, variable, command):
    for header in "uv.h", "yaml.h":
        (tmp_path / header).write_text("#error it is not installed\n")
    env = {**os.environ, **{name: text.format(tmp_path) for name, text in variable.items()}}
    line = ["meson", "setup", tmp_path / "build", ROOT]
    done = subprocess.run(line, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and command in done.stdout


def test_a_system_with_dnf_is_given_its_own_names(box):
    (box.path / "dnf").symlink_to(shutil.which("false"))
    program = [ROOT / "scripts/system-packages"]
    job = box.run("check build", program=program, env={"PATH": box.path}, status=1)
    assert (
        "dnf install gcc glibc-devel meson ninja-build pkgconf-pkg-config libuv-devel "
        "jansson-devel libsodium-devel xxhash-devel zlib-devel libyaml-devel\n"
    ) in job.err


def test_the_program_needs_only_libc():
    libraries = subprocess.run(["ldd", LONGBOAT], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in libraries
    assert "libuv" not in libraries and "jansson" not in libraries
