"""Async training on Longboat's servers, which resume from their checkpoint directory.

Its weights depend on timing, so each trainer counts its pushes in elements of its own, and notes
any that the servers have too many or too few of.
"""

import itertools
import os

import numpy as np

from jobs import tables, trainer
from longboat import Fleet, FleetError

OWN = np.arange(2 * tables.COUNTS) % trainer.WORLD == trainer.RANK


class Ledger:
    def __init__(self):
        self.saved = self.pushed = tables.pull_counts(fleet)

    def push(self):
        tables.push_counts(fleet, OWN.astype(np.float32))
        self.pushed = self.pushed + OWN

    def audit(self):
        found = tables.pull_counts(fleet)
        if (found != self.pushed)[OWN].any():
            columns = {"found": found, "saved": self.saved, "pushed": self.pushed}
            trainer.note("differs", **{name: row[OWN].tolist() for name, row in columns.items()})
        self.pushed = found
        return found


def try_to_save():
    """A job that may restart trains on, so that a server can come back under the same trainers."""
    try:
        with trainer.noting_refusal():
            fleet.save_model()
    except FleetError:
        if os.environ["TORCHELASTIC_MAX_RESTARTS"] == "0":
            raise
        return False
    return True


trainer.obey_faults_for_servers()
trainer.note("joining")
fleet = Fleet()
fleet.init_worker(tables.OPT_INFO["async"])
ledger = Ledger()
trainer.note("resumed", progress=ledger.saved.tolist())

for step in itertools.count(1):
    tables.train(fleet, step, trainer.RANK, trainer.WORLD)
    ledger.push()
    ledger.audit()
    if not trainer.end_step(step):
        continue
    trainer.decide_on_last(step)
    is_saved = try_to_save()
    counts = ledger.audit()
    fleet.barrier_worker()  # nobody pushes until all have seen what was saved
    if is_saved:
        ledger.saved = counts
    if is_saved and trainer.RANK == 0:
        trainer.note("saved", progress=counts.tolist())
    if trainer.is_last(step):
        break
trainer.finish(progress=counts.tolist())
fleet.stop()
