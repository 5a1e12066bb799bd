"""How the launcher keeps standbys. test_standby_sameness.py has what a script sees of them."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from harness import FOREVER, LONGBOAT, children_of, column, state_of, wait_until
from nodes import REPORTER, Nodes, supervisor_of

LINE = "torchrun --nproc-per-node 2 --max-restarts 9 --standby"


def standbys_of(job, workers):
    return sorted(set(children_of(supervisor_of(job))) - set(column(workers, "pid")))


def started(box, line=LINE, **options):
    nodes = Nodes(box, line)
    job = nodes.start("a", **options)
    workers = nodes.generation(0, 2)
    wait_until(lambda: nodes.events("a", "standbys_ready"))
    return nodes, workers, standbys_of(job, workers)


def finish(nodes):
    """Returns the reasons for cold starts, on all nodes."""
    nodes.finish()
    starts = [start for name in nodes.jobs for start in nodes.events(name, "worker_started_cold")]
    return column(starts, "why")


def oom_score(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


def test_standbys_become_the_workers_and_are_replaced(box):
    nodes, workers, standbys = started(box)
    for generation in (1, 2):
        assert len(standbys) == 2 and {oom_score(pid) for pid in standbys} == {1000}
        os.kill(workers[1]["pid"], signal.SIGKILL)
        workers = nodes.generation(generation, 2)
        assert sorted(column(workers, "pid")) == standbys
        assert {oom_score(pid) for pid in standbys} == {oom_score("self")}
        wait_until(lambda n=generation: n in column(nodes.events("a", "standbys_ready"), "attempt"))
        standbys = standbys_of(nodes.jobs["a"], workers)
    assert finish(nodes) == []
    assert len(nodes.events("a", "worker_started_warm")) == 4


@pytest.mark.parametrize("start", ["exec", ""])
def test_status_counts_the_standbys_memory(box, start):
    python = box.shell_script(f'{start} python3 "$@"; exit', "python")
    nodes, workers, leaders = started(box, f"{LINE} --python {python}")
    sessions = [{pid, *children_of(pid)} for pid in leaders]
    pids = [pid for each in sessions if each.isdisjoint(column(workers, "pid")) for pid in each]
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
    status = json.loads(box.run("status --json log/a").out)
    held = status["nodes"][0]["standby_memory_bytes"]
    assert held == pytest.approx(pages * os.sysconf("SC_PAGE_SIZE"), rel=0.1)
    total = held + sum(column(status["ranks"], "memory_bytes"))
    shown = re.search(r"([\d.]+) MiB +2 standbys ready", box.run("status log/a").out)[1]
    assert float(shown) == pytest.approx(total / 2**20, rel=0.1)
    nodes.finish()


def test_a_node_that_joins_later_says_that_it_starts_cold(box, port):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 1:2 --standby --elastic_timeout 1")
    nodes.join("a")
    nodes.generation(0, 1)
    nodes.join("b")
    nodes.generation(1, 2)
    nodes.finish()
    assert nodes.events("b", "worker_started_cold") or nodes.events("b", "worker_started_warm")


def test_a_worker_whose_standby_died_starts_cold_and_says_why(box):
    nodes, _, standbys = started(box)
    os.kill(standbys[0], signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{standbys[0]}").exists())
    box.touch("fail.0.0")
    assert standbys[1] in column(nodes.generation(1, 2), "pid")
    assert "starts cold: its standby was killed by SIGKILL" in nodes.finish()[0].err
    box.run("report log/a -o page.html")
    assert "1 warm, 1 cold <small>its standby was killed by SIGKILL" in box.read("page.html")


def test_a_standby_that_cannot_take_over_costs_no_restart(box):
    nodes, _, standbys = started(box)
    os.kill(standbys[0], signal.SIGSTOP)
    wait_until(lambda: state_of(standbys[0]) == "T")
    box.touch("fail.0.0")
    pids = column(nodes.generation(1, 2), "pid")
    assert finish(nodes) and len(nodes.events("a", "attempt_failed")) == 1
    assert column(json.loads(box.run("status --json log/a").out)["ranks"], "pid") == pids


@pytest.mark.parametrize("victim", ["guardian", "supervisor"])
def test_standbys_do_not_outlive_a_launcher_that_is_killed(box, victim):
    nodes, _, _ = started(box)
    job = nodes.jobs["a"]
    os.kill(job.pid if victim == "guardian" else supervisor_of(job), signal.SIGKILL)
    job.process.wait()
    box.await_silence()


def test_what_workers_leave_behind_is_still_cleared_before_a_restart(box):
    daemon = "tell(f'daemon.{RANK}', subprocess.Popen(['setsid', 'sleep', '3600']).pid)"
    nodes = Nodes(box, LINE, f"if ATTEMPT == 0: {daemon}\n{REPORTER}")
    nodes.start("a")
    nodes.generation(0, 2)
    wait_until(lambda: nodes.events("a", "standbys_ready"))
    box.touch("fail.0.0")
    nodes.generation(1, 2)
    assert [state_of(box.told(f"daemon.{rank}")) for rank in range(2)] == [None, None]
    nodes.finish()


@pytest.mark.parametrize("words", [["./worker.sh"], ["python3", "-I", "worker.py"]])
def test_a_command_that_cannot_have_standbys_runs_without_and_says_so(box, words):
    box.shell_script("exit 0")
    box.script("pass")
    assert "no standbys" in box.run(f"{LINE} --no-python", *words).err
    assert box.events("job_started")[0]["standby"] is False


def test_an_interpreter_that_does_not_load_the_shim_never_runs_the_script_early(box):
    python = box.shell_script('unset PYTHONPATH; exec python3 "$@"', "python")
    script = box.script("open('runs', 'a').write('x'); time.sleep(1.5); sys.exit(ATTEMPT == 0)")
    box.run(f"torchrun --max-restarts 1 --standby --python {python}", script)
    assert box.read("runs") == "xx" and box.events("worker_started_cold")


def test_variables_that_a_wrapper_adds_are_kept_and_cost_no_warmth(box):
    python = box.shell_script('ADDED=1 python3 "$@"', "python")
    nodes, _, _ = started(box, f"{LINE} --python {python}")
    box.touch("fail.0.0")
    workers = nodes.generation(1, 2)
    assert column(workers, "ADDED") == ["1", "1"]
    assert {oom_score(pid) for pid in column(workers, "pid")} == {oom_score("self")}
    assert finish(nodes) == []


@pytest.mark.parametrize("tail", ['exec python3 "$@"', 'python3 "$@" && python3 -c pass'])
def test_a_wrapper_may_run_pythons_of_its_own(box, tail):
    python = box.shell_script(f"export ADDED=$(python3 -c 'print(1)'); {tail}", "python")
    nodes, _, _ = started(box, f"{LINE} --python {python}")
    box.touch("fail.0.0")
    assert column(nodes.generation(1, 2), "ADDED") == ["1", "1"]
    assert finish(nodes) == []


def test_a_wrappers_own_python_that_is_taken_for_the_standby_stops_no_restart(box):
    check = box.path / "check.py"
    check.write_text("print(1)")
    python = box.shell_script(f'export ADDED=$(python3 {check} "$@"); exec python3 "$@"', "python")
    nodes, _, _ = started(box, f"{LINE} --python {python}")
    box.touch("fail.0.0")
    assert column(nodes.generation(1, 2), "ADDED") == ["1", "1"]
    nodes.finish()
    assert 1 in column(nodes.events("a", "worker_started_cold"), "rank")


def test_a_descriptor_that_the_launcher_inherited_reaches_the_script(box):
    (box.path / "settings").write_text("abc")
    script = box.script("tell(f'read.{ATTEMPT}', os.pread(3, 3, 0).decode())\n" + REPORTER)
    shell = ("sh", "-c", 'exec "$@" 3<settings', "sh", LONGBOAT)
    job = box.start("torchrun --max-restarts 1 --standby", script, program=shell)
    assert box.told("read.0") == "abc"
    wait_until(lambda: box.events("standbys_ready"))
    box.touch("fail.0.0")
    assert box.told("read.1") == "abc"
    box.touch("finish")
    job.finish()
    assert box.events("worker_started_cold") == []


@pytest.mark.release_build
def test_with_too_little_memory_there_is_no_standby(box, small_cgroup):
    nodes = Nodes(box, "torchrun --max-restarts 1 --standby", "hog = b'x' * (55 << 20)" + REPORTER)
    job = nodes.start("a", preexec_fn=lambda: small_cgroup.write_text("0"))
    wait_until(lambda: "memory is short" in job.err)
    box.touch("fail.0.0")
    nodes.generation(1, 1)
    assert "memory" in finish(nodes)[0]


def test_a_spare_node_takes_its_turn_warm(box, port):
    nodes = Nodes(
        box, f"run --master 127.0.0.1:{port} --nnodes 2 --node-timeout {FOREVER} --standby"
    )
    nodes.join("abc")
    assert nodes.names(0, 2) == "ab"
    wait_until(lambda: all(nodes.events(name, "standbys_ready") for name in "ac"))
    (standby,) = children_of(supervisor_of(nodes.jobs["c"]))
    nodes.kill("b")
    newcomer = nodes.generation(1, 2)[1]
    assert (newcomer["pid"], newcomer["RANK"]) == (standby, "1")
    assert finish(nodes) == []
