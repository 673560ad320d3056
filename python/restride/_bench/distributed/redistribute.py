"""Changes of sharding among 8 ranks in one process, and the planning of one rank among 4,096."""

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

import restride as rs
from restride import _internal
from restride._bench.measure import (
    PlainCopies,
    Row,
    Settings,
    check_equal,
    race,
    random_bytes,
    seconds_of,
)

RANKS = 8


def _random(shape: tuple[int, ...], dtype: Any, seed: int) -> Any:
    data = random_bytes(math.prod(shape) * np.dtype(dtype).itemsize, seed)
    words = data.view(np.uint32)
    words &= 0x007FFFFF
    words |= 0x3F800000  # from 1 to 2, so that sums are ordinary numbers
    return data.view(dtype).reshape(shape)


def _measure(shape: tuple[int, int], dtype: Any, source: Any, target: Any, rounds: int) -> Row:
    local_shape = list(shape)
    if isinstance(source, rs.Shard):
        local_shape[source.dim] //= RANKS
    parts = [_random(tuple(local_shape), dtype, rank) for rank in range(RANKS)]
    tensor = rs.from_local(parts, rs.Mesh(["cpu"] * RANKS), [source])
    result = tensor.redistribute([target])

    case = f"{source} to {target}, {shape[0]}x{shape[1]} {tensor.dtype}"
    whole = (
        np.concatenate(parts, source.dim) if isinstance(source, rs.Shard) else reduce(np.add, parts)
    )
    expected = (
        np.split(whole, RANKS, target.dim) if isinstance(target, rs.Shard) else [whole] * RANKS
    )
    for ours, reference in zip(result.local(), expected, strict=True):
        check_equal(case, ours, reference)
    moved = sum(part.nbytes for part in (*parts, *result.local()))
    del whole, expected

    contenders = {"restride": partial(tensor.redistribute, [target], out=result)}
    return Row(
        case, race(contenders | PlainCopies(moved).contenders(moved), rounds), moved_bytes=moved
    )


def run(settings: Settings) -> Iterator[Row]:
    n, rounds = (256, 3) if settings.quick else (8192, 9)
    yield _measure((n, n), np.float32, rs.Shard(0), rs.Shard(1), rounds)
    yield _measure((n, n), np.float32, rs.Shard(1), rs.Replicate(), rounds)
    yield _measure((n, 2 * n), np.float32, rs.Partial(), rs.Shard(1), rounds)
    yield _measure((n // 4, n // 4), np.complex64, rs.Partial(), rs.Shard(1), rounds)

    rows, columns, whole = rs.Shard(0), rs.Shard(1), rs.Replicate()
    changes: list[tuple[list[Any], list[Any]]] = [
        ([rows, columns], [columns, rows]),
        ([rows, rows], [columns, columns]),
        ([rs.Partial(), rows], [whole, columns]),
    ]
    for source, target in changes:
        plan = partial(_internal.plan_one_rank, (65536, 65536), (64, 64), source, target, 2345)
        case = f"plan 1 rank of 64x64: {source} to {target}"
        yield Row(
            case,
            race({"restride": plan}, rounds, seconds_of),
            baseline=None,
            notes={"moves": plan()},
        )
