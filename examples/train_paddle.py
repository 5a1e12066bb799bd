"""Data-parallel training with Paddle. It runs under any launcher, and resumes by itself.

longboat run --nproc_per_node 2 examples/train_paddle.py
"""

from __future__ import annotations

import digits
import paddle
import paddle.distributed as dist
from paddle import nn

import longboat


def main() -> None:
    paddle.disable_signal_handler()  # which would answer SIGTERM with a C++ stack trace
    arguments = digits.parse_arguments()
    train, (test_images, test_labels) = digits.load()
    dist.init_parallel_env()
    rank, world_size = dist.get_rank(), dist.get_world_size()

    paddle.seed(0)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = paddle.optimizer.Momentum(0.1, momentum=0.9, parameters=network.parameters())
    model = paddle.DataParallel(network)
    state = longboat.State(
        arguments.checkpoint, every=1, model=model, optimizer=optimizer, losses=[]
    )
    progress = digits.Progress(arguments, rank, world_size)

    for images, labels in state.batches(digits.Loader(train, rank, world_size), arguments.epochs):
        scores = model(paddle.to_tensor(images))
        loss = nn.functional.cross_entropy(scores, paddle.to_tensor(labels))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        state.losses.append(float(loss))
        progress.note(state.step, state.losses)
        state.commit()
    state.close()

    if rank == 0:
        guesses = network(paddle.to_tensor(test_images)).argmax(axis=1).numpy()
        print(f"test accuracy: {(guesses == test_labels).mean():.4f}")


if __name__ == "__main__":
    main()
