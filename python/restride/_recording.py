"""PyTorch's tracers and forward-mode AD follow PyTorch's own ops, and would miss restride's."""

import sys
from typing import Any

import torch
from torch.autograd import forward_ad


def refuse_if_recorded(op: str, tensor: Any) -> None:
    # A trace keeps an autograd.Function whole, and its forward is where this mode is off.
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if (torch.jit.is_tracing() and not in_function) or (make_fx and make_fx.get_proxy_mode()):
        raise ValueError(
            f"{op}: PyTorch is tracing, and would keep this call's result as a constant; "
            "wrap the call with torch.library.custom_op, or use PyTorch's own op"
        )
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        # A custom op's kernel runs with autograd's dispatch off, which reading a tangent needs.
        with torch._C._SetExcludeDispatchKeyGuard(
            torch._C.DispatchKey.AutogradFunctionality, False
        ):
            has_tangent = forward_ad.unpack_dual(tensor).tangent is not None
        if has_tangent:
            raise ValueError(
                f"{op}: the tensor has a tangent of forward-mode AD, which restride would drop; "
                "pass its primal, or call from a torch.autograd.Function with a jvp"
            )
