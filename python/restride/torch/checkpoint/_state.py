"""A nested state as named values, and a tensor as the plain parts that this rank holds."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

import restride as rs
from restride import _internal

PLAIN = (torch.Tensor, torch.nn.Parameter)


class Slot(NamedTuple):
    container: Any
    key: Any
    keys: tuple[str | int, ...]

    @property
    def value(self) -> Any:
        return self.container[self.key]


class Part(NamedTuple):
    local: Any
    # The keywords of LiveState.add. A plain tensor has none.
    where: dict[str, Any]


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def open_state(op: str, state: Any) -> dict[Any, Any]:
    """Models, optimizers and the like give their state dicts."""
    if not isinstance(state, Mapping):
        raise TypeError(f"{op}: the state has type {type(state).__name__}; it must be a dict")
    # In one order on all ranks, since they may communicate.
    values = ((key, state[key]) for key in sorted(state, key=str))
    return {key: value.state_dict() if is_stateful(value) else value for key, value in values}


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or hasattr(value, "__create_chunk_list__")


def _is_nested(value: Any) -> bool:
    """As DCP has it: a list of plain values is one item, and so is any tuple."""
    if isinstance(value, list):
        return any(is_tensor(member) or _is_nested(member) for member in value)
    return isinstance(value, Mapping)


def _slots(
    container: Any, outer: tuple[str | int, ...], is_item: Callable[[str], bool] | None
) -> Iterator[tuple[str, Slot]]:
    is_list = isinstance(container, list)
    for key in range(len(container)) if is_list else container:
        keys = (*outer, key if is_list else str(key))
        name = ".".join(map(str, keys))
        if _is_nested(container[key]) and not (is_item and is_item(name)):
            yield from _slots(container[key], keys, is_item)
        else:
            yield name, Slot(container, key, keys)


def flatten(op: str, state: Any, is_item: Callable[[str], bool] | None = None) -> dict[str, Slot]:
    """PyTorch before 2.4 stored a dict without tensors as one item, which `is_item` then finds."""
    slots: dict[str, Slot] = {}
    for name, slot in _slots(state, (), is_item):
        if slots.setdefault(name, slot) is not slot:
            raise ValueError(f"{op}: two values have the name {name!r}")
    return slots


def _of_dtensor(op: str, name: str, tensor: Any) -> list[Part]:
    spec = tensor._spec
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return []
    cuts = {}
    for axis, placement in enumerate(spec.placements):
        if hasattr(placement, "dim"):
            factor = getattr(placement, "split_factor", 1)
            cuts[axis] = (placement.dim, spec.mesh.size(axis), coordinate[axis], factor)
        elif not placement.is_replicate():
            raise ValueError(f"{op}: tensor {name!r} is {placement!r}; redistribute it first")
    order = list(cuts)
    if getattr(spec, "shard_order", None) and all(cut[3] == 1 for cut in cuts.values()):
        listed = [axis for entry in spec.shard_order for axis in entry.mesh_dims]
        order.sort(key=lambda axis: listed.index(axis) if axis in listed else 0)
    where = {"shape": tensor.shape, "cuts": [cuts[axis] for axis in order]}
    return [Part(tensor._local_tensor, where)]


def _by_chunks(name: str, tensor: Any) -> list[Part]:
    """A ShardedTensor, or anything else that tells DCP its chunks."""
    from torch.distributed.checkpoint import metadata, planner_helpers, utils

    shape = getattr(tensor, "global_shape", None) or tensor.size()
    return [
        Part(
            utils.find_tensor_shard(tensor, metadata.MetadataIndex(name, chunk.offsets, number)),
            {"shape": shape, "start": chunk.offsets},
        )
        for number, chunk in enumerate(planner_helpers._create_chunk_list(tensor))
    ]


def parts_of(op: str, name: str, tensor: Any) -> list[Part]:
    # Importing DTensor takes a second, and there is none before that.
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if isinstance(tensor, dtensor) and not hasattr(tensor._local_tensor, "__create_chunk_list__"):
        parts = _of_dtensor(op, name, tensor)
    elif any(hasattr(type(tensor), own) for own in ("__create_chunk_list__", "local_shards")) or (
        hasattr(tensor, "global_offsets")
    ):
        parts = _by_chunks(name, tensor)
    else:
        parts = [Part(tensor, {})]
    for local, _ in parts:
        if isinstance(local, dtensor) or local.layout != torch.strided or local.is_quantized:
            raise ValueError(f"{op}: tensor {name!r} is sparse, quantized or sharded twice over")
        if local.is_meta:
            raise ValueError(f"{op}: tensor {name!r} is on the meta device, and has no values")
    return [Part(_detached(local), where) for local, where in parts]


def _detached(local: Any) -> Any:
    """A server's parameters may be of a subclass that only adds attributes."""
    is_parameter = torch.nn.Parameter in type(local).__mro__[1:]
    if is_parameter and type(local).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with torch._C.DisableTorchFunctionSubclass():
            return local.detach()
    return local.detach()


def is_addressable(local: Any) -> bool:
    """Whether its memory holds its values, on a device that restride can reach."""
    if type(local) not in PLAIN or local.is_conj() or local.is_neg():
        return False
    kind = local.device.type
    return kind == "cpu" or (kind in ("cuda", "xpu", "sim") and _has_devices(kind))


def _has_devices(kind: str) -> bool:
    return rs.device_count("sim") > 0 or rs.device_count(kind) > 0


def _host_stand_in(local: Any) -> Any:
    return torch.empty(local.shape, dtype=local.dtype, device="cpu")


def _identity(part: Part) -> tuple[Any, ...]:
    local = part.local
    if type(local) is not torch.Tensor:
        return (id(local),)
    memory = local.untyped_storage()._cdata, local.storage_offset()
    return *memory, local.shape, local.stride(), local.dtype


def _ties(tensors: dict[str, list[Part]]) -> list[list[str]]:
    """The names of each distinct tensor."""
    names: dict[Any, list[str]] = {}
    for name, parts in tensors.items():
        names.setdefault(tuple(map(_identity, parts)) or name, []).append(name)
    return list(names.values())


def add_sources(live: _internal.LiveState, name: str, parts: list[Part]) -> list[Any]:
    """Gives the tensors that it has added."""
    added = []
    for local, where in parts:
        added.append(local if is_addressable(local) else _host_stand_in(local).copy_(local))
        live.add(name, added[-1], **where)
    return added


def add_destinations(
    live: _internal.LiveState, tensors: dict[str, list[Part]]
) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """Gives the tensors that it has added, and each one that must be copied from its stand-in."""
    added, copies = [], []
    for name, *others in _ties(tensors):
        if others:
            live.set_ties(name, [name, *others])
        for local, where in tensors[name]:
            if not is_addressable(local):
                copies.append((local, local := _host_stand_in(local)))
            live.add(name, local, **where)
            added.append(local)
    return added, copies
