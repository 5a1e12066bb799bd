"""Warm takeovers with the real frameworks."""

import subprocess
import sys
import sysconfig

import pytest
from frameworks import QUIET
from harness import FOREVER, ROOT, wait_until
from nodes import Nodes
from standbys import Attempts, report_of, write_script

pytestmark = pytest.mark.framework

KILLS = 10
TWO = f"torchrun --nproc-per-node 2 --max-restarts {KILLS}"

COUNT_IMPORTS = """
imports = []
sys.addaudithook(lambda event, details: event == "import" and imports.append(details[0]))
"""

# The frameworks draw from `random`, add filters and make log handlers as they are imported.
PREPARED = """
import logging, random, warnings

class Passing:
    def __getattr__(self, name):
        return getattr(sys.__stderr__, name)

random.seed(0)
warnings.simplefilter("ignore", UserWarning)
sys.stderr = Passing()
os.environ["NAME_OF_THE_RUN"] = str(time.time())

def surroundings():
    return [random.random(), repr(warnings.filters)]

def bypassing():
    loggers = logging.root.manager.loggerDict.items()
    handlers = [(name, h) for name, logger in loggers for h in getattr(logger, "handlers", ())]
    return sorted(name for name, h in handlers if getattr(h, "stream", None) is sys.__stderr__)
"""

# Rank 0 listens only once rank 1 is asleep, waiting for it.
LATE_LEADER = """
def arrive():
    note = f"reports/arrived.{GENERATION}"
    if RANK == 1:
        os.symlink(f"/proc/{os.getpid()}/stat", note)
    while RANK == 0 and not (os.path.exists(note) and ") S " in open(note).read()):
        time.sleep(0.005)
"""

# In each attempt it trains for three steps, of which the last is never saved.
DDP = """
import torch, torch.distributed as dist
arrive()
store, rank, size = next(dist.rendezvous("env://"))
dist.set_debug_level(dist.DebugLevel.OFF)  # DETAIL shows the store's tries, but crashes DDP
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(network.parameters(), lr=0.01)
first = 0
if os.path.exists(sys.argv[1]):
    first, weights, moments = torch.load(sys.argv[1])
    network.load_state_dict(weights)
    optimizer.load_state_dict(moments)
model = torch.nn.parallel.DistributedDataParallel(network)
last = first + int(sys.argv[2])
for step in range(first, last):
    batch = torch.randn(16, 4, generator=torch.Generator().manual_seed(2 * step + RANK))
    optimizer.zero_grad()
    (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    if step == last - 2 and RANK == 0:
        torch.save((step + 1, network.state_dict(), optimizer.state_dict()), sys.argv[1])
loader = torch.utils.data.DataLoader(range(4), num_workers=1)
assert sum(loader).item() == 6
report([last, [weights.tolist() for weights in network.parameters()], len(imports)])
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_job_killed_again_and_again_ends_with_the_weights_of_an_undisturbed_one(box):
    """Nor does a client that is early ever meet PyTorch's back-off."""
    script = write_script(box, COUNT_IMPORTS + LATE_LEADER + DDP)
    env = {**QUIET, "TORCH_CPP_LOG_LEVEL": "INFO", "TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
    attempts = Attempts(box, f"{TWO} --standby", script, "saved", 3, workers=2, env=env)
    cold_imports = attempts.reports()[0][2]
    for kill in range(KILLS):
        reports = attempts.again(rank=kill % 2)
    assert attempts.finish() == attempts.partly_warm_reasons() == []
    assert all(imports < cold_imports / 20 for *_, imports in reports)
    lines = {line.strip() for line in attempts.job.err.splitlines()}  # reports quote some again
    connects = sum("The client socket is attempting to connect" in line for line in lines)
    assert connects == 2 * (KILLS + 1)
    warnings = [line for line in lines if "[W" in line or "will retry" in line]
    # That one comes from the machine's DNS.
    assert [line for line in warnings if "hostname of the client socket" not in line] == []

    for path in (box.path / "reports").iterdir():
        path.unlink()
    undisturbed = Attempts(box, TWO, script, "other", 2 * KILLS + 3, workers=2, env=QUIET)
    assert [report[:2] for report in undisturbed.reports()] == [report[:2] for report in reports]
    box.touch("reports/finish")
    undisturbed.job.finish()


PADDLE = """
os.environ.update(PADDLE_DISTRI_BACKEND="gloo", OMP_NUM_THREADS="1")
import logging, numpy, paddle, paddle.distributed as dist
imported = surroundings()

class Samples(paddle.io.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return numpy.full(4, index + RANK, "float32")

if sys.argv[1:] == ["handle"]:
    import signal
    for number in (signal.SIGTERM, signal.SIGILL):
        signal.signal(number, lambda *_: (os.write(1, b"own handler\\n"), os._exit(1)))
arrive()
dist.init_parallel_env()
paddle.seed(0)
model = paddle.DataParallel(paddle.nn.Linear(4, 1))
optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
for batch in paddle.io.DataLoader(Samples(), batch_size=4, num_workers=1):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
weights = [weights.tolist() for weights in model.parameters()]
report([weights, dist.get_rank(), len(logging.getLogger("hapi").handlers), imported, bypassing()])
"""


@pytest.mark.parametrize(
    ("line", "sigterm"),
    [("run --backend gloo --nproc_per_node 2", "die"), ("run --compat 1.2 --gpus 2", "handle")],
)
def test_paddles_older_dialects_take_over_warm_with_a_data_loader(box, line, sigterm):
    script = write_script(box, PREPARED + LATE_LEADER + PADDLE)
    line += " --standby --max-restarts 1"
    attempts = Attempts(box, line, script, sigterm, workers=2, env=QUIET)
    assert attempts.reports() == attempts.again()
    assert attempts.finish() == attempts.partly_warm_reasons() == []
    (log,) = box.path.glob("*log/workerlog.1")
    assert "Successfully connected" in log.read_text() and "Retry" not in log.read_text()
    assert "Termination signal" not in log.read_text()
    assert ("own handler" in log.read_text()) == (sigterm == "handle")


PADDLE_STATES = """
import paddle
sys.path.append(sys.argv[1])
from _longboat_standby.rng import paddle_state

first = paddle_state(paddle)
copies = [paddle.base.core.default_cpu_generator().get_state() for _ in range(20)]
second = paddle_state(paddle)
paddle.rand([1])
print("same:", first == second, second == paddle_state(paddle))
"""


def test_only_a_draw_changes_what_is_seen_of_paddles_generator(box):
    job = box.run("torchrun", box.script(PADDLE_STATES), ROOT / "python/standby", env=QUIET)
    assert "same: True False" in job.out


def test_a_spare_takes_over_warm_as_another_paddle_rank_than_it_guessed(box, port):
    line = f"run --master 127.0.0.1:{port} --nnodes 2:2 --standby --elastic_timeout {FOREVER}"
    nodes = Nodes(box, line)
    nodes.script = write_script(box, PREPARED + LATE_LEADER + PADDLE)
    nodes.join("abc", env=QUIET)
    cold = [report_of(box, 0, rank, nodes.jobs.values())[1] for rank in (0, 1)]
    wait_until(lambda: all(nodes.events(name, "standbys_ready") for name in "ac"))
    nodes.kill("b")
    assert [report_of(box, 1, rank, nodes.jobs.values())[1] for rank in (0, 1)] == cold
    box.touch("reports/finish")
    nodes.finish()
    for name in "ac":
        assert nodes.events(name, "worker_started_warm")
        assert not nodes.events(name, "worker_started_cold")


# The first attempt trains to the end, and the second resumes from halfway.
TRAINER = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

imported = surroundings()
set_seed(0)
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0,
               eos_token_id=0, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (16, 8))]
arguments = TrainingArguments(
    "out", max_steps=4, save_steps=2, per_device_train_batch_size=2, use_cpu=True,
    ddp_backend="gloo", report_to="none", disable_tqdm=True, dataloader_num_workers=1,
)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train(resume_from_checkpoint="out/checkpoint-2" if GENERATION else None)
weights = [weights.tolist() for weights in model.parameters()]
report([imported, bypassing(), trainer.state.global_step, weights])
"""

LIGHTNING = """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

imported = surroundings()
lightning.seed_everything(0)
model = Model()
saver = lightning.pytorch.callbacks.ModelCheckpoint("out", "{epoch}", save_top_k=-1)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False, callbacks=[saver],
    enable_progress_bar=False,
)
loader = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=2)
trainer.fit(model, loader, ckpt_path="out/epoch=0.ckpt" if GENERATION else None)
weights = [weights.tolist() for weights in model.parameters()]
report([imported, bypassing(), trainer.global_step, weights])
"""


def test_pytorch_is_preloaded_from_pythonpath(box):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", box.path / "bare"], check=True)
    body = "import torch; report([torch.ones(2).sum().item(), len(imports)])"
    script = write_script(box, COUNT_IMPORTS + body)
    line = "torchrun --standby --max-restarts 1 --python bare/bin/python"
    attempts = Attempts(
        box, line, script, env={**QUIET, "PYTHONPATH": sysconfig.get_path("purelib")}
    )
    ((_, cold_imports),) = attempts.reports()
    ((total, imports),) = attempts.again()
    assert total == 2 and imports < cold_imports / 20
    assert attempts.finish() == attempts.partly_warm_reasons() == []


@pytest.mark.parametrize("body", [TRAINER, LIGHTNING], ids=["transformers", "lightning"])
@pytest.mark.slow
def test_trainers_resume_warm_to_the_same_weights(box, body):
    env = {**QUIET, "HF_HUB_OFFLINE": 1}
    script = write_script(box, PREPARED + body)
    attempts = Attempts(box, f"{TWO} --standby", script, workers=2, env=env)
    assert attempts.reports() == attempts.again()
    assert attempts.finish() == attempts.partly_warm_reasons() == []
    assert "too late" not in attempts.job.err and "Exception ignored" not in attempts.job.err
