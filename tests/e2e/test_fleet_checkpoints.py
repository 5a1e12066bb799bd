"""Saves and loads: nothing is lost, and what goes wrong leaves everything as it was."""

import fcntl
import json
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fleets import (
    PACKAGE,
    contents,
    embedded,
    fleet_script,
    one_of_each,
    run_fleet,
    start_fleet,
    sums,
    train_each,
)
from harness import ROOT, files_like, state_of, wait_until

import longboat

KEYS = np.arange(20000)
ONES = np.ones((len(KEYS), 2))


def manifest(directory):
    return json.loads((directory / "manifest.json").read_text())


def files_of(directory):
    tables = manifest(directory)["tables"]
    return [file for table in tables for part in table["parts"] for file in part["files"]]


def test_training_goes_on_bit_for_bit_on_another_number_of_servers(box):
    with embedded(box.path, *one_of_each()) as fleet:
        train_each(fleet, 1)
        fleet.save_pserver_model("first")
        train_each(fleet, 2)
        fleet.save_pserver_model("unbroken")
    worker = """
        from fleets import train_each
        train_each(fleet, 3, keys=17)
        fleet.load_model("first")
        train_each(fleet, 2)
        fleet.save_pserver_model("second")
    """
    run_fleet(box, {"tables": one_of_each(), "threads": 3}, worker, servers=3, trainers=1)
    assert contents(box, "second") == contents(box, "unbroken") != contents(box, "first")


def test_the_first_formats_checkpoint_still_loads(box):
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1", box.path / "old")
    tables = [table["description"] for table in manifest(box.path / "old")["tables"]]
    with embedded(box.path, *tables, threads=3) as fleet:
        fleet.load_model("old")
        fleet.init_pserver_model({2: [7, 7, 7]})
        assert fleet.table(0).pull([0, 2**64 - 1]).tolist() == [[1, 2], [8, 10]]
        assert fleet.table(1).pull([5, 6]).tolist() == [[4, 2, 0.5, 1], [1, 0, 0.25, 0]]
        assert fleet.dense(2).pull() == pytest.approx([0.9, 1.9, 2.9])
        fleet.dense(2).push([1, 1, 1])
        assert fleet.dense(2).pull() == pytest.approx([0.8, 1.8, 2.8])
        assert fleet.table(0).statistics()["rows"] == 12


def test_a_save_during_training_has_every_push_before_it(box):
    with embedded(box.path, sums()) as fleet, ThreadPoolExecutor() as threads:
        table, pushes, stop = fleet.table(0), [0], threading.Event()

        def train():
            while not stop.is_set():
                table.push(KEYS, ONES)
                pushes[0] += 1

        spans = []
        training = threads.submit(train)
        try:
            wait_until(lambda: pushes[0])
            for number in range(5):
                before = pushes[0]
                fleet.save_pserver_model(f"model{number % 2}", incremental=True, keep=3)
                spans.append((before, pushes[0] + 1))
        finally:
            stop.set()
        training.result()
        for number, name in enumerate(["0/manifest-00000001.json", "1/manifest-00000001.json"]):
            fleet.load_model(f"model{name}")
            rows = table.pull(KEYS)
            assert spans[number][0] <= rows.min() and rows.max() <= spans[number][1]
        fleet.load_model("model0")
        rows = table.pull(KEYS)
        assert spans[4][0] <= rows.min() and rows.max() <= spans[4][1]
        assert (rows[:, 0] == rows[:, 1]).all()


def test_saves_to_one_path_queue(box):
    worker = """
        for _ in range(10):
            fleet.table(0).push([RANK], [[1, 0]])
            fleet.save_pserver_model("model")
        fleet.load_model("model")
        assert fleet.table(0).pull(range(3))[:, 0].tolist() == [10] * 3
    """
    run_fleet(box, {"tables": [sums()]}, worker, trainers=3)
    assert manifest(box.path / "model")["number"] == 30
    assert len(list((box.path / "model").iterdir())) == 2


def test_an_incremental_save_writes_only_changes_until_rows_are_dropped(box):
    with embedded(box.path, sums(), threads=1) as fleet:
        table = fleet.table(0)
        for count in (len(KEYS), 10, 0, 20):
            table.push(KEYS[:count], ONES[:count])
            fleet.save_pserver_model("model", incremental=True)
        assert [file["bytes"] // 16 for file in files_of(box.path / "model")] == [len(KEYS), 10, 20]
        fleet.save_pserver_model("whole")
        assert contents(box, "model") == contents(box, "whole")
        fleet.clear_one_table(0)
        table.pull([1])
        fleet.save_pserver_model("model", incremental=True)
        assert [file["bytes"] for file in files_of(box.path / "model")] == [16]


def test_the_four_save_modes(box):
    table = {"id": 0, "type": "ctr", "dim": 1, "base_threshold": 2, "delta_threshold": 1}

    def saved(mode, column="keys", kind=np.uint64):
        fleet.save_model(f"mode{mode}", mode)
        return np.frombuffer(contents(box, f"mode{mode}")["table-0"][column], kind).tolist()

    def click(keys):
        fleet.table(0).push(keys, [[0, 1, 1, 0, 0]] * len(keys))

    with embedded(box.path, {**table, "delta_keep_days": 1}) as fleet:
        click([1, 2, 2, 3, 3])
        assert saved(1) == [2, 3] and saved(1) == []
        click([3])
        assert saved(0, "delta_score", np.float32) == [1, 0, 1]
        with pytest.raises(ValueError, match="would replace the whole checkpoint"):
            fleet.save_model("mode0", 1)
        assert saved(2, "delta_score", np.float32) == [0, 0] and saved(1) == []
        assert [saved(3, "unseen_days", np.uint32) for _ in "ab"] == [[0] * 3, [1] * 3]
        click([2])
        assert saved(2) == [2]
        fleet.load_model("mode0")
        fleet.load_model("mode2", merge=True)
        assert fleet.table(0).pull([1, 2, 3])[:, 1].tolist() == [1, 3, 3]


def test_tables_are_saved_and_loaded_one_at_a_time(box):
    with embedded(box.path, sums(0), sums(1)) as fleet:
        for table in (0, 1):
            fleet.table(table).push([1], [[1, 0]])
            fleet.save_one_table(table, "model")
        fleet.clear_model()
        fleet.load_one_table(0, "model")
        assert [fleet.table(table).statistics()["rows"] for table in (0, 1)] == [1, 0]
        fleet.load_model("model")
        assert fleet.table(1).pull([1])[0, 0] == 1


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: os.truncate(path, 40), os.unlink])
def test_damage_is_reported_by_file_and_the_tables_stay_as_they_were(box, damage):
    with embedded(box.path, *one_of_each()) as fleet:
        train_each(fleet, 1)
        fleet.save_pserver_model("good")
        train_each(fleet, 2)
        fleet.save_pserver_model("before")
        for name in [*(file["name"] for file in files_of(box.path / "good")), "manifest.json"]:
            shutil.copytree(box.path / "good", box.path / "bad", dirs_exist_ok=True)
            damage(box.path / "bad" / name)
            with pytest.raises(longboat.FleetError, match=f"bad/{name}|no checkpoint at"):
                fleet.load_model("bad")
        fleet.save_pserver_model("after")
    assert contents(box, "after") == contents(box, "before")


def test_a_checkpoint_of_other_tables_or_a_later_format_is_refused(box):
    with embedded(box.path, sums()) as fleet:
        fleet.save_pserver_model("model")
    for table, cause in [(sums(dim=3), "of 2 weights under sum in the"), (sums(1), "no table 1")]:
        with embedded(box.path, table) as fleet, pytest.raises(ValueError, match=cause):
            fleet.load_model("model")
    (box.path / "model/manifest.json").write_text(
        json.dumps({**manifest(box.path / "model"), "version": 2})
    )
    with embedded(box.path, sums()) as fleet:
        for call in (fleet.load_model, fleet.save_model):
            with pytest.raises(ValueError, match="has format version 2"):
                call("model")


def test_saves_stay_under_the_root_and_spare_other_files(box):
    root, outside = box.path / "root", box.path / "root-outside"
    (root / "mine").mkdir(parents=True)
    outside.mkdir()
    (root / "link").symlink_to(outside)
    (root / "dangling").symlink_to(outside / "new")
    (root / "mine/manifest.json").write_text("{}")
    with embedded(root, sums()) as fleet:
        for path in [
            "../root-outside",
            outside / "x",
            "link/x",
            "no/../../x",
            "dangling",
            "hdfs:/x",
            "",
        ]:
            for call in (fleet.save_pserver_model, fleet.load_model):
                with pytest.raises(ValueError, match=r"outside the servers' root|directory|path"):
                    call(path)
        with pytest.raises(ValueError, match="is not Longboat's"):
            fleet.save_pserver_model("mine")
        for path in [root / "模型/a b", ".", "."]:
            fleet.save_pserver_model(path)
    assert not list(outside.iterdir()) and (root / "mine/manifest.json").read_text() == "{}"


def test_servers_with_no_shared_dir_say_so(box):
    worker = "fleet.table(0).pull(range(99)); fleet.save_pserver_model('model')"
    apart = "opt_info['root'] = f'disk{fleet.server_index()}'"
    script = fleet_script(box, {"tables": [sums()]}, worker, before_server=apart)
    assert (
        "a directory that all of them share"
        in start_fleet(box, script, trainers=1).finish(1).report
    )
    assert not list(box.path.glob("disk*/model/*"))


@pytest.mark.release_build
def test_a_full_disk_leaves_the_last_checkpoint(box):
    worker = """
        table = fleet.table(0)
        table.push([1], [[0, 9, 9, 0, 0]])
        fleet.save_model("model", 2)
        table.push(np.arange(1, 99999), np.tile([0, 9, 9, 0, 0], (99998, 1)))
        try:
            fleet.save_model("model", 2)
        except FleetError as error:
            print(error)
        fleet.load_model("model")
        assert table.statistics()["rows"] == 1
    """
    limit = """
        import resource
        if fleet.server_index() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (99999, 99999))
    """
    tables = {"tables": [{"id": 0, "type": "ctr", "dim": 1}]}
    script = fleet_script(box, tables, worker, before_server=limit)
    job = start_fleet(box, script, trainers=1).finish()
    assert "cannot write" in job.out and "File too large" in job.out
    assert len(list((box.path / "model").iterdir())) == 2


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_in_the_middle_of_a_save_leaves_a_whole_checkpoint(box, victim):
    worker = """
        keys = np.arange(200000)
        while True:
            fleet.table(0).push(keys, np.ones((len(keys), 2)))
            fleet.save_pserver_model("model")
            tell("saved")
    """
    script = fleet_script(box, {"tables": [sums()]}, worker)
    # The launcher gives a rank that is saving all of this time, and the save cannot end.
    job = start_fleet(box, script, trainers=1, flags="--shutdown-timeout 0.2")
    box.told("saved")
    wait_until(lambda: len({path.parent for path in files_like(box.path, "save-*/table-*")}) > 1)
    os.kill(box.told(f"server.{victim}.0"), signal.SIGKILL)
    assert f"server {victim} was killed by SIGKILL" in job.finish(128 + signal.SIGKILL).report
    with embedded(box.path, sums()) as fleet:
        fleet.load_model("model")
        rows = fleet.table(0).pull(np.arange(200000))
        assert rows.min() == rows.max() >= 1
        fleet.save_pserver_model("model")
    assert len(list((box.path / "model").iterdir())) == 2


def test_periodic_saves_keep_the_last_few(box):
    options = {"checkpoint_dir": "saved", "checkpoint_interval": 0.01, "checkpoint_keep": 2}
    with embedded(box.path, sums(), checkpoint_incremental=True, **options) as fleet:
        fleet.table(0).push(KEYS, ONES)
        wait_until(lambda: list(box.path.glob("saved/manifest-*[5-9].json")))
        fleet.table(0).push(KEYS[:5], ONES[:5])
    assert len(list(box.path.glob("saved/manifest*"))) == 2
    with embedded(box.path, sums(), **options) as fleet:
        assert fleet.table(0).pull(KEYS)[:, 0].tolist() == [2] * 5 + [1] * (len(KEYS) - 5)


def test_a_save_keeps_as_many_as_there_were_and_the_tables_that_it_is_not_about(box):
    with embedded(box.path, sums(0), sums(1), checkpoint_dir="saved") as fleet:
        fleet.table(1).push([1], [[1, 0]])
        for _ in range(3):
            fleet.save_model("model", keep=3)
        fleet.save_one_table(0, "model")
        assert len(list(box.path.glob("model/manifest*"))) == 3
        flip_a_bit(box.path / "model/manifest.json")
        with pytest.raises(ValueError, match="only a save of everything may replace it"):
            fleet.save_one_table(0, "model")
    with embedded(box.path, sums(0), checkpoint_dir="saved", checkpoint_keep=1):
        pass
    assert contents(box, "saved")["table-1"]["keys"]


@pytest.mark.release_build
def test_a_save_does_not_hold_all_kept_manifests_in_memory(box):
    worker = """
        import re, shutil
        def peak():
            return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
        for table in fleet.table_ids():
            fleet.table(table).pull(np.arange(64))
        for _ in range(2):
            fleet.save_model("model", keep=2)
        for number in range(3, 43):
            shutil.copy("model/manifest.json", f"model/manifest-{number:08}.json")
        before = peak()
        fleet.save_model("model")
        growth = (peak() - before) / os.path.getsize("model/manifest.json")
        assert growth < 100, growth
    """
    opt_info = {"threads": 4, "tables": [sums(table) for table in range(25)]}
    box.run(fleet_script(box, opt_info, worker), program=[sys.executable], env=PACKAGE)


def test_pushes_that_are_refused_at_the_end_do_not_cost_the_last_save(box):
    options = {"mode": "half_async", "memory_limit": "64KiB", "checkpoint_dir": "saved"}
    with embedded(box.path, sums(), **options) as fleet:
        fleet.table(0).push([7], [[1, 2]])
        fleet.step()
        fleet.table(0).push(KEYS + 8, ONES)
        with pytest.raises(longboat.TableFull):
            fleet.stop()
    with embedded(box.path, sums(), **options) as fleet:
        assert fleet.table(0).pull([7]).tolist() == [[1, 2]]


@pytest.mark.parametrize(("own", "status", "row"), [(0, 1, [1, 2]), (3, 3, [0, 0])])
def test_a_failed_ticket_at_exit_leaves_the_last_save_to_the_scripts_own_status(
    box, own, status, row
):
    script = box.script(f"""
        from longboat import Fleet
        fleets = {{"one": Fleet(), "two": Fleet()}}
        for name, fleet in fleets.items():
            fleet.init_worker({{"tables": [{sums()}], "checkpoint_dir": name}})
            fleet.table(0).push([7], [[1, 2]])
        fleet.table(0).push_async([8], [[float("nan"), 0]])
        sys.exit({own})
    """)
    assert "NaN" in box.run(script, program=["python"], env=PACKAGE, status=status).err
    for name in ("one", "two"):
        with embedded(box.path, sums(), checkpoint_dir=name) as fleet:
            assert fleet.table(0).pull([7]).tolist() == [row]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("fleet.table(0).push_async([8], [[float('nan'), 0]])", "NaN"),
        ("os.mkdir('saved/.longboat-lock')", "the last save failed"),
    ],
)
def test_the_failure_of_a_fleet_that_is_dropped_fails_the_script(box, failure, cause):
    script = box.script(f"""
        import gc
        from longboat import Fleet
        def main():
            fleet = Fleet()
            fleet.init_worker({{"tables": [{sums()}], "checkpoint_dir": "saved"}})
            {failure}
        main()
        gc.collect()
    """)
    assert cause in box.run(script, program=["python"], env=PACKAGE, status=1).err


def test_a_failed_pull_of_a_fleet_that_is_dropped_is_no_failure(box):
    script = box.script(f"""
        from longboat import Fleet
        fleet = Fleet()
        fleet.init_worker({{"tables": [{sums()}], "memory_limit": "64KiB"}})
        tickets = [fleet.table(0).pull_async(range(10**5)) for _ in range(2)]
        try:
            tickets[0].wait()
        except Exception as error:
            print(type(error).__name__)
        del fleet, tickets
    """)
    assert box.run(script, program=["python"], env=PACKAGE).out == "TableFull\n"


@pytest.mark.parametrize("mode", ["async", "half_async"])
def test_a_failed_last_save_is_not_hidden_behind_a_refused_push(box, mode):
    options = {"mode": mode, "memory_limit": "64KiB", "checkpoint_dir": "saved"}
    with embedded(box.path, sums(), **options) as fleet:
        fleet.table(0).push_async(KEYS, ONES)
        (box.path / "saved/.longboat-lock").mkdir()
        with pytest.raises(longboat.FleetError, match="the last save failed"):
            fleet.stop()


def test_servers_do_not_begin_afresh_beside_earlier_saves_or_with_nowhere_to_save(box):
    for _ in range(2):
        with embedded(box.path, sums(), checkpoint_dir="saved"):
            pass
    (box.path / "saved/manifest.json").unlink()
    box.touch("file")
    for directory, cause in [
        ("saved", r"copy \S+00001.json over"),
        ("file", "cannot keep checkpoints"),
    ]:
        with pytest.raises(ValueError, match=cause), embedded(
            box.path, sums(), checkpoint_dir=directory
        ):
            pass


def test_a_full_table_that_evicts_loads_on_other_threads(box):
    for threads in (2, 3):
        options = {"threads": threads, "memory_limit": 100000, "evict": True}
        with embedded(box.path, sums(), checkpoint_dir="saved", **options) as fleet:
            assert (fleet.table(0).statistics()["rows"] > 2500) == (threads == 3)
            fleet.table(0).pull(KEYS)


def test_a_merge_loses_no_push_to_other_rows(box):
    with embedded(box.path, sums()) as fleet, ThreadPoolExecutor() as threads:
        fleet.table(0).push(KEYS, ONES)
        fleet.save_model("model")
        merges = threads.submit(lambda: [fleet.load_model("model", merge=True) for _ in range(5)])
        pushes = 0
        while not merges.done():
            fleet.table(0).push([-1], [[1, 0]])
            pushes += 1
        merges.result()
        assert fleet.table(0).pull([-1])[0, 0] == pushes


def test_a_load_that_was_given_up_is_not_done_later(box):
    worker = """
        import fcntl, re, threading
        fleet.save_model("model")
        fleet.table(0).pull([1])
        # A load waits for this lock, as it would for a save that is deleting old files.
        directory = os.open("model", os.O_RDONLY)
        fcntl.flock(directory, fcntl.LOCK_EX)
        def interrupt():
            waiter = f"-> FLOCK .*:{os.fstat(directory).st_ino} "
            while not re.search(waiter, Path("/proc/locks").read_text()):
                time.sleep(0.005)
            os.kill(os.getpid(), signal.SIGINT)
        try:
            threading.Thread(target=interrupt).start()
            fleet.load_model("model")
        except KeyboardInterrupt:
            os.close(directory)
        fleet.save_pserver_model("after")
        assert fleet.table(0).statistics()["rows"] == 1
    """
    run_fleet(box, {"tables": [sums()]}, worker, trainers=1)


def test_a_load_takes_the_save_that_another_job_commits_meanwhile(box):
    def save(value):
        with embedded(box.path, sums()) as fleet:
            fleet.table(0).push(KEYS, value * ONES)
            fleet.save_model("model")

    def connections_to(port):
        rows = map(str.split, box.read("/proc/net/tcp").splitlines())
        return {row[1] for row in rows if row[2] == f"0100007F:{port:04X}" and row[3] == "01"}

    worker = """
        tell("port", int(os.environ["PADDLE_PSERVERS_IP_PORT_LIST"].split(":")[-1]))
        wait_for("load")
        fleet.load_model("model")
        assert (fleet.table(0).pull(np.arange(20000)) == 2).all()
    """
    save(1)
    job = start_fleet(box, fleet_script(box, {"tables": [sums()]}, worker), trainers=1)
    port, server = box.told("port"), box.told("server.1.0")
    before = connections_to(port)
    os.kill(server, signal.SIGSTOP)
    wait_until(lambda: state_of(server) == "T")
    box.touch("load")
    # Server 0 has read the manifest once it connects to server 1.
    wait_until(lambda: connections_to(port) - before)
    save(2)
    os.kill(server, signal.SIGCONT)
    job.finish()


def test_no_file_is_deleted_while_a_checkpoint_is_being_read(box):
    with embedded(box.path, sums()) as fleet:
        fleet.table(0).pull(KEYS)
        fleet.save_model("model")
        (first,) = box.path.glob("model/save-*")
        reader = os.open(box.path / "model", os.O_RDONLY)
        fcntl.flock(reader, fcntl.LOCK_SH)
        fleet.save_model("model")
        assert len(list(first.iterdir())) == 2
        os.close(reader)
        fleet.save_model("model")
        assert not first.exists()
