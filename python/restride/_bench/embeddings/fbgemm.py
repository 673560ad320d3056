"""FBGEMM, at its full speed."""

import ctypes
import importlib
from pathlib import Path
from typing import Any

from restride._bench.measure import torch


def load_fbgemm() -> Any:
    """torch.ops.fbgemm. Nothing may have imported FBGEMM before.

    Some PyTorch wheels hold two copies of the processor's feature flags and fill in only one.
    Left alone, FBGEMM links to the empty one and runs scalar loops, some 20 times slower.
    """
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch.so"), ctypes.RTLD_GLOBAL)
    importlib.import_module("fbgemm_gpu")
    return torch.ops.fbgemm
