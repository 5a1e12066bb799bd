"""`longboat status`, and how a job is found."""

import json
import os
import pty
import re
import shutil
import signal
import socketserver
import subprocess
import threading
from contextlib import suppress

import pytest
from fake_jobs import FakeJob
from fleets import PACKAGE, fleet_script, start_fleet, sums
from harness import ROOT, column, wait_until
from nodes import await_words, supervisor_of
from watching import LEAN, TALKER, TOKEN, await_status, cluster, far_away, memory_of, status


def start(box, line="run --nproc_per_node 2", workers=2, **options):
    for path in box.path.glob("ready.*"):
        path.unlink()
    job = box.start(line, box.script(TALKER), **options)
    return job, box.ready(workers)


def finish(box, *jobs):
    box.touch("finish")
    for job in jobs:
        job.finish()


def test_with_no_job_it_says_so(box):
    assert box.run("status").out == "None of your jobs is running on this machine.\n"
    assert status(box)["jobs"] == []
    assert "you have no job" in box.run("logs", status=2).err
    assert "none of your jobs" in box.run("status nothing", status=2).err
    assert "holds no job's events" in box.run("status .", status=2).err
    assert "expected one job" in box.run("status a b", status=2).err
    assert "a list of ranks" in box.run("status --rank 3-1", status=2).err


def test_a_job_is_found_by_each_of_its_names(box):
    job, pids = start(box, "run --nproc_per_node 2 --job_id bert")
    (listed,) = status(box)["jobs"]
    name = listed["name"]
    assert (listed["state"], listed["rank_count"], listed["generation"]) == ("running", 2, 0)
    assert re.search(f"{name} +bert +running .* worker.py", box.run("status").out)
    own = f"log/longboat/{name}"
    operands = [name, name[-6:], "bert", job.pid, "log", own, f"{own}/events.jsonl"]
    for query in [box.start("status --json", operand) for operand in operands]:
        seen = json.loads(query.finish().out)
        assert (seen["name"], column(seen["ranks"], "pid")) == (name, pids)
    finish(box, job)
    assert "The latest:" in box.run("status").out and "succeeded" in box.run("status").out
    assert status(box)["jobs"] == [] and len(status(box, "--all")["jobs"]) == 1


def test_a_job_with_no_home_dir_is_found(box):
    no_home = {"HOME": None, "XDG_STATE_HOME": None}
    first, _ = start(box, "torchrun", 1, env=no_home)
    second, _ = start(box, "run", 1, env=no_home)
    assert column(status(box, env=no_home)["jobs"], "state") == ["running"] * 2
    finish(box, first, second)


def test_a_job_is_reached_though_its_sockets_path_is_too_long_for_an_address(box):
    env = {"TMPDIR": box.tmp / ("deep" * 30)}
    job, pids = start(box, env=env)
    assert column(status(box, job.pid, env=env)["ranks"], "pid") == pids
    box.run("stop", job.pid, env=env)
    job.finish(128 + signal.SIGTERM)


def test_a_long_job_outlasts_the_systems_cleaner_of_old_files(box):
    job, pids = start(box, "run --nproc_per_node 2 --standby")
    (box.tmp / "stale").mkdir()
    (box.tmp / "stale/file").touch()
    (shim,) = box.tmp.glob("longboat-*/standby/sitecustomize.py")
    rules = box.path / "tmpfiles.conf"
    rules.write_text(f"e {box.tmp} - - - 0\n")  # at that age, all is old
    subprocess.run(["systemd-tmpfiles", "--clean", rules], check=True)
    assert shim.exists() and not (box.tmp / "stale").exists()
    assert column(status(box, job.pid)["ranks"], "pid") == pids
    finish(box, job)


def test_ranks_show_their_progress_and_what_they_use(box):
    body = """
    from longboat import heartbeat
    held = b"x" * (64 << 20) if RANK == 0 else None
    heartbeat(41 + RANK)
    ready()
    while not os.path.exists("finish"):
        time.sleep(RANK * 0.05)
    """
    job = box.start("torchrun --nproc_per_node 2", box.script(body), env=PACKAGE)
    pids = box.ready(2)
    os.kill(pids[1], signal.SIGSTOP)
    seen = await_status(box, job.pid, lambda seen: seen["ranks"][0]["cpu_percent"])
    busy, stopped = seen["ranks"]
    assert (busy["state"], stopped["state"], stopped["cpu_percent"]) == ("running", "stopped", 0)
    assert busy["memory_bytes"] > 64 << 20 > stopped["memory_bytes"]
    assert (seen["version"], seen["step"], busy["step"], stopped["step"]) == (1, 41, 41, 42)
    text = box.run("status", job.pid).out
    assert re.search(f"1 +{pids[1]} +stopped +0% +[0-9.]+ MiB +42", text), text
    os.kill(pids[1], signal.SIGCONT)
    finish(box, job)


def test_servers_show_their_rows(box):
    worker = 'fleet.table(0).pull(np.arange(100, dtype="uint64"))\nready()\nwait_for("finish")'
    job = start_fleet(box, fleet_script(box, {"tables": [sums()]}, worker), servers=1, trainers=1)
    box.ready(1)
    await_status(box, "log", lambda seen: (seen["ranks"][1]["server"] or {}).get("rows") == 100)
    assert re.search(r"SERVER +ROWS.*\n +0 +100 ", box.run("status log").out)
    finish(box, job)
    ranks = status(box, "log")["ranks"]
    assert (column(ranks, "role"), column(ranks, "index")) == (["trainer", "server"], [0, 0])
    assert re.search(r"1 +server 0 ", box.run("status log").out)
    with open(box.events("attempt_started")[0]["logs"][1][0], "a") as servers_log:
        servers_log.write("last words\n")
    assert "[server 0] last words" in box.run("logs log").out


def test_gpus_show_how_busy_they_are(box, tmp_path):
    source = ROOT / "tests" / "e2e" / "fake_nvml.c"
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    (tmp_path / "gpus").write_text("1 busy 75\n")
    job, _ = start(box, "run", 1, env={"FAKE_NVML": tmp_path / "gpus"})
    await_status(box, "log", lambda seen: 75 in column(seen["nodes"][0]["gpus"], "busy_percent"))
    assert re.search(r"GPU +BUSY(.*\n)+ +1 +75% ", box.run("status log").out)
    finish(box, job)


def test_restarts_have_their_causes_here_and_in_a_moved_dir(box):
    job, _ = start(box, "run --nproc_per_node 2 --max_restart 1")
    box.touch("fail.0.1")
    (restart,) = await_status(box, "log", lambda seen: seen["restarts"])["restarts"]
    assert (restart["generation"], restart["kind"]) == (0, "failed")
    assert "rank 1" in restart["cause"] and "ValueError" in restart["cause"]
    box.touch("fail.1.0")
    job.finish(1)
    shutil.move(box.path / "log", box.path / "moved")
    seen = status(box, "moved")
    assert (seen["state"], seen["outcome"], seen["status"]) == ("ended", "failed", 1)
    assert (seen["generation"], seen["restarts"][0]["cause"]) == (1, restart["cause"])
    assert (seen["ranks"][0]["exit_code"], seen["ranks"][1]["signal"]) == (1, signal.SIGTERM)
    text = box.run("status moved").out
    assert "failed (1)" in text and "1 of 1 allowed" in text and "died of SIGTERM" in text
    assert "\x9b" not in text and max(map(len, text.split())) < len(str(box.path)) + 50


def test_a_jobs_own_text_cannot_control_the_terminal(box):
    controls = "[\x1b\a\x9b\u202e\u200e\u061c]"
    script = box.script("ready(); hang()", "a\x1b[2J\x9b\u202e\u200e\u061cb.py")
    job = box.start("run --job_id", "\x1b]0;title\a", script)
    box.ready(1)
    for line in ("stacks", "stacks --json"):
        text = box.run(line).out
        assert "b.py" in text and not re.search(controls, text)
    job.send(signal.SIGTERM)
    job.finish(143)
    name = status(box, "--all")["jobs"][0]["name"]
    for line in ("status --all", f"status {name}", f"status {name} --json", "report -o -"):
        text = box.run(line).out
        assert "0;title" in text and not re.search(controls, text)
    hung = box.run("run --hang-timeout 1 --startup-timeout 1", script, status=124)
    assert "b.py" in hung.report and not re.search(controls, hung.err)


def test_servers_that_restarted_alone_count_after_the_job_has_ended(box):
    fake = FakeJob(nodes=2)
    fake.start(1)
    fake.add([0], 2, "server_restarted", attempt=0, rank=0, server=0, restarts=1)
    fake.fail(3, first=1)
    fake.start(4)
    for events in fake.events:
        events[-1]["restarts"] = 2
    for node in range(2):
        fake.add([node], 5, "server_restarted", attempt=1, rank=node, server=node, restarts=3)
    fake.end(6, first=4)
    directory = fake.write(box.path / "log")
    assert status(box, directory)["counted_restarts"] == 4
    assert "restarts  4 of 5000 allowed" in box.run("status", directory).out


def test_a_part_of_a_name_must_match_one_job(box):
    for name in ("1-abcdef", "2-abcxyz"):
        box.run(f"run --log_dir log/{name} true")
        rewrite_events(box.path / "log" / name, {"name": name})
    assert status(box, "cde")["name"] == "1-abcdef"
    assert "have that in their names" in box.run("status abc", status=2).err


def test_a_stale_pid_or_a_stray_letter_stops_nothing(box):
    job, _ = start(box)
    name = status(box, "log")["name"]
    for word in (name[:8], name[-1]):
        assert "none of your jobs" in box.run("stop", word, status=2).err
    finish(box, job)


def test_the_first_format_of_a_recovery_opens_whole(box):
    path = ROOT / "tests" / "fixtures" / "events-v1-recovery.jsonl"
    seen = status(box, path)
    (restart,), (node,) = seen["restarts"], seen["nodes"]
    assert restart["cause"] == "rank 1 exited with status 1: ValueError: bad batch"
    assert restart["recovery"] == pytest.approx(0.015, abs=0.002)
    assert seen["cause"].startswith("no progress for 2 s: rank 1 is in `load_batch`")
    assert (seen["outcome"], seen["generation"], seen["step"]) == ("succeeded", 1, 19)
    assert (seen["node_count"], seen["rank_count"]) == (3, None), "only one node's file is here"
    assert node["why"].startswith("set aside: it has caused 2 failures")
    assert "gpu-002" in box.run("status", path).out


def test_a_dir_gives_its_running_job_and_else_its_latest(box):
    box.run("run --job_id old true")
    box.run("run --job_id new false", status=1)
    assert status(box, "log")["job_id"] == "new"
    job, _ = start(box, "run --job_id live", 1)
    box.run("run --job_id later true")
    assert status(box, "log")["job_id"] == "live"
    finish(box, job)
    assert status(box, "log")["job_id"] == "later"


def test_a_job_with_paddle_1_2s_short_environment_is_remembered(box):
    box.run("torchrun --no-python true")
    box.run("run --compat 1.2 --gpus 1", box.script("print('new')"))
    assert box.run("logs").out == "new\n"


def test_a_launcher_that_was_refused_does_not_hide_the_job(box, port):
    line = f"run --master 127.0.0.1:{port} --job_id llm --elastic_timeout 0 --nnodes"
    job, _ = start(box, f"{line} 1:2", 1)
    box.run(f"{line} 3 true", status=2)
    finish(box, job)
    assert status(box, "llm")["outcome"] == "succeeded"


def test_a_parameter_server_is_not_taken_for_a_job(box, port):
    (box.path / "tables.json").write_text('{"tables": [{"id": 0, "dim": 1}]}')
    env = {"LONGBOAT_TOKEN": "a token of some length"}
    server = box.start(f"serve --config tables.json --port {port}", env=env)
    wait_until(lambda: "serving" in server.err)
    assert "is no coordinator" in box.run(f"status 127.0.0.1:{port}", env=env, status=2).err
    server.send(signal.SIGTERM)
    server.finish(128 + signal.SIGTERM)


def rewrite_events(directory, change):
    (path,) = directory.rglob("events.jsonl")
    events = [{**json.loads(line), **change} for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(event) + "\n" for event in events))


def test_a_killed_launcher_is_not_called_running_nor_one_on_another_host_dead(box):
    job, _ = start(box)
    job.send(signal.SIGSTOP)
    os.kill(supervisor_of(job), signal.SIGKILL)
    job.send(signal.SIGKILL)
    job.process.wait()
    box.await_silence()
    assert status(box, "log")["state"] == "killed"
    assert "its launcher was killed" in box.run("stop log", status=2).err
    rewrite_events(box.path, {"pid": os.getpid(), "time": 1e9})
    assert status(box, "log")["state"] == "killed", "that pid is a later process's"
    rewrite_events(box.path, {"host": "gpu17"})
    assert status(box, "log")["state"] == "elsewhere"
    assert "started on gpu17" in box.run("stacks log", status=2).err
    follower = box.start("logs -f log")
    await_words(follower, "the job is on gpu17")
    follower.send(signal.SIGKILL)
    follower.process.wait()
    rewrite_events(box.path, {"version": 2})
    assert "version 2" in box.run("status log", status=2).err
    shutil.rmtree(*box.tmp.glob("longboat-*"))


def test_a_damaged_reply_leaves_its_values_unknown(box):
    rank = {"rank": 2**40, "pid": "7", "step": -1, "state": 3, "cpu_seconds": [], "server": 1}
    node = {"name": "fake", "state": "running", "ranks": [rank, None], "gpus": {}, "offset": -5}
    reply = json.dumps({"answers": [node], "missing": [7]}).encode()

    class Launcher(socketserver.StreamRequestHandler):
        def handle(self):
            if self.rfile.readline():
                self.wfile.write(reply)

    start = {"version": 1, "time": 1, "event": "job_started", "name": "fake"}
    events = box.path / "events.jsonl"
    events.write_text(json.dumps({**start, "control": str(box.path)}) + "\n")
    with socketserver.UnixStreamServer(str(box.path / "control"), Launcher) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        seen = status(box, str(events))
        box.run("status", str(events))
        server.shutdown()
    assert (seen["state"], seen["missing"]) == ("running", ["a node"])
    assert column(seen["ranks"], "state") == ["unknown"] * 2
    for key in ("rank", "pid", "step", "cpu_seconds", "server"):
        assert column(seen["ranks"], key) == [None] * 2


def test_many_ranks_are_cut_to_those_that_stand_out(box):
    script = box.shell_script('[ "$RANK" = 77 ] || exec sleep 3600')
    job = box.start("torchrun --nproc_per_node 200 --no-python", script)
    wait_until(lambda: status(box)["jobs"])
    await_status(box, job.pid, lambda seen: "exited" in column(seen["ranks"], "state"))
    text = box.run("status", job.pid).out
    assert re.search(r"\n +77 +\d+ +exited 0", text) and "198 more ranks (running)" in text
    assert len(text.splitlines()) < 20
    assert len(box.run("status --all", job.pid).out.splitlines()) > 200
    assert re.findall(r"^ +(\d+) +\d+ +running", box.run("status -r 5-6").out, re.M) == ["5", "6"]
    box.run("stop")
    job.finish(143)


def test_several_nodes_are_one_job_with_its_spares_and_its_losses(box, port):
    nodes = cluster(box, port, "2:2", "--nproc_per_node 2")
    launchers = nodes.join("abc", env=TOKEN)
    await_words(launchers[2], "waits as a spare")
    pids = column(nodes.generation(0, 4), "pid")
    (listed,) = status(box)["jobs"]
    assert (listed["node_count"], listed["rank_count"]) == (2, 4)
    seen = status(box, f"127.0.0.1:{port}", env={**TOKEN, **far_away(box)})
    assert column(seen["ranks"], "pid") == pids and column(seen["ranks"], "node_rank") == [
        0,
        0,
        1,
        1,
    ]
    assert column(seen["nodes"], "state") == ["running", "running", "spare"]
    nodes.kill("b")
    nodes.generation(1, 4)
    seen = status(box, "log")
    assert column(seen["nodes"], "state") == ["running", "running", "killed"]
    assert column(seen["restarts"], "kind") == ["membership"]
    nodes.finish()
    seen = status(box, "log")
    assert (seen["outcome"], seen["rank_count"], len(seen["nodes"])) == ("succeeded", 4, 3)
    assert len(status(box, "--all")["jobs"]) == 1


def test_a_node_that_is_set_aside_says_why(box, port):
    nodes = cluster(box, port, "2:2")
    nodes.join("a")
    nodes.start("b", "--health-check false")
    await_words(nodes.jobs["b"], "set aside")
    nodes.start("c")
    wait_until(lambda: len(list(box.path.glob("run.*"))) == 2)
    (aside,) = [node for node in status(box, "log")["nodes"] if node["state"] == "set_aside"]
    assert aside["node_rank"] is None and "health" in aside["why"]
    assert re.search(r"- .* set aside", box.run("status log").out)
    box.touch("finish")
    for job in nodes.jobs.values():
        job.process.wait()


def test_a_node_that_does_not_answer_is_named_and_the_rest_is_shown(box, port):
    nodes = cluster(box, port, "2")
    nodes.join("ab")
    nodes.generation(0, 2)
    frozen = supervisor_of(nodes.jobs["b"])
    os.kill(frozen, signal.SIGSTOP)
    query, stacks = box.start("status --json log/a"), box.start("stacks log/a")
    seen = json.loads(query.finish().out)
    assert column(seen["ranks"], "rank") == [0] and seen["missing"][0].startswith("node 1 ")
    assert "no answer from node 1 " in stacks.finish(124).err and "rank 0" in stacks.out
    os.kill(frozen, signal.SIGCONT)
    nodes.finish()


@pytest.mark.parametrize("operand", ["log", ""])
def test_watching_goes_on_until_the_job_ends(box, operand):
    job, _ = start(box)
    watcher = box.start(f"status --watch --interval 0.05 --json {operand}")
    wait_until(lambda: watcher.out.count("\n") >= 2)
    finish(box, job, watcher)
    first, *_, last = map(json.loads, watcher.out.splitlines())
    if operand:
        assert (first["state"], last["outcome"]) == ("running", "succeeded")
    else:
        assert (len(first["jobs"]), last["jobs"]) == (1, [])


def test_watching_redraws_only_a_terminal(box):
    job, _ = start(box)
    ours, theirs = pty.openpty()
    on_terminal = box.start("status log --watch --interval 3600", stdout=theirs)
    in_file = box.start("status log --watch --interval 3600")
    os.close(theirs)
    seen = os.read(ours, 65536)
    wait_until(lambda: in_file.out)
    finish(box, job, in_file)
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(65536):
            seen += chunk
    on_terminal.finish()
    assert seen.count(b"\x1b[H") == 2 and b"succeeded" in seen
    assert in_file.out.count("script ") == 2 and "\x1b" not in in_file.out


def test_a_launcher_with_no_gpus_does_not_grow_with_each_query(box):
    job, _ = start(box, "torchrun", 1, env={"CUDA_VISIBLE_DEVICES": "-1" + "," * 100_000, **LEAN})
    status(box)
    before = memory_of(supervisor_of(job))
    for _ in range(5):
        status(box)
    assert memory_of(supervisor_of(job)) - before < 4 << 20
    finish(box, job)


def test_logs_say_when_the_events_that_list_them_cannot_be_read(box):
    box.run("run echo hello")
    (path,) = box.path.rglob("events.jsonl")
    *earlier, last = path.read_bytes().splitlines(keepends=True)
    with path.open("wb") as events:
        events.writelines(earlier)
        events.seek(257 << 20)
        events.write(b"\n" + last)
    assert "larger than the 256 MiB" in box.run("logs log").err


def test_watching_a_submitted_job_does_not_keep_each_answer(box):
    box.shell_script("echo 12", "sbatch")
    box.shell_script("echo 'ClusterName = test'", "scontrol")
    box.shell_script('echo "12|RUNNING|0:0|0|1|N/A|n1|None|$(ls .longboat)|batch.sh|"', "squeue")
    box.shell_script("grep RssAnon /proc/$PPID/status >> sizes; yes | head -c 1M", "srun")
    env = {"PATH": f"{box.path}:{box.env['PATH']}", **LEAN}
    name = box.run("submit --on slurm --detach -- run", box.script(""), env=env).out.strip()
    watcher = box.start("status --watch --interval 0 --json", name, env=env)
    wait_until(lambda: watcher.out.count("\n") >= 9)
    box.shell_script('echo "12|COMPLETED|0:0|0|1|N/A|n1|None|$(ls .longboat)|batch.sh|"', "ended")
    os.replace(box.path / "ended", box.path / "squeue")
    watcher.finish()
    kibibytes = [int(line.split()[1]) for line in box.read("sizes").splitlines()]
    assert kibibytes[8] - kibibytes[2] < 3 << 10
