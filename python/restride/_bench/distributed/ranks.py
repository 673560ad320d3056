"""One rank of the collectives' benchmark."""

import json
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

import restride as rs
from restride._bench.cold import evict_caches
from restride._bench.measure import Row, Timing, Work, race
from restride._text import format_bytes

SIZES = (8, 4 << 10, 256 << 10, 4 << 20, 64 << 20)
OPS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
SHARED = "restride, shared"


def race_together(
    g: rs.Group, contenders: Mapping[str, Work], repeats: int, rounds: int
) -> dict[str, Timing]:
    """A sample is the slowest rank's time for one call. Small calls are timed in a loop."""

    def timer(work: Work) -> float:
        # Either way, no contender finds the cache as the one before left it.
        if repeats > 1:
            work()
        else:
            evict_caches(g.size)
        g.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        seconds = (time.perf_counter() - start) / repeats
        return float(g.all_reduce(np.array(seconds), "max"))

    return race(contenders, rounds, timer)


def values(rank: int, count: int) -> Any:
    """Small whole numbers, whose sums are exact in any order."""
    return (np.arange(rank, rank + count, dtype=np.int32) % 251).astype(np.float32)


def expected(op: str, rank: int, size: int, piece: int) -> Any:
    own = slice(rank * piece, (rank + 1) * piece)
    if op == "all_gather":
        return np.concatenate([values(other, piece) for other in range(size)])
    if op == "all_to_all":
        return np.concatenate([values(other + own.start, piece) for other in range(size)])
    if op == "reduce_scatter":
        return sum(values(other + own.start, piece) for other in range(size))
    return sum(values(other, piece * size) for other in range(size))


def measure_ops(
    g: rs.Group,
    quick: bool,
    allocate: Callable[[int], Any],
    contenders: Callable[[Any, Any, Any], dict[str, dict[str, Work]]],
    most_repeats: int,
    share: Callable[[int], Any] | None = None,
) -> list[Row]:
    """`contenders(x, y, piece)` gives each one's calls by op. `share` allocates in the group."""
    rows = []
    for size in SIZES[:3] if quick else SIZES:
        count = max(size // 4 // g.size, 1)
        x, y, piece = (allocate(n) for n in (count * g.size, count * g.size, count))
        calls = contenders(x, y, piece)
        tensors = dict.fromkeys(calls, (x, y, piece))
        if share is not None and size >= 256 << 10:
            tensors[SHARED] = share(len(x)), share(len(y)), share(count)
            calls[SHARED] = contenders(*tensors[SHARED])["restride"]
        for op in OPS:
            works = {name: by_op[op] for name, by_op in calls.items() if op in by_op}
            for name, work in works.items():
                whole, joined, own = tensors[name]
                rs.copy(whole, values(g.rank, len(x)))
                rs.copy(own, values(g.rank, count))
                work()
                result = {"all_reduce": whole, "reduce_scatter": own}.get(op, joined)
                if not np.array_equal(result, expected(op, g.rank, g.size, count)):
                    raise rs.Error(f"bench: {name}'s {op} of {size} bytes is wrong")
            if size >= 256 << 10:
                works["copy by restride"] = partial(rs.copy, y, x)
                works["copy by numpy"] = partial(np.copyto, np.asarray(y), np.asarray(x))
            repeats = 2 if quick else min((16 << 20) // size, most_repeats)
            repeats = 1 if size >= 4 << 20 else repeats
            timings = race_together(g, works, repeats, 3 if quick else 9)
            rows.append(Row(f"{op}, {format_bytes(size)}", timings, baseline=None))
    return rows


def beside_mpi(mpi: Any, quick: bool, g: rs.Group) -> list[Row]:
    rs.set_num_threads(1)

    def contenders(x: Any, y: Any, piece: Any) -> dict[str, dict[str, Work]]:
        calls: dict[str, dict[str, Work]] = {
            "restride": {
                "all_reduce": lambda: g.all_reduce(x, out=x),
                "reduce_scatter": lambda: g.reduce_scatter(x, out=piece),
                "all_gather": lambda: g.all_gather(piece, out=y),
                "all_to_all": lambda: g.all_to_all(x, 0, 0, out=y),
            }
        }
        if mpi is not None:
            world, in_place = mpi.COMM_WORLD, mpi.IN_PLACE
            calls[mpi.get_vendor()[0]] = {
                "all_reduce": lambda: world.Allreduce(in_place, x),
                "reduce_scatter": lambda: world.Reduce_scatter_block(x, piece),
                "all_gather": lambda: world.Allgather(piece, y),
                "all_to_all": lambda: world.Alltoall(x, y),
            }
        return calls

    allocate = partial(np.zeros, dtype=np.float32)
    return measure_ops(g, quick, allocate, contenders, 500, lambda count: g.empty(count).numpy())


if __name__ == "__main__":
    from mpi4py import MPI

    group = rs.init()
    measured = beside_mpi(MPI, sys.argv[1] == "quick", group)
    if group.rank == 0:
        print(json.dumps([asdict(row) for row in measured]))
