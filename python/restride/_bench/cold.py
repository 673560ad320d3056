"""The same start for every sample, whoever ran before: idle workers, and nothing in the caches."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import restride as rs

LEAST_BYTES = 128 << 20
LONGEST_SPIN_MS = 100


def _cache_bytes() -> int:
    """Of all the last-level caches together."""
    caches = Path("/sys/devices/system/cpu").glob("cpu*/cache/index3")
    sizes = {(c / "shared_cpu_list").read_text(): (c / "size").read_text() for c in caches}
    return sum(int(size.rstrip("K\n")) << 10 for size in sizes.values())


@cache
def _evictor(processes: int) -> tuple[ThreadPoolExecutor, list[Any]]:
    threads = rs.get_num_threads()
    words = max(2 * _cache_bytes(), LEAST_BYTES) // 8 // processes // threads
    return ThreadPoolExecutor(threads), [np.ones(words, np.float64) for _ in range(threads)]


def wait_for_idle_workers() -> None:
    """OpenMP's workers spin for a while after a job, on the cores of whoever comes next."""
    for _ in range(LONGEST_SPIN_MS // 2):
        before = time.process_time()
        time.sleep(0.002)
        if time.process_time() - before < 0.0005:
            return


def evict_caches(processes: int = 1) -> None:
    """By reading, so that no one inherits lines to write back. `processes` share the work."""
    pool, pieces = _evictor(processes)
    list(pool.map(np.max, pieces))
