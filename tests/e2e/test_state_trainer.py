"""Hugging Face's Trainer goes on from its last step, with the same bits."""

import json

import pytest
from fleets import PACKAGE
from harness import ROOT

pytestmark = pytest.mark.framework

CASES = ROOT / "tests" / "support" / "trainer_cases.py"

# It does not know of Longboat. Its evaluation and its saves each outlast --hang-timeout.
UNEDITED = """
import adapted, torch, transformers

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = adapted.layers()

    def forward(self, x, labels):
        time.sleep(0 if self.training else PAUSE / 4)
        return {"loss": (self.layers(x) - labels).pow(2).mean()}

class Trainer(transformers.Trainer):
    def training_step(self, *args, **keywords):
        steps.append(self.state.global_step)
        if KILLS and RANK == 1 and self.state.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().training_step(*args, **keywords)

    def _save(self, *args, **keywords):
        time.sleep(PAUSE if self.state.global_step == 8 else 0)
        super()._save(*args, **keywords)

def train(output):
    transformers.set_seed(0)
    arguments = transformers.TrainingArguments(
        output, per_device_train_batch_size=2, per_device_eval_batch_size=1, max_steps=8,
        eval_strategy="steps", eval_steps=8, save_steps=4, use_cpu=True, report_to=[])
    trainer = Trainer(
        Model(), arguments, train_dataset=adapted.Rows(24), eval_dataset=adapted.Rows(8))
    trainer.train()
    return adapted.digest(trainer.model)

steps, KILLS, PAUSE = [], ATTEMPT == 0, 4
weights = train("out")
first = steps[0]
time.sleep(PAUSE)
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
    job = box.run(line, "--startup-timeout", 3600, box.script(UNEDITED), env=PACKAGE)
    first, is_same = box.told("result.0")
    assert first > 0 and is_same
    assert "nothing used" not in job.err
    assert json.loads(box.run("checkpoint inspect kept --json").out)
