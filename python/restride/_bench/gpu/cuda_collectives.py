"""torch.distributed on GPUs, beside PyTorch's NCCL backend.

Each rank has a GPU if there are enough. Else they share one and pose as hosts, which NCCL needs,
and their data crosses the loopback interface.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import restride as rs
import restride.torch
from restride._bench.measure import Row, Settings, Work, race, slowest_seconds

MIB = 1 << 20
# About 20 ms.
BUSY_CYCLES = 40_000_000


class _Ranks:
    def __init__(self, g: rs.Group, store: str, quick: bool) -> None:
        self.g, self.quick = g, quick
        if torch.cuda.device_count() < g.size:
            os.environ.update(
                NCCL_HOSTID=f"rank{g.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
            )
        torch.cuda.set_device(g.rank % torch.cuda.device_count())
        dist.init_process_group("nccl", f"file://{store}", rank=g.rank, world_size=g.size)
        self.groups = {"restride": dist.new_group(backend="restride"), "NCCL": dist.group.WORLD}

    def row(self, case: str, make: Callable[[Any], Work], holds_host: bool = False) -> Row:
        """A sample is the slowest rank's time until its GPU is done, or until the call returns."""

        def timer(work: Work) -> float:
            torch.cuda.synchronize()
            self.g.barrier()
            if holds_host:
                torch.cuda._sleep(BUSY_CYCLES)
            start = time.perf_counter()
            work()
            if not holds_host:
                torch.cuda.synchronize()
            return float(self.g.all_reduce(np.array(time.perf_counter() - start), "max"))

        contenders = {name: make(group) for name, group in self.groups.items()}
        timings = race(contenders, 3 if self.quick else 21, timer)
        return Row(f"{self.g.size} ranks, {case}", timings, "NCCL")

    def collective(self, name: str, dtype: Any, size_bytes: int, **options: Any) -> Row:
        count = (min(size_bytes, 4096) if self.quick else size_bytes) // dtype.itemsize
        size, rank = self.g.size, self.g.rank
        # Small whole numbers, whose sums are exact in any order.
        values = (torch.arange(count, device="cuda") % 7 + rank).to(dtype)
        calls: dict[str, Callable[[Any, Any], object]] = {
            "all_reduce": lambda x, group: dist.all_reduce(x, group=group),
            "all_reduce and wait": lambda x, group: dist.all_reduce(
                x, group=group, async_op=True
            ).wait(),
            "reduce_scatter, avg": lambda x, group: dist.reduce_scatter_tensor(
                x.chunk(size)[rank], x, dist.ReduceOp.AVG, group
            ),
            "all_gather": lambda x, group: dist.all_gather_into_tensor(
                x, x.chunk(size)[rank], group
            ),
            "send": lambda x, group: (dist.recv if rank else dist.send)(x, 1 - rank, group),
        }
        results = []
        for group in self.groups.values():
            calls[name](x := values.clone(), group)
            results.append(x.chunk(size)[rank] if "scatter" in name else x)
        if not torch.equal(*results):
            raise rs.Error(f"bench: {name} differs from NCCL's")
        amount = f"{size_bytes // MIB} MiB" if size_bytes >= MIB else f"{size_bytes // 1024} KiB"
        case = f"{name}, {str(dtype).removeprefix('torch.')}, {amount}"
        case += ": holds the host behind 20 ms of work" if options else ""
        return self.row(case, lambda group: partial(calls[name], values, group), **options)

    def training(self, kind: str) -> Row:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        width, layers = (32, 1) if self.quick else (512, 4)
        losses: list[list[Any]] = []

        def make(group: Any) -> Work:
            torch.manual_seed(0)
            blocks = [
                torch.nn.Sequential(
                    torch.nn.LayerNorm(width),
                    torch.nn.Linear(width, 4 * width),
                    torch.nn.GELU(),
                    torch.nn.Linear(4 * width, width),
                )
                for _ in range(layers)
            ]
            model = torch.nn.Sequential(*blocks).cuda()
            if kind == "DDP":
                model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
            else:
                mesh = DeviceMesh.from_group(group, "cuda")
                policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
                for module in (*blocks, model):
                    fully_shard(module, mesh=mesh, mp_policy=policy)
            optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
            data = torch.Generator("cuda").manual_seed(self.g.rank)
            losses.append(own := [])

            def step() -> None:
                x = torch.randn(16 * width, width, device="cuda", generator=data)
                loss = (model(x) - x.sin()).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                own.append(loss.detach())

            return step

        row = self.row(f"a training step of {kind}", make)
        if not torch.equal(*map(torch.stack, losses)):
            raise rs.Error(f"bench: the losses of {kind} differ from NCCL's")
        return row


def _measure(store: str, quick: bool, g: rs.Group) -> list[Row]:
    ranks = _Ranks(g, store, quick)
    rows = [ranks.collective("all_reduce", torch.bfloat16, 64 * MIB)]
    rows += [ranks.collective("reduce_scatter, avg", torch.bfloat16, 64 * MIB)]
    if g.size == 2:
        rows += [ranks.collective("all_reduce", torch.float32, size) for size in (4096, 64 * MIB)]
        rows += [
            ranks.collective(name, torch.float32, 64 * MIB)
            for name in ("reduce_scatter, avg", "all_gather", "send")
        ]
        rows += [
            ranks.collective(name, dtype, 64 * MIB, holds_host=True)
            for name in ("all_reduce", "all_reduce and wait")
            for dtype in (torch.float32, torch.bfloat16)
        ]
        rows += [ranks.training(kind) for kind in ("DDP", "FSDP2")]
    dist.destroy_process_group()
    return rows


def nccl(settings: Settings) -> Iterator[Row]:
    for size in (2, 4):
        with tempfile.TemporaryDirectory() as folder:
            yield from rs.spawn(partial(_measure, f"{folder}/store", settings.quick), size, 120)[0]


def _measure_on_one_gpu(quick: bool, g: rs.Group) -> list[Row]:
    torch.cuda.set_device(0)
    count = 1024 if quick else 16 * MIB
    values = (torch.arange(count, device="cuda") % 7).float()
    x, out, twice = values + g.rank, torch.empty_like(values), torch.empty(2 * count, device="cuda")
    calls: dict[str, tuple[Work, Any, Any]] = {
        "all_reduce": (partial(g.all_reduce, x, out=out), out, 2 * values + 1),
        "all_gather": (partial(g.all_gather, x, out=twice), twice, torch.cat([values, values + 1])),
        "send": (partial(g.recv, out, 0), out, values)
        if g.rank
        else (partial(g.send, x, 1), x, values),
    }
    timer = partial(slowest_seconds, g, "cuda")
    rows = []
    for name, (work, result, expected) in calls.items():
        timer(work)
        if not torch.equal(result, expected) or "CUDA IPC" not in g.transports:
            raise rs.Error(f"bench: {name} over {g.transports} differs from the reference")
        timings = race({"restride": work, "copy": partial(out.copy_, x)}, 3 if quick else 21, timer)
        rows.append(Row(f"2 ranks, {name}, 64 MiB", timings, None))
    return rows


def ipc(settings: Settings) -> Iterator[Row]:
    """Two ranks that share a GPU openly, which NCCL refuses."""
    yield from rs.spawn(partial(_measure_on_one_gpu, settings.quick), 2, 120)[0]
