"""The copies under nn.DataParallel, which PyTorch has only in its CUDA code."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch


def _on(index: int | None) -> Any:
    return torch.device("cpu") if index == -1 else torch.device("sim", index)


def _broadcast(tensor: Any, devices: Sequence[int]) -> list[Any]:
    return [tensor.to(_on(index), non_blocking=True) for index in devices]


def _broadcast_coalesced(tensors: Sequence[Any], devices: Sequence[int], _: int) -> list[list[Any]]:
    return [[x.to(_on(index), non_blocking=True) for x in tensors] for index in devices]


def _scatter(tensor: Any, devices: Sequence[int], sizes: Any, dim: int, streams: Any) -> list[Any]:
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(sizes, dim)
    outputs = []
    for i, chunk in enumerate(chunks):
        with streams[i] if streams and streams[i] else contextlib.nullcontext():
            outputs.append(
                chunk.to(_on(devices[i]), non_blocking=True, memory_format=torch.preserve_format)
            )
    return outputs


def _gather(tensors: Sequence[Any], dim: int, destination: int | None) -> Any:
    return torch.cat([x.to(_on(destination), non_blocking=destination != -1) for x in tensors], dim)


def _during_simulation(ours: Callable[..., Any], theirs: Any) -> Callable[..., Any]:
    return lambda *args: (ours if torch.sim.is_available() else theirs)(*args)


def register() -> None:
    for function in (_broadcast, _broadcast_coalesced, _scatter, _gather):
        name = function.__name__
        setattr(torch._C, name, _during_simulation(function, getattr(torch._C, name, None)))
    # It would prefer a real GPU.
    device_type = _during_simulation(lambda: "sim", torch._utils._get_available_device_type)
    for module in ("torch._utils", "torch.nn.parallel.data_parallel"):
        vars(sys.modules[module])["_get_available_device_type"] = device_type
