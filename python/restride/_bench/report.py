"""Results as a table, JSON and a chart."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from restride._bench.measure import Row
from restride._text import format_bytes, format_table

Results = Mapping[str, Sequence[Row]]
MOST_ROWS = 20
WORST_ROWS = 6


def _format_seconds(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.2f} us"
    return f"{seconds * 1e3:.2f} ms"


def _worst(rows: Sequence[Row]) -> Sequence[Row]:
    if len(rows) <= MOST_ROWS or not rows[0].baseline:
        return rows
    return sorted(rows, key=lambda row: row.ratio("restride"))[-WORST_ROWS:]


def _contenders(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.timings if name != row.baseline))


def _cell(row: Row, name: str) -> str:
    if name not in row.timings:
        return ""
    timing = row.timings[name]
    value = f"{row.ratio(name):.2f}x" if row.baseline else _format_seconds(timing.seconds)
    return f"{value} ({timing.spread:.0%})"


def format_suite(suite: str, rows: Sequence[Row]) -> str:
    shown, names = _worst(rows), _contenders(rows)
    baseline = rows[0].baseline
    table = [[suite, "moved", baseline or "", *names, ""]]
    for row in shown:
        table.append(
            [
                row.case,
                format_bytes(row.moved_bytes) if row.moved_bytes else "",
                _format_seconds(row.timings[row.baseline].seconds) if row.baseline else "",
                *(_cell(row, name) for name in names),
                ", ".join(f"{key}: {value:.0f}" for key, value in row.notes.items()),
            ]
        )
    text = format_table(table, right=range(1, len(names) + 3))
    for threads in dict.fromkeys(row.notes.get("threads") for row in rows if row.baseline):
        ratios = [
            r.ratio("restride") for r in rows if r.baseline and r.notes.get("threads") == threads
        ]
        text += (
            f"\nrestride as a multiple of {baseline}, {len(ratios)} cases"
            f"{f' (threads: {threads})' if threads else ''}: "
            f"mean {statistics.mean(ratios):.2f}, geometric mean "
            f"{statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}"
        )
    return text + (" (the worst are shown)" if len(shown) < len(rows) else "")


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def save_json(path: str, machine: Mapping[str, str], results: Results) -> None:
    """With a line for each case, so that a new run's changes can be read."""

    def line(row: Row) -> str:
        ratio = {"ratio": row.ratio("restride")} if row.baseline else {}
        return "  " + json.dumps(_rounded(asdict(row) | ratio))

    suites = ",\n".join(
        f" {json.dumps(suite)}: [\n" + ",\n".join(map(line, rows)) + "\n ]"
        for suite, rows in results.items()
    )
    with open(path, "w", encoding="utf-8") as file:
        file.write(f'{{"machine": {json.dumps(machine)},\n"suites": {{\n{suites}\n}}}}\n')


def save_chart(path: str, title: str, results: Results) -> None:
    from matplotlib.figure import Figure

    charted = {
        suite: [row for row in _worst(rows) if row.baseline] for suite, rows in results.items()
    }
    charted = {suite: rows for suite, rows in charted.items() if rows} or charted
    heights = [1 + 0.17 * len(rows) * (1 + len(_contenders(rows))) for rows in charted.values()]
    figure = Figure(figsize=(10, sum(heights) + 0.5), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(len(charted), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (suite, rows) in zip(panels, charted.items(), strict=True):
        names = _contenders(rows)
        for i, name in enumerate(names):
            present = [(y, row) for y, row in enumerate(rows) if name in row.timings]
            height = 0.8 / len(names)
            bars = axes.barh(
                [y - 0.4 + (i + 0.5) * height for y, _ in present],
                [row.ratio(name) for _, row in present],
                height,
                label=name,
            )
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.set_yticks(range(len(rows)), [row.case for row in rows])
        axes.margins(x=0.1)
        axes.invert_yaxis()
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        if rows:
            axes.set_xlabel(f"{suite}: time as a multiple of {rows[0].baseline} (less is better)")
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path)
