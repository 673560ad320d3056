"""`rs.fuse` on PyTorch's tensors: from a recording to the call for given layouts."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from restride import _core, _internal
from restride._fuse.arguments import Call
from restride._fuse.state import State
from restride.torch.compile._gradients import Derivative, Differentiable
from restride.torch.compile._steps import Lowering, Sizes, Value, mapped, needed_for
from restride.torch.compile._tracing import Recording, Tracer, layout_of

MOST_RECORDINGS = 32
MOST_SYMBOLIC_TENSORS = 64  # with more, symbols cost more than they are likely to save


class Program:
    """What is the same for all layouts: the steps that count, and where the results come from."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.written = [entry for entry in recording.inputs if entry.value.is_written]
        self.derivative = recording.backward and Derivative(recording, recording.backward)
        self.steps, used = needed_for(
            recording.steps, [*recording.results, *(entry.value for entry in self.written)]
        )
        if self.derivative:
            used |= self.derivative.owners
        # The first says on which device, and in which library, the results are.
        first, *others = recording.inputs
        self.inputs = [first, *(entry for entry in others if entry.value in used)]


class TorchCall(Call):
    def __init__(self, program: Program, sizes: Sizes, tensors: Any, places: Any) -> None:
        recording = program.recording
        self._program, self.sizes, self._pack = program, sizes, recording.pack
        self.is_only_for = recording.is_only_for
        numbers = [entry.number for entry in program.inputs]
        self._takes_all = numbers == list(range(len(tensors)))
        inputs = self._inputs(tensors)
        self._derivative = program.derivative
        if self._derivative and places:
            raise ValueError("fuse: a result requires a gradient, so the call cannot have an out")
        self._detaches = torch.is_grad_enabled() and any(map(_requires_grad, inputs))
        # Views of PyTorch's tensors are made by PyTorch, which then knows what they view.
        is_torch = all(isinstance(x, torch.Tensor) for x in inputs)
        self._outputs = recording.results
        if is_torch and not places:
            self._outputs = recording.outputs
            _check_devices(self._outputs, inputs[0].device)
        self._is_direct = self._outputs == recording.results
        self._made = list(self._outputs)
        if self._derivative:
            self._made += [entry.value for entry in program.written]
        with torch.no_grad():
            self.trace = _internal.Trace(self._lower, inputs, places)
        self._differentiable = self._derivative and Differentiable(
            self._derivative, sizes, self.trace, [x.value for x in program.inputs], self._made
        )

    def _inputs(self, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        if self._takes_all:
            return tensors
        return tuple(
            entry.constant if entry.number is None else tensors[entry.number]
            for entry in self._program.inputs
        )

    def _lower(self, traced: list[Any]) -> list[Any]:
        program, lowering = self._program, Lowering(traced[0], self.sizes)
        copied_back = []
        for entry, given in zip(program.inputs, traced, strict=True):
            # Under autograd PyTorch makes the writes, and a constant has to stay as it is.
            if self._derivative or (entry.number is None and self.is_only_for is None):
                lowering.define(entry.value, given)
            elif not lowering.adopt(entry.value, given) and entry.value.is_written:
                copied_back.append((given, entry.value))
        for step in program.steps:
            lowering.run(step)
        for given, value in copied_back:
            given.copy_(lowering[value])
        if self._outputs is program.recording.results:
            return [lowering[value] for value in self._made]
        results = [
            lowering[value]._with_strides(self.sizes.all(value.strides))
            if value in program.recording.keeps_strides
            else lowering[value].clone()
            for value in self._made
        ]
        return results + (self._derivative.statistics(lowering) if self._derivative else [])

    def run(self, tensors: tuple[Any, ...], places: tuple[Any, ...], out: Any) -> Any:
        inputs = tensors if self._takes_all else self._inputs(tensors)
        if self._differentiable:
            made = self._run_differentiably(self._differentiable, inputs)
        elif self._detaches:
            with torch.no_grad():
                made = self.trace.run(inputs, places)
        else:
            made = self.trace.run(inputs, places)
        if places:
            return out
        if self._is_direct:
            return self._pack(made)
        known = dict(zip([entry.value for entry in self._program.inputs], inputs, strict=True))
        known.update(zip(self._outputs, made, strict=True))
        return self._pack([self._view(value, known) for value in self._program.recording.results])

    def _run_differentiably(self, function: Differentiable, inputs: tuple[Any, ...]) -> Any:
        program, count = self._program, len(self._outputs)
        if not program.written:
            return function(inputs)
        # The backward may need what is about to be overwritten.
        given = dict(zip([entry.value for entry in program.inputs], inputs, strict=True))
        _check_apart(inputs, [given[entry.value] for entry in program.written])
        kept = [_twin(x) if value.is_written else x for value, x in given.items()]
        made = function(kept)
        for entry, value in zip(program.written, made[count:], strict=True):
            if entry.number is not None or self.is_only_for is not None:
                with torch.set_grad_enabled(entry.is_tracked):
                    given[entry.value].copy_(value)
        return made[:count]

    def _view(self, value: Value, known: dict[Value, Any]) -> Any:
        missing = []
        last = value
        while last not in known:
            assert last.viewed is not None
            missing.append((last, last.viewed))
            last = last.viewed.parent
        for own, view in reversed(missing):
            args, kwargs = mapped(self.sizes.of, (view.args, view.kwargs))
            with torch.set_grad_enabled(view.records_gradient and torch.is_grad_enabled()):
                result = view.op(known[view.parent], *args, **kwargs)
            known[own] = result if view.index is None else result[view.index]
        return known[value]

    def explain(self, tensors: tuple[Any, ...], places: tuple[Any, ...]) -> _core.Explanation:
        with torch.no_grad():
            return self.trace.explain(self._inputs(tensors), places)

    def fingerprint(self) -> Any:
        """Equal for calls that do the same."""
        views = [
            [self.sizes.all(numbers) for numbers in (value.shape, value.strides, [value.offset])]
            for value in self._program.recording.results
            if value not in self._outputs
        ]
        shapes = [(self.sizes.all(value.shape), value.dtype) for value in self._made]
        return self.trace.fingerprint(), views, shapes, [x.number for x in self._program.inputs]


def _requires_grad(x: Any) -> bool:
    return getattr(x, "requires_grad", False)


def _twin(x: Any) -> Any:
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def _check_devices(outputs: Sequence[Value], device: Any) -> None:
    for value in outputs:
        if value.device != device:
            raise ValueError(
                f"fuse: a result is on {value.device}; it must be on the device of the first "
                f"tensor, {device}"
            )


def _check_apart(inputs: Sequence[Any], written: Sequence[Any]) -> None:
    counts = Counter(x.untyped_storage().data_ptr() for x in inputs)
    if any(counts[x.untyped_storage().data_ptr()] > 1 for x in written if x.numel()):
        raise ValueError(
            "fuse: the function needs a gradient, and writes to an input whose storage another "
            "shares; pass one tensor, and take the views inside the function"
        )


def _kind_of(tensor: Any) -> Any:
    if isinstance(tensor, torch.Tensor):
        return tensor.dtype, tensor.device, tensor.requires_grad
    return _core.asarray(tensor).dtype


def _layouts_of(tensors: Sequence[Any]) -> list[tuple[int, ...]]:
    return [(*shape, *strides) for shape, strides in map(layout_of, tensors)]


class AnyLength:
    """A recording with symbols for the arguments' sizes. Without a program, the attempt failed."""

    def __init__(self, state: State, places: Any, modes: Any, fixed: TorchCall) -> None:
        from restride.torch.compile._lengths import Lengths

        self._kinds = modes, [_kind_of(x) for x in state.tensors]
        self._lengths = Lengths()
        self._program: Program | None = None
        # A function can tell a symbol from an int, or fail on one. Each length is then traced.
        fakes_log = logging.getLogger("torch._subclasses.fake_tensor")
        was_disabled, fakes_log.disabled = fakes_log.disabled, True
        try:
            program = Program(Tracer(state, self._lengths).trace())
            sizes = self._lengths.finish(_layouts_of(state.tensors))
            if sizes is None or program.recording.is_only_for or state.objection(state.root):
                return
            call = TorchCall(program, sizes, state.tensors, places)
        except Exception:
            return
        finally:
            fakes_log.disabled = was_disabled
            state.restore()
        if call.fingerprint() == fixed.fingerprint():
            self._program = program

    def call_for(self, tensors: tuple[Any, ...], places: Any, modes: Any) -> Call | None:
        if self._program is None or self._kinds != (modes, [_kind_of(x) for x in tensors]):
            return None
        sizes = self._lengths.sizes_for(_layouts_of(tensors))
        return None if sizes is None else TorchCall(self._program, sizes, tensors, places)


def trace(state: State, places: Any, modes: Any, recordings: list[Any] | None) -> Call:
    """Adds to `recordings` one for other lengths."""
    call = TorchCall(Program(Tracer(state).trace()), Sizes({}), state.tensors, places)
    if (
        recordings is not None
        and len(recordings) < MOST_RECORDINGS
        and state.num_arguments <= MOST_SYMBOLIC_TENSORS
        and call.is_only_for is None
        and state.objection(state.root) is None
    ):
        recordings.append(AnyLength(state, places, modes, call))
    return call
