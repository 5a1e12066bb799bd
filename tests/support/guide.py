"""Runs the commands on a page of docs/guide, and compares their output with the page's.

A page has two kinds of code block, and any other is refused, so that nothing goes untested:

- A `console` block has commands after `$ ` or `HOST$ `, each followed by some of its output.
  `$ echo $?` shows the status of the command before it, which must otherwise be 0.
- Any other block is a file, whose first line, after any `#!`, is a comment with its name.

The commands run in a copy of examples/guide, in one shell for each host. Those of different hosts
run at the same time, until the block ends.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from fleets import PACKAGE
from harness import LONGBOAT, ROOT, wait_until

GUIDE = ROOT / "docs" / "guide"

# tests/cluster runs these pages, and tests/e2e all the others.
CLUSTER_PAGES = ["several-nodes", "elastic", "ssh", "slurm", "kubernetes"]
# These need more than a shell, and have tests of their own.
OWN_TEST_PAGES = ["recipes", "unattended"]

# These show a job that may still be on its way to the state on the page, so the test polls them.
QUERY = re.compile(r"longboat (status|logs|stacks)\b")

# What differs from run to run: the form that it has on a page, and what the output may have there.
VARYING = [
    (r"\d{8}-\d{6}-[a-z]{6}", r"\d{8}-\d{6}-[a-z]{6}"),
    (r"(?<=hello-)[a-z]{8}", r"[a-z]{8}"),
    (r"\d{4}-\d\d-\d\d", r"[\d-]+"),
    (r"\d\d:\d\d:\d\d", r"[\d:]+"),
    (r"\d+\.\d+ s\b", r"(\d+m )?[\d.]+ ?s"),
    (r"[\d.]+ MiB", r"[\d.]+ [KMG]iB"),
    (r"\d+%", r"\d+%"),
    (r"\b\d{4,}\b", r"\d+"),
    (r"/home/me[\w./-]*(?=/)", r"\S+"),
    (r"\blaptop\b", r"\S+"),
    (r"lost a peer|stopped by Longboat", r"(lost a peer|stopped by Longboat)"),
    (r"\s+", r"\s+"),
]
# A running job's steps and rates.
VARYING_IN_QUERIES = [*VARYING, (r"\d+\.\d+|\d{2,}", r"[\d.]+")]


@dataclass
class Command:
    host: str
    line: str
    shown: list = field(default_factory=list)
    status: int = 0


def line_pattern(shown, varying):
    any_varying = re.compile("|".join(f"({form})" for form, _ in varying))
    pattern, position = "", 0
    for match in any_varying.finditer(shown):
        pattern += re.escape(shown[position : match.start()]) + varying[match.lastindex - 1][1]
        position = match.end()
    return pattern + re.escape(shown[position:])


def missing_lines(command, output):
    """In any order, since ranks print at the same time. `...` stands for lines left out."""
    varying = VARYING_IN_QUERIES if QUERY.match(command.line) else VARYING
    unmatched = [line.strip() for line in output.splitlines()]
    missing = []
    for shown in (line.strip() for line in command.shown if line.strip() not in ("", "...")):
        pattern = re.compile(line_pattern(shown, varying))
        if found := next(filter(pattern.fullmatch, unmatched), None):
            unmatched.remove(found)
        else:
            missing.append(shown)
    return missing


def parse_commands(text):
    commands = []
    for host, line, shown in re.findall(r"^(\w*)\$ (.*)\n((?:(?!\w*\$ ).*\n)*)", text, re.M):
        if line == "echo $?":
            commands[-1].status = int(shown)
        else:
            commands.append(Command(host, line, shown.splitlines()))
    return commands


class Page:
    def __init__(self, text):
        self.blocks, self.files = [], {}
        fenced = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
        assert not re.search(r"```|~~~|\n\n {4}", fenced.sub("", text)), "a stray code block"
        for language, body in fenced.findall(text):
            if language == "console":
                assert re.match(r"\w*\$ ", body), f"output with no command:\n{body}"
                self.blocks.append(parse_commands(body))
            else:
                name = re.match(r"(?:#!.*\n)?# (\w+\.\w+)\n", body)
                assert name, f"nothing runs this block:\n{body}"
                self.files[name[1]] = body
        lines = [command.line for block in self.blocks for command in block]
        for name in self.files:
            users = [*lines, *(body for other, body in self.files.items() if other != name)]
            assert any(name in user for user in users), f"nothing uses {name}"


class Shell:
    """One host's bash. It keeps variables and background jobs from one command to the next."""

    def __init__(self, box, host, prefix):
        self.output = box.path.parent / f"shell-{host}.output"
        self.status = self.output.with_suffix(".status")
        self.pending = None
        path = f"{Path(LONGBOAT).parent}:{box.env['PATH']}"
        env = {**PACKAGE, "PATH": path, "XDG_STATE_HOME": box.state.parent / host}
        self.bash = box.start("", program=[*prefix, "bash"], env=env, stdin=subprocess.PIPE)

    def start(self, command):
        self.finish()
        self.pending = command
        self.send()

    def send(self):
        self.output.unlink(missing_ok=True)  # a job in the background may still write to it
        self.status.write_text("")
        script = f"{{ {self.pending.line}\n}} </dev/null >{self.output} 2>&1\n"
        os.write(self.bash.process.stdin.fileno(), f"{script}echo $? >{self.status}\n".encode())

    def difference(self):
        """Waits for the pending command, and returns how it differs from the page, if it does."""
        status = int(wait_until(self.status.read_text))
        output = self.output.read_text()
        missing = missing_lines(self.pending, output)
        if status == self.pending.status and not missing:
            return None
        return f"$ {self.pending.line}\nstatus {status}, lacking {missing}, in:\n{output}"

    def finish(self):
        if not self.pending:
            return
        differences = [self.difference()]

        def query_again():
            self.send()
            differences.append(self.difference())
            return not differences[-1]

        try:
            if differences[-1] and QUERY.match(self.pending.line):
                wait_until(query_again)
        finally:
            assert not differences[-1], differences[-1]
        self.pending = None

    def close(self):
        self.bash.process.communicate(b"wait\n")
        self.bash.finish()


def sections(name):
    """A page's text by its headings, with "" for what comes before the first."""
    opening, *rest = (GUIDE / f"{name}.md").read_text().split("\n## ")
    return {"": opening, **dict(text.split("\n", 1) for text in rest)}


def run_page(box, name, replacements=None, prefixes=None, section=None):
    """`replacements` fit the page's addresses and names to the test's. `prefixes` has, for each
    prompt's host, the words that run a command there."""
    text = (GUIDE / f"{name}.md").read_text() if section is None else sections(name)[section]
    for old, new in (replacements or {}).items():
        text = text.replace(old, str(new))
    page = Page(text)
    shutil.copytree(ROOT / "examples" / "guide", box.path, dirs_exist_ok=True)
    for file, body in page.files.items():
        (box.path / file).write_text(body)
    shells = {host: Shell(box, host, prefix) for host, prefix in (prefixes or {"": []}).items()}
    for block in page.blocks:
        for command in block:
            shells[command.host].start(command)
        for shell in shells.values():
            shell.finish()
    for shell in shells.values():
        shell.close()
    box.await_silence()
