"""The suites of moves and of fusion on a GPU, with PyTorch's tensors."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import restride as rs
from restride._bench.fused import fusion as fused
from restride._bench.fused import layers as fused_layers
from restride._bench.fused import lengths as varied_lengths
from restride._bench.gpu.cuda_measure import (
    DEVICE,
    beside_the_copy,
    check_equal,
    peers,
    random_bits,
)
from restride._bench.measure import Row, Settings, Work, race, seconds_of, torch
from restride._bench.moves import RESTRIDE, TORCH, cases
from restride._bench.permutations import LINE_BYTES, View, random_view

SCALE = 4  # at the CPU's sizes, a move would fit in the cache


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def moves(settings: Settings) -> Iterator[Row]:
    for case in cases(replace(settings, scale=SCALE * settings.scale)):
        dtype = getattr(torch, np.dtype(case.dtype).name)
        inputs = [random_bits(shape, dtype) for shape in case.shapes]
        function, eager = partial(case.run, RESTRIDE), partial(case.run, TORCH)
        ours = partial(rs.fuse(function) if case.fused else function, *inputs)
        first_call = seconds_of(ours)
        results = _listed(ours())
        expected = _listed(eager(*(x.float() if case.fused else x for x in inputs)))
        for result, reference in zip(results, expected, strict=True):
            check_equal(case.name, result, reference.to(dtype))
        moved = sum(x.nbytes for x in (*inputs, *results))
        row = beside_the_copy(case.name, {"restride": ours} | peers(eager, inputs, settings), moved)
        row.notes["first call ms"] = first_call * 1e3
        yield row


def _apply(view: View, whole: Any) -> Any:
    return whole.view(view.shape)[view.slices].permute(view.order)


def _touched_bytes(view: View) -> int:
    size = np.dtype(view.dtype).itemsize
    per_line = LINE_BYTES // size
    marks = torch.zeros(-(-view.source_bytes // LINE_BYTES), per_line, dtype=bool, device=DEVICE)
    _apply(view, marks.view(-1)[: view.source_bytes // size]).fill_(True)
    return LINE_BYTES * int(marks.any(1).sum())


def permutations(settings: Settings) -> Iterator[Row]:
    least_bytes = 1 << 18 if settings.quick else 64_000_000 * settings.scale
    rng = random.Random(0)
    for _ in range(10 if settings.quick else 200):
        view = random_view(rng, least_bytes)
        dtype = getattr(torch, np.dtype(view.dtype).name.replace("uint", "int"))
        x = _apply(view, random_bits(view.shape, dtype))
        check_equal(str(view), rs.contiguous(x), x)
        contenders = {
            "restride": partial(rs.contiguous, x),
            "torch": partial(x.clone, memory_format=torch.contiguous_format),
        }
        yield beside_the_copy(str(view), contenders, _touched_bytes(view) + x.nbytes, 7)


def fusion(settings: Settings) -> Iterator[Row]:
    for case, function, inputs in fused.cases(
        32 if settings.quick else 4096 * settings.scale, DEVICE
    ):
        ours = partial(rs.fuse(function), *inputs)
        first_call = seconds_of(ours)
        results = ours()
        fused.check(case, results, function, inputs)
        moved = sum(x.nbytes for x in (*inputs, *results))
        row = beside_the_copy(case, {"restride": ours} | peers(function, inputs, settings), moved)
        row.notes["first call ms"] = first_call * 1e3
        yield row


def layers(settings: Settings) -> Iterator[Row]:
    return fused_layers.measure(settings, DEVICE, SCALE * settings.scale << 24, beside_the_copy)


def lengths(settings: Settings) -> Iterator[Row]:
    return varied_lengths.run(settings, DEVICE)


def calls(settings: Settings) -> Iterator[Row]:
    """The wall time of calls in a row, which the host's work decides."""
    x = random_bits((256, 256), torch.float32)
    out, transposed = torch.empty_like(x), x.T
    work: dict[str, tuple[Work, Work]] = {
        "a small transposed copy": (
            partial(rs.copy, out, transposed),
            partial(out.copy_, transposed),
        )
    }
    for count in (64, 2000):
        xs = [random_bits((256, 8), torch.float32) for _ in range(count)]
        work[f"cat of {count:,}"] = partial(rs.cat, xs, 1), partial(torch.cat, xs, 1)
    repeats = 3 if settings.quick else 300

    def seconds_each(call: Work) -> float:
        def loop() -> None:
            for _ in range(repeats):
                call()
            torch.cuda.synchronize()

        return seconds_of(loop) / repeats

    for case, (ours, eager) in work.items():
        check_equal(case, torch.clone(ours()), eager())
        yield Row(case, race({"restride": ours, "torch": eager}, 9, seconds_each), baseline=None)


def models(settings: Settings) -> Iterator[Row]:
    from restride._bench.fused.models import run  # it needs transformers

    return run(settings, DEVICE)
