"""Trains with a State, through a kill of rank 1, and then once more with no kill.

It fails unless both end with the same bits. The argument is `ddp` or `fsdp`."""

import gc
import os
import signal
import sys

import torch
import torch.distributed as dist
import torch.distributed.nn  # or PyTorch imports it later, when it would keep the process group
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils import data

import longboat

RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["LONGBOAT_RESTART_COUNT"])
DEVICE, KIND = os.environ["TEST_DEVICE"], sys.argv[1]
KILL_AT = 7


def new_model():
    torch.manual_seed(0)
    convolution = nn.Conv2d(2, 4, 2)
    layers = nn.Flatten(), nn.Linear(16, 301), nn.BatchNorm1d(301), nn.Dropout(0.3)
    model = nn.Sequential(convolution, *layers, nn.Linear(301, 1)).to(DEVICE)
    if KIND == "ddp":
        return nn.parallel.DistributedDataParallel(model.to(memory_format=torch.channels_last))
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(directory, kill_at=None):
    model = new_model()
    samples = torch.randn(40, 2, 3, 3)
    torch.manual_seed(RANK)
    optimizer = torch.optim.AdamW(model.parameters(), fused=DEVICE == "cuda")
    scaler = torch.amp.GradScaler(DEVICE, growth_interval=2, enabled=KIND == "ddp")
    loader = data.DataLoader(samples, 4, sampler=data.DistributedSampler(samples))
    total = torch.zeros(2, device=DEVICE)
    objects = {"model": model, "optimizer": optimizer, "scaler": scaler, "total": total}
    with longboat.State(directory, every=1, **objects) as state:
        first = state.step
        for x in state.batches(loader, epochs=3):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(x.to(DEVICE)).float().square().mean()
            scaler.scale(loss).backward()
            total += loss.detach()
            if state.step % 2:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            if state.step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            state.commit()
    tensors = [total, *model.state_dict().values()]
    return first, [getattr(each, "_local_tensor", each).tolist() for each in tensors]


# NCCL refuses two ranks on one GPU of one host, so each claims a host of its own.
os.environ.update(NCCL_HOSTID=f"host-of-rank-{RANK}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
os.environ.update(NCCL_IB_DISABLE="1", NCCL_MNNVL_ENABLE="0", NCCL_NVLS_ENABLE="0")
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
if DEVICE == "cuda":
    torch.cuda.set_device(0)
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
first, weights = train("killed", KILL_AT if (RANK, ATTEMPT) == (1, 0) else None)
assert first in (KILL_AT - 1, KILL_AT), first
assert weights == train("undisturbed")[1]
gc.collect()  # gloo's threads last while DDP has the group, and may abort Python's exit
dist.destroy_process_group()
