"""The manual: the guide's commands run, links lead somewhere, and the reference is complete."""

import re

import pytest
from guide import CLUSTER_PAGES, GUIDE, OWN_TEST_PAGES, Command, Page, missing_lines, run_page
from harness import ROOT

import longboat

PAGES = sorted(path.stem for path in GUIDE.glob("*.md"))
REFERENCE = ROOT / "docs" / "reference"
DOCUMENTS = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]


def local_pages():
    for name in sorted(set(PAGES) - {*CLUSTER_PAGES, *OWN_TEST_PAGES}):
        uses_torch = re.search(
            r"^\$ .*(train|fit)\.py|^import .*torch", (GUIDE / f"{name}.md").read_text(), re.M
        )
        marks = [pytest.mark.framework] * bool(uses_torch)
        marks += [pytest.mark.slow] * (name in ("training-state", "trainer-and-lightning"))
        yield pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", list(local_pages()))
def test_a_page_does_what_it_shows(box, port, name):
    run_page(box, name, {"7000": port})


def test_every_page_opens_with_a_command_and_its_output():
    for name in PAGES:
        text = (GUIDE / f"{name}.md").read_text()
        opening = Page(text).blocks[0]
        assert any(command.shown for command in opening), name
        assert "\n## " not in text.partition("```console")[0], name


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nlongboat status\n```\n",
        "```console\nlongboat status\n```\n",
        "```python\n# unused.py\n```\n",
        "- item\n  ```console\n  $ longboat status\n  ```\n",
        "text\n\n    longboat status\n",
    ],
)
def test_a_block_that_nothing_runs_is_refused(text):
    with pytest.raises(AssertionError):
        Page(text)


def test_only_the_varying_parts_of_output_may_differ():
    command = Command("", "longboat run a.py", ["rank 1, pid 4711, after 1.5 s", "done", "done"])
    assert missing_lines(command, "done\nrank 1,  pid 7, after 0.2 s\ndone\n") == []
    assert missing_lines(command, "done\nrank 0, pid 7, after 0.2 s\n") == command.shown[::2]


def prose(path):
    return re.sub(r"^```.*?^```$", "", path.read_text(), flags=re.M | re.S)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(path)):
        yield (path.parent / target).resolve() if target else path, anchor


def test_links_and_anchors_resolve():
    broken = [
        f"{path}: {target}#{anchor}"
        for path in DOCUMENTS
        for target, anchor in links(path)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    assert set(ROOT.glob("docs/*/*.md")) - {target for target, _ in links(index)} == set()


def test_the_files_that_the_manual_names_exist():
    in_tree = r"`((?:src|python|include|tests|bench|examples|scripts)/[\w./-]+)`"
    named = {name for path in DOCUMENTS for name in re.findall(in_tree, prose(path))}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_reference_names_every_option_and_its_variable(box):
    commands = re.findall(r"^  (\w+) ", box.run("--help").out, re.M)
    help_text = "".join(box.run(command, "--help").out for command in commands)
    word = re.compile(r"--[\w-]+|\b(?:PADDLE|LONGBOAT|TORCH|TORCHELASTIC)_[A-Z_]+")
    pages = [REFERENCE / name for name in ("options.md", "timeouts.md", "variables.md")]
    documented = {name for page in pages for name in word.findall(page.read_text())}
    options = re.findall(r"^  (-.*)", help_text, re.M)
    variables = re.findall(r"Variable:\s+([^.]+)", help_text)
    assert len(options) > 100 and len(variables) > 20
    assert set(word.findall(" ".join(options + variables))) - documented == set()


def test_the_reference_names_the_whole_api():
    page = (REFERENCE / "api.md").read_text()
    classes = [longboat.Fleet, longboat.SparseTable, longboat.DenseTable, longboat.Ticket]
    names = {name for kind in classes for name in dir(kind) if not name.startswith("_")}
    headers = "".join(path.read_text() for path in ROOT.glob("include/longboat/*.h"))
    names |= {*longboat.__all__, *re.findall(r"\b(lb_\w+?)(?:_async)?\(", headers)}
    assert [name for name in names if not re.search(rf"[`.]{name}\b", page)] == []
