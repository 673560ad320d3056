"""What the torch.compile backend makes of a model."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from restride import _core
from restride._text import format_bytes, format_table
from restride.torch.compile import _regions
from restride.torch.compile._backend import backend
from restride.torch.compile._recorder import tensors_in
from restride.torch.compile._steps import Sizes, frozen


@dataclass(frozen=True)
class RegionReport:
    ops: tuple[str, ...]  # PyTorch's names
    is_backward: bool
    unfused_bytes: int  # that those ops would read and write one by one
    explanation: _core.Explanation | None
    reason: str = ""  # why it has none, so that PyTorch runs it after all

    @property
    def bytes_saved(self) -> int:
        return self.unfused_bytes - self.explanation.bytes if self.explanation else 0

    def _cells(self) -> tuple[str, ...]:
        counts = Counter(self.ops)
        ops = ", ".join(f"{n} {name}" if n > 1 else name for name, n in counts.items())
        way = "backward" if self.is_backward else "forward"
        if self.explanation is None:
            return way, "", "", "", "", f"{ops}; left to PyTorch: {self.reason}"
        widths = sorted({width for move in self.explanation.widths for width in move})
        moved, saved = format_bytes(self.explanation.bytes), format_bytes(max(self.bytes_saved, 0))
        return way, str(self.explanation.passes), "/".join(map(str, widths)), moved, saved, ops


@dataclass(frozen=True, repr=False)
class ModelReport:
    regions: tuple[RegionReport, ...]  # in the order in which they ran

    @property
    def bytes_saved(self) -> int:
        return sum(region.bytes_saved for region in self.regions)

    def __repr__(self) -> str:
        ops = sum(len(region.ops) for region in self.regions)
        rows = Counter(region._cells() for region in self.regions)
        table = [["times", "", "passes", "widths", "moved", "saved", "ops"]]
        table += [[str(count), *cells] for cells, count in rows.items()]
        return (
            f"regions {len(self.regions)}, ops {ops}, "
            f"saved {format_bytes(max(self.bytes_saved, 0))}\n"
            f"{format_table(table, right=(0, 2, 4, 5))}"
        )


def _bytes_of(node: Any, sizes: Sizes) -> int:
    """An element that is broadcast counts once."""
    total = 0
    for x in tensors_in([own.meta["val"] for own in (node, *node.all_input_nodes)]):
        shape, strides = (sizes.all(map(frozen, numbers)) for numbers in (x.shape, x.stride()))
        total += x.itemsize * math.prod(n for n, step in zip(shape, strides, strict=True) if step)
    return total


def explain(model: Any, args: Any, kwargs: Any) -> ModelReport:
    regions = []
    is_backward = False

    def watch(region: Any, trace: Any, sizes: Sizes, tensors: tuple[Any, ...]) -> None:
        nodes = [node for node in region.nodes if isinstance(node.target, torch._ops.OpOverload)]
        ops = tuple(node.target.overloadpacket.__name__ for node in nodes)
        unfused = sum(_bytes_of(node, sizes) for node in nodes)
        if isinstance(trace, str):
            regions.append(RegionReport(ops, is_backward, unfused, None, trace))
        else:
            regions.append(RegionReport(ops, is_backward, unfused, trace.explain(tensors, ())))

    def need_gradients(values: Any) -> list[Any]:
        return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.requires_grad]

    _regions.watchers.append(watch)
    try:
        results = need_gradients(torch.compile(model, backend=backend)(*args, **kwargs))
        parameters = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
        inputs = need_gradients((parameters, args, kwargs))
        is_backward = True
        if results and inputs:
            tangents = [torch.ones_like(x) for x in results]
            torch.autograd.grad(results, inputs, tangents, allow_unused=True)
    finally:
        _regions.watchers.remove(watch)
    return ModelReport(tuple(regions))
