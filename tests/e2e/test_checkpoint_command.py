"""`longboat checkpoint`."""

import gzip
import json
import shutil

import numpy as np
import pytest
from fleets import contents, embedded, one_of_each, train_each
from frameworks import older_paddle
from harness import ROOT

CTR = """
server_param { downpour_server_param { downpour_table_param { table_id: 2 shard_num: 2
  accessor { accessor_class: "DownpourCtrAccessor" embedx_dim: 2 } } } }
"""


@pytest.fixture
def old(box):
    return shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1", box.path / "old")


def test_inspect_lists_the_tables(box, old):
    assert (
        "table 0: a sparse table of 2 weights under sum; 12 rows"
        in box.run("checkpoint inspect old").out
    )
    found = json.loads(box.run("checkpoint inspect old --json --table 2").out)
    assert (found["version"], found["number"]) == (1, 2)
    assert [(table["id"], table["rows"]) for table in found["tables"]] == [(2, 3)]


def test_verify_names_every_damaged_file(box, old):
    assert "old is whole" in box.run("checkpoint verify old").out
    first, second, *others = sorted(old.glob("save-*/*"))
    first.write_bytes(first.read_bytes()[::-1])
    second.unlink()
    message = box.run("checkpoint verify old", status=125).err
    assert f"{first.name} is damaged: its checksum is wrong" in message
    assert f"{second.name}: No such file" in message and f"in 2 of its {2 + len(others)}" in message
    box.run("checkpoint export old new", status=125)
    assert [path.name for path in box.path.iterdir()] == ["old"]


def test_a_manifest_may_be_saved_again_with_other_line_ends(box, old):
    path = old / "manifest.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    box.run("checkpoint verify old")


def test_export_gives_numpy_arrays(box, old):
    box.run("checkpoint export old arrays")

    def by_key(table, column):
        keys, values = (
            np.load(box.path / f"arrays/{table}/{name}.npy") for name in ("keys", column)
        )
        return dict(zip(keys.tolist(), values.tolist()))

    assert by_key("table-0", "weights")[2**64 - 1] == [8, 10]
    assert by_key("table-1", "has_embedx") == {5: True, 6: False}
    assert by_key("table-1", "show") == {5: 4, 6: 1}
    assert by_key("table-1", "embedx") == {5: [1], 6: [0]}
    assert np.load(box.path / "arrays/table-2/state.npy").shape == (3, 2)
    assert "is there already" in box.run("checkpoint export old arrays", status=2).err


def test_paddles_layout_and_back_loses_no_bit(box):
    tables = [{**table, "compress_in_save": table["id"] == 3} for table in one_of_each()]
    (box.path / "tables.json").write_text(json.dumps({"tables": tables}))
    with embedded(box.path, *tables) as fleet:
        train_each(fleet, 1)
        fleet.save_pserver_model("model")
    box.run("checkpoint to-paddle model text --servers 3")
    names = sorted(path.name for path in (box.path / "text/000").iterdir())
    assert names == [f"part-{shard // 3:03d}-{shard:05d}" for shard in range(7)]
    lines = gzip.decompress((box.path / "text/003/part-001-00002.gz").read_bytes()).splitlines()
    assert {int(line.split()[0]) % 4 for line in lines} == {2}
    assert [box.read(f"text/004/part-00{i}").count("\n") for i in range(3)] == [23334, 23334, 23333]
    box.run("checkpoint from-paddle text back --config tables.json")
    assert contents(box, "back") == contents(box, "model")
    (box.path / "text/004/part-001").unlink()
    refused = box.run("checkpoint from-paddle text gap --config tables.json", status=2)
    assert "where part-001 should come" in refused.err


THROUGH_PADDLE = """
import paddle, socket
rule = 'name: "SparseAdaGradSGDRule" adagrad { learning_rate: 0.05 }'
tables = f'''
    downpour_table_param {{ table_id: 0 type: PS_SPARSE_TABLE table_class: "MemorySparseTable"
        shard_num: 4 accessor {{ accessor_class: "CtrCommonAccessor" fea_dim: 5 embedx_dim: 2
        embedx_threshold: 1 embed_sgd_param {{ {rule} }} embedx_sgd_param {{ {rule} }} }} }}
    downpour_table_param {{ table_id: 1 type: PS_DENSE_TABLE table_class: "MemoryDenseTable"
        accessor {{ accessor_class: "CommMergeAccessor" fea_dim: 5 embedx_dim: 1 }}
        common {{ name: "adam_d2sum" table_name: "MergedDense" trainer_num: 1
        params: ["Param", "AdaD2Sum", "AdaG2Sum", "Moment", "MomentDecayRate",
            "AdaDecayRate", "AdaEpsilon", "LearningRate"] dims: [5, 5, 5, 5, 1,1, 1, 1]
        initializers: {json.dumps(["fill_constant&0"] * 8)} }} }}'''
description = f'''worker_param {{ downpour_worker_param {{ {tables} }} }}
    server_param {{ downpour_server_param {{ {tables} service_param {{ server_class: "BrpcPsServer"
    client_class: "BrpcPsClient" service_class: "BrpcPsService" }} }} }}'''
port = int(sys.argv[1])
hosts = [paddle.base.core.PSHost("127.0.0.1", port, 0).serialize_to_string()]
fleet = paddle.base.core.DistFleetWrapper()
if (server := os.fork()) == 0:
    fleet.init_server(description, hosts, 0, 1, [])
    fleet.run_server("127.0.0.1", port)
while socket.socket().connect_ex(("127.0.0.1", port)):
    time.sleep(0.005)
fleet.init_worker(description, hosts, 0)
fleet.load_model("text", 0)
fleet.save_all_model("theirs", 0)
os.kill(server, signal.SIGKILL)
os.waitpid(server, 0)
os._exit(0)
"""


@pytest.mark.framework
def test_paddles_own_server_loads_the_text_and_what_it_saves_comes_back(box, port):
    tables = [
        {"id": 0, "type": "ctr", "dim": 2, "embedx_threshold": 1, "shard_num": 4},
        {"id": 1, "size": 5, "rule": "adam_d2sum", "learning_rate": 0.1},
    ]
    (box.path / "tables.json").write_text(json.dumps({"tables": tables}))
    rng = np.random.default_rng(0)
    with embedded(box.path, *tables) as fleet:
        for _ in range(3):
            counters = [[7, 1, key % 2] for key in range(20)]
            fleet.table(0).push(range(1, 21), np.hstack([counters, rng.normal(size=(20, 3))]))
            fleet.dense(1).push(rng.normal(size=5))
        fleet.save_pserver_model("model")
    box.run("checkpoint to-paddle model text")
    box.run(box.script(THROUGH_PADDLE), port, program=["python"], env=older_paddle("3.0.0"))
    box.run("checkpoint from-paddle theirs back --config tables.json")
    ours, theirs = contents(box, "model"), contents(box, "back")
    assert ours["table-0"]["keys"] == theirs["table-0"]["keys"]
    for table, columns in ours.items():
        for name in columns.keys() - {"keys", "has_embedx", "unseen_days"}:
            kind = np.float64 if name in ("show", "click") else np.float32
            expected = pytest.approx(np.frombuffer(columns[name], kind), rel=1e-5, abs=1e-6)
            assert np.frombuffer(theirs[table][name], kind) == expected, (table, name)


def convert(box, first, second=b"", status=0):
    (box.path / "desc").write_text(CTR)
    (box.path / "text/002").mkdir(parents=True)
    (box.path / "text/002/part-000-00000").write_bytes(first)
    (box.path / "text/002/part-000-00001.gz").write_bytes(second)
    return box.run("checkpoint from-paddle --fleet-desc desc text new", status=status)


def test_paddles_files_are_read_as_people_keep_them(box):
    first = b"\xef\xbb\xbf4\t1 0.5 3 2 0.25 9 7\r\n\r\n  \n6 0 0 1 0 1e-05 0 -1 0.5 8 9\n"
    convert(box, first, gzip.compress(b"3 0 0 1 0 0 0 0\n"))
    table = contents(box, "new")["table-2"]
    assert np.frombuffer(table["slot"], np.float32).tolist() == [0, 7, -1]
    assert np.frombuffer(table["embedx"], np.float32).tolist() == [0, 0, 0, 0, 8, 9]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (b"\n4 1 0 3 2 0 9\n", b"", "part-000-00000, line 2: field 8 is missing"),
        (b"4 1 0 3 2 0 9 7 1 1 1 1\n", b"", "field 12 is one too many"),
        (b"4 1 0 nan 2 0 9 7\n", b"", "field 4 is no finite number"),
        (b"-4 1 0 3 2 0 9 7\n", b"", "field 1 is no key"),
        (b"4 1 0 3 2 0 9 7\0 5\n", b"", "no line of text"),
        (b"", gzip.compress(b"3 0 0 1 0 0 0 0\n", mtime=0)[:-4], "unexpected end of file"),
        (b"4 1 0 3 2 0 9 7", b"", "line 1 has no line end, so the file seems to be cut short"),
        (b"4 1 0 3 2 0 9 7\r6 1 0 3 2 0 9 7\r", b"", "lines that end with CR alone"),
        (b"4 1 0 3 2 0 9 7\n", b"", "part-000-00001.gz is cut short"),
    ],
)
def test_a_wrong_line_is_named_and_nothing_is_made(box, first, second, cause):
    assert cause in convert(box, first, second, status=2).err
    assert not list(box.path.glob("new*"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("checkpoint", "needs ACTION"),
        ("checkpoint look x", "inspect, verify"),
        ("checkpoint export x", "usage: longboat checkpoint export CHECKPOINT NEW_DIR"),
        ("checkpoint verify x", "there is no checkpoint at x"),
        ("checkpoint verify x --json", "--json is for inspect, and not for verify"),
        ("checkpoint from-paddle x y", "give --config"),
        ("serve", "give --config"),
        ("serve --config none", "cannot read none: No such file"),
    ],
)
def test_wrong_usage_is_explained(box, line, cause):
    assert cause in box.run(line, status=2).err
    assert not list(box.path.iterdir())
