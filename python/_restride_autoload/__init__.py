"""What PyTorch calls at the end of every `import torch`, because restride is a device plug-in. It
is outside the package so that it costs nothing, and does nothing, but under `restride check`."""

import os

# It names the folder of the run.
CHECK_VARIABLE = "RESTRIDE_CHECK"


def check_folder() -> str | None:
    """None also for a process that starts after its run has ended."""
    folder = os.environ.get(CHECK_VARIABLE)
    return folder if folder and os.path.isdir(folder) else None


def load() -> None:
    if check_folder() is not None:
        from restride._check import join

        join()
