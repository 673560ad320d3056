"""Checkpoints. Importing this registers the formats and stores that are Python's own."""

import importlib
from typing import Any

from restride import _core


class _Plugin:
    """Stands for a module or its `plugin`, which a job imports only if it needs it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, attribute: str) -> Any:
        module = importlib.import_module(f"{__name__}.{self.name}")
        return getattr(getattr(module, "plugin", module), attribute)


# The later ones are asked first, since their files are also those of torch.save.
for _format in ("torch_save", "zero", "dcp"):
    _core.register_format(_Plugin(_format))
_core.register_store("hf", _Plugin("hub"))
_core.register_store("s3", _Plugin("s3"))
