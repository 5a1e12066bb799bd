"""What would be submitted to Slurm. Nothing here needs or asks a cluster."""

import json
import shlex

import pytest
from harness import DUMP


def submit(box, keys, line="--dry-run -- run", **options):
    (box.path / "backend.yaml").write_text("backend: slurm\n" + keys)
    script = box.script(DUMP)
    job = box.run(f"submit -b backend.yaml {line}", script, env={"PATH": box.tmp}, **options)
    assert sorted(path.name for path in box.path.iterdir()) == ["backend.yaml", script]
    return job


def parts_of(job):
    """The script, sbatch's options, the job's directory, and srun's options."""
    script, line = job.out.split("# batch.sh\n")[1].split("# the command that submits it\n")
    words = shlex.split(line)
    (at,) = [i for i, word in enumerate(words) if word.endswith("/batch.sh")]
    assert words[0] == "sbatch" and words[at] == words[at + 1] + "/batch.sh"
    return script, words[1:at], words[at + 1], words[at + 2 :]


def test_every_key_reaches_sbatch_or_srun_and_none_the_script(box):
    keys = """
nodes: 2:4
cpus: 16
gpus: 8
memory: 1.5Gi
slurm:
  partition: gpu,long
  account: "it's $mine"
  qos: high
  time: 1:00:00
  gpus: a100:4
  save_time: 120
  requeue: no
  folder: "/shared/%j é\\n#SBATCH --hold"
  options: --constraint 'a100|h100' --exclusive
  srun_options: [--mpi=none, "--container-mounts=/a b:/c"]
"""
    job = submit(box, keys)
    script, sbatch, directory, srun = parts_of(job)
    assert {
        *("--partition=gpu,long", "--account=it's $mine", "--qos=high", "--time=1:00:00"),
        *("--gres=gpu:a100:4", "--mem=1536M", "--cpus-per-task=16", "--nodes=2-4", "--no-kill"),
        *("--no-requeue", "--signal=B:24@120", "--constraint", "a100|h100", "--exclusive"),
    } <= set(sbatch)
    assert directory.startswith("/shared/%j é\n#SBATCH --hold/worker-")
    assert {"--cpus-per-task=16", "--no-kill", "--cpu-bind=none"} <= set(srun)
    assert srun[-2:] == ["--mpi=none", "--container-mounts=/a b:/c"]
    assert "--shutdown-timeout=120" in job.out and job.err == ""

    plain = submit(box, "gpus: 2\n")
    same_script, sbatch, directory, srun = parts_of(plain)
    assert same_script == script and "#SBATCH" not in script
    assert {"--nodes=1", "--gres=gpu:2", "--requeue"} <= set(sbatch)
    assert "--no-kill" not in sbatch + srun
    assert directory.startswith(f"{box.path}/.longboat/worker-")
    assert "Slurm may give each node only one" in plain.err


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("slurm:\n  partiton: a", "backend.yaml:3: slurm.partiton: unknown key; did you mean"),
        ("slurm:\n  time: 2h", "backend.yaml:3: slurm.time: expected MINUTES"),
        ("slurm:\n  gpus: a100", "slurm.gpus: expected a number for each node, or TYPE:NUMBER"),
        ("memory: 4096", "backend.yaml:2: memory: expected a size such as 512M"),
        ("slurm:\n  save_time: 70000", "Slurm allows up to 65535 seconds"),
        ("slurm:\n  options: -N3", "-N3 cannot be given: use the key nodes"),
        ("slurm:\n  options: --array=1-4", "--array=1-4 cannot be given"),
        ("slurm:\n  options: --arr 1-4", "--arr cannot be given"),
        ("slurm:\n  options: -Q", "sbatch would not tell the job's number"),
        ("slurm:\n  srun_options: --label", "slurm.srun_options: --label cannot be given"),
        ("slurm:\n  options: --mem=1G other.sh", "expected an option such as"),
        ("slurm:\n  options: '--exclusive : -p b'", "not ':'"),
    ],
)
def test_a_wrong_key_is_refused_with_its_place(box, keys, words):
    assert words in submit(box, keys + "\n", status=2).err


def test_without_slurm_nothing_is_left(box):
    assert "cannot run 'sbatch': it is not installed" in submit(box, "", "-- run", status=127).err
    assert list((box.state / "submitted").iterdir()) == []


def submit_to_stand_ins(box):
    box.shell_script("echo 12", "sbatch")
    box.shell_script("echo 'ClusterName = test'", "scontrol")
    env = {"PATH": box.path}
    return box.run("submit --on slurm --detach -- run", box.script(""), env=env).out.strip(), env


def queue_line(state):
    return f'echo "12|{state}|0:0|0|1|N/A|n1|None|$(/bin/ls .longboat)|batch.sh|"'


FORGOTTEN = "echo 'error: Invalid job id specified' >&2; exit 1"


@pytest.mark.parametrize(
    ("record", "status"),
    [
        ("TIMEOUT|0:0|n1|$id", 124),
        ("CANCELLED by 1000|0:0|None assigned|$id", 143),
        ("RUNNING|0:0|n1|$id", 125),
        ("COMPLETED|0:0|n1|another-job", 125),
    ],
)
def test_accounting_tells_the_end_of_a_job_that_the_controller_has_forgotten(box, record, status):
    box.shell_script(FORGOTTEN, "squeue")
    box.shell_script(f'id=$(/bin/ls .longboat); echo "{record}"', "sacct")
    name, env = submit_to_stand_ins(box)
    assert json.loads(box.run("status --json", name, env=env).out)["status"] == status
    assert not (box.path / ".longboat" / name / "job.json").exists()


def test_an_end_that_was_only_presumed_is_corrected_and_a_known_one_is_kept(box):
    name, env = submit_to_stand_ins(box)

    def recorded_after(squeue, sacct="exit 1"):
        box.shell_script(squeue, "squeue")
        box.shell_script(sacct, "sacct")
        return json.loads(box.run("status --json", name, env=env).out)["submission"]["status"]

    assert recorded_after(FORGOTTEN) == 125
    assert recorded_after(queue_line("PENDING")) is None
    assert recorded_after(FORGOTTEN) == 125
    assert recorded_after(FORGOTTEN, 'echo "TIMEOUT|0:0|n1|$(/bin/ls .longboat)"') == 124
    assert recorded_after(FORGOTTEN) == 124


def test_a_wait_for_the_end_outlasts_a_controller_that_does_not_answer(box):
    name, env = submit_to_stand_ins(box)
    box.shell_script(": >cancelled", "scancel")
    squeue = f"""
        if [ ! -e cancelled ]; then {queue_line("PENDING")}
        elif [ -e failed ]; then {queue_line("CANCELLED")}
        else : >failed; echo 'Unable to contact slurm controller' >&2; exit 1; fi
    """
    box.shell_script(squeue, "squeue")
    said = box.run("stop", name, env=env).err
    assert "Unable to contact" in said and "has ended" in said
