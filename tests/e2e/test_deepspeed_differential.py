"""Runs DeepSpeed's launcher beside `longboat deepspeed`, and compares what their workers get.

Whatever is ignored here is listed in docs/reference/differences.md.
"""

import json
import os
import re
from pathlib import Path

import pytest
from fork_server import ForkServer
from harness import Sandbox
from local_ssh import install_local_ssh

pytestmark = pytest.mark.framework

WORKER = """
seen = {"env": dict(os.environ), "argv": sys.argv, "python": sys.executable, "cwd": os.getcwd()}
tell(f"seen.{os.environ['RANK']}", seen)
os.write(1, f"out {os.environ['RANK']}\\n".encode())
os.write(2, f"err {os.environ['RANK']}\\n".encode())
"""
ARGUMENTS = ["--lr", "0.1", "two words", "--num_gpus", "9"]

# With no GPU, this is the number of slots that DeepSpeed finds.
FOUR = {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": 4}
HOSTS = {"hosts": "# the cluster\na slots=2\n\nb  slots=1 # small\nc slots=3\n"}
ONE_HOST = {"hosts": "localhost slots=3\n"}
SSH = "-H hosts --master_addr 127.0.0.1 --master_port {port}"
ENV_FILE = """\
TEXT=two words
EQUALS=a=b
 PADDED = x
QUOTED="x"
EMPTY=
NCCL_DEBUG=from the file
SEARCHED=/opt:$HOME/${HOST}/$UNSET
PRICE=\\$5 $ a\\\\b
"""
EXPORTED = {"NCCL_DEBUG": "WARN", "UCX_TLS": "a b", "MLFLOW_X": 1, "PYTHONPATH": "/x", "OTHER": 1}

# The flags, the variables, and the files.
ONE_NODE_CASES = [
    ("", FOUR, {}),
    ("--num_gpus 3 --master_port {port} --master_addr 127.0.0.9", {"OMP_NUM_THREADS": 3}, {}),
    ("--num_acc=2 --num_nodes=1 --no_local_rank -q --launcher slurm --node_rank 0", {}, {}),
    ("--num_gpus -1 --num_nodes -1 --hostfile None --no_ssh_check --log_level debug", FOUR, {}),
    ("--include localhost:3,1@localhost:1", FOUR, {}),
    ("-i localhost", FOUR, {}),
    ("-e localhost:0,2", FOUR, {}),
    ("", {"CUDA_VISIBLE_DEVICES": "3,1", **FOUR}, {}),
    ("--num_nodes 1", {"CUDA_VISIBLE_DEVICES": "", **FOUR}, {}),
    ("--num_gpus 2", {"CUDA_VISIBLE_DEVICES": "2,3", **FOUR}, {}),
    ("--exclude localhost:1", {"CUDA_VISIBLE_DEVICES": "2", **FOUR}, {}),
    ("--num_gpus 2 --enable_each_rank_log logs/a", {}, {".deepspeed_env": "A=1\n"}),
    ("--num_gpus 2 --enable_each_rank_log None --module", {}, {}),
    ("--num_gpus 2 --no_local_rank --no_python python3", {}, {}),
    ("--no_ssh --node_rank 0 --num_gpus 1", {}, {}),
    ("-H hosts --master_addr 127.0.0.9", {"CUDA_VISIBLE_DEVICES": "7"}, ONE_HOST),
    (f"{SSH} --include c:2,0", {}, HOSTS),
    (f"{SSH} --num_nodes 1 --num_gpus 3", {}, HOSTS),
]
SSH_CASES = [
    (SSH, EXPORTED, {**HOSTS, ".deepspeed_env": ENV_FILE, "../.deepspeed_env": "TEXT=a\nB=b\n"}),
    (
        f"{SSH} -i c:2,1@b",
        {"DS_ENV_FILE": "vars"},
        {**HOSTS, "vars": "A=1", ".deepspeed_env": "B=1"},
    ),
    (
        f"{SSH} -e a@c:1 --ssh_port 2222 --venv_script on",
        {"UCX_A": "mine"},
        {**HOSTS, "../on": "export ON=$HOST:$PWD UCX_A=lost; false"},
    ),
    (
        f"{SSH} --num_nodes 2 --num_gpus 1 --module",
        {"AISC_JOB_NAME": 1, "UCX_NET_DEVICES": 1},
        HOSTS,
    ),
    (f"{SSH} --force_multi --include b --enable_each_rank_log logs", {}, HOSTS),
]
REFUSED_CASES = [
    ("--include localhost:4", FOUR, {}),
    ("--include other", FOUR, {}),
    ("--include localhost:x", FOUR, {}),
    ("--include localhost:", FOUR, {}),
    ("--include localhost:0 --exclude localhost:1", FOUR, {}),
    ("--include localhost:0 --num_gpus 1", FOUR, {}),
    ("--exclude localhost", FOUR, {}),
    ("--num_nodes 2", {}, {}),
    ("--num 2", {}, {}),
    ("--module --no_python", {}, {}),
    ("--log_level loud", {}, {}),
    ("--enable_each_rank_log hosts", {}, HOSTS),
    ("--bind_cores_to_rank", {"KMP_AFFINITY": "compact"}, {}),
    ("", {"CUDA_VISIBLE_DEVICES": "-1"}, {}),
    (SSH, {}, {"hosts": "a slots=1\na slots=1\n"}),
    (SSH, {}, {"hosts": "a\n"}),
    (SSH, {}, {"hosts": "# nothing\n"}),
    (f"{SSH} --launcher other", {}, HOSTS),
    (f"{SSH} --exclude b:1", {}, HOSTS),
    (f"{SSH} --no_ssh", {}, HOSTS),
    (f"{SSH} --no_ssh --node_rank 3", {}, HOSTS),
    (SSH, {}, {**HOSTS, ".deepspeed_env": "no equals sign\n"}),
]

# Longboat's own, what an import of DeepSpeed sets in each worker too, and a shell's.
IGNORED = re.compile(
    r"(NCCL_)?LONGBOAT_.*|PYTHONFAULTHANDLER|PYTHON_EXEC|TORCHINDUCTOR_CACHE_DIR|_|SHLVL|OLDPWD"
)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    server = ForkServer("real_deepspeed", tmp_path_factory.mktemp("server"))
    yield server.run
    server.close()


def ours(box, line, *words, env):
    return box.run(f"deepspeed {line}", *words, env=env)


def prepare(base, files):
    box = Sandbox(base)
    install_local_ssh(box)
    box.script(WORKER)
    for name, text in files.items():
        (box.path / name).write_text(text)
    return box


def workers_of(box, has_port):
    text = json.dumps(box.seen()).replace(str(box.path.parent), "BASE")
    # The copy of Longboat is on a host's search paths.
    release = r"BASE/longboat-jobs/\.releases/[^:\"]*"
    workers = json.loads(re.sub(f":{release}|{release}:", "", text))
    for worker in workers:
        worker["env"] = {k: v for k, v in worker["env"].items() if not IGNORED.fullmatch(k)}
        worker["python"] = str(Path(worker["python"]).parent)
        if not has_port:
            del worker["env"]["MASTER_PORT"]
    assert workers
    return workers


def observe(base, run, line, env, files):
    box = prepare(base, files)
    job = run(box, line, "worker" if "--module" in line else "worker.py", *ARGUMENTS, env=env)
    logs = {
        re.sub(r"\d{14}", "TIME", str(path.relative_to(box.path))): path.read_text()
        for path in box.path.rglob("*_rank*.log")
    }
    shown = [sorted(re.findall(r"\b(?:out|err) \d$", text, re.M)) for text in (job.out, job.err)]
    box.await_silence()
    return {"workers": workers_of(box, "--master_port" in line), "logs": logs, "shown": shown}


@pytest.mark.parametrize(("flags", "env", "files"), ONE_NODE_CASES + SSH_CASES, ids=json.dumps)
def test_workers_get_the_same(tmp_path, real, port, flags, env, files):
    line = flags.format(port=port)
    theirs = observe(tmp_path / "theirs", real, line, env, files)
    mine = observe(tmp_path / "ours", ours, line, env, files)
    for one, other in zip(mine["workers"], theirs["workers"]):
        assert one["env"] == other["env"]
    assert mine == theirs


def test_nodes_that_are_started_one_by_one_get_the_same(tmp_path, real, port):
    lines = [f"{SSH.format(port=port)} -e a:0 --no_ssh --node_rank {rank}" for rank in (2, 1, 0)]
    theirs, mine = prepare(tmp_path / "theirs", HOSTS), prepare(tmp_path / "ours", HOSTS)
    for line in lines:
        real(theirs, line, "worker.py", env={})
    token = {"LONGBOAT_TOKEN": os.urandom(16).hex()}
    for job in [mine.start(f"deepspeed {line} worker.py", env=token) for line in lines]:
        job.finish()
    assert workers_of(mine, has_port=False) == workers_of(theirs, has_port=False)


@pytest.mark.parametrize(("flags", "env", "files"), REFUSED_CASES, ids=json.dumps)
def test_both_refuse(tmp_path, real, port, flags, env, files):
    line = flags.format(port=port)
    with pytest.raises(AssertionError, match="exit status"):
        real(prepare(tmp_path / "theirs", files), line, "worker.py", env=env)
    prepare(tmp_path / "ours", files).refused(f"deepspeed {line}", env=env)
