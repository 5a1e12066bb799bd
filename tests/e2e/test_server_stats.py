"""The statistics that a parameter server reports to its launcher."""

from fleets import await_server, fleet_script, start_fleet, sums

WORKER = """
    table = fleet.table(0)
    table.push(np.arange(100), np.ones((100, 2)))
    pulls = 0
    while not os.path.exists("rest"):
        table.pull(np.arange(30))
        pulls += 1
        time.sleep(0.001)
    tell("pulls", pulls)
    wait_for("finish")
"""


def test_a_server_counts_its_rows_and_keys(box):
    script = fleet_script(box, {"tables": [sums()], "threads": 2}, WORKER)
    job = start_fleet(box, script, servers=1, trainers=1)
    box.told("server.0.0")
    await_server(box, lambda server: server["pulled_keys_per_second"] > 0)
    box.touch("rest")
    pulled = 30 * box.told("pulls")
    idle = await_server(
        box, lambda s: (s["pulled_keys"], s["pulled_keys_per_second"]) == (pulled, 0)
    )
    assert (idle["rows"], idle["pushed_keys"], idle["pushed_keys_per_second"]) == (100, 100, 0)
    assert idle["bytes"] >= 100 * 16
    assert (idle["last_save_age"], idle["failed_saves"], idle["save_error"]) == (None, 0, None)
    box.touch("finish")
    job.finish()
