"""etcd's access control, what Longboat keeps there, and Paddle's legacy elastic form."""

import json
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from failures import cause_of, shared_failure
from harness import DUMP, FOREVER, LONGBOAT, column, wait_until
from nodes import REPORTER, Nodes, await_words

PROXY = {"http_proxy": "http://10.77.0.99:1", "https_proxy": "http://10.77.0.99:1"}


def form_a_pair(box, network, line, env=None):
    nodes = Nodes(box, f"{line} --nnodes 2")
    for name in "ab":
        nodes.join(name, program=network.host().longboat, env={**PROXY, **(env or {})})
    return nodes


def make_certificates(directory, address):
    def make(name, extras):
        words = f"""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2
            -subj /CN={name} -keyout {name}.key -out {name}.pem {extras}"""
        subprocess.run(words.split(), cwd=directory, check=True, capture_output=True)

    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    make("ca", "")
    make("other-ca", "")
    make("server", f"{signed} -addext subjectAltName=IP:{address}")
    make("client", signed)


def test_tls_with_client_certificates(box, network, new_etcd):
    make_certificates(box.path, "10.77.0.1")
    files = {"cert-file": "server.pem", "key-file": "server.key", "trusted-ca-file": "ca.pem"}
    flags = ["--client-cert-auth", *(f"--{flag}={box.path / name}" for flag, name in files.items())]
    etcd = new_etcd(1, flags, "https")
    files = {"cert": "client.pem", "key": "client.key", "cacert": "ca.pem"}
    etcd.client_flags = [f"--{flag}={box.path / name}" for flag, name in files.items()]
    line = f"run --master etcd://{etcd.start().endpoints}"
    own = "--etcd-cert client.pem --etcd-key client.key"
    form_a_pair(box, network, f"{line} --etcd-cacert ca.pem {own}").finish()

    conf = "protocol=https,ca_cert=ca.pem,ssl_cert=client.pem,ssl_cert_key=client.key"
    torchrun = f"torchrun --rdzv-backend etcd-v2 --rdzv-endpoint {etcd.endpoints}"
    form_a_pair(box, network, f"{torchrun} --rdzv-conf {conf},etcd_prefix=/mine").finish()
    assert etcd.get("/mine/none/generation") == {"version": 1, "status": 0}

    options = {"program": network.host().longboat, "status": 2}
    for flags in (f"--etcd-cacert other-ca.pem {own}", "--etcd-cacert ca.pem"):
        refused = box.run(f"{line} --nnodes 2 {flags}", box.script(DUMP), **options)
        assert "certificate" in refused.err.splitlines()[-1]

    # The system's authorities count only where none is named.
    trust = """mount -t tmpfs none /etc/ssl/certs && cp ca.pem /etc/ssl/certs &&
        openssl rehash /etc/ssl/certs && exec "$0" "$@" """
    trusting = network.host().command("sh", "-c", trust, LONGBOAT)
    wrong = f"{line} --nnodes 2 --join-timeout 5 --etcd-cacert other-ca.pem {own}"
    assert "certificate" in box.run(wrong, "worker.py", program=trusting, status=2).err

    plain = box.start(f"{line} --nnodes 2", "worker.py", program=options["program"])
    await_words(plain, "if it serves TLS, give --etcd-cacert")
    plain.send(signal.SIGTERM)
    plain.finish(143)

    assert all(etcd.ctl(step).returncode == 0 for step in ("user add root:word", "auth enable"))
    named = box.run(f"{line} --nnodes 2 --etcd-cacert ca.pem {own}", "worker.py", **options)
    assert "give a certificate with no common name" in named.err


def test_an_etcd_without_its_gateway_is_refused_at_once(box, network, new_etcd):
    etcd = new_etcd(1, ["--enable-grpc-gateway=false"]).start()
    line = f"run --master etcd://{etcd.endpoints} --nnodes 2 --join-timeout 5"
    job = box.run(line, box.script(DUMP), program=network.host().longboat, status=2)
    assert "enable-grpc-gateway: true" in job.err


@pytest.mark.parametrize(
    "answer",
    [None, (500, "auth: revision in header is old"), (400, "revision of auth store is old")],
)
def test_an_outdated_login_is_renewed_however_etcd_says_so(box, answer):
    logins = []

    class Gateway(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v3/auth/authenticate":
                logins.append(f"token{len(logins)}")
                self.reply(200, logins[-1], "token")
            elif self.headers["Authorization"] != "token0":
                self.reply(403, "the second login was used")
            elif answer:
                self.reply(*answer)

        def reply(self, status, text, key="message"):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({key: text}).encode())

    with HTTPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        line = f"run --master etcd://127.0.0.1:{server.server_port} --nnodes 2 --etcd-user me"
        job = box.start(
            f"{line} --join-timeout 20", box.script(DUMP), env={"LONGBOAT_ETCD_PASSWORD": "x"}
        )
        job.process.wait()
        server.shutdown()
    assert "the second login was used" in job.finish(2).err


def test_passwords(box, network, new_etcd):
    etcd = new_etcd(1, ["--auth-token=simple", "--bcrypt-cost=4"]).start()
    unasked = (
        f"run --master etcd://{etcd.endpoints} --etcd-user me --nnodes 1:2 --elastic_timeout 0"
    )
    env = {"LONGBOAT_ETCD_PASSWORD": "any"}
    box.run(f"{unasked} --join-timeout 20 true", env=env, program=network.host().longboat)
    for line in (
        "user add root:rootword",
        "user add trainer:s3cr3t-word",
        "role add jobs",
        "role grant-permission --prefix jobs readwrite /longboat/mine/",
        "user grant-role trainer jobs",
        "auth enable",
    ):
        assert etcd.ctl(line).returncode == 0
    (box.path / "password").write_bytes(b"s3cr3t-word\r\n")
    line = f"run --master etcd://{etcd.endpoints} --etcd-user trainer --job_id mine"
    nodes = form_a_pair(box, network, f"{line} --etcd-password-file password --max_restart 1")
    nodes.generation(0, 2)
    # This voids the coordinator's login, which it needs for the next generation.
    assert etcd.ctl("--user root:rootword auth disable").returncode == 0
    assert etcd.ctl("auth enable").returncode == 0
    box.touch("fail.0.0")
    nodes.generation(1, 2)
    assert all("s3cr3t" not in job.err for job in nodes.finish())

    options = {"program": network.host().longboat, "status": 2}
    for flags, password, words in [
        (line, "guess", "authentication failed"),
        (f"{line} --job_id theirs", "s3cr3t-word", "permission denied"),
        (f"run --master etcd://{etcd.endpoints}", None, "user name is empty; log in with"),
    ]:
        env = {"LONGBOAT_ETCD_PASSWORD": password}
        assert words in box.run(f"{flags} --nnodes 2", nodes.script, env=env, **options).err


def test_jobs_share_an_etcd_and_an_id_can_be_used_again(box, network, new_etcd):
    etcd = new_etcd(1).start()
    hosts = network.host(), network.host()
    script = box.script('print("generation", os.environ["LONGBOAT_GENERATION"])')
    line = f"run --master etcd://10.77.0.1:1,{etcd.endpoints} --nnodes 2 --node-timeout {FOREVER}"
    for _ in range(2):
        jobs = [
            box.start(
                f"{line} --job_id {name} --log_dir {name}{host.name}", script, program=host.longboat
            )
            for name in ("job", "job2")
            for host in hosts
        ]
        assert all(job.finish().out == "generation 0\n" for job in jobs)
    assert etcd.get("/longboat/job/coordinator") is None


def test_each_node_may_call_its_own_member_on_loopback(box, new_etcd):
    etcd = new_etcd(2).start()
    nodes = Nodes(box, "run --master etcd://localhost:2379 --nnodes 2")
    for name, host in zip("ab", etcd.hosts):
        nodes.join(name, program=host.longboat)
    assert set(column(nodes.generation(0, 2), "MASTER_ADDR")) == {etcd.hosts[0].address}
    nodes.finish()


def test_workers_inherit_no_socket_to_etcd(box, network, new_etcd):
    line = f"run --master etcd://{new_etcd(1).start().endpoints} --nnodes 1:2 --elastic_timeout 0"
    job = box.run(f"{line} ls -l /proc/self/fd/", program=network.host().longboat)
    assert "pipe" in job.out and "socket" not in job.out


def test_a_newer_format_and_an_absent_etcd_are_named(box, network, new_etcd):
    etcd = new_etcd(1).start()
    etcd.ctl('put /longboat/default/generation {"version":2}')
    line = f"run --master etcd://{etcd.endpoints} --nnodes 2"
    options = {"program": network.host().longboat}
    assert "format version 2" in box.run(line, box.script(DUMP), status=2, **options).err
    etcd.close()
    waited = box.run(f"{line} --join-timeout 3", box.script(DUMP), status=124, **options)
    assert f"etcd at {etcd.endpoints}: " in waited.err.splitlines()[-1]


def test_a_job_pauses_while_etcd_is_away(box, network, new_etcd):
    etcd = new_etcd(1).start()
    nodes = form_a_pair(box, network, f"run --master etcd://{etcd.endpoints} --node-timeout 6")
    nodes.generation(0, 2)
    etcd.close()
    await_words(nodes.jobs["b"], "stopping the workers")
    etcd.start()
    assert nodes.names(1, 2) == "ab"
    nodes.finish()


def test_an_outage_that_ends_a_newcomer_does_not_end_the_job(box, network, new_etcd):
    """It outlasts --join-timeout, and etcd then refuses the nodes for a while."""
    etcd = new_etcd(1).start()
    line = f"run --master etcd://{etcd.endpoints} --nnodes 2 --node-timeout 4 --join-timeout 5"
    nodes = Nodes(box, line)
    *hosts, late = (network.host() for _ in range(3))
    for host in hosts:
        nodes.start(host.name, program=host.longboat)
    order = nodes.names(0, 2)
    etcd.close()
    for job in nodes.jobs.values():
        await_words(job, "however long that takes: etcd at ")
    newcomer = box.start(line, nodes.script, program=late.longboat)
    newcomer.finish(124)
    etcd.flags = ["--enable-grpc-gateway=false"]
    etcd.start()
    for name in nodes.jobs:
        wait_until(lambda name=name: "enable-grpc-gateway" in box.run(f"status log/{name}").out)
    etcd.close()
    etcd.flags = []
    etcd.start()
    assert nodes.names(1, 2) == order
    assert column(nodes.generation(1, 2), "LONGBOAT_RESTART_COUNT") == ["0", "0"]
    nodes.finish()


@pytest.mark.parametrize("how", ["finished", "stopped", "signalled"])
def test_a_node_that_was_cut_off_carries_on_unless_the_job_has_ended(box, network, new_etcd, how):
    etcd = new_etcd(1).start()
    line = f"run --master etcd://{etcd.endpoints} --nnodes 1:2 --node-timeout 4"
    nodes = Nodes(box, line)
    first, second = network.host(), network.host()
    nodes.join("a", program=first.longboat)
    nodes.join("b", program=second.longboat)
    nodes.generation(0, 2)
    second.cut_off()
    nodes.generation(1, 1)
    status = 0 if how == "finished" else 128 + signal.SIGTERM
    if how == "finished":
        box.touch("finish")
    elif how == "stopped":
        box.run("stop log/a")
    else:
        nodes.jobs["a"].send(signal.SIGTERM)
    nodes.jobs.pop("a").finish(status)
    second.reconnect()
    if how == "signalled":
        assert nodes.names(2, 1) == "b"
        nodes.finish()
    else:
        assert "while this node was out of touch" in nodes.jobs["b"].finish(status).err


def legacy(box, network, etcd, size, script=REPORTER):
    line = f"run --elastic_server {etcd.endpoints} --job_id old --np {size}"
    hook = box.shell_script('echo "$PADDLE_TRAINERS" >>"hook.$NODE"; exit 1', "hook.sh")
    nodes = Nodes(box, f"{line} --elastic_pre_hook {hook}", script)
    return nodes, lambda name: nodes.join(name, program=network.host().longboat)


def test_the_legacy_form_scales_and_runs_its_hook_before_each_start(box, network, new_etcd):
    nodes, add = legacy(box, network, new_etcd(1).start(), "2:3")
    for name in "abc":
        add(name)
    nodes.generation(0, 3)
    nodes.jobs["b"].send(signal.SIGTERM)
    nodes.jobs.pop("b").finish(143)
    workers = nodes.generation(1, 2)
    endpoints = ",".join(column(workers, "PADDLE_CURRENT_ENDPOINT"))
    assert column(workers, "PADDLE_TRAINER_ID") == ["0", "1"]
    assert set(column(workers, "DISTRIBUTED_TRAINER_ENDPOINTS")) == {endpoints}
    assert box.read("hook.c").split() == ["10.77.0.2,10.77.0.3,10.77.0.4", "10.77.0.2,10.77.0.4"]
    assert all("the pre-hook failed with status 1" in job.err for job in nodes.finish())


@pytest.mark.parametrize(("size", "status"), [("2", 101), ("1:2", 7)])
def test_the_legacy_forms_exit_codes(box, network, new_etcd, size, status):
    script = """
        generation = int(os.environ["LONGBOAT_GENERATION"])
        sys.exit(102 if generation < 2 else 7) if RANK else hang()
    """
    nodes, add = legacy(box, network, new_etcd(1).start(), size, script)
    add("a"), add("b")
    failure = shared_failure(nodes, status)
    assert cause_of(failure) == (1, "exit") and failure["cause"]["exit_code"] == 7
    for name in "ab":
        steps = column(nodes.events(name, "attempt_failed"), "next")
        assert column(steps, "asked_for") == [True, True, False]
