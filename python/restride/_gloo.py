"""Groups whose ranks meet through a PyTorch store, with Gloo between their hosts."""

import atexit
import contextlib
import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from restride import _core, _internal
from restride._threads import Workers

# Gloo closes every connection when one wait times out, so restride keeps the time itself.
FOREVER = timedelta(days=3650)
# No group receives on it.
UNUSED_TAG = 1

_waiters = Workers(most=1 << 16)
# Gloo may still use their buffers.
_unfinished: set["_Request"] = set()


class _Request:
    """Gloo cannot poll a message, nor be interrupted, so another thread waits in our place.

    It moves the data by itself, so only a message that is being waited for takes a thread.
    """

    def __init__(self, group: Any, peer: int, post: Callable[[], Any]) -> None:
        self.group, self._peer = group, peer
        self._done: threading.Event | None = None
        self._error: RuntimeError | None = None
        try:
            self._work = post()
        except RuntimeError as error:
            self._error = error
        else:
            _unfinished.add(self)

    def _finish(self, done: threading.Event) -> None:
        try:
            self._work.wait(FOREVER)
        except RuntimeError as error:
            self._error = error
        _unfinished.discard(self)
        done.set()

    def wait(self, seconds: float) -> bool:
        if self._done is None and self._error is None:
            done = self._done = threading.Event()
            _waiters.submit(lambda: self._finish(done))
        is_done = self._done is not None and self._done.wait(seconds)
        if self._error is not None:
            raise ConnectionError(f"Gloo: {str(self._error).rpartition('] ')[2]}")
        return is_done

    def break_off(self) -> None:
        if self._done is None:
            return
        with contextlib.suppress(RuntimeError):
            self.group.recv([torch.empty(1)], self._peer, UNUSED_TAG).wait(
                timedelta(milliseconds=1)
            )


@atexit.register
def _break_off_requests() -> None:
    """So that their threads end before Python does."""
    _internal.finish_calls_at_exit()
    for request in list(_unfinished):
        request.break_off()


class _Summer:
    def __init__(self, group: Any) -> None:
        self._group = group

    def sum(self, values: _core.Tensor) -> _Request:
        group, options = self._group, dist.AllreduceOptions()
        options.timeout = FOREVER
        other = (group.rank() + 1) % group.size()
        return _Request(group, other, lambda: group.allreduce([torch.from_dlpack(values)], options))


class _Transport:
    name = "Gloo"

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank = store, rank
        self._limit = timedelta(seconds=min(timeout, FOREVER.total_seconds()))
        self._group = dist.ProcessGroupGloo(store, rank, size, self._limit)

    def _post(self, method: Any, buffer: _core.Tensor, peer: int, tag: int) -> _Request:
        return _Request(self._group, peer, lambda: method([torch.from_dlpack(buffer)], peer, tag))

    def send(self, buffer: _core.Tensor, peer: int, tag: int) -> _Request:
        return self._post(self._group.send, buffer, peer, tag)

    def recv(self, buffer: _core.Tensor, peer: int, tag: int) -> _Request:
        return self._post(self._group.recv, buffer, peer, tag)

    def make_summer(self, ranks: list[int], number: int) -> _Summer:
        store = dist.PrefixStore(f"sums {number} of {len(ranks)}", self._store)
        own = ranks.index(self._rank)
        return _Summer(dist.ProcessGroupGloo(store, own, len(ranks), self._limit))


class _WireStore(dist.Store):  # type: ignore[misc]
    """Two ends tell each other all that they set."""

    def __init__(self, write: Callable[[bytes], None], read: Callable[[], bytes]) -> None:
        super().__init__()
        self._write, self._read = write, read
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value
        self._write(key.encode() + b"\0" + value)

    def get(self, key: str) -> bytes:
        while key not in self._values:
            name, _, value = self._read().partition(b"\0")
            self._values[name.decode()] = value
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class Pair(_Transport):
    """Between two processes that have a connection but no store, on the interface of `own_host`."""

    def __init__(
        self, rank: int, own_host: str, write: Callable[[bytes], None], read: Callable[[], bytes]
    ) -> None:
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=own_host, lazy_init=False)]
        options._threads, options._timeout = 1, timedelta(seconds=20)
        self._store = _WireStore(write, read)
        self._group = dist.ProcessGroupGloo(self._store, rank, 2, options)

    def __del__(self) -> None:
        """The other end may have stalled, and would keep our threads and buffers for ever."""
        for request in [
            own for own in list(_unfinished) if own.group is getattr(self, "_group", None)
        ]:
            request.break_off()
            _unfinished.discard(request)


def _polls(timeout: float, missing: Callable[[], list[int]]) -> Iterator[None]:
    """The store's own wait would ignore Ctrl-C, and not say who is missing."""
    start = time.monotonic()
    for count in itertools.count():
        _internal.note_wait_for_group(count == 0)
        yield
        waited = time.monotonic() - start
        if waited > timeout and (ranks := missing()):
            names = ", ".join(map(str, ranks[:8]))
            raise _core.TimeoutError(f"init: rank {names} did not join within {timeout} s")
        time.sleep(min(waited / 4 + 1e-4, 0.05))


def _read(store: Any, key: str) -> str | None:
    return store.get(key).decode() if store.check([key]) else None


def _agree_on_prefix(store: Any, rank: int, size: int, timeout: float) -> str:
    """A launcher's store outlives groups and processes, and the ranks' pasts may differ.

    So nothing is counted. Each rank leaves a new random name; rank 0 invites whichever name it
    finds to a meeting under its own, until all have accepted.
    """
    own = secrets.token_hex(12)
    meeting: str | None = own

    def absent() -> list[int]:
        if meeting is None:
            return [0]
        return [other for other in range(1, size) if not store.check([f"{meeting}/{other}"])]

    if rank == 0:
        for _ in _polls(timeout, absent):
            if not (missing := absent()):
                break
            for name in filter(None, (_read(store, f"name of {other}") for other in missing)):
                store.set(f"invitation of {name}", own)
        store.set(f"{own}/complete", "1")
        return own
    store.set(f"name of {rank}", own)
    for _ in _polls(timeout, lambda: absent() or [0]):
        if (meeting := _read(store, f"invitation of {own}")) is not None:
            store.set(f"{meeting}/{rank}", "1")
            if store.check([f"{meeting}/complete"]):
                break
    return str(meeting)


def _gather(store: Any, own: str, rank: int, size: int, timeout: float) -> list[str]:
    keys = [str(other) for other in range(size)]
    store.set(keys[rank], own)
    for _ in _polls(timeout, lambda: [int(key) for key in keys if not store.check([key])]):
        if store.check(keys):
            break
    return [store.get(key).decode() for key in keys]


def connect(store: Any, rank: int, size: int, timeout: float) -> _core.Group:
    """Involves only the group's own ranks."""
    store = dist.PrefixStore("restride", store)
    prefix = _agree_on_prefix(store, rank, size, timeout)
    stores = (dist.PrefixStore(f"{prefix}/step {number}", store) for number in itertools.count())
    return _internal.connect_by_gathering(
        rank,
        size,
        timeout,
        lambda own: _gather(next(stores), own, rank, size, timeout),
        lambda: _Transport(next(stores), rank, size, timeout),
    )


# Rank 0 may serve a store, and the others still read it when that one is done.
_stores: dict[str | None, Any] = {}


def connect_by_environment(rank: int, size: int, timeout: float) -> _core.Group:
    limit = timedelta(seconds=min(timeout, 1e6))
    store = next(dist.rendezvous("env://", rank, size, timeout=limit))[0]
    _stores[os.environ.get("MASTER_PORT")] = store
    return connect(store, rank, size, timeout)
