"""Records ATen ops on fake tensors as steps, with the ops that stand for others taken apart."""

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from restride.torch.compile import _rules
from restride.torch.compile._expansions import expansion_of
from restride.torch.compile._steps import (
    CONVERTING_VIEWS,
    Step,
    Value,
    View,
    flat,
    frozen,
    mapped,
    name_of,
)

MOST_DIMENSIONS = 16
_DTYPES = frozenset(
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float8_e4m3fn float8_e4m3fnuz "
    "float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float16 bfloat16 float32 float64 complex64 "
    "complex128".split()
)
# Queries that reach a mode because fake tensors answer them in Python.
_QUERIES = frozenset(
    "device layout dim size stride numel sym_size sym_stride sym_numel sym_storage_offset "
    "storage_offset is_contiguous sym_is_contiguous is_strides_like_format is_same_size "
    "is_non_overlapping_and_dense".split()
)


class Unsupported(Exception):
    """Its text names the op."""


def tensors_in(value: Any) -> list[Any]:
    return [x for x in flat(value) if isinstance(x, torch.Tensor)]


def is_query(op: Any) -> bool:
    return op.overloadpacket.__name__ in _QUERIES


def is_view(op: Any) -> bool:
    """Composite ones, such as reshape, may copy."""
    is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return (op.is_view or op is torch.ops.aten._unsafe_view.default) and not is_composite


@functools.cache
def written_by(op: Any) -> tuple[tuple[int, str], ...]:
    """The positions and names of the arguments."""
    arguments = enumerate(op._schema.arguments)
    return tuple((i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write)


@functools.cache
def _without_writes(op: Any) -> Any:
    """The op that returns what this one writes, in place or to `out`."""

    def inputs(overload: Any) -> list[str]:
        return [str(a.type) for a in overload._schema.arguments if not a.is_out]

    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((x for x in overloads if not written_by(x) and inputs(x) == inputs(op)), None)


class _Expanding(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.run(op, args, kwargs or {})


class Recorder:
    def __init__(self, fake_mode: Any, is_eager_like: bool) -> None:
        """With `is_eager_like`, narrow floats are rounded before they are compared."""
        self.fake_mode = fake_mode
        self.steps: list[Step] = []
        self._is_eager_like = is_eager_like
        self._values: dict[int, tuple[Any, Value]] = {}  # by the id of a fake, which is kept
        self._expansions = 0

    def bind(self, fake: Any, value: Value) -> Value:
        self._values[id(fake)] = fake, value
        return value

    def __getitem__(self, fake: Any) -> Value:
        return self._values[id(fake)][1]

    def fake_of(self, value: Value) -> Any:
        return next(fake for fake, own in self._values.values() if own is value)

    def knows(self, tensor: Any) -> bool:
        return id(tensor) in self._values

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Gives the op's fake results. After Unsupported, nothing has been recorded."""
        if is_query(op):
            return op(*args, **kwargs)
        if op is torch.ops.aten.lift_fresh.default and args[0].numel() == 1:
            number, options = args[0].item(), {"dtype": args[0].dtype, "device": args[0].device}
            return self.run(torch.ops.aten.full.default, (args[0].shape, number), options)
        self._check(op, args, kwargs)
        if written_by(op):
            return self._run_writing(op, args, kwargs)
        with self.fake_mode:
            if not (is_view(op) or _rules.rule_for(op)) and expansion_of(op) == op.decompose:
                result = None  # it may return a view, which only its parts can tell
            else:
                result = op(*args, **kwargs)
        # Such as the conjugate of a real tensor, which is the tensor itself.
        return result if self.knows(result) else self.add(op, args, kwargs, result)

    def add(self, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """An op whose fake results are known."""
        self._check(op, args, kwargs)
        for x in tensors_in(result):
            self._check_tensor(op, x)
        if is_view(op):
            self._add_view(op, args, kwargs, result)
        elif rule := _rules.rule_for(op):
            self._add_step(op, rule, args, kwargs, tensors_in(result))
        else:
            return self._expand(op, args, kwargs, result)
        return result

    def _check(self, op: Any, args: Any, kwargs: Any) -> None:
        is_known = is_view(op) or written_by(op) or _rules.rule_for(op) or expansion_of(op)
        if not is_known or torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported(op.overloadpacket.__name__)
        for x in tensors_in((args, kwargs)):
            self._check_tensor(op, x)
            if not self.knows(x):
                raise Unsupported(op.overloadpacket.__name__)

    def _check_tensor(self, op: Any, x: Any) -> None:
        name = op.overloadpacket.__name__
        if x.layout != torch.strided or x.is_nested or x.device.type == "meta":
            raise Unsupported(f"{name} of a tensor that is not dense, or has no memory")
        if name_of(x.dtype) not in _DTYPES or x.ndim > MOST_DIMENSIONS:
            raise Unsupported(f"{name} of {name_of(x.dtype)} with {x.ndim} dimensions")

    def _frozen(self, value: Any) -> Any:
        return mapped(lambda x: self[x] if isinstance(x, torch.Tensor) else frozen(x), value)

    def _add_view(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        parent, name = self[args[0]], op.overloadpacket.__name__
        converts = name in CONVERTING_VIEWS
        for i, fake in enumerate(tensors_in(result)):
            if fake.dtype != parent.dtype and not converts:
                raise Unsupported(f"{name} as another dtype")
            value = Value(fake)
            value.owner = parent.owner
            if not converts:
                value.base = parent.base
                value.offset = frozen(value.position - parent.base.position)
            value.viewed = View(
                parent,
                op,
                self._frozen(args[1:]),
                self._frozen(kwargs),
                i if isinstance(result, tuple | list) else None,
                torch.is_grad_enabled(),
                not torch._C._is_fwd_grad_enabled(),
            )
            self.bind(fake, value)

    def _add_step(self, op: Any, rule: Any, args: Any, kwargs: Any, results: list[Any]) -> None:
        name = op.overloadpacket.__name__
        if name in _rules.LIKE:
            args = (None, *args[1:])
        tensors = [*tensors_in((args, kwargs)), *results]
        if any(x.is_complex() for x in tensors) and name.rstrip("123d") not in _rules.TAKE_COMPLEX:
            raise Unsupported(f"{name} of complex numbers")
        if kwargs.get("pin_memory") or not all(map(self._has_known_size, results)):
            raise Unsupported(name)
        if name in _rules.COMPARISONS:
            kwargs = {"common": torch.result_type(*args), "rounds": self._is_eager_like}
        elif name in ("_to_copy", "convert_element_type"):
            args, kwargs = args[:1], {"rounds": not self._expansions}
        step = Step(
            name,
            rule,
            self._frozen(args),
            self._frozen(kwargs),
            [Value(x) for x in results],
            reduces=name in _rules.REDUCTIONS,
        )
        operands = step.operands()
        for value in operands:
            is_anywhere = value.owner.is_constant and not self._is_eager_like
            if value.device != step.results[0].device and not is_anywhere:
                raise Unsupported(f"a move to {step.results[0].device}")
        for fake, value in zip(results, step.results, strict=True):
            value.is_constant = all(x.owner.is_constant for x in operands)
            self.bind(fake, value)
        self.steps.append(step)

    @staticmethod
    def _has_known_size(x: Any) -> bool:
        return all(isinstance(size, int) or size.node.has_hint() for size in x.shape)

    def _expand(self, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        name, expansion = op.overloadpacket.__name__, expansion_of(op)
        assert expansion is not None
        before = len(self.steps)
        # An expansion widens narrow floats and narrows them again, which is no cast of the user's.
        is_inner = result is not None
        self._expansions += is_inner
        try:
            with _Expanding(self), torch.no_grad(), torch._C._DisableAutocast():
                parts = expansion(*args, **kwargs)
        except Unsupported:
            del self.steps[before:]
            if not is_inner:
                raise
            raise Unsupported(name) from None
        finally:
            self._expansions -= is_inner
        if not is_inner:
            return parts
        for fake, part in zip(flat(result), flat(parts), strict=True):
            if fake is None:
                continue
            if part is None or part.shape != fake.shape:
                # As for log_sigmoid's buffer, which only the op's own backward reads.
                self._add_step(torch.ops.aten.zeros.default, _rules.RULES["zeros"], (), {}, [fake])
            else:
                self._add_step(
                    torch.ops.aten.clone.default, _rules.RULES["clone"], [part], {}, [fake]
                )
        return result

    def _run_writing(self, op: Any, args: Any, kwargs: Any) -> Any:
        name, pure = op.overloadpacket.__name__, _without_writes(op)
        places = [kwargs[key] if key in kwargs else args[i] for i, key in written_by(op)]
        if pure is None or not all(isinstance(place, torch.Tensor) for place in places):
            raise Unsupported(name)
        if torch.Tag.inplace_view in op.tags:
            if not is_view(pure) or self[places[0]].owner.is_input:
                raise Unsupported(name)
            value = self[self.run(pure, args, kwargs)]
            with self.fake_mode:
                op(*args, **kwargs)
            self.bind(places[0], value)
            return places[0]
        outs = {key for _, key in written_by(op)}
        try:
            results = self.run(pure, args, {k: v for k, v in kwargs.items() if k not in outs})
        except Unsupported as error:
            is_about_pure = str(error) == pure.overloadpacket.__name__
            raise Unsupported(name if is_about_pure else str(error)) from None
        for place, result in zip(places, tensors_in(results), strict=True):
            if place.shape != result.shape or not torch.can_cast(result.dtype, place.dtype):
                raise ValueError(
                    f"{name}: the result is {name_of(result.dtype)} {tuple(result.shape)}; the "
                    f"tensor, {name_of(place.dtype)} {tuple(place.shape)}, cannot hold it"
                )
            target, value = self[place], self[result]
            self.steps.append(Step("copy_", _rules.write, [target, value], {}, [], target))
            target.owner.is_written = True
            target.owner.is_constant &= value.is_constant
        return places[0] if len(places) == 1 else tuple(places)
