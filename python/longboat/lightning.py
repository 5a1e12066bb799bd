"""Keeps the state of Lightning's Trainer, so that a restart goes on from its last step.

    trainer = Trainer(callbacks=[longboat.lightning.StateCallback("checkpoints")])

It serves both `lightning` and `pytorch_lightning`. The launcher's --state-dir adds this callback to
a script that has none.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any, Callable

from longboat import _adapter
from longboat._heartbeat import heartbeat
from longboat._lightning_loop import Loop, package_of, why_unsupported

__all__ = ["StateCallback"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _base_classes() -> tuple[type, ...]:
    """Each package accepts only its own Callback. The script may import it after this module."""
    names = [name for name in _PACKAGES if name in sys.modules]
    installed = (name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0]))
    packages = map(importlib.import_module, names or list(installed) or _PACKAGES[:1])
    return tuple(package.Callback for package in packages)


class _Hooks(_adapter.Settings):
    _loop: Loop | None = None
    _step: int | None = None  # at the end of the last fit()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end()
        first = next(each for each in trainer.callbacks if isinstance(each, _Hooks))
        if stage != "fit" or trainer.fast_dev_run or first is not self:
            return
        if reason := why_unsupported(trainer):
            _adapter.say_unsupported(reason)
            return
        self._loop, self._step = Loop(trainer, self), None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._loop and self._loop.training:
            self._step = self._loop.training.step
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end()

    def _end(self) -> None:
        loop, self._loop = self._loop, None
        if loop:
            loop.overrides.close()

    def _beat(self, *_: Any, **__: Any) -> None:
        if self._loop and self._loop.training:
            self._loop.training.beat()
        elif self._step is not None:
            heartbeat(self._step)

    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _beat

    def on_validation_start(self, *_: Any) -> None:
        if self._loop and self._loop.training:
            self._loop.training.wait()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loop": None}


class StateCallback(_Hooks, *_base_classes()):  # type: ignore[misc]
    """Takes the arguments of longboat.State. The directory is by default that of --state-dir."""

    def __new__(cls, *_: Any, **__: Any) -> StateCallback:
        later = tuple(base for base in _base_classes() if not issubclass(cls, base))
        return object.__new__(type(cls.__name__, (cls, *later), {}) if later else cls)


def _fit_with_callback(fit: Callable[..., Any], trainer: Any, *args: Any, **keywords: Any) -> Any:
    """For the launcher's hook. One from configure_callbacks() replaces this one."""
    if reason := _adapter.why_unknown(*package_of(trainer)):
        _adapter.say_unsupported(reason)
    elif not any(isinstance(each, _Hooks) for each in trainer.callbacks):
        trainer.callbacks = [*trainer.callbacks, StateCallback()]
        trainer.callbacks = trainer._callback_connector._reorder_callbacks(trainer.callbacks)
    return fit(trainer, *args, **keywords)
