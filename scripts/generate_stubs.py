"""Writes the stubs of the compiled modules, from their signatures and docstrings.

The build runs it: generate_stubs.py EXTENSION FOLDER
"""

import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType

from nanobind.stubgen import StubGen

# What python/binding/runtime/annotated.h refers to.
DEFINITIONS = """
import builtins
import collections.abc
import typing
import typing_extensions

import restride._core

# An rs.Tensor, a NumPy array, a PyTorch tensor or another DLPack producer.
_Array = typing.TypeVar("_Array")
_Ints: typing.TypeAlias = typing.SupportsIndex | collections.abc.Iterable[typing.SupportsIndex]
_Placement: typing.TypeAlias = (
    restride._core.Replicate
    | restride._core.Shard
    | restride._core.StridedShard
    | restride._core.Partial
)
"""


def load(extension: str) -> None:
    """Imports it as restride._core, without the rest of the package, which is not installed yet."""
    sys.modules["restride"] = ModuleType("restride")
    spec = importlib.util.spec_from_file_location("restride._core", extension)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    # Tracebacks show the errors as the package's own, and the stub would import them from there.
    for value in vars(sys.modules[spec.name]).values():
        if isinstance(value, type) and value.__module__ == "restride":
            value.__module__ = spec.name


def stub_of(module: ModuleType) -> str:
    generator = StubGen(module, include_private=True)  # or it would leave out `fill_`
    generator.put(module)
    # A result that may be of several kinds must still be usable without a cast.
    text = re.sub(r"-> object:", "-> typing.Any:", generator.get())
    # A traced value poses as a Tensor only at run time.
    text = re.sub(r" +@property\n +@staticmethod\n +def __class__.*\n", "", text)
    # Our TimeoutError hides its own base.
    text = text.replace(", TimeoutError):", ", builtins.TimeoutError):")
    return text + DEFINITIONS


if __name__ == "__main__":
    load(sys.argv[1])
    for name in ("_core", "_internal", "sparse"):
        Path(sys.argv[2], f"{name}.pyi").write_text(stub_of(sys.modules[f"restride.{name}"]))
