"""Running a sparse op on each kind of device, beside FBGEMM on the CPU."""

import functools
import importlib.util
import itertools
import os

import numpy as np
import pytest
import torch

import restride as rs
from helpers import assert_same_bits
from on_devices import put
from restride._bench.embeddings.fbgemm import load_fbgemm

LOOKUP = "int_nbit_split_embedding_codegen_lookup_function"
FP32, FP16, INT8, INT4, INT2, BF16, FP8 = range(7)
SUM, MEAN, NONE = range(3)
BITS = {FP32: 32, FP16: 16, INT8: 8, INT4: 4, INT2: 2, BF16: 16, FP8: 8}
INDEX_TYPES = [torch.int32, torch.int64]

HAS_FBGEMM = importlib.util.find_spec("fbgemm_gpu") is not None
needs_fbgemm = pytest.mark.skipif(not HAS_FBGEMM, reason="FBGEMM is not installed")


@functools.cache
def fbgemm_ops():
    """With its vector kernels, unless FBGEMM_AS_INSTALLED is set."""
    if HAS_FBGEMM and "FBGEMM_AS_INSTALLED" not in os.environ:
        load_fbgemm()
    pytest.importorskip("fbgemm_gpu")
    return torch.ops.fbgemm


def ints(values, dtype=torch.int32):
    return torch.as_tensor(np.asarray(values)).to(dtype)


def longs(values):
    return ints(values, torch.int64)


def distinct(*shape, dtype=torch.float32):
    return torch.arange(int(np.prod(shape))).reshape(shape).to(dtype)


def complete_sums(lengths, dtype=torch.int64):
    return ints([0, *np.cumsum(np.asarray(lengths).ravel())], dtype)


def mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(mapped(function, item) for item in value)
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, torch.Tensor | rs.Tensor) else value


def spread_out(x):
    """The same values, as every third element of its memory."""
    return x.new_ones(*x.shape, 3)[..., 1].copy_(x)


def assert_same(actual, expected):
    if isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for own, other in zip(actual, expected, strict=True):
            assert_same(own, other)
    elif expected is None:
        assert actual is None
    else:
        assert_same_bits(actual, expected)


class SparseOn:
    """Stands in for `rs.sparse`, on copies of the tensors that `device` is still writing."""

    def __init__(self, device):
        self.device = device

    def __getattr__(self, name):
        return lambda *args, **kwargs: self.run(name, *args, **kwargs)

    def run(self, name, *args, **kwargs):
        pairs = []

        def mirror(x):
            pairs.append((x, x.clone(), x if self.device == "cpu" else put(x, self.device)))
            return pairs[-1][2]

        def fetch(x):
            assert str(x.device) == self.device
            return x if self.device == "cpu" else torch.from_dlpack(x.to("cpu"))

        result = mapped(
            fetch, getattr(rs.sparse, name)(*mapped(mirror, args), **mapped(mirror, kwargs))
        )
        for original, before, used in pairs:
            if name == "bounds_check_indices":
                original.copy_(fetch(used))
            else:
                assert_same_bits(fetch(used), before)
        return result

    def reference(self, name):
        """Where a GPU machine lacks FBGEMM, our CPU kernels stand in: they are held to it here."""
        if not HAS_FBGEMM and self.device.startswith(("cuda", "xpu")):
            return getattr(rs.sparse, name)
        return getattr(fbgemm_ops(), name)

    def check(self, name, *args, **kwargs):
        """Dense and strided inputs give FBGEMM's bits."""
        expected = self.reference(name)(*args, **kwargs)
        assert_same(self.run(name, *args, **kwargs), expected)
        assert_same(
            self.run(name, *mapped(spread_out, args), **mapped(spread_out, kwargs)), expected
        )
        return expected

    def refuses(self, message, name, *args, **kwargs):
        """A device tells of bad data only when something waits for it."""
        errors = ValueError if self.device == "cpu" else (ValueError, rs.DeviceError)
        with pytest.raises(errors, match=f"{name}.*{message}"):
            self.run(name, *args, **kwargs)
        # The op's later tasks may have found more.
        for _ in range(3):
            try:
                rs.synchronize(self.device)
            except rs.DeviceError as error:
                assert name in str(error)


def random_rows(random, code, rows, width, alignment=1):
    """Bytes of a table whose values are all finite."""
    if code in (FP32, FP16, BF16):
        dtype = {FP32: torch.float32, FP16: torch.float16, BF16: torch.bfloat16}[code]
        data = torch.as_tensor(random.normal(size=(rows, width))).to(dtype).view(torch.uint8)
    else:
        data = torch.as_tensor(random.integers(0, 256, (rows, width * BITS[code] // 8), np.uint8))
    if code in (INT8, INT4, INT2):
        header = torch.as_tensor(random.normal(size=(rows, 2)) * [0.05, 1]).half()
        data = torch.cat([header.view(torch.uint8), data], 1)
    return torch.nn.functional.pad(data, (0, -data.shape[1] % alignment), value=255)


def lookup_arguments(tables, codes, widths, features=None):
    """The lookup's arguments before `indices`. Feature f reads table `features[f]`."""
    features = range(len(tables)) if features is None else features
    flat = [torch.nn.functional.pad(t.flatten(), (0, -t.numel() % 128)) for t in tables]
    starts = [0, *itertools.accumulate(map(len, flat))]
    widest = [
        max((w for c, w in zip(codes, widths, strict=True) if c == code), default=0)
        for code in (INT2, INT4, INT8, FP16, FP32)
    ]
    return (
        torch.cat(flat),
        torch.empty(0, dtype=torch.uint8),
        ints([3] * len(features)),
        longs([starts[t] for t in features]),
        ints([codes[t] for t in features], torch.uint8),
        complete_sums([widths[t] for t in features], torch.int32),
        sum(widths[t] for t in features),
        *widest,
    )
