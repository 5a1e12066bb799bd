"""Rules on the structure of src, which `make lint` runs."""

import re
from collections import defaultdict
from pathlib import Path

import graphlib

SRC = Path(__file__).resolve().parents[2] / "src"

# What each directory may include besides itself. A subdirectory without a row has its parent's.
PS = ["rules", "config", "table", "wire", "checkpoint", "convert", "client", "server", "fleet"]
LAYERS = {
    "base": [],
    "heartbeat": ["base"],
    **{f"ps/{name}": ["base", *(f"ps/{below}" for below in PS[:i])] for i, name in enumerate(PS)},
    "config": ["base", "ps"],
    "state": ["base", "ps"],
    "job": ["base", "ps/config"],
    "rendezvous": ["base", "job"],
    "observe": ["base", "job"],
    "supervise": ["base", "job", "rendezvous", "observe", "ps", "state"],
    "submit": ["base", "job", "ps", "config"],
    "cli": ["base", "job", "rendezvous", "observe", "supervise", "submit", "ps", "config", "state"],
}


def read_sources():
    """The code of each file, by its path below src, without comments."""
    paths = sorted(SRC.rglob("*.[ch]"))
    token = re.compile(r"""/\*.*?\*/|("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')""", re.S)
    return {str(path.relative_to(SRC)): token.sub(r"\1", path.read_text()) for path in paths}


def is_within(path, directories):
    return path.startswith(tuple(f"{directory}/" for directory in directories))


def layering_faults(sources):
    faults = [f"no {name}" for name in LAYERS if not any(is_within(p, [name]) for p in sources)]
    for path, code in sources.items():
        layer = next((name for name in LAYERS if is_within(path, [name])), None)
        if not layer:
            faults.append(f"{path} is in no layer")
            continue
        for header in re.findall(r'#include "(.*)"', code):
            if header in sources and not is_within(header, [layer, *LAYERS[layer]]):
                faults.append(f"{path} includes {header}")
    return faults


def duplicate_tags(sources):
    files = defaultdict(list)
    for path, code in sources.items():
        for tag in re.findall(r"\b(?:struct|union|enum) (\w+) \{", code):
            files[tag].append(path)
    return {tag: paths for tag, paths in files.items() if len(paths) > 1}


def call_graph(sources):
    """For each C file, the others whose functions it names."""
    definition = re.compile(r"^(static )?(?:\w[^;{}=()]*?[ *])?(\w+)\([^;{}]*\)\n\{", re.M)
    files = {path: code for path, code in sources.items() if path.endswith(".c")}
    defined = {path: definition.findall(code) for path, code in files.items()}
    owners = {name: path for path in files for static, name in defined[path] if not static}
    graph = {}
    for path, code in files.items():
        code = re.sub(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", "", code)
        # A name without an underscore is too often a variable's, unless it is called.
        names = set(re.findall(r"(?<![\w.>])(?<!struct )(\w+_\w+|\w+(?=\())", code))
        names -= {name for _, name in defined[path]}
        graph[path] = {owners[name] for name in names if name in owners}
    return graph


def find_cycle(sources):
    try:
        graphlib.TopologicalSorter(call_graph(sources)).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_each_directory_includes_only_those_below_it():
    assert layering_faults(read_sources()) == []


def test_no_two_types_share_a_tag():
    assert duplicate_tags(read_sources()) == {}


def test_no_files_call_each_other_in_a_circle():
    assert find_cycle(read_sources()) is None


def test_each_rule_can_fail():
    sources = read_sources()
    upward = {**sources, "base/x.c": '#include "job/spec.h"'}
    assert layering_faults(upward) == ["base/x.c includes job/spec.h"]
    renamed = {path.replace("observe/", "watch/"): code for path, code in sources.items()}
    assert "no observe" in layering_faults(renamed)
    assert "arena" in duplicate_tags({**sources, "job/x.c": "struct arena {"})
    circle = {"a.c": "void a(void)\n{\nb();\n}", "b.c": "void b(void)\n{\na();\n}"}
    assert set(find_cycle(circle)) == {"a.c", "b.c"}
