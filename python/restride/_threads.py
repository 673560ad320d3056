"""Daemon threads that call PyTorch.

One that is still inside PyTorch when Python shuts down aborts the process. That includes the
destructors that run after it has done its job and woken the main thread. So they are joined first.
"""

import atexit
import threading
import time
from collections.abc import Callable

SECONDS_AT_EXIT = 5


class BackgroundThread(threading.Thread):
    def __init__(self, target: Callable[[], object]) -> None:
        super().__init__(target=target, daemon=True)


@atexit.register
def _join_all() -> None:
    deadline = time.monotonic() + SECONDS_AT_EXIT
    for thread in threading.enumerate():
        if isinstance(thread, BackgroundThread):
            thread.join(max(deadline - time.monotonic(), 0))
