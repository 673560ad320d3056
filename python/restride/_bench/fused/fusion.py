"""Fused RoPE variants and a stencil, beside PyTorch eager and torch.compile."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import restride as rs
from restride._bench.fused.rope import VARIANTS
from restride._bench.measure import PlainCopies, Row, Settings, Work, race, seconds_of, torch

Function = Callable[..., Sequence[Any]]
FIRST_CALL_TOKENS = 16  # few enough that the time is all tracing and planning


def _stencil(x: Any) -> list[Any]:
    p = torch.nn.functional.pad(x, (1, 1, 1, 1))
    return [(p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]) * 0.25 - x]


def cases(tokens: int, device: str = "cpu") -> Iterator[tuple[str, Function, list[Any]]]:
    for variant in VARIANTS:
        inputs = [x.to(device) for x in variant.inputs(tokens)]
        yield variant.name, variant.forward, inputs
        gradients = variant.forward(*inputs)
        yield (
            f"{variant.name}, backward",
            variant.backward,
            variant.backward_inputs(inputs, gradients),
        )
    yield "5-point stencil f32", _stencil, [torch.randn(tokens, 4096, device=device)]


def check(case: str, ours: Sequence[Any], function: Function, inputs: list[Any]) -> None:
    """Within a rounding: PyTorch adds in another order, and has its own sin and cos."""
    for result, expected in zip(ours, function(*(x.float() for x in inputs)), strict=True):
        error = torch.finfo(result.dtype).eps
        if (result - expected).abs().max() > 2 * error * expected.abs().max():
            raise rs.Error(f"bench: restride's result for {case!r} differs from the reference")


def _first_call_us(function: Function, inputs: list[Any]) -> float:
    return 1e6 * statistics.median(
        seconds_of(partial(rs.fuse(function), *inputs)) for _ in range(3)
    )


def _measure(case: str, function: Function, inputs: list[Any], settings: Settings) -> Row:
    ours = partial(rs.fuse(function), *inputs)
    results = ours()
    check(case, results, function, inputs)
    moved = sum(x.nbytes for x in (*inputs, *results))
    del results
    contenders: dict[str, Work] = {"restride": ours, "torch": partial(function, *inputs)}
    if settings.compile:
        torch.compiler.reset()
        contenders["torch.compile"] = partial(torch.compile(function, dynamic=False), *inputs)
    contenders |= PlainCopies(moved).contenders(moved)
    return Row(case, race(contenders, 3 if settings.quick else 9), moved_bytes=moved)


def run(settings: Settings) -> Iterator[Row]:
    first_calls = {
        case: _first_call_us(function, inputs)
        for case, function, inputs in cases(FIRST_CALL_TOKENS)
    }
    for case, function, inputs in cases(32 if settings.quick else 4096 * settings.scale):
        row = _measure(case, function, inputs, settings)
        row.notes["first call us"] = first_calls[case]
        yield row
