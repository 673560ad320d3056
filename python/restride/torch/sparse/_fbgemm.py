"""restride's kernels behind torch.ops.fbgemm."""

import contextlib
import importlib
import sys
import warnings
from typing import Any

import torch

from restride.torch.sparse._ops import OPS, SIM_KEYS

_PACKAGE = "fbgemm_gpu"
# The schemas that FBGEMM lacks, which stay for good, and our kernels over its own.
_schemas: Any = None
_kernels: Any = None
_sim_kernels: Any = None
# FBGEMM builds it from other ops, and a kernel for a device would cut off its gradient.
_COMPOSITE = "jagged_index_select"


class _RefuseFbgemm:
    """PyTorch would abort the process when FBGEMM's library defined a schema once more."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        if name == _PACKAGE:
            raise ModuleNotFoundError(
                f"import {_PACKAGE}: accelerate_fbgemm() found no FBGEMM that loads, and has "
                "defined its ops itself; make FBGEMM importable before that call",
                name=name,
            )


def _is_defined(name: str) -> bool:
    return bool(torch._C._dispatch_has_kernel(f"fbgemm::{name}"))


def _define_missing() -> Any:
    # An installed FBGEMM goes first, so that a later import finds its work done.
    with contextlib.suppress(ImportError, OSError):
        importlib.import_module(_PACKAGE)
    library = torch.library.Library("fbgemm", "FRAGMENT")
    for op in OPS:
        if not _is_defined(op.name):
            op.define(library)
            op.serve(library)
    if sys.modules.get(_PACKAGE) is None:
        sys.meta_path.insert(0, _RefuseFbgemm)
    return library


def _is_composite(name: str) -> bool:
    """Such an op calls the others, and a kernel for a device would cut off its gradient."""
    return bool(
        torch._C._dispatch_has_kernel_for_dispatch_key(
            f"fbgemm::{name}", "CompositeImplicitAutograd"
        )
    )


def accelerate(enabled: bool) -> None:
    global _schemas, _kernels
    if not enabled and _kernels is not None:
        _kernels._destroy()
        _kernels = None
    if not enabled or _kernels is not None:
        return
    _schemas = _schemas or _define_missing()
    _kernels = torch.library.Library("fbgemm", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*Overriding a previously registered kernel")
        for op in OPS:
            if not _is_composite(op.name):
                op.serve(_kernels)


def serve_on_sim() -> None:
    """For whoever defines the ops, now or later."""
    global _sim_kernels
    _sim_kernels = torch.library.Library("fbgemm", "IMPL")
    for op in OPS:
        if op.name != _COMPOSITE:
            op.serve(_sim_kernels, SIM_KEYS)
