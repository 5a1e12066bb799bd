"""Sync training on Longboat's servers, with collective saves, which are exact cuts.

It has no checkpoint directory, so only a job that has lost all of its launchers needs to load.
"""

import os

import numpy as np

from jobs import tables, trainer
from longboat import Fleet

trainer.obey_faults_for_servers()
trainer.note("joining")
fleet = Fleet()
fleet.init_worker(tables.OPT_INFO["sync"])
if not fleet.resumed and os.path.exists(f"{tables.CHECKPOINT}/manifest.json"):
    fleet.load_model(tables.CHECKPOINT)
state = tables.exact_state(fleet)
trainer.note("resumed", **state)

step = state["progress"][0]
while not trainer.is_last(step):
    tables.train(fleet, step, trainer.RANK, trainer.WORLD)
    tables.push_counts(fleet, np.ones(2 * tables.COUNTS))
    step += 1
    trainer.decide_on_last(step)
    fleet.step()
    if trainer.end_step(step) or trainer.is_last(step):
        with trainer.noting_refusal():
            fleet.save_model(tables.CHECKPOINT, incremental=True, keep=2)
        if trainer.RANK == 0:
            trainer.note("saved", **tables.exact_state(fleet))
trainer.finish(**tables.exact_state(fleet))
fleet.stop()
