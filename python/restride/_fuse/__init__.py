"""`rs.fuse`: finds the trace that a call needs, or has one made."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from restride import _core, _internal
from restride._fuse import spellings
from restride._fuse.arguments import Call, as_tuple, is_tensor, leaves
from restride._fuse.arrays import TracedArray
from restride._fuse.state import State
from restride._fuse.tracer import OwnCall
from restride._recording import FOLLOWED, torch_modes

MOST_VARIANTS = 64
MOST_CALLS = 4096  # of a variant: a server sees a few thousand lengths


class _Variant:
    """The function with one state of all that it reaches, but for the tensors."""

    def __init__(self, state: State) -> None:
        self.guard = state.guard
        self.calls: dict[Any, Call] = {}
        self.recordings: list[Any] = []  # PyTorch's, which serve many lengths


class fuse:
    """Runs a function of views, pads, cats, pointwise math and reductions as one pass."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"fuse: got a {type(fn).__name__}; it must be a function")
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._variants: list[_Variant] = []  # replaced and never changed, so threads can share it

    def __get__(self, instance: object, owner: object = None) -> Any:
        if instance is None:
            return self
        torch = sys.modules.get("torch")
        is_compiling = torch is not None and torch.compiler.is_dynamo_compiling()
        return (functools.partial if is_compiling else MethodType)(self, instance)

    def __reduce__(self) -> Any:
        return fuse, (self._fn,)

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            # Dynamo runs an import for real, and this one tells it what restride's functions are.
            import restride.torch.compile._dynamo  # noqa: F401

            return self._inline(args, kwargs, out)
        modes = torch and torch_modes(torch)
        places = () if out is None else as_tuple(out)
        root = (self._fn, args, kwargs)
        if modes is not FOLLOWED:
            for variant in self._variants:
                tensors = variant.guard.match(root)
                if tensors is None:
                    continue
                call = variant.calls.get((_internal.signature(tensors + places), modes))
                if call is not None:
                    return call.run(tensors, places, out)
                break
        if _is_followed((args, kwargs), modes):
            return self._inline(args, kwargs, out)
        call, tensors = self._prepare(root, out, modes)
        return call.run(tensors, places, out)

    def explain(self, /, *args: Any, out: Any = None, **kwargs: Any) -> _core.Explanation:
        """How that call would run. Runs nothing."""
        torch = sys.modules.get("torch")
        call, tensors = self._prepare((self._fn, args, kwargs), out, torch and torch_modes(torch))
        explanation = call.explain(tensors, as_tuple(out))
        if call.is_only_for is None:
            return explanation
        return _internal.annotated(explanation, f"traced at each call: {call.is_only_for}")

    def _inline(self, args: Any, kwargs: Any, out: Any) -> Any:
        """It becomes part of whatever is following its caller."""
        result = self._fn(*args, **kwargs)
        if out is None:
            return result
        for place, value in zip(as_tuple(out), as_tuple(result), strict=True):
            _core.copy(place, value)
        return out

    def _prepare(self, root: Any, out: Any, modes: Any) -> tuple[Call, tuple[Any, ...]]:
        places = as_tuple(out)
        if out is not None and not places:
            raise ValueError("fuse: out is empty; give a tensor for each result")
        variant, tensors = self._find(root)
        state = None
        if variant is None:
            state = State(root)
            variant, tensors = _Variant(state), state.tensors
        key = _internal.signature(tensors + places), modes
        call = variant.calls.get(key)
        for recording in variant.recordings:
            call = call or recording.call_for(tensors, places, modes)
        if call is None:
            state = state or State(root)
            call = self._trace(variant, state, places, modes)
            call.is_only_for = call.is_only_for or state.objection(root)
        if call.is_only_for is None:
            if len(variant.calls) >= MOST_CALLS:
                variant.calls = dict(list(variant.calls.items())[MOST_CALLS // 4 :])
            variant.calls[key] = call
            if variant not in self._variants:
                self._variants = [variant, *self._variants[: MOST_VARIANTS - 1]]
        return call, tensors

    def _find(self, root: Any) -> tuple[_Variant | None, tuple[Any, ...]]:
        for variant in self._variants:
            if (tensors := variant.guard.match(root)) is not None:
                return variant, tensors
        return None, ()

    def _trace(self, variant: _Variant, state: State, places: Any, modes: Any) -> Call:
        if not state.num_arguments:
            raise ValueError("fuse: got no tensor; give at least one")
        if not state.has_torch_argument:
            try:
                return OwnCall(state, places)
            except spellings.NeedsTorch:
                state.restore()
        from restride.torch.compile._function import trace

        # A function that is traced for each new number gains nothing from serving all lengths.
        is_settled = variant in self._variants or len(self._variants) < 4
        return trace(state, places, modes, variant.recordings if is_settled else None)


def _is_followed(arguments: Any, modes: Any) -> bool:
    """Whether a tracer or a subclass has to see each op."""
    torch = sys.modules.get("torch")
    for value in leaves(arguments):
        if type(value) in (_internal.Traced, TracedArray):
            return True
        if torch is None or not is_tensor(value) or not isinstance(value, torch.Tensor):
            continue
        if modes is FOLLOWED or type(value) not in (torch.Tensor, torch.nn.Parameter):
            return True
    return False
