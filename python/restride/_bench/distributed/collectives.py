"""Collectives and redistribute between processes, beside MPI, Gloo and DTensor.

Each launcher's ranks run ranks.py, in which restride takes turns with that peer.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import restride as rs
from restride._bench.measure import Row, Settings, Timing

MOST_RANKS = 8
# A launcher's name, and what it needs to start on any number of cores as any user.
LAUNCHERS = {
    "mpirun.openmpi": ["--allow-run-as-root", "--oversubscribe"],
    "mpirun.mpich": [],
}


def count_ranks() -> int:
    return max(min(rs.get_num_threads(), MOST_RANKS), 2)


def _environment(launcher: str, folder: str) -> dict[str, str]:
    """mpi4py's wheels know MPICH only by a name that Debian does not give it."""
    if launcher != "mpirun.mpich":
        return dict(os.environ)
    for library in Path("/usr/lib").glob("*/libmpich.so.12"):
        Path(folder, "libmpi.so.12").symlink_to(library)
        break
    paths = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), folder]))
    return os.environ | {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": paths}


def _under_mpi(launcher: str, settings: Settings) -> list[Row]:
    command = [launcher, *LAUNCHERS[launcher], "-n", str(count_ranks()), sys.executable]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [
                *command,
                "-m",
                "restride._bench.distributed.ranks",
                "quick" if settings.quick else "full",
            ],
            stdout=subprocess.PIPE,
            env=_environment(launcher, folder),
        )
    if done.returncode != 0:
        raise rs.Error(f"bench: {launcher} ended with status {done.returncode}")
    rows = json.loads(done.stdout.splitlines()[-1])
    return [
        Row(**row | {"timings": {name: Timing(**t) for name, t in row["timings"].items()}})
        for row in rows
    ]


def run(settings: Settings) -> Iterator[Row]:
    from restride._bench.distributed import ranks

    has_mpi4py = importlib.util.find_spec("mpi4py") is not None
    launchers = [name for name in LAUNCHERS if has_mpi4py and shutil.which(name)]
    for launcher in launchers:
        yield from _under_mpi(launcher, settings)
    if not launchers:
        yield from rs.spawn(partial(ranks.beside_mpi, None, settings.quick), count_ranks())[0]


def beside_torch(name: str, settings: Settings) -> Iterator[Row]:
    from restride._bench.distributed import torch_ranks

    yield from rs.spawn(partial(torch_ranks.run, name, settings.quick), count_ranks())[0]
