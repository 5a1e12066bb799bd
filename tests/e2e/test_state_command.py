"""`longboat checkpoint` on saves of the training state."""

import json
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from fleets import LIBRARY, PACKAGE, embedded, sums
from harness import ROOT

from longboat import FleetError

TYPES = {"F32": "f4", "F64": "f8", "I16": "i2", "I64": "i8", "U8": "u1"}
MODEL = {
    "embedding": [1, 1.5, 2],
    "head": [1, 1.5, 2],
    "table": np.arange(20, 30).reshape(5, 2).tolist(),
}


@pytest.fixture
def old(box):
    return shutil.copytree(ROOT / "tests/fixtures/state-v1", box.path / "old")


def latest_file(directory, part):
    files = json.loads((directory / "manifest.json").read_text())["files"]
    return next(directory / each["name"] for each in files if part in each["name"])


def header_of(path):
    """With the place at which the data begins."""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    return json.loads(data[8:start]), start


def tensors_in(path):
    header, start = header_of(path)
    del header["__metadata__"]
    found = {}
    for key, each in header.items():
        data = path.read_bytes()[start:][slice(*each["data_offsets"])]
        found[key] = np.frombuffer(data, TYPES[each["dtype"]]).reshape(each["shape"]).tolist()
    return found


def damage(path, tensor):
    header, start = header_of(path)
    data = bytearray(path.read_bytes())
    data[start + header[tensor]["data_offsets"][0]] ^= 1
    path.write_bytes(data)


def names_in(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.release_build
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_first_formats_save_still_restores(box, old, ranks):
    source = Path(__file__).with_name("sample_state.c")
    flags = [f"-I{ROOT}/include", LIBRARY, f"-Wl,-rpath,{Path(LIBRARY).parent}"]
    subprocess.run(["cc", "-o", "sample", source, *flags], cwd=box.path, check=True)
    job = box.run(f"torchrun --nproc-per-node {ranks} --no-python ./sample old 1")
    assert job.out.count("restored 2") == ranks
    assert "old is whole: step 3" in box.run("checkpoint verify old").out


def test_inspect_lists_the_objects_and_the_earlier_saves(box, old):
    found = json.loads(box.run("checkpoint inspect old --json").out)
    assert (found["format"], found["version"]) == ("longboat-state", 1)
    assert (found["step"], found["world_size"]) == (2, 2)
    assert {each.pop("name"): tuple(each.values()) for each in found["objects"]} == {
        "model": (3, 12 + 20, True, True),
        "seed": (1, 2 * 8, False, False),
        "optimizer": (1, 2 * 8, False, False),
    }
    (earlier,) = found["earlier"]
    assert earlier["step"] == 1 and earlier["time"] <= found["time"]
    text = box.run("checkpoint inspect old").out
    assert "old: step 2 of 2 ranks" in text and "model: a model; 3 tensors, 32 B" in text
    assert f"earlier: {earlier['path']}: step 1" in text

    box.run("checkpoint export", earlier["path"], "new")
    assert tensors_in(box.path / "new/model.safetensors")["head"] == [0.5, 1, 1.5]
    (box.path / earlier["path"]).write_text("{")
    assert json.loads(box.run("checkpoint inspect old --json").out)["earlier"][0]["step"] is None


def test_export_joins_the_shards_and_names_tied_tensors_twice(box, old):
    box.run("checkpoint export old new")
    assert names_in(box.path / "new") == ["model.pt", "model.safetensors"]
    assert tensors_in(box.path / "new/model.safetensors") == MODEL
    with zipfile.ZipFile(box.path / "new/model.pt") as archive:
        assert archive.testzip() is None
        assert sum("/data/" in name for name in archive.namelist()) == 2
    assert "is there already" in box.run("checkpoint export old new", status=2).err


def test_verify_names_every_damaged_file_and_tensor(box, old):
    assert "old is whole: step 2 in 4 files" in box.run("checkpoint verify old").out
    damage(latest_file(old, "rank-1"), "model.table")
    assert (
        "model.table has a wrong checksum" in box.run("checkpoint export old new", status=125).err
    )
    assert names_in(box.path) == ["old"]

    damage(latest_file(old, "rank-1"), "seed")
    damage(latest_file(old, "rank-0"), "longboat.trailer")
    latest_file(old, "shared-0").unlink()
    with latest_file(old, "shared-1").open("ab") as file:
        file.write(b"more")
    lines = box.run("checkpoint verify old", status=125).err.splitlines()
    assert "shared-0-of-2.safetensors: No such file" in lines[0]
    assert "shared-1-of-2.safetensors is damaged: it has" in lines[1]
    assert "rank-0-of-2.safetensors is damaged: its header or its trailer" in lines[2]
    assert "rank-1-of-2" in lines[3] and "model.table" in lines[3] and "seed" in lines[3]
    assert "momentum" not in lines[3] and "in 4 of its 4 files" in lines[4]


def test_what_is_for_tables_is_refused(box, old):
    for words in ("to-paddle old new", "export old new --table 0", "inspect old --table 0"):
        assert "holds a training state" in box.run(f"checkpoint {words}", status=2).err
    assert names_in(box.path) == ["old"]
    with embedded(box.path, sums()) as fleet:
        for action in (fleet.load_model, fleet.save_pserver_model):
            with pytest.raises(FleetError, match="holds a training state"):
                action("old")
    with pytest.raises(FleetError, match="holds a training state"):
        embedded(box.path, sums(), checkpoint_dir=str(old)).__enter__()
    assert "old is whole: step 2" in box.run("checkpoint verify old").out


def test_a_state_with_no_model_exports_its_other_tensors(box):
    body = """
        import longboat, numpy as np
        arrays = {"same": np.arange(3.0), "own": np.full(2 + RANK, RANK, np.int16)}
        with longboat.State("saves", **arrays) as state:
            state.commit()
        with longboat.State("plain", best=1.5) as state:
            state.commit()
    """
    box.run("torchrun --nproc-per-node 2", box.script(body), env=PACKAGE)
    box.run("checkpoint export saves new")
    assert tensors_in(box.path / "new/state.safetensors") == {
        "same": [0, 1, 2],
        "own.rank-0": [0, 0],
        "own.rank-1": [1, 1, 1],
    }
    assert "has no tensors" in box.run("checkpoint export plain other", status=2).err


MODELS = """
import torch
from torch import nn

def make(seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(9, 4), "head": nn.Linear(4, 9)})
    model.head.weight = model.embed.weight
    model["norm"] = nn.BatchNorm1d(3).bfloat16()
    model["conv"] = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    model.register_buffer("empty", torch.zeros(2, 0, 3))
    model.register_buffer("scalar", torch.rand(()))
    model.register_buffer("large", torch.rand(300_000))
    for name in "bool uint8 int8 int16 int32 uint16 uint32 uint64 float16 float64 complex64 " \\
            "float8_e4m3fn float8_e5m2".split():
        model.register_buffer(f"größe_{name}", (torch.rand(3) * 9).to(getattr(torch, name)))
    return model

def make_small(seed):
    torch.manual_seed(seed)
    return nn.Linear(3, 5)
"""

SAVES_MODELS = """
import longboat, torch
from models import make, make_small
from torch.distributed.fsdp import fully_shard

torch.distributed.init_process_group("gloo")
others = {"sharded": fully_shard(make_small(2)), "own": make_small(10 + RANK)}
stage = torch.nn.ModuleDict({f"layer{RANK}": make_small(20 + RANK)})
with longboat.State("saves", model=make(1), others=others, stage=stage) as state:
    state.commit()
os._exit(0)
"""

LOADS_MODELS = """
import torch
from models import make, make_small
from safetensors.torch import load_file

stages = torch.nn.ModuleDict({f"layer{rank}": make_small(20 + rank) for rank in range(2)})
expected = {"model": make(1), "others.sharded": make_small(2), "stage": stages}
expected.update({f"others.own.rank-{rank}": make_small(10 + rank) for rank in range(2)})
assert {path.stem for path in Path("new").iterdir()} == set(expected)

def described(state):
    return {
        key: (value.dtype, value.shape, value.reshape(-1).view(torch.uint8).tolist())
        for key, value in state.items()
    }

for name, model in expected.items():
    wanted = described(model.state_dict())
    for state in (
        torch.load(f"new/{name}.pt", weights_only=True),
        torch.load(f"new/{name}.pt", weights_only=True, mmap=True),
        load_file(f"new/{name}.safetensors"),
    ):
        assert described(state) == wanted, name
        model.load_state_dict(state, strict=True)
state = torch.load("new/model.pt")
assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()

for rank in range(2):
    (path,) = Path("saves").glob(f"save-*/rank-{rank}-*")
    assert torch.equal(load_file(path)["others.own.bias"], make_small(10 + rank).bias)
for path in [*Path("saves").glob("save-*/*"), *Path("old").glob("save-*/*")]:
    assert "longboat.trailer" in load_file(path)
assert "longboat" not in sys.modules
"""


@pytest.mark.framework
def test_pytorch_and_safetensors_load_the_files_without_longboat(box, old):
    box.script(MODELS, "models.py")
    box.run("torchrun --nproc-per-node 2", box.script(SAVES_MODELS), env=PACKAGE)
    box.run("checkpoint export saves new")
    box.run(box.script(LOADS_MODELS), program=[sys.executable])
