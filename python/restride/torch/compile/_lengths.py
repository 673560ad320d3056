"""Inputs whose sizes are symbols, so that one recording serves every length."""

from collections.abc import Sequence
from typing import Any

from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from restride.torch.compile._steps import Expression, Sizes, expression, frozen


class Lengths:
    def __init__(self) -> None:
        self.shape_env = ShapeEnv()
        self._sources: dict[str, tuple[int, int]] = {}  # a tensor, and one of its numbers
        self._layouts: list[Any] = []
        self._guards: list[Expression] = []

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
        return self.shape_env.create_symintnode(symbol, hint=hint, source=source)

    def finish(self, layouts: Sequence[Sequence[int]]) -> Sizes | None:
        """Keeps what the recording has assumed, and gives the sizes that it was made with."""
        env = self.shape_env
        assumed = [guard.expr for guard in env.guards]
        assumed += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
        self._guards = [expression(expr) for expr in dict.fromkeys(assumed)]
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
                and all(map(sizes.of, self._guards))
            )
        except ZeroDivisionError:
            return None
        return sizes if fits else None
