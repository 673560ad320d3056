"""The torch.distributed backend.

It is a Python subclass of ProcessGroup, which needs no compiler and no build for each PyTorch.
"""

import contextlib
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from restride import _core, _gloo
from restride.torch._collectives import Collectives
from restride.torch._work import Work

NAME = "restride"


class _Features:
    """PyTorch 2.14's own properties would call themselves for ever on a subclass."""

    supports_splitting = supports_coalescing = supports_time_estimate = False
    supports_shrinking = supports_reconfigure = supports_window = False


class _Backend(Collectives, _Features, torch._C._distributed_c10d.Backend):  # type: ignore[misc]
    """Serves torch.ops.c10d, which goes past a group's own methods."""

    def __init__(self, group: _core.Group, c10d: _core.C10d) -> None:
        torch._C._distributed_c10d.Backend.__init__(self, group.rank, group.size)
        self._c10d, self._size = c10d, group.size

    def getBackendName(self) -> str:
        return NAME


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
    for key in ("CPU", "CUDA"):
        kernel = functools.partial(serve, torch.library.get_kernel(op, key))
        library.impl(op, kernel, key, with_keyset=True)
    return library


class ProcessGroup(Collectives, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, options: Any, backend_options: Any = None) -> None:
        store, rank, size = options.store, options.group_rank, options.group_size
        dist.ProcessGroup.__init__(self, rank, size)
        self._store = store
        self._group = _gloo.connect(store, rank, size, options.timeout.total_seconds())
        self._c10d, self._size = _core.C10d(self._group), size
        self._name, self._description = options.group_id, "undefined"
        self._devices = [torch.device("cpu")]
        if (accelerator := torch.accelerator.current_accelerator()) is not None:
            self._devices.append(accelerator)
        self._backend: Any = _NoBackend()
        with contextlib.suppress(TypeError):  # before PyTorch 2.14
            self._backend = _Backend(self._group, self._c10d)
        if isinstance(self._backend, _Backend):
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

    def _start_coalescing(self, device: Any) -> None:
        """Calls start at once."""

    def _end_coalescing(self, device: Any) -> Work:
        return Work([self._c10d.after_earlier_calls()], [])

    def shutdown(self) -> None:
        with contextlib.suppress(_core.Error):
            self._c10d.after_earlier_calls().wait()
        self._group.close()

    def abort(self) -> None:
        self._group.close()


def register() -> None:
    if dist.is_available():
        dist.Backend.register_backend(
            NAME, ProcessGroup, extended_api=True, devices=["cpu", "cuda"]
        )
