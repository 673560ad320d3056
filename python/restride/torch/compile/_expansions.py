"""The ATen ops that are recorded as several others."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten

# PyTorch's own decompositions serve these, and every op that it tags as pointwise.
_DECOMPOSED = frozenset(
    "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data "
    "native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward "
    "native_group_norm native_group_norm_backward linalg_vector_norm logsumexp std std_mean "
    "pixel_shuffle pixel_unshuffle channel_shuffle stack repeat rot90 triu tril masked_fill "
    "glu glu_backward elu elu_backward celu hardtanh hardtanh_backward leaky_relu "
    "leaky_relu_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward softplus "
    "softplus_backward mish mish_backward threshold threshold_backward log_sigmoid_forward "
    "log_sigmoid_backward sigmoid_backward tanh_backward hardshrink softshrink _prelu_kernel "
    "_prelu_kernel_backward native_dropout_backward mse_loss mse_loss_backward eye".split()
)
# Their decompositions lose accuracy, or reach ops that only look alike.
_LEFT = frozenset("erfc logit sinc round ldexp frexp nextafter copysign signbit".split())


def _scattered(view: Callable[..., Any]) -> Callable[..., Any]:
    def scatter(x: Any, part: Any, *args: Any, **kwargs: Any) -> Any:
        whole = x.clone()
        view(whole, *args, **kwargs).copy_(part)
        return whole

    return scatter


def _spread(view: Callable[..., Any]) -> Callable[..., Any]:
    return lambda part, shape, *args: _scattered(view)(part.new_zeros(shape), part, *args)


def _roll(x: Any, shifts: list[int], dims: Any = ()) -> Any:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        kept = size - shift % size if size else 0
        x = torch.cat([x.narrow(dim, kept, size - kept), x.narrow(dim, 0, kept)], dim)
    return x


def _places(x: Any, dim: int) -> Any:
    return torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))


def _extreme(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def with_index(x: Any, dim: int, keepdim: bool = False) -> Any:
        if x.ndim == 0:
            return x, x.new_zeros((), dtype=torch.int64)
        best, size = reduce(x, dim, keepdim=True), x.shape[dim]
        first = torch.where((x == best) | (x != x), _places(x, dim), size).amin(
            dim, keepdim=keepdim
        )
        return best if keepdim else best.squeeze(dim), first

    return with_index


def picks_one_of_each_row(op: Any, args: Any) -> bool:
    """As the backward of `max(dim)` does. In other scatters an index could be wrong."""
    if op is not aten.scatter.src:
        return False
    x, dim, index, source = args
    return x.ndim == 0 or bool(
        index.shape == source.shape == (*x.shape[:dim], 1, *x.shape[dim:][1:])
    )


def scatter_one(x: Any, dim: int, index: Any, source: Any) -> Any:
    return torch.where(_places(x, dim) == index, source, x) if x.ndim else source.clone()


def _position(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def index(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return _extreme(reduce)(x.reshape(-1), 0)[1].view([1] * (x.ndim * keepdim))
        return _extreme(reduce)(x, dim, keepdim)[1]

    return index


def _safe_softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    """A row that is all masked gives zeros. Its maximum says so, without another reduction."""
    dtype = dtype or x.dtype
    x = x.to(dtype).to(torch.promote_types(dtype, torch.float32))
    if x.numel() == 0:
        return x.to(dtype)
    most = x.amax(dim, keepdim=True)
    is_masked = most == -math.inf
    powers = (x - torch.where(is_masked, 0, most)).exp()
    return (powers / torch.where(is_masked, 1, powers.sum(dim, keepdim=True))).to(dtype)


def _count(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return (x != 0).clone() if dim == [] else (x != 0).sum(dim, keepdim=keepdim)


_OWN: dict[str, Callable[..., Any]] = {
    "slice_scatter": _scattered(aten.slice),
    "select_scatter": _scattered(aten.select),
    "diagonal_scatter": _scattered(aten.diagonal),
    "slice_backward": _spread(aten.slice),
    "select_backward": _spread(aten.select),
    "diagonal_backward": _spread(aten.diagonal),
    "roll": _roll,
    "_safe_softmax": _safe_softmax,
    "max.default": torch.amax,
    "min.default": torch.amin,
    "max.dim": _extreme(torch.amax),
    "min.dim": _extreme(torch.amin),
    "any": lambda *args: _count(*args) != 0,
    "all": lambda x, *args: _count(x == 0, *args) == 0,
    "exp2": lambda x: 2.0**x,
    "argmax": _position(torch.amax),
    "argmin": _position(torch.amin),
    "aminmax": lambda x, dim=None, keepdim=False: tuple(
        reduce(x, () if dim is None else dim, keepdim) for reduce in (torch.amin, torch.amax)
    ),
    "polar": lambda size, angle: torch.complex(size * angle.cos(), size * angle.sin()),
    "fmax": lambda x, other: torch.where((x >= other) | (other != other), x, other),
    "fmin": lambda x, other: torch.where((x <= other) | (other != other), x, other),
}


@functools.cache
def expansion_of(op: Any) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    name = op.overloadpacket.__name__
    if own := _OWN.get(op.__name__) or _OWN.get(name):
        return own
    if torch.Tag.view_copy in op.tags and name != "as_strided_copy":
        return getattr(aten, name.removesuffix("_copy"), None)  # the recorder copies all results
    is_wanted = name in _DECOMPOSED or (torch.Tag.pointwise in op.tags and name not in _LEFT)
    if is_wanted and op in decomposition_table:
        return decomposition_table[op]  # type: ignore[no-any-return]
    # Inference mode leaves these whole, where autograd would have taken them apart.
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return op.decompose  # type: ignore[no-any-return]
    return None
