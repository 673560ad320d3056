"""PyTorch's distributed checkpoints: an index in a pickle, and files of torch.save's archives."""

import json
import math
import os
import re
from functools import partial
from typing import Any

from restride import _internal
from restride._checkpoint import pickles
from restride._checkpoint.archive import Archive, Location, Scratch, Span, SpanFile
from restride._checkpoint.dcp_writer import Writer
from restride._checkpoint.pickles import Refusal, fields, integers, is_a

writer = Writer

# Without collectives, each rank writes an index of its own.
RANK_INDEX = re.compile(r"__\d+\.metadata")
# What an archive has besides its tensor's elements, with room to spare.
MAX_FRAME_BYTES = 1 << 20


def find(folder: _internal.Folder, named: str | None) -> dict[str, Any] | None:
    names = folder.names()
    of_ranks = list(filter(RANK_INDEX.fullmatch, names))
    indexes = [Writer.index_name] if Writer.index_name in names else of_ranks
    data = [name for name in names if name.endswith(".distcp")]
    if named in data:
        cause = "is one file of a distributed checkpoint; name its folder instead"
        raise Refusal(os.path.join(folder.path, str(named)), cause)
    if not (data if named is None else named in indexes):
        return None
    if not indexes:
        raise Refusal(folder.path, "has no .metadata, so its save is not over, or has failed")
    return {"files": [*indexes, *data]}


class _Chunks:
    """Finds the elements in the archives that the index points to."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        # Archives of one size, dtype and shape nearly always start alike, up to their elements.
        self._known: dict[Any, tuple[bytes, int, Any]] = {}
        self._headers: dict[tuple[str, int], tuple[Any, int]] = {}

    def _unpacked(self, span: Span, is_compressed: bool, most_bytes: int) -> Span:
        if not is_compressed:
            return span
        import zstandard

        def opened() -> Any:
            source: Any = SpanFile(span)
            return zstandard.ZstdDecompressor().stream_reader(source, 1 << 20, True)

        return self._scratch.unpack(span.path, opened, most_bytes)

    def item(self, span: Span, is_compressed: bool) -> bytes:
        with pickles.reading(span.path):
            most_bytes = min(pickles.MAX_PICKLE_BYTES, MAX_FRAME_BYTES + 1024 * span.size)
            return self._unpacked(span, is_compressed, most_bytes).read()

    def locate(self, stored: "_Stored", name: str, dtype: str, sizes: tuple[int, ...]) -> Location:
        whole, offset, length, is_compressed = stored
        alike = (length, dtype, sizes)
        span = whole.part(offset, length)
        if (known := self._known.get(alike)) and span.read_at(offset, len(known[0])) == known[0]:
            return offset + len(known[0]), *known[1:], None
        with pickles.reading(span.path):
            size = math.prod(sizes) * _internal.itemsize(dtype)
            if length == size and not is_compressed:
                return self._in_safetensors(whole, offset, name, dtype, sizes)
            span = self._unpacked(span, is_compressed, size + MAX_FRAME_BYTES)
            archive = Archive(span, self._scratch)
            view = archive.view(archive.root)
            if view is None or (view.dtype, view.shape) != (dtype, sizes):
                found = "no dense tensor" if view is None else f"{view.dtype} {view.shape}"
                raise ValueError(f"a chunk of {name[:80]!r} is {found}, not {dtype} {sizes}")
            start, size, strides, unpacked = view.locate()
            if unpacked is None and start - offset < 1 << 12:
                self._known[alike] = span.part(0, start - offset).read(), size, strides
            return start, size, strides, unpacked

    def _in_safetensors(
        self, file: Span, offset: int, name: str, dtype: str, sizes: tuple[int, ...]
    ) -> Location:
        """With that option, a file's tensors all have the offset of one safetensors header."""
        if (file.path, offset) not in self._headers:
            length = int.from_bytes(file.part(offset, 8).read(), "little")
            header = json.loads(file.part(offset + 8, length).read(100_000_000))
            self._headers[file.path, offset] = header, offset + 8 + length
        header, data_start = self._headers[file.path, offset]
        begin, end = integers(header[name]["data_offsets"])
        if tuple(header[name]["shape"]) != sizes:
            raise ValueError(f"a chunk of {name[:80]!r} does not have the shape {sizes}")
        elements = file.part(data_start + begin, end - begin)
        return elements.start, elements.size, None, None


# A file, an offset and a length in it, and whether those bytes are compressed.
_Stored = tuple[Span, int, int, bool]


class _Index:
    def __init__(self, folder: _internal.Folder, data: bytes, chunks: _Chunks) -> None:
        self._folder, self._chunks = folder, chunks
        self._files: dict[str, Span] = {}
        root = pickles.Unpickler(data).load()
        if not is_a(root, "Metadata"):
            raise ValueError("it is not the metadata of a distributed checkpoint")
        self._metadata = fields(root)
        self._stored = {}
        for index, info in self._metadata["storage_data"].items():
            own = index.state
            if type(own["fqn"]) is str:
                offset = own.get("offset")
                self._stored[own["fqn"], offset and integers(offset)] = info

    def _take(self, name: str, start: tuple[int, ...] | None) -> tuple[str, _Stored]:
        if (name, start) not in self._stored:
            raise ValueError(f"it does not say where {name[:80]!r} is, or lists a chunk twice")
        info = self._stored.pop((name, start)).state
        file = info["relative_path"]
        if type(file) is not str:
            raise ValueError("a file's name is no string")
        if file not in self._files:
            self._files[file] = Span.of(self._folder, file)
        transforms = info.get("transform_descriptors") or ()
        if transforms and (
            len(transforms) > 1 or transforms[0][:14] not in ("stream.zstd/1", "stream.zstd/1.")
        ):
            raise ValueError(f"it needs the extension {transforms[0][:40]!r}, which is not zstd")
        offset, length = integers((info["offset"], info["length"]))
        return file, (self._files[file], offset, length, bool(transforms))

    def _add_tensor(
        self, name: str, own: dict[str, Any], catalog: _internal.CatalogBuilder
    ) -> None:
        state = own["properties"].state
        dtype = (state["dtype"] if isinstance(state, dict) else state[0]).name
        if not _internal.itemsize(dtype):
            return catalog.leave_out(name, f"tensors of dtype {dtype}")
        shape = integers(own["size"])
        if not own["chunks"]:
            raise ValueError(f"tensor {name[:80]!r} has no chunks")
        has_empty = False
        for chunk in own["chunks"]:
            start, sizes = integers(chunk.state["offsets"]), integers(chunk.state["sizes"])
            # An empty chunk may have the offset of another.
            if 0 in sizes and (0 not in shape or has_empty):
                continue
            has_empty = 0 in sizes
            file, stored = self._take(name, start)
            locate = partial(self._chunks.locate, stored, name, dtype, sizes)
            catalog.add(name, dtype, shape, file, locate, start=start, sizes=sizes)

    def add_to(self, catalog: _internal.CatalogBuilder) -> None:
        nesting = pickles.mapping(self._metadata.get("planner_data")) or {}
        for name, entry in self._metadata["state_dict_metadata"].items():
            keys = nesting.get(name)
            if isinstance(keys, tuple) and len(keys) <= 64 and _spell(name, keys):
                catalog.set_keys(name, keys)
            if is_a(entry, "TensorStorageMetadata"):
                self._add_tensor(name, entry.state, catalog)
            elif is_a(entry, "BytesStorageMetadata"):
                _, (file, offset, length, is_compressed) = self._take(name, None)
                item = partial(self._chunks.item, file.part(offset, length), is_compressed)
                catalog.add_item(name, item)
            else:
                catalog.leave_out(name, f"need {entry.kind}")


def _spell(name: str, keys: tuple[Any, ...]) -> bool:
    are_plain = all(type(k) is int or (type(k) is str and len(k) <= len(name)) for k in keys)
    return are_plain and ".".join(map(str, keys)) == name


def read(folder: _internal.Folder, files: list[str], catalog: _internal.CatalogBuilder) -> str:
    chunks = _Chunks()
    for file in files:
        if file.endswith(".metadata"):
            span = Span.of(folder, file)
            with pickles.reading(span.path):
                _Index(folder, span.read(), chunks).add_to(catalog)
    ranks = {file.rpartition("_")[0] for file in files if file.endswith(".distcp")}
    return f"DCP, {len(ranks)} rank{'s' * (len(ranks) != 1)}"
