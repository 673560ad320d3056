"""Inputs whose sizes are symbols, so that one recording serves every length."""

from collections.abc import Sequence
from typing import Any

import sympy
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from restride.torch.compile._steps import Expression, Sizes, expression, frozen


class _Observed(ShapeEnv):  # type: ignore[misc]
    """Answers each question about sizes from the present ones, and notes the answer. PyTorch's own
    first tries to prove it, which takes seconds for a RoPE."""

    def __init__(self) -> None:
        super().__init__()
        self.hints: dict[str, int] = {}
        self.answers: dict[Expression, Any] = {}

    def evaluate_expr(self, expr: Any, *_: Any, **__: Any) -> Any:
        if not expr.free_symbols:
            return expr
        question = expression(expr)
        return sympy.sympify(self.answers.setdefault(question, question.at(self.hints)))

    def _maybe_evaluate_static(self, expr: Any, **_: Any) -> Any:
        is_number = expr.free_symbols and isinstance(expr, sympy.Expr)
        return None if is_number else self.evaluate_expr(expr)


class Lengths:
    def __init__(self) -> None:
        self.shape_env = _Observed()
        self._sources: dict[str, tuple[int, int]] = {}  # a tensor, and one of its numbers
        self._layouts: list[Any] = []
        self._answers = self.shape_env.answers

    def add(self, shape: Sequence[int], strides: Sequence[int], is_fixed: bool) -> tuple[Any, Any]:
        """The next tensor's sizes and strides. As in PyTorch, 0 and 1 stay what they are."""
        sizes, steps = list(shape), list(strides)
        if not is_fixed and 0 not in shape:
            sizes = [self._symbol(size, d) for d, size in enumerate(shape)]
            # A stride that continues another dimension goes with its size.
            spans: dict[int, Any] = {0: 0, 1: 1}
            for d in sorted(range(len(shape)), key=lambda d: (strides[d], shape[d] > 1)):
                if strides[d] not in spans:
                    spans[strides[d]] = self._symbol(strides[d], len(shape) + d)
                steps[d] = spans[strides[d]]
                spans.setdefault(strides[d] * shape[d], steps[d] * sizes[d])
        self._layouts.append([*sizes, *steps])
        return sizes, steps

    def _symbol(self, hint: int, place: int) -> Any:
        if hint < 2:
            return hint
        source = ConstantSource(f"x{len(self._layouts)}_{place}")
        symbol = self.shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        self._sources[str(symbol)] = len(self._layouts), place
        self.shape_env.hints[str(symbol)] = hint
        return self.shape_env.create_symintnode(symbol, hint=hint, source=source)

    def finish(self, layouts: Sequence[Sequence[int]]) -> Sizes | None:
        """Keeps what the recording has assumed, and gives the sizes that it was made with."""
        for checks in self.shape_env.deferred_runtime_asserts.values():
            self._answers.update((expression(check.expr), True) for check in checks)
        self._layouts = [[frozen(number) for number in layout] for layout in self._layouts]
        del self.shape_env
        return self.sizes_for(layouts)

    def sizes_for(self, layouts: Sequence[Sequence[int]]) -> Sizes | None:
        """Each layout is a tensor's sizes and then its strides. None if they do not fit."""
        if any(len(a) != len(b) for a, b in zip(layouts, self._layouts, strict=True)):
            return None
        symbols = {name: layouts[i][place] for name, (i, place) in self._sources.items()}
        sizes = Sizes(symbols)
        try:
            fits = (
                min(symbols.values(), default=2) >= 2
                and all(sizes.all(a) == b for a, b in zip(self._layouts, layouts, strict=True))
                and all(question.at(symbols) == given for question, given in self._answers.items())
            )
        except ZeroDivisionError:
            return None
        return sizes if fits else None
