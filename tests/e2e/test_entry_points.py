"""LONGBOAT_OPTIONS, links to the program, and the arguments that differ by rank or by attempt."""

import sys
from pathlib import Path

import pytest
from harness import DUMP, LONGBOAT, column
from standbys import Attempts, write_script

COMMANDS = ["run", "torchrun", "deepspeed --num_gpus 1", "exec torchrun"]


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
        "--startup-timeout 5",
    ]:
        message = box.refused(command, env={"LONGBOAT_OPTIONS": text})
        assert "LONGBOAT_OPTIONS" in message and "s3cret" not in message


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
