"""Real training, through each dialect that a framework can use."""

import fcntl
import re
import signal
import sys

import pytest
from fleets import LIBRARY, PACKAGE
from frameworks import older_paddle, results
from harness import FOREVER, ROOT, Sandbox, column, wait_until

pytestmark = pytest.mark.framework

EXAMPLES = {name: ROOT / "examples" / f"train_{name}.py" for name in ("paddle", "torch")}
OWN_LAUNCHER = {"paddle": "paddle.distributed.launch", "torch": "torch.distributed.run"}
EPOCHS = ["--epochs", 4]


def run_own_launcher(box, framework):
    program = [sys.executable, "-m", OWN_LAUNCHER[framework]]
    # Paddle does not hold the port that it picks, so it picks where no other test does.
    env = {**PACKAGE, "PORT_RANGE": "21000:28999"}
    job = box.run("--nproc_per_node 2", EXAMPLES[framework], *EPOCHS, program=program, env=env)
    lines = results(box.read("log/workerlog.0") if framework == "paddle" else job.out)
    assert len(lines) == 5 and float(lines[-1].split()[-1]) > 0.85
    return lines


@pytest.fixture
def reference(tmp_path_factory, worker_id):
    """The losses and accuracy of each example under its framework's own launcher. They are made
    once, and shared between pytest's processes through a locked file."""
    base = tmp_path_factory.getbasetemp()
    shared = base if worker_id == "master" else base.parent

    def of(framework):
        with (shared / f"reference.{framework}").open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            if lines := file.read().splitlines():
                return lines
            lines = run_own_launcher(Sandbox(tmp_path_factory.mktemp("reference")), framework)
            file.write("\n".join(lines))
            return lines

    return of


# The test of a killed worker makes the same comparison for each framework's usual command.
@pytest.mark.parametrize(
    ("framework", "line"),
    [("paddle", "run --backend gloo"), ("torch", "run"), ("torch", "run --backend gloo")],
)
def test_the_losses_are_those_of_the_frameworks_own_launcher(box, reference, framework, line):
    job = box.run(f"{line} --nproc_per_node 2", EXAMPLES[framework], *EPOCHS, env=PACKAGE)
    assert results(job.out) == reference(framework)


def test_paddle_trains_through_the_1_2_dialect(box, reference):
    # That launcher knew only GPUs, so on CPUs the script must name its backend itself.
    script = box.script(f"""
        import runpy
        os.environ.update(PADDLE_DISTRI_BACKEND="gloo", OMP_NUM_THREADS="1")
        os.environ["LONGBOAT_LIBRARY"] = "{LIBRARY}"
        sys.dont_write_bytecode = True
        sys.path.insert(0, "{ROOT / "examples"}")
        runpy.run_path("{EXAMPLES["paddle"]}", run_name="__main__")
    """)
    box.run("run --compat 1.2 --gpus 2", script, *EPOCHS, env=PACKAGE)
    assert results(box.read("mylog/workerlog.0")) == reference("paddle")


@pytest.mark.parametrize("framework", ["paddle", "torch"])
@pytest.mark.slow
def test_two_listed_nodes_train_together(box, port, reference, framework):
    line = f"run --ips 127.0.0.2,127.0.0.3 --start_port {port}"
    jobs = [
        box.start(
            f"{line} --host 127.0.0.{host} --log_dir {host}",
            EXAMPLES[framework],
            *EPOCHS,
            env=PACKAGE,
        )
        for host in (2, 3)
    ]
    jobs[1].finish()
    assert results(jobs[0].finish().out) == reference(framework)


@pytest.mark.parametrize(("framework", "command"), [("paddle", "run"), ("torch", "torchrun")])
def test_a_killed_worker_costs_nothing_but_time(box, reference, framework, command):
    arguments = [*EPOCHS, "--checkpoint", "saved", "--crash-at", 3]
    job = box.run(
        f"{command} --nproc_per_node 2 --max-restarts 1",
        EXAMPLES[framework],
        *arguments,
        env=PACKAGE,
    )
    (failure,) = box.events("attempt_failed")
    assert (failure["cause"]["rank"], failure["cause"]["signal"]) == (1, signal.SIGKILL)
    assert re.search(r"training from step 5[45], batch 1[01] of 22 in epoch 3", job.out)
    assert results(job.out) == reference(framework)


TORCH_GROUP = """
import datetime, torch, torch.distributed as dist
dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds=float(sys.argv[1])))
def all_reduce():
    dist.all_reduce(torch.ones(1), group=group)
"""


# As a framework's tear-down does, while the process itself takes its time to exit.
HANG_UP = """
import contextlib, socket
def hang_up():
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            peer = socket.socket(fileno=os.dup(int(name)))
            peer.getpeername()
            peer.shutdown(socket.SHUT_RDWR)
"""

RAISE_AND_OUTLIVE_RANK_0 = """
import atexit
def outlive():
    hang_up()
    while os.path.exists(f"/proc/{Path('ready.0').read_text()}"):
        time.sleep(0.01)
    os._exit(1)
all_reduce()
ready()
if RANK == 1:
    wait_for("ready.0")
    atexit.register(outlive)
    raise ValueError("bad batch")
all_reduce()
"""

PADDLE_GROUP = """
import paddle, paddle.distributed as dist
dist.init_parallel_env()
def all_reduce():
    dist.all_reduce(paddle.ones([1]))
"""


@pytest.mark.parametrize("group", [TORCH_GROUP, PADDLE_GROUP], ids=["torch", "paddle"])
def test_the_rank_that_raised_is_named_though_its_victim_exits_first(box, group):
    script = box.script(group + HANG_UP + RAISE_AND_OUTLIVE_RANK_0)
    box.run(f"run --nproc_per_node 2 --cause-timeout {FOREVER}", script, FOREVER, status=1)
    (failure,) = box.events("attempt_failed")
    cause = failure["cause"]
    assert (cause["rank"], cause["reason"], cause["exit_code"]) == (1, "exit", 1)
    assert "ValueError: bad batch" in cause["exception"] and failure["followed"] == "0"
    assert [event["rank"] for event in box.events("worker_exited")] == [0, 1]


def test_a_real_time_out_points_to_the_rank_that_hangs(box):
    script = box.script(TORCH_GROUP + "hang() if RANK == 0 else all_reduce()")
    box.run("torchrun --nproc-per-node 2 --cause-timeout 0.1", script, 3, status=1)
    (failure,) = box.events("attempt_failed")
    assert (failure["cause"]["rank"], failure["cause"]["reason"]) == (1, "timed_out")
    assert failure["suspect"]["ranks"] == "0"


LOADERS = {
    "torch": "from torch.utils.data import DataLoader, Dataset",
    "paddle": "from paddle.io import DataLoader, Dataset",
}
SAMPLES = """
import numpy
class Samples(Dataset):
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        if index == int(sys.argv[1]):
            raise ValueError(f"corrupt sample {index}")
        return numpy.zeros(1, "float32")
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
batches = iter(DataLoader(Samples(), num_workers=2))
next(batches), next(batches), ready()
while not stop:
    next(batches)
for _ in range(200):
    next(batches)
tell("saved")
"""


@pytest.mark.parametrize("framework", LOADERS)
def test_a_checkpoint_on_sigterm_is_not_cut_short_by_dying_data_loaders(box, framework):
    job = box.start("run", box.script(LOADERS[framework] + SAMPLES), -1)
    box.ready(1)
    job.send(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert (box.path / "saved").exists()


@pytest.mark.parametrize("framework", LOADERS)
def test_a_data_loaders_own_exception_is_reported(box, framework):
    job = box.run("run", box.script(LOADERS[framework] + SAMPLES), 17, status=1)
    assert "ValueError: corrupt sample 17" in job.report


def test_a_trainer_forked_from_paddle_is_signalled_once_its_parent_is_gone(box):
    script = box.script("""
        import paddle
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, lambda *_: (wait_for("saved"), os._exit(0)))
            ready()
        hang()
    """)
    job = box.start(f"run --shutdown-timeout {FOREVER}", script)
    box.ready(1)
    job.send(signal.SIGTERM)
    wait_until(lambda: "waiting for pid" in job.err)
    box.touch("saved")
    job.finish(143)
    assert column(box.events("workers_signalled"), "signal") == [signal.SIGTERM]


def test_pytorchs_rpc(box):
    script = box.script("""
        import torch, torch.distributed.rpc as rpc
        rpc.init_rpc(f"worker{RANK}", rank=RANK, world_size=int(os.environ["WORLD_SIZE"]))
        print("sum", rpc.rpc_sync(f"worker{1 - RANK}", torch.add, (torch.ones(1), 41)).item())
        rpc.shutdown()
    """)
    job = box.run("run --run_mode rpc --master 127.0.0.1:1 --nproc_per_node 2", script)
    assert "sum 42.0" in job.out and "sum 42.0" in box.read("log/workerlog.1")


def test_paddles_rpc(box):
    script = box.script("""
        import paddle.distributed.rpc as rpc
        rpc.init_rpc(f"worker{RANK}")
        print("peer", rpc.rpc_sync(f"worker{1 - RANK}", os.getenv, ("PADDLE_TRAINER_ID",)))
        rpc.shutdown()
    """)
    box.run(
        "run --run_mode rpc --master 127.0.0.1:1 --nproc_per_node 2",
        script,
        env=older_paddle("3.1.0"),
    )
    assert "peer 1" in box.read("log/workerlog.0") and "peer 0" in box.read("log/workerlog.1")


@pytest.mark.parametrize("trainers", ["--trainer_num", "--worker_num"])
@pytest.mark.slow
def test_paddles_own_parameter_server_trains(box, trainers):
    example = ROOT / "examples" / "train_paddle_ps.py"
    env = {**older_paddle("3.0.0"), "PADDLE_WITH_GLOO": 1}
    line = f"run --server_num 2 {trainers} 2 --server-timeout 0"
    job = box.run(line, example, "--epochs", 15, env=env)
    assert "FatalError" in box.read("log/serverlog.0") and "FatalError" not in job.out + job.err
    for trainer in (0, 1):
        losses = [float(line.split()[-1]) for line in results(box.read(f"log/workerlog.{trainer}"))]
        assert len(losses) == 15 and losses[-1] < losses[0] * 0.8
