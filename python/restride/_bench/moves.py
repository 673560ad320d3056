"""Transposes, pads, slices and cats, beside PyTorch eager and torch.compile."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import restride as rs
from restride._bench.measure import (
    PlainCopies,
    Row,
    Settings,
    Work,
    check_equal,
    race,
    random_bytes,
    seconds_of,
    torch,
)


@dataclass(frozen=True)
class Library:
    """One spelling of the three operations, for rs.Tensor, torch.Tensor or NumPy."""

    contiguous: Callable[[Any], Any]
    pad: Callable[[Any, tuple[int, int]], Any]
    cat: Callable[[Sequence[Any], int], Any]
    permute: Callable[[Any, tuple[int, ...]], Any] = lambda x, dims: x.permute(dims)


RESTRIDE = Library(rs.contiguous, rs.pad, rs.cat)
NUMPY = Library(
    np.ascontiguousarray, lambda x, last: np.pad(x, ((0, 0), last)), np.concatenate, np.transpose
)


@dataclass(frozen=True)
class Case:
    name: str
    dtype: Any
    shapes: Sequence[tuple[int, ...]]
    run: Callable[..., Any]


def _permuted(*dims: int) -> Callable[[Library, Any], Any]:
    return lambda lib, x: lib.contiguous(lib.permute(x, dims))


def _cases(settings: Settings) -> list[Case]:
    n = 128 if settings.quick else 4096 * settings.scale
    half = ml_dtypes.bfloat16
    return [
        Case("transpose f32", np.float32, [(n, 4096)], _permuted(1, 0)),
        Case("transpose bf16, odd sizes", half, [(2 * n + 1, 4099)], _permuted(1, 0)),
        Case("NCHW to NHWC f32", np.float32, [(n // 128, 256, 56, 56)], _permuted(0, 2, 3, 1)),
        Case(
            "NHWC to NCHW u8, 3 channels", np.uint8, [(n // 16, 224, 224, 3)], _permuted(0, 3, 1, 2)
        ),
        Case("pad (4,4) f32", np.float32, [(n, 4096)], lambda lib, x: lib.pad(x, (4, 4))),
        Case("pad (1,2) bf16", half, [(2 * n, 4096)], lambda lib, x: lib.pad(x, (1, 2))),
        Case("slice 1:-2 bf16", half, [(2 * n, 4096)], lambda lib, x: lib.contiguous(x[:, 1:-2])),
        Case(
            "cat of 64 narrow bf16",
            half,
            [(4 * n, 17 + i % 31) for i in range(64)],
            lambda lib, *xs: lib.cat(xs, 1),
        ),
    ]


def _random(shape: tuple[int, ...], dtype: Any, seed: int) -> Any:
    data = random_bytes(math.prod(shape) * np.dtype(dtype).itemsize, seed)
    if dtype != np.uint8:
        data &= 0xBF  # no NaN, which a compiled peer may rewrite
    return data.view(dtype).reshape(shape)


def _measure(case: Case, settings: Settings) -> Row:
    arrays = [_random(shape, case.dtype, seed) for seed, shape in enumerate(case.shapes)]
    tensors = [rs.asarray(array) for array in arrays]
    ours = partial(case.run, RESTRIDE, *tensors)
    rs.empty_cache()
    first_call = seconds_of(ours)
    result = ours()
    check_equal(case.name, result, case.run(NUMPY, *arrays))
    moved = result.nbytes + sum(array.nbytes for array in arrays)
    del result

    contenders: dict[str, Work] = {"restride": ours}
    if torch is None:
        contenders["numpy"] = partial(case.run, NUMPY, *arrays)
    else:
        eager = partial(
            case.run, Library(lambda x: x.contiguous(), torch.nn.functional.pad, torch.cat)
        )
        inputs = [torch.from_dlpack(tensor) for tensor in tensors]
        contenders["torch"] = partial(eager, *inputs)
        if settings.compile:
            torch.compiler.reset()
            contenders["torch.compile"] = partial(torch.compile(eager, dynamic=False), *inputs)
    contenders |= PlainCopies(moved).contenders(moved)
    timings = race(contenders, 3 if settings.quick else 15)
    return Row(case.name, timings, moved_bytes=moved, notes={"first call ms": first_call * 1e3})


def run(settings: Settings) -> Iterator[Row]:
    for case in _cases(settings):
        yield _measure(case, settings)
