"""rst.load."""

import datetime
import io
import os
import re
from typing import Any

import numpy as np
import torch

import restride as rs
from restride import _internal
from restride._checkpoint import pickles
from restride._checkpoint.sources import StrPath
from restride.torch.checkpoint import _state

# Data that trainers keep in their state, and that PyTorch's safe loader does not know.
NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
INERT = [
    io.BytesIO,
    datetime.timedelta,
    datetime.datetime,
    np.ndarray,
    np.dtype,
    np.empty(0).__reduce__()[0],
    np.float64().__reduce__()[0],
    *(type(np.dtype(name)) for name in NUMBERS),
]


def _open(src: StrPath, **options: Any) -> rs.Checkpoint:
    path = os.fspath(src)
    # A step that was never saved must not turn into someone else's model on the hub.
    if not os.path.lexists(path) and os.path.isdir(path.partition("/")[0] or "/"):
        raise FileNotFoundError(f"load: {path!r}: no such file or folder")
    # A trainer may export safetensors into its checkpoint's folder.
    index = os.path.join(path, ".metadata")
    has_index = (
        not path.startswith("hf://") and not os.path.isfile(path) and _internal.is_file(index)
    )
    return rs.Checkpoint(index if has_index else path, **options)


def _rebuild(name: str, data: bytes) -> Any:
    from restride._checkpoint.archive import Archive, Scratch, Span

    with pickles.reading(name):  # which checks the limits that PyTorch's loader lacks
        Archive(Span(name, lambda at, size: data[at : at + size], 0, len(data)), Scratch())
    allowed = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([own for own in INERT if own not in allowed]):
            return torch.load(io.BytesIO(data), weights_only=True)
    except Exception as error:
        needed = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
        what = f" of {needed[1] or needed[2]}" if needed else ""
        raise ValueError(
            f"load: {name!r} cannot be rebuilt without running code{what}; leave it out of the "
            "state, or allow its class with torch.serialization.add_safe_globals"
        ) from error


def load(
    state: Any,
    src: StrPath | rs.Checkpoint,
    layout: str | None,
    rank: int | None,
    mapping: dict[str, Any],
    options: dict[str, Any],
) -> None:
    if (layout is None) != (rank is None) and layout != "full":
        raise ValueError(f"load: layout is {layout!r} and rank is {rank}; give both or neither")
    if isinstance(src, rs.Checkpoint) and any(options.values()):
        raise ValueError("load: the source is open already; give rs.Checkpoint these options")
    opened = _state.open_state("load", state)
    source = src if isinstance(src, rs.Checkpoint) else _open(src, **options)
    stored = source._opened
    slots = _state.flatten("load", opened, stored.has_item)
    if any(isinstance(own.value, torch.Tensor) and own.value.is_meta for own in slots.values()):
        from torch.distributed.checkpoint.planner_helpers import _init_state_dict

        _init_state_dict(opened)
        slots = _state.flatten("load", opened, stored.has_item)

    is_mapped = mapping["rules"] or mapping["quantize"] or mapping["format"] == "vllm"
    tensors, items = {}, {}
    for name, slot in slots.items():
        if _state.is_tensor(slot.value) and not stored.has_item(name):
            tensors[name] = _state.parts_of("load", name, slot.value)
            if not tensors[name] and not is_mapped:
                stored.shape(name)  # other ranks hold it, and will refuse its absence too
        else:
            items[name] = _rebuild(name, stored.read_item(name))
    live = _internal.LiveState("load")
    _, copies = _state.add_destinations(live, tensors)
    _internal.load(stored, live, layout or "full", rank or 0, **mapping)

    for local, filled in copies:
        local.copy_(filled)
    for name, value in items.items():
        slots[name].container[slots[name].key] = value
    for key, value in opened.items():
        if _state.is_stateful(state[key]):
            state[key].load_state_dict(value)
        elif state[key] is not value:
            state[key] = value
