"""The tensors among a fused function's arguments and results."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from restride import _core


def is_tensor(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__")


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def substituted(value: Any, stand_ins: dict[int, Any]) -> Any:
    """With the tensors replaced by their ids. A container without any stays the same object."""
    if not isinstance(value, tuple | list | dict):
        return stand_ins.get(id(value), value)
    old = list(value.values() if isinstance(value, dict) else value)
    new = [substituted(item, stand_ins) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if not isinstance(value, dict):
        return getattr(type(value), "_make", type(value))(new)
    result = copy.copy(value)
    for key, item in zip(value, new, strict=True):
        result[key] = item
    return result


def as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _only(items: Sequence[Any]) -> Any:
    return items[0]


def _nothing(items: Sequence[Any]) -> None:
    return None


def unpacked(
    returned: Any, is_result: Callable[[Any], bool]
) -> tuple[tuple[Any, ...], Callable[[Any], Any]]:
    """A function's results, and what packs others in the same way."""
    items = as_tuple(returned)
    for item in items:
        if not is_result(item):
            raise TypeError(
                f"fuse: a result has type {type(item).__name__}; it must be a tensor; "
                "return one, or a flat tuple or list"
            )
    if isinstance(returned, tuple | list):
        return items, getattr(type(returned), "_make", type(returned))
    return items, _only if items else _nothing


class Call:
    """A traced function, for one combination of its tensors' layouts and PyTorch's modes."""

    is_only_for: str | None = None  # why the next call has to be traced again

    def run(self, tensors: tuple[Any, ...], places: tuple[Any, ...], out: Any) -> Any:
        raise NotImplementedError

    def explain(self, tensors: tuple[Any, ...], places: tuple[Any, ...]) -> _core.Explanation:
        raise NotImplementedError
