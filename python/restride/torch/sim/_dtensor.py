"""DTensor's random ops on sim devices."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from restride.torch.sim import _module


def _shard_number(spec: Any) -> int:
    """The same on ranks that hold the same elements."""
    number = 0
    for dim, placement in enumerate(spec.placements):
        if hasattr(placement, "dim"):
            number = number * spec.mesh.size(dim) + spec.mesh.get_coordinate()[dim]
    return number


def draw_by_shard(module: Any) -> None:
    """DTensor moves each shard to its own offset in a GPU's Philox stream. The CPU's generator has
    no offsets, so each shard gets a seed instead, from one number that all ranks draw."""
    tracker = module.OffsetBasedRNGTracker
    by_offset = tracker._distribute_region

    @contextlib.contextmanager
    def by_seed(spec: Any, generator: Any) -> Iterator[None]:
        default = _module.default_generator(_module.current_device())
        source, before = generator or default, default.get_state()
        on_host = torch.Generator().set_state(source.get_state())
        seed = int(torch.randint(1 << 62, (), generator=on_host, device="cpu"))
        default.manual_seed(seed + _shard_number(spec))
        try:
            yield
        finally:
            default.set_state(before)
            source.set_state(on_host.get_state())

    def region(self: Any, spec: Any, generator: Any = None) -> Any:
        if spec.mesh.device_type == "sim" and self.distribute_region_enabled:
            return by_seed(spec, generator)
        return by_offset(self, spec, generator)

    tracker._distribute_region = region
