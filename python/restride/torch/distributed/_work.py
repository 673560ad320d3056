"""restride's handles as PyTorch's."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from restride import _core
from restride._threads import Workers


class InvalidArgument(RuntimeError, ValueError):
    """PyTorch's backends raise either, depending on the check and the version."""


# Messages end in any order, so none waits behind another.
FOR_MESSAGES = Workers(most=1 << 16)
# While `_unwrapped` is looking, it has the attribute `found`.
_search = threading.local()


def is_enqueued(pending: Sequence[_core.Work]) -> bool:
    return all(work.is_enqueued() for work in pending)


class Work(dist.Work):  # type: ignore[misc]
    def __init__(
        self,
        pending: Sequence[_core.Work],
        outputs: list[Any],
        completer: Workers = FOR_MESSAGES,
        watcher: threading.Thread | None = None,
    ) -> None:
        """`completer` completes its future, and so runs the callbacks."""
        super().__init__()
        self._pending = pending
        self._outputs = outputs
        self._completer = completer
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
        if hasattr(_search, "found"):
            _search.found = self
            return torch.futures.Future()
        if self._future is None:
            # With devices, callbacks run on streams of their own, which waiters then follow.
            devices = {x.device for x in self._outputs if x.device.type != "cpu"}
            start = torch.futures.Future(devices=list(devices))
            # An error that a callback raises reaches C++ as one; set_exception's does not.
            self._future = start.then(lambda _: self.result())
            # A callback may wait for a collective of its own, as PowerSGD's does.
            if is_enqueued(self._pending) or self._completer.has_this_thread():
                start.set_result(None)
            else:
                self._completer.submit(lambda: start.set_result(None))
        return self._future

    def _source_rank(self) -> int | None:
        return self._pending[0].source

    source_rank = _source_rank


def _unwrapped(work: Any) -> Work | None:
    _search.found = None
    with contextlib.suppress(RuntimeError):  # another backend's, which has no future
        work.get_future()
    found: Work | None = vars(_search).pop("found")
    return found


@functools.cache
def reach_through_wrappers() -> None:
    """PyTorch wraps the Work of a Python backend, and passes on only `wait` and `get_future`.

    So a loop on `is_completed` would never end. This finds the Work through `get_future`.
    """

    def forwarding(original: Callable[[Any], Any], own: Callable[[Work], Any]) -> Any:
        return lambda work: own(found) if (found := _unwrapped(work)) else original(work)

    for name in (
        "is_completed",
        "is_success",
        "exception",
        "result",
        "_source_rank",
        "source_rank",
    ):
        setattr(dist.Work, name, forwarding(getattr(dist.Work, name), getattr(Work, name)))
