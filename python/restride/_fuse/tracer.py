"""restride's own tracer, for every library's arrays but PyTorch's."""

import sys
from typing import Any

from restride import _core, _internal
from restride._fuse.arguments import Call, is_tensor, substituted, unpacked
from restride._fuse.arrays import TracedArray, unwrapped
from restride._fuse.state import State

_RANDOM = ("rand", "bernoulli", "normal", "multinomial", "dropout", "poisson", "uniform")


class OwnCall(Call):
    def __init__(self, state: State, places: tuple[Any, ...]) -> None:
        self._count = state.num_arguments
        inputs = state.tensors[: self._count]
        self._same: dict[int, int] = {}  # results that are an input itself
        self._scalars: list[int] = []

        def trace(traced: list[Any]) -> list[Any]:
            numpy = sys.modules.get("numpy")
            stand_ins = [
                TracedArray(value) if numpy and isinstance(given, numpy.ndarray) else value
                for given, value in zip(inputs, traced, strict=True)
            ]
            fn, *arguments = state.root
            args, kwargs = substituted(
                arguments, dict(zip(map(id, inputs), stand_ins, strict=True))
            )
            results, self._pack = unpacked(
                fn(*args, **kwargs), lambda x: type(x) is _internal.Traced or is_tensor(x)
            )
            numbers = {id(value): i for i, value in enumerate(stand_ins)}
            for i, result in enumerate(results):
                if id(result) in numbers:
                    self._same[i] = numbers[id(result)]
                elif type(result) is TracedArray and result.is_scalar:
                    self._scalars.append(i)
            return [unwrapped(result) for result in results]

        self._trace = _internal.Trace(trace, inputs, places)
        # What is computed without an input is computed at once, unseen.
        if len(state.tensors) > self._count or state.captures_an_argument:
            self.is_only_for = "it uses a captured ndarray or tensor"
        elif state.uses_torch and any(name.startswith(_RANDOM) for name in state.names):
            self.is_only_for = "it may draw random numbers"

    def run(self, tensors: tuple[Any, ...], places: tuple[Any, ...], out: Any) -> Any:
        results = self._trace.run(tensors[: self._count], places)
        if places:
            return out
        for i, number in self._same.items():
            results[i] = tensors[number]
        for i in self._scalars:
            results[i] = results[i][()]
        return self._pack(results)

    def explain(self, tensors: tuple[Any, ...], places: tuple[Any, ...]) -> _core.Explanation:
        return self._trace.explain(tensors[: self._count], places)
