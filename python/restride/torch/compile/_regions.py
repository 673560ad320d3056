"""A region of a compiled graph, which restride runs as one fused function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from restride import _internal
from restride.torch.compile._steps import SYMBOLIC, Lowering, Sizes, Step, Value, frozen, needed_for

MOST_TRACES = 4096
# Each hears of every region that runs, with its trace, or why it has none, and its inputs.
watchers: list[Callable[["Region", Any, Sizes, tuple[Any, ...]], None]] = []


class Region:
    def __init__(
        self,
        nodes: Sequence[Node],
        steps: list[Step],
        inputs: dict[Node, Value],
        outputs: dict[Node, Value],
        symbols: list[str],
    ) -> None:
        self.nodes, self.inputs, self.outputs = nodes, inputs, outputs
        self._steps, _ = needed_for(steps, outputs.values())
        self._symbols = symbols
        self._traces: dict[Any, Any] = {}
        self.__name__ = "fused"  # for the graph's code

    def __call__(self, tensors: tuple[Any, ...], lengths: tuple[int, ...]) -> Any:
        key = _internal.signature(tensors), lengths
        trace = self._traces.get(key) or self._trace(key, tensors, lengths)
        for watcher in watchers:
            watcher(self, trace, self._sizes(lengths), tensors)
        if type(trace) is str:
            return self._run_unfused(tensors, self._sizes(lengths))
        return trace.run(tensors, ())

    def _sizes(self, lengths: tuple[int, ...]) -> Sizes:
        return Sizes(dict(zip(self._symbols, lengths, strict=True)))

    def _trace(self, key: Any, tensors: tuple[Any, ...], lengths: tuple[int, ...]) -> Any:
        """The reason, if restride cannot take these tensors."""
        try:
            trace: Any = _internal.Trace(
                functools.partial(self._lower, self._sizes(lengths)), tensors, ()
            )
        except ValueError as error:
            trace = str(error)
        if len(self._traces) >= MOST_TRACES:
            self._traces = dict(list(self._traces.items())[MOST_TRACES // 4 :])
        self._traces[key] = trace
        return trace

    def _lower(self, sizes: Sizes, traced: list[Any]) -> list[Any]:
        lowering = Lowering(traced[0], sizes)
        for value, given in zip(self.inputs.values(), traced, strict=True):
            if given.shape != sizes.all(value.shape):
                raise ValueError(f"an input has shape {given.shape}, and the graph expects another")
            lowering.define(value, given)
        for step in self._steps:
            lowering.run(step)
        return [
            lowering[value]._with_strides(sizes.all(value.strides))
            for value in self.outputs.values()
        ]

    def _run_unfused(self, tensors: tuple[Any, ...], sizes: Sizes) -> list[Any]:
        known = dict(zip(self.inputs, tensors, strict=True))

        def value_of(node: Node) -> Any:
            if isinstance(node.meta["val"], (*SYMBOLIC, int, float)):
                return sizes.of(frozen(node.meta["val"]))
            if node not in known:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
                known[node] = node.target(*args, **kwargs)
            return known[node]

        for node in self.nodes:
            value_of(node)
        return [known[node] for node in self.outputs]
