"""paddle.distributed.launch. The first tests are the one-node cases of Paddle's own."""

import json
import re
import stat

import pytest
from harness import DUMP, LONGBOAT, column, counted_files

EIGHT_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}


def test_without_a_device_flag_every_gpu_gets_a_worker(box):
    workers = box.variables("run --job_id test1", env=EIGHT_GPUS)
    ranks = [str(rank) for rank in range(8)]
    for name in ("PADDLE_GLOBAL_RANK", "PADDLE_LOCAL_RANK", "FLAGS_selected_gpus"):
        assert column(workers, name) == ranks
    assert (
        column(workers, "PADDLE_GLOBAL_SIZE") == column(workers, "PADDLE_LOCAL_SIZE") == ["8"] * 8
    )
    assert len(set(column(workers, "PADDLE_MASTER"))) == 1
    assert column(workers, "PADDLE_DISTRI_BACKEND") == [None] * 8


def test_three_devices_make_four_files(box):
    box.variables("run --job_id test2 --devices 0,1,2", env=EIGHT_GPUS)
    names = sorted(counted_files(box.path / "log"))
    assert re.fullmatch(r"test2\.[a-z]{6}\.log", names[0])
    assert names[1:] == ["workerlog.0", "workerlog.1", "workerlog.2"]
    assert (box.path / "log" / "test2.gpu.log").exists()


@pytest.mark.parametrize(("count", "devices"), [(1, ["0,1"]), (2, ["0", "1"])])
def test_static_ports_and_shared_devices(box, port, count, devices):
    env = {"PADDLE_START_PORT": port, "CUDA_VISIBLE_DEVICES": "0,1"}
    workers = box.variables(f"run --ips=127.0.0.1 --nproc_per_node={count}", env=env)
    endpoints = [f"127.0.0.1:{port + i}" for i in range(count)]
    assert column(workers, "FLAGS_selected_gpus") == devices
    assert column(workers, "PADDLE_CURRENT_ENDPOINT") == endpoints
    assert column(workers, "PADDLE_TRAINER_ENDPOINTS") == [",".join(endpoints)] * count
    assert column(workers, "PADDLE_MASTER") == [endpoints[0]] * count


def test_a_node_finds_its_rank_in_the_static_list(box):
    line = "run --ips 127.0.0.2,127.0.0.3,127.0.0.4 --nproc_per_node 2 --nnodes 9 --rank 0"
    workers = box.variables(f"{line} --host 127.0.0.3")
    assert column(workers, "PADDLE_TRAINER_ID") == column(workers, "RANK") == ["2", "3"]
    assert column(workers, "PADDLE_CURRENT_ENDPOINT") == ["127.0.0.3:6070", "127.0.0.3:6071"]
    assert workers[0]["PADDLE_NNODES"] == workers[0]["GROUP_WORLD_SIZE"] == "3"
    assert workers[0]["GROUP_RANK"] == "1"
    assert "workerlog.1" in counted_files(box.path / "log")


def test_a_node_is_found_by_its_own_addresses(box):
    job = box.run("run --dry-run --ips 203.0.113.1,127.0.0.9", "true")
    assert "PADDLE_TRAINER_ID=1 " in job.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ips 203.0.113.1,203.0.113.2", "none of the nodes"),
        ("--ips 127.0.0.2,127.0.0.3 --host 127.0.0.4", "is not in --ips"),
        ("--ips 127.0.0.2,127.0.0.3", "choose one with --host"),
        ("--ips 127.0.0.1,127.0.0.2", "127.0.0.1 among several"),
        ("--ips 127.0.0.2,127.0.0.2", "twice"),
        ("--ips a:1,b:1", "not a host name"),
        ("--ips 127.0.0.1 --start_port 65535 --nproc_per_node 2", "outside 1 to 65535"),
    ],
)
def test_a_bad_node_list_is_refused(box, flags, message):
    assert message in box.refused(f"run {flags}")


@pytest.mark.parametrize(
    "line", ["run --nproc_per_node 3", "run --backend gloo --nproc_per_node 3"]
)
def test_pytorchs_variables_agree_with_paddles(box, line):
    for env in box.variables(line):
        store = env.get("PADDLE_MASTER", env["PADDLE_TRAINER_ENDPOINTS"].split(",")[0])
        assert f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}" == store
        assert env["RANK"] == env["PADDLE_TRAINER_ID"]
        assert env["LOCAL_RANK"] == env["PADDLE_RANK_IN_NODE"]
        assert env["WORLD_SIZE"] == env["LOCAL_WORLD_SIZE"] == env["PADDLE_TRAINERS_NUM"] == "3"
        assert env["TORCHELASTIC_USE_AGENT_STORE"] == "False"


def test_a_variable_overrides_its_flag_with_a_notice(box):
    job = box.run("run --nproc_per_node 1", box.script(DUMP), env={"PADDLE_NPROC_PER_NODE": 3})
    assert len(box.seen()) == 3
    assert "PADDLE_NPROC_PER_NODE=3 overrides --nproc_per_node 1" in job.err


def test_one_node_never_uses_the_port_of_master(box, port):
    (worker,) = box.variables(f"run --master 127.0.0.1:{port} --nnodes 1")
    assert worker["MASTER_PORT"] != str(port)


def test_only_the_first_worker_is_shown_and_each_has_one_log_for_both_outputs(box):
    script = box.script("print('out', RANK); print('err', RANK, file=sys.stderr)")
    job = box.run("run --nproc_per_node 2", script)
    assert (job.out, job.err) == ("out 0\nerr 0\n", "")
    assert box.read("log/workerlog.1") == "out 1\nerr 1\n"


def test_logs_are_appended_to_by_default(box):
    box.run("run echo one")
    assert box.run("run echo two").out == "two\n"
    assert box.read("log/workerlog.0") == "one\ntwo\n"
    box.run("run --log_overwrite on echo three")
    assert box.read("log/workerlog.0") == "three\n"


def test_the_scripts_name_decides_how_it_is_run(box):
    def command(script, **env):
        return box.run("run --dry-run --python /bin/sh", script, env=env).out.splitlines()[-1]

    assert command("a.py") == "/bin/sh -u a.py"
    assert command("a.py", WITH_COVERAGE="ON") == "/bin/sh -u -m coverage run --branch -p a.py"
    assert command("a.pyxes") == "/bin/sh a.pyxes"
    assert command("a.sh") == "a.sh"


def test_no_secret_reaches_a_file(box):
    env = {"HF_TOKEN": "hunter2", "DB": "hunter2", "PADDLE_AK": "hunter2", "NCCL_DEBUG": "INFO"}
    env |= {"https_proxy": "http://me:hunter2@127.0.0.1:9", "TORCH_HUB": "s3://me:hunter2@x"}
    (worker,) = box.variables("run", env=env)
    assert {name: worker[name] for name in env} == env
    for path in (box.path / "log").rglob("*"):
        assert path.is_dir() or "hunter2" not in path.read_text()
    lines = box.read("log/envlog.0").splitlines()
    assert {"NCCL_DEBUG=INFO", "PADDLE_AK=***", "PADDLE_TRAINER_ID=0"} <= set(lines)
    assert lines == sorted(lines, key=lambda line: line.split("=")[0])
    for name in ("envlog.0", "backup_env.0.json"):
        assert stat.S_IMODE((box.path / "log" / name).stat().st_mode) == 0o600


def test_a_long_endpoint_list_goes_only_into_the_backup_file(box):
    box.variables("run --nproc_per_node 4")
    workers = box.variables("run --nproc_per_node 2", env={"PADDLE_ENV_LIMIT_LEN": 20})
    assert column(workers, "PADDLE_TRAINER_ENDPOINTS") == [None, None]
    backup = json.loads(box.read(workers[1]["PADDLE_BACKUP_ENV_PATH"]))
    assert backup["PADDLE_TRAINER_ENDPOINTS"] == ",".join(
        column(workers, "PADDLE_CURRENT_ENDPOINT")
    )
    assert backup["PADDLE_TRAINER_ID"] == "1"


def test_a_launcher_inside_a_worker_keeps_its_own_flags(box):
    box.run("run", LONGBOAT, "run", "--log_dir", "inner", "--nproc_per_node", 2, box.script(DUMP))
    assert [worker["env"]["PADDLE_LOG_DIR"] for worker in box.seen()] == [f"{box.path}/inner"] * 2


@pytest.mark.parametrize("dialect", ["run --host 127.0.0.5", "torchrun --local-addr 127.0.0.5"])
def test_proxies_are_kept_and_the_jobs_addresses_are_exempt(box, dialect):
    proxy = {"http_proxy": "http://127.0.0.1:9", "HTTPS_PROXY": "http://127.0.0.1:9"}
    (worker,) = box.variables(dialect, env={**proxy, "NO_PROXY": ".corp, localhost"})
    assert {name: worker[name] for name in proxy} == proxy
    assert worker["no_proxy"] == worker["NO_PROXY"] == ".corp,localhost,127.0.0.1,127.0.0.5"
    assert box.variables(dialect, env={**proxy, "no_proxy": "*"})[0]["no_proxy"] == "*"
    assert "no_proxy" not in box.variables(dialect)[0]
