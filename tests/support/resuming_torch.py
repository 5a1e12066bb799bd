"""PyTorch's cases for `resuming`. The argument names a function of checks."""

import copy
import gc
import io
import multiprocessing
import random
import sys
from contextlib import nullcontext, redirect_stderr
from functools import partial

import numpy as np
import torch
import torch._dynamo  # which each child's first optimizer would import
import torch.distributed as dist
from resuming import check_exact, new_directory, raises, start, without_longboat
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

import longboat._state_torch
from longboat._epoch import Epoch

torch.set_num_threads(1)


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def bits(*modules):
    values = [each for module in modules for each in module.state_dict().values()]
    values = filter(torch.is_tensor, values)
    tensors = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in values]
    return [each.contiguous().view(-1).view(torch.uint8).numpy().tobytes() for each in tensors]


def new_model(width=8):
    layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1)
    return nn.Sequential(*layers)


class Odd(nn.Module):
    """With tied, frozen, sparse, seldom used and channels-last weights, and buffers that change."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.seldom = (nn.Linear(4, 4) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.lazy = nn.LazyLinear(1)
        self.register_buffer("seen", torch.empty(0))
        self.register_buffer("mean", None)
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, x):
        self.calls += 1
        self.seen = torch.cat([self.seen, x[0, :1].float()])
        self.mean = x.mean() if self.mean is None else 0.9 * self.mean + 0.1 * x.mean()
        x = self.tied(self.frozen(self.first(x))) + self.seen.sum() + self.mean
        x = self.seldom(x) if self.calls % 3 == 1 else x
        return self.lazy(self.conv(x.view(-1, 1, 2, 2).repeat(1, 2, 1, 1)).flatten(1))

    def state_dict(self, *arguments, **keywords):
        return super().state_dict(*arguments, **keywords)


def steps(run, model=new_model, optimizer=torch.optim.AdamW, accumulate=1, to_none=True, **options):
    seed(0)
    model = model().to(options.get("dtype", torch.float32))
    optimizer = optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled="scaled" in options)
    average = copy.deepcopy(model) if "average" in options else nn.Identity()
    state = run.state(
        model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, average=average
    )
    for step in range(state.step, 8):
        x = torch.randn(6, 4, dtype=options.get("dtype")) + random.random() + np.random.rand()
        with torch.autocast("cpu", torch.bfloat16, enabled="scaled" in options):
            loss = model(x).float().square().mean()
        scaler.scale(loss * (float("inf") if step == options.get("scaled") else 1)).backward()
        if (step + 1) % accumulate == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=to_none)
            scheduler.step()
        for mean, each in zip(average.parameters(), model.parameters()):
            mean.data.lerp_(each.data, 0.1)
        run.commit()
    return bits(model, average), scaler.state_dict()


def with_closure(run):
    seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2, history_size=3)
    state = run.state(model=model, optimizer=optimizer)
    for _ in range(state.step, 6):

        def closure(x=torch.randn(6, 4)):  # noqa: B008
            optimizer.zero_grad()
            loss = (model(x) - x[:, :1] ** 2).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
        run.commit()
    return bits(model)


def stepping_first(run, to_none):
    """Its commits have gradients, although an optimizer has stepped."""
    seed(0)
    model = nn.Sequential(nn.Embedding(9, 4, sparse=to_none))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    state = run.state(model=model, optimizer=optimizer)
    for _ in range(state.step, 6):
        optimizer.step()
        optimizer.zero_grad(set_to_none=to_none)
        model(torch.randint(9, (3,))).square().sum().backward()
        run.commit()
    return bits(model)


def outside_modules(run):
    """It has bare tensors, an optimizer that the State lacks, and a layer that it unfreezes."""
    seed(0)
    large, small, scale = (torch.randn(size, requires_grad=True) for size in (1 << 17, 4, ()))
    model = new_model()
    model[0].requires_grad_(False)
    optimizers = torch.optim.Adam([large, scale]), torch.optim.SGD(model.parameters(), lr=0.1)
    state = run.state(large=large, small=small, model=model, optimizer=optimizers[0])
    for step in range(state.step, 6):
        if step == 2:
            model.requires_grad_(True)
        model[3].bias.data.mul_(0.9)
        (model(torch.randn(6, 4) * small).square().sum() * scale + large.std()).backward()
        for optimizer in optimizers if step % 2 else ():
            optimizer.step()
            optimizer.zero_grad()
        small.data -= 0.01 * small.grad
        run.commit()
    return bits(model), [each.detach().numpy().tobytes() for each in (large, small, scale)]


def adding_groups(run):
    seed(0)
    model = new_model()
    model[:2].requires_grad_(False)
    optimizer = torch.optim.Adam(model[3].parameters())
    state = run.state(model=model, optimizer=optimizer)
    for epoch in range(state.epoch, 3):
        if epoch:
            layer = model[2 - epoch].requires_grad_(True)
            optimizer.add_param_group({"params": layer.parameters(), "lr": 0.1 / epoch})
        for _ in state.batches(range(2)):
            model(torch.randn(6, 4)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            run.commit()
    assert "add_param_group" not in vars(optimizer)
    return bits(model)


def check_steps():
    assert check_exact(steps, [1, 4]) == without_longboat(steps)
    for options in (
        {"model": Odd, "to_none": False},
        {"accumulate": 3},
        {"scaled": 3, "average": True},
        {"dtype": torch.bfloat16, "optimizer": torch.optim.NAdam},
        {"optimizer": partial(torch.optim.Adam, fused=True, lr=torch.tensor(0.01))},
    ):
        check_exact(partial(steps, **options), [1, 4])
    check_exact(with_closure, [1, 4])
    check_exact(adding_groups, [3, 5])
    check_exact(outside_modules, [1, 3])
    for to_none in (False, True):
        check_exact(partial(stepping_first, to_none=to_none), [1, 4])


def trained(directory, model, optimizer=torch.optim.Adam, **options):
    optimizer = optimizer(model.parameters())
    state = longboat.State(directory, model=model, optimizer=optimizer, **options)
    for _ in range(state.step, 3):
        model(torch.randn(6, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        state.commit()
    return state


def check_fit():
    model = new_model()
    trained("fit", nn.Sequential(torch.compile(model, backend="eager", disable=True))).close()
    other = nn.DataParallel(nn.Sequential(torch.compile(new_model(), backend="eager")))
    with trained("fit", other) as state:
        assert state.restored and bits(other) == bits(model)
    longer = nn.Sequential(*new_model(), nn.Linear(1, 1))
    for wrong, words in (
        (new_model(9), ["model.0.0.weight", "[8, 4]", "[9, 4]"]),
        (new_model().double(), ["model.0.0.weight", "F64"]),
        (longer, ["model.0.4.weight"]),
        (new_model()[:3], ["model.0.3.weight"]),
    ):
        with raises(longboat.InvalidState, *words):
            trained("fit", nn.Sequential(wrong))
    for optimizer, word in (
        (torch.optim.SGD, "Adam"),
        (lambda parameters: torch.optim.Adam([{"params": p} for p in parameters]), "param_groups"),
    ):
        with raises(longboat.InvalidState, "optimizer", word):
            trained("fit", nn.Sequential(new_model()), optimizer)
    first, second = trained("order", model), new_model()
    second = trained("order", second, lambda parameters: torch.optim.Adam([*parameters][::-1]))
    for one, two in zip(first.model.parameters(), second.model.parameters()):
        assert first.optimizer.state[one]["exp_avg"].equal(second.optimizer.state[two]["exp_avg"])
    for value, word in ((torch.empty(1, device="meta"), "no data"), (data.DataLoader([]), "batch")):
        with raises(TypeError, "thing", word):
            longboat.State("unused", thing=value)


def check_tensors():
    def objects():
        return {
            "strided": torch.randn(300, 600)[:, ::2],
            "scalar": torch.randn(()),
            "empty": torch.randn(0, 3),
            "types": [torch.randn(3).to(t) for t in (torch.bfloat16, torch.cdouble, torch.bool)],
            "generator": torch.Generator().manual_seed(random.getrandbits(32)),
            "grown": torch.randn(1),
        }

    saved = objects()
    with longboat.State("tensors", **saved) as state:
        state.grown = saved["grown"] = torch.randn(2, 5)
        state.commit()
    random.random()
    live = objects()
    with longboat.State("tensors", **live) as state:
        assert all(state[name] is value for name, value in live.items())
    assert live.pop("generator").get_state().equal(saved.pop("generator").get_state())
    torch.testing.assert_close(live, saved, rtol=0, atol=0)


def check_last_commit():
    """It is kept at the end only if nothing has changed since."""
    for change, step in (
        (lambda state: torch.randn(1), 3),
        (lambda state: state.model(torch.randn(6, 4)), 2),
        (lambda state: state.model[0].weight.data.add_(0.3), 2),
        (lambda state: state.optimizer.step(), 2),
    ):
        directory = new_directory()
        state = trained(directory, new_model(), every=2)
        generator = torch.get_rng_state()
        change(state)
        with raises(KeyError), state:
            raise KeyError
        model = new_model()
        optimizer = torch.optim.Adam(model.parameters())
        with longboat.State(directory, model=model, optimizer=optimizer) as state:
            assert (state.step, torch.get_rng_state().equal(generator)) == (step, step == 3)


def check_change_during_copy():
    """Whichever step survives has the weights of its commit."""

    def train(run):
        weight = torch.zeros(1 << 21, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1)
        state = run.state(weight=weight, optimizer=optimizer)
        assert (weight == state.step).all()
        while not state.restored:
            weight.grad = -torch.ones_like(weight)
            optimizer.step()
            optimizer.zero_grad()
            state.commit()
            if state.step == 4:
                weight.detach().add_(100)
                with raises(KeyError), state:
                    raise KeyError
                return

    start(train, "changed")
    assert start(train, "changed")[0][0] in (3, 4)


def check_advice():
    def train(run, rate, keeps_scheduler):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        with redirect_stderr(io.StringIO()) as said:
            run.state(optimizer=optimizer, others=[scheduler] * keeps_scheduler)
            run.commit()
        return said.getvalue()

    def said(directory, rate, keeps_scheduler=True):
        return start(partial(train, rate=rate, keeps_scheduler=keeps_scheduler), directory)[0][1]

    assert said("advice", 0.5) == said("advice", 0.5) == ""
    for _ in range(2):
        assert "lr is 0.25 in the script, but was 0.5" in said("advice", 0.25)
    assert "scheduler" in said(new_directory(), 0.5, keeps_scheduler=False)


class Samples(data.Dataset):
    def __init__(self, is_random):
        self.is_random, self.epoch, self.loaded = is_random, 0, 0
        self.own = np.random.default_rng(1)

    def set_epoch(self, epoch):
        self.epoch = epoch if self.is_random else 0

    def __len__(self):
        return 14

    def __getitem__(self, index):
        self.loaded += 1
        noise = random.random() + np.random.rand() + torch.rand(()).item() + self.own.random()
        return torch.arange(4.0) * index + self.epoch + noise * self.is_random


class SamplesWithClassGenerator(Samples):
    shared = np.random.default_rng(2)

    def __getitem__(self, index):
        return super().__getitem__(index) + self.shared.random()


class Stream(data.IterableDataset):
    def __iter__(self):
        waiting = []
        for index in range(8):
            waiting.append(torch.arange(4.0) * index + random.random())
            if len(waiting) > 2:
                yield waiting.pop(torch.randint(3, ()))
        yield from waiting


class Buckets:
    """It shuffles in place, and draws as it goes."""

    def __init__(self):
        self.batches = [[index, index + 7] for index in range(4)]

    def __iter__(self):
        random.shuffle(self.batches)
        return ([*batch, int(torch.randint(14, ()))] for batch in self.batches)


def loading(run, loader):
    seed(0)
    model, loader = new_model(), loader()
    optimizer = torch.optim.Adam(model.parameters())
    state = run.state(model=model, optimizer=optimizer)
    torch.rand(1)
    for _ in range(state.epoch, 3):
        for x in state.batches(loader):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            run.commit()
        if state.epoch < 3:
            model(next(iter(data.DataLoader(Samples(True), 4))))
    return bits(model)


def of_samples(is_random, **options):
    return lambda: data.DataLoader(Samples(is_random), **{"batch_size": 4, **options})


def check_loaders():
    sampler = data.DistributedSampler(range(14), 1, 0)
    for loader in (
        of_samples(False, shuffle=True, generator=torch.Generator().manual_seed(1)),
        of_samples(False, sampler=sampler),
        of_samples(False, shuffle=True, num_workers=1, persistent_workers=True),
    ):
        case = partial(loading, loader=loader)
        assert check_exact(case, [2, 4, 7]) == without_longboat(case)
    for loader in (
        of_samples(True, shuffle=True),
        lambda: data.DataLoader(SamplesWithClassGenerator(True), 4, shuffle=True, num_workers=2),
        of_samples(True, shuffle=True, num_workers=2, persistent_workers=True),
        of_samples(True, batch_size=1, batch_sampler=Buckets()),
        of_samples(True, batch_size=1, batch_sampler=Buckets(), num_workers=1),
        lambda: data.DataLoader(Stream(), 2),
        lambda: data.DataLoader(Stream(), 4, num_workers=2, persistent_workers=True),
    ):
        check_exact(partial(loading, loader=loader), [2, 4, 7])

    def count_loads(run):
        samples = Samples(False)
        for _ in run.state().batches(data.DataLoader(samples, 4, shuffle=True)):
            run.commit()
        return samples.loaded

    start(count_loads, "loads", kill_at=3)
    assert start(count_loads, "loads") == [(3, 2)]


def join(run):
    dist.init_process_group("gloo", f"file://{run.store}", rank=run.rank, world_size=run.ranks)


class Branches(nn.Module):
    """Its gradients are not ready in the order of its parameters."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        self.last = new_model(37)

    def forward(self, x, skipped=None):
        for index in (2, 0, 3, 1):
            x = x if index == skipped else self.layers[index](x).tanh()
        return self.last(x)


def replicated(run, given="wrapper", accumulate=1, is_zero=False, to_none=True, **options):
    join(run)
    seed(run.rank)
    inner = Branches()
    wrap = partial(DistributedDataParallel, inner, bucket_cap_mb=0.0005, **options)
    model = None if given == "before" else wrap()
    optimizer = torch.optim.Adam(inner.parameters())
    if is_zero:
        optimizer = ZeroRedundancyOptimizer(inner.parameters(), torch.optim.Adam)
    state = run.state(model=model if given == "wrapper" else inner, optimizer=optimizer)
    model = model or wrap()
    for step in range(state.step, 6):
        is_last = (step + 1) % accumulate == 0
        with nullcontext() if is_last else model.no_sync():
            skipped = step % 2 if "find_unused_parameters" in options else None
            model(torch.randn(6, 4), skipped).square().mean().backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad(set_to_none=to_none)
        run.commit()
    return bits(inner)


def resized(run):
    join(run)
    seed(0)
    model = DistributedDataParallel(new_model())
    optimizer = torch.optim.Adam(model.parameters())
    state = run.state(model=model, optimizer=optimizer, seen=[])
    loader = data.DataLoader(range(50), 3, sampler=data.DistributedSampler(range(50)))
    for indices in state.batches(loader):
        model(torch.randn(6, 4)).sum().backward()
        optimizer.step()
        of_all = [None] * run.ranks
        dist.all_gather_object(of_all, indices.tolist())
        state.seen += [index for each in of_all for index in each]
        run.commit()
    return state.seen, random.random()


def check_ddp():
    global ZeroRedundancyOptimizer
    from torch.distributed.optim import ZeroRedundancyOptimizer

    assert check_exact(replicated, [1, 3], ranks=3) == without_longboat(replicated, ranks=3)
    for options in (
        {"given": "inner", "accumulate": 2, "gradient_as_bucket_view": True},
        {"given": "before", "gradient_as_bucket_view": True, "to_none": False},
        {"accumulate": 2, "find_unused_parameters": True},
        {"static_graph": True, "is_zero": True},
        {"static_graph": True, "gradient_as_bucket_view": True, "to_none": False},
        {"find_unused_parameters": True, "gradient_as_bucket_view": True, "to_none": False},
    ):
        check_exact(partial(replicated, **options), [3], ranks=3)
    start(resized, "resized", kill_at=4, ranks=2)
    (_, (seen, first)), _, (_, (_, new)) = start(resized, "resized", ranks=3)
    assert set(seen) == set(range(50)) and len(seen) < 50 + 9 and first != new


def sharded(run, shape=None, accumulate=1, total=5):
    join(run)
    seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Dropout(0.3), nn.Linear(7, 1))
    names = ("replicate", "shard") if shape else None
    mesh = init_device_mesh("cpu", shape or (run.ranks,), mesh_dim_names=names)
    for each in (model[0], model):
        fully_shard(each, mesh=mesh)
    seed(run.rank)
    optimizer = torch.optim.Adam(model.parameters())
    state = run.state(model=model, optimizer=optimizer)
    for step in range(state.step, total):
        model.set_requires_gradient_sync((step + 1) % accumulate == 0)
        model(torch.randn(6, 4)).square().mean().backward()
        if (step + 1) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        run.commit()
    moments = [each["exp_avg"].full_tensor().tolist() for each in optimizer.state.values()]
    return bits(model), moments


def check_unfinished_epoch():
    """Lightning leaves each epoch without asking for a batch beyond the last."""
    gc.disable()
    next(Epoch(data.DataLoader(range(8), 2, shuffle=True, num_workers=1), 0))
    assert not multiprocessing.active_children()
    gc.enable()


def accelerated(run, is_given):
    seed(0)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    loader = data.DataLoader(torch.randn(22, 4), 2, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    with raises(TypeError, "batches()"):
        longboat.State("unused", loader=loader)
    given = {"accelerator": accelerator} if is_given else {}
    state = run.state(model=model, optimizer=optimizer, scheduler=scheduler, **given)
    for x in state.batches(loader, epochs=2):
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        run.commit()
    return bits(model)


def check_accelerate():
    global accelerate
    import accelerate

    for is_given in (False, True):
        check_exact(partial(accelerated, is_given=is_given), [4, 10, 16])


def check_fsdp():
    global fully_shard, init_device_mesh
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    check_exact(partial(sharded, accumulate=2), [3], ranks=2)
    directory = new_directory()
    (_, expected), *_ = start(sharded, directory, ranks=3)
    assert start(partial(sharded, shape=(2, 2), total=0), directory, ranks=4)[3] == (5, expected)
    (_, expected), *_ = start(partial(sharded, shape=(2, 2), total=6), directory, ranks=4)
    assert start(sharded, directory, ranks=1) == [(6, expected)]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[f"check_{name}"]()
