"""Finds a checkpoint on disk, or else on the Hugging Face hub."""

import os
import re

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
FILE_ENDINGS = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt")
SIDE_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.spm", "LICENSE*", "NOTICE*")


def locate(source: str) -> str:
    """A path for `source`. A hub name is downloaded to the hub's cache, unless it is there."""
    if os.path.lexists(source):
        return source
    if not HUB_NAME.fullmatch(source) or source.endswith(FILE_ENDINGS):
        raise ValueError(f"{source!r}: no such file or folder")
    try:
        folder = _download(source)
    except Exception as error:  # the hub's client raises its own, its HTTP library's and OS errors
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"{source!r}: no such file or folder, and the hub did not provide it: {cause}"
        ) from error
    if not any(name.endswith(".safetensors") for name in os.listdir(folder)):
        raise ValueError(
            f"{source!r}: the hub has no safetensors weights for it, and pickles are not read"
        )
    return folder


def _download(name: str) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not os.isatty(2):
        disable_progress_bars()
    # Repositories often hold the weights again, for other runtimes or in subfolders.
    for weights in ("model*.safetensors", "*.safetensors"):
        folder = snapshot_download(
            name, allow_patterns=[weights, *SIDE_FILES], ignore_patterns="*/*"
        )
        if any(file.endswith(".safetensors") for file in os.listdir(folder)):
            break
    return str(folder)
