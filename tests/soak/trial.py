"""Taking one job through its faults."""

import time
from collections import defaultdict
from contextlib import contextmanager
from signal import SIGCONT, SIGSTOP

import checks
import procfs
from faults import Missed, Striker
from harness import PATIENCE, wait_until

HANDSHAKE_SECONDS = 10


class Violation(Exception):
    """The job cannot be taken any further."""


class Trial:
    striker = Striker

    def __init__(self, bed):
        self.bed = bed
        self.results = []  # each fault's kind, moment and outcome
        self.in_force = []  # blows
        self.unresolved = []  # results and blows since the job last trained at full strength
        self.workers = {}  # of that time, by role
        self.generation = None
        self.footprints = defaultdict(list)
        self.problems = []
        self.may_end = False

    def until(self, what, condition):
        def holds():
            for node in [] if self.may_end else self.bed.nodes:
                if not node.is_down and node.process.poll() is not None:
                    status, said = node.process.returncode, node.said()[-1500:]
                    raise Violation(f"{node.name} exited with {status}, saying:\n{said}")
            for blow in self.in_force:
                blow.keep_up()
            return condition()

        try:
            return wait_until(holds)
        except AssertionError:
            raise Violation(f"waited {PATIENCE} s for {what}") from None

    def await_launchers(self):
        nodes = [node for node in self.bed.nodes if not node.is_down]
        self.until("the launchers to start", lambda: all(node.has_started() for node in nodes))

    def heal(self, blows):
        for blow in list(blows):
            self.until(f"the processes of {blow.target} to end", blow.can_heal)
            blow.bury()
            blow.heal()
            self.in_force.remove(blow)
            self.bed.note("healed", target=blow.target)
        self.await_launchers()

    def await_save(self):
        """By a live trainer, after all that has been done so far."""
        saves = self.bed.watch_for("saved")
        self.until(
            "training to go on", lambda: any(s["pid"] in self.bed.trainers() for s in saves()[-1:])
        )
        return saves()[-1]

    def is_at_full_strength(self):
        save, answers = self.await_save(), self.bed.launchers[0].roll_call()
        working = [answer for answer in answers.values() if answer["state"] == "running"]
        ranks = [rank for answer in working for rank in answer["ranks"]]
        standbys = int(self.bed.job.standby) or None
        self.generation = save["generation"]
        return (
            set(answers) == {node.pid for node in self.bed.launchers}
            and len(working) == self.bed.job.sizes[-1]
            and all(procfs.is_live(rank["pid"]) for rank in ranks)
            and save["pid"] in [rank["pid"] for rank in ranks]
            # A standby comes late, and takes descriptors in its launcher.
            and all(answer["standbys_ready"] == standbys for answer in answers.values())
        )

    def can_do_without(self, blow):
        bed, job = self.bed, self.bed.job
        is_needed = not job.has_etcd and blow.holds is bed.coordinator()
        return blow.is_absence and job.hosts > job.sizes[0] and not is_needed

    def mend(self):
        self.heal([blow for blow in self.in_force if not blow.is_harmless])

    def recover(self):
        self.mend()
        if self.in_force:
            self.await_save()
            self.heal(self.in_force)
        failed_generation = self.generation
        self.until("all nodes to be back", self.is_at_full_strength)
        self.check_blame(failed_generation)
        self.resolve()
        self.measure()

    def check_blame(self, generation):
        if len(self.unresolved) != 1 or not (killed := self.unresolved[0][1].killed):
            return
        records = [node.events("attempt_failed") for node in self.bed.launchers]
        if self.unresolved[0][0]["kind"] == "kill trainer":
            self.problems += checks.death_is_reported(records, generation)
        for record in records:
            failures = [failure for failure in record[-1:] if failure["attempt"] == generation]
            self.problems += checks.killed_worker_is_blamed(failures, killed)

    def resolve(self):
        before, launchers = self.workers, self.bed.launchers
        self.workers = {
            role: {pid for node in launchers for pid in node.workers(role)}
            for role in ("trainer", "server")
        }
        for result, _ in self.unresolved:
            result["outcome"] = (
                "restarted"
                if self.workers["trainer"] != before["trainer"]
                else "server restarted"
                if self.workers != before
                else "trained on"
            )
        self.unresolved = []

    def measure(self):
        coordinator = self.bed.coordinator()
        for node in self.bed.nodes:
            attempt = node.attempt()
            role = "working" if attempt else "idle"
            if attempt and attempt["node_rank"] == 0 and self.bed.job.uses_torch:
                role += ", hosting the store"
            name = f"{node.name}.{node.lives} ({role}{', coordinating' * (node is coordinator)})"
            self.footprints[name].append(self.footprint_at_rest(node, self.footprints[name]))

    def footprint_at_rest(self, node, earlier):
        """A connection that was broken in its handshake keeps its descriptor for a while."""
        deadline = time.monotonic() + 2 * HANDSHAKE_SECONDS

        def at_rest():
            footprint = checks.measure(node.own_processes())
            rise = checks.growth([*earlier[:2], footprint, footprint], "descriptors")
            is_calm = rise <= checks.MOST_GROWTH["descriptors"] or time.monotonic() > deadline
            return is_calm and footprint

        return self.until(f"{node.name} to close its descriptors", at_rest)

    def catch_saver(self):
        """Stops a worker that has a file of the checkpoint open, if one has."""
        role = "server" if self.bed.job.has_servers else "trainer"

        def is_saving(pid):
            return any(f"{self.bed.checkpoints.path}/" in path for path in procfs.open_files(pid))

        for pid in filter(is_saving, [pid for n in self.bed.launchers for pid in n.workers(role)]):
            procfs.send([pid], SIGSTOP)
            wait_until(lambda pid=pid: not procfs.is_live(pid))
            if procfs.state_of(pid) == "T" and is_saving(pid):
                return pid
            procfs.send([pid], SIGCONT)
        return None

    @contextmanager
    def flag(self, name):
        self.bed.box.touch(name)
        yield
        (self.bed.path / name).unlink()

    def await_new_start(self, awaits_imports):
        """Returns whether there was one: the job may have trained on."""
        journal, saves = self.bed.journal, self.bed.watch_for("saved")

        def is_starting():
            trainers = set(self.bed.trainers())
            records = [record for record in journal.read()[-50:] if record.get("pid") in trainers]
            if awaits_imports and not checks.of_kinds(records, "joining"):
                return False
            return trainers - self.workers["trainer"] and not checks.of_kinds(records, "saved")

        self.until("a new start", lambda: is_starting() or len(saves()) > 2)
        return is_starting()

    def strike(self, fault, moment, paused=None):
        held = [blow.holds for blow in self.in_force]
        result = {"kind": fault.kind, "moment": moment, "outcome": "missed"}
        self.results.append(result)
        striker = self.striker(self.bed, fault.pick, held, paused)
        try:
            blow = striker.strike(fault.kind)
        except Missed:
            return None
        finally:
            striker.release_paused()
        result["outcome"] = "WRONG"  # until it is known to be anything else
        self.bed.note("fault", kind=fault.kind, moment=moment, target=blow.target)
        self.in_force.append(blow)
        self.unresolved.append((result, blow))
        return blow

    def strike_when_due(self, fault):
        if fault.moment == "beginning":
            return self.strike_before_the_first_save(fault)
        if fault.moment == "stopping" and self.in_force:
            return self.strike(fault, "stopping")
        if fault.moment == "starting" and self.in_force:
            self.mend()
            if self.await_new_start(awaits_imports=fault.is_patient):
                return self.strike(fault, "starting")
        self.recover()
        self.may_end = not self.bed.job.restarts or fault.moment == "ending"
        if fault.moment == "ending":
            return self.strike_at_the_end(fault)
        if fault.moment != "saving":
            return self.strike(fault, "training")
        with self.flag("keep-saving"):
            saver = self.until("a save to be under way", self.catch_saver)
            return self.strike(fault, "saving", saver)

    def strike_before_the_first_save(self, fault):
        def all_have_trained():
            waiting = {
                record["pid"] for record in checks.of_kinds(self.bed.journal.read(), "trained")
            }
            return len(waiting & set(self.bed.trainers())) == self.bed.job.sizes[-1]

        self.until("the trainers to take their first steps", all_have_trained)
        self.resolve()
        self.generation = checks.of_kinds(self.bed.journal.read(), "trained")[-1]["generation"]
        self.may_end = not self.bed.job.restarts
        blow = self.strike(fault, "beginning")
        (self.bed.path / "keep-beginning").unlink()
        return blow

    def strike_at_the_end(self, fault):
        finished = self.bed.watch_for("finished")
        with self.flag("keep-ending"):
            self.bed.box.touch("finish")
            self.until("a trainer to finish", finished)
            if fault.is_patient and not self.bed.job.has_servers:
                self.until("the others to exit", lambda: len(self.bed.trainers()) < 2)
            return self.strike(fault, "ending")

    def endure(self, faults):
        """Returns whether the job failed, which only a fault at its end may make it do."""
        for fault in faults:
            if fault.moment == "ending":
                return self.succumb(fault)
            if blow := self.strike_when_due(fault):
                self.until(f"the job to feel '{fault.kind}' at {blow.target}", blow.is_felt)
            if fault.is_patient and self.in_force == [blow] and self.can_do_without(blow):
                self.await_save()
        self.recover()
        self.finish()
        return False

    def finish(self):
        self.may_end = True
        self.bed.box.touch("finish")
        for node in self.bed.nodes:
            if status := self.await_exit(node):
                self.problems.append(f"{node.name} exited with {status}:\n{node.said()[-1500:]}")

    def await_exit(self, node):
        self.until(f"{node.name} to exit", lambda: node.process.poll() is not None)
        return node.process.returncode

    def succumb(self, fault):
        """Returns whether the job failed, which it has to unless the fault came too late."""
        if not (blow := self.strike_when_due(fault)):
            self.finish()
            return False
        others = [node for node in self.bed.nodes if node is not blow.holds]
        statuses = [self.await_exit(node) for node in others]
        has_failed = any(statuses) or fault.moment != "ending"
        for node, status in zip(others, statuses) if has_failed else []:
            self.problems += checks.cause_is_named(node.name, status, node.said(), blow)
        self.see_victim_out(blow, has_failed)
        self.results[-1]["outcome"] = "failed, named" if has_failed else "trained on"
        latest = checks.of_kinds(self.bed.journal.read(), "began")[-1]
        if not has_failed and latest["generation"] != self.generation:
            self.results[-1]["outcome"] = "restarted"
        return has_failed

    def see_victim_out(self, blow, has_failed):
        victim = blow.holds
        if victim and victim.is_down:
            self.until(f"the processes of {victim.name} to end", blow.can_heal)
            blow.bury()
        else:
            self.heal([blow])
        if victim and self.await_exit(victim) == 0 and has_failed:
            self.problems.append(f"{victim.name} exited with 0 from a job that failed")

    def check(self, has_failed):
        bed = self.bed
        journal = bed.journal.read()
        records = list(checks.without_thawed(journal))
        states = checks.of_kinds(records, "resumed", "saved", "finished")
        loaded = checks.load_checkpoint(bed.path, bed.job.workload)
        if "error" in loaded and checks.of_kinds(records, "saved"):
            raise Violation(f"the checkpoint does not load: {loaded['error']}")
        states += [loaded] * ("error" not in loaded)
        yield from checks.exact_weights(states)
        yield from checks.nothing_saved_is_lost(states)
        yield from checks.one_generation_at_a_time(records, bed.job.has_etcd)
        yield from checks.ranks_are_dealt_once(records)
        revived = {event["attempt"] for event in bed.all_events("server_restarted")}
        yield from checks.pushes_count_once(records, revived)
        if not has_failed:
            yield from checks.all_ranks_finished(records, loaded)
            yield from checks.no_remains_of_saves(bed.checkpoints.path / "model")
        yield from self.check_remains()

    def check_remains(self):
        bed = self.bed
        yield from checks.nothing_is_left(
            bed.box.processes(),
            {node.name: node.host.pid for node in bed.nodes},
            [bed.box.tmp, *(node.disk.path / "tmp" for node in bed.launchers)],
        )
        yield from checks.nothing_grew(self.footprints)

    def run(self, faults):
        if faults and faults[0].moment == "beginning":
            self.bed.box.touch("keep-beginning")
        for node in reversed(self.bed.nodes):
            node.start()
        try:
            self.await_launchers()
            if self.bed.job.restarts or not faults:
                has_failed = self.endure(faults)
            else:
                has_failed = self.succumb(*faults)
            self.problems += self.check(has_failed)
        except Violation as violation:
            self.problems.append(str(violation))
        hits = [result for result in self.results if result["outcome"] != "missed"]
        for last in hits[-1:] if self.problems else []:
            last["outcome"] = "WRONG"
