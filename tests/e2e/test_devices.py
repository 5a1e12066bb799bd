"""Finding and selecting devices, the GPU log, and NUMA binding. NVML is a stand-in."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import column, wait_until


@pytest.fixture(scope="session")
def three_gpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", source, "-o", directory / "libnvidia-ml.so.1"], check=True
    )
    return {"LD_LIBRARY_PATH": directory}


@pytest.mark.parametrize(
    ("visible", "flags", "selected"),
    [
        ("4,5,6,7", "--devices 6,7", ["2", "3"]),
        ("1,3,9", "", ["0", "1", "2"]),
        ("1,3,9", "--nproc_per_node 2", ["0", "1"]),
        ("1,3,9", "--gpus 9,1 --nproc_per_node 1", ["2,0"]),
        (" 1, 3,", "", ["0", "1"]),
        ("GPU-8932f937-d72c,MIG-GPU-8932/1/0", "--devices MIG-GPU-8932/1/0", ["1"]),
        ("0,-1,2", "", ["0"]),
    ],
)
def test_workers_get_positions_in_the_visible_list(box, visible, flags, selected):
    workers = box.variables(f"run {flags}", env={"CUDA_VISIBLE_DEVICES": visible})
    assert column(workers, "FLAGS_selected_gpus") == selected
    assert set(column(workers, "CUDA_VISIBLE_DEVICES")) == {visible}


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles", "none"])
def test_an_empty_list_means_cpus(box, three_gpus, visible):
    workers = box.variables(
        "run --nproc_per_node 2", env={**three_gpus, "CUDA_VISIBLE_DEVICES": visible}
    )
    assert column(workers, "PADDLE_DISTRI_BACKEND") == ["gloo", "gloo"]
    assert column(workers, "FLAGS_selected_gpus") == [None, None]


@pytest.mark.parametrize(
    ("visible", "flags", "used"),
    [(None, "", "0,1,2"), ("0", "-e localhost:1", "0,2"), ("2", "", "2"), ("", "", "0")],
)
def test_deepspeed_has_a_slot_for_each_gpu(box, three_gpus, visible, flags, used):
    env = {**three_gpus, "CUDA_VISIBLE_DEVICES": visible, "LOCAL_SIZE": 1}
    assert box.variables(f"deepspeed {flags}", env=env)[0]["CUDA_VISIBLE_DEVICES"] == used
    box.refused("deepspeed --include localhost:3", env=env)


def test_other_kinds_of_device(box):
    xpus = box.variables("run", env={"XPU_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "0"})
    assert column(xpus, "FLAGS_selected_xpus") == ["0", "1"]
    npus = box.variables(
        "run --npus 7", env={"PADDLE_XCCL_BACKEND": "npu", "NPU_VISIBLE_DEVICES": "6,7"}
    )
    assert (npus[0]["FLAGS_selected_npus"], npus[0]["PADDLE_DISTRI_BACKEND"]) == ("1", "xccl")


def test_impossible_choices_are_explained(box):
    two = {"CUDA_VISIBLE_DEVICES": "0,1"}
    assert "not in CUDA_VISIBLE_DEVICES='0,1'" in box.refused("run --devices 2", env=two)
    assert "only 2 devices" in box.refused("run --nproc_per_node 3", env=two)
    assert "no device was found" in box.refused("run --gpus 0")
    assert "each of the 3" in box.refused(
        "torchrun --nproc-per-node 3 --virtual-local-rank", env=two
    )


@pytest.mark.parametrize("visible", [None, "all"])
def test_nvml_counts_the_gpus(box, three_gpus, visible):
    env = {**three_gpus, "CUDA_VISIBLE_DEVICES": visible}
    assert column(box.variables("run", env=env), "FLAGS_selected_gpus") == ["0", "1", "2"]
    assert len(box.variables("torchrun --nproc-per-node gpu", env=env)) == 3


def test_torchrun_counts_the_gpus_that_torch_would(box, three_gpus):
    def count(**env):
        return len(box.variables("torchrun --nproc-per-node gpu", env=env))

    for visible, gpus in [("0,1,2,3,4", 3), ("2,7,1", 1), ("GPU-1,GPU-9", 1), ("MIG-a", 1)]:
        assert count(**three_gpus, CUDA_VISIBLE_DEVICES=visible) == gpus
    assert count(ROCR_VISIBLE_DEVICES="4,5,6") == 3
    assert count(ROCR_VISIBLE_DEVICES="4,5,6", HIP_VISIBLE_DEVICES="0,1") == 2
    twice = {"CUDA_VISIBLE_DEVICES": "0,1,0"}
    assert "no GPU was found" in box.refused("torchrun --nproc-per-node gpu", env=twice)


def test_a_gpu_that_the_user_may_not_open_is_skipped(box, three_gpus):
    (box.path / "faults").write_text("0 result 4\n")
    env = {**three_gpus, "FAKE_NVML": box.path / "faults"}
    assert column(box.variables("run", env=env), "FLAGS_selected_gpus") == ["0", "1"]


@pytest.mark.parametrize("visible", ["GPU-2", "MIG-GPU-20000000-fake/1/0", "1"])
def test_the_gpu_log_samples_the_jobs_gpus(box, three_gpus, visible):
    (box.path / "faults").write_text("0 result 4\n")
    env = {**three_gpus, "CUDA_VISIBLE_DEVICES": visible, "FAKE_NVML": box.path / "faults"}
    job = box.start("run", box.script("wait_for('sampled')"), env=env)
    log = box.path / "log" / "default.gpu.log"
    wait_until(lambda: log.exists() and "\n2,0,100,2,98," in log.read_text())
    box.touch("sampled")
    job.finish()
    assert "\n2,GPU-20000000-fake," in log.read_text()
    box.run("run --enable_gpu_log false --log_dir quiet true", env=env)
    assert list(box.path.glob("quiet/*.gpu.log")) == []


@pytest.mark.parametrize("mode", ["node", "socket", "exclusive", "core-complex"])
def test_numa_binding_stays_within_the_allowed_cpus(box, mode):
    script = box.script("tell('cpus', list(os.sched_getaffinity(0)))")
    last = max(os.sched_getaffinity(0))
    box.run(
        f"torchrun --numa-binding {mode}",
        script,
        preexec_fn=lambda: os.sched_setaffinity(0, [last]),
    )
    assert box.told("cpus") == [last]


def test_exclusive_binding_shares_no_core(box, three_gpus):
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)}
    count = min(len(cores), 2)
    script = box.script("tell(f'cpus.{RANK}', list(os.sched_getaffinity(0)))")
    env = {**three_gpus, "CUDA_VISIBLE_DEVICES": ",".join(["2", "0"][:count])}
    box.run(f"torchrun --numa-binding exclusive --nproc-per-node {count}", script, env=env)
    cpus = [cpu for rank in range(count) for cpu in box.told(f"cpus.{rank}")]
    assert len(cpus) == len(set(cpus))
    assert "NVML knows no GPU '7'" in box.refused(
        "torchrun --numa-binding node", env={**three_gpus, "CUDA_VISIBLE_DEVICES": 7}
    )
