"""Injecting each kind of fault, and undoing it."""

import json
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from signal import SIGCONT, SIGKILL, SIGSTOP

import procfs
from harness import wait_until

# Longer than a lost worker's grace, and than a slow disk takes to count as hung.
LONG_CUT_SECONDS, LONG_HANG_SECONDS = 4, 6


class Missed(Exception):
    """There was no live target, so the fault does not count."""


@dataclass
class Blow:
    target: str
    is_felt: Callable[[], object]
    heal: Callable[[], object] = lambda: None
    can_heal: Callable[[], object] = lambda: True
    keep_up: Callable[[], object] = lambda: None  # for a fault that would wear off
    bury: Callable[[], object] = lambda: None  # what a dead host takes with it
    holds: object = None  # the node or the like, which no other fault may have meanwhile
    is_harmless: bool = False  # training must go on while it lasts
    is_absence: bool = False  # training must go on if the job can do without what it holds
    killed: int | None = None  # the worker that a report must blame
    # How a job that may not restart must end, and a pattern for its last words.
    statuses: tuple = ()
    words: str = ""


class Striker:
    """Has a method for each kind of fault."""

    def __init__(self, bed, pick, held, paused=None):
        """`paused` is a worker that is being kept in the middle of a save."""
        self.bed, self.pick, self.held, self.paused = bed, pick, held, paused

    def release_paused(self):
        procfs.send(filter(None, [self.paused]), SIGCONT)

    def is_live(self, pid):
        return pid == self.paused or procfs.is_live(pid)

    def strike(self, kind):
        return getattr(self, kind.replace(" ", "_"))()

    def choose(self, targets):
        if not targets:
            raise Missed
        return targets[self.pick % len(targets)]

    def free(self, nodes):
        return [node for node in nodes if node not in self.held and procfs.is_live(node.pid)]

    def worker(self, role):
        nodes = self.free(self.bed.launchers)
        return self.choose([pid for node in nodes for pid in node.workers(role, self.is_live)])

    def node(self):
        return self.choose(self.free(self.bed.launchers))

    def mortal_node(self):
        return self.choose(
            self.free(self.bed.launchers[: -1 if self.bed.job.spares_elder else None])
        )

    def working_nodes(self):
        return [node for node in self.free(self.bed.launchers) if node.attempt()]

    def coordinator(self):
        return self.choose(self.free(filter(None, [self.bed.coordinator()])))

    def hit(self, pids, number):
        if not pids or not self.is_live(pids[0]):
            raise Missed
        if number == SIGSTOP and self.paused in pids:
            self.paused = None
        procfs.send(pids, number)

    def ends_attempt(self):
        trainers = self.bed.trainers()
        return lambda: procfs.are_gone(trainers)

    def kill_worker(self, role):
        pid = self.worker(role)
        self.hit([pid], SIGKILL)
        words = rf"job failed: .* was killed by SIGKILL.*\n.* pid {pid},"
        return Blow(
            f"pid {pid}", lambda: procfs.are_gone([pid]), killed=pid, statuses=(137,), words=words
        )

    def stop_worker(self, role):
        """Only the launcher ends this."""
        pid = self.worker(role)
        self.hit([pid], SIGSTOP)
        words = rf"job failed: it hung.*\n.*stopped.*\n.* pid {pid},"
        return Blow(f"pid {pid}", lambda: procfs.are_gone([pid]), statuses=(124,), words=words)

    def kill_trainer(self):
        return self.kill_worker("trainer")

    def stop_trainer(self):
        return self.stop_worker("trainer")

    def crash_trainer(self):
        """It raises an exception, and leaves by its exit handlers."""
        pid = self.worker("trainer")
        self.hit([pid], signal.SIGALRM)
        words = rf"job failed: .*\n.* pid {pid},(.*\n)+.*a bad batch"
        return Blow(f"pid {pid}", lambda: procfs.are_gone([pid]), statuses=(1,), words=words)

    def terminate_server(self):
        pid = self.worker("server")
        self.hit([pid], signal.SIGTERM)
        words = rf"job failed: .* (143|SIGTERM).*\n.* pid {pid},"
        return Blow(f"pid {pid}", lambda: procfs.are_gone([pid]), statuses=(143,), words=words)

    def kill_server(self):
        return self.kill_worker("server")

    def stop_server(self):
        return self.stop_worker("server")

    def absence_of(self, node, heal):
        """It is felt when another launcher no longer counts the node in."""
        others = [other for other in self.free(self.bed.launchers) if other is not node]
        lost = self.bed.launchers if node is self.bed.head else [node]

        def is_felt():
            return not others or not {n.pid for n in lost} <= set(others[0].roll_call())

        blow = Blow(node.name, is_felt, heal, holds=node, is_absence=True, statuses=(124, 125))
        rank = (node.attempt() or {}).get("node_rank")
        # A node that has nothing left to run waits for a silent coordinator, as for a lone one.
        blow.words = (
            f"job failed: node {rank} .*was lost"
            f"|cannot reach the coordinator at {re.escape(node.host.address)}:"
        )
        return blow

    def end(self, node, pids, number):
        """What the launcher had started must end by itself before it is started again."""
        blow = self.absence_of(node, node.start)
        tree = procfs.tree_of(node.pid)
        self.hit(pids, number)
        node.is_down = True
        blow.can_heal = lambda: node.process.poll() is not None and procfs.are_gone(tree)
        return blow

    def kill_launcher(self):
        node = self.mortal_node()
        return self.end(node, [node.pid], SIGKILL)

    def kill_supervisor(self):
        node = self.mortal_node()
        return self.end(node, node.own_processes()[1:], SIGKILL)

    def terminate(self, node, pids):
        rank = (node.attempt() or {}).get("node_rank")
        blow = self.end(node, pids, signal.SIGTERM)
        blow.statuses, blow.words = (143,), f"node {rank} .* received SIGTERM"
        return blow

    def terminate_launcher(self):
        node = self.mortal_node()
        return self.terminate(node, [node.pid])

    def terminate_host(self):
        """As a scheduler does, with one signal for each process."""
        node = self.mortal_node()
        return self.terminate(node, procfs.tree_of(node.pid))

    def kill_all_on(self, node):
        """As when a container is killed, whose temporary files go with it."""

        def bury():
            for path in (node.disk.path / "tmp").iterdir() if node.disk else []:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

        blow = self.end(node, procfs.tree_of(node.pid), SIGSTOP)
        procfs.send(reversed(procfs.tree_of(node.pid)), SIGKILL)
        blow.bury = bury
        return blow

    def kill_host(self):
        return self.kill_all_on(self.mortal_node())

    def kill_coordinator(self):
        return self.kill_all_on(self.coordinator())

    def stop_supervisor_of(self, node):
        pids = node.own_processes()[-1:]
        blow = self.absence_of(node, lambda: procfs.send(pids, SIGCONT))
        self.hit(pids, SIGSTOP)
        return blow

    def stop_supervisor(self):
        return self.stop_supervisor_of(self.node())

    def stop_coordinator(self):
        return self.stop_supervisor_of(self.coordinator())

    def freeze_host(self):
        """As when a virtual machine is paused. It may hold a lock that a save waits for."""
        node = self.node()
        blow = self.absence_of(node, lambda: procfs.send(frozen, SIGCONT))
        self.hit(procfs.tree_of(node.pid), SIGSTOP)
        frozen = procfs.tree_of(node.pid)
        procfs.send(frozen, SIGSTOP)
        self.bed.note("frozen", pids=frozen)
        blow.is_absence = False
        return blow

    def cut_off(self, node):
        blow = self.absence_of(node, node.host.reconnect)
        node.host.cut_off()
        return blow

    def cut_off_host(self):
        return self.cut_off(self.node())

    def cut_off_coordinator(self):
        return self.cut_off(self.coordinator())

    def filter_packets(self, node, match, verdict):
        def has_caught_some():
            listing = subprocess.check_output([*node.host.enter, "nft", "-j", "list", "ruleset"])
            (rule,) = (item["rule"] for item in json.loads(listing)["nftables"] if "rule" in item)
            return rule["expr"][-2]["counter"]["packets"] > 2

        node.host.firewall(f"iifname net1 {match} counter {verdict}")
        return Blow(node.name, has_caught_some, node.host.firewall, holds=node)

    def drop_packets(self):
        return self.filter_packets(self.node(), "meta l4proto tcp", "drop")

    def reset_connections(self):
        """New ones are let through: a refusal would rightly be taken for the host's death."""
        node = self.choose(self.working_nodes())
        # Not every packet, or it would always be a step's first request.
        match = "tcp flags & (syn | psh) == psh numgen random mod 4 == 0"
        return self.filter_packets(node, match, "reject with tcp reset")

    def cut_one_way(self):
        nodes = self.working_nodes()
        deaf, mute = self.choose([(a, b) for a in nodes for b in nodes if a is not b])
        is_felt = self.ends_attempt()
        blow = self.filter_packets(deaf, f"ip saddr {mute.host.address}", "drop")
        blow.target, blow.is_felt = f"{mute.name} to {deaf.name}", is_felt
        return blow

    def cut_off_server_0(self):
        """From one trainer. The trainers beat meanwhile, so that the job does not count as hung."""
        variables = procfs.variables_of(self.worker("trainer"))
        address, _, port = (
            variables.get("PADDLE_PSERVERS_IP_PORT_LIST", "").split(",")[0].partition(":")
        )
        node = self.choose([n for n in self.working_nodes() if port and n.host.address != address])
        self.bed.box.touch("keep-beating")
        match = f"ip saddr {address} tcp sport {port}"
        blow = self.filter_packets(node, match, "reject with tcp reset")
        has_caught_some, until = blow.is_felt, time.monotonic() + LONG_CUT_SECONDS
        trainers = self.bed.trainers()

        def heal():
            node.host.firewall()
            self.bed.box.path.joinpath("keep-beating").unlink(missing_ok=True)

        blow.heal = heal
        blow.is_felt = lambda: (
            procfs.are_gone(trainers) or (time.monotonic() > until and has_caught_some())
        )
        return blow

    def etcd_hosts(self):
        """The one that is hit comes last, so that the campaign's own calls go to another."""
        etcd = self.bed.etcd
        host = self.choose([] if etcd in self.held else etcd.hosts)
        etcd.members[host] = etcd.members.pop(host)
        return list(etcd.members)

    def kill_etcd_member(self):
        etcd, host = self.bed.etcd, self.etcd_hosts()[-1]
        self.hit([etcd.members[host].pid], SIGKILL)
        etcd.kill(host)

        def start_again():
            etcd.start_member(host)
            wait_until(lambda: etcd.ctl("get x", host).returncode == 0)

        return Blow(host.name, lambda: True, start_again, holds=etcd, is_harmless=True)

    def stop_etcd(self, count):
        etcd, hosts = self.bed.etcd, self.etcd_hosts()[-count:]
        pids = [etcd.members[host].pid for host in hosts]
        self.hit(pids, SIGSTOP)
        return Blow(
            ", ".join(host.name for host in hosts),
            lambda: all(procfs.state_of(pid) == "T" for pid in pids),
            lambda: procfs.send(pids, SIGCONT),
            holds=etcd,
            is_harmless=count == 1,
        )

    def stop_etcd_member(self):
        return self.stop_etcd(1)

    def stop_etcd_quorum(self):
        is_felt = self.ends_attempt()
        blow = self.stop_etcd(2)
        blow.is_felt = is_felt
        return blow

    def fill_checkpoint_disk(self):
        disk, refusals = self.bed.checkpoints, self.bed.watch_for("refused")
        full = "No space left on device"
        disk.fill()
        return Blow(
            "checkpoints",
            lambda: any(full in record["error"] for record in refusals()),
            disk.make_room,
            keep_up=disk.fill,
            statuses=(1,),
            words=rf"job failed: (.*\n)+.*{full}",
        )

    def fill_log_disk(self):
        """It has the temporary directory too. Four saves come with more than a page of output."""
        node = self.choose(self.working_nodes())
        node.disk.fill()
        saves = self.bed.watch_for("saved")
        return Blow(
            node.name,
            lambda: len(saves()) >= 4,
            node.disk.make_room,
            keep_up=node.disk.fill,
            is_harmless=True,
        )

    def hang_log_disk(self):
        node = self.choose(self.free(self.bed.launchers[:1]))
        disk, until = self.bed.hanging_disk, time.monotonic() + LONG_HANG_SECONDS
        disk.set("hangs")
        return Blow(
            node.name,
            lambda: time.monotonic() > until,
            lambda: disk.set("works"),
            holds=node,
            is_harmless=True,
        )
