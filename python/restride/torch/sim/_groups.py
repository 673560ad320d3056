"""Under an alias: process groups and meshes that name a GPU or its backend."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from restride.torch.distributed import _backend
from restride.torch.distributed._work import Work
from restride.torch.sim._alias import Alias

_NAME = "restride_sim"
_GPU_BACKENDS = {"cuda": "nccl", "xpu": "xccl"}
# NCCL has no tags. This keeps its messages apart from Gloo's, whose tags are not negative.
_NO_TAG = -1


class _StandIn(_backend.ProcessGroup):
    """It takes the tensors that the real group would, and waits where that does."""

    def serve_as(self, name: str, takes_host: bool) -> None:
        self._backend_name, self._takes_host = name, takes_host
        self._devices = [torch.device("cpu")] * takes_host + [torch.device("sim")]
        self._last_device = None
        if name != "gloo":
            self._c10d.follow_nccl()

    def getBackendName(self) -> str:
        return self._backend_name

    def _run(self, method: Any, calls: Any, outputs: Any, opts: Any) -> Work:
        if outputs and not outputs[0].is_cpu:
            self._last_device = outputs[0].device
        elif outputs and not self._takes_host:
            raise RuntimeError("No backend type associated with device type cpu")
        return super()._run(method, calls, outputs, opts)

    def _post(self, is_send: bool, tensors: Any, peer: int | None, tag: int) -> Work:
        if self._backend_name == "gloo" or tensors[0].is_cpu:
            return super()._post(is_send, tensors, peer, tag)
        if peer is None:
            raise RuntimeError(f"recv: {self._backend_name} cannot receive from any rank; name src")
        return super()._post(is_send, tensors, peer, _NO_TAG)

    def barrier(self, opts: Any = None) -> Work:
        """NCCL's is an all_reduce on the current stream, for which the host waits."""
        named = getattr(opts, "device_ids", None)
        if self._backend_name != "gloo" and (named or self.bound_device_id or not self._takes_host):
            device = named[0] if named else self.bound_device_id or self._last_device
            torch.sim.current_stream(device).synchronize()
        return super().barrier(opts)


def _create(options: Any, backend_options: Any = None) -> _StandIn:
    return _StandIn(options, *_backend.connect(options))


def _new_group(
    original: Any, size: int, rank: int, ranks: Any, backend: str, *args: Any, **kwargs: Any
) -> Any:
    config = c10d.BackendConfig(backend)
    by_device = config.get_device_backend_map()
    name = next((by_device[kind] for kind in ("sim", *_GPU_BACKENDS) if kind in by_device), None)
    if name not in ("gloo", *_GPU_BACKENDS.values()):
        return original(size, rank, ranks, backend, *args, **kwargs)
    group, store = original(size, rank, ranks, _NAME, *args, **kwargs)
    if isinstance(group, _StandIn):
        group.serve_as(str(name), "cpu" in by_device)
        if kwargs.get("device_id") is not None:
            group.bound_device_id = kwargs["device_id"]
        c10d._world.pg_map[group] = (backend, store)
        c10d._world.pg_backend_config[group] = str(config)
    return group, store


def _split_group(
    parent_pg: Any = None,
    split_ranks: Any = None,
    timeout: Any = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    """PyTorch splits only its own backends. DeviceMesh asks for it once a group has a device_id."""
    parent = parent_pg or dist.group.WORLD
    everyone, own = dist.get_process_group_ranks(parent), dist.GroupMember.NON_GROUP_MEMBER
    for ranks in split_ranks:
        group = dist.new_group(
            [everyone[rank] for rank in ranks],
            timeout,
            backend or dist.get_backend(parent),
            use_local_synchronization=len(everyone) < dist.get_world_size(),
            group_desc=group_desc,
        )
        own = group if parent.rank() in ranks else own
    return own


def _rename_in_meshes(alias: Alias) -> None:
    get_state = getattr(DeviceMesh, "__getstate__", vars)
    set_state = getattr(DeviceMesh, "__setstate__", lambda mesh, state: mesh.__dict__.update(state))

    def saved(mesh: Any) -> dict[str, Any]:
        return {**get_state(mesh), "_device_type": alias.shown(mesh._device_type)}

    def restore(mesh: Any, state: dict[str, Any]) -> None:
        set_state(mesh, {**state, "_device_type": alias.renamed(state["_device_type"])})

    alias.rename_arguments(DeviceMesh, "__init__")
    alias.replace(DeviceMesh, "device_type", property(alias.showing(DeviceMesh.device_type.fget)))
    alias.replace(DeviceMesh, "__getstate__", saved)
    alias.replace(DeviceMesh, "__setstate__", restore)


def register() -> None:
    _backend.register("sim")
    dist.Backend.register_backend(_NAME, _create, extended_api=True, devices=["cpu", "sim"])


def answer_to(alias: Alias) -> None:
    backend = _GPU_BACKENDS[alias.name]
    defaults = dist.Backend.default_device_backend_map | {"sim": backend}
    alias.replace(dist.Backend, "default_device_backend_map", defaults)
    alias.replace(dist, f"is_{backend}_available", lambda: True)
    helper = c10d._new_process_group_helper
    alias.replace(c10d, "_new_process_group_helper", functools.partial(_new_group, helper))
    for owner in (dist, c10d, device_mesh):
        alias.replace(owner, "split_group", _split_group)
    _rename_in_meshes(alias)
