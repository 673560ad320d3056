"""restride's functions as the PyTorch ops that they equal, for tracers and for autograd."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from restride import _core
from restride._recording import FOLLOWED, torch_modes


def _tensor(x: Any) -> Any:
    is_array = not isinstance(x, torch.Tensor) and hasattr(x, "__dlpack__")
    return torch.from_dlpack(x) if is_array else x


def _dtype(name: Any) -> Any:
    if name is None or isinstance(name, torch.dtype):
        return name
    return getattr(torch, _core.empty(0, name).dtype)


def _given(result: Any, out: Any) -> Any:
    if out is None:
        return result.contiguous()
    if out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; the result has {tuple(result.shape)}")
    return out.copy_(result)


def _dims(dim: Any) -> Any:
    return dim if dim is None or isinstance(dim, tuple | list) else [dim]


def copy(dst: Any, src: Any, non_blocking: bool = False) -> Any:
    return _tensor(dst).copy_(_tensor(src), non_blocking)


def contiguous(x: Any, dtype: Any = None, out: Any = None) -> Any:
    return _given(
        x.to(_dtype(dtype) or x.dtype, memory_format=torch.contiguous_format, copy=True), out
    )


def pad(x: Any, pad: Any, value: Any = 0, out: Any = None, mode: str = "constant") -> Any:
    if mode == "constant":
        # PyTorch's would refuse to crop into the other border.
        grown = F.pad(x, [max(amount, 0) for amount in pad], value=value or 0)
        return _given(F.pad(grown, [min(amount, 0) for amount in pad]), out)
    # PyTorch's takes only a few ranks, so each dimension is padded as the rows of a matrix.
    x = x.clone()
    for i in range(0, len(pad), 2):
        rows = x.transpose(-1 - i // 2, -1)
        padded = F.pad(rows.reshape(1, -1, rows.shape[-1]), (pad[i], pad[i + 1]), mode)
        x = padded.view(*rows.shape[:-1], -1).transpose(-1 - i // 2, -1)
    return _given(x, out)


def cat(xs: Any, dim: int = 0, out: Any = None) -> Any:
    return _given(torch.cat([_tensor(x) for x in xs], dim), out)


def stack(xs: Any, dim: int = 0, out: Any = None) -> Any:
    return _given(torch.stack([_tensor(x) for x in xs], dim), out)


def var(x: Any, dim: Any = None, keepdim: bool = False, correction: float = 1) -> Any:
    return torch.var(x, _dims(dim), keepdim=keepdim, correction=correction).contiguous()


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def function(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
        return reduce(x, _dims(dim) or (), keepdim).contiguous()

    return function


def _unary(op: Callable[..., Any], needs_floats: bool) -> Callable[..., Any]:
    def function(x: Any, out: Any = None) -> Any:
        is_exact = not (x.is_floating_point() or x.is_complex())
        return _given(op(x.float() if needs_floats and is_exact else x), out)

    return function


def _binary(op: Callable[..., Any], takes_number: bool) -> Callable[..., Any]:
    def function(x: Any, other: Any, out: Any = None) -> Any:
        x, other = _tensor(x), _tensor(other)
        if not isinstance(x, torch.Tensor):
            x = other.new_full((), x, dtype=_number_dtype(other, x, takes_number))
        elif not isinstance(other, torch.Tensor) and not takes_number:
            other = x.new_full((), other, dtype=_number_dtype(x, other, takes_number))
        return _given(op(x, other), out)

    return function


def _number_dtype(tensor: Any, number: Any, is_arithmetic: bool) -> Any:
    """Beside narrow floats, arithmetic keeps a number at float32's precision."""
    dtype = torch.result_type(tensor, number)
    is_narrow = dtype.is_floating_point and dtype.itemsize < 4
    return torch.float32 if is_arithmetic and is_narrow and tensor.ndim else dtype


def where(condition: Any, x: Any, other: Any, out: Any = None) -> Any:
    return _given(torch.where(_tensor(condition), _tensor(x), _tensor(other)), out)


def _imag(x: Any) -> Any:
    return x.imag.clone() if x.is_complex() else torch.zeros_like(x)


_ELSEWHERE = {"gelu": F.gelu, "silu": F.silu, "ndtr": torch.special.ndtr, "imag": _imag}
SPELLED: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (copy, contiguous, pad, cat, stack, var, where)},
    **{name: _reduction(getattr(torch, name)) for name in ("sum", "mean", "amax", "amin")},
    **{name: _unary(op, name != "imag") for name, op in _ELSEWHERE.items()},
    **{
        name: _unary(getattr(torch, name), False)
        for name in "neg abs exp log sqrt rsqrt sin cos tanh sigmoid erf expm1 log1p log2 log10 "
        "tan asin acos atan sinh cosh asinh acosh atanh floor ceil trunc round bitwise_not "
        "logical_not isnan isinf sign reciprocal relu".split()
    },
    **{
        name: _binary(getattr(torch, name), True)
        for name in "add sub mul div pow fmod remainder floor_divide bitwise_and bitwise_or "
        "bitwise_xor bitwise_left_shift bitwise_right_shift".split()
    },
    **{
        name: _binary(getattr(torch, name), False)
        for name in "eq ne lt le gt ge minimum maximum atan2 logical_and logical_or "
        "logical_xor".split()
    },
    "complex_of": _binary(torch.complex, False),
    "roll": lambda x, shifts, dims=None: x.roll(shifts, _dims(dims) or ()).contiguous(),
    "repeat": lambda x, *counts: x.repeat(*counts),
    "pixel_shuffle": lambda x, factor: F.pixel_shuffle(x, factor).contiguous(),
    "view_as_real": lambda x: torch.view_as_real(x),
    "view_as_complex": lambda x: torch.view_as_complex(x),
}


class _Move(torch.autograd.Function):  # type: ignore[misc]
    """restride moves the data. `undo` gives the inputs' gradients, by differentiable ops."""

    @staticmethod
    def forward(ctx: Any, move: Any, undo: Any, *xs: Any) -> Any:
        ctx.undo, ctx.is_complex = undo, [x.is_complex() for x in xs]
        return move(*xs)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        parts = zip(ctx.undo(gradient), ctx.is_complex, strict=True)
        return None, None, *[x.real if x.is_complex() and not keeps else x for x, keeps in parts]


def _pad_moved(x: Any, amounts: Any, value: Any, out: None, mode: str) -> Any:
    if mode != "constant":
        return pad(x, amounts, value, out, mode)
    cropping = [-amount for amount in amounts]
    return _Move.apply(
        lambda x: _core.pad(x, amounts, value), lambda gradient: [_core.pad(gradient, cropping)], x
    )


def _cat_moved(xs: Any, dim: int, out: None) -> Any:
    shapes = [x.shape for x in xs]

    def undo(gradient: Any) -> Any:
        parts = gradient.split([0 if shape == (0,) else shape[dim] for shape in shapes], dim)
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    return _Move.apply(lambda *xs: _core.cat(xs, dim), undo, *map(_tensor, xs))


_MOVED: dict[str, Callable[..., Any]] = {
    "pad": _pad_moved,
    "cat": _cat_moved,
    "stack": lambda xs, dim, out: _Move.apply(
        lambda *xs: _core.stack(xs, dim), lambda gradient: gradient.unbind(dim), *map(_tensor, xs)
    ),
    "contiguous": lambda x, dtype, out: _Move.apply(
        lambda x: _core.contiguous(x, dtype), lambda gradient: [gradient], x
    ),
}


def call(name: str, *args: Any) -> Any:
    is_new = name in _MOVED and args[3 if name == "pad" else 2] is None
    if is_new and torch_modes(torch) is not FOLLOWED:
        return _MOVED[name](*args)
    return SPELLED[name](*args)
