"""A rank that is writing a checkpoint gets its signal only once it has finished."""

import signal

import pytest
from fleets import PACKAGE
from frameworks import QUIET
from harness import FOREVER, column, state_of, wait_until
from nodes import Nodes

# Rank 1 fails while rank 0 is in pause(), and only SIGTERM ends rank 0.
CRASH = """
def pause():
    if ATTEMPT == 0:
        ready(); wait_for("go")
if RANK == 1:
    ATTEMPT == 0 and (wait_for("ready.0"), sys.exit(3))
    sys.exit()
"""
LINE = f"torchrun --nproc-per-node 2 --shutdown-timeout {FOREVER}"
ENV = {**PACKAGE, **QUIET, "HF_HUB_OFFLINE": 1}


def let_finish(box, job):
    box.told("ready.0")
    wait_until(lambda: box.events("workers_signalled"))
    assert column(box.events("signal_deferred"), "rank") == [0]
    assert state_of(box.told("ready.0"))
    box.touch("go")


# Attempt N checks what attempt N - 1 has saved, and then makes save N. One import of a framework
# thus serves both. Each piece of code has a namespace and a directory of its own.
SAVE_CHAIN = """
HOME = os.getcwd()
if RANK == 1:
    ATTEMPT < len(SAVES) and (wait_for(f"paused.{ATTEMPT}"), sys.exit(3))
    sys.exit()

def run(number, is_saving):
    def pause():
        if is_saving:
            Path(HOME, f"paused.{number}").touch(); wait_for(f"{HOME}/go.{number}")
    os.makedirs(f"{HOME}/{number}", exist_ok=True); os.chdir(f"{HOME}/{number}")
    setup, check = SAVES[number]
    code = f"{setup}\\n{'save(); hang()' if is_saving else check}"
    exec(code, {**globals(), "pause": pause, "IS_SAVING": is_saving})

ATTEMPT > 0 and run(ATTEMPT - 1, False)
ATTEMPT < len(SAVES) and run(ATTEMPT, True)
"""


def crash_during_each(box, *saves):
    """Each is code that defines save(), and code that checks its result. Returns the evidence that
    the launcher had for each save."""
    script = box.script(f"SAVES = {saves!r}\n{SAVE_CHAIN}")
    job = box.start(f"{LINE} --max-restarts {len(saves)} --restart-backoff 0", script, env=ENV)
    wait_until((box.path / "paused.0").exists)
    for attempt in range(len(saves)):
        wait_until(lambda n=attempt: n in column(box.events("workers_signalled"), "attempt"))
        assert (box.path / f"paused.{attempt}").exists(), job.err
        assert state_of(box.events("attempt_started")[attempt]["pids"][0])
        box.touch(f"go.{attempt}")
    job.finish()
    failures = [(each["cause"]["rank"], each["stopped"]) for each in box.events("attempt_failed")]
    assert failures == [(1, "0")] * len(saves)
    deferrals = box.events("signal_deferred")
    assert [(each["attempt"], each["rank"], each["signal"]) for each in deferrals] == [
        (attempt, 0, signal.SIGTERM) for attempt in range(len(saves))
    ]
    return column(deferrals, "why")


SECTION = """
import longboat
def save():
    with longboat.section("dump", saving=True), longboat.section("inner"):
        pause(); tell("saved")
"""
OPEN_FILE = """
def save():
    with open("model.ckpt.tmp", "w") as file:
        pause(); file.write("whole")
    os.replace("model.ckpt.tmp", "saved")
"""


def test_a_marked_section_or_an_open_checkpoint_is_finished(box):
    check = "assert os.path.exists('saved')"
    evidence = crash_during_each(box, (SECTION, check), (OPEN_FILE, check))
    assert evidence == ["section `dump`", "writing model.ckpt.tmp"]


SLOW = """
class Slow:
    def __reduce__(self):
        pause(); return int, (7,)
"""
TORCH = f"""{SLOW}
import torch
def save():
    torch.save({{"slow": Slow(), "weights": torch.ones(1 << 20)}}, "model")
    torch.save(torch.ones(3), "optimizer")
"""
TORCH_CHECK = """
assert torch.load("model", weights_only=False)["weights"].sum() == 1 << 20
assert torch.load("optimizer").sum() == 3
"""
IN_THREAD = f"""{TORCH}
import threading
save = threading.Thread(target=save).start
"""
SAFETENSORS = """
import numpy, safetensors.numpy
class Slow(dict):
    def items(self):
        pause(); return super().items()
def save():
    safetensors.numpy.save_file(Slow(weights=numpy.ones(1 << 20)), "model")
"""
PADDLE = f"""{SLOW}
def save():
    import paddle
    paddle.save([Slow(), paddle.ones([1 << 20])], "model")
"""
# It pauses between two of the directory's files, with none open.
TRAINER = """
import torch, transformers
os.environ.pop("WORLD_SIZE", None), os.environ.pop("LOCAL_RANK", None)
class Trainer(transformers.Trainer):
    def _save_rng_state(self, directory):
        pause(); super()._save_rng_state(directory)
class Stay(transformers.TrainerCallback):
    def on_save(self, *_, **__):
        IS_SAVING and hang()
config = transformers.GPT2Config(
    vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
)
trainer = Trainer(
    transformers.GPT2LMHeadModel(config),
    transformers.TrainingArguments("out", max_steps=2, save_steps=1, use_cpu=True, report_to=[]),
    train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(16, (16, 8))],
    callbacks=[Stay],
)
save = trainer.train
"""
LIGHTNING = """
import lightning, torch
from lightning.pytorch.plugins.environments import LightningEnvironment
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__(); self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
    def on_save_checkpoint(self, checkpoint):
        pause()
def save(start=None):
    lightning.Trainer(
        accelerator="cpu", devices=1, max_epochs=1, logger=False, plugins=[LightningEnvironment()],
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint("out", "last")],
    ).fit(Model(), torch.utils.data.DataLoader(torch.randn(4, 4)), ckpt_path=start)
"""
# It pauses between the data and the metadata, with no file open.
DISTRIBUTED = """
import torch, torch.distributed.checkpoint as dcp
class Writer(dcp.FileSystemWriter):
    def finish(self, *arguments, **more):
        pause(); super().finish(*arguments, **more)
def save():
    dcp.{}({{"weights": torch.ones(1 << 20)}}, storage_writer=Writer("out"), no_dist=True)
"""
DISTRIBUTED_CHECK = """
state = {"weights": torch.zeros(1 << 20)}
dcp.load(state, checkpoint_id="out", no_dist=True)
assert state["weights"].sum() == 1 << 20
"""
# The code, its check, and part of the evidence. Neighbours share their imports.
FRAMEWORKS = [
    (SAFETENSORS, "safetensors.numpy.load_file('model')", "`save_file`"),
    (TORCH, TORCH_CHECK, "serialization.py"),
    (IN_THREAD, TORCH_CHECK, "serialization.py"),
    (DISTRIBUTED.format("save"), DISTRIBUTED_CHECK, "state_dict_saver.py"),
    (DISTRIBUTED.format("async_save"), DISTRIBUTED_CHECK, "`save"),
    (LIGHTNING, "save('out/last.ckpt')", "checkpoint"),
    (TRAINER, "trainer.train('out/checkpoint-1')", "`_save_checkpoint`"),
]


@pytest.mark.framework
@pytest.mark.slow
def test_the_saves_of_pytorch_and_its_libraries_are_finished(box):
    evidence = crash_during_each(box, *[(save, check) for save, check, _ in FRAMEWORKS])
    for (_, _, expected), why in zip(FRAMEWORKS, evidence):
        assert expected in why


@pytest.mark.framework
def test_paddles_save_is_finished(box):
    (why,) = crash_during_each(box, (PADDLE, "assert os.path.getsize('model') > 4 << 20"))
    assert "io.py" in why


def test_a_save_is_finished_when_a_rank_on_another_node_dies(box, port):
    line = f"run --master 127.0.0.1:{port} --nnodes 2 --shutdown-timeout {FOREVER}"
    nodes = Nodes(box, line, f"{CRASH}{SECTION}save(); hang()")
    nodes.join("ab", env=PACKAGE)
    wait_until(lambda: nodes.events("a", "signal_deferred"))
    box.touch("go")
    nodes.finish(3)
    assert (box.path / "saved").exists()


def test_behind_a_wrapper_the_whole_session_waits_and_is_then_signalled(box):
    script = box.script(f"{CRASH}{SECTION}save(); hang()")
    wrapper = box.shell_script(f"python {script}; exit $?")
    job = box.start(f"{LINE} --no-python", wrapper, env=PACKAGE)
    let_finish(box, job)
    job.finish(3)
    assert (box.path / "saved").exists()


def test_a_stop_signal_waits_too_and_the_other_ranks_get_it_at_once(box):
    body = f"""
def pause():
    ready(); wait_for("go")
{SECTION}
def leave(*_):
    tell(f"told.{{RANK}}", os.path.exists("saved")); os._exit(0)
signal.signal(signal.SIGINT, leave)
ready() if RANK else save()
hang()
"""
    job = box.start(LINE, box.script(body), env=PACKAGE)
    box.ready(2)
    job.send(signal.SIGINT)
    assert box.told("told.1") is False
    let_finish(box, job)
    job.finish(128 + signal.SIGINT)
    assert box.told("told.0") is True
    assert "rank 0 is saving (section `dump`)" in job.err


def test_a_save_that_never_ends_is_killed_when_the_grace_time_is_over(box):
    script = box.script(f"{CRASH}{SECTION}save()")
    box.run(f"{LINE} --shutdown-timeout 0.3", script, env=PACKAGE, status=3)
    assert column(box.events("signal_deferred"), "rank") == [0]
    assert column(box.events("worker_exited"), "signal") == [0, signal.SIGKILL]


def test_saves_with_no_gap_between_them_do_not_keep_the_signal_away(box):
    body = f"""{CRASH}
import longboat
while True:
    with longboat.section("dump", saving=True):
        tell("state", "half"); pause(); time.sleep(0.02); tell("state", "whole")
"""
    job = box.start(LINE, box.script(body), env=PACKAGE)
    let_finish(box, job)
    job.finish(3)
    assert box.told("state") == "whole"


@pytest.mark.parametrize(
    "activity",
    [
        "longboat.section('evaluate')",
        "open('model.pt')",
        "open('model.pt', 'r+')",
        "open('model.pt.log', 'w')",
    ],
)
def test_a_rank_that_is_not_saving_is_signalled_at_once(box, activity):
    box.touch("model.pt")
    body = f"{CRASH}import longboat\nwith {activity}: pause()"
    box.run(LINE, box.script(body), env=PACKAGE, status=3)
    assert box.events("signal_deferred") == []


def test_a_save_that_has_outlasted_its_own_timeout_is_not_waited_for(box):
    body = "import longboat\nwith longboat.section('dump', timeout=0.2, saving=True): hang()"
    box.run(LINE, box.script(body), env=PACKAGE, status=124)


@pytest.mark.framework
def test_a_save_that_waits_in_a_collective_after_a_crash_is_not_waited_for(box):
    body = """
        import longboat, torch.distributed as dist
        dist.init_process_group("gloo")
        pair = dist.new_group([0, 2])
        if RANK == 1:
            wait_for("ready.0", "ready.2"); os._exit(3)
        signal.signal(signal.SIGTERM, signal.SIG_DFL if RANK == 0 else signal.SIG_IGN)
        with longboat.section("dump", saving=RANK == 0):
            ready()
            dist.barrier(pair) if RANK == 0 else wait_for("go")
    """
    job = box.start(f"{LINE} --nproc-per-node 3", box.script(body), env=ENV)
    pid = box.told("ready.0")
    wait_until(lambda: 0 in column(box.events("signal_deferred"), "rank"))
    wait_until(lambda: not state_of(pid))
    box.touch("go")
    job.finish(3)
