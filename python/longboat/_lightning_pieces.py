"""What Lightning's Trainer has besides its model, its optimizers and its place in the data."""

from __future__ import annotations

import copy
import os
import sys
import weakref
from typing import Any, Callable

import torch

from longboat import _adapter
from longboat._state_encoder import loader_of

# What a ModelCheckpoint has besides its state dict.
_SAVER_FIELDS = (
    "current_score",
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)
_CODE = "<code>"
_NESTED = "<state dict>"
# Whether the script chose its directory. Otherwise a logger's version does, anew in each start.
_has_chosen: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def _is_a(value: Any, name: str) -> bool:
    """There are two packages, each with its own classes."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def _overrides(value: Any, method: str) -> bool:
    owner = next(kind for kind in type(value).__mro__ if method in vars(kind))
    return owner.__name__ not in ("Callback", "CheckpointHooks")


def loops_of(loop: Any, path: str = "") -> dict[str, Any]:
    found = {path: loop}
    for name, inner in vars(loop).items():
        if _is_a(inner, "_Loop"):
            found.update(loops_of(inner, f"{path}{name}."))
    return found


def _files_in(directory: Any) -> list[str]:
    """A file name's template may have directories."""
    walk = os.walk(directory) if directory else ()
    return [
        os.path.join(folder, x) for folder, _, names in walk for x in names if x.endswith(".ckpt")
    ]


class Pieces:
    def __init__(self, trainer: Any, version: str) -> None:
        """Made before the ModelCheckpoints have resolved their directories."""
        self.trainer, self.version = trainer, version
        self.savers = [each for each in trainer.callbacks if _is_a(each, "ModelCheckpoint")]
        self.chosen_directories = [
            str(each.dirpath)
            for each in self.savers
            if _has_chosen.setdefault(each, bool(each.dirpath))
        ]
        self.counters = {
            f"{path}{name}": value
            for path, loop in loops_of(trainer.fit_loop).items()
            for name, value in vars(loop).items()
            if _is_a(value, "_BaseProgress")
        }
        self.files: list[str] = []  # the checkpoints that there were after the last save
        self.stale: set[str] = set()  # those of steps that are done again
        self.calls_hooks = True
        self.group_sizes: list[list[int]] = []
        self.restored: Callable[[], None] = lambda: None

    def _callbacks(self) -> dict[str, Any]:
        return {f"callback {each.state_key}": each for each in self.trainer.callbacks}

    def _hooked(self) -> list[Any]:
        candidates = [*self.trainer.callbacks, self.trainer.lightning_module]
        return [each for each in candidates if _overrides(each, "on_save_checkpoint")]

    def _metrics(self) -> dict[str, Any]:
        """Those of torchmetrics, whose sums are not in the model's state dict."""
        kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        modules = self.trainer.lightning_module.named_modules()
        return {name: each for name, each in modules if isinstance(each, kind)}

    def has_new_groups(self) -> bool:
        """A State cannot restore an optimizer to which a fine-tuning callback has added some."""
        return self._group_sizes() != self.group_sizes

    def _group_sizes(self) -> list[list[int]]:
        return [[len(x["params"]) for x in each.param_groups] for each in self.trainer.optimizers]

    # Committing

    def collect(self) -> dict[str, Any]:
        trainer, module = self.trainer, self.trainer.lightning_module
        epoch_loop = trainer.fit_loop.epoch_loop
        pieces = {
            "counters": {name: each.state_dict() for name, each in self.counters.items()},
            "stepped": epoch_loop._batches_that_stepped,
            "trainable": _adapter.flags_of(module.parameters(), "requires_grad"),
            "modes": _adapter.flags_of(module.modules(), "training"),
            "precision": trainer.precision_plugin.state_dict(),
            "schedulers": [
                _without_code(each.scheduler.state_dict()) for each in trainer.lr_scheduler_configs
            ],
            "callback metrics": dict(trainer._logger_connector._callback_metrics),
            "logged": {
                key: [each.value, getattr(each, "cumulated_batch_size", None)]
                for key, each in epoch_loop._results.items()
                if each.is_tensor and each.meta.on_epoch and not each.has_reset
            },
            "metrics": {
                name: {key: getattr(each, key) for key in (*each._defaults, "_update_count")}
                for name, each in self._metrics().items()
            },
            "savers": [
                {name: getattr(each, name) for name in _SAVER_FIELDS if hasattr(each, name)}
                for each in self.savers
            ],
            "files": self.files,
        }
        for name, each in (*self._callbacks().items(), ("data module", trainer.datamodule)):
            if each is not None and (state := each.state_dict()):
                pieces[name] = _without_code(state)
        try:
            if self.calls_hooks and self._hooked():
                pieces["on_save_checkpoint()"] = self._added_by_hooks()
        except Exception as error:  # they get less than a whole checkpoint
            self.calls_hooks = False
            _adapter.say(
                f"warning: a restart will not restore what on_save_checkpoint() adds: {error!r}"
            )
        if self.has_new_groups():
            names = {id(each): name for name, each in module.named_parameters()}
            pieces["optimizers"] = [
                [
                    [[names[id(x)] for x in g["params"]] for g in each.param_groups],
                    each.state_dict(),
                ]
                for each in trainer.optimizers
            ]
        return pieces

    def _plain_checkpoint(self) -> dict[str, Any]:
        trainer = self.trainer
        callbacks = {each.state_key: each.state_dict() for each in trainer.callbacks}
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": self.version,
            "state_dict": trainer.lightning_module.state_dict(),
            "loops": {"fit_loop": {name: x.state_dict() for name, x in self.counters.items()}},
            "callbacks": {key: state for key, state in callbacks.items() if state},
            "optimizer_states": [each.state_dict() for each in trainer.optimizers],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "hyper_parameters": dict(trainer.lightning_module.hparams),
        }

    def _call_hooks(self, name: str, owners: list[Any], checkpoint: dict[str, Any]) -> None:
        trainer, module = self.trainer, self.trainer.lightning_module
        for each in owners:
            getattr(each, name)(*(() if each is module else (trainer, module)), checkpoint)

    def _added_by_hooks(self) -> dict[str, Any]:
        """Their new keys, and the weights that they have replaced, as by a moving average's."""
        checkpoint = self._plain_checkpoint()
        plain, weights = set(checkpoint), dict(checkpoint["state_dict"])
        self._call_hooks("on_save_checkpoint", self._hooked(), checkpoint)
        now = checkpoint.get("state_dict", {})
        added = {key: each for key, each in checkpoint.items() if key not in plain}
        return {**added, "state_dict": {k: v for k, v in now.items() if weights.get(k) is not v}}

    def list_files(self) -> None:
        if self.trainer.is_global_zero:
            found = {path for each in self.savers for path in _files_in(each.dirpath)}
            self.files = sorted(found - self.stale)

    # Restoring

    def note_files(self, saved: dict[str, Any], overrides: _adapter.Overrides) -> None:
        """A checkpoint that a restart writes again replaces the first, and gets no "-v1"."""
        self.group_sizes = self.group_sizes or self._group_sizes()
        self.list_files()
        if saved:
            self.stale = set(self.files) - set(saved["files"])
            self.list_files()

        def file_exists(exists: Callable[..., bool], path: Any, trainer: Any) -> bool:
            is_stale = path in self.stale
            self.stale.discard(path)
            return exists(f"{path}.stale" if is_stale else path, trainer)  # it is a collective

        for each in self.savers if saved else ():
            overrides.wrap(each, "file_exists", file_exists)

    def load_counters(self, saved: dict[str, Any]) -> None:
        for name in self.counters.keys() & saved["counters"].keys():
            self.counters[name].load_state_dict(saved["counters"][name])
        self.trainer.fit_loop.epoch_loop._batches_that_stepped = saved["stepped"]

    def load(self, saved: dict[str, Any], is_last: bool) -> None:
        """Before the hooks that begin training and the epoch, which read it, and after them."""
        trainer, module = self.trainer, self.trainer.lightning_module
        if is_last:
            self.restored()
        else:
            self._load_optimizers(saved.pop("optimizers", ()))
            self.restored = self._remember_small_tensors()
            saved = copy.deepcopy(saved)
        _adapter.set_flags(module.parameters(), "requires_grad", saved["trainable"])
        _adapter.set_flags(module.modules(), "training", saved["modes"])
        if saved.get("precision"):
            trainer.precision_plugin.load_state_dict(saved["precision"])
        for name, each in (*self._callbacks().items(), ("data module", trainer.datamodule)):
            if name in saved and each is not None:
                if each in self.savers and not _has_chosen[each]:
                    each.dirpath = saved[name].get("dirpath", each.dirpath)
                _load(name, each, saved[name], is_last)
        for each, fields in zip(self.savers, saved["savers"]):
            vars(each).update(fields)
        for config, state in zip(trainer.lr_scheduler_configs, saved.get("schedulers", ())):
            _load("a scheduler", config.scheduler, state, is_last)
        for name, each in self._metrics().items():
            for key, value in saved.get("metrics", {}).get(name, {}).items():
                setattr(each, key, value)
        trainer._logger_connector._callback_metrics.update(saved.get("callback metrics", {}))
        if added := saved.get("on_save_checkpoint()"):
            checkpoint = self._plain_checkpoint()
            checkpoint["state_dict"].update(added["state_dict"])
            checkpoint.update({key: each for key, each in added.items() if key != "state_dict"})
            self._call_hooks("on_load_checkpoint", self._hooked()[::-1], checkpoint)

    def _load_optimizers(self, saved: Any) -> None:
        self.group_sizes = self._group_sizes()
        parameters = dict(self.trainer.lightning_module.named_parameters())
        for optimizer, (groups, state) in zip(self.trainer.optimizers, saved):
            optimizer.param_groups = [{"params": [parameters[x] for x in each]} for each in groups]
            optimizer.load_state_dict(state)

    def _remember_small_tensors(self) -> Callable[[], None]:
        """Returns what undoes changes to the buffers and to the optimizers' settings."""
        module, optimizers = self.trainer.lightning_module, self.trainer.optimizers
        buffers = {name: each.clone() for name, each in module.named_buffers()}
        settings = [
            [
                copy.deepcopy({k: v for k, v in x.items() if k != "params"})
                for x in each.param_groups
            ]
            for each in optimizers
        ]

        def undo() -> None:
            with torch.no_grad():
                for name, each in module.named_buffers():
                    if name in buffers and buffers[name].shape == each.shape:
                        each.copy_(buffers[name])
            for optimizer, groups in zip(optimizers, settings):
                for group, values in zip(optimizer.param_groups, groups):
                    group.update(values)
            buffers.clear()

        return undo

    def resume_logging(self, saved: dict[str, Any], overrides: _adapter.Overrides) -> None:
        """Lightning makes the sum for an epoch's metric when self.log() is first called."""
        results, sums = self.trainer.fit_loop.epoch_loop._results, saved.get("logged", {})

        def update(update_metrics: Callable[..., None], key: str, *args: Any, **kw: Any) -> None:
            if key in sums:
                metric, (value, count) = results[key], sums.pop(key)
                metric.value = value.to(metric.value.device)
                if count is not None:
                    metric.cumulated_batch_size = count.to(metric.value.device)
            update_metrics(key, *args, **kw)

        if sums:
            overrides.wrap(results, "update_metrics", update)


class _Absent(Exception):
    """The script has not made an object whose state is inside another's."""


def _load(name: str, owner: Any, saved: Any, is_last: bool) -> None:
    try:
        state = _with_code(saved, owner.state_dict()) if _has_code(saved) else saved
    except _Absent:
        if is_last:
            _adapter.say(f"warning: {name} is not restored, since it lacks an object that it had")
        return
    owner.load_state_dict(state)


def _without_code(value: Any) -> Any:
    """A state dict may have all attributes, with functions and other schedulers among them."""
    if type(value) is dict:
        return {key: _without_code(each) for key, each in value.items()}
    if type(value) is list:
        return [_without_code(each) for each in value]
    if loader_of(value):
        return {_NESTED: _without_code(value.state_dict())}
    return _CODE if callable(value) else value


def _has_code(value: Any) -> bool:
    if type(value) is dict:
        return _NESTED in value or any(map(_has_code, value.values()))
    if type(value) is list:
        return any(map(_has_code, value))
    return isinstance(value, str) and value == _CODE


def _with_code(value: Any, live: Any) -> Any:
    if type(value) is dict and _NESTED in value:
        if not loader_of(live):
            raise _Absent
        live.load_state_dict(_with_code(value[_NESTED], live.state_dict()))
        return live
    if type(value) is dict and isinstance(live, dict):
        return {key: _with_code(each, live.get(key)) for key, each in value.items()}
    if type(value) is list and isinstance(live, list) and len(live) == len(value):
        return list(map(_with_code, value, live))
    if not _has_code(value):
        return value
    if not callable(live):
        raise _Absent
    return live
