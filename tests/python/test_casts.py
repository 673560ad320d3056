import numpy as np
import pytest
import torch

import restride as rs
from helpers import DTYPES, FLOATS, INTEGERS, random_bits

pytestmark = pytest.mark.filterwarnings("ignore:Casting complex values to real")

# Three roundings have changed in PyTorch. restride follows the newer ones, which the C++ tests
# check against the scalar reference whichever PyTorch is installed.
TORCH_ROUNDS_DOUBLES_ONCE = torch.tensor(1 + 2**-8 + 2**-40, dtype=torch.float64).bfloat16() > 1
TORCH_SATURATES_E4M3 = not torch.tensor(1e3).to(torch.float8_e4m3fn).float().isnan()
TORCH_ROUNDS_TINY_E8M0_DOWN = torch.tensor(8e-39).to(torch.float8_e8m0fnu).view(torch.uint8) == 0


def samples(name):
    """Every value of a narrow dtype; for a wide one, random bits, ordinary numbers and ties."""
    dtype = getattr(torch, name)
    if name == "bool":
        return torch.tensor([True, False] * 40)
    if dtype.itemsize <= 2:
        return torch.from_numpy(np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")).view(
            dtype
        )
    noise = torch.from_numpy(random_bits((1 << 14,), name))
    if name in INTEGERS:
        shifts = np.arange(len(noise), dtype=name) % (8 * dtype.itemsize)
        return torch.from_numpy(noise.numpy() >> shifts)
    halves = samples("float16").double()
    ties = torch.cat(
        [halves * (1 + 2**-11), halves.view(-1)[::4] * 2**-10, halves + halves * 2**-40]
    )
    return torch.cat([noise, ties.to(dtype)])


def defined(x, to):
    """The values whose cast PyTorch defines, and defines as its newest release does."""
    values = x.to(torch.complex128).real
    keep = torch.ones(len(x), dtype=torch.bool)
    if to in INTEGERS and (x.is_floating_point() or x.is_complex()):
        limits = torch.iinfo(getattr(torch, to))
        keep &= (values > float(limits.min - 1)) & (values < float(limits.max + 1))
    if to == "float8_e4m3fn" and not TORCH_SATURATES_E4M3:
        keep &= values.abs() < 464
    if to == "float8_e8m0fnu" and not TORCH_ROUNDS_TINY_E8M0_DOWN:
        keep &= values.abs() >= 2**-126
    if to in FLOATS[:-2] and not TORCH_ROUNDS_DOUBLES_ONCE:
        keep &= values == values.float()
    return x.view(torch.uint8).view(len(x), -1)[keep].view(x.dtype).view(-1)


@pytest.mark.parametrize("source", DTYPES)
def test_casts_round_as_pytorch_does(numerics, source):
    for target in DTYPES:
        x = defined(samples(source), target)
        actual, expected = numerics.contiguous(x, target), x.to(getattr(torch, target))
        assert actual.dtype == expected.dtype
        if actual.is_complex():
            actual, expected = (torch.view_as_real(t).reshape(-1) for t in (actual, expected))
        ours, theirs = (t.view(torch.uint8).view(len(t), -1) for t in (actual, expected))
        both_nan = actual.double().isnan() & expected.double().isnan()
        wrong = (ours != theirs).any(1) & ~both_nan
        assert not wrong.any(), (
            f"{source} to {target}: {wrong.sum()} differ, first at {wrong.nonzero()[0]}"
        )


def test_floats_beyond_an_integer_type_have_fixed_results(numerics):
    x = np.array([np.nan, np.inf, -3e9, 300.7, -1.5] * 20, np.float32)
    assert numerics.contiguous(x, "int32")[-5:].tolist() == [-(2**31)] * 3 + [300, -1]
    assert numerics.contiguous(x, "uint8")[:5].tolist() == [0, 0, 0, 44, 255]


@pytest.mark.parametrize(
    "name", ["bf16", "BFloat16", torch.bfloat16, rs.zeros(1, "bf16").numpy().dtype]
)
def test_dtypes_have_several_spellings(name):
    assert rs.empty(1, name).dtype == "bfloat16"
