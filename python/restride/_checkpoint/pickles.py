"""Unpickles without running anything: every class and function is an inert stand-in."""

import contextlib
import functools
import io
import pickle
from collections.abc import Iterator
from typing import Any, ClassVar

from restride import _internal

MAX_PICKLE_BYTES = 1 << 30
MAX_CLASSES = 4096


class Object:
    """Stands for an instance of any class, or for the result of any call. It only keeps notes."""

    __slots__ = ("args", "entries", "state")
    kind: ClassVar[str] = "a call"  # "torch.Size"
    name: ClassVar[str] = ""  # "Size"

    args: tuple[Any, ...]
    # Of a subclass of dict.
    entries: dict[Any, Any] | None
    state: Any

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        if cls.name == "getattr" and args and isinstance(args[0], type):  # a nested class
            return _stand_in(f"{args[0].kind[:200]}.attribute")  # type: ignore[attr-defined]
        self = object.__new__(cls)
        self.args, self.entries, self.state = args, None, None
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.entries is None:
            self.entries = {}
        self.entries[key] = value

    def __call__(self, *args: Any) -> Any:
        return Object()

    def extend(self, members: Any) -> None:
        pass

    append = add = extend


@functools.lru_cache(MAX_CLASSES)
def _stand_in(kind: str) -> type[Object]:
    name = kind.rpartition(".")[2]
    return type("StandIn", (Object,), {"__slots__": (), "kind": kind, "name": name})


class Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        if _internal.check_pickle(data) is None:
            raise ValueError("its pickle ends early")
        super().__init__(io.BytesIO(data), encoding="utf-8", errors="replace")
        self._kinds: set[str] = set()
        self.persistent_ids: list[Any] = []

    def find_class(self, module: str, name: str) -> type[Object]:
        kind = f"{module[:200]}.{name[:200]}"
        self._kinds.add(kind)
        if len(self._kinds) > MAX_CLASSES:
            raise ValueError(f"it names more classes than the limit of {MAX_CLASSES}")
        return _stand_in(kind)

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # the format before zip has a module's source with its class
            return identity[1]
        self.persistent_ids.append(identity)
        return _stand_in("a storage")(identity)


def is_a(value: Any, *names: str) -> bool:
    """By the last part of the name, since modules differ from release to release."""
    return isinstance(value, Object) and value.name in names


def fields(value: Object) -> dict[str, Any]:
    """Its attributes. A class with slots pickles them in a pair of dicts."""
    state = value.state
    if isinstance(state, tuple) and len(state) == 2:
        return state[1] or state[0] or {}
    return state if isinstance(state, dict) else {}


def mapping(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if is_a(value, "OrderedDict", "defaultdict") and value.entries is None:
        # Python 2 gave an OrderedDict its pairs as an argument.
        pairs = value.args[0] if value.name == "OrderedDict" and value.args else ()
        return {key: own for key, own in pairs if isinstance(key, str)}
    return value.entries if isinstance(value, Object) else None


def integers(value: Any) -> tuple[int, ...]:
    """Of a tuple, a list or a torch.Size."""
    numbers = value.args[0] if isinstance(value, Object) else value
    if len(numbers) > 16 or not all(type(n) is int and abs(n) < 1 << 62 for n in numbers):
        raise ValueError("sizes and offsets must be up to 16 integers below 2^62")
    return tuple(numbers)


class Refusal(ValueError):
    """Its message has the path."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"{_internal.quote(path)}: {cause}")


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Turns whatever goes wrong with the values of a file into one line."""
    try:
        yield
    except Exception as error:
        text = str(error.args[0]) if error.args and isinstance(error.args[0], str) else ""
        # The engine's own messages start with a path.
        if isinstance(error, OSError) or (isinstance(error, ValueError) and text[:1] == "'"):
            raise
        if isinstance(error, MemoryError):
            raise Refusal(path, "needs more memory than this process may have") from None
        cause = text if type(error) is ValueError else f"{type(error).__name__}: {text}"
        cause = ascii(cause[:200])[1:-1].replace("\\'", "'")
        raise Refusal(path, f"is damaged or not understood: {cause}") from error
