"""`longboat run --compat 1.2`."""

import sys

from harness import MARK, column

SECOND_NODE = {
    "PADDLE_TRAINERS": "127.0.0.2,127.0.0.3",
    "POD_IP": "127.0.0.3",
    "PADDLE_TRAINER_ID": 1,
}


def test_eight_gpus_and_mylog_are_the_defaults(box):
    workers = box.variables("run --compat 1.2")
    assert column(workers, "FLAGS_selected_gpus") == [str(i) for i in range(8)]
    logs = sorted(path.name for path in (box.path / "mylog").iterdir() if path.is_file())
    assert logs == [f"workerlog.{i}" for i in range(8)]


def test_nodes_come_from_variables_and_the_eleventh_port_is_in_sequence(box):
    workers = box.variables("run --compat 1.2 --gpus 11", env=SECOND_NODE)
    assert column(workers, "PADDLE_TRAINER_ID") == [str(11 + i) for i in range(11)]
    assert workers[10]["PADDLE_CURRENT_ENDPOINT"] == "127.0.0.3:6180"
    assert workers[0]["PADDLE_TRAINERS_NUM"] == "22"
    endpoints = [f"127.0.0.{host}:{6170 + i}" for host in (2, 3) for i in range(11)]
    assert workers[0]["PADDLE_TRAINER_ENDPOINTS"] == ",".join(endpoints)


def test_workers_get_physical_ids_and_a_short_list_of_variables(box):
    env = {"CUDA_VISIBLE_DEVICES": "5,3,7", "FLAGS_x": "1", "GLOG_v": "3", "PYTHONPATH": "/x"}
    env |= {"http_proxy": "http://127.0.0.1:9", "PYTHON_EXEC": sys.executable}
    workers = box.variables("run --compat 1.2 --gpus 2", env=env)
    assert column(workers, "FLAGS_selected_gpus") == ["5", "3"]
    ours = (
        "PYTHONFAULTHANDLER",
        "PADDLE_",
        "LONGBOAT_",
        "FLAGS_selected",
        "LC_CTYPE",
        "PATH",
        "LD_LIBRARY_PATH",
        MARK,
    )
    assert {name: value for name, value in workers[0].items() if not name.startswith(ours)} == {
        "FLAGS_x": "1",
        "GLOG_v": "3",
        "PYTHONPATH": "/x",
        "NCCL_DEBUG": "INFO",
        "NCCL_SOCKET_IFNAME": "eth0",
        "NCCL_IB_GID_INDEX": "3",
        "NCCL_IB_RETRY_CNT": "0",
    }


def test_logs_are_truncated_and_not_shown(box):
    for word in ("one", "two"):
        assert box.run("run --compat 1.2 --gpus 1", box.script(f"print('{word}')")).out == ""
    assert box.read("mylog/workerlog.0") == "two\n"


def test_a_failure_is_not_lost(box):
    script = box.script("sys.exit(7) if RANK else hang()")
    assert "rank 1" in box.run("run --compat 1.2 --gpus 2", script, status=7).report


def test_refusals(box):
    line = "run --compat 1.2"
    assert "lists only 1" in box.refused(f"{line} --gpus 2", env={"CUDA_VISIBLE_DEVICES": 0})
    assert "a number of GPUs" in box.refused(f"{line} --gpus 0,1")
    assert "--nproc_per_node is not an option" in box.refused(f"{line} --nproc_per_node 2")
    assert "PADDLE_TRAINER_ID" in box.refused(line, env={**SECOND_NODE, "PADDLE_TRAINER_ID": 2})
