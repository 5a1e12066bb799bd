"""What the comparison with the real torchrun does not already cover."""

import json
import os
import socket

import pytest
from harness import DUMP, LONGBOAT, column

BOTH_OUTPUTS = "print('out', RANK); print('err', RANK, file=sys.stderr)"


def test_a_flag_overrides_its_variable(box):
    env = {"PET_NPROC_PER_NODE": 3, "PET_ROLE": "ignored"}
    assert column(box.variables("torchrun --role chosen", env=env), "ROLE_NAME") == ["chosen"] * 3
    assert "PET_MAX_RESTARTS" in box.refused("torchrun", env={"PET_MAX_RESTARTS": "many"})


def test_counting_workers(box):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    pinned = {"preexec_fn": lambda: os.sched_setaffinity(0, cpus)}
    gpus = {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,MIG-c"}
    assert len(box.variables("torchrun --nproc-per-node cpu", env=gpus, **pinned)) == len(cpus)
    assert len(box.variables("torchrun --nproc-per-node auto", **pinned)) == len(cpus)
    assert len(box.variables("torchrun --nproc-per-node auto", env=gpus)) == 3
    assert "no GPU" in box.refused(
        "torchrun --nproc-per-node gpu", env={"CUDA_VISIBLE_DEVICES": ""}
    )


def test_a_fixed_port_that_is_taken_is_refused(box):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        job = box.run(f"torchrun --master-port {port}", box.script(DUMP), status=2)
    assert f"port {port}" in job.err
    assert box.seen() == []


def test_outputs_stay_apart_and_nothing_is_written_to_the_working_dir(box):
    job = box.run("torchrun --nproc-per-node 2", box.script(BOTH_OUTPUTS))
    assert sorted(job.out.splitlines()) == ["out 0", "out 1"]
    assert sorted(job.err.splitlines()) == ["err 0", "err 1"]
    assert [path.name for path in box.path.iterdir()] == ["worker.py"]


def test_redirects_with_no_log_dir_are_kept_and_named(box):
    job = box.run("torchrun -r3", box.script(BOTH_OUTPUTS))
    (log,) = box.state.glob("*/attempt_0/0/stdout.log")
    assert log.read_text() == "out 0\n"
    assert str(log.parent.parent) in job.err


def test_the_prefix_of_tee_can_be_an_option_and_name_the_host(box):
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "ignored"}
    line = "torchrun --no-python --tee 1 --log-line-prefix-template"
    job = box.run(line, "${hostname}:$rank: ", "echo", "hi", env=env)
    assert job.out == f"{socket.gethostname()}:0: hi\n"


def test_ranks_above_nine_can_be_redirected(box):
    job = box.run("torchrun --nproc-per-node 11 --no-python -r 10:1 --log-dir log echo hi")
    assert job.out == "hi\n" * 10
    assert [path.parent.name for path in box.path.glob("log/*/attempt_0/*/stdout.log")] == ["10"]


@pytest.mark.framework
@pytest.mark.parametrize("flags", ["", "--run-path"])
def test_the_error_file_is_reported_and_passed_on(box, flags):
    script = box.script(f"""
        from torch.distributed.elastic.multiprocessing.errors import record
        def main():
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            raise KeyError("only in the error file")
        {"main" if flags else "record(main)"}()
    """)
    job = box.run(f"torchrun {flags}", script, env={"TORCHELASTIC_ERROR_FILE": "up.json"}, status=1)
    assert "KeyError: 'only in the error file'" in job.report
    message = json.loads(box.read("up.json"))["message"]
    assert (message["message"], message["errorCode"]) == ("KeyError: 'only in the error file'", 1)


@pytest.mark.parametrize("contents", ["", "{", "[]", '{"message": 3}', "[" * 100000], ids=len)
def test_a_damaged_error_file_is_ignored(box, contents):
    (box.path / "contents").write_text(contents)
    script = box.script("""
        os.replace("contents", os.environ["TORCHELASTIC_ERROR_FILE"])
        raise ValueError("from the output")
    """)
    assert "ValueError: from the output" in box.run("torchrun", script, status=1).report


@pytest.mark.parametrize("is_known", [True, False])
def test_slurm_gives_the_address_of_a_name_that_is_loopback(box, unshare, port, is_known):
    (box.path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 n1\n")
    reply = "echo '   NodeAddr=127.0.0.7 NodeHostName=n1'" if is_known else "exit 1"
    box.shell_script(f'echo "$@" >scontrol.args; {reply}', "scontrol")
    env = {
        "PATH": f"{box.path}:{box.env['PATH']}",
        "SLURM_JOB_ID": 41,
        "SLURM_STEP_ID": 0,
        "SLURM_JOB_NUM_NODES": 2,
        "SLURM_NODEID": 1,
        "SLURM_JOB_NODELIST": "n1,n2",
    }
    line = f"torchrun --nnodes auto --master-port {port} --join-timeout 0.2 --no-python true"
    host = "127.0.0.7" if is_known else "n1"
    script = f"mount --bind hosts /etc/hosts && exec {LONGBOAT} {line}"
    assert f"{host}:{port}" in box.run("sh -c", script, program=unshare, env=env, status=124).err
    assert (box.path / "scontrol.args").read_text() == "show node n1\n"
