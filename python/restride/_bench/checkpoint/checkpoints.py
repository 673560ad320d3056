"""Whole `restride reshard` processes on a Llama-shaped model in memory, beside `cp`."""

import contextlib
import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import restride as rs
from restride._bench.measure import Row, Settings, Work, cold_seconds, race, random_bytes, torch

WAYS = 4
# Linux carries a parent's peak memory over into its child's, so the child reports its own.
RESHARD = """
import sys
from restride._cli import main
status = main(sys.argv[1:])
print(*(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
sys.exit(status)
"""


def write_model(folder: Path, layers: int, hidden: int) -> dict[str, int]:
    """Returns the dimension along which tensor parallelism cuts each tensor."""
    kinds = {
        "self_attn.q_proj": ((hidden, hidden), 0),
        "self_attn.k_proj": ((hidden // 4, hidden), 0),
        "self_attn.v_proj": ((hidden // 4, hidden), 0),
        "self_attn.o_proj": ((hidden, hidden), 1),
        "mlp.gate_proj": ((4 * hidden, hidden), 0),
        "mlp.up_proj": ((4 * hidden, hidden), 0),
        "mlp.down_proj": ((hidden, 4 * hidden), 1),
    }
    tensors = {f"model.layers.{i}.{k}.weight": v for i in range(layers) for k, v in kinds.items()}
    header, end = {}, 0
    for name, (shape, _) in tensors.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for seed, (shape, _) in enumerate(tensors.values()):
            file.write(random_bytes(2 * math.prod(shape), seed))
    config = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8}
    (folder / "config.json").write_text(json.dumps(config))
    return {name: dim for name, (_, dim) in tensors.items()}


def reshard_by_command(source: Path, output: Path, layout: str, *flags: str) -> float:
    """Returns the process's peak resident memory in MiB."""
    arguments = ["reshard", str(source), str(output), "--to", layout, *flags]
    done = subprocess.run(
        [sys.executable, "-c", RESHARD, *arguments], capture_output=True, text=True
    )
    if done.returncode != 0:
        raise rs.Error(f"bench: {done.stderr.strip()}")
    return int(done.stdout.split()[-1]) / 1024


def _split_by_script(source: Path, output: Path, dims: dict[str, int]) -> None:
    from safetensors import safe_open
    from safetensors.torch import save_file

    output.mkdir()
    with safe_open(source / "model.safetensors", "pt") as file:
        for rank in range(WAYS):
            part: dict[str, Any] = {}
            for name, dim in dims.items():
                view = file.get_slice(name)
                step = view.get_shape()[dim] // WAYS
                mine = slice(rank * step, (rank + 1) * step)
                part[name] = (view[:, mine] if dim else view[mine]).contiguous()
            save_file(part, output / f"{rank}.safetensors")


def _merge_by_dcp(source: Path, output: Path, dims: dict[str, int]) -> None:
    from torch.distributed.checkpoint import _consolidate_hf_safetensors as dcp

    output.mkdir()
    dcp.consolidate_safetensors_files(
        str(source), str(output), dict.fromkeys(dims, 1), num_threads=rs.get_num_threads()
    )


def beside_cp(
    case: str, source: Path, flags: list[str], peers: Mapping[str, Work], rounds: int
) -> Row:
    """Beside `source` are the model in "full", and the "output" of each contender."""
    model, output = source.parent / "full/model.safetensors", source.parent / "output"
    reshard_by_command(source, output, *flags, "--verify")
    shutil.rmtree(output)

    def copy() -> None:
        output.mkdir()
        subprocess.run(["cp", "--reflink=never", model, output], check=True)

    def timer(contender: Work) -> float:
        # A virtual machine hands pages that have been free for a while back to its host, and
        # whoever gets those next is several times slower. This leaves fresh ones for each.
        copy()
        shutil.rmtree(output)
        seconds = cold_seconds(contender)
        shutil.rmtree(output)
        return seconds

    peaks: list[float] = []
    ours = {
        "restride": lambda: peaks.append(reshard_by_command(source, output, *flags)),
        "cp": copy,
    }
    timings = race({**ours, **peers}, rounds, timer)
    return Row(case, timings, "cp", 2 * model.stat().st_size, {"peak MiB": max(peaks)})


@contextlib.contextmanager
def folder_in_memory(needed_bytes: int) -> Iterator[Path]:
    in_memory = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > needed_bytes
    if not in_memory:
        print("/dev/shm is too small; using the temporary folder, which may be a disk")
    with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else None) as folder:
        yield Path(folder)


def _measure(work: Path, before: str, after: str, dims: dict[str, int], rounds: int) -> Row:
    source, output = work / before, work / "output"
    if not source.exists():
        reshard_by_command(work / "full", source, before, "--verify")
    peers: dict[str, Work] = {}
    if torch is not None and importlib.util.find_spec("safetensors"):
        if (before, after) == ("full", f"tp={WAYS}"):
            peers["safetensors script"] = lambda: _split_by_script(source, output, dims)
        elif (before, after) == (f"tp={WAYS}", "full"):
            peers["PyTorch DCP"] = lambda: _merge_by_dcp(source, output, dims)
    return beside_cp(f"{before} to {after}", source, [after], peers, rounds)


def run(settings: Settings) -> Iterator[Row]:
    layers, hidden, rounds = (2, 128, 2) if settings.quick else (16, 2048, 3)
    with folder_in_memory(4 * layers * 30 * hidden**2) as work:
        dims = write_model(work / "full", layers, hidden)
        tp = f"tp={WAYS}"
        for before, after in [
            ("full", tp),
            ("full", "fsdp=2,tp=2"),
            (tp, "full"),
            (tp, "fsdp=2"),
            (tp, "fsdp=3,tp=8"),
        ]:
            yield _measure(work, before, after, dims, rounds)
