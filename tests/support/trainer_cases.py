"""Scripts for Hugging Face's Trainer that are killed and started again. See adapted.py."""

import os
from functools import partial
from pathlib import Path

import adapted
import torch
from adapted import Rows, Stream, check_exact, digest, new_directory, output, run
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from longboat.transformers import StateCallback


class Model(torch.nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.layers = adapted.layers(width)

    def forward(self, x, labels):
        return {"loss": (self.layers(x) - labels).pow(2).mean()}


class Killer(TrainerCallback):
    def __init__(self, start):
        self.start = start

    def on_train_begin(self, args, state, control, **_):
        torch.rand(1)

    def on_epoch_begin(self, args, state, control, **_):
        torch.rand(1)
        self.start.reach("epoch_begin", state.global_step)

    def on_step_end(self, args, state, control, **_):
        self.start.steps.append(state.global_step)
        self.start.reach("step", state.global_step)

    def on_epoch_end(self, args, state, control, **_):
        self.start.reach("epoch_end", state.global_step)

    def on_evaluate(self, args, state, control, **_):
        self.start.reach("evaluate", state.global_step)

    def on_save(self, args, state, control, **_):
        if self.start.kill_at == ("save", state.global_step) and state.is_world_process_zero:
            os.truncate(f"{args.output_dir}/checkpoint-{state.global_step}/optimizer.pt", 100)
        self.start.reach("save", state.global_step)

    def on_train_end(self, args, state, control, **_):
        self.start.reach("train_end", state.global_step)


def make(start, data=None, every=1, callbacks=(), width=8, kind=Trainer, **options):
    """An epoch has 7 batches on one rank, and so 4 steps. With no `every`, the hook must act."""
    options = {
        "output_dir": "out",
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 3,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "logging_steps": 3,
        "save_strategy": "no",
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        **options,
    }
    own = [StateCallback(every=every)] if every and not start.is_plain else []
    return kind(
        Model(width),
        TrainingArguments(**options),
        train_dataset=Rows(27) if data is None else data,
        eval_dataset=Rows(6),
        callbacks=[*callbacks, Killer(start), *own],
    )


def train(start, resume=None, **options):
    trainer = make(start, **options)
    trainer.train(resume_from_checkpoint=resume() if callable(resume) else resume)
    logs = [each for each in trainer.state.log_history if "train_runtime" not in each]
    kept = ("step", "epoch", "loss", "eval_loss", "learning_rate")
    return {
        "weights": digest(trainer.model),
        "logs": [[round(each[key], 5) for key in kept if key in each] for each in logs],
        "checkpoints": sorted(path.name for path in Path("out").glob("checkpoint-*")),
        "next draw": torch.rand(1).item(),
    }


EVALUATING = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
EACH_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch"}


def check_kills_at_each_kind_of_point():
    kills = [("step", 2), ("evaluate", 3), ("save", 3), ("epoch_end", 4), ("epoch_begin", 4)]
    kills += [("step", 6), ("save", 9), ("step", 12), ("train_end", 12)]
    case = partial(train, data=Rows(27, noise=0.1), eval_on_start=True, max_steps=12, **EVALUATING)
    check_exact(lambda start: case(start, resume=not start.is_plain), kills)


def check_workers():
    kills = [("step", 3), ("step", 5), ("step", 8)]
    persistent = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    check_exact(partial(train, **persistent, **EACH_EPOCH), kills)
    noisy = partial(train, data=Rows(27, noise=0.1), dataloader_num_workers=2)
    check_exact(noisy, kills[1:], as_plain=False)


def check_ranks():
    case = partial(train, data=Rows(57, noise=0.1), **EVALUATING)
    check_exact(case, [("step", 3), ("step", 4), ("save", 6)], ranks=3)
    directory = new_directory()
    run(case, directory, ("step", 4), ranks=3)
    assert run(case, directory, ranks=2)[1][0] in (3, 4)


def check_streams():
    case = partial(train, data=Stream(27), max_steps=10)
    check_exact(case, [("step", 3), ("step", 5), ("step", 8)], as_plain=False)
    check_exact(partial(case, data=Stream(48)), [("step", 3), ("step", 6)], 2, as_plain=False)


def check_early_stopping_and_the_best_model():
    case = partial(
        train,
        callbacks=[EarlyStoppingCallback(2, 100.0)],
        num_train_epochs=9,
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs={"patience": 0, "threshold": 0.9},
        load_best_model_at_end=True,
        save_total_limit=2,
        **EACH_EPOCH,
    )
    check_exact(case, [("evaluate", 8), ("step", 11)])


def check_skipped_samples_are_not_loaded():
    def case(start):
        train(start, num_train_epochs=1, gradient_accumulation_steps=1)
        return Rows.loaded

    directory = new_directory()
    run(case, directory, ("step", 6))
    loaded, steps = run(case, directory)
    assert steps[0] > 4 and loaded == 27 - 4 * (steps[0] - 1)


def check_the_examples_way_to_resume():
    def last():
        os.makedirs("out", exist_ok=True)
        arguments = type("Arguments", (), {"overwrite_output_dir": False})
        found = get_last_checkpoint("out")
        assert found or arguments.overwrite_output_dir or not os.listdir("out"), "not empty"
        Path("out/log").touch()
        return found

    case = partial(train, resume=last, every=None, **EVALUATING)
    check_exact(case, [("step", 2), ("save", 3), ("save", 6), ("step", 8)], most_lost=4)


def check_its_own_checkpoint_is_honoured():
    case = partial(train, **EVALUATING)
    expected, _ = run(case, new_directory(), is_plain=True)
    directory = new_directory()
    run(case, directory, ("save", 9), is_plain=True)
    run(partial(case, resume=True), directory, ("step", 8))
    result, steps = run(partial(case, resume=True), directory)
    assert steps[0] in (7, 8) and result["weights"] == expected["weights"]
    directory = new_directory()
    for _ in range(2):
        run(partial(case, resume="out/checkpoint-99"), directory, fails=True)


def check_folds():
    class Subclass(Trainer):
        def train(self, *args, **keywords):
            return super().train(*args, **keywords)

    def folds(start, skips):
        kill_at, results = start.kill_at, []
        for fold in range(3):
            done = Path(f"fold-{fold}")
            if not (skips and done.exists()):
                start.kill_at = kill_at and kill_at[2] == fold and kill_at[:2]
                torch.manual_seed(fold)
                data = torch.utils.data.Subset(Rows(40), range(fold, fold + 27))
                done.write_text(train(start, data=data, kind=Subclass, max_steps=6)["weights"])
            results.append(done.read_text())
        return results

    kills = [("step", 5, 0), ("epoch_begin", 0, 1), ("step", 3, 1), ("step", 5, 2)]
    for skips in (False, True):
        check_exact(partial(folds, skips=skips), kills)


def check_two_calls_of_one_trainer():
    def twice(start):
        trainer = make(start, every=None, max_steps=3)
        kill_at, start.kill_at = start.kill_at, None
        trainer.train()
        start.kill_at = kill_at
        trainer.train()
        return digest(trainer.model)

    check_exact(twice, [("step", 3)], most_lost=3)


def check_changes_after_the_end():
    directory = new_directory()
    run(partial(train, max_steps=3), directory)
    assert run(partial(train, max_steps=6), directory)[1] == [4, 5, 6]
    assert run(partial(train, max_steps=2, learning_rate=0.5), directory)[1] == [1, 2]
    assert "another learning_rate" in output(directory)
    run(partial(train, width=9), directory, fails=True)
    assert "model.layers." in output(directory)


def check_a_sweep_that_skips_what_it_has_done():
    directory = new_directory()
    run(partial(train, max_steps=2), directory)
    assert run(partial(train, max_steps=2, weight_decay=0.1), directory)[1] == [1, 2]
    other = Rows(27)
    other.rows += 1
    assert run(partial(train, max_steps=2, data=other), directory)[1] == [1, 2]


def check_a_script_that_catches_a_missing_checkpoint():
    def case(start):
        try:
            return train(start, resume="missing", max_steps=4)
        except ValueError:
            return train(start, max_steps=4)

    check_exact(case, [("step", 4)])


def check_what_cannot_be_kept():
    class Spoiler(TrainerCallback):
        def __init__(self, where):
            self.where = where

        def on_step_end(self, args, state, control, optimizer, **_):
            if self.where == "logs":
                state.log_history.append({"picture": object()})
            else:
                optimizer.param_groups[0]["projector"] = object()

    def case(start, where):
        return train(start, callbacks=[Spoiler(where)], max_steps=4)["weights"]

    check_exact(partial(case, where="logs"), [("step", 4)])
    directory = new_directory()
    assert run(partial(case, where="optimizer"), directory)[1] == [1, 2, 3, 4]
    assert "a restart will not resume" in output(directory)


def check_an_unknown_version():
    def case(start):
        import transformers

        transformers.__version__ = "99.1.0"
        return train(start, every=None, max_steps=2)

    directory = new_directory()
    assert run(case, directory)[1] == [1, 2]
    assert "transformers 99.1.0" in output(directory) and not (directory / "state").exists()


QUICK = [
    check_kills_at_each_kind_of_point,
    check_the_examples_way_to_resume,
    check_skipped_samples_are_not_loaded,
    check_an_unknown_version,
]

if __name__ == "__main__":
    adapted.main(globals())
