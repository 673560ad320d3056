"""rs.Checkpoint."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

from restride import _core, _internal
from restride._checkpoint.sources import StrPath, open_source


class CheckpointTensor:
    """A stored tensor. Indexing it reads those elements into a new rs.Tensor; `[...]` reads all."""

    def __init__(self, checkpoint: _internal.Checkpoint, name: str) -> None:
        self._checkpoint = checkpoint
        self.name, self.shape, self.dtype = name, checkpoint.shape(name), checkpoint.dtype(name)

    def __getitem__(self, key: Any) -> _core.Tensor:
        keys = list(key) if isinstance(key, tuple) else [key]
        ellipses = [i for i, own in enumerate(keys) if own is Ellipsis]
        skipped = len(self.shape) + len(ellipses) - sum(own is not None for own in keys)
        if skipped < 0 or len(ellipses) > 1:
            raise IndexError(f"Checkpoint: {key!r} does not suit {self!r}")
        if ellipses:
            keys[ellipses[0] : ellipses[0] + 1] = [slice(None)] * skipped
        # Rising ranges are read, and the second index drops, adds and flips dimensions.
        ranges: list[tuple[int, int, int]] = []
        second: list[Any] = []
        for own in keys:
            if own is not None:
                taken = self._range(len(ranges), own)
                rising = taken if taken.step > 0 else taken[::-1]
                ranges.append((rising[0], rising[-1] + 1, rising.step) if rising else (0, 0, 1))
                own = (
                    slice(None, None, 1 if rising is taken else -1) if isinstance(own, slice) else 0
                )
            second.append(own)
        result = self._checkpoint.read(self.name, ranges)[tuple(second)]
        return result if min(result.strides, default=0) >= 0 else _core.contiguous(result)

    def _range(self, dim: int, key: Any) -> range:
        size = self.shape[dim]
        if isinstance(key, slice):
            taken = range(size)[key]
            return taken if len(taken) > 1 else range(taken.start, taken.start + len(taken))
        if isinstance(key, bool) or not hasattr(key, "__index__"):
            kinds = "an integer, a slice, None or '...'"
            raise TypeError(
                f"Checkpoint: an index has type {type(key).__name__}; it must be {kinds}"
            )
        if not -size <= (index := operator.index(key)) < size:
            raise IndexError(f"Checkpoint: {index} is outside dimension {dim} of {self!r}")
        return range(index % size, index % size + 1)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy as np

        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"CheckpointTensor({self.name!r}, shape={self.shape}, dtype={self.dtype!r})"


class Checkpoint(Mapping[str, CheckpointTensor]):
    """A model's tensors by name, in any format, layout and store. Opening it reads no values."""

    def __init__(
        self,
        src: StrPath,
        *,
        select: str | None = None,
        config: StrPath | None = None,
        revision: str | None = None,
        assume_complete: bool = False,
    ) -> None:
        source = open_source(src, select, config, revision, assume_complete)
        self._opened = _internal.Checkpoint(source.path, source.options)
        self._path, self._names = source.path, self._opened.names()
        self.layout = self._opened.layout

    def __getitem__(self, name: str) -> CheckpointTensor:
        if name not in self:
            raise KeyError(name)
        return CheckpointTensor(self._opened, name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._opened.contains(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"Checkpoint({self._path!r}, layout={self.layout!r}, {len(self)} tensors)"
