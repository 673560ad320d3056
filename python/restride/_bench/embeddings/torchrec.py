"""TorchRec's whole forward pass, with restride behind FBGEMM's ops and without."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import restride.torch as rst
from restride._bench.embeddings.fbgemm import load_fbgemm
from restride._bench.measure import (
    OnThreads,
    Row,
    Settings,
    Work,
    check_equal,
    cold_seconds,
    race_on_threads,
    torch,
)


def _forward(model: Any, batches: list[Any]) -> Any:
    # A batch caches what it has worked out, so each call gets new ones.
    with torch.no_grad():
        return model(*(type(x)(x.keys(), x.values(), lengths=x.lengths()) for x in batches))


def run(settings: Settings) -> Iterator[Row]:
    load_fbgemm()
    from restride._bench.embeddings import torchrec_model

    tables, rows, size = (2, 100, 8) if settings.quick else (16, 100_000, 512)
    batches = [
        torchrec_model.batch(name, tables, rows, size, ids)
        for name, ids in (("bag", 20), ("seq", 4))
    ]
    for sharding in ("table_wise", "row_wise"):
        model = torchrec_model.sharded_model(sharding, tables, rows, 128)
        ours, theirs = (partial(_forward, model, batches) for _ in range(2))
        expected = theirs()
        rst.accelerate_fbgemm()
        for own, other in zip(ours(), expected, strict=True):
            check_equal(sharding, own, other)

        def timer(work: Work, ours: Work = ours) -> float:
            rst.accelerate_fbgemm(isinstance(work, OnThreads) and work.work is ours)
            return cold_seconds(work)

        case, rounds = sharding.replace("_", "-"), 3 if settings.quick else 21
        yield from race_on_threads(case, ours, "FBGEMM", {"itself": theirs}, rounds, timer)
