"""Ops that PyTorch calls on any accelerator, and has no CPU kernel for: the fused recurrent cells,
the steps of SyncBatchNorm, and the attention that DTensor knows how to shard."""

from typing import Any

import torch

_library = torch.library.Library("aten", "IMPL")


def _biased(gates: Any, bias: Any) -> Any:
    return gates if bias is None else gates + bias


def _lstm(
    from_input: Any, from_hidden: Any, cell: Any, bias: Any = None, hidden_bias: Any = None
) -> Any:
    gates = _biased(from_input, bias) + _biased(from_hidden, hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru(
    from_input: Any, from_hidden: Any, hidden: Any, bias: Any = None, hidden_bias: Any = None
) -> Any:
    x, h = _biased(from_input, bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    return candidate + keep * (hidden - candidate), candidate


def _widened(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _by_channel(values: Any, x: Any) -> Any:
    return values.view(-1, *[1] * (x.ndim - 2))


def _all_but_channels(x: Any) -> list[int]:
    return [0, *range(2, x.ndim)]


def _stats(x: Any, eps: float) -> Any:
    variance, mean = torch.var_mean(_widened(x), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    x: Any,
    means: Any,
    invstds: Any,
    running_mean: Any,
    running_var: Any,
    momentum: float,
    eps: float,
    counts: Any,
) -> Any:
    """A row of `means` and `invstds` for each rank."""
    counts = counts.to(means.dtype)
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (means * shares).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + value * momentum)
    return mean, (variance + eps).rsqrt()


def _normalize(x: Any, weight: Any, bias: Any, mean: Any, invstd: Any, eps: float) -> Any:
    scale = invstd if weight is None else invstd * weight
    y = (x - _by_channel(mean, x)) * _by_channel(scale, x)
    return _biased(y, None if bias is None else _by_channel(bias, x)).to(x.dtype)


def _backward_sums(grad: Any, x: Any, mean: Any, invstd: Any, weight: Any, *wanted: bool) -> Any:
    plain = _widened(grad).sum(_all_but_channels(x))
    weighted = (grad * (x - _by_channel(mean, x))).sum(_all_but_channels(x))
    dtype = mean.dtype if weight is None else weight.dtype
    return plain, weighted, (weighted * invstd).to(dtype), plain.to(dtype, copy=True)


def _backward_input(
    grad: Any, x: Any, mean: Any, invstd: Any, weight: Any, plain: Any, weighted: Any, counts: Any
) -> Any:
    total = counts.sum()
    slope = _by_channel(invstd * invstd * weighted / total, x)
    centered = grad - _by_channel(plain / total, x) - (x - _by_channel(mean, x)) * slope
    return (centered * _by_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


def _laid_out_as(x: Any, like: Any) -> Any:
    """DTensor takes a result's strides from the op's fake kernel."""
    return torch.empty_like(like).copy_(x)


def _attend(
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    needs_sums: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Any:
    """The result, the logarithms of the rows' sums, and a seed and an offset that nothing reads."""
    out, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout, is_causal, attn_mask=bias, scale=scale
    )
    return out, sums.contiguous(), *(query.new_zeros((), dtype=torch.int64) for _ in range(2))


def _attend_backward(
    grad: Any, inputs: Any, bias: Any, out: Any, sums: Any, *options: Any, scale: float | None
) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, *inputs, out, sums, *options, attn_mask=bias, scale=scale
    )


def _cudnn(*args: Any, scale: float | None = None) -> Any:
    query, key = args[:2]
    out, sums, *random = _attend(*args[:7], scale=scale)  # type: ignore[misc]
    lengths = query.shape[2], key.shape[2]
    return _laid_out_as(out, query), sums[..., None], None, None, *lengths, *random, None


def _cudnn_backward(grad: Any, *args: Any, scale: float | None = None) -> Any:
    inputs, (out, sums, _seed, _offset, bias, *_lengths, dropout, is_causal) = args[:3], args[3:]
    sums = sums.view(out.shape[:3])
    grads = _attend_backward(grad, inputs, bias, out, sums, dropout, is_causal, scale=scale)
    return tuple(map(_laid_out_as, grads, inputs))


def _efficient(*args: Any, scale: float | None = None) -> Any:
    out, sums, *random = _attend(*args, scale=scale)  # type: ignore[misc]
    padded = torch.nn.functional.pad(sums, (0, -sums.shape[2] % 32))
    return out.transpose(1, 2).contiguous().transpose(1, 2), padded, *random


def _efficient_backward(grad: Any, *args: Any, scale: float | None = None) -> Any:
    inputs, (bias, out, sums, _seed, _offset, dropout, _wanted, *causal) = args[:3], args[3:]
    sums = sums[..., : out.shape[2]]
    return *_attend_backward(grad, inputs, bias, out, sums, dropout, any(causal), scale=scale), None


def register() -> None:
    for name, kernel in (
        ("cudnn_attention", _cudnn),
        ("cudnn_attention_backward", _cudnn_backward),
        ("efficient_attention", _efficient),
        ("efficient_attention_backward", _efficient_backward),
    ):
        _library.impl(f"_scaled_dot_product_{name}", kernel, "PrivateUse1")
    for name, step in (
        ("stats", _stats),
        ("gather_stats_with_counts", _gather_stats),
        ("elemt", _normalize),
        ("backward_reduce", _backward_sums),
        ("backward_elemt", _backward_input),
    ):
        _library.impl(f"batch_norm_{name}", step, "PrivateUse1")
    # The last result of each cell is a workspace, which only the fused backward would read.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("_thnn_fused_lstm_cell", _lstm, key)
        _library.impl("_thnn_fused_gru_cell", _gru, key)
