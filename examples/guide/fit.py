"""Fits a line with PyTorch and a State. With --kill-at, rank 1 is killed in the first attempt."""

import argparse
import os
import signal

import torch
import torch.distributed as dist

import longboat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--kill-at", type=int, metavar="STEP")
options = parser.parse_args()
is_doomed = os.environ["RANK"] == "1" and os.environ["LONGBOAT_RESTART_COUNT"] == "0"


def main() -> None:
    torch.manual_seed(0)
    points = torch.linspace(-1, 1, 96).unsqueeze(1)
    loader = torch.utils.data.DataLoader(
        points, batch_size=4, sampler=torch.utils.data.DistributedSampler(points)
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)

    state = longboat.State("checkpoints", model=model, optimizer=optimizer, every=1)
    for x in state.batches(loader, epochs=options.epochs):
        (model(x) - 2 * x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if is_doomed and state.step == options.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        state.commit()
    if dist.get_rank() == 0:
        print(f"step {state.step}: slope {model.module.weight.item():.4f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
