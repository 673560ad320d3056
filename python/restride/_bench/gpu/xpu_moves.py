"""The moves on a SYCL device, beside its queue's own memcpy."""

from collections.abc import Iterator
from functools import partial

import restride as rs
from restride._bench.measure import Row, Settings, Work, cold_seconds, race
from restride._bench.moves import RESTRIDE, cases, check, random_input

DEVICE = "xpu:0"


def _finished_seconds(work: Work) -> float:
    rs.synchronize(DEVICE)
    return cold_seconds(lambda: (work(), rs.synchronize(DEVICE)))  # type: ignore[func-returns-value]


def run(settings: Settings) -> Iterator[Row]:
    for case in cases(settings):
        arrays = [random_input(case, shape, seed) for seed, shape in enumerate(case.shapes)]
        function = partial(case.run, RESTRIDE)
        tensors = [rs.asarray(array, DEVICE) for array in arrays]
        ours = partial(rs.fuse(function) if case.fused else function, *tensors)
        first_call = _finished_seconds(ours)
        moved = check(case, ours(), arrays) + sum(array.nbytes for array in arrays)
        # A copy of one run of bytes is handed to the queue's memcpy.
        source, target = (rs.zeros(moved // 2, "uint8", DEVICE) for _ in range(2))
        contenders: dict[str, Work] = {"restride": ours, "memcpy": partial(rs.copy, target, source)}
        timings = race(contenders, 3 if settings.quick else 7, _finished_seconds)
        yield Row(case.name, timings, "memcpy", moved, {"first call ms": first_call * 1e3})
