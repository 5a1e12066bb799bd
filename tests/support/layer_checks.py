"""Both frameworks' layers, beside plain PyTorch in the same process.

test_layers.py has a pytest of its own run these, so that the frameworks are imported once, and not
into the process that runs the other tests. tests/gpu runs them too, for one framework at a time.
"""

import copy
import gc
import os
import pickle
import tracemalloc
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch

import longboat.torch
from longboat import Fleet, InvalidRequest

ON_GPU = os.environ.get("TEST_DEVICE") == "cuda"
FRAMEWORKS = os.environ.get("TEST_FRAMEWORK", "torch paddle").split()
KEYS, DIM, RATE = 12, 3, 0.1
RULES = {"sgd": torch.optim.SGD, "torch_adagrad": torch.optim.Adagrad}

torch.set_num_threads(1)
if "paddle" in FRAMEWORKS:
    import paddle

    import longboat.paddle

    paddle.set_device("gpu" if ON_GPU else "cpu")


class Torch:
    layers, nn, no_grad = longboat.torch, torch.nn, torch.no_grad
    device = "cuda" if ON_GPU else "cpu"
    float16, float64 = torch.float16, torch.float64

    def tensor(self, values, requires_grad=False):
        return torch.tensor(np.asarray(values), device=self.device, requires_grad=requires_grad)

    def numpy(self, tensor):
        assert tensor.device.type == self.device
        return tensor.detach().cpu().numpy()

    def model(self, layers):
        return torch.nn.ModuleList(layers).to(self.device)

    def linear(self, weight):
        layer = torch.nn.Linear(*weight.shape, bias=False)
        layer.weight.detach().copy_(torch.tensor(weight.T))
        return layer

    def weight(self, linear):
        return self.numpy(linear.weight).T

    def sgd(self, parameters):
        return torch.optim.SGD(parameters, RATE)

    def clear(self, optimizer):
        optimizer.zero_grad()

    def scaler(self):
        return torch.amp.GradScaler(self.device, init_scale=1024)

    def scale_of(self, scaler):
        return scaler.get_scale()

    def autocast(self):
        return torch.autocast(self.device)


class Paddle:
    def __init__(self):
        self.layers, self.nn, self.no_grad = longboat.paddle, paddle.nn, paddle.no_grad
        self.float16, self.float64 = paddle.float16, paddle.float64

    def tensor(self, values, requires_grad=False):
        return paddle.to_tensor(np.asarray(values), stop_gradient=not requires_grad)

    def numpy(self, tensor):
        assert tensor.place.is_gpu_place() == ON_GPU
        return tensor.numpy()

    def model(self, layers):
        return paddle.nn.LayerList(layers)

    def linear(self, weight):
        layer = paddle.nn.Linear(*weight.shape, bias_attr=False)
        layer.weight.set_value(weight)
        return layer

    def weight(self, linear):
        return self.numpy(linear.weight)

    def sgd(self, parameters):
        return paddle.optimizer.SGD(RATE, parameters)

    def clear(self, optimizer):
        optimizer.clear_grad()

    def scaler(self):
        """It turns itself off unless it sees a GPU and float16, though its kernels run on CPUs."""
        with self.autocast(), mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
            scaler = paddle.amp.GradScaler(init_loss_scaling=1024)
        # Paddle 3.3 prints float(scale) on lowering it, which NumPy 2.4 allows only with no axes.
        scaler._scale = scaler._scale.reshape([])
        return scaler

    def scale_of(self, scaler):
        return float(scaler.state_dict()["scale"])

    def autocast(self):
        return paddle.amp.auto_cast(dtype="float16")


@pytest.fixture(params=FRAMEWORKS)
def kit(request):
    return Torch() if request.param == "torch" else Paddle()


@pytest.fixture
def start():
    """Gives a fleet with a sparse table 0 and a dense table 1."""
    with ExitStack() as stack:

        def start(rule="sgd", mode="async", **more):
            sparse = {"id": 0, "dim": DIM, "rule": rule, "learning_rate": RATE, "initial_range": 1}
            dense = {"id": 1, "type": "dense", "rule": "sgd", "learning_rate": RATE}
            fleet = Fleet()
            fleet.init_worker({"mode": mode, "threads": 1, "tables": [{**sparse, **more}, dense]})
            stack.callback(fleet.stop)
            return fleet

        yield start


@pytest.fixture
def table(start):
    return start().table(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def rows_of(table):
    return table.pull(np.arange(KEYS), create=False)


def assert_close(actual, expected):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def follow(kit, layer, plain, rule, batches):
    """Trains both layers on each list of arguments, and compares all that comes out."""
    optimizer = kit.layers.SparseOptimizer(layer)
    plain_optimizer = RULES[rule](plain.parameters(), RATE)
    for arguments in batches:
        requires_grad = [
            argument is not None and argument.dtype.kind == "f" for argument in arguments
        ]
        ours = [a if a is None else kit.tensor(a, f) for a, f in zip(arguments, requires_grad)]
        theirs = [
            a if a is None else torch.tensor(a, requires_grad=f)
            for a, f in zip(arguments, requires_grad)
        ]
        actual, expected = layer(*ours), plain(*theirs)
        assert_close(kit.numpy(actual), expected)
        slopes = np.linspace(1, 2, expected.numel(), dtype=np.float32).reshape(expected.shape)
        (actual * kit.tensor(slopes)).sum().backward()
        (expected * torch.tensor(slopes)).sum().backward()
        if requires_grad[-1]:
            assert_close(kit.numpy(ours[-1].grad), theirs[-1].grad)
        optimizer.step()
        plain_optimizer.step()
        plain_optimizer.zero_grad()
        assert_close(rows_of(layer.table), plain.weight)


@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("rule", RULES)
def test_an_embedding_trains_as_pytorchs_does(kit, start, rng, rule, padding):
    table = start(rule).table(0)
    plain = torch.nn.Embedding.from_pretrained(torch.tensor(rows_of(table)), False, padding)
    layer = kit.layers.Embedding(table, padding_idx=padding)
    if padding is not None:
        # PyTorch's padding reads as its row does, and here that row is the table's.
        plain.register_forward_hook(lambda _, keys, rows: rows * (keys[0] != padding)[..., None])
    shapes = [(30,), (4, 5), (2, 3, 4), (), (0,), (0, 4), (4, 0)]
    batches = [[np.asarray(rng.integers(0, KEYS, shape))] for shape in shapes]
    follow(kit, layer, plain, rule, [*batches, [np.zeros(3, np.int64)]])


@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("rule", RULES)
def test_a_bag_trains_as_pytorchs_does(kit, start, rng, rule, mode, padding):
    table = start(rule).table(0)
    weight = torch.tensor(rows_of(table))
    plain = torch.nn.EmbeddingBag.from_pretrained(weight, False, mode=mode, padding_idx=padding)
    square, flat = rng.integers(0, KEYS, (6, 5)), rng.integers(0, KEYS, 20)
    offsets = np.array([0, 0, 3, 3, 4, 15, 20])
    batches = [[square], [flat, offsets], [np.array([[0, 0], [0, 5], [5, 5]])], [square * 0]]
    if mode == "sum":
        batches.append([square, None, rng.random(square.shape, np.float32)])
        batches.append([flat, offsets, rng.random(flat.shape, np.float32)])
    follow(kit, kit.layers.EmbeddingBag(table, mode, padding_idx=padding), plain, rule, batches)


def test_the_last_offset_may_be_the_end(kit, table):
    layer = kit.layers.EmbeddingBag(table, include_last_offset=True)
    plain = torch.nn.EmbeddingBag(
        KEYS, DIM, _weight=torch.tensor(rows_of(table)), include_last_offset=True
    )
    follow(kit, layer, plain, "sgd", [[np.arange(5), np.array([0, 2, 2, 5])]])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_with_no_keys_train_nothing(kit, table, mode):
    layer = kit.layers.EmbeddingBag(table, mode)
    optimizer, scaler = kit.layers.SparseOptimizer(layer), kit.scaler()
    for shape, offsets, bags in [((0, 4), None, 0), ((2, 0), None, 2), (0, [], 0), (0, [0, 0], 2)]:
        pooled = layer(kit.tensor(np.zeros(shape, np.int64)), offsets)
        assert_close(kit.numpy(pooled), np.zeros((bags, DIM)))
        scaler.scale(pooled.sum()).backward()
        assert float(kit.nn.utils.clip_grad_norm_(optimizer.parameters(), 1, float("inf"))) == 0
        scaler.step(optimizer)
        scaler.update()
    assert table.statistics()["rows"] == 0


def test_keys_keep_their_bits_and_are_pulled_once(kit, table):
    keys = np.array([2**64 - 1, 2**63, 0, 2**63, 2**53 + 1], np.uint64)
    expected = table.pull(keys)
    layer = kit.model([kit.layers.Embedding(table)])[0]
    with mock.patch.object(table, "pull", wraps=table.pull) as pull:
        for given in (keys, kit.tensor(keys.view(np.int64)), keys.tolist()):
            assert_close(kit.numpy(layer(given)), expected)
    assert [call.args[0].size for call in pull.call_args_list] == [4, 4, 4]
    assert_close(kit.numpy(layer(kit.tensor(np.int32([-1])))), expected[:1])
    assert not kit.layers.Embedding(table, padding_idx=-1)(keys)[0].any()


def test_evaluation_creates_no_row_and_keeps_nothing(kit, table):
    layers = kit.model([kit.layers.Embedding(table), kit.layers.EmbeddingBag(table)])
    keys = kit.tensor([[1, 2]])
    with kit.no_grad():
        outputs = [layer(keys) for layer in layers]
    layers.eval()
    outputs += [layer(keys) for layer in layers]
    assert not any(output.requires_grad for output in outputs)
    assert table.statistics()["rows"] == 0
    layers.train()
    assert_close(kit.numpy(layers[0](keys)), kit.numpy(outputs[0]))
    assert table.statistics()["rows"] == 2


def test_only_a_backward_pass_leaves_anything_to_push(kit, table):
    layer = kit.layers.Embedding(table)
    optimizer = kit.layers.SparseOptimizer(layer)
    before, keys = rows_of(table), kit.tensor(np.arange(10000))
    layer(keys)
    with ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for _ in range(20):
            layer(keys)
        assert tracemalloc.get_traced_memory()[0] < 10000 * 8
    optimizer.step()
    layer(keys).sum().backward()
    kit.clear(optimizer)
    optimizer.step()
    assert_close(rows_of(table), before)
    layer(keys).sum().backward()
    optimizer.step()
    optimizer.step()
    assert_close(rows_of(table), before - RATE)


class Pair:
    """A model with two layers on one table, and the same in plain PyTorch."""

    def __init__(self, kit, fleet, rng, dense):
        self.kit, self.table, self.rng = kit, fleet.table(0), rng
        weight = rng.normal(size=(DIM, 2)).astype(np.float32)
        layers = [kit.layers.Embedding(self.table), kit.layers.EmbeddingBag(self.table)]
        self.model = kit.model([*layers, kit.linear(weight)])
        if dense == "table":
            fleet.init_pserver_model(dense={1: kit.layers.dense_values(self.model)})
            self.optimizer = kit.layers.SparseOptimizer(self.model, dense=fleet.dense(1))
        else:
            local = kit.sgd(self.model.parameters())
            self.optimizer = kit.layers.SparseOptimizer(self.model, local=local)
        self.plain = [torch.tensor(x, requires_grad=True) for x in (rows_of(self.table), weight)]
        self.plain_optimizers = [
            torch.optim.Adagrad(self.plain[:1], RATE),
            torch.optim.SGD(self.plain[1:], RATE),
        ]

    def loss(self):
        """The plain model also makes its backward pass."""
        single, bags = self.rng.integers(0, KEYS, 4), self.rng.integers(0, KEYS, (4, 2))
        rows, weight = self.plain
        (((rows[single] + rows[bags].mean(1)) @ weight) ** 2).sum().backward()
        embedding, bag, linear = self.model
        return (linear(embedding(self.kit.tensor(single)) + bag(self.kit.tensor(bags))) ** 2).sum()

    def compare_after_plain_step(self, is_skipped=False):
        self.kit.clear(self.optimizer)
        for optimizer in self.plain_optimizers:
            if not is_skipped:
                optimizer.step()
            optimizer.zero_grad()
        assert_close(rows_of(self.table), self.plain[0])
        assert_close(self.kit.weight(self.model[2]), self.plain[1])


@pytest.fixture(params=["table", "local"])
def pair(request, kit, start, rng):
    return Pair(kit, start("torch_adagrad"), rng, request.param)


@pytest.mark.parametrize("norm", [2, float("inf")])
def test_scaled_gradients_are_accumulated_clipped_and_pushed_once(kit, pair, norm):
    scaler, parameters = kit.scaler(), pair.optimizer.parameters()
    for _ in range(3):
        for _ in range(3):
            scaler.scale(pair.loss()).backward()
        scaler.unscale_(pair.optimizer)
        actual = kit.nn.utils.clip_grad_norm_(parameters, 0.5, norm)
        expected = torch.nn.utils.clip_grad_norm_(pair.plain, 0.5, norm)
        assert expected > 0.5
        assert_close(float(actual), expected)
        with mock.patch.object(pair.table, "push", wraps=pair.table.push) as push:
            scaler.step(pair.optimizer)
        assert push.call_count == 1
        scaler.update()
        pair.compare_after_plain_step()
    assert kit.scale_of(scaler) == 1024


@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_step_with_infinities_is_skipped_but_is_still_the_fleets_step(kit, pair, unscales_first):
    scaler, fleet = kit.scaler(), pair.table.fleet
    with mock.patch.object(fleet, "step", wraps=fleet.step) as step:
        for overflows in (False, True, False):
            scaler.scale(pair.loss()).backward()
            if overflows:
                scaler.scale(pair.model[0](kit.tensor([1])).sum() * 1e38).backward()
            if unscales_first:
                scaler.unscale_(pair.optimizer)
            scaler.step(pair.optimizer)
            scaler.update()
            pair.compare_after_plain_step(is_skipped=overflows)
    assert step.call_count == 3
    assert kit.scale_of(scaler) == 512


def test_without_a_scaler_nan_is_refused_and_changes_nothing(kit, pair):
    pair.loss().backward()
    (pair.model[0](kit.tensor([1])).sum() * float("nan")).backward()
    with pytest.raises(InvalidRequest, match="NaN or infinity"):
        pair.optimizer.step()
    pair.compare_after_plain_step(is_skipped=True)
    pair.loss().backward()
    pair.optimizer.step()
    pair.compare_after_plain_step()


@pytest.mark.skipif("paddle" not in FRAMEWORKS, reason="needs Paddle")
def test_paddles_scaler_can_minimize(start, rng):
    pair = Pair(Paddle(), start("torch_adagrad"), rng, "table")
    scaler = pair.kit.scaler()
    loss = scaler.scale(pair.loss())
    loss.backward()
    scaler.minimize(pair.optimizer, loss)
    pair.compare_after_plain_step()


@pytest.mark.parametrize("mode", ["half_async", "sync", "geo"])
def test_a_step_is_all_that_the_other_modes_need(kit, start, rng, mode):
    pair = Pair(kit, start("torch_adagrad", mode), rng, "table")
    for _ in range(2):
        pair.loss().backward()
        pair.optimizer.step()
        pair.compare_after_plain_step()


def test_dense_weights_keep_their_type_and_may_be_unused_or_frozen(kit, start):
    fleet = start()
    model = kit.model([kit.linear(np.ones((2, 1), np.float32)) for _ in range(3)])
    model.to(dtype=kit.float64)
    model[0].weight.requires_grad = False
    fleet.init_pserver_model(dense={1: kit.layers.dense_values(model)})
    optimizer = kit.layers.SparseOptimizer(model, dense=fleet.dense(1))
    model[2](kit.tensor([[1.0, 2.0]])).sum().backward()
    optimizer.step()
    assert_close(fleet.dense(1).pull(), [1, 1, 1 - RATE, 1 - 2 * RATE])
    assert_close(kit.weight(model[2])[:, 0], fleet.dense(1).pull()[2:])
    assert model[2].weight.dtype == kit.float64


def test_a_model_can_be_cast_copied_and_asked_for_its_state(kit, table):
    weight = np.ones((DIM, 1), np.float32)
    model = kit.model([kit.layers.EmbeddingBag(table, "sum"), kit.linear(weight)])
    optimizer = kit.layers.SparseOptimizer(model)
    before, keys = rows_of(table), kit.tensor(np.arange(KEYS)[:, None])
    assert list(model.state_dict()) == ["1.weight"] and len(list(model.parameters())) == 1
    assert "table=0, dim=3, mode='sum'" in repr(model)
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(model[0])
    copy.deepcopy(model)[0](keys).sum().backward()
    with kit.autocast():
        loss = model[1](model[0](keys)).sum()
    loss.backward()
    model.to(dtype=kit.float16)
    assert model[0](keys).dtype == kit.float16
    model[0](keys).float().sum().backward()
    optimizer.step()
    assert_close(rows_of(table), before - 2 * RATE)


@pytest.mark.parametrize("layout", ["feature_value", "unit"])
def test_a_ctr_table_is_told_of_shows_and_clicks(kit, start, layout):
    table = start(type="ctr", layout=layout, embedx_threshold=0).table(0)
    embedding = kit.layers.Embedding(table, padding_idx=0, slot=7)
    bag = kit.layers.EmbeddingBag(table, "sum", slot=8)
    optimizer, scaler = kit.layers.SparseOptimizer([embedding, bag]), kit.scaler()
    with pytest.raises(InvalidRequest, match="clicks=labels"):
        embedding([1])
    loss = embedding(kit.tensor([[1, 2], [1, 0]]), clicks=kit.tensor([1, 0])).sum()
    scaler.scale(loss).backward()
    scaler.scale(bag(kit.tensor([3, 3, 4]), [0, 2], clicks=[1, 0]).sum()).backward()
    with mock.patch.object(table, "push", wraps=table.push) as push:
        scaler.step(optimizer)
    counted = [(7, 2, 1), (7, 1, 1), (8, 2, 2), (8, 1, 0)]
    expected = np.array([[*row, *[row[1]] * (1 + DIM)] for row in counted])
    assert push.call_args.args[0].tolist() == [1, 2, 3, 4]
    assert_close(push.call_args.args[1], expected[:, -table.push_dim :])
    embedding.eval()
    assert_close(kit.numpy(embedding(kit.tensor([1, 3]))), table.pull([1, 3])[:, 2:])


def test_mistakes_are_named_before_any_row_is_made(kit, table):
    layers, fleet = kit.layers, table.fleet
    bag, keys = layers.EmbeddingBag(table), kit.tensor([1, 2, 3])
    linear = kit.linear(np.ones((2, 2), np.float32))
    local = kit.sgd(linear.parameters())
    mistakes = [
        ("from fleet.table", lambda: layers.Embedding(fleet.dense(1))),
        ("mode must be", lambda: layers.EmbeddingBag(table, "min")),
        ("keys must be integers", lambda: bag(kit.tensor([[0.5]]))),
        ("1-D without", lambda: bag(keys)),
        ("2-D with", lambda: bag([[1]], [0])),
        ("array of integers", lambda: bag(keys, [0.0])),
        *(("must start at 0", lambda o=o: bag(keys, o)) for o in ([], [1], [0, 2, 1], [0, 4])),
        ("need mode 'sum'", lambda: bag(keys, [0], [1, 1, 1])),
        ("the keys' shape", lambda: layers.EmbeddingBag(table, "sum")(keys, [0], [1])),
        ("for CTR tables", lambda: bag(keys, [0], clicks=[1])),
        ("no Longboat layer", lambda: layers.SparseOptimizer(linear)),
        ("not their parameters", lambda: layers.SparseOptimizer(linear.parameters())),
        ("from fleet.dense", lambda: layers.SparseOptimizer(bag, dense=table)),
        ("init_pserver_model", lambda: layers.SparseOptimizer(linear, dense=fleet.dense(1))),
        (
            "and the local",
            lambda: layers.SparseOptimizer(linear, dense=fleet.dense(1), local=local),
        ),
    ]
    for message, mistake in mistakes:
        with pytest.raises(InvalidRequest, match=message):
            mistake()
    assert table.statistics()["rows"] == 0
