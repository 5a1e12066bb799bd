"""Draws benchmarks.svg from the tables of docs/reference/benchmarks.md, so that the two agree."""

from __future__ import annotations

import argparse
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parent.parent / "docs/reference/benchmarks.md"
CHART = PAGE.with_suffix(".svg")
WIDTH, MARGIN, LABELS, LONGEST_BAR, ROW = 720, 16, 230, 400, 22
OURS, THEIRS, INK = "#1f6feb", "#9aa4af", "#1f2328"


@dataclass
class Bar:
    label: str
    heading: str
    row: str
    column: str = "ms"

    @property
    def colour(self) -> str:
        return OURS if self.label.lower().startswith("longboat") else THEIRS


PANELS = {
    "Eight workers, start to exit (ms, less is better)": [
        Bar(name, "Start to exit", name)
        for name in ("longboat run", "mpiexec.hydra", "Paddle's launcher", "torchrun")
    ],
    "A killed PyTorch worker, to the next step (ms, less is better)": [
        Bar("longboat torchrun --standby", "A killed worker", "PyTorch, with --standby"),
        Bar("longboat torchrun", "A killed worker", "PyTorch, without"),
        Bar("torchrun", "A killed worker", "PyTorch, torchrun"),
    ],
    "Sparse pull and push from Python (million keys a second, more is better)": [
        Bar("Longboat, shared memory", "On one host", "the reference step", "from Python"),
        Bar("Longboat, TCP", "Beside other servers", "Longboat", "M keys/s"),
        *(
            Bar(name, "Beside other servers", name, "M keys/s")
            for name in ("torch.distributed.rpc", "Paddle's server", "Redis, pipelined")
        ),
    ],
}


def figure_of(bar: Bar, page: str) -> str:
    """From the first table under the bar's heading, as it is written there."""
    section = page.partition(f"# {bar.heading}\n")[2].partition("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    for cells in rows:
        if cells[0] == bar.row and bar.column in rows[0]:
            return cells[rows[0].index(bar.column)]
    sys.exit(f'{PAGE} has no "{bar.column}" for "{bar.row}" under "{bar.heading}"')


def text(x: float, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 15}"{attributes}>{escape(words)}</text>'


def panel(title: str, bars: list[Bar], page: str, top: int) -> list[str]:
    figures = [figure_of(bar, page) for bar in bars]
    values = [float(figure.replace(",", "")) for figure in figures]
    shapes = [text(MARGIN, top, title, ' font-weight="bold"')]
    for place, (bar, figure, value) in enumerate(zip(bars, figures, values), 1):
        y, length = top + place * ROW, LONGEST_BAR * value / max(values)
        shapes += [
            text(LABELS - 8, y, bar.label, ' text-anchor="end"'),
            f'<rect x="{LABELS}" y="{y + 3}" width="{length:.1f}" height="{ROW - 6}"'
            f' fill="{bar.colour}"/>',
            text(LABELS + length + 6, y, figure),
        ]
    return shapes


def draw(page: str) -> str:
    shapes, top = [], MARGIN
    for title, bars in PANELS.items():
        shapes += panel(title, bars, page, top)
        top += (len(bars) + 1) * ROW + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top}"'
            f' font-family="sans-serif" font-size="13" fill="{INK}">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the chart is out of date")
    checks = parser.parse_args().check
    chart = draw(PAGE.read_text())
    if not checks:
        CHART.write_text(chart)
    elif not CHART.exists() or CHART.read_text() != chart:
        sys.exit(f"{CHART} is out of date; run bench/chart.py")


if __name__ == "__main__":
    main()
