"""The torch.distributed backend.

It is a Python subclass of ProcessGroup, which needs no compiler and no build for each PyTorch.
"""

import contextlib
import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from restride import _core, _gloo
from restride.torch.distributed._collectives import Collectives
from restride.torch.distributed._work import reach_through_wrappers

NAME = "restride"


class _Features:
    """PyTorch 2.14's own properties would call themselves for ever on a subclass."""

    supports_splitting = supports_coalescing = supports_time_estimate = False
    supports_shrinking = supports_reconfigure = supports_window = False


class _Backend(Collectives, _Features, torch._C._distributed_c10d.Backend):  # type: ignore[misc]
    """For torch.ops.c10d, which bypasses a group's methods, and for groups of mixed backends."""

    def __init__(self, group: _core.Group) -> None:
        torch._C._distributed_c10d.Backend.__init__(self, group.rank, group.size)
        self._serve(group)

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        """TORCH_DISTRIBUTED_DEBUG=DETAIL compares it among the ranks."""
        return self._num_collectives

    def shutdown(self) -> None:
        _held.discard(self)
        super().shutdown()

    def abort(self) -> None:
        _held.discard(self)
        super().abort()


# PyTorch keeps only the C++ half of a backend, and the methods would go with the Python half.
_held: set[_Backend] = set()


class _NoBackend(_Features):
    """What PyTorch asks of a group's backend, where Python cannot make one."""

    def name(self) -> str:
        return NAME


@functools.cache
def _serve_all_gather_out() -> Any:
    """Without a backend, this one functional collective would miss a group's own methods."""
    op = torch.ops._c10d_functional.all_gather_into_tensor_out.default

    def serve(original: Any, keys: Any, x: Any, size: int, name: Any, *, out: Any) -> Any:
        group = distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name
        if not isinstance(group, ProcessGroup):
            return original.call_boxed(keys, x, size, name, out=out)
        group.all_gather_single(out, x).wait()
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")
    for key in ("CPU", "CUDA", "PrivateUse1"):
        kernel = functools.partial(serve, torch.library.get_kernel(op, key))
        library.impl(op, kernel, key, with_keyset=True)
    return library


class ProcessGroup(Collectives, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, options: Any, group: _core.Group, backend: _Backend | None) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)
        self._store = options.store
        self._serve(group)
        self._name, self._description = options.group_id, "undefined"
        self._devices = [torch.device("cpu")]
        if (accelerator := torch.accelerator.current_accelerator()) is not None:
            self._devices.append(accelerator)
        self._backend = backend or _NoBackend()
        if backend is not None:
            self._set_default_backend(self.BackendType.CUSTOM)
            for device in self._devices:
                self._register_backend(device, self.BackendType.CUSTOM, self._backend)
        else:
            _serve_all_gather_out()

    def getBackendName(self) -> str:
        return NAME

    # A group that Python makes keeps its names nowhere else.

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    @property
    def _device_types(self) -> list[Any]:
        return self._devices

    def _get_backend(self, device: Any) -> Any:
        return self._backend

    def get_group_store(self) -> Any:
        return self._store


def connect(options: Any) -> tuple[_core.Group, _Backend | None]:
    store, rank, size = options.store, options.group_rank, options.group_size
    group = _gloo.connect(store, rank, size, options.timeout.total_seconds())
    with contextlib.suppress(TypeError):  # before PyTorch 2.14
        return group, _Backend(group)
    return group, None


def _create(options: Any, backend_options: Any = None) -> Any:
    """A whole group where that will do, because PyTorch then calls it with less ado."""
    group, backend = connect(options)
    # Nothing that PyTorch passes says whether it has other backends in mind.
    config = sys._getframe(1).f_locals.get("backend_config")
    is_alone = config is not None and set(config.get_device_backend_map().values()) == {NAME}
    if backend is not None and (not is_alone or dist.get_debug_level() == dist.DebugLevel.DETAIL):
        _held.add(backend)
        reach_through_wrappers()
        return backend
    return ProcessGroup(options, group, backend)


def empty_shared(size: Any, dtype: Any, group: Any) -> Any:
    group = group or distributed_c10d._get_default_group()
    served = group if isinstance(group, Collectives) else group._get_backend(torch.device("cpu"))
    served = getattr(served, "wrapped_pg", served)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    if not isinstance(served, Collectives):
        raise ValueError(
            f"empty_shared: the group's backend for the CPU is {served.name()}; it must be {NAME}"
        )
    return torch.from_dlpack(served._group.empty(size, dtype or torch.get_default_dtype()))


def register(*more_devices: str) -> None:
    """It becomes the default backend of those."""
    devices = dist.Backend.backend_capability.get(NAME, ["cpu", "cuda"]) + list(more_devices)
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
