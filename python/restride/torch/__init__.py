"""PyTorch adapters. Importing this registers the torch.distributed backend "restride"."""

from typing import Any

from restride.torch._backend import register as _register

__all__ = ["accelerate_dtensor", "redistribute"]

_register()


# DTensor takes seconds to import, which a program that only wants the backend should not pay.


def redistribute(dtensor: Any, placements: Any, mesh: Any = None) -> Any:
    """The DTensor under other placements, on its own DeviceMesh or another, as one exchange.

    All ranks of both meshes call it. It is differentiable, and works under any backend.
    """
    from restride.torch import _dtensor

    return _dtensor.redistribute(dtensor, placements, mesh)


def accelerate_dtensor(enabled: bool = True) -> None:
    """Routes DTensor's own redistributions through restride. All ranks must call it."""
    from restride.torch import _dtensor

    _dtensor.accelerate(enabled)
