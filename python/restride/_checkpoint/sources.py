"""From the name that a user gives to a path or a URL."""

import os
import re
from typing import NamedTuple

from restride import _internal

StrPath = str | os.PathLike[str]

# A model's name on the hub, and then any subfolder or file.
HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([^/]+))?(?:/(.*))?", re.ASCII)
FILE_ENDINGS = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt")


class Source(NamedTuple):
    path: str
    options: _internal.SourceOptions
    notes: list[str]


def _hub_name(source: str) -> re.Match[str] | None:
    if source.startswith("hf://"):
        if found := HUB_NAME.fullmatch(source.removeprefix("hf://")):
            return found
        raise ValueError(f"{source!r} is not of the form hf://owner/model@revision/subfolder")
    found = None if os.path.lexists(source) else HUB_NAME.fullmatch(source)
    if found is None or found[1].endswith(FILE_ENDINGS):
        return None
    # A mistyped path is no business of the hub's.
    return None if found[3] and os.path.isdir(source.partition("/")[0]) else found


def locate(source: StrPath, revision: str | None, notes: list[str]) -> str:
    """A name that is no local path is looked up on the hub."""
    source = os.fspath(source)
    if found := _hub_name(source):
        from restride._checkpoint import hub

        return hub.locate(source, found[1], found[2] or revision, found[3] or "", notes)
    if ":/" not in source and not os.path.lexists(source):
        raise ValueError(f"{source!r}: no such file or folder")
    return source


def check_revision(revision: str | None, *sources: StrPath | None) -> None:
    if revision is not None and not any(_hub_name(os.fspath(own)) for own in sources if own):
        raise ValueError(f"--revision {revision!r} is for a name on the hub, and there is none")


def open_source(
    source: StrPath,
    select: str | None = None,
    config: StrPath | None = None,
    revision: str | None = None,
    assume_complete: bool = False,
) -> Source:
    """The revision is the source's, or if that is not on the hub, the config's."""
    check_revision(revision, source, config)
    notes: list[str] = []
    path = locate(source, revision, notes)
    if config is not None:
        config = locate(config, None if _hub_name(os.fspath(source)) else revision, notes)
    return Source(path, _internal.SourceOptions(select or "", config, assume_complete), notes)
