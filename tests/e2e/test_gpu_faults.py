"""GPUs that fail, as fake_nvml.c simulates them."""

import json
import os
import subprocess
from pathlib import Path
from textwrap import dedent

import pytest
from harness import column, wait_until
from nodes import Nodes, await_words

UNHEALTHY = 125

# The health check has the GPUs checked before the first attempt too.
GUARDED = "torchrun --max-restarts 1 --health-check true"
FAIL_ONCE_AFTER = """
    if ATTEMPT == 0:
        with open(os.environ["FAKE_NVML"], "a") as faults:
            print(*sys.argv[1:], sep="\\n", file=faults)
        sys.exit(1)
    tell("restarted")
"""


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", source, "-o", directory / "libnvidia-ml.so.1"], check=True
    )
    return directory


@pytest.fixture
def gpus(box, library):
    """The job has the first two of three."""
    faults = box.path / "faults"
    faults.write_text("0 errors 5\n")
    return {"LD_LIBRARY_PATH": library, "FAKE_NVML": faults, "CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("1 xid 79", "GPU 1 has fallen off the bus (Xid 79)"),
        ("0 xid 158", "GPU 0 had a fatal time-out (Xid 158)"),
        ("0 errors 6", "GPU 0 had an uncorrected memory error"),
        ("1 remap 1", "GPU 1 could not remap a bad row of its memory"),
        ("1 result 15", "GPU 1 is lost to its driver"),
        ("1 result 16", "GPU 1 needs a reset"),
        ("0 xid 46", "GPU 0 has stopped processing (Xid 46)"),
        ("0 xid 109", "GPU 0 timed out in a context switch (Xid 109)"),
        ("0 xid 94 0 xid 95", "GPU 0 had a memory error that was not contained (Xid 95)"),
        ("1 action 1", "GPU 1 needs a reset"),
        ("1 action 2", "GPU 1 needs a reboot of its node"),
        ("1 action 6", "GPU 1 needs a reset of its bus"),
        ("1 action 7", "GPU 1 needs a reboot of its node"),
    ],
)
def test_no_worker_is_started_again_on_a_gpu_that_has_failed(box, gpus, line, why):
    script = box.script(FAIL_ONCE_AFTER)
    job = box.run(GUARDED, script, "0 xid 13", line, env=gpus, status=UNHEALTHY)
    assert why in job.err
    assert [event["why"] for event in box.events("node_set_aside")] == [why]
    assert not (box.path / "restarted").exists()


def test_a_programs_own_errors_old_ones_and_other_jobs_gpus_change_nothing(box, gpus):
    harmless = [f"1 xid {xid}" for xid in (13, 31, 43, 45, 63, 145, 154)]
    harmless += ["0 errors 5", "1 action 3", "1 result 3", "2 xid 79", "2 result 15"]
    box.run(GUARDED, box.script(FAIL_ONCE_AFTER), *harmless, env=gpus)
    assert (box.path / "restarted").exists()
    assert box.events("node_set_aside") == []


def inject(gpus, *lines):
    with gpus["FAKE_NVML"].open("a") as faults:
        print(*lines, sep="\n", file=faults)


def watched(box, key="index"):
    """The GPUs that `status` shows, once there are any."""
    name = box.events("job_started")[0]["name"]

    def values():
        return column(json.loads(box.run("status --json", name).out)["nodes"][0]["gpus"], key)

    return wait_until(values)


@pytest.mark.parametrize("lines", [("0 xid 94", "0 errors 6"), ("0 errors 7", "0 xid 94")])
def test_a_contained_memory_error_is_only_a_restart(box, gpus, lines):
    job = box.run(GUARDED, box.script(FAIL_ONCE_AFTER), *lines, "0 action 4", env=gpus)
    assert (box.path / "restarted").exists()
    assert "GPU 0 had a memory error that was contained (Xid 94)" in job.err


def test_a_driver_that_is_slow_after_a_failure_is_waited_for(box, gpus):
    job = box.start(GUARDED, box.script(FAIL_ONCE_AFTER), "0 hang 1", env=gpus)
    await_words(job, "more for the GPUs' driver to answer (--gpu-check-timeout)")
    inject(gpus, "0 hang 0")
    job.finish()
    assert (box.path / "restarted").exists()


@pytest.mark.release_build  # the thread that hangs leaks what it holds
def test_a_driver_that_never_answers_sets_the_node_aside(box, gpus):
    inject(gpus, "0 hang 1")
    job = box.run(f"{GUARDED} --gpu-check-timeout 0.1 --no-python true", env=gpus, status=UNHEALTHY)
    assert "the GPUs' driver does not answer" in job.err


@pytest.mark.release_build
def test_a_call_that_hangs_on_an_unused_gpu_holds_nothing_up(box, gpus):
    env = gpus | {"CUDA_VISIBLE_DEVICES": None}
    box.run(GUARDED, box.script(FAIL_ONCE_AFTER), "2 hang 1", env=env)
    assert (box.path / "restarted").exists()


def test_the_check_can_be_switched_off(box, gpus):
    inject(gpus, "0 remap 1")
    box.run(f"{GUARDED} --no-gpu-check", box.script(FAIL_ONCE_AFTER), "0 xid 79", env=gpus)
    assert (box.path / "restarted").exists()
    both = box.refused("torchrun --no-gpu-check --gpu-check-timeout 5")
    assert "--gpu-check-timeout has no effect with --no-gpu-check" in both
    assert "a time above 0" in box.refused("torchrun --gpu-check-timeout 0")


@pytest.mark.parametrize(
    ("line", "visible", "used"),
    [
        ("torchrun", None, [0]),
        ("torchrun", "2,1", [2]),
        ("torchrun --nproc-per-node 2", None, [0, 1]),
        ("torchrun --nproc-per-node 2", "2,0,1", [0, 2]),
        ("torchrun --nproc-per-node 2", "GPU-2,GPU-1,GPU-0", [1, 2]),
        ("torchrun --nproc-per-node 2 --virtual-local-rank", "1,2,0", [1, 2]),
        ("run --nproc_per_node 2", "1,2,0", [1, 2]),
        ("run --devices 2 --enable_gpu_log false", None, [2]),
        ("run --devices 0,1 --nproc_per_node 1", "2,1,0", [0, 1]),
        ("run --compat 1.2 --gpus 1", "1,2", [1]),
        ("run --server_num 1 --trainer_num 1", "2,1", [2]),
    ],
)
def test_an_old_fault_counts_only_on_a_gpu_that_a_worker_is_given(box, gpus, line, visible, used):
    script = box.script("pass")
    env = gpus | {"CUDA_VISIBLE_DEVICES": visible}
    for gpu in range(3):
        gpus["FAKE_NVML"].write_text(f"{gpu} remap 1\n")
        box.run(f"{line} --health-check true", script, env=env, status=UNHEALTHY * (gpu in used))


def test_a_node_of_servers_watches_no_gpu(box, gpus):
    inject(gpus, "0 remap 1", "1 result 15")
    line = "run --server_num 1 --trainer_num 0 --health-check true"
    box.run(line, box.script("tell('served')"), env=gpus)
    assert (box.path / "served").exists()


ON_GPU = """
    if ATTEMPT == 0:
        with open(os.environ["FAKE_NVML"], "a") as faults:
            print(sys.argv[1], "pid", os.getpid(), file=faults)
        ready(), wait_for("fail")
        sys.exit(1)
"""


def test_an_old_fault_is_only_a_warning_while_no_worker_has_been_seen_on_a_gpu(box, gpus):
    inject(gpus, "0 remap 1")
    job = box.run("torchrun --max-restarts 1", box.script(FAIL_ONCE_AFTER), env=gpus)
    assert (box.path / "restarted").exists()
    assert job.err.count("GPU 0 could not remap a bad row of its memory; no worker") == 1


def test_an_old_fault_counts_at_a_restart_after_an_error_from_cuda(box, gpus):
    inject(gpus, "0 remap 1")
    script = box.script("raise RuntimeError('CUDA error: the device is busy or unavailable')")
    job = box.run("torchrun --max-restarts 1", script, env=gpus, status=UNHEALTHY)
    assert "GPU 0 could not remap" in job.err


def test_an_old_fault_counts_at_a_restart_once_a_worker_was_seen_on_another_gpu(box, gpus):
    """The rank that was given the broken GPU never gets a context."""
    inject(gpus, "1 remap 1")
    body = f"if RANK:\n    wait_for('fail'); sys.exit(1)\n{dedent(ON_GPU)}"
    job = box.start("torchrun --nproc-per-node 2 --max-restarts 1", box.script(body), "0", env=gpus)
    box.ready(1)
    # The check that takes the second sample began after the one that took the first.
    for busy in (50, 51):
        inject(gpus, f"0 busy {busy}")
        wait_until(lambda busy=busy: busy in watched(box, "busy_percent"))
    box.touch("fail")
    assert "GPU 1 could not remap" in job.finish(UNHEALTHY).err


@pytest.mark.parametrize("layout", ["0 remap 1", "0 model 1", "0 mig 1"])
@pytest.mark.parametrize(("line", "status"), [("0 xid 79", 0), ("2 xid 79", UNHEALTHY)])
def test_the_gpu_that_a_worker_is_seen_on_replaces_the_guess(box, gpus, layout, line, status):
    """The script keeps away from a broken GPU, or CUDA numbers the GPUs in another way."""
    inject(gpus, layout)
    env = gpus | {"CUDA_VISIBLE_DEVICES": None}
    job = box.start("torchrun --max-restarts 1", box.script(ON_GPU), "2", env=env)
    box.ready(1)
    wait_until(lambda: watched(box) == [2])
    inject(gpus, line)
    box.touch("fail")
    job.finish(status)


def test_an_index_names_no_gpu_among_several_models_unless_the_order_is_set(box, gpus):
    inject(gpus, "1 model 1", "0 remap 1")
    env = gpus | {"CUDA_VISIBLE_DEVICES": "0"}
    line = f"{GUARDED} --no-python true"
    box.run(line, env=env)
    box.run(line, env=env | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, status=UNHEALTHY)


@pytest.mark.parametrize("line", [f"0 pid {os.getpid()}", "0 unlisted 1"], ids=["pid", "unlisted"])
def test_where_workers_cannot_be_seen_a_fault_on_their_gpu_stops_them(box, gpus, line):
    """As in a container, where NVML gives the host's pids."""
    inject(gpus, line)
    job = box.start(GUARDED, box.script("ready(), hang()"), env=gpus)
    box.ready(1)
    inject(gpus, "0 xid 119")
    assert "(Xid 119)" in job.finish(UNHEALTHY).err


@pytest.mark.parametrize("name", ["MIG-1.2", "MIG-GPU-10000000-fake/2/0"])
@pytest.mark.parametrize(
    ("lines", "status"),
    [
        (["1 instance 1", "1 xid 109", "1 errors 1", "0 xid 79"], 0),
        (["1 instance 2", "1 xid 109"], UNHEALTHY),
        (["1 xid 95"], UNHEALTHY),
    ],
)
def test_a_mig_instance_shares_only_the_faults_of_its_whole_gpu(box, gpus, name, lines, status):
    inject(gpus, "1 mig 1")
    env = gpus | {"CUDA_VISIBLE_DEVICES": name}
    box.run(GUARDED, box.script(FAIL_ONCE_AFTER), *lines, env=env, status=status)


def test_a_worker_is_seen_on_its_mig_instance(box, gpus):
    inject(gpus, "1 mig 1", "1 instance 2")
    env = gpus | {"CUDA_VISIBLE_DEVICES": "0"}
    job = box.start("torchrun --max-restarts 1", box.script(ON_GPU), "1", env=env)
    box.ready(1)
    wait_until(lambda: watched(box) == [1])
    inject(gpus, "1 instance 1", "1 xid 109", "0 xid 79")
    box.touch("fail")
    job.finish()


@pytest.mark.parametrize(("name", "result"), [("1", 15), ("1", 999), ("GPU-10000000-fake", 15)])
def test_a_gpu_that_was_lost_before_the_job_fails_the_health_check(box, gpus, name, result):
    gpus["FAKE_NVML"].write_text(f"1 result {result}\n")
    env = gpus | {"CUDA_VISIBLE_DEVICES": name}
    job = box.run(GUARDED, box.script("tell('started')"), env=env, status=UNHEALTHY)
    assert f"GPU {name} is lost to its driver" in job.err
    assert not (box.path / "started").exists()


def test_a_spare_takes_over_from_a_node_whose_gpu_fails(box, port, gpus):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --nproc_per_node 1")
    healthy = {**gpus, "FAKE_NVML": None}
    nodes.join("a", env=healthy)
    nodes.join("b", env=gpus)
    assert nodes.names(0, 2) == "ab"
    nodes.join("c", env=healthy)
    inject(gpus, "0 result 15")
    assert nodes.names(1, 2) == "ac"
    await_words(nodes.jobs["a"], "is set aside: GPU 0 is lost to its driver")
    assert len(nodes.events("b", "node_set_aside")) == 1
    nodes.finish()


def test_status_shows_the_use_of_the_jobs_gpus(box, gpus):
    gpus["FAKE_NVML"].write_text("1 busy 87\n")
    job = box.start("torchrun", box.script("ready(), wait_for('finish')"), env=gpus)
    box.ready(1)
    name = box.events("job_started")[0]["name"]

    def samples():
        return json.loads(box.run("status --json", name).out)["nodes"][0]["gpus"]

    assert wait_until(samples)[1:] == [
        {
            "index": 1,
            "uuid": "GPU-10000000-fake",
            "name": "Model 0",
            "busy_percent": 87,
            "memory_used_bytes": 1 << 20,
            "memory_total_bytes": 100 << 20,
        }
    ]
    assert "87%" in box.run("status", name).out
    box.touch("finish")
    job.finish()
