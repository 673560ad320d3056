"""Writes the pickles and archives of a distributed checkpoint, without PyTorch.

zipfile would need an entry's data, which the engine puts in later, so archives are spelled out.
"""

import functools
import math
import pickle
import struct
import zlib
from collections.abc import Sequence

from restride import _internal
from restride._checkpoint import pickling as op
from restride._checkpoint.archive import STORAGE_CLASSES

METADATA = "torch.distributed.checkpoint.metadata"
ALIGNMENT = 64

# A chunk is (start, sizes, file, offset, length), and an entry (name, keys, dtype, shape, chunks).
Chunk = tuple[Sequence[int], Sequence[int], str, int, int]
Entry = tuple[str, Sequence[str | int], str | None, Sequence[int], Sequence[Chunk]]


def _archive(pickled: bytes, storage_bytes: int | None) -> tuple[bytes, bytes]:
    """A zip archive, as the bytes before its one storage and after it.

    The storage's checksum is 0, as PyTorch's is with `set_crc32_options(False)`. It never checks.
    """
    records = [("data.pkl", pickled), ("byteorder", b"little"), ("version", b"3\n")]
    records += [] if storage_bytes is None else [("data/0", b"")]
    before = directory = b""
    for name, data in records:
        path = f"archive/{name}".encode()
        size = len(data) or storage_bytes or 0
        # The version needed, flags, method, time, date, checksum, both sizes, the name's length.
        common = struct.pack("<5H3IH", 20, 0, 0, 0, 0x21, zlib.crc32(data), size, size, len(path))
        directory += b"PK\1\2\x14\0" + common + bytes(12) + struct.pack("<I", len(before)) + path
        padding = -(len(before) + 34 + len(path)) % ALIGNMENT
        extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
        before += b"PK\3\4" + common + struct.pack("<H", len(extra)) + path + extra + data
    count, start = len(records), len(before) + (storage_bytes or 0)
    end = b"PK\5\6" + struct.pack("<4H2IH", 0, 0, count, count, len(directory), start, 0)
    return before, directory + end


def item_of(pickled: bytes) -> bytes:
    """As torch.save writes a value that has no tensors."""
    return b"".join(_archive(pickled, None))


class _IndexPickler:
    """Classes and attribute names stand in the memo, ahead of the rest."""

    def __init__(self) -> None:
        self.memo = b""
        self._count = 0
        self.size = functools.cache(self._size)
        self.shared = functools.cache(self._remember)
        self.layout = functools.cache(self._layout)

    def _remember(self, code: bytes) -> bytes:
        index = struct.pack("<I", self._count)
        self.memo += code + pickle.LONG_BINPUT + index + pickle.POP
        self._count += 1
        return pickle.LONG_BINGET + index

    def _size(self, *sizes: int) -> bytes:
        return op.call(self.shared(op.named("torch", "Size")), op.tuple_of(map(op.scalar, sizes)))

    def _layout(self, module: str, name: str, *attributes: str) -> tuple[bytes, list[bytes]]:
        start = self.shared(op.named(module, name)) + pickle.EMPTY_TUPLE + pickle.NEWOBJ
        return start, [self.shared(op.scalar(attribute)) for attribute in attributes]

    def instance(self, name: str, module: str = METADATA, **attributes: bytes) -> bytes:
        start, keys = self.layout(module, name, *attributes)
        state = op.dict_of(map(bytes.__add__, keys, attributes.values()))
        return start + state + pickle.BUILD

    def properties(self, dtype: str) -> bytes:
        state = (
            op.named("torch", dtype),
            op.call(op.named("torch.serialization", "_get_layout"), op.scalar("torch.strided")),
            pickle.NEWFALSE,  # requires_grad
            op.call(op.named(METADATA, "_MEM_FORMAT_ENCODING"), op.scalar(0)),  # contiguous
            pickle.NEWFALSE,  # pinned
        )
        start = op.named(METADATA, "TensorProperties") + pickle.EMPTY_TUPLE + pickle.NEWOBJ
        return self.shared(start + op.tuple_of(state) + pickle.BUILD)

    def described(self, dtype: str | None, shape: Sequence[int], chunks: Sequence[Chunk]) -> bytes:
        if dtype is None:
            return self.instance("BytesStorageMetadata")
        boxes = b"".join(
            self.instance(
                "ChunkStorageMetadata", offsets=self.size(*own[0]), sizes=self.size(*own[1])
            )
            for own in chunks
        )
        return self.instance(
            "TensorStorageMetadata",
            properties=self.properties(dtype),
            size=self.size(*shape),
            chunks=pickle.EMPTY_LIST + pickle.MARK + boxes + pickle.APPENDS,
        )

    def stored(self, name: bytes, number: int | None, chunk: Chunk) -> bytes:
        start, _, file, offset, length = chunk
        if number is None:
            index = self.instance("MetadataIndex", fqn=name, index=pickle.NONE)
        else:
            where = self.size(*start)
            index = self.instance("MetadataIndex", fqn=name, index=op.scalar(number), offset=where)
        return index + self.instance(
            "_StorageInfo",
            "torch.distributed.checkpoint.filesystem",
            relative_path=op.scalar(file),
            offset=op.scalar(offset),
            length=op.scalar(length),
        )


class Writer:
    index_name = ".metadata"

    def file_name(self, rank: int, number: int) -> str:
        return f"__{rank}_{number}.distcp"

    def frame(self, dtype: str, sizes: Sequence[int]) -> tuple[bytes, bytes]:
        count, width = math.prod(sizes), _internal.itemsize(dtype)
        strides = [math.prod(max(n, 1) for n in sizes[d + 1 :]) for d in range(len(sizes))]
        # Newer dtypes have no class of storage.
        is_typed = dtype in STORAGE_CLASSES
        storage = (
            op.scalar("storage"),
            op.named("torch", STORAGE_CLASSES[dtype])
            if is_typed
            else op.named("torch.storage", "UntypedStorage"),
            op.scalar("0"),
            op.scalar("cpu"),
            op.scalar(count if is_typed else count * width),
        )
        tensor = op.call(
            op.named("torch._utils", "_rebuild_tensor_v2" if is_typed else "_rebuild_tensor_v3"),
            op.tuple_of(storage) + pickle.BINPERSID,
            op.scalar(0),
            op.tuple_of(map(op.scalar, sizes)),
            op.tuple_of(map(op.scalar, strides)),
            pickle.NEWFALSE,  # requires_grad
            op.call(op.named("collections", "OrderedDict")),  # hooks
            b"" if is_typed else op.named("torch", dtype),
        )
        return _archive(op.whole(tensor), count * width)

    def index(self, entries: Sequence[Entry]) -> bytes:
        out = _IndexPickler()
        described, nesting, stored = list[bytes](), list[bytes](), list[bytes]()
        for text, keys, dtype, shape, chunks in entries:
            name = op.scalar(text)
            described.append(name + out.described(dtype, shape, chunks))
            nesting.append(name + op.tuple_of(map(op.scalar, keys)))
            stored += (out.stored(name, i if dtype else None, own) for i, own in enumerate(chunks))
        metadata = out.instance(
            "Metadata",
            state_dict_metadata=op.dict_of(described),
            planner_data=op.dict_of(nesting),
            storage_data=op.dict_of(stored),
            storage_meta=pickle.NONE,
            version=op.scalar("1.0.0"),
        )
        return op.whole(out.memo + metadata)
