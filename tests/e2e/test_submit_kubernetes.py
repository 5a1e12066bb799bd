"""The Kubernetes back end with no cluster: its manifests, and endings that the test cluster cannot
have, such as for lack of memory. tests/cluster has the rest."""

import base64
import json
import random
import signal

import pytest
import yaml
from harness import LONGBOAT, wait_until

# Prints `list.json` for any question about Jobs and pods, and notes what it was asked.
KUBECTL = """
echo "$*" >>asked
case "$*" in
*current-context*) echo prod ;;
*create*json*) echo '{"metadata": {"uid": "1", "namespace": "ml"}}' ;;
*create*) cat >created ;;
*get\\ jobs*) cat list.json ;;
esac
"""


def backend(box, section=None, **keys):
    keys = {"backend": "kubernetes", "kubernetes": {"image": "i:1", **(section or {})}, **keys}
    (box.path / "backend.yaml").write_text(json.dumps(keys, ensure_ascii=True, indent=1))
    return "submit -b backend.yaml"


def manifests(job):
    return list(yaml.safe_load_all(job.out[job.out.index("\n---\n") :]))


def dry_run(box, section=None, line="run", **keys):
    return manifests(
        box.run(f"{backend(box, section, **keys)} --dry-run -- {line}", box.script(""))
    )


def pod_of(job):
    return job["spec"]["template"]["spec"]


def test_each_key_has_its_place(box):
    section = {
        "namespace": "ml",
        "pull_policy": "always",
        "pull_secrets": "registry",
        "service_account": "trainer",
        "queue": "research",
        "shm": "2g",
        "keep": 600,
        "node_selector": {"spot": True, "pool": "gpu"},
        "tolerations": [{"key": "a", "operator": "Exists"}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "c"}}],
        "mounts": [{"name": "data", "mountPath": "/data"}],
        "servers": {"node_selector": {"pool": None}, "resources": {"requests": {"cpu": 8}}},
    }
    keys = {"servers": 2, "trainers": 3, "cpus": 4, "gpus": 1, "memory": "4 GB"}
    objects = dry_run(box, section, "run --shutdown-timeout 100", env={"A_KEY": "hush7"}, **keys)
    assert [item["kind"] for item in objects] == ["Job", "Secret", "Service", "ConfigMap", "Job"]
    assert {item["metadata"]["namespace"] for item in objects} == {"ml"}
    trainers, secret, service, _, servers = objects
    assert set(secret["stringData"].values()) == {"***"} and "hush7" not in json.dumps(objects)
    assert (servers["spec"]["completions"], trainers["spec"]["completions"]) == (2, 3)
    for job in (trainers, servers):
        pod = pod_of(job)
        assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
        assert job["spec"]["suspend"] and job["spec"]["ttlSecondsAfterFinished"] == 600
        assert pod["subdomain"] == service["metadata"]["name"]
        assert pod["terminationGracePeriodSeconds"] == 115
        assert pod["serviceAccountName"] == "trainer"
        assert pod["imagePullSecrets"] == [{"name": "registry"}]
        assert pod["tolerations"] == section["tolerations"]
        assert pod["volumes"][-1:] == section["volumes"]
        assert pod["volumes"][-2]["emptyDir"] == {"medium": "Memory", "sizeLimit": "2Gi"}
        assert pod["containers"][0]["volumeMounts"][-1:] == section["mounts"]
        assert pod["containers"][0]["imagePullPolicy"] == "Always"
    assert pod_of(trainers)["nodeSelector"] == {"spot": "true", "pool": "gpu"}
    assert pod_of(servers)["nodeSelector"] == {"spot": "true"}
    assert [pod_of(job)["containers"][0]["resources"] for job in (trainers, servers)] == [
        {"requests": {"cpu": 4, "memory": "4Gi"}, "limits": {"memory": "4Gi", "nvidia.com/gpu": 1}},
        {"requests": {"cpu": 8, "memory": "4Gi"}, "limits": {"memory": "4Gi"}},
    ]


def test_upstreams_keys_work(box):
    (box.path / "backend.yaml").write_text("""
backend: Kubernetes
engine:
  job_name: Rank DNN
  submit: {trainer_num: 3, server_num: 2, docker_image: "rec:1", memory: 8Gi, storage: 1Gi}
""")
    job = box.run("submit -b backend.yaml --dry-run -- run", box.script(""))
    trainers, *_, servers = manifests(job)
    assert (servers["spec"]["completions"], trainers["spec"]["completions"]) == (2, 3)
    assert trainers["metadata"]["name"].startswith("rank-dnn-")
    (container,) = pod_of(servers)["containers"]
    assert container["image"] == "rec:1"
    assert container["resources"]["requests"] == {"memory": "8Gi", "ephemeral-storage": "1Gi"}


def test_a_patch_is_merged_and_any_text_in_it_is_shown_as_it_is(box):
    chance = random.Random(0)
    pieces = ["no", "~", "1e3", ": ", " #", "-", *"\"'\\\n\t\x7f\x85\u2028\ufeff船é a{[&"]
    texts = ["".join(chance.choices(pieces, k=chance.randrange(5))) for _ in range(300)]
    pod = {
        "enableServiceLinks": None,
        "containers": [{"name": "longboat", "env": [{"name": "A", "value": "b"}]}],
    }
    notes = {text: [[text], {}] for text in texts}
    patch = {"metadata": {"name": "x", "notes": notes}, "spec": {"template": {"spec": pod}}}
    job, *_ = dry_run(box, {"patch": patch})
    assert job["metadata"]["notes"] == notes and job["metadata"]["name"].startswith("worker-")
    (container,) = pod_of(job)["containers"]
    assert container["image"] == "i:1" and container["env"][3:] == [{"name": "A", "value": "b"}]
    assert "enableServiceLinks" not in pod_of(job)


@pytest.mark.parametrize(
    ("section", "keys", "words"),
    [
        ({"image": ""}, {}, "needs an image"),
        ({"namespce": "a"}, {}, "kubernetes.namespce: unknown key; did you mean 'namespace'?"),
        ({"volumes": {"a": 1}}, {}, "kubernetes.volumes: expected a list"),
        ({"resources": {"cpu": 1}}, {}, "kubernetes.resources.cpu: unknown key"),
        ({"pull_policy": "often"}, {}, "expected one of Always, IfNotPresent, Never"),
        ({}, {"memory": 4096}, "memory: expected a size with its unit"),
        ({}, {"files": "large"}, "can be sent 16 MiB; the largest is large"),
        ({}, {"env": {"V": "x" * 950000}}, "a Secret holds 1 MiB"),
    ],
)
def test_refusals_need_no_cluster(box, section, keys, words):
    with (box.path / "large").open("wb") as large:
        large.truncate(1 << 36)
    assert words in box.refused(f"{backend(box, section, **keys)} -- run", "worker.py", "x" * 10**5)


def list_in_cluster(box, job, pods):
    """Takes the Job's status or None, and each pod's node and status."""
    labels = {"longboat/first-node": "0"}
    items = [] if job is None else [{"kind": "Job", "metadata": {"labels": labels}, "status": job}]
    for number, (node, status) in enumerate(pods):
        index = {"batch.kubernetes.io/job-completion-index": str(node)}
        metadata = {"name": f"p{number}", "labels": labels, "annotations": index}
        items.append({"kind": "Pod", "metadata": metadata, "status": status})
    (box.path / "list.new").write_text(json.dumps({"items": items}))
    (box.path / "list.new").rename(box.path / "list.json")


def ended_pod(conditions=(), **end):
    container = {"name": "longboat", "state": {"terminated": end}}
    return {"phase": "Failed", "conditions": conditions, "containerStatuses": [container]}


RUNNING = {"containerStatuses": [{"name": "longboat", "state": {"running": {}}}]}
OUT_OF_MEMORY = ended_pod(exitCode=137, reason="OOMKilled")
FAILED = ended_pod(exitCode=3, message="longboat ended with status 3")
PREEMPTED = {"type": "DisruptionTarget", "status": "True", "message": "for\x1b you"}
PAST_DEADLINE = {"type": "Failed", "status": "True", "reason": "DeadlineExceeded"}


@pytest.mark.parametrize(
    ("job", "pods", "status", "words", "last_request"),
    [
        ({}, [OUT_OF_MEMORY], 137, "pod p0 ran out of memory", "delete jobs.batch"),
        ({}, [ended_pod([PREEMPTED], exitCode=1), OUT_OF_MEMORY], 137, "evicted: for  you", "del"),
        ({}, [OUT_OF_MEMORY, ended_pod(exitCode=0)], 0, "submitted job", "get"),
        ({}, [OUT_OF_MEMORY, FAILED], 3, "submitted job", "get"),
        ({}, [ended_pod(exitCode=143), ended_pod(exitCode=0)], 0, "submitted job", "get"),
        ({"failedIndexes": "0"}, [ended_pod(exitCode=137)], 137, "no retry is left", "get"),
        ({"failedIndexes": "0"}, [], 125, "node 0 has failed, and its pod is gone", "get"),
        ({"completedIndexes": "0"}, [], 0, "namespace ml of context prod", "get"),
        ({"conditions": [PAST_DEADLINE]}, [], 124, "DeadlineExceeded", "get"),
        (None, [], 125, "deleted from the cluster", "get"),
    ],
)
def test_endings(box, job, pods, status, words, last_request):
    list_in_cluster(box, job, [(0, pod) for pod in pods])
    line = backend(box, {"kubectl": box.shell_script(KUBECTL, "kubectl")})
    assert words in box.run(f"{line} -- run", box.script(""), status=status).err
    asked = box.read("asked")
    assert asked.splitlines()[-1].startswith(f"--context=prod --namespace=ml {last_request}")
    token = json.loads(box.read("created"))["items"][0]["data"]["token"]
    assert token not in asked and base64.b64decode(token).decode() not in asked


def test_a_loss_that_an_elastic_job_got_over_does_not_end_it_later(box):
    list_in_cluster(box, {}, [(0, RUNNING), (1, OUT_OF_MEMORY)])
    line = backend(box, {"kubectl": box.shell_script(KUBECTL, "kubectl")}, nodes="1:2")
    job = box.start(f"{line} -- run", box.script(""))
    wait_until(lambda: "pod p1 of node 1 ran out of memory" in job.err)
    list_in_cluster(box, {}, [(0, ended_pod([PREEMPTED], exitCode=143)), (1, OUT_OF_MEMORY)])
    wait_until(lambda: "pod p0 of node 0 was evicted" in job.err)
    list_in_cluster(box, {}, [(1, OUT_OF_MEMORY), (0, ended_pod(exitCode=0))])
    job.finish()
    assert "delete" not in box.read("asked")


def test_later_commands_use_the_same_kubectl_and_a_refused_stop_changes_nothing(box):
    refusal = '*delete*) echo "forbidden by $KUBECONFIG" >&2; exit 1 ;;\nesac'
    box.shell_script(f"cd {box.path}" + KUBECTL.replace("esac", refusal), "kubectl")
    list_in_cluster(box, {}, [])
    line = f"{backend(box, {'kubectl': './kubectl'})} --detach -- run"
    name = box.run(line, box.script(""), env={"KUBECONFIG": "prod.yaml"}).out.strip()
    elsewhere = ("env", "--chdir=/", LONGBOAT)
    refused = box.run(f"stop {name}", program=elsewhere, status=125).err
    assert f"kubectl failed with status 1: forbidden by {box.path}/prod.yaml" in refused
    list_in_cluster(box, None, [])
    assert "has expired" in box.run(f"status {name}").out


@pytest.mark.parametrize(
    "complaint",
    [
        'strict decoding error: unknown field "spec.backoffLimitPerIndex"',
        'rules[2].action: Invalid value: "FailIndex": requires the backoffLimitPerIndex to be set',
    ],
)
def test_a_cluster_that_is_too_old_is_called_so(box, complaint):
    old = f"""case "$*" in *create*) echo '{complaint}' >&2; exit 1 ;; esac"""
    line = backend(box, {"kubectl": box.shell_script(old, "kubectl")})
    assert "needs Kubernetes 1.29 or later" in box.refused(f"{line} -- run")


def test_an_interrupted_submission_is_undone(box):
    slow = KUBECTL.replace("cat >created", ": >uploading; exec sleep 1000")
    line = backend(box, {"kubectl": box.shell_script(slow, "kubectl")})
    job = box.start(f"{line} -- run", box.script(""))
    wait_until((box.path / "uploading").exists)
    job.send(signal.SIGINT)
    job.finish(128 + signal.SIGINT)
    assert "delete jobs.batch" in box.read("asked").splitlines()[-1]
    assert list((box.state / "submitted").iterdir()) == []


def test_the_first_interrupt_does_not_kill_a_job_that_submit_is_stopping_already(box):
    list_in_cluster(box, {}, [(0, RUNNING), (1, OUT_OF_MEMORY)])
    line = backend(box, {"kubectl": box.shell_script(KUBECTL, "kubectl")}, nodes=2)
    job = box.start(f"{line} -- run", box.script(""))
    wait_until(lambda: (box.path / "asked").exists() and "delete" in box.read("asked"))
    job.send(signal.SIGINT)
    wait_until(lambda: "stopping the job" in job.err)
    list_in_cluster(box, None, [])
    assert "killing" not in job.finish(137).err


def test_a_job_that_cannot_be_seen_is_left_running(box):
    deaf = KUBECTL.replace("cat list.json", "echo no route >&2; exit 1")
    line = backend(box, {"kubectl": box.shell_script(deaf, "kubectl"), "start_timeout": 0.1})
    job = box.run(f"{line} -- run", box.script(""), status=124)
    assert "no route" in job.err and "longboat status worker-" in job.err
    assert "delete" not in box.read("asked")


def test_the_time_without_an_answer_counts_from_the_first_failure(box):
    """Before it, `submit` may have been suspended, or held up by its reader."""
    answers = """echo >>looks
    case $(wc -l <looks) in 1) cat running.json ;; 2) exit 1 ;; *) cat list.json ;; esac"""
    list_in_cluster(box, {}, [(0, RUNNING)])
    (box.path / "list.json").rename(box.path / "running.json")
    list_in_cluster(box, {}, [(0, FAILED)])
    kubectl = box.shell_script(KUBECTL.replace("cat list.json", answers), "kubectl")
    line = backend(box, {"kubectl": kubectl, "start_timeout": 0.1})
    assert "cannot see the job" in box.run(f"{line} -- run", box.script(""), status=3).err


def test_a_log_that_broke_off_after_new_lines_counts_as_no_failure(box):
    logs = """*--follow*) echo 2024-01-02T03:04:05Z first; mv ended.json list.json; exit 1 ;;
*logs*) echo >>tries; [ $(wc -l <tries) = 3 ] && echo 2024-01-02T03:04:06Z last ;;
esac"""
    list_in_cluster(box, {}, [(0, ended_pod(exitCode=0, startedAt="2024-01-02T03:04:05Z"))])
    (box.path / "list.json").rename(box.path / "ended.json")
    list_in_cluster(box, {}, [(0, RUNNING)])
    line = backend(box, {"kubectl": box.shell_script(KUBECTL.replace("esac", logs), "kubectl")})
    assert box.run(f"{line} -- run", box.script("")).out == "first\nlast\n"
