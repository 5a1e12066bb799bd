"""`longboat deepspeed`, where it goes beyond DeepSpeed's launcher or is not compared with it."""

import json
import os
import signal
from pathlib import Path

import pytest
from failures import cause_of, quoted, run_to_failure
from fleets import PACKAGE
from frameworks import DEEPSPEED
from harness import DUMP, column, read_each, wait_until
from local_ssh import install_local_ssh

OWN_RANK = 'RANK = int(os.environ["RANK"])\n'
SSH = "deepspeed --hostfile hosts --master_addr 127.0.0.1"
TOKEN = {"LONGBOAT_TOKEN": "a token that is long enough"}


def dump(box):
    return box.script(OWN_RANK + DUMP)


def seen(box, name):
    return column(column(box.seen(), "env"), name)


@pytest.fixture
def hosts(box):
    install_local_ssh(box)
    (box.path / "hosts").write_text("a slots=1\nb slots=2\n")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--autotuning tune", "--autotuning"),
        ("--elastic_training", "--nnodes"),
        ("--hostfile typo", "typo"),
        ("--bind_core_list 0", "--bind_cores_to_rank"),
        ("--bind_cores_to_rank --bind_core_list 4000", "4000"),
        ("--bind_cores_to_rank --num_gpus 4000", "4000"),
        ("--node_rank 1", "--node_rank"),
        ("--no_ssh --num_nodes 2 --node_rank 0", "--master_addr"),
        ("--slots 0 --num_gpus 1", "--slots"),
        ("-H hosts --num_nodes 3", "--num_nodes"),
        ("-H hosts --node_rank 1", "--no_ssh"),
        ("-H hosts --nnodes auto", "--no_ssh"),
        ("-H hosts --launcher openmpi", "--no_ssh"),
        ("-H hosts --launcher_args=-b", "PDSH_SSH_ARGS_APPEND"),
        ("-H hosts --master_addr a,b", "--master_addr"),
        ("-H hosts --module --no_python", "--module"),
        ("-H hosts --startup-timeout 5", "--hang-timeout"),
    ],
)
def test_what_cannot_work_is_refused_by_name(box, hosts, flags, named):
    assert named in box.refused(f"deepspeed {flags}", env={"DS_ACCELERATOR": "cpu"})
    assert not (box.path.parent / "logins").exists()


@pytest.mark.parametrize(
    "text",
    [b"A=1\nSECRET=hush`id`", b"A=1\r\nSECRET=$(hush)", b"\nhush\n", "A=hush".encode("utf-16")],
)
def test_a_bad_env_file_is_refused_and_not_quoted(box, hosts, text):
    (box.path / ".deepspeed_env").write_bytes(text)
    message = box.refused(SSH)
    assert ".deepspeed_env" in message and "hush" not in message
    assert "gone" in box.refused(SSH, env={"DS_ENV_FILE": "gone"})


def test_accelerators_that_cannot_be_counted_need_a_number(box):
    assert "--num_gpus" in box.refused("deepspeed", env={"DS_ACCELERATOR": "npu"})
    box.run("deepspeed --include localhost:5,6", dump(box), env={"DS_ACCELERATOR": "npu"})
    assert seen(box, "CUDA_VISIBLE_DEVICES") == ["5,6"] * 2


def test_devices_may_be_named_by_their_uuids(box):
    box.run("deepspeed", dump(box), env={"CUDA_VISIBLE_DEVICES": "GPU-b,MIG-a"})
    assert seen(box, "CUDA_VISIBLE_DEVICES") == ["GPU-b,MIG-a"] * 2


def test_each_worker_is_bound_to_its_share_of_the_cores(box):
    cores = sorted(os.sched_getaffinity(0))[:2]
    script = box.script(
        OWN_RANK + 'tell(f"on.{RANK}", [*os.sched_getaffinity(0), os.environ["OMP_NUM_THREADS"]])'
    )
    listed = ",".join(map(str, cores))
    box.run(f"deepspeed --num_gpus {len(cores)} --bind_cores_to_rank --bind_core_l", listed, script)
    assert [box.told(f"on.{i}") for i in range(len(cores))] == [[core, "1"] for core in cores]
    box.run("deepspeed --num_gpus 1 --bind_cores_to_rank", script)
    *bound, threads = box.told("on.0")
    assert len(bound) == int(threads) and set(bound) <= os.sched_getaffinity(0)


def test_the_saved_pid_stops_the_job(box):
    job = box.start("deepspeed --num_gpus 1 --save_pid", box.script("ready(); hang()"))
    box.ready(1)
    path = Path(f"/tmp/{job.pid}.deepspeed")
    os.kill(int(path.read_text()), signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert not path.exists()


def test_a_restart_adds_to_each_ranks_log_and_the_report_has_the_line(box):
    script = box.script(
        OWN_RANK + "print('attempt', ATTEMPT, sys.argv[1:])\nRANK and {}[ATTEMPT]\nhang()"
    )
    line = "deepspeed -q --num_gpus 2 --max-restarts 1 --enable_each_rank_log logs --restart-args=b"
    failure = run_to_failure(box, line, script, "a")
    assert cause_of(failure)[0] == 1 and "{}[ATTEMPT]" in quoted(failure)
    (log,) = box.path.glob("logs/*_rank1.log")
    assert "attempt 0 ['--local_rank=1', 'a']" in log.read_text()
    assert "attempt 1 ['--local_rank=1', 'a', 'b']" in box.run("logs logs --rank 1").out


def test_a_log_directory_leaves_the_output_on_the_console(box):
    env = {"LONGBOAT_OPTIONS": "--log-dir kept"}
    assert "hello" in box.run("deepspeed --num_gpus 1", box.script("print('hello')"), env=env).out
    assert "hello" in box.run("logs kept").out
    box.refused("deepspeed --num_gpus 1 --log-dir a --enable_each_rank_log b")


@pytest.mark.parametrize(
    "flags", ["--no_ssh --num_nodes 2 --node_rank {rank}", "--nnodes 2 --rdzv-id job"]
)
def test_nodes_meet_with_no_hostfile(box, port, flags):
    line = f"deepspeed --master_addr 127.0.0.1 --master_port {port} --num_gpus 2 {flags}"
    script = dump(box)
    for job in [box.start(line.format(rank=rank), script, env=TOKEN) for rank in (1, 0)]:
        job.finish()
    assert seen(box, "CROSS_RANK") == list("0011") and seen(box, "WORLD_SIZE") == list("4444")


def test_the_nodes_of_a_slurm_step_meet_by_themselves(box, port):
    step = {"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_NODELIST": "localhost", **TOKEN}
    line = f"deepspeed --nnodes auto --master_port {port} {dump(box)}"
    devices = [{"SLURM_NODEID": 0, "CUDA_VISIBLE_DEVICES": "3"}]
    devices += [{"SLURM_NODEID": 1, "CUDA_VISIBLE_DEVICES": "1,2"}]
    for job in [box.start(line, env=step | own) for own in devices]:
        job.finish()
    assert seen(box, "CUDA_VISIBLE_DEVICES") == ["3", "1,2", "1,2"]


def test_files_as_people_save_them_reach_the_hosts_and_no_command_line(box, hosts):
    secret = os.urandom(8).hex()
    (box.path / "hosts").write_text("\ufeffA  Slots=1\r\n\r\nb slots=2 port=23\r\n")
    lines = ["\ufeff# keys", "", f"export HF_TOKEN='{secret} $(a) \"'", f"KEY={secret}\\`$HOST$"]
    (box.path / ".deepspeed_env").write_text("\r\n".join(lines))
    env = {"PDSH_SSH_ARGS_APPEND": "-i 'my key'", "LONGBOAT_OPTIONS": "--state-dir kept"}
    env["LONGBOAT_OPTIONS"] += f" --on_event 'echo {secret} \"$HOOK\" $HOST > heard'"
    env |= {"HOOK": f"it's {secret}", "HOST": "here"}
    env["MLFLOW_PASSWORD"] = secret
    line = f"{SSH} --include a@b:1 --ssh_port 24"
    script = box.script(f"{OWN_RANK}{DUMP}\nready()\nwait_for('finish')")
    assert secret not in box.run(line, "--dry-run", f"--on-event=: {secret}", script, env=env).out
    job = box.start(line, script, env=env)
    box.ready(2)
    assert not any(secret.encode() in words for words in read_each("/proc", "cmdline").values())
    box.touch("finish")
    assert secret not in job.finish().err
    *words, host = box.read("heard").split()  # of whichever node joined first
    assert words == [secret, "it's", secret] and host in ("A", "b")
    assert "HOOK" not in box.seen()[0]["env"]
    assert seen(box, "HF_TOKEN") == [f'{secret} $(a) "'] * 2
    assert seen(box, "KEY") == [f"{secret}`A$", f"{secret}`b$"]
    assert seen(box, "LONGBOAT_STATE_DIR") == [str(box.path / "kept")] * 2
    logins = sorted((box.path.parent / "logins").read_text().splitlines())
    assert [("-i my key" in words, words.split()[-4:-2]) for words in logins] == [
        (True, ["-p23", "b"]),
        (True, ["-p24", "A"]),
    ]
    box.await_silence()


def test_the_ranks_logs_override_an_inherited_log_directory_on_the_hosts(box, hosts):
    env = {"LONGBOAT_OPTIONS": "--log-dir kept"}
    box.run(SSH, "--enable_each_rank_log", "logs", dump(box), env=env)
    assert len(list(box.path.glob("logs/*_rank?.log"))) == 3
    box.await_silence()


def test_a_venv_script_may_be_in_the_working_directory_and_must_exist(box, hosts):
    assert "gone" in box.run(SSH, "--venv_script", "gone", dump(box), status=125).err
    assert not box.seen()
    (box.path / "it's").write_text("export ON=1")
    box.run(SSH, "--venv_script", "it's", dump(box))
    assert seen(box, "ON") == ["1"] * 3
    box.await_silence()


def test_a_submitted_line_takes_the_back_ends_hosts_and_the_schedulers_devices(box, hosts):
    ssh = {"hosts": ["a slots=1 address=127.0.0.1", "b slots=2"]}
    env = {"CUDA_VISIBLE_DEVICES": "6,4,5"}
    backend = {"backend": "ssh", "ssh": ssh, "directory": str(box.path), "env": env}
    (box.path / "backend.yaml").write_text(json.dumps(backend))
    box.run("submit -b backend.yaml -- deepspeed", dump(box))
    assert seen(box, "CUDA_VISIBLE_DEVICES") == ["6", "6,4", "6,4"]
    box.run("submit --on local -- deepspeed --num_nodes 2 --num_gpus 2", dump(box))
    assert seen(box, "LOCAL_SIZE") == list("4444")
    assert "--hostfile" in box.refused("submit --on local -- deepspeed -H hosts")
    box.await_silence()


TRAINING = """
import deepspeed, longboat, torch

RANK = int(os.environ["RANK"])
# It would be compiled on first use.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

def train(keeps):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    config = {"train_micro_batch_size_per_gpu": 4}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    state = longboat.State(model=model, optimizer=optimizer) if keeps else None
    first = state.step if keeps else 0
    for step in range(first, 12):
        if keeps and (ATTEMPT, RANK, step) == (0, 1, 8):
            tell("pid", os.getpid())
            hang()
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + RANK))
        engine.backward((engine(x) - x.sum(1, keepdim=True)).pow(2).mean())
        engine.step()
        if keeps:
            state.commit()
    if keeps:
        state.close()
    return first, model.weight.tolist()

first, weights = train(keeps=True)
tell(f"result.{RANK}", [first, weights == train(keeps=False)[1], sys.argv[1:]])
torch.distributed.barrier()
assert RANK == 0, "the last line"
"""


@pytest.mark.framework
@pytest.mark.slow
def test_an_engine_goes_on_after_a_kill_with_a_warm_restart(box):
    env = {**PACKAGE, "OMP_NUM_THREADS": 1}
    env["PYTHONPATH"] = f"{env['PYTHONPATH']}:{DEEPSPEED}"
    line = "deepspeed --num_gpus 2 --max-restarts 1 --standby --state-dir kept"
    job = box.start(line, box.script(TRAINING), env=env)
    pid = box.told("pid")
    wait_until(lambda: box.events("standbys_ready"))
    os.kill(pid, signal.SIGKILL)
    job.finish(1)
    for rank in 0, 1:
        first, is_same, arguments = box.told(f"result.{rank}")
        assert first > 0 and is_same and arguments == [f"--local_rank={rank}"]
    assert len(box.events("worker_started_warm")) == 2, box.events("worker_started_cold")
    killed, raised = box.events("attempt_failed")
    assert cause_of(killed)[0] == cause_of(raised)[0] == 1
    number = box.read("worker.py").splitlines().index('assert RANK == 0, "the last line"') + 1
    assert f'worker.py", line {number}' in job.report
    assert json.loads(box.run("checkpoint inspect kept --json").out)
