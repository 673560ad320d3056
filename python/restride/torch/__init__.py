"""PyTorch adapters.

Importing this registers the torch.distributed backend "restride", and torch.ops.restride.
"""

from typing import Any

from restride.torch.distributed import _backend
from restride.torch.sim._simulate import simulate
from restride.torch.sparse import _fbgemm, _ops

__all__ = ["accelerate_dtensor", "accelerate_fbgemm", "redistribute", "simulate"]

_backend.register()
_ops.register()


def accelerate_fbgemm(enabled: bool = True) -> None:
    """Serves torch.ops.fbgemm's sparse and cross-device ops, with or without FBGEMM."""
    _fbgemm.accelerate(enabled)


# DTensor takes seconds to import, which a program that only wants the backend should not pay.


def redistribute(dtensor: Any, placements: Any, mesh: Any = None) -> Any:
    """The DTensor under other placements, on its own DeviceMesh or another, as one exchange.

    All ranks of both meshes call it. It is differentiable, and works under any backend.
    """
    from restride.torch.distributed import _dtensor

    return _dtensor.redistribute(dtensor, placements, mesh)


def accelerate_dtensor(enabled: bool = True) -> None:
    """Routes DTensor's own redistributions through restride. All ranks must call it."""
    from restride.torch.distributed import _dtensor

    _dtensor.accelerate(enabled)
