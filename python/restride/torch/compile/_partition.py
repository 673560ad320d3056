"""Cuts a graph of ATen ops into regions that restride fuses, and the ops between them."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node

from restride.torch.compile._recorder import (
    Recorder,
    Unsupported,
    is_view,
    tensors_in,
    written_by,
)
from restride.torch.compile._regions import Region
from restride.torch.compile._steps import Expression, Step, Value, flat


def _hinted_size(value: Any) -> int:
    size = value.numel() if isinstance(value, torch.Tensor) else 0
    return int(size if isinstance(size, int) else size.node.hint or 0)


class _Recorded:
    """The steps of each node that restride takes, and what each view is a view of."""

    def __init__(self, graph: Graph, fake_mode: Any) -> None:
        self.steps: dict[Node, list[Step]] = {}
        self.values: dict[Node, Any] = {}
        self.owners: dict[Node, Node] = {}  # of the views
        self.symbols: dict[str, tuple[Node, int | None]] = {}  # an input, or one of its sizes
        self.hints: dict[str, int | None] = {}
        self._recorder = Recorder(fake_mode, is_eager_like=True)
        for node in graph.nodes:
            if node.op == "placeholder":
                self._find_symbols(node)
            if node.op != "call_function" or not self._add(node):
                result = node.meta.get("val")
                if isinstance(result, FakeTensor) and result.layout == torch.strided:
                    self.values[node] = Value(result)

    def _find_symbols(self, node: Node) -> None:
        given = node.meta.get("val")
        sizes = enumerate(given.shape) if isinstance(given, torch.Tensor) else [(None, given)]
        for dim, size in sizes:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                self.symbols.setdefault(str(size.node.expr), (node, dim))
                self.hints[str(size.node.expr)] = size.node.hint

    def _add(self, node: Node) -> bool:
        op, result = node.target, node.meta.get("val")
        if op is operator.getitem:
            whole, index = node.args
            if whole not in self.values or self.values[whole][index] is None:
                return False
            self.values[node] = self.values[whole][index]
            if whole in self.owners:
                self.owners[node] = self.owners[whole]
            else:
                self.steps[node] = []
            return True
        if not isinstance(op, torch._ops.OpOverload) or written_by(op) or not tensors_in(result):
            return False
        # Its offset counts from the start of a storage, which may differ from call to call.
        if op.overloadpacket is torch.ops.aten.as_strided:
            return False
        recorder = self._recorder
        for source in node.all_input_nodes:
            if source in self.values:
                recorder.bind(source.meta["val"], self.values[source])
            elif "val" not in source.meta or tensors_in(source.meta["val"]):
                return False
        shape_env = recorder.fake_mode.shape_env
        guards = len(shape_env.guards) if shape_env else 0
        recorder.steps = []
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
        try:
            recorder.add(op, args, kwargs, result)
        except Unsupported:
            return False
        values = [None if x is None else recorder[x] for x in flat(result)]
        # Nothing checks an assumption that is made while a backward is compiled.
        assumes = shape_env and len(shape_env.guards) > guards
        if assumes or not symbols_of(recorder.steps, values) <= self.symbols.keys():
            return False
        self.values[node] = values if isinstance(result, tuple | list) else values[0]
        if is_view(op):
            self.owners[node] = self.owners.get(node.args[0], node.args[0])
        else:
            self.steps[node] = recorder.steps
        return True


def symbols_of(steps: Iterable[Step], values: Iterable[Value | None]) -> set[str]:
    numbers = [x for step in steps for x in flat((step.args, step.kwargs, step.results))]
    names: set[str] = set()
    for number in (*numbers, *values):
        while isinstance(number, Value):
            names.update(*(x.symbols for x in number.expressions()))
            number = number.viewed and number.viewed.parent
        if isinstance(number, Expression):
            names |= number.symbols
    return names


class _Scheduler:
    """Copies the graph in its order, but puts off fused ops until another op needs one. Its region
    then takes all that is ready and shares memory traffic with it."""

    def __init__(self, graph: Graph, recorded: _Recorded) -> None:
        self._recorded = recorded
        self.graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._fused: set[Node] = set()
        self._order = {node: i for i, node in enumerate(graph.nodes)}
        self._sources: dict[Node, list[Node]] = {}
        self._users: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        for node in graph.nodes:
            if node not in recorded.owners:
                owners = (recorded.owners.get(x, x) for x in node.all_input_nodes)
                self._sources[node] = list(dict.fromkeys(owners))
                for source in self._sources[node]:
                    self._users[source].append(node)
        writes = [node for node in graph.nodes if self._may_write(node)]
        waiting: list[Node] = []
        for node in graph.nodes:
            # No fused op moves across a write.
            self._limit = self._order[writes[0]] if writes else len(self._order)
            if node in recorded.steps:
                waiting.append(node)
            elif node not in recorded.owners:
                if writes and node is writes[0]:
                    for earlier in reversed(waiting):
                        self._make(earlier)
                    waiting, writes = [], writes[1:]
                self._copy(node)

    @staticmethod
    def _may_write(node: Node) -> bool:
        if isinstance(node.target, torch._ops.OpOverload):
            return bool(written_by(node.target))
        return isinstance(node.target, torch._ops.HigherOrderOperator)

    def _copy(self, node: Node) -> Node:
        if node in self._recorded.steps:
            self._make(node)
        if node not in self._copies:
            self._copies[node] = self.graph.node_copy(node, self._copy)
        return self._copies[node]

    def _is_number(self, node: Node) -> bool:
        return "val" in node.meta and not tensors_in(node.meta["val"])

    def _with_ancestors(self, node: Node, members: set[Node]) -> set[Node] | None:
        """What it would add to a region, or None if it has to wait for an op of PyTorch's."""
        found, pending = set(), [node]
        while pending:
            own = pending.pop()
            if own in found or own in members or own in self._copies or self._is_number(own):
                continue
            if own not in self._recorded.steps or self._order[own] > self._limit:
                return None
            found.add(own)
            pending += self._sources[own]
        return found

    def _make(self, node: Node) -> None:
        if node in self._copies or node in self._fused:
            return
        members = self._with_ancestors(node, set())
        assert members is not None
        pending = list(members)
        while pending:
            own = pending.pop()
            size = _hinted_size(own.meta["val"])
            shared = [x for x in self._sources[own] if 2 * _hinted_size(x.meta.get("val")) >= size]
            for source in (own, *(x for x in shared if not self._is_number(x))):
                for user in self._users[source]:
                    if user not in self._fused:
                        added = self._with_ancestors(user, members) or set()
                        members |= added
                        pending += added
        self._add_region(sorted(members, key=self._order.__getitem__))

    def _add_region(self, nodes: list[Node]) -> None:
        recorded, members = self._recorded, set(nodes)
        sources = (x for node in nodes for x in self._sources[node] if x not in members)
        inputs = {x: recorded.values[x] for x in sources if not self._is_number(x)}
        if not inputs:  # only factories
            for node in nodes:
                del recorded.steps[node]
            for node in nodes:
                self._copy(node)
            return
        self._fused |= members
        outputs = {
            node: recorded.values[node]
            for node in nodes
            if any(user not in members for user in self._users[node])
        }
        if not outputs:
            return
        steps = [step for node in nodes for step in recorded.steps[node]]
        names = sorted(symbols_of(steps, [*inputs.values(), *outputs.values()]))
        symbols = {name: recorded.hints[name] for name in names}
        call = self.graph.call_function(
            Region(nodes, steps, inputs, outputs, symbols),
            (tuple(map(self._copy, inputs)), tuple(map(self._length, symbols))),
        )
        for i, node in enumerate(outputs):
            self._copies[node] = self.graph.call_function(operator.getitem, (call, i))

    def _length(self, symbol: str) -> Node:
        node, dim = self._recorded.symbols[symbol]
        if dim is None:
            return self._copy(node)
        return self.graph.call_method("size", (self._copy(node), dim))


def partitioned(module: GraphModule) -> GraphModule:
    results = (x for node in module.graph.nodes for x in tensors_in(node.meta.get("val")))
    fake = next((x for x in results if isinstance(x, FakeTensor)), None)
    if fake is None:
        return module
    scheduler = _Scheduler(module.graph, _Recorded(module.graph, fake.fake_mode))
    return GraphModule(module, scheduler.graph)
