"""Each fault gets one line that names the file and the cause, and nothing is written."""

import json
import os
import resource
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import restride as rs
from helpers import (
    ROOT,
    assert_holds,
    assert_refused,
    cli,
    distinct,
    read_raw,
    reshard,
    save,
    save_parts,
    shard_name,
    write_raw,
)

W = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.fixture
def refused(tmp_path):
    def check(source, *parts):
        assert_refused(cli("inspect", source), *parts)
        assert_refused(cli("reshard", source, tmp_path / "new/out", "--to", "full"), *parts)
        assert not (tmp_path / "new").exists()

    return check


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"w": W}, 7, "is truncated"),
        ({"w": W}, 9, "trailing bytes"),
        (b"{not json", 0, "not valid JSON"),
        (b'{"\xff": 1}', 0, "not valid JSON"),
        (b"", 0, "not valid JSON"),
        (b"[]", 0, "must be a JSON object"),
        (b"[" * 100_000, 0, "nests deeper"),
        (b'{"w": 1, "w": 2}', 0, "key 'w' twice"),
        ({"w": W | {"dtype": "F4"}}, 8, 'dtype "F4"'),
        ({"w": W | {"shape": [-2]}}, 8, "shape [-2]"),
        ({"w": W | {"shape": [1 << 40, 1 << 40]}}, 8, "below 2^58"),
        ({"w": W | {"shape": [1] * 17}}, 8, "up to 16"),
        ({"w": W | {"shape": [3]}}, 8, "need 12 bytes"),
        ({"w": W | {"data_offsets": [8, 0]}}, 8, "need 8 bytes"),
        ({"w": W, "v": W | {"data_offsets": [4, 12]}}, 12, "no overlap"),
        ({"w": W | {"data_offsets": [4, 12]}}, 12, "no gap"),
        ({"evil\n\x1b[2J": 1}, 0, "evil\\x0a\\x1b[2J"),
        ({"gpj\u202e.exe": 1}, 0, "gpj\\u202e.exe"),
        ({"__metadata__": {"a": 1}}, 0, "strings to strings"),
        ({"w": W, "__metadata__": {"DCP_SHARDING_INFO": "{}"}}, 8, "saved_offsets"),
        ({"w": W, "__metadata__": {"restride": '{"version": 2}'}}, 8, "format version 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_headers(tmp_path, refused, header, size, cause):
    refused(write_raw(tmp_path / "bad.safetensors", header, bytes(size)), "bad.safetensors", cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is truncated"),
        ((500).to_bytes(8, "little") + b"{}", "is truncated"),
        ((1 << 63).to_bytes(8, "little") + b"{}", "over the limit"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_files_of_another_kind(tmp_path, refused, content, cause):
    (tmp_path / "model.safetensors").write_bytes(content)
    refused(tmp_path, "model.safetensors", cause)


def test_sources_that_are_no_files(tmp_path, refused):
    refused(tmp_path, "holds no .safetensors")
    refused(tmp_path / "absent", "absent", "no such file")
    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path / "pipe", "not a regular file")
    (tmp_path / "model.safetensors").symlink_to("nowhere")
    refused(tmp_path, "model.safetensors", "No such file")


def test_a_hub_name_out_of_reach(tmp_path):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    assert_refused(cli("inspect", "someone/something", env=env), "someone/something", "the hub")


@pytest.mark.parametrize(
    ("weight_map", "file", "cause"),
    [
        ({"w": "../outside.safetensors"}, "index.json", "outside its folder"),
        ({"w": "sub/../../outside.safetensors"}, "index.json", "outside its folder"),
        ({"w": "ABSOLUTE"}, "index.json", "outside its folder"),
        ({"w": 3}, "index.json", "no file name"),
        ({}, "index.json", "weight_map"),
        ({"w": "a.safetensors", "v": "b.safetensors"}, "b.safetensors", "No such file"),
        ({"v": "a.safetensors"}, "a.safetensors", "lacks tensor 'v'"),
    ],
)
def test_bad_indexes(tmp_path, refused, weight_map, file, cause):
    (source := tmp_path / "source").mkdir()
    outside = write_raw(tmp_path / "outside.safetensors", {"w": W}, bytes(8))
    shutil.copy(outside, source / "a.safetensors")
    text = json.dumps({"weight_map": weight_map}).replace("ABSOLUTE", str(outside))
    (source / "model.safetensors.index.json").write_text(text)
    refused(source, file, cause)


def test_several_files_without_an_index(tmp_path, refused):
    write_raw(tmp_path / "model-00001-of-00002.safetensors", {"w": W}, bytes(8))
    refused(tmp_path, "model-00002-of-00002.safetensors", "is missing")
    write_raw(tmp_path / "model-00002-of-00002.safetensors", {"w": W}, bytes(8))
    refused(tmp_path, "model-00002-of-00002.safetensors", "repeats tensor 'w'")
    write_raw(tmp_path / "model-00002-of-00002.safetensors", {"v": W}, bytes(8))
    assert cli("inspect", tmp_path).returncode == 0


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model", "model.safetensors"])
@pytest.mark.parametrize("index", [False, True])
def test_a_part_alone(tmp_path, refused, stem, index):
    source = save_parts(tmp_path / "source", [{name: distinct(2)} for name in "abc"], stem, index)
    for part in (2, 3):
        (source / f"{stem}-0000{part}-of-00003.safetensors").unlink()
    for named in (source, source / f"{stem}-00001-of-00003.safetensors"):
        refused(named, "-00002-of-00003.safetensors")


@pytest.mark.parametrize("stray", [distinct(3), distinct(2, start=1)], ids=["shapes", "values"])
def test_a_stray_file_beside_an_index_is_ambiguous(tmp_path, refused, stray):
    source = save_parts(tmp_path / "source", [{"a": distinct(2)}, {"b": distinct(2)}])
    save(source, {"a": stray, "b": distinct(2)})
    refused(
        source, "model.safetensors'", "model.safetensors.index.json", "ambiguous", "name either"
    )
    for name, a in [("model.safetensors", stray), ("model.safetensors.index.json", distinct(2))]:
        output = reshard(source / name, tmp_path / name, "full")
        assert_holds(output / "model.safetensors", {"a": a, "b": distinct(2)})


def test_a_stale_index_of_more_tensors(tmp_path, refused):
    source = save_parts(tmp_path / "source", [{"a": distinct(2)}, {"b": distinct(2)}])
    for part in source.glob("model-*"):
        part.unlink()
    refused(save(source, {"a": distinct(2)}), "model-00002-of-00002.safetensors", "tensor 'b'")
    reshard(save(source, {"a": distinct(2), "b": distinct(2)}), tmp_path / "out", "full")
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]


@pytest.mark.parametrize(
    "item", [b"0,", *(pytest.param(x, marks=pytest.mark.long) for x in (b"[],", b'"",'))]
)
def test_a_vast_header_is_refused_within_2_gb(tmp_path, item):
    def little_memory():
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))

    row = item * (49_000_000 if item == b"0," else 500_000)
    rows = b"],[".join([row + b"0"] * (98_000_000 // len(row)))
    path = write_raw(tmp_path / "big.safetensors", b'{"w":{"shape":[[' + rows + b"]]}}")
    assert_refused(cli("inspect", path, preexec_fn=little_memory), "big.safetensors", "limit")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_what_dcp_makes_of_items_that_are_no_tensors(tmp_path, refused):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "dcp"))
    dcp.save({"w": distinct(2), "lr": 0.5}, storage_writer=writer, no_dist=True)
    refused(tmp_path / "dcp", "is damaged", "not tensors")


@pytest.fixture
def ours(tmp_path):
    save_file({"w": torch.arange(6.0)}, tmp_path / "whole.safetensors")
    return reshard(tmp_path / "whole.safetensors", tmp_path / "ours", "fsdp=3")


@pytest.mark.parametrize("rank", range(3))
def test_any_missing_file_of_ours_is_seen(ours, refused, rank):
    (ours / shard_name(rank)).unlink()
    refused(ours, shard_name(rank), "is missing")


@pytest.mark.parametrize(
    "name", [shard_name(2), shard_name(3), shard_name(0).replace(".", " (1)."), "z.safetensors"]
)
def test_a_repeated_file_of_ours(ours, refused, name):
    shutil.copy(ours / shard_name(0), ours / name)
    refused(ours, name, "repeated")


def test_mixtures_and_single_shards(tmp_path, ours, refused):
    refused(ours / shard_name(0), shard_name(0), "name its folder")
    other = reshard(ours, tmp_path / "other", "fsdp=2")
    shutil.copy(other / shard_name(1), ours)
    refused(ours, shard_name(1), "mixes two checkpoints")
    shutil.copy(tmp_path / "whole.safetensors", other / "model.safetensors")
    refused(other, shard_name(0), "mixes two checkpoints")


def test_a_shard_of_another_run(tmp_path, ours, refused):
    save_file({"w": torch.arange(6.0) + 1}, tmp_path / "later.safetensors")
    later = reshard(tmp_path / "later.safetensors", tmp_path / "later", "fsdp=3")
    shutil.copy(later / shard_name(1), ours)
    refused(ours, shard_name(1), "another run")


def test_a_shard_of_a_release_that_wrote_no_id(tmp_path, refused):
    old = shutil.copytree(ROOT / "tests/data/format-1", tmp_path / "old")
    header, data = read_raw(old / shard_name(1))
    header["__metadata__"]["restride.run"] = "0" * 32
    write_raw(old / shard_name(1), header, data)
    refused(old, shard_name(1), "another run")


def test_shards_cannot_name_a_file_outside_the_output(ours, refused):
    header, data = read_raw(ours / shard_name(0))
    record = json.loads(header["__metadata__"]["restride"]) | {"entry": "../x.safetensors"}
    header["__metadata__"]["restride"] = json.dumps(record)
    write_raw(ours / shard_name(0), header, data)
    refused(ours, "../x.safetensors")


def test_ranges_that_do_not_fit(ours, refused):
    header, data = read_raw(ours / shard_name(2))
    header["__metadata__"]["restride"] = header["__metadata__"]["restride"].replace(
        "[4,6]", "[5,7]"
    )
    write_raw(ours / shard_name(2), header, data)
    refused(ours, shard_name(2), "within the global shape")


def write_dcp(folder, pieces):
    folder.mkdir()
    for rank, (offset, values) in pieces.items():
        info = json.dumps({"w": {"saved_offsets": [offset]}})
        save_file(
            {"w": torch.tensor(values)}, folder / shard_name(rank), {"DCP_SHARDING_INFO": info}
        )
    return folder


@pytest.mark.parametrize(
    ("pieces", "rank", "cause"),
    [
        (
            {0: (0, [0.0, 1]), 1: (3, [3.0])},
            1,
            "has a gap: neither this shard nor any other holds [2:3]",
        ),
        ({0: (0, [0.0, 1]), 1: (4, [])}, 1, "has a gap"),
        ({0: (0, [0.0, 1]), 2: (2, [2.0])}, 1, "is missing"),
        ({1: (2, [2.0])}, 0, "is missing"),
        ({0: (0, [0.0, 1]), 1: (1, [1.0, 2])}, 1, "without being a replica"),
        ({0: (0, [0.0, 1]), 1: (2, [2])}, 1, "as int64"),
        ({0: (0, [0.0]), 1: (1 << 62, [2.0])}, 1, "fewer than 2^58"),
    ],
)
def test_bad_dcp_shards(tmp_path, refused, pieces, rank, cause):
    refused(write_dcp(tmp_path / "dcp", pieces), shard_name(rank), cause)


def test_replicas_are_fine_unless_they_differ(tmp_path):
    pieces = {0: (0, [0.0, 1]), 1: (0, [0.0, 1]), 2: (2, [2.0])}
    merged = reshard(write_dcp(tmp_path / "same", pieces), tmp_path / "full", "full")
    assert load_file(merged / "model.safetensors")["w"].tolist() == [0, 1, 2]
    source = write_dcp(tmp_path / "differ", pieces | {1: (0, [0.0, 9])})
    assert_refused(
        cli("reshard", source, tmp_path / "out", "--to", "full"),
        "element (1,)",
        "replica",
    )
    assert not (tmp_path / "out").exists()


def test_a_table_is_not_read_from_replicas_that_differ(tmp_path):
    info = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [0, 0]}})}
    for rank in range(2):
        save(tmp_path, {"w": distinct(2, 4, start=rank)}, name=shard_name(rank), **info)
    with pytest.raises(ValueError, match="replica"):
        rs.sparse.EmbeddingCollection([rs.sparse.Table("w", tmp_path)], rs.Mesh(["cpu"]))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *(
            (["--to", to], "is not full, or some of")
            for to in ["", "tp", "tp=0", "cp=2", "tp=2,tp=2", "tp=2.5", "full,tp=2"]
        ),
        (["--to", "fsdp=1000,tp=1000"], "the limit is 99999"),
        (["--to", "full", "--dtype", "int8"], "not a floating dtype"),
        (["--to", "full", "--dtype", "float8_e4m3fn"], "needs scales"),
        (["--to", "full", "--dtype", "float8_e8m0fnu"], "needs scales"),
        (["--to", "full", "--dtype", "half-ish"], "'half-ish'"),
        (["--to", "full", "--max-memory", "plenty"], "'plenty'"),
        (["--to", "full", "--max-memory", "256"], "at least 1MiB"),
    ],
)
def test_bad_options_are_refused_before_the_source_is_looked_at(tmp_path, flags, cause):
    assert_refused(cli("reshard", tmp_path / "absent", tmp_path / "out", *flags), cause)
