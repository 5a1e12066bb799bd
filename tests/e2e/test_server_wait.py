"""In a parameter-server job, trainers start when the servers listen."""

import signal

import pytest
from fleets import PACKAGE, sums
from harness import FOREVER, wait_until

# A server listens when it is told to, and fails if its first connection is not a trainer's.
SCRIPT = """
import socket
ENDPOINTS = [e.split(":") for e in os.environ["PADDLE_PSERVERS_IP_PORT_LIST"].split(",")]
if os.environ["TRAINING_ROLE"] == "PSERVER":
    own = [os.environ["POD_IP"], os.environ["PADDLE_PORT"]]
    index = ENDPOINTS.index(own)
    tell(f"server.{index}.{ATTEMPT}")
    wait_for(f"listen.{index}.{ATTEMPT}")
    if os.path.exists("die"):
        sys.exit(9)
    with socket.create_server((own[0], int(own[1]))) as server:
        tell(f"listens.{index}.{ATTEMPT}")
        assert server.accept()[0].recv(2) == b"hi"
        hang()
tell(f"trainer.{RANK}.{ATTEMPT}")
for host, port in ENDPOINTS:
    socket.create_connection((host, int(port))).sendall(b"hi")
sys.exit(ATTEMPT < int(os.environ.get("FAILURES", 0)))
"""
PATIENT = f"--server-start-timeout {FOREVER} --server-timeout 0"


def listen_in_turn(box, servers, attempt=0):
    for index in range(servers):
        box.told(f"server.{index}.{attempt}")
    for index in range(servers):
        assert not list(box.path.glob(f"trainer.*.{attempt}"))
        box.touch(f"listen.{index}.{attempt}")
        box.told(f"listens.{index}.{attempt}")


@pytest.mark.parametrize(
    ("trainers", "wrapper"),
    [("--trainer_num", False), ("--trainer_num", True), ("--worker_num", False)],
)
def test_trainers_start_when_the_servers_listen(box, trainers, wrapper):
    script = box.script(SCRIPT)
    if wrapper:
        script = box.shell_script(
            f"[ $TRAINING_ROLE = PSERVER ] || touch trainer.sh.0\npython {script}"
        )
    job = box.start(f"run --server_num 2 {trainers} 2 {PATIENT}", script)
    listen_in_turn(box, 2)
    job.finish()
    assert [event["awaited_servers"] for event in box.events("trainers_started")] == [0]


def test_standbys_wait_too(box):
    line = f"run --server_num 1 --trainer_num 1 --standby --max_restart 1 {PATIENT}"
    script = box.script(SCRIPT.replace("sys.exit(ATTEMPT", "wait_for('end'); sys.exit(ATTEMPT"))
    job = box.start(line, script, env={"FAILURES": 1})
    listen_in_turn(box, 1)
    wait_until(lambda: box.events("standbys_ready"))
    box.touch("end")
    listen_in_turn(box, 1, attempt=1)
    job.finish()
    assert len(box.events("worker_started_warm")) == 2


def test_trainers_wait_for_the_servers_of_other_nodes(box, more_ports):
    hosts = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
    *ports, master, barrier = more_ports(5)
    first, second, trainer = (f"{host}:{port}" for host, port in zip(hosts, ports))
    line = f"run --servers {first},{second} --trainers {trainer}"
    line += f" --master {hosts[0]}:{master} --gloo_port {barrier}"
    script = box.script(SCRIPT)
    jobs = [box.start(f"{line} --host {host} --log_dir {host} {PATIENT}", script) for host in hosts]
    listen_in_turn(box, 2)
    for job in jobs:
        job.finish()


def test_a_server_that_dies_first_fails_the_job(box):
    box.touch("die")
    box.touch("listen.0.0")
    box.run(f"run --server_num 1 --trainer_num 2 {PATIENT}", box.script(SCRIPT), status=9)
    (failure,) = box.events("attempt_failed")
    assert (failure["cause"]["rank"], failure["stopped"]) == (2, "0-1")
    assert not list(box.path.glob("trainer.*"))


def test_a_stop_ends_the_wait(box):
    job = box.start(f"run --server_num 1 --trainer_num 1 {PATIENT}", box.script(SCRIPT))
    box.told("server.0.0")
    job.send(signal.SIGTERM)
    job.finish(143)
    assert not list(box.path.glob("trainer.*"))


@pytest.mark.parametrize(
    ("server", "timeout"),
    [
        ("hang()", 0.1),
        ("hang()", 0),
        ("sys.exit()", FOREVER),
        (
            "host, port = os.environ['PADDLE_GLOO_HTTP_ENDPOINT'].split(':');"
            "barrier = __import__('socket').create_server((host, int(port))); hang()",
            FOREVER,
        ),
    ],
    ids=["time-out", "no wait", "exit", "barrier"],
)
def test_a_server_that_will_not_listen_is_not_awaited(box, server, timeout):
    script = box.script(f"if os.environ['TRAINING_ROLE'] == 'PSERVER': {server}\nready()")
    line = "run --server_num 1 --trainer_num 1 --server-timeout 0 --server-start-timeout"
    job = box.run(line, timeout, script)
    box.ready(1)
    assert ("--server-start-timeout" in job.err) == (timeout == 0.1)


def test_servers_that_never_listened_are_not_awaited_again(box):
    script = box.script("hang() if os.environ['TRAINING_ROLE'] == 'PSERVER' else exit(ATTEMPT < 1)")
    line = "run --server_num 1 --trainer_num 1 --max_restart 1 --server-timeout 0"
    box.run(f"{line} --server-start-timeout 0.1", script)
    assert [event["attempt"] for event in box.events("trainers_started")] == [0]


def test_a_node_that_does_not_wait_still_reports_its_servers(box, port):
    line = f"run --master 127.0.0.1:{port} --nnodes 2 --run_mode ps {PATIENT}"
    script = box.script(SCRIPT)
    jobs = [
        box.start(f"{line} --trainer_num 0 --log_dir a --server-start-timeout 0", script),
        box.start(f"{line} --server_num 0 --log_dir b", script),
    ]
    listen_in_turn(box, 1)
    for job in jobs:
        job.finish()


@pytest.mark.parametrize(("make", "held"), [("longboat.Fleet()", []), ("make()", [0])])
def test_trainers_start_beside_longboats_own_servers(box, make, held):
    """That is known from the script's text, or else once those have run."""
    script = box.script(f"""
        import longboat
        make = longboat.Fleet
        fleet = {make}
        (fleet.init_pserver if fleet.is_server() else fleet.init_worker)({{"tables": [{sums()}]}})
        if fleet.is_worker() and ATTEMPT == 0:
            sys.exit(1)
        fleet.stop()
    """)
    box.run("run --server_num 1 --trainer_num 1 --max_restart 1", script, env=PACKAGE)
    assert [event["attempt"] for event in box.events("trainers_started")] == held


def test_the_time_out_is_refused_without_servers(box):
    assert "--server-start-timeout" in box.refused("run --server-start-timeout 5")


@pytest.mark.parametrize("status", [0, 1])
def test_paddles_report_of_sigterm_is_kept_off_the_console_after_a_success(box, status):
    script = box.script(f"""
        def report(*_):
            os.write(1, b"saved\\n\\n-----\\nC++ Traceback:\\n-----\\nFatalError: `Termination`\\n")
            sys.exit()
        if os.environ["TRAINING_ROLE"] == "PSERVER":
            signal.signal(signal.SIGTERM, report)
            tell("server")
            hang()
        wait_for("server")
        sys.exit({status})
    """)
    line = "run --server_num 1 --trainer_num 1 --server-timeout 0 --server-start-timeout 0"
    job = box.run(line, script, status=status)
    assert "FatalError" in box.read("log/serverlog.0")
    assert job.out == (box.read("log/serverlog.0") if status else "saved\n")
