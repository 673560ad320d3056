"""Groups whose ranks meet through a PyTorch store, with Gloo between their hosts."""

import atexit
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from restride import _core
from restride._threads import BackgroundThread

# Gloo closes every connection when one wait times out, so restride keeps the time itself.
FOREVER = timedelta(days=3650)
# No group receives on it.
UNUSED_TAG = 1


class _Request:
    """Gloo cannot poll a message, nor be interrupted, so a thread waits for each."""

    def __init__(self, group: Any, peer: int, post: Callable[[], Any]) -> None:
        self._group, self._peer = group, peer
        self._done = threading.Event()
        self._error: RuntimeError | None = None
        try:
            work = post()
        except RuntimeError as error:
            self._error = error
            self._done.set()
        else:
            _under_way.add(self)
            BackgroundThread(lambda: self._finish(work)).start()

    def _finish(self, work: Any) -> None:
        try:
            work.wait(FOREVER)
        except RuntimeError as error:
            self._error = error
        _under_way.discard(self)
        self._done.set()

    def wait(self, seconds: float) -> bool:
        is_done = self._done.wait(seconds)
        if self._error is not None:
            raise ConnectionError(f"Gloo: {str(self._error).rpartition('] ')[2]}")
        return is_done

    def break_off(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._group.recv([torch.empty(1)], self._peer, UNUSED_TAG).wait(
                timedelta(milliseconds=1)
            )


_under_way: set[_Request] = set()


@atexit.register
def _break_off_requests() -> None:
    """So that their threads end before Python does."""
    for request in list(_under_way):
        request.break_off()


class _Transport:
    name = "Gloo"

    def __init__(self, group: Any) -> None:
        self._group = group

    def _post(self, method: Any, buffer: _core.Tensor, peer: int, tag: int) -> _Request:
        return _Request(self._group, peer, lambda: method([torch.from_dlpack(buffer)], peer, tag))

    def send(self, buffer: _core.Tensor, peer: int, tag: int) -> _Request:
        return self._post(self._group.send, buffer, peer, tag)

    def recv(self, buffer: _core.Tensor, peer: int, tag: int) -> _Request:
        return self._post(self._group.recv, buffer, peer, tag)


def _gather(store: Any, own: str, rank: int, size: int, timeout: float) -> list[str]:
    keys = [str(other) for other in range(size)]
    store.set(keys[rank], own)
    # The store's own wait would ignore Ctrl-C, and not say who is missing.
    start = time.monotonic()
    while not store.check(keys):
        waited = time.monotonic() - start
        missing = [key for key in keys if not store.check([key])] if waited > timeout else []
        if missing:
            raise _core.TimeoutError(
                f"init: rank {', '.join(missing[:8])} did not join within {timeout} s"
            )
        time.sleep(min(waited / 4 + 1e-4, 0.05))
    return [store.get(key).decode() for key in keys]


def connect(store: Any, rank: int, size: int, timeout: float) -> _core.Group:
    """Involves only the group's own ranks."""
    # A launcher's store outlives groups and restarts, and so do their keys.
    prefix = f"restride/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    prefix += f"/{store.add(f'{prefix}/joins of {rank}', 1)}"
    stores = (dist.PrefixStore(f"{prefix}/{number}", store) for number in itertools.count())
    limit = timedelta(seconds=min(timeout, FOREVER.total_seconds()))
    return _core.connect_by_gathering(
        rank,
        size,
        timeout,
        lambda own: _gather(next(stores), own, rank, size, timeout),
        lambda: _Transport(dist.ProcessGroupGloo(next(stores), rank, size, limit)),
    )


_stores: list[Any] = []


def connect_by_environment(rank: int, size: int, timeout: float) -> _core.Group:
    # Rank 0 may serve the store, and the others still read it when that one is done.
    if not _stores:
        limit = timedelta(seconds=min(timeout, 1e6))
        _stores.append(next(dist.rendezvous("env://", rank, size, timeout=limit))[0])
    return connect(_stores[0], rank, size, timeout)
