"""The gradients of the sparse ops that only move floats. `ops` is the namespace of the op."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch


@dataclass(frozen=True)
class Gradient:
    save: Callable[..., None]
    backward: Callable[..., tuple[Any, ...]]


def _completed(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    """With None for the other inputs, of which PyTorch leaves out trailing defaults."""
    nothing = [[None] * len(x) if isinstance(x, list) else None for x in ctx.needs_input_grad]
    return (*gradients, *nothing[len(gradients) :])[: len(nothing)]


def _save_first_rows(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(*(x for x in inputs[1:] if isinstance(x, torch.Tensor)))


def _row_numbers(rows: Any, gradient: Any) -> Any:
    """An op that moves these says where each row of its result came from."""
    return torch.arange(rows, device=gradient.device)


def _scatter(gradient: Any, sources: Any, rows: Any) -> Any:
    return gradient.new_zeros(rows, *gradient.shape[1:]).index_add(0, sources.flatten(), gradient)


def _select(name: str, ops: Any, ctx: Any, gradient: Any) -> tuple[Any, ...]:
    gradient = gradient[0] if isinstance(gradient, list | tuple) else gradient
    numbers = _row_numbers(ctx.shape[0], gradient)[:, None]
    sources = getattr(ops, name)(numbers, *ctx.saved_tensors, gradient.shape[0])
    sources = sources[0] if isinstance(sources, list) else sources
    return _completed(ctx, _scatter(gradient, sources, ctx.shape[0]))


def _save_permute(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.rows = inputs[2].shape[0]
    ctx.save_for_backward(*inputs[:2])


def _permute(name: str, ops: Any, ctx: Any, _: Any, *gradients: Any) -> tuple[Any, ...]:
    numbers = _row_numbers(ctx.rows, gradients[0])
    sources = getattr(ops, name)(*ctx.saved_tensors, numbers, None, gradients[0].shape[0])[1]
    wanted = zip(gradients, ctx.needs_input_grad[2:], strict=False)
    return _completed(
        ctx,
        None,
        None,
        *(_scatter(x, sources, ctx.rows) if is_wanted else None for x, is_wanted in wanted),
    )


def permute(name: str) -> Gradient:
    return Gradient(_save_permute, partial(_permute, name))


def _pooled(ops: Any, ctx: Any, gradient: Any) -> tuple[Any, ...]:
    offsets, picks, inverse_offsets, inverse_picks = ctx.saved_tensors
    return _completed(
        ctx, ops.permute_pooled_embs(gradient, inverse_offsets, inverse_picks, offsets, picks)
    )


def _save_levels(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(*inputs[1])


def _padded(ops: Any, ctx: Any, gradient: Any) -> tuple[Any, ...]:
    offsets = list(ctx.saved_tensors)
    dense = gradient.reshape(*gradient.shape[: len(offsets) + 1], math.prod(ctx.shape[1:]))
    return _completed(
        ctx, ops.dense_to_jagged_forward(dense, offsets, ctx.shape[0]).view(ctx.shape)
    )


def _jagged(ops: Any, ctx: Any, gradient: Any) -> tuple[Any, ...]:
    return _completed(
        ctx, ops.jagged_to_padded_dense_forward(gradient, ctx.saved_tensors, ctx.shape[1:-1])
    )


def _save_pieces(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.dim = inputs[3]
    ctx.sizes = [x.shape[ctx.dim] for x in inputs[0]]
    ctx.devices = [x.device for x in inputs[0]]


def _merge(ops: Any, ctx: Any, gradient: Any) -> tuple[Any, ...]:
    pieces = zip(gradient.split(ctx.sizes, ctx.dim), ctx.devices, strict=True)
    return _completed(ctx, [piece.to(device) for piece, device in pieces])


SELECT = Gradient(_save_first_rows, partial(_select, "jagged_index_select"))
SELECT_FORWARD = Gradient(_save_first_rows, partial(_select, "jagged_index_select_2d_forward"))
POOLED = Gradient(_save_first_rows, _pooled)
PADDED = Gradient(_save_levels, _padded)
JAGGED = Gradient(_save_levels, _jagged)
MERGE = Gradient(_save_pieces, _merge)
