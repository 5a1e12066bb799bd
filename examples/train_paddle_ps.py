"""Training through Paddle's own parameter servers, which hold an embedding for each pixel value.

FLAGS_enable_pir_api=0 longboat run --server_num 2 --trainer_num 2 examples/train_paddle_ps.py

It needs a build of Paddle that has them. Of the CPU wheels, the last that does is 3.0.0. With
the legacy --worker_num, also set PADDLE_WITH_GLOO=1, or trainers do not wait for initial weights.
"""

from __future__ import annotations

import digits
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.distributed import fleet

PIXELS, SHADES, WIDTH = 64, 17, 8


def keys_of(images: NDArray[np.float32]) -> NDArray[np.int64]:
    """A key for each pair of a pixel and its shade. Paddle keeps 0 for padding."""
    shades = np.rint(images * (SHADES - 1)).astype(np.int64)
    return 1 + np.arange(PIXELS) * SHADES + shades


def build_loss() -> paddle.Tensor:
    keys = paddle.static.data("keys", [None, PIXELS], "int64")
    labels = paddle.static.data("labels", [None, 1], "int64")
    rows = paddle.static.nn.sparse_embedding(keys.reshape([-1, 1]), [PIXELS * SHADES + 1, WIDTH])
    scores = paddle.static.nn.fc(rows.reshape([-1, PIXELS * WIDTH]), 10)
    return paddle.nn.functional.cross_entropy(scores, labels)


def train(loss: paddle.Tensor, epochs: int) -> None:
    data, _ = digits.load()
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    for epoch in range(1, epochs + 1):
        losses = []
        for images, labels in digits.batches(data, epoch, fleet.worker_index(), fleet.worker_num()):
            feed = {"keys": keys_of(images), "labels": labels[:, None]}
            losses.append(executor.run(feed=feed, fetch_list=[loss])[0])
        print(f"epoch {epoch}: loss {np.mean(losses):.6f}")
    fleet.stop_worker()


def main() -> None:
    arguments = digits.parse_arguments()
    paddle.enable_static()
    fleet.init()
    loss = build_loss()
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    fleet.distributed_optimizer(paddle.optimizer.Adam(0.01), strategy).minimize(loss)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
    else:
        train(loss, arguments.epochs)


if __name__ == "__main__":
    main()
