"""What DTensor knows of GPUs, and lacks for sim devices."""

import contextlib
import functools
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


def _draw_by_shard(tracker: Any) -> None:
    """DTensor moves each shard to its own offset in a GPU's Philox stream. The CPU's generator has
    no offsets, so each shard gets a seed instead, from one number that all ranks draw."""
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


def _shard_attention() -> None:
    """Sim devices run the CPU's attention kernel. Like a GPU's, it splits by batch or by head."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    def rules(num_results: int, *args: Any, **options: Any) -> list[Any]:
        return [
            ([cut] * num_results, [cut if hasattr(x, "placements") else None for x in args])
            for cut in (Replicate(), Shard(0), Shard(1))
        ]

    aten = torch.ops.aten
    for op, num_results in (
        (aten._scaled_dot_product_flash_attention_for_cpu.default, 2),
        (aten._scaled_dot_product_flash_attention_for_cpu_backward.default, 3),
    ):
        register_sharding(op)(functools.partial(rules, num_results))


def extend(package: Any) -> None:
    """`package` is torch.distributed.tensor."""
    _draw_by_shard(package._random.OffsetBasedRNGTracker)
    _shard_attention()
