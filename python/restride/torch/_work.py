"""restride's handles as PyTorch's."""

import atexit
import contextlib
import queue
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from restride import _core
from restride._threads import BackgroundThread


class InvalidArgument(RuntimeError, ValueError):
    """PyTorch's backends raise either, depending on the check and the version."""


class _Completer:
    """The thread that completes futures, in order, and so runs their callbacks."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def add(self, future: Any) -> None:
        # A callback may wait for a collective of its own, as PowerSGD's does.
        if threading.current_thread() is self._thread:
            future.set_result(None)
            return
        with self._lock:
            self._queue.put(future)
            if self._thread is None:
                self._thread = BackgroundThread(self._serve)
                self._thread.start()

    def wake(self) -> None:
        """An idle thread ends at once."""
        self._queue.put(None)

    def _serve(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                while (future := self._queue.get(timeout=1)) is not None:
                    future.set_result(None)
                    del future
            with self._lock:
                if self._queue.empty():
                    self._thread = None
                    return


_completer = _Completer()
atexit.register(_completer.wake)


class Work(dist.Work):  # type: ignore[misc]
    def __init__(
        self,
        pending: Sequence[_core.Work],
        outputs: list[Any],
        watcher: threading.Thread | None = None,
    ) -> None:
        super().__init__()
        self._pending = pending
        self._outputs = outputs
        self._watcher = watcher
        self._future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self._pending:
            try:
                work.wait(timeout.total_seconds() if timeout else None)
            except (ValueError, IndexError) as error:
                raise InvalidArgument(*error.args) from None
        if self._watcher is not None:
            self._watcher.join()
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._pending)

    def exception(self) -> RuntimeError | None:
        try:
            if self.is_completed():
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Any]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        if self._future is None:
            start = torch.futures.Future()
            # An error that a callback raises reaches C++ as one; set_exception's does not.
            self._future = start.then(lambda _: self.result())
            if self._pending:
                _completer.add(start)
            else:
                start.set_result(None)
        return self._future

    def _source_rank(self) -> int | None:
        return self._pending[0].source

    source_rank = _source_rank
