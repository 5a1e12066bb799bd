"""--on-event in a job whose coordinator is elected."""

from harness import read_events
from nodes import Nodes


def test_events_go_on_when_the_coordinators_node_is_lost(box, network, new_etcd):
    record = box.shell_script("cat >> heard", "record.sh")
    master = f"etcd://{new_etcd(1).start().endpoints}"
    nodes = Nodes(box, f"run --master {master} --nnodes 2:3 --on-event {record}")
    for name in "abc":
        nodes.join(name, program=network.host().longboat)
    (run_id,) = {worker["LONGBOAT_RUN_ID"] for worker in nodes.generation(0, 3)}
    nodes.kill("a")
    nodes.generation(1, 2)
    nodes.finish()
    heard = [(event["event"], event["run_id"]) for event in read_events(box.path / "heard")]
    assert heard == [
        (name, run_id) for name in ("membership_changed", "job_restarted", "job_ended")
    ]
