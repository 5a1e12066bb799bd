"""A State in a plain loop, with PyTorch's DistributedDataParallel."""

import torch

import longboat
from jobs import stateful, torch_parts, trainer

torch.distributed.init_process_group("gloo")
network = torch_parts.Network()
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer, scheduler = torch_parts.optimizer_and_scheduler(network)
loader = torch_parts.loader(sampler=torch.utils.data.DistributedSampler(stateful.Samples()))
torch.manual_seed(trainer.RANK)
state = longboat.State(
    stateful.DIRECTORY, **stateful.OPTIONS, model=model, optimizer=optimizer, scheduler=scheduler
)
for x, y in state.batches(loader, epochs=stateful.ENDLESS):
    stateful.begin_step(state.step + 1)
    model(x, y)["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    is_last = torch_parts.end_step(state.step + 1, network)
    state.commit()
    if is_last:
        break
state.close()
stateful.finish(state.step)
