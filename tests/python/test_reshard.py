"""Layouts and formats, judged by safetensors, PyTorch DCP and plain slicing."""

import json
import os
import pty
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

import restride as rs
from helpers import (
    RESTRIDE,
    ROOT,
    assert_holds,
    assert_refused,
    assert_same_bits,
    cli,
    random_bits,
    read_raw,
    reshard,
    run_python,
    save,
    save_parts,
    shard_name,
    snapshot,
    write_raw,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FLOATS = {
    "rows": torch.arange(7 * 6.0).view(7, 6),
    "columns": torch.arange(5 * 9.0).view(5, 9).bfloat16(),
    "short": torch.arange(3.0, dtype=torch.float64).view(1, 3),
    "scalar": torch.tensor(2.5),
}
OTHERS = {
    "void": torch.empty(0, 4),
    "ids/重み é": torch.arange(11),
    "mask": torch.arange(9) % 3 == 0,
    "bytes": torch.arange(5, dtype=torch.uint8).view(torch.float8_e4m3fn),
    "waves": torch.arange(6) * (1 - 1j),
}
TP_DIMS = {"rows": 0, "columns": 1, "short": 1}


@pytest.fixture
def rules(tmp_path):
    path = tmp_path / "rules.json"
    listed = [{"match": name, "dim": dim} for name, dim in TP_DIMS.items()]
    path.write_text(json.dumps({"rules": [{"match": "matches.nothing", "dim": 7}, *listed]}))
    return "--rules", path


def piece(x, dim, parts, index):
    step = -(-x.shape[dim] // parts)
    return x[(slice(None),) * dim + (slice(index * step, (index + 1) * step),)]


def test_each_rank_gets_its_slices_from_any_earlier_layout(tmp_path, rules):
    tensors = FLOATS | OTHERS
    folder = save(tmp_path / "source", tensors, licence="kept")
    original = snapshot(folder)
    for fsdp, tp in [(2, 2), (1, 4), (3, 1), (5, 3), (1, 1)]:
        folder = reshard(folder, tmp_path / f"{fsdp}x{tp}", f" TP={tp}, FSDP = {fsdp}", *rules)
        assert sorted(os.listdir(folder)) == [shard_name(rank) for rank in range(fsdp * tp)]
        for rank in range(fsdp * tp):
            expected = {
                k: piece(x, TP_DIMS[k], tp, rank % tp) if k in TP_DIMS else x
                for k, x in tensors.items()
            }
            expected = {
                k: piece(x, 0, fsdp, rank // tp) if x.ndim else x for k, x in expected.items()
            }
            assert_holds(folder / shard_name(rank), expected)
    merged = reshard(folder, tmp_path / "merged", "full") / "model.safetensors"
    assert_holds(merged, tensors)
    assert safe_open(merged, "pt").metadata() == {"format": "pt", "licence": "kept"}
    assert snapshot(tmp_path / "source") == original


def load_with_dcp(folder, like):
    state = {name: torch.full_like(x, -1) for name, x in like.items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    return state


def merge_with_dcp(folder, output, names):
    output.mkdir()
    consolidate_safetensors_files(str(folder), str(output), dict.fromkeys(names, 1))
    return output / "model-00001-of-00001.safetensors"


@pytest.mark.parametrize("layout", ["fsdp=2", "tp=4", "fsdp=3,tp=2", "fsdp=4,tp=5"])
def test_stock_dcp_loads_and_merges_the_output(tmp_path, rules, layout):
    output = reshard(save(tmp_path / "source", FLOATS), tmp_path / "out", layout, *rules)
    for name, loaded in load_with_dcp(output, FLOATS).items():
        assert_same_bits(loaded, FLOATS[name])
    merged = merge_with_dcp(output, tmp_path / "merged", FLOATS)
    again = reshard(merged.parent, tmp_path / "again", "full") / "model.safetensors"
    for path in (merged, again):
        for name in TP_DIMS:  # not the scalar: DCP's merge writes zero for any, even its own
            assert_same_bits(load_file(path)[name], FLOATS[name])


def test_dcp_fails_loudly_on_shards_of_several_boxes(tmp_path):
    (tmp_path / "fused.json").write_text('[{"match": "rows", "dim": 1, "segments": 3}]')
    output = reshard(
        save(tmp_path / "source", FLOATS),
        tmp_path / "out",
        "tp=2",
        "--rules",
        tmp_path / "fused.json",
    )
    with pytest.raises(BaseException, match="saved_offsets"):
        load_with_dcp(output, FLOATS)
    with pytest.raises(KeyError, match="saved_offsets"):
        merge_with_dcp(output, tmp_path / "merged", FLOATS)


SAVE_WITH_DCP = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}.rendezvous", rank=rank, world_size=3)
mesh = init_device_mesh("cpu", (3,))
x = torch.arange(28.0).view(7, 4)
state = {f"s{dim}": distribute_tensor(x, mesh, [Shard(dim)]) for dim in range(2)}
state["plain"] = x.long()
dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(folder, save_distributed=True))
dist.barrier()
os._exit(0)  # Gloo's threads can abort the interpreter's shutdown
"""


@pytest.mark.long
def test_reads_what_dcp_really_writes(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(
                lambda rank: run_python(SAVE_WITH_DCP, rank, tmp_path / "dcp", env=env), range(3)
            )
        )
    x = torch.arange(28.0).view(7, 4)
    merged = reshard(tmp_path / "dcp", tmp_path / "full", "full")
    assert_holds(merged / "model.safetensors", {"s0": x, "s1": x, "plain": x.long()})


def test_format_version_1_keeps_opening(tmp_path):
    merged = reshard(ROOT / "tests/data/format-1", tmp_path / "full", "full")
    expected = {
        "fused": torch.arange(24.0).view(2, 12),
        "ids": torch.arange(1),
        "scale": torch.tensor(0.5),
    }
    assert_holds(merged / "model.safetensors", expected)


def test_shards_with_a_run_id_and_a_name_keep_opening(tmp_path):
    merged = reshard(ROOT / "tests/data/format-1-named", tmp_path / "full", "full")
    assert_holds(merged / "adapter_model.safetensors", {"w": torch.arange(6.0).view(3, 2)})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_index_and_a_config_as_windows_saves_them(tmp_path, encoding):
    blobs, source = tmp_path / "blobs", tmp_path / "source"
    blobs.mkdir(), source.mkdir()
    weight = {"model.layers.0.mlp.down_proj.weight": torch.arange(8.0).view(2, 4)}
    weight_map = {}
    for i, tensors in enumerate([weight, OTHERS]):
        save_file(tensors, blobs / str(i))
        (source / f"part {i}é.safetensors").symlink_to(f"../blobs/{i}")
        weight_map |= dict.fromkeys(tensors, f"./part {i}é.safetensors")
    documents = {
        "model.safetensors.index.json": {"weight_map": weight_map},
        "config.json": {"model_type": "llama", "limit": [float("inf"), 'NaN " Infinity']},
    }
    for name, document in documents.items():
        text = json.dumps(document, indent=1, ensure_ascii=False).replace("\n", "\r\n")
        (source / name).write_bytes(text.encode(encoding))
    output = reshard(source, tmp_path / "out", "tp=2")
    assert_holds(output / shard_name(1), OTHERS | {name: x[:, 2:] for name, x in weight.items()})
    assert sorted(os.listdir(output)) == ["config.json", shard_name(0), shard_name(1)]


def test_unaligned_data_is_read_and_the_output_is_aligned(tmp_path):
    header = {
        "a": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
        "b": {"dtype": "F64", "shape": [2], "data_offsets": [3, 19]},
    }
    b = torch.tensor([1.5, -2.5], dtype=torch.float64)
    source = write_raw(tmp_path / "odd.safetensors", header, b"\1\2\3" + b.numpy().tobytes())
    output = reshard(source, tmp_path / "out", "full") / "model.safetensors"
    assert_holds(output, {"a": torch.tensor([1, 2, 3], dtype=torch.uint8), "b": b})
    header, data = read_raw(output)
    assert (output.stat().st_size - len(data) + header["b"]["data_offsets"][0]) % 8 == 0


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "rules.json"])
def test_utf16_is_refused_by_naming_utf8(tmp_path, name):
    source = save_parts(tmp_path / "source", [FLOATS])
    (source / "config.json").write_text("{}")
    (source / "rules.json").write_text('{"rules": []}')
    (source / name).write_bytes((source / name).read_text().encode("utf-16"))
    flags = "--to", "fsdp=2", "--rules", source / "rules.json"
    assert_refused(cli("reshard", source, tmp_path / "out", *flags), name, "UTF-8")


def test_dtype_casts_floats_only_and_tells_the_config(tmp_path, rules):
    noise = torch.from_numpy(random_bits((300, 301), "float32")).nan_to_num(1).clamp(-3e38, 3e38)
    tensors = FLOATS | OTHERS | {"columns": noise}
    source = save(tmp_path / "source", tensors)
    (source / "config.json").write_text('{"torch_dtype" : "float32", "x": "float32"}')
    sharded = reshard(source, tmp_path / "tp", "tp=3", "--dtype", "bf16", *rules)
    merged = reshard(sharded, tmp_path / "full", "full")
    assert_holds(
        merged / "model.safetensors",
        {k: x.bfloat16() if x.is_floating_point() else x for k, x in tensors.items()},
    )
    assert (merged / "config.json").read_text() == '{"torch_dtype" : "bfloat16", "x": "float32"}'


def test_dry_run_and_inspect_show_the_same_layout(tmp_path, rules):
    source = save(tmp_path / "source", FLOATS | {"\x1b[2Jevil\n": torch.zeros(1)})
    planned = cli(
        "reshard", source, tmp_path / "new/out", "--to", "fsdp=2,tp=3", "--dry-run", *rules
    )
    assert not (tmp_path / "new").exists()
    shown = cli("inspect", reshard(source, tmp_path / "new/out", "fsdp=2,tp=3", *rules)).stdout
    assert planned.stdout.startswith(shown)
    assert "layout fsdp=2,tp=3: 5 tensors" in shown
    assert "columns bfloat16 (5, 9) dim 0 / 2, dim 1 / 3 (3, 3) (2, 3)" in " ".join(shown.split())
    assert "\x1b" not in shown and "\\x1b[2Jevil\\n" in shown


def test_a_terminal_gets_a_progress_bar_and_then_the_figures(tmp_path):
    source = save(tmp_path / "source", FLOATS)
    reader, terminal = pty.openpty()
    command = [RESTRIDE, "reshard", source, tmp_path / "out", "--to", "fsdp=2", "--verify"]
    done = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
        timeout=60,
        env=os.environ | {"LANG": "C.UTF-8"},
    )
    drawn = os.read(reader, 1 << 16).decode()
    os.close(reader), os.close(terminal)
    assert "write" in drawn and "verify" in drawn and "━" in drawn
    assert " kB in 2 files" in done.stdout and " s (" in done.stdout and "B/s)" in done.stdout


def test_more_ranks_than_open_files(tmp_path):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    tensors = {"w": torch.arange(1000.0)}
    folder = save(tmp_path / "source", tensors)
    for layout in ("fsdp=300", "full"):
        done = cli(
            "reshard",
            folder,
            folder := tmp_path / layout,
            "--to",
            layout,
            "--verify",
            preexec_fn=few_files,
        )
        assert done.returncode == 0, done.stderr
    assert_holds(folder / "model.safetensors", tensors)


PEAK_MEMORY = """
import sys
from restride._cli import main
assert main(sys.argv[1:]) == 0
print(*(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.parametrize("shape", [(1, 1 << 27), (1 << 14, 1 << 13)])
def test_memory_stays_bounded_for_a_tensor_far_larger(tmp_path, rules, shape):
    size = 4 * shape[0] * shape[1]
    source = write_raw(
        tmp_path / "big.safetensors",
        {"columns": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}},
    )
    os.truncate(source, source.stat().st_size + size)
    arguments = [
        "reshard",
        source,
        tmp_path / "out",
        "--to",
        "tp=2",
        "--max-memory",
        "8MiB",
        "--verify",
        "--dtype",
        "f16",
        *rules,
    ]
    peak_kib = run_python(
        PEAK_MEMORY, *arguments, env=os.environ | {"OMP_NUM_THREADS": "64"}
    ).split()[-1]
    assert int(peak_kib) < (8 + 100) * 1024


def test_info_names_the_build():
    assert rs.__version__ in cli("info").stdout
