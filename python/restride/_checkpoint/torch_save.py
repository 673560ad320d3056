"""Files of torch.save: one alone, parts with an index, or one of DTensors for each rank."""

import json
import os
import pickle
import re
from functools import partial
from typing import Any, NamedTuple

from restride import _internal
from restride._checkpoint import dcp_writer, pickles
from restride._checkpoint.archive import Archive, Scratch, Span, View
from restride._checkpoint.nesting import Nesting
from restride._checkpoint.pickles import Object, Refusal, fields, integers, is_a
from restride._checkpoint.pickling import Repickler

# What each loader's pickles are called, and its safetensors.
STEMS = {
    "pytorch_model": "model",
    "diffusion_pytorch_model": "diffusion_pytorch_model",
    "adapter_model": "adapter_model",
    "open_clip_pytorch_model": "open_clip_model",
}
ENDINGS = (".bin", ".pt", ".pth", ".ckpt", ".pth.tar")
INDEX = re.compile(r".*\.(bin|pt|pth)\.index(\.\w+)?\.json")
PART = re.compile(r"(.*)-(\d{1,5})-of-(\d{1,5})(\.\w+)")
OF_RANK = re.compile(r"(.*rank[_-]?)(\d{1,6})(\.\w+)")
VERL = re.compile(r"(\w+)_world_size_(\d{1,6})_rank_\d{1,6}\.pt")


def _read_index(folder: _internal.Folder, name: str) -> dict[str, str]:
    span = Span.of(folder, name)
    with pickles.reading(span.path):
        weight_map: dict[str, str] = json.loads(span.read(100_000_000))["weight_map"]
        if not weight_map or not all(type(file) is str for file in weight_map.values()):
            raise ValueError("its weight_map must map tensor names to file names")
        return weight_map


def _series(folder: _internal.Folder, named: str) -> list[str]:
    """All the files of the set that this one is in. An index comes last."""
    names = folder.names()
    if part := PART.fullmatch(named):
        if f"{part[1]}{part[4]}.index.json" in names:
            indexed = _series(folder, f"{part[1]}{part[4]}.index.json")
            if named in indexed:
                return indexed
        numbers = (f"{i:0{len(part[2])}}" for i in range(1, int(part[3]) + 1))
        files = [f"{part[1]}-{number}-of-{part[3]}{part[4]}" for number in numbers]
    elif INDEX.fullmatch(named):
        return [*sorted(set(_read_index(folder, named).values())), named]
    elif rank := OF_RANK.fullmatch(named):
        alike = (own for own in map(OF_RANK.fullmatch, names) if own)
        by_rank = {int(own[2]): own[0] for own in alike if own.group(1, 3) == rank.group(1, 3)}
        verl = VERL.fullmatch(named)
        count = int(verl[2]) if verl else max(by_rank, default=0) + 1
        files = [by_rank.get(i, f"{rank[1]}{i}{rank[3]}") for i in range(count)]
    elif re.fullmatch(r"consolidated\.\d+\.pth", named) and "consolidated.01.pth" in names:
        cause = "is one rank's part of a model, and does not record how that was cut"
        raise Refusal(os.path.join(folder.path, named), cause)
    else:
        return [named]
    for missing in sorted(set(files) - set(names)):
        raise Refusal(os.path.join(folder.path, missing), "is missing")
    return files


def _entry(folder: _internal.Folder) -> str | None:
    """The file that a loader would open."""
    names = folder.names()
    forms = {m[2]: m[0] for m in map(VERL.fullmatch, names) if m and m[1] == "model"}
    for base in STEMS:
        if forms:
            break
        parts = {
            m[3]: m[0] for m in map(PART.fullmatch, names) if m and m.group(1, 4) == (base, ".bin")
        }
        index, single = f"{base}.bin.index.json", f"{base}.bin"
        forms = ({index: index} if index in names else parts) | {n: n for n in names if n == single}
    if len(forms) > 1:
        first, second, *_ = map(_internal.quote, forms.values())
        raise Refusal(folder.path, f"has both {first} and {second}; name either as the source")
    return next(iter(forms.values()), None)


def _is_archive(folder: _internal.Folder, name: str) -> bool:
    start = folder.read(name, 0, min(folder.size(name), 4))
    return start in (b"PK\3\4", b"\x80\2\x8a\x0a")


def find(folder: _internal.Folder, named: str | None) -> dict[str, Any] | None:
    entry = named or _entry(folder)
    if entry is None or not (
        entry.lower().endswith(ENDINGS) or INDEX.fullmatch(entry) or _is_archive(folder, entry)
    ):
        return None
    stem = next((stem for base, stem in STEMS.items() if entry.startswith(base)), "model")
    found: dict[str, Any] = {"files": _series(folder, entry), "stem": stem}
    if VERL.fullmatch(entry):
        names = folder.names()
        found["left_behind"] = set(filter(VERL.fullmatch, names)) - set(found["files"])
        found["config_folder"] = "huggingface" if "huggingface" in names else ""
    return found


class _Shard(NamedTuple):
    """A rank's part of a DTensor."""

    file: str
    view: View
    shape: tuple[int, ...]
    coordinate: tuple[int, ...]
    # In their order: the mesh's axis, the tensor's dimension, and the split factor.
    cuts: list[tuple[int, int, int]]


def _cuts(spec: dict[str, Any]) -> list[tuple[int, int, int]] | None:
    cuts = []
    for axis, placement in enumerate(spec["placements"][:16]):
        if is_a(placement, "Shard", "_StridedShard"):
            own = fields(placement)
            dim, factor = integers((own["dim"], own.get("split_factor", 1)))
            cuts.append((axis, dim, factor))
        elif not is_a(placement, "Replicate"):
            return None
    if spec.get("shard_order") and all(factor == 1 for _, _, factor in cuts):
        order = [axis for entry in spec["shard_order"][:16] for axis in integers(entry.args[1])]
        cuts.sort(key=lambda cut: order.index(cut[0]) if cut[0] in order else 0)
    return cuts


class _Reader:
    def __init__(self, folder: _internal.Folder, catalog: _internal.CatalogBuilder) -> None:
        self._folder, self._catalog = folder, catalog
        self._scratch = Scratch()
        self.names: set[str] = set()
        self.shards: dict[str, list[_Shard]] = {}

    def add_file(self, file: str) -> None:
        span = Span.of(self._folder, file)
        with pickles.reading(span.path):
            archive = Archive(span, self._scratch)
            nesting, own = Nesting(archive.pickle_bytes), set()
            repickler = Repickler(4 * archive.pickle_bytes + (1 << 20))
            for keys, value in nesting.leaves(archive.root):
                name = ".".join(map(str, keys)) if keys else file.partition(".")[0]
                if name in own:
                    raise ValueError(f"two of its values have the name {name[:80]!r}")
                own.add(name)
                self._catalog.set_keys(name, keys)
                if self._add_tensor(name, value, archive, file):
                    continue
                if (kind := nesting.foreign_class(value)) is None:
                    self._catalog.add_item(name, partial(_plain_item, value))
                elif not _is_tensor(value) and (pickled := repickler.dumps(value)):
                    self._catalog.add_item(name, partial(dcp_writer.item_of, pickled))
                else:
                    self._catalog.leave_out(name, _reason(value, kind))
            archive.root = None
            self.names |= own

    def _add_tensor(self, name: str, value: Any, archive: Archive, file: str) -> bool:
        if view := archive.view(value):
            self._catalog.add(name, view.dtype, view.shape, file, view.locate)
            return True
        if is_a(value, "_rebuild_parameter", "_rebuild_parameter_with_state"):
            value = value.args[0]
        if not is_a(value, "_rebuild_from_type_v2"):
            return False
        _, kind, _, state = value.args
        if kind.name == "ShardedTensor":
            return self._add_sharded_tensor(name, state, archive, file)
        if kind.name != "DTensor":
            return False
        slots = state[1] if isinstance(state, tuple) else state
        spec = fields(slots["_spec"])
        coordinate = fields(spec["mesh"])["_coordinate_on_dim"]
        view, cuts = archive.view(slots["_local_tensor"]), _cuts(spec)
        if view is None or cuts is None:
            return False
        if coordinate is not None:  # or else this rank is outside its mesh
            shape = integers(value.args[2][2])
            shard = _Shard(file, view, shape, integers(coordinate), cuts)
            self.shards.setdefault(name, []).append(shard)
        return True

    def _add_sharded_tensor(self, name: str, state: Any, archive: Archive, file: str) -> bool:
        shape = integers(fields(state[1])["size"])
        shards = [fields(shard) for shard in state[0][:1024]]
        views = [archive.view(shard["tensor"]) for shard in shards]
        for shard, view in zip(shards, views, strict=True):
            if view is not None and None not in views:
                start = integers(fields(shard["metadata"])["shard_offsets"])
                self._catalog.add(
                    name, view.dtype, shape, file, view.locate, start=start, sizes=view.shape
                )
        return None not in views

    def add_shards(self, name: str, shards: list[_Shard]) -> None:
        # The ranks' coordinates show the mesh's shape, whichever way PyTorch records that.
        mesh = [max(axis) + 1 for axis in zip(*(own.coordinate for own in shards), strict=True)]
        for file, view, shape, coordinate, cuts in shards:
            if len(shards) == 1 and view.shape != shape:
                raise Refusal(
                    view.archive.span.path,
                    f"has one rank's part of tensor {_internal.quote(name)}; put all the ranks' "
                    "files in one folder, under names that end as in 'rank_0.pt'",
                )
            own = [(dim, mesh[axis], coordinate[axis], factor) for axis, dim, factor in cuts]
            self._catalog.add(
                name, view.dtype, shape, file, view.locate, sizes=view.shape, cuts=own
            )


def _plain_item(value: Any) -> bytes:
    return dcp_writer.item_of(pickle.dumps(value, 2))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Object) and value.name.startswith("_rebuild")


def _reason(value: Any, kind: str) -> str:
    if is_a(value, "_rebuild_from_type_v2") and isinstance(value.args[1], type):
        return f"tensors of class {value.args[1].kind} that are not plain shards"  # type: ignore[attr-defined]
    if _is_tensor(value):
        return "tensors that are sparse, quantized, conjugated, without data, or of a rare dtype"
    return f"objects of {kind} that hold tensors, themselves or code"


def read(folder: _internal.Folder, files: list[str], catalog: _internal.CatalogBuilder) -> str:
    index = files.pop() if INDEX.fullmatch(files[-1]) else None
    reader = _Reader(folder, catalog)
    for file in files:
        reader.add_file(file)
    with pickles.reading(os.path.join(folder.path, files[0])):
        for name, shards in reader.shards.items():
            reader.add_shards(name, shards)
    for name, file in _read_index(folder, index).items() if index else ():
        if name not in reader.names:
            cause = f"lacks tensor {name[:200]!a}, which the index puts there"
            raise Refusal(os.path.join(folder.path, file), cause)
    is_by_rank = len(files) > 1 and OF_RANK.fullmatch(files[0])
    return f"torch.save, {len(files)} ranks" if is_by_rank else "torch.save"
