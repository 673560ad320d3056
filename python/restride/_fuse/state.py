"""Finds all that a function could read, so that a guard can tell when its trace is stale.

It starts from the function and its arguments, and follows globals, closures, items, and the
attributes whose names occur in any code that it has met. That errs on the side of too much. Where
it cannot see inside an object, the function is traced at each call.
"""

import builtins
import contextlib
import dis
import enum
import functools
import sys
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from restride._fuse.arguments import is_tensor
from restride._internal import Fetch, StateGuard, Test

_MISSING = object()
MOST_STEPS = 100_000  # beyond the arguments' own

# Their functions give results that depend only on their arguments and PyTorch's modes.
_PURE = frozenset(
    "torch numpy ml_dtypes einops restride builtins math cmath operator _operator itertools "
    "functools _functools collections _collections typing typing_extensions dataclasses enum abc "
    "contextlib copy warnings _warnings logging numbers types".split()
)
_READ_AS_USERS = ("torch.nn.modules.", "torch.nn.utils.")
_STATEFUL_MODULES = frozenset(
    "random _random backends distributed cuda xpu accelerator hub serialization".split()
)
_STATEFUL_FUNCTIONS = frozenset(
    "open input id globals locals eval exec __import__ seed initial_seed load loadtxt genfromtxt "
    "fromfile from_file memmap attrgetter methodcaller get_num_threads get_rng_state".split()
)
_VALUES = (
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(enum.Enum, types.GenericAlias, types.UnionType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
)
_VALUE_TYPES = frozenset(
    "dtype device layout memory_format finfo iinfo ufunc generic _ArrayFunctionDispatcher nb_func "
    "_Ops _OpNamespace OpOverload OpOverloadPacket _tuplegetter Logger _Final".split()
)
_PARTS: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    types.MethodType: ("__func__", "__self__"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
}
# What Python and PyTorch call without its name being written.
_IMPLIED = frozenset(
    [
        *(
            f"__{name}__"
            for name in "call getattr getattribute getitem setitem iter next len contains bool int "
            "float index get set setattr enter exit eq ne lt le gt ge neg abs missing array "
            "torch_function".split()
        ),
        *(
            f"__{side}{name}__"
            for name in "add sub mul truediv floordiv mod pow matmul and or xor".split()
            for side in ("", "r", "i")
        ),
        *("forward", "backward", "setup_context"),
        *(f"_{way}{when}_hooks" for way in ("forward", "backward") for when in ("", "_pre")),
    ]
)
_CONSTRUCTORS = frozenset(("__new__", "__init__", "__post_init__"))
_MEMBERS = ("_parameters", "_buffers", "_modules")  # where nn.Module finds its attributes
_WALKS_MEMBERS = frozenset(
    [
        *(f"{kind}{what}" for kind in ("", "named_") for what in ("parameters", "buffers")),
        *(f"{kind}{what}" for kind in ("", "named_") for what in ("children", "modules")),
        *("get_submodule", "get_parameter", "get_buffer", "state_dict", "apply"),
    ]
)


@dataclass
class _Reads:
    globals: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    any_name: bool = False


def _has_written_name(following: list[dis.Instruction]) -> bool:
    """Whether the arguments of a `getattr` are a variable or its attributes, and a string."""
    rest = [step for step in following if step.opname != "PUSH_NULL"][1:]
    named = next((step for step in rest if step.opname != "LOAD_ATTR"), None)
    if named is None or named.opname != "LOAD_CONST":
        return False
    after = [step.opname for step in rest[rest.index(named) + 1 :]]
    last = next((name for name in after if not name.startswith("LOAD_")), "")
    return last.startswith(("CALL", "PRECALL")) and after.index(last) <= 1


@functools.lru_cache(1024)
def _reads_of(code: types.CodeType) -> _Reads:
    reads = _Reads(names=set(code.co_names))
    steps = list(dis.get_instructions(code))
    for i, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            reads.globals.add(step.argval)
            if step.argval in ("getattr", "hasattr"):
                reads.any_name |= not _has_written_name(steps[i + 1 : i + 12])
        elif step.opname == "IMPORT_NAME":
            reads.modules.add(step.argval)
    reads.any_name |= not reads.names.isdisjoint(("vars", "__dict__", "asdict", "astuple", "dir"))
    for constant in code.co_consts:
        if isinstance(constant, str):
            reads.names.add(constant)
        elif isinstance(constant, types.CodeType):
            inner = _reads_of(constant)
            reads.globals |= inner.globals
            reads.names |= inner.names
            reads.modules |= inner.modules
            reads.any_name |= inner.any_name
    return reads


def _is_pure(module: str | None) -> bool:
    module = module or "builtins"
    if module.startswith(_READ_AS_USERS):
        return module == "torch.nn.modules.module"
    return module.partition(".")[0] in _PURE and not module.startswith("restride._bench")


def _is_python_class(kind: type) -> bool:
    """Then its instances have no state but their attributes."""
    is_heap_type = kind.__flags__ & 1 << 9
    return bool(is_heap_type) and not isinstance(vars(kind).get("__new__"), types.BuiltinMethodType)


@dataclass
class _Namespace:
    step: int
    entries: Mapping[Any, Any]
    seen: set[str] = field(default_factory=set)
    always: frozenset[str] = frozenset()
    is_pure: bool = False  # a name that is computed gets nothing stateful from it either
    fetch: Fetch = Fetch.ENTRY


class State:
    """`root` is the function, its positional arguments and its keywords."""

    def __init__(self, root: tuple[Any, ...]) -> None:
        self.root = root
        self.names: set[str] = set(_IMPLIED)
        self.uses_torch = self.has_torch_argument = self.captures_an_argument = False
        self.hidden: str | None = None  # what it cannot see inside of
        self._tensors: list[Any] = []
        self._steps: list[tuple[int, Fetch, Any, Test, Any]] = []
        self._known: dict[int, int] = {}  # by id, the step
        self._kept: list[Any] = []  # so that those ids stay theirs
        self._pending: list[tuple[int, Fetch, Any, Any]] = []
        self._namespaces: list[_Namespace] = []
        self._classes: dict[type, _Namespace] = {}
        self._any_name = False
        self._contents: dict[int, tuple[Any, Any]] = {}
        self._later: list[tuple[int, Fetch, Any, Any]] = []

        self._is_argument = True
        self._follow(0, Fetch.ITEM, [(1, root[1]), (2, root[2])])
        self._walk(sys.maxsize)
        self.num_arguments = len(self._tensors)
        self._argument_ids = set(map(id, self._tensors))
        self._is_argument = False
        self._pending = [*self._later, (0, Fetch.ITEM, 0, root[0])]
        most = len(self._steps) + MOST_STEPS
        while self._pending:
            self._walk(most)
            self._open_namespaces()
        self.tensors = tuple(self._tensors)
        self.guard = StateGuard(self._steps, _MISSING)

    def objection(self, root: Any) -> str | None:
        """After the function has run: why its trace cannot serve another call."""
        if self.hidden is not None:
            return f"it can read {self.hidden}, which may change unseen"
        now = self.guard.match(root)
        if now is None or any(a is not b for a, b in zip(now, self.tensors, strict=True)):
            return "it changes a variable, an attribute or an item"
        return None

    def restore(self) -> None:
        """Undoes what the function has done to the dicts, lists and cells that were found."""
        for holder, before in self._contents.values():
            if isinstance(holder, types.CellType):
                holder.cell_contents = before
            elif isinstance(holder, list):
                holder[:] = before
            else:
                for key in holder.keys() - before.keys():
                    del holder[key]
                holder.update(before)

    def _add(self, parent: int, fetch: Fetch, key: Any, test: Test, expected: Any) -> int:
        self._steps.append((parent, fetch, key, test, expected))
        return len(self._steps)

    def _follow(self, parent: int, fetch: Fetch, found: Iterable[tuple[Any, Any]]) -> None:
        self._pending += reversed([(parent, fetch, key, value) for key, value in found])

    def _follow_attributes(self, step: int, value: Any, names: Iterable[str]) -> None:
        self._follow(step, Fetch.ATTRIBUTE, [(n, getattr(value, n, _MISSING)) for n in names])

    def _hide(self, what: str) -> None:
        self.hidden = self.hidden or what

    def _remember(self, holder: Any) -> None:
        if id(holder) not in self._contents:
            self._contents[id(holder)] = (
                holder,
                (dict if isinstance(holder, dict) else list)(holder),
            )

    def _walk(self, most_steps: int) -> None:
        while self._pending and len(self._steps) < most_steps:
            self._visit(*self._pending.pop())
        if self._pending:
            self._hide(f"more than {MOST_STEPS} objects")
            self._pending, self._namespaces = [], []

    def _open_namespaces(self) -> None:
        if not self.names.isdisjoint(_WALKS_MEMBERS):
            self.names.update(_MEMBERS)
        for space in self._namespaces:
            takes_all = self._any_name and not space.is_pure and self.hidden is None
            if takes_all:
                wanted = {name for name in space.entries if not str(name).startswith("__")}
            else:
                wanted = set()
            wanted |= space.entries.keys() & self.names | space.entries.keys() & space.always
            new = sorted(wanted - space.seen, key=str)
            space.seen.update(new)
            self._follow(space.step, space.fetch, [(name, space.entries[name]) for name in new])

    def _visit(self, parent: int, fetch: Fetch, key: Any, value: Any) -> None:
        kind = type(value)
        if id(value) in self._known:
            self._add(parent, fetch, key, Test.ALIAS, self._known[id(value)])
            if not self._is_argument and id(value) in self._argument_ids:
                self.captures_an_argument = True
                self._check_captured(value)
        elif is_tensor(value):
            self._visit_tensor(self._note(parent, fetch, key, value, Test.TENSOR), value)
        elif issubclass(kind, tuple | list | dict):
            self._visit_container(self._note(parent, fetch, key, value), value)
        elif self._is_argument:
            self._later.append((parent, fetch, key, value))
        elif self._is_constant(value):
            self._add(parent, fetch, key, Test.SAME, value)
            if kind is str:
                self.names.add(value)
        elif issubclass(kind, type | types.ModuleType):
            step = self._add(parent, fetch, key, Test.SAME, value)
            self._visit_class(value, True) if issubclass(kind, type) else self._visit_module(
                step, value
            )
        else:
            self._visit_object(self._note(parent, fetch, key, value), value)

    def _note(self, parent: int, fetch: Fetch, key: Any, value: Any, test: Test = Test.TYPE) -> int:
        step = self._add(parent, fetch, key, test, type(value))
        if not isinstance(value, tuple):  # equal tuples are often one object by chance
            self._known[id(value)] = step
            self._kept.append(value)
        return step

    def _is_constant(self, value: Any) -> bool:
        kind = type(value)
        if value is _MISSING or kind is object or issubclass(kind, _VALUES):
            return True
        if kind is types.FunctionType:
            module = value.__globals__.get("__name__")
            wrapped = getattr(value, "__wrapped__", None)
            if not _is_pure(module) or not (wrapped is None or self._is_constant(wrapped)):
                return False
        elif kind is types.BuiltinFunctionType:
            if not isinstance(value.__self__, types.ModuleType | type | None):
                return False
            module = value.__module__ or getattr(value.__self__, "__module__", None)
            if not _is_pure(module):
                return False
        elif any(base.__name__ in _VALUE_TYPES for base in kind.__mro__) and (
            _is_pure(kind.__module__) or kind.__module__ == "nanobind"
        ):
            module = kind.__module__
        else:
            return False
        self._check_library(str(module), getattr(value, "__name__", ""))
        return True

    def _check_library(self, module: str, name: str) -> None:
        self.uses_torch |= module.startswith("torch")
        if name in _STATEFUL_FUNCTIONS or not _STATEFUL_MODULES.isdisjoint(module.split(".")):
            self._hide(f"{module}.{name}".rstrip("."))

    def _check_captured(self, tensor: Any) -> None:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(tensor, torch.Tensor):
            self._hide(f"the values of a captured {type(tensor).__name__}")

    def _visit_tensor(self, step: int, tensor: Any) -> None:
        self._tensors.append(tensor)
        torch = sys.modules.get("torch")
        if not self._is_argument:
            self._check_captured(tensor)
        if torch is not None and isinstance(tensor, torch.Tensor):
            self.has_torch_argument |= self._is_argument
            if not self._is_argument or vars(tensor):
                self._open_attributes(step, tensor)

    def _visit_container(self, step: int, container: Any) -> None:
        if isinstance(container, dict):
            self._add_keys(step, container)
            self._follow(step, Fetch.ENTRY, dict.items(container))
        else:
            self._add(step, Fetch.KEY, None, Test.LENGTH, len(container))
            self._follow(step, Fetch.ITEM, enumerate(container))
        if not isinstance(container, tuple):
            self._remember(container)
        if type(container).__module__ not in ("builtins", "collections"):
            self._visit_class(type(container))
            self._open_attributes(step, container)

    def _add_keys(self, step: int, container: Any) -> None:
        keys = tuple(container)
        if all(self._is_plain_key(key) for key in keys):
            self._add(step, Fetch.KEY, None, Test.KEYS, keys)
        else:
            self._hide("a dict or a set whose keys are objects")

    def _is_plain_key(self, key: Any) -> bool:
        return all(map(self._is_plain_key, key)) if type(key) is tuple else self._is_constant(key)

    def _open_attributes(self, step: int, value: Any, wholly: bool = False) -> None:
        with contextlib.suppress(AttributeError):
            entries = object.__getattribute__(value, "__dict__")
            own = self._open(step, Fetch.ATTRIBUTE, "__dict__", entries, wholly)
            for name in _MEMBERS:
                if isinstance(entries.get(name), dict):
                    self._open(own, Fetch.ENTRY, name, entries[name], wholly)

    def _open(self, parent: int, fetch: Fetch, key: str, entries: Any, wholly: bool) -> int:
        step = self._add(parent, fetch, key, Test.TYPE, type(entries))
        self._add_keys(step, entries)
        self._remember(entries)
        self._namespaces.append(
            _Namespace(step, entries, always=frozenset(entries if wholly else ()))
        )
        return step

    def _visit_module(self, step: int, module: Any) -> None:
        is_pure = _is_pure(module.__name__)
        if is_pure:
            self._check_library(module.__name__, "")
        elif type(module) is not types.ModuleType or "__getattr__" in vars(module):
            self._hide(f"the module {module.__name__}")
        if id(module) in self._known or (is_pure and type(module) is not types.ModuleType):
            return
        self._known[id(vars(module))] = self._known[id(module)] = step
        own = self._add(0, Fetch.KEY, vars(module), Test.TYPE, dict)
        if not is_pure:
            self._add(own, Fetch.KEY, None, Test.LENGTH, len(vars(module)))
        # A library's own imports and tables are no part of what it offers.
        offered = {
            name: value
            for name, value in vars(module).items()
            if not is_pure or callable(value) or _is_submodule(value, module)
        }
        self._namespaces.append(_Namespace(own, offered, is_pure=is_pure))

    def _visit_class(self, kind: type, may_be_called: bool = False) -> None:
        for base in kind.__mro__:
            if _is_pure(base.__module__):
                if may_be_called and base is kind:
                    self._check_library(base.__module__, base.__name__)
                continue
            if not _is_python_class(base):
                self._hide(f"a {base.__name__}")
            if base not in self._classes:
                step = self._add(0, Fetch.KEY, vars(base), Test.TYPE, types.MappingProxyType)
                self._add(step, Fetch.KEY, None, Test.LENGTH, len(vars(base)))
                self._classes[base] = _Namespace(step, vars(base))
                self._namespaces.append(self._classes[base])
            if may_be_called:
                self._classes[base].always = _CONSTRUCTORS

    def _visit_function(self, step: int, function: Any) -> None:
        self._add(step, Fetch.ATTRIBUTE, "__code__", Test.SAME, function.__code__)
        if _is_pure(function.__globals__.get("__name__")):
            self._follow_attributes(step, function, ["__wrapped__"])
            return
        reads = _reads_of(function.__code__)
        self.names |= reads.names
        self._any_name |= reads.any_name
        self._follow_attributes(step, function, ("__defaults__", "__kwdefaults__"))
        self._open_attributes(step, function)
        own = self._add(step, Fetch.ATTRIBUTE, "__globals__", Test.SAME, function.__globals__)
        self._remember(function.__globals__)
        for name in sorted(reads.globals):
            value = function.__globals__.get(name, _MISSING)
            self._follow(own, Fetch.ENTRY, [(name, value)])
            if value is _MISSING and name in _STATEFUL_FUNCTIONS and hasattr(builtins, name):
                self._hide(f"{name}()")
        for name in sorted(reads.modules):
            if name not in sys.modules:
                self._hide(f"the module {name}")
            self._follow(0, Fetch.KEY, [(sys.modules.get(name),) * 2])
        if function.__closure__:
            cells = self._add(step, Fetch.ATTRIBUTE, "__closure__", Test.TYPE, tuple)
            for i, name in enumerate(function.__code__.co_freevars):
                if name != "__class__":  # that of `super()`
                    self._follow(cells, Fetch.ITEM, [(i, function.__closure__[i])])

    def _visit_object(self, step: int, value: Any) -> None:
        from restride._fuse import fuse

        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(step, value)
        elif kind is types.CellType:
            try:
                contents = value.cell_contents
                self._contents[id(value)] = value, contents
            except ValueError:
                contents = _MISSING
            self._follow(step, Fetch.ATTRIBUTE, [("cell_contents", contents)])
        elif kind in _PARTS or kind is fuse:
            self._follow_attributes(step, value, _PARTS.get(kind, ["_fn"]))
        elif kind in (set, frozenset):
            self._add_keys(step, value)
        elif kind is types.BuiltinFunctionType:
            self._hide(f"{value.__qualname__}()")
        elif kind is types.SimpleNamespace or all(map(_is_python_class, kind.__mro__[:-1])):
            self._visit_instance(step, value)
        else:
            self._hide(f"a {kind.__name__}")

    def _visit_instance(self, step: int, value: Any) -> None:
        bases = type(value).__mro__[:-1]
        self._visit_class(type(value))
        # A library's code is not read, so there is no telling which attributes it uses.
        libraries = [base for base in bases if _is_pure(base.__module__)]
        transparent = ("Module", "ABC", "Generic", "SimpleNamespace")
        self._open_attributes(step, value, any(b.__name__ not in transparent for b in libraries))
        slots = {
            name: getattr(value, name, _MISSING)
            for base in bases
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
        }
        self._namespaces.append(_Namespace(step, slots, fetch=Fetch.ATTRIBUTE))
        if any(base.__module__ == "torch.nn.modules.module" for base in libraries):
            everywhere = vars(sys.modules["torch.nn.modules.module"])
            for name in ("_global_forward_hooks", "_global_forward_pre_hooks"):
                if id(everywhere[name]) not in self._known:
                    self._follow(0, Fetch.KEY, [(everywhere[name],) * 2])


def _is_submodule(value: Any, package: types.ModuleType) -> bool:
    root = package.__name__.partition(".")[0]
    return isinstance(value, types.ModuleType) and value.__name__.startswith(f"{root}.")
