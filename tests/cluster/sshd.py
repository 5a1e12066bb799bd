"""Real sshd hosts that have no Longboat. Each has its own home, processes and login shell, and sees
neither the build, the Python package, the job's files nor the libraries that liblongboat needs."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

from harness import LONGBOAT, MARK, ROOT, children_of, wait_until

USER = "sailor"
BANNER = "echo Welcome aboard\n"
RC_FILES = {"tcsh": ".tcshrc", "fish": ".config/fish/config.fish", "bash": ".bashrc"}

# The arguments are pairs of what to mount and where, then "--" and the command.
MOUNT = """
mount -t tmpfs tmpfs /run && mkdir /run/sshd || exit
while [ "$1" != -- ]; do mount --bind "$1" "$2" || exit; shift 2; done
shift && exec "$@"
"""


def hidden_paths(box):
    build = Path(LONGBOAT).parent
    needs = subprocess.check_output(["ldd", build / "liblongboat.so"], text=True)
    libraries = re.findall(r"lib(?:uv|jansson|sodium)\S* => (\S+)", needs)
    assert len(libraries) == 3, needs
    package = Path(sysconfig.get_path("platlib"), "longboat")
    paths = [*libraries, build, ROOT / "python", package, box.path]
    return [Path(path).resolve() for path in paths if Path(path).exists()]


class SshHost:
    """`alias` is known only to the submitter's ssh configuration."""

    def __init__(self, site, alias, shell, home, mounts, settings):
        self.alias, self.machine = alias, site.network.host()
        own = site.directory / alias
        (own / "tmp").mkdir(parents=True)
        self.home = home or own / "home"
        self.jobs = self.home / "longboat-jobs"
        self.log = own / "log"
        if shell in RC_FILES:
            (self.home / RC_FILES[shell]).parent.mkdir(parents=True, exist_ok=True)
            (self.home / RC_FILES[shell]).write_text(BANNER)
        self.home.mkdir(exist_ok=True)
        entry = f"{USER}:*:0:0::{site.home}:{shutil.which(shell)}\n"
        (own / "passwd").write_text(entry + Path("/etc/passwd").read_text())
        binds = [own / "passwd", "/etc/passwd", self.home, site.home]
        for path in site.hidden:
            binds += [site.directory / "empty" if path.is_dir() else "/dev/null", path]
        for source, target in mounts.items():
            binds += [source, target]
        options = {
            "AuthorizedKeysFile": site.directory / "id.pub",
            "HostKey": site.directory / "host",
            "PidFile": "none",
            "SetEnv": f"{MARK}={site.box.env[MARK]} TMPDIR={own}/tmp HOST_ALIAS={alias}",
            "StrictModes": "no",
            **settings,
        }
        sshd = ["/usr/sbin/sshd", "-D", "-f", "/dev/null", "-E", self.log]
        sshd += [f"-o{key}={value}" for key, value in options.items()]
        apart = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
        command = self.machine.command(*apart, "sh", "-c", MOUNT, "sh", *binds, "--", *sshd)
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log)
        wait_until(lambda: "listening" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    @property
    def logins(self):
        return self.log.read_text().count("Accepted publickey")

    def power_off(self):
        """All its processes die at once, and its ports refuse connections."""
        if self.process.poll() is None:
            (sshd,) = children_of(self.process.pid)
            os.kill(sshd, signal.SIGKILL)
            self.process.wait()


class Site:
    """A submitting machine and its hosts."""

    def __init__(self, box, network):
        self.box, self.network = box, network
        self.directory = network.directory / "site"
        self.home = self.directory / "home"
        self.shared = self.directory / "shared"
        for directory in self.home, self.shared, self.directory / "empty":
            directory.mkdir(parents=True)
        for key in "host", "id":
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.directory / key]
            subprocess.run(command, check=True)
        (self.directory / "known").write_text("any " + (self.directory / "host.pub").read_text())
        self.config = self.directory / "config"
        self.config.write_text(
            f"User {USER}\nIdentityFile {self.directory}/id\nHostKeyAlias any\n"
            f"UserKnownHostsFile {self.directory}/known\nKexAlgorithms curve25519-sha256\n"
        )
        self.hidden = hidden_paths(box)
        self.laptop = network.host("laptop")
        self.hosts, self.masters = [], []

    def alias(self, name, address):
        with self.config.open("a") as config:
            config.write(f"Host {name}\n  HostName {address}\n")

    def host(self, alias, shell="sh", home=None, mounts=None, **settings):
        self.hosts.append(host := SshHost(self, alias, shell, home, mounts or {}, settings))
        self.alias(alias, host.machine.address6 if self.network.ipv6 else host.machine.address)
        return host

    def open_control_master(self, alias):
        # A socket's path must be short, so it is named from the dir that jobs are submitted in.
        with self.config.open("a") as config:
            config.write(f"Host {alias}\n  ControlMaster auto\n  ControlPath master.{alias}\n")
        command = self.laptop.command("ssh", "-F", self.config, "-N", alias)
        self.masters.append(subprocess.Popen(command, cwd=self.box.path, stdin=subprocess.DEVNULL))
        wait_until((self.box.path / f"master.{alias}").exists)

    def backend(self, ssh=None, **keys):
        """Writes backend.yaml, for all the hosts unless `ssh` says otherwise."""
        ssh = {
            "hosts": [host.alias for host in self.hosts],
            "options": ["-F", str(self.config)],
            **(ssh or {}),
        }
        keys = {"backend": "ssh", "python": sys.executable, "ssh": ssh, **keys}
        keys["env"] = {"SHARED": str(self.shared), **keys.get("env", {})}
        (self.box.path / "backend.yaml").write_text(json.dumps(keys, ensure_ascii=False))

    def start(self, line, *words, **options):
        options.setdefault("program", self.laptop.longboat)
        return self.box.start(line, *words, **options)

    def run(self, line, *words, status=0, **options):
        return self.start(line, *words, **options).finish(status)

    def submit(self, line, *words, **options):
        return self.start(f"submit -b backend.yaml {line}", *words, **options)

    def close(self):
        for master in self.masters:
            master.kill()
            master.wait()
        for host in self.hosts:
            host.power_off()
