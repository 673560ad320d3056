"""The progress bar of `restride reshard` and `diff`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(is_shown: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of (stage, bytes done, bytes in all). It draws only on a terminal."""
    if not (is_shown and sys.stderr.isatty()):
        yield lambda stage, done, total: None
        return

    # Imported here because that takes a good part of a short job's time.
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description:6}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    tasks: dict[str, progress.TaskID] = {}
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:

        def update(stage: str, done: int, total: int) -> None:
            if total == 0:
                return
            if stage not in tasks:
                tasks[stage] = bar.add_task(stage, total=total)
            bar.update(tasks[stage], completed=done)

        yield update
