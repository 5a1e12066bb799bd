"""Stands in for kubectl on a cluster with Kubeflow Trainer, which is not run here.

It keeps a Secret as a file. For a TrainJob it runs each pod's command to its end, with the
manifest's variables and those that the operator adds, and leaves its output in pod-N.log.
"""

import os
import subprocess
import sys
from pathlib import Path

import yaml


def value_of(variable):
    if "value" in variable:
        return variable["value"]
    reference = variable["valueFrom"]["secretKeyRef"]
    return Path(f"secret.{reference['name']}.{reference['key']}").read_text()


def start_pod(trainer, index):
    env = {
        **os.environ,
        **{variable["name"]: value_of(variable) for variable in trainer["env"]},
        "PET_NNODES": str(trainer["numNodes"]),
        "PET_NPROC_PER_NODE": str(trainer["numProcPerNode"]),
        "PET_NODE_RANK": str(index),
        "PET_MASTER_ADDR": "localhost",
        "PET_MASTER_PORT": os.environ["TRAINER_PORT"],
    }
    with Path(f"pod-{index}.log").open("w") as log:
        return subprocess.Popen(trainer["command"], env=env, stdout=log, stderr=log)


if sys.argv[1] == "create":
    key, _, secret = sys.argv[-1].partition("=")
    Path(f"secret.{sys.argv[4]}.{key}").write_text(secret)
else:
    trainer = yaml.safe_load(Path(sys.argv[-1]).read_text())["spec"]["trainer"]
    pods = [start_pod(trainer, index) for index in range(trainer["numNodes"])]
    sys.exit(max(pod.wait() for pod in pods))
