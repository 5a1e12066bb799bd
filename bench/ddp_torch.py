"""Data-parallel training with PyTorch and AdamW, for the recovery benchmarks."""

import os

import ddp
import torch
import torch.distributed as dist
from torch import nn

DEVICE = os.environ["BENCH_DEVICE"]
WIDTH, HEADS, LAYERS = 512, 8, 8


def make_network() -> nn.Module:
    if os.environ["BENCH_MODEL"] == "small":
        return nn.Sequential(
            nn.Linear(ddp.INPUTS, ddp.HIDDEN), nn.ReLU(), nn.Linear(ddp.HIDDEN, ddp.CLASSES)
        )
    blocks = (nn.TransformerEncoderLayer(WIDTH, HEADS) for _ in range(LAYERS))
    return nn.Sequential(nn.Linear(ddp.INPUTS, WIDTH), *blocks, nn.Linear(WIDTH, ddp.CLASSES))


def join_group() -> None:
    if DEVICE == "cpu":
        dist.init_process_group("gloo")
        return
    # NCCL refuses two ranks on one GPU of one host, so each claims a host of its own.
    os.environ["NCCL_HOSTID"] = f"host-of-rank-{os.environ['RANK']}"
    os.environ.update(NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group("nccl")


def main() -> None:
    join_group()
    network = make_network().to(DEVICE)
    optimizer = torch.optim.AdamW(network.parameters())
    state = torch.load(ddp.CHECKPOINT) if ddp.CHECKPOINT.exists() else {"step": 0}
    if state["step"]:
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
    model = nn.parallel.DistributedDataParallel(network)

    def train() -> None:
        inputs = torch.randn(ddp.BATCH, ddp.INPUTS, device=DEVICE)
        labels = inputs[:, : ddp.CLASSES].argmax(dim=1)
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the GPU

    def save(step: int, path: str) -> None:
        parts = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({"step": step, **parts}, path)

    ddp.run(dist.get_rank(), state["step"], train, save)


if __name__ == "__main__":
    main()
