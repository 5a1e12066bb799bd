"""Kubernetes with one node that runs pods, in namespaces of its own and under an unused user.

The kubelet must never run as the real root: it would change the machine's kernel settings."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from harness import LONGBOAT, PATIENCE, ROOT, wait_until

PROGRAMS = ROOT / ".venv" / "kubernetes" / "bin"
USER = 200000
IMAGE, BARE_IMAGE = "localhost/longboat:1", "localhost/busybox:1"
ADDRESS = "10.88.0.1"

# It is the first process of its namespace, so all ends with it, when the tests' pipe does.
START = f"""
set -e
for directory in /run /var/lib /var/log; do mount -t tmpfs tmpfs $directory; done
ip link set lo up; ip link add br0 up type bridge; ip addr add {ADDRESS}/24 dev br0
openssl genrsa -out accounts.key 2048
etcd &
containerd -c containerd.toml &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 \\
    --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir pki \\
    --token-auth-file tokens --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/24 \\
    --service-account-issuer test --service-account-key-file accounts.key \\
    --service-account-signing-key-file accounts.key --kubelet-preferred-address-types InternalIP &
(
    for image in *.image; do ctr -n k8s.io images import $image; done
    until kubectl get --raw /readyz; do sleep 0.5; done
    alone='--kubeconfig kubeconfig --secure-port 0 --leader-elect=false'
    kube-controller-manager $alone --root-ca-file pki/apiserver.crt --flex-volume-plugin-dir flex &
    kube-scheduler $alone &
    coredns &
    kubelet --config kubelet.json --kubeconfig kubeconfig --node-ip {ADDRESS} --hostname-override n1
) &
read -r _
"""

KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": True},
    "address": ADDRESS,
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "clusterDNS": [ADDRESS],
    "clusterDomain": "cluster.local",
    "volumePluginDir": "/run/flex",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "100Mi"},
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}

BRIDGE = {
    "type": "bridge",
    "bridge": "br0",
    "isGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.88.0.0/24"},
}


def containerd_settings(directory):
    return f"""
version = 2
root = "{directory}/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{BARE_IMAGE}"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{directory}/cni"}}
"""


def kubeconfig(directory, token):
    server = {
        "server": "https://127.0.0.1:6443",
        "certificate-authority": f"{directory}/pki/apiserver.crt",
    }
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }


def output_of(*words):
    return subprocess.run(words, check=True, text=True, capture_output=True).stdout


def add_busybox(root):
    (root / "bin").mkdir(parents=True)
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    shutil.copy(shutil.which("busybox"), root / "bin")
    for name in set(output_of("busybox", "--list").split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")


def add_longboat(root):
    library = Path(LONGBOAT).with_name("liblongboat.so.0")
    shutil.copy(LONGBOAT, root / "bin")
    for path in set(re.findall(r"(/\S+) \(0x", output_of("ldd", LONGBOAT, library))):
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    (root / "lib").mkdir(exist_ok=True)
    shutil.copy(library, root / "lib")


def save_image(root, name, path):
    """As `docker save` would."""
    with tempfile.TemporaryDirectory() as scratch:
        layer = Path(scratch, "layer.tar")
        with tarfile.open(layer, "w") as archive:
            archive.add(root, ".")
        digest = hashlib.sha256(layer.read_bytes()).hexdigest()
        settings = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
            "os": "linux",
            "config": {"Cmd": ["/bin/sleep", "inf"], "Env": ["PATH=/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": [layer.name]}]
        Path(scratch, "config.json").write_text(json.dumps(settings))
        Path(scratch, "manifest.json").write_text(json.dumps(manifest))
        with tarfile.open(path, "w") as archive:
            for part in Path(scratch).iterdir():
                archive.add(part, part.name)


class Kubernetes:
    def __init__(self):
        assert PROGRAMS.exists(), "run `make .venv/kubernetes`"
        # Only root may enter pytest's own directories.
        self.directory = Path(tempfile.mkdtemp(prefix="kubernetes-", dir="/tmp"))
        self.kubeconfig = self.directory / "kubeconfig"
        self.processes = []

    def lay_out(self):
        directory, token = self.directory, os.urandom(16).hex()
        add_busybox(directory / "root")
        save_image(directory / "root", BARE_IMAGE, directory / "bare.image")
        add_longboat(directory / "root")
        save_image(directory / "root", IMAGE, directory / "longboat.image")
        (directory / "cni").mkdir()
        for name, text in {
            "cni/test.conflist": json.dumps(
                {"cniVersion": "0.4.0", "name": "test", "plugins": [BRIDGE]}
            ),
            "containerd.toml": containerd_settings(directory),
            "kubelet.json": json.dumps(KUBELET),
            "kubeconfig": json.dumps(kubeconfig(directory, token)),
            "tokens": f"{token},admin,1,system:masters\n",
            "Corefile": f"cluster.local {{\nbind {ADDRESS}\n"
            "kubernetes {\nkubeconfig kubeconfig test\n}\n}\n",
        }.items():
            (directory / name).write_text(text)
        subprocess.run(["chown", "-R", f"{USER}:{USER}", directory], check=True)
        directory.chmod(0o755)

    def make_users(self):
        holder = subprocess.Popen(["unshare", "--user", "cat"], stdin=subprocess.PIPE)
        self.processes.append(holder)
        wait_until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "cat\n")
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text(f"0 {USER} 65536\n")
        return ["nsenter", "--user", f"--target={holder.pid}"]

    def start(self):
        self.lay_out()
        # By its descriptor, since that user may not be allowed into the directories above it.
        programs = os.open(PROGRAMS, os.O_RDONLY)
        apart = "unshare --net --mount --pid --uts --fork --mount-proc --kill-child"
        with (self.directory / "log").open("w") as log:
            cluster = subprocess.Popen(
                [*self.make_users(), *apart.split(), "sh", "-c", START],
                cwd=self.directory,
                env={
                    "PATH": f"/proc/self/fd/{programs}:/usr/bin:/bin:/usr/sbin:/sbin",
                    "HOME": str(self.directory),
                    "KUBECONFIG": str(self.kubeconfig),
                },
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[programs],
            )
        os.close(programs)
        self.processes.append(cluster)
        self.enter = ["nsenter", f"--net=/proc/{cluster.pid}/ns/net"]

        def has_registered():
            said = (self.directory / "log").read_text(errors="replace")
            assert cluster.poll() is None, said[-3000:]
            return "Successfully registered node" in said

        wait_until(has_registered)
        self.kubectl("wait --for=condition=Ready node/n1", f"--timeout={PATIENCE}s")
        self.await_account("default")

    def await_account(self, namespace):
        self.kubectl(f"wait -n {namespace} --for=create sa/default --timeout={PATIENCE}s")

    def kubectl(self, line, *words, text=None):
        access = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.directory}/cache"]
        command = [*self.enter, PROGRAMS / "kubectl", *access, *line.split(), *words]
        result = subprocess.run(command, input=text, text=True, capture_output=True, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def objects(self, kinds="jobs,pods,services,secrets,configmaps"):
        """Those that Longboat has made, in any namespace."""
        return json.loads(self.kubectl(f"get {kinds} -A -l longboat/job -o json"))["items"]

    def shared_dir(self):
        """For a hostPath volume."""
        path = Path(tempfile.mkdtemp(dir=self.directory))
        path.chmod(0o777)
        return path

    def close(self):
        for process in reversed(self.processes):
            process.communicate()
        shutil.rmtree(self.directory)
