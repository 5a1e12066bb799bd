"""The TCPStore that `longboat torchrun` hosts. tests/torch_versions has real clients."""

import os
import resource
import socket
import struct
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness import column, wait_until
from nodes import REPORTER, Nodes, await_words, supervisor_of

VALIDATE = struct.pack("=BI", 0, 0x3C85F7CE)
REPORTS_PORT = 'tell(f"port.{ATTEMPT}", int(os.environ["MASTER_PORT"])); wait_for("finish")'


def string(data):
    return struct.pack("=Q", len(data)) + data


def connect(port, host="127.0.0.1"):
    client = socket.create_connection((host, port))
    client.sendall(VALIDATE)
    return client


def receive(client, length):
    with client.makefile("rb", buffering=0) as stream:
        data = b""
        while len(data) < length and (more := stream.read(length - len(data))):
            data += more
        return data


def add(client, key, amount=1):
    client.sendall(b"\4" + string(key) + struct.pack("=q", amount))
    return struct.unpack("=q", receive(client, 8))[0]


def listening_on(port):
    """The addresses, as /proc writes them."""
    tables = [Path("/proc/net", name) for name in ["tcp", "tcp6"]]
    rows = [line.split() for table in tables if table.exists() for line in table.open()]
    return {row[1][:-5] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"}


LOOPBACK = {"0100007F", "0" * 24 + "01000000"}


def make_torch(directory, version, operations=None):
    headers = directory / "torch/include/torch/csrc/distributed/c10d"
    headers /= "store" if version >= "3" else ""
    headers.mkdir(parents=True)
    (directory / "torch/version.py").write_text(f"__version__ = '{version}'\n")
    if operations:
        text = f"enum class QueryType : uint8_t {{\n  {operations}\n}};\n"
        (headers / "TCPStoreBackend.hpp").write_text(text)


@pytest.mark.parametrize(
    ("version", "operations", "is_hosted"),
    [
        ("1.13.1+cu117", None, False),
        ("2.1.2", None, False),
        ("2.1.2", "SET, COMPARE_SET, GET", False),
        ("2.2.0a0+git1", None, True),
        ("2.10.0", None, True),
        ("2.4.0", "VALIDATE, // first\r\n  SET,\n  COMPARE_SET", True),
        ("3.0.0", "VALIDATE, SET, COMPARE_SET_MANY,", False),
    ],
)
def test_the_protocol_is_read_from_the_installed_files(box, version, operations, is_hosted):
    make_torch(box.path / "modules", version, operations)
    (seen,) = box.variables("torchrun", env={"PYTHONPATH": f"/none:{box.path}/modules"})
    assert seen["TORCHELASTIC_USE_AGENT_STORE"] == str(is_hosted)


@pytest.mark.parametrize(
    ("variable", "value", "is_hosted"),
    [("PSK_FILE", "key", False), ("CERT", "", True), ("REQUIRE", 1, False), ("REQUIRE", 0, True)],
)
def test_rank_0_hosts_a_store_with_tls(box, variable, value, is_hosted):
    (seen,) = box.variables("torchrun", env={f"TORCH_TCPSTORE_TLS_{variable}": value})
    assert seen["TORCHELASTIC_USE_AGENT_STORE"] == str(is_hosted)


@pytest.mark.parametrize("place", ["site", "pth", "user"])
def test_pytorch_is_found_where_its_python_finds_it(box, place):
    shared = ["--system-site-packages"] if place == "user" else []
    box.run("-m venv --without-pip env", *shared, program=[sys.executable])
    packages = f"lib/python3.{sys.version_info.minor}/site-packages"
    site = box.path / "env" / packages
    places = {"site": site, "pth": box.path / "src", "user": box.path.parent / ".local" / packages}
    make_torch(places[place], "2.0.1")
    (site / "editable.pth").write_text(f"# comment\nimport os\n{box.path}/src\n")
    path = {"PATH": f"{box.path}/env/bin:/usr/bin:/bin"}
    for line in ["torchrun --python env/bin/python", "torchrun --no-python env python3"]:
        assert column(box.variables(line, env=path), "TORCHELASTIC_USE_AGENT_STORE") == ["False"]


def test_on_one_node_it_listens_on_loopback_and_on_a_given_address(box, port):
    script = box.script(REPORTS_PORT)
    given = f"--master-addr 127.0.0.9 --master-port {port}"
    for flags, more in [("", set()), (given, {"0900007F"})]:
        job = box.start(f"torchrun {flags}", script)
        addresses = listening_on(box.told("port.0"))
        assert {"0100007F", *more} <= addresses <= LOOPBACK | more
        box.touch("finish")
        job.finish()
        for name in ["finish", "port.0"]:
            (box.path / name).unlink()


@pytest.mark.parametrize("is_fixed", [False, True])
def test_each_attempt_finds_it_listening_and_empty(box, port, is_fixed):
    script = box.script("""
        import socket, struct
        client = socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]))
        client.sendall(struct.pack("=BIBQ1sq", 0, 0x3C85F7CE, 4, 1, b"n", 1))
        print(*struct.unpack("=q", client.recv(8)))
        sys.exit(ATTEMPT < 2)
    """)
    flags = f"--master-port {port}" if is_fixed else ""
    job = box.run(f"torchrun --max-restarts 2 {flags}", script)
    assert job.out.split() == ["1"] * 3


def test_the_node_of_rank_0_hosts_it_until_all_nodes_have_finished(box, port):
    line = f"torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port}"
    nodes = Nodes(box, line, REPORTER.replace("while not", "while RANK and not"))
    first, _ = nodes.join("ab")
    workers = nodes.generation(0, 2)
    assert column(workers, "TORCHELASTIC_USE_AGENT_STORE") == ["True"] * 2
    await_words(first, "to finish")
    store_port = int(workers[1]["MASTER_PORT"])
    assert listening_on(store_port) <= LOOPBACK
    with connect(store_port) as client:
        assert add(client, b"n") == 1
    nodes.finish()


@pytest.mark.release_build
def test_a_flood_is_cut_off_at_the_limit_and_the_job_goes_on(box):
    job = box.start("torchrun", box.script(REPORTS_PORT))
    port = box.told("port.0")
    with connect(port) as other, connect(port) as greedy:
        assert add(other, b"n") == 1
        with pytest.raises(ConnectionError):
            for i in range(400):
                greedy.sendall(b"\1" + string(b"%d" % i) + string(bytes(1 << 20)))
        await_words(job, "did not fit in its 256 MiB")
        status = Path(f"/proc/{supervisor_of(job)}/status").read_text()
        assert int(status.split("VmHWM:")[1].split()[0]) < 270 << 10
        other.sendall(b"\3" + string(b"0"))
        assert receive(other, 8 + (1 << 20)) == string(bytes(1 << 20))
    box.touch("finish")
    job.finish()


def test_what_is_no_client_is_dropped_silently(box):
    job = box.start("torchrun", box.script(REPORTS_PORT))
    with socket.create_connection(("127.0.0.1", box.told("port.0"))) as probe:
        probe.sendall(b"G")
        assert probe.recv(1) == b""
    box.touch("finish")
    assert job.finish().err == ""


def test_clients_beyond_the_limit_on_files_wait_their_turn(box):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    job = box.start("torchrun", box.script(REPORTS_PORT), preexec_fn=limit)
    port = box.told("port.0")
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(port)) for _ in range(120)]
        await_words(job, "ulimit -n")
        for count, client in enumerate(clients, 1):
            assert add(client, b"n") == count
            client.close()
    box.touch("finish")
    job.finish()


def test_its_thread_starts_only_with_a_client(box):
    job = box.start("torchrun", box.script(REPORTS_PORT))
    port = box.told("port.0")
    threads = Path(f"/proc/{supervisor_of(job)}/task")
    before = len(os.listdir(threads))
    with connect(port):
        wait_until(lambda: len(os.listdir(threads)) > before)
    box.touch("finish")
    job.finish()
