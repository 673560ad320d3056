"""Draws who owns what of a DistTensor."""

import io

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from restride._core import DistTensor, Partial
from restride._internal import OwnerGrid
from restride._text import printable

MAX_ROWS = 32
MAX_COLUMNS = 16
MAX_RANKS_IN_CELL = 8
# Light enough for black text, and distinct to colour-blind readers.
COLOURS = ("#77aadd", "#ee8866", "#eedd88", "#ffaabb", "#99ddff", "#44bb99", "#bbcc33", "#dddddd")


def _cell(owners: list[int]) -> Text:
    ranks = ",".join(map(str, owners[:MAX_RANKS_IN_CELL]))
    if len(owners) > MAX_RANKS_IN_CELL:
        ranks += f",... ({len(owners)})"
    # The second term keeps the columns of a mesh 8 wide from being stripes of one colour.
    colour = COLOURS[(owners[0] + owners[0] // len(COLOURS)) % len(COLOURS)]
    return Text(f" {ranks} ", style=f"black on {colour}")


def _drawing(tensor: DistTensor) -> Group:
    mesh = tensor.mesh
    names = mesh.names or [f"axis {axis}" for axis in range(mesh.ndim)]
    axes = ", ".join(
        f"{printable(name)}={size}: {placement}"
        for name, size, placement in zip(names, mesh.shape, tensor.placements, strict=True)
    )
    title = Text(f"{tensor.dtype} {tensor.shape} on {axes}")
    grid = OwnerGrid(tensor, MAX_ROWS, MAX_COLUMNS)
    if not grid.owners:
        return Group(title, Text("no elements"))

    partial = any(isinstance(placement, Partial) for placement in tensor.placements)
    legend = f"Cells list the ranks that hold {'a partial value of ' if partial else ''}them."
    if grid.truncated:
        legend += f" Only the first {MAX_ROWS} rows and {MAX_COLUMNS} columns are shown."
    table = Table(box=box.SQUARE, show_lines=True, padding=0)
    for label in (grid.corner, *grid.column_labels):
        table.add_column(Text(label), justify="center", overflow="fold")
    for label, row in zip(grid.row_labels, grid.owners, strict=True):
        table.add_row(Text(label), *map(_cell, row))
    return Group(title, table, Text(legend))


def show(tensor: DistTensor) -> None:
    """In a notebook, rich displays HTML instead of printing."""
    Console().print(_drawing(tensor))


def to_html(tensor: DistTensor) -> str:
    console = Console(file=io.StringIO(), record=True, width=160, force_jupyter=False)
    console.print(_drawing(tensor))
    frame = '<pre style="line-height:normal;font-family:monospace">{code}</pre>'
    return console.export_html(inline_styles=True, code_format=frame)
