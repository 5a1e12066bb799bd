"""One call of Lightning's fit(), with commits, and resumed from the newest of them.

A step is committed after the validation and saving that follow it, and the last of an epoch after
the epoch's. So a restart has nothing to make up for, and does not use Lightning's own way to
restart, which repeats batches and leaves out steps of schedulers. It begins the epoch as any other,
and then sets the counters and the loaders to where they were."""

from __future__ import annotations

import contextlib
import os
import sys
import zipfile
from itertools import repeat
from typing import Any, Callable, Iterator

from longboat import _adapter, _generators, _loaders
from longboat._lightning_pieces import Pieces, loops_of
from longboat._runs import describe_data, describe_hyperparameters
from longboat._tracked_loader import TrackedLoader, Tracker, drawing_from, host_states

Method = Callable[..., Any]

_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
_OTHER_STRATEGIES = {"DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"}


def package_of(trainer: Any) -> tuple[str, str, str]:
    """Its name, the first version that is known, and the first that is not."""
    modules = (kind.__module__.partition(".")[0] for kind in type(trainer).__mro__)
    return (
        next(name for name in modules if name in ("lightning", "pytorch_lightning")),
        "2.2",
        "2.7",
    )


def why_unsupported(trainer: Any) -> str | None:
    kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    if reason := _adapter.why_unknown(*package_of(trainer)):
        return reason
    if kinds & _OTHER_STRATEGIES or not kinds & _STRATEGIES:
        return f"Longboat cannot keep the state of {type(trainer.strategy).__name__}"
    return _adapter.why_not_launched(trainer.world_size)


def _describe_source(source: Any) -> Any:
    """A loader, several, a data module or the model."""
    if hasattr(source, "dataset") and hasattr(source, "batch_sampler"):
        return describe_data(source.dataset) + describe_data(source.sampler)
    if hasattr(source, "train_dataloader") and not hasattr(source, "training_step"):
        values = {**vars(source), **source.hparams}
        return {name: each for name, each in values.items() if "fold" in name or name == "k"}
    return None


class Loop:
    def __init__(self, trainer: Any, settings: _adapter.Settings) -> None:
        self.trainer, self.settings, self.loop = trainer, settings, trainer.fit_loop
        self.pieces = Pieces(trainer, sys.modules[package_of(trainer)[0]].__version__)
        self.training: _adapter.Training | None = None
        self.saved: dict[str, Any] = {}  # until all of it is in place
        self.trackers: list[Tracker] = []
        self.built_with: _generators.States = {}  # the generators, before the loaders were made
        self.is_between_epochs = self.has_saved = self.has_started = False
        self.unusable: str | None = None  # the script's own checkpoint, if it is not whole
        self.is_cut_short = False  # it is one that the script was writing
        self.global_step = 0  # at the last commit
        self.overrides = _adapter.Overrides()
        self.tracking = self.overrides.enter_context(_adapter.Overrides())
        self.overrides.callback(self._close_trackers)
        wrap = self.overrides.wrap
        wrap(trainer._checkpoint_connector, "resume_start", self._load_own_checkpoint)
        wrap(self.loop, "setup_data", self._setup_data)
        wrap(self.loop, "_load_combined_loader_states", self._track)
        wrap(self.loop, "run", self._run)

    def _load_own_checkpoint(self, load: Method, path: Any = None, *args: Any, **kw: Any) -> None:
        """Whether a restart can do without one that is not whole is known only later."""
        if path and "://" not in str(path) and not os.path.isdir(path):
            is_whole, folder = _is_whole(path), os.path.dirname(os.path.realpath(path))
            is_ours = any(folder == os.path.realpath(x.dirpath or "") for x in self.pieces.savers)
            is_cut_short = not is_whole and is_ours and os.path.exists(path)
            found = is_whole, is_cut_short, _last_whole(folder) if is_cut_short else None
            is_whole, self.is_cut_short, older = self.trainer.strategy.broadcast(found)
            if not is_whole:
                self.unusable, path = str(path), older
        load(path, *args, **kw)

    # The loaders

    def _setup_data(self, setup_data: Method) -> None:
        before, states = self.loop._combined_loader, host_states()
        if self.saved and before is not None:  # a reload that is due waits for the generators
            return
        setup_data()
        if self.loop._combined_loader is not before:
            self.built_with = states

    def _track(self, load_states: Method) -> None:
        """Lightning has made its loaders, and is about to iterate over them."""
        if self.saved:
            self.loop._combined_loader_states_to_load = []
        load_states()
        combined = self.loop._combined_loader
        # It reads one batch ahead if any length is unknown.
        lookahead = int(any(_loaders.length(each) is None for each in combined.flattened))
        known = {id(each.loader): each for each in self.trackers}
        self.trackers = [known.get(id(x)) or Tracker(x, lookahead) for x in combined.flattened]
        for tracker in self.trackers:
            tracker.is_paused = bool(self.saved)
        self.tracking.close()
        kind = type(combined)

        def iterate(loader: Any) -> Any:
            """Only its iterators see the stand-ins, and the script does not."""
            for tracker in self.trackers:
                tracker.number = self.trainer.current_epoch
            real = loader._flattened
            loader._flattened = list(map(TrackedLoader, real, self.trackers))
            try:
                return kind.__iter__(loader)
            finally:
                loader._flattened = real

        self.tracking.callback(setattr, combined, "__class__", kind)
        combined.__class__ = type(kind.__name__, (kind,), {"__iter__": iterate})

    def _close_trackers(self) -> None:
        for tracker in self.trackers:
            tracker.close()

    def _rebuild_loaders(self, place: dict[str, Any]) -> None:
        """As they were made in the saved run, which a random split depends on."""
        loop, counters = self.loop, self.loop.epoch_progress.current
        if loop._combined_loader is not None:  # to count the steps for a scheduler, perhaps
            loop._combined_loader.reset()
            loop._combined_loader = None
        completed, counters.completed = counters.completed, place["built_in"]
        self.trackers = []
        with drawing_from(place["built_with"]):
            loop.setup_data()
        counters.completed = completed

    # Restoring

    def _run(self, run: Method) -> None:
        trainer, loop = self.trainer, self.loop
        if self.settings not in trainer.callbacks:  # the Tuner is trying something out
            return run()  # type: ignore[no-any-return]
        with _adapter.Overrides() as self.during_run:
            training = self._begin()
            try:
                wrap = self.during_run.wrap
                wrap(loop, "on_run_start", self._start_training)
                wrap(loop, "on_advance_start", self._start_epoch)
                wrap(loop.epoch_loop, "on_run_start", self._start_batches)
                wrap(loop.epoch_loop, "on_advance_end", self._end_batch)
                wrap(loop, "on_advance_end", self._end_epoch)
                wrap(loop, "on_run_end", self._end_training)
                wrap(trainer, "save_checkpoint", self._save_checkpoint)
                run()
                if self.saved and not self.has_started:
                    # It had finished, but these hooks may yet average or export the weights.
                    loop.on_run_start()
                    loop.on_run_end()
                training.finish()
            finally:
                training.close()

    def _begin(self) -> _adapter.Training:
        trainer = self.trainer
        defaults = [getattr(each, "defaults", {}) for each in trainer.optimizers]
        rates = [each.get("lr") for each in defaults]
        run = _adapter.choose_run(
            self.settings,
            trainer.lightning_module,
            {
                "default_root_dir": os.path.abspath(trainer.default_root_dir),
                "checkpoint directory": self.pieces.chosen_directories,
                "dataset": repr(_describe_source(self.loop._data_source.instance)),
                "learning rate": [None if each is None else float(each) for each in rates],
                "seed": os.environ.get("PL_GLOBAL_SEED"),
                "hyperparameters": describe_hyperparameters(
                    trainer.lightning_module.hparams, *defaults
                ),
            },
        )
        if self.unusable and not (run.is_known or self.is_cut_short):
            run.forget()
            raise FileNotFoundError(f"the checkpoint {self.unusable} is missing or not whole")
        self.training = training = _adapter.Training(
            self.settings,
            run,
            self._collect,
            model=trainer.strategy.model,
            optimizers=list(trainer.optimizers),
        )
        if training.saved:
            self.saved, training.saved = training.saved, {}
            self.generators = _generators.get_states(_generators.on_host_and_devices())
            self._resume(self.saved["place"])
        else:
            if self.unusable:
                start = trainer.ckpt_path or "the beginning"
                _adapter.say(f"resuming from {start}, since {self.unusable} is not whole")
            training.set_step(trainer.global_step)
        self.pieces.note_files(self.saved, self.during_run)
        self.global_step = trainer.global_step
        return training

    def _resume(self, place: dict[str, Any]) -> None:
        trainer, loop = self.trainer, self.loop
        asks_to_resume = bool(trainer.ckpt_path or self.unusable)
        trainer._checkpoint_connector._ckpt_path = place["ckpt_path"]  # it is never pruned
        for each in loops_of(loop).values():
            each._restarting = each._loaded_from_state_dict = each._resuming_from_checkpoint = False
        self.pieces.load_counters(self.saved)
        self.pieces.load(self.saved, is_last=False)
        self._rebuild_loaders(place)
        # A script that stops at a time limit, and resumes, means to go on.
        has_stopped_early = any(getattr(each, "stopped_epoch", 0) for each in trainer.callbacks)
        trainer.should_stop = place["should_stop"] and (has_stopped_early or not asks_to_resume)
        if not place["is_between_epochs"]:
            for counters in (loop.epoch_progress.total, loop.epoch_progress.current):
                counters.ready -= 1
                counters.started -= 1

    def _start_training(self, start: Method) -> None:
        self.has_started = True
        start()

    def _start_epoch(self, start: Method) -> None:
        assert self.training
        self.training.wait()
        if self.saved and self.saved["place"]["is_between_epochs"]:
            self._settle()
        self.is_between_epochs = False
        start()

    def _start_batches(self, start: Method, fetcher: Any) -> None:
        start(fetcher)
        if not self.saved:
            return
        place, progress = self.saved["place"], self.loop.epoch_loop.batch_progress
        self.pieces.load_counters(self.saved)
        done = None
        if place["batches"] not in (self.loop.max_batches, None):
            share = progress.current.ready * self.loop.max_batches // place["batches"]
            done = int(share - share % self.trainer.accumulate_grad_batches)
            vars(progress.current).update(dict.fromkeys(vars(progress.current), done))
        self._settle(done)
        iter(fetcher)
        fetcher.fetched += progress.current.ready
        vars(self.loop._combined_loader._iterator).update(place["combination"])

    def _settle(self, done: int | None = None) -> None:
        """The hooks have seen the beginning again, and may have drawn or reset something."""
        trainer, saved, self.saved = self.trainer, self.saved, {}
        place = saved["place"]
        self.pieces.load(saved, is_last=True)
        self.pieces.resume_logging(saved, self.during_run)
        if "data" not in saved and not place["is_between_epochs"]:
            done = self.loop.epoch_loop.batch_progress.current.ready
        for tracker, data in zip(self.trackers, saved.get("data") or repeat({})):
            size = _loaders.length(tracker.loader)
            tracker.is_paused = False
            tracker.resume(
                data,
                done % size if done and size else done,
                is_resized=place["world_size"] != trainer.world_size,
                is_new_rank=trainer.global_rank >= place["world_size"],
            )
        if place["has_validated"]:
            self._start_validation_workers()
        _generators.restore_global(self.generators)

    def _start_validation_workers(self) -> None:
        """Making the loaders may draw, and persistent workers draw a seed only when they start."""
        trainer, loop = self.trainer, self.loop.epoch_loop.val_loop
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
        for loader in loop._combined_loader.flattened if loop._combined_loader is not None else ():
            if getattr(loader, "persistent_workers", False) and loader._iterator is None:
                iter(loader)

    # Committing

    def _collect(self) -> dict[str, Any]:
        trainer, loop = self.trainer, self.loop
        ahead = len(getattr(loop._data_fetcher, "batches", ()))
        iterator = vars(loop._combined_loader._iterator)
        return {
            "place": {
                "is_between_epochs": self.is_between_epochs,
                "batches": loop.max_batches if isinstance(loop.max_batches, int) else None,
                "world_size": trainer.world_size,
                "should_stop": bool(trainer.should_stop),
                "ckpt_path": trainer.ckpt_path,
                "built_in": int(loop._last_train_dl_reload_epoch),
                "built_with": self.built_with,
                "combination": {k: iterator[k] for k in ("_idx", "_consumed") if k in iterator},
                "has_validated": loop.epoch_loop.val_loop.batch_progress.current.ready > 0,
            },
            "data": [
                each.carry() if self.is_between_epochs else each.position(ahead)
                for each in self.trackers
            ],
            **self.pieces.collect(),
        }

    def _save_checkpoint(self, save: Method, *args: Any, **keywords: Any) -> None:
        self.has_saved = True
        with _adapter.saving():
            save(*args, **keywords)

    def _end_batch(self, end: Method, *args: Any) -> None:
        with _deferring_sigterm(self.trainer, end, *args):
            if self.trainer.global_step != self.global_step and not self.loop.epoch_loop.done:
                self._commit()

    def _end_epoch(self, end: Method) -> None:
        with _deferring_sigterm(self.trainer, end):
            self.is_between_epochs = True
            self._commit()

    def _commit(self) -> None:
        assert self.training
        if self.has_saved:
            self.pieces.list_files()
        if self.training.state and self.pieces.has_new_groups():
            self.training.state["optimizers"] = []
        # So that a restart does not write that checkpoint again, and a stop loses no step.
        self.training.commit(must_keep=self.has_saved or self.trainer.received_sigterm)
        self.global_step, self.has_saved = self.trainer.global_step, False

    def _end_training(self, end: Method) -> None:
        assert self.training
        if self.saved:
            self._settle()
        self.training.finish()  # before the hooks change the weights
        end()


@contextlib.contextmanager
def _deferring_sigterm(trainer: Any, end: Method, *args: Any) -> Iterator[None]:
    """Calls `end` and then runs the block. The exception with which `end` finishes after SIGTERM
    waits for the block, unless it has cut a validation short."""
    stop = None
    try:
        end(*args)
    except SystemExit as error:
        if type(error).__name__ != "SIGTERMException" or trainer.validating:
            raise
        stop = error
    yield
    if stop:
        raise stop


def _is_whole(path: Any) -> bool:
    """PyTorch's archives have their directory at the end. Other formats cannot be judged."""
    if not os.path.exists(path):
        return False
    with open(path, "rb") as file:
        return not b"PK".startswith(file.read(2)) or zipfile.is_zipfile(path)


def _last_whole(folder: str) -> str | None:
    paths = (os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".ckpt"))
    return max(filter(zipfile.is_zipfile, paths), key=os.path.getmtime, default=None)
