"""`rs.fuse`: tells a call's tensors from its other arguments."""

import functools
import itertools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from restride import _core, _internal, _spellings

_PLAIN = (type(None), bool, int, float, complex, str, slice, type(...))
_ONLY_TENSORS = -1
_variants = itertools.count()
_tensor_types: set[type] = set()


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, type)


def _describe(value: Any, tensors: list[Any]) -> Any:
    """Collects the tensors, and gives a key for all the rest."""
    if _is_tensor(value):
        _tensor_types.add(type(value))
        tensors.append(value)
        return None
    if isinstance(value, tuple | list):
        return type(value), *[_describe(item, tensors) for item in value]
    if isinstance(value, dict):
        return dict, *[(key, _describe(item, tensors)) for key, item in value.items()]
    if isinstance(value, _PLAIN):
        return type(value), repr(value)  # tells 0.0 from -0.0
    if type(value).__hash__ is None:
        raise TypeError(
            f"fuse: an argument has type {type(value).__name__}; it must be a tensor, or hashable"
        )
    return type(value), value


def _substitute(value: Any, traced: Iterator[Any]) -> Any:
    if _is_tensor(value):
        return next(traced)
    if isinstance(value, tuple | list):
        items = [_substitute(item, traced) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, dict):
        return {key: _substitute(item, traced) for key, item in value.items()}
    return value


class fuse:
    """Runs a function of views, pad, cat and pointwise math as one pass over memory."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"fuse: got a {type(fn).__name__}; it must be a function")
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._traces = _internal.TraceCache()
        self._variant_of = functools.lru_cache(256)(lambda key: next(_variants))

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if not kwargs and _tensor_types.issuperset(map(type, args)):
            return self._traces.run(self._trace_tensors, _ONLY_TENSORS, args, out)
        if _spellings.has_traced((args, kwargs)):
            result = self._fn(*args, **kwargs)  # it becomes part of the function that called it
            return result if out is None else _spellings.write(out, result)
        return self._traces.run(*self._prepare(args, kwargs), out)

    def explain(self, /, *args: Any, out: Any = None, **kwargs: Any) -> _core.Explanation:
        """How that call would run. Runs nothing."""
        return self._traces.explain(*self._prepare(args, kwargs), out)

    def _trace_tensors(self, inputs: list[Any], given: tuple[Any, ...]) -> Any:
        with _spellings.spelled_for(given[0]):
            return self._fn(*inputs)

    def _prepare(self, args: Any, kwargs: Any) -> tuple[Callable[..., Any], int, tuple[Any, ...]]:
        def trace(inputs: list[Any], given: tuple[Any, ...]) -> Any:
            positional, named = _substitute((args, kwargs), iter(inputs))
            with _spellings.spelled_for(given[0]):
                return self._fn(*positional, **named)

        tensors: list[Any] = []
        key = _describe((args, kwargs), tensors)
        if not kwargs and _tensor_types.issuperset(map(type, args)):
            return self._trace_tensors, _ONLY_TENSORS, args
        return trace, self._variant_of(key), tuple(tensors)
