"""Timing work on a GPU. PyTorch makes the data, checks the results and reads the clock."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import restride as rs
from restride._bench.measure import Row, Settings, Work, race, torch

DEVICE = "cuda:0"
HEAD_START_CYCLES = 2_000_000  # about a millisecond
EVICTING_BYTES = 256 << 20


def device_seconds(work: Work) -> float:
    """No contender finds its data in the cache from the one before. The GPU then spins while the
    host enqueues, as it would be busy with earlier work in a model."""
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    torch.zeros(EVICTING_BYTES, dtype=torch.uint8, device=DEVICE)
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def random_bits(shape: Sequence[int], dtype: Any) -> Any:
    """Floats are ordinary numbers, since a compiled peer may rewrite a NaN."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(*shape, dtype=dtype, device=DEVICE)
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(0, 256, size, dtype=torch.uint8, device=DEVICE).view(dtype)


def check_equal(case: str, ours: Any, reference: Any) -> None:
    if ours.dtype != reference.dtype or not torch.equal(ours, reference):
        raise rs.Error(f"bench: restride's result for {case!r} differs from the reference")


def peers(
    function: Callable[..., Any], inputs: Sequence[Any], settings: Settings
) -> dict[str, Work]:
    contenders: dict[str, Work] = {"torch": partial(function, *inputs)}
    if settings.compile:
        torch.compiler.reset()
        contenders["torch.compile"] = partial(torch.compile(function, dynamic=False), *inputs)
    return contenders


def beside_the_copy(case: str, contenders: Mapping[str, Work], moved: int, rounds: int = 21) -> Row:
    source = random_bits((max(moved // 32, 1) * 4,), torch.int32)
    target = torch.empty_like(source)
    copies: dict[str, Work] = {
        "copy by restride": partial(rs.copy, target, source),
        "copy by torch": partial(target.copy_, source),
    }
    return Row(case, race({**contenders, **copies}, rounds, device_seconds), moved_bytes=moved)
