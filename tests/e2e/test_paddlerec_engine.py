"""`longboat submit -m config.yaml`: the engines, what they run, and its environment."""

import signal
import sys

import pytest
from configs import job_file, records, runner, table, write, write_config
from harness import DUMP, LONGBOAT, column

AWKWARD = ["a b", "it's", '"q"', "$HOME `id`", "two\nlines", "", "训练", "back\\slash"]


def dotted(env):
    return {name[14:]: value for name, value in env.items() if name.startswith("train.trainer.")}


def install_paddlerec(box):
    """A stand-in for PaddleRec's trainer that records its environment."""
    write(box, "site/paddlerec/__init__.py", "")
    write(box, "site/paddlerec/core/factory.py", box.read("worker.py"))
    write(box, "site/paddlerec/run.py", box.read("worker.py"))
    box.env["PYTHONPATH"] = str(box.path / "site")
    return box.path / "site" / "paddlerec"


def test_a_local_cluster_has_paddlerecs_variables_and_logs(box):
    keys = {"server_num": 2, "worker_num": 5, "distribute_strategy": "geo", "phases": "phase12"}
    line = write_config(box, runner("Local_Cluster_Train", **keys), files=2)
    write(box, "job/data/.hidden", "")
    write(box, "job/data/deeper/part", "")
    (box.path / "job/data/empty").mkdir()
    write(box, "logs/worker.0", "from before\n")
    job = box.run(line, env={"http_proxy": "http://proxy.invalid", "PADDLE_TRAINER_ID": "7"})

    assert "only 3 data files, so fit runs 3 trainers, not 5" in job.err
    trainers, servers = column(records(box), "env"), column(records(box, role="PSERVER"), "env")
    assert column(trainers, "PADDLE_TRAINER_ID") == ["0", "1", "2"]
    endpoints = trainers[0]["PADDLE_PSERVERS_IP_PORT_LIST"].split(",")
    assert sorted(endpoints) == sorted(f"127.0.0.1:{env['PADDLE_PORT']}" for env in servers)
    assert not set(column(trainers, "PADDLE_PORT")) & set(column(servers, "PADDLE_PORT"))
    runtime = {"trainer": "GeneralTrainer", "executor_mode": "train", "threads": "2"}
    runtime |= {"platform": "LINUX", "engine": "local_cluster", "strategy": "geo"}
    expected = {"mode": "fit", "workspace": "job", "fleet_mode": "PS", "log_dir": "logs"}
    expected |= {"server_num": "2", "worker_num": "3", "CPU_NUM": "2", "CLUSTER_INSTANCE": "1"}
    expected |= {"PADDLE_TRAINERS_NUM": "3", "POD_IP": "127.0.0.1"}
    for env in trainers + servers:
        assert dotted(env) == runtime and expected.items() <= env.items()
        assert endpoints[0].endswith(f":{env['start_port']}") and "http_proxy" not in env
    assert dotted(table(job.out, "Runtime Envs")) == runtime
    logs = sorted(path.name for path in (box.path / "logs").iterdir() if path.is_file())
    assert logs == ["server.0", "server.1", "worker.0", "worker.1", "worker.2"]
    assert box.read("logs/worker.0") == "I am TRAINER 0\n" and "I am TRAINER 0" in job.out

    config = records(box)[0]["config"]
    assert (config["version"], config["engine"], config["splits_data"]) == (
        1,
        "local_cluster",
        True,
    )
    (phase,) = config["phases"]
    assert (phase["name"], phase["thread_num"], phase["model"]) == ("phase12", 1, "job/net.py")
    assert (phase["dataset"]["data_path"], phase["dataset"]["padding"]) == ("job/data", 0)
    defaults = {"device": "cpu", "fleet_mode": "ps", "print_interval": 20, "worker_num": 3}
    assert defaults.items() <= config["runner"].items()
    assert config["values"]["phase.phase1.thread_num"] == 5


def test_modes_run_in_turn_and_nothing_leaks_between_them(box):
    make = runner("train", "make", command="mkdir job/data && touch job/data/a job/data/b")
    cluster = runner("local_cluster_train", worker_num=3)
    rest = [runner("infer", "score"), runner("train", "bad", command="exit 9")]
    line = write_config(box, make, cluster, *rest, runner("train", "never"), files=0)
    job = box.run(line, status=9, env={"https_proxy": "http://proxy.invalid"})
    assert "never and what follows it will not run" in job.err
    assert len(records(box)) == 2 and not records(box, "never")
    (score,) = records(box, "score")
    assert "https_proxy" in score["env"] and "https_proxy" not in records(box)[0]["env"]
    assert dotted(score["env"])["executor_mode"] == "infer" and not score["config"]["splits_data"]
    assert not {"worker_num", "log_dir", "CPU_NUM", "train.trainer.strategy"} & set(score["env"])
    assert box.read("logs/worker.0") and box.read("logs/score/worker.0")
    assert "choose one with --mode" in box.run(f"{line} --detach", status=2).err
    box.run(f"{line} --mode never")
    assert records(box, "never")


@pytest.mark.parametrize(
    ("last", "status", "words"),
    [
        (runner("train", "last", device="tpu"), 2, "runner[1].device: expected one of cpu, gpu"),
        (runner("cluster_train", "last"), 2, "needs -b BACKEND.yaml"),
        (runner("train", "last", command=None), 2, "PaddleRec's trainer is not on this machine"),
        (runner("train", "last", command="./absent"), 127, "runner[1].command: cannot run"),
    ],
)
def test_all_modes_are_checked_before_the_first_starts(box, last, status, words):
    line = write_config(box, runner("train"), last)
    assert words in box.run(line, status=status).err
    assert not records(box) and not (box.path / "logs").exists()


def test_an_interrupt_ends_the_remaining_modes_too(box):
    line = write_config(box, runner("train", command="python slow.py"), runner("train", "next"))
    box.script("signal.signal(15, lambda *_: sys.exit(0)); ready(); hang()", "slow.py")
    job = box.start(line)
    box.ready(1)
    job.send(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert not records(box, "next")


def test_commands_of_every_form_get_their_words_and_the_dotted_variables(box):
    space = "my $job's"
    forms = {
        "list": ["python3", "-u", "worker.py", "{workspace}/x", *AWKWARD],
        "plain": "worker.py {workspace}/x 'a {workspace}' \"b {workspace}\" 'c\\d'",
        "shell": 'python worker.py {workspace}/x "$mode" "${workspace}" | cat # it\'s',
        "flags": "python -B -X utf8 worker.py",
        "script": "./wrapper.sh",
        "sh": "sh wrapper.sh",
    }
    runners = [runner("train", name, command=command) for name, command in forms.items()]
    line = write_config(box, *runners, workspace=space)
    box.shell_script('"$PYTHON_EXEC" worker.py', "wrapper.sh")
    box.run(line, env={"PYTHON_EXEC": sys.executable, "PATH": "/usr/bin:/bin"})
    seen = {name: records(box, name)[0] for name in forms}
    assert seen["list"]["argv"][1:] == [f"{space}/x", *AWKWARD]
    assert seen["plain"]["argv"][1:] == [f"{space}/x", f"a {space}", f"b {space}", "c\\d"]
    assert "SHLVL" not in seen["plain"]["env"]
    assert seen["shell"]["argv"][1:] == [f"{space}/x", "shell", space]
    for one in seen.values():
        assert one["python"] == sys.executable and dotted(one["env"])["engine"] == "single"


def test_the_command_comes_before_start_cmd_and_that_before_paddlerecs_trainer(box):
    line = write_config(box, runner("cluster_train"), runner("cluster_train", "bare", command=None))
    package = install_paddlerec(box)
    write(box, "b.yaml", {"backend": "local", "start_cmd": "python worker.py from-backend"})
    box.run(f"{line} -b b.yaml")
    assert records(box)[0]["argv"] == ["worker.py"]
    assert records(box, "bare")[0]["argv"] == ["worker.py", "from-backend"]

    write_config(box, runner("cluster_train", "own", command=None))
    box.run(f"{line} --on local")
    (own,) = records(box, "own")
    assert own["argv"] == [str(package / "core" / "factory.py"), "config.yaml"]
    assert own["env"]["PACKAGE_BASE"] == str(package)

    # PaddleRec's own entry knows no --mode, and so serves only where that makes no difference.
    write(
        box, "b.yaml", {"backend": "local", "start_cmd": "python -m paddlerec.run -m config.yaml"}
    )
    write_config(
        box,
        runner("cluster_train", command=None),
        runner("cluster_train", "b", command=None),
        mode="fit",
    )
    for mode, module in [("fit", "paddlerec.run"), ("b", "paddlerec.core.factory")]:
        assert (
            job_file(box.run(f"{line} -b b.yaml --dry-run --mode {mode}").out)["operands"][2]
            == module
        )


def test_a_model_and_its_workspace_can_be_named_within_the_package(box):
    write_config(box, runner("train"))
    package = install_paddlerec(box)
    text = box.read("config.yaml").replace("workspace: job", "workspace: paddlerec.models.dnn")
    write(box, "site/paddlerec/models/dnn/config.yaml", text)
    box.run("submit -m paddlerec.models.dnn")
    (seen,) = records(box)
    assert seen["config"]["phases"][0]["model"] == f"{package}/models/dnn/net.py"
    assert seen["env"]["workspace"] == "paddlerec.models.dnn"
    assert (
        "install paddle-rec"
        in box.run("submit -m paddlerec.models.dnn", status=2, env={"PYTHONPATH": None}).err
    )


def test_collective_jobs_need_gpus_or_gloo(box):
    gloo = {"fleet_mode": "Collective", "collective_backend": "gloo"}
    line = write_config(
        box,
        runner("train", "gpus", device="GPU", selected_gpus="5, 7,4"),
        runner("train", "one", device="gpu", selected_gpus=1),
        runner("local_cluster_train", "here", worker_num=2, **gloo),
        runner("cluster_train", "there", **gloo),
        files=2,
    )
    write(box, "b.yaml", {"backend": "local", "servers": 1, "trainers": 3})
    box.run(f"{line} -b b.yaml", env={"CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    gpus = column(records(box, "gpus"), "env")
    assert column(gpus, "FLAGS_selected_gpus") == ["1", "3"]
    assert column(gpus, "PADDLE_CURRENT_ENDPOINTS") == gpus[0]["PADDLE_TRAINER_ENDPOINTS"].split(
        ","
    )
    assert (gpus[0]["PADDLEREC_GPU_NUMS"], gpus[0]["fleet_mode"]) == ("2", "COLLECTIVE")
    assert records(box, "one")[0]["env"]["FLAGS_selected_gpus"] == "1"
    for mode, size in [("here", 2), ("there", 3)]:
        workers = column(records(box, mode), "env")
        assert column(workers, "WORLD_SIZE") == [str(size)] * size
        assert workers[0]["PADDLE_DISTRI_BACKEND"] == "gloo"
    assert not list(box.path.glob("record.*.PSERVER.*"))


def test_a_dead_server_fails_the_job(box):
    line = write_config(box, runner("local_cluster_train", command="python dying.py"))
    box.script('sys.exit(6) if os.environ["TRAINING_ROLE"] == "PSERVER" else hang()', "dying.py")
    assert "logs/server.0" in box.run(line, status=6).report


def test_the_worker_role_trains_in_the_platforms_own_process(box):
    line = write_config(box, runner("cluster_train", "first"), runner("cluster_train"))
    platform = {
        "PADDLE_PADDLEREC_ROLE": "WORKER",
        "TRAINING_ROLE": "TRAINER",
        "PADDLE_TRAINER_ID": "3",
    }
    job = box.run(line, env=platform | {"PADDLEREC_CLUSTER_TYPE": "K8S", "CPU_NUM": "9"})
    assert (box.path / f"record.fit.TRAINER.3.{job.pid}").exists() and not (
        box.path / "logs"
    ).exists()
    for (seen,) in (records(box, "first"), records(box)):
        assert seen["env"]["engine_role"] == "WORKER" and dotted(seen["env"])["threads"] == "9"
        assert seen["config"]["splits_data"]

    write_config(box, runner("cluster_train", "cards", device="gpu", fleet_mode="collective"))
    box.run(
        line,
        env={
            "PADDLE_PADDLEREC_ROLE": "WORKER",
            "TRAINER_GPU_CARD_COUNT": "2",
            "CUDA_VISIBLE_DEVICES": "0,1,2",
        },
    )
    cards = records(box, "cards", "NONE")
    assert [dotted(one["env"])["threads"] for one in cards] == ["5", "5"]
    assert not cards[0]["config"]["splits_data"] and box.read("logs/workerlog.1")

    write_config(box, runner("cluster_train", command=[LONGBOAT, *line.split()]))
    assert "would never end" in box.run(line, env=platform, status=2).err


def test_a_start_cmd_can_be_the_worker_role(box):
    line = write_config(box, runner("train", "other"), runner("cluster_train", command=None))
    install_paddlerec(box)
    write(
        box, "b.yaml", {"backend": "local", "trainers": 2, "start_cmd": [LONGBOAT, *line.split()]}
    )
    box.run(f"{line} -b b.yaml --mode fit")
    assert (len(records(box)), len(records(box, role="PSERVER")), records(box, "other")) == (
        2,
        1,
        [],
    )


def test_what_is_missing_is_a_warning_only_in_a_dry_run(box):
    line = write_config(box, runner("local_cluster_train", command=None), files=0)
    (box.path / "job/net.py").unlink()
    before = set(box.path.rglob("*"))
    warnings = box.run(f"{line} --dry-run").err
    for words in ("the model job/net.py", "the data directory job/data", "PaddleRec's trainer"):
        assert any("warning: config.yaml:" in one and words in one for one in warnings.splitlines())
    assert "phase[0].model: cannot read" in box.run(line, status=2).err
    assert set(box.path.rglob("*")) == before and not box.state.exists()

    write_config(box, runner("local_cluster_train"), files=0)
    write(box, "job/data/.keep", "")
    assert "job/data has no data files" in box.run(line, status=2).err
    assert "runs on this machine" in box.run(f"{line} --on slurm --dry-run").err


def test_data_that_the_trainers_could_not_list_is_refused_before_they_start(box):
    line = write_config(box, runner("local_cluster_train"))
    (box.path / "job/data/gone").symlink_to("absent")
    assert "data_path: cannot read job/data/gone: it is a link" in box.run(line, status=2).err
    assert box.run(f"{line} --dry-run").err.count("job/data/gone") == 1


def test_a_job_for_a_cluster_warns_of_missing_files_before_it_is_queued(box):
    line = write_config(box, runner("cluster_train", command="python absent.py"), files=0)
    nowhere = {"PATH": box.tmp, "PYTHON_EXEC": sys.executable}
    job = box.start(f"{line} --on slurm", env=nowhere)
    assert job.process.wait() != 0 and "sbatch" in job.err
    assert "the data directory job/data" in job.err and "absent.py" in job.err

    write_config(box, runner("cluster_train", command=None))
    (box.path / "job/net.py").unlink()
    assert "cannot read the model" in box.run(f"{line} --on slurm", env=nowhere, status=2).err


def test_a_dry_run_shows_the_configuration_that_the_job_would_get(box):
    values = {"sizes": [8, "a"], "hub_token": "hunter2", "num_passes": 3, "vocab": "{workspace}/v"}
    line = write_config(box, runner("train"), runner("infer", "other"), hyper_parameters=values)
    shown = table(box.run(f"{line} --mode fit --dry-run").out, "paddlerec Global Envs")
    assert [shown[f"hyper_parameters.{key}"] for key in values] == ["[8, 'a']", "***", "3", "job/v"]
    assert shown["runner.fit.class"] == "train" and "runner.other.class" not in shown


def test_a_job_that_was_sent_to_a_cluster_does_not_train_here(box):
    line = write_config(box, runner("train"), runner("Cluster_Train", "big"), mode="fit")
    write(box, "b.yaml", {"backend": "slurm"})
    write(box, "old.yaml", {"engine": {"backend": "slurm"}})
    for flags in ("-b b.yaml", "-b old.yaml", "--on kubernetes", "--hosts a.invalid", "--image a"):
        assert "choose one with --mode big" in box.run(f"{line} {flags}", status=2).err
    assert not records(box)
    assert "runs on this machine" in box.run(f"{line} -b b.yaml --mode fit").err
    assert "runs on this machine" not in box.run(f"{line} --on local").err


def test_keys_that_have_no_effect_get_a_warning(box):
    typo = runner("train", workers_num=2, device="gpu", save_step_path="x")
    line = write_config(box, typo, runner("cluster_train", "big", server_num=2))
    err = box.run(f"{line} --on local --dry-run").err
    assert err.count("did you mean") == 1 and "did you mean 'worker_num'?" in err
    assert "fit asks for a GPU" in err and "server_num counts only in a local cluster" in err


def test_a_detached_job_prints_only_its_id(box):
    line = write_config(box, runner("cluster_train"))
    job = box.run(f"{line} --on local --detach")
    assert job.out.startswith("fit-") and job.out.count("\n") == 1 and "Submit Envs" in job.err
    assert "I am TRAINER 0" in box.run("logs --follow", job.out.strip()).out
    box.await_silence()


def test_the_dialect_alone(box):
    box.run("run --compat paddlerec --nproc_per_node 2 python", box.script(DUMP))
    assert column(column(box.seen(), "env"), "TRAINING_ROLE") == ["TRAINER"] * 2
    assert sorted(path.name for path in box.path.glob("logs/w*")) == ["worker.0", "worker.1"]
    assert "--trainer_num" in box.refused("run --compat paddlerec --worker_num 2")
