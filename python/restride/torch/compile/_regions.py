"""A region of a compiled graph, which restride runs as one fused function."""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Node

from restride import _internal
from restride._core import get_num_threads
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
        symbols: dict[str, Any],  # with their sizes in the first call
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
        return trace.run_in_graph(tensors)

    def expected_trace(self) -> Any:
        """For the sizes that the graph was made from, or None. Its tensors are never touched."""
        if None in self._symbols.values():
            return None
        sizes = Sizes(self._symbols)
        try:
            tensors = tuple(
                torch.empty_strided(
                    sizes.all(x.shape), sizes.all(x.strides), dtype=x.dtype, device="cpu"
                )
                for x in self.inputs.values()
            )
            return _internal.Trace(functools.partial(self._lower, sizes), tensors, ())
        except (ValueError, RuntimeError):  # refused, or larger than the host's memory
            return None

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


def load_kernels(regions: Iterable[Region]) -> None:
    """Side by side, because compiling one for a GPU takes a second or two."""
    loads = {}
    with ThreadPoolExecutor(get_num_threads()) as pool:
        for region in regions:
            device = next(iter(region.outputs.values())).device
            if device.type == "cuda" and (trace := region.expected_trace()):
                key = device, *trace.fingerprint()
                if key not in loads:  # if it fails, so will the region's call, which then says why
                    loads[key] = pool.submit(trace.load_kernels, str(device))
