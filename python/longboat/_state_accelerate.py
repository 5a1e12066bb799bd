"""What an Accelerator has that the objects it prepared do not: its count of accumulated batches,
and its loss scale."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Collection

from longboat._state_decoder import Misfit
from longboat._state_torch_optimizers import unwrapped
from longboat._state_torch_tensors import instances_of

if TYPE_CHECKING:
    from longboat._state_decoder import Decoder, Later
    from longboat._state_encoder import Encoder


def _may_have_state() -> bool:
    """Looking for an Accelerator takes a pass over all objects."""
    module = sys.modules.get("accelerate.state")
    if not module or not module.GradientState._shared_state:
        return False
    precision = module.AcceleratorState._shared_state.get("_mixed_precision")
    return bool(module.GradientState().num_steps > 1 or precision == "fp16")


class Acceleration:
    """Of the Accelerator that has a state's optimizers, whether the state was given it or not."""

    def __init__(self, optimizers: Collection[Any]) -> None:
        self.optimizers = optimizers
        self.accelerator: Any = None

    def look(self) -> None:
        if self.accelerator is not None or not _may_have_state():
            return
        base = sys.modules["accelerate.accelerator"].Accelerator
        found = [each for each in instances_of(base) if "step" in vars(each)]
        ours = [x for x in found if any(unwrapped(y) in self.optimizers for y in x._optimizers)]
        # The script may call prepare() after making its State.
        self.accelerator = next(iter(ours or (found if len(found) == 1 else ())), None)

    def encode(self, encoder: Encoder) -> Any:
        if self.accelerator is None:
            return None
        scaler = encoder.encode(self.accelerator.scaler, "accelerator.scaler")
        step = self.accelerator.step % self.accelerator.gradient_accumulation_steps
        return {"step": step, "scaler": scaler}

    def decode(self, decoder: Decoder, node: Any) -> Later:
        self.look()
        accelerator = self.accelerator
        if node and accelerator is None and (node["step"] or node["scaler"]):
            raise Misfit("it has an Accelerator that accumulates or scales, and none is made yet")
        if not node or accelerator is None:
            return lambda: None
        scaler = decoder.decode(node["scaler"], accelerator.scaler, "accelerator.scaler")

        def finish() -> None:
            scaler()
            accelerator.step = node["step"]

        return finish
