"""Shows calls in PyTorch's profiler, under the names that its own backends use."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from restride import _core
from restride._threads import BackgroundThread

PREFIX = "restride"


def _inputs(call: tuple[Any, ...]) -> Iterator[Any]:
    """A call lists its outputs before its inputs."""
    sides = [side for side in call[:2] if isinstance(side, torch.Tensor | list | tuple)]
    for side in sides[-1:]:
        yield from [side] if isinstance(side, torch.Tensor) else side


def begin(method: str, calls: Sequence[tuple[Any, ...]]) -> Any:
    name = method.removesuffix("_single")
    if method == "post":
        is_send, _, peer, _ = calls[0]
        name = "send" if is_send else "recvAnySource" if peer is None else "recv"
    inputs = [x for call in calls for x in _inputs(call)]
    return torch.autograd._record_function_with_args_enter(f"{PREFIX}:{name}", *inputs)


def end_after(span: Any, pending: Sequence[_core.Work]) -> threading.Thread:
    """On a thread of its own, because the call may end before anyone waits for it."""
    # This way the callback sees the calling thread's profiler.
    done = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(span, done)

    def watch() -> None:
        with contextlib.suppress(Exception):
            for work in pending:
                work.wait()
        done.set_result(None)

    watcher = BackgroundThread(watch)
    watcher.start()
    return watcher
