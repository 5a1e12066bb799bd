"""The guide's training script: PyTorch on CPUs, with options that make rank 1 fail or hang."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

import longboat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--checkpoint", type=Path, help="save here in each step, and resume from here")
parser.add_argument("--fail-at", type=int, metavar="STEP", help="in the first attempt only")
parser.add_argument("--hang-at", type=int, metavar="STEP", help="in the first attempt only")
options = parser.parse_args()


def load_batch(step: int) -> torch.Tensor:
    is_faulty = dist.get_rank() == 1 and os.environ["LONGBOAT_RESTART_COUNT"] == "0"
    if is_faulty and step == options.fail_at:
        raise ValueError("empty shard")
    time.sleep(3600 if is_faulty and step == options.hang_at else 0.05)
    return torch.ones(8)


def save(path: Path, step: int, weights: torch.Tensor) -> None:
    partial = path.with_suffix(".partial")
    torch.save((step, weights), partial)
    partial.replace(path)  # so that a crash never leaves half a checkpoint


def main() -> None:
    dist.init_process_group("gloo")
    done, weights = 0, torch.zeros(8)
    if options.checkpoint and options.checkpoint.exists():
        done, weights = torch.load(options.checkpoint)
    for step in range(done + 1, options.steps + 1):
        gradient = weights - load_batch(step)
        longboat.heartbeat(step)
        dist.all_reduce(gradient)
        weights -= 0.5 * gradient / dist.get_world_size()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {gradient.square().mean():.3f}")
            if options.checkpoint:
                save(options.checkpoint, step, weights)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
