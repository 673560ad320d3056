"""What stands for a NumPy array in a fused function. Its ops have NumPy's meaning."""

import importlib
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

from restride import _core
from restride._fuse.spellings import REFUSED, refuse, refuse_values
from restride._internal import Traced


def _numpy() -> Any:
    return sys.modules["numpy"]


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, item) for item in value)
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def unwrapped(value: Any) -> Any:
    return _mapped(lambda x: x.traced if type(x) is TracedArray else x, value)


def wrapped(value: Any) -> Any:
    return _mapped(lambda x: TracedArray(x) if type(x) is Traced else x, value)


def in_own_terms(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """One of restride's functions, which means the same on every library's arrays."""
    result = function(*unwrapped(args), **unwrapped(kwargs))
    same = [x for x in (*args, *kwargs.values()) if type(x) is TracedArray and x.traced is result]
    return same[0] if same else wrapped(result)


def _sample(value: Any) -> Any:
    """Ones with the same dtype and order of strides, and at most two along each dimension. NumPy
    runs an op on these to say which dtype and order its result has, or to refuse it."""
    numpy = _numpy()
    if type(value) is not TracedArray:
        value = value if isinstance(value, int | float | complex) else numpy.asarray(value)
        return value[(slice(2),) * value.ndim] if getattr(value, "ndim", 0) else value
    shape = [min(size, 2) for size in value.shape]
    strides = value.traced.strides
    order = sorted(range(value.ndim), key=lambda d: -abs(strides[d]))
    ones = numpy.ones([shape[d] if strides[d] else 1 for d in order], value.dtype)
    return numpy.broadcast_to(ones.transpose(numpy.argsort(order)), shape)


def _operand(value: Any, dtype: Any, like: "TracedArray") -> Any:
    """As a traced value of that dtype."""
    if type(value) is TracedArray:
        return value.traced._promoted(dtype.name)
    array = _numpy().asarray(value).astype(dtype, copy=False)
    if array.ndim == 0:
        return like.traced._full((), array.item(), dtype.name)
    return _core.stack([array, like.traced._full(array.shape, 0, dtype.name)])[0]


def _ordered_as(result: Any, sample: Any, may_be_scalar: bool = True) -> "TracedArray":
    sample = _numpy().asarray(sample)
    strides, stride = [0] * result.ndim, 1
    for d in sorted(range(result.ndim), key=lambda d: (abs(sample.strides[d]), -d)):
        strides[d] = stride
        stride *= max(result.shape[d], 1)
    value = result._promoted(sample.dtype.name)._assume_strides(strides)
    return TracedArray(value, is_scalar=may_be_scalar and result.ndim == 0)


def _sign(x: Any) -> Any:
    return _core.where(_core.isnan(x), x, _core.sign(x))


_SAME_NAME = (
    "add exp log sqrt sin cos tan tanh sinh cosh expm1 log1p log2 log10 floor ceil trunc minimum "
    "maximum fmod remainder floor_divide bitwise_and bitwise_or bitwise_xor logical_and logical_or "
    "logical_xor logical_not isnan isinf"
)
_OTHER_NAME = (
    "subtract:sub multiply:mul divide:div true_divide:div negative:neg absolute:abs fabs:abs "
    "power:pow equal:eq not_equal:ne less:lt less_equal:le greater:gt greater_equal:ge rint:round "
    "arcsin:asin arccos:acos arctan:atan arctan2:atan2 arcsinh:asinh arccosh:acosh arctanh:atanh "
    "invert:bitwise_not left_shift:bitwise_left_shift right_shift:bitwise_right_shift"
)
_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: getattr(_core, name) for name in _SAME_NAME.split()},
    **{pair.split(":")[0]: getattr(_core, pair.split(":")[1]) for pair in _OTHER_NAME.split()},
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "sign": _sign,
    "reciprocal": lambda x: 1 / x if "int" not in x.dtype else refuse("reciprocal of integers"),
    "isfinite": lambda x: x - x == 0 if x.dtype != "bool" else x == x,
}


def _first_traced(values: Any) -> "TracedArray":
    return next(x for x in values if type(x) is TracedArray)


def _apply_ufunc(ufunc: Any, inputs: Any, out: Any) -> Any:
    numpy = _numpy()
    if ufunc.__name__ not in _UFUNCS:
        refuse(f"numpy.{ufunc.__name__}")
    if out is not None and type(out) is not TracedArray:
        raise ValueError(
            f"{ufunc.__name__}: a traced value cannot be written to an array that is not an input "
            "of its function"
        )
    samples = [_sample(x) for x in inputs]
    with numpy.errstate(all="ignore"):
        sample = ufunc(*samples)
    kinds = [
        getattr(x, "dtype", numpy.dtype(bool) if type(x) is bool else type(x)) for x in samples
    ]
    *dtypes, _ = ufunc.resolve_dtypes((*kinds, None))
    if len(set(dtypes)) > 1:
        refuse(f"numpy.{ufunc.__name__} of {' and '.join(map(str, dtypes))}")
    for value in inputs:
        if type(value) is int and dtypes[0].kind in "iu":
            dtypes[0].type(value)  # a comparison would take what this dtype cannot hold
    like = _first_traced([*inputs, out])
    operands = [_operand(x, dtypes[0], like) for x in inputs]
    result = _ordered_as(_UFUNCS[ufunc.__name__](*operands), sample)
    if out is None:
        return result
    if not numpy.can_cast(sample.dtype, out.dtype, "same_kind"):
        raise TypeError(f"{ufunc.__name__}: cannot cast {sample.dtype} to out's {out.dtype}")
    out.traced.copy_(result.traced)
    return out


def _axes(axis: Any, ndim: int) -> list[int]:
    axes = range(ndim) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    return [range(ndim)[d] for d in axes]


def _reduction(name: str, reduce: Callable[..., Any]) -> Callable[..., Any]:
    def method(x: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
        if options.keys() - {"dtype", "ddof"}:
            refuse(f"numpy.{name} with {', '.join(options)}")
        typed = {key: value for key, value in options.items() if key == "dtype"}
        sample = getattr(_sample(x), name)(axis, keepdims=keepdims, **typed)
        wide = x.dtype if x.dtype.kind == "c" else sample.dtype
        value = x.traced._cast(wide.name).unsqueeze(-1)  # so that there is an axis to reduce
        axes = [*_axes(axis, x.ndim), x.ndim]
        extra = {"correction": options.get("ddof", 0)} if name in ("var", "std") else {}
        result = reduce(value, axes, keepdim=keepdims, **extra)
        return _ordered_as(result[..., 0] if keepdims else result, sample)

    return method


def _joined(name: str, join: Callable[..., Any]) -> Callable[..., Any]:
    def function(arrays: Any, axis: Any = 0) -> Any:
        numpy, like = _numpy(), _first_traced(arrays)
        if axis is None:
            arrays, axis = [numpy.ravel(x) for x in arrays], 0
        sample = getattr(numpy, name)([_sample(x) for x in arrays], axis)
        return _ordered_as(join([_operand(x, sample.dtype, like) for x in arrays], axis), sample)

    return function


def _where(condition: Any, x: Any, y: Any) -> Any:
    numpy, like = _numpy(), _first_traced((condition, x, y))
    sample = numpy.where(*map(_sample, (condition, x, y)))
    picked = _core.where(
        _operand(condition, numpy.dtype(bool), like),
        *(_operand(value, sample.dtype, like) for value in (x, y)),
    )
    return _ordered_as(picked, sample, may_be_scalar=False)


def _pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    numpy = _numpy()
    modes = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}
    if mode not in modes or numpy.ndim(constant_values):
        refuse(f"numpy.pad with mode {mode!r}" if mode not in modes else "several constant_values")
    pairs = numpy.broadcast_to(pad_width, (array.ndim, 2))
    if (pairs < 0).any():
        raise ValueError("pad: index can't contain negative values")
    sample = numpy.pad(_sample(array), 0)
    value = numpy.asarray(constant_values).astype(array.dtype).item()
    padded = _core.pad(array.traced, pairs[::-1].ravel().tolist(), value, mode=modes[mode])
    return _ordered_as(padded, sample, may_be_scalar=False)


def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return TracedArray(a.traced.roll(int(_numpy().sum(shift))))
    shifts, axes = (x.ravel().tolist() for x in _numpy().broadcast_arrays(shift, axis))
    return _ordered_as(a.traced.roll(shifts, axes), _numpy().empty_like(_sample(a)))


def _tile(a: Any, reps: Any) -> Any:
    reps = list(reps) if isinstance(reps, tuple | list) else [reps]
    return TracedArray(a.traced.repeat([1] * (a.ndim - len(reps)) + reps))


def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    pieces = _numpy().split(_numpy().arange(ary.shape[axis]), indices_or_sections)
    before = (slice(None),) * range(ary.ndim)[axis]
    return [ary[(*before, slice(p[0], p[-1] + 1) if len(p) else slice(0))] for p in pieces]


def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    # The sizes of this array are the numbers of its dimensions.
    return a.transpose(_numpy().moveaxis(_numpy().empty(range(a.ndim)), source, destination).shape)


def _expand_dims(a: Any, axis: Any) -> Any:
    return a.reshape(_numpy().expand_dims(_numpy().broadcast_to(0, a.shape), axis).shape)


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    sample = _numpy().empty_like(_sample(a), dtype)
    filled = _operand(fill_value, sample.dtype, a).expand(a.shape)
    return _ordered_as(filled, sample, may_be_scalar=False)


def _clip(a: Any, min: Any = None, max: Any = None) -> Any:
    low = +a if min is None else _numpy().maximum(a, min)
    return low if max is None else _numpy().minimum(low, max)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "concatenate": _joined("concatenate", _core.cat),
    "stack": _joined("stack", _core.stack),
    "where": _where,
    "pad": _pad,
    "roll": _roll,
    "tile": _tile,
    "split": _split,
    "moveaxis": _moveaxis,
    "expand_dims": _expand_dims,
    "clip": _clip,
    "full_like": _full_like,
    "zeros_like": lambda a, dtype=None: _full_like(a, 0, dtype),
    "ones_like": lambda a, dtype=None: _full_like(a, 1, dtype),
    "empty_like": lambda a, dtype=None: _full_like(a, 0, dtype),
    "flip": lambda m, axis=None: TracedArray(m.traced.flip(_axes(axis, m.ndim))),
    "broadcast_to": lambda array, shape: TracedArray(array.traced.expand(shape)),
    "copy": lambda a: a.astype(a.dtype),
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "amax": lambda a, *args, **kwargs: a.max(*args, **kwargs),
    "amin": lambda a, *args, **kwargs: a.min(*args, **kwargs),
    "transpose": lambda a, axes=None: a.transpose(axes),
    "reshape": lambda a, shape: a.reshape(shape),
}
_ALSO_METHODS = "squeeze swapaxes ravel repeat astype sum mean max min var std any all".split()


def _checked(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        # Only a mismatch with our own signature has no frame of its own.
        if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
            raise
        refuse(f"numpy.{name} with {', '.join(kwargs) or 'those arguments'}")


class TracedArray:
    _stands_for_an_array = True  # the binding looks for this
    __dlpack__ = refuse_values("__dlpack__")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, traced: Any, is_scalar: bool = False) -> None:
        self.traced = traced
        self.is_scalar = is_scalar  # NumPy gives a number in place of most arrays without axes

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.dtype.type if self.is_scalar else _numpy().ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.traced.shape  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        name = self.traced.dtype
        return _numpy().dtype(getattr(importlib.import_module("ml_dtypes"), name, name))

    @property
    def T(self) -> "TracedArray":
        return self.transpose()

    def __len__(self) -> int:
        return len(self.traced)

    def __getitem__(self, key: Any) -> "TracedArray":
        items = key if isinstance(key, tuple) else (key,)
        result = self.traced[unwrapped(key)]
        if result.ndim == 0 and not any(item is ... for item in items):
            return TracedArray(result.clone(), is_scalar=True)
        return TracedArray(result)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.is_scalar:
            raise TypeError(f"'{self.dtype}' object does not support item assignment")
        if isinstance(value, int | float | complex):
            value = self.dtype.type(value)
        part = value.traced if type(value) is TracedArray else _operand(value, self.dtype, self)
        self.traced[unwrapped(key)] = part

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs.keys() - {"out"}:
            refuse(f"numpy.{ufunc.__name__} with {', '.join(kwargs) or method}")
        return _apply_ufunc(ufunc, inputs, kwargs.get("out", [None])[0])

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = func.__name__
        if func.__module__ != "numpy" or name not in (*_FUNCTIONS, *_ALSO_METHODS):
            refuse(f"numpy.{name}")
        return _checked(name, _FUNCTIONS.get(name) or getattr(TracedArray, name), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """restride's own methods, where NumPy has none of that name."""
        if name.startswith("_") or hasattr(_numpy().ndarray, name):
            refuse(f"numpy's {name}")
        member = getattr(self.traced, name)
        if not callable(member):
            return wrapped(member)
        own = getattr(Traced, name)
        return lambda *args, **kwargs: in_own_terms(own, self, *args, **kwargs)

    def transpose(self, *axes: Any) -> "TracedArray":
        is_reversed = not axes or axes[0] is None
        return TracedArray(self.traced.T if is_reversed else self.traced.permute(*axes))

    def swapaxes(self, axis1: int, axis2: int) -> "TracedArray":
        return TracedArray(self.traced.transpose(axis1, axis2))

    def reshape(self, *shape: Any, order: str = "C") -> "TracedArray":
        if order != "C":
            refuse(f"reshape with order {order!r}")
        return TracedArray(self.traced.reshape(*shape))

    def ravel(self) -> "TracedArray":
        return TracedArray(self.traced.contiguous().reshape(-1))

    def flatten(self) -> "TracedArray":
        return TracedArray(self.traced.clone().reshape(-1))

    def squeeze(self, axis: Any = None) -> "TracedArray":
        return self.reshape(_numpy().broadcast_to(0, self.shape).squeeze(axis).shape)

    def repeat(self, repeats: Any, axis: int | None = None) -> "TracedArray":
        if _numpy().ndim(repeats):
            refuse("repeat with a count for each element")
        x = self.traced.reshape(-1) if axis is None else self.traced
        return TracedArray(x.repeat_interleave(operator.index(repeats), axis or 0))

    def copy(self) -> "TracedArray":
        return TracedArray(self.traced.clone(), self.is_scalar)

    def astype(self, dtype: Any, *, copy: bool = True) -> "TracedArray":
        sample = _numpy().empty_like(_sample(self), dtype)
        if not copy and sample.dtype == self.dtype:
            return self
        return _ordered_as(self.traced._cast(sample.dtype.name), sample, self.is_scalar)

    def fill(self, value: Any) -> None:
        self[...] = value

    clip = _clip
    sum = _reduction("sum", _core.sum)
    mean = _reduction("mean", _core.mean)
    max = _reduction("max", _core.amax)
    min = _reduction("min", _core.amin)
    any = _reduction("any", _core.amax)
    all = _reduction("all", _core.amin)
    var = _reduction("var", _core.var)
    std = _reduction("std", lambda *args, **kwargs: _core.var(*args, **kwargs).sqrt())


def _add_operators(name: str, ufunc_name: str) -> None:
    def apply(inputs: Any, out: Any = None) -> Any:
        return _apply_ufunc(getattr(_numpy(), ufunc_name), inputs, out)

    setattr(TracedArray, f"__{name}__", lambda *inputs: apply(inputs))
    if name not in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
        setattr(TracedArray, f"__r{name}__", lambda x, y: apply((y, x)))
        setattr(TracedArray, f"__i{name}__", lambda x, y: apply((x, y), None if x.is_scalar else x))


for _pair in (
    "add:add sub:subtract mul:multiply truediv:true_divide floordiv:floor_divide mod:remainder "
    "pow:power and:bitwise_and or:bitwise_or xor:bitwise_xor lshift:left_shift rshift:right_shift "
    "neg:negative pos:positive abs:absolute invert:invert eq:equal ne:not_equal lt:less "
    "le:less_equal gt:greater ge:greater_equal"
).split():
    _add_operators(*_pair.split(":"))
for _name, _member in REFUSED.items():
    setattr(TracedArray, _name, _member)
