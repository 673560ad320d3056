"""Independent references, and test data with a distinct value in every element."""

import json
import math
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[2]
RESTRIDE = str(Path(sys.executable).with_name("restride"))
# Of the `hosts` fixture.
ADDRESSES = ["10.231.0.1", "10.231.0.2"]

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
FLOATS = [*FLOAT8, "float16", "bfloat16", "float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def iota(*shape, dtype=np.float32):
    return np.arange(math.prod(shape)).astype(dtype).reshape(shape)


def random_bits(shape, dtype, seed=0):
    dtype = numpy_dtype(dtype)
    high = 2 if dtype == np.bool_ else 256
    data = np.random.default_rng(seed).integers(
        0, high, math.prod(shape) * dtype.itemsize, np.uint8
    )
    return data.view(dtype).reshape(shape)


def bytes_of(x):
    if isinstance(x, torch.Tensor):
        flat = torch.empty(x.numel(), dtype=x.dtype)
        flat.view(x.shape).copy_(x)
        return flat.view(torch.uint8).numpy().tobytes()
    return np.asarray(x).tobytes()


def assert_same_bits(actual, expected):
    assert tuple(actual.shape) == tuple(expected.shape)
    assert str(actual.dtype).removeprefix("torch.") == str(expected.dtype).removeprefix("torch.")
    if bytes_of(actual) != bytes_of(expected):
        own, other = (np.frombuffer(bytes_of(x), np.uint8) for x in (actual, expected))
        wrong = np.unique(np.flatnonzero(own != other) * math.prod(actual.shape) // len(own))
        first = tuple(map(int, np.unravel_index(wrong[0], tuple(actual.shape))))
        raise AssertionError(
            f"{len(wrong)} of {tuple(actual.shape)} differ; at {first}, "
            f"{actual[first].item()} is not {expected[first].item()}"
        )


def run_python(code, *args, **kwargs):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        capture_output=True,
        text=True,
        timeout=300,
        **kwargs,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def cli(*args, **kwargs):
    return subprocess.run(
        [RESTRIDE, *map(str, args)], capture_output=True, text=True, timeout=300, **kwargs
    )


def reshard(source, destination, layout, *flags):
    done = cli("reshard", source, destination, "--to", layout, "--verify", *flags)
    assert done.returncode == 0, done.stderr
    return destination


def assert_refused(done, *parts):
    """One line on stderr that has each of `parts`, and a non-zero exit."""
    assert done.returncode == 1, done.stdout + done.stderr
    assert len(done.stderr.splitlines()) == 1, done.stderr
    for part in parts:
        assert str(part) in done.stderr


def shard_name(rank):
    return f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"


def save(folder, tensors, config=None, name="model.safetensors", **metadata):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / name, metadata)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_parts(folder, parts, stem="model", index=True):
    """As transformers and diffusers save a large model."""
    weight_map = {}
    for number, tensors in enumerate(parts, 1):
        name = f"{stem}-{number:05}-of-{len(parts):05}.safetensors"
        save(folder, tensors, name=name)
        weight_map |= dict.fromkeys(tensors, name)
    if index:
        text = json.dumps({"metadata": {}, "weight_map": weight_map})
        (folder / f"{stem}.safetensors.index.json").write_text(text)
    return folder


def add_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def assert_holds(path, tensors):
    stored = load_file(path)
    assert stored.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert_same_bits(stored[name], tensor)


def distinct(*shape, start=0):
    return torch.arange(start, start + math.prod(shape), dtype=torch.float32).view(shape)


def snapshot(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def read_raw(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]
