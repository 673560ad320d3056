"""The wall time of one fused RoPE call, the host's work included, as its length varies."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import restride as rs
from restride._bench.fused.fusion import check
from restride._bench.fused.rope import rotate
from restride._bench.measure import Row, Settings, Timing, Work, race, seconds_of

ROUNDS = 5


def _rope(q: Any, k: Any, cos: Any, sin: Any) -> list[Any]:
    return [rotate(q, cos, sin), rotate(k, cos, sin)]


def _inputs(device: str, lengths: range) -> list[list[Any]]:
    """On the CPU the heads are few and short, or the arithmetic would hide the call."""
    heads, groups, size = (2, 1, 8) if device == "cpu" else (32, 8, 128)
    q, k, cos, sin = (
        torch.randn(1, lengths[-1], count, size, device=device).bfloat16().transpose(1, 2)
        for count in (heads, groups, 1, 1)
    )
    return [[x[:, :, :length] for x in (q, k, cos, sin)] for length in lengths]


def _call_all(function: Callable[..., Any], batches: Iterator[list[list[Any]]]) -> None:
    for inputs in next(batches):
        function(*inputs)
    if inputs[0].is_cuda:
        torch.cuda.synchronize()


def run(settings: Settings, device: str = "cpu") -> Iterator[Row]:
    count = 10 if settings.quick else 500
    unseen = _inputs(device, range(200, 200 + count // 5 * (ROUNDS + 1)))
    cases = {
        "a length seen before": [_inputs(device, range(128, 129)) * count],
        f"{count} lengths in turn": [_inputs(device, range(200, 200 + count))],
        "a length never seen": [unseen[i :: ROUNDS + 1] for i in range(ROUNDS + 1)],
    }
    for case, batches in cases.items():
        ways: dict[str, Any] = {"restride": rs.fuse(_rope), "torch": _rope}
        if settings.compile:
            torch.compiler.reset()
            ways["torch.compile"] = torch.compile(_rope, dynamic=True)
        check(case, ways["restride"](*batches[0][0]), _rope, batches[0][0])
        loops: dict[str, Work] = {
            name: partial(_call_all, function, itertools.cycle(batches))
            for name, function in ways.items()
        }
        timings = {
            name: Timing(t.seconds / len(batches[0]), t.spread)
            for name, t in race(loops, ROUNDS, seconds_of).items()
        }
        yield Row(case, timings, baseline=None)
