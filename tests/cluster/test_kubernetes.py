"""Submitting to real Kubernetes, whose pods run."""

import base64
import hashlib
import json
import os
import random
import re
import signal
import zlib
from contextlib import suppress
from pathlib import Path

import ctr_job
import pytest
from harness import FOREVER, LONGBOAT, MARK, children_of, wait_until
from interrupts import interrupt_as_timeout_does
from kubernetes import BARE_IMAGE, IMAGE, PROGRAMS, Kubernetes
from nodes import await_words

AWKWARD = ["two  words", "'\"\\", "$HOME $(LONGBOAT_POD_IP) $$ `id`", "a\nb", "größe 船", "", "*"]

ASKS_BEFORE_DELETING = """
apiVersion: kubectl.config.k8s.io/v1beta1
kind: Preference
defaults: [{command: delete, options: [{name: interactive, default: "true"}]}]
"""


def in_pod(**spec):
    return {"spec": {"template": {"spec": spec}}}


NOT_ROOT = in_pod(securityContext={"runAsUser": 1000, "runAsGroup": 1000, "runAsNonRoot": True})


@pytest.fixture(scope="module")
def cluster():
    kubernetes = Kubernetes()
    try:
        kubernetes.start()
        yield kubernetes
    finally:
        kubernetes.close()


class User:
    """Has kubectl, and a directory that all pods see as /shared."""

    def __init__(self, box, cluster):
        self.box, self.cluster = box, cluster
        self.shared = cluster.shared_dir()
        self.files = 0
        box.env["PATH"] = f"{PROGRAMS}:{box.env['PATH']}"
        box.env["KUBECONFIG"] = str(cluster.kubeconfig)
        box.env["KUBECACHEDIR"] = str(cluster.directory / "cache")
        preferences = Path(box.env["HOME"], ".kube", "kuberc")
        preferences.parent.mkdir(exist_ok=True)
        preferences.write_text(ASKS_BEFORE_DELETING)

    def backend(self, kubernetes=None, env=None, **keys):
        section = {
            "image": IMAGE,
            "volumes": [{"name": "shared", "hostPath": {"path": str(self.shared)}}],
            "mounts": [{"name": "shared", "mountPath": "/shared"}],
            **(kubernetes or {}),
        }
        env = {MARK: self.box.env[MARK], **(env or {})}
        self.files += 1
        path = self.box.path.parent / f"backend-{self.files}.yaml"
        keys = {"backend": "kubernetes", "env": env, "kubernetes": section, **keys}
        path.write_text(json.dumps(keys, ensure_ascii=False))
        return path

    def start(self, line, *words, **options):
        return self.box.start(line, *words, program=[*self.cluster.enter, LONGBOAT], **options)

    def run(self, line, *words, status=0, **options):
        return self.start(line, *words, **options).finish(status)

    def submit(self, script, *words, flags="", **keys):
        line = f"submit {flags} -b {self.backend(**keys)} -- run --nproc_per_node 1"
        return self.start(line, script, *words)

    def told(self, name):
        path = self.shared / name
        return wait_until(lambda: path.exists() and path.read_text().strip())

    def await_nothing_left(self):
        self.box.await_silence()
        wait_until(lambda: self.cluster.objects() == [])


@pytest.fixture
def user(box, cluster):
    yield User(box, cluster)
    cluster.kubectl("delete jobs -A -l longboat/job --wait=false")


def id_of(job):
    await_words(job, "submitted job")
    return re.search(r"submitted job (\S+)", job.err)[1]


def name_of(item):
    return item["metadata"]["name"]


def test_servers_and_trainers_reach_the_quality_in_pods_of_their_own(box, cluster, user):
    ctr_job.lay_out(box.path)
    section = {
        "patch": NOT_ROOT,
        "resources": {"requests": {"cpu": "20m"}},
        "servers": {"resources": {"requests": {"cpu": "10m"}}},
    }
    backend = user.backend(section, servers=2, trainers=2, files=ctr_job.FILES)
    line = f"submit -m config.yaml --mode cluster -b {backend}"
    manifests = user.run(f"{line} --dry-run").out.partition("\n---\n")[2]
    assert len(cluster.kubectl("create --dry-run=server -f -", text=manifests).splitlines()) == 5
    job = user.run(line)
    ctr_job.check(job.out)
    name, objects = id_of(job), cluster.objects()
    asked = {
        pod["spec"]["hostname"]: pod["spec"]["containers"][0]["resources"]["requests"]["cpu"]
        for pod in objects
        if pod["kind"] == "Pod"
    }
    roles = {"-servers": "10m", "": "20m"}
    assert asked == {f"{name}{role}-{i}": cpu for role, cpu in roles.items() for i in range(2)}
    assert "succeeded" in user.run(f"status {name}").out
    ctr_job.check(user.run(f"logs {name}").out)

    token = json.loads(cluster.kubectl(f"get secret {name} -o json"))["data"]["token"]
    others = json.dumps([item for item in objects if item["kind"] != "Secret"])
    assert base64.b64decode(token).decode() not in others + job.out + job.err
    cluster.kubectl(f"delete job {name}")
    user.await_nothing_left()


def test_text_and_files_arrive_unchanged_and_a_failure_is_final(box, cluster, user):
    large = random.Random(0).randbytes(3 << 20)
    directory = box.path / "in put" / "$(X) 船"
    directory.mkdir(parents=True)
    (directory / "large\n'one'").write_bytes(large)
    (directory / "empty").touch()
    (directory / ".env").touch()
    script = box.shell_script(r"""
        set -e
        echo made >here; echo made >/dev/shm/there
        printf '%s\0' "$@" "$VALUE" >/shared/words.$PADDLE_TRAINER_ID
        cd in\ put/*; [ -f empty ]; [ ! -x empty ]; [ ! -e .env ]
        cat large* | sha256sum >/shared/sum.$PADDLE_TRAINER_ID
        until [ -s /shared/sum.0 ] && [ -s /shared/sum.1 ]; do sleep 0.1; done
        [ $PADDLE_TRAINER_ID = 1 ] || exec sleep 1000
        printf 'no end of line'
        exit 143
    """)
    value = " ".join(AWKWARD)
    keys = {"nodes": 2, "files": ["in put"], "env": {"VALUE": value}}
    job = user.submit(script, *AWKWARD, kubernetes={"patch": NOT_ROOT}, **keys).finish(143)
    for rank in range(2):
        assert (user.shared / f"words.{rank}").read_text().split("\0") == [*AWKWARD, value, ""]
        assert user.told(f"sum.{rank}").startswith(hashlib.sha256(large).hexdigest())
    assert job.err.count("job failed: rank 1 exited with status 143") == 1
    assert "[node 1] no end of line" in job.out
    cluster.kubectl(f"wait --for=condition=Failed job/{id_of(job)}")
    assert len(cluster.objects("pods")) == 2


def test_secrets_are_the_jobs_users_alone_and_newer_files_are_kept(box, cluster, user):
    for name in "older", "newer":
        (box.path / name).write_text("sent")
        (box.path / name).chmod(0o600)
        os.utime(box.path / name, (20, 20))
        (user.shared / name).write_text("there")
    os.utime(user.shared / "older", (10, 10))
    script = box.shell_script("""
        cat /longboat/papers/token >token
        find /longboat -type f -perm -004 -exec grep -l -e $LONGBOAT_TOKEN -e $A_KEY {} + >open
        stat -c '%u %a' /longboat/papers/* >modes
    """)
    keys = {"files": [script, "older", "newer"], "directory": "/shared", "env": {"A_KEY": "hush7"}}
    job = user.submit(script, kubernetes={"patch": NOT_ROOT}, **keys).finish()
    assert (user.shared / "open").read_text() == ""
    assert user.told("token") and user.told("modes").splitlines() == ["1000 600"] * 2
    assert [user.told(name) for name in ("older", "newer")] == ["sent", "there"]
    assert (user.shared / "older").stat().st_mode & 0o777 == 0o600
    assert "keeps them: /shared/newer;" in job.err
    name = f"{id_of(job)}-files-0"
    (part,) = json.loads(cluster.kubectl(f"get configmap {name} -o json"))["binaryData"].values()
    with pytest.raises(zlib.error):
        zlib.decompress(base64.b64decode(part))


COUNTER = """
trap 'echo saved $LONGBOAT_GENERATION; [ -e /shared/stubborn ] || exit' TERM
echo $LONGBOAT_POD_IP $LONGBOAT_RESTART_COUNT >/shared/run.$LONGBOAT_GENERATION.$PADDLE_TRAINER_ID
step=0
while :; do echo step $LONGBOAT_GENERATION.$((step += 1)); sleep 0.1; done
"""


def log_streams(job):
    found = []
    for pid in children_of(job.pid):
        with suppress(OSError):
            if b"--follow" in Path(f"/proc/{pid}/cmdline").read_bytes():
                found.append(pid)
    return found


def test_deleted_pods_rejoin_and_a_second_interrupt_kills(box, cluster, user):
    launcher = f"--shutdown-timeout {FOREVER}"
    job = user.submit(box.shell_script(COUNTER), nodes=2, launcher=launcher)
    name = id_of(job)
    wait_until(lambda: "[node 0] step 0.3" in job.out and "[node 1] step 0.3" in job.out)
    broken = wait_until(lambda: len(pids := log_streams(job)) == 2 and pids)
    for pid in broken:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not set(broken) & set(children_of(job.pid)))
    shown = len(job.out)
    wait_until(lambda: "[node 0] step" in job.out[shown:] and "[node 1] step" in job.out[shown:])

    before = [user.told(f"run.0.{rank}") for rank in range(2)]
    index = "batch.kubernetes.io/job-completion-index"
    cluster.kubectl(f"delete pod -l longboat/job={name},{index}=0 --wait=false")
    wait_until(lambda: "[node 0] step 1.1" in job.out and "[node 1] step 1.1" in job.out)
    after = [user.told(f"run.1.{rank}") for rank in range(2)]
    assert after[0] != before[0] and after[1] == before[1] and after[0].endswith(" 0")
    for node in range(2):
        steps = re.findall(rf"\[node {node}\] step 0\.(\d+)", job.out)
        assert steps == [str(step + 1) for step in range(len(steps))]
        assert f"[node {node}] saved 0" in job.out

    (user.shared / "stubborn").touch()
    interrupt_as_timeout_does(job)
    wait_until(lambda: "[node 0] saved 1" in job.out and "[node 1] saved 1" in job.out)
    assert "killing" not in job.err
    job.send(signal.SIGINT)
    job.finish(128 + signal.SIGINT)
    user.await_nothing_left()


def test_what_keeps_a_job_from_starting_is_told_and_nothing_is_left(box, cluster, user):
    for namespace, limit in [("no-pods", "pods=0"), ("no-secrets", "secrets=0")]:
        cluster.kubectl(f"create namespace {namespace}")
        cluster.kubectl(f"create quota -n {namespace} none --hard={limit}")
        cluster.await_account(namespace)
    missing = {"volumes": [{"name": "shared", "secret": {"secretName": "absent"}}]}
    interrupted = 128 + signal.SIGINT
    cases = [
        ({"node_selector": {"gpu": True}}, interrupted, "cannot be scheduled: .*affinity/selector"),
        ({"image": "localhost:1/none:1"}, interrupted, "cannot pull its image: .*localhost:1/none"),
        (missing, interrupted, 'has not started: .*secret "absent" not found'),
        ({"namespace": "no-pods"}, interrupted, "a pod was refused: .*quota"),
        ({"image": "none", "pull_policy": "never"}, 125, "cannot pull its image: .*not present"),
        ({"image": BARE_IMAGE}, 127, "has no Longboat in its image"),
        ({"namespace": "no-secrets"}, 125, "secrets .* is forbidden: .*quota"),
        ({"patch": in_pod(hostNetwrok=True)}, 125, "unknown field .*hostNetwrok"),
        ({"queue": "full", "queue_timeout": 1}, 124, "timed out .*until its queue admits it"),
        ({"node_selector": {"a": "b"}, "start_timeout": 1}, 124, "timed out .*start_timeout"),
    ]
    script = box.shell_script("echo ran >/shared/ran")
    jobs = [user.submit(script, kubernetes=section) for section, _, _ in cases]
    for job, (_, status, reason) in zip(jobs, cases):
        if status == interrupted:
            wait_until(lambda job=job, reason=reason: re.search(reason, job.err))
            job.send(signal.SIGINT)
        assert re.search(reason, job.finish(status).err), job.err
    assert list(user.shared.iterdir()) == []
    user.await_nothing_left()


def test_a_detached_job_is_reached_while_queued_running_and_stopped(box, cluster, user):
    script = box.shell_script(COUNTER)
    section = {"queue": "research", "patch": NOT_ROOT}
    name = user.submit(script, flags="--detach", nodes=2, kubernetes=section).finish().out.strip()
    # The job's record knows the cluster.
    del box.env["KUBECONFIG"]
    assert "until its queue admits it" in user.run(f"status {name}").out
    assert "queued" in user.run(f"logs {name}").err

    cluster.kubectl(f"patch job {name} -p", '{"spec": {"suspend": false}}')  # as Kueue would
    user.told("run.0.0"), user.told("run.0.1")
    status = json.loads(user.run(f"status --json {name}").out)
    assert (status["state"], status["node_count"]) == ("running", 2)
    assert "step 0.1" in user.run(f"logs --rank 1 {name}").out
    assert "rank" in user.run(f"stacks {name}").out

    user.run(f"stop {name}")
    assert box.processes() == []
    assert json.loads(user.run(f"status --json {name}").out)["status"] == 143
    assert "step 0.1" in user.run(f"logs {name}").out
    user.await_nothing_left()


def test_a_job_outlives_its_terminal_and_leaves_no_pod_waiting(box, cluster, user):
    """It is elastic, and only its first pod is ever let through to the node."""
    script = box.shell_script("echo here >/shared/ran; until [ -e /shared/go ]; do sleep 0.1; done")
    gated = in_pod(schedulingGates=[{"name": "test"}])
    keys = {"nodes": "1:2", "launcher": "--elastic_timeout 1", "kubernetes": {"patch": gated}}
    job = user.submit(script, **keys)
    name = id_of(job)
    job.send(signal.SIGHUP)
    assert f"longboat status {name}" in job.finish(128 + signal.SIGHUP).err
    first, _ = wait_until(lambda: len(pods := cluster.objects("pods")) == 2 and pods)
    cluster.kubectl(f"patch pod {name_of(first)} -p", '{"spec": {"schedulingGates": null}}')
    user.told("ran")
    assert "cannot be scheduled" in user.run(f"status {name}").out
    (user.shared / "go").touch()
    cluster.kubectl(f"wait --for=jsonpath={{.status.phase}}=Succeeded pod/{name_of(first)}")
    assert "succeeded" in user.run(f"status {name}").out
    wait_until(lambda: list(map(name_of, cluster.objects("pods"))) == [name_of(first)])
