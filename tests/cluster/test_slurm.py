"""`--nnodes auto` and `submit` under a real Slurm, which signals every process of a step."""

import json
import os
import re
import shutil
import signal
import stat
from pathlib import Path

import ctr_job
import pytest
from harness import DUMP, FOREVER, LONGBOAT, PATIENCE, column, files_like, state_of, wait_until
from interrupts import interrupt_as_timeout_does
from network import Network
from slurm import Slurm

AWKWARD = 'it\'s "a" $HOME `id` %j \\ é 名\n#SBATCH --hold\r\n;*'

# It saves slowly, counts its signals, and has a child that is to be spared them, as a data loader.
SAVER = """
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    if os.path.exists(f"saved.{RANK}"):
        assert os.environ["LONGBOAT_TOKEN"] not in Path(f"token.{RANK}").read_text()
        sys.exit(print("resumed", RANK, "in run", os.environ["SLURM_RESTART_COUNT"]))
    code = "open('/proc/self/comm', 'w').write('pt_data_worker'); print(flush=True); input()"
    loader = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1)
    loader.stdout.readline()
    print("training", RANK, flush=True)
    tell(f"token.{RANK}", os.environ["LONGBOAT_TOKEN"])
    ready()
    while not signals:
        time.sleep(0.005)
    time.sleep(0.5)
    tell(f"saved.{RANK}", {"signals": len(signals), "loader": loader.poll()})
    loader.kill()
    if "stubborn" in sys.argv:
        hang()
"""
SAVED_WELL = [{"signals": 1, "loader": None}] * 2


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    network = Network(tmp_path_factory.mktemp("slurm"))
    slurm = Slurm(network)
    try:
        slurm.start()
        yield slurm
    finally:
        slurm.close()
        network.close()


class Login:
    """A user at the login node."""

    def __init__(self, box, slurm):
        self.box, self.slurm = box, slurm
        box.env.update(slurm.env)

    def start(self, line, *words, **options):
        options.setdefault("program", self.slurm.login.longboat)
        return self.box.start(line, *words, **options)

    def run(self, line, *words, status=0, **options):
        return self.start(line, *words, **options).finish(status)

    def backend(self, **keys):
        keys = {"backend": "slurm", "nodes": 2, **keys}
        (self.box.path / "backend.yaml").write_text(json.dumps(keys, ensure_ascii=False))

    def submit(self, line, *words, **options):
        return self.start(f"submit -b backend.yaml {line}", *words, **options)

    def number(self, job):
        return wait_until(lambda: re.search(r"as Slurm job (\d+)", job.err))[1]

    def status(self, name):
        return json.loads(self.run("status --json", name).out)

    def saves(self):
        return [self.box.told(f"saved.{rank}") for rank in range(2)]


@pytest.fixture
def login(box, cluster):
    """Every test also checks that its jobs have left the queue, and no token or program behind."""
    yield Login(box, cluster)
    left = [path for name in ("token", "longboat") for path in box.path.glob(f".longboat/*/{name}")]
    try:
        cluster.mend()
        wait_until(lambda: not box.processes() and not cluster.ask("squeue -h"))
    finally:
        cluster.ask("scancel --me")
    assert left == []


def test_srun_and_nnodes_auto_are_a_whole_job(box, login):
    srun = {"program": login.slurm.login.command("srun")}
    for command in ("run", "torchrun"):
        line = f"-N2 {LONGBOAT} {command} --nnodes auto --nproc_per_node 2"
        box.run(line, box.script(DUMP), **srun)
        workers = [worker["env"] for worker in box.seen()]
        assert column(workers, "SLURMD_NODENAME") == ["n1", "n1", "n2", "n2"]
        assert {(w["WORLD_SIZE"], w["MASTER_ADDR"]) for w in workers} == {("4", "10.77.0.1")}
        for path in box.path.glob("seen.*"):
            path.unlink()

    box.run(f"-N1 -w n2 {LONGBOAT} run --nnodes auto", box.script(DUMP), **srun)
    assert json.loads(box.read("seen.0"))["env"]["WORLD_SIZE"] == "1"

    script = box.script("sys.exit(5) if RANK else hang()")
    failed = box.run(f"-N2 {LONGBOAT} run --nnodes auto", script, status=5, **srun)
    assert failed.err.count("job failed: rank 1 exited with status 5") == 2


def test_the_ctr_job_reaches_its_quality(box, login):
    ctr_job.lay_out(box.path)
    login.backend(servers=2, trainers=2, cpus=2)
    ctr_job.check(login.submit("-m config.yaml --mode cluster").finish().out)


def test_a_pytorch_job_trains_over_gloo(box, login):
    script = box.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        weight = torch.zeros(1, requires_grad=True)
        for _ in range(20):
            (gradient,) = torch.autograd.grad((weight - 2 * RANK) ** 2, weight)
            dist.all_reduce(gradient)
            weight.data -= 0.2 * gradient
        print(f"weight {weight.item():.3f}")
        dist.destroy_process_group()
    """)
    login.backend()
    job = login.submit("-- torchrun", script).finish()
    assert sorted(job.out.splitlines()) == ["[n1] weight 1.000", "[n2] weight 1.000"]


def test_text_and_options_arrive_from_inside_another_job_and_a_failure_is_told_once(box, login):
    box.path = box.path / AWKWARD
    box.path.mkdir()
    options = {"partition": "all", "time": "1:00:00", "options": ["--comment", "a 'b' $c"]}
    login.backend(cpus=3, memory="0.5Gi", env={"ODD": AWKWARD}, slurm=options, setup="sleep 999 &")
    foreign = {
        **{"SLURM_JOB_ID": 999, "SLURM_NTASKS": 7, "SLURM_CPU_BIND": "map_cpu:99"},
        **{"SBATCH_PARTITION": "none", "SBATCH_ARRAY_INX": "1-3", "SQUEUE_PARTITION": "urgent"},
    }
    script = box.script(f"""
        {DUMP}
        tell(f"directory.{{RANK}}", os.getcwd())
        wait_for("seen.0", "seen.1", "directory.0", "directory.1")
        sys.exit(5) if RANK else hang()
    """)
    job = login.submit("-- run --port-range 31000:31099", script, AWKWARD, "", env=foreign)
    assert job.finish(5).err.count("job failed: rank 1 exited with status 5") == 1
    assert all(line.startswith("  ") for line in job.report.splitlines()[1:])
    assert "srun" not in job.err and len(box.seen()) == 2
    for rank, worker in enumerate(box.seen()):
        assert worker["argv"][1:] == [AWKWARD, ""] and worker["env"]["ODD"] == AWKWARD
        assert worker["env"]["SLURMD_NODENAME"] == f"n{rank + 1}"
        assert worker["env"]["SLURM_CPUS_ON_NODE"] == "3"
        assert box.told(f"directory.{rank}") == str(box.path)
    asked = login.slurm.ask("squeue -h -t all -o %P|%l|%m|%k|%C -j", login.number(job))
    assert asked == "all|1:00:00|512M|a 'b' $c|6"


def test_workers_get_the_jobs_gpus_and_a_step_that_asks_needs_none_nor_memory(box, login):
    login.backend(gpus=2, cpus=4, memory="1000M")
    script = box.script(f"{DUMP}; ready(); hang()")
    name = login.submit("--detach -- torchrun", script).finish().out.strip()
    box.ready(2)
    assert [seen["env"]["CUDA_VISIBLE_DEVICES"] for seen in box.seen()] == ["0,1"] * 2
    assert column(login.status(name)["ranks"], "host") == ["n1", "n2"]
    login.run("stop", name)


def test_a_preempted_job_saves_is_requeued_and_resumes(box, login):
    login.backend(cpus=4)
    job = login.submit("-- run", box.script(SAVER))
    box.ready(2)
    login.slurm.ask("sbatch -p urgent -N2 -c4 -o /dev/null --wrap true")
    job.finish()
    assert login.saves() == SAVED_WELL
    # One message comes from the job's log and the other from squeue, so either may be first.
    before, restart, _ = job.err.partition("starts again on n[1-2]")
    assert restart and "pre-empted" in before and "was requeued" in before, job.err
    assert "waits in the queue" in job.err
    lines = job.out.splitlines()
    assert sorted(lines[:2]) == ["[n1] training 0", "[n2] training 1"]
    assert sorted(lines[2:]) == ["[n1] resumed 0 in run 1", "[n2] resumed 1 in run 1"]


def test_ctrl_c_cancels_and_lets_workers_save_and_a_second_kills(box, login):
    login.backend()
    job = login.submit(f"-- run --shutdown-timeout {FOREVER}", box.script(SAVER), "stubborn")
    workers = box.ready(2)
    interrupt_as_timeout_does(job)
    wait_until(lambda: "stopping the job" in job.err)
    wait_until(lambda: "killing" in job.err or len(list(box.path.glob("saved.*"))) == 2)
    assert "killing" not in job.err and login.saves() == SAVED_WELL
    wait_until(lambda: not files_like(box.path, ".longboat/*/token"))
    assert all(map(state_of, workers))
    job.send(signal.SIGINT)
    assert "has ended: it was cancelled" in job.finish(130).err
    assert not any(map(state_of, workers))


def test_an_interrupt_for_the_batch_script_and_the_tasks_counts_once(box, login):
    login.backend(nodes=1)
    script = box.script("""
        signal.signal(signal.SIGTERM, lambda *_: tell("stopping"))
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(tell("saved")))
        ready()
        hang()
    """)
    job = login.submit(f"-- run --shutdown-timeout {FOREVER}", script)
    box.ready(1)
    # The two halves of `scancel --full --signal=INT`, in the order that could kill.
    login.slurm.ask("scancel --batch --signal=INT", login.number(job))
    box.told("stopping")
    for name in "INT", "USR1":
        login.slurm.ask(f"scancel --signal={name}", login.number(job), check=False)
    job.finish(143)
    assert (box.path / "saved").exists()


@pytest.mark.parametrize("shield", [True, False])
def test_a_suspended_job_stops_its_workers_and_goes_on_when_resumed(box, login, shield):
    login.backend(slurm={"shield": shield})
    job = login.submit("-- run", box.script('ready(); wait_for("finish")'))
    workers = box.ready(2)
    login.slurm.ask("scontrol suspend", login.number(job))
    wait_until(lambda: [state_of(worker) for worker in workers] == ["T", "T"])
    login.slurm.ask("scontrol resume", login.number(job))
    box.touch("finish")
    job.finish()


def test_the_dirs_of_jobs_that_ended_long_ago_are_pruned(box, login):
    def detach(**keys):
        login.backend(nodes=1, **keys)
        return login.submit("--detach -- run", box.script("")).finish().out.strip()

    directories = box.path / ".longboat"
    held = {"slurm": {"options": "--hold"}}
    ended, queued, cancelled = detach(), detach(**held), detach(**held)
    login.slurm.ask("scancel --name", cancelled)
    wait_until((directories / ended / "outcome").read_text)
    for name in "with-result", "recent", "no-receipt", "another-users":
        shutil.copytree(directories / ended, directories / name)
    shutil.copytree(directories / queued, directories / "queued-elsewhere")
    (directories / "with-result" / "model.out").touch()
    (directories / "no-job").mkdir()
    (directories / "no-job" / "batch.sh").touch()
    os.chown(directories / "another-users", 1000, 1000)
    for path in directories.rglob("*"):
        os.utime(path, (0, 0))
    (directories / "recent" / "slurm.log").touch()
    before = {path.name: set(path.iterdir()) for path in directories.iterdir()}

    latest = detach(**held)
    after = {
        path.name: set(path.iterdir()) for path in directories.iterdir() if path.name != latest
    }
    for name in ended, cancelled, "no-receipt":
        del before[name]
    assert after == {**before, "with-result": {directories / "with-result" / "model.out"}}
    assert [job["id"] for job in json.loads(login.run("status --json").out)["submissions"]] == [
        queued,
        latest,
    ]
    assert [login.status(name)["status"] for name in (ended, cancelled)] == [0, 143]
    shutil.rmtree(directories / "queued-elsewhere")
    for name in queued, latest:
        login.run("stop", name)


def test_workers_save_ahead_of_the_time_limit(box, login):
    login.backend(slurm={"time": 60, "save_time": 90})
    job = login.submit("-- run", box.script(SAVER))
    box.ready(2)
    # Slurm looks at time limits only twice a minute, so this is its warning by hand.
    login.slurm.ask(f"scancel --batch --signal={signal.SIGXCPU.value}", login.number(job))
    assert "has ended: it reached its time limit" in job.finish(124).err
    assert login.saves() == SAVED_WELL


def test_a_detached_job_is_reached_queued_running_and_ended(box, login, tmp_path):
    program = shutil.copy(LONGBOAT, tmp_path / "longboat")
    login.backend(slurm={"options": "--hold"})
    installed = {"program": login.slurm.login.command(program)}
    name = login.submit("--detach -- run", box.script(SAVER), **installed).finish().out.strip()
    Path(program).unlink()
    directory = box.path / ".longboat" / name
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    queued = login.status(name)
    assert not (directory / "token").exists()
    assert queued["state"] == "queued" and "JobHeldUser" in queued["submission"]["detail"]

    number = queued["submission"]["where"].split()[-1]
    login.slurm.ask(f"scontrol update job={number} name=renamed")
    login.slurm.ask("scontrol release", number)
    box.ready(2)
    assert (directory / "token").read_text() not in login.slurm.ask("scontrol -d show job", number)
    assert column(login.status(name)["ranks"], "host") == ["n1", "n2"]
    logs = login.start("logs -f", name)
    wait_until(lambda: "[rank 1] training 1" in logs.out)
    assert "longboat-ask" in login.slurm.ask("squeue --steps -o %j")
    os.killpg(logs.pid, signal.SIGINT)
    logs.process.wait(PATIENCE)
    wait_until(lambda: "longboat-ask" not in login.slurm.ask("squeue --steps -o %j"))
    assert "worker.py" in login.run("stacks", name).out

    logs = login.start("logs -f", name)
    wait_until(lambda: "[rank 1] training 1" in logs.out)
    login.run("stop", name)
    logs.finish()
    assert login.saves() == SAVED_WELL
    assert login.status(name)["status"] == 143
    assert "training 1" in login.run("logs", name).out
    assert "it was cancelled" in login.run("stop", name, status=2).err


def test_queued_jobs_outlast_their_terminal_and_the_controller_and_can_be_stopped(box, login):
    login.backend(slurm={"options": "--hold"})
    left, followed = jobs = [login.submit("-- run", box.script(DUMP)) for _ in range(2)]
    wait_until(lambda: all("waits in the queue: it is held" in job.err for job in jobs))
    left.send(signal.SIGHUP)
    name = re.search(r"'longboat status (\S+)' shows it", left.finish(129).err)[1]
    login.slurm.stop_controller()
    login.slurm.start_controller()

    # A later job with the number of an old one, as after the controller has lost its state.
    old = box.state / "submitted" / "old-job"
    old.mkdir()
    (old / "receipt.json").write_text(
        (old.parent / name / "receipt.json").read_text().replace(name, old.name)
    )
    assert "Slurm has forgotten it" in login.run("stop old-job", status=2).err
    assert login.status(name)["state"] == "queued"

    login.run("stop", name)
    assert login.status(name)["status"] == 143
    login.slurm.ask("scancel", login.number(followed))
    assert "has ended: it was cancelled" in followed.finish(143).err
    assert box.seen() == []


def test_another_cluster_with_the_same_dirs_does_not_end_a_job(box, login):
    login.backend(slurm={"options": "--hold"})
    name = login.submit("--detach -- run", box.script(DUMP)).finish().out.strip()
    (box.path / "other").mkdir()
    box.shell_script("echo 'error: Invalid job id specified' >&2; exit 1", "other/squeue")
    box.shell_script("echo 'ClusterName             = other'", "other/scontrol")
    asked = login.run("status", name, env={"PATH": f"{box.path}/other:/usr/bin"}, status=2)
    assert "submitted to the Slurm cluster test, and this is other" in asked.err
    assert (box.path / ".longboat" / name / "job.json").exists()
    login.run("stop", name)


@pytest.mark.parametrize("tracker", ["linuxproc", "cgroup"])
def test_launchers_leave_the_steps_tree_only_where_slurm_signals_all_of_it(box, login, tracker):
    (box.path / "site").mkdir()
    box.shell_script(f'/usr/bin/scontrol "$@" | sed s/linuxproc/{tracker}/', "site/scontrol")
    script = box.script("""
        pid = "self"
        while pid != "0":
            print(Path(f"/proc/{pid}/comm").read_text())
            pid = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]
    """)
    login.backend(nodes=1)
    job = login.submit("-- run", script, env={"PATH": f"{box.path}/site:{box.env['PATH']}"})
    assert ("slurmstepd" in job.finish().out) == (tracker == "cgroup")


def test_a_refused_submission_leaves_nothing(box, login):
    login.backend(slurm={"partition": "nowhere"})
    job = login.submit("-- run", box.script(DUMP)).finish(2)
    assert "Slurm did not take the job" in job.err and "nowhere" in job.err
    assert sorted(path.name for path in box.path.iterdir()) == ["backend.yaml", "worker.py"]
    assert list((box.state / "submitted").iterdir()) == []


def test_a_dir_that_a_node_cannot_see_is_named_as_the_cause(box, login):
    jobs = []
    for node in ("n1", "n2"):
        login.backend(slurm={"folder": str(login.slurm.hidden_from(node))})
        jobs.append(login.submit("-- run", box.script(DUMP)))
        login.number(jobs[-1])
    assert f"cannot see {login.slurm.hidden_from('n1')}" in jobs[0].finish(125).err
    assert "node 1 (n2) cannot run Longboat from the job's directory" in jobs[1].finish(125).err
    assert list(login.slurm.directory.glob("not-on-*/*/token")) == []


SHRINKER = """
    if os.environ["WORLD_SIZE"] == "1":
        sys.exit(print("alone on", os.environ["SLURMD_NODENAME"]))
    tell(f"ready.{sys.argv[1]}.{RANK}")
    hang()
"""


def crash_midway(box, login, node, *sizes):
    """Killed launchers leave their temporary dirs, so those are kept out of the sandbox's."""
    jobs = []
    for size in sizes:
        login.backend(nodes=size, cpus=2)
        line = f"-- torchrun --node-timeout 5 {box.script(SHRINKER, f'w{len(jobs)}.py')} {size}"
        jobs.append(login.submit(line, env={"TMPDIR": login.slurm.directory}))
        login.number(jobs[-1])
    for size in sizes:
        box.told(f"ready.{size}.0"), box.told(f"ready.{size}.1")
    login.slurm.crash(node)
    return jobs


def test_an_elastic_job_outlives_a_node_and_a_fixed_one_names_it(box, login):
    elastic, fixed = crash_midway(box, login, "n2", "1:2", "2")
    assert elastic.finish().out == "[n1] alone on n1\n"
    assert "job failed: node 1 (n2, 10.77.0.2) was lost" in fixed.finish(125).err


def test_a_job_that_loses_its_first_node_is_requeued_on_the_rest(box, login):
    (job,) = crash_midway(box, login, "n1", "1:2")
    wait_until(lambda: "was requeued" in job.err)
    assert "node 0 (n1) was lost, and the batch script with it" in job.err
    login.slurm.ask("scontrol update node=n1 state=down reason=crashed")
    assert job.finish().out == "[n2] alone on n2\n"
