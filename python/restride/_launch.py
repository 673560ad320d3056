"""Makes groups of processes. Heavy imports wait until they are needed."""

import contextlib
import importlib.util
import os
import sys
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


def _is_child_of_a_rank() -> bool:
    """Whether a Python program that is itself this rank, such as a trainer, has started us."""
    names = b"RANK LOCAL_RANK WORLD_SIZE TORCHELASTIC_RUN_ID OMPI_COMM_WORLD_RANK PMI_RANK".split()
    names += [b"SLURM_PROCID", b"SLURM_STEP_ID"]
    process = os.getppid()
    with contextlib.suppress(OSError):
        while process > 1:
            with open(f"/proc/{process}/environ", "rb") as file:
                theirs = dict(own.partition(b"=")[::2] for own in file.read().split(b"\0"))
            if any(theirs.get(name) != os.environb.get(name) for name in names):
                return False
            if os.path.basename(os.readlink(f"/proc/{process}/exe")).startswith("python"):
                return True
            with open(f"/proc/{process}/stat", "rb") as file:
                process = int(file.read().rpartition(b")")[2].split()[1])
    return False


def join_launched_commands() -> _core.Group | None:
    """The group of the copies of this command that a launcher has started, if there are several."""
    try:
        size = _internal.launched_job()[1]
    except ValueError:  # stray variables, which no launcher has set
        return None
    # `srun --pty` gives its shell to one task alone.
    if size == 1 or "SLURM_PTY_PORT" in os.environ or _is_child_of_a_rank():
        return None
    import threading

    hint = f"restride: waiting for all {size} ranks; to do without the others, add --alone"
    reminder = threading.Timer(20, print, [hint], {"file": sys.stderr})
    reminder.start()
    try:
        return init()
    except (RuntimeError, ValueError) as error:  # PyTorch's store raises its own
        cause = str(error).partition("\n")[0]
        raise _core.Error(f"{cause}; to do without the other ranks, add --alone") from error
    finally:
        reminder.cancel()


def spawn(fn: Callable[[_core.Group], Result], n: int, timeout: float = 600) -> list[Result]:
    """Runs `fn(group)` in `n` new processes, and returns their results by rank.

    `fn` and the results are pickled with cloudpickle. If a rank fails, the first cause is raised.
    """
    _internal.check_spawn(n, timeout)
    if not callable(fn):
        raise TypeError(f"spawn: fn has type {type(fn).__name__}; it must be callable")
    from restride._spawn import run_ranks

    return run_ranks(fn, n, timeout)
