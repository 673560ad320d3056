"""The ATen ops that restride computes itself. PyTorch has already checked their arguments, and
says which dtype a result has."""

import math
from collections.abc import Callable
from typing import Any

import torch

from restride import _core as rs
from restride._internal import Traced
from restride.torch.compile._steps import Lowering, Value, mapped, name_of

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}  # by the op's name, with or without an overload's
REDUCTIONS = frozenset("sum mean amax amin var var_mean".split())
COMPARISONS = frozenset("eq ne lt le gt ge".split())
# They use only the shape and dtype of their first argument.
LIKE = frozenset(
    "copy fill zero full_like zeros_like ones_like empty_like new_full new_zeros new_ones "
    "new_empty new_empty_strided".split()
)
TAKE_COMPLEX = LIKE | frozenset(
    "add sub rsub mul div neg abs reciprocal eq ne where isnan logical_and logical_or logical_xor "
    "logical_not complex conj_physical _conj_physical clone _to_copy convert_element_type cat flip "
    "constant_pad_nd sum mean var var_mean full zeros ones empty empty_strided empty_permuted "
    "scalar_tensor reflection_pad replication_pad".split()
)


def rule_for(op: Any) -> Rule | None:
    name = op.overloadpacket.__name__
    if op.namespace != "aten" and name != "convert_element_type":
        return None
    return RULES.get(op.__name__) or RULES.get(name)


def _pointwise(function: Callable[..., Any]) -> Rule:
    """Its tensors are brought to the result's dtype first."""

    def rule(lowering: Lowering, results: list[Value], *args: Any, **kwargs: Any) -> Any:
        dtype = name_of(results[0].dtype)
        args, kwargs = mapped(
            lambda x: x._promoted(dtype) if type(x) is Traced else x, (args, kwargs)
        )
        return function(*args, **kwargs)

    return rule


def _plain(function: Callable[..., Any]) -> Rule:
    return lambda lowering, results, *args, **kwargs: function(*args, **kwargs)


def _scaled(x: Any, alpha: Any) -> Any:
    if alpha == 1:
        return x
    return x * bool(alpha) if type(x) is Traced and x.dtype == "bool" else x * alpha


def _divide(x: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return rs.floor_divide(x, other)
    if rounding_mode is None:
        return rs.div(x, other)
    if "int" in (x if type(x) is Traced else other).dtype:
        return rs.floor_divide(x - rs.fmod(x, other), other)
    return rs.div(x, other).trunc()


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else rs.maximum(x, min)
    return x if max is None else rs.minimum(x, max)


_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


def _tanh_gate(x: Any) -> Any:
    """(1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel."""
    return ((x * x * (_TANH_SCALE * _TANH_CUBIC) + _TANH_SCALE) * x).sigmoid()


def _gelu(x: Any, approximate: str = "none") -> Any:
    return x.gelu() if approximate == "none" else x * _tanh_gate(x)


def _gelu_backward(gradient: Any, x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return gradient * (x.ndtr() + x * (x * x * -0.5).exp() * (2 * math.pi) ** -0.5)
    gate = _tanh_gate(x)
    slope = x * x * (3 * _TANH_SCALE * _TANH_CUBIC) + _TANH_SCALE
    return gradient * (gate + x * gate * (1 - gate) * slope)


def _silu_backward(gradient: Any, x: Any) -> Any:
    gate = x.sigmoid()
    return gradient * gate * (1 + x * (1 - gate))


def _conjugate(x: Any) -> Any:
    return x._lazy_view(True) if "complex" in x.dtype else x


for _name in (
    "neg exp log sqrt rsqrt sin cos tan tanh sinh cosh asin acos atan asinh acosh atanh sigmoid "
    "erf expm1 log1p log2 log10 floor ceil trunc mul minimum maximum pow atan2 fmod remainder "
    "floor_divide bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift "
    "bitwise_right_shift sign reciprocal relu silu"
).split():
    RULES[_name] = _pointwise(getattr(rs, _name))
_SPELLED_OUT: dict[str, Callable[..., Any]] = {
    "add": lambda x, other, alpha=1: rs.add(x, _scaled(other, alpha)),
    "sub": lambda x, other, alpha=1: rs.sub(x, _scaled(other, alpha)),
    "rsub": lambda x, other, alpha=1: rs.sub(other, _scaled(x, alpha)),
    "div": _divide,
    "__lshift__": rs.bitwise_left_shift,
    "__rshift__": rs.bitwise_right_shift,
    "round.default": rs.round,
    "sgn": rs.sign,
    "clamp": _clamp,
    "clamp_min": rs.maximum,
    "clamp_max": rs.minimum,
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "silu_backward": _silu_backward,
    "conj_physical": _conjugate,
    "_conj_physical": _conjugate,
    "clone": lambda x, **_: x,
    "flip": lambda x, dims: x.flip(dims) if x.ndim else x,
    "constant_pad_nd": rs.pad,
}
RULES.update({name: _pointwise(function) for name, function in _SPELLED_OUT.items()})
for _name in "abs isnan isinf".split():
    RULES[_name] = _plain(getattr(rs, _name))
RULES["complex"] = _plain(rs.complex_of)
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    RULES[_name] = _plain(lambda *xs, op=_name: getattr(rs, op)(*(x._cast("bool") for x in xs)))


def rule(*names: str) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return add


def _comparison(name: str) -> Rule:
    def compare(lowering: Lowering, results: Any, *xs: Any, common: Any, rounds: bool) -> Any:
        def operand(x: Any) -> Any:
            if type(x) is not Traced:
                return x
            if rounds and common in (torch.float16, torch.bfloat16):
                return x._promoted("float32")._cast(name_of(common))
            return x._promoted(name_of(common))

        return getattr(rs, name)(*map(operand, xs))

    return compare


RULES.update({name: _comparison(name) for name in COMPARISONS})


@rule("where.self")
def _where(lowering: Lowering, results: list[Value], condition: Any, x: Any, other: Any) -> Any:
    dtype = name_of(results[0].dtype)
    return rs.where(condition._cast("bool"), x._promoted(dtype), other._promoted(dtype))


@rule("_to_copy", "convert_element_type")
def _cast(lowering: Lowering, results: list[Value], x: Any, *, rounds: bool) -> Any:
    return x._cast(name_of(results[0].dtype)) if rounds else x


def write(lowering: Lowering, results: list[Value], place: Any, value: Any) -> None:
    place.copy_(value)


@rule("copy", "fill.Tensor")
def _copy(lowering: Lowering, results: list[Value], _: None, source: Any, *__: Any) -> Any:
    shape = lowering.sizes.all(results[0].shape)
    while source.ndim > len(shape):
        source = source[0]
    return source._cast(name_of(results[0].dtype)).expand(shape)


def _filled(position: int) -> Rule:
    def fill(lowering: Lowering, results: list[Value], *args: Any, **_: Any) -> Any:
        number, dtype = args[position], results[0].dtype
        if dtype == torch.bool:
            number = bool(number)
        elif not (dtype.is_floating_point or dtype.is_complex):
            number = int(number) % 256 if dtype == torch.uint8 else int(number)
        return lowering.full(results[0], number)

    return fill


def _constant(number: int) -> Rule:
    return lambda lowering, results, *_, **__: lowering.full(results[0], number)


RULES.update(dict.fromkeys(("full", "full_like", "fill.Scalar"), _filled(1)))
RULES.update({"new_full": _filled(2), "scalar_tensor": _filled(0)})
RULES.update(dict.fromkeys(("ones", "ones_like", "new_ones"), _constant(1)))
for _name in (
    "zero zeros zeros_like new_zeros empty empty_like new_empty empty_strided new_empty_strided "
    "empty_permuted"
).split():
    RULES[_name] = _constant(0)


@rule("arange")
def _arange(lowering: Lowering, results: list[Value], *bounds: Any, **_: Any) -> Any:
    (result,) = results
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    numbers = lowering.like._arange(lowering.sizes.of(result.shape[0]))
    if not result.dtype.is_floating_point:
        start, step = int(start), int(step)
    elif isinstance(start, float) or isinstance(step, float):
        is_wide = result.dtype == torch.float64 or result.device.type == "cpu"
        numbers = numbers._cast("float64" if is_wide else "float32")
    return (numbers * step + start)._cast(name_of(result.dtype))


@rule("cat")
def _cat(lowering: Lowering, results: list[Value], tensors: list[Any], dim: int = 0) -> Any:
    dtype = name_of(results[0].dtype)
    parts = [x._cast(dtype) for x in tensors if x.shape != (0,)]
    return rs.cat(parts, dim) if parts else lowering.full(results[0], 0)


def _unpadded(gradient: Any, dim: int, before: int, after: int, reflects: bool) -> Any:
    """What a border got goes back to where it came from."""

    def along(x: Any, first: int, last: int) -> Any:
        return rs.pad(x, [0, 0] * (x.ndim - 1 - dim) + [first, last])

    gradient = along(gradient, max(-before, 0), max(-after, 0))
    before, after = max(before, 0), max(after, 0)
    size = gradient.shape[dim] - before - after
    first, total, last = gradient.split([before, size, after], dim)
    if before:
        part = first.flip(dim) if reflects else first.sum(dim, keepdim=True)
        total = total + along(part, int(reflects), size - part.shape[dim] - reflects)
    if after:
        part = last.flip(dim) if reflects else last.sum(dim, keepdim=True)
        total = total + along(part, size - part.shape[dim] - reflects, int(reflects))
    return total


def _add_pad(kind: str, mode: str) -> None:
    def backward(gradient: Any, x: Any, amounts: list[int]) -> Any:
        for i in range(0, len(amounts), 2):
            dim = gradient.ndim - 1 - i // 2
            gradient = _unpadded(gradient, dim, amounts[i], amounts[i + 1], mode == "reflect")
        return gradient

    for rank in (1, 2, 3):
        RULES[f"{kind}_pad{rank}d"] = _plain(lambda x, amounts: rs.pad(x, amounts, mode=mode))
        RULES[f"{kind}_pad{rank}d_backward"] = _plain(backward)


_add_pad("reflection", "reflect")
_add_pad("replication", "replicate")


def _reduction(reduce: Callable[..., Any]) -> Rule:
    def apply(
        lowering: Lowering,
        results: list[Value],
        x: Any,
        dim: Any = None,
        keepdim: Any = False,
        **_: Any,
    ) -> Any:
        return reduce(x._cast(name_of(results[0].dtype)), dim, keepdim)

    return apply


RULES.update({name: _reduction(getattr(rs, name)) for name in ("sum", "mean", "amax", "amin")})


@rule("var.correction", "var_mean.correction")
def _variance(
    lowering: Lowering,
    results: list[Value],
    x: Any,
    dim: Any = None,
    correction: Any = None,
    keepdim: bool = False,
) -> Any:
    variance = rs.var(x, dim, keepdim=keepdim, correction=1 if correction is None else correction)
    return [variance, rs.mean(x, dim, keepdim)][: len(results)]
