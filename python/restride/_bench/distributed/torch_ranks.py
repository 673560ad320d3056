"""One rank of the benchmarks beside Gloo and DTensor."""

import importlib.util
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import restride as rs
import restride.torch as rst
from restride._bench.distributed.ranks import measure_ops, race_together
from restride._bench.measure import Row, Work, check_equal


def _load_deepspeed(g: rs.Group) -> Any:
    """Its shared-memory all-reduce, if it is installed. It compiles on first use."""
    if not importlib.util.find_spec("deepspeed"):
        return None
    job = str(g.broadcast(np.array(os.getpid()), 0))
    os.environ.update(
        DS_ACCELERATOR="cpu", LOCAL_SIZE=str(g.size), MASTER_ADDR="restride", MASTER_PORT=job
    )
    builder = importlib.import_module("deepspeed.ops.op_builder.cpu").ShareMemCommBuilder()
    builder.load(verbose=False).initialize(g.size, g.rank)
    g.barrier()
    for left_behind in Path("/dev/shm").glob(f"deepspeed_*_restride_{job}_{g.rank}"):
        left_behind.unlink()
    return torch.ops.deepspeed.inference_all_reduce_


def _collectives(g: rs.Group, quick: bool) -> list[Row]:
    groups = {"restride": dist.new_group(backend="restride"), "Gloo": dist.group.WORLD}
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

    def calls(group: Any, x: Any, y: Any, piece: Any) -> dict[str, Work]:
        return {
            "all_reduce": lambda: dist.all_reduce(x, group=group),
            "reduce_scatter": lambda: reduce_scatter(piece, x, group=group),
            "all_gather": lambda: all_gather(y, piece, group=group),
            "all_to_all": lambda: dist.all_to_all_single(y, x, group=group),
        }

    def contenders(x: Any, y: Any, piece: Any) -> dict[str, dict[str, Work]]:
        by_name = {name: calls(group, x, y, piece) for name, group in groups.items()}
        return by_name | ({"DeepSpeed": {"all_reduce": lambda: deepspeed(x)}} if deepspeed else {})

    deepspeed = _load_deepspeed(g)
    return measure_ops(g, quick, torch.zeros, contenders, most_repeats=50)


def _by_hand(local: Any, source: Any, target: Any, size: int) -> Any:
    """Packs, calls all_to_all_single and unpacks."""
    pieces = [local] * size if target.is_replicate() else local.chunk(size, target.dim)
    packed = torch.stack(pieces)
    received = torch.empty_like(packed)
    dist.all_to_all_single(received, packed)
    if source.is_partial():
        return received.sum(0)
    return received.flatten(0, 1) if source.dim == 0 else torch.cat(tuple(received), source.dim)


def _change(
    g: rs.Group, mesh: Any, shape: list[int], dtype: Any, source: Any, target: Any, rounds: int
) -> Row:
    from torch.distributed.tensor import DTensor

    case = f"{source!r} to {target!r}, {shape[0]}x{shape[1]} {str(dtype).removeprefix('torch.')}"
    if source.is_shard():
        shape[source.dim] //= g.size
    # Whole numbers, whose sums are exact in any order.
    generator = torch.Generator().manual_seed(g.rank)
    local = torch.randint(1 << 16, shape, generator=generator, dtype=torch.float32).to(dtype)
    tensor, other = DTensor.from_local(local, mesh, [source]), torch.empty_like(local)
    contenders: dict[str, Work] = {
        "restride": lambda: rst.redistribute(tensor, [target]).to_local(),
        "by hand": lambda: _by_hand(local, source, target, g.size),
        "DTensor": lambda: tensor.redistribute(mesh, [target]).to_local(),
    }
    for name in ("by hand", "DTensor"):
        check_equal(f"{case}, beside {name}", contenders["restride"](), contenders[name]())
    contenders["copy by torch"] = lambda: other.copy_(local)
    contenders["copy by restride"] = lambda: rs.copy(other, local)
    return Row(case, race_together(g, contenders, 1, rounds), baseline=None)


def _dtensor(g: rs.Group, quick: bool) -> Iterator[Row]:
    from torch.distributed.tensor import Partial, Replicate, Shard, init_device_mesh

    mesh = init_device_mesh("cpu", (g.size,))
    n, rounds = (256, 3) if quick else (8192, 5)
    n -= n % (4 * g.size)
    yield _change(g, mesh, [n, n], torch.float32, Shard(0), Shard(1), rounds)
    yield _change(g, mesh, [n, n], torch.float32, Shard(1), Replicate(), rounds)
    yield _change(g, mesh, [n, 2 * n], torch.float32, Partial(), Shard(1), rounds)
    yield _change(g, mesh, [n // 4, n // 4], torch.complex64, Partial(), Shard(1), rounds)


def run(suite: str, quick: bool, g: rs.Group) -> list[Row]:
    rs.set_num_threads(1)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        name = np.frombuffer(bytes(Path(folder, "store")), np.uint8).copy()
        path = g.broadcast(name, 0).tobytes().decode()
        dist.init_process_group("gloo", f"file://{path}", rank=g.rank, world_size=g.size)
        rows = _collectives(g, quick) if suite == "backend" else list(_dtensor(g, quick))
        dist.destroy_process_group()
        g.barrier()
    return rows
