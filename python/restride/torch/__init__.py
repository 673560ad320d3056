"""PyTorch adapters.

Importing this registers the torch.distributed backend "restride", and torch.ops.restride.
"""

import os
from collections.abc import Mapping
from typing import Any

# First, because under `restride check` it imports the modules below as it ends.
import torch  # noqa: F401

from restride._checkpoint.reading import Checkpoint
from restride.torch.checkpoint._sync import WeightReceiver, WeightSender
from restride.torch.distributed import _backend
from restride.torch.sim._simulate import simulate
from restride.torch.sparse import _fbgemm, _ops

__all__ = [
    "WeightReceiver",
    "WeightSender",
    "accelerate_dtensor",
    "accelerate_fbgemm",
    "empty_shared",
    "explain",
    "load",
    "redistribute",
    "save",
    "simulate",
]

_backend.register()
_ops.register()


def accelerate_fbgemm(enabled: bool = True) -> None:
    """Serves torch.ops.fbgemm's sparse and cross-device ops, with or without FBGEMM."""
    _fbgemm.accelerate(enabled)


def empty_shared(size: Any, *, dtype: Any = None, group: Any = None) -> Any:
    """Like torch.empty on the CPU, in memory that the group's other ranks on this host read in
    place. Large collectives on such tensors are faster. The group's backend is "restride"."""
    return _backend.empty_shared(size, dtype, group)


# DTensor and Dynamo take seconds to import, which a program that needs neither should not pay.


def explain(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a module or a function once under torch.compile(backend="restride"), and its backward
    if it has one, and reports the fused regions. No `.grad` changes."""
    from restride.torch.compile import _report

    return _report.explain(model, args, kwargs)


def load(
    state: Any,
    src: str | os.PathLike[str] | Checkpoint,
    *,
    layout: str | None = None,
    rank: int | None = None,
    format: str = "safetensors",
    rules: str | os.PathLike[str] | None = None,
    invert: bool = False,
    quantize: str | None = None,
    select: str | None = None,
    config: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    assume_complete: bool = False,
) -> None:
    """Fills a nested dict in place, as dcp.load does, from any format, layout and store.

    A DTensor gets its own part. A plain tensor gets the whole, or with `layout` what `rank` of it
    holds, as `restride reshard` would write it with these options. Values are cast or dequantized
    to each tensor's dtype. No rank waits for another.
    """
    from restride.torch.checkpoint import _load

    options = {"select": select, "config": config, "revision": revision}
    mapping = {"rules": rules, "invert": invert, "format": format, "quantize": quantize}
    _load.load(state, src, layout, rank, mapping, {**options, "assume_complete": assume_complete})


def save(
    state: Any,
    path: str | os.PathLike[str],
    async_op: bool = False,
    *,
    process_group: Any = None,
    no_dist: bool = False,
) -> Any:
    """Writes a nested dict as dcp.save does, whole or not at all. All ranks call it.

    With `async_op` it returns a Future once the state has been copied, and may change.
    """
    from restride.torch.checkpoint import _save

    return _save.save(state, path, async_op, process_group, no_dist)


def redistribute(dtensor: Any, placements: Any = None, mesh: Any = None, *, out: Any = None) -> Any:
    """A DTensor under other placements, on its own DeviceMesh or another, as one exchange.

    All ranks of both meshes call it, under any backend. With `out`, which then says the placements
    and the mesh, values are cast to its dtype. A state dict goes in one exchange too, with
    `placements` for all its DTensors or by name. One DTensor without `out` is differentiable.
    """
    from restride.torch.distributed import _dtensor

    if isinstance(dtensor, Mapping):
        return _dtensor.redistribute_state(dtensor, placements, mesh, out)
    if out is not None:
        return _dtensor.redistribute_state({"out": dtensor}, placements, mesh, {"out": out})["out"]
    return _dtensor.redistribute(dtensor, placements, mesh)


def accelerate_dtensor(enabled: bool = True) -> None:
    """Routes DTensor's own redistributions through restride. All ranks must call it."""
    from restride.torch.distributed import _dtensor

    _dtensor.accelerate(enabled)
