"""Timing contenders side by side."""

import importlib
import importlib.util
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import restride as rs
from restride._bench.cold import evict_caches, wait_for_idle_workers

Work = Callable[[], object]

torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None


@dataclass(frozen=True)
class Settings:
    scale: int
    quick: bool
    compile: bool


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median
    spread: float  # the interquartile range, as a share of the median


@dataclass
class Row:
    """One case. Ratios are to `baseline`, one of the timings; without one, times stand alone."""

    case: str
    timings: dict[str, Timing]
    baseline: str | None = "copy"
    moved_bytes: int = 0
    notes: dict[str, float] = field(default_factory=dict)

    def ratio(self, contender: str) -> float:
        reference = self.timings[self.baseline].seconds if self.baseline else 1.0
        return self.timings[contender].seconds / reference


def seconds_of(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@dataclass(frozen=True)
class OnThreads:
    """Work that `cold_seconds` runs with this many of restride's and PyTorch's threads."""

    count: int
    work: Work

    def __call__(self) -> object:
        return self.work()


def set_threads(count: int) -> None:
    rs.set_num_threads(count)
    if torch is not None:
        torch.set_num_threads(count)


def cold_seconds(work: Work) -> float:
    usual = rs.get_num_threads()
    wait_for_idle_workers()
    evict_caches()
    if not isinstance(work, OnThreads) or work.count == usual:
        return seconds_of(work)
    set_threads(work.count)
    try:
        return seconds_of(work)
    finally:
        set_threads(usual)


def summarize(samples: list[float]) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(median, (high - low) / median)


def slowest_seconds(g: rs.Group, device: str, work: Work) -> float:
    """Until the last process and its GPU are done."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    g.barrier()
    start = time.perf_counter()
    work()
    wait()
    return float(g.all_reduce(np.array(time.perf_counter() - start), "max"))


def race(
    contenders: Mapping[str, Work], rounds: int, timer: Callable[[Work], float] = cold_seconds
) -> dict[str, Timing]:
    """Contenders take turns in shuffled order, so that a noisy moment hits them all. Those named
    "X by ..." count as one, X, with the time of the fastest."""
    order = random.Random(0)  # the same in every rank
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)):
            samples[name].append(timer(contenders[name]))
    ways: dict[str, list[Timing]] = {}
    for name, seconds in samples.items():
        ways.setdefault(name.partition(" by ")[0], []).append(summarize(seconds[1:]))
    return {name: min(timings, key=lambda t: t.seconds) for name, timings in ways.items()}


def race_on_threads(
    case: str,
    ours: Work,
    peer: str,
    ways: Mapping[str, Work],
    rounds: int,
    timer: Callable[[Work], float] = cold_seconds,
) -> list[Row]:
    """A row with one thread on each side, and one with all. There the peer has the best of its
    `ways`, and of the first of them on one thread."""
    threads = rs.get_num_threads()
    contenders: dict[str, Work] = {
        "ours alone": OnThreads(1, ours),
        "alone": OnThreads(1, next(iter(ways.values()))),
    }
    if threads > 1:
        contenders["ours"] = OnThreads(threads, ours)
        contenders |= {f"all by {name}": OnThreads(threads, way) for name, way in ways.items()}
    timings = race(contenders, rounds, timer)
    pairs = {1: (timings["ours alone"], timings["alone"])}
    if threads > 1:
        best = min(timings["all"], timings["alone"], key=lambda t: t.seconds)
        pairs[threads] = timings["ours"], best
    return [
        Row(case, {"restride": own, peer: other}, peer, notes={"threads": count})
        for count, (own, other) in pairs.items()
    ]


def allocate(size_bytes: int) -> rs.Tensor:
    """Bytes from the allocator that users' tensors come from."""
    if torch is None:
        return rs.asarray(np.empty(size_bytes, np.uint8))
    return rs.asarray(torch.empty(size_bytes, dtype=torch.uint8))


def random_bytes(size_bytes: int, seed: int = 0) -> Any:
    result = allocate(size_bytes).numpy()
    generator = np.random.default_rng(seed)
    for start in range(0, size_bytes, 1 << 24):
        piece = result[start : start + (1 << 24)]
        piece[:] = generator.bit_generator.random_raw(len(piece) // 8 + 1).view(np.uint8)[
            : len(piece)
        ]
    return result


class PlainCopies:
    """The physical limit: contiguous copies that read and write a given total of bytes."""

    def __init__(self, most_bytes: int) -> None:
        self._src = allocate(most_bytes // 2 + 64).fill_(1)
        self._ours = rs.empty(self._src.shape, "uint8").fill_(0)
        self._theirs = allocate(len(self._src)).fill_(0)

    def contenders(self, moved_bytes: int) -> dict[str, Work]:
        size = max(moved_bytes // 8, 1) * 4
        src, ours, theirs = self._src[:size], self._ours[:size], self._theirs[:size]
        result: dict[str, Work] = {"copy by restride": lambda: rs.copy(ours, src)}
        if torch is not None:
            a, b = (torch.from_dlpack(t).view(torch.int32) for t in (theirs, src))
            result["copy by torch"] = lambda: a.copy_(b)
        return result


def check_equal(case: str, ours: Any, reference: Any) -> None:
    """Bit for bit."""
    a, b = (np.ascontiguousarray(rs.asarray(x).numpy()) for x in (ours, reference))
    if a.shape != b.shape or not np.array_equal(
        a.reshape(-1).view(np.uint8), b.reshape(-1).view(np.uint8)
    ):
        raise rs.Error(f"bench: restride's result for {case!r} differs from the reference")
