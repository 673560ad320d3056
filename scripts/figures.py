"""Writes the docs' tables and the README's chart from bench/results and the built-in rules.

A table stands between a line `<!-- figures: KIND ARGUMENTS -->` and a line `<!-- end -->`. KIND is
one of the functions in TABLES, or `job` for a sentence.

usage: figures.py [FOLDER]    (to write there instead of over the checkout's files)
"""

import json
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "docs/benchmarks.md", "docs/reference/models.md")
MACHINES = {
    "h100": "H100",
    "h200": "H200",
    "xeon-16": "16 Xeon cores",
    "xeon-2": "2 Xeon cores",
    "epyc-2": "2 EPYC cores",
    "epyc-2-avx2": "2 EPYC cores, AVX2",
    "opencl": "OpenCL CPU device",
}
CPUS = ("xeon-16", "epyc-2")
HEADLINED = ("h100", *CPUS)
NAMES = {"torch": "PyTorch", "torch.compile": "`torch.compile`"}
COMPILERS = ("restride", "torch.compile")
COLOURS = {"restride": "#1f6feb", "torch": "#b1b8c0", "torch.compile": "#f0a35e"}

Row = dict[str, Any]
Table = list[list[str]]
RESULTS = {name: json.loads((ROOT / f"bench/results/{name}.json").read_text()) for name in MACHINES}


def rows_of(machine: str, suite: str) -> list[Row]:
    return list(RESULTS[machine]["suites"].get(suite, []))


def seconds(row: Row, contender: str) -> float:
    return float(row["timings"][contender]["seconds"])


def ratio(row: Row, contender: str = "restride") -> float:
    return seconds(row, contender) / seconds(row, row["baseline"])


def speedup(row: Row, peers: Iterable[str]) -> float:
    """Over the fastest of the peers."""
    return min(seconds(row, p) for p in peers if p in row["timings"]) / seconds(row, "restride")


def cell(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.{0 if value >= 99.5 else 1 if value >= 9.995 else 2}f}"


def summed_up(how: Callable[[list[float]], float], values: Iterable[float]) -> str:
    listed = list(values)
    return cell(how(listed) if listed else None)


def contenders(rows: Sequence[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row["timings"])
    return [name for name in names if name != rows[0]["baseline"]]


def machines() -> Table:
    table = [["Name", "Host", "Threads", "SIMD", "PyTorch", "Last measured"]]
    for name, title in MACHINES.items():
        m = RESULTS[name]["machine"]
        simd = m["cpu"].split()[0].replace("AVX3", "AVX-512")
        table.append([title, m["processor"], m["threads"], simd, m["torch"], m["date"]])
    return table


def ratios(machine: str, suite: str, *notes: str) -> Table:
    """Each contender's time as a multiple of the baseline's, and the named notes."""
    rows = [row for row in rows_of(machine, suite) if row["baseline"]]
    names = contenders(rows)
    table = [[MACHINES[machine], *(NAMES.get(name, name) for name in names), *notes]]
    for row in rows:
        cells = [cell(ratio(row, name) if name in row["timings"] else None) for name in names]
        table.append([row["case"], *cells, *(cell(row["notes"][note]) for note in notes)])
    if suite in ("moves", "fusion", "lookup"):
        means = [summed_up(geometric_mean, (ratio(row, name) for row in rows)) for name in names]
        table.append(["**Geometric mean**", *means, *[""] * len(notes)])
    return table


def permutations() -> Table:
    table = [
        ["Element, bytes", *(f"{MACHINES[m]}: {x}" for m in HEADLINED for x in ("mean", "worst"))]
    ]
    for size in ("1", "2", "4", "8", "16", "All"):
        table.append([size])
        for machine in HEADLINED:
            rows = rows_of(machine, "permutations")
            own = [ratio(row) for row in rows if size in ("All", row["case"].split()[0])]
            table[-1] += [cell(geometric_mean(own)), cell(max(own))]
    return table


def times(machine: str, suite: str, unit: str, beside: str = "restride") -> Table:
    """The cases without a baseline, from the runs that `beside` took part in."""
    scale = {"µs": 1e6, "ms": 1e3}[unit]
    rows = [r for r in rows_of(machine, suite) if not r["baseline"] and beside in r["timings"]]
    names = contenders(rows)
    return [[f"{MACHINES[machine]}, {unit}", *(NAMES.get(name, name) for name in names)]] + [
        [
            row["case"],
            *(cell(scale * seconds(row, n) if n in row["timings"] else None) for n in names),
        ]
        for row in rows
    ]


def layers(*of: str) -> Table:
    """For each layer and direction, the geometric mean over its widths."""
    table = [["Layer", *(f"{MACHINES[m]}: {NAMES.get(n, n)}" for m in of for n in COLOURS)]]
    groups: dict[str, dict[str, list[Row]]] = {}
    for machine in of:
        for row in rows_of(machine, "layers"):
            layer = re.sub(r" \d+", "", row["case"])
            groups.setdefault(layer, {}).setdefault(machine, []).append(row)
    for layer, own in groups.items():
        means = (geometric_mean(ratio(row, n) for row in own[m]) for m in of for n in COLOURS)
        table.append([layer, *map(cell, means)])
    return table


def models(machine: str) -> Table:
    firsts = [f"First result, s: {NAMES.get(name, name)}" for name in COMPILERS]
    table = [[f"{MACHINES[machine]}, ms", *(NAMES.get(name, name) for name in COLOURS), *firsts]]
    for row in rows_of(machine, "models"):
        steps = [1e3 * seconds(row, name) for name in COLOURS]
        waits = [row["notes"][f"{name}'s first result ms"] / 1e3 for name in COMPILERS]
        table.append([row["case"], *map(cell, steps + waits)])
    return table


def speedups(suite: str) -> Table:
    """By machine and number of threads."""
    columns: dict[str, dict[str, float]] = {}
    for machine in CPUS:
        for row in rows_of(machine, suite):
            threads = row["notes"]["threads"]
            title = f"{MACHINES[machine].split()[1]}, {threads} thread{'s' * (threads > 1)}"
            columns.setdefault(title, {})[row["case"]] = 1 / ratio(row)
    cases = next(iter(columns.values()))
    table = [[case, *(cell(column[case]) for column in columns.values())] for case in cases]
    means = [cell(geometric_mean(column.values())) for column in columns.values()]
    return [["Case", *columns], *table, ["**Geometric mean**", *means]]


def headline_ratios() -> Table:
    lines: list[tuple[str, str, str, Callable[[list[float]], float]]] = [
        (
            "10 transposes, pads, slices, cats and RoPEs: **restride**",
            "moves",
            "restride",
            geometric_mean,
        ),
        ("The same: restride's worst", "moves", "restride", max),
        ("The same: `torch.compile`", "moves", "torch.compile", geometric_mean),
        ("The same: PyTorch", "moves", "torch", geometric_mean),
        ("200 random permutations: **restride**", "permutations", "restride", geometric_mean),
        ("The same: restride's worst", "permutations", "restride", max),
        (
            "Resharding 2 GB in memory, against `cp` on one thread: **restride**",
            "checkpoints",
            "restride",
            geometric_mean,
        ),
        ("A checked training step, against the CPU's", "training", "restride", geometric_mean),
    ]
    return [["Time as a multiple of the copy", *(MACHINES[m] for m in HEADLINED)]] + [
        [title, *(summed_up(how, (ratio(r, name) for r in rows_of(m, suite))) for m in HEADLINED)]
        for title, suite, name, how in lines
    ]


def headline_speedups() -> Table:
    def mean(machine: str, suite: str, peers: list[str], wanted: Callable[[Row], bool]) -> str:
        least: dict[str, float] = {}  # each MPI has a run of its own
        for row in filter(wanted, rows_of(machine, suite)):
            least[row["case"]] = min(speedup(row, peers), least.get(row["case"], float("inf")))
        return summed_up(geometric_mean, least.values())

    lines: list[tuple[str, str, list[str], Callable[[Row], bool]]] = [
        (
            "4 collectives of 8 B to 64 MiB: the faster of the MPIs measured",
            "collectives",
            ["Open MPI", "MPICH"],
            bool,
        ),
        (
            "Their all-reduce through `torch.distributed`: the faster of Gloo and DeepSpeed",
            "backend",
            ["Gloo", "DeepSpeed"],
            lambda row: row["case"].startswith("all_reduce"),
        ),
        (
            "Changing a DTensor's sharding: a hand-written exchange on Gloo",
            "dtensor",
            ["by hand"],
            bool,
        ),
        (
            "Embedding lookup, one thread each: FBGEMM",
            "lookup",
            ["FBGEMM"],
            lambda r: r["notes"]["threads"] == 1,
        ),
        (
            "Embedding lookup, all threads each: FBGEMM",
            "lookup",
            ["FBGEMM"],
            lambda r: r["notes"]["threads"] > 1,
        ),
        (
            "Other sparse ops, all threads each: FBGEMM",
            "sparse",
            ["FBGEMM"],
            lambda r: r["notes"]["threads"] > 1,
        ),
    ]
    return [["Times as fast as the peer", *(MACHINES[m] for m in CPUS)]] + [
        [title, *(mean(machine, suite, peers, wanted) for machine in CPUS)]
        for title, suite, peers, wanted in lines
    ]


def job(name: str) -> str:
    """The README's figure for one of the jobs that it shows."""

    def case(machine: str, suite: str, title: str) -> Row:
        return next(row for row in rows_of(machine, suite) if row["case"] == title)

    if name == "convert":
        row = case("xeon-16", "formats", "DCP of 4 ranks to full")
        return (
            f"On 16 Xeon cores, 2 GB of DCP shards in memory take "
            f"{seconds(row, 'restride'):.2f} s. "
            f"PyTorch's `dcp_to_torch_save` takes {seconds(row, 'dcp_to_torch_save'):.1f} s."
        )
    if name == "sync":
        row = case("h200", "sync", "float32 to bfloat16")
        return (
            "From two float32 trainers into two bfloat16 servers that share an H200, 1.7 GB take "
            f"{1e3 * seconds(row, 'restride'):.1f} ms. One process copies as many bytes in "
            f"""{1e3 * seconds(row, "one process's copy"):.1f} ms."""
        )
    if name == "compile":
        row = case("h200", "models", "Llama, training")
        steps = [f"{1e3 * seconds(row, name):.1f} ms" for name in COLOURS]
        ours, theirs = (row["notes"][f"{name}'s first result ms"] / 1e3 for name in COMPILERS)
        return (
            f"On an H200, a small Llama's training step takes {steps[0]}, against {steps[1]} in "
            f"eager PyTorch. Inductor is faster at {steps[2]}, but takes {theirs:.0f} s to start "
            f"where restride takes {ours:.0f} s."
        )
    mean = geometric_mean(map(ratio, rows_of("xeon-16", "training")))
    return f"On 16 Xeon cores, a checked training step takes {mean:.1f} times as long as a CPU's."


def families(format: str | None) -> list[Row]:
    files = sorted((ROOT / "src/checkpoint/models/rules").glob("*.json"))
    every = (family for file in files for family in json.loads(file.read_text()))
    return [own for own in every if "model_types" in own and own.get("format") == format]


def model_types() -> Table:
    return [["Family", "`model_type`", "What tp cuts, besides the vocabulary"]] + [
        [own["name"], ", ".join(own["model_types"]), own["cuts"]] for own in families(None)
    ]


def format_types(format: str) -> Table:
    names = sorted(name for own in families(format) for name in own["model_types"])
    return [["`model_type`"], [", ".join(names)]]


TABLES: dict[str, Callable[..., Table]] = {
    table.__name__: table
    for table in (
        machines,
        ratios,
        permutations,
        layers,
        models,
        times,
        speedups,
        headline_ratios,
        headline_speedups,
        model_types,
        format_types,
    )
}


def with_tables(page: str) -> str:
    def fill(block: re.Match[str]) -> str:
        kind, *arguments = shlex.split(block[1])
        if kind == "job":
            lines = [job(*arguments)]
        else:
            header, *rows = TABLES[kind](*arguments)
            lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        return "\n".join([f"<!-- figures: {block[1]} -->", *lines, "<!-- end -->"])

    return re.sub(r"<!-- figures: (.*?) -->.*?<!-- end -->", fill, page, flags=re.S)


def draw() -> Figure:
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    panels = figure.subplots(1, len(HEADLINED), sharex=True, sharey=True)
    for axes, machine in zip(panels, HEADLINED, strict=True):
        rows = rows_of(machine, "moves")
        for i, (name, colour) in enumerate(COLOURS.items()):
            values = [ratio(row, name) for row in rows]
            places = [place + 0.28 * (i - 1) for place in range(len(rows))]
            label = NAMES.get(name, name).strip("`")
            bars = axes.barh(places, values, 0.28, color=colour, label=label)
            axes.bar_label(bars, list(map(cell, values)), padding=2, fontsize=7)
        axes.set(title=MACHINES[machine], xscale="log", xlim=(0.5, 130))
        axes.set_xticks([1, 3, 10, 30], ["1", "3", "10", "30"])
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.6, zorder=0)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [row["case"] for row in rows])
    panels[0].invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel("Time as a multiple of a plain copy (less is better)", fontsize=10)
    return figure


def main(folder: Path = ROOT) -> None:
    for page in PAGES:
        (folder / page).parent.mkdir(parents=True, exist_ok=True)
        (folder / page).write_text(with_tables((ROOT / page).read_text("utf-8")), "utf-8")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "restride"}):
        draw().savefig(folder / "docs/ratios.svg", metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
