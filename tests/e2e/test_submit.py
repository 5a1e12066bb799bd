"""`longboat submit -- LINE`: the keys that all back ends share, and the local one."""

import json
import os
import shutil
import signal

import pytest
from harness import DUMP, FOREVER, LONGBOAT, ROOT, children_of, column, state_of, wait_until
from interrupts import interrupt_as_timeout_does
from watching import TALKER, await_status, status

AWKWARD = ["a b", "it's", '"q"', "$HOME $(id) `id`", "two\nlines\n", "", "训练 é", "--", "\\", "%j"]


def backend(box, **keys):
    text = json.dumps({"backend": "local", **keys}, ensure_ascii=False, indent=1)
    (box.path / "backend.yaml").write_text(text)
    return "submit -b backend.yaml"


def records(box):
    return list((box.state / "submitted").glob("*"))


@pytest.mark.parametrize("setup", [None, "export FROM_SETUP=$(echo 1)\ncd ."])
def test_text_arrives_unchanged(box, setup):
    env = {f"V{i}": text for i, text in enumerate(AWKWARD)} | {"with.dots": "x"}
    line = backend(box, env=env, setup=setup)
    box.run(f"{line} -- torchrun", box.script(DUMP), *AWKWARD)
    (seen,) = box.seen()
    assert seen["argv"][1:] == AWKWARD
    assert env.items() <= seen["env"].items()
    assert seen["env"].get("FROM_SETUP") == (setup and "1")
    (record,) = records(box)
    token = seen["env"]["LONGBOAT_TOKEN"].encode()
    assert record.stat().st_mode & 0o777 == 0o700
    assert not any(token in path.read_bytes() for path in box.state.rglob("*") if path.is_file())


def test_a_line_for_several_nodes_runs_here_with_as_many_workers(box):
    line = "submit --on local -- longboat torchrun --nnodes 2 --nproc-per-node 2 --node-rank 1"
    workers = box.variables(f"{line} --master-addr far.invalid", env={"PET_NNODES": "9"})
    assert column(workers, "WORLD_SIZE") == ["4"] * 4

    box.script("tell(f\"{os.environ['TRAINING_ROLE']}.{os.getpid()}\")")
    box.run(f"{backend(box, servers=2, trainers=3)} -- run --server_num 1 worker.py")
    assert [len(list(box.path.glob(f"{role}.*"))) for role in ("PSERVER", "TRAINER")] == [2, 3]


def test_the_line_overrides_the_files_launcher_options_and_its_status_is_ours(box):
    line = backend(box, launcher="--max-restarts 1 --restart-backoff 0", directory="sub")
    (box.path / "sub").mkdir()
    box.script("print('try', os.path.basename(os.getcwd())); sys.exit(7)", "sub/w.py")
    assert box.run(f"{line} -- torchrun w.py", status=7).out == "try sub\n" * 2
    assert box.run(f"{line} -- torchrun --max-restarts 0 w.py", status=7).out == "try sub\n"


@pytest.mark.parametrize(
    ("keys", "line", "words"),
    [
        ({"env": {"PATH": "/x"}}, "run", "backend.yaml:4: env.PATH: a backend file cannot set"),
        ({"env": {"LD_PRELOAD": "x"}}, "run", "cannot set LD_PRELOAD"),
        ({"env": {"A": [1]}}, "run", "env.A: expected text"),
        ({"backend": "k8s"}, "run", "write kubernetes"),
        ({"nodes": "3:2"}, "run", "backend.yaml:3: nodes: expected a number"),
        ({"servers": 0}, "run", "servers: expected a whole number from 1"),
        ({"servers": 1}, "torchrun", "need a line of 'longboat run'"),
        ({"launcher": "--nope"}, "run", "launcher options: "),
        ({"launcher": "a 'b"}, "run", "a quote is not closed"),
        ({}, "python", "not 'python'; try 'longboat submit ... -- run worker.py'"),
        ({}, "run --dry-run", "goes before"),
        ({}, "run --log_dir \udcff", "is not UTF-8"),
    ],
)
def test_what_is_wrong_is_refused_and_leaves_nothing(box, keys, line, words):
    assert words in box.refused(f"{backend(box, **keys)} -- {line}")
    assert records(box) == []


def test_a_failed_setup_is_named(box):
    job = box.run(f"{backend(box, setup='false; touch on')} -- run", box.script(DUMP), status=125)
    assert "setup ended with status 1" in job.err
    assert not (box.path / "on").exists()


def test_a_detached_job_that_is_stopped_in_its_setup_leaves_no_process(box):
    line = backend(box, setup=f"sh -c 'touch began; exec sleep {FOREVER}'")
    name = box.run(f"{line} --detach -- run", box.script("")).out.strip()
    wait_until((box.path / "began").exists)
    assert "setup may be running" in box.run("status", name).out
    box.run("stop", name)
    box.await_silence()
    assert status(box, name)["status"] == 143


def test_a_setup_is_on_no_command_line(box):
    line = backend(box, setup="export KEY=hunter2; cat /proc/$$/cmdline >arguments")
    box.run(f"{line} -- run", box.script(DUMP))
    env = box.seen()[0]["env"]
    assert [name for name in env if "hunter2" in env[name]] == ["KEY"]
    assert "worker.py" in box.read("arguments") and "hunter2" not in box.read("arguments")


@pytest.mark.parametrize(
    ("setup", "python", "chosen"),
    [
        ("set -u; export VIRTUAL_ENV=$PWD/new", None, "new"),
        ("export CONDA_PREFIX=$PWD/new", None, "new"),
        ("export CONDA_PREFIX=$PWD/new", "./old/bin/python", "old"),
        ("PATH=$PWD/new/bin:$PATH", None, "own"),
    ],
)
def test_an_environment_that_the_setup_activates_runs_the_workers(box, setup, python, chosen):
    for name in "own", "old", "new":
        (box.path / name / "bin").mkdir(parents=True)
        box.shell_script(f"echo {name}", f"{name}/bin/python")
    env = {"LONGBOAT_CALLING_PYTHON": "own/bin/python", "VIRTUAL_ENV": box.path / "old"}
    line = backend(box, setup=setup, python=python)
    assert box.run(f"{line} -- torchrun", box.script(""), env=env).out == f"{chosen}\n"


def test_a_script_that_no_node_would_have_is_refused_before_any_queue(box):
    line = "submit --on slurm --hosts a"
    refused = box.run(f"{line} -- run tarin.py", status=2).err
    assert "there is no script 'tarin.py' here" in refused
    assert "--hosts has no effect here; it is for --on ssh" in refused
    assert "no script" in box.run(f"{line} --dry-run -- run tarin.py").err
    for words in "torchrun -m tarin.py", "run /opt/tarin.py":
        assert "no script" not in box.run(f"{line} --dry-run -- {words}").err
    (box.tmp / "tarin.py").touch()
    for keys in {"directory": "/opt"}, {"files": str(box.tmp / "tarin.py")}:
        line = f"{backend(box, backend='ssh', **keys)} --hosts a --dry-run -- run ./tarin.py"
        assert "no script" not in box.run(line).err


def test_what_is_in_the_wrong_place_is_pointed_out(box):
    line = backend(box, backend="kubernetes", time=5, kubernetes={"image": "i", "servers": {}})
    warnings = box.run(f"{line} --dry-run -- run", box.script("")).err
    assert "backend.yaml:3: time has no effect at the top; indent it under 'slurm:'" in warnings
    assert "kubernetes.servers has no effect" in warnings
    warnings = box.run(f"{backend(box, max_restarts=3)} --dry-run -- run worker.py").err
    assert "write 'launcher: --max_restarts ...'" in warnings
    assert "kind: Job" in box.run("submit --image i --dry-run -- run worker.py").out
    assert "give config.yaml after -m" in box.run("submit config.yaml", status=2).err


def test_a_dry_run_masks_secrets_and_starts_nothing(box):
    line = backend(box, env={"HF_TOKEN": "hunter2", "PLAIN": "on"}, node=2)
    job = box.run(f"{line} --dry-run -- torchrun --nproc-per-node 2 absent.py", "a b")
    assert "node 0: longboat torchrun --nproc-per-node=2 absent.py 'a b'\n" in job.out
    assert "PLAIN=on" in job.out and "HF_TOKEN=***" in job.out and "hunter2" not in job.out
    assert "did you mean 'nodes'?" in job.err
    assert not box.state.exists()


def test_a_dry_run_masks_secrets_that_a_setup_sets(box):
    line = backend(box, setup='export MODE=fast HF_TOKEN="hunter two"\nmodule load cuda')
    job = box.run(f"{line} --dry-run -- torchrun absent.py")
    assert r'"export MODE=fast HF_TOKEN=***\nmodule load cuda"' in job.out
    assert 'two"' not in job.out


@pytest.mark.parametrize(
    ("setup", "shown"),
    [
        ("git clone https://me:hunter(2)@git.example/x", "git clone ***"),
        ("git clone https://me:hunter2@git.example/x?a=b", "git clone ***"),
        ("pip install --index-url=https://me:hunter2@a.example", "pip install --index-url=***"),
        ("cd .;export A=1;WANDB_API_KEY=hunter2", "cd .;export A=1;WANDB_API_KEY=***"),
        ("cd . && (git clone https://git.example/x)", "cd . && (git clone https://git.example/x)"),
    ],
)
def test_a_dry_run_finds_secrets_in_urls_and_between_commands(box, setup, shown):
    job = box.run(f"{backend(box, setup=setup)} --dry-run -- torchrun absent.py")
    assert f'"{shown}"' in job.out and "hunter" not in job.out


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_submit_ends_the_job(box, number):
    job = box.start("submit --on local -- run", box.script("ready(); hang()"))
    box.ready(1)
    job.send(number)
    job.finish(-number if number == signal.SIGKILL else 128 + number)
    box.await_silence()
    (record,) = records(box)
    assert status(box, record.name)["status"] == 128 + number
    assert not (record / "token").exists()


SAVER = """
    signal.signal(signal.SIGINT, lambda *_: tell("interrupted"))
    signal.signal(signal.SIGUSR1, lambda *_: tell("alive"))
    ready()
    hang()
"""


def interrupt_the_group_while_submit_is_slow(box, job):
    job.send(signal.SIGSTOP)
    os.killpg(job.pid, signal.SIGINT)
    box.told("interrupted")
    job.send(signal.SIGCONT)


@pytest.mark.parametrize(
    "interrupt",
    [
        pytest.param(lambda _, job: job.send(signal.SIGINT), id="process"),
        pytest.param(interrupt_the_group_while_submit_is_slow, id="group"),
        pytest.param(lambda _, job: interrupt_as_timeout_does(job), id="both"),
    ],
)
def test_one_interrupt_counts_once_and_a_second_kills(box, interrupt):
    job = box.start(f"submit --on local -- run --shutdown-timeout {FOREVER}", box.script(SAVER))
    (worker,) = box.ready(1)
    interrupt(box, job)
    box.told("interrupted")
    job.send(signal.SIGUSR1)  # it is passed on after any SIGINT
    wait_until(lambda: (box.path / "alive").exists() or not state_of(worker))
    assert state_of(worker)
    job.send(signal.SIGINT)
    job.finish(130)


def test_a_job_under_timeout_has_its_grace_time(box):
    line = f"{FOREVER} {LONGBOAT} submit --on local -- run --shutdown-timeout {FOREVER}"
    script = box.script(SAVER.replace("hang()", 'wait_for("alive"); tell("saved")'))
    job = box.start(line, script, program=["timeout", "--signal=INT", "--preserve-status"])
    box.ready(1)
    (submit,) = children_of(job.pid)
    job.send(signal.SIGALRM)  # its time is up
    box.told("interrupted")
    os.kill(submit, signal.SIGUSR1)
    job.finish(130)
    assert (box.path / "saved").exists()


def files_that_travel(box, files, back_end="ssh"):
    line = backend(
        box, backend=back_end, files=files, ssh={"hosts": "a"}, kubernetes={"image": "i"}
    )
    job = box.run(f"{line} --dry-run -- run", box.script(""))
    names = job.out.partition("for each node's working directory\n")[2].partition("\n\n")[0]
    return set(names.splitlines()) - {"backend.yaml", "worker.py"}, job.err


@pytest.mark.parametrize("back_end", ["ssh", "kubernetes"])
def test_hidden_files_travel_only_by_name(box, back_end):
    for name in ".env", ".aws/key", ".git/HEAD", "src/a.py", "src/.netrc", ".conf/a", ".conf/.b":
        (box.path / name).parent.mkdir(exist_ok=True)
        (box.path / name).touch()
    notice = "longboat: hidden files do not travel with the job unless 'files' names them: {}\n"
    assert files_that_travel(box, ". src", back_end) == (
        {"src/a.py"},
        notice.format(".aws, .conf, .env, src/.netrc"),
    )
    assert files_that_travel(box, ". .env .conf src/.n*", back_end) == (
        {"src/a.py", ".env", ".conf/a", "src/.netrc"},
        notice.format(".aws, .conf/.b"),
    )


def test_a_pattern_for_hidden_files_does_not_match_the_dirs_above(box):
    (box.path / "src").mkdir()
    for name in "src/.flags", "src/other", "outside":
        (box.path / name).touch()
    assert files_that_travel(box, "src/.*") == ({"src/.flags"}, "")


@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_a_backend_file_may_have_any_line_ends(box, end):
    lines = ["backend: local # here", "setup: |", "  A=1", "  export B=$A", "env:", "  C: x", ""]
    (box.path / "backend.yaml").write_bytes(end.join(lines).encode())
    (seen,) = box.variables("submit -b backend.yaml -- run")
    assert (seen["B"], seen["C"]) == ("1", "x")


def test_detached_jobs_are_reached_by_their_ids(box):
    line = f"{backend(box, job_name='My CTR_2!')} --detach -- run --nproc_per_node 2"
    first, second = (box.run(line, box.script(TALKER)).out.strip() for _ in range(2))
    assert first.startswith("my-ctr-2-") and first != second
    wait_until(lambda: len(list(box.path.glob("run.0.*"))) == 4)
    seen = await_status(box, first, lambda seen: seen["state"] == "running")
    assert (seen["rank_count"], seen["submission"]["id"]) == (2, first)
    assert [job["id"] for job in status(box)["submissions"]] == [first, second]
    wait_until(lambda: box.run("logs --rank 1", first).out == "hello 0.1\n")
    assert "worker.py" in box.run("stacks", first).out

    box.run("stop", first)
    assert status(box, first)["status"] == 143
    assert "has ended with status 143" in box.run("stop", first, status=2).err
    box.run("restart", second)
    follower = box.start("logs -f", second)
    wait_until(lambda: "hello 1.1" in follower.out)
    box.touch("finish")
    assert "[rank 1] bye 1.1" in follower.finish().out
    assert "succeeded" in box.run("status --watch --interval 0", second).out
    assert "<html" in box.run("report -o -", second).out
    box.await_silence()
    assert status(box)["submissions"] == []


def test_watching_a_job_outlasts_an_upgrade_of_the_program(box):
    name = box.run("submit --on local -d -- run", box.script(TALKER)).out.strip()
    await_status(box, name, lambda seen: seen["state"] == "running")
    program = shutil.copy(LONGBOAT, box.path / "installed")
    watcher = box.start("status --watch --interval 0.01 --json", name, program=[program])
    wait_until(lambda: "\n" in watcher.out)
    os.replace(shutil.copy(LONGBOAT, box.path / "upgraded"), program)
    shown = watcher.out.count("\n")
    wait_until(lambda: watcher.out.count("\n") >= shown + 2)
    assert json.loads(watcher.out.splitlines()[shown + 1])["state"] == "running"
    box.touch("finish")
    watcher.finish()


def test_a_detached_job_keeps_output_that_has_no_log_and_can_be_killed(box):
    script = box.script(
        "signal.signal(signal.SIGTERM, signal.SIG_IGN); print('kept', flush=True); ready(); hang()"
    )
    line = f"submit --on local -d -- torchrun --shutdown-timeout {FOREVER}"
    name = box.run(line, script).out.strip()
    box.ready(1)
    box.run("stop --timeout 0.1", name, status=124)
    box.run("stop --now", name)
    box.await_silence()
    assert "kept\n" in box.run("logs", name).out


def test_a_console_is_shown_whole_whatever_its_size_and_bytes(box):
    directory = box.state / "submitted" / "ctr-qwhzkmta"
    shutil.copytree(ROOT / "tests/fixtures/submitted-v1", directory)
    with (directory / "output").open("wb") as output:
        output.seek(1 << 26)
        output.write(b"the end")
    shell = ("sh", "-c", f'"$0" logs {directory.name} | tail -c 7', LONGBOAT)
    assert box.run("", program=shell).out == "the end"


def test_a_detached_line_that_cannot_start_is_no_job(box):
    job = box.run("submit --on local -d -- run absent.py", status=2)
    assert job.out == "" and "cannot read the script" in job.err
    assert records(box) == []


def test_a_record_of_version_1_is_read_and_a_newer_one_refused(box):
    directory = box.state / "submitted" / "ctr-qwhzkmta"
    shutil.copytree(ROOT / "tests/fixtures/submitted-v1", directory)
    seen = status(box, directory.name)
    assert (seen["state"], seen["status"], seen["script"]) == ("ended", 3, "train.py")
    box.run("run", box.script(DUMP))
    assert seen.keys() == status(box, "log").keys()
    (directory / "receipt.json").write_text('{"version": 2}')
    assert "needs a newer Longboat" in box.run("status", directory.name, status=2).err


def test_nodes_of_one_submission_form_a_job(box, port):
    """What a back end does, by hand."""
    job_dir = box.path / "job_dir"
    job_dir.mkdir()
    job = json.loads((ROOT / "tests/fixtures/submitted-v1/job.json").read_text())
    job |= {"command": "torchrun", "options": [], "operands": [box.script(DUMP)]}
    (job_dir / "job.json").write_text(json.dumps(job | {"servers": 0, "workers": 2}))
    (job_dir / "token").write_text(os.urandom(8).hex())
    line = f"node job_dir --master 127.0.0.1:{port} --index"
    for node in [box.start(line, index) for index in (1, 0)]:
        node.finish()
    assert [seen["env"]["GROUP_RANK"] for seen in box.seen()] == ["0", "0", "1", "1"]
    assert status(box, job["id"])["node_count"] == 2
