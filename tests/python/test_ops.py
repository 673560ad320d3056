import functools
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.nn.functional import pad as torch_pad

import restride as rs
from helpers import DTYPES, FLOAT8, assert_same_bits, iota, random_bits

shapes = arrays.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_copies_keep_every_bit(ops, dtype):
    x = random_bits((67, 5, 131), dtype)
    for view in (x, x.T, x[::-1, :, 1::3], x.transpose(0, 2, 1)):
        result = ops.contiguous(view)
        assert result.flags.c_contiguous and not np.shares_memory(result, x)
        assert_same_bits(result, view)


def test_large_moves_do_not_depend_on_the_thread_count():
    x = random_bits((2051, 4099), "uint16")
    before = rs.get_num_threads()
    try:
        for threads in (1, 2, 7):
            rs.set_num_threads(threads)
            assert_same_bits(rs.contiguous(x.T), x.T)
            assert_same_bits(rs.pad(x, (1, 2), 7), np.pad(x, ((0, 0), (1, 2)), constant_values=7))
    finally:
        rs.set_num_threads(before)


def test_sixteen_dimensions(ops):
    x = iota(*[2] * 16).transpose(np.random.default_rng(0).permutation(16))
    assert_same_bits(ops.contiguous(x), x)
    assert_same_bits(ops.cat([x, x], 15), np.concatenate([x, x], 15))


def test_unaligned_data():
    raw = random_bits((8 * 100 * 37 + 1,), "uint8")
    source = raw[1:].view(np.uint64).reshape(100, 37)
    target = np.zeros(len(raw) + 2, np.uint8)[3:].view(np.float64).reshape(37, 100)
    assert_same_bits(rs.copy(target, source.T), source.T.astype(np.float64))


def test_copy_broadcasts_into_a_strided_destination_and_nowhere_else(ops):
    actual, expected = iota(6, 8), iota(6, 8)
    ops.copy(actual[::-2, 1:4], iota(3, dtype=np.int16))
    expected[::-2, 1:4] = iota(3)
    assert_same_bits(actual, expected)


@given(st.data())
def test_overlap_gives_the_result_of_reading_first(ops, data):
    shape = data.draw(arrays.array_shapes(min_dims=2, max_dims=2, max_side=5))

    def view():
        a, b = (data.draw(st.integers(0, 2)) for _ in shape)
        steps = [data.draw(st.sampled_from([1, -1, 2])) for _ in shape]
        transposed = data.draw(st.booleans())
        return lambda x: (x.T if transposed else x)[:: steps[0], :: steps[1]][
            a : a + shape[0], b : b + shape[1]
        ]

    dst, src = view(), view()
    actual, expected = iota(14, 14), iota(14, 14)
    ops.copy(dst(actual), src(actual))
    dst(expected)[...] = src(expected).copy()
    assert_same_bits(actual, expected)


def test_out_may_overlap_the_inputs_of_any_op(ops):
    x = iota(3, 6)
    ops.cat([x[:, 3:], x[:, :3]], 1, out=x)
    assert_same_bits(x, np.roll(iota(3, 6), 3, 1))
    x = iota(3, 6)
    ops.pad(x[:, :4], (2, 0), -1, out=x)
    assert_same_bits(x, np.pad(iota(3, 6)[:, :4], ((0, 0), (2, 0)), constant_values=-1))


def test_a_cast_may_overlap_its_source():
    x = iota(1000)
    rs.copy(x.view(np.float16)[:1000], x)
    assert_same_bits(x.view(np.float16)[:1000], iota(1000, dtype=np.float16))


@given(shapes, st.data())
def test_pad_matches_pytorch(ops, shape, data):
    x = torch.from_numpy(iota(*shape)).transpose(0, -1)
    amounts = []
    for size in x.shape[::-1][: data.draw(st.integers(0, x.ndim))]:
        before = data.draw(st.integers(-size, 4))
        amounts += [before, data.draw(st.integers(-size - min(before, 0), 4))]
    assert_same_bits(ops.pad(x, amounts, 0.5), torch_pad(x, amounts, value=0.5))


def test_pad_may_crop_past_the_data_into_the_other_border(ops):
    assert ops.pad(iota(2), (-3, 2), 9).tolist() == [9]


@given(shapes, st.data())
def test_cat_matches_numpy(ops, shape, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    whole = iota(*shape)
    cuts = sorted(data.draw(st.lists(st.integers(0, shape[dim]), max_size=5)))
    parts = [np.asfortranarray(p) if i % 2 else p for i, p in enumerate(np.split(whole, cuts, dim))]
    assert_same_bits(ops.cat(parts, dim), whole)
    out = np.zeros(shape[::-1], np.float64).T
    assert ops.cat(parts, dim, out=out) is out
    assert_same_bits(out, whole.astype(np.float64))


def test_cat_promotes_and_skips_as_pytorch_does(ops):
    for a, b in itertools.product([getattr(torch, name) for name in DTYPES], repeat=2):
        xs = [
            torch.tensor([[1.0, 2.0]]).to(a),
            torch.empty(0, dtype=a),
            torch.tensor([[4.0]]).to(b),
        ]
        try:
            common = torch.promote_types(a, b)
        except RuntimeError:
            with pytest.raises(ValueError, match="no common dtype"):
                ops.cat(xs, 1)
        else:
            assert_same_bits(ops.cat(xs, 1), torch.cat([x.to(common) for x in xs], 1))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", *FLOAT8[:4]])
def test_small_floats_accumulate_in_float32_and_round_once(ops, dtype):
    generator = torch.Generator().manual_seed(0)
    xs = [torch.randn(70, 333, generator=generator).to(getattr(torch, dtype)) for _ in range(7)]
    total = functools.reduce(torch.add, (x.float() for x in xs))
    assert_same_bits(ops.reduce(xs), total.to(xs[0].dtype))
    assert_same_bits(ops.reduce([x.T for x in xs], "avg"), (total / 7).to(xs[0].dtype).T)
    scaled = functools.reduce(torch.add, (x.float() * 0.3 for x in xs))
    assert_same_bits(ops.reduce(xs, rs.premul_sum(0.3)), scaled.to(xs[0].dtype))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float32", "float64"])
def test_reductions_match_numpy(ops, dtype):
    xs = [random_bits((9, 77), dtype, seed) for seed in range(3)]
    kinds = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
    if "float" not in dtype:
        kinds |= {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}
    for op, reference in kinds.items():
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(
                ops.reduce(xs, op), functools.reduce(reference, xs), strict=True
            )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: rs.copy(x, iota(3, 2)),
            ValueError,
            r"copy: .*\(3, 2\) does not broadcast .*\(2, 3\)",
        ),
        (lambda x: rs.copy(np.broadcast_to(x, (2, 3)), iota(3)), ValueError, "read-only"),
        (lambda x: rs.copy(rs.asarray(x)[:1].expand(2, 3), iota(3)), ValueError, "overlaps itself"),
        (
            lambda x: rs.asarray(x).as_strided((2, 3), (2, 1)).fill_(1),
            ValueError,
            "overlaps itself",
        ),
        (lambda x: rs.copy(x, [1, 2, 3]), TypeError, "type list"),
        (lambda x: rs.contiguous(iota(3), out=x), ValueError, r"out has shape \(2, 3\)"),
        (
            lambda x: rs.contiguous(x, "int8", out=x),
            ValueError,
            "dtype is int8, but out has float32",
        ),
        (lambda x: rs.pad(x, (1,)), ValueError, "1 amounts for 2 dimensions"),
        (lambda x: rs.pad(x, (0,) * 6), ValueError, "6 amounts for 2 dimensions"),
        (lambda x: rs.pad(x, (-2, -2)), ValueError, "crop more than the 3 elements"),
        (lambda x: rs.pad(x, (1 << 62, 1 << 62)), ValueError, "too large"),
        (lambda x: rs.pad(x, (0, 0), 1e300, out=x), ValueError, "outside the range of float32"),
        (lambda x: rs.pad(x, (1.5, 0)), TypeError, "an integer"),
        (lambda x: rs.cat([]), ValueError, "empty"),
        (lambda x: rs.cat(x), TypeError, "a list of tensors"),
        (lambda x: rs.cat([x, x.T]), ValueError, r"input 1 has shape \(3, 2\)"),
        (lambda x: rs.cat([x, x[0]]), ValueError, r"input 1 has shape \(3,\)"),
        (lambda x: rs.cat([x], 2), IndexError, "dimension 2"),
        (lambda x: rs.cat([x[0, 0, ...]]), ValueError, "scalars"),
        (lambda x: rs.reduce([x, x.T]), ValueError, "one shape and dtype"),
        (lambda x: rs.reduce([x], "mean"), ValueError, "'mean' is not one of"),
        (lambda x: rs.reduce([x], "bor"), ValueError, "bitwise"),
        (lambda x: rs.reduce([x.astype(int)], "avg"), ValueError, "avg needs a floating"),
        (lambda x: rs.reduce([x.astype(complex)], "max"), ValueError, "complex"),
        (lambda x: rs.set_num_threads(0), ValueError, r"0 is outside \[1, 1024\]"),
    ],
)
def test_bad_arguments_change_nothing(call, error, message):
    x = iota(2, 3)
    with pytest.raises(error, match=message):
        call(x)
    assert_same_bits(x, iota(2, 3))
