"""Paddle's cases for `resuming`."""

import copy
import random
import warnings
from functools import partial

import numpy as np
import paddle
from paddle import nn
from resuming import check_exact, raises, without_longboat

import longboat._state_paddle


def seed(number):
    random.seed(number)
    np.random.seed(number)
    paddle.seed(number)


def bits(model):
    return [each.numpy().tobytes() for each in model.state_dict().values()]


def new_model(width=8):
    layers = nn.Linear(4, width), nn.BatchNorm1D(width), nn.Dropout(0.3), nn.Linear(width, 1)
    return nn.Sequential(*layers)


class Samples(paddle.io.Dataset):
    def __init__(self, is_random):
        self.is_random = is_random

    def __len__(self):
        return 14

    def __getitem__(self, index):
        noise = (random.random() + np.random.rand()) if self.is_random else 0
        return np.arange(4, dtype="float32") * index + np.float32(noise), index


def train(run, optimizer=paddle.optimizer.AdamW, accumulate=1, is_random=False, **options):
    seed(0)
    model, seldom = new_model(), nn.Linear(1, 1)
    scheduler = paddle.optimizer.lr.StepDecay(0.01, 2)
    optimizer = optimizer(scheduler, parameters=[*model.parameters(), *seldom.parameters()])
    scaler = paddle.amp.GradScaler()
    if options.pop("is_distributed", False):
        sampler = paddle.io.DistributedBatchSampler(range(14), 4, shuffle=True)
        loader = paddle.io.DataLoader(Samples(is_random), batch_sampler=sampler)
    else:
        loader = paddle.io.DataLoader(Samples(is_random), batch_size=4, shuffle=True, **options)
    state = run.state(models=[model, seldom], optimizer=optimizer, scaler=scaler)
    for x, _ in state.batches(loader, epochs=2):
        y = seldom(model(x)) if state.step % 4 == 0 else model(x)
        scaler.scale(y.square().mean()).backward()
        if (state.step + 1) % accumulate == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
            scheduler.step()
        run.commit()
    return bits(model), bits(seldom)


def check_exactness():
    assert check_exact(train, [1, 4, 6]) == without_longboat(train)
    for options in (
        {"accumulate": 3, "optimizer": paddle.optimizer.Momentum, "is_distributed": True},
        {"is_random": True},
        {"is_random": True, "num_workers": 2, "use_shared_memory": False},
    ):
        check_exact(partial(train, **options), [2, 5])


def check_in_one_process():
    """Paddle gives the second model and optimizer other names."""

    def make(width=8):
        model = new_model(width)
        optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
        tensors = [paddle.rand([3, 2]).t(), paddle.rand([]), paddle.rand([2]).astype("bfloat16")]
        return longboat.State("one", model=model, optimizer=optimizer, tensors=tensors)

    def step(state):
        loss = state.model(paddle.rand([6, 4])).square().mean()
        loss.backward()
        state.optimizer.minimize(loss)
        state.optimizer.clear_grad()
        return bits(state.model), [each.tolist() for each in state.tensors]

    with make() as first:
        model, optimizer = copy.deepcopy((first.model, first.optimizer))
        model(paddle.rand([6, 4])).square().mean().backward()
        optimizer.step()
        assert not model[0].weight.equal_all(first.model[0].weight)
        step(first)
        first.optimizer.set_lr(0.2)
        first.commit()
    expected = step(first)
    with make() as second:
        assert step(second) == expected
    with raises(longboat.InvalidState, "model.0.weight", "[4, 9]"):
        make(9)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="paddle")
    check_exactness()
    check_in_one_process()
