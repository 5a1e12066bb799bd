"""The real accelerate, Fabric and torch.distributed.launch, bare and under Longboat."""

import json
import os
import re
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from fixtures import hold
from fleets import PACKAGE
from frameworks import DEEPSPEED
from harness import LONGBOAT, MARK, Sandbox, column, wait_until

pytestmark = pytest.mark.framework

ACCELERATE = "accelerate.commands.accelerate_cli"
LAUNCH = "torch.distributed.launch"

WORKER = """
import json, os, sys
seen = {"env": dict(os.environ), "argv": sys.argv[1:], "python": sys.executable}
with open(f"seen.{os.environ.get('RANK')}", "w") as file:
    json.dump(seen, file)
"""
ARGUMENTS = ["--standby", "two words", "--out=${local_rank}", "-m"]

BASE = "compute_environment: LOCAL_MACHINE\nmain_process_port: {port}\n"
CONFIGS = {
    "gpus": "distributed_type: MULTI_GPU\nmixed_precision: bf16\nnum_processes: 2\ngpu_ids: 1,3\n",
    "one": "distributed_type: 'NO'\nmixed_precision: fp16\nnum_processes: 1\n",
    "cpus": "distributed_type: MULTI_CPU\nuse_cpu: true\nnum_processes: 2\n",
    "fsdp": "distributed_type: FSDP\nnum_processes: 2\nmixed_precision: bf16\nfsdp_config:\n"
    "  fsdp_version: 2\n  fsdp_auto_wrap_policy: SIZE_BASED_WRAP\n  fsdp_min_num_params: 10\n",
    "zero": "distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config:\n  zero_stage: 2\n"
    "  gradient_accumulation_steps: 4\n",
    "machines": "distributed_type: MULTI_GPU\nnum_processes: 4\nnum_machines: 2\n"
    "main_process_ip: 127.0.0.1\nrdzv_backend: static\nsame_network: true\n",
}
TWO = "--num_machines 2 --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"

# The module, and the options. Those with {machine} run on two machines.
CASES = [
    (ACCELERATE, ""),
    (ACCELERATE, "--cpu --num_processes 2 --mixed_precision bf16 -m"),
    (ACCELERATE, "--no_python python3"),
    (ACCELERATE, "--multi_gpu --num_processes 3 --main_process_port {port} --max_restarts 2 -m"),
    (ACCELERATE, "--use_fsdp --num_processes 1 --main_process_port {port} --role r --tee 3"),
    (ACCELERATE, "--config_file gpus.yaml"),
    (ACCELERATE, "--config_file gpus.yaml --num_processes 3 --mixed_precision no --debug"),
    (ACCELERATE, "--config_file one.yaml"),
    (ACCELERATE, "--config_file cpus.yaml"),
    (ACCELERATE, "--config_file fsdp.yaml"),
    (ACCELERATE, "--config_file zero.yaml"),
    (ACCELERATE, "--config_file machines.yaml --machine_rank {machine}"),
    (ACCELERATE, f"--multi_gpu {TWO} --machine_rank {{machine}}"),
    (
        ACCELERATE,
        f"--use_deepspeed --deepspeed_multinode_launcher standard {TWO} --machine_rank {{machine}}",
    ),
    (LAUNCH, "--nproc_per_node 2 --master_port {port}"),
    (LAUNCH, "--nproc-per-node 2 --master-port {port} --use-env"),
    (LAUNCH, "--master-port {port} -m"),
    (LAUNCH, "--nnodes 2 --node_rank {machine} --master_port {port}"),
]


def observe(directory):
    assert set(json.loads((directory / "statuses").read_text())) == {0}
    workers = [json.loads(path.read_text()) for path in sorted(directory.glob("seen.*"))]
    for worker in workers:
        env = worker["env"]
        worker["is_supervised"] = "LONGBOAT_JOB" in env
        # docs/reference/differences.md lists these.
        ignored = f"{MARK}|LONGBOAT_(?!EXEC).*|PYTHONFAULTHANDLER"
        if env.get("GROUP_WORLD_SIZE") == "2":
            ignored += "|MASTER_PORT|no_proxy|NO_PROXY|.*_SOCKET_IFNAME"
        if "TORCHELASTIC_ERROR_FILE" in env:
            env["TORCHELASTIC_ERROR_FILE"] = env["TORCHELASTIC_ERROR_FILE"].split("/attempt_")[1]
        base = str(directory.parents[1])
        worker["env"] = {
            name: value.replace(base, "BASE")
            for name, value in env.items()
            if not re.fullmatch(ignored, name)
        }
    return workers


def run_cases(base, program, ports):
    box = Sandbox(base)
    cases = []
    for number, ((module, flags), port) in enumerate(zip(CASES, ports)):
        directory = box.path / str(number)
        directory.mkdir()
        (directory / "worker.py").write_text(WORKER)
        for name, text in CONFIGS.items():
            (directory / f"{name}.yaml").write_text(BASE.format(port=port) + text)
        lines = [
            [
                *(["launch"] if module == ACCELERATE else []),
                *flags.format(port=port, machine=machine).split(),
                "worker" if flags.endswith("-m") else "worker.py",
                *ARGUMENTS,
            ]
            for machine in range(1 + ("{machine}" in flags))
        ]
        cases.append({"directory": str(directory), "module": module, "lines": lines})
    (box.path / "cases.json").write_text(json.dumps(cases))
    driver = Path(__file__).parents[1] / "support" / "launch_cases.py"
    box.run("", driver, "cases.json", program=program, env={"PYTHONPATH": DEEPSPEED})
    box.kill_all()
    return box.path


@pytest.fixture(scope="module")
def both_runs(tmp_path_factory):
    with ExitStack() as stack:
        ports = [hold(stack) for _ in CASES]
        return [
            run_cases(tmp_path_factory.mktemp("t"), [*prefix, sys.executable], ports)
            for prefix in ([], [LONGBOAT, "exec"])
        ]


@pytest.mark.slow
def test_workers_get_what_the_real_launchers_give(both_runs):
    for number, case in enumerate(CASES):
        theirs, ours = (observe(path / str(number)) for path in both_runs)
        assert ours and len(ours) == len(theirs), case
        for mine, real in zip(ours, theirs):
            assert mine.pop("is_supervised") and not real.pop("is_supervised"), case
            assert mine["env"] == real["env"], case
            assert mine == real, case


TRAIN = """
    import torch
    from accelerate import Accelerator
    import longboat

    accelerator = Accelerator()
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    model, optimizer = accelerator.prepare(model, optimizer)
    state = longboat.State(model=model, optimizer=optimizer, every=1)
    tell(f"began.{ATTEMPT}.{RANK}", [state.step, accelerator.mixed_precision, sys.argv[1:]])
    while state.step < 12:
        x = torch.full((4, 1), (state.step + RANK) / 12)
        accelerator.backward((model(x) - 2 * x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        state.commit()
        if state.step == 6 and ATTEMPT == 0:
            state.save()
            ready()
            hang()
    state.close()
    tell(f"weight.{RANK}", accelerator.unwrap_model(model).weight.item())
    accelerator.end_training()
    if RANK == accelerator.num_processes - 1:
        wait_for("weight.0")
        raise ValueError("the end")
"""


def uninterrupted_weight(workers):
    """The same steps in full precision."""
    weight = momentum = 0
    for step in range(12):
        squares = [((step + rank) / 12) ** 2 for rank in range(workers)]
        momentum = momentum / 2 + 2 * (weight - 2) * sum(squares) / workers
        weight -= momentum / 10
    return weight


@pytest.mark.slow
@pytest.mark.parametrize(("config", "workers"), [("MULTI_GPU", 2), ("'NO'", 1)])
def test_training_goes_on_from_a_warm_restart_and_the_report_names_the_line(
    box, port, config, workers
):
    text = f"distributed_type: {config}\nnum_processes: {workers}\nmixed_precision: bf16\n"
    (box.path / "config.yaml").write_text(BASE.format(port=port) + text)
    job = box.start(
        "accelerate --standby launch --state_dir state --config_file config.yaml --max_restarts 1 "
        "--restart-args=--again",
        box.script(TRAIN),
        env={**PACKAGE, "ACCELERATE_USE_CPU": "true"},
    )
    pids = box.ready(workers)
    wait_until(lambda: box.events("standbys_ready"))
    os.kill(pids[-1], signal.SIGKILL)
    job.finish(1)
    assert box.told("began.0.0") == [0, "bf16", []]
    assert box.told("began.1.0") == [6, "bf16", ["--again"]]
    assert column(box.events("worker_started_warm"), "attempt") == [1] * workers
    assert box.told("weight.0") == pytest.approx(uninterrupted_weight(workers), abs=0.005)
    line = box.read("worker.py").splitlines().index('    raise ValueError("the end")') + 1
    assert f"rank {workers - 1}" in job.report and f'worker.py", line {line}' in job.report
    assert "Traceback" not in job.report


@pytest.mark.slow
def test_deepspeed_on_several_machines_becomes_longboats_and_keeps_the_hook_out(box, port):
    (box.path / "hosts").write_text("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    job = box.run(
        f"accelerate launch --dry-run --use_deepspeed {TWO.format(port=port)} --machine_rank 0 "
        "--deepspeed_hostfile hosts --deepspeed_multinode_launcher nossh --zero_stage 3",
        box.script(""),
        env={"PYTHONPATH": DEEPSPEED, "PATH": f"{DEEPSPEED}/bin:{box.env['PATH']}"},
    )
    assert "WORLD_SIZE=2" in job.out and "--local_rank=0" in job.out
    assert "ACCELERATE_DEEPSPEED_ZERO_STAGE=3" in box.read(".deepspeed_env")
    assert "longboat-" not in box.read(".deepspeed_env") + job.out.split("LONGBOAT_")[0]


@pytest.mark.slow
def test_fabric(box, port):
    (box.path / "worker.py").write_text(WORKER)
    box.run(f"exec fabric run worker.py --accelerator cpu --devices 2 --main-port {port} --lr 1")
    seen = box.told("seen.1")
    assert seen["argv"] == ["--lr", "1"] and {"LT_CLI_USED", "LONGBOAT_JOB"} <= seen["env"].keys()


@pytest.mark.slow
def test_accelerates_module_is_caught_too_and_mpirun_is_refused(box):
    line = "exec python -m accelerate.commands.launch --cpu --mpirun_hostfile hosts"
    assert "mpirun" in box.run(line, box.script(""), status=2).err
