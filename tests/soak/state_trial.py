"""Taking a job with a State through kills of its workers, launchers and nodes."""

import json
import random
import subprocess
import sys
import time

import checks
import procfs
import state_checks
from faults import Striker
from harness import LONGBOAT
from tail import Tail
from testbed import AMPLE, HERE, Testbed
from trial import Trial, Violation

TORCH = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
TORCH += ["torch.profiler._cupti_monitor", "longboat._state_torch"]
IMPORTS = {
    "torch": TORCH,
    "paddle": ["paddle", "paddle.distributed.fleet", "longboat._state_paddle"],
    "trainer": [*TORCH, "longboat.transformers"],
    "lightning": [*TORCH, "lightning", "longboat.lightning"],
}
# After so many steps, another node has a copy of what only one rank has.
SETTLING_STEPS = 3
LONGEST_PAUSE = 0.05


class StateTestbed(Testbed):
    def __init__(self, directory, job, node_timeout):
        super().__init__(directory, job, node_timeout, hang_timeout=AMPLE)
        self.server = None
        if not job.standby:
            command = [sys.executable, HERE / "forking.py", "serve", self.path / "forks"]
            self.server = subprocess.Popen(
                [*command, *IMPORTS[job.framework], "longboat.state"],
                cwd=self.path,
                env=self.environment(),
                stdout=subprocess.PIPE,
            )
            assert self.server.stdout.readline() == b"ready\n"

    def program(self):
        script = HERE / f"jobs/state_{self.job.framework}.py"
        forked = [] if self.job.standby else [HERE / "forking.py", "run", self.path / "forks"]
        return [*forked, script]

    def rules(self):
        """Lightning heeds SIGTERM only after its step, which a lost node keeps from ending."""
        return f"{super().rules()} --nproc_per_node {self.job.ranks_of_node} --shutdown-timeout 0.5"

    def run_undisturbed(self, steps):
        """Returns its journal."""
        path = self.path / "undisturbed"
        (path / "trainers").mkdir(parents=True)
        line = ["run" if self.job.framework == "paddle" else "torchrun", "--nproc_per_node", 2]
        line += ["--hang-timeout", AMPLE / 2, "--startup-timeout", AMPLE]
        ended = subprocess.run(
            self.launchers[0].host.command(LONGBOAT, *line, *self.program()),
            cwd=path,
            env=self.environment(SOAK_STEPS=steps),
            capture_output=True,
            text=True,
        )
        if ended.returncode:
            raise Violation(f"the undisturbed run failed:\n{ended.stderr[-3000:]}")
        return Tail(path / "journal").read()

    def stop_server(self):
        if self.server:
            self.server.kill()
            self.server.communicate()


class StateStriker(Striker):
    def worker(self, role):
        """The script's own process, which the launcher may not have started itself."""
        began = checks.of_kinds(self.bed.journal.read(), "began")[-2:]
        return self.paused or self.choose([r["pid"] for r in began if self.is_live(r["pid"])])

    def mortal_node(self):
        """Never a spare, whose loss would cost nothing."""
        spared = self.bed.launchers[-1] if self.bed.job.spares_elder else None
        return self.choose([node for node in self.working_nodes() if node is not spared])


class StateTrial(Trial):
    striker = StateStriker

    def __init__(self, bed):
        super().__init__(bed)
        self.losses = []

    def latest(self, what):
        records = reversed(self.bed.journal.read())
        return next((record for record in records if record["what"] == what), None)

    def is_at_full_strength(self):
        stepped = self.bed.watch_for("stepped")

        def has_settled():
            records = [r for r in stepped()[-4 * SETTLING_STEPS :] if procfs.is_live(r["pid"])]
            return len(records) > 2 * SETTLING_STEPS

        self.until("training to go on", has_settled)
        answers = self.bed.launchers[0].roll_call()
        standbys = self.bed.job.standby * self.bed.job.ranks_of_node or None
        return set(answers) == {node.pid for node in self.bed.launchers} and all(
            answer["standbys_ready"] == standbys for answer in answers.values()
        )

    def check_blame(self, generation):
        """A worker that is forked for the launcher has another pid than the one in its reports."""

    def order_stop(self, fault):
        """Has a worker stop somewhere in its next commit or restore."""
        last = self.latest("stepped")["seconds"].get(fault.moment, 0)
        unless = self.latest("began")["attempt"] if fault.moment == "restoring" else None
        draft = self.bed.path / "order"
        draft.write_text(json.dumps({"delay": random.random() * last, "unless": unless}))
        self.entered = self.bed.watch_for("entered")
        self.order = draft.replace(self.bed.path / f"stop-{fault.moment}.{fault.pick % 2}")

    def strike_stopped_worker(self, fault):
        def has_stopped():
            return any(procfs.state_of(record["pid"]) in "TZX" for record in self.entered())

        self.until(f"a worker to stop while {fault.moment}", has_stopped)
        pid = self.entered()[0]["pid"]
        if procfs.are_gone([pid]):
            return None
        has_left = (self.latest("left") or {}).get("pid") == pid
        return self.strike(fault, "training" if has_left else fault.moment, pid)

    def strike_when_due(self, fault, following):
        if fault.moment == "restoring" and self.in_force:
            self.mend()
        else:
            self.recover()
            if fault.moment == "committing":
                self.order_stop(fault)
            else:
                time.sleep(random.random() * LONGEST_PAUSE)
        is_ordered = self.order is not None
        blow = self.strike_stopped_worker(fault) if is_ordered else self.strike(fault, "training")
        self.order = None
        if blow and following and following.moment == "restoring":
            self.order_stop(following)
        return blow

    def endure(self, faults):
        self.order = None
        for fault, following in zip(faults, [*faults[1:], None]):
            if blow := self.strike_when_due(fault, following):
                self.until(f"the job to feel '{fault.kind}' at {blow.target}", blow.is_felt)
            if fault.is_patient and not self.order and blow and self.can_do_without(blow):
                self.until("the spare to train", self.bed.watch_for("stepped"))
        self.recover()
        self.finish()
        return False

    def check(self, has_failed):
        bed = self.bed
        journal = bed.journal.read()
        records = list(checks.without_thawed(journal))
        steps = [record["step"] for record in checks.of_kinds(journal, "stepped")]
        undisturbed = bed.run_undisturbed(max(steps))
        bed.stop_server()
        self.until("forked workers to be gone", lambda: not procfs.dying())
        self.losses = list(state_checks.losses(journal))
        yield from state_checks.equal_weights(journal, undisturbed)
        yield from state_checks.little_is_lost(journal)
        saves = bed.all_events("state_saved")
        yield from state_checks.result_is_saved(bed.checkpoints.path / "state", saves, steps[-1])
        yield from checks.all_ranks_finished(records, {"progress": steps[-1:]})
        yield from checks.ranks_are_dealt_once(records)
        yield from self.check_remains()
