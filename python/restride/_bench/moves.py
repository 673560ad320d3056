"""Transposes, pads, slices, cats and RoPE, beside PyTorch eager and torch.compile."""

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
    """One spelling of the operations, for rs.Tensor, torch.Tensor or NumPy."""

    contiguous: Callable[[Any], Any]
    pad: Callable[[Any, tuple[int, int]], Any]
    cat: Callable[[Sequence[Any], int], Any]
    permute: Callable[[Any, tuple[int, ...]], Any] = lambda x, dims: x.permute(dims)
    expand: Callable[[Any, tuple[int, ...]], Any] = lambda x, shape: x.expand(shape)


RESTRIDE = Library(rs.contiguous, rs.pad, rs.cat)
TORCH = Library(lambda x: x.contiguous(), torch and torch.nn.functional.pad, torch and torch.cat)
NUMPY = Library(
    np.ascontiguousarray,
    lambda x, last: np.pad(x, ((0, 0), last)),
    np.concatenate,
    np.transpose,
    np.broadcast_to,
)


@dataclass(frozen=True)
class Case:
    name: str
    dtype: Any
    shapes: Sequence[tuple[int, ...]]
    run: Callable[..., Any]
    fused: bool = False


def _permuted(*dims: int) -> Callable[[Library, Any], Any]:
    return lambda lib, x: lib.contiguous(lib.permute(x, dims))


def _rope(lib: Library, x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    return x * cos + lib.cat((-x[..., half:], x[..., :half]), -1) * sin


def _qkv_rope(lib: Library, qkv: Any, cos: Any, sin: Any) -> Any:
    batch, tokens, _ = qkv.shape
    groups = lib.permute(qkv.reshape(batch, tokens, 8, 6, 128), (0, 2, 3, 1, 4))
    q, k, v = (
        lib.expand(x, (batch, 8, 4, tokens, 128)).reshape(batch, 32, tokens, 128)
        for x in (groups[:, :, :4], groups[:, :, 4:5], groups[:, :, 5:])
    )
    return _rope(lib, q, cos, sin), _rope(lib, k, cos, sin), lib.contiguous(v)


def cases(settings: Settings) -> list[Case]:
    n = 128 if settings.quick else 4096 * settings.scale
    half = ml_dtypes.bfloat16
    batch, tokens = (1, 32) if settings.quick else (settings.scale, 4096)
    tables = [(tokens, 128)] * 2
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
        Case("RoPE bf16", half, [(2 * batch, 32, tokens, 128), *tables], _rope, fused=True),
        Case(
            "QKV split and RoPE bf16", half, [(batch, tokens, 6144), *tables], _qkv_rope, fused=True
        ),
    ]


def random_input(case: Case, shape: tuple[int, ...], seed: int) -> Any:
    data = random_bytes(math.prod(shape) * np.dtype(case.dtype).itemsize, seed)
    if case.dtype != np.uint8:
        data &= 0xBF  # no NaN, which a compiled peer may rewrite
    if case.fused:
        data[1::2] |= 0x3C  # no subnormal products, which are slow on some processors
    return data.view(case.dtype).reshape(shape)


def check(case: Case, ours: Any, arrays: list[Any]) -> int:
    """Gives the bytes of the results."""
    theirs = case.run(NUMPY, *(x.astype(np.float32) if case.fused else x for x in arrays))
    pairs = list(zip(ours, theirs, strict=True)) if isinstance(ours, tuple) else [(ours, theirs)]
    for result, expected in pairs:
        check_equal(case.name, result, expected.astype(case.dtype, copy=False))
    return sum(result.nbytes for result, _ in pairs)


def _measure(case: Case, settings: Settings) -> Row:
    arrays = [random_input(case, shape, seed) for seed, shape in enumerate(case.shapes)]
    tensors = [rs.asarray(array) for array in arrays]
    function = partial(case.run, RESTRIDE)
    ours = partial(rs.fuse(function) if case.fused else function, *tensors)
    rs.empty_cache()
    first_call = seconds_of(ours)
    moved = check(case, ours(), arrays) + sum(array.nbytes for array in arrays)

    contenders: dict[str, Work] = {"restride": ours}
    if torch is None:
        contenders["numpy"] = partial(case.run, NUMPY, *arrays)
    else:
        eager = partial(case.run, TORCH)
        inputs = [torch.from_dlpack(tensor) for tensor in tensors]
        contenders["torch"] = partial(eager, *inputs)
        if settings.compile:
            torch.compiler.reset()
            contenders["torch.compile"] = partial(torch.compile(eager, dynamic=False), *inputs)
    contenders |= PlainCopies(moved).contenders(moved)
    timings = race(contenders, 3 if settings.quick else 15)
    return Row(case.name, timings, moved_bytes=moved, notes={"first call ms": first_call * 1e3})


def run(settings: Settings) -> Iterator[Row]:
    for case in cases(settings):
        yield _measure(case, settings)
