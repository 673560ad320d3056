"""Tells the checker that saving a host tensor reads it. Savers take its address, and call no op."""

import functools
from typing import Any

import torch
import wrapt


def _read(tensor: Any, op: str) -> None:
    if isinstance(tensor, torch.Tensor) and tensor.is_cpu and type(tensor.data) is torch.Tensor:
        torch.ops._restride_sim.read_on_host(tensor, op)


def _see_storage(storage: Any) -> None:
    """torch.save and pickle ask each registered package for a storage's tag."""
    if storage.device.type == "cpu":
        _read(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.untyped()), "save")


def _watch_safetensors(module: Any) -> None:
    # Its functions are imported by name, so it takes one that they all call.
    name = "_to_ndarray" if hasattr(module, "_to_ndarray") else "_tobytes"
    original = getattr(module, name)

    @functools.wraps(original)
    def reading(tensor: Any, *args: Any) -> Any:
        _read(tensor, "save")
        return original(tensor, *args)

    setattr(module, name, reading)


def register() -> None:
    torch.serialization.register_package(0, _see_storage, lambda storage, location: None)
    wrapt.register_post_import_hook(_watch_safetensors, "safetensors.torch")
