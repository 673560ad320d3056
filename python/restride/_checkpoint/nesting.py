"""Names the values of a saved object, as PyTorch's distributed checkpoints name them."""

from collections.abc import Iterator
from typing import Any

from restride._checkpoint import pickles
from restride._checkpoint.pickles import MAX_DEPTH, Object

Keys = tuple[str | int, ...]
SCALARS = (str, int, float, bool, type(None))
MODULE_GROUPS = ("_parameters", "_buffers", "_modules")
TENSOR_CLASSES = ("_rebuild", "ShardedTensor")


def _members_of_module(state: dict[str, Any]) -> dict[Any, Any]:
    """What its state_dict would give."""
    hidden = state.get("_non_persistent_buffers_set", ())
    if isinstance(hidden, Object):
        hidden = hidden.args[0] if hidden.args else ()
    hidden = {name for name in hidden if type(name) is str}
    groups = (pickles.mapping(state[own]) or {} for own in MODULE_GROUPS)
    return {k: v for group in groups for k, v in group.items() if not (v is None or k in hidden)}


class Nesting:
    """A pickle can use one container many times, so the work is limited by its size."""

    def __init__(self, pickle_bytes: int) -> None:
        self._steps_left = 64 * pickle_bytes + (1 << 20)

    def _charge(self, steps: int, depth: int) -> None:
        self._steps_left -= steps + 16
        if depth > MAX_DEPTH:
            raise ValueError(f"it holds itself, or nests deeper than the limit of {MAX_DEPTH}")
        if self._steps_left < 0:
            raise ValueError("it repeats its containers more often than the limit")

    def _is_leaf(self, members: list[Any] | tuple[Any, ...], depth: int) -> bool:
        self._charge(len(members), depth)
        for member in members:
            if isinstance(member, Object) and member.name.startswith(TENSOR_CLASSES):
                return False
            if type(member) not in SCALARS and (children := self._children(member)) is not None:
                # A dict in a list is entered always, and one in a tuple only for its tensors.
                if isinstance(members, list):
                    return False
                member = tuple(children.values())
            if isinstance(member, list | tuple) and not self._is_leaf(member, depth + 1):
                return False
        return True

    def _children(self, value: Any) -> dict[Any, Any] | None:
        state = pickles.fields(value) if isinstance(value, Object) else {}
        if state and all(group in state for group in MODULE_GROUPS):
            children = _members_of_module(state)
        else:
            children = pickles.mapping(value)  # type: ignore[assignment]
        self._charge(len(children or ()), 0)
        return children

    def leaves(self, value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
        self._charge(sum(len(str(key)) for key in keys) // 4, len(keys))
        children = self._children(value)
        if children is not None and all(type(key) in SCALARS for key in children):
            for key, child in children.items():
                yield from self.leaves(child, (*keys, str(key)))
        elif isinstance(value, list | tuple) and not self._is_leaf(value, len(keys)):
            for index, child in enumerate(value):
                yield from self.leaves(child, (*keys, index if keys else str(index)))
        else:
            yield keys, value

    def foreign_class(self, value: Any, depth: int = 0) -> str | None:
        """The first class or function in it, or None if it is plain data."""
        if isinstance(value, Object | type):
            return str(value.kind)  # type: ignore[union-attr]
        if isinstance(value, dict):
            value = [*value, *value.values()]
        if not isinstance(value, list | tuple | set | frozenset):
            return None
        self._charge(len(value), depth)
        inner = (self.foreign_class(own, depth + 1) for own in value if type(own) not in SCALARS)
        return next(filter(None, inner), None)
