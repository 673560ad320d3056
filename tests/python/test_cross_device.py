"""Copies between devices, FBGEMM's gathering ops and the collectives, on every wiring."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import restride as rs
from helpers import DTYPES, assert_same_bits, iota, random_bits
from on_devices import CUDA, hostile_devices, put, spoil

TOPOLOGIES = ["auto", "direct", "ring", "line"]


def split(x, ranks, dim):
    step = -(-x.shape[dim] // ranks)
    return np.split(x, [step * rank for rank in range(1, ranks)], dim)


def assert_ranks(results, inputs, expected):
    spoil(inputs)
    assert [y.device for y in results] == [x.device for x in inputs]
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.is_contiguous()
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_copies_cast_and_transpose_between_any_two_places(devices, non_blocking):
    def zeros(place):
        if place in ("pageable", "pinned"):
            return rs.zeros((9, 7), "float64", pinned=place == "pinned")
        return rs.zeros((9, 7), "float64", place)

    for a, b in itertools.product(["pageable", "pinned", *devices[:3]], repeat=2):
        source = zeros(a).copy_(iota(9, 7))
        target = zeros(b)
        rs.copy(target.T[::-1, 1:6], source[1:8, :5], non_blocking)
        if a != "pinned" or not non_blocking:
            spoil([source])
        if non_blocking and a in devices:
            rs.current_stream(a).synchronize()
        expected = np.zeros((9, 7))
        expected.T[::-1, 1:6] = iota(9, 7)[1:8, :5]
        assert_same_bits(target, expected)
        assert_same_bits(
            rs.copy(rs.empty((2, 9, 7), "int16", devices[4]), target)[1], expected.astype(np.int16)
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wiring", ["none", CUDA])
def test_transfers_keep_every_bit(dtype, wiring):
    x = random_bits((5, 67), dtype)
    with hostile_devices(wiring, 2) as (a, b):
        assert_same_bits(put(x, a).T.to(b).clone().flip(0).to("cpu"), x.T[::-1])


def test_all_to_one_device_returns_the_same_views_or_contiguous_copies(devices):
    hosts = [iota(3, 4).T, iota(2, 3, 4)[:, ::-1, 1::2], iota(), iota(0, 2), iota(5, dtype=bool)]
    xs = [put(x, device) for x in hosts for device in devices[:3]]
    ys = rs.all_to_one_device(xs, devices[0])
    assert not devices[0].startswith("sim") or not rs.current_stream(devices[0]).query()
    spoil(x for x in xs if x.device != devices[0])
    for i, (x, y) in enumerate(zip(xs, ys, strict=True)):
        assert y is x if x.device == devices[0] else y.is_contiguous()
        assert y.device == devices[0]
        assert_same_bits(y, hosts[i // 3])
    assert rs.all_to_one_device([], devices[0]) == []
    assert rs.all_to_one_device(hosts, "cpu")[1] is hosts[1]


@pytest.mark.parametrize("cat_dim", [0, 1, -1])
def test_merge_pooled_embeddings(devices, cat_dim):
    hosts = [iota(width, 3) + 100 * i for i, width in enumerate([2, 0, 5, 1, 64])]
    hosts = [x.T if cat_dim else x for x in hosts]
    kind = devices[0].split(":")[0]
    for target, expected in ((devices[2], devices[2]), ("cpu", "cpu"), (kind, f"{kind}:8")):
        xs = list(map(put, hosts, devices))
        merged = rs.merge_pooled_embeddings(xs, 3, target, cat_dim)
        spoil(xs)
        assert merged.device == expected
        assert_same_bits(merged, np.concatenate(hosts, cat_dim))


def test_sum_reduce_to_one_adds_in_order_and_leaves_its_inputs(devices):
    hosts = [x.T for x in np.random.default_rng(0).standard_normal((8, 5, 70), np.float32)]
    xs = list(map(put, hosts, devices))
    assert_same_bits(rs.sum_reduce_to_one(xs, devices[1]), functools.reduce(np.add, hosts))
    rs.sum_reduce_to_one(xs[:1], devices[0]).fill_(0)
    for x, host in zip(xs, hosts, strict=True):
        assert_same_bits(x, host)


@st.composite
def collectives(draw, devices):
    """Devices, a shape, a dimension, and options."""
    ranks = draw(st.sampled_from([1, 2, 3, 4, 7, 8]))
    shuffled = st.lists(st.sampled_from(devices), min_size=ranks, max_size=ranks)
    group = draw(st.sampled_from([devices[:ranks], ["cpu"] * ranks]) | shuffled)
    shape = draw(arrays.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=9))
    options = {"topology": draw(st.sampled_from(TOPOLOGIES)), "num_links": draw(st.integers(1, 3))}
    return group, shape, draw(st.integers(-len(shape), len(shape) - 1)), options


def rank_data(shape, rank, dtype):
    """Whole numbers, so that the order of a sum does not matter. Odd ranks are column-major."""
    x = (iota(*shape) * (rank + 1) + rank).astype(dtype) * (1 + 2j if dtype == "complex64" else 1)
    return np.asfortranarray(x) if rank % 2 else x


@settings(max_examples=150)
@given(st.sampled_from(["float32", "int64", "complex64"]), st.data())
def test_reductions_match_numpy(devices, dtype, data):
    group, shape, dim, options = data.draw(collectives(devices))
    hosts = [rank_data(shape, rank, dtype) for rank in range(len(group))]
    total = functools.reduce(np.add, hosts)
    choices = [("sum", total)]
    if dtype != "int64":
        choices.append((rs.premul_sum(0.25), total * 0.25))
    if dtype != "complex64":
        choices.append(("max", functools.reduce(np.maximum, hosts)))
    if dtype == "float32":
        choices.append(("avg", total / len(group)))
    if dtype == "int64":
        choices.append(("bxor", functools.reduce(np.bitwise_xor, hosts)))
        choices.append(("product", functools.reduce(np.multiply, hosts)))
    op, expected = data.draw(st.sampled_from(choices))
    xs = list(map(put, hosts, group))
    assert_ranks(rs.reduce_scatter(xs, dim, op, **options), xs, split(expected, len(group), dim))
    xs = list(map(put, hosts, group))
    assert_ranks(rs.all_reduce(xs, op, **options), xs, [expected] * len(group))


@settings(max_examples=150)
@given(st.sampled_from(["int16", "complex64"]), st.data())
def test_exchanges_match_numpy(devices, dtype, data):
    group, shape, dim, options = data.draw(collectives(devices))
    hosts = []
    for rank in range(len(group)):
        uneven = list(shape)
        uneven[dim] = data.draw(st.integers(0, 5))
        hosts.append(rank_data(uneven, rank, dtype))
    xs = list(map(put, hosts, group))
    assert_ranks(rs.all_gather(xs, dim, **options), xs, [np.concatenate(hosts, dim)] * len(group))

    split_dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    pieces = zip(*(split(x, len(group), split_dim) for x in hosts), strict=True)
    xs = list(map(put, hosts, group))
    expected = [np.concatenate(mine, dim) for mine in pieces]
    assert_ranks(rs.all_to_all(xs, split_dim, dim, **options), xs, expected)


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_all_ranks_get_the_same_bits_and_halves_round_once(devices, topology):
    generator = np.random.default_rng(0)
    for size in (3, 40_000):
        hosts = list(generator.standard_normal((7, size), np.float32))
        results = [
            y.numpy().tobytes()
            for links in (1, 3)
            for y in rs.all_reduce(list(map(put, hosts, devices)), "sum", topology, links)
        ]
        assert len(set(results)) == 1
        np.testing.assert_allclose(np.frombuffer(results[0], np.float32), sum(hosts), atol=1e-5)
    # These sums are exact in float32, and far from it in bfloat16.
    whole = generator.integers(-255, 256, (7, 500))
    xs = list(map(put, whole.astype(ml_dtypes.bfloat16), devices))
    expected = whole.sum(0).astype(ml_dtypes.bfloat16)
    assert_ranks(rs.all_reduce(xs, topology=topology), xs, [expected] * 7)


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_each_line_of_a_mesh_is_a_group(devices, topology):
    mesh = rs.Mesh(devices, (2, 4), ("dp", "tp"))
    grid = iota(2, 4, 6)
    for axis, summed in (("dp", 0), (1, 1), (-1, 1), (None, (0, 1))):
        xs = list(map(put, grid.reshape(8, 6), devices))
        expected = np.broadcast_to(grid.sum(summed, keepdims=True), grid.shape).reshape(8, 6)
        assert_ranks(rs.all_reduce(xs, topology=topology, mesh=mesh, axis=axis), xs, expected)
    xs = list(map(put, grid.reshape(8, 6), devices))
    along = {"topology": topology, "mesh": mesh, "axis": "tp"}
    pieces = rs.reduce_scatter(xs, 0, **along)
    assert [piece.shape[0] for piece in pieces] == [2, 2, 2, 0] * 2
    assert_ranks(rs.all_gather(pieces, 0, **along), xs, grid.sum(1).repeat(4, 0))


@pytest.mark.parametrize("wiring", ["all", "ring"])
def test_sixty_four_devices(wiring):
    with rs.simulate(64, wiring):
        grid = iota(64, 64, dtype=np.int32)
        xs = [put(row, f"sim:{i}") for i, row in enumerate(grid)]
        sums, columns = rs.all_reduce(xs), rs.all_to_all(xs, 0, 0)
        assert_ranks(sums, xs, [grid.sum(0, dtype=np.int32)] * 64)
        assert_ranks(columns, xs, grid.T)


@pytest.mark.long
def test_a_large_matrix_reduce_scatters_by_columns_and_gathers_back():
    rows, columns = iota(8192, 1), iota(16384) * 8192
    with rs.simulate(2):
        xs = [
            rs.empty((8192, 16384), device=f"sim:{i}").copy_(x)
            for i, x in enumerate([rows, columns])
        ]
        pieces = rs.reduce_scatter(xs, 1)
        assert [piece.shape for piece in pieces] == [(8192, 8192)] * 2
        del xs
        for whole in rs.all_gather(pieces, 1):
            assert np.array_equal(whole.numpy(), rows + columns)


def test_collectives_on_the_cpu_give_back_the_kind_they_were_given():
    results = rs.reduce_scatter([iota(3), iota(3)], 0)
    assert [result.tolist() for result in results] == [[0, 2], [4]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a, b: rs.cat([a, b]), ValueError, "cat: tensors are on sim:0 and sim:1"),
        (lambda a, b: rs.cat([a, iota(2, 3)]), ValueError, "on sim:0 and cpu"),
        (lambda a, b: rs.reduce([a, b]), ValueError, "on sim:0 and sim:1"),
        (lambda a, b: rs.pad(b, (0, 0), out=a), ValueError, "on sim:0 and sim:1"),
        (lambda a, b: rs.contiguous(b, out=a), ValueError, "on sim:0 and sim:1"),
        (lambda a, b: rs.all_to_one_device([a, b], "sim"), ValueError, "needs an index"),
        (lambda a, b: rs.all_to_one_device([a, iota(2)], "sim:0"), ValueError, "input 1 is on cpu"),
        (lambda a, b: rs.all_to_one_device([a], "cpu"), ValueError, "one device type"),
        (lambda a, b: rs.all_to_one_device([a], "sim:2"), IndexError, r"\[0, 2\)"),
        (lambda a, b: rs.all_to_one_device(a, "sim:0"), TypeError, "a list of tensors"),
        (
            lambda a, b: rs.merge_pooled_embeddings([a, b], 3, "sim:0"),
            ValueError,
            "uncat_dim_size, 3",
        ),
        (lambda a, b: rs.merge_pooled_embeddings([a[0], b[0]], 3, "sim:0"), ValueError, "two dim"),
        (lambda a, b: rs.merge_pooled_embeddings([a, b], 2, "sim:0", 2), IndexError, "dimension 2"),
        (lambda a, b: rs.merge_pooled_embeddings([], 2, "sim:0"), ValueError, "empty"),
        (lambda a, b: rs.sum_reduce_to_one([], "sim:0"), ValueError, "empty"),
        (lambda a, b: rs.sum_reduce_to_one([a, b.T], "sim:0"), ValueError, "one shape and dtype"),
        (lambda a, b: rs.all_reduce([]), ValueError, "empty"),
        (lambda a, b: rs.all_reduce([a, iota(2, 3)]), ValueError, "one device type"),
        (lambda a, b: rs.all_reduce([a, b], topology="tree"), ValueError, "'tree' is not one of"),
        (lambda a, b: rs.all_reduce([a, b], num_links=0), ValueError, "from 1 to 32"),
        (lambda a, b: rs.all_reduce([a, b], 3), TypeError, "premul_sum"),
        (
            lambda a, b: rs.all_reduce([iota(2, dtype=int)], rs.premul_sum(2)),
            ValueError,
            "floating",
        ),
        (lambda a, b: rs.all_reduce([iota(2, dtype=complex)], "max"), ValueError, "complex"),
        (lambda a, b: rs.all_reduce([a, b], axis=0), ValueError, "no mesh"),
        (
            lambda a, b: rs.all_reduce([b, a], mesh=rs.Mesh([0, 1])),
            ValueError,
            "rank 0 has a tensor on sim:1",
        ),
        (lambda a, b: rs.all_reduce([a], mesh=rs.Mesh([0, 1])), ValueError, "one per rank"),
        (lambda a, b: rs.all_reduce([a, b], mesh=rs.Mesh([0, 1]), axis=1), IndexError, "axis 1"),
        (
            lambda a, b: rs.all_reduce([a, b], mesh=rs.Mesh([0, 1]), axis="x"),
            ValueError,
            "named 'x'",
        ),
        (lambda a, b: rs.reduce_scatter([a, b], 2), IndexError, "dimension 2"),
        (lambda a, b: rs.reduce_scatter([a[0, 0], b[0, 0]], 0), IndexError, "dimension 0"),
        (lambda a, b: rs.all_gather([a, b.T], 0), ValueError, "differ only in dimension 0"),
        (lambda a, b: rs.all_to_all([a, b[0]], 0, 1), ValueError, "differ only in dimension 1"),
    ],
)
def test_bad_arguments_change_nothing(call, error, message):
    with rs.simulate(2):
        a, b = put(iota(2, 3), "sim:0"), put(-iota(2, 3), "sim:1")
        with pytest.raises(error, match=message):
            call(a, b)
        assert_same_bits(a, iota(2, 3))
        assert_same_bits(b, -iota(2, 3))
