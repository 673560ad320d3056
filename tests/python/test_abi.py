"""Our declarations of other libraries, against the headers in those libraries' packages."""

import subprocess
import sysconfig
from pathlib import Path

import pytest

from helpers import ROOT

PACKAGES = Path(sysconfig.get_path("purelib"))
SYSTEM = sysconfig.get_config_var("MULTIARCH")
CUDA = PACKAGES / "nvidia/cuda_runtime/include/cuda.h"
HEADERS = {
    "cuda": ("cuda.cpp", CUDA, PACKAGES / "nvidia/cuda_nvrtc/include/nvrtc.h"),
    "nccl": ("nccl.cpp", CUDA, PACKAGES / "nvidia/nccl/include/nccl.h"),
    "openmpi": ("mpi.cpp", Path(f"/usr/lib/{SYSTEM}/openmpi/include/mpi.h")),
    "mpich": ("mpi.cpp", Path(f"/usr/include/{SYSTEM}/mpich/mpi.h")),
    "dlpack": ("dlpack.cpp", PACKAGES / "torch/include/ATen"),
}


@pytest.mark.parametrize("library", HEADERS)
def test_our_declarations_match_the_header(library):
    source, *headers = HEADERS[library]
    if missing := [str(header) for header in headers if not header.exists()]:
        pytest.skip(f"`make test` installs {', '.join(missing)}")
    stand_ins = ROOT / "tests/abi/stand_ins"
    own = [f"-I{ROOT / folder}" for folder in ("include", "src", "python")]
    theirs = [f"-isystem{folder}" for folder in (stand_ins, *(path.parent for path in headers))]
    done = subprocess.run(
        ["c++", "-std=c++20", "-fsyntax-only", *own, *theirs, ROOT / "tests/abi" / source],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
