"""Where restride's functions go when an operand is being recorded, or needs a gradient."""

from typing import Any

from restride import _core
from restride._fuse.arguments import leaves
from restride._fuse.arrays import TracedArray, in_own_terms


def call(name: str, *args: Any) -> Any:
    """`args` are all of the function's, in order."""
    if any(type(value) is TracedArray for value in leaves(args)):
        keywords = {"pad": ("mode",), "var": ("keepdim", "correction")}.get(name, ())
        given = len(args) - len(keywords)
        named = dict(zip(keywords, args[given:], strict=True))
        return in_own_terms(getattr(_core, name), *args[:given], **named)
    from restride.torch.compile import _spelled

    return _spelled.call(name, *args)
