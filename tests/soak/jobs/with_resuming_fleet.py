"""A script that takes its step from `fleet.resumed`, and never loads.

Its servers are async, and make saves of their own in another directory. Barriers keep it exact.
"""

import numpy as np

from jobs import model, tables, trainer
from longboat import Fleet

trainer.obey_faults_for_servers()
trainer.note("joining")
fleet = Fleet()
fleet.init_worker(tables.OPT_INFO["resuming"])
if not fleet.resumed or "step" not in fleet.resumed.metadata:
    # Until the script has saved, the tables would go on from an automatic save, with no step.
    assert not tables.pull_counts(fleet).any()
    with trainer.noting_refusal():
        fleet.save_model(tables.CHECKPOINT, metadata={"step": 0})
step = fleet.resumed.metadata.get("step", 0) if fleet.resumed else 0


def state():
    """With the step among the counts, the checks find any difference between the two."""
    found = tables.exact_state(fleet)
    return {**found, "progress": sorted({step, *found["progress"]})}


trainer.note("resumed", **state())
while not trainer.is_last(step):
    keys, inputs, targets = model.batch(step, trainer.RANK, trainer.WORLD)
    gradient = model.gradient(fleet.table(tables.WEIGHTS).pull(keys), inputs, targets)
    step += 1
    trainer.decide_on_last(step)
    fleet.barrier_worker()
    fleet.table(tables.WEIGHTS).push(keys, gradient)
    tables.push_counts(fleet, np.full(2 * tables.COUNTS, trainer.RANK == 0))
    fleet.barrier_worker()
    if trainer.end_step(step) or trainer.is_last(step):
        with trainer.noting_refusal():
            fleet.save_model(tables.CHECKPOINT, metadata={"step": step})
        if trainer.RANK == 0:
            trainer.note("saved", **state())
trainer.finish(**state())
fleet.stop()
