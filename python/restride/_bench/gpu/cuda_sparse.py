"""The other sparse ops on a GPU, beside a copy of as many bytes as their tensors have."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import restride as rs
from restride._bench.embeddings.sparse import cases, tensors_in
from restride._bench.gpu.cuda_measure import DEVICE, beside_the_copy, check_equal
from restride._bench.measure import Row, Settings, torch


def _on_gpu(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_gpu(item) for item in value]
    return value.to(DEVICE) if torch.is_tensor(value) else value


def sparse(settings: Settings) -> Iterator[Row]:
    for case, name, arguments in cases(settings):
        function = getattr(rs.sparse, name)
        work = partial(function, *_on_gpu(arguments))
        expected = tensors_in(function(*arguments))
        for own, other in zip(tensors_in(work()), expected, strict=True):
            check_equal(case, own.cpu(), other)
        moved = sum(x.nbytes for x in tensors_in([arguments, expected]))
        yield beside_the_copy(case, {"restride": work}, moved, 3 if settings.quick else 11)
