"""DTensor's redistributions, as restride's."""

import math
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _redistribute
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

import restride as rs
from restride import _gloo

_original = _redistribute.redistribute_local_tensor
# By default group: restride's groups by their ranks, and its meshes by pairs of DeviceMeshes.
_caches: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _placement(placement: Any) -> Any:
    """None for DTensor's special kinds, such as masked and norm partials."""
    kind = type(placement)
    if kind is Replicate:
        return rs.Replicate()
    if kind is Shard:
        return rs.Shard(placement.dim)
    if kind is _StridedShard:
        return rs.StridedShard(placement.dim, placement.split_factor)
    return rs.Partial(placement.reduce_op) if kind is Partial else None


def _has_own_order(spec: Any) -> bool:
    """Whether its mesh axes cut a dimension in another order than its placements say."""
    return not any(type(p) is _StridedShard for p in spec.placements) and any(
        list(entry.mesh_dims) != sorted(entry.mesh_dims) for entry in spec.shard_order or ()
    )


def _meshes(source: Any, target: Any) -> list[rs.Mesh]:
    """Over a group of their own, so that they work under any backend."""
    world = distributed_c10d._get_default_group()
    cache = _caches.setdefault(world, {})
    if (source, target) not in cache:
        grids = [mesh.mesh.flatten().tolist() for mesh in (source, target)]
        ranks = tuple(sorted({*grids[0], *grids[1]}))
        if ranks not in cache:
            store = dist.PrefixStore(
                f"dtensor {hash(ranks)}", distributed_c10d._get_default_store()
            )
            default = distributed_c10d.default_pg_timeout.total_seconds()
            timeout = world._c10d.timeout if hasattr(world, "_c10d") else default
            cache[ranks] = _gloo.connect(store, ranks.index(dist.get_rank()), len(ranks), timeout)
        number = {rank: i for i, rank in enumerate(ranks)}
        cache[source, target] = [
            rs.Mesh(cache[ranks], mesh.shape, ranks=[number[rank] for rank in grid])
            for mesh, grid in zip((source, target), grids, strict=True)
        ]
    meshes: list[rs.Mesh] = cache[source, target]
    return meshes


def _adopt(local: Any, spec: Any, mesh: rs.Mesh) -> rs.DistTensor:
    own = (
        None if spec.mesh.get_coordinate() is None else local.detach().resolve_conj().resolve_neg()
    )
    # A rank that has nothing gets its result on the current device.
    with rs.device(local.device if local.is_cuda else None):
        return rs.from_local(own, mesh, map(_placement, spec.placements), spec.shape)


def _local_of(result: rs.DistTensor, dtype: Any, mesh: Any) -> Any:
    local = result.local()
    if local is None:
        return torch.empty(0, dtype=dtype, device=mesh.device_type)
    return (local if isinstance(local, torch.Tensor) else torch.from_dlpack(local)).to(
        mesh.device_type
    )


def _is_outside(*meshes: Any) -> bool:
    return all(mesh.get_coordinate() is None for mesh in meshes)


def _exchange(local: Any, spec: Any, mesh: Any, placements: Sequence[Any]) -> Any:
    if _is_outside(spec.mesh, mesh):
        return local
    ours = _meshes(spec.mesh, mesh)
    result = _adopt(local, spec, ours[0]).redistribute(map(_placement, placements), ours[1])
    return _local_of(result, local.dtype, mesh)


def _like(tensor: Any, local: Any, mesh: Any, placements: tuple[Any, ...]) -> Any:
    stride = torch.empty(tensor.shape, device="meta").stride()
    spec = DTensorSpec(mesh, placements, TensorMeta(tensor.shape, stride, tensor.dtype))
    return DTensor(local, spec, requires_grad=tensor.requires_grad)


def _waited(local: Any) -> Any:
    return local.trigger_wait() if isinstance(local, AsyncCollectiveTensor) else local


class _Redistribute(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, tensor: Any, mesh: Any, placements: tuple[Any, ...]) -> Any:
        spec = ctx.spec = tensor._spec
        local = _waited(tensor._local_tensor)
        if mesh != spec.mesh or placements != spec.placements:
            return _like(tensor, _exchange(local, spec, mesh, placements), mesh, placements)
        return DTensor(local, spec, requires_grad=tensor.requires_grad)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None, None]:
        # As in DTensor, a gradient that is whole is not split into summands again.
        mesh = ctx.spec.mesh
        placements = tuple(
            Replicate()
            if p.is_partial() and (gradient.device_mesh != mesh or gradient.placements[axis] != p)
            else p
            for axis, p in enumerate(ctx.spec.placements)
        )
        return _Redistribute.apply(gradient, mesh, placements), None, None


def _wrapped(placement: Any, ndim: int) -> Any:
    if type(placement) not in (Shard, _StridedShard):
        return placement
    if not -ndim <= placement.dim < ndim:
        raise IndexError(f"redistribute: dimension {placement.dim} is outside [{-ndim}, {ndim})")
    if type(placement) is Shard:
        return Shard(placement.dim % ndim)
    return _StridedShard(placement.dim % ndim, split_factor=placement.split_factor)


def _checked(tensor: Any, placements: Any, mesh: Any) -> tuple[Any, Any, tuple[Any, ...]]:
    """The tensor in placements that restride has, and the mesh and placements that it is to get."""
    if not isinstance(tensor, DTensor):
        raise TypeError(f"redistribute: got a {type(tensor).__name__}; it must be a DTensor")
    if placements is None:
        raise TypeError("redistribute: give placements, or out")
    mesh = tensor.device_mesh if mesh is None else mesh
    wanted = tuple(_wrapped(placement, tensor.ndim) for placement in placements)
    if len(wanted) != mesh.ndim:
        raise ValueError(
            f"redistribute: got {wanted} for a mesh of shape {tuple(mesh.shape)}; "
            "give one placement per mesh axis"
        )
    for placement in wanted:
        if _placement(placement) is None:
            raise ValueError(
                f"redistribute: got {placement!r}; a placement is one of DTensor's Replicate, "
                "Shard, _StridedShard and Partial"
            )
    # DTensor resolves what only it knows.
    known = [Replicate() if _placement(p) is None else p for p in tensor.placements]
    if _has_own_order(tensor._spec):
        known = [Replicate()] * len(known)
    if tuple(known) != tensor.placements:
        tensor = tensor.redistribute(placements=known)
    return tensor, mesh, wanted


def redistribute(tensor: Any, placements: Sequence[Any], mesh: Any) -> Any:
    return _Redistribute.apply(*_checked(tensor, placements, mesh))


def _checked_entry(name: str, tensor: Any, placements: Any, mesh: Any, out: Any) -> Any:
    own = placements.get(name) if isinstance(placements, Mapping) else placements
    try:
        if out is None:
            return _checked(tensor.detach(), own, mesh)
        if not isinstance(out, DTensor) or _has_own_order(out._spec) or out.shape != tensor.shape:
            raise ValueError(f"redistribute: out must be a DTensor of shape {tuple(tensor.shape)}")
        checked = _checked(tensor.detach(), own or out.placements, mesh or out.device_mesh)
        if checked[1:] != (out.device_mesh, out.placements):
            raise ValueError(
                f"redistribute: out is {out.placements} on {out.device_mesh}, and not as asked"
            )
        return checked
    except (TypeError, ValueError, IndexError) as error:
        raise type(error)(f"{error} (for {name!r})") from None


@torch.no_grad()  # type: ignore[untyped-decorator]
def redistribute_state(state: Mapping[str, Any], placements: Any, mesh: Any, out: Any) -> Any:
    """Values that are no DTensors stay as they are, or are copied into `out`."""
    for what, others in (("out", out), ("the placements", placements)):
        if isinstance(others, Mapping) and (unknown := others.keys() - state.keys()):
            raise ValueError(f"redistribute: {min(unknown)!r} in {what} names no tensor")
    if out is not None and (absent := state.keys() - out.keys()):
        raise ValueError(f"redistribute: tensor {min(absent)!r} is missing from out")
    by_meshes: dict[tuple[Any, Any], dict[str, Any]] = {}
    result, plain = dict(state) if out is None else out, []
    for name, value in state.items():
        target = None if out is None else out[name]
        if isinstance(value, DTensor):
            tensor, to, wanted = _checked_entry(name, value, placements, mesh, target)
            by_meshes.setdefault((tensor.device_mesh, to), {})[name] = tensor, wanted
        elif isinstance(target, torch.Tensor):
            if isinstance(target, DTensor) or getattr(value, "shape", None) != target.shape:
                raise ValueError(
                    f"redistribute: {name!r} is no DTensor; out needs a plain tensor like it"
                )
            plain.append((target, value))
    for (source, to), tensors in by_meshes.items():
        if _is_outside(source, to):
            result |= (
                {}
                if out
                else {k: _like(x, x._local_tensor, to, own) for k, (x, own) in tensors.items()}
            )
            continue
        ours = _meshes(source, to)
        sources = {
            k: _adopt(_waited(x._local_tensor), x._spec, ours[0]) for k, (x, _) in tensors.items()
        }
        wanted_by_name = {k: list(map(_placement, own)) for k, (_, own) in tensors.items()}
        targets = out and {k: _adopt(out[k]._local_tensor, out[k]._spec, ours[1]) for k in tensors}
        results = rs.redistribute_all(sources, wanted_by_name, out=targets, mesh=ours[1])
        for name, (tensor, wanted) in tensors.items():
            if out is None:
                result[name] = _like(tensor, _local_of(results[name], tensor.dtype, to), to, wanted)
            else:
                torch.autograd.graph.increment_version(out[name])
    for target, value in plain:
        target.copy_(value)
    return result


def _is_plain(spec: Any) -> bool:
    if spec.tensor_meta is None or _has_own_order(spec):
        return False
    if any(_placement(placement) is None for placement in spec.placements):
        return False
    # Versions of DTensor differ in how they cut uneven strided shards.
    return all(
        spec.shape[p.dim] % math.lcm(spec.mesh.size(), p.split_factor * spec.mesh.size(axis)) == 0
        for axis, p in enumerate(spec.placements)
        if type(p) is _StridedShard
    )


def _redistribute_local(
    local_tensor: Any, current_spec: Any, target_spec: Any, **options: Any
) -> Any:
    changes = zip(current_spec.placements, target_spec.placements, strict=False)
    if (
        not torch.compiler.is_compiling()
        and type(local_tensor) in (torch.Tensor, torch.nn.Parameter, AsyncCollectiveTensor)
        and not local_tensor.is_meta
        and torch._C._len_torch_dispatch_stack() == 0
        and any(old != new and not old.is_replicate() for old, new in changes)
        and current_spec.mesh == target_spec.mesh
        and dist.get_backend() not in ("fake", "threaded")
        and _is_plain(current_spec)
        and _is_plain(target_spec)
    ):
        return _exchange(
            _waited(local_tensor), current_spec, target_spec.mesh, target_spec.placements
        )
    return _original(local_tensor, current_spec, target_spec, **options)


def accelerate(enabled: bool) -> None:
    old, new = (_original, _redistribute_local) if enabled else (_redistribute_local, _original)
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.distributed") and vars(module).get(_original.__name__) is old:
            setattr(module, _original.__name__, new)
