"""Data-parallel training with PyTorch. It runs under any launcher, and resumes by itself.

longboat torchrun --nproc-per-node 2 examples/train_torch.py
"""

from __future__ import annotations

import digits
import torch
import torch.distributed as dist
import torch.distributed.nn  # or PyTorch imports it later, when it would keep the process group
from torch import nn

import longboat


def main() -> None:
    arguments = digits.parse_arguments()
    train, (test_images, test_labels) = digits.load()
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    model = nn.parallel.DistributedDataParallel(network)
    state = longboat.State(
        arguments.checkpoint, every=1, model=model, optimizer=optimizer, losses=[]
    )
    progress = digits.Progress(arguments, rank, world_size)

    for images, labels in state.batches(digits.Loader(train, rank, world_size), arguments.epochs):
        loss = nn.functional.cross_entropy(model(torch.tensor(images)), torch.tensor(labels))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        state.losses.append(loss.item())
        progress.note(state.step, state.losses)
        state.commit()
    state.close()

    if rank == 0:
        guesses = network(torch.from_numpy(test_images)).argmax(dim=1).numpy()
        print(f"test accuracy: {(guesses == test_labels).mean():.4f}")
    dist.barrier()
    del model, state  # gloo's threads last while anything has the group, and may abort the exit
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
