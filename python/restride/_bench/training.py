"""A checked training step that says "cuda", beside the same step on the CPU."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import restride as rs
import restride.torch as rst
from restride._bench.distributed.ranks import race_together
from restride._bench.measure import Row, Settings, Work, race
from restride._bench.transformer import trainer

# Width, batch and length.
SIZES = ((32, 4, 16), (64, 8, 32), (128, 8, 64), (256, 8, 128), (768, 4, 128))
CASE = "width {}, {} x {} tokens"


def _contenders(ours: Callable[[], float], theirs: Callable[[], float]) -> dict[str, Work]:
    def on_cpu() -> float:
        with torch._C.DisableTorchFunction():  # it does not pay for the alias
            return theirs()

    if not all(math.isclose(ours(), on_cpu(), rel_tol=1e-5) for _ in range(2)):
        raise rs.Error("bench: the losses on simulated devices differ from the CPU's")
    return {"restride": ours, "CPU": on_cpu}


def _fully_sharded(sizes: Any, rounds: int, folder: str, g: rs.Group) -> list[Row]:
    """One rank, with one thread as under torchrun. The CPU's ranks have restride's backend."""
    from torch.distributed.device_mesh import DeviceMesh

    rs.set_num_threads(1)
    torch.set_num_threads(1)
    rows = []
    with rst.simulate(devices=2, alias="cuda"):
        torch.cuda.set_device(g.rank)
        store = f"file://{os.path.join(folder, 'store')}"
        dist.init_process_group("nccl", store, rank=g.rank, world_size=g.size)
        groups = {"cuda": dist.group.WORLD, "cpu": dist.new_group(backend="restride")}
        for size in sizes:
            steps = [
                trainer([kind] * 2, *size, mesh=DeviceMesh.from_group(group, kind))
                for kind, group in groups.items()
            ]
            timings = race_together(g, _contenders(*steps), 1, rounds)
            rows.append(Row(f"FSDP2 on 2 ranks, {CASE.format(*size)}", timings, "CPU"))
        dist.destroy_process_group()
    return rows


def run(settings: Settings) -> Iterator[Row]:
    sizes, rounds = (SIZES[:1], 3) if settings.quick else (SIZES, 21)
    with tempfile.TemporaryDirectory() as folder:
        sharded = rs.spawn(partial(_fully_sharded, sizes, rounds, folder), 2)[0]
    for size in sizes:
        with rst.simulate(devices=2, alias="cuda"):
            ours, theirs = trainer(["cuda:0", "cuda:1"], *size), trainer(["cpu", "cpu"], *size)
            timings = race(_contenders(ours, theirs), rounds)
        yield Row(CASE.format(*size), timings, "CPU")
    yield from sharded
