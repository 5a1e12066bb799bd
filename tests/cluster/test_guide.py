"""The pages of the guide whose commands need several hosts, sshd, Slurm or Kubernetes."""

import sys
from contextlib import closing

import pytest
from guide import CLUSTER_PAGES, run_page
from kubernetes import IMAGE, PROGRAMS, Kubernetes
from slurm import Slurm
from sshd import Site


def on_two_hosts(box, network, name):
    prefixes = {host: network.host(host).command() for host in ("node1", "node2")}
    run_page(box, name, {"10.0.0.": "10.77.0."}, prefixes)


def on_ssh(box, network, name):
    with closing(Site(box, network)) as site:
        site.host("gpu1")
        site.host("gpu2")
        box.shell_script(f'exec /usr/bin/ssh -F {site.config} "$@"', "ssh")
        box.env["PATH"] = f"{box.path}:{box.env['PATH']}"
        run_page(box, name, {"~/venv/bin/python": sys.executable}, {"": site.laptop.command()})


def on_slurm(box, network, name):
    with closing(Slurm(network)) as slurm:
        slurm.start()
        box.env.update(slurm.env)
        smaller = {"gpus: 8": "gpus: 2", "cpus: 64": "cpus: 2", "400G": "200M"}
        replacements = {**smaller, "partition: gpu": "partition: all"}
        run_page(box, name, replacements, {"": slurm.login.command()})


def on_kubernetes(box, network, name):
    with closing(Kubernetes()) as cluster:
        cluster.start()
        box.env["PATH"] = f"{PROGRAMS}:{box.env['PATH']}"
        box.env["KUBECONFIG"] = str(cluster.kubeconfig)
        replacements = {
            "registry.example/train:1": IMAGE,
            "gpus: 8\nmemory: 200Gi\n": "",
            "persistentVolumeClaim: {claimName: data}": "emptyDir: {}",
        }
        run_page(box, name, replacements, {"": cluster.enter})


RUNNERS = {
    "several-nodes": on_two_hosts,
    "elastic": on_two_hosts,
    "ssh": on_ssh,
    "slurm": on_slurm,
    "kubernetes": on_kubernetes,
}


@pytest.mark.parametrize("name", CLUSTER_PAGES)
def test_a_page_does_what_it_shows(box, network, name):
    RUNNERS[name](box, network, name)
