"""The trainers of examples/ctr, on generated data."""

import re
import shutil
import sys
import zipfile
from pathlib import Path

import ctr_job
import numpy as np
import pytest
from fleets import PACKAGE
from harness import LONGBOAT, ROOT

EXAMPLES = ROOT / "examples" / "ctr"
FM = Path(LONGBOAT).with_name("ctr-fm")
WIDE_DEEP = EXAMPLES / "train_wide_deep.py"
JOB = "run --server_num 2 --trainer_num 2 --show-ranks 0"
DATA = ["--train", "train", "--test", "test", "--dense-slots", "price:2"]

# Both read their data first, so the second imports no framework when that is bad.
READERS = [
    pytest.param([FM], id="c"),
    pytest.param(
        [sys.executable, WIDE_DEEP, "--framework", "torch"],
        id="python",
    ),
]


def sample_lines(rng, count):
    """A click needs a user and an ad that match, which no linear model can see, or a low price."""
    for _ in range(count):
        user, ad = rng.integers(1, 9, 2)
        price = rng.choice([-1.0, 0.5], p=[0.2, 0.8])
        click = user % 2 == ad % 2 or price < 0
        tags = "".join(f" tag:{tag}" for tag in rng.integers(0, 5, rng.integers(3)))
        yield f"click:{click:d} user:{user} ad:{2**64 - int(ad)} price:{price} price:0{tags}"


def write_data(box, sizes):
    """As an editor on Windows might leave it."""
    rng = np.random.default_rng(0)
    names = [f"train/day-{number}/part" for number in range(len(sizes))]
    for name, size in zip([*names, "test"], [*sizes, 500]):
        (box.path / name).parent.mkdir(parents=True, exist_ok=True)
        text = "\ufeff" + "\r\n \r\n".join(sample_lines(rng, size))
        (box.path / name).write_bytes(text.encode())
    (box.path / "train" / ".notes").write_text("not a slot file")


def auc_of(job):
    return float(re.search(r"held-out AUC: ([\d.]+)", job.out)[1])


@pytest.mark.parametrize(
    ("mode", "sizes"),
    [
        ("async", [4000]),
        ("async", [1000, 0, 3000]),
        ("half_async", [2000, 2000]),
        ("sync", [3000, 1001]),
        ("sync", [4000, 0]),
        ("geo", [2000, 2000]),
    ],
)
def test_the_factorisation_machine_learns(box, mode, sizes):
    write_data(box, sizes)
    options = f"--mode {mode} --threads 3 --batch-size 16 --epochs 6 --learning-rate 0.1"
    job = box.run(JOB, FM, *DATA, *options.split(), "--sparse-slots", "click user ad tag")
    assert auc_of(job) > 0.95
    assert re.findall(r"epoch (\d)/6: loss", job.out) == list("123456")


def test_it_trains_alone_shows_progress_and_saves(box):
    write_data(box, [4000])
    job = box.run("--progress --batch-size 16 --save model", *DATA, program=[FM])
    assert auc_of(job) > 0.95
    assert "\repoch 1/4 [############            ]: loss 0." in job.out
    box.run("checkpoint verify model")


@pytest.mark.parametrize(
    "program", [READERS[0], pytest.param(*READERS[1].values, marks=pytest.mark.framework)]
)
def test_a_restart_trains_no_saved_epoch_again(box, program):
    write_data(box, [1000])
    fails_once = '"$@" && test $TRAINING_ROLE$LONGBOAT_RESTART_COUNT != TRAINER0'
    line = "run --server_num 1 --trainer_num 1 --show-ranks 0 --max_restart 1 sh -c"
    words = [fails_once, "-", *program, *DATA, "--epochs", "2", "--save", "model"]
    job = box.run(line, *words, env=PACKAGE)
    assert re.findall(r"epoch (\d)/2: loss", job.out) == ["1", "2"]
    first, second = re.findall("held-out AUC: .*", job.out)
    assert first == second


def test_its_auc_counts_a_tie_as_half(box):
    (box.path / "train").write_text("y:1 x:1\ny:0 x:2\n")
    (box.path / "test").write_text("y:1 x:1\ny:0 x:1\ny:0 x:2\ny:0 x:2 z:9\n")
    assert auc_of(box.run("--train train --test test", program=[FM])) == round(2.5 / 3, 4)


@pytest.mark.framework
@pytest.mark.parametrize(
    ("framework", "mode", "sizes"), [("torch", "async", [4000]), ("paddle", "sync", [2500, 1500])]
)
def test_the_wide_and_deep_model_learns(box, framework, mode, sizes):
    write_data(box, sizes)
    options = f"--framework {framework} --mode {mode} --batch-size 32 --dense-learning-rate 0.01"
    slots = ["--sparse-slots", "click user ad tag"]
    assert auc_of(box.run(JOB, WIDE_DEEP, *DATA, *options.split(), *slots, env=PACKAGE)) > 0.95


@pytest.mark.parametrize("program", READERS)
def test_bad_data_is_named_by_file_and_line(box, program):
    def error_text(*words):
        job = box.run("--train train", *words, program=program, env=PACKAGE, status=2)
        return job.err

    assert "cannot read train: No such file" in error_text()
    (box.path / "train").write_text("\n")
    assert "train has no samples" in error_text()
    for line, message in [
        ("click:1 user", "'user' is not slot:value"),
        ("click:1 user:1.5", "slot user needs an integer of up to 64 bits, not '1.5'"),
        (f"click:1 user:{2**64}", "slot user needs an integer of up to 64 bits"),
        ("click:2 user:1", "the label, click, must be 0 or 1, not 2"),
        ("user:1", "the label, click, must be there once"),
        ("click:1 price:1", "slot price needs 2 values, not 1"),
        ("click:1 price:1 price:nan", "slot price needs a finite number, not 'nan'"),
    ]:
        (box.path / "train").write_text(f"click:0 user:-1\n\n{line}\n")
        assert f"train:3: {message}" in error_text("--dense-slots", "price:2")
    assert "needs its width" in error_text("--dense-slots", "price")
    assert "--epochs" in error_text("--epochs", "0")


@pytest.mark.parametrize("program", READERS)
def test_a_declared_slot_that_no_sample_has_is_refused(box, program):
    def error_text(*words):
        return box.run("--train train", *words, program=program, env=PACKAGE, status=2).err

    (box.path / "train").mkdir()
    (box.path / "train" / "a").write_text("click:0 user:1\n")
    (box.path / "train" / "b").write_text("click:1 user:2\nclick:1 rare:0\n")
    absent = "is declared, and no sample of train has it"
    assert f"slot usr {absent}" in error_text("--sparse-slots", "click rare usr")
    assert f"slot price {absent}" in error_text("--dense-slots", "price:2")


def test_a_slot_may_be_absent_from_one_workers_part(box):
    (box.path / "train").mkdir()
    (box.path / "train" / "a").write_text("click:0 user:1\n")
    (box.path / "train" / "b").write_text("click:1 user:2 rare:1\n")
    box.run(JOB, FM, "--train", "train", "--sparse-slots", "click user rare")


@pytest.mark.parametrize("program", READERS)
def test_lines_may_end_with_cr(box, program):
    (box.path / "train").write_bytes(b"click:0 user:1\r\rclick:1 user:2\r\nclick:1 user:x\r")
    job = box.run("--train train", program=program, env=PACKAGE, status=2)
    assert "train:4: slot user needs an integer" in job.err


def edit(path, *changes):
    text = path.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)


def losses_of(text):
    return [float(loss) for loss in re.findall(r": loss ([\d.]+)", text)]


def test_it_trains_saves_and_scores_from_its_config_alone(box):
    ctr_job.lay_out(box.path)
    ctr_job.check(box.run("submit -m config.yaml").out)
    shutil.copy(EXAMPLES / "backend.yaml", box.path)
    ctr_job.check(box.run("submit -m config.yaml -b backend.yaml --mode cluster --on local").out)

    edit(box.path / "config.yaml", ("epochs: 4", "epochs: 5"))
    ctr_job.check(box.run("submit -m config.yaml --mode alone").out)
    scores = box.run("submit -m config.yaml --mode score").out
    assert re.findall(r"checkpoints/(\d): held-out AUC", scores) == ["1", "3", "4"]
    ctr_job.check(scores)
    edit(box.path / "config.yaml", ('checkpoints"\n  phases: [test]', 'data"\n  phases: [test]'))
    assert "there is no checkpoint" in box.run("submit -m config.yaml --mode score", status=2).err


@pytest.mark.parametrize(("strategy", "optimizer"), [("sync", "adam"), ("geo", "SGD")])
def test_a_configured_cluster_resumes_from_a_checkpoint(box, strategy, optimizer):
    """Its three trainers have uneven parts, and it saves outside its working directory."""
    ctr_job.lay_out(box.path)
    keys = f"worker_num: 3\n  distribute_strategy: {strategy}\n  save_checkpoint_path: ../saved"
    config = box.path / "config.yaml"
    edit(config, ("worker_num: 2", keys), ("Adagrad", optimizer), ("0.05", "2e-2"))
    fresh = losses_of(box.run("submit -m config.yaml").out)
    saved = box.path.parent / "saved"
    assert sorted(path.name for path in saved.iterdir()) == list("0123")
    assert (
        f'"{optimizer.lower().replace("sgd", "naive")}"' in (saved / "3/manifest.json").read_text()
    )
    edit(config, ("save_checkpoint_path: ../saved", f"init_model_path: {saved}/3"))
    resumed = losses_of(box.run("submit -m config.yaml").out)
    assert len(fresh) == len(resumed) == 4 and resumed[0] < fresh[0] / 2


def test_a_wrong_setting_is_named_and_an_option_overrides_one(box):
    ctr_job.lay_out(box.path)
    config = box.path / "config.yaml"
    edit(config, ("./ctr-fm", "./ctr-fm --epochs 1"))
    assert "epoch 1/1" in box.run("submit -m config.yaml --mode alone").out
    for old, new, message in [
        ("[train]\n  epochs: 4\n  save", "[train, test]\n  epochs: 4\n  save", "it runs one phase"),
        ("reg: 0.01", "reg: high", "hyper_parameters.reg must be a number, not text"),
        ("dim: 8", "dim: 0", "sparse_feature_dim needs a whole number from 1 to 1024"),
        ("test_dataset_name: test", "test_dataset_name: tset", "test_dataset_name is 'tset'"),
    ]:
        edit(config, (old, new))
        assert message in box.run("submit -m config.yaml --mode alone", status=2).err
        edit(config, (new, old))


@pytest.mark.framework
def test_the_wide_and_deep_model_trains_from_its_config_alone(box):
    ctr_job.lay_out(box.path)
    for path in [*EXAMPLES.glob("*.py"), EXAMPLES / "wide_deep.yaml"]:
        shutil.copy(path, box.path)
    config = box.path / "wide_deep.yaml"
    keys = "epochs: 3\n  save_checkpoint_path: saved\n  save_checkpoint_interval: 2"
    edit(config, ("epochs: 4", keys), ("0.002", "1e-2"))
    ctr_job.check(box.run("submit -m wide_deep.yaml", env=PACKAGE).out)
    assert sorted(path.name for path in (box.path / "saved").iterdir()) == ["1", "2"]
    keys_to_resume = "epochs: 1\n  init_model_path: saved/2"
    edit(config, (keys, keys_to_resume), ("local_cluster_train", "train"))
    (loss,) = losses_of(box.run("submit -m wide_deep.yaml", env=PACKAGE).out)
    assert loss < 0.1


def prepare(box, *words, **options):
    return box.run("", *words, program=[sys.executable, EXAMPLES / "prepare.py"], **options)


def slot_lines(directory):
    return [line for path in sorted(directory.iterdir()) for line in path.read_text().splitlines()]


def test_flights_become_slots_that_tell_nothing_of_the_delay(box):
    header = "month,day,hour,sched_arr_time,carrier,flight,tailnum,origin,dest,dep_delay,arr_delay"
    rows = [f"1,2,5,819,ZZ,7,N1,EWR,IAH,{delay},{delay}" for delay in ["NA", *range(20)]]
    package = box.path / "nycflights13"
    (package / "data").mkdir(parents=True)
    (package / "__init__.py").write_text("raise ImportError('pandas')")
    with zipfile.ZipFile(package / "data" / "flights.csv.zip", "w") as archive:
        archive.writestr("flights.csv", "\n".join([header, *rows]))
    prepare(box, "flights", "out", env={"PYTHONPATH": box.path})
    train, test = (slot_lines(box.path / "out" / name) for name in ("train", "test"))
    assert (len(train), len(test)) == (18, 2)
    assert sum(line.startswith("click:1 ") for line in train + test) == 5
    assert len({line.partition(" ")[2] for line in train + test}) == 1


def test_adult_files_become_slots(box):
    person = "40, Private, 1, School, 9, Married, Sales, Wife, Other, Female, 0, 0, 40, ?"
    (box.path / "a").write_text(f"{person}, <=50K\n\n")
    (box.path / "b").write_text(f"|1x3 Cross validator\n{person}, >50K.\n")
    prepare(box, "adult", "a", "b", "out")
    (train,), (test,) = (slot_lines(box.path / "out" / name) for name in ("train", "test"))
    assert train.startswith("click:0 age:1 ") and test == train.replace("click:0", "click:1")
    (box.path / "b").write_text(f"\n{person}\n")
    assert "b:2: a row needs 15 columns" in prepare(box, "adult", "a", "b", "bad", status=1).err
    assert not (box.path / "bad").exists()
