"""Lightning's Trainer. Its callback is explicit, since --state-dir cannot set `every`."""

import os

import lightning

from jobs import stateful, torch_parts, trainer
from longboat.lightning import StateCallback


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch_parts.Network()

    def configure_optimizers(self):
        optimizer, scheduler = torch_parts.optimizer_and_scheduler(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def training_step(self, batch, _):
        stateful.begin_step(self.global_step + 1)
        return self.network(*batch)

    def on_train_batch_end(self, *_):
        self.trainer.should_stop = torch_parts.end_step(self.global_step, self)


ranks = int(os.environ["LOCAL_WORLD_SIZE"])
fitter = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=ranks,
    num_nodes=trainer.WORLD // ranks,
    max_epochs=stateful.ENDLESS,
    callbacks=[StateCallback(stateful.DIRECTORY, **stateful.OPTIONS)],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
fitter.fit(Module(), torch_parts.loader(shuffle=True))
stateful.finish(fitter.global_step)
