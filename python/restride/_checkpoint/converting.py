"""rs.reshard, and its report."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from restride import _core, _internal
from restride._checkpoint.sources import StrPath, open_source
from restride._text import counted, format_bytes, format_table, printable


def format_layouts(summaries: Sequence[_internal.CheckpointSummary]) -> str:
    blocks = []
    for summary in summaries:
        files, tensors = summary.files, summary.tensors
        blocks += [
            (f"{printable(summary.name)}: " if len(summaries) > 1 else "")
            + f"layout {printable(summary.layout)}: {counted(len(tensors), 'tensor')}, "
            f"{format_bytes(summary.tensor_bytes)}, in {counted(len(files), 'file')}",
            format_table([(name, format_bytes(size)) for name, size in files], right=[1]),
            format_table([("tensor", "dtype", "shape", "split", "local shapes"), *tensors]),
        ]
    return "\n\n".join(blocks)


class ReshardReport:
    """What rs.reshard did. It prints as the command's own report."""

    def __init__(
        self, result: _internal.ReshardResult, dst: str, notes: list[str], stages: tuple[bool, bool]
    ) -> None:
        self._result, self._dst = result, dst
        self._outputs = result.outputs
        self._is_dry_run, is_checked = stages
        self.source_layout, self.layout = result.source_layout, self._outputs[0].layout
        # The weights' files, from the destination, and their sizes.
        self.files: dict[str, int] = {
            os.path.join(os.path.dirname(output.name), name): size
            for output in self._outputs
            for name, size in output.files
        }
        self.notes = [*result.notes, *notes]
        if result.tp_cut_nothing:
            self.warning: str | None = "no rule cut any tensor; all tp ranks hold the same"
        else:
            self.warning = None
        self.verified = is_checked and not self._is_dry_run
        self.seconds = result.write_seconds + result.verify_seconds
        self.rank = result.rank

    def __str__(self) -> str:
        result, notes = self._result, list(map(printable, self.notes))
        if self._is_dry_run:
            notes += [printable(f"--force would delete: {name}") for name in result.replaced]
            layouts = format_layouts(self._outputs)
            return "\n".join([layouts, "", *notes, "dry run: nothing was written"])
        size, seconds = sum(self.files.values()), result.write_seconds
        by_ranks = f" by {result.num_ranks} ranks" if result.num_ranks > 1 else ""
        lines = [
            f"{printable(self.source_layout)} -> {self.layout}: wrote {format_bytes(size)} in "
            f"{counted(len(self.files), 'file')} to {printable(self._dst)} in {seconds:.2f} s "
            f"({format_bytes(size / seconds)}/s){by_ranks}",
            *notes,
        ]
        if self.verified:
            tensors = counted(sum(len(output.tensors) for output in self._outputs), "tensor")
            lines.append(
                f"verified: every element matches the source, in {tensors} and "
                f"{counted(result.side_files, 'other file')} ({result.verify_seconds:.2f} s)"
            )
        return "\n".join(lines)

    __repr__ = __str__


def reshard(
    src: StrPath,
    dst: StrPath,
    to: str = "full",
    *,
    format: str = "safetensors",
    select: str | None = None,
    config: StrPath | None = None,
    revision: str | None = None,
    rules: StrPath | None = None,
    invert: bool = False,
    dtype: Any = None,
    quantize: str | None = None,
    max_memory: int | str | None = None,
    verify: bool = False,
    dry_run: bool = False,
    force: bool = False,
    no_sync: bool = False,
    assume_complete: bool = False,
    group: _core.Group | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> ReshardReport:
    """Writes the checkpoint `src` to the folder `dst`, as `restride reshard` does with these flags.

    All the ranks of a `group` call it, and divide the work. `progress` gets the stage, the bytes
    done and the bytes in all, and may raise to cancel.
    """
    limit = None if max_memory is None else str(max_memory)
    options = _internal.ReshardOptions(
        to, format, rules, dtype, limit, verify, dry_run, force, not no_sync, invert, quantize
    )
    source = open_source(src, select, config, revision, assume_complete)
    result = _internal.reshard(source.path, dst, options, source.options, group, progress)
    return ReshardReport(result, os.fspath(dst), source.notes, (dry_run, verify))
