"""What `make dist` has built, and a plain pip install, each far from the checkout."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest
from frameworks import results
from harness import ROOT
from installed import build_c_program, check_interface, files_under, run_python_fleet

SYSROOT = ROOT / f".venv/glibc-2.28/{platform.machine()}-conda-linux-gnu/sysroot"
OLD_LIBC = SYSROOT / "lib64"
OLD_LOADER = [OLD_LIBC / "ld-2.28.so", "--library-path", OLD_LIBC]
WHEEL, SDIST, TARBALL = "*.whl", "*.[0-9].tar.gz", "*-linux-*.tar.gz"
PLAIN = {"PATH": "/usr/bin:/bin"}


def artifact(pattern):
    (path,) = (ROOT / "dist").glob(pattern)
    return path


@pytest.fixture
def venv(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    return tmp_path / "venv"


def pip_install(venv, wanted, status=0, **env):
    """No Meson but the one that pip fetches, and no wheel from an earlier run."""
    line = [venv / "bin/pip", "install", "--no-compile", "--no-cache-dir", wanted]
    env = {**os.environ, **PLAIN, **env}
    done = subprocess.run(line, cwd=venv, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr


def lend_frameworks(venv):
    """They may be gigabytes. The environment's own packages still come first."""
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "frameworks.pth").write_text(sysconfig.get_path("platlib"))


def check_needs_only_old_libc_and(box, directory, binary):
    found = re.findall(r"=> (\S+)", box.run("--list", binary, program=OLD_LOADER).out)
    assert found and all(path.startswith((str(OLD_LIBC), str(directory))) for path in found), found


@pytest.mark.parametrize("source", [WHEEL, SDIST, None], ids=["wheel", "sdist", "git"])
def test_a_clean_environment_serves_and_trains(box, venv, source):
    pip_install(venv, artifact(source) if source else f"git+file://{ROOT}")
    run_python_fleet(box, venv, env=PLAIN)
    assert (venv / "share/man/man1/longboat.1").exists()

    lend_frameworks(venv)
    for name in ("train_torch.py", "digits.py"):
        shutil.copy(ROOT / "examples" / name, box.path)
    line = "-m longboat torchrun --nproc-per-node 2 train_torch.py --epochs 4"
    job = box.run(line, program=[venv / "bin/python"], env=PLAIN)
    assert float(results(job.out)[-1].split()[-1]) > 0.85


def test_the_wheel_has_all_that_it_needs_beyond_glibc_2_28(box, tmp_path):
    said = box.run("show", artifact(WHEEL), program=[ROOT / ".venv/dist-tools/bin/auditwheel"]).out
    assert int(re.search(r'following\s+platform\s+tag:\s+"manylinux_2_(\d+)_', said)[1]) <= 28
    assert "-py3-none-manylinux_2_28_" in artifact(WHEEL).name
    shutil.unpack_archive(artifact(WHEEL), tmp_path / "wheel", "zip")
    files = files_under(tmp_path / "wheel")
    assert "THIRD-PARTY-NOTICES" in files
    for name in ("longboat", "longboat-program", "liblongboat.so"):
        check_needs_only_old_libc_and(box, tmp_path, files[name])
    for name in ("longboat-program", "liblongboat.so"):
        assert b"crypto_aead_aegis128l_encrypt_detached" in files[name].read_bytes()


@pytest.fixture
def unpacked(tmp_path):
    (tmp_path / "anywhere").mkdir()
    subprocess.run(["tar", "-xf", artifact(TARBALL), "-C", tmp_path / "anywhere"], check=True)
    return files_under(tmp_path / "anywhere")


def test_c_builds_against_the_tarball_wherever_it_is_unpacked(box, unpacked):
    assert {"longboat.1", "THIRD-PARTY-NOTICES"} <= unpacked.keys()
    check_interface(box, unpacked)
    build_c_program(box, unpacked, "-Wl,-rpath,$(pkg-config --variable=libdir longboat)")
    assert box.run("run ./a.out", program=[unpacked["longboat"]], env=PLAIN).out.strip() == "4.00"


def test_the_tarball_runs_on_glibc_2_28(box, tmp_path, unpacked):
    library = unpacked["liblongboat.so"]
    check_needs_only_old_libc_and(box, tmp_path, library)
    old = f"--sysroot={SYSROOT} -B{SYSROOT}/usr/lib64 -L{OLD_LIBC} -L{SYSROOT}/usr/lib64"
    build_c_program(box, unpacked, f"{old} -Wl,-rpath-link,{OLD_LIBC},-rpath,{library.parent}")
    job = box.run("run", *OLD_LOADER, "./a.out", program=[*OLD_LOADER, unpacked["longboat"]])
    assert job.out.strip() == "4.00"


def test_pip_names_a_missing_build_dependency_with_its_command(venv):
    (venv / "yaml.h").write_text("#error it is not installed\n")
    said = pip_install(venv, artifact(SDIST), status=1, CFLAGS=f"-I{venv}")
    assert "apt-get install libyaml-dev\n" in said
