"""PyTorch's tensors: dense ones on any device, and the local shards of DTensors."""

from __future__ import annotations

import functools
import gc
import mmap
import sys
from typing import Any, Hashable, Iterable

import torch

from longboat._state_native import ANY_RANK, CUDA, REPLICATED, SHARDED, Layout
from longboat._state_tensors import (
    DTYPE_NAMES,
    DTYPES,
    Entry,
    Framework,
    Node,
    data_ptr,
    unstorable,
)

_CPU = torch.device("cpu")
_PLAIN_KEYS = {"is", "tensor"}  # of the node of a contiguous tensor on the CPU


def local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def addresses(tensors: Iterable[Any]) -> list[int]:
    return list(map(data_ptr, map(local, tensors)))


def is_a(value: Any, name: str) -> bool:
    """For classes that are slow to import."""
    return any(each.__name__ == name for each in type(value).__mro__)


def instances_of(base: type) -> list[Any]:
    """Of it and its direct subclasses. It takes a pass over all objects."""
    kinds = [base, *base.__subclasses__()]
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]


@functools.lru_cache(maxsize=None)
def _name_and_size(dtype: Any) -> tuple[str, int]:
    return str(dtype).split(".")[1], torch.empty(0, dtype=dtype).element_size()


def _offset(tensor: Any) -> list[int] | None:
    """Of a DTensor's shard. None unless all ranks share the tensor out in whole blocks."""
    mesh = tensor.device_mesh
    if mesh.size() != torch.distributed.get_world_size():
        return None
    offset, shape = [0] * tensor.ndim, list(tensor.shape)
    for axis, (placement, place) in enumerate(zip(tensor.placements, mesh.get_coordinate())):
        if type(placement).__name__ == "Shard":
            size = shape[placement.dim]
            chunk = -(-size // mesh.size(axis))
            start = min(chunk * place, size)
            offset[placement.dim] += start
            shape[placement.dim] = min(chunk, size - start)
        elif not placement.is_replicate():
            return None
    return offset if shape == list(local(tensor).shape) else None


class TorchTensors(Framework):
    name = "torch"
    tensor_type = torch.Tensor

    def __init__(self) -> None:
        self.gpu: Any = None  # the one from which the library copies

    def measure(self, tensor: Any) -> tuple[int, int, Hashable]:
        shard = local(tensor)
        details = (tensor.shape, shard.stride(), shard.dtype, shard.device)
        return shard.data_ptr(), shard.numel() * shard.element_size(), details

    def entry(self, name: str, tensor: Any, flags: int, copy: bool = False) -> Entry:
        inner = local(tensor)
        shard = inner.detach()
        entry = Entry(name, tensor, *_name_and_size(shard.dtype), shard.shape, flags)
        if inner is not tensor and not entry.is_raw and (offset := _offset(tensor)):
            entry.flags = flags & ~(REPLICATED | ANY_RANK) | SHARDED
            entry.full_shape, entry.offset = tuple(tensor.shape), tuple(offset)
        entry.version = None if tensor.is_inference() else "_version"
        is_contiguous = shard.is_contiguous()
        if shard.is_cpu:
            span = shard.numel()
            if span and not is_contiguous:
                span = 1 + sum((size - 1) * step for size, step in zip(shard.shape, shard.stride()))
            entry.sampled = shard, shard.data_ptr(), span
        elif shard.is_cuda and self.gpu is None and not torch.version.hip:
            self.gpu = shard.device
        is_reachable = shard.is_cpu or shard.device == self.gpu
        entry.owner = shard
        if copy or not (is_reachable and is_contiguous) or shard.is_conj() or shard.is_neg():
            with torch.inference_mode(False):
                device = shard.device if is_reachable else "cpu"
                buffer = entry.owner = torch.empty(shard.shape, dtype=shard.dtype, device=device)
            entry.fill = lambda source: buffer.copy_(local(source).detach())
            entry.write_back = lambda source: local(source).detach().copy_(buffer)
        entry.address = entry.owner.data_ptr()
        if entry.owner.is_cuda:
            entry.flags |= CUDA
        return entry

    def check(self, tensor: Any, path: str) -> None:
        shard = local(tensor)
        if shard.is_meta:
            raise unstorable(path, "a tensor with no data", "make the State after to_empty()")
        if shard.is_quantized or shard.is_nested or shard.layout != torch.strided:
            raise unstorable(path, "a quantized, nested or compressed tensor")
        if shard.numel() and not shard.data_ptr():
            raise unstorable(path, f"a {type(shard).__name__} with no memory of its own")

    def describe(self, tensor: Any) -> Node:
        node: Node = {}
        if (dtype := _name_and_size(tensor.dtype)[0]) not in DTYPES:
            node["dtype"] = dtype
        if not tensor.is_cpu:
            node["device"] = tensor.device.type
        if local(tensor) is not tensor:
            node["shards"] = [getattr(each, "dim", None) for each in tensor.placements]
        elif not tensor.is_contiguous():
            node["order"] = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride(dim))
        return node

    def is_writable(self, tensor: Any) -> bool:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_sparse or tensor.is_inference():
            return False
        return 0 not in tensor.stride() or bool(tensor.is_contiguous())

    def empty(self, node: Node, layout: Layout, like: Any) -> Any:
        shape = layout.shape[:-1] if "dtype" in node else layout.shape
        dtype = getattr(torch, node.get("dtype") or DTYPE_NAMES[layout.dtype])
        if like is not None and local(like) is not like:
            if shape and shape in (like.shape, local(like).shape if "shards" in node else None):
                return torch.empty_like(like, dtype=dtype)
            if "shards" in node:
                return _empty_dtensor(node["shards"], shape, dtype, like.device_mesh)
        device = _CPU
        if "device" in node and like is not None:
            device = like.device
        elif "device" in node and getattr(torch, node["device"]).is_available():
            is_gpu = node["device"] == "cuda" and self.gpu is not None
            device = self.gpu if is_gpu else node["device"]
        order = node.get("order")
        sizes = [shape[dim] for dim in order] if order else shape
        dense = torch.empty(sizes, dtype=dtype, device=device)
        return dense.permute(list(map(order.index, range(len(order))))).data if order else dense

    def new_entry(self, name: str, node: Node, layout: Layout, like: Any) -> Entry:
        """Most are plain, which takes half the time to make."""
        if node.keys() != _PLAIN_KEYS or local(like) is not like:
            return super().new_entry(name, node, layout, like)
        dtype = getattr(torch, DTYPE_NAMES[layout.dtype])
        tensor = torch.empty(layout.shape, dtype=dtype, device=_CPU)
        entry = Entry(name, tensor, *_name_and_size(dtype), layout.shape, 0)
        entry.address = tensor.data_ptr()
        return entry

    def zeros_like(self, tensor: Any) -> Any:
        """It takes no memory until it is written, since most scripts drop it first."""
        is_plain = local(tensor) is tensor and tensor.is_contiguous() and tensor.numel()
        if not is_plain or not tensor.is_cpu:
            return torch.zeros_like(tensor)
        pages = mmap.mmap(-1, tensor.numel() * tensor.element_size(), mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).data

    def replace(self, live: Any, tensor: Any) -> Any:
        if not self.is_writable(live) or (live.requires_grad and not tensor.is_floating_point()):
            return tensor
        live.data = tensor
        return live

    def synchronize(self) -> None:
        if self.gpu is not None:
            torch.cuda.synchronize(self.gpu)

    def stream(self) -> int:
        return 0 if self.gpu is None else int(torch.cuda.current_stream(self.gpu).cuda_stream)


def _empty_dtensor(shards: list[int | None], shape: tuple[int, ...], dtype: Any, mesh: Any) -> Any:
    api = sys.modules.get("torch.distributed.tensor") or sys.modules["torch.distributed._tensor"]
    placements = [api.Replicate() if dim is None else api.Shard(dim) for dim in shards]
    return api.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
