"""rst.save."""

import atexit
import io
import logging
import os
import threading
import weakref
from concurrent import futures
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

import restride as rs
from restride import _gloo, _internal
from restride._checkpoint.pickles import MAX_PICKLE_BYTES
from restride._checkpoint.sources import StrPath
from restride.torch.checkpoint import _state

# Saves and senders have groups of their own, because a save may go on in the background.
_groups: weakref.WeakKeyDictionary[Any, dict[str, rs.Group]] = weakref.WeakKeyDictionary()
_latest: "Saving | None" = None
_unnoticed: set["Saving"] = set()


class Saving(futures.Future[None]):
    """A save in the background. If it fails and nobody asks, the process ends with status 1."""

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unnoticed.discard(self)
        return error

    wait = result


@atexit.register
def _fail_if_unnoticed() -> None:
    if _unnoticed:
        _internal.fail_at_exit()


def _timeout_of(process_group: Any) -> Any:
    try:
        return process_group._get_backend(process_group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):  # only Gloo and NCCL say
        return distributed_c10d.default_pg_timeout


def own_group(op: str, process_group: Any) -> rs.Group | None:
    if not dist.is_initialized() or dist.get_world_size(process_group) == 1:
        return None
    process_group = process_group or distributed_c10d._get_default_group()
    if dist.get_rank(process_group) < 0:
        raise ValueError(f"{op}: this rank is not in the process_group")
    groups = _groups.setdefault(process_group, {})
    if op not in groups:
        ranks = tuple(dist.get_process_group_ranks(process_group))
        store = dist.PrefixStore(f"{op} {hash(ranks)}", distributed_c10d._get_default_store())
        if torch.device("cpu") in process_group._device_types:
            # The store would wait long for a rank that has died already.
            dist.all_reduce(torch.zeros(1, device="cpu"), group=process_group)
        own, timeout = dist.get_rank(process_group), _timeout_of(process_group).total_seconds()
        groups[op] = _gloo.connect(store, own, len(ranks), timeout)
    return groups[op]


def _collect(state: Any) -> _internal.LiveState:
    live = _internal.LiveState("save")
    for name, slot in _state.flatten("save", _state.open_state("save", state)).items():
        live.set_keys(name, slot.keys)
        if not _state.is_tensor(slot.value):
            torch.save(slot.value, pickled := io.BytesIO())
            if pickled.tell() > MAX_PICKLE_BYTES:
                rule = f"the limit is {MAX_PICKLE_BYTES}, so keep tensors in lists or dicts"
                raise ValueError(f"save: {name!r} pickles to {pickled.tell()} bytes; {rule}")
            live.add_item(name, pickled.getvalue())
            continue
        _state.add_sources(live, name, _state.parts_of("save", name, slot.value))
    return live


def _write(job: _internal.Save, saving: Saving, path: str) -> None:
    try:
        job.write()
    except BaseException as error:
        logging.getLogger("restride").error("save: %r was not written: %s", path, error)
        _unnoticed.add(saving)
        saving.set_exception(error)
    else:
        saving.set_result(None)


def save(
    state: Any, path: StrPath, async_op: bool, process_group: Any, no_dist: bool
) -> Saving | None:
    global _latest
    if _latest is not None:
        futures.wait([_latest])  # it uses the same group, and the same staging memory
    job = _internal.Save(
        lambda: _collect(state), path, None if no_dist else own_group("save", process_group)
    )
    if not async_op:
        job.write()
        return None
    job.stage()
    saving = Saving()
    saving.set_running_or_notify_cancel()
    # No daemon, so that Python waits for it at exit.
    arguments = (job, saving, os.fspath(path))
    threading.Thread(target=_write, args=arguments, name="restride save", daemon=False).start()
    _latest = saving
    return saving
