"""Random permutations and slices, so that no shape can be tuned for."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import restride as rs
from restride._bench.measure import PlainCopies, Row, Settings, check_equal, race, random_bytes

DTYPES = (np.uint8, np.uint16, np.uint32, np.uint64, np.complex128)
LINE_BYTES = 64
MOST_GROWTH = 5  # of the source over the smallest result


@dataclass(frozen=True)
class View:
    dtype: Any
    shape: tuple[int, ...]
    slices: tuple[slice, ...]
    order: tuple[int, ...]

    @property
    def source_bytes(self) -> int:
        return math.prod(self.shape) * int(np.dtype(self.dtype).itemsize)

    def of(self, buffer: Any) -> Any:
        whole = buffer[: self.source_bytes].view(self.dtype).reshape(self.shape)
        return whole[self.slices].transpose(self.order)

    def __str__(self) -> str:
        index = ",".join(
            f"{size}" if s == slice(0, size, 1) else f"{size}[{s.start}:{s.stop}:{s.step}]"
            for size, s in zip(self.shape, self.slices, strict=True)
        )
        return f"{np.dtype(self.dtype).itemsize} B ({index}) {''.join(map(str, self.order))}"


def random_view(rng: random.Random, least_bytes: int) -> View:
    """A third of the dimensions are cropped, and one in twelve has a step of 2."""
    while True:
        dtype = rng.choice(DTYPES)
        elements = least_bytes / np.dtype(dtype).itemsize
        weights = [rng.uniform(0.15, 1) for _ in range(rng.randint(2, 6))]
        sizes = [max(2, round(elements ** (weight / sum(weights)))) for weight in weights]
        if rng.random() < 0.25:  # powers of two alias in the caches
            sizes = [1 << round(math.log2(size)) for size in sizes]
        shape, slices = [], []
        for size in sizes:
            step = 2 if rng.random() < 1 / 12 else 1
            before, after = (
                (rng.randint(0, 3), rng.randint(0, 3)) if rng.random() < 1 / 3 else (0, 0)
            )
            shape.append(before + size * step + after)
            slices.append(slice(before, before + size * step, step))
        view = View(
            dtype, tuple(shape), tuple(slices), tuple(rng.sample(range(len(sizes)), len(sizes)))
        )
        if (
            elements <= math.prod(sizes) <= 2 * elements
            and view.source_bytes <= MOST_GROWTH * least_bytes
        ):
            return view


def _touched_bytes(view: View) -> int:
    """Memory is read in whole cache lines, so those count."""
    marks = np.zeros(-(-view.source_bytes // LINE_BYTES) * LINE_BYTES, np.uint8)
    view.of(marks)[...] = 1
    return LINE_BYTES * int(
        np.count_nonzero(np.bitwise_or.reduce(marks.view(np.uint64).reshape(-1, LINE_BYTES // 8).T))
    )


def run(settings: Settings) -> Iterator[Row]:
    least_bytes = 1 << 18 if settings.quick else 64_000_000 * settings.scale
    buffer = random_bytes(MOST_GROWTH * least_bytes)
    copies = PlainCopies((MOST_GROWTH + 2) * least_bytes)
    rng = random.Random(0)
    for _ in range(10 if settings.quick else 200):
        view = random_view(rng, least_bytes)
        array = view.of(buffer)
        ours = partial(rs.contiguous, array)
        check_equal(str(view), ours(), array)
        moved = _touched_bytes(view) + array.nbytes
        yield Row(
            str(view), race({"restride": ours, **copies.contenders(moved)}, 5), moved_bytes=moved
        )
