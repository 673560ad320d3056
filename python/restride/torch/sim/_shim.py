"""Compiles the C++ in shim/ against the installed PyTorch, once, and loads it."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from restride import _core, _internal

SOURCES = Path(__file__).with_name("shim")
TORCH = Path(torch.__file__).parent
FLAGS = [
    "-std=c++20",
    "-fPIC",
    "-fvisibility=hidden",
    "-DNDEBUG",
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
]
# Parsing PyTorch's headers takes most of the time, so all else is one unit. This one is nothing but
# templates, which are slow to optimize.
AUTOCAST = "autocast.cpp"


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX is {named[0]!r}, which was not found" if named else "none was found"
    raise _core.DeviceError(
        f"simulate: the sim device needs a C++20 compiler once for each PyTorch, and {missing}; "
        "install g++, or set CXX"
    )


def _run(command: list[str], source: str = "") -> None:
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise _core.DeviceError(
            f"simulate: {command[0]} cannot build the sim device for PyTorch {torch.__version__}:\n"
            + done.stderr[:4000]
        )


def _build(target: Path) -> None:
    compiler = _compiler()
    print("restride: compiling the sim device for this PyTorch, once", file=sys.stderr)
    others = sorted(path.name for path in SOURCES.glob("*.cpp") if path.name != AUTOCAST)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:

        def compile_unit(level: str, names: list[str]) -> str:
            output = f"{folder}/{names[0]}.o"
            paths = ["-I", str(SOURCES), "-isystem", str(TORCH / "include")]
            source = "".join(f'#include "{name}"\n' for name in names)
            _run([*compiler, *FLAGS, level, *paths, "-c", "-x", "c++", "-", "-o", output], source)
            return output

        with ThreadPoolExecutor() as pool:
            objects = list(pool.map(compile_unit, ["-O0", "-O1"], [[AUTOCAST], others]))
        libraries = ["-L", str(TORCH / "lib"), "-lc10", "-ltorch_cpu"]
        _run([*compiler, "-shared", "-s", *objects, *libraries, "-o", f"{folder}/shim.so"])
        os.replace(f"{folder}/shim.so", target)


def _name() -> str:
    digest = hashlib.sha256(f"{FLAGS} {torch.__version__} {torch.__config__.show()}".encode())
    for path in sorted(SOURCES.iterdir()):
        digest.update(path.read_bytes())
    return f"torch-sim-{digest.hexdigest()[:24]}.so"


def _load_from(folder: Path) -> ctypes.CDLL:
    target = folder / _name()
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(target))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Ranks and test workers start together, and only one of them should compile.
    with open(folder / "torch-sim.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(target))
        _build(target)
    return ctypes.CDLL(str(target))


def _load() -> ctypes.CDLL:
    if cache := _internal.cache_folder():
        with contextlib.suppress(OSError):
            return _load_from(Path(cache))
    with tempfile.TemporaryDirectory() as folder:
        return _load_from(Path(folder))


def start() -> None:
    """Registers the device with PyTorch, for good."""
    entry = _load().restride_start_shim
    entry.restype = ctypes.c_char_p
    if error := entry(ctypes.c_void_p(_internal.sim_bridge_address())):
        raise _core.DeviceError(
            f"simulate: PyTorch {torch.__version__} refuses the sim device: {error.decode()}"
        )
