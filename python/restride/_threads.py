"""Daemon threads that call PyTorch.

One that is still inside PyTorch when Python shuts down aborts the process. That includes the
destructors that run after it has done its job and woken the main thread. So they are joined first.
"""

import atexit
import collections
import os
import threading
import time
import weakref
from collections.abc import Callable

SECONDS_AT_EXIT = 5
IDLE_SECONDS = 1


class BackgroundThread(threading.Thread):
    def __init__(self, target: Callable[[], object]) -> None:
        super().__init__(target=target, daemon=True)


class Workers:
    """Runs jobs, which do not raise, on up to `most` threads. With one, they run in order.

    Python's own pool is joined before the exit handlers that would end its jobs' waits.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._reset()
        _all_workers.add(self)

    def _reset(self) -> None:
        self._jobs: collections.deque[Callable[[], object]] = collections.deque()
        self._changed = threading.Condition()
        self._threads: set[threading.Thread] = set()
        self._idle = 0

    def has_this_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def submit(self, job: Callable[[], object]) -> None:
        with self._changed:
            self._jobs.append(job)
            if len(self._jobs) > self._idle and len(self._threads) < self._most:
                thread = BackgroundThread(self._serve)
                self._threads.add(thread)
                thread.start()
            self._changed.notify()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._idle += 1
                self._changed.wait_for(lambda: self._jobs or _exiting.is_set(), IDLE_SECONDS)
                self._idle -= 1
                if not self._jobs:
                    self._threads.remove(threading.current_thread())
                    return
                job = self._jobs.popleft()
            job()
            del job


_all_workers: weakref.WeakSet[Workers] = weakref.WeakSet()
_exiting = threading.Event()


def _forget_threads() -> None:
    for workers in _all_workers:
        workers._reset()


os.register_at_fork(after_in_child=_forget_threads)


@atexit.register
def _join_all() -> None:
    _exiting.set()
    for workers in _all_workers:
        with workers._changed:
            workers._changed.notify_all()
    deadline = time.monotonic() + SECONDS_AT_EXIT
    for thread in threading.enumerate():
        if isinstance(thread, BackgroundThread):
            thread.join(max(deadline - time.monotonic(), 0))
