"""Lightning goes on from its last step, with the same bits."""

import pytest
from fleets import PACKAGE
from harness import ROOT

pytestmark = pytest.mark.framework

CASES = ROOT / "tests" / "support" / "lightning_cases.py"

# It does not know of Longboat. Its validation and its last save each outlast --hang-timeout.
UNEDITED = """
import adapted, torch, pytorch_lightning as pl
from pytorch_lightning.plugins import TorchCheckpointIO
from torch.utils.data import DataLoader

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = adapted.layers()

    def training_step(self, batch):
        steps.append(self.global_step)
        if KILLS and RANK == 1 and self.global_step == 6:
            os.kill(os.getpid(), signal.SIGKILL)
        return (self.layers(batch["x"]) - batch["labels"]).pow(2).mean()

    def validation_step(self, batch):
        time.sleep(PAUSE / 4 if self.global_step == 8 else 0)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, *args, **keywords):
        time.sleep(PAUSE if checkpoint["global_step"] == 8 else 0)
        super().save_checkpoint(checkpoint, *args, **keywords)

def train(output):
    pl.seed_everything(0)
    model = Model()
    trainer = pl.Trainer(
        default_root_dir=output, accelerator="cpu", devices=2, max_epochs=2, plugins=[SlowDisk()])
    trainer.fit(model, DataLoader(adapted.Rows(16), 2, shuffle=True), DataLoader(adapted.Rows(8)))
    return adapted.digest(model)

steps, KILLS, PAUSE = [], ATTEMPT == 0, 4
weights = train("out")
first = steps[0]
del os.environ["LONGBOAT_STATE_DIR"]
PAUSE = 0
tell(f"result.{RANK}", [first, weights == train("plain")])
"""


@pytest.mark.parametrize(
    "share", [0, *(pytest.param(share, marks=pytest.mark.slow) for share in (1, 2, 3))]
)
def test_each_case_ends_as_if_it_had_not_been_killed(box, share):
    assert "check_" in box.run("torchrun --state-dir unused", CASES, share, env=PACKAGE).out


@pytest.mark.slow
def test_an_unedited_script_goes_on_after_a_kill_and_sends_heartbeats(box):
    line = "torchrun --nproc-per-node 2 --max-restarts 1 --state-dir kept --hang-timeout 3"
    box.run(line, "--startup-timeout", 3600, box.script(UNEDITED), env=PACKAGE)
    first, is_same = box.told("result.0")
    assert first > 0 and is_same
    assert [path.name for path in box.path.glob("out/**/*.ckpt")] == ["epoch=1-step=8.ckpt"]
