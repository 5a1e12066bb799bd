"""Data-parallel training with PyTorch. Nothing in it knows which launcher is used.

longboat torchrun --nproc-per-node 2 examples/train_torch.py
"""

from __future__ import annotations

from pathlib import Path

import digits
import torch
import torch.distributed as dist
import torch.distributed.nn  # or PyTorch imports it later, when it would keep the process group
from torch import nn


def resume(path: Path | None, network: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Returns the first epoch that is still to do."""
    if path is None or not path.exists():
        return 1
    state = torch.load(path)
    network.load_state_dict(state["network"])
    optimizer.load_state_dict(state["optimizer"])
    if dist.get_rank() == 0:
        print(f"resuming after epoch {state['epoch']}")
    return int(state["epoch"]) + 1


def save(path: Path, epoch: int, network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    state = {"epoch": epoch, "network": network.state_dict(), "optimizer": optimizer.state_dict()}
    partial = path.with_suffix(".partial")
    torch.save(state, partial)
    partial.replace(path)  # so that a crash never leaves half a checkpoint


def main() -> None:
    arguments = digits.parse_arguments()
    train, (test_images, test_labels) = digits.load()
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    first_epoch = resume(arguments.checkpoint, network, optimizer)
    model = nn.parallel.DistributedDataParallel(network)

    for epoch in range(first_epoch, arguments.epochs + 1):
        losses = []
        for images, labels in digits.batches(train, epoch, rank, world_size):
            scores = model(torch.from_numpy(images))
            loss = nn.functional.cross_entropy(scores, torch.from_numpy(labels))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if rank == 0 and epoch == first_epoch and len(losses) == 1:
                print(f"training from epoch {epoch}")
            digits.crash_if_asked(arguments, epoch, rank, world_size)
        if rank == 0:
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.6f}")
            if arguments.checkpoint:
                save(arguments.checkpoint, epoch, network, optimizer)

    if rank == 0:
        guesses = network(torch.from_numpy(test_images)).argmax(dim=1).numpy()
        print(f"test accuracy: {(guesses == test_labels).mean():.4f}")
    dist.barrier()
    del model  # gloo's threads last while anything has the group, and may abort Python's exit
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
