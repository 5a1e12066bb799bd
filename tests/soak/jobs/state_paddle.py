"""A State in a plain loop, with Paddle's DataParallel."""

import random

import numpy as np
import paddle
from paddle import nn

import longboat
from jobs import stateful, trainer

paddle.disable_signal_handler()
paddle.distributed.init_parallel_env()
for seed in (paddle.seed, np.random.seed, random.seed):
    seed(trainer.RANK)
network = nn.Sequential(
    nn.Linear(stateful.INPUTS, stateful.WIDTH),
    nn.Dropout(0.3),
    nn.Linear(stateful.WIDTH, stateful.WIDTH),
    nn.Tanh(),
    nn.Linear(stateful.WIDTH, 1),
)
model = paddle.DataParallel(network)
scheduler = paddle.optimizer.lr.ExponentialDecay(1e-3, 0.999)
optimizer = paddle.optimizer.AdamW(scheduler, parameters=network.parameters())


class Samples(stateful.Samples, paddle.io.Dataset):
    pass


loader = paddle.io.DataLoader(
    Samples(),
    batch_sampler=paddle.io.DistributedBatchSampler(Samples(), stateful.BATCH, shuffle=True),
    num_workers=stateful.LOADER_WORKERS,
    use_shared_memory=False,  # whose files a killed worker would leave behind
)
state = longboat.State(
    stateful.DIRECTORY, **stateful.OPTIONS, model=model, optimizer=optimizer, scheduler=scheduler
)
for x, y in state.batches(loader, epochs=stateful.ENDLESS):
    stateful.begin_step(state.step + 1)
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.clear_grad()
    scheduler.step()
    is_last = stateful.end_step(state.step + 1, (each.numpy() for each in network.parameters()))
    state.commit()
    if is_last:
        break
state.close()
stateful.finish(state.step)
