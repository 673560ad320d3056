"""Draws the README's chart from the tables in docs/benchmarks.md."""

import itertools
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
CONTENDERS = {"restride": "#1f6feb", "PyTorch": "#b1b8c0", "torch.compile": "#f0a35e"}
# Each takes the first table under a heading, from that column on.
PANELS = (
    ("H100", "GPU", 0),
    ("2 EPYC cores", "Moves on the CPU", 0),
    ("16 Xeon cores", "Moves on the CPU", 3),
)


def read_table(heading: str) -> dict[str, list[str]]:
    lines = (DOCS / "benchmarks.md").read_text().split(f"\n## {heading}\n")[1].splitlines()
    start = itertools.dropwhile(lambda line: not line.startswith("|"), lines)
    rows = [line.strip("| ").split(" | ") for line in itertools.takewhile(bool, start)]
    return {case: [cell.strip("*") for cell in cells] for case, *cells in rows[2:]}


def draw() -> Figure:
    cases = list(itertools.takewhile("geometric mean".__ne__, read_table("Moves on the CPU")))
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharex=True, sharey=True)
    for axes, (title, heading, column) in zip(panels, PANELS, strict=True):
        table = read_table(heading)
        for i, (name, color) in enumerate(CONTENDERS.items()):
            cells = [table[case][column + i] for case in cases]
            places = [row + 0.28 * (i - 1) for row in range(len(cases))]
            bars = axes.barh(places, list(map(float, cells)), 0.28, color=color, label=name)
            axes.bar_label(bars, cells, padding=2, fontsize=7)
        axes.set(title=title, xscale="log", xlim=(0.5, 130))
        axes.set_xticks([1, 3, 10, 30], ["1", "3", "10", "30"])
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.6, zorder=0)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(cases)), cases)
    panels[0].invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel("Time as a multiple of a plain copy (less is better)", fontsize=10)
    return figure


if __name__ == "__main__":
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "restride"}):
        draw().savefig(sys.argv[1], metadata={"Date": None})
