"""From a seed to a job and its faults. Nothing here touches the machine."""

import random
from dataclasses import dataclass

# The frameworks take seconds to import, so the parameter server gets most of the faults.
WORKLOADS = {"sync": 40, "async": 40, "resuming": 40, "torch": 8, "paddle": 8}
ROTATION = ["sync", "async", "torch", "resuming", "sync", "async", "paddle", "resuming"]
STATE_WORKLOADS = [f"state-{name}" for name in ("torch", "paddle", "trainer", "lightning")]
STATE_KILLS = 50  # in a schedule
STATE_KINDS = {"kill trainer": 10, "kill launcher": 2, "kill supervisor": 1, "kill host": 4}
STATE_MOMENTS = {"training": 3, "committing": 3, "restoring": 3}
# --nnodes, and the hosts that run a launcher. Two ranks add up their gradients in only one order.
STATE_SHAPES = [("2", 2), ("2", 3), ("2", 2), ("2", 3), ("1", 1)]
MEETINGS = ["hosted", "etcd", "alone"]
# --nnodes, and the hosts that run a launcher
SHAPES = [("2", 2), ("2", 3), ("1:2", 2), ("2:3", 3)]
# So many schedules in a row have every workload at every kind of meeting.
VARIETY = 2 * len(ROTATION) * len(MEETINGS)
MOMENTS = {"beginning": 5, "training": 5, "saving": 2, "stopping": 2, "starting": 2, "ending": 5}
# A job that may restart gets a fault at its end only after so many, and then no more.
LONG_RUN = 12


@dataclass(frozen=True)
class Kind:
    weight: int
    needs: str = ""  # a property of the job
    can_end_job: bool = True
    # One that needs the job to notice it has to wait until the job trains.
    last_moment: str = "stopping"
    # A launcher that is started again after its job has ended would begin a new one.
    spares_launchers: bool = False


KINDS = {
    "kill trainer": Kind(8, spares_launchers=True),
    "crash trainer": Kind(5, "has_servers", last_moment="saving", spares_launchers=True),
    "stop trainer": Kind(3, last_moment="saving"),
    "kill server": Kind(10, "has_servers", spares_launchers=True),
    "terminate server": Kind(3, "has_servers", last_moment="saving", spares_launchers=True),
    "stop server": Kind(3, "has_servers", last_moment="saving"),
    "kill launcher": Kind(3),
    "kill supervisor": Kind(3),
    "stop supervisor": Kind(2),
    "terminate launcher": Kind(3, "lets_nodes_leave"),
    "kill host": Kind(3),
    "terminate host": Kind(3, "lets_nodes_leave", last_moment="saving"),
    "freeze host": Kind(2),
    "kill coordinator": Kind(4),
    "stop coordinator": Kind(2),
    "cut off coordinator": Kind(2),
    "cut off host": Kind(3),
    "cut one way": Kind(2, can_end_job=False, last_moment="saving"),
    "drop packets": Kind(3, can_end_job=False, last_moment="starting"),
    "reset connections": Kind(3, can_end_job=False, last_moment="saving"),
    "cut off server 0": Kind(2, "has_servers", can_end_job=False, last_moment="saving"),
    "kill etcd member": Kind(3, "has_etcd", can_end_job=False),
    "stop etcd member": Kind(2, "has_etcd", can_end_job=False),
    "stop etcd quorum": Kind(2, "has_etcd", can_end_job=False, last_moment="starting"),
    "fill checkpoint disk": Kind(3, last_moment="saving"),
    "fill log disk": Kind(3, can_end_job=False, last_moment="saving"),
    "hang log disk": Kind(6, "has_hanging_disk", can_end_job=False, last_moment="saving"),
}
# From the calmest on.
MOMENTS_IN_ORDER = ["training", "saving", "starting", "stopping"]


@dataclass(frozen=True)
class Job:
    workload: str
    meeting: str
    nnodes: str
    hosts: int
    restarts: bool
    replaces_nodes: bool
    standby: bool
    spares_elder: bool  # so that one launcher lives long enough to show a leak
    has_hanging_disk: bool  # for the first launcher's logs
    ranks_of_node: int = 1

    @property
    def has_state(self):
        return self.workload in STATE_WORKLOADS

    @property
    def framework(self):
        return self.workload.removeprefix("state-")

    @property
    def uses_torch(self):
        return self.framework in ("torch", "trainer", "lightning")

    @property
    def sizes(self):
        sizes = self.nnodes.split(":")
        return range(int(sizes[0]), int(sizes[-1]) + 1)

    @property
    def has_servers(self):
        return self.workload in ("sync", "async", "resuming")

    @property
    def has_etcd(self):
        return self.meeting == "etcd"

    @property
    def lets_nodes_leave(self):
        """Or else fails, as it is meant to."""
        return self.replaces_nodes or len(self.sizes) > 1 or not self.restarts

    def __str__(self):
        flags = ["replaces nodes"] * self.replaces_nodes + ["standby"] * self.standby
        flags += ["no restarts"] * (not self.restarts)
        shape = f"{self.nnodes} of {self.hosts} hosts"
        return ", ".join([self.workload, self.meeting, shape, *flags])


@dataclass(frozen=True)
class Fault:
    kind: str
    moment: str
    pick: int  # among the targets that there are by then
    # It lasts until training goes on without its target. In a start it waits for the imports, and
    # at the end of a collective job for all but rank 0 to exit.
    is_patient: bool


def draw_job(chance, number, workload, meeting):
    """Every second job may not restart, and so must fail of its only fault."""
    turn, restarts = number // 2, number % 2 == 0
    workload = workload or ROTATION[turn % len(ROTATION)]
    meeting = meeting or MEETINGS[turn % len(MEETINGS)]
    nnodes, hosts = chance.choice(SHAPES) if restarts else SHAPES[0]
    replaces_nodes, standby, spares_elder = (restarts and chance.random() < 0.5 for _ in range(3))
    standby &= workload in ("torch", "paddle")
    # The frameworks read files in the log directory as they start.
    hangs = restarts and chance.random() < 0.5 and workload not in ("torch", "paddle")
    return Job(
        workload, meeting, nnodes, hosts, restarts, replaces_nodes, standby, spares_elder, hangs
    )


def draw_fault(chance, job, kinds, earlier):
    def suits(kind):
        has_needs = not kind.needs or getattr(job, kind.needs)
        return has_needs and (job.restarts or kind.can_end_job)

    weights = {name: KINDS[name].weight for name in kinds if suits(KINDS[name])}
    if not weights:
        return None
    (name,) = chance.choices(list(weights), weights.values())
    last = KINDS[name].last_moment if earlier else "saving"
    moments = MOMENTS_IN_ORDER[: MOMENTS_IN_ORDER.index(last) + 1]
    if not job.restarts and KINDS[name].last_moment == "stopping":
        moments.append("ending")
    if earlier and earlier[-1].moment == "stopping":  # no more than two are in force at once
        moments = moments[:3]
    moments += ["beginning"] * (not earlier)
    (moment,) = chance.choices(moments, [MOMENTS[moment] for moment in moments])
    if len(earlier) >= LONG_RUN and KINDS[name].spares_launchers and chance.random() < 0.1:
        moment = "ending"
    return Fault(name, moment, chance.randrange(60), chance.random() < 0.5)


def draw_kill(chance, job, kinds, earlier):
    """Memory does not outlive a job's only node, nor two nodes that are lost together."""
    moments = {name: n for name, n in STATE_MOMENTS.items() if earlier or name != "restoring"}
    (moment,) = chance.choices(list(moments), moments.values())
    is_one_lost = False
    for fault in earlier if moment == "restoring" else []:
        is_one_lost = fault.kind != "kill trainer" or (is_one_lost and fault.moment == "restoring")
    suitable = ["kill trainer"] if job.hosts == 1 or is_one_lost else STATE_KINDS
    if not (names := [name for name in suitable if name in kinds]):
        moment, names = (
            "training",
            [name for name in STATE_KINDS if name in kinds and job.hosts > 1],
        )
    if not names:
        return None
    (name,) = chance.choices(names, [STATE_KINDS[name] for name in names])
    return Fault(name, moment, chance.randrange(60), chance.random() < 0.5)


def draw_with_state(seed, number, most_faults, workload, meeting, kinds, standby=False):
    """The workload "state" stands for each in turn."""
    chance = random.Random(f"{seed}.{number}")
    if workload == "state":
        workload = STATE_WORKLOADS[number % len(STATE_WORKLOADS)]
    nnodes, hosts = STATE_SHAPES[number % len(STATE_SHAPES)]
    job = Job(
        workload,
        "hosted" if hosts == 1 else meeting or MEETINGS[number % len(MEETINGS)],
        nnodes,
        hosts,
        restarts=True,
        replaces_nodes=False,
        standby=standby,
        spares_elder=hosts > 1 and chance.random() < 0.5,
        has_hanging_disk=False,
        ranks_of_node=2 // int(nnodes),
    )
    faults = []
    while len(faults) < min(most_faults, STATE_KILLS):
        if not (fault := draw_kill(chance, job, kinds, faults)):
            break
        faults.append(fault)
    return job, faults


def draw(seed, number, most_faults, workload=None, meeting=None, kinds=tuple(KINDS)):
    """A campaign's schedule with that number. With fewer faults, it has the same first ones."""
    chance = random.Random(f"{seed}.{number}")
    job = draw_job(chance, number, workload, meeting)
    faults = []
    count = min(most_faults, WORKLOADS[job.workload] if job.restarts else 1)
    while len(faults) < count and (fault := draw_fault(chance, job, kinds, faults)):
        faults.append(fault)
        if fault.moment == "ending":
            break
    return job, faults
