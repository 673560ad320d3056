"""A training step on two checked devices, beside the same step on the CPU."""

import math
from collections.abc import Iterator

import restride as rs
import restride.torch as rst
from restride._bench.measure import Row, Settings, race
from restride._bench.transformer import trainer

# Width, batch and length.
SIZES = ((32, 4, 16), (64, 8, 32), (128, 8, 64), (256, 8, 128), (768, 4, 128))


def run(settings: Settings) -> Iterator[Row]:
    for size in SIZES[:1] if settings.quick else SIZES:
        with rst.simulate(devices=2):
            ours, theirs = trainer(["sim:0", "sim:1"], *size), trainer(["cpu", "cpu"], *size)
            if not all(math.isclose(ours(), theirs(), rel_tol=1e-5) for _ in range(2)):
                raise rs.Error("bench: the losses on simulated devices differ from the CPU's")
            timings = race({"restride": ours, "CPU": theirs}, 3 if settings.quick else 21)
        yield Row("width {}, {} x {} tokens".format(*size), timings, "CPU")
