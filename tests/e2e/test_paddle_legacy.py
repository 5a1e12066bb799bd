"""paddle.distributed.fleet.launch, with the collective cases of Paddle's own tests."""

from harness import DUMP, FOREVER, column


def cloud(node, **more):
    return {
        "PADDLE_TRAINERS": "127.0.0.1,127.0.0.2",
        "PADDLE_TRAINERS_NUM": 2,
        "POD_IP": f"127.0.0.{node + 1}",
        "PADDLE_TRAINER_ID": node,
        "TRAINER_PORTS_NUM": 2,
        "CUDA_VISIBLE_DEVICES": "0,1",
        **more,
    }


def test_the_cloud_form_takes_its_nodes_from_variables(box, port):
    line = "run --legacy true --ips=127.0.0.1,127.0.0.2 --gpus=0,1"
    endpoints = [f"127.0.0.{host}:{port + i}" for host in (1, 2) for i in (0, 1)]
    for node in (0, 1):
        workers = box.variables(line, env=cloud(node, PADDLE_PORT=port))
        assert column(workers, "PADDLE_CURRENT_ENDPOINT") == endpoints[2 * node :][:2]
        assert column(workers, "PADDLE_TRAINER_ENDPOINTS") == [",".join(endpoints)] * 2
        assert column(workers, "PADDLE_TRAINER_ID") == [str(2 * node), str(2 * node + 1)]
        assert column(workers, "PADDLE_RANK_IN_NODE") == ["0", "1"]
        assert column(workers, "FLAGS_selected_gpus") == ["0", "1"]


def test_given_endpoints_are_used_and_an_abort_stops_the_other_rank(box, port):
    endpoints = f"127.0.0.1:{port},127.0.0.1:6171,127.0.0.2:6170,127.0.0.2:6171"
    script = box.script(f"""
        {DUMP}
        if RANK == 0:
            wait_for("seen.1")
            sys.exit(1)
        time.sleep({FOREVER})
    """)
    env = cloud(0, DISTRIBUTED_TRAINER_ENDPOINTS=endpoints)
    box.run("run --compat legacy --gpus=0,1", script, env=env, status=1)
    assert [worker["env"]["PADDLE_TRAINER_ENDPOINTS"] for worker in box.seen()] == [endpoints] * 2


def test_cpu_only(box):
    workers = box.variables(
        "run --nproc_per_node=4 --backend=gloo", env={"CUDA_VISIBLE_DEVICES": 0}
    )
    assert column(workers, "PADDLE_DISTRI_BACKEND") == ["gloo"] * 4
    assert column(workers, "FLAGS_selected_gpus") == [None] * 4
    listed = box.read("log/endpoints.log").splitlines()[1:]
    assert listed == column(workers, "PADDLE_CURRENT_ENDPOINT")


def test_devices_are_split_into_equal_groups(box):
    env = {"CUDA_VISIBLE_DEVICES": "4,5,6,7,9"}
    workers = box.variables("run --selected_gpus 5,6,7,9 --nproc_per_node 2", env=env)
    for name in ("FLAGS_selected_gpus", "FLAGS_selected_accelerators", "PADDLE_LOCAL_DEVICE_IDS"):
        assert column(workers, name) == ["1,2", "3,4"]
    assert workers[0]["PADDLE_WORLD_DEVICE_IDS"] == "1:2,3:4"
    assert workers[0]["PADDLE_DISTRI_BACKEND"] == "nccl"


def test_what_it_cannot_do_is_refused(box):
    three = {"CUDA_VISIBLE_DEVICES": "0,1,2"}
    assert "shared equally" in box.refused("run --legacy 1 --nproc_per_node 2", env=three)
    assert "'xxx'" in box.refused("run --backend=xxx")
    assert "needs devices" in box.refused("run --backend nccl")
    assert "one node only" in box.refused("run --backend gloo --ips 127.0.0.2,127.0.0.3")
    assert "--master is not an option" in box.refused("run --backend gloo --master 127.0.0.1:1")


def test_the_gloo_dir_exists_while_the_job_runs(box):
    script = box.script("""
        directory = Path(os.environ["PADDLE_GLOO_FS_PATH"])
        (directory / "key").write_text("value")
        tell("gloo_dir", str(directory))
    """)
    box.run("run --backend gloo", script)
    assert box.told("gloo_dir").startswith(str(box.tmp))
    assert list(box.tmp.iterdir()) == []
