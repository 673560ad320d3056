"""Nothing in a pickle runs, and a bad one gets one line, soon and in little memory."""

import io
import os
import pickle
import pickletools
import random
import resource
import struct
import zipfile

import pytest
import torch
import zstandard
from torch.distributed.checkpoint._extension import ZStandard

import restride as rs
import restride.torch as rst
from helpers import assert_refused, cli, distinct
from restride import _internal
from trainer_files import STATE, WRITERS, save_dcp, without_checksums, write


class Runs:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_runs(tmp_path):
    state = {"w": distinct(2), "trap": Runs(tmp_path / "ran")}
    torch.save(state, tmp_path / "a.pt")
    torch.save(state, tmp_path / "b.pt", _use_new_zipfile_serialization=False)
    edit_index(save_dcp(tmp_path / "c", state), lambda own: setattr(own, "version", state["trap"]))
    for name in ("a.pt", "b.pt", "c"):
        assert rs.reshard(tmp_path / name, tmp_path / f"{name}.out", format="dcp").files
        target = {"w": torch.zeros(2), "trap": None}
        with pytest.raises(ValueError, match=r"'trap'.*posix\.mkdir|'trap' cannot be rebuilt"):
            rst.load(target, tmp_path / name)
        assert target["w"].tolist() == [0, 0]
    assert not (tmp_path / "ran").exists()


def archive(path, pickled, data=b""):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("a/data.pkl", pickled)
        file.writestr("a/data/0", data)
    return path


def doubled(opening, closing):
    """Each level holds the one before it twice."""
    return b"".join(
        opening + bytes([104, i, 104, i]) + closing + bytes([113, i + 1]) for i in range(60)
    )


BOMBS = {
    "a far memo entry": b"Nr\xff\xff\xff\x7f",
    "a vast string": b"\x8d" + struct.pack("<Q", 1 << 40),
    "a key that takes years to hash": b")q\0" + doubled(b"", b"\x86") + b"}h\x3cNs",
    "a key that overflows the stack": b"})" + b"\x85" * 500_000 + b"Ns",
    "keys of one hash": b"}("
    + b"".join(
        b"\x8a\x0c" + (i * ((1 << 61) - 1)).to_bytes(12, "little") + b"N" for i in range(20_000)
    )
    + b"u",
    "many empty sets": b"\x8f" * 10_000_000,
    "arguments used again and again": b"ca\nb\nq\0("
    + b"N" * 100_000
    + b"tq\1"
    + b"h\0h\1R" * 100_000,
    "lists that double": b"]q\0" + doubled(b"(", b"l"),
    "dicts that double": b"}q\0"
    + b"".join(b"(K\0h%cK\1h%cdq%c" % (i, i, i + 1) for i in range(60)),
    "a list in itself": b"]q\0h\0a",
    "many classes": b"".join(b"ca\n%d\n" % i for i in range(5000)),
    "an extension": b"\x82\1",
    "an opcode across a frame's end": b"\x95" + struct.pack("<Q", 2) + b"JNNNN",
}


@pytest.mark.parametrize("name", BOMBS)
def test_bombs(tmp_path, name):
    def limited():
        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    path = archive(tmp_path / "bomb.pt", b"\x80\4" + BOMBS[name] + b".")
    assert_refused(cli("inspect", path, preexec_fn=limited), "bomb.pt", "is damaged")


@pytest.mark.parametrize("protocol", range(6))
def test_the_limits_pass_what_a_pickler_writes(protocol):
    shared = (1, "a")
    ring = ([],)
    ring[0].append(ring)
    values = [
        shared,
        shared,
        ring,
        {(i, i + 1): i for i in range(20_000)},
        [{} for _ in range(10**5)],
    ]
    values += [{1.5, 1 << 70}, frozenset("ab"), b"\xff" * 70_000, bytearray(3), Runs("x"), range(3)]
    data = pickle.dumps(values, protocol)
    if protocol > 0:  # in protocol 0 numbers are text, and look wide
        assert _internal.check_pickle(data + b"more") == len(data)
    short = pickle.dumps(values[:3] + values[5:], protocol)
    assert _internal.check_pickle(short) == [*pickletools.genops(short)][-1][2] + 1
    assert all(_internal.check_pickle(short[:size]) is None for size in (0, 9, len(short) - 1))


STORAGE = object()


class Claims:
    """A tensor with any offset, shape and strides, on a storage of 6 floats."""

    def __init__(self, *view):
        self.view = view

    def __reduce__(self):
        return torch._utils._rebuild_tensor_v2, (STORAGE, *self.view, False, {})


class Pickler(pickle.Pickler):
    def persistent_id(self, value):
        return ("storage", torch.FloatStorage, "0", "cpu", 6) if value is STORAGE else None


@pytest.mark.parametrize(
    ("view", "cause"),
    [
        ((0, (7,), (1,)), "leaves its 24 bytes"),
        ((1, (2, 3), (3, 1)), "leaves its 20 bytes"),
        ((7, (1,), (1,)), "are not within 24"),
        ((-1, (2,), (1,)), "are not within 24"),
        ((3, (2,), (-1,)), "leaves its"),
        ((0, (2, 2), (1,)), "leaves its"),
        ((0, (5,), (1 << 61,)), "leaves its"),
        ((0, (1 << 40,), (0,)), "repeats elements|are free"),
        ((0, (1 << 40, 1 << 40), (0, 0)), "fewer than 2\\^58"),
        ((0, (-2,), (1,)), "no size is negative"),
        ((0, (1,) * 17, (1,) * 17), "up to 16"),
        ((0.5, (2,), (1,)), "integers"),
    ],
)
def test_a_view_must_lie_in_its_storage(tmp_path, view, cause):
    Pickler(data := io.BytesIO(), 2).dump({"w": Claims(*view)})
    path = archive(tmp_path / "bad.pt", data.getvalue(), bytes(24))
    with pytest.raises((ValueError, OSError), match=cause):
        rs.reshard(path, tmp_path / "out")
    assert os.listdir(tmp_path) == ["bad.pt"]


def edit_index(folder, edit):
    index = pickle.loads((folder / ".metadata").read_bytes())
    edit(index)
    (folder / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize(
    ("part", "field", "value", "cause"),
    [
        ("stored", "relative_path", "../outside.distcp", "outside it"),
        ("stored", "relative_path", "/absolute.distcp", "outside it"),
        ("stored", "offset", 1 << 40, "truncated or damaged"),
        ("stored", "length", -1, "truncated or damaged"),
        ("stored", "transform_descriptors", ["stream.rot13/1"], "'stream.rot13/1'"),
        ("tensor", "size", torch.Size([3, 3]), r"nor any other holds \[2:3"),
        ("tensor", "size", torch.Size([1, 3]), "does not lie within"),
        ("tensor", "chunks", [], "has no chunks"),
        ("properties", "dtype", torch.int32, "is float32"),
    ],
)
def test_an_index_must_agree_with_its_files(tmp_path, part, field, value, cause):
    def edit(index):
        tensor, (stored,) = index.state_dict_metadata["w"], index.storage_data.values()
        setattr(
            {"stored": stored, "tensor": tensor, "properties": tensor.properties}[part],
            field,
            value,
        )

    edit_index(save_dcp(tmp_path / "dcp", {"w": distinct(2, 3)}), edit)
    with pytest.raises(ValueError, match=cause):
        rs.reshard(tmp_path / "dcp", tmp_path / "out")


def test_a_chunk_cannot_unpack_to_more_than_it_holds(tmp_path):
    folder = save_dcp(tmp_path / "dcp", {"w": distinct(2)}, _extensions=[ZStandard()])
    (folder / "__0_0.distcp").write_bytes(bomb := zstandard.compress(bytes(10**8)))
    edit_index(folder, lambda own: setattr(*own.storage_data.values(), "length", len(bomb)))
    with pytest.raises(ValueError, match="unpacks to over 1048584 bytes"):
        rs.Checkpoint(folder)["w"][...]


@pytest.mark.parametrize("count", [60, pytest.param(4000, marks=pytest.mark.long)])
@pytest.mark.parametrize("format", WRITERS)
def test_mutations_give_a_result_or_one_line(tmp_path, format, count):
    small = {name: STATE[name] for name in ("rows", "turned", "short", "step")}
    with without_checksums():  # so that the mutations reach the pickles
        source, chance = write(format, tmp_path / "source", small), random.Random(0)
    paths, refused = sorted(path for path in source.rglob("*") if path.is_file()), 0
    for _ in range(count):
        path = chance.choice(paths)
        data = bytearray(original := path.read_bytes())
        for _ in range(chance.randint(1, 4) if data else 0):
            at = chance.randrange(min(len(data), chance.choice([600, 10**6])))
            data[at] = chance.choice([0, 1, 255, data[at] ^ 1, chance.choice(data)])
        path.write_bytes(data)
        try:
            for tensor in rs.Checkpoint(source).values():
                tensor[(slice(20),) * len(tensor.shape)]
        except (ValueError, OSError) as error:
            message = error.strerror if isinstance(error, OSError) else str(error)
            assert message.isprintable() and str(tmp_path) in message
            refused += 1
        path.write_bytes(original)
    assert 0 < refused < count
