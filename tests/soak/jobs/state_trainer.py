"""Hugging Face's Trainer. Its callback is explicit, since --state-dir cannot set `every`."""

from transformers import Trainer, TrainerCallback, TrainingArguments

from jobs import stateful, torch_parts
from longboat.transformers import StateCallback


class Samples(stateful.Samples):
    def __getitem__(self, index):
        return dict(zip(["x", "labels"], super().__getitem__(index)))


class Journal(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        stateful.begin_step(state.global_step + 1)

    def on_step_end(self, args, state, control, model, **_):
        control.should_training_stop = torch_parts.end_step(state.global_step, model)


arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=stateful.BATCH,
    dataloader_num_workers=stateful.LOADER_WORKERS,
    max_steps=stateful.ENDLESS,
    learning_rate=1e-3,
    warmup_steps=20,
    save_strategy="no",
    ddp_backend="gloo",
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
callbacks = [Journal(), StateCallback(stateful.DIRECTORY, **stateful.OPTIONS)]
fitter = Trainer(torch_parts.Network(), arguments, train_dataset=Samples(), callbacks=callbacks)
stateful.finish(fitter.train().global_step)
