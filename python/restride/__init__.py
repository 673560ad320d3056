"""Moves tensors between layouts, devices and files at the speed of a plain copy."""

from typing import TYPE_CHECKING

from _restride_autoload import check_folder as _check_folder
from restride import _core
from restride._checkpoint.converting import reshard as reshard
from restride._checkpoint.reading import Checkpoint as Checkpoint
from restride._checkpoint.sync import WeightReceiver as WeightReceiver
from restride._checkpoint.sync import WeightSender as WeightSender
from restride._core import *  # noqa: F403
from restride._fuse import fuse as fuse
from restride._launch import init as init
from restride._launch import spawn as spawn

# isort: split
from restride import _internal  # _core has made these two
from restride import sparse as sparse

__version__ = _internal.version()

# Type checkers cannot evaluate the list, and find the same names without it.
if not TYPE_CHECKING:
    __all__ = [name for name in vars(_core) if not name.startswith("_")]
    # `from restride import *` leaves these two of Python's own alone.
    __all__ = [name for name in __all__ if name not in ("pow", "round")]
    __all__ += ["Checkpoint", "__version__", "fuse", "init", "reshard", "sparse", "spawn"]
    __all__ += ["WeightReceiver", "WeightSender"]

# Under `restride check` that starts the simulation, also in a program with no use for PyTorch.
if _check_folder() is not None:
    __import__("torch")
