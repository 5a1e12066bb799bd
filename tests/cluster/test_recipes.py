"""The guide's recipe for Slurm."""

from contextlib import closing

from guide import run_page
from slurm import Slurm


def test_the_batch_script_does_what_it_shows(box, network):
    with closing(Slurm(network)) as slurm:
        slurm.start()
        box.env.update(slurm.env)
        run_page(box, "recipes", prefixes={"": slurm.login.command()}, section="Slurm")
