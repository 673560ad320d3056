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
MAX_DEPTH = 64
# Calls whose result may be instantiated: a nested class's look-up, and dill's and cloudpickle's.
MAKE_CLASSES = ("getattr", "_load_type", "_create_type", "_builtin_type", "_make_skeleton_class")


class Object:
    """Stands for an instance of any class, or for the result of any call. It only keeps notes."""

    __slots__ = ("args", "entries", "is_call", "members", "state")
    # Empty for what no name in the pickle stands for.
    module: ClassVar[str] = ""
    kind: ClassVar[str] = "a call"  # "torch.Size"
    name: ClassVar[str] = ""  # "Size"

    args: tuple[Any, ...]
    # False if it was only allocated. None if that took keywords.
    is_call: bool | None
    # Of a subclass of dict, and of one of list.
    entries: dict[Any, Any] | None
    members: list[Any] | None
    state: Any

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        if cls.name in MAKE_CLASSES:
            return _stand_in("", "a class that is made on loading")
        self = object.__new__(cls)
        self.args, self.is_call = args, None if keywords else False
        self.entries = self.members = self.state = None
        return self

    def __init__(self, *args: Any) -> None:
        self.is_call = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.entries is None:
            self.entries = {}
        self.entries[key] = value

    def __call__(self, *args: Any) -> Any:
        return Object()

    def extend(self, members: list[Any]) -> None:
        if self.members is None:
            self.members = []
        self.members += members

    def append(self, member: Any) -> None:
        self.extend([member])

    add = append


@functools.lru_cache(MAX_CLASSES)
def _stand_in(module: str, name: str) -> type[Object]:
    kind = f"{module}.{name}" if module else name
    notes = {"module": module, "kind": kind, "name": name.rpartition(".")[2]}
    return type("StandIn", (Object,), {"__slots__": (), **notes})


class Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        if _internal.check_pickle(data) is None:
            raise ValueError("its pickle ends early")
        # Unless its file can peek, the Unpickler makes a call for each opcode.
        super().__init__(io.BufferedReader(io.BytesIO(data)), encoding="utf-8", errors="replace")
        self._kinds: set[tuple[str, str]] = set()
        self.persistent_ids: list[Any] = []

    def find_class(self, module: str, name: str) -> type[Object]:
        kind = module[:1000], name[:1000]
        self._kinds.add(kind)
        if len(self._kinds) > MAX_CLASSES:
            raise ValueError(f"it names more classes than the limit of {MAX_CLASSES}")
        return _stand_in(*kind)

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # the format before zip has a module's source with its class
            return identity[1]
        self.persistent_ids.append(identity)
        return _stand_in("", "a storage")(identity)


def is_a(value: Any, *names: str) -> bool:
    """By the last part of the name, since modules differ from release to release."""
    return isinstance(value, Object) and value.name in names


def fields(value: Object) -> dict[str, Any]:
    """Its attributes. A class with slots pickles them in a pair of dicts."""
    state = value.state
    if type(state) is tuple and len(state) == 2:
        state = state[1] if isinstance(state[1], dict) else state[0]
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
    for count, n in enumerate(numbers):
        if count == 16 or type(n) is not int or not -(1 << 62) < n < 1 << 62:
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
