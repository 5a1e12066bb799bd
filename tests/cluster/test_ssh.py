"""`longboat submit` through real sshd hosts."""

import fcntl
import json
import os
import re
import select
import shutil
import signal
import subprocess
from pathlib import Path

import ctr_job
import pytest
from harness import FOREVER, LONGBOAT, files_like, read_each, wait_until
from interrupts import interrupt_as_timeout_does
from sshd import USER, Site

AWKWARD = 'it\'s "a" $HOME `id` \\ ! * 船\n  second line'

# It writes marker files in the directory that all hosts share, and runs until NAME.finish is there.
WORKER = """
os.chdir(os.environ["SHARED"])
NAME = sys.argv[1] if sys.argv[1:] else "job"
ALIAS = os.environ["HOST_ALIAS"]

def note(number, frame):
    tell(f"{NAME}.signalled.{ALIAS}", number)
    if NAME != "stubborn":
        sys.exit(0)

signal.signal(signal.SIGINT, note)
signal.signal(signal.SIGTERM, note)
subprocess.Popen(["sleep", "3600"], start_new_session=True)
print("hello from", ALIAS, flush=True)
tell(f"{NAME}.of{os.environ['WORLD_SIZE']}.{ALIAS}")
wait_for(f"{NAME}.finish")
"""


@pytest.fixture
def site(box, network):
    site = Site(box, network)
    yield site
    try:
        site.box.await_silence()  # an agent ends just after its login
    finally:
        site.close()


def await_file(site, *names):
    wait_until(lambda: all((site.shared / name).exists() for name in names))


def job_id(job):
    return wait_until(lambda: re.search(r"job (\S+) runs on", job.err))[1]


def is_full(pipe):
    with Path(pipe).open("wb") as end:
        return not select.select([], [end], [], 0)[1]


def command_lines():
    return read_each("/proc", "cmdline").values()


def test_the_ctr_job_trains_on_hosts_that_have_nothing(site, box):
    hosts = site.host("one", "tcsh"), site.host("two", "fish")
    ctr_job.lay_out(box.path)
    (box.path / "liblongboat.so.0").unlink()
    site.backend(servers=2, trainers=2, files=ctr_job.FILES)
    job = site.submit("-m config.yaml --mode cluster").finish()
    ctr_job.check(job.out)
    assert "copying Longboat" in job.err and "Welcome" not in job.out + job.err
    assert [host.logins for host in hosts] == [1, 1]
    assert f"its files are in {site.home}/longboat-jobs/{job_id(job)}" in job.err
    assert all((host.jobs / job_id(job) / "logs").is_dir() for host in hosts)
    assert not [path for host in hosts for path in host.jobs.rglob("token")]


def test_pytorch_trains_over_ipv6_on_the_slots_of_a_hostfile(site, box, network):
    network.ipv6 = True
    site.laptop.ip(f"addr add {site.laptop.address6}/64 dev net1 nodad")
    first, _ = site.host("one"), site.host("two")
    (box.path / "hosts").write_text(f"{USER}@[{first.machine.address6}]:1\r\ntwo slots=1 # a\r\n")
    script = box.script("""
        import longboat, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        weight = torch.zeros(1, requires_grad=True)
        for step in range(50):
            weight.grad = None
            (weight - 2 * dist.get_rank()).square().backward()
            dist.all_reduce(weight.grad)
            weight.data -= 0.1 * weight.grad
            longboat.heartbeat(step)
        print(f"weight {weight.item():.3f}", longboat.__file__)
        dist.destroy_process_group()
    """)
    site.backend()
    job = site.submit("--hostfile hosts -- torchrun", script).finish()
    assert job.out.count(f"weight 1.000 {site.home}/longboat-jobs/.releases/") == 2


def test_text_arrives_unchanged_and_a_release_is_copied_once(site, box):
    first = site.host("one", "tcsh")
    site.host("two", "fish", home=first.home)
    (box.path / "data").mkdir()
    (box.path / "data" / AWKWARD).write_bytes(bytes(range(256)) * 3000)
    (box.path / "data" / "empty").touch(0o600)
    script = box.script("""
        import longboat
        assert longboat.Fleet
        files = {path.name: path.read_bytes().hex() for path in Path("data").iterdir()}
        seen = [sys.argv[1:], os.environ["TEXT"], files, os.environ["LOCAL_WORLD_SIZE"]]
        tell(f"seen.{os.environ['RANK']}", seen)
    """)
    directory = "my jobs/it's $x! 船"
    ssh = {"hosts": ["one:2", "two"], "folder": f"~/{directory}"}
    site.backend(ssh, env={"TEXT": AWKWARD}, files=["data"])
    job = site.submit("-- torchrun", script, AWKWARD, "", "-x").finish()
    work = first.home / directory / job_id(job)
    files = {AWKWARD: (bytes(range(256)) * 3000).hex(), "empty": ""}
    assert [json.loads((work / f"seen.{rank}").read_text()) for rank in range(3)] == [
        [[AWKWARD, "", "-x"], AWKWARD, files, slots] for slots in "221"
    ]
    assert (work / "data" / "empty").stat().st_mode & 0o777 == 0o600

    (first.home / "mine").mkdir()
    (first.home / "mine" / "kept").touch()
    site.backend(ssh, directory="~/mine", files=["worker.sh"])
    again = site.submit("-- torchrun --no-python", box.shell_script("exit 255")).finish(255)
    assert "copying Longboat" not in again.err and again.err.count("job failed") == 1
    assert sorted(path.name for path in (first.home / "mine").iterdir()) == ["kept", "worker.sh"]
    assert len(list((first.home / directory / ".releases").iterdir())) == 1


@pytest.mark.parametrize(
    ("program", "library"),
    [
        ("bin/longboat", "lib/python3.11/site-packages/longboat/liblongboat.so"),
        ("bin/longboat", "lib/x86_64-linux-gnu/liblongboat.so.0"),
        ("longboat/longboat-program", "longboat/liblongboat.so"),
    ],
)
def test_the_library_is_found_however_longboat_was_installed(box, tmp_path, program, library):
    for source, name in (LONGBOAT, program), (Path(LONGBOAT).with_name("liblongboat.so"), library):
        (tmp_path / "[prefix]" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, tmp_path / "[prefix]" / name)
    line = "submit --dry-run --hosts me@a:2,b,b,b -- torchrun"
    job = box.run(line, box.script(""), program=[tmp_path / "[prefix]" / program])
    assert "python/longboat/liblongboat.so\n" in job.out and "longboat.libs/libuv" in job.out
    assert re.search(r"node 0, with --nproc_per_node=2: ssh .* me@a 'exec /bin/sh'", job.out)
    assert "node 1, with --nproc_per_node=3" in job.out


def test_old_consoles_and_releases_go_unless_a_job_has_them(site, box):
    host = site.host("one")
    nodes, releases = host.jobs / ".nodes", host.jobs / ".releases"
    for name in "ended", "running", "recent":
        (releases / name / "bin").mkdir(parents=True)
        (releases / name / "bin" / "longboat").touch()
        (nodes / name).mkdir(parents=True)
        (nodes / name / "release").symlink_to(f"../../.releases/{name}")
        (nodes / name / "lock").touch()
    shutil.copytree(releases / "ended", releases / "arriving")
    others = host.jobs / "ended", nodes / "foreign", releases / "foreign"
    for directory in others:
        directory.mkdir()
    for path in host.jobs.rglob("*"):
        if path != nodes / "recent":
            os.utime(path, (0, 0))
    os.utime(releases / "arriving")
    site.backend()
    with (nodes / "running" / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        own = job_id(site.submit("-- torchrun", box.script("")).finish()) + ".0"
        site.box.await_silence()
    for directory in others:
        directory.rmdir()
    assert {path.name for path in nodes.glob("[!.]*")} == {"running", "recent", own}
    used = (nodes / own / "release").resolve(strict=True).name
    assert {path.name for path in releases.iterdir()} == {"running", "recent", "arriving", used}


def test_of_an_old_working_dir_only_what_the_job_wrote_stays(site, box):
    host = site.host("one")
    for name in "data/deep/part", "model/weights", "model/base/part", "moved/part", "helper.py":
        (box.path / name).parent.mkdir(parents=True, exist_ok=True)
        (box.path / name).write_text("'sent'")
    script = box.script("""
        import helper
        if "trains" in sys.argv:
            Path("model/weights").write_text("'mine'")
            Path("checkpoint").touch()
            os.rename("moved", "kept")
            os.symlink("kept", "moved")
    """)

    def run(*words, **keys):
        site.backend(**keys)
        name = job_id(site.submit("-- torchrun", script, *words).finish())
        site.box.await_silence()
        return name

    def files_of(name):
        return {str(path.relative_to(host.jobs / name)) for path in (host.jobs / name).rglob("*")}

    trained, idle, reused, unseen = (run(word, files=".") for word in ("trains", *"---"))
    # As for a node that still runs on a host whose locks cannot be seen from this one.
    record = host.jobs / ".nodes" / f"{unseen}.0"
    (record / "status").unlink()
    inventory = json.loads((record / "inventory.json").read_text())
    (record / "inventory.json").write_text(json.dumps({**inventory, "host": "another"}))
    for path in (host.jobs / ".nodes").rglob("*"):
        os.utime(path, (0, 0), follow_symlinks=False)
    whole = files_of(idle)
    assert {"data/deep/part", "__pycache__"} <= whole

    run(directory=f"~/longboat-jobs/{reused}")
    model = {"model", "model/weights", "model/base", "model/base/part"}
    assert files_of(trained) == {*model, "checkpoint", "kept", "kept/part", "moved"}
    assert not (host.jobs / idle).exists() and not list(host.jobs.glob(f".nodes/{idle}.*"))
    assert files_of(reused) == files_of(unseen) == whole


def test_newer_files_in_the_users_directory_are_kept(site, box):
    mine = site.host("one").home / "mine"
    mine.mkdir()
    for name in "older", "newer", "same":
        (box.path / name).write_text("sent")
        os.utime(box.path / name, (20, 20))
        (mine / name).write_text("there")
    os.utime(mine / "older", (10, 10))
    (mine / "target").write_text("sent")
    (mine / "same").unlink()
    (mine / "same").symlink_to("target")
    (box.path / ".env").touch()
    site.backend(directory="~/mine", files=".")
    job = site.submit("-- torchrun", box.script("")).finish()
    assert [(mine / name).read_text() for name in ("older", "newer")] == ["sent", "there"]
    assert f"keeps them: {site.home}/mine/newer;" in job.err
    assert (mine / "same").is_symlink() and not list(mine.glob(".*"))


def impostor(site, name, text):
    path = site.directory / name
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return {path: Path(shutil.which(name)).resolve()}


def test_every_unusable_host_is_named_and_nothing_is_left(site, box):
    good = site.host("good")
    site.host("down").power_off()
    site.host("old", mounts=impostor(site, "getconf", "echo glibc 2.17"))
    site.host("mac", mounts=impostor(site, "uname", "echo Darwin"))
    site.backend({"hosts": "good, down, old, mac, nameless"}, nodes="2:5")
    job = site.submit("-- run", box.script("")).finish(125)
    assert "down: ssh cannot log in: ssh: connect to host" in job.err
    assert "old: it has glibc 2.17, and this Longboat needs glibc 2." in job.err
    assert "mac: it is Darwin" in job.err and "nameless: ssh cannot log in" in job.err
    assert "4 of 5 hosts cannot be used" in job.err
    assert list(good.home.iterdir()) == [] and list(box.state.glob("submitted/*")) == []


def test_a_silent_host_is_given_up(site, box):
    site.host("silent").machine.firewall("tcp dport 22 drop")
    site.backend({"login_timeout": 1})
    job = site.submit("-- run", box.script("")).finish(125)
    assert "silent: it has not answered in 1 s" in job.err


def test_a_login_that_a_busy_sshd_drops_is_tried_again(site, box):
    host = site.host("busy", MaxStartups=1)
    hold = f"exec 3<>/dev/tcp/{host.machine.address}/22; head -n1 <&3; cat"
    # sshd logs few of its drops, so a wrapper tells when the first login has failed.
    wrapper = box.shell_script(f'ssh "$@" || {{ touch {box.path}/dropped; exit 255; }}', "wrapper")
    site.backend({"command": wrapper})
    with subprocess.Popen(site.laptop.command("bash", "-c", hold), stdin=-1, stdout=-1) as other:
        assert other.stdout.readline().startswith(b"SSH-2.0")
        job = site.submit("-- run", box.script(""))
        wait_until((box.path / "dropped").exists)
    job.finish()


def test_a_submission_that_fails_late_or_is_interrupted_leaves_nothing(site, box):
    hosts = site.host("one"), site.host("two")
    script = box.script("")
    hosts[0].machine.firewall("tcp dport 41000-41100 reject with tcp reset")
    site.backend()
    job = site.submit("-- run --port-range 41000:41100", script).finish(125)
    assert re.search(
        r"two: it cannot reach port 41\d+ on node 0, one .*Connection refused", job.err
    )
    assert [list(host.home.iterdir()) for host in hosts] == [[], []]

    (hosts[0].home / "mine").mkdir()
    site.backend(directory="mine", files=[script])
    assert "two: cannot work in the directory" in site.submit("-- run", script).finish(125).err
    assert [[path.name for path in host.home.rglob("*")] for host in hosts] == [["mine"], []]

    with (box.path / "huge").open("w") as huge:
        huge.truncate(2 << 30)
    site.backend(files=["huge"])
    job = site.submit("-- run", script)
    wait_until(lambda: all(list(host.jobs.glob("worker-*/.*")) for host in hosts))
    os.killpg(job.pid, signal.SIGINT)
    job.finish(130)
    assert [[path.name for path in host.home.rglob("*")] for host in hosts] == [["mine"], []]
    assert list(box.state.glob("submitted/*")) == []


def test_ctrl_c_and_kill_end_one_job_and_no_other(site, box):
    hosts = site.host("one"), site.host("two")
    site.open_control_master("two")
    site.backend(launcher=f"--shutdown-timeout {FOREVER}")
    script = box.script(WORKER)
    names = "stubborn", "killed", "bystander"
    stubborn, killed, bystander = (site.submit("-- torchrun", script, name) for name in names)
    await_file(site, *(f"{name}.of2.{host.alias}" for name in names for host in hosts))
    tokens = {path.read_bytes() for path in hosts[0].jobs.rglob("token")}
    assert len(tokens) == 3
    assert not [line for line in command_lines() for token in tokens if token in line]

    interrupt_as_timeout_does(stubborn)
    await_file(site, "stubborn.signalled.one", "stubborn.signalled.two")
    assert (site.shared / "stubborn.signalled.two").read_text() == str(int(signal.SIGINT))
    killed.send(signal.SIGKILL)
    killed.finish(-signal.SIGKILL)
    await_file(site, "killed.signalled.one", "killed.signalled.two")
    wait_until(lambda: len(files_like(hosts[0].jobs, "token")) == 2)
    assert stubborn.process.poll() is None
    os.killpg(stubborn.pid, signal.SIGINT)
    assert "was lost" not in stubborn.finish(130).err

    assert not list(site.shared.glob("bystander.signalled.*"))
    (site.shared / "bystander.finish").touch()
    assert "[two] hello from two" in bystander.finish().out
    assert hosts[1].logins == 1
    site.box.await_silence()


def test_a_lost_link_ends_a_job_whose_setup_swallowed_ctrl_c(site, box):
    site.host("one")
    site.backend(
        setup='trap "go=1" INT; touch "$SHARED/set"; until [ "$go" ]; do sleep .1 || :; done'
    )
    job = site.submit("-- torchrun", box.script(WORKER))
    await_file(site, "set")
    job.send(signal.SIGINT)
    await_file(site, "job.of1.one")
    job.send(signal.SIGKILL)
    job.finish(-signal.SIGKILL)
    site.box.await_silence()


def test_ctrl_c_reaches_a_job_whose_output_nobody_reads(site, box):
    site.host("one")
    site.backend()
    script = box.script('print("x" * 200_000)\n' + WORKER)
    job = site.submit("-- torchrun", script, stdout=subprocess.PIPE)
    await_file(site, "job.of1.one")
    wait_until(lambda: is_full(f"/proc/{job.pid}/fd/1"))
    job.send(signal.SIGINT)
    await_file(site, "job.signalled.one")
    job.process.communicate()
    assert "stopping the job" in job.finish(130).err


def test_a_pager_holds_no_job_up_and_a_silent_link_ends_it(site, box):
    site.host("one"), site.host("two")
    site.backend({"link_timeout": 2})
    body = 'print("x" * 200_000)\ntime.sleep(3)\n' + WORKER
    job = site.submit("-- torchrun", box.script(body), stdout=subprocess.PIPE)
    await_file(site, "job.of2.one", "job.of2.two")
    assert not list(site.shared.glob("*.signalled.*"))
    site.laptop.cut_off()
    job.process.communicate()
    assert "one: it has not answered in 2 s" in job.finish(125).err
    await_file(site, "job.signalled.one", "job.signalled.two")
    site.box.await_silence()


def test_an_elastic_job_outlives_any_host_but_the_first(site, box):
    hosts = {alias: site.host(alias) for alias in ("one", "two", "three", "four")}
    site.host("down").power_off()
    site.backend({"hosts": ["down", *hosts]}, nodes="2:3")
    job = site.submit("-- torchrun", box.script(WORKER))
    wait_until(lambda: len(list(site.shared.glob("job.of3.*"))) == 3)
    assert "down: ssh cannot log in" in job.err and "4 hosts, 1 of them spare" in job.err
    members = [path.suffix[1:] for path in site.shared.glob("job.of3.*") if path.suffix != ".one"]
    (spare,) = set(hosts) - {"one", *members}
    hosts[members[0]].power_off()
    await_file(site, f"job.of3.{spare}")
    hosts[members[1]].power_off()
    await_file(site, "job.of2.one", f"job.of2.{spare}")
    hosts["one"].power_off()
    assert f"{members[0]}: the link to it was lost" in job.finish(125).err
    assert "node 0, which coordinates the job, is gone" in job.err
    site.box.await_silence()


def test_a_node_that_cannot_start_is_not_waited_for(site, box):
    site.host("one"), site.host("two")
    site.backend(setup='test "$HOST_ALIAS" = one')
    job = site.submit("-- torchrun", box.script("")).finish(125)
    assert "[two] longboat: setup ended with status 1" in job.err
    assert "only 1 of the 2 nodes" in job.err


@pytest.mark.parametrize(
    ("nodes", "failing", "status"),
    [(3, "one", 125), (3, "two", 125), ("2:3", "two three", 125), ("2:3", "two", 0)],
)
def test_a_detached_job_waits_for_no_node_whose_setup_failed(site, box, nodes, failing, status):
    site.host("one"), site.host("two"), site.host("three")
    setup = f'case "{failing}" in *$HOST_ALIAS*) false; esac'
    launcher = f"--join-timeout {FOREVER} --rdzv-conf last_call_timeout=3"
    site.backend(nodes=nodes, setup=setup, launcher=launcher)
    id_ = site.submit("--detach -- torchrun", box.script("")).finish().out.strip()
    site.box.await_silence()
    assert json.loads(site.run(f"status --json {id_}").out)["submission"]["status"] == status


def test_a_detached_job_stops_a_spare_that_is_still_in_setup(site, box):
    site.host("one"), site.host("two")
    setup = f'test "$HOST_ALIAS" = one || sleep {FOREVER}'
    launcher = "--rdzv-conf last_call_timeout=1"
    site.backend({"link_timeout": 2}, nodes="1:2", setup=setup, launcher=launcher)
    id_ = site.submit("--detach -- torchrun", box.script("")).finish().out.strip()
    site.box.await_silence()
    assert json.loads(site.run(f"status --json {id_}").out)["submission"]["status"] == 0


def test_listed_nodes_behind_a_jump_host_end_with_the_one_that_failed(site, box):
    hosts = site.host("one"), site.host("two")
    site.config.write_text(site.config.read_text() + "Host two\n  ProxyJump one\n")
    site.backend({"parallel": 1})
    ips = ",".join(host.machine.address for host in hosts)
    job = site.submit(f"-- run --ips {ips}", box.script("sys.exit(9) if RANK else hang()"))
    assert "only 1 of the 2 nodes" in job.finish(9).err
    assert [host.logins for host in hosts] == [2, 1]


def test_detached_listed_nodes_end_with_a_failure_and_not_with_a_success(site, box):
    hosts = [site.host(alias) for alias in ("one", "two", "three", "four")]
    site.backend()
    script = box.script("""
        os.chdir(os.environ["SHARED"])
        ready()
        wait_for(f"end.{RANK}")
        sys.exit(0 if RANK == 1 else 9)
    """)
    line = f"--detach -- run --ips {','.join(host.machine.address for host in hosts)}"
    id_ = site.submit(line, script).finish().out.strip()
    await_file(site, *(f"ready.{rank}" for rank in range(4)))
    (site.shared / "end.1").touch()
    wait_until(lambda: files_like(hosts[1].jobs, "status"))
    (site.shared / "end.2").touch()
    site.box.await_silence()
    assert json.loads(site.run(f"status --json {id_}").out)["submission"]["status"] == 9
    consoles = [next(host.jobs.rglob("console")).read_text() for host in hosts]
    assert ["another node has failed" in text for text in consoles] == [True, False, False, True]


def test_a_detached_job_outlives_its_links_and_is_reached_by_its_id(site, box):
    site.host("one", "bash"), site.host("two")
    site.backend({"link_timeout": 2})
    id_ = site.submit("--detach -- torchrun", box.script(WORKER)).finish().out.strip()
    site.laptop.cut_off()
    await_file(site, "job.of2.one", "job.of2.two")
    site.laptop.reconnect()
    status = json.loads(site.run(f"status --json {id_}").out)
    assert (status["state"], len(status["ranks"])) == ("running", 2)
    assert "hello from two" in site.run(f"logs {id_}").out
    site.run(f"stop {id_}")
    await_file(site, "job.signalled.one", "job.signalled.two")
    site.box.await_silence()
    logs = site.run(f"logs {id_}").out
    assert "hello from one" in logs and "hello from two" in logs and "Welcome" not in logs
    assert json.loads(site.run(f"status --json {id_}").out)["submission"]["status"] == 143


def test_an_ended_jobs_rank_is_found_on_its_host_and_the_report_comes_last(site, box):
    site.host("one", "bash"), site.host("two")
    site.backend(setup="true")
    script = box.script("print('hello', RANK, flush=True); sys.exit(4) if RANK else hang()")
    job = site.submit("-- run", script).finish(4)
    assert all(line.startswith("  ") for line in job.report.splitlines()[1:])
    assert "Welcome" not in job.out
    assert site.run(f"logs --rank 1 {job_id(job)}").out == "hello 1\n"


def test_a_detached_job_ends_when_its_first_host_falls_silent(site, box):
    first, _ = site.host("one"), site.host("two")
    site.backend({"link_timeout": 2}, launcher="--max-restarts 1 --node-timeout 5")
    id_ = site.submit("--detach -- torchrun", box.script(WORKER)).finish().out.strip()
    await_file(site, "job.of2.one", "job.of2.two")
    first.machine.cut_off()
    first.power_off()
    site.box.await_silence()
    first.machine.reconnect()
    submission = json.loads(site.run(f"status --json {id_}").out)["submission"]
    assert submission["status"] == 125 and "one: ssh cannot log in" in submission["detail"]
    logs = site.run(f"logs {id_}")
    assert "--rejoin-timeout" in logs.out
    assert "its output is missing" in logs.err


def test_a_detached_job_ends_when_too_few_hosts_are_left(site, box):
    hosts = [site.host(alias) for alias in ("one", "two", "three")]
    site.backend({"link_timeout": 2}, nodes="2:3")
    id_ = site.submit("--detach -- torchrun", box.script(WORKER)).finish().out.strip()
    await_file(site, *(f"job.of3.{host.alias}" for host in hosts))
    hosts[2].power_off()
    await_file(site, "job.of2.one", "job.of2.two")
    hosts[1].power_off()
    site.box.await_silence()
    assert json.loads(site.run(f"status --json {id_}").out)["submission"]["status"] == 125


def test_stop_warns_that_a_first_host_out_of_reach_may_train_on_alone(site, box):
    first, _ = site.host("one"), site.host("two")
    site.backend(nodes="1:2")
    id_ = site.submit("--detach -- torchrun", box.script(WORKER)).finish().out.strip()
    await_file(site, "job.of2.one", "job.of2.two")
    first.machine.firewall("tcp dport 22 reject with tcp reset")
    assert "its ranks may run on" in site.run(f"stop --timeout 0.1 {id_}", status=124).err
    await_file(site, "job.of1.one")
    (site.shared / "job.finish").touch()


def test_a_job_with_etcd_outlives_its_first_host(site, box, new_etcd):
    first, _ = site.host("one"), site.host("two")
    site.backend(nodes="1:2", launcher="--node-timeout 5")
    line = f"-- run --master etcd://{new_etcd(1).start().endpoints}"
    job = site.submit(line, box.script(WORKER))
    await_file(site, "job.of2.one", "job.of2.two")
    first.power_off()
    await_file(site, "job.of1.two")
    (site.shared / "job.finish").touch()
    assert "one: the link to it was lost" in job.finish().err
