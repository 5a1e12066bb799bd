"""Commands, option parsing, --help, the man page, completion and --dry-run."""

import os
import re
import subprocess
import sys

import pytest
from harness import DUMP, LONGBOAT

DIALECTS = ["run", "run --backend gloo", "run --compat 1.2 --gpus 1", "torchrun"]
JOB_COMMANDS = ["status", "logs", "stacks", "stop", "restart", "report"]


@pytest.mark.parametrize("command", ["run", "torchrun", *JOB_COMMANDS, "completion", "man"])
def test_every_command_has_help(box, command):
    assert command in box.run("--help").out
    text = box.run(command, "--help").out
    assert text.startswith(f"usage: longboat {command} ")
    assert text == box.run("help", command).out == box.run(command, "-h").out


def test_no_command_or_no_script_is_bad_usage(box):
    assert "usage:" in box.run("", status=2).err
    assert "needs a script" in box.run("run --nproc_per_node 2", status=2).err


@pytest.mark.parametrize(
    ("line", "suggestion"),
    [
        ("run --nproc_per_nod3 2", "--nproc_per_node"),
        ("run --nprocs 2", "--nproc_per_node"),
        ("run --logdir=x", "--log_dir"),
        ("run --master 127.0.0.1:1 --devcies 0", "--devices"),
        ("run -gpus 0", "--gpus"),
        ("torchrun --standalon3", "--standalone"),
        ("torchrun -tee 3", "--tee"),
        ("torchrun --NNODES 1", "--nnodes"),
        ("trochrun", "longboat torchrun"),
    ],
)
def test_a_mistyped_word_gets_a_suggestion(box, line, suggestion):
    assert re.search(f"did you mean '?{suggestion}'?\\?", box.refused(line))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("run --log x", "ambiguous"),
        ("run --nproc_per_node 0", "--nproc_per_node"),
        ("run --nproc_per_node two", "'two'"),
        ("run --nproc_per_node --log_dir x", "needs a value"),
        ("run --log_overwrite maybe", "true or false"),
        ("run --log_level loud", "--log_level"),
        ("run --log_dir=", "--log_dir"),
        ("run --nnodes 2:1", "--nnodes"),
        ("run --shutdown-timeout -1", "--shutdown-timeout"),
        ("run --shutdown-timeout nan", "--shutdown-timeout"),
        ("run --rejoin-timeout 0", "--rejoin-timeout"),
        ("run --fatal-exit-codes 256", "--fatal-exit-codes"),
        ("run --stdin-rank 1", "--stdin-rank"),
        ("run --show-ranks 0-1", "--show-ranks"),
        ("torchrun --standalone=1", "takes no value"),
        ("torchrun -r 4", "--redirects"),
        ("torchrun --tee 0:1,x", "--tee"),
        ("torchrun --no-python -m", "--no-python"),
        ("torchrun --nproc-per-node 99999", "--nproc-per-node"),
        ("torchrun --rdzv-conf timeout", "--rdzv-conf"),
        ("torchrun --signals-to-handle SIGKILL", "SIGKILL"),
        ("torchrun --master-port 1234 --node-rank 1", "--node-rank"),
        ("torchrun --logs-specs mine", "--logs-specs"),
    ],
)
def test_bad_values_are_refused_before_anything_starts(box, line, named):
    assert named in box.refused(line)


@pytest.mark.parametrize(
    "flag",
    [
        "--auto_tuner_json",
        "--auto_parallel_config",
        "--enable_auto_mapping",
        "--cluster_topo_path",
        "--rank_mapping_path",
        "--cluster_node_ips",
    ],
)
def test_unsupported_flags_are_refused_by_name(box, flag):
    assert f"{flag} is not supported" in box.refused(f"run {flag} x")


def test_unsupported_variables_and_scripts_are_refused_by_name(box):
    variable = "PADDLE_AUTO_PARALLEL_CONFIG"
    assert f"{variable} is not supported" in box.refused("run", env={variable: "x.json"})
    assert "IPU" in box.refused("run", "ipu", "train.py")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_arguments_reach_the_script_untouched(box, dialect):
    words = [
        "--",
        "--log",
        "--help",
        "-m",
        "--nproc_per_node=9",
        "",
        "a b",
        "${rank}$$",
        "数",
    ]
    words.append(os.fsdecode(b"\xff\n"))
    box.run(dialect, box.script(DUMP), *words)
    assert [worker["argv"] for worker in box.seen()] == [["worker.py", *words]]


def test_longboats_own_options_do_not_spoil_abbreviations(box):
    assert len(box.variables("run --nproc 2 --d= --st 1 --ra -1")) == 2
    assert len(box.variables("torchrun --nproc 2 --sh 5 --stand")) == 2


def test_what_cannot_run_is_refused_with_the_shells_status(box):
    assert "absent.py" in box.refused("run", "absent.py")
    assert "not on PATH" in box.refused("run", "absent", status=127)
    assert "--python" in box.refused("run --python absent", status=127)
    box.touch("data")
    assert "chmod" in box.refused("torchrun --no-python", "./data", status=126)


def test_a_failed_exec_is_no_crash_and_is_not_retried(box):
    script = box.shell_script("true")
    (box.path / script).write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    assert "CRLF" in box.run("run --max_restart 5", script, status=127).err
    assert box.events("attempt_failed") == []
    (box.path / script).write_text("true\n")
    box.run("run echo kept")
    assert "#! line" in box.run("run --log_overwrite 1", script, status=126).err
    assert box.read("log/workerlog.0") == "kept\n"


def test_python_is_found_in_order(box):
    for name in ("flag", "variable", "python3"):
        box.shell_script(f"echo {name}", name)
    env = {"PYTHON_EXEC": "./variable", "PATH": box.path}
    script = box.script("")
    assert box.run("run --python ./flag", script, env=env).out == "flag\n"
    assert box.run("run", script, env=env).out == "variable\n"
    assert box.run("run", script, env={"PATH": box.path}).out == "python3\n"


@pytest.mark.parametrize("dialect", ["run", "run --backend gloo", "torchrun --log-dir log"])
def test_a_dry_run_prints_commands_that_give_what_a_real_run_does(box, dialect):
    line, words = f"{dialect} --nproc_per_node 2", [box.script(DUMP), "it's", "a $b"]
    printed = box.run(f"{line} --dry-run", *words).out
    assert [path.name for path in box.path.iterdir()] == ["worker.py"]
    box.run("-c", printed, program=["sh"])
    by_shell = box.seen()
    box.run(line, *words)
    for shown, real in zip(by_shell, box.seen()):
        assert shown["argv"] == real["argv"]
        assert set(shown["env"]) - {"PWD", "_", "SHLVL"} == set(real["env"]) - {"LONGBOAT_RUN_ID"}
        assert shown["env"]["RANK"] == real["env"]["RANK"]
    assert len(by_shell) == 2


def flags_in_help(box, command):
    return set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", box.run(command, "--help").out, re.M))


def test_the_man_page_has_every_option(box):
    page = subprocess.run(
        ["groff", "-man", "-Tascii", "-P-cbou", "-ww"],
        input=box.run("man").out,
        text=True,
        capture_output=True,
        check=True,
    )
    assert page.stderr == ""
    flags = set().union(*(flags_in_help(box, name) for name in ["run", "torchrun", *JOB_COMMANDS]))
    assert len(flags) > 50
    assert flags <= set(re.findall(r"--[\w-]+", page.stdout))


def bash_offers(box, *words):
    call = 'COMP_WORDS=(longboat "$@"); COMP_CWORD=$#; _longboat; echo "${COMPREPLY[@]}"'
    script = f"source <({LONGBOAT} completion bash); {call}"
    return box.run("-c", script, "bash", *words, program=["bash"]).out.split()


def test_bash_completion(box):
    assert bash_offers(box, "t") == ["torchrun"]
    assert bash_offers(box, "completion", "") == ["bash", "zsh", "fish"]
    assert flags_in_help(box, "run") <= set(bash_offers(box, "run", "--"))
    assert bash_offers(box, "torchrun", "-r", "0", ":", "1", "--standa") == ["--standalone"]
    assert bash_offers(box, "torchrun", "--numa_binding", "s") == ["socket"]
    assert bash_offers(box, "run", "--compat", "=") == ["1.2", "legacy", "paddlerec"]
    assert bash_offers(box, "torchrun", "--nproc_") == ["--nproc-per-node"]
    assert bash_offers(box, "run", "train.py", "--") == []
    assert bash_offers(box, "logs", "log", "--fo") == ["--follow"]


def test_fish_completion(box):
    script = f"{LONGBOAT} completion fish | source; complete -C 'longboat torchrun --'"
    offered = box.run("-c", script, program=["fish", "--no-config"]).out
    assert flags_in_help(box, "torchrun") <= set(re.findall(r"^--[\w-]+", offered, re.M))


def test_zsh_completion(box):
    script = f"""
        zmodload zsh/zpty
        zpty shell zsh -f -i
        zpty -w shell 'autoload compinit; compinit -u -D; source <({LONGBOAT} completion zsh)'
        zpty -w shell $'longboat torchrun --numa-b\\tso\\t--dry\\t --python {sys.executable} x.py'
        zpty -r shell seen '*x.py*'
        print -r -- $seen
    """
    seen = box.run("-c", script, program=["zsh", "-f"], env={"TERM": "dumb"}).out
    assert "socket" in seen and "dry-run" in seen
    box.await_silence()  # zpty does not wait for its shell


@pytest.mark.parametrize(
    "command", ["run", "torchrun", "status", "stop", "restart", "coordinator", "serve"]
)
def test_every_duration_takes_units(box, command):
    text = box.run(f"{command} --help").out
    flags = re.findall(r"^  (--[\w-]+).* SECONDS$", text, re.M)
    assert flags and "90s, 10m, 2h" in text
    box.run(command, *(f"{flag}=1h30m" for flag in flags), "--help")
    assert (
        f"{flags[0]}: expected a number of seconds, or a time such as 90s"
        in box.run(f"{command} {flags[0]} 5x", status=2).err
    )


def test_the_durations_of_rdzv_conf_take_units(box, port):
    line = f"torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port}"
    box.run(
        f"{line} --rdzv-conf join_timeout=200ms,last_call_timeout=1m", box.script(""), status=124
    )
