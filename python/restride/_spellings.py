"""PyTorch's and NumPy's names for the ops on traced values, and the refusal of all others."""

import contextlib
import contextvars
import importlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from restride import _core
from restride._internal import Traced

_library = contextvars.ContextVar("library", default="restride")
_own_dtype, _own_device = vars(Traced)["dtype"].fget, vars(Traced)["device"].fget


@contextlib.contextmanager
def spelled_for(tensor: Any) -> Iterator[None]:
    """Traced values give their dtype and device as that tensor's library would."""
    token = _library.set(type(tensor).__mro__[-2].__module__.partition(".")[0])
    try:
        yield
    finally:
        _library.reset(token)


def has_traced(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return any(map(has_traced, value)) if isinstance(value, tuple | list) else type(value) is Traced


def write(out: Any, result: Any) -> Any:
    if isinstance(result, tuple | list):
        return [write(*pair) for pair in zip(out, result, strict=True)]
    return _core.copy(out, result)


class _Unsupported(ValueError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


def _refuse(name: str) -> NoReturn:
    raise _Unsupported(
        f"fuse: {name} is not supported; a fused function has views, pad, cat, casts, "
        "pointwise math and short sums"
    )


def _refuse_values(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            f"fuse: {what} is data-dependent, and a traced tensor has no values yet; "
            "use where() in place of a branch"
        )

    return refuse


def _dtype(x: Any) -> Any:
    name = _own_dtype(x)
    if _library.get() == "torch":
        return getattr(sys.modules["torch"], name)
    if _library.get() == "numpy":
        return sys.modules["numpy"].dtype(getattr(importlib.import_module("ml_dtypes"), name, name))
    return name


def _device(x: Any) -> Any:
    return (
        sys.modules["torch"].device(_own_device(x)) if _library.get() == "torch" else _own_device(x)
    )


def _to(x: Any, *targets: Any, dtype: Any = None, device: Any = None, copy: bool = False) -> Any:
    for target in (*targets, dtype, device):
        if hasattr(target, "shape") and hasattr(target, "device"):
            target = target.dtype
        if str(target).partition(":")[0] in ("cpu", "sim", "cuda", "xpu"):
            if not _own_device(x).startswith(str(target)):
                _refuse(f"a move to {target}")
        elif target is not None:
            x = x._cast(target)
    return x.clone() if copy else x


def _flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    first, last = (range(max(x.ndim, 1))[dim] for dim in (start_dim, end_dim))
    return x.reshape(*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])


def _unflatten(x: Any, dim: int, sizes: Any) -> Any:
    dim = range(x.ndim)[dim]
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def _squeeze(x: Any, dim: int | None = None) -> Any:
    dims = range(x.ndim) if dim is None else [range(x.ndim)[dim]]
    return x.reshape([n for d, n in enumerate(x.shape) if n != 1 or d not in dims])


def _narrow(x: Any, dim: int, start: int, length: int) -> Any:
    start += x.shape[dim] if start < 0 else 0
    return x.split([start, length, x.shape[dim] - start - length], dim)[1]


def _repeat_interleave(x: Any, repeats: int, dim: int) -> Any:
    dim = range(x.ndim)[dim]
    copies = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :])
    return _flatten(copies, dim, dim + 1).clone()


def _pad(x: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    return _core.pad(x, pad, value) if mode == "constant" else _refuse(f"pad with mode {mode!r}")


def _of_two(op: Any, name: str) -> Callable[..., Any]:
    def apply(x: Any, other: Any = None, **options: Any) -> Any:
        is_tensor = type(other) is Traced or hasattr(other, "__dlpack__")
        return op(x, other) if is_tensor and not options else _refuse(f"{name} as a reduction")

    return apply


def _of_masks(op: Any, name: str) -> Callable[..., Any]:
    def apply(*masks: Any) -> Any:
        result = op(*masks)
        is_mask = all(type(x) is not Traced or _own_dtype(x) == "bool" for x in (*masks, result))
        return result if is_mask else _refuse(f"{name} of anything but bools")

    return apply


def _scaled(op: Any) -> Callable[..., Any]:
    return lambda x, other, alpha=1, **out: op(x, other if alpha == 1 else other * alpha, **out)


def _named_dims(method: Any) -> Callable[..., Any]:
    return lambda x, *args, dims=None: method(x, *args) if dims is None else method(x, dims)


_CASTS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "int": "int32",
    "long": "int64",
    "bool": "bool",
}
_METHODS: dict[str, Any] = {
    **{name: lambda x, dtype=dtype: x._cast(dtype) for name, dtype in _CASTS.items()},
    **{name: _scaled(vars(Traced)[name]) for name in ("add", "sub", "add_", "sub_")},
    **{name: _named_dims(vars(Traced)[name]) for name in ("flip", "permute")},
    "dtype": property(_dtype),
    "device": property(_device),
    "to": _to,
    "astype": _to,
    "type_as": _to,
    "view": vars(Traced)["reshape"],
    "contiguous": vars(Traced)["clone"],
    "detach": lambda x: x,
    "dim": lambda x: x.ndim,
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "t": lambda x: x.T if x.ndim <= 2 else _refuse("t() of more than two dimensions"),
    "mT": property(lambda x: x.transpose(-1, -2)),
    "swapaxes": vars(Traced)["transpose"],
    "expand_as": lambda x, other: x.expand(other.shape),
    "view_as": lambda x, other: x.reshape(other.shape),
    "reshape_as": lambda x, other: x.reshape(other.shape),
    "broadcast_to": vars(Traced)["expand"],
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "narrow": _narrow,
    "unbind": lambda x, dim=0: tuple(piece.squeeze(dim) for piece in x.split(1, dim)),
    "repeat_interleave": _repeat_interleave,
    "zero_": lambda x: x.fill_(0),
    "min": _of_two(_core.minimum, "min"),
    "max": _of_two(_core.maximum, "max"),
    **dict.fromkeys(("__and__", "__rand__"), _of_masks(_core.minimum, "&")),
    **dict.fromkeys(("__or__", "__ror__"), _of_masks(_core.maximum, "|")),
    "__invert__": _of_masks(lambda x: _core.eq(x, False), "~"),
    **{
        f"__{side}{name}__": lambda *_, name=name: _refuse(name)
        for name in ("pow", "matmul", "mod", "floordiv", "xor")
        for side in ("", "r")
    },
    "__bool__": _refuse_values("a branch on a tensor (bool)"),
    **{
        name: _refuse_values(name.strip("_"))
        for name in ("item", "tolist", "numpy", "__float__", "__int__", "__array__")
    },
}
# Functions whose first argument need not be traced.
_FUNCTIONS: dict[str, Any] = {
    **{
        name: vars(_core)[name]
        for name in (
            "mul",
            "div",
            "minimum",
            "maximum",
            "eq",
            "ne",
            "lt",
            "le",
            "gt",
            "ge",
            "where",
        )
    },
    **{name: _METHODS[name] for name in ("min", "max")},
    "add": _scaled(_core.add),
    "sub": _scaled(_core.sub),
    "cat": lambda tensors, dim=0, axis=None: _core.cat(tensors, dim if axis is None else axis),
    "stack": lambda tensors, dim=0, axis=None: _core.stack(tensors, dim if axis is None else axis),
    "split": lambda x, split_size_or_sections, dim=0: x.split(split_size_or_sections, dim),
    "pad": _pad,
    "zeros_like": lambda x: x.clone().fill_(0),
    "ones_like": lambda x: x.clone().fill_(1),
}
_SYNONYMS = {
    "concat": "cat",
    "concatenate": "cat",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "truediv": "div",
    "negative": "neg",
    "absolute": "abs",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}


def _call(name: str, args: Any, kwargs: Any) -> Any:
    short = name[2:-2] if name.startswith("__") else name
    short = _SYNONYMS.get(short, short)
    if short in _FUNCTIONS:
        function = _FUNCTIONS[short]
    elif args and type(args[0]) is Traced and short in vars(Traced):
        function = vars(Traced)[short]
    elif short in ("type_as", "expand_as", "view_as", "to") and type(args[1]) is Traced:
        return getattr(args[0], short)(
            args[1].shape if short in ("expand_as", "view_as") else args[1].dtype
        )
    elif short in vars(Traced) and short.endswith("_"):
        raise ValueError(
            f"{name}: a traced value cannot be written to a tensor "
            "that is not an input of its function"
        )
    else:
        _refuse(name)
    try:
        return function(*args, **kwargs)
    except TypeError:
        if not kwargs:
            raise
        _refuse(f"{name} with {', '.join(kwargs)}")


def _torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name = func.__name__
    if name == "equal":
        _refuse_values("equal")()
    return _call(name, args, kwargs or {})


def _array_ufunc(x: Any, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    return _call(
        ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", args, kwargs
    )


def _array_function(x: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    # NumPy's others, such as pad, repeat and transpose, mean something else than PyTorch's.
    if func.__name__ not in ("concatenate", "stack", "where"):
        _refuse(f"numpy.{func.__name__}")
    return _call(func.__name__, args, kwargs)


def _missing(x: Any, name: str) -> NoReturn:
    _refuse(name)


for _name, _member in (
    _METHODS
    | {
        "__torch_function__": classmethod(_torch_function),
        "__array_ufunc__": _array_ufunc,
        "__array_function__": _array_function,
        "__getattr__": _missing,
    }
).items():
    setattr(Traced, _name, _member)
