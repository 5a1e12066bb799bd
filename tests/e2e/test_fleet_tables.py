"""The Python API on a worker with an embedded server, as in a notebook."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from fleets import embedded, sums

import longboat

DESC = """
server_param { downpour_server_param {
  downpour_table_param { table_id: 0 table_class: "DownpourSparseTable" shard_num: 16
    accessor { accessor_class: "DownpourCtrAccessor" fea_dim: 5 embedx_dim: 2 embedx_threshold: 2
      sparse_sgd_param { learning_rate: 0.1 weight_bounds: -5 weight_bounds: 5 }
      downpour_accessor_param { delete_threshold: 0.5 show_click_decay_rate: 0.5 }
      table_accessor_save_param { param: 1 converter: "touch ran" } } }
  downpour_table_param { table_id: 1 table_class: "DownpourDenseTable" type: PS_DENSE_TABLE
    accessor { accessor_class: "DownpourDenseValueAccessor"
      dense_sgd_param { name: "naive" naive { learning_rate: 0.5 } } } } } }
"""


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("naive", [-0.1, 0.3]),
        ("adagrad", [-0.046004, 0.13801]),
        ("std_adagrad", [-0.049019, 0.13169]),
        ("adam", [-0.002, 0.002]),
    ],
)
def test_the_rules_give_paddles_values(tmp_path, rule, expected):
    table = {"id": 0, "type": "ctr", "dim": 2, "rule": rule, "initial_range": 0}
    with embedded(tmp_path, {**table, "embedx_threshold": 0}) as fleet:
        for _ in range(3):  # the first push earns the embedx, and its gradient is dropped
            fleet.table(0).push([9], [[1, 2, 0, 0, 1, -3]])
        assert fleet.table(0).pull([9])[0, 3:] == pytest.approx(expected, rel=1e-4)


def test_every_key_is_ordinary_and_repeats_are_summed_first(tmp_path):
    with embedded(tmp_path, {"id": 0, "dim": 2, "initial_range": 0}) as fleet:
        table = fleet.table(0)
        table.push([0, 2**64 - 1, 0], [[1, 0], [0, 1], [2, 0]])
        rows = table.pull(np.array([[0, -1], [-1, 5]]))
        assert rows.dtype == np.float32 and rows.shape == (2, 2, 2)
        assert rows.reshape(4, 2) == pytest.approx(
            np.array([[-3, 0], [0, -1], [0, -1], [0, 0]]) / 20
        )
        assert table.pull(np.arange(10, dtype=np.uint8)[::5])[0] == pytest.approx([-0.15, 0])
        assert table.pull([]).shape == (0, 2) and table.pull(0).shape == (2,)
        table.push([], [])
        assert table.statistics()["rows"] == 3


def test_first_values_depend_only_on_the_seed_and_the_key(tmp_path):
    table = {"id": 0, "dim": 4, "initial_range": 0.5, "seed": 11}
    keys = np.arange(1000) << 32
    with embedded(tmp_path, table, {**table, "id": 1, "seed": 12}, threads=1) as fleet:
        peeked = fleet.table(0).pull(keys, create=False)
        assert fleet.table(0).statistics()["rows"] == 0
        assert not np.array_equal(peeked, fleet.table(1).pull(keys))
    with embedded(tmp_path, {**table, "id": 7}, threads=3) as fleet:
        assert np.array_equal(fleet.table(7).pull(keys[::-1])[::-1], peeked)
    assert 0.49 < np.abs(peeked).max() <= 0.5 and abs(peeked.mean()) < 0.02


@pytest.mark.parametrize("mode", ["async", "half_async", "sync", "geo"])
def test_a_bad_batch_changes_nothing(tmp_path, mode):
    with embedded(tmp_path, sums(), {"id": 1, "size": 2}, mode=mode, geo_steps=1) as fleet:
        table, good = fleet.table(0), np.ones((3, 2))
        for keys, grads, cause in [
            ([1, 2, 3], [[1, 1], [1, 1], [1, np.nan]], "NaN"),
            ([1, 2, 3], good * -np.inf, "infinity"),
            ([1, 2, 3], good.T, r"shape \(3, 2\)"),
            ([1, 2, 3], good.ravel(), "shape"),
            ([1.0, 2, 3], good, "integers"),
            ([1, 2, 2**64], good, "integers"),
            ([1, 2, 3], good.astype(complex), "real numbers"),
        ]:
            with pytest.raises(ValueError, match=cause):
                table.push(keys, grads)
        with pytest.raises(ValueError, match="has 2 elements, not 3"):
            fleet.dense(1).push([1, 2, 3])
        fleet.step()
        assert table.statistics()["rows"] == 0 and not fleet.dense(1).pull().any()


@pytest.mark.parametrize(
    ("opt_info", "cause"),
    [
        (None, 'give it "tables"'),
        ({"tables": []}, "describes no tables"),
        ({"fleet_desc": "worker_class: 'x'"}, "describes no table"),
        ({"fleet_desc": "\n\nserver_param { wrong: 1 }"}, "line 3"),
        ({"tables": [{"id": 0, "dim": 2, "learnin_rate": 1}]}, "did you mean learning_rate"),
        ({"tables": [{"id": 0, "dim": 2, "learning_rate": float("nan")}]}, "must be a number"),
        ({"tables": [sums(), sums()]}, "another for each table"),
        ({"tables": [sums()], "mode": "fast"}, "one of async, half_async, sync, geo"),
        ([sums()], "must be a dict"),
    ],
)
def test_a_wrong_opt_info_is_explained_and_can_be_put_right(opt_info, cause):
    fleet = longboat.Fleet()
    with pytest.raises(longboat.InvalidRequest, match=cause):
        fleet.init_worker(opt_info)
    fleet.init_worker({"tables": [sums(dim=np.int64(3), weight_bounds=(-np.inf, 1))]})
    assert fleet.table(0).dim == 3
    fleet.stop()


def test_calls_out_of_turn_say_what_to_do():
    fleet = longboat.Fleet()
    assert (fleet.is_first_worker(), fleet.worker_num(), fleet.is_server()) == (True, 1, False)
    with pytest.raises(ValueError, match="call init_worker first"):
        fleet.table(0)
    with pytest.raises(ValueError, match="so it calls init_worker"):
        fleet.init_pserver({"tables": [sums()]})
    fleet.init_worker({"tables": [sums()]})
    fleet.barrier_all()
    table = fleet.table(0)
    for call, cause in [(fleet.dense, "use fleet.table"), (lambda _: fleet.table(5), "no table 5")]:
        with pytest.raises(ValueError, match=cause):
            call(0)
    fleet.stop()
    fleet.stop()
    with pytest.raises(ValueError, match="has been stopped"):
        table.pull([1])


def test_a_fleet_desc_trains_shrinks_and_clears(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "desc").write_text(DESC)
    with embedded(tmp_path, fleet_desc="desc", program_configs={1: object()}) as fleet:
        assert "converters and deconverters are never run" in capfd.readouterr().err
        fleet.init_pserver_model(dense={1: np.array([[1, 2], [3, 4]])})
        fleet.dense(1).push([2, 2, 2, 2])
        assert fleet.dense(1).pull().tolist() == [0, 1, 2, 3]

        table = fleet.table(0)
        assert (table.kind, table.dim, table.push_dim) == ("ctr", 5, 6)
        assert not table.pull([1]).any() and table.statistics()["rows"] == 0
        table.push(
            [0, 1, 2, 2], [[7, 1, 1, 1, 0, 0], [7, 1, 0, 1, 0, 0], *[[7, 1, 1, 1, 0, 0]] * 2]
        )
        assert table.pull([0, 2])[:, :3] == pytest.approx(np.array([[0, 0, 0], [2, 2, -0.1]]))
        fleet.print_table_stat(0)
        assert capfd.readouterr().out == "table id: 0, feasign size: 2, mf size: 1\n"
        fleet.save_model("delta", mode=1)
        fleet.shrink_sparse_table()
        assert table.statistics()["rows"] == 1 and table.pull([2])[0, 0] == 1
        fleet.shrink_dense_table(np.e, 2, table_id=1, batch_size=slice(2, 4), batch_sum=slice(0, 2))
        fleet.clear_model()
        assert table.statistics()["rows"] == 0 and fleet.dense(1).pull().tolist() == [2, 1, 2, 3]
    assert not (tmp_path / "ran").exists()


def test_tickets_keep_their_order_and_their_arrays(tmp_path):
    with embedded(tmp_path, sums(), {"id": 1, "size": 1, "rule": "sum"}) as fleet:
        table, keys, grads = fleet.table(0), np.arange(5000), np.ones((5000, 2), np.float32)
        pulls = []
        for _ in range(100):
            grads[:] = 1
            table.push_async(keys, grads)
            grads[:] = np.nan
            fleet.dense(1).push_async([1])
            pulls.append(table.pull_async(keys[:3]))
        assert (table.pull(keys) == 100).all() and pulls[-1].done()
        assert [ticket.wait()[2, 1] for ticket in pulls] == list(range(1, 101))
        assert fleet.dense(1).pull_async().wait() == [100]

        with pytest.raises(ValueError, match="NaN"):
            table.push_async(keys, grads).wait()
        fleet.flush()
        table.push_async(keys, grads)
        with pytest.raises(ValueError, match="NaN"):
            fleet.barrier_worker()


def test_failures_that_were_waited_for_do_not_crowd_out_one_that_was_not(tmp_path):
    with embedded(tmp_path, sums(0), sums(1)) as fleet:
        fleet.table(0).push_async([1], [[np.nan, 0]])
        for _ in range(1100):
            with pytest.raises(ValueError, match="table 1"):
                fleet.table(1).push_async([1], [[np.nan, 0]]).wait()
        with pytest.raises(ValueError, match="table 0"):
            fleet.flush()


def test_a_memory_limit_refuses_new_rows_or_evicts_the_coldest(tmp_path):
    hot = np.arange(100)
    with embedded(tmp_path, sums(), memory_limit="1MiB") as fleet:
        fleet.table(0).pull(hot)
        with pytest.raises(longboat.TableFull, match=r"table 0 is full.*raise the memory limit"):
            fleet.table(0).pull(np.arange(10**6))
        fleet.table(0).push(hot, np.ones((100, 2)))
    with embedded(tmp_path, sums(), memory_limit=2**20, evict=True) as fleet:
        table = fleet.table(0)
        for start in range(1000, 200000, 1000):
            table.push(hot, np.ones((100, 2)))
            table.pull(np.arange(start, start + 1000))
        assert table.statistics()["bytes"] <= 2**20 and table.statistics()["evicted"] > 150000
        assert (table.pull(hot) == 199).all()


def test_half_async_threads_meet_in_each_step(tmp_path):
    with embedded(tmp_path, sums(), mode="half_async") as fleet:
        table, seen = fleet.table(0), {}

        def train(steps):
            seen[steps] = []
            for _ in range(steps):
                table.push([1], [[1, 0]])
                fleet.step()
                seen[steps].append(table.pull([1])[0, 0])
            fleet.finish_steps()

        fleet.set_step_threads(2)
        threads = [threading.Thread(target=train, args=[steps]) for steps in (2, 4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert seen == {2: [2, 4], 4: [2, 4, 5, 6]}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_does_no_harm(tmp_path):
    with embedded(tmp_path, sums()) as fleet:
        table = fleet.table(0)
        if (child := os.fork()) == 0:
            try:
                fleet.stop()
                table.pull([1])
            except ValueError as error:
                os._exit(7 if "forked child" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert table.pull([1]).shape == (1, 2)


@pytest.mark.parametrize("mode", ["half_async", "sync"])
def test_a_step_whose_pushes_are_refused_says_so_and_the_next_is_whole(tmp_path, mode):
    with embedded(tmp_path, sums(), mode=mode, memory_limit=10000) as fleet:
        fleet.table(0).push(np.arange(10000), np.ones((10000, 2)))
        with pytest.raises(longboat.TableFull):
            fleet.step()
        fleet.table(0).push([1], [[1, 0]])
        fleet.step()
        assert fleet.mode() == mode and fleet.table(0).pull([1]).tolist() == [[1, 0]]


def test_a_fleet_that_is_dropped_or_replaced_saves_first(tmp_path):
    def train():
        fleet = longboat.Fleet()
        fleet.init_worker({"tables": [sums()], "checkpoint_dir": tmp_path, "mode": "geo"})
        fleet.table(0).push([1], [[1, 0]])
        return fleet.table(0)

    assert [train().pull([1])[0, 0] for _ in range(2)] == [1, 2]
    tables = [train() for _ in range(2)]
    assert tables[1].pull([1])[0, 0] == 4
    with pytest.raises(ValueError, match="has been stopped"):
        tables[0].pull([1])


@pytest.mark.parametrize(("transport", "is_shared"), [("", True), ("auto", True), ("TCP", False)])
def test_rows_pass_through_shared_memory_unless_told_not_to(
    tmp_path, monkeypatch, transport, is_shared
):
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:lb-rows")

    monkeypatch.setenv("LONGBOAT_PS_TRANSPORT", transport)
    before = mappings()
    with embedded(tmp_path, sums()) as fleet:
        fleet.table(0).push([7], [[1, 2]])
        assert fleet.table(0).pull([7]).tolist() == [[1, 2]]
        assert (mappings() > before) == is_shared
    assert mappings() <= before


def test_an_unknown_transport_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGBOAT_PS_TRANSPORT", "rdma")
    with pytest.raises(longboat.FleetError, match="can be auto or tcp"), embedded(tmp_path, sums()):
        pass


def test_the_command_and_the_package_name_one_version(box):
    assert box.run("--version").out == f"longboat {longboat.__version__}\n"
