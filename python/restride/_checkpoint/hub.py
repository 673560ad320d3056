"""The Hugging Face hub as a store. A file comes to the hub's own cache when it is first opened."""

import contextlib
import errno
import glob
import os
import re
from collections.abc import Iterator

from huggingface_hub import hf_hub_download, model_info, snapshot_download
from huggingface_hub.utils.tqdm import are_progress_bars_disabled as _are_bars_off
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

# By "owner/model@commit".
_files: dict[str, frozenset[str]] = {}


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    hides_bars = not os.isatty(2) and not _are_bars_off()
    if hides_bars:
        disable_progress_bars()
    try:
        yield
    except Exception as error:  # the client raises its own, its HTTP library's and OS errors
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OSError(errno.EIO, cause) from error
    finally:
        if hides_bars:
            enable_progress_bars()


def locate(source: str, model: str, revision: str | None, inside: str, notes: list[str]) -> str:
    """The URL of the commit that the revision is at now, so that all files come from one."""
    try:
        with _asking():
            # This notes the commit in the cache, or finds it there if the hub is out of reach.
            cached = str(snapshot_download(model, revision=revision, allow_patterns="config.json"))
    except OSError as error:
        raise ValueError(
            f"{source!r}: no such file or folder, and the hub did not provide it: {error.strerror}"
        ) from error
    commit = os.path.basename(cached)
    try:
        with _asking():
            files = model_info(model, revision=commit).siblings or ()
    except OSError:
        notes.append("the hub is out of reach: only cached files were taken")
        return os.path.join(cached, inside).rstrip("/")
    _files[f"{model}@{commit}"] = frozenset(file.rfilename for file in files)
    return f"hf://{model}@{commit}/{inside}".rstrip("/")


def _parse(url: str) -> tuple[str, str, str, frozenset[str]]:
    model, _, rest = url.removeprefix("hf://").partition("@")
    commit, _, inside = rest.partition("/")
    return model, commit, inside.strip("/"), _files.get(f"{model}@{commit}", frozenset())


class Store:
    def list(self, url: str) -> Iterator[tuple[str, bool]]:
        _, _, inside, files = _parse(url)
        start = f"{inside}/" if inside else ""
        rests = (
            file.removeprefix(start).partition("/") for file in files if file.startswith(start)
        )
        return ((name, bool(slash)) for name, slash, _ in rests)

    def open(self, url: str) -> str:
        model, commit, inside, files = _parse(url)
        if inside not in files:
            raise FileNotFoundError(errno.ENOENT, "the hub has no such file")
        with _asking():
            if (part := re.fullmatch(r"(.*-)0*1(-of-\d+\.\w+)", inside)) is not None:
                # The other parts will be wanted too, and come faster together.
                pattern = f"{glob.escape(part[1])}*{part[2]}"
                snapshot_download(model, revision=commit, allow_patterns=pattern)
            return str(hf_hub_download(model, inside, revision=commit))


plugin = Store()
