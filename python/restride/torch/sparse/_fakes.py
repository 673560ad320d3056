"""The shapes of the sparse ops' results, for tracing. The real calls check the arguments."""

from typing import Any

import torch

FP32, FP16, INT8, INT4, BF16 = 0, 1, 2, 3, 5
_NO_POOLING = 2
_FLOATS = {FP32: torch.float32, FP16: torch.float16, BF16: torch.bfloat16}


def _given_or_new(size: Any) -> Any:
    return torch.library.get_ctx().new_dynamic_size() if size is None else size


def like(x: Any, *others: Any) -> Any:
    return None if x is None else x.new_empty(x.shape)


def all_to_one(inputs: list[Any], device: Any) -> list[Any]:
    return [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        if x.device in (device, torch.device("cpu"))
        else x.new_empty(x.shape, device=device)
        for x in inputs
    ]


def sum_to_one(inputs: list[Any], device: Any) -> Any:
    first = inputs[0]
    return first.new_empty(first.shape, device=first.device if first.is_cpu else device)


def merge(inputs: list[Any], size: Any, device: Any, cat_dim: int = 1) -> Any:
    shape = list(inputs[0].shape)
    shape[cat_dim] = sum(x.shape[cat_dim] for x in inputs)
    return inputs[0].new_empty(shape, device=device)


def bucketize(
    is_inference: bool,
    lengths: Any,
    indices: Any,
    has_places: bool,
    is_sequence: bool,
    block_sizes: Any,
    my_size: Any,
    weights: Any = None,
    *options: Any,
) -> tuple[Any, ...]:
    extras = [has_places, is_sequence, *([options[3:4] == (True,)] if is_inference else [])]
    return (
        lengths.new_empty(lengths.numel() * my_size),
        like(indices),
        like(weights),
        *(like(indices) if is_wanted else None for is_wanted in extras),
    )


def permute(
    ndim: int, picks: Any, lengths: Any, values: Any, weights: Any = None, total: Any = None
) -> tuple[Any, ...]:
    total = _given_or_new(total)
    return (
        lengths.new_empty(picks.numel(), *lengths.shape[1:ndim]),
        *(None if x is None else x.new_empty(total, *x.shape[1:]) for x in (values, weights)),
    )


def complete_cumsum(x: Any) -> Any:
    return x.new_empty(*x.shape[:-1], x.shape[-1] + 1)


def select(values: Any, lengths: Any, indices: Any, rows: Any = None) -> list[Any]:
    return [
        values.new_empty(_given_or_new(rows), values.shape[1]),
        lengths.new_empty(indices.numel()),
    ]


def padded(values: Any, offsets: list[Any], max_lengths: list[Any], padding: float = 0) -> Any:
    return values.new_empty(offsets[0].numel() - 1, *max_lengths, *values.shape[1:])


def jagged(dense: Any, offsets: list[Any], rows: Any = None) -> Any:
    return dense.new_empty(_given_or_new(rows), dense.shape[-1])


def lookup(*args: Any) -> Any:
    features, total_width = args[3].numel(), args[6]
    indices, offsets, pooling = args[12:15]
    code = args[16] if len(args) > 16 else FP16
    if code == INT4:
        raise NotImplementedError("lookup: output_dtype is INT4, which PyTorch cannot trace")
    if pooling == _NO_POOLING:
        rows, width = indices.numel(), max(each or 0 for each in (*args[7:12], *args[20:21]))
        header = 4 if indices.is_cpu else 8
    else:
        rows, width, header = (offsets.numel() - 1) // features, total_width, 8 * features
    if code == INT8:
        return indices.new_empty(rows, width + header, dtype=torch.uint8)
    return indices.new_empty(rows, width, dtype=_FLOATS[code])


def to_bytes(x: Any) -> Any:
    return x.new_empty(*x.shape[:-1], x.shape[-1] + 8, dtype=torch.uint8)


def to_bits(x: Any, bits: int) -> Any:
    return x.new_empty(*x.shape[:-1], x.shape[-1] * bits // 8 + 4, dtype=torch.uint8)


def from_bytes(x: Any, code: int = FP32, is_last: bool = True, is_wide: bool = True) -> Any:
    return x.new_empty(*x.shape[:-1], x.shape[-1] - (8 if is_wide else 4), dtype=_FLOATS[code])


def from_bits(x: Any, bits: int, code: int = FP32, is_last: bool = True) -> Any:
    return x.new_empty(*x.shape[:-1], (x.shape[-1] - 4) * (8 // bits), dtype=_FLOATS[code])
