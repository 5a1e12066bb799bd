"""What a State needs to know about PyTorch."""

from __future__ import annotations

import sys
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Callable

import torch
from torch.optim import Optimizer

from longboat._state_accelerate import Acceleration
from longboat._state_ddp import Replicas
from longboat._state_deepspeed import Engines, is_engine, is_optimizer
from longboat._state_encoder import AS_IT_IS
from longboat._state_native import REPLICATED
from longboat._state_parameters import Access, Parameters
from longboat._state_tensors import Node
from longboat._state_torch_modules import Modules
from longboat._state_torch_optimizers import Optimizers, has_scheduler
from longboat._state_torch_tensors import TorchTensors, addresses, is_a

if TYPE_CHECKING:
    from longboat._state_decoder import Decoder, Later
    from longboat._state_encoder import Encoder


class Torch(TorchTensors):
    def __init__(self, before_step: Callable[[], None]) -> None:
        super().__init__()
        access = Access(
            gradient=attrgetter("grad"),
            set_gradient=lambda parameter, gradient: setattr(parameter, "grad", gradient),
            zeros_like=self.zeros_like,
            is_dense=lambda tensor: not tensor.is_sparse,
            flag="requires_grad",
        )
        self.parameters = Parameters(access)
        self.modules = Modules(self, self.parameters)
        self.optimizers = Optimizers(self.parameters, before_step)
        self.acceleration = Acceleration(self.optimizers.by_path.values())
        self.engines = Engines(self.optimizers)
        self.replicas = Replicas(self.modules.by_path.values())
        self._roles: dict[int, int] = {}
        self._roles_key: object = None

    def on_open(self) -> None:
        self.engines.check_optimizers()
        self.replicas.look()

    def on_first_commit(self) -> None:
        self.acceleration.look()
        self.replicas.stop_looking()

    def scheduled_optimizers(self) -> list[str]:
        return [path for path, each in self.optimizers.by_path.items() if has_scheduler(each)]

    def close(self) -> None:
        self.optimizers.close()
        self.replicas.stop_looking()

    def roles(self) -> dict[int, int]:
        owned = self.optimizers.owned() + self.engines.owned()
        if (key := (owned, len(self.replicas.wrappers))) != self._roles_key:
            self._roles_key = key
            self._roles = dict.fromkeys(addresses(self.replicas.parameters()), REPLICATED)
            for flags, some in owned:
                self._roles.update({each: self._roles.get(each, 0) | flags for each in some})
            self._roles.pop(0, None)
        return self._roles

    def encode(self, encoder: Encoder, value: Any, path: str, flags: int | None) -> Node | None:
        if isinstance(value, torch.Tensor):
            if value.is_sparse:
                parts = [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
                return {"is": "torch", "sparse": encoder.encode(parts, path, flags)}
            self.check(value, path)
            if flags is None and value.requires_grad and value.is_leaf:
                self.parameters.hold(path, {path: value})
            return encoder.tensor(self, value, path, flags)
        if "deepspeed" in sys.modules and (is_engine(value) or is_optimizer(value)):
            return self.engines.encode(encoder, value, path)
        if isinstance(value, torch.nn.Module):
            return self.modules.encode(encoder, value, path)
        if isinstance(value, Optimizer):
            return self.optimizers.encode(encoder, value, path)
        if is_a(value, "Accelerator"):  # see Acceleration
            return AS_IT_IS
        if isinstance(value, (torch.dtype, torch.device)):
            return {"is": "torch", type(value).__name__: str(value).split(".")[-1]}
        if is_a(value, "LRScheduler") or is_a(value, "_LRScheduler"):
            with encoder.setting("skips_code", True):  # its state dict has all its attributes
                return encoder.state_dict(value, path, flags)
        return None

    def decode(self, decoder: Decoder, node: Node, live: Any, path: str) -> Later:
        if "engine" in node:
            return self.engines.decode(decoder, node["engine"], live, path)
        if "module" in node:
            return self.modules.decode(decoder, node["module"], live, path)
        if "optimizer" in node:
            return self.optimizers.decode(decoder, node, live, path)
        if "sparse" in node:
            parts = decoder.decode(node["sparse"], None, path)
            return lambda: _sparse(*parts())
        value = torch.device(node["device"]) if "device" in node else getattr(torch, node["dtype"])
        return lambda: value

    def encode_step(self, encoder: Encoder) -> Node | None:
        used = self.optimizers.end_step() | self.engines.end_step()
        return {
            "parameters": self.parameters.encode(encoder, used),
            "unreduced": self.modules.encode_unreduced(encoder),
            "accelerator": self.acceleration.encode(encoder),
            "ddp": self.replicas.encode(self.parameters.named()),
        }

    def decode_step(self, decoder: Decoder, node: Node) -> Later:
        parameters = self.parameters.decode(decoder, node["parameters"])
        unreduced = self.modules.decode_unreduced(decoder, node["unreduced"])
        accelerator = self.acceleration.decode(decoder, node.get("accelerator"))

        def finish() -> None:
            parameters()
            unreduced()
            accelerator()
            self.replicas.restore(node["ddp"], self.parameters.named())

        return finish


def _sparse(indices: Any, values: Any, shape: list[int], is_coalesced: bool) -> Any:
    tensor = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
    return tensor._coalesced_(is_coalesced)
