"""Many inputs and long rows. At these sizes, quadratic work would take many minutes."""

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


def test_a_cat_into_its_many_inputs():
    whole, parts = rows(100_000)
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
