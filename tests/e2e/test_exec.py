"""`longboat exec`, with the real torchrun program and stand-ins for the tools around it."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from harness import DUMP, FOREVER, LONGBOAT, column, state_of, wait_until

BIN = Path(sys.executable).parent

# Enough of PyTorch for a tool to call, so that only the differential tests import the real one.
FAKE_RUN = """
import argparse

def get_args_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--nproc-per-node", default="1")
    parser.add_argument("--max-restarts", type=int, default=0)
    parser.add_argument("training_script")
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER)
    return parser

def run(args):
    raise AssertionError("torchrun itself has run")

def main(args=None):
    run(get_args_parser().parse_args(args))
"""

CALLS = {
    "call": "from torch.distributed.run import main; main(['--nproc-per-node=2', 'worker.py'])",
    "child": "subprocess.run(['torchrun', '--nproc-per-node=2', 'worker.py'], check=True)",
}

PATIENT_WORKER = """
    got = []
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
        signal.signal(number, lambda number, _: got.append(number))
    ready()
    while not got:
        time.sleep(0.005)
    tell(f"signalled.{RANK}")
    wait_for("go")
    tell(f"got.{RANK}", got)
"""


def fake_torch(box):
    package = box.path / "torch" / "distributed"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "run.py").write_text(FAKE_RUN)


def tool(box, route):
    """It starts two workers, and cleans up whatever becomes of them."""
    fake_torch(box)
    body = f"""
        tell("tool", os.getpid())
        os.environ["SET_BY_TOOL"] = "1"
        try:
            {CALLS[route]}
        finally:
            tell("cleaned")
    """
    return [sys.executable, box.script(body, "tool.py")]


@pytest.mark.parametrize(
    "line",
    [
        "torchrun",
        f"{BIN}/torchrun",
        "python -m torch.distributed.run",
        "python -um torch.distributed.launch --use-env",
        "python -mtorch.distributed.run",
        "python $(which torchrun)",
        f"{LONGBOAT} torchrun",
        f"{LONGBOAT} exec torchrun",
    ],
    ids=lambda line: line.replace(str(BIN), "BIN").replace(LONGBOAT, "longboat"),
)
def test_each_way_to_name_torchrun_becomes_a_job_without_importing_torch(box, line):
    (box.path / "lib" / "torch").mkdir(parents=True)
    (box.path / "lib" / "torch" / "__init__.py").write_text("raise SystemExit(99)")
    script = box.shell_script(f"{line} --nproc_per_node 2 --max_restarts 0 {box.script(DUMP)} -x")
    env = {"PYTHONPATH": "lib", "TMPDIR": box.tmp / ".." / box.tmp.name}
    box.run("exec --max-restarts 4 --", script, env=env)
    workers = box.seen()
    assert column(workers, "argv") == [["worker.py", "-x"]] * 2
    for env in column(workers, "env"):
        assert env["TORCHELASTIC_MAX_RESTARTS"] == "4" and "LONGBOAT_JOB" in env
        assert (env["PYTHONPATH"], env["PATH"]) == ("lib", box.env["PATH"])
        assert not [name for name in env if name.startswith(("LONGBOAT_EXEC", "LONGBOAT_CALL"))]


def test_the_hook_outlasts_a_new_pythonpath_and_a_new_directory(box):
    (box.path / "sub").mkdir()
    script = box.shell_script(f"cd sub; PYTHONPATH=. torchrun ../{box.script(DUMP)}")
    box.run("exec --state-dir state", script)
    assert box.told("sub/seen.0")["env"]["LONGBOAT_STATE_DIR"] == str(box.path / "state")


def test_a_torchrun_script_that_does_more_is_run(box):
    fake_torch(box)
    body = "os.environ['MINE'] = '1'\nfrom torch.distributed.run import main\nmain()"
    box.run("exec", sys.executable, box.script(body, "torchrun"), box.script(DUMP))
    assert box.seen()[0]["env"]["MINE"] == "1"


def test_the_users_sitecustomize_runs_in_the_tool_the_launcher_and_the_workers(box):
    (box.path / "site").mkdir()
    text = "import os; os.environ['TIMES'] = os.environ.get('TIMES', '') + 'x'"
    (box.path / "site" / "sitecustomize.py").write_text(text)
    box.script(DUMP)
    box.run("exec", *tool(box, "child"), env={"PYTHONPATH": "site"})
    assert box.seen()[0]["env"]["TIMES"] == "xxx"


@pytest.mark.parametrize("route", CALLS)
def test_workers_have_the_tools_variables_and_a_failure_is_reported_once(box, route):
    box.script(f"{DUMP}\nwait_for('seen.0', 'seen.1')\nif RANK: sys.exit(7)\nhang()")
    job = box.run("exec", *tool(box, route), status=7)
    assert [env["SET_BY_TOOL"] for env in column(box.seen(), "env")] == ["1", "1"]
    assert {Path(python).parent.resolve() for python in column(box.seen(), "python")} == {
        BIN.resolve()
    }
    assert "rank 1" in job.report and "Traceback" not in job.err
    box.told("cleaned")


def test_a_workers_own_torchrun_is_left_alone(box):
    fake_torch(box)
    box.script("import torch.distributed.run as run; tell('module', run.run.__module__)")
    box.run("exec torchrun worker.py")
    assert box.told("module") == "torch.distributed.run"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("job 3; true", 3),
        ("job 3 || exit 1", 3),
        ("job 3 || job 0", 0),
        ("job 0; exit 5", 5),
        ("job 4 &", 4),
        ("job 0; job 4 &", 4),
        ("(job 0; job 4) &", 4),
    ],
)
def test_the_status_is_the_last_jobs_if_that_failed(box, body, status):
    define = 'job() { torchrun --no-python sh -c "exit $1"; }'
    box.run("exec", box.shell_script(f"{define}\n{body}"), status=status)


@pytest.mark.parametrize(
    ("body", "heard"),
    [
        ("exit 3", [3]),
        ("job 0; exit 5", [0, 5]),
        ("job 0; job 4", [0, 4]),
        ("job 0; torchrun missing.py", [0, 2]),
        ("job 0; torchrun --unknown", [0, 2]),
        ("job 0", [0]),
    ],
)
def test_the_last_event_has_the_commands_status(box, body, heard):
    script = box.shell_script(f'job() {{ torchrun --no-python sh -c "exit $1"; }}\n{body}')
    box.run("exec --on-event", "cat >> heard", script, status=heard[-1])
    events = [json.loads(line) for line in box.read("heard").splitlines()]
    assert [event["status"] for event in events if event["event"] == "job_ended"] == heard


def state_dirs(box, body, flags="--state-dir kept", **options):
    """Those of the script's jobs. A job fails if the file fail.NAME exists for its argument."""
    (box.path / "dirs").write_text("")
    box.shell_script('basename "$LONGBOAT_STATE_DIR" >> dirs; test ! -e "fail.$1"', "train")
    script = box.shell_script(f'job() {{ torchrun --no-python ./train "$@"; }}\n{body}')
    box.run(f"exec {flags}", script, **options)
    return box.read("dirs").split()


def test_each_job_of_a_sweep_has_its_own_state_and_finds_it_again(box):
    box.touch("fail.b")
    assert state_dirs(box, "job a; job b; job c") == ["kept", "job-2", "job-3"]
    assert len({path.read_text() for path in box.path.glob("kept/**/run_id")}) == 3
    assert state_dirs(box, "job c; job a") == ["job-3", "kept"]
    assert state_dirs(box, "job d; job b --more || job e") == ["job-4", "job-2", "job-5"]


def test_a_job_that_is_tried_again_keeps_its_state_unless_its_variables_differ(box):
    box.touch("fail.a")
    body = "job a; job a; export LR=2; job a; rm fail.a; job a; job a"
    options = {"LONGBOAT_OPTIONS": "--state-dir kept"}
    assert state_dirs(box, body, "", env=options) == ["kept", "kept", "job-2", "job-2", "job-3"]


def test_jobs_at_once_share_no_state_and_a_jobs_own_directory_is_kept(box):
    assert sorted(state_dirs(box, "job & job & job & wait")) == ["job-2", "job-3", "kept"]
    for _ in range(2):
        nested = f"{LONGBOAT} exec torchrun --no-python ./train"
        assert state_dirs(box, nested, "--state-dir nested") == ["nested"]
    own = "torchrun --state-dir own --no-python ./train"
    assert state_dirs(box, f"{own} a; {own} b", "") == ["own", "own"]


@pytest.mark.parametrize("status", [0, 3])
def test_a_command_that_starts_no_job_is_pointed_out(box, status):
    assert "no job" in box.run("exec sh -c", f"exit {status}", status=status).err
    assert "no job" not in box.run("exec torchrun --no-python true").err


def test_bad_lines_are_refused(box):
    box.run("exec", status=2)
    box.run("exec nowhere", status=127)
    assert "sh -c" in box.run("exec", "torchrun a.py", status=127).err
    assert " env " in box.run("exec A=1 torchrun", status=127).err
    box.run("accelerate config", status=2)
    assert "--hang-timeout" in box.refused("exec --hang-timeout soon python")
    box.refused("exec python", env={"TMPDIR": box.tmp / "a:b"})
    box.refused("exec python", env={"TMPDIR": box.tmp / "missing"}, status=125)


@pytest.mark.parametrize(
    "flags",
    [
        "--startup-timeout 5",
        "--max-restarts 0 --restart-window 1h",
        "--nproc-per-node 2 --show-ranks 2",
        "--nproc-per-node many",
        "--nnodes 2:1",
        "--module --no-python",
        "--signals-to-handle SIGNONE",
    ],
)
def test_options_that_no_job_could_take_are_refused_before_the_command_runs(box, flags):
    box.run(f"exec {flags} touch ran", status=2)
    assert not (box.path / "ran").exists()


def test_the_command_may_give_what_an_option_needs(box):
    line = "torchrun --nnodes 1 --nproc-per-node 2 --max-restarts 1 --no-python true"
    box.run(f"exec --restart-window 1h --show-ranks 1 {line}")


@pytest.mark.parametrize("route", CALLS)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_stop_signal_reaches_workers_once_and_the_tool_waits(box, route, number, send):
    box.script(PATIENT_WORKER)
    job = box.start(f"exec --shutdown-timeout {FOREVER}", *tool(box, route))
    box.ready(2)
    send(job.pid, number)
    box.told("signalled.0"), box.told("signalled.1")
    assert not (box.path / "cleaned").exists()
    box.touch("go")
    job.finish(128 + number)
    assert [box.told("got.0"), box.told("got.1")] == [[number]] * 2
    assert (box.path / "cleaned").exists() and "Traceback" not in job.err


def test_a_signal_to_a_calling_tool_is_the_jobs(box):
    box.script(PATIENT_WORKER)
    box.touch("go")
    job = box.start("exec", *tool(box, "call"))
    box.ready(2)
    os.kill(box.told("tool"), signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert box.told("got.1") == [signal.SIGTERM] and (box.path / "cleaned").exists()


def test_a_user_signal_passes_the_tool_by(box):
    box.script(PATIENT_WORKER)
    box.touch("go")
    job = box.start("exec", *tool(box, "child"))
    box.ready(2)
    job.send(signal.SIGUSR1)
    job.finish()
    assert box.told("got.0") == [signal.SIGUSR1]


def test_no_job_starts_after_a_stop(box):
    box.script("tell(sys.argv[1]); ready(); hang()")
    job = box.start("exec", box.shell_script("torchrun worker.py one; torchrun worker.py two"))
    box.ready(1)
    job.send(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert not (box.path / "two").exists()


def test_with_no_job_the_tool_gets_the_signal_and_is_killed_if_it_stays(box):
    body = "signal.signal(signal.SIGTERM, lambda *_: tell('got')); ready(); hang()"
    job = box.start("exec --shutdown-timeout 0.5", sys.executable, box.script(body))
    box.ready(1)
    job.send(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)


@pytest.mark.parametrize("route", CALLS)
@pytest.mark.parametrize("victim", ["exec", "tool"])
def test_sigkill_leaves_nothing(box, route, victim):
    box.script("ready(); hang()")
    job = box.start("exec", *tool(box, route))
    box.ready(2)
    os.kill(job.pid if victim == "exec" else box.told("tool"), signal.SIGKILL)
    job.finish(-signal.SIGKILL if victim == "exec" else 128 + signal.SIGKILL)
    box.await_silence()


def test_suspending_stops_the_workers_too(box):
    box.script("ready(); wait_for('go')")
    job = box.start("exec torchrun worker.py", start_new_session=False, preexec_fn=os.setpgrp)
    (worker,) = box.ready(1)
    job.send(signal.SIGTSTP)
    wait_until(lambda: state_of(worker) == state_of(job.pid) == "T")
    box.touch("go")
    job.send(signal.SIGCONT)
    job.finish()


def test_standard_input_reaches_the_worker(box):
    (box.path / "input").write_text("typed\n")
    with (box.path / "input").open() as file:
        box.run("exec torchrun", box.script("tell('line', input())"), stdin=file)
    assert box.told("line") == "typed"


@pytest.mark.framework
def test_a_tool_catches_what_torchrun_would_raise(box):
    """As torchtune does: the real parser, run() imported by name, and @record."""
    body = """
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record
        from torch.distributed.run import get_args_parser, run

        command = "echo $ROLE_NAME $PET_ROLE >role; exit 9"
        args = get_args_parser().parse_args(["--no-python", "sh", "-c", command])
        try:
            run(args)
        except ChildFailedError as error:
            tell("caught", error.get_first_failure()[1].exitcode)
        record(run)(args)
    """
    job = box.run("exec python", box.script(body), status=9, env={"PET_ROLE": "mine"})
    assert box.read("role").split() == ["mine", "mine"]
    assert box.told("caught") == 9 and "Traceback" not in job.err
