"""The eager pointwise ops against PyTorch."""

import itertools
import operator

import numpy as np
import pytest
import torch

import restride as rs
from helpers import assert_same_bits, iota
from on_devices import put

UNARY = ["neg", "abs", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid"]
BINARY = ["add", "sub", "mul", "div", "minimum", "maximum", "eq", "ne", "lt", "le", "gt", "ge"]
MORE_FUNCTIONS = "erf expm1 log1p log2 log10 tan asin acos atan sinh cosh asinh acosh atanh".split()
MORE_UNARY = "floor ceil trunc round bitwise_not logical_not isnan isinf sign reciprocal".split()
MORE_BINARY = """pow atan2 fmod remainder floor_divide bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift logical_and logical_or logical_xor""".split()
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*INTEGERS, *FLOATS, torch.complex64, torch.complex128]
EXTREMES = [1e-40, 1e-310, 88.5, -95.0, 700.0, -740.0, 4e4, 1e20, 3e38, 1e308]
SPECIAL = [0.0, -0.0, 1.0, -1.0, *EXTREMES, np.inf, -np.inf, np.nan]


def sample(dtype, shape=(3, 37), seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = (
        torch.randn(
            shape,
            generator=generator,
            dtype=torch.complex128 if dtype.is_complex else torch.float64,
        )
        * 5
    )
    if dtype.is_floating_point or dtype.is_complex:
        return x.to(dtype)
    return x > 0 if dtype == torch.bool else x.long().to(dtype)


def agree(ours, theirs, *operands):
    """Wherever PyTorch has the op."""
    try:
        expected = theirs(*operands)
    except (RuntimeError, TypeError):
        return
    if expected.dtype.is_complex and expected.dtype.itemsize == 4:
        assert ours(*operands).dtype == torch.complex64
        return
    if expected.dtype in (torch.float16, torch.bfloat16):
        widened = (x.float() if isinstance(x, torch.Tensor) else x for x in operands)
        expected = theirs(*widened).to(expected.dtype)
    torch.testing.assert_close(ours(*operands), expected, equal_nan=True)


@pytest.mark.filterwarnings("ignore:.*Complex.* support is experimental")
@pytest.mark.parametrize("name", BINARY)
def test_promotion_between_tensors_zero_dimensions_and_numbers(name):
    ours, theirs = getattr(rs, name), getattr(torch, name)
    for a, b in itertools.product(DTYPES, DTYPES):
        agree(ours, theirs, sample(a), sample(b, (37,), 1))
        agree(ours, theirs, sample(a), sample(b, (), 2))
    for dtype, number in itertools.product(DTYPES, [True, 3, -2.5, 1 + 2j]):
        agree(ours, theirs, sample(dtype), number)


@pytest.mark.parametrize("name", UNARY)
def test_unary_ops_on_every_dtype(ops, name):
    for dtype in DTYPES:
        if not dtype.is_complex or name in ("neg", "abs"):
            agree(getattr(ops, name), getattr(torch, name), sample(dtype).T)


@pytest.mark.parametrize("name", BINARY)
def test_binary_ops_are_exact_on_special_values(ops, name):
    for dtype in FLOATS:
        x = torch.tensor(SPECIAL, dtype=torch.float64).to(dtype)
        torch.testing.assert_close(
            getattr(ops, name)(x[:, None], x),
            getattr(torch, name)(x[:, None], x),
            rtol=0,
            atol=0,
            equal_nan=True,
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", UNARY[2:])
def test_transcendental_functions_keep_the_documented_tolerance(numerics, name, dtype):
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        magnitudes = rng.choice([-1, 1], 100_000) * 10 ** rng.uniform(-38, 38, 100_000)
        near_zeros = np.arange(30_000) * (np.pi / 2)
        x = np.concatenate(
            [SPECIAL, magnitudes, near_zeros, rng.uniform(-100, 100, 200_000)]
        ).astype(dtype)
        exactly = {"rsqrt": lambda x: 1 / np.sqrt(x), "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
        expected = (exactly.get(name) or getattr(np, name))(x.astype(np.longdouble)).astype(dtype)
    info = np.finfo(dtype)
    floor = info.eps if name in ("sin", "cos") else info.tiny
    np.testing.assert_allclose(getattr(numerics, name)(x), expected, rtol=4 * info.eps, atol=floor)


@pytest.mark.parametrize("name", MORE_FUNCTIONS)
def test_the_other_functions_keep_it_too(numerics, name):
    rng = np.random.default_rng(0)
    magnitudes = rng.choice([-1, 1], 50_000) * 10 ** rng.uniform(-38, 38, 50_000)
    near_one = 1 + rng.choice([-1, 1], 20_000) * 10 ** rng.uniform(-8, 0, 20_000)
    x = torch.tensor(
        np.concatenate([SPECIAL, magnitudes, near_one, -near_one, rng.uniform(-90, 90, 50_000)])
    )
    for dtype in (torch.float32, torch.float64):
        info, own = torch.finfo(dtype), x.to(dtype)
        expected = getattr(torch, name)(own.double()).to(dtype)
        torch.testing.assert_close(
            getattr(numerics, name)(own),
            expected,
            rtol=4 * info.eps,
            atol=info.tiny,
            equal_nan=True,
        )


@pytest.mark.parametrize("name", MORE_FUNCTIONS + MORE_UNARY + MORE_BINARY)
def test_the_other_ops_on_real_dtypes(numerics, name):
    for dtype in (torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float32):
        x, other = sample(dtype), sample(dtype, (37,), 1)
        if not dtype.is_floating_point and dtype != torch.bool:
            other = other.abs() if name == "pow" else other + (other == 0)
        operands = (x, other) if name in MORE_BINARY else (x,)
        agree(getattr(numerics, name), getattr(torch, name), *operands)


@pytest.mark.parametrize("name", MORE_UNARY + MORE_BINARY[:5])
def test_the_other_ops_on_special_values(numerics, name):
    x = torch.tensor([0.0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, 7, np.inf, -np.inf, np.nan])
    operands = (x[:, None], x) if name in MORE_BINARY else (x,)
    agree(getattr(numerics, name), getattr(torch, name), *operands)


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "amin", "var"])
def test_reductions_over_any_dimensions(numerics, name):
    x = sample(torch.float64, (5, 300, 70)) + 100
    for dims in [(2,), (1,), (0, 2), (0, 1, 2)]:
        expected = getattr(torch, name)(x, dims)
        torch.testing.assert_close(getattr(numerics, name)(x, dims), expected)
        torch.testing.assert_close(getattr(numerics, name)(x.float(), dims), expected.float())


def test_a_long_sum_does_not_stall_on_its_own_total(numerics):
    x = torch.full((1 << 22,), 0.1)
    for own, dim in [(x, 0), (x.view(-1, 4), 0), (x.view(4, -1), 1)]:
        torch.testing.assert_close(
            numerics.sum(own, dim), own.double().sum(dim).float(), rtol=1e-5, atol=0
        )


@pytest.mark.parametrize("dtype", FLOATS)
def test_gelu_is_the_exact_one(numerics, dtype):
    x = torch.cat([torch.linspace(-12, 12, 20_001), torch.tensor([1e-30, 6e4, -6e4])]).to(dtype)
    exact = x.double() / 2 * torch.special.erfc(-x.double() / 2**0.5)
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(numerics.gelu(x).double(), exact, rtol=4 * eps, atol=eps)
    torch.testing.assert_close(numerics.gelu(x), torch.nn.functional.gelu(x))


def test_gelu_is_promoted_fused_and_refused_as_the_other_functions_are(ops):
    x = torch.arange(-3, 4)
    expected = torch.nn.functional.gelu(x.float())
    torch.testing.assert_close(ops.gelu(x), expected)
    fused = rs.fuse(lambda x: torch.nn.functional.gelu(x) * 2)
    torch.testing.assert_close(fused(x.float()), expected * 2)
    assert fused.explain(x.float()).passes == 1
    with pytest.raises(ValueError, match="gelu: the dtype is complex64; complex tensors have neg"):
        rs.gelu(x.to(torch.complex64))


def test_complex_division_and_abs_do_not_overflow_early(numerics):
    x = np.complex64([3e30 + 4e30j, 1e-30j])
    np.testing.assert_allclose(numerics.div(x, x), [1, 1], atol=1e-6)
    np.testing.assert_allclose(numerics.abs(x), [5e30, 1e-30], rtol=1e-6)


def test_where_stack_roll_repeat_and_sum(ops):
    x, y = sample(torch.int16), sample(torch.float32, seed=1)
    assert_same_bits(ops.where(x > 0, y, 2), torch.where(x > 0, y, 2))
    assert_same_bits(ops.stack([x, y], -1), torch.stack([x, y], -1))
    assert_same_bits(ops.roll(x, (1, -40), (0, 1)), torch.roll(x, (1, -40), (0, 1)))
    assert_same_bits(ops.repeat(y, 2, 1, 3), y.repeat(2, 1, 3))
    assert_same_bits(ops.sum(x, 1, keepdim=True), x.sum(1, keepdim=True))
    assert_same_bits(ops.sum(x[:0], 0), x[:0].sum(0))


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "eq", "ne", "lt", "le", "gt", "ge"]
)
def test_operators_and_their_in_place_forms(devices, name):
    a, b = iota(4, 4) + 1, iota(4)[::-1] * 2 + 1
    x, y = put(a, devices[2]), put(b, devices[2])
    op = getattr(operator, name)
    for ours, theirs in [((x, y), (a, b)), ((x, 3), (a, 3)), ((3, x), (3, a))]:
        assert_same_bits(op(*ours).numpy(), op(*theirs))
    if in_place := getattr(operator, f"i{name}", None):
        assert in_place(x, x.T) is x
        assert_same_bits(x.numpy(), op(a, a.T))


@pytest.mark.parametrize("name", UNARY + BINARY)
def test_methods_and_their_in_place_forms(name):
    a = iota(50) / 7 + 1
    others = [a[::-1].copy()] if name in BINARY else []
    expected = getattr(rs, name)(a, *others)
    x = rs.asarray(a)
    assert_same_bits(getattr(x, name)(*others).numpy(), expected)
    assert getattr(x, name + "_")(*others) is x
    assert_same_bits(a, expected.astype(a.dtype))


def test_casts_splits_and_single_values():
    x = rs.asarray(iota(2, 5))
    assert x.to("bf16").dtype == "bfloat16"
    for cast in (x.to("int8"), x.to(np.int8), x.to(torch.int8), x.to("cpu", dtype="int8")):
        assert_same_bits(cast.numpy(), iota(2, 5, dtype=np.int8))
    assert [piece.shape for piece in (*x.chunk(2, 1), *x.split([1, 4], -1))] == [
        (2, 3),
        (2, 2),
        (2, 1),
        (2, 4),
    ]
    assert x[1, 2].item() == 7 and x[1, 2] == 7 and not x[0, 0]
    assert x not in (None, "x") and x in {x}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: x.add_(0.5),
            ValueError,
            r"add_: the result is float32 \(4,\); the tensor, int32 \(4,\), cannot",
        ),
        (lambda x: x.add_(x[:, None]), ValueError, "cannot hold it"),
        (lambda x: x[:1].expand(4).add_(1), ValueError, "overlaps itself"),
        (lambda x: x + "1", TypeError, "unsupported operand"),
        (lambda x: rs.add(x, [1]), TypeError, "add: an operand has type list"),
        (lambda x: rs.add(1, 2), ValueError, "add: got no tensor"),
        (lambda x: -(x > 0), ValueError, "neg: an operand is bool"),
        (lambda x: (x * 1j).exp(), ValueError, "exp: the dtype is complex64"),
        (lambda x: rs.where(x, x, x), ValueError, "the condition is int32"),
        (lambda x: rs.stack([]), ValueError, "stack: got no tensor"),
        (lambda x: x.sum(1), IndexError, "sum"),
        (lambda x: bool(x > 1), ValueError, "single element"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    a = iota(4, dtype=np.int32)
    with pytest.raises(error, match=message):
        call(rs.asarray(a))
    assert a.tolist() == [0, 1, 2, 3]
