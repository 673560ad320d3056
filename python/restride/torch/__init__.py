"""PyTorch adapters.

Importing this registers the torch.distributed backend "restride", and torch.ops.restride.
"""

from typing import Any

# First, because under `restride check` it imports the modules below as it ends.
import torch  # noqa: F401

from restride.torch.distributed import _backend
from restride.torch.sim._simulate import simulate
from restride.torch.sparse import _fbgemm, _ops

__all__ = ["accelerate_dtensor", "accelerate_fbgemm", "explain", "redistribute", "simulate"]

_backend.register()
_ops.register()


def accelerate_fbgemm(enabled: bool = True) -> None:
    """Serves torch.ops.fbgemm's sparse and cross-device ops, with or without FBGEMM."""
    _fbgemm.accelerate(enabled)


# DTensor and Dynamo take seconds to import, which a program that needs neither should not pay.


def explain(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a module or a function once under torch.compile(backend="restride"), and its backward
    if it has one, and reports the fused regions. No `.grad` changes."""
    from restride.torch.compile import _report

    return _report.explain(model, args, kwargs)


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
