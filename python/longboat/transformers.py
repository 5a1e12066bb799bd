"""Keeps the state of Hugging Face's Trainer, so that a restart goes on from its last step.

    trainer = Trainer(model, args, callbacks=[longboat.transformers.StateCallback("checkpoints")])

The launcher's --state-dir adds this callback to a script that has none.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

from transformers import Trainer, TrainerCallback

from longboat import _adapter
from longboat._heartbeat import heartbeat
from longboat._trainer_loop import Loop, why_unsupported

__all__ = ["StateCallback"]


class StateCallback(_adapter.Settings, TrainerCallback):  # type: ignore[misc]
    """Takes the arguments of longboat.State. The directory is by default that of --state-dir."""

    _step: int | None = None  # at the end of the last train()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._step is not None:
            heartbeat(self._step)


def _train(train: Callable[..., Any], trainer: Any, *args: Any, **keywords: Any) -> Any:
    callback = _callback_of(trainer)
    # Both this module and the launcher's hook wrap train().
    if callback is None or "_longboat_training" in vars(trainer):
        return train(trainer, *args, **keywords)
    with _adapter.Overrides() as overrides:
        overrides.set(trainer, "_longboat_training", True)
        if reason := why_unsupported(trainer, args[1] if args[1:] else keywords.get("trial")):
            _adapter.say_unsupported(reason)
            return train(trainer, *args, **keywords)
        callback._step = None
        asked = args[0] if args else keywords.pop("resume_from_checkpoint", None)
        loop = Loop(trainer, callback, asked, overrides)
        result = train(trainer, loop.checkpoint, *args[1:], **keywords)
        callback._step = trainer.state.global_step
        return result


def _callback_of(trainer: Any) -> StateCallback | None:
    callbacks = trainer.callback_handler.callbacks
    return next((each for each in callbacks if isinstance(each, StateCallback)), None)


def _train_with_callback(train: Callable[..., Any], trainer: Any, *args: Any, **kw: Any) -> Any:
    """For the launcher's hook."""
    if _callback_of(trainer) is None:
        trainer.add_callback(StateCallback())
    return _train(train, trainer, *args, **kw)


def _install() -> None:
    """A callback is never given its Trainer, and can only watch it."""
    original = Trainer.train

    @functools.wraps(original)
    def train(self: Any, *args: Any, **keywords: Any) -> Any:
        return _train(original, self, *args, **keywords)

    Trainer.train = train


_install()
