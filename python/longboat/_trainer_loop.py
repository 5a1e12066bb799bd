"""One call of Trainer.train(), with commits, and resumed from the newest of them.

A step is committed after the logging, evaluation and saving that follow it, and the last of an
epoch after the epoch's. So a restart has nothing to make up for. It tells the Trainer only which
epoch to begin with, and gives it the rest of that epoch as a shorter one."""

from __future__ import annotations

import inspect
import math
import os
import tempfile
from typing import Any, Callable

import transformers
from transformers import Trainer

from longboat import _adapter, _generators, _loaders
from longboat._runs import describe_data, describe_hyperparameters
from longboat._tracked_loader import TrackedLoader, Tracker, drawing_from
from longboat._trainer_checkpoints import NAME, STATE_FILE, is_whole, last_whole

Method = Callable[..., Any]

_METHODS = (
    "_inner_training_loop",
    "_load_callback_state",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_evaluate",
    "_save_checkpoint",
    "get_batch_samples",
)
_EPOCH_PARAMETERS = {"epoch", "steps_in_epoch", "num_update_steps_per_epoch"}
# The fields of TrainerState that do not follow from the arguments, which may have changed.
_PROGRESS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
_TOTALS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "current_flos",
)


def _has_one_loop() -> bool:
    """Later versions have split _inner_training_loop()."""
    return not hasattr(Trainer, "_run_epoch")


def why_unsupported(trainer: Any, trial: Any) -> str | None:
    if reason := _adapter.why_unknown("transformers", "4.47", "6"):
        return reason
    is_known = all(hasattr(Trainer, name) for name in _METHODS) and (
        _has_one_loop()
        or (
            hasattr(Trainer, "_init_training_state")
            and inspect.signature(Trainer._run_epoch).parameters.keys() >= _EPOCH_PARAMETERS
        )
    )
    if not is_known:
        return f"Longboat does not know the Trainer of transformers {transformers.__version__}"
    kind = trainer.accelerator.distributed_type.name
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None) if kind == "FSDP" else None
    is_fsdp2 = getattr(plugin, "fsdp_version", 1) == 2
    if trainer.is_deepspeed_enabled and _has_one_loop():  # it would load the stub of a checkpoint
        return f"Longboat cannot resume DeepSpeed with transformers {transformers.__version__}"
    if not (kind in ("NO", "DEEPSPEED") or kind.startswith("MULTI_") or is_fsdp2):
        return f"Longboat cannot keep the state of {'FSDP 1' if plugin else kind}"
    if trial is not None:
        return "a restarted hyperparameter search may try other values, so Longboat keeps no trial"
    if _has_one_loop() and type(trainer)._inner_training_loop is not Trainer._inner_training_loop:
        return f"{type(trainer).__name__} has a training loop of its own"
    return _adapter.why_not_launched(trainer.args.world_size)


class _FirstEpoch:
    """The Trainer asks for it before it has an optimizer, but uses it only after the restore."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def __index__(self) -> int:
        return self.loop.epoch

    def __str__(self) -> str:
        return "(to be restored)"


class _StepAtEpoch(int):
    """A global step from which any division gives this epoch, and no batch to skip."""

    def __floordiv__(self, _: int) -> int:
        return int(self)

    def __mod__(self, _: int) -> int:
        return 0


class Loop:
    def __init__(
        self, trainer: Any, settings: _adapter.Settings, asked: Any, overrides: _adapter.Overrides
    ) -> None:
        """`asked` is the script's resume_from_checkpoint, and `checkpoint` what to pass instead."""
        self.trainer, self.settings, self.args = trainer, settings, trainer.args
        config = getattr(trainer.model, "config", None)
        arguments = {k: v for k, v in vars(self.args).items() if k != "learning_rate"}
        self.run = _adapter.choose_run(
            settings,
            trainer.model,
            {
                "output_dir": os.path.abspath(self.args.output_dir),
                "dataset": describe_data(trainer.train_dataset),
                "learning_rate": self.args.learning_rate,
                "seed": self.args.seed,
                "pretrained model": str(getattr(config, "_name_or_path", "")),
                "hyperparameters": describe_hyperparameters(
                    arguments, getattr(config, "__dict__", {})
                ),
            },
        )
        self.asked = asked
        self.checkpoint = self._usable_checkpoint()
        self.training: _adapter.Training | None = None
        overrides.wrap(trainer, "_inner_training_loop", self._loop)

    def _usable_checkpoint(self) -> Any:
        output_dir = os.path.abspath(self.args.output_dir)
        if self.asked is True:
            return last_whole(output_dir)
        if not self.asked or is_whole(self.asked):
            return self.asked or None
        folder, name = os.path.split(os.path.abspath(self.asked))
        match = NAME.fullmatch(name)
        is_ours = match and os.path.realpath(folder) == os.path.realpath(output_dir)
        # One that has gone may have been rotated out. In a first start, it is a mistake.
        if match and is_ours and (self.run.is_known or os.path.isdir(self.asked)):
            return last_whole(folder, before=int(match[1]))
        if not os.path.isfile(os.path.join(self.asked, STATE_FILE)):
            self.run.forget()  # the Trainer will refuse it, and must again after a restart
        return self.asked

    def _loop(self, loop: Method, batch_size: int | None = None, **keywords: Any) -> Any:
        """With auto_find_batch_size it may be called again."""
        trainer = self.trainer
        self.epoch = 0  # that is under way, or else the next
        self.skipped = self.done = 0  # of its batches, before the restart and since
        self.saved: dict[str, Any] = {}  # until all of it is in place
        self.is_finished = self.has_saved = self.stopped_by_evaluation = False
        self.needs_own_generators = False
        self.last_event = ""
        self.loader: Any = None
        self.loss: Any = None  # since the last log
        self.loss_before: float = 0
        self.callback_arguments: dict[str, Any] = {}
        self.training = None
        with _adapter.Overrides() as self.overrides:
            wrap = self.overrides.wrap
            wrap(trainer, "get_train_dataloader", self._track)
            wrap(trainer.callback_handler, "call_event", self._on_event)
            wrap(trainer, "_maybe_log_save_evaluate", self._after_step)
            wrap(trainer, "_evaluate", self._evaluate)
            wrap(trainer, "_save_checkpoint", self._save_checkpoint)
            self.load_rng_state = trainer._load_rng_state
            self.overrides.set(trainer, "_load_rng_state", lambda *_: None)
            if _has_one_loop():
                keywords["resume_from_checkpoint"] = self._steer_one_loop()
            else:
                wrap(trainer, "_init_training_state", lambda f, *a, **k: self._defer(f(*a, **k)))
                wrap(trainer, "_run_epoch", self._run_epoch)
            try:
                result = loop(batch_size=batch_size, **keywords)
            finally:
                if self.training:
                    self.training.close()
                if self.loader is not None:
                    self.tracker.close()
        if not self.training:
            _adapter.say_unsupported(f"{type(trainer).__name__} has a training loop of its own")
        return result

    # Telling the Trainer where to begin

    def _defer(self, _: Any) -> tuple[_FirstEpoch, int]:
        self.overrides.wrap(self.trainer.callback_handler, "on_train_begin", self._begin_first)
        return _FirstEpoch(self), 0

    def _begin_first(self, on_train_begin: Method, *args: Any, **keywords: Any) -> Any:
        self._begin()
        return on_train_begin(*args, **keywords)

    def _run_epoch(self, run_epoch: Method, **keywords: Any) -> Any:
        if self.skipped and self.size is not None:
            left = self.size - self.skipped
            keywords["steps_in_epoch"] = left
            keywords["num_update_steps_per_epoch"] = self._steps_for(left)
        return run_epoch(**keywords)

    def _steer_one_loop(self) -> Any:
        """It takes its first epoch only from a checkpoint's global step, so it may get a stub."""
        trainer, overrides = self.trainer, self.overrides
        path = self.checkpoint or overrides.enter_context(tempfile.TemporaryDirectory())
        if not self.checkpoint:
            for name in ("_load_from_checkpoint", "_load_scaler"):
                overrides.set(trainer, name, lambda *_: None)
            overrides.set(
                trainer,
                "_load_optimizer_and_scheduler",
                lambda _: trainer.state.save_to_json(os.path.join(path, STATE_FILE)),
            )

        def begin(load_callback_state: Method) -> None:
            if self.checkpoint:
                load_callback_state()
            else:
                trainer.state.epoch = 0
            self._begin()
            self.global_step = trainer.state.global_step
            trainer.state.global_step = _StepAtEpoch(self.epoch)

        def put_step_back(on_train_begin: Method, *args: Any, **keywords: Any) -> Any:
            trainer.state.global_step = trainer._globalstep_last_logged = self.global_step
            return on_train_begin(*args, **keywords)

        overrides.wrap(trainer, "_load_callback_state", begin)
        overrides.wrap(trainer.callback_handler, "on_train_begin", put_step_back)
        return path

    def _steps_for(self, batches: int) -> int:
        return int(max(math.ceil(batches / self.args.gradient_accumulation_steps), 1))

    def _track(self, get_train_dataloader: Method) -> Any:
        """Accelerate's loaders read one batch ahead from the loader inside them."""
        if self.loader is not None:  # a callback is asking
            return get_train_dataloader()
        self.loader = loader = get_train_dataloader()
        self.size = _loaders.length(loader)
        self.loads_per_batch = self.length_per_batch = 1
        base = vars(loader).get("base_dataloader") if hasattr(loader, "__dict__") else None
        if type(loader).__name__ == "DataLoaderDispatcher":  # rank 0 loads for all
            batches = 1 if loader.split_batches else self.args.world_size
            self.loads_per_batch = batches if self.args.process_index == 0 else 0
            self.length_per_batch = batches
        if base is None:
            self.tracker = Tracker(loader, 0)
            return _Shortened(loader, self)
        self.tracker = Tracker(base, self.loads_per_batch)
        self.overrides.set(loader, "base_dataloader", _Shortened(base, self))
        return loader

    # Restoring

    def _begin(self) -> None:
        trainer = self.trainer
        self.training = training = _adapter.Training(
            self.settings,
            self.run,
            self._collect,
            model=trainer.model_wrapped,
            optimizer=trainer.optimizer,
            scheduler=trainer.lr_scheduler,
            scaler=trainer.accelerator.scaler,
        )
        is_restored = bool(training.saved)
        if is_restored:
            self._resume(training.saved)
        elif self.checkpoint:
            training.set_step(trainer.state.global_step)
            self._resume_own_checkpoint()
        if self.asked and self.checkpoint != self.asked and not is_restored:
            start = self.checkpoint or "the beginning"
            _adapter.say(f"resuming from {start}, since there is no newer whole checkpoint")

    def _total_batch(self) -> int:
        return int(self.trainer._train_batch_size * self.args.world_size)

    def _resume(self, saved: dict[str, Any]) -> None:
        state, place = self.trainer.state, saved["place"]
        self.saved, self.training.saved = saved, {}  # type: ignore[union-attr]
        self.generators = _generators.get_states(_generators.on_host_and_devices())
        vars(state).update(saved["progress"], log_history=saved.get("log_history", []))
        data = saved.get("data", {})
        _adapter.set_flags(self.trainer.model.parameters(), "requires_grad", saved["trainable"])
        self.epoch, self.skipped = place["epoch"], place["batches"]
        is_resized = place["total_batch"] != self._total_batch()
        if is_resized:
            self.skipped = self.skipped * place["total_batch"] // self._total_batch()
        if self.size is None and self.args.ignore_data_skip:
            self.skipped = 0
        elif self.size is not None and self.skipped >= self.size:
            self.epoch, self.skipped = self.epoch + 1, 0
        if self.skipped:
            done = self.skipped * self.loads_per_batch if is_resized or not data else None
            is_new_rank = self.args.process_index >= place["world_size"]
            self.tracker.resume(data, done, is_resized=is_resized, is_new_rank=is_new_rank)
        elif not place["batches"]:
            self.tracker.resume(data, is_resized=is_resized)
        # A script that stops at a time limit or a signal, and resumes, means to go on.
        goes_on = self.asked or getattr(self.args, "enable_jit_checkpoint", False)
        is_stopped = place["stopped_by_evaluation"] or (place["stopped"] and not goes_on)
        self._check_finished(is_stopped or place["reached"] == self._limits())

    def _resume_own_checkpoint(self) -> None:
        step, accumulation = self.trainer.state.global_step, self.args.gradient_accumulation_steps
        steps = self._max_steps() if self.size is None else self._steps_for(self.size)
        self.epoch = step // steps
        self.skipped = 0 if self.args.ignore_data_skip else step % steps * accumulation
        self.needs_own_generators = True
        if self.skipped:
            self.tracker.resume({}, self.skipped * self.loads_per_batch)
        self._check_finished(False)

    def _limits(self) -> list[Any]:
        return [self.args.max_steps, self.args.num_train_epochs, self.size]

    def _max_steps(self) -> int:
        if self.args.max_steps > 0 or self.size is None:
            return int(self.args.max_steps)
        return math.ceil(float(self.args.num_train_epochs) * self._steps_for(self.size))

    def _check_finished(self, is_stopped: bool) -> None:
        self.is_finished = is_stopped or self.trainer.state.global_step >= self._max_steps()
        if self.is_finished:
            self.epoch = 1 << 63  # beyond that of an endless loader too

    def _restore_totals(self) -> None:
        trainer, totals = self.trainer, self.saved["totals"]
        vars(trainer).update(totals)
        if hasattr(trainer, "_tr_loss"):
            trainer._tr_loss += self.saved["loss"]
        else:
            self.loss_before = self.saved["loss"]

    def _settle(self) -> None:
        """The callbacks have seen the beginning again, and may have drawn or reset something."""
        saved, self.saved = self.saved, {}
        for name, callback in self._stateful_callbacks().items():
            if name in saved and hasattr(callback, "load_state_dict"):
                callback.load_state_dict(saved[name])
            elif name in saved:
                vars(callback).update(saved[name])
        # Persistent workers draw their seed only when they start.
        with drawing_from():
            for key in saved["evaluated"]:
                loader = self.trainer.get_eval_dataloader(None if key == "eval" else key)
                iter(getattr(loader, "base_dataloader", loader))
        _generators.restore_global(self.generators)

    # Committing

    def _stateful_callbacks(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for callback in self.trainer.callback_handler.callbacks:
            has_state_dict = hasattr(callback, "state_dict") and hasattr(
                callback, "load_state_dict"
            )
            if has_state_dict or hasattr(callback, "from_state"):
                name = type(callback).__name__
                while name in found:
                    name += "'"
                found[name] = callback
        return {f"callback {name}": callback for name, callback in found.items()}

    def _state_of(self, name: str, callback: Any) -> Any:
        if hasattr(callback, "load_state_dict"):
            return callback.state_dict()
        state, first = callback.state(), self.callback_arguments.get(name, {})
        # The script may be run again with other arguments. Those that change in a run are state.
        changed = {k: v for k, v in state.get("args", {}).items() if repr(v) != first.get(k)}
        return {**changed, **state.get("attributes", {})}

    def _collect(self) -> dict[str, Any]:
        trainer, is_between = self.trainer, self.skipped + self.done == 0
        ahead = self.tracker.fetched - self.done * self.loads_per_batch
        state, stop = trainer.state, trainer.control.should_training_stop
        return {
            "place": {
                "epoch": self.epoch,
                "batches": self.skipped + self.done,
                "total_batch": self._total_batch(),
                "world_size": self.args.world_size,
                "reached": self._limits() if state.global_step >= state.max_steps else None,
                "stopped": stop and state.global_step < state.max_steps,
                "stopped_by_evaluation": self.stopped_by_evaluation,
            },
            "data": self.tracker.carry() if is_between else self.tracker.position(ahead),
            "progress": {name: getattr(state, name) for name in _PROGRESS if hasattr(state, name)},
            "log_history": state.log_history,  # apart, since a script may log any object
            "totals": {name: getattr(trainer, name) for name in _TOTALS if hasattr(trainer, name)},
            "loss": self.loss,
            "trainable": _adapter.flags_of(trainer.model.parameters(), "requires_grad"),
            "evaluated": list(getattr(trainer, "_eval_dataloaders", ())),
            **{k: self._state_of(k, v) for k, v in self._stateful_callbacks().items()},
        }

    def _on_event(self, call: Method, event: str, *args: Any, **keywords: Any) -> Any:
        training, state = self.training, self.trainer.state
        if not training:
            return call(event, *args, **keywords)
        if event == "on_train_begin":
            self._note_callback_arguments()
            if self.saved:
                self._restore_totals()
        is_new_epoch = event == "on_epoch_begin" and not self.skipped
        if self.saved and (is_new_epoch or event == "on_train_end"):
            self._settle()
        if event == "on_epoch_begin":
            training.wait()
            self.tracker.number = self.epoch
        elif event in ("on_substep_end", "on_step_end"):
            self.done += 1
        if event == "on_step_end" and self.skipped:
            batches = self.size or state.max_steps * self.args.gradient_accumulation_steps
            state.epoch = self.epoch + (self.skipped + self.done) / batches
        if event in ("on_step_end", "on_epoch_end"):
            self.last_event = event
        if event in ("on_substep_end", "on_step_end", "on_prediction_step", "on_evaluate"):
            training.beat()
        control = call(event, *args, **keywords)
        if event == "on_epoch_begin" and self.saved:
            self._settle()
        elif event == "on_epoch_begin" and self.needs_own_generators:
            self.needs_own_generators = False
            self.load_rng_state(self.checkpoint)
        if event == "on_train_end" or (event == "on_train_begin" and self.is_finished):
            training.finish()
        return control

    def _note_callback_arguments(self) -> None:
        for name, callback in self._stateful_callbacks().items():
            if not hasattr(callback, "load_state_dict"):
                arguments = callback.state().get("args", {})
                self.callback_arguments[name] = {k: repr(v) for k, v in arguments.items()}

    def _evaluate(self, evaluate: Method, *args: Any, **keywords: Any) -> Any:
        if self.saved:  # eval_on_start, which the first start has done
            return {}
        was_stopping = self.trainer.control.should_training_stop
        metrics = evaluate(*args, **keywords)
        self.stopped_by_evaluation |= self.trainer.control.should_training_stop and not was_stopping
        return metrics

    def _save_checkpoint(self, save: Method, *args: Any, **keywords: Any) -> Any:
        self.has_saved = True
        with _adapter.saving():
            return save(*args, **keywords)

    def _after_step(self, log_save_evaluate: Method, loss: Any, *args: Any, **keywords: Any) -> Any:
        """It is also called after each epoch."""
        if self.loss_before:
            loss += self.loss_before
            self.loss_before = 0
        result = log_save_evaluate(loss, *args, **keywords)
        training, control, event = self.training, self.trainer.control, self.last_event
        self.last_event, self.loss = "", loss
        if not training or not training.is_open:
            return result
        is_exhausted = getattr(self.loader, "end_of_dataloader", False) or (
            self.skipped + self.done == self.size
        )
        is_ending = is_exhausted or control.should_epoch_stop or control.should_training_stop
        if event == "on_step_end" and not is_ending:
            self._commit(training)
        elif event == "on_epoch_end":
            if is_exhausted or not control.should_training_stop:
                self.epoch, self.skipped, self.done = self.epoch + 1, 0, 0
            self._commit(training)
            if control.should_training_stop or self.epoch >= self.trainer.state.num_train_epochs:
                training.finish()  # before the best model is loaded
        return result

    def _commit(self, training: _adapter.Training) -> None:
        # Then a restart does not write that checkpoint again.
        training.commit(must_keep=self.has_saved)
        self.has_saved = False


class _Shortened(TrackedLoader):
    def __init__(self, loader: Any, loop: Loop) -> None:
        super().__init__(loader, loop.tracker)
        self._longboat_loop = loop

    def __len__(self) -> int:
        """Where the Trainer has one loop, it asks at the beginning of each epoch."""
        loop = self._longboat_loop
        return super().__len__() - (loop.skipped * loop.length_per_batch if _has_one_loop() else 0)
