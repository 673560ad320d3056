"""Finds the tensors in what torch.save wrote: a zip archive, or pickles and then data."""

import io
import os
import shutil
import struct
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import IO, Any, NamedTuple

from restride import _internal
from restride._checkpoint import pickles
from restride._checkpoint.pickles import Object, Refusal, is_a

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
MAX_DIRECTORY_BYTES = 100_000_000
STORAGE_CLASSES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
DTYPES = {name: dtype for dtype, name in STORAGE_CLASSES.items()} | {"UntypedStorage": "uint8"}
REBUILDS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
WRAPPERS = ("_rebuild_parameter", "_rebuild_device_tensor_from_cpu_tensor")

# The offset and the size in bytes, the strides, and the file that it was unpacked into.
Location = tuple[int, int, tuple[int, ...] | None, str | None]


class Span(NamedTuple):
    """Some bytes of a file."""

    path: str  # for errors
    read_at: Callable[[int, int], bytes]
    start: int
    size: int
    unpacked: str | None = None

    @staticmethod
    def of(folder: _internal.Folder, file: str) -> "Span":
        path = os.path.join(folder.path, file)
        return Span(path, partial(folder.read, file), 0, folder.size(file))

    def part(self, offset: int, size: int) -> "Span":
        if not (0 <= offset <= self.size and 0 <= size <= self.size - offset):
            cause = f"{size} bytes from byte {offset} on are not within {self.size}"
            raise Refusal(self.path, f"is truncated or damaged: {cause}")
        return Span(self.path, self.read_at, self.start + offset, size, self.unpacked)

    def read(self, limit: int = pickles.MAX_PICKLE_BYTES) -> bytes:
        if self.size > limit:
            raise Refusal(self.path, f"has a record of {self.size} bytes; the limit is {limit}")
        return self.read_at(self.start, self.size)


class SpanFile(io.RawIOBase):
    """For the libraries that read archives."""

    def __init__(self, span: Span) -> None:
        self._span, self._at = span, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._span.size)[whence])
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._span.size - self._at)
        size = left if size < 0 else min(size, left)
        data = self._span.part(self._at, size).read(MAX_DIRECTORY_BYTES) if size else b""
        self._at += size
        return data


class Scratch:
    """A temporary file without a name. Compressed data has no offsets, so it is unpacked there."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By process, since a forked child would write over its parent's.
        self._files: dict[int, IO[bytes]] = {}

    def __del__(self) -> None:
        for file in self._files.values():
            file.close()

    def _read_at(self, descriptor: int, offset: int, size: int) -> bytes:
        return os.pread(descriptor, size, offset)

    def unpack(
        self, path: str, opened: Callable[[], AbstractContextManager[Any]], most_bytes: int
    ) -> Span:
        with self._lock, opened() as stream:
            if most_bytes > shutil.disk_usage(tempfile.gettempdir()).free:
                cause = f"{tempfile.gettempdir()} lacks the room to unpack {most_bytes} bytes"
                raise Refusal(path, f"is compressed, and {cause}; set TMPDIR")
            if os.getpid() not in self._files:
                self._files[os.getpid()] = tempfile.TemporaryFile()  # noqa: SIM115
            file = self._files[os.getpid()]
            start = file.tell()
            while data := stream.read(1 << 20):
                if file.tell() + len(data) - start > most_bytes:
                    raise ValueError(f"it unpacks to over {most_bytes} bytes")
                file.write(data)
            file.flush()
            name = f"/proc/self/fd/{file.fileno()}"
            return Span(
                path, partial(self._read_at, file.fileno()), start, file.tell() - start, name
            )


class View(NamedTuple):
    """A tensor: a view of a storage."""

    archive: "Archive"
    key: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def locate(self) -> Location:
        with pickles.reading(self.archive.span.path):
            storage = self.archive.storage(self.key)
            skipped = self.offset * _internal.itemsize(self.dtype)
            elements = storage.part(skipped, storage.size - skipped)
            return elements.start, elements.size, self.strides, elements.unpacked


class Archive:
    """`root` is the saved object, with stand-ins."""

    def __init__(self, span: Span, scratch: Scratch) -> None:
        self.span, self._scratch = span, scratch
        self._storages: dict[str, Span] = {}
        self._zip: zipfile.ZipFile | None = None
        self.root: Any = None
        self.pickle_bytes = 0
        start = span.part(0, min(span.size, 8)).read()
        if start.startswith(b"PK\3\4"):
            self._open_zip()
        elif start[:1] == b"\x80":
            self._open_legacy()
        elif start == b"version ":
            raise Refusal(span.path, "is a Git LFS pointer; run 'git lfs pull'")
        else:
            raise Refusal(span.path, "is neither a zip archive nor a pickle, as torch.save writes")

    def _open_zip(self) -> None:
        try:
            self._zip = zipfile.ZipFile(SpanFile(self.span))
        except zipfile.BadZipFile as error:
            raise Refusal(self.span.path, "is truncated or damaged: it has no zip index") from error
        assert self._zip is not None
        names = self._zip.namelist()
        self._top = names[0].partition("/")[0]
        order = f"{self._top}/byteorder"
        if order in names and self._record("byteorder").read(16) != b"little":
            raise Refusal(self.span.path, "is big-endian, which is not read")
        data = self._record("data.pkl").read()
        # PyTorch can be told to leave the checksums 0.
        if self._zip.getinfo(f"{self._top}/data.pkl").CRC not in (0, zlib.crc32(data)):
            raise ValueError("its pickle fails its checksum")
        self.root, self.pickle_bytes = pickles.Unpickler(data).load(), len(data)

    def _record(self, name: str) -> Span:
        assert self._zip is not None
        info = self._zip.getinfo(f"{self._top}/{name}")
        if info.compress_type == zipfile.ZIP_DEFLATED:
            return self._scratch.unpack(
                self.span.path, partial(self._zip.open, info), info.file_size
            )
        header = self.span.part(info.header_offset, 30).read()
        if info.compress_type != zipfile.ZIP_STORED or not header.startswith(b"PK\3\4"):
            raise ValueError(f"the header of its record {name[:40]} is bad")
        skipped = 30 + sum(struct.unpack("<HH", header[26:]))
        return self.span.part(info.header_offset + skipped, info.file_size)

    def _next_pickle(self) -> pickles.Unpickler:
        left, size = self.span.size - self.pickle_bytes, 1 << 12
        while True:
            data = self.span.part(self.pickle_bytes, min(left, size)).read()
            length = _internal.check_pickle(data)
            if length is not None or size >= left:
                self.pickle_bytes += length or 0
                return pickles.Unpickler(data[:length])
            size *= 4

    def _open_legacy(self) -> None:
        if self._next_pickle().load() != LEGACY_MAGIC:
            raise Refusal(self.span.path, "is a pickle, but not one that torch.save wrote")
        self._next_pickle()  # the version
        if self._next_pickle().load()["little_endian"] is not True:
            raise Refusal(self.span.path, "is big-endian, which is not read")
        unpickler = self._next_pickle()
        self.root = unpickler.load()
        sizes = {}
        for kind, *described in unpickler.persistent_ids:
            if kind == "storage" and type(described[1]) is str:
                (count,) = pickles.integers(described[3:4])
                sizes[described[1]] = count * _internal.itemsize(DTYPES[described[0].name])
        keys = self._next_pickle().load()
        at = self.pickle_bytes
        for key in keys:
            # Each storage starts with its length.
            size = sizes[key if type(key) is str else ""]
            self._storages[key] = self.span.part(at + 8, size)
            at += 8 + size

    def storage(self, key: str) -> Span:
        if key not in self._storages and self._zip is not None:
            self._storages[key] = self._record(f"data/{key}")
        return self._storages[key]

    def view(self, value: Any) -> View | None:
        """None unless it is a dense tensor whose stored elements are its values."""
        for _ in range(4):
            if is_a(value, "_rebuild_from_type_v2", "_rebuild_from_type"):
                function, _, arguments, _ = value.args
                if not (isinstance(function, type) and len(arguments) < 10):
                    return None
                value = function(*arguments)
            elif isinstance(value, Object) and value.name.startswith(WRAPPERS):
                value = value.args[0]
            else:
                break
        if not is_a(value, *REBUILDS) or not is_a(value.args[0], "a storage"):
            return None
        is_typed = value.name != "_rebuild_tensor_v3"
        _, storage_class, key, _, _, *of_view = value.args[0].args[0]
        dtype = DTYPES.get(storage_class.name, "") if is_typed else value.args[6].name
        flags = value.args[6 if is_typed else 7 :]  # conjugated or negated
        if not _internal.itemsize(dtype) or any(flags) or any(of_view) or type(key) is not str:
            return None
        (offset,) = pickles.integers(value.args[1:2])
        return View(self, key, dtype, offset, *map(pickles.integers, value.args[2:4]))
