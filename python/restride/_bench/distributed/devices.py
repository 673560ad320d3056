"""Simulated devices: the cost of enqueueing, and collectives beside the copy."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import restride as rs
from restride._bench.measure import PlainCopies, Row, Settings, check_equal, race, summarize

DEVICES = ("sim:0", "sim:1")
SMALL_OPS: dict[str, Callable[[rs.Tensor], rs.Tensor]] = {
    "fill_": lambda x: x.fill_(3),
    "clone": lambda x: x.clone(),
    "pad": lambda x: rs.pad(x, (1, 2), 3),
    "to another device": lambda x: x.to(DEVICES[1]),
}


def _synchronize() -> None:
    for device in DEVICES:
        rs.synchronize(device)


def _enqueue(name: str, check: bool, number: int) -> Row:
    """The time includes running the ops, which the same thread does as the queue fills."""
    op, samples = SMALL_OPS[name], []
    with rs.simulate(2, check=check):
        x = rs.empty((4, 4), device=DEVICES[0]).fill_(3)
        result = op(x)
        check_equal(name, result, np.full(result.shape, 3, np.float32))
        for _ in range(9):
            start = time.perf_counter()
            for _ in range(number):
                op(x)
            _synchronize()
            samples.append((time.perf_counter() - start) / number)
    case = f"{name}, 4x4, {'checked' if check else 'unchecked'}"
    return Row(case, {"restride": summarize(samples)}, baseline=None)


def _race_collective(
    case: str, collective: Callable[[], list[rs.Tensor]], moved: int, rounds: int
) -> Row:
    def work() -> None:
        collective()
        _synchronize()

    contenders = {"restride": work} | PlainCopies(moved).contenders(moved)
    return Row(case, race(contenders, rounds), moved_bytes=moved)


def _collectives(rows: int, rounds: int) -> list[Row]:
    shape = (rows, 2 * rows)
    terms = [
        np.arange(rows, dtype=np.float32)[:, None],
        np.arange(2 * rows, dtype=np.float32) * rows,
    ]
    suffix = f"on dimension 1, {rows}x{2 * rows} f32, 2 devices, checked"
    with rs.simulate(2):
        xs = [rs.empty(shape, device=d).copy_(x) for d, x in zip(DEVICES, terms, strict=True)]
        pieces = rs.reduce_scatter(xs, 1)
        for whole in rs.all_gather(pieces, 1):
            check_equal(suffix, whole, terms[0] + terms[1])
        moved = 3 * xs[0].nbytes  # each reads or writes two wholes and one in pieces
        return [
            _race_collective(f"{op.__name__} {suffix}", partial(op, inputs, 1), moved, rounds)
            for op, inputs in ((rs.reduce_scatter, xs), (rs.all_gather, pieces))
        ]


def run(settings: Settings) -> Iterator[Row]:
    yield from _collectives(*((256, 3) if settings.quick else (8192, 9)))
    for check in (False, True):
        for name in SMALL_OPS:
            yield _enqueue(name, check, 100 if settings.quick else 20_000)
