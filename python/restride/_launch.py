"""Makes groups of processes. Heavy imports wait until they are needed."""

import importlib.util
import os
from collections.abc import Callable
from typing import TypeVar

from restride import _core, _internal

Result = TypeVar("Result")


def init(timeout: float = 600) -> _core.Group:
    """The processes that torchrun, mpirun or srun started; without a launcher, this one alone.

    A call waits at most `timeout` seconds for another rank.
    """
    _internal.check_init(timeout)
    rank, size, is_mpi, spans_hosts = _internal.launched_job()
    may_span_hosts = size > 1 and not is_mpi and spans_hosts is not False
    if may_span_hosts and "MASTER_ADDR" in os.environ and importlib.util.find_spec("torch"):
        from restride._gloo import connect_by_environment

        return connect_by_environment(rank, size, timeout)
    return _internal.connect_launched(timeout)


def spawn(fn: Callable[[_core.Group], Result], n: int, timeout: float = 600) -> list[Result]:
    """Runs `fn(group)` in `n` new processes, and returns their results by rank.

    `fn` and the results are pickled with cloudpickle. If a rank fails, the first cause is raised.
    """
    _internal.check_spawn(n, timeout)
    if not callable(fn):
        raise TypeError(f"spawn: fn has type {type(fn).__name__}; it must be callable")
    from restride._spawn import run_ranks

    return run_ranks(fn, n, timeout)
