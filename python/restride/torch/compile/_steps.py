"""ATen ops as they are recorded, and as they are lowered to traced values."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from restride import _internal

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Expression:
    """A size or another number that depends on the inputs' lengths."""

    def __init__(self, expr: Any) -> None:
        self.symbols = frozenset(map(str, expr.free_symbols))
        self._code = compile(PythonPrinter().doprint(expr), "<size>", "eval")

    def at(self, sizes: Mapping[str, Any]) -> Any:
        return eval(self._code, SYMPY_INTERP, sizes)


expression = functools.lru_cache(4096)(Expression)


def frozen(number: Any) -> Any:
    if not isinstance(number, SYMBOLIC):
        return number
    expr = number.node.expr
    return expression(expr) if expr.free_symbols else number.node.pytype(expr)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Over an op's arguments."""
    if isinstance(value, tuple | list):
        return [mapped(function, item) for item in value]
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value)


def flat(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from flat(item)
    else:
        yield value


def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class Value:
    """A tensor, with the strides that PyTorch gives it. Those say all about a view, so lowering
    needs no rule for any."""

    def __init__(self, fake: Any) -> None:
        self.shape = [frozen(size) for size in fake.shape]
        self.strides = [frozen(stride) for stride in fake.stride()]
        self.dtype = fake.dtype
        self.device = fake.device
        self.position = fake.storage_offset()
        self.viewed: View | None = None
        # The value that was made in its memory, and the nearest with its dtype and signs. The
        # offset counts from that one's first element.
        self.owner = self.base = self
        self.offset: Any = 0
        self.is_input = self.is_written = False
        self.is_constant = False  # it depends on no tensor but those that the function makes

    def expressions(self) -> Iterator[Expression]:
        return (x for x in (*self.shape, *self.strides, self.offset) if isinstance(x, Expression))


@dataclass
class View:
    """How to make it again from a real tensor."""

    parent: Value
    op: Any
    args: list[Any]  # after the parent
    kwargs: dict[str, Any]
    index: int | None  # among the op's results
    records_gradient: bool
    is_in_function: bool  # an autograd.Function's, whose backward is then the view's too


@dataclass
class Step:
    name: str
    # It gets the Lowering, the results' Values, and then the op's arguments, lowered.
    rule: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Value]
    written: Value | None = None
    reduces: bool = False

    def operands(self) -> list[Value]:
        return [x for x in flat((self.args, self.kwargs)) if isinstance(x, Value)]

    def changed(self) -> list[Value]:
        return self.results if self.written is None else [self.written.owner]


def needed_for(
    steps: list[Step], wanted: Iterable[Value], given: Callable[[Step], bool] = lambda _: False
) -> tuple[list[Step], set[Value]]:
    """The steps that those values need, but for the `given`, and the owners that they use."""
    owners = {value.owner for value in wanted}
    needed = []
    for step in reversed(steps):
        if not owners.isdisjoint(step.changed()) and not given(step):
            needed.append(step)
            owners.update(value.owner for value in step.operands())
    return needed[::-1], owners


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "view_as_real": lambda x: x.view_as_real(),
    "view_as_complex": lambda x: x.view_as_complex(),
    "_conj": lambda x: x._lazy_view(True),
    "_neg_view": lambda x: x._lazy_view(False),
}
CONVERTING_VIEWS = frozenset(_CONVERSIONS)


class Sizes:
    """The numbers of a recording, for given lengths."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self._symbols = symbols
        self._known: dict[Expression, Any] = {}

    def of(self, number: Any) -> Any:
        if type(number) is not Expression:
            return number
        if number not in self._known:
            self._known[number] = number.at(self._symbols)
        return self._known[number]

    def all(self, numbers: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(map(self.of, numbers))


class Lowering:
    """Runs steps on traced values. `like` is any of those."""

    def __init__(self, like: Any, sizes: Sizes) -> None:
        self.like = like
        self.sizes = sizes
        self._traced: dict[Value, Any] = {}

    def define(self, value: Value, traced: Any) -> None:
        self._traced[value] = traced._assume_strides(self.sizes.all(value.strides))

    def adopt(self, value: Value, traced: Any) -> bool:
        """An input that writes are to reach. False if that takes a copy back."""
        fits = all(
            size == 1 or a == b
            for size, a, b in zip(
                traced.shape, traced.strides, self.sizes.all(value.strides), strict=True
            )
        )
        if fits:
            self._traced[value] = traced
        else:
            self.define(value, traced)
        return fits

    def __getitem__(self, value: Value) -> Any:
        traced = self._traced.get(value)
        if traced is not None:
            return traced
        if value.base is not value:
            sizes = self.sizes
            traced = self[value.base]._as_strided(
                sizes.all(value.shape), sizes.all(value.strides), sizes.of(value.offset)
            )
        else:
            assert value.viewed is not None
            convert = _CONVERSIONS[value.viewed.op.overloadpacket.__name__]
            traced = convert(self[value.viewed.parent])
        self._traced[value] = traced
        return traced

    def full(self, value: Value, number: Any) -> Any:
        return self.like._full(self.sizes.all(value.shape), number, name_of(value.dtype))

    def _lowered(self, argument: Any) -> Any:
        kind = type(argument)
        if kind is Value:
            return self[argument]
        return list(map(self._lowered, argument)) if kind is list else self.sizes.of(argument)

    def run(self, step: Step) -> None:
        kwargs = {key: self._lowered(value) for key, value in step.kwargs.items()}
        results = step.rule(self, step.results, *self._lowered(step.args), **kwargs)
        if type(results) is _internal.Traced:
            results = [results]
        for value, traced in zip(step.results, results or (), strict=True):
            self.define(value, traced._promoted(name_of(value.dtype)))
