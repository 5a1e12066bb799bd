"""longboat.config, and through it config.h, on resolved configurations that are written here."""

import json
import os
import random
import sys

import pytest
from fleets import PACKAGE

from longboat import InvalidRequest
from longboat.config import list_files, load

RESOLVED = {
    "version": 1,
    "runner": {"name": "fit", "epochs": 3, "a.b": {"c.d": {"e": "deep"}}, "unset": None},
    "phases": [{"name": "first", "dataset": {"batch_size": 64}}, {"name": "second"}],
    "values": {
        "dataset.点击.data_path": "data",
        "dataset.gone.data_path": "nowhere",
        "hyper_parameters.rate": "1e-3",
        "hyper_parameters.decay": 0.1,
        "hyper_parameters.sizes": [8, "a", True],
        "hyper_parameters.rows": 2**63 - 1,
        "password": 'it\'s "$秘密"\n',
        "debug": False,
        "unset": None,
    },
    "splits_data": True,
    "from_a_later_release": 1,
}


@pytest.fixture
def resolved(tmp_path, monkeypatch):
    """Loads RESOLVED with some changes, in an empty directory and in no job."""
    monkeypatch.chdir(tmp_path)
    for name in ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "RANK", "WORLD_SIZE", "TRAINING_ROLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LONGBOAT_CONFIG", "config.json")

    def write_and_load(**changes):
        (tmp_path / "config.json").write_text("\ufeff" + json.dumps({**RESOLVED, **changes}))
        return load()

    return write_and_load


def touch(*paths):
    for path in paths:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        open(path, "w").close()


def test_values_keep_their_types(resolved):
    config = resolved()
    assert dict(config) == {k: v for k, v in RESOLVED["values"].items() if v is not None}
    assert config.text("password") == RESOLVED["values"]["password"]
    assert config.integer("hyper_parameters.rows") == 2**63 - 1
    assert config.number("hyper_parameters.rate") == 0.001
    assert config.boolean("debug", True) is False
    assert (config.integer("unset", 7), config.text("absent", "")) == (7, "")
    with pytest.raises(KeyError, match="unset"):
        config.number("unset")


def test_a_number_can_be_text_in_any_form_that_the_engine_lets_through(resolved):
    good, bad = ["inf", "-inf", ".5e3", "+1e-3", " 2. "], ["", "0x10", "1,5", "nan(1)"]
    config = resolved(values={f"is {text}": text for text in good + bad})
    assert [config.number(f"is {text}") for text in good] == [float(text) for text in good]
    for text in bad:
        with pytest.raises(InvalidRequest, match="must be a number"):
            config.number(f"is {text}")


def test_sections_are_read_by_dotted_name_and_outlive_the_whole(resolved):
    runner, phases = resolved().runner, resolved().phases
    assert (runner.number("epochs"), runner.text("a.b.c.d.e")) == (3.0, "deep")
    assert not any(name in runner for name in ("unset", "epochs.x", "a", "a.b.", "", "."))
    assert [phase.integer("dataset.batch_size", 1) for phase in phases] == [64, 1]


def test_a_value_of_another_type_is_named_and_not_shown(resolved):
    config = resolved()
    for look_up, name, message in [
        (config.runner.text, "epochs", "runner.fit.epochs must be text, not a whole number"),
        (config.phases[0].number, "dataset", "phase.first.dataset must be a number, not a map"),
        (config.number, "password", "password must be a number, not text"),
        (config.integer, "hyper_parameters.decay", "a whole number, not a decimal number"),
        (config.integer, "debug", "debug must be a whole number, not true or false"),
        (config.boolean, "hyper_parameters.sizes", "must be true or false, not a list"),
    ]:
        with pytest.raises(InvalidRequest, match=f"{message}$"):
            look_up(name)


def test_what_is_no_resolved_configuration_is_refused(resolved, tmp_path, monkeypatch):
    for changes, message in [
        ({"version": 2, "values": []}, "config.json has version 2, and the library of Longboat"),
        ({"version": "1"}, '"version" must be a whole number'),
        ({"splits_data": None}, '"splits_data" is missing'),
        ({"phases": [{}, 1]}, r"phases\[1\] must be a mapping"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            resolved(**changes)
    (tmp_path / "config.yaml").write_text("workspace: .\n")
    monkeypatch.delenv("LONGBOAT_CONFIG")
    for path, message in [
        ("config.yaml", "not a configuration that `longboat submit` has resolved: line 1"),
        ("absent", "cannot read absent: No such file"),
        (tmp_path, "is not a file of up to 64 MiB"),
        (None, "LONGBOAT_CONFIG is not set"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            load(path)


def test_the_share_follows_the_role_and_the_size_of_the_job(resolved, monkeypatch):
    files = ["data/B", "data/a-1", "data/a/10", "data/a/9", os.fsdecode(b"data/\xff")]
    touch(*files, "data/.notes", "data/.git/head")
    config = resolved()
    assert config.files("点击") == files
    monkeypatch.setenv("WORLD_SIZE", "5")
    monkeypatch.setenv("RANK", "1")
    assert config.files("点击") == files[1:2]
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    monkeypatch.setenv("PADDLE_TRAINER_ID", "1")
    assert config.files("点击") == files[3:]
    assert resolved(splits_data=False).files("点击") == files
    with pytest.raises(InvalidRequest, match="dataset 'gone': cannot read nowhere: No such file"):
        config.files("gone")
    with pytest.raises(InvalidRequest, match="no dataset 'typo'"):
        config.files("typo")
    monkeypatch.setenv("PADDLE_TRAINER_ID", "2")
    with pytest.raises(InvalidRequest, match="PADDLE_TRAINER_ID must be from 0 to 1, not '2'"):
        config.files("点击")
    monkeypatch.setenv("TRAINING_ROLE", "PSERVER")
    assert config.files("点击") == config.files("gone") == []


@pytest.mark.parametrize("seed", range(5))
def test_parts_are_even_and_contiguous_and_cover_every_file_once(tmp_path, seed):
    rng = random.Random(seed)
    names = {
        "/".join([*rng.choices(["a", "a b", "é", ".d"], k=rng.randrange(4)), file])
        for file in rng.choices(["a-", "a.x", "Z", "0", ".f"], k=40)
    }
    paths = [f"{tmp_path}/{name}" for name in names]
    touch(*paths)
    shown = sorted(f"{tmp_path}/{name}" for name in names if "/." not in f"/{name}")
    for parts in range(1, len(shown) + 3):
        shares = [list_files(f"{tmp_path}/", part, parts) for part in range(parts)]
        assert [path for share in shares for path in share] == shown
        each, left = divmod(len(shown), parts)
        assert [len(share) for share in shares] == [each + 1] * left + [each] * (parts - left)


def test_links_are_followed_unless_they_loop_or_dangle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch("data/day/part", "empty/.keep")
    os.symlink("day", "data/again")
    assert list_files("data") == ["data/again/part", "data/day/part"]
    assert list_files("data/day/part") == ["data/day/part"]
    for target, message in [
        (".", "data/link leads back to data; remove the link"),
        ("link", "cannot read data/link: Too many levels of symbolic links"),
        ("absent", "cannot read data/link: it is a link to nothing"),
    ]:
        os.symlink(target, "data/link")
        with pytest.raises(InvalidRequest, match=message):
            list_files("data")
        os.unlink("data/link")
    with pytest.raises(InvalidRequest, match="empty has no files"):
        list_files("empty")
    with pytest.raises(InvalidRequest, match="there is no part 0 of 0"):
        list_files("data", 0, 0)


def test_it_needs_no_numpy(box):
    script = box.script("""
        from longboat import InvalidRequest, config
        assert config.list_files(".") == ["./worker.py"] and "numpy" not in sys.modules
    """)
    box.run("", script, program=[sys.executable], env=PACKAGE)
