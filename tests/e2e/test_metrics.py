import re
import socket
import subprocess
from http.client import HTTPConnection

from fleets import PACKAGE, fleet_script, start_fleet, sums
from harness import ROOT, wait_until
from nodes import Nodes, await_words

SENDS_HEARTBEATS = """
import longboat

if ATTEMPT == 0:
    raise ValueError("boom") if RANK else hang()
for step in range(8):
    longboat.heartbeat(step)
print("stepped", flush=True)
ready()
wait_for("finish")
"""


def endpoint_of(job):
    await_words(job, "metrics are at")
    host, port = re.search(r"metrics are at http://(.*):(\d+)/metrics", job.err).groups()
    return host, int(port)


def fetch(job, method="GET", path="/metrics"):
    connection = HTTPConnection(*endpoint_of(job))
    connection.request(method, path)
    response = connection.getresponse()
    return response.status, response.read().decode()


def samples_in(text):
    lines = [line for line in text.splitlines() if not line.startswith("#")]
    pairs = [line.rsplit(" ", 1) for line in lines]
    samples = {name[len("longboat_") :]: float(value) for name, value in pairs}
    assert len(samples) == len(lines)
    return samples


def scrape_until(job, name, value):
    """The first scrape that has that sample, which must satisfy promtool and be in the docs."""

    def matching():
        _, text = fetch(job)
        return samples_in(text).get(name) == value and text

    text = wait_until(matching)
    check = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert (check.returncode, check.stdout + check.stderr) == (0, "")
    page = (ROOT / "docs/reference/metrics.md").read_text()
    for family in re.findall(r"# TYPE longboat_(\w+)", text):
        assert f"`{family}`" in page
    return samples_in(text)


def test_a_job_is_scraped_after_a_failure(box):
    script = box.script(SENDS_HEARTBEATS, 'a"b\\c\nd.py')
    line = "run --nproc_per_node 2 --max_restart 3 --standby --metrics-port 0"
    job = box.start(line, script, env=PACKAGE)
    box.ready(2)
    rank = '{rank="1",role="trainer"}'
    samples = scrape_until(job, "standbys_ready", 2)
    expected = {
        'state{state="running"}': 1,
        'state{state="waiting"}': 0,
        "generation": 1,
        "nodes": 1,
        "restarts_total": 1,
        "max_restarts": 3,
        'failures_total{reason="exit"}': 1,
        'failures_total{reason="hung"}': 0,
        f"rank_up{rank}": 1,
        f"rank_standby_ready{rank}": 1,
        f"rank_step{rank}": 7,
    }
    assert {name: samples.get(name) for name in expected} == expected
    assert samples[f"rank_memory_bytes{rank}"] > 1 << 20
    assert 0 < samples["training_seconds"] < samples["wall_seconds"]
    assert f"rank_heartbeat_age_seconds{rank}" in samples
    assert any('script="a\\"b\\\\c\\nd.py"' in name for name in samples)
    box.touch("finish")
    job.finish()


def test_a_parameter_server_is_scraped(box):
    worker = """
        fleet.table(0).push(np.arange(1000), np.ones((1000, 2)))
        fleet.table(0).pull(np.arange(300))
        wait_for("finish")
    """
    script = fleet_script(box, {"tables": [sums()]}, worker)
    job = start_fleet(box, script, servers=1, trainers=1, flags="--metrics-port 0")
    server = '{rank="1",role="server"}'
    samples = scrape_until(job, f"server_pulled_keys_total{server}", 300)
    assert samples[f"server_rows{server}"] == samples[f"server_pushed_keys_total{server}"] == 1000
    box.touch("finish")
    job.finish()


def test_gpus_are_scraped(box, tmp_path):
    source = ROOT / "tests" / "e2e" / "fake_nvml.c"
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    (tmp_path / "gpus").write_text("1 busy 75\n")
    script = box.script('wait_for("finish")')
    job = box.start("run --metrics-port 0", script, env={"FAKE_NVML": tmp_path / "gpus"})
    busy = wait_until(lambda: re.search(r'gpu_busy_ratio{gpu="1".*}', fetch(job)[1]))[0]
    samples = scrape_until(job, busy, 0.75)
    assert samples[busy.replace("busy_ratio", "memory_capacity_bytes")] > 0
    box.touch("finish")
    job.finish()


def test_idle_clients_neither_stop_scrapes_nor_hold_up_the_job(box):
    script = box.script("""
        held = [os.readlink(fd) for fd in Path("/proc/self/fd").iterdir() if fd.exists()]
        tell(f"held.{ATTEMPT}", held)
        wait_for(f"go.{ATTEMPT}")
        sys.exit(ATTEMPT == 0)
    """)
    job = box.start("run --max_restart 1 --metrics-port 0", script)
    assert endpoint_of(job)[0] == "127.0.0.1"
    idle_clients = [socket.create_connection(endpoint_of(job)) for _ in range(100)]
    idle_clients[-1].sendall(b"GET /metr")
    assert fetch(job)[0] == 200
    assert fetch(job, "HEAD") == (200, "")
    assert fetch(job, "POST")[0] == 405
    assert fetch(job, path="/other")[0] == 404
    box.touch("go.0")
    assert not any(name.startswith("socket:") for name in box.told("held.1"))
    box.touch("go.1")
    job.finish()
    for client in idle_clients:
        client.close()


def test_each_node_serves_its_own_even_while_it_waits(box, port):
    nodes = Nodes(box, f"run --master 127.0.0.1:{port} --nnodes 2 --metrics-port 127.0.0.2:0")
    (first,) = nodes.join("a")
    assert endpoint_of(first)[0] == "127.0.0.2"
    assert "generation" not in scrape_until(first, 'state{state="waiting"}', 1)
    second, spare = nodes.join("bc")
    samples = scrape_until(second, 'rank_up{rank="1",role="trainer"}', 1)
    assert (samples["nodes"], samples["node_rank"]) == (2, 1)
    assert scrape_until(spare, 'state{state="spare"}', 1)["training_seconds"] == 0
    nodes.finish()


def test_a_bad_endpoint_is_refused(box):
    assert "--metrics-port" in box.refused("run --metrics-port localhost")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        script = box.script('tell("ran")')
        job = box.run(f"run --metrics-port {taken.getsockname()[1]}", script, status=2)
    assert "Address already in use" in job.err
    assert not (box.path / "ran").exists()
