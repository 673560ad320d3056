"""`restride check`: runs a script on simulated devices."""

import os
import runpy
import stat
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from restride import _core


def _run_script(script: str, arguments: Sequence[str]) -> int:
    """As Python would, and with the status that Python would give."""
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def check(script: str, arguments: Sequence[str], **options: Any) -> int:
    """Raises RaceError if there was a race, also when the script failed, perhaps because of it."""
    # runpy reads a script twice, and would find a pipe empty.
    if not stat.S_ISREG(os.stat(script).st_mode):
        raise ValueError(f"check: {script!r} is not a regular file")
    try:
        from restride.torch import simulate
    except ModuleNotFoundError as error:
        raise _core.DeviceError(f"check: it needs PyTorch ({error})") from None

    with simulate(**options):
        status = _run_script(script, arguments)
        sys.stdout.flush()
    if status == 0:
        print("restride: no race found", file=sys.stderr)
    return status
