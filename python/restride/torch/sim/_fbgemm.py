"""FBGEMM's training ops on sim devices, by its CPU kernels.

Their own autograd looks at the device, so the shim's fallback would come too late.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

_LOOKUP = re.compile(r"split_embedding_codegen_lookup_\w+_function_pt2")
# Their CPU kernels record their own gradients.
_SELF_RECORDING = ("dense_embedding_codegen_lookup_function", "index_select_dim0")
_library = torch.library.Library("fbgemm", "IMPL")


def _to_device(results: Sequence[Any], device: Any, name: str) -> list[Any]:
    """As the kernel's own writes, for which the host does not wait."""
    outputs = [None if x is None else torch.empty_like(x, device=device) for x in results]
    for output, x in zip(outputs, results, strict=True):
        if x is not None:
            torch.ops._restride_sim.take_turn([], [output], name)[0].copy_(x)
    return outputs


class _OnCpu(torch.autograd.Function):  # type: ignore[misc]
    """Runs `kernel`, and later its backward, on the memory of `tensors`. Backward may update the
    last `num_updated` of them, as a fused optimizer does."""

    @staticmethod
    def forward(
        ctx: Any, name: str, kernel: Callable[..., Any], num_updated: int, *tensors: Any
    ) -> Any:
        aliases = torch.ops._restride_sim.take_turn(tensors, [], name)
        for alias, is_wanted in zip(aliases, ctx.needs_input_grad[3:], strict=True):
            alias.requires_grad_(is_wanted)
        with torch.enable_grad():
            results = kernel(aliases)
        ctx.call = name, len(tensors) - num_updated, tensors, aliases, results
        return tuple(_to_device(results, tensors[0].device, name))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        name, num_read, tensors, aliases, results = ctx.call
        name += " (backward)"
        reads, writes = [*gradients, *tensors[:num_read]], tensors[num_read:]
        gradients = torch.ops._restride_sim.take_turn(reads, writes, name)[: len(gradients)]
        torch.autograd.backward(results, gradients, retain_graph=True)
        found = [alias.grad for alias in aliases]
        for alias in aliases:
            alias.grad = None
        return None, None, None, *_to_device(found, tensors[0].device, name)


def _is_on_sim(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.is_sim)


def _run_on_cpu(name: str, *args: Any, updated: Sequence[Any] = ()) -> Any:
    op = getattr(torch.ops.fbgemm, name).default
    leaves, structure = pytree.tree_flatten(args)
    places = [i for i, leaf in enumerate(leaves) if _is_on_sim(leaf)]
    is_updated = {i: any(leaves[i] is x for x in updated) for i in places}
    places.sort(key=is_updated.__getitem__)

    def kernel(aliases: Sequence[Any]) -> list[Any]:
        on_cpu = dict(enumerate(leaves)) | dict(zip(places, aliases, strict=True))
        return list(pytree.tree_leaves(op(*pytree.tree_unflatten(on_cpu.values(), structure))))

    outputs = _OnCpu.apply(name, kernel, sum(is_updated.values()), *(leaves[i] for i in places))
    return list(outputs) if isinstance(op._schema.returns[0].type, torch.ListType) else outputs[0]


def _lookup(name: str, *args: Any) -> Any:
    """On a GPU, the weights and each of the optimizer's states are a list of device memory, unified
    memory, placements and offsets. The CPU's lists lack the second."""
    schema = getattr(torch.ops.fbgemm, name).default._schema
    values, updated = list(args), []
    for i, (argument, value) in enumerate(zip(schema.arguments, args, strict=False)):
        if str(argument.type) == "List[Tensor]":
            if value[1].numel() > 0:
                raise RuntimeError(f"{name}: {argument.name} is in unified memory; sim has none")
            values[i] = [value[0], *value[2:4]]
            updated.append(value[0])
    return _run_on_cpu(name, *values, updated=updated)


def _keyed_select(
    values: Any,
    lengths: Any,
    offsets: Any,
    indices: Any,
    batch_size: int,
    weights: Any = None,
    total: int | None = None,
) -> list[Any]:
    """The same bags of each key. FBGEMM has it only for a GPU."""
    firsts = torch.arange(0, len(lengths), batch_size, device=indices.device)
    picks = (firsts[:, None] + indices).flatten().int()
    picked = torch.ops.restride.permute_1D_sparse_data(picks, lengths, values, weights, total)
    return [picked[1], picked[0], *[picked[2]] * (weights is not None)]


def _kernel_for(name: str) -> Callable[..., Any] | None:
    has_kernel = functools.partial(
        torch._C._dispatch_has_kernel_for_dispatch_key, f"fbgemm::{name}"
    )
    if _LOOKUP.fullmatch(name):
        return functools.partial(_lookup, name)
    if name == "keyed_jagged_index_select_dim1":
        return _keyed_select
    if name in _SELF_RECORDING or (has_kernel("AutogradCPU") and not has_kernel("Autograd")):
        return getattr(torch.ops.restride, name, functools.partial(_run_on_cpu, name))
    return None


def serve(package: Any) -> None:
    """Once FBGEMM has defined them."""
    for full_name in torch._C._dispatch_get_all_op_names():
        library, _, name = full_name.partition("::")
        if library == "fbgemm" and "." not in name and (kernel := _kernel_for(name)) is not None:
            _library.impl(name, kernel, "AutogradPrivateUse1")
            if not torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "PrivateUse1"):
                _library.impl(name, kernel, "PrivateUse1")
