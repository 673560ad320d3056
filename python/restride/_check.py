"""`restride check`: every Python process under a command runs on simulated devices.

The run has a folder, which a variable in the environment names. It holds the options, and a log and
a trace from each process. A process joins when it imports PyTorch or restride.
"""

import contextlib
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from _restride_autoload import CHECK_VARIABLE, check_folder
from restride import _core, _internal

_OPTIONS = "options.json"
# Lightning's first rank, for one, starts the others and does not wait for them.
_SECONDS_FOR_STRAGGLERS = 60


def join() -> None:
    from restride.torch.sim._simulate import simulate

    simulate(**json.loads(Path(str(check_folder()), _OPTIONS).read_text()))


def script_command(script: str, arguments: Sequence[str], nproc: int | None) -> list[str]:
    # Each rank reads it, and so do the children of multiprocessing.
    if not stat.S_ISREG(os.stat(script).st_mode):
        raise ValueError(f"check: {script!r} is not a regular file")
    if nproc is None:
        return [sys.executable, script, *arguments]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [sys.executable, *torchrun, f"--nproc-per-node={nproc}", script, *arguments]


def _run(command: Sequence[str], folder: str) -> int:
    """Gives a shell's status. It outlives the command, in order to report."""
    variables = {CHECK_VARIABLE: folder, "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: received.append(number))
    process = subprocess.Popen(command, env=os.environ | variables, close_fds=False)
    while (status := process.poll()) is None:
        latest = received.pop() if received else None
        # A terminal has sent Ctrl-C to the command too, which then needs no second.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1 if latest == signal.SIGINT else 0.05)
        if latest is not None:
            process.send_signal(latest)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return status if status >= 0 else 128 - status


def _merge_traces(folder: str, target: str) -> None:
    """Puts the processes' devices side by side, on one clock."""
    traces = [json.loads(path.read_text())["traceEvents"] for path in Path(folder).glob("*.trace")]
    traces = [events for events in traces if any(event["ph"] == "X" for event in events)]
    traces.sort(key=lambda events: events[0]["args"]["clock"])
    for number, events in enumerate(traces):
        delay = events[0]["args"]["clock"] - traces[0][0]["args"]["clock"]
        for event in events:
            event["pid"] += 100 * number
            event["ts"] = event.get("ts", 0) + delay
            if event["name"] == "process_name" and len(traces) > 1:
                event["args"]["name"] += f" of process {number}"
    merged = Path(folder, "merged.json")
    merged.write_text(json.dumps({"traceEvents": [event for own in traces for event in own]}))
    shutil.move(merged, target)


def check(command: Sequence[str], alias: str | None, **options: Any) -> int:
    """Gives the exit status: 1 for a finding, else the command's, or 1 if it proves nothing."""
    if find_spec("torch") is None:
        raise _core.DeviceError("check: it needs PyTorch, which is not installed")
    with _core.simulate(**options):
        pass  # it refuses bad options, and a trace that cannot be written
    with tempfile.TemporaryDirectory(
        prefix="restride-check-", ignore_cleanup_errors=True
    ) as folder:
        Path(folder, _OPTIONS).write_text(json.dumps(options | {"alias": alias}))
        status = _run(command, folder)
        deadline = time.monotonic() + (_SECONDS_FOR_STRAGGLERS if status == 0 else 0)
        while (verdict := _internal.read_verdict(folder)).running and time.monotonic() < deadline:
            time.sleep(0.05)
        if options["trace"]:
            _merge_traces(folder, options["trace"])
    summary = verdict.summary
    if status != 0:
        summary += f"; the command failed with status {status}"
    elif verdict.running:
        summary += (
            f"; {verdict.running} had not ended {_SECONDS_FOR_STRAGGLERS} s after the command"
        )
    elif verdict.operations == 0 and alias is None:
        summary += '; a program that says "cuda" needs --alias cuda'
    print(*verdict.reports, f"restride: {summary}", sep="\n\n", file=sys.stderr)
    return 1 if verdict.reports else status or int(verdict.running > 0 or verdict.operations == 0)
