"""What the ranks of any group must get right, against NumPy. It imports little, to start quickly.

As a script, it runs under a launcher, and each rank prints its transports.
"""

import functools
import itertools
import os
import sys
import time

import numpy as np

import restride as rs

REFERENCES = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def held_by(rank, *shape, dtype=np.float32):
    """Whole numbers that differ in every element and rank, as far as the dtype allows."""
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape) * 8 + rank + 1
    return (values * (1 - 2j) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def same(actual, expected):
    actual, expected = rs.asarray(actual).numpy(), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes(), f"{actual} != {expected}"


def strided(x, device):
    """Transposed in memory, and with gaps."""
    room = rs.zeros((*x.shape[::-1], 2), x.dtype, device)[..., 0]
    return room.permute(*reversed(range(x.ndim))).copy_(x)


def pieces(x, dim, parts):
    step = -(-x.shape[dim] // parts)
    return np.split(x, [step * i for i in range(1, parts)], dim)


def check_reductions(g, device):
    for dtype, ops in [
        (np.float32, ["sum", "min", "max"]),
        (np.int64, REFERENCES),
        (np.uint8, ["sum", "bxor"]),
        (np.int16, ["max"]),
        (np.complex64, ["sum"]),
        (np.bool_, ["bor", "min"]),
    ]:
        xs = [held_by(rank, 3, 2 * g.size, dtype=dtype) for rank in range(g.size)]
        for op, x in itertools.product(
            ops, (rs.asarray(xs[g.rank], device), strided(xs[g.rank], device))
        ):
            expected = functools.reduce(REFERENCES[op], xs)
            same(g.all_reduce(x, op), expected)
            same(g.reduce_scatter(x, 1, op), pieces(expected, 1, g.size)[g.rank])
            result = g.reduce(x, g.size - 1, op)
            same(result, expected) if g.rank == g.size - 1 else same(result is None, True)
            same(x, xs[g.rank])

    total = sum(held_by(rank, 5, dtype=np.complex128) for rank in range(g.size))
    x = rs.asarray(held_by(g.rank, 5, dtype=np.complex128), device)
    same(g.all_reduce(x, "avg"), (total.view(float) / g.size).view(complex))
    same(g.all_reduce(x, rs.premul_sum(0.25)), total / 4)

    import ml_dtypes  # slow to import, and only this check needs it

    # Rounding after each addition would give other bits.
    for dtype, count in itertools.product((ml_dtypes.bfloat16, np.float16), (7, 300_001)):
        xs = [
            np.random.default_rng(rank).normal(size=count).astype(dtype) for rank in range(g.size)
        ]
        x = rs.asarray(xs[g.rank].copy(), device)
        assert g.all_reduce(x, out=x) is x
        same(x, functools.reduce(np.add, [x.astype(np.float32) for x in xs]).astype(dtype))


def check_copies(g, device):
    for shape, dim in [
        ((5, 7), 0),
        ((5, 7), -1),
        ((1, 0, 2), 0),
        ((g.size * 96, 1031), 0),
        ((601, 503), 1),
    ]:
        xs = [held_by(rank, *shape, dtype=np.int32) for rank in range(g.size)]
        for x in (rs.asarray(xs[g.rank], device), strided(xs[g.rank], device)):
            joined = np.concatenate(xs, dim)
            same(g.all_gather(x, dim), joined)
            same(g.all_gather(x, dim, out=strided(np.zeros_like(joined), device)), joined)
            gathered = g.gather(x, 0, dim)
            same(gathered, joined) if g.rank == 0 else same(gathered is None, True)
            same(g.scatter(None if g.rank else x, 0, dim), pieces(xs[0], dim, g.size)[g.rank])
            mine = [pieces(other, dim, g.size)[g.rank] for other in xs]
            same(g.all_to_all(x, dim, 0), np.concatenate(mine))
            same(g.all_reduce(x), sum(xs))
            same(g.broadcast(x.clone(), g.size - 1), xs[-1])

    def sizes_of(rank):
        return [(rank + 2 * other) % 3 for other in range(g.size)]

    xs = [held_by(rank, sum(sizes_of(rank)), 3) for rank in range(g.size)]
    x = rs.asarray(xs[g.rank], device)
    mine = [np.split(x, np.cumsum(sizes_of(rank)))[g.rank] for rank, x in enumerate(xs)]
    same(g.all_to_all(x, 0, 0, sizes=sizes_of(g.rank)), np.concatenate(mine))
    same(g.all_gather(x, sizes=[len(x) for x in xs]), np.concatenate(xs))


def check_background(g, device):
    works = [
        g.all_reduce(rs.asarray(held_by(g.rank + i, 9), device), async_op=True) for i in range(5)
    ]
    after, before = (g.rank + 1) % g.size, (g.rank - 1) % g.size
    sends = [
        g.send(strided(held_by(g.rank + tag, 700, 601), device), after, tag, async_op=True)
        for tag in (0, 1)
    ]
    for tag, source in ((1, None), (0, before)):
        same(
            g.recv(rs.empty((700, 601), device=device), source, tag),
            held_by(before + tag, 700, 601),
        )
    assert [send.wait() for send in sends] == [None, None]
    g.barrier()
    assert all(work.is_completed() for work in works)
    for i, work in enumerate(works):
        same(work.wait(), sum(held_by(rank + i, 9) for rank in range(g.size)))

    part = g.split(g.rank % 2, key=-g.rank)
    same(part.all_gather(np.array([g.rank])), np.arange(g.size)[g.rank % 2 :: 2][::-1])


def check_redistribute(g, device):
    mesh, x = rs.Mesh(g), held_by(0, 12 * g.size, 1003)
    d = rs.distribute(rs.asarray(x + g.rank, device), mesh, [rs.Shard(0)])
    same(d.local(), pieces(x, 0, g.size)[g.rank])
    d = d.redistribute([rs.Shard(1)])
    same(d.local(), pieces(x, 1, g.size)[g.rank])
    same(d.full(), x)
    partial = rs.from_local(rs.asarray(held_by(g.rank, *x.shape), device), mesh, [rs.Partial()])
    total = sum(held_by(rank, *x.shape) for rank in range(g.size))
    same(partial.full(), total)
    whole = rs.redistribute_all({"p": partial, "d": d}, {"p": [rs.Replicate()], "d": [rs.Shard(0)]})
    same(whole["p"].local(), total)
    same(whole["d"].full(), x)
    for dim in (0, 1):
        same(partial.redistribute([rs.Shard(dim)]).local(), pieces(total, dim, g.size)[g.rank])


def check_redistribute_casts(g, device):
    mesh, x = rs.Mesh(g), held_by(0, 2 * g.size, 100)
    rows = rs.distribute(rs.asarray(x, device), mesh, [rs.Shard(0)])
    partial = rs.from_local(rs.asarray(held_by(g.rank, *x.shape), device), mesh, [rs.Partial()])
    total = sum(held_by(rank, *x.shape) for rank in range(g.size))
    for (source, whole), dtype, placement in itertools.product(
        [(rows, x), (partial, total)], [np.float16, np.int64], [rs.Shard(1), rs.Replicate()]
    ):
        out = rs.distribute(rs.zeros(x.shape, dtype, device), mesh, [placement])
        with np.errstate(over="ignore"):
            expected = whole.astype(dtype)
        if placement == rs.Shard(1):
            expected = pieces(expected, 1, g.size)[g.rank]
        same(source.redistribute([placement], out=out).local(), expected)


def check_everything(g, device="cpu"):
    for check in (
        check_reductions,
        check_copies,
        check_background,
        check_redistribute,
        check_redistribute_casts,
    ):
        check(g, device)
    return g.transports


def share_one_gpu(rank):
    """NCCL refuses two ranks on one GPU, unless each poses as a host."""
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def error_of(call):
    """Its type, its text, and when it came."""
    try:
        call()
    except (Exception, KeyboardInterrupt) as error:
        return type(error), str(error), time.monotonic()
    return None, "no error", time.monotonic()


if __name__ == "__main__":
    group = rs.init(timeout=120)
    sys.stdout.write(f"rank {group.rank} of {group.size}: {check_everything(group)}\n")
