"""Many inputs and long rows. At these sizes, quadratic work would take many minutes."""

import math
import random

import numpy as np
import pytest
import torch

import restride as rs

COUNTS = [3_000, pytest.param(100_000, marks=pytest.mark.long)]


def rows(count, convert=np.asarray):
    whole = np.arange(count * 4, dtype=np.float32).reshape(count, 4)
    return whole, [convert(row) for row in whole]


@pytest.mark.parametrize("convert", [np.asarray, rs.asarray, torch.from_numpy])
@pytest.mark.parametrize("count", COUNTS)
def test_a_fused_cat_has_one_move_for_each_input(count, convert):
    whole, parts = rows(count, convert)
    fused = rs.fuse(lambda parts: rs.cat(parts) * 2)
    np.testing.assert_array_equal(np.from_dlpack(fused(parts)), whole.ravel() * 2)
    explanation = fused.explain(parts)
    assert (explanation.passes, explanation.moves) == (1, count)


def test_a_stack_of_many():
    whole, parts = rows(100_000)
    np.testing.assert_array_equal(rs.stack(parts, 1), whole.T)


@pytest.mark.parametrize("count", [10_000, pytest.param(100_000, marks=pytest.mark.long)])
def test_a_cat_into_its_many_inputs(count):
    whole, parts = rows(count)
    expected = whole[::-1].copy()
    rs.cat(parts[::-1], out=whole.reshape(-1))
    np.testing.assert_array_equal(whole, expected)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("count", [1_000, pytest.param(30_000, marks=pytest.mark.long)])
def test_writes_to_many_inputs_are_one_pass(count, convert):
    @rs.fuse
    def double(parts):
        for x in parts:
            x *= 2

    whole, parts = rows(count, convert)
    expected = whole * 2
    double(parts)
    np.testing.assert_array_equal(whole, expected)
    assert double.explain(parts).passes == 1


@pytest.mark.parametrize("width", [64, 256, 16_384])
def test_a_rows_sum_is_not_computed_for_each_element(width):
    def norm(x):
        return x * torch.rsqrt((x * x).sum(-1, keepdim=True))

    x = torch.randn(256, width, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(rs.fuse(norm)(x), norm(x))
    explanation = rs.fuse(norm).explain(x)
    assert (explanation.passes, explanation.moves, explanation.bytes) == (1, 1, 2 * x.nbytes)


def test_a_sum_of_sums_is_not_unrolled():
    x = torch.arange(8 * 256 * 256).view(8, 256, 256)
    fused = rs.fuse(lambda x: x.sum(-1).sum(-1))
    assert torch.equal(fused(x), x.sum((1, 2)))
    assert fused.explain(x).moves <= 2


def test_a_mask_is_worked_out_once_for_all_heads():
    def attend(scores, places):
        apart = (places[:, None] - places).abs()
        hidden = ((apart > 9) & (apart % 3 != 0)) | (places[:, None] < places)
        return scores.masked_fill(hidden, -torch.inf).softmax(-1)

    inputs = torch.randn(16, 64, 64, generator=torch.Generator().manual_seed(0)), torch.arange(64)
    torch.testing.assert_close(rs.fuse(attend)(*inputs), attend(*inputs))
    assert "many rows of a reduction share it" in str(rs.fuse(attend).explain(*inputs))


def test_a_long_sum_over_windows_is_cut_between_them():
    def total(x):
        return x.transpose(1, 2).reshape(-1, 48).sum(0)

    x = torch.arange(128 * 2 * 49 * 24).view(128, 2, 49, 24)
    assert torch.equal(rs.fuse(total)(x), total(x))
    assert rs.fuse(total).explain(x).moves <= 3


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 1500), marks=pytest.mark.long)]
)
def test_reductions_of_reductions_at_sizes_around_each_limit(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        shape = [rng.choice([1, 3, 7, 12, 28, 32, 40, 49, 300, 1100]) for _ in range(4)]
        while math.prod(shape) > 400_000:
            shape[rng.randrange(4)] = rng.choice([2, 9, 33])

        def function(x, seed=seed):
            rng, values = random.Random(seed), [x]
            for _ in range(rng.randint(2, 6)):
                y = rng.choice(values[-2:])
                a, b = rng.sample(range(4), 2)
                total = rng.choice([np.sum, np.amax])(y, rng.choice([a, (a, b)]), keepdims=True)
                swapped = np.swapaxes(y, a, b).reshape(y.shape)
                values.append(rng.choice([total, total, y - total, swapped, np.roll(y, 3, a) * y]))
            return values[-1], values[-2] * 2

        x = np.random.default_rng(seed).integers(-99, 99, shape)
        for ours, theirs in zip(rs.fuse(function)(x), function(x), strict=True):
            np.testing.assert_array_equal(ours, theirs, f"seed {seed}")


def test_a_short_sum_of_long_sums():
    x = torch.arange(12 * 40 * 48).view(12, 40, 48)
    for function in (lambda x: x.sum(1).sum(0), lambda x: x - x.sum(1, True).sum(0, True)):
        assert torch.equal(rs.fuse(function)(x), function(x))
