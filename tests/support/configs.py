"""Writing PaddleRec's two files, and reading its tables."""

import json

import yaml

# Each process records what it saw. The trainers wait for the servers to have done so.
RECORDER = """
role = os.environ.get("TRAINING_ROLE", "NONE")
config = json.loads(Path(os.environ["LONGBOAT_CONFIG"]).read_text())
seen = {"env": dict(os.environ), "argv": sys.argv, "python": sys.executable, "config": config}
tell(f"record.{os.environ['mode']}.{role}.{RANK}.{os.getpid()}", seen)
print("I am", role, RANK)
servers = os.environ.get("PADDLE_PSERVERS_IP_PORT_LIST", "").count(":")
while len(list(Path().glob(f"record.{os.environ['mode']}.PSERVER.*"))) < servers:
    time.sleep(0.005)
"""


def write(box, name, content):
    path = box.path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str):
        content = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    path.write_text(content)


def runner(kind, name="fit", **keys):
    return {"name": name, "class": kind, "epochs": 1, "command": "python worker.py", **keys}


def write_config(box, *runners, files=4, workspace="job", **keys):
    """A config.yaml that runs them all, with its model and data. Returns the line for it."""
    box.script(RECORDER)
    write(box, f"{workspace}/net.py", "")
    for part in range(files):
        write(box, f"{workspace}/data/part-{part}", "click:1\n")
    phase = {"model": "{workspace}/net.py", "dataset_name": "clicks"}
    config = {
        "workspace": workspace,
        "mode": [one["name"] for one in runners],
        "runner": list(runners),
        "phase": [{"name": "phase1", **phase, "thread_num": 5}, {"name": "phase12", **phase}],
        "dataset": [{"name": "clicks", "data_path": "{workspace}/data"}],
    }
    write(box, "config.yaml", config | keys)
    return "submit -m config.yaml"


def records(box, mode="fit", role="TRAINER"):
    return [
        json.loads(path.read_text()) for path in sorted(box.path.glob(f"record.{mode}.{role}.*"))
    ]


def table(output, title):
    lines = output.split("\n")
    head = next(i for i, line in enumerate(lines) if line.strip().startswith(title))
    end = lines.index(lines[head - 1], head)
    width = len(lines[head]) - 55
    return {row[:width].rstrip(): row[width + 5 :].rstrip() for row in lines[head + 2 : end]}


def job_file(output):
    """The job.json that a dry run shows, with its variables as a dict."""
    job, _ = json.JSONDecoder().raw_decode(output[output.index('{\n  "version"') :])
    return job | {"variables": dict(entry.split("=", 1) for entry in job["variables"])}
