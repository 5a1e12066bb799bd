"""One real node among thousands that only speak the protocol."""

import json
import subprocess
from pathlib import Path

import pytest
from harness import DUMP, LONGBOAT
from nodes import await_words

PEERS = Path(LONGBOAT).with_name("bench-peers")
MAX_VARIABLE_BYTES = 128 * 1024


def run_among_peers(box, port, line, dialect, script):
    job = box.start(f"{line} --nnodes 256 --port-check-timeout 0", script, env={"http_proxy": "x"})
    await_words(job, "1 of 256")
    peers = box.start(f"{port} 255 256 64 {dialect}", program=[PEERS], stdin=subprocess.PIPE)
    peers.process.stdin.close()
    peers.finish()
    return job.finish()


@pytest.mark.framework
def test_paddle_finds_the_endpoints_of_16384_ranks(box, port):
    script = box.shell_script('test "$RANK" != 63 || exec python3 ask.py')
    box.script(
        f"""
        import paddle
        {DUMP}
        tell("endpoints", paddle.distributed.ParallelEnv().trainer_endpoints)
        """,
        "ask.py",
    )
    line = f"run --master 127.0.0.1:{port} --nproc_per_node 64"
    run_among_peers(box, port, line, "paddle", script)
    (worker,) = box.seen()
    endpoints = box.told("endpoints")
    assert worker["env"]["PADDLE_TRAINERS_NUM"] == "16384" and len(endpoints) == 16384
    assert endpoints[63] == worker["env"]["PADDLE_CURRENT_ENDPOINT"]


def test_torchrun_starts_a_job_of_16384_ranks(box, port):
    line = f"torchrun --no-python --master-port {port} --nproc-per-node 64"
    job = run_among_peers(box, port, line, "torchrun", box.shell_script("echo $WORLD_SIZE"))
    assert job.out.split() == ["16384"] * 64


def test_the_legacy_launcher_moves_a_list_that_is_too_long_into_a_file(box):
    hosts = ",".join(f"127.0.{node // 256}.{node % 256}" for node in range(2, 8194))
    # Not the first node, which would need port 6070 to be free.
    line = f"run --legacy true --ips {hosts} --host 127.0.0.3 --gpus 0,1"
    worker, _ = box.variables(line)
    backup = json.loads(Path(worker["PADDLE_BACKUP_ENV_PATH"]).read_text())
    assert backup["PADDLE_TRAINER_ENDPOINTS"].count(",") == 16383
    assert max(map(len, worker.values())) < MAX_VARIABLE_BYTES
