"""Runs the real launchers beside Longboat, and compares what their workers get and leave.

Whatever is ignored here is listed in docs/reference/differences.md.
"""

import json
import re
import sys
from functools import partial
from pathlib import Path

import pytest
from fork_server import ForkServer
from harness import DUMP, MARK, Sandbox

pytestmark = pytest.mark.framework

# Each line is one write, since under torchrun the pieces of print() can tear.
WORKER = f"""
{DUMP.replace("seen.{RANK}", "seen.{os.getpid()}")}
os.write(1, b"out %d %s\\n" % (RANK, b"apple" if RANK else b"a,b"))
os.write(2, b"err %d\\n" % RANK)
# The legacy launcher kills the other roles as soon as the trainers have finished.
tell(f"written.{{os.getpid()}}")
others = ["PADDLE_PSERVERS_IP_PORT_LIST", "PADDLE_ALL_HETER_TRAINER_IP_PORT_LIST"]
others += ["PADDLE_COORDINATOR_ENDPOINTS", "PADDLE_TRAINER_ENDPOINTS"]
total = sum(os.environ.get(name, "").count(":") for name in others)
while os.environ.get("TRAINING_ROLE") == "TRAINER" and len(list(Path().glob("written.*"))) < total:
    time.sleep(0.005)
"""
ARGUMENTS = ["--lr", "0.1", "two words", "-m"]

GPUS = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
CLOUD = {"PADDLE_TRAINERS": "127.0.0.2,127.0.0.3", "POD_IP": "127.0.0.3", "PADDLE_TRAINER_ID": 1}
CLOUD |= {"PADDLE_TRAINERS_NUM": 2, "TRAINER_PORTS_NUM": 3, "PADDLE_PORT": 7000}

# The flags, the variables, and whether the ports are chosen freely.
PADDLE_CASES = [
    ("", {}, True),
    ("--nproc_per_node 3 --job_id=j --log_dir=a/b/", {}, True),
    ("--nproc 2 --log_level warning --log_overwrite yes --sort_ip 1", {"OMP_NUM_THREADS": 4}, True),
    ("", GPUS, True),
    ("--gpus 7,5 --enable_gpu_log false", GPUS, True),
    ("--devices 5,6 --nproc_per_node 1", GPUS, True),
    ("--xpus 1", {"XPU_VISIBLE_DEVICES": "0,1", **GPUS}, True),
    ("--nproc_per_node 1", {"PADDLE_NPROC_PER_NODE": 2, "PADDLE_LOG_DIR": "elsewhere"}, True),
    ("--master 127.0.0.1:1 --nnodes 1 --rank 0 --host 127.0.0.7", {}, True),
    ("--nproc_per_node 2", {"PADDLE_TRAINER_ENDPOINTS": "127.0.0.1:1,127.0.0.1:2"}, True),
    ("--nproc_per_node 2", {"PADDLE_ENV_LIMIT_LEN": 10}, True),
    ("--ips 127.0.0.2,127.0.0.3 --host 127.0.0.3 --nproc_per_node 2", {}, False),
    ("--ips 127.0.0.2,127.0.0.3 --start_port 7000", {"POD_IP": "127.0.0.3", **GPUS}, False),
    ("--backend gloo --nproc_per_node 2", {}, True),
    ("--legacy=true --log_dir old", {"PADDLE_WITH_GLOO": 1}, True),
    ("--backend gloo --nproc_per_node 2", CLOUD, False),
    ("--run_mode rpc --master 127.0.0.1:1 --nproc_per_node 2", GPUS, True),
    ("--run_mode ps", {}, True),
    ("--server_num 2 --trainer_num 3 --with_gloo 0", {}, True),
    ("--servers 127.0.0.1:7001,127.0.0.1:7002 --trainers 127.0.0.1:7003", {}, False),
    ("--server_num 2 --worker_num 2", {"FLAGS_START_PORT": 7000}, False),
    ("--servers 127.0.0.1:7001 --workers 127.0.0.1,127.0.0.1 --http_port 7002", {}, False),
    ("--server_num 1 --worker_num 1 --coordinator_num 1", {}, True),
    (
        "--server_num 1 --worker_num 2 --heter_worker_num 2;1 --heter_devices gpu;cpu",
        {"FLAGS_START_PORT": 7000},
        False,
    ),
]

TORCHRUN_CASES = [
    ("", {}),
    ("--nproc-per-node 2 --role trainer --max-restarts 2", {}),
    ("--standalone --nproc_per_node=cpu --rdzv_id x --monitor_interval 1", {"OMP_NUM_THREADS": 3}),
    ("--nnodes 1 --master-addr localhost --master-port {port} --rdzv-id job", {}),
    ("--rdzv-endpoint 127.0.0.1:{port}", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 0}),
    ("--rdzv-backend c10d --rdzv-endpoint localhost:0 --rdzv-id j --local-addr 127.0.0.1", {}),
    ("", {"PET_NPROC_PER_NODE": 2, "PET_TEE": 1, "PET_LOG_DIR": "pet", "PET_STANDALONE": 1}),
    ("--nproc-per-node 2 --log-dir out -r 3", {}),
    ("--nproc-per-node 3 --log-dir out -r 0:1,1:2 -t 1:1,2:3", {}),
    ("--nproc-per-node 3 --log_dir out --tee 1 --local-ranks-filter 0,2", {}),
    (
        "--nproc-per-node 2 --log-dir out -t3",
        {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "$$[$rank/${role_name}$x] "},
    ),
    (
        "--nproc-per-node 2 --log-dir out -t3 --duplicate-stdout-filters a,,b "
        "--duplicate-stderr-filters 1,x",
        {},
    ),
    ("--log-dir /dev/null -r 3 --signals-to-handle SIGTERM,SIGUSR1", {}),
    ("--nproc-per-node 2 --virtual-local-rank", GPUS),
    ("--nproc-per-node 2 -m", {}),
    ("--run-path", {}),
    ("--no-python python3 -u", {}),
]

IGNORED = {
    MARK,
    "LONGBOAT_JOB",
    "LONGBOAT_RESTART_COUNT",
    "LONGBOAT_GENERATION",
    "LONGBOAT_RUN_ID",
    "LONGBOAT_HEARTBEAT",
    "LONGBOAT_ONE_NODE",
    "LONGBOAT_TOKEN",
    "PYTHONFAULTHANDLER",
    # A side effect of importing the framework in the launcher, which each worker repeats.
    "CUSTOM_DEVICE_ROOT",
}
PYTORCH_VARIABLES = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE|NAME)|MASTER_.*|TORCH.*")


def normalise(text, box):
    """Replaces what differs from run to run."""
    text = text.replace(str(box.path.parent), "BASE")
    text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "UUID", text)
    text = re.sub(r"^BASE/work/(?=.*error.json$)", "", text)
    text = re.sub(r"_\w{8}(?=/attempt_)", "_SUFFIX", text)
    text = re.sub(r"^BASE/(tmp|state)/.*?(?=/attempt_|$)", "TEMPORARY", text)
    return re.sub(r"\.[a-z]{6}\.log$", ".POD.log", text)


def identity(worker):
    env = worker["env"]
    rank = env.get("PADDLE_TRAINER_ID", env.get("ROLE_RANK", ""))
    return env.get("TRAINING_ROLE", ""), env.get("STAGE_ID", ""), rank, env.get("PADDLE_PORT", "")


@pytest.fixture(scope="module")
def real_launcher(tmp_path_factory):
    """Gives the function that runs a launcher's module. Each framework is imported once."""
    servers = {}

    def find(module, env):
        # An import reads and sets this variable, so such a case needs a new process.
        if "OMP_NUM_THREADS" in env:
            return partial(Sandbox.run, program=[sys.executable, "-m", module])
        if module not in servers:
            servers[module] = ForkServer(module, tmp_path_factory.mktemp("server"))
        return servers[module].run

    yield find
    for server in servers.values():
        server.close()


def observe(base, run, line, env, free_ports):
    box = Sandbox(base)
    script = box.script(WORKER)
    job = run(box, line, "worker" if line.endswith("-m") else script, *ARGUMENTS, env=env)
    workers = sorted(box.seen(), key=identity)
    for worker in workers:
        variables = {k: normalise(v, box) for k, v in worker["env"].items() if k not in IGNORED}
        variables["POD_NAME"] = len(variables.get("POD_NAME", ""))
        for name in variables if free_ports else []:
            if re.search("MASTER|ENDPOINT|PORT", name):
                variables[name] = re.sub(r"(^|(?<=:))\d+(?=,|$)", "PORT", variables[name])
        worker["env"] = variables
        worker["argv"][0] = Path(worker["argv"][0]).name
        worker["python"] = str(Path(worker["python"]).parent)
    files = {}
    for path in box.path.rglob("*/*"):
        if path.is_file() and not {"longboat", "__pycache__"} & set(path.parts):
            is_output = re.match(r"(worker|server|heter)log|coordinator\.|std|filtered", path.name)
            name = normalise(str(path.relative_to(box.path)), box)
            files[name] = sorted(path.read_text().splitlines()) if is_output else None
    shown = [
        sorted(re.findall(r"^.*\b(?:out|err) \d\b.*$", text, re.M)) for text in (job.out, job.err)
    ]
    # The real launchers may leave a process behind, such as multiprocessing's resource tracker.
    left_behind = box.kill_all()
    assert workers and (run != Sandbox.run or not left_behind)
    return {"workers": workers, "files": files, "shown": shown}


def compare(tmp_path, real, command, flags, env, free_ports):
    theirs = observe(tmp_path / "theirs", real, flags, env, free_ports)
    ours = observe(tmp_path / "ours", Sandbox.run, f"{command} {flags}", env, free_ports)
    return theirs, ours


def assert_same(ours, theirs):
    for mine, real in zip(ours["workers"], theirs["workers"]):
        assert mine["env"] == real["env"]
    assert ours == theirs


@pytest.mark.parametrize(("flags", "env", "free_ports"), PADDLE_CASES, ids=json.dumps)
def test_paddle(tmp_path, real_launcher, flags, env, free_ports):
    real = real_launcher("paddle.distributed.launch", env)
    theirs, ours = compare(tmp_path, real, "run", flags, env, free_ports)
    for worker in ours["workers"]:
        worker["env"] = {
            k: v for k, v in worker["env"].items() if not PYTORCH_VARIABLES.fullmatch(k)
        }
    # Paddle's launcher can exit before it has shown the first worker's last lines.
    assert set(theirs.pop("shown")[0]) <= set(ours.pop("shown")[0])
    assert_same(ours, theirs)


@pytest.mark.parametrize(("flags", "env"), TORCHRUN_CASES, ids=json.dumps)
def test_torchrun(tmp_path, real_launcher, port, flags, env):
    fixed = "{port}" in flags
    flags = flags.format(port=port)
    real = real_launcher("torch.distributed.run", env)
    theirs, ours = compare(tmp_path, real, "torchrun", flags, env, not fixed)
    for worker in [] if fixed or "--local-addr" in flags else theirs["workers"] + ours["workers"]:
        del worker["env"]["MASTER_ADDR"]
    assert_same(ours, theirs)
