"""LONGBOAT_OPTIONS, links to the program, and the arguments that differ by rank or by attempt."""

import json
import os
import sys
from pathlib import Path

import pytest
from harness import DUMP, FOREVER, LONGBOAT, column, read_each, wait_until
from nodes import REPORTER, Nodes, await_words
from standbys import Attempts, write_script

COMMANDS = ["run", "torchrun", "deepspeed --num_gpus 1", "exec torchrun"]
WITH_ARGUMENTS = f"os.environ['WORDS'] = ' '.join(sys.argv[1:])\n{REPORTER}"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_variable_gives_options_to_each_dialect_and_not_to_workers(box, command):
    options = {"LONGBOAT_OPTIONS": " --state-dir 'my state'\r\n--hang_timeout=2m --max-restarts 1"}
    box.run(command, box.script(f"{DUMP}\nsys.exit(not ATTEMPT)"), env=options)
    env = box.seen()[0]["env"]
    assert env["LONGBOAT_STATE_DIR"] == str(box.path / "my state")
    assert float(env["LONGBOAT_HANG_TIMEOUT"]) == 120 and "LONGBOAT_OPTIONS" not in env


@pytest.mark.parametrize(
    ("line", "env", "expected"),
    [
        ("torchrun --max-restarts 0", {}, "0"),
        ("torchrun", {"PET_MAX_RESTARTS": 2}, "2"),
        ("run", {"PADDLE_MAX_RESTART": 2}, "2"),
        ("exec torchrun --max-restarts 0", {}, "0"),
        ("exec --max-restarts 1 torchrun --max-restarts 0", {}, "1"),
    ],
)
def test_the_jobs_own_settings_win_over_the_variable(box, line, env, expected):
    (seen,) = box.variables(line, env={"LONGBOAT_OPTIONS": "--max-restarts 7", **env})
    assert seen["TORCHELASTIC_MAX_RESTARTS"] == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_errors_name_the_variable(box, command):
    for text in [
        "--stanby",
        "--hang-timeout soon",
        "--state-dir 'open",
        "--state-dir",
        "--health-check curl s3cret",
        "--help",
        "--master_port 1",
    ]:
        message = box.refused(command, env={"LONGBOAT_OPTIONS": text})
        assert "LONGBOAT_OPTIONS" in message and "s3cret" not in message


@pytest.mark.parametrize("command", ["exec torchrun", "submit -b backend.yaml -- torchrun"])
def test_the_variables_event_command_reaches_no_command_line_and_no_worker(box, command):
    secret = os.urandom(8).hex()
    backend = {"backend": "local", "setup": "export LONGBOAT_OPTIONS=--standby"}
    (box.path / "backend.yaml").write_text(json.dumps(backend))
    env = {"LONGBOAT_OPTIONS": f"--on-event \"echo '{secret}' > heard\""}
    job = box.start(command, box.script(f"{DUMP}\nready()\nwait_for('finish')"), env=env)
    box.ready(1)
    assert not any(secret.encode() in words for words in read_each("/proc", "cmdline").values())
    box.touch("finish")
    job.finish()
    assert box.read("heard").split() == [secret] and secret not in str(box.seen())


@pytest.mark.parametrize("command", [*COMMANDS, "submit --on local -- torchrun"])
def test_inherited_options_that_have_no_effect_are_passed_over(box, command):
    options = "--restart-window 1h --always-restart --server-start-timeout 5 --startup-timeout 5"
    options += " --on-event-timeout 5 --health-check-timeout 5 --max-restarts 3 --state-dir ~/kept"
    box.run(f"{command} --max-restarts 0", box.script(DUMP), env={"LONGBOAT_OPTIONS": options})
    assert box.seen()[0]["env"]["LONGBOAT_STATE_DIR"] == f"{box.env['HOME']}/kept"


@pytest.mark.parametrize("command", ["torchrun", "exec", "submit --on local -- torchrun"])
def test_a_line_turns_an_inherited_switch_off(box, command):
    line = f"{command} --rank-prefix=false {'torchrun' * (command == 'exec')}"
    job = box.run(line, box.script("print('hello')"), env={"LONGBOAT_OPTIONS": "--rank-prefix"})
    assert job.out == "hello\n"


def test_other_commands_and_a_blank_variable_are_unaffected(box):
    box.run("completion bash", env={"LONGBOAT_OPTIONS": "--nonsense"})
    box.run("torchrun --no-python true", env={"LONGBOAT_OPTIONS": " "})


@pytest.mark.parametrize(
    ("name", "flag", "variable"),
    [
        ("torchrun", "--nproc-per-node", "TORCHELASTIC_SIGNALS_TO_HANDLE"),
        ("fleetrun", "--nproc_per_node", "PADDLE_TRAINER_ID"),
        ("deepspeed", "--num_gpus", "CROSS_RANK"),
    ],
)
def test_a_link_is_its_dialect_with_the_python_of_its_environment(box, name, flag, variable):
    programs = box.path / "env" / "bin"
    programs.mkdir(parents=True)
    (programs.parent / "conda-meta").mkdir()
    (programs / "python").symlink_to(sys.executable)
    (programs / name).symlink_to(LONGBOAT)
    script = box.script(f"RANK = os.environ['RANK']\n{DUMP}")
    box.run(f"{flag} 2", script, program=[programs / name])
    assert [Path(python).parent for python in column(box.seen(), "python")] == [programs] * 2
    assert variable in box.seen()[1]["env"]


def test_a_link_named_accelerate_runs_the_module_and_not_itself(box):
    package = box.path / "accelerate" / "commands"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    box.script("tell('argv', sys.argv[1:]); sys.exit(3)", "accelerate/commands/accelerate_cli.py")
    (box.path / "bin").mkdir()
    link = box.path / "bin" / "accelerate"
    link.symlink_to(LONGBOAT)
    for line in "launch a.py", "config --default":
        box.run(line, program=[link], env={"PATH": f"{link.parent}:{box.env['PATH']}"}, status=3)
        assert box.told("argv") == line.split()


def test_only_a_word_with_the_placeholder_is_a_template(box):
    words = ["out${local_rank}", "$local_rank/$$", "$${local_rank}", "$local_ranks", "$$"]
    box.run("torchrun --nproc-per-node 2", box.script(DUMP), *words)
    assert box.seen()[1]["argv"][1:] == ["out1", "1/$", "${local_rank}", "$local_ranks", "$$"]


@pytest.mark.parametrize(("version", "flag"), [("1.13.1", "_"), ("2.0.0", "-")])
def test_launch_spells_its_flag_as_the_installed_torch_does(box, version, flag):
    (box.path / "lib" / "torch").mkdir(parents=True)
    (box.path / "lib" / "torch" / "version.py").write_text(f"__version__ = '{version}'\n")
    box.run("torch.distributed.launch", box.script(DUMP), "a", env={"PYTHONPATH": "lib"})
    assert box.seen()[0]["argv"][1:] == [f"--local{flag}rank=0", "a"]


def test_launch_needs_use_env_for_a_program(box):
    assert "--use-env" in box.refused("torch.distributed.launch --no-python", "true")


@pytest.mark.parametrize("standby", ["", "--standby"])
def test_restarts_add_their_arguments_once(box, standby):
    """An installed package may read them while a standby imports it."""
    site = box.path.parent / "site-packages"
    site.mkdir()
    (site / "flags.py").write_text("import sys\nWORDS = sys.argv[1:]\n")
    script = write_script(box, "import flags\nreport((sys.argv[1:], flags.WORDS))")
    line = f"torch.distributed.launch --nproc-per-node 2 --max-restarts 2 {standby} --restart-args"
    added = "--resume 'my ${local_rank}.pt'"
    job = Attempts(box, line, added, script, "a", workers=2, env={"PYTHONPATH": site})
    first = [[f"--local-rank={rank}", "a"] for rank in range(2)]
    assert job.reports() == [(words, words) for words in first]
    later = [[*words, "--resume", f"my {rank}.pt"] for rank, words in enumerate(first)]
    for _ in range(2):
        assert (job.again() if standby else job.kill()) == [(words, words) for words in later]
    assert job.finish() == []


def test_a_start_that_follows_no_workers_is_no_restart(box, port):
    """The first generation fails its health check."""
    box.shell_script("test $NODE != b", "check")
    line = f"run --master 127.0.0.1:{port} --nnodes 2 --node-timeout {FOREVER} --max_restart 1"
    nodes = Nodes(box, f"{line} --health-check ./check --restart-args=again", WITH_ARGUMENTS)
    nodes.join("a")
    await_words(nodes.start("b"), "set aside")
    nodes.start("c")
    assert column(nodes.generation(1, 2), "WORDS") == ["", ""]
    box.touch("fail.1.1")
    assert column(nodes.generation(2, 2), "WORDS") == ["again", "again"]
    nodes.finish()


def test_a_standby_with_another_local_rank_does_not_take_over(box, port):
    """DeepSpeed's local ranks depend on the sizes of the nodes before."""
    line = f"deepspeed --master_addr 127.0.0.1 --master_port {port} --nnodes 2:3 --standby"
    nodes = Nodes(box, f"{line} --node-timeout {FOREVER} --max-restarts 1", WITH_ARGUMENTS)
    for name, workers in zip("abc", (1, 1, 2)):
        job = nodes.start(name, f"--num_gpus {workers}")
        await_words(job, "nodes joined", "generation", "waits")
    nodes.generation(0, 4)
    wait_until(lambda: nodes.events("c", "standbys_ready"))
    nodes.kill("b")
    for worker in nodes.generation(1, 3):
        assert worker["WORDS"] == f"--local_rank={worker['LOCAL_RANK']}"
    nodes.finish()
