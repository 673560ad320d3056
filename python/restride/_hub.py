"""Finds a checkpoint on disk, or else on the Hugging Face hub."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from restride import _internal

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
FILE_ENDINGS = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt")


class Source(NamedTuple):
    path: str
    listed: Sequence[str] = ()  # all the files that the hub has
    notes: Sequence[str] = ()


def locate(source: str) -> Source:
    """A hub name is downloaded to the hub's cache, unless it is there."""
    if os.path.lexists(source):
        return Source(source)
    if not HUB_NAME.fullmatch(source) or source.endswith(FILE_ENDINGS):
        raise ValueError(f"{source!r}: no such file or folder")
    try:
        found = _download(source)
    except Exception as error:  # the hub's client raises its own, its HTTP library's and OS errors
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"{source!r}: no such file or folder, and the hub did not provide it: {cause}"
        ) from error
    if found is None:
        raise ValueError(
            f"{source!r}: the hub has no safetensors weights for it, and pickles are not read"
        )
    return found


def _download(name: str) -> Source | None:
    from glob import escape

    from huggingface_hub import model_info, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not os.isatty(2):
        disable_progress_bars()
    try:
        listed = [file.rfilename for file in model_info(name).siblings or ()]
    except Exception:
        # The client then looks in its cache, and else raises the better error.
        folder = snapshot_download(name, allow_patterns="config.json")
        return Source(str(folder), notes=["the hub is out of reach: only cached files were taken"])
    if not any(file.endswith(".safetensors") for file in listed):
        return None
    ignored = [escape(path) for path in _internal.left_behind(listed)]
    return Source(str(snapshot_download(name, ignore_patterns=ignored)), listed)
