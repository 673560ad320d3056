"""The further methods of a traced value, and the refusal of all others."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

from restride._internal import Traced


class NeedsTorch(Exception):
    """The function has called one of PyTorch's, so PyTorch has to say what it means."""


class _Unsupported(ValueError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


def refuse(name: str, needs: str = "") -> NoReturn:
    why = needs and f", since it needs {needs}"
    raise _Unsupported(
        f"fuse: {name} is not supported{why}; a fused function has views, pad, cat, casts, "
        "pointwise math and reductions"
    )


def refuse_values(what: str) -> Callable[..., NoReturn]:
    def method(*_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            f"fuse: {what} is data-dependent, and a traced tensor has no values yet; "
            "use where() in place of a branch"
        )

    return method


def _needs_torch(*_: Any, **__: Any) -> NoReturn:
    raise NeedsTorch


def _to(x: Any, *targets: Any, dtype: Any = None, device: Any = None, copy: bool = False) -> Any:
    for target in (*targets, dtype, device):
        if hasattr(target, "shape") and hasattr(target, "device"):
            target = target.dtype
        if str(target).partition(":")[0] in ("cpu", "sim", "cuda", "xpu"):
            if not x.device.startswith(str(target)):
                refuse(f"a move to {target}")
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


def _is_contiguous(x: Any) -> bool:
    return 0 in x.shape or all(
        size == 1 or stride == math.prod(x.shape[d + 1 :])
        for d, (size, stride) in enumerate(zip(x.shape, x.strides, strict=True))
    )


def _as_array(protocol: str) -> Callable[..., Any]:
    """NumPy's functions have NumPy's meaning, whatever they are given."""

    def method(x: Any, *args: Any, **kwargs: Any) -> Any:
        from restride._fuse.arrays import TracedArray, unwrapped, wrapped

        return unwrapped(getattr(TracedArray(x), protocol)(*wrapped(args), **wrapped(kwargs)))

    return method


_CASTS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "int": "int32",
    "long": "int64",
    "bool": "bool",
}
REFUSED: dict[str, Any] = {
    "__torch_function__": classmethod(_needs_torch),
    "__bool__": refuse_values("a branch on a tensor (bool)"),
    **{f"__{side}matmul__": lambda *_: refuse("matmul") for side in ("", "r", "i")},
    **{
        name: refuse_values(name.strip("_"))
        for name in ("item", "tolist", "numpy", "__float__", "__int__", "__array__")
    },
}
_METHODS: dict[str, Any] = {
    **{name: lambda x, dtype=dtype: x._cast(dtype) for name, dtype in _CASTS.items()},
    "to": _to,
    "astype": _to,
    "type_as": _to,
    "is_contiguous": _is_contiguous,
    "contiguous": lambda x: x if _is_contiguous(x) else x.clone(),
    "detach": lambda x: x,
    "dim": lambda x: x.ndim,
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "t": lambda x: x.T if x.ndim <= 2 else refuse("t() of more than two dimensions"),
    "mT": property(lambda x: x.transpose(-1, -2)),
    "swapaxes": vars(Traced)["transpose"],
    "expand_as": lambda x, other: x.expand(other.shape),
    "view_as": lambda x, other: x.view(other.shape),
    "reshape_as": lambda x, other: x.reshape(other.shape),
    "broadcast_to": vars(Traced)["expand"],
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "narrow": _narrow,
    "unbind": lambda x, dim=0: tuple(piece.squeeze(dim) for piece in x.split(1, dim)),
    "repeat_interleave": _repeat_interleave,
    "zero_": lambda x: x.fill_(0),
    "__array_ufunc__": _as_array("__array_ufunc__"),
    "__array_function__": _as_array("__array_function__"),
    "__getattr__": lambda x, name: refuse(name),
}

for _name, _member in (REFUSED | _METHODS).items():
    setattr(Traced, _name, _member)
