"""Scripts for Lightning that are killed and started again. See adapted.py."""

import contextlib
import importlib
import os
import signal
import sys
from functools import partial
from pathlib import Path

import adapted
import torch
import torchmetrics
from adapted import Rows, Stream, check_exact, digest, new_directory, output, run
from torch.utils.data import DataLoader

PACKAGE = os.environ.get("PACKAGE", "lightning.pytorch")
pl = importlib.import_module(PACKAGE)
Tuner = importlib.import_module(f"{PACKAGE}.tuner").Tuner
StateCallback = importlib.import_module("longboat.lightning").StateCallback


class Model(pl.LightningModule):
    def __init__(self, start, width=8):
        super().__init__()
        self.reach, self.note = start.reach, lambda step: start.steps.append(step)
        self.layers = adapted.layers(width)
        self.error = torchmetrics.MeanMetric()
        self.lr, self.epochs_begun, self.history = 0.01, 0, []

    def loss(self, batch):
        batches = batch if isinstance(batch, list) else [batch]
        return sum((self.layers(each["x"]) - each["labels"]).pow(2).mean() for each in batches)

    def training_step(self, batch, _):
        loss = self.loss(batch) * self.epochs_begun
        self.error(loss.detach())
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
        return loss

    def validation_step(self, batch, _):
        self.log("val", self.loss(batch), batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([x for x in self.parameters() if x.requires_grad], self.lr)
        schedulers = torch.optim.lr_scheduler
        by_loss = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5, factor=0.9)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": schedulers.StepLR(optimizer, 1, 0.8), "interval": "epoch"},
            {"scheduler": by_loss, "monitor": "loss"},
        ]

    def on_train_start(self):
        self.reach("train_start", self.global_step)

    def on_train_epoch_start(self):
        torch.rand(1)
        self.epochs_begun += 1
        self.reach("epoch_start", self.global_step)

    def on_train_batch_end(self, *_):
        self.note(self.global_step)
        self.reach("step", self.global_step)

    def on_validation_end(self):
        self.reach("validate", self.global_step)

    def on_train_epoch_end(self):
        self.history.append(
            [self.error.compute().item(), self.trainer.callback_metrics["loss"].item()]
        )
        self.error.reset()
        self.reach("epoch_end", self.global_step)

    def on_train_end(self):
        self.reach("train_end", self.global_step)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = self.epochs_begun, list(self.history)

    def on_load_checkpoint(self, checkpoint):
        self.epochs_begun, self.history = checkpoint["mine"]


class Saver(pl.callbacks.ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        super()._save_checkpoint(trainer, filepath)
        if str(filepath).endswith("last.ckpt"):
            if self.start.kill_at == ("save", trainer.global_step) and trainer.is_global_zero:
                os.truncate(filepath, 100)
            self.start.reach("save", trainer.global_step)


def saver(start, **options):
    callback = Saver(save_last=True, **options)
    callback.start = start
    return callback


def make(start, every=1, callbacks=(), **options):
    """With no `every`, the hook must act."""
    own = [StateCallback(every=every)] if every and not start.is_plain else []
    options = {
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "accelerator": "cpu",
        "devices": int(os.environ.get("WORLD_SIZE", 1)),
        "logger": False,
        "enable_checkpointing": any(isinstance(each, Saver) for each in callbacks),
        "enable_model_summary": False,
        "enable_progress_bar": "WORLD_SIZE" not in os.environ,  # it would reduce on one rank
        **options,
    }
    return pl.Trainer(callbacks=[*callbacks, *own], **options)


def fit(start, data=None, loading=None, saving=None, resume=None, kind=Model, **options):
    """An epoch has 7 batches on one rank, and so 4 steps."""
    callbacks = [*options.pop("callbacks", ()), *([saver(start, **saving)] if saving else [])]
    trainer, model = make(start, callbacks=callbacks, **options), kind(start)
    data = Rows(27) if data is None else data
    if isinstance(data, torch.utils.data.Dataset):
        data = DataLoader(data, 4, shuffle=not isinstance(data, Stream), **loading or {})
    trainer.fit(model, data, DataLoader(Rows(6), 3, **loading or {}), ckpt_path=resume)
    return {
        "weights": digest(model),
        "history": model.history,
        "progress": [trainer.global_step, trainer.current_epoch],
        "checkpoints": sorted(map(str, Path().rglob("*.ckpt"))),
        "next draw": torch.rand(1).item(),
    }


def check_kills_at_each_kind_of_point():
    kills = [("step", 2), ("save", 3), ("validate", 4), ("epoch_end", 4), ("epoch_start", 4)]
    kills += [("step", 6), ("save", 9), ("step", 12), ("train_end", 12)]
    saving = {"dirpath": "out", "every_n_train_steps": 3, "save_top_k": -1}
    check_exact(partial(fit, data=Rows(27, noise=0.1), saving=saving, resume="last"), kills)


def check_sigterm_loses_no_step():
    def case(start, stop_at=None):
        def reach(*point):
            if point == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)

        start.reach = reach
        with contextlib.suppress(SystemExit):
            return fit(start, every=100)

    directory = new_directory()
    assert run(partial(case, stop_at=("step", 2)), directory)[0] is None
    result, steps = run(partial(case, stop_at=("epoch_end", 8)), directory)
    assert (result, steps[0], steps[-1]) == (None, 2, 8)
    result, steps = run(case, directory)
    assert steps[0] == 8 and result == run(case, new_directory(), is_plain=True)[0]


def check_sigterm_in_a_validation_keeps_none_of_it():
    class Stopped(Model):
        def validation_step(self, batch, index):
            if stops and self.global_step == 2:
                os.kill(os.getpid(), signal.SIGTERM)
            super().validation_step(batch, index)

    def case(start):
        with contextlib.suppress(SystemExit):
            return fit(start, kind=Stopped, val_check_interval=4)

    directory, stops = new_directory(), True
    assert run(case, directory)[0] is None
    stops = False
    assert run(case, directory)[0] == run(case, new_directory(), is_plain=True)[0]


def check_the_hook_and_the_loggers_directory():
    saving = {"monitor": "val", "save_top_k": 2}
    case = partial(fit, every=None, saving=saving, logger=True, val_check_interval=3)
    check_exact(case, [("step", 3), ("save", 5), ("step", 10)], most_lost=9)


def check_workers():
    kills = [("step", 3), ("epoch_start", 4), ("step", 8)]
    persistent = {"num_workers": 1, "persistent_workers": True}
    check_exact(partial(fit, loading=persistent, num_sanity_val_steps=0), kills)
    noisy = partial(fit, data=Rows(27, noise=0.1), loading={"num_workers": 2})
    check_exact(noisy, kills[::2], as_plain=False)


def check_ranks():
    case = partial(fit, data=Rows(81, noise=0.1), saving={"dirpath": "out"})
    check_exact(case, [("step", 3), ("save", 4), ("step", 7)], ranks=3)
    directory = new_directory()
    run(case, directory, ("step", 7), ranks=3)
    assert run(case, directory, ranks=2)[1][0] in (5, 6, 7)


def check_a_trainer_on_one_rank_of_two():
    class Probe(Model):
        def log(self, *_, **__):
            pass

        def configure_optimizers(self):
            return super().configure_optimizers()[0]

        def on_train_epoch_end(self):
            pass

    def case(start):
        torch.distributed.init_process_group("gloo")
        if torch.distributed.get_rank() == 0:
            model = Probe(start)
            model.error.sync_on_compute = False
            make(start, devices=1, max_steps=2).fit(model, DataLoader(Rows(27), 4))
        torch.distributed.barrier()

    directory = new_directory()
    assert run(case, directory, ranks=2)[1][-1] == 2
    assert "only 1 of the job's 2 ranks" in output(directory)


def check_streams_and_several_loaders():
    kills = [("step", 3), ("step", 5), ("step", 8)]
    check_exact(partial(fit, data=Stream(27), max_epochs=-1, max_steps=10), kills, as_plain=False)
    loaders = [DataLoader(Rows(count), 4, shuffle=True) for count in (27, 10)]
    check_exact(partial(fit, data=loaders), kills)


def check_loaders_that_are_made_in_each_epoch():
    class Splitting(Model):
        def train_dataloader(self):
            return DataLoader(torch.utils.data.random_split(Rows(40), [27, 13])[0], 4, shuffle=True)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
            steps = self.trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def case(start, reload):
        model = Splitting(start)
        make(start, reload_dataloaders_every_n_epochs=reload, limit_val_batches=0).fit(model)
        return digest(model)

    for reload in (0, 1):
        check_exact(partial(case, reload=reload), [("step", 3), ("step", 5), ("step", 8)])


def check_callbacks():
    class Unfreezing(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, model):
            self.freeze(model.layers[0])

        def finetune_function(self, model, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(model.layers[0], optimizer)

    class Unscheduled(Model):
        def configure_optimizers(self):
            return super().configure_optimizers()[0]

    kills = [("step", 7), ("step", 9), ("step", 11)]
    stopping = pl.callbacks.EarlyStopping("val", min_delta=100, patience=2)
    check_exact(
        partial(fit, callbacks=[stopping, Unfreezing()], kind=Unscheduled, max_epochs=9), kills
    )
    averaging = pl.callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=2)
    check_exact(partial(fit, callbacks=[averaging], kind=Unscheduled), [*kills, ("train_end", 12)])


def check_a_scheduler_inside_another():
    class Warmup(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer):
            self.after = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
            super().__init__(optimizer)

        def step(self):
            self.after.step()

    class Warming(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [{"scheduler": Warmup(optimizer), "interval": "step"}]

    directory = check_exact(partial(fit, kind=Warming, max_epochs=1), [("step", 3)])
    assert "had finished at step 4" in output(directory)


def check_loss_scaling():
    def case(start):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**15, growth_interval=2)
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        return fit(start, plugins=[plugin])["weights"], scaler.get_scale()

    check_exact(case, [("step", 3), ("step", 8)])


def check_manual_optimization():
    class Manual(Model):
        def __init__(self, start):
            super().__init__(start)
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.Adam(self.layers[index].parameters()) for index in (0, 3)]

        def training_step(self, batch, index):
            self.manual_backward(super().training_step(batch, index))
            for period, optimizer in enumerate(self.optimizers(), 1):
                if index % period == 0:
                    optimizer.step()
                    optimizer.zero_grad()

    case = partial(fit, kind=Manual, accumulate_grad_batches=1, max_epochs=2)
    check_exact(case, [("step", 5), ("step", 16)], most_lost=4)


def check_skipped_samples_are_not_loaded():
    def case(start):
        fit(start, max_epochs=1, accumulate_grad_batches=1, limit_val_batches=0)
        return Rows.loaded

    directory = new_directory()
    run(case, directory, ("step", 6))
    loaded, steps = run(case, directory)
    assert steps[0] > 4 and loaded == 27 - 4 * (steps[0] - 1)


def check_its_own_checkpoint_is_honoured():
    case = partial(fit, saving={"dirpath": "out"})
    directory = new_directory()
    run(case, directory, ("step", 6), is_plain=True)
    resuming = partial(case, resume="out/last.ckpt")
    run(resuming, directory, ("save", 12))
    result, steps = run(resuming, directory)
    assert steps[0] > 9 and result["progress"] == [12, 3]
    directory = new_directory()
    run(case, directory, ("save", 8), is_plain=True)
    assert run(partial(case, resume="last"), directory)[1][-1] == 12
    assert "resuming from" in output(directory) and "step=8.ckpt" in output(directory)
    directory = new_directory()
    for _ in range(2):
        run(resuming, directory, fails=True)
        assert "out/last.ckpt" in output(directory)


def check_the_tuner_and_several_fits():
    def case(start):
        kill_at, start.kill_at = start.kill_at, None
        loader = DataLoader(Rows(27), 4, shuffle=True)
        results = []
        for fold in range(2):
            trainer, model = (
                make(start, every=None, limit_val_batches=0, max_epochs=1),
                Model(start),
            )
            steps, start.kill_at = list(start.steps), None
            Tuner(trainer).lr_find(model, loader, num_training=5)
            start.steps[:], start.kill_at = steps, fold and kill_at
            trainer.fit(model, loader)
            trainer.fit_loop.max_epochs = 2
            trainer.fit(model, loader)
            results.append(digest(model))
        return results

    check_exact(case, [("step", 3), ("step", 7)], most_lost=4)


def check_what_cannot_be_kept():
    class Pickled(pl.Callback):
        def state_dict(self):
            return {"object": object()}

    directory = new_directory()
    run(partial(fit, callbacks=[Pickled()], max_epochs=1), directory)
    assert "not restore the state of callback" in output(directory)

    class Extra(Model):
        def get_extra_state(self):
            return object()

    def with_extra_state(start):
        make(start, max_steps=2).fit(Extra(start), DataLoader(Rows(27), 4))

    directory = new_directory()
    assert run(with_extra_state, directory)[1][-1] == 2
    assert "a restart will not resume" in output(directory)

    def case(start):
        sys.modules[PACKAGE.partition(".")[0]].__version__ = "99.1.0"
        return fit(start, every=None, max_steps=1)

    directory = new_directory()
    run(case, directory)
    assert "lightning 99.1.0" in output(directory) and not (directory / "state").exists()


QUICK = [
    check_kills_at_each_kind_of_point,
    check_the_hook_and_the_loggers_directory,
    check_skipped_samples_are_not_loaded,
    check_what_cannot_be_kept,
]

if __name__ == "__main__":
    adapted.main(globals())
