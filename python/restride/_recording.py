"""PyTorch's tracers, modes and forward-mode AD follow its own ops, and would miss restride's."""

import sys
from typing import Any

FOLLOWED = object()
# They only choose devices.
_HARMLESS_MODES = ("DeviceContext", "_Renaming")


def torch_modes(torch: Any) -> Any:
    """All that changes what PyTorch's ops mean, or FOLLOWED if something has to see each op."""
    native = torch._C
    if (
        native._len_torch_dispatch_stack()
        or native._is_tracing()
        or native._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return FOLLOWED
    modes: tuple[Any, ...] = native.is_grad_enabled(), native.get_default_dtype()
    if native._len_torch_function_stack():
        stack = torch.overrides._get_current_function_mode_stack()
        if any(type(mode).__name__ not in _HARMLESS_MODES for mode in stack):
            return FOLLOWED
        modes += tuple(getattr(mode, "device", None) for mode in stack)
    if native._is_any_autocast_enabled():
        for kind in ("cpu", "cuda", "xpu", native._get_privateuse1_backend_name()):
            modes += (native.is_autocast_enabled(kind) and native.get_autocast_dtype(kind),)
    return modes


def objection_to(tensor: Any) -> str | None:
    """Why an op cannot just use this PyTorch tensor's memory, under the present modes."""
    torch = sys.modules["torch"]
    # A trace keeps an autograd.Function whole, and its forward is where this mode is off.
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    stack = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    if any(hasattr(mode, "records_for_fusion") for mode in stack):
        return "it is not supported in a fused function, since it needs a tensor that has values"
    if (
        (torch.jit.is_tracing() and not in_function)
        or (make_fx and make_fx.get_proxy_mode())
        or any(mode.is_infra_mode() for mode in stack)
    ):
        return (
            "PyTorch is tracing, and would keep this call's result as a constant; "
            "wrap the call with torch.library.custom_op, or use PyTorch's own op"
        )
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        # A custom op's kernel runs with autograd's dispatch off, which reading a tangent needs.
        with torch._C._SetExcludeDispatchKeyGuard(
            torch._C.DispatchKey.AutogradFunctionality, False
        ):
            has_tangent = forward_ad.unpack_dual(tensor).tangent is not None
        if has_tangent:
            return (
                "the tensor has a tangent of forward-mode AD, which restride would drop; "
                "pass its primal, or call from a torch.autograd.Function with a jvp"
            )
    return None
