"""Both ends of rs.spawn. Ranks are fresh interpreters: OpenMP and CUDA do not survive a fork."""

import contextlib
import io
import json
import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from importlib.machinery import PathFinder
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle

import restride as rs
from restride import _internal

# Once a rank has failed, the others have this long to notice and to end.
GRACE_SECONDS = 5.0
START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from restride._spawn import serve; serve(int(sys.argv.pop()))"
)


class RankTraceback(Exception):
    """Where in its own process a rank's error came from."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, rs.Tensor):
            return _load_tensor, (obj.numpy(),)
        return super().reducer_override(obj)


def _load_tensor(array: Any) -> rs.Tensor:
    return rs.asarray(array)


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def _dump_function(fn: Callable[..., Any]) -> bytes:
    """A module that was loaded from a path, as pytest may do, cannot be imported by name."""
    name = getattr(fn, "__module__", None) or ""
    module = sys.modules.get(name)
    if module is None or name == "__main__" or PathFinder.find_spec(name.partition(".")[0]):
        return _dumps(fn)
    cloudpickle.register_pickle_by_value(module)
    try:
        return _dumps(fn)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _end_with_parent(connection: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        connection.recv_bytes()
    os._exit(1)


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    name, rank, size, timeout, function = connection.recv()
    threading.Thread(target=_end_with_parent, args=(connection,), daemon=True).start()
    group = None
    try:
        # Joining first lets the others notice if loading the function fails.
        group = _internal.connect_by_name(name, rank, size, timeout)
        result = pickle.loads(function)(group)
        _internal.finish_device_calls()
        report: tuple[bytes, str | None] = _dumps(result), None
    except BaseException as error:
        try:
            pickle.loads(dumped := _dumps(error))
        except Exception:
            dumped = _dumps(rs.Error(f"spawn: rank {rank} raised {error!r}"))
        report = dumped, f"in rank {rank}:\n{traceback.format_exc().rstrip()}"
    connection.send(report)
    if group is not None:
        _internal.C10d(group).abort()


class _Rank:
    def __init__(self, number: int, size: int) -> None:
        self.number = number
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    START,
                    str(theirs.fileno()),
                    json.dumps(list(map(str, sys.path))),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"LOCAL_RANK": str(number), "LOCAL_WORLD_SIZE": str(size)},
            )
        self.result: Any = None
        self.error: BaseException | None = None
        self.has_vanished = False

    def collect(self) -> bool:
        """Whether it has reported or ended."""
        has_ended = self.process.poll() is not None
        if not has_ended and not self.connection.poll():
            return False
        try:
            # A child of its own may keep the connection open.
            if not self.connection.poll():
                raise EOFError
            value, trace = self.connection.recv()
        except (EOFError, OSError):
            status = self.process.wait()
            how = f"exited with status {status}"
            if status < 0:
                how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
            self.error = rs.PeerLostError(f"spawn: rank {self.number} {how}")
            self.has_vanished = True
            return True
        if trace is None:
            self.result = pickle.loads(value)
        else:
            self.error = pickle.loads(value)
            self.error.__cause__ = RankTraceback(trace)
        return True

    def follows_another(self) -> bool:
        return isinstance(self.error, rs.PeerLostError) and not self.has_vanished


def _collect(ranks: list[_Rank]) -> list[_Rank]:
    """Gives those that failed, in that order."""
    running, failed, deadline = ranks, [], float("inf")
    while running and time.monotonic() < deadline:
        wait([rank.connection for rank in running], timeout=0.1)
        done = [rank for rank in running if rank.collect()]
        running = [rank for rank in running if rank not in done]
        failed += [rank for rank in done if rank.error is not None]
        if failed:
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    # They may still have output to flush.
    deadline = min(deadline, time.monotonic() + 6 * GRACE_SECONDS)
    for rank in ranks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            rank.process.wait(max(deadline - time.monotonic(), 0))
    return failed


def run_ranks(fn: Callable[..., Any], size: int, timeout: float) -> list[Any]:
    function, name = _dump_function(fn), secrets.token_hex(16)
    ranks: list[_Rank] = []
    try:
        ranks.extend(_Rank(number, size) for number in range(size))
        for rank in ranks:
            with contextlib.suppress(ConnectionError):
                rank.connection.send((name, rank.number, size, timeout, function))
        failed = _collect(ranks)
    finally:
        for rank in ranks:
            rank.process.kill()
        for rank in ranks:
            rank.process.wait()
            rank.connection.close()
    for rank in sorted(failed, key=_Rank.follows_another):
        if rank.error is not None:
            raise rank.error
    return [rank.result for rank in ranks]
