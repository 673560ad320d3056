"""Inputs on which other systems were reported wrong, named by the report."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import restride as rs
from helpers import assert_same_bits, iota, random_bits, reshard, shard_name


def mesh_of(ranks):
    return rs.Mesh(["cpu"] * ranks)


@pytest.mark.parametrize("shape", [(3, 2), (1024, 2048)])
def test_pytorch_197829_row_shift_in_place(shape):
    x = iota(*shape)
    rs.copy(x[1:], x[:-1])
    assert_same_bits(x, np.concatenate([iota(*shape)[:1], iota(*shape)[:-1]]))


@pytest.mark.parametrize("shape", [(2, 2, 2), (80000, 5, 5)])
def test_pytorch_198280_transpose_in_place(shape):
    x = iota(*shape)
    rs.copy(x, x.transpose(0, 2, 1))
    assert_same_bits(x, iota(*shape).transpose(0, 2, 1))


def test_pytorch_198033_adding_a_flip_in_place():
    x = iota(2, 2)
    assert rs.reduce([x, x[::-1]], out=x).tolist() == [[2, 4], [2, 4]]


def test_pytorch_97117_a_pad_by_zero_is_no_alias():
    a = np.array([2.0])
    b = rs.pad(a, (0, 0))
    a[0] = 1
    assert b.tolist() == [2]


def test_pytorch_144187_a_padded_permutation_is_row_major():
    x = torch.arange(40).to(torch.complex128).as_strided((2, 4, 5), (20, 1, 4))
    result = rs.pad(x, (0, 0, 0, -2))
    assert result.stride() == (10, 5, 1)
    assert result.tolist() == [
        [[0, 4, 8, 12, 16], [1, 5, 9, 13, 17]],
        [[20, 24, 28, 32, 36], [21, 25, 29, 33, 37]],
    ]


def test_pytorch_196681_the_last_tile_stays_inside():
    assert rs.pad(iota(2, 3).T, (0, 1), 0.5).tolist() == [[0, 3, 0.5], [1, 4, 0.5], [2, 5, 0.5]]
    x = iota(1, 66, 66, 8).transpose(0, 3, 1, 2).transpose(3, 2, 1, 0)
    guarded = np.full(66**3 + 128, -7, np.float32)
    rs.pad(x, (0, 0, 0, 58), 0.5, out=guarded[64:-64].reshape(66, 66, 66, 1))
    expected = np.pad(x, ((0, 0), (0, 0), (0, 58), (0, 0)), constant_values=0.5)
    assert_same_bits(guarded, np.pad(expected.ravel(), 64, constant_values=-7))


def test_fuser_3640_two_slices_with_different_alignment():
    x = iota(36)
    assert rs.reduce([x[4:-4], x[3:-5]]).tolist() == list(range(7, 62, 2))


def test_fuser_3701_a_transposed_table_broadcast_over_heads():
    table = iota(1, 128, 1024).transpose(0, 2, 1)
    y = iota(1, 1024, 32, 128).transpose(0, 2, 1, 3)
    assert_same_bits(
        rs.reduce([np.broadcast_to(table[:, None], y.shape), y], "product"), table[:, None] * y
    )


@pytest.mark.parametrize("size", [8, 262208])
def test_pytorch_141891_a_cached_plan_meets_a_misaligned_view(size):
    b = iota(size + 1)
    for view in (b[:-1], b[1:]):
        assert_same_bits(rs.reduce([view, np.ones_like(view)]), view + 1)


@pytest.mark.parametrize(
    ("shape", "fn"),
    [
        pytest.param((1024, 2048), lambda x: x[1:].copy_(x[:-1].clone()), id="pytorch_197829"),
        pytest.param((80000, 5, 5), lambda x: x.copy_(x.mT * 1.0), id="pytorch_198280"),
        pytest.param((700, 700), lambda x: x.add_(x.flip(0)), id="pytorch_198033"),
        pytest.param((1,), lambda x: (F.pad(x, (0, 0)), x.fill_(1))[0], id="pytorch_97117"),
        pytest.param((2, 5, 4), lambda x: F.pad(x.mT, (0, 0, 0, -2)), id="pytorch_144187"),
        pytest.param((36,), lambda x: x[4:-4] + x[3:-5], id="fuser_3640"),
    ],
)
def test_fused_functions_write_and_alias_as_eager_ones_do(shape, fn):
    ours, theirs = torch.from_numpy(iota(*shape)), torch.from_numpy(iota(*shape))
    result = rs.fuse(fn)(ours)
    assert_same_bits(result, fn(theirs))
    assert_same_bits(ours, theirs)
    assert result.is_contiguous()


def test_pytorch_196681_the_last_fused_tile_stays_inside():
    x = torch.from_numpy(iota(1, 66, 66, 8)).permute(0, 3, 1, 2)
    guarded = torch.full((66**3 + 128,), -7.0)

    def fn(x):
        return F.pad(x.permute(3, 2, 1, 0), (0, 0, 0, 58), value=0.5) * 2

    rs.fuse(fn)(x, out=guarded[64:-64].view(66, 66, 66, 1))
    assert_same_bits(guarded, F.pad(fn(x).ravel(), (64, 64), value=-7))


def test_fuser_3640_each_slice_has_its_own_width():
    x = rs.asarray(iota(36)).clone()
    assert sorted(rs.fuse(lambda x: x[4:-4] + x[3:-5]).explain(x).widths[0]) == [1, 4, 4]


def test_fuser_3701_the_table_is_also_returned():
    x = iota(1, 128, 1024).transpose(0, 2, 1)
    y = iota(1, 1024, 32, 128).transpose(0, 2, 1, 3)
    product, table = rs.fuse(lambda x, y: (x[:, None] * y, x[:, None]))(x, y)
    assert_same_bits(product, x[:, None] * y)
    assert_same_bits(table, x[:, None])


@pytest.mark.parametrize("size", [8, 262208])
def test_pytorch_141891_a_traced_function_meets_a_misaligned_view(size):
    b = iota(size + 1)
    f = rs.fuse(lambda x: (x + 1, x.sin() + x.cos()))
    for view in (b[:-1], b[1:]):
        successors, waves = f(view)
        assert_same_bits(successors, view + 1)
        np.testing.assert_allclose(waves, np.sin(view) + np.cos(view), atol=1e-6)


def test_pytorch_141265_rope():
    f = rs.fuse(lambda x, c, s: x * c + rs.cat([-x[2:], x[:2]]) * s)
    assert f(iota(4) + 1, iota(4) + 1, iota(4) + 5).tolist() == [-14, -20, 16, 32]


def test_pytorch_113560_transposing_bytes():
    x = random_bits((4096, 1024), "float8_e4m3fn")
    assert_same_bits(rs.contiguous(x.T), x.T)


def test_pytorch_18634_cat_of_long_rows():
    x = iota(64, 282240, dtype=np.int32)
    assert_same_bits(rs.cat([row[None].copy() for row in x]), x)


def test_pytorch_192920_strides_are_honoured():
    scattered = rs.distribute(iota(6)[::2], mesh_of(2), [rs.Replicate()])
    assert [x.tolist() for x in scattered.local()] == [[0, 2, 4]] * 2
    target = np.zeros((2, 2))
    source = rs.from_local([np.array([[1.0, 2], [3, 4]])[:, 0]], mesh_of(1), [rs.Replicate()])
    source.redistribute(
        [rs.Replicate()], out=rs.from_local([target[:, 0]], mesh_of(1), [rs.Replicate()])
    )
    assert target.tolist() == [[1, 0], [3, 0]]


def test_pytorch_85234_gathering_empty_tensors():
    gathered = rs.from_local([iota(1, 0, 2)] * 4, mesh_of(4), [rs.Shard(0)]).redistribute(
        [rs.Replicate()]
    )
    assert [x.shape for x in gathered.local()] == [(4, 0, 2)] * 4


def test_pytorch_194457_nested_uneven_shards():
    x = iota(5, 3)
    nested = rs.distribute(x, rs.Mesh(["cpu"] * 4, (2, 2)), [rs.Shard(0), rs.Shard(0)])
    assert [len(local) for local in nested.local()] == [2, 1, 1, 1]
    for local in nested.redistribute([rs.Replicate(), rs.Replicate()]).local():
        assert_same_bits(local, x)


def reduce_scatter(x, dim):
    return (
        rs.from_local([x, 2 * x], mesh_of(2), [rs.Partial()]).redistribute([rs.Shard(dim)]).local()
    )


def test_tt_metal_21987_and_19433_reduce_scatter_on_any_dimension():
    low, high = reduce_scatter(np.broadcast_to(iota(130), (1, 1, 64, 130)), 3)
    assert low.shape == high.shape == (1, 1, 64, 65)
    assert (low == np.arange(0, 193, 3)).all() and (high == np.arange(195, 388, 3)).all()
    assert [x.ravel().tolist() for x in reduce_scatter(iota(1, 2, 2, 2), 2)] == [
        [0, 3, 12, 15],
        [6, 9, 18, 21],
    ]


@pytest.mark.parametrize(("x", "ranks", "dim"), [(iota(1, 1, 1, 6) + 1, 2, 3), (iota(16, 3), 8, 0)])
def test_tt_metal_21964_and_22654_gathering_adds_no_padding(x, ranks, dim):
    sharded = rs.from_local(np.split(x, ranks, dim), mesh_of(ranks), [rs.Shard(dim)])
    for local in sharded.redistribute([rs.Replicate()]).local():
        assert_same_bits(local, x)


def test_pytorch_192485_merging_integers_and_bools(tmp_path):
    whole = {
        "i": torch.tensor([1, 2, 3, 4], dtype=torch.int32),
        "b": torch.tensor([True, False, False, True]),
    }
    for rank in range(2):
        info = json.dumps({name: {"saved_offsets": [2 * rank]} for name in whole})
        part = {name: x[2 * rank : 2 * rank + 2].clone() for name, x in whole.items()}
        save_file(part, tmp_path / shard_name(rank), {"DCP_SHARDING_INFO": info})
    merged = load_file(reshard(tmp_path, tmp_path / "full", "full") / "model.safetensors")
    for name, x in whole.items():
        assert_same_bits(merged[name], x)


def test_megatron_2769_a_fused_gate_and_up_is_not_permuted(tmp_path):
    save_file({"w": torch.arange(8.0)[:, None]}, tmp_path / "model.safetensors")
    (tmp_path / "rules").write_text('[{"match": "w", "dim": 0, "segments": 2}]')
    rows = {"tp=2": [[0, 1, 4, 5], [2, 3, 6, 7]], "fsdp=2": [[0, 1, 2, 3], [4, 5, 6, 7]]}
    folder = tmp_path
    for step, layout in enumerate(["tp=2", "fsdp=2", "tp=2"]):
        folder = reshard(folder, tmp_path / str(step), layout, "--rules", tmp_path / "rules")
        assert [load_file(folder / shard_name(r))["w"].ravel().tolist() for r in range(2)] == rows[
            layout
        ]
        merged = reshard(folder, tmp_path / f"full{step}", "full") / "model.safetensors"
        assert load_file(merged)["w"].ravel().tolist() == list(range(8))
