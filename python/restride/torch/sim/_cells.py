"""The fused recurrent cells, which PyTorch calls on any accelerator, and has no CPU kernel for."""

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


def register() -> None:
    """The last result of each is a workspace, which only the fused backward would read."""
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("_thnn_fused_lstm_cell", _lstm, key)
        _library.impl("_thnn_fused_gru_cell", _gru, key)
