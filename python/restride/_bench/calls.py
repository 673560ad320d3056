"""The cost of one small call from Python."""

import timeit
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import restride as rs
from restride._bench.measure import (
    Row,
    Settings,
    Timing,
    Work,
    check_equal,
    race,
    seconds_of,
    torch,
)

# (restride, PyTorch), on a and b of shape (4, 4), and t, the transpose of a.
CALLS = {
    "copy": ("rs.copy(b, a)", "b.copy_(a)"),
    "copy, transposed": ("rs.copy(b, t)", "b.copy_(t)"),
    "contiguous": ("rs.contiguous(t)", "t.contiguous()"),
    "pad": ("rs.pad(a, (1, 2))", "pad(a, (1, 2))"),
    "cat": ("rs.cat([a, t], 1)", "torch.cat([a, t], 1)"),
    "add": ("rs.add(a, t)", "a + t"),
    "fused a * t + a": ("fused(a, t)", "a * t + a"),
}


def _names(convert: Any) -> dict[str, Any]:
    a = convert(np.arange(16, dtype=np.float32).reshape(4, 4))
    return {
        "a": a,
        "b": convert(np.zeros((4, 4), np.float32)),
        "t": a.T,
        "rs": rs,
        "fused": rs.fuse(lambda a, t: a * t + a),
    }


def run(settings: Settings) -> Iterator[Row]:
    number = 100 if settings.quick else 20_000
    for case, (ours, theirs) in CALLS.items():
        statements = {
            "restride": (ours, _names(rs.asarray)),
            "restride on numpy": (ours, _names(np.asarray)),
        }
        if torch is not None:
            extra = {"torch": torch, "pad": torch.nn.functional.pad}
            statements["restride on torch"] = (ours, _names(torch.from_numpy))
            statements["torch"] = (theirs, _names(torch.from_numpy) | extra)
        results = [eval(statement, names) for statement, names in statements.values()]
        for result in results[:-1]:
            check_equal(case, result, results[-1])
        loops: dict[str, Work] = {
            name: partial(timeit.Timer(statement, globals=names).timeit, number)
            for name, (statement, names) in statements.items()
        }
        timings = {
            name: Timing(t.seconds / number, t.spread)
            for name, t in race(loops, 9, seconds_of).items()
        }
        yield Row(case, timings, baseline=None if torch is None else "torch")
