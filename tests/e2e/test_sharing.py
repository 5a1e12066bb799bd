"""Many jobs on one machine: ports, log directories and the state directory."""

import resource

import pytest
from harness import column

# Unless its launcher does, rank 0 listens as a store would, and checks that only its own job calls.
MEET = """
import socket
store = os.environ.get("PADDLE_MASTER") or os.environ.get("PADDLE_TRAINER_ENDPOINTS", "")
port = int(os.environ.get("MASTER_PORT") or store.split(",")[0].split(":")[1])
name = sys.argv[1]
if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
    tell(f"listening.{name}", port)
    wait_for("all up")
elif RANK == 0:
    with socket.create_server(("", port)) as server:
        tell(f"listening.{name}", port)
        assert server.accept()[0].recv(100).decode() == name
        wait_for("all up")
else:
    wait_for(f"listening.{name}")
    socket.create_connection(("127.0.0.1", port)).send(name.encode())
"""


def test_fifty_jobs_started_at_once_never_meet(box):
    lines = ["run --nproc_per_node 2", "torchrun --nproc-per-node 2", "run --compat 1.2 --gpus 2"]
    lines += ["run --backend gloo --nproc_per_node 2", "run --ips 127.0.0.1 --nproc_per_node 2"]
    script = box.script(MEET)
    jobs = [box.start(lines[i % len(lines)], script, i) for i in range(50)]
    assert len({box.told(f"listening.{i}") for i in range(50)}) == 50
    box.touch("all up")
    for job in jobs:
        job.finish()
    assert len(list(box.path.rglob("workerlog.0"))) == 40


@pytest.mark.parametrize("dialect", ["run", "torchrun"])
def test_a_port_is_reserved_before_its_worker_binds_it(box, dialect):
    script = box.script("""
        import errno, socket
        try:
            socket.socket().bind(("", int(os.environ["MASTER_PORT"])))
        except OSError as error:
            tell("error", errno.errorcode[error.errno])
    """)
    box.run(dialect, script)
    assert box.read("error") == '"EADDRINUSE"'


def test_port_range(box, port):
    ports = [
        int(env["MASTER_PORT"]) for env in box.variables("run", env={"PORT_RANGE": "20000:20099"})
    ]
    assert 20000 <= ports[0] <= 20099
    assert (
        "widen PORT_RANGE"
        in box.run("run true", env={"PORT_RANGE": f"{port}:{port}"}, status=2).err
    )
    fixed = box.variables(
        "run --rank 0 --nproc_per_node 2", env={"FLAGS_FIXED_PORT": 7000, "POD_IP": "127.0.0.1"}
    )
    assert column(fixed, "PADDLE_CURRENT_ENDPOINT") == ["127.0.0.1:7000", "127.0.0.1:7001"]


def test_a_second_live_launcher_takes_a_subdirectory_and_says_so(box):
    first = box.start("run", box.script("print('first'); ready(); wait_for('go')", "first.py"))
    box.ready(1)
    second = box.run("run --log_overwrite true printenv PADDLE_LOG_DIR")
    directory = second.out.strip()
    assert directory.startswith(f"{box.path}/log/") and directory in second.err
    assert box.read(f"{directory}/workerlog.0") == second.out
    box.touch("go")
    first.finish()
    assert box.run("run echo third").err == ""
    assert box.read("log/workerlog.0") == "first\nthird\n"


def test_a_log_dir_that_cannot_be_made_is_refused(box):
    box.touch("file")
    assert "cannot use the log directory file/log" in box.refused("run --log_dir file/log")


def test_old_jobs_are_pruned_but_not_live_ones_or_other_dirs(box):
    live = box.start("torchrun", box.script("ready(); wait_for('go')"))
    box.ready(1)
    (own,) = box.state.iterdir()
    oldest = own.rename(box.state / "19990101-000000-aaaaaa")
    for second in range(201):
        (box.state / f"20000101-{second:06}-aaaaaa" / "attempt_0").mkdir(parents=True)
    (box.state / "0 notes").mkdir()
    box.run("torchrun --no-python true")
    names = sorted(path.name for path in box.state.iterdir())
    assert names[:3] == ["0 notes", oldest.name, "20000101-000002-aaaaaa"]
    box.touch("go")
    live.finish()


def test_no_home_dir_is_needed(box):
    env = {"HOME": "/proc/none", "XDG_STATE_HOME": None}
    assert (
        "ValueError: x"
        in box.run("torchrun", box.script("raise ValueError('x')"), env=env, status=1).report
    )
    assert list(box.tmp.iterdir()) == []


def test_512_workers_fit_a_small_soft_limit_which_they_keep(box):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]

    def limited(*limits):
        return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits)}

    line = "run --nproc_per_node 512 --show-ranks all sh -c"
    assert box.run(line, "ulimit -n", **limited(256, hard)).out == "256\n" * 512
    assert "ulimit" in box.run(line, "true", status=2, **limited(256, 256)).err
