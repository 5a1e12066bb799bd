"""The PyTorch and Paddle layers. Most of the checks are in support/layer_checks.py."""

import sys

import pytest
from fleets import PACKAGE, fleet_script, start_fleet
from harness import ROOT

pytestmark = pytest.mark.framework


def python(box, *words):
    return box.run("", *words, program=[sys.executable], env=PACKAGE)


def test_the_layers_train_as_plain_pytorch_does(box):
    checks = ROOT / "tests" / "support" / "layer_checks.py"
    flags = "-q --tb=short --disable-warnings --numprocesses=0 -p no:cacheprovider"
    python(box, "-m", "pytest", *flags.split(), checks)


def test_the_package_imports_no_framework(box):
    script = """
        from longboat import *
        import longboat._layers
        assert not {"torch", "paddle"} & set(sys.modules)
        """
    python(box, box.script(script))


SYNC_WORKER = """
import copy
import torch
from longboat.torch import Embedding, EmbeddingBag, SparseOptimizer, dense_values

def loss_of(model, keys, labels):
    embedding, bag, tower = model
    features = torch.cat([embedding(keys[:, 0]), bag(keys[:, 1:])], dim=1)
    return torch.nn.functional.binary_cross_entropy_with_logits(tower(features)[:, 0], labels)

torch.set_num_threads(1)
torch.manual_seed(fleet.worker_index())  # the first worker's dense values must win
tables = fleet.table(0), fleet.table(1)
tower = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1))
model = torch.nn.ModuleList([Embedding(tables[0]), EmbeddingBag(tables[1]), tower])
fleet.init_pserver_model(dense={2: dense_values(model)})
optimizer = SparseOptimizer(model, dense=fleet.dense(2))

def rows(table):
    return torch.from_numpy(table.pull(np.arange(100), create=False))

plain = torch.nn.ModuleList([
    torch.nn.Embedding.from_pretrained(rows(tables[0]), freeze=False),
    torch.nn.EmbeddingBag.from_pretrained(rows(tables[1]), freeze=False),
    copy.deepcopy(tower),
])
plain_optimizers = [
    torch.optim.SGD(plain[0].parameters(), 0.5),
    torch.optim.Adagrad(plain[1].parameters(), 0.1, initial_accumulator_value=0.001),
    torch.optim.Adam(plain[2].parameters(), 0.01),
]

torch.manual_seed(7)
mine = slice(fleet.worker_index(), None, 2)
for step in range(30):
    keys = torch.randint(100, (32, 4))
    labels = (keys[:, 0] % 2).float()
    loss_of(model, keys[mine], labels[mine]).backward()
    optimizer.step()
    loss_of(plain, keys, labels).backward()
    for each in plain_optimizers:
        each.step()
        each.zero_grad()

for actual, expected in zip([*map(rows, tables), *tower.parameters()], plain.parameters()):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
tell(f"dense.{fleet.worker_index()}", dense_values(model).tolist())
"""


def test_sync_training_on_two_servers_and_two_trainers_matches_one_process(box):
    rows = {"dim": 4, "initial_range": 0.5}
    tables = [
        {"id": 0, "rule": "sgd", "learning_rate": 0.5, **rows},
        {"id": 1, "rule": "torch_adagrad", "learning_rate": 0.1, "initial_g2sum": 0.001, **rows},
        {"id": 2, "type": "dense", "rule": "adam", "learning_rate": 0.01},
    ]
    start_fleet(box, fleet_script(box, {"mode": "sync", "tables": tables}, SYNC_WORKER)).finish()
    assert box.told("dense.0") == box.told("dense.1")
