"""The ways of keeping a training state that are compared, each as its own guide shows it."""

from __future__ import annotations

import importlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


class Keeper:
    """Making one imports its package, which no figure counts."""

    def __init__(self, directory: Path, model: Any, optimizer: Any, every: int) -> None:
        self.directory, self.model, self.optimizer, self.every = directory, model, optimizer, every
        self.prepare()

    def prepare(self) -> None:
        pass

    def restore(self) -> int:
        """Returns the step."""
        return 0

    def end_step(self, step: int) -> None:
        if step % self.every == 0:
            self.save(step)

    def save(self, step: int) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """Waits for what goes on in the background."""

    def persist(self) -> None:
        """Makes sure that the next process finds the last step."""
        self.settle()

    def state_dict(self, step: int) -> dict[str, Any]:
        model, optimizer = self.model.state_dict(), self.optimizer.state_dict()
        return {"model": model, "optimizer": optimizer, "step": step}

    def load(self, saved: dict[str, Any]) -> int:
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        return int(saved["step"])


class PlainCopy(Keeper):
    def prepare(self) -> None:
        self.pairs: list[tuple[Any, Any]] = []

    def save(self, step: int) -> None:
        self.pairs = self.pairs or [(each.clone(), each) for each in self.optimizer.tensors()]
        for copy, tensor in self.pairs:
            copy.copy_(tensor)


class Longboat(Keeper):
    def prepare(self) -> None:
        from longboat import State

        self.make = State

    def restore(self) -> int:
        objects = {"model": self.model, "optimizer": self.optimizer}
        self.state = self.make(self.directory, every=self.every or None, **objects)
        return self.state.step

    def end_step(self, step: int) -> None:
        self.state.commit()

    def persist(self) -> None:
        self.state.save()


class TorchSave(Keeper):
    def restore(self) -> int:
        path = self.directory / "saved"
        return self.load(torch.load(path)) if path.exists() else 0

    def save(self, step: int) -> None:
        if dist.get_rank() == 0:
            with (self.directory / "draft").open("wb") as file:
                torch.save(self.state_dict(step), file)
                file.flush()
                os.fsync(file.fileno())
            (self.directory / "draft").replace(self.directory / "saved")


class AsyncSave(Keeper):
    def prepare(self) -> None:
        self.dcp = importlib.import_module("torch.distributed.checkpoint")
        self.group = dist.new_group()  # its thread's collectives must not mix with the script's
        self.pending: Any = None

    def whole_steps(self) -> list[int]:
        return sorted(int(path.parent.name) for path in self.directory.glob("*/.metadata"))

    def restore(self) -> int:
        for step in self.whole_steps()[-1:]:
            self.optimizer.allocate(torch.empty_like)
            self.dcp.load(self.state_dict(step), checkpoint_id=self.directory / str(step))
            return step
        return 0

    def save(self, step: int) -> None:
        self.settle()
        path = self.directory / str(step)
        saved = self.state_dict(step)
        self.pending = self.dcp.async_save(saved, checkpoint_id=path, process_group=self.group)
        if dist.get_rank() == 0:
            self.pending.add_done_callback(self.prune)

    def prune(self, _: object) -> None:
        for step in self.whole_steps()[:-1]:
            shutil.rmtree(self.directory / str(step), ignore_errors=True)

    def settle(self) -> None:
        if self.pending:
            self.pending.result()


class LmResiliency(Keeper):
    """It saves in a hook after the optimizer's step. Its memory ends with the process, so it writes
    that to a file when it is told to stop."""

    def prepare(self) -> None:
        self.api = importlib.import_module("lm_resiliency.api")

    def restore(self) -> int:
        config = self.api.InMemoryCkptConfig(disk_folder=str(self.directory), run_id="bench")
        self.handle = self.api.enable_resiliency(
            self.model,
            self.optimizer,
            interval=self.every,
            checkpoint=config,
            enable_detection=False,
            group=dist.group.WORLD,  # or it makes groups of its own, one of them with NCCL
            nccl_group=dist.group.WORLD,
        )
        return int(self.handle.step_count)

    def save(self, step: int) -> None:
        pass

    def persist(self) -> None:
        self.handle.flush_for_restart()


class DlRover(Keeper):
    """Flash Checkpoint. Its shared memory is that of serve_dlrover(), and so outlives a worker."""

    SAVES_TO_A_FILE = 20

    def prepare(self) -> None:
        os.environ["ROLE_NAME"] = "dlrover-trainer"  # or it starts a saver that ends with it
        self.flash = importlib.import_module("dlrover.trainer.torch.flash_checkpoint.ddp")

    def restore(self) -> int:
        self.checkpointer = self.flash.DdpCheckpointer(str(self.directory))
        if not (saved := self.checkpointer.load_checkpoint()):
            return 0
        # The optimizer would keep these tensors, which are views of the shared memory.
        for values in saved["optimizer"]["state"].values():
            values.update({name: tensor.clone() for name, tensor in values.items()})
        return self.load(saved)

    def save(self, step: int) -> None:
        kinds = self.flash.StorageType
        kind = kinds.MEMORY if step // self.every % self.SAVES_TO_A_FILE else kinds.DISK
        self.checkpointer.save_checkpoint(step, self.state_dict(step), storage_type=kind)


def serve_dlrover() -> None:
    """The part of dlrover-run's agent that Flash Checkpoint needs, until its input ends."""
    module = importlib.import_module("dlrover.python.elastic_agent.torch.ckpt_saver")
    module.AsyncCheckpointSaver.start_async_saving_ckpt()
    print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)


KEEPERS: dict[str, type[Keeper]] = {
    "a plain copy": PlainCopy,
    "Longboat": Longboat,
    "async_save": AsyncSave,
    "torch.save": TorchSave,
    "lm-resiliency": LmResiliency,
    "DLRover": DlRover,
}

if __name__ == "__main__":
    serve_dlrover()
