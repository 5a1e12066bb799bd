"""Jobs with standbys, taken through one attempt after another."""

import ast
import os
import signal
import textwrap

from harness import children_of, column, wait_until
from nodes import supervisor_of

# It imports nothing, so that a script shows all that it finds.
PRELUDE = """\
import os, sys, time
sys.script_has_begun = True
RANK = int(os.environ.get("PADDLE_TRAINER_ID") or os.environ["RANK"])
GENERATION = int(os.environ["LONGBOAT_GENERATION"])

def report(value=None):
    with open(f"reports/.{os.getpid()}", "w") as file:
        file.write(repr((os.getpid(), value)))
    os.replace(file.name, f"reports/{GENERATION}.{RANK}")
    while not os.path.exists("reports/finish"):
        time.sleep(0.005)

"""


def write_script(box, body, name="train.py"):
    (box.path / "reports").mkdir(exist_ok=True)
    (box.path / name).parent.mkdir(parents=True, exist_ok=True)
    (box.path / name).write_text(PRELUDE + textwrap.dedent(body) + "\n")
    return name


def report_of(box, generation, rank, jobs):
    """The worker's pid, and what it passed to report()."""
    path = box.path / "reports" / f"{generation}.{rank}"

    def has_reported():
        assert all(job.process.poll() is None for job in jobs), [job.err for job in jobs]
        later = list(path.parent.glob(f"{generation + 1}.*"))
        assert path.exists() or not later, [job.err for job in jobs]
        return path.exists()

    wait_until(has_reported)
    return ast.literal_eval(path.read_text())


class Attempts:
    """A job on one node whose workers call report()."""

    def __init__(self, box, line, *words, workers=1, **options):
        self.box = box
        self.workers = workers
        self.number = 0
        self.job = box.start(line, *words, **options)

    def reports(self):
        ranks = range(self.workers)
        return [report_of(self.box, self.number, rank, [self.job])[1] for rank in ranks]

    def events(self, name):
        return [event for event in self.box.events(name) if event["attempt"] == self.number]

    def await_standbys(self):
        self.reports()
        wait_until(lambda: self.events("standbys_ready"))

    def await_no_standby(self):
        self.reports()
        wait_until(lambda: len(children_of(supervisor_of(self.job))) == self.workers)

    def kill(self, rank=0):
        """Returns the next attempt's reports."""
        os.kill(report_of(self.box, self.number, rank, [self.job])[0], signal.SIGKILL)
        self.number += 1
        return self.reports()

    def again(self, rank=0):
        self.await_standbys()
        return self.kill(rank)

    def partly_warm_reasons(self):
        return [event["why"] for event in self.box.events("worker_started_warm") if "why" in event]

    def finish(self, status=0):
        """Returns the reasons for cold starts. Without any, all starts but the first were warm."""
        self.box.touch("reports/finish")
        self.job.finish(status)
        reasons = column(self.box.events("worker_started_cold"), "why")
        if not reasons and "--standby" in " ".join(self.job.process.args):
            assert len(self.box.events("worker_started_warm")) == self.number * self.workers
        return reasons
