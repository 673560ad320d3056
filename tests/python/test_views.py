import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import restride as rs
from helpers import assert_same_bits, iota


@given(st.data())
def test_chains_of_views_match_numpy(data):
    expected = iota(*data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6)))
    tensor = rs.asarray(expected)
    for step in data.draw(
        st.lists(st.sampled_from(["index", "permute", "flip", "expand", "reshape"]), max_size=5)
    ):
        if step == "index":
            key = data.draw(arrays.basic_indices(expected.shape, allow_newaxis=True))
            tensor, expected = tensor[key], np.asarray(expected[key])
        elif step == "permute":
            order = data.draw(st.permutations(range(expected.ndim)))
            tensor, expected = tensor.permute(order), expected.transpose(order)
        elif step == "flip" and expected.ndim:
            dim = data.draw(st.integers(-expected.ndim, expected.ndim - 1))
            tensor, expected = tensor.flip(dim), np.flip(expected, dim)
        elif step == "expand":
            shape = (2, *(3 if size == 1 else size for size in expected.shape))
            tensor, expected = tensor.expand(*shape), np.broadcast_to(expected, shape)
        elif step == "reshape":
            cut = data.draw(st.integers(0, expected.ndim))
            shape = (math.prod(expected.shape[cut:]), *expected.shape[:cut])
            tensor, expected = tensor.reshape(shape), expected.reshape(shape)
        assert_same_bits(tensor.numpy(), expected)
    assert_same_bits(rs.contiguous(tensor).numpy(), expected)


def test_views_share_memory_and_reshape_copies_only_if_it_must():
    array = iota(4, 6)
    tensor = rs.asarray(array)
    assert tensor[1:, ::-2].T.strides == (-2, 6)
    assert tensor[2:].reshape(3, -1).data_ptr() == array[2:].ctypes.data
    assert not np.shares_memory(tensor.T.reshape(-1).numpy(), array)
    with pytest.raises(ValueError, match="without a copy"):
        tensor.T.view(-1)


def test_assignment_fills_or_copies():
    expected = iota(4, 6)
    tensor = rs.asarray(expected.copy())
    for x in (tensor, expected):
        x[1:3, ::2] = -1
        x[0] = x[3, ::-1]
    assert_same_bits(tensor.numpy(), expected)


def test_as_strided_stays_inside_the_storage():
    tensor = rs.asarray(iota(10))
    assert tensor.as_strided((2, 3), (-4, 2), 5).numpy().tolist() == [[5, 7, 9], [1, 3, 5]]
    assert tensor[3:].as_strided((2,), (3,)).numpy().tolist() == [3, 6]
    for shape, strides, offset in [((11,), (1,), 0), ((2,), (-1,), 0), ((), (), 10)]:
        with pytest.raises(ValueError, match="the storage has 10"):
            tensor.as_strided(shape, strides, offset)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_views_match_pytorch(dtype):
    x = (torch.arange(24) * (1 - 2j)).to(dtype).view(4, 6).T[1:, ::2]
    real = rs.view_as_real(x)
    assert_same_bits(real, torch.view_as_real(x))
    assert real.data_ptr() == x.data_ptr()
    assert_same_bits(rs.asarray(real).view_as_complex().numpy(), x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t[4], IndexError, "index 4 is outside dimension 0 of size 4"),
        (lambda t: t[0, 0, 0], IndexError, "does not suit 2 dimensions"),
        (lambda t: t[::0], ValueError, "step"),
        (lambda t: t[[0, 1]], TypeError, "an integer, a slice"),
        (lambda t: t[True], TypeError, "an integer, a slice"),
        (lambda t: t.permute(0, 0), ValueError, "dimension 0 twice"),
        (lambda t: t.permute(0), ValueError, "each of the 2 dimensions"),
        (lambda t: t.flip(2), IndexError, r"dimension 2 is outside \[-2, 2\)"),
        (lambda t: t.expand(5, 6), ValueError, "does not broadcast"),
        (lambda t: t.expand(1 << 60, 4, 6), ValueError, "too large"),
        (lambda t: t.reshape(5, -1), ValueError, "cannot hold 24"),
        (lambda t: t.reshape(-1, -1), ValueError, "more than one -1"),
        (lambda t: t.reshape(1 << 70), ValueError, "64 bits"),
        (lambda t: t[(None,) * 15], ValueError, "at most 16"),
        (lambda t: t.view_as_real(), ValueError, "must be complex"),
        (lambda t: t[:, 1:3].view_as_complex(), ValueError, "must be even"),
        (lambda t: t.to("sim:0"), rs.DeviceError, "sim:0 is not available"),
        (lambda t: t.to("cpu:1"), IndexError, r"numbered \[0, 1\)"),
        (lambda t: t.to("gpu"), ValueError, "'gpu'"),
        (lambda t: rs.empty((2, -1)), ValueError, "negative size"),
        (lambda t: rs.empty(2, "float31"), ValueError, "'float31' is not one of"),
        (lambda t: rs.empty(1 << 57), MemoryError, "cannot allocate"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(rs.asarray(iota(4, 6)))
