"""torch.sim, which mirrors torch.xpu."""

import sys
from typing import Any

import torch
from torch import accelerator

from restride import _core, _internal
from restride._text import format_bytes, format_table
from restride.torch.sim._streams import Event, Stream, StreamContext, as_ours, index_of

__all__ = [
    "Event",
    "ExternalStream",
    "Stream",
    "StreamContext",
    "_sleep",
    "can_device_access_peer",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "get_arch_list",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_gencode_flags",
    "get_per_process_memory_fraction",
    "get_rng_state",
    "get_rng_state_all",
    "get_stream_from_external",
    "init",
    "initial_seed",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "is_tf32_supported",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]
_PROPERTIES = (
    "name",
    "vendor",
    "version",
    "driver_version",
    "total_memory",
    "has_fp16",
    "has_fp64",
    "has_atomic64",
    "has_bfloat16_conversions",
)

# PyTorch looks for these.
_lazy_init = init = _internal.sim_start
is_initialized = _internal.sim_is_started
_is_in_bad_fork = _internal.sim_is_inherited


def __getattr__(name: str) -> Any:
    if name == "_initialized":
        return is_initialized()
    if name == "default_generators":
        return tuple(map(_generator, range(device_count())))
    raise AttributeError(f"module 'torch.sim' has no attribute {name!r}")


def get_amp_supported_dtype() -> list[Any]:
    return [torch.float16, torch.bfloat16]


def _name(device: Any) -> str:
    return f"sim:{index_of(device)}"


def device_count() -> int:
    return _core.device_count("sim")


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    return index_of(None)


def set_device(device: Any) -> None:
    """A negative index changes nothing."""
    if not (isinstance(device, int) and device < 0):
        accelerator.set_device_index(index_of(device))


class device(accelerator.device_index):  # type: ignore[misc]
    """Makes a device current inside `with`. None and a negative index change nothing."""

    def __init__(self, device: Any) -> None:
        stays = device is None or (isinstance(device, int) and device < 0)
        super().__init__(None if stays else index_of(device))


_DeviceGuard = device


class device_of(device):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == "sim" else None)


def synchronize(device: Any = None) -> None:
    _core.synchronize(_name(device))


def can_device_access_peer(device: Any, peer: Any) -> bool:
    return _core.can_device_access_peer(_name(device), _name(peer))


def get_device_properties(device: Any = None) -> _core.DeviceProperties:
    return _core.get_device_properties(_name(device))


def get_device_name(device: Any = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: Any = None) -> dict[str, Any]:
    properties = get_device_properties(device)
    return {name: getattr(properties, name) for name in _PROPERTIES}


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return is_available() and _core.is_bf16_supported(including_emulation)


def is_tf32_supported() -> bool:
    return False


def is_current_stream_capturing() -> bool:
    return False


def get_arch_list() -> list[str]:
    return []


def get_gencode_flags() -> str:
    return ""


def current_stream(device: Any = None) -> Stream:
    return as_ours(accelerator.current_stream(index_of(device)))


def default_stream(device: Any = None) -> Stream:
    return get_stream_from_external(_core.default_stream(_name(device)).native_handle, device)


def get_stream_from_external(data_ptr: int, device: Any = None) -> Stream:
    """From the native_handle of one of restride's streams."""
    current = current_stream(device)
    stream_id = _core.get_stream_from_external(data_ptr, _name(device)).stream_id
    return Stream(
        stream_id=stream_id, device_index=current.device_index, device_type=current.device_type
    )


class ExternalStream(Stream):
    def __new__(cls, stream_ptr: int, device: Any = None) -> Any:
        return get_stream_from_external(stream_ptr, device)


def _sleep(cycles: int) -> None:
    """Tests delay a stream to bring out a race. Here work is held back anyway."""


def set_stream(stream: Any) -> None:
    if stream is not None:
        accelerator.set_stream(stream)


def stream(stream: Any) -> StreamContext:
    return StreamContext(stream)


def memory_stats(device: Any = None) -> dict[str, int]:
    return _core.memory_stats(_name(device))


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    stats, columns = memory_stats(device), ("current", "peak", "allocated", "freed")
    rows = [
        (kind, *(format_bytes(stats[f"{kind}_bytes.all.{column}"]) for column in columns))
        for kind in ("allocated", "active", "requested", "reserved")
    ]
    return format_table([(_name(device), *columns), *rows], right=[1, 2, 3, 4])


def memory_allocated(device: Any = None) -> int:
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: Any = None) -> int:
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device: Any = None) -> int:
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device: Any = None) -> int:
    return memory_stats(device)["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device: Any = None) -> None:
    accelerator.reset_peak_memory_stats(index_of(device))


reset_max_memory_allocated = reset_peak_memory_stats


def reset_accumulated_memory_stats(device: Any = None) -> None:
    accelerator.reset_accumulated_memory_stats(index_of(device))


def mem_get_info(device: Any = None) -> Any:
    """The free and the total bytes."""
    return accelerator.get_memory_info(index_of(device))


def get_per_process_memory_fraction(device: Any = None) -> float:
    return _internal.sim_memory_fraction(index_of(device))


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    _internal.sim_set_memory_fraction(fraction, index_of(device))


def empty_cache() -> None:
    accelerator.empty_cache()


def ipc_collect() -> None:
    """No memory is shared with other processes."""


def _generator(index: int) -> Any:
    return torch.ops._restride_sim.default_generator(index)


def get_rng_state(device: Any = "sim") -> Any:
    return _generator(index_of(device)).get_state()


def get_rng_state_all() -> list[Any]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state(new_state: Any, device: Any = "sim") -> None:
    _generator(index_of(device)).set_state(new_state)


def set_rng_state_all(new_states: Any) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    # Seeding does not start the devices, so that a fork may follow it.
    _generator(_core.current_device("sim")).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _generator(index).manual_seed(int(seed))


def seed() -> None:
    _generator(_core.current_device("sim")).seed()


def seed_all() -> None:
    manual_seed_all(_generator(0).seed())


def initial_seed() -> int:
    return int(_generator(current_device()).initial_seed())


# torch.xpu has these submodules.
memory = random = streams = sys.modules[__name__]
