"""DeepSpeed's ZeRO checkpoints, of stages 1 to 3. They give the model, with its master weights."""

import bisect
import itertools
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from restride import _internal
from restride._checkpoint import pickles
from restride._checkpoint.archive import Archive, Location, Scratch, Span, View
from restride._checkpoint.pickles import Object, Refusal, integers

OPTIMIZER = re.compile(r"(?:.*/)?(?:\w+_)?zero_pp_rank_(\d{1,6})_mp_rank_00_?optim_states\.pt")
MODEL = re.compile(r"(?:.*/)?(?:zero_pp_rank_(\d{1,6})_)?mp_rank_00_model_states\.pt")
STATES = ("_model_states.pt", "optim_states.pt")
HELPERS = ("latest", "zero_to_fp32.py", "zero_to_torch.py")


def _latest(folder: _internal.Folder) -> list[str]:
    """The files of the step that `latest` names."""
    if not _internal.is_file(os.path.join(folder.path, "latest")):
        return []
    tag = os.fsdecode(folder.read("latest", 0, min(folder.size("latest"), 255))).strip()
    if tag not in folder.names() or _internal.is_file(os.path.join(folder.path, tag)):
        return []
    files = [f"{tag}/{name}" for name in folder.names(tag) if name.endswith(STATES)]
    return files and [*files, f"{tag}/", *(name for name in HELPERS if name in folder.names())]


def find(folder: _internal.Folder, named: str | None) -> dict[str, Any] | None:
    # A file of model states before stage 3 is whole, and may be named as any other pickle.
    if named not in (None, "latest") and not (
        "zero_pp" in str(named) and str(named).endswith(STATES)
    ):
        return None
    names = folder.names()
    files = [name for name in names if name.endswith(STATES)]
    if not files and "latest" in names and (named or "pytorch_model.bin" not in names):
        files = _latest(folder)
    return {"files": files} if files else None


class _State:
    """One file."""

    def __init__(self, folder: _internal.Folder, file: str, scratch: Scratch) -> None:
        self.file, span = file, Span.of(folder, file)
        with pickles.reading(span.path):
            self.archive = Archive(span, scratch)
            self.root = _dict(self.archive.root)

    def view(self, value: Any) -> View:
        if (view := self.archive.view(value)) is None:
            raise Refusal(self.archive.span.path, "has a parameter that is no dense tensor")
        return view


def _dict(value: Any) -> dict[Any, Any]:
    return pickles.mapping(value) or {}


class _Row:
    """Flat tensors end to end, from which parameters are cut."""

    def __init__(self, parts: list[tuple[str, View]]) -> None:
        for _, view in parts:
            if len(view.shape) != 1 or (view.shape[0] > 1 and view.strides != (1,)):
                raise Refusal(view.archive.span.path, "has a flat partition that is not flat")
        self._parts = parts
        self._ends = list(itertools.accumulate(view.shape[0] for _, view in parts))
        self.size = self._ends[-1] if parts else 0

    def cut(self, begin: int, end: int) -> Iterator[tuple[str, View]]:
        if end > self.size:
            raise ValueError(f"its parameters need over the {self.size} elements that it has")
        while begin < end:
            number = bisect.bisect_right(self._ends, begin)
            file, view = self._parts[number]
            skipped = begin - (self._ends[number] - view.shape[0])
            count = min(end, self._ends[number]) - begin
            yield file, view._replace(offset=view.offset + skipped, shape=(count,))
            begin += count


class _Reader:
    def __init__(self, models: list[_State], catalog: _internal.CatalogBuilder) -> None:
        self._models, self._catalog = models, catalog
        self._first = models[0]
        self.names: set[str] = set()
        self._aliases: dict[str, list[str]] = {}
        for alias, name in _dict(self._first.root.get("shared_params")).items():
            self._aliases.setdefault(name if type(name) is str else "", []).append(alias)

    def _names_of(self, name: str) -> list[str]:
        """None for a name that has its values already."""
        names = [own for own in (name, *self._aliases.pop(name, ())) if own not in self.names]
        self.names.update(names)
        return names

    def add_whole(self, name: str, value: Any) -> None:
        view = self._first.archive.view(value)
        for own in self._names_of(name):
            if view is None:
                self._catalog.leave_out(own, "not tensors")
            else:
                self._catalog.add(own, view.dtype, view.shape, self._first.file, view.locate)

    def _add_flat(self, name: str, shape: tuple[int, ...], parts: list[tuple[str, View]]) -> None:
        for own in self._names_of(name):
            if not parts:
                self._catalog.add(own, "float32", shape, self._first.file, tuple)
            first = 0
            for file, view in parts:

                def locate(view: View = view) -> Location:
                    offset, size, _, unpacked = view.locate()
                    return offset, size, None, unpacked

                self._catalog.add(
                    own, view.dtype, shape, file, locate, sizes=view.shape, first=first
                )
                first += view.shape[0]

    def add_joined(self, row: _Row, shapes: dict[str, Any], paddings: Any, ranks: int) -> None:
        """Stages 1 and 2: a group's parameters lie end to end, across the ranks."""
        at = 0
        for number, (name, size) in enumerate(shapes.items()):
            shape = integers(size)
            self._add_flat(name, shape, list(row.cut(at, at + math.prod(shape))))
            at += math.prod(shape) + (integers([paddings[number]])[0] if paddings else 0)
        if -(-at // (2 * ranks)) != -(-row.size // (2 * ranks)):
            raise ValueError(f"a group's parameters have {at} elements, and its ranks {row.size}")

    def add_partitioned(self, rows: list[_Row], shapes: dict[str, Any]) -> None:
        """Stage 3: each rank has an equal stretch of every parameter."""
        at = 0
        for name, size in shapes.items():
            shape = integers(size)
            count = math.prod(shape)
            each = -(-count // len(rows))
            stretches = (
                row.cut(at, at + min(each, count - rank * each)) for rank, row in enumerate(rows)
            )
            self._add_flat(name, shape, list(itertools.chain(*stretches)))
            at += each
        if any(row.size != at for row in rows):
            raise ValueError(f"its parameters have {at} elements on a rank, and its files do not")

    def add_frozen_partitions(self) -> None:
        for name, size in _dict(self._first.root.get("frozen_param_shapes")).items():
            parts = [
                (own.file, own.view(_dict(own.root["frozen_param_fragments"])[name]))
                for own in self._models
            ]
            self.add_partitioned([_Row([part]) for part in parts], {name: size})


def _by_rank(folder: _internal.Folder, files: list[str], pattern: re.Pattern[str]) -> list[str]:
    matches = [match for match in map(pattern.fullmatch, files) if match]
    ranks = sorted(int(match[1] or 0) for match in matches)
    for expected, rank in enumerate(ranks):
        if rank != expected:
            fault = "lacks the file" if rank > expected else "has two files"
            raise Refusal(folder.path, f"{fault} of ZeRO's rank {min(rank, expected)}")
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1] or 0))]


def _add_trained(reader: _Reader, models: list[_State], optimizers: list[_State]) -> int:
    """Returns the stage."""
    states = [_dict(own.root["optimizer_state_dict"]) for own in optimizers]
    stage, counts = states[0].get("zero_stage", 1), states[0]["partition_count"]
    (stage,) = integers(stage.args if isinstance(stage, Object) else [stage])
    ranks = max(counts) if isinstance(counts, list) else counts
    if type(ranks) is not int or ranks != len(states) or (stage == 3 and ranks != len(models)):
        raise Refusal(
            os.path.dirname(models[0].archive.span.path),
            f"lacks files: it was saved by {integers([ranks])[0]} ranks, and has optimizer states "
            f"of {len(states)}" + (f" and model states of {len(models)}" if stage == 3 else ""),
        )
    key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    flats = [
        [(own.file, own.view(flat)) for flat in state[key]]
        for own, state in zip(optimizers, states, strict=True)
    ]
    groups = [_dict(group) for group in models[0].root["param_shapes"]]
    if stage == 3:
        shapes = {name: size for group in groups for name, size in group.items()}
        reader.add_partitioned([_Row(own) for own in flats], shapes)
        reader.add_frozen_partitions()
        return stage
    paddings = states[0].get("param_alignment_paddings") or [None] * len(groups)
    for shapes, padding, *parts in zip(groups, paddings, *flats, strict=True):
        reader.add_joined(_Row(parts), shapes, padding, ranks)
    return stage


def read(folder: _internal.Folder, files: list[str], catalog: _internal.CatalogBuilder) -> str:
    files = [file for file in files if file.endswith(STATES)]
    for file in files:
        if not (OPTIMIZER.fullmatch(file) or MODEL.fullmatch(file)):
            cause = "is of a model with tensor, pipeline or expert parallelism, which is not read"
            raise Refusal(os.path.join(folder.path, file), cause)
    scratch = Scratch()
    models, optimizers = (
        [_State(folder, file, scratch) for file in _by_rank(folder, files, pattern)]
        for pattern in (MODEL, OPTIMIZER)
    )
    if not models or (not optimizers and "zero_pp" in os.path.basename(models[0].file)):
        missing = "optim" if models else "model"
        raise Refusal(folder.path, f"lacks ZeRO's *_{missing}_states.pt, which the weights need")
    first = models[0]
    with pickles.reading(first.archive.span.path):
        if first.root.get("ds_autoep_layers") or first.root.get("autoep_layers"):
            raise Refusal(folder.path, "has expert parallelism, which is not read")
        reader = _Reader(models, catalog)
        stage = _add_trained(reader, models, optimizers) if optimizers else 0
        buffers = {name for name in first.root.get("buffer_names") or () if type(name) is str}
        frozen = _dict(first.root.get("frozen_param_fragments"))
        for name, value in (frozen | _dict(first.root["module"])).items():
            if stage < 3 or name in buffers:
                reader.add_whole(name, value)
            elif name not in reader.names:
                catalog.leave_out(name, "ZeRO has saved no values")
    if optimizers:
        catalog.leave_out("optimizer", "flat partitions, from which only DeepSpeed resumes")
    return f"ZeRO-{stage}, {len(optimizers) or 1} ranks"
