"""`restride reshard`, `inspect` and `diff`."""

import argparse
import math
import sys
from typing import Any

from restride import _internal
from restride._checkpoint import converting, sources
from restride._launch import join_launched_commands
from restride._progress import progress_bar
from restride._text import counted, format_table, printable


def reshard(args: argparse.Namespace) -> int:
    options = vars(args).copy()
    del options["run"]
    group = None if options.pop("alone") else join_launched_commands()
    with progress_bar(is_shown=group is None or group.rank == 0) as progress:
        report = converting.reshard(**options, group=group, progress=progress)
    if report.rank == 0:
        if report.warning:
            print("restride: warning:", report.warning, file=sys.stderr)
        print(report)
    return 0


def inspect(args: argparse.Namespace) -> int:
    source = sources.open_source(args.path, args.select, None, args.revision, args.assume_complete)
    components, notes = _internal.inspect(source.path, source.options)
    print(converting.format_layouts(components), *map(printable, notes + source.notes), sep="\n")
    return 0


def _difference(a: Any, b: Any, count: int, largest: float, atol: float | None) -> str | None:
    if a is None or b is None:
        return f"only in {'B' if a is None else 'A'}"
    if a[1] != b[1]:
        return "shapes differ"
    if atol is not None and largest <= atol:
        return None
    faults = ["dtypes differ"] if a[0] != b[0] else []
    faults += [f"{count} of {math.prod(a[1])} elements differ"] if count else []
    return ", ".join(faults) or None


def diff(args: argparse.Namespace) -> int:
    if args.atol is not None and not args.atol >= 0:
        raise ValueError(f"diff: --atol is {args.atol}; it must not be negative")
    sources.check_revision(args.revision, args.a, args.b)
    notes: list[str] = []
    first, second = (sources.locate(own, args.revision, notes) for own in (args.a, args.b))
    with progress_bar() as progress:
        rows, more_notes = _internal.diff(
            first, second, args.select or "", args.assume_complete, args.max_memory, progress
        )
    table = [("tensor", "A", "B", "largest difference", "")]
    differing = 0
    for name, a, b, count, largest in rows:
        fault = _difference(a, b, count, largest, args.atol)
        differing += fault is not None
        if fault or count or args.all:
            sides = [f"{side[0]} {side[1]}" if side else "-" for side in (a, b)]
            gap = f"{largest:.6g}" if a and b and a[1] == b[1] else "-"
            table.append((name, sides[0], sides[1], gap, fault or ""))
    if len(table) > 1:
        print(format_table(table))
    for note in more_notes + notes:
        print(printable(note))
    if differing:
        print(f"different: {differing} of {counted(len(rows), 'tensor')}")
    else:
        within = "" if args.atol is None else f" within {args.atol:g}"
        print(f"the same{within}: {counted(len(rows), 'tensor')}")
    return 1 if differing else 0
