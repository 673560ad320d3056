"""The backward of a fused function, which is fused too."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from restride import _internal
from restride.torch.compile._steps import Lowering, Sizes, Step, Value, name_of, needed_for
from restride.torch.compile._tracing import Backward, Recording


def _giving_statistics(steps: list[Step]) -> Iterator[Step]:
    """The reductions, and the math on a total alone, such as a norm's rsqrt."""
    statistics: set[Value] = set()
    for step in steps:
        operands = step.operands()
        is_of_a_total = (
            len(operands) == len(step.results) == 1
            and operands[0] in statistics
            and operands[0].shape == step.results[0].shape
        )
        if step.reduces or is_of_a_total:
            statistics.update(step.results)
            if not any(value.is_written for value in step.results):
                yield step


class Derivative:
    """It keeps the inputs that it needs and the results of reductions, and computes the rest of
    the forward again, which costs no memory traffic."""

    def __init__(self, recording: Recording, backward: Backward) -> None:
        self.backward = backward
        computed, _ = needed_for(
            recording.steps, [*recording.results, *(x.value for x in recording.inputs)]
        )
        saved = set(map(id, _giving_statistics(computed)))
        self._steps, self.owners = needed_for(
            [*recording.steps, *backward.steps],
            backward.gradients.values(),
            lambda step: id(step) in saved,
        )
        self._statistics = [
            value
            for step in recording.steps
            for value in step.results
            if id(step) in saved and value in self.owners
        ]

    def statistics(self, lowering: Lowering) -> list[Any]:
        """Unrounded, as the forward has used them."""
        return [
            lowering[value]._promoted("float32")
            if value.dtype.is_floating_point and value.dtype.itemsize < 4
            else lowering[value].clone()
            for value in self._statistics
        ]

    def trace(
        self, sizes: Sizes, inputs: list[Value], has_tangent: list[bool], tensors: tuple[Any, ...]
    ) -> tuple[Any, list[Value]]:
        """`tensors` are the tangents that exist, those inputs and the statistics. Also gives the
        inputs that get a gradient."""
        tangents = self.backward.tangents
        live = {value for value, has in zip(tangents, has_tangent, strict=True) if has}
        given = [*(value for value in tangents if value in live), *inputs, *self._statistics]
        absent = set(tangents) - live
        reached: list[Value] = []

        def lower(traced: list[Any]) -> list[Any]:
            lowering = Lowering(traced[0], sizes)
            for value, own in zip(given, traced, strict=True):
                lowering.define(value, own._promoted(name_of(value.dtype)))
            for value in absent:
                lowering.define(value, lowering.full(value, 0))
            for step in self._steps:
                owners = {value.owner for value in step.operands()}
                if not live.isdisjoint(owners):
                    live.update(step.changed())
                elif not absent.isdisjoint(owners) and step.written is None:
                    # Autograd would not come here, and 0 times an infinite slope is not 0.
                    absent.update(step.results)
                    for value in step.results:
                        lowering.define(value, lowering.full(value, 0))
                    continue
                lowering.run(step)
            gradients = self.backward.gradients
            reached.extend(
                x for x, own in gradients.items() if own.owner in live or own.owner not in absent
            )
            return [_like(lowering[gradients[x]], sizes.all(x.strides)) for x in reached]

        return _internal.Trace(lower, tensors, ()), reached


def _like(gradient: Any, strides: tuple[int, ...]) -> Any:
    """Dense, and in its input's order, in which autograd keeps it without another copy."""
    dense, stride = [0] * len(strides), 1
    for d in sorted(range(len(strides)), key=lambda d: (strides[d] or 1 << 62, -d)):
        dense[d] = stride
        stride *= max(gradient.shape[d], 1)
    return gradient._with_strides(dense)


class Differentiable:
    """A call's forward, whose results are `made` and then the statistics, and its backwards."""

    def __init__(
        self,
        derivative: Derivative,
        sizes: Sizes,
        trace: Any,
        inputs: list[Value],
        made: list[Value],
    ) -> None:
        self._derivative, self._sizes, self._trace = derivative, sizes, trace
        self._inputs = inputs
        self._kept = [i for i, value in enumerate(inputs) if value in derivative.owners]
        places = {value: i for i, value in enumerate(made)}
        self._tangents = [places.pop(value) for value in derivative.backward.outputs]
        self._constant = list(places.values())
        self._count = len(made)
        self._backwards: dict[Any, Any] = {}  # by the tangents' layouts

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return _Function.apply(self, *inputs)

    def forward(self, ctx: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        results = self._trace.run(inputs, ())
        ctx.save_for_backward(*[inputs[i] for i in self._kept], *results[self._count :])
        ctx.set_materialize_grads(False)
        if self._constant:
            ctx.mark_non_differentiable(*[results[i] for i in self._constant])
        return tuple(results[: self._count])

    def backward(self, ctx: Any, gradients: tuple[Any, ...]) -> list[Any]:
        if torch.is_grad_enabled():
            raise ValueError(
                "fuse: create_graph is not supported; a fused function has only a first derivative"
            )
        tangents = [gradients[i] for i in self._tangents]
        has_tangent = [x is not None for x in tangents]
        results: list[Any] = [None] * len(self._inputs)
        if not any(has_tangent):
            return results
        tensors = (*[x for x in tangents if x is not None], *ctx.saved_tensors)
        key = _internal.signature(tensors), *has_tangent
        if key not in self._backwards:
            kept = [self._inputs[i] for i in self._kept]
            trace, reached = self._derivative.trace(self._sizes, kept, has_tangent, tensors)
            places = {value: i for i, value in enumerate(self._inputs)}
            self._backwards[key] = trace, [places[value] for value in reached]
        trace, numbers = self._backwards[key]
        for number, gradient in zip(numbers, trace.run(tensors, ()), strict=True):
            results[number] = gradient
        return results


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Differentiable, *inputs: Any) -> Any:
        ctx.call = call
        return call.forward(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, *ctx.call.backward(ctx, gradients)
