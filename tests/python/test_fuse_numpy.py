"""On NumPy's arrays a fused function has NumPy's meaning."""

import itertools

import numpy as np
import pytest

import restride as rs
from helpers import iota, run_python


def writing(view):
    def fn(x):
        y = view(x)
        y[(0,) * y.ndim] = 99
        return y + 0, x + 0

    return fn


def in_place(x):
    x[1:] += x[:-1]
    x.T[0] *= 2
    np.negative(x[0], out=x[1])
    return x


VIEWS = [
    lambda x: x.flatten(),
    lambda x: x.ravel(),
    lambda x: x.reshape(-1),
    lambda x: x.T.reshape(-1),
    lambda x: (x.T * 2).reshape(-1),
    lambda x: x.transpose(0, 1),
    lambda x: x.transpose(),
    lambda x: x.swapaxes(0, 1),
    lambda x: x[::-1, 1::2],
    lambda x: x.astype(x.dtype),
    lambda x: x.astype(x.dtype, copy=False),
    lambda x: x.copy(),
    lambda x: np.flip(x, 1),
    lambda x: np.expand_dims(x, 1).squeeze(),
    lambda x: np.moveaxis(x[None], 0, 2),
    lambda x: np.split(x, [1, 3], 1)[1],
]
FUNCTIONS = [
    *VIEWS,
    *map(writing, VIEWS),
    in_place,
    lambda x: x.repeat(2),
    lambda x: x.repeat(2, axis=1),
    lambda x: np.tile(x, 2),
    lambda x: np.concatenate([x, x.T], axis=None),
    lambda x: np.concatenate([x, np.ones((1, 4))]),
    lambda x: np.stack([x, -x], -1),
    lambda x: np.roll(x, 5),
    lambda x: np.roll(x, (1, 2), (0, 1)),
    *(
        lambda x, mode=mode: np.pad(x, ((1, 0), (2, 1)), mode)
        for mode in ("constant", "edge", "reflect", "wrap")
    ),
    lambda x: (x / 2, x // 3, x % -3, x**2, x * 1.5, 2 - x, x + np.float32(1), x + np.arange(4)),
    lambda x: (x > 2, (x > 2) & (x < 9), ~(x == 3), np.where(x > 2, x, 0.5)),
    lambda x: (np.sqrt(abs(x)), np.tanh(x), np.sign(x), np.maximum(x, 3), np.clip(x, 2, 5)),
    lambda x: (x.sum(), x.sum(axis=0), x.mean(1, keepdims=True), x.max(axis=1), np.min(x)),
    lambda x: (x.var(), x.std(axis=1, ddof=1), (x > 3).sum(), (x > 3).any(axis=0), (x > 3).all()),
    lambda x: (x.astype(np.float16), x.astype("int8"), np.zeros_like(x), np.full_like(x, 3)),
    lambda x: x[1, 2] * x if isinstance(x, np.ndarray) else x,
]


@pytest.mark.parametrize(
    ("dtype", "order"), list(itertools.product(["float32", "int16", "float64"], "CF"))
)
def test_results_writes_and_views_are_numpys(dtype, order):
    compared = 0
    for number, fn in enumerate(FUNCTIONS):
        ours, theirs = (np.array(iota(3, 4) - 2, dtype, order=order) for _ in range(2))
        results, expected = (
            y if type(y) is tuple else (y,) for y in (rs.fuse(fn)(ours), fn(theirs))
        )
        for result, other in zip((*results, ours), (*expected, theirs), strict=True):
            assert type(result) is type(other), number
            np.testing.assert_allclose(result, other, 1e-6, strict=True, err_msg=f"{number}")
            assert np.shares_memory(result, ours) == np.shares_memory(other, theirs), number
            compared += 1
    assert compared > 2 * len(FUNCTIONS)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (np.sort, "numpy.sort is not supported"),
        (lambda x: x.cumsum(), "cumsum is not supported"),
        (lambda x: x.view(np.int32), "view is not supported"),
        (lambda x: x.reshape(-1, order="F"), "order 'F'"),
        (lambda x: np.add.reduce(x), "numpy.add with reduce"),
        (lambda x: x.sum(where=x > 1), "numpy.sum with where"),
        (lambda x: np.asarray(x) + 1, "data-dependent"),
    ],
)
def test_the_rest_is_refused_by_name(fn, message):
    with pytest.raises(ValueError, match=message):
        rs.fuse(fn)(iota(3, 4))


def test_pytorch_is_not_needed():
    code = """
import sys
sys.modules["torch"] = None
import numpy as np, restride as rs
norm = rs.fuse(lambda x: rs.silu(x * rs.rsqrt(rs.mean(x * x, -1, True))) > 0.5)
x = np.float32([[1, 7]])
print(norm(x).tolist(), norm(rs.asarray(x)).numpy().tolist())
"""
    assert run_python(code) == "[[False, True]] [[False, True]]\n"
