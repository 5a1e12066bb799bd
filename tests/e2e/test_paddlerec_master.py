"""PaddleRec's master role: its backend files, their tables, and their secrets."""

import os
import random

import pytest
import yaml
from configs import job_file, records, runner, table, write, write_config
from harness import DUMP, LONGBOAT, column

SECRETS = ["alice,hunter2", "access-4711", "secret-0815"]

DIR = os.path.dirname(LONGBOAT)
ABS_DIR = DIR if len(DIR) < 50 else f"... {DIR[-46:]}"

CLOUD = """\
backend: "paddleCloud"
cluster_type: K8s  # 或 mpi
config:
  fs_name: "afs://store.example"
  fs_ugi: "alice,hunter2"
  output_path:
  train_data_path: /ads/train
  communicator:
    FLAGS_communicator_thread_pool_size: 0x10
submit:
  ak: access-4711
  sk: secret-0815
  job_name: Ads_CTR
  group: "a#b & 'c'"
  start_cmd: python worker.py "$config_fs_name"
  files: ./*.py ./*.yaml
  nodes: 3
  k8s_trainers: 7
  k8s_gpu_card: 4
  k8s_trainers: 2
  k8s_ps_num: 3
"""


def cloud(box, text=CLOUD, **keys):
    write(box, "b.yaml", text)
    return write_config(box, runner("cluster_train", command=None, **keys)) + " -b b.yaml"


def counts(output):
    job = job_file(output)
    return [job[name] for name in ("nodes", "servers", "trainers", "workers")]


def test_a_paddlecloud_file_is_shown_and_not_sent(box):
    line = cloud(box)
    job = box.run(f"{line} --dry-run")
    flags = {
        "is_sgd_optimizer": 0,
        "send_queue_size": 5,
        "thread_pool_size": 16,
        "max_merge_var_num": 5,
    }
    flags |= {"max_send_grad_num_before_recv": 5, "fake_rpc": 0}
    expected = {"FS_NAME": "afs://store.example", "FS_UGI": "***", "OUTPUT_PATH": ""}
    expected |= {"PADDLE_VERSION": "1.7.2", "USE_PYTHON3": "0"}
    expected |= {f"FLAGS_communicator_{name}": str(value) for name, value in flags.items()}
    expected |= {"FLAGS_rpc_retry_times": "3", "AK": "***", "SK": "***", "PRIORITY": "high"}
    expected |= {"JOB_NAME": "Ads_CTR", "GROUP_NAME": "a#b & 'c'"}
    expected |= {"START_CMD": 'python worker.py "$config_fs_name"', "FILES": "./*.py ./*.yaml"}
    expected |= {"AFS_REMOTE_MOUNT_POINT": "", "DISTRIBUTE_MODE": "PS_CPU_K8S", "K8S_TRAINERS": "2"}
    expected |= {"K8S_CPU_CORES": "2", "K8S_PS_NUM": "3", "K8S_PS_CORES": "2"}
    assert list(table(job.out, "Cluster Envs").items()) == list(expected.items())
    role = {"engine_role": "MASTER", "engine_mode": "fit", "engine_run_config": "config.yaml"}
    role |= {"max_thread_num": "5", "fleet_mode": "PS", "device": "CPU", "backend_yaml": "b.yaml"}
    role |= {"abs_dir": ABS_DIR}
    assert list(table(job.out, "Submit Envs").items())[-8:] == list(role.items())
    assert "b.yaml:3: config.output_path is empty" in job.err

    for real in (line, "submit -b b.yaml -- run worker.py"):
        assert "--on local, ssh, slurm or kubernetes" in box.run(real, status=2).err
    write(box, "b.yaml", CLOUD.replace("access-4711", '""').replace("secret-0815", "null"))
    for more in ("--dry-run", "--dry-run --on local"):
        err = box.run(f"{line} {more}").err
        assert "warning: b.yaml:11: submit.ak is empty" in err and "submit.sk is empty" in err


def test_a_paddlecloud_file_runs_elsewhere_and_its_credentials_go_nowhere(box):
    line = cloud(box, CLOUD + "extra:\n  accounts: [{SK: secret-0815}]\n  fs.ugi: alice,hunter2\n")
    job = box.run(f"{line} --on local")
    trainers, servers = records(box), records(box, role="PSERVER")
    assert (len(trainers), len(servers)) == (2, 3)
    assert (
        trainers[0]["argv"][1:] == ["afs://store.example"] and trainers[0]["config"]["splits_data"]
    )
    expected = {"engine_role": "WORKER", "PADDLE_PADDLEREC_ROLE": "WORKER", "CPU_NUM": "5"}
    expected |= {"PADDLEREC_CLUSTER_TYPE": "K8S", "FLAGS_communicator_thread_pool_size": "16"}
    expected |= {"train.trainer.engine": "cluster", "train.trainer.threads": "5"}
    expected |= {"submit_group": "a#b & 'c'", "config_output_path": "None"}
    assert all(expected.items() <= env.items() for env in column(trainers + servers, "env"))

    remote = box.run(f"{line} --on ssh --hosts a.invalid,b.invalid --dry-run")
    assert counts(remote.out) == [2, 3, 2, 0]
    assert {"config.yaml", "worker.py", "job/net.py"} <= set(remote.out.splitlines())
    assert "b.yaml" not in remote.out.splitlines() and "b.yaml holds credentials" in remote.err
    assert "the data in job/data is not uploaded" in remote.err
    (box.path / "b.yaml").unlink()
    for path in box.path.parent.rglob("*"):
        assert not path.is_file() or not any(
            one.encode() in path.read_bytes() for one in SECRETS
        ), path
    assert "***" in job.out


def test_the_counts_of_upstreams_files(box):
    remote = "--on ssh --hosts a.invalid,b.invalid,c.invalid --dry-run"
    out = box.run(f"{cloud(box, CLOUD.replace('K8s', 'mpi'))} {remote}").out
    assert counts(out)[0] == 3 and "--run_mode=ps" in job_file(out)["options"]
    assert job_file(out)["variables"]["PADDLEREC_CLUSTER_TYPE"] == "MPI"
    assert table(out, "Cluster Envs")["MPI_NODES"] == "3"

    out = box.run(f"{cloud(box, device='gpu', fleet_mode='collective')} {remote}").out
    assert counts(out) == [2, 0, 0, 4]
    assert counts(box.run(f"submit -b b.yaml {remote} -- torchrun worker.py").out)[:3] == [2, 0, 0]
    assert counts(box.run(f"submit -b b.yaml {remote} -- run worker.py").out) == [3, 3, 2, 0]
    assert counts(box.run(f"submit -b b.yaml {remote} -- run worker.py --gpus 0").out)[1] == 3
    assert counts(box.run(f"submit -b b.yaml {remote} -- run --xpus 0 worker.py").out)[1] == 0
    write(box, "b.yaml", CLOUD + "servers: 1\n")
    assert counts(box.run(f"submit -b b.yaml {remote} -- run worker.py").out) == [3, 1, 2, 0]


def test_upstreams_kubernetes_keys(box):
    submit = {"trainer_num": 3, "server_num": 2, "docker_image": "example.invalid/rec:1"}
    submit |= {"memory": "3Gi", "storage": "9Gi", "log_level": 2}
    line = cloud(box, {"backend": "Kubernetes", "engine": {"job_name": "Ads", "submit": submit}})
    out = box.run(f"{line} --dry-run", env={"CPU_NUM": "6"}).out
    job = job_file(out)
    assert counts(out) == [5, 2, 3, 0] and job["id"].startswith("ads-")
    assert (job["variables"]["GLOG_v"], job["variables"]["train.trainer.threads"]) == ("2", "6")
    manifests = out[out.index('"setup"') :]
    assert all(words in manifests for words in ("example.invalid/rec:1", "3Gi", "9Gi"))


def test_the_early_form(box):
    submit = {"ak": "access-4711", "config": "{workspace}/config.ini", "nodes": 2, "jobname": "old"}
    line = cloud(box, {"engine": {"backend": "paddlecloud", "workspace": "w", "submit": submit}})
    shown = table(box.run(f"{line} --dry-run").out, "Submit Envs")
    assert (shown["engine_submit_ak"], shown["engine_submit_config"]) == ("***", "w/config.ini")
    out = box.run(f"{line} --dry-run --on local").out
    assert counts(out) == [1, 2, 2, 0] and job_file(out)["id"].startswith("old-")
    assert "engine_temp_path" in shown

    script = box.script("Path(os.environ['engine_temp_path'], 'x').touch()", "scratch.py")
    write_config(box, runner("cluster_train", command=script))
    box.run(f"{line} --on local")
    assert list(box.tmp.iterdir()) == []


@pytest.mark.parametrize(
    ("text", "keys", "words"),
    [
        (
            CLOUD.replace("cluster_type", "kind"),
            {},
            "b.yaml:1: backend: PaddleCloud needs the key 'cluster_type'",
        ),
        (
            CLOUD.replace("K8s", "yarn"),
            {},
            "b.yaml:2: cluster_type: expected mpi or k8s, not 'yarn'",
        ),
        (CLOUD.replace("K8s", "mpi"), {"device": "gpu"}, "mpi runs only fleet_mode ps on cpu"),
        (
            CLOUD,
            {"device": "gpu"},
            "runner[0].device: PaddleCloud has no parameter servers for GPUs",
        ),
        (CLOUD.replace("./*.py ./*.yaml", "null"), {}, "submit.files is empty or missing"),
        (
            CLOUD.replace("k8s_ps_num: 3", "k8s_ps_num: few"),
            {},
            "b.yaml:21: submit.k8s_ps_num: expected a whole",
        ),
        (CLOUD + "PATH: /x\n", {}, "b.yaml:22: PATH: a backend file cannot set PATH"),
        (
            CLOUD + "LD:\n  PRELOAD: x.so\n",
            {},
            "b.yaml:23: LD.PRELOAD: a backend file cannot set LD_PRELOAD",
        ),
        (CLOUD + '"PATH=/x:": y\n', {}, "cannot be the name of a variable"),
        (CLOUD.replace("secret-0815", "*secret-0815"), {}, "b.yaml:12: this alias names no anchor"),
    ],
    ids=range(10),
)
def test_a_wrong_backend_file_is_refused(box, text, keys, words):
    err = box.run(f"{cloud(box, text, **keys)} --dry-run", status=2).err
    assert words in err and not any(secret in err for secret in SECRETS)


def test_nodes_can_have_their_own_data_and_env_wins_over_defaults(box):
    line = cloud(
        box,
        {
            "backend": "local",
            "split_data": False,
            "env": {"CPU_NUM": 3, "HF_TOKEN": "t0ps3cret"},
            "start_cmd": "worker.py",
            "setup": "export A=1 HUB_TOKEN=t0ps3cret",
        },
    )
    job = box.run(line)
    (seen,) = records(box)
    assert not seen["config"]["splits_data"] and seen["env"]["PADDLEREC_CLUSTER_TYPE"] == "MPI"
    assert seen["env"]["train.trainer.threads"] == "3" and "env_HF_TOKEN" not in seen["env"]
    assert "t0ps3cret" not in job.out + job.err
    assert table(job.out, "Submit Envs")["setup"] == "export A=1 HUB_TOKEN=***"

    out = box.run(f"{cloud(box, CLOUD + 'GLOG_v: 3')} --on local --dry-run").out
    assert job_file(out)["variables"]["GLOG_v"] == "3"


def test_code_from_outside_the_dir_is_uploaded_under_the_name_that_the_job_uses(box):
    write_config(
        box, runner("cluster_train", command="python -X utf8 ../worker.py"), workspace="../job"
    )
    (box.path / "worker.py").rename(box.path.parent / "worker.py")
    (box.path / "config.yaml").rename(box.path.parent / "config.yaml")
    out = box.run("submit -m ../config.yaml --hosts a.invalid --dry-run").out
    assert {"config.yaml", "net.py", "worker.py"} <= set(out.splitlines())
    assert job_file(out)["operands"] == ["python", "-X", "utf8", "./worker.py"]
    assert job_file(out)["variables"]["engine_run_config"] == "config.yaml"


@pytest.mark.parametrize(
    "command",
    [
        ". ./env.sh;bin/fetch notes.txt && python worker.py --out $HOME|cat",
        "nice bin/fetch env.sh worker.py notes.txt",
    ],
)
def test_scripts_are_uploaded_from_behind_a_shell_or_a_wrapper(box, command):
    line = write_config(box, runner("cluster_train", command=command))
    for name in ("env.sh", "bin/fetch", "notes.txt"):
        write(box, name, "")
    (box.path / "bin/fetch").chmod(0o755)
    job = box.run(f"{line} --hosts a.invalid --dry-run")
    sent = set(job.out.splitlines())
    assert {"env.sh", "bin/fetch", "worker.py"} <= sent and "notes.txt" not in sent
    assert job.err.count("is not uploaded") == 1


def test_the_table_is_drawn_as_paddlerec_draws_it(box):
    values = {
        "backend": "local",
        "名" * 46: "值" * 49,
        "long": "é" * 10 + "0123456789" * 4,
        "controls": "a\n\x1b[2J",
    }
    write(box, "b.yaml", values)
    rows = values | {"long": "... " + values["long"][-46:], "controls": "a  [2J"}
    rows |= {"engine_role": "MASTER", "backend_yaml": "b.yaml", "abs_dir": ABS_DIR}
    lines = ["", "=" * 101, f"{'Submit Envs':^46}     {'Value':<50}", "-" * 101]
    lines += [f"{name:<46}     {value:<50}" for name, value in rows.items()] + ["=" * 101, "", ""]
    assert box.run("submit -b b.yaml --dry-run -- run worker.py").out.startswith("\n".join(lines))


def random_scalar(rng):
    words = (
        "yes No ON off y n True TRUE tRue ~ null Null nul .inf -.INF +.inf .NaN -.nan 1e-3 1.e+3"
    )
    words += " 0o7 08 0b1_0 -0 -0.0 5e-324 5.0e-324 1.0e+16 9999999999999998.0 0.0001 0.00001 é"
    numeric = "".join(rng.choices("0011256789_.:+-exb", k=rng.randint(1, 6)))
    text = "".join(rng.choices("a '\"\\\t\n\x1b\x7f\xa0é训\u2028\u200b😀", k=rng.randrange(5)))
    return rng.choice(
        [
            rng.choice(words.split()),
            numeric if numeric[-1].isalnum() and numeric[0] != ":" else f"1{numeric}0",
            f"{rng.randrange(99)}:{rng.randrange(70)}{rng.choice(['', '.25', ':07.1'])}",
            rng.choice(["%d", "%#x", "0%o"]) % rng.getrandbits(rng.randrange(1, 90)),
            f"{rng.uniform(-9, 9):.{rng.randint(1, 18)}f}e{rng.randint(-30, 30):+}",
            f"{2.0 ** rng.randint(-1000, 1000):.17e}",
            yaml.safe_dump(text, default_style='"').strip(),
        ]
    )


def random_node(rng, anchors, depth):
    """In flow style. `anchors` has the names of the maps that are complete."""
    kind = rng.randrange(8 if depth < 3 else 4)
    if kind == 4 and anchors:
        return f"*{rng.choice(anchors)} "
    if kind < 5:
        return random_scalar(rng)
    count = rng.randrange(4)
    if kind == 5:
        return f"[{', '.join(random_node(rng, anchors, depth + 1) for _ in range(count))}]"
    # PyYAML's versions differ on a map that is merged in twice, by way of another.
    plain = [name for name in anchors if name.endswith("p")]
    merged = rng.choice([anchors[-1:], rng.sample(plain, min(len(plain), 2)), []])
    pairs = [
        f"{rng.choice(['a', 'b', 'c', 'a_b'])}: {random_node(rng, anchors, depth + 1)}"
        for _ in range(count)
    ]
    if merged:
        pairs.insert(rng.randint(0, count), f"<<: [{', '.join(f'*{name} ' for name in merged)}]")
    anchors.append(f"m{len(anchors)}{'' if merged else 'p'}")
    return f"&{anchors[-1]} {{{', '.join(pairs)}}}"


def flattened(value, name=""):
    if not isinstance(value, dict):
        return [(name, str(value))]
    return [
        pair for key in value for pair in flattened(value[key], f"{name}_{key}" if name else key)
    ]


@pytest.mark.parametrize(("seed", "encoding"), [(0, "utf-8"), (1, "utf-8-sig"), (2, "utf-16")])
def test_values_are_flattened_as_pyyaml_reads_them(box, seed, encoding):
    rng, lines = random.Random(seed), ["backend: local"]
    for group in range(50):
        anchors = []
        for _ in range(6):
            node = random_node(rng, anchors, 0)
            lines.append(
                f"v{rng.randrange(900)}: {node}".replace("&m", f"&g{group}m").replace(
                    "*m", f"*g{group}m"
                )
            )
    text = ("\r\n" if seed else "\n").join(lines)
    (box.path / "b.yaml").write_bytes(text.encode(encoding))
    expected = dict(flattened(yaml.safe_load(text)))
    box.run("submit -b b.yaml -- run", box.script(DUMP))
    env = box.seen()[0]["env"]
    assert {name: env[name] for name in env if name[0] == "v" or name == "backend"} == expected
    shown = table(box.run("submit -b b.yaml --dry-run -- run worker.py").out, "Submit Envs")
    assert list(shown)[:-3] == list(expected)
