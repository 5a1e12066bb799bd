"""Nodes, coordinators and etcd members are killed and cut off while PyTorch trains."""

import signal

import pytest
from harness import column, wait_until
from nodes import Nodes, await_words

TIMEOUT = "--node-timeout 10"

# A worker leaves a mark every few milliseconds for as long as it lives, even inside a collective.
# One that is cut off also ignores SIGTERM, so that it has to be killed in time.
TRAINER = """
import threading
GENERATION, NODE = int(os.environ["LONGBOAT_GENERATION"]), os.environ["NODE"]
marks = os.open(f"alive.{GENERATION}.{NODE}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
def keep_marking():
    while os.write(marks, b"%f\\n" % time.monotonic()):
        told = signal.sigtimedwait([signal.SIGTERM], 0.01)
        if told and not os.path.exists(f"stubborn.{GENERATION}.{NODE}"):
            os._exit(143)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
threading.Thread(target=keep_marking, daemon=True).start()

import torch, torch.distributed as dist, torch.distributed.nn
dist.init_process_group("gloo")
torch.manual_seed(0)
truth, network = torch.randn(8, 1), torch.nn.Linear(8, 1)
first = 0
if os.path.exists("saved"):
    first, state = torch.load("saved")
    network.load_state_dict(state)
model = torch.nn.parallel.DistributedDataParallel(network)
for step in range(first, 10**9):
    inputs = torch.randn(16, 8, generator=torch.manual_seed(step * 10 + RANK))
    loss = (model(inputs) - inputs @ truth).square().mean()
    loss.backward()
    with torch.no_grad():
        for weights in network.parameters():
            weights -= 0.02 * weights.grad
            weights.grad = None
    if RANK == 0:
        torch.save((step + 1, network.state_dict()), f"saving.{GENERATION}")
        os.replace(f"saving.{GENERATION}", "saved")
        tell("progress", {"step": step, "loss": loss.item()})
    if step == first + 5:
        tell(f"run.{GENERATION}.{os.getpid()}", {**os.environ, "first": first, "pid": os.getpid()})
    done = torch.tensor([float(os.path.exists("finish") and step > 300)])
    dist.all_reduce(done)
    if done:
        break
    time.sleep(0.005)
dist.barrier()
del model, loss  # as examples/train_torch.py explains
dist.destroy_process_group()
"""


class Training(Nodes):
    def __init__(self, box, network, line):
        super().__init__(box, f"{line} {TIMEOUT}", TRAINER)
        self.hosts = {name: network.host() for name in "abc"}
        self.latest = -1

    def launch(self, names):
        for name in names:
            self.join(name, program=self.hosts[name].longboat)

    def cut_off(self, name):
        self.box.touch(f"stubborn.{self.latest}.{name}")
        self.hosts[name].cut_off()

    def goes_on_with(self, names):
        """Waits until a later generation of just these nodes, in this order, is training."""

        def trains():
            numbers = {int(path.name.split(".")[1]) for path in self.box.path.glob("run.*")}
            later = [number for number in numbers if number > self.latest]
            return [
                number
                for number in later
                if len(list(self.box.path.glob(f"run.{number}.*"))) == len(names)
                and self.generation(number, len(names))[0]["WORLD_SIZE"] == str(len(names))
            ]

        is_first = self.latest < 0
        self.latest = max(wait_until(trains))
        workers = self.generation(self.latest, len(names))
        assert "".join(column(workers, "NODE")) == names
        assert set(column(workers, "LONGBOAT_RESTART_COUNT")) == {"0"}
        assert is_first or workers[0]["first"] > 0
        return workers

    def ends_well(self):
        self.finish()
        assert self.box.told("progress")["loss"] < 1e-3
        spans = {}
        for path in self.box.path.glob("alive.*"):
            marks = spans.setdefault(int(path.name.split(".")[1]), [])
            marks += map(float, path.read_text().split())
        in_order = [spans[number] for number in sorted(spans) if spans[number]]
        assert all(max(earlier) < min(later) for earlier, later in zip(in_order, in_order[1:]))


def test_nodes_are_killed_and_cut_off(box, network):
    job = Training(box, network, "torchrun --nnodes 2:3 --master-addr 10.77.0.1")
    job.launch("abc")
    job.goes_on_with("abc")
    job.kill("b")
    job.goes_on_with("ac")
    job.launch("b")
    job.goes_on_with("acb")
    job.cut_off("c")
    job.goes_on_with("ab")
    assert "killing rank 1" in job.jobs["c"].err
    job.hosts["c"].reconnect()
    job.goes_on_with("abc")
    job.ends_well()


def test_the_coordinator_is_killed_and_cut_off(box, network):
    head = network.host()
    job = Training(box, network, f"run --nnodes 2 --elastic_level 0 --master {head.address}:7000")
    coordinator = box.start("coordinator --master 7000", program=head.longboat)
    job.launch("ab")
    job.goes_on_with("ab")
    coordinator.send(signal.SIGKILL)
    coordinator.finish(-signal.SIGKILL)
    await_words(job.jobs["b"], "lost the coordinator")
    coordinator = box.start("coordinator --master 7000", program=head.longboat)
    job.goes_on_with("ab")
    head.cut_off()
    for node in job.jobs.values():
        await_words(node, "it stopped answering")
    head.reconnect()
    job.goes_on_with("ab")
    job.ends_well()
    coordinator.finish()


def test_an_elected_coordinator_is_killed_and_cut_off(box, network, new_etcd):
    etcd = new_etcd(3).start()
    job = Training(box, network, f"run --nnodes 1:3 --job_id j --master etcd://{etcd.endpoints}")
    job.launch("abc")
    job.goes_on_with("abc")
    job.kill("a")
    job.goes_on_with("bc")
    elected = etcd.get("/longboat/j/coordinator")["host"]
    leader, other = sorted("bc", key=lambda name: job.hosts[name].address != elected)
    job.cut_off(leader)
    job.goes_on_with(other)
    assert etcd.get("/longboat/j/generation")["generation"] == job.latest
    job.hosts[leader].reconnect()
    job.launch("a")
    wait_until(lambda: "this is node" in job.jobs["a"].err)
    job.ends_well()


@pytest.mark.parametrize("fault", ["killed", "cut off"])
def test_an_etcd_member_is_lost_and_training_does_not_notice(box, network, new_etcd, fault):
    """It is both etcd's leader and the member that the nodes call first."""
    etcd = new_etcd(3).start()
    lost = etcd.leader()
    endpoints = f"{lost.address},{etcd.endpoints}"
    job = Training(
        box, network, f"torchrun --nnodes 1:2 --rdzv-backend etcd --rdzv-endpoint {endpoints}"
    )
    job.line += " --node-timeout 20"
    job.launch("ab")
    job.goes_on_with("ab")
    lease = etcd.lease_of("/longboat/none/coordinator")
    etcd.kill(lost) if fault == "killed" else etcd.cut_off(lost)
    etcd.await_renewals(lease, 2)
    assert all("lost" not in node.err for node in job.jobs.values())
    job.kill("a")
    job.goes_on_with("b")
    assert job.latest == 1
    job.ends_well()
