"""Supervising servers and trainers. Their variables are compared in test_differential.py."""

import signal

import pytest
from harness import FOREVER, column, counted_files, wait_until

ROLES = """
ROLE = os.environ["TRAINING_ROLE"]
PORT = os.environ["PADDLE_PORT"]
SERVERS = [entry.split(":")[1] for entry in os.environ["PADDLE_PSERVERS_IP_PORT_LIST"].split(",")]
def await_servers():
    wait_for(*(f"up.{port}" for port in SERVERS))
def serve():
    signal.signal(signal.SIGTERM, lambda *_: (tell(f"saved.{PORT}"), sys.exit(0)))
    tell(f"up.{PORT}"), hang()
"""
# The servers here never listen.
RUN = "run --server-start-timeout 0"
TWO_OF_EACH = f"{RUN} --server_num 2 --trainer_num 2"


@pytest.mark.parametrize(
    ("flags", "files"),
    [
        ("--run_mode ps", 3),
        ("--server_num=2 --trainer_num=2", 5),
        ("--servers=127.0.0.1:8090,127.0.0.1:8091 --trainers=127.0.0.1:8092,127.0.0.1:8093", 5),
        ("--servers=127.0.0.1:8090,127.0.0.1:8091", 4),
        ("--server_num 0 --trainer_num 2", 3),
    ],
)
def test_the_cases_of_paddles_own_tests(box, flags, files):
    names = "PADDLE_PSERVERS_IP_PORT_LIST PADDLE_TRAINER_ENDPOINTS PADDLE_ROLE"
    box.run(f"run {flags} --server-timeout {FOREVER} printenv {names}")
    assert len(counted_files(box.path / "log")) == files


@pytest.mark.parametrize("line", [TWO_OF_EACH, f"{RUN} --server_num 2 --worker_num 2"])
def test_servers_are_stopped_gracefully_once_the_trainers_finish(box, line):
    script = box.script(ROLES + "serve() if ROLE == 'PSERVER' else await_servers()")
    box.run(f"{line} --server-timeout 0.1", script)
    assert len(list(box.path.glob("saved.*"))) == 2


def test_a_server_that_dies_of_being_stopped_is_no_failure(box):
    job = box.start(
        f"{RUN} --run_mode ps --server-timeout 2.5",
        box.script(ROLES + "ROLE == 'TRAINER' or hang()"),
    )
    assert "more for server 0 to exit" in job.finish(0).err


def test_a_server_may_exit_0_first(box):
    job = box.start(
        TWO_OF_EACH, box.script(ROLES + "ROLE == 'PSERVER' or (ready(), wait_for('go'))")
    )
    box.ready(2)
    wait_until(lambda: len(box.events("worker_exited")) == 2)
    box.touch("go")
    job.finish(0)


def test_a_dead_server_restarts_the_job_and_is_named(box):
    script = box.script(ROLES + "os.kill(os.getpid(), 9) if PORT == SERVERS[1] else hang()")
    job = box.run(f"{TWO_OF_EACH} --max_restart 1", script, status=137)
    assert job.report.startswith("longboat: job failed: server 1 was killed by SIGKILL")
    assert "log/serverlog.1" in job.report
    assert "followed  ranks 0-1, server 0 (stopped by Longboat)" in job.report
    assert len(box.events("attempt_started")) == 2


def test_finished_training_is_not_run_again_for_a_server_that_fails_afterwards(box):
    script = box.script(ROLES + "ROLE == 'TRAINER' or (wait_for('go'), sys.exit(3))")
    job = box.start(f"{RUN} --run_mode ps --max_restart 1 --server-timeout {FOREVER}", script)
    wait_until(lambda: "the trainers have finished" in job.err)
    box.touch("go")
    assert job.finish(3).report.endswith("no restart, since the trainers had finished")


def test_a_user_signal_spares_a_server_that_does_not_handle_it(box):
    script = box.script(
        ROLES
        + """
if ROLE == "PSERVER":
    serve()
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
await_servers(), ready(), hang()
"""
    )
    job = box.start(f"{RUN} --run_mode ps --server-timeout 0", script)
    box.ready(1)
    job.send(signal.SIGUSR1)
    job.finish(0)
    assert len(list(box.path.glob("saved.*"))) == 1


def test_a_count_of_0_alone_does_not_choose_the_mode(box):
    workers = box.variables("run --nproc_per_node 2", env={"PADDLE_TRAINER_NUM": 0})
    assert column(workers, "PADDLE_GLOBAL_RANK") == ["0", "1"]


def test_a_job_of_servers_alone_runs_until_it_is_stopped(box):
    job = box.start(
        "run --server_num 1 --trainer_num 0 --server-timeout 0",
        box.script(ROLES + "print(PORT); serve()"),
    )
    wait_until(lambda: list(box.path.glob("up.*")))
    job.send(signal.SIGTERM)
    job.finish(143)
    steps = [event["event"] for event in box.events() if event["event"] != "attempt_progressed"]
    assert steps[2] == "signal_received"


def test_trainers_alone_get_devices_and_pytorchs_variables(box):
    script = box.script(ROLES + "tell(f'seen.{PORT}', dict(os.environ))")
    line = f"run --server_num 2 --trainer_num 3 --gpus 5,6 --server-timeout {FOREVER}"
    box.run(line, script, env={"CUDA_VISIBLE_DEVICES": "4,5,6"})
    workers = sorted(box.seen(), key=lambda env: env.get("PADDLE_TRAINER_ID", "server"))
    assert column(workers, "RANK") == ["0", "1", "2", None, None]
    assert column(workers, "WORLD_SIZE") == ["3", "3", "3", None, None]
    assert column(workers, "FLAGS_selected_gpus") == ["1", "2", "1", None, None]


@pytest.mark.parametrize(
    ("flags", "error_text"),
    [
        ("--servers 127.0.0.1:1 --server_num 2", "lists 1 server, but"),
        ("--servers 127.0.0.1:1 --trainers 127.0.0.1:1", "two workers would listen"),
        ("--servers 127.0.0.1:1,127.0.0.2:2 --trainer_num 1", "every role needs a list"),
        ("--servers 203.0.113.1:1", "not this machine"),
        ("--server_num 1 --ips 127.0.0.2,127.0.0.3", "use --master and --nnodes"),
        ("--servers a:b", "not HOST:PORT"),
        ("--run_mode ps --server_num 0 --trainer_num 0", "both counts are 0"),
        ("--server_num 1 --nproc_per_node 2", "use --trainer_num"),
        ("--servers 127.0.0.1:1 --nnodes 2", "or lists of both"),
        ("--worker_num 1", "needs --server_num or --servers"),
        ("--worker_num 1 --server_num 1 --backend gloo", "expected auto"),
        ("--worker_num 1 --server_num 1 --heter_worker_num 1", "needs --heter_devices"),
        ("--run_mode ps-heter", "needs --worker_num"),
        ("--run_mode rpc", "needs --master"),
    ],
)
def test_refusals(box, flags, error_text):
    assert error_text in box.refused(f"run {flags}")
