"""Bucketize, permutes, scans and jagged ops against FBGEMM."""

import itertools

import numpy as np
import pytest
import torch

import restride as rs
from sparse_support import INDEX_TYPES, assert_same, complete_sums, distinct, ints, longs, mapped

# The last is cut into many items.
BAGS = [(1, 1, 3), (3, 5, 4), (2, 0, 1), (4, 33, 0), (5, 300, 70)]


@pytest.fixture
def random():
    return np.random.default_rng(7)


def flags(random, count):
    return map(bool, random.integers(0, 2, count))


@pytest.mark.parametrize("dtype", INDEX_TYPES, ids=str)
def test_bucketize(sparse, random, dtype):
    for (features, batch, longest), buckets in itertools.product(BAGS, (1, 3, 16)):
        has_places, is_sequence, has_weights, keeps, has_blocks, varies, has_bounds, by_feature = (
            flags(random, 8)
        )
        options = {"keep_orig_idx": keeps}
        batches = random.integers(0, batch + 1, features) if varies else [batch] * features
        if varies:
            options |= {"batch_size_per_feature": ints(batches, dtype), "max_B": max(batch, 1)}
        lengths = ints(random.integers(0, longest + 1, sum(batches)), dtype)
        count = int(lengths.sum())
        ids = ints(random.integers(-3, 1500, count), dtype)
        ids[::7] = ints(random.integers(0, torch.iinfo(dtype).max, len(ids[::7])), dtype)
        sizes = ints(random.integers(0, 100, features), dtype)
        if has_weights:
            options["weights"] = distinct(count)
        if has_blocks:
            options["total_num_blocks"] = ints(buckets * random.integers(1, 4, features), dtype)
        if has_bounds:
            steps = random.integers(1, 90, (features, buckets))
            options["block_bucketize_pos"] = [complete_sums(own, dtype) for own in steps]
        if by_feature:
            options["keep_orig_idx_per_feature"] = ints(list(flags(random, features)), torch.bool)
        arguments = (lengths, ids, has_places, is_sequence, sizes, buckets)
        if len(lengths) == 0:
            assert len(sparse.block_bucketize_sparse_features(*arguments, **options)[1]) == 0
            continue
        sparse.check("block_bucketize_sparse_features", *arguments, **options)
        results = sparse.check(
            "block_bucketize_sparse_features_inference",
            lengths,
            ids,
            has_places,
            True,
            sizes,
            buckets,
            return_bucket_mapping=True,
            **options,
        )
        positions = sparse.check("populate_bucketized_permute", lengths, results[0], results[5])
        assert_same(positions, results[4])


def test_buckets_are_given_without_the_sequence_too(sparse):
    results = sparse.block_bucketize_sparse_features_inference(
        ints([2, 1]), ints([7, 1, 13]), True, False, ints([5]), 2, return_bucket_mapping=True
    )
    assert mapped(torch.Tensor.tolist, results) == (
        [1, 0, 1, 1],
        [1, 2, 6],
        None,
        [1, 0, 0],
        None,
        [1, 0, 1],
    )


@pytest.mark.parametrize("dtype", INDEX_TYPES, ids=str)
def test_permutes(sparse, random, dtype):
    for (features, batch, longest), kind in itertools.product(BAGS, (torch.int64, torch.float16)):
        lengths = ints(random.integers(0, longest + 1, (features, batch)), dtype)
        values = (
            distinct(int(lengths.sum()), dtype=torch.int16).view(torch.float16)
            if kind.is_floating_point
            else distinct(int(lengths.sum()), dtype=kind)
        )
        for name, own in (
            ("permute_2D_sparse_data", lengths),
            ("permute_1D_sparse_data", lengths.flatten()),
        ):
            if own.numel() == 0:
                continue
            picks = ints(random.integers(0, len(own), len(own) + 2))
            sparse.check(name, picks, own, values)
            sparse.check(name, picks, own, values, distinct(len(values)), int(own[picks].sum()))


def test_permutes_take_rows_of_weights_and_an_empty_choice(sparse):
    lengths, values, weights = sparse.permute_1D_sparse_data(
        ints([2, 0, 2]), ints([1, 0, 2]), ints([5, 6, 7]), distinct(3, 2)
    )
    assert (lengths.tolist(), values.tolist()) == ([2, 1, 2], [6, 7, 5, 6, 7])
    assert_same(weights, distinct(3, 2)[[1, 2, 0, 1, 2]])
    lengths, values, _ = sparse.permute_2D_sparse_data(ints([]), ints([[1], [2]]), ints([5, 6, 7]))
    assert (lengths.shape, values.shape) == ((0, 1), (0,))


@pytest.mark.parametrize("dtype", INDEX_TYPES, ids=str)
def test_inverting_and_expanding_a_permutation(sparse, random, dtype):
    for count in (1, 2, 33, 9000):
        picks = ints(random.permutation(count), dtype)
        sparse.check("invert_permute", picks)
        lengths = random.integers(0, 20, count)
        offsets = complete_sums(lengths, dtype)
        sparse.check(
            "expand_into_jagged_permute",
            picks,
            offsets,
            complete_sums(lengths[picks.numpy()], dtype),
            int(offsets[-1]),
        )
        sparse.check("offsets_range", offsets[:-1], int(offsets[-1]))


@pytest.mark.parametrize("dtype", [*INDEX_TYPES, torch.float32, torch.float16], ids=str)
def test_segment_sums(sparse, random, dtype):
    for count, longest, batch in [(0, 1, 1), (1, 0, 1), (3, 4, 0), (7, 90, 3), (5000, 9, 2)]:
        offsets = complete_sums(random.integers(0, longest + 1, count), INDEX_TYPES[count % 2]) + 1
        values = ints(random.normal(size=int(offsets[-1]) * batch + 2) * 50, dtype)
        sparse.check("segment_sum_csr", batch, offsets, values)


@pytest.mark.parametrize("dtype", [*INDEX_TYPES, torch.float32, torch.float16], ids=str)
def test_cumsums(sparse, random, dtype):
    for shape in [(0,), (1,), (31,), (33,), (1000,), (3, 0), (5, 17), (1100, 3), (2, 400_000)][
        : 7 if dtype.is_floating_point else None
    ]:
        x = ints(random.normal(size=shape) * 50, dtype)
        for kind in ("complete", "inclusive", "exclusive"):
            sparse.check(f"asynchronous_{kind}_cumsum", x)


def test_a_cumsum_wraps_as_its_dtype_does(sparse):
    assert sparse.asynchronous_inclusive_cumsum(ints([2**31 - 1, 1])).tolist() == [
        2**31 - 1,
        -(2**31),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_permuting_pooled_embeddings(sparse, random, dtype):
    for batch, blocks, widest in ((1, 1, 1), (3, 5, 7), (70, 40, 64), (0, 2, 3)):
        widths, order = random.integers(1, widest + 1, blocks), random.permutation(blocks)
        x = torch.as_tensor(random.normal(size=(batch, widths.sum()))).to(dtype)
        sparse.check(
            "permute_pooled_embs",
            x,
            complete_sums(widths),
            longs(order),
            complete_sums(widths[order]),
            longs(np.argsort(order)),
        )


@pytest.mark.parametrize("dtype", INDEX_TYPES, ids=str)
def test_selecting_segments(sparse, random, dtype):
    for segments, longest, width in ((1, 2, 1), (9, 3, 5), (200, 30, 48), (4, 0, 2)):
        lengths = ints(random.integers(0, longest + 1, segments), dtype)
        values = distinct(int(lengths.sum()), width)
        picks = ints(random.integers(0, segments, segments + 3), dtype)
        rows = int(lengths[picks].sum())
        sparse.check("jagged_index_select", values, lengths, picks)
        sparse.check("jagged_index_select", values, lengths, picks, rows)
        sparse.check(
            "jagged_index_select_2d_forward",
            values,
            picks,
            lengths.cumsum(0),
            lengths[picks].cumsum(0),
            rows,
        )


@pytest.mark.parametrize("dtype", INDEX_TYPES, ids=str)
def test_padding_and_unpadding(sparse, random, dtype):
    for levels, batch, longest, width in (
        (1, 1, 1, 1),
        (1, 7, 5, 3),
        (1, 90, 40, 32),
        (2, 5, 4, 2),
        (3, 4, 3, 5),
        (5, 3, 2, 1),
    ):
        offsets, nodes = [], batch
        for _ in range(levels):
            offsets.append(complete_sums(random.integers(0, longest + 1, nodes), dtype))
            nodes = int(offsets[-1][-1])
        values = distinct(nodes, width) + 1
        for lengths in ([longest] * levels, random.integers(1, longest + 3, levels).tolist()):
            dense = sparse.check("jagged_to_padded_dense", values, offsets, lengths, -2.5)
            sparse.check("jagged_to_padded_dense", values[:, 0].long(), offsets, lengths)
            # FBGEMM leaves the rows that were cut off unwritten.
            numbers = sparse.reference("jagged_to_padded_dense")(
                values[:, 0].contiguous(), offsets, lengths
            )
            expected = values * torch.isin(values[:, :1], numbers)
            assert_same(sparse.dense_to_jagged(dense, offsets), (expected, offsets))
            assert_same(sparse.dense_to_jagged(dense, offsets, nodes), (expected, offsets))


@pytest.mark.parametrize("dtype", INDEX_TYPES, ids=str)
@pytest.mark.parametrize("mode", [1, 2])
def test_bounds_are_repaired_and_counted(sparse, random, dtype, mode):
    for (features, batch, longest), varies, is_damaged in itertools.product(
        BAGS, (False, True), (False, True)
    ):
        batches = random.integers(0, batch + 1, features) if varies else [batch] * features
        offsets = complete_sums(random.integers(0, longest + 1, sum(batches)), dtype)
        ids = ints(random.integers(-2, 52, int(offsets[-1])), dtype)
        if is_damaged:
            offsets[1::9] += ints(random.integers(-9, 9, len(offsets[1::9])), dtype)
        rows = longs(random.integers(48, 52, features))
        options = (
            {"B_offsets": complete_sums(batches, torch.int32), "max_B": max(batch, 1)}
            if varies
            else {}
        )
        expected = [ids.clone(), offsets.clone(), longs([77])]
        sparse.reference("bounds_check_indices")(rows, *expected[:2], mode, expected[2], **options)
        for step, own_mode in ((1, mode), (2, 6 - mode)):
            own = [x.repeat_interleave(step)[::step] for x in (ids, offsets, longs([77]))]
            sparse.bounds_check_indices(rows, *own[:2], own_mode, own[2], **options)
            assert_same(own, expected)


def test_bounds_can_be_skipped_or_be_fatal(sparse):
    ids, offsets, rows, warning = ints([0, 3, -1, -2]), ints([0, 2, 5]), longs([3]), longs([0])
    sparse.bounds_check_indices(rows, ids, offsets, 3, warning)
    for mode in (0, 6):
        with pytest.raises(ValueError, match="the last offset is 5; it must be 4"):
            sparse.bounds_check_indices(rows, ids, offsets, mode, warning)
    assert (ids.tolist(), offsets.tolist()) == ([0, 3, -1, -2], [0, 2, 5])
    sparse.bounds_check_indices(rows, ints([2, -1]), ints([0, 2]), 0, warning)


def test_results_are_of_the_inputs_kind():
    result = rs.sparse.asynchronous_complete_cumsum(np.array([2, 0, 3])[::-1])
    assert isinstance(result, np.ndarray) and result.tolist() == [0, 3, 3, 5]
    assert isinstance(rs.sparse.invert_permute(rs.asarray(np.array([0]))), rs.Tensor)
