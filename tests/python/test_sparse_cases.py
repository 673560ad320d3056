"""Faults that users of FBGEMM and TorchRec have met, and bad input of every kind."""

import numpy as np
import pytest
import torch

import restride as rs
from on_devices import hostile_devices, put
from sparse_support import (
    FP32,
    INT4,
    LOOKUP,
    NONE,
    SUM,
    distinct,
    ints,
    longs,
    lookup_arguments,
    mapped,
)

LENGTHS, VALUES = ints([[1], [2]]), ints([5, 6, 7])
TABLE = lookup_arguments([distinct(3, 4).view(torch.uint8)], [FP32], [4])


def listed(results):
    return mapped(torch.Tensor.tolist, results)


def test_weights_follow_their_values(sparse):
    weights = torch.tensor([0.5, 1.5, 2.5])
    results = sparse.permute_2D_sparse_data(ints([1, 0]), LENGTHS, VALUES, weights)
    assert listed(results) == ([[2], [1]], [6, 7, 5], [1.5, 2.5, 0.5])
    with pytest.raises(ValueError, match=r"weights has shape \(2,?\); .* each of the 3 values"):
        sparse.permute_2D_sparse_data(ints([1, 0]), LENGTHS, VALUES, weights[:2])


def test_a_strided_permute_is_read_with_its_strides(sparse):
    for memory, expected in (([1, 1, 0, 0], [6, 7, 5]), ([0, 0, 1, 1], [5, 6, 7])):
        assert (
            sparse.permute_2D_sparse_data(ints(memory)[::2], LENGTHS, VALUES)[1].tolist()
            == expected
        )


def test_a_repaired_id_is_explained(sparse, capfd):
    for mode, count in ((1, 1), (2, 0)):
        ids, warning = ints([9, 10, -1]), longs([0])
        sparse.bounds_check_indices(longs([10]), ids, ints([0, 3]), mode, warning)
        rs.synchronize(sparse.device)
        assert (ids.tolist(), warning.item()) == ([9, 0, -1], count)
        assert (
            capfd.readouterr().err.count(
                "has the id 10, which is out of bounds: its table has 10 rows"
            )
            == count
        )
    with pytest.raises(ValueError, match="the id 10"):
        sparse.bounds_check_indices(longs([10]), ints([9, 10, -1]), ints([0, 3]), 0, warning)


def test_empty_ranks_and_batches(sparse):
    assert sparse.invert_permute(ints([])).tolist() == []
    assert sparse.asynchronous_complete_cumsum(ints([])).tolist() == [0]
    sparse.bounds_check_indices(longs([10]), ints([]), ints([0]), 0, longs([0]))
    with pytest.raises(ValueError, match="offsets size 0"):
        sparse.bounds_check_indices(longs([10]), ints([]), ints([]), 1, longs([0]))
    assert sparse.run(LOOKUP, *TABLE, ints([]), ints([0]), SUM, None).shape == (0, 4)
    assert sparse.run(LOOKUP, *TABLE, ints([]), ints([0, 0]), NONE, None).shape == (0, 4)


def changed(arguments, place, value):
    return (*arguments[:place], value, *arguments[place + 1 :])


BAG = (ints([0, 1]), ints([0, 2]), SUM, None)
BUCKETIZE = "block_bucketize_sparse_features"
BAD_DATA = [
    (
        "permuted_lengths_sum is 2, but .* 3",
        "permute_2D_sparse_data",
        ints([1, 0]),
        LENGTHS,
        VALUES,
        None,
        2,
    ),
    (
        "permuted_lengths_sum is 9",
        "permute_1D_sparse_data",
        ints([1, 0]),
        ints([1, 2]),
        VALUES,
        None,
        9,
    ),
    (
        r"permute\[1\] is 2; it must be in \[0, 2\)",
        "permute_2D_sparse_data",
        ints([1, 2]),
        LENGTHS,
        VALUES,
    ),
    (r"permute\[0\] is -1", "permute_1D_sparse_data", ints([-1]), ints([1, 2]), VALUES, None, 0),
    (
        "the lengths add up to 4, but there are 3",
        "permute_1D_sparse_data",
        ints([0]),
        ints([2, 2]),
        VALUES,
    ),
    ("length 0 is -1", "permute_1D_sparse_data", ints([0]), ints([-1, 3]), VALUES),
    ("permute lacks 1", "invert_permute", ints([0, 0, 2])),
    (r"permute\[1\] is 7", "invert_permute", ints([0, 7])),
    (
        "output_size is 4, but .* 5",
        "expand_into_jagged_permute",
        ints([1, 0]),
        ints([0, 2, 5]),
        ints([0, 3, 5]),
        4,
    ),
    ("offset 1 is 2", "segment_sum_csr", 2, ints([0, 2]), VALUES),
    ("offset 2 is 1; it may not be below", "offsets_range", ints([0, 2, 1]), 5),
    ("the lengths add up to 4", BUCKETIZE, ints([2, 2]), VALUES, False, True, ints([5]), 2),
    (r"block_sizes\[0\] is -5", BUCKETIZE, ints([3]), VALUES, False, True, ints([-5]), 2),
    (
        r"bucket_mapping\[2\] is 2",
        "populate_bucketized_permute",
        ints([2, 1]),
        ints([1, 0, 1, 1]),
        ints([1, 0, 2]),
    ),
    ("disagree", "populate_bucketized_permute", ints([2, 1]), ints([1, 0, 1, 1]), ints([1, 1, 1])),
    (r"indices\[0\] is 2", "jagged_index_select", distinct(3, 1), ints([1, 2]), ints([2])),
    (
        "num_dense_output_rows is 1, but",
        "jagged_index_select",
        distinct(3, 1),
        ints([1, 2]),
        ints([1]),
        1,
    ),
    (
        "has 1 rows, but .* has 2",
        "jagged_index_select_2d_forward",
        distinct(3, 1),
        ints([1]),
        longs([1, 3]),
        longs([1]),
        1,
    ),
    (
        "offset 1 is 9; it must be from 0 to 3",
        "jagged_to_padded_dense",
        VALUES,
        [ints([0, 9])],
        [4],
    ),
    ("offset 1 is 2; .* total_L, 1", "dense_to_jagged", distinct(1, 2, 1), [ints([0, 2])], 1),
    (
        "have 2 columns, but the input has 3",
        "permute_pooled_embs",
        distinct(1, 3),
        *map(longs, ([0, 1, 3], [0, 0], [0, 1, 2], [0, 1])),
    ),
    ("feature 0 has the id 8, .* has 8 rows", LOOKUP, *TABLE, ints([8]), ints([0, 1]), SUM, None),
    ("the id -2", LOOKUP, *TABLE, ints([-2]), ints([0, 1]), NONE, None),
    (
        "offset 1 is 3; it must be from 0 to 2",
        LOOKUP,
        *TABLE,
        ints([0, 1]),
        ints([0, 3]),
        SUM,
        None,
    ),
    (r"weights_offsets\[0\] is 999", LOOKUP, *changed(TABLE, 3, longs([999])), *BAG),
    (r"weights_tys\[0\] is 9", LOOKUP, *changed(TABLE, 4, ints([9], torch.uint8)), *BAG),
    ("fp8_exponent_bits is -1", LOOKUP, *changed(TABLE, 4, ints([6], torch.uint8)), *BAG),
    (r"D_offsets\[1\] is 8", LOOKUP, *changed(TABLE, 5, ints([0, 8])), *BAG),
]
BAD_ARGUMENTS = [
    ("lengths has shape .* 2 dimensions", "permute_2D_sparse_data", ints([0]), ints([3]), VALUES),
    ("permute is float32; it must be int32 or int64", "invert_permute", distinct(2)),
    (
        "block_sizes is int64; it must be int32",
        BUCKETIZE,
        ints([3]),
        VALUES,
        False,
        True,
        longs([5]),
        2,
    ),
    ("my_size is 0", BUCKETIZE, ints([3]), VALUES, False, True, ints([5]), 0),
    ("1 or 2 dimensions", "asynchronous_complete_cumsum", ints([[[1]]])),
    ("must be non-negative", "jagged_index_select", distinct(3, 1), ints([3]), ints([0]), -1),
    ("one for each of the 1 levels", "jagged_to_padded_dense", VALUES, [ints([0, 3])], [4, 4]),
    ("total_L is -1", "dense_to_jagged", distinct(1, 2, 1), [ints([0, 2])], -1),
    (
        "bounds_check_mode is 7",
        "bounds_check_indices",
        longs([3]),
        VALUES,
        ints([0, 3]),
        7,
        longs([0]),
    ),
    ("bit_rate is 3", "FloatToFusedNBitRowwiseQuantizedSBHalf", distinct(1, 8), 3),
    ("6 columns; at 4 bits", "FloatToFusedNBitRowwiseQuantizedSBHalf", distinct(1, 6), 4),
    ("float32; it must be float16", "HalfToFused8BitRowwiseQuantized", distinct(1, 6)),
    ("rows have 7 bytes", "Fused8BitRowwiseQuantizedToFloat", distinct(1, 7, dtype=torch.uint8)),
    (
        "lxu_cache_weights is not empty",
        LOOKUP,
        *TABLE,
        *BAG,
        FP32,
        distinct(1, 4, dtype=torch.uint8),
    ),
    ("lxu_cache_locations is not empty", LOOKUP, *TABLE, *BAG, FP32, None, ints([0, 0])),
    ("INT4, which needs", LOOKUP, *TABLE, *BAG, INT4),
    ("1 indice_weights", LOOKUP, *TABLE, *BAG[:3], distinct(1)),
    ("pooling_mode is 259", LOOKUP, *TABLE, *BAG[:2], 259, None),
]


@pytest.mark.parametrize("case", BAD_DATA, ids=lambda case: case[0])
def test_bad_data_is_named(sparse, case):
    sparse.refuses(*case)
    assert sparse.invert_permute(ints([2, 0, 1])).tolist() == [1, 2, 0]


@pytest.mark.parametrize("case", BAD_ARGUMENTS, ids=lambda case: case[0])
def test_bad_arguments_are_named(case):
    message, name, *arguments = case
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        getattr(rs.sparse, name)(*arguments)


def test_any_one_input_on_another_device_is_refused():
    names = set()
    calls = [
        *(case[1:] for case in BAD_DATA),
        ("permute_2D_sparse_data", ints([0]), LENGTHS, VALUES, distinct(3)),
        (
            BUCKETIZE,
            ints([3]),
            VALUES,
            True,
            True,
            ints([5]),
            1,
            distinct(3),
            ints([1]),
            1,
            [ints([0, 9])],
            False,
            ints([1]),
            torch.tensor([True]),
        ),
        (
            "bounds_check_indices",
            longs([9]),
            VALUES,
            ints([0, 3]),
            1,
            longs([0]),
            distinct(3),
            ints([0, 1]),
        ),
        (LOOKUP, *TABLE, *BAG[:3], distinct(2)),
    ]
    with hostile_devices("all", 2):
        for name, *arguments in calls:
            tensors = []
            mapped(tensors.append, arguments)
            for place, odd in enumerate(tensors):
                if len(tensors) == 1 or odd.numel() == 0:
                    continue
                devices = iter(f"sim:{int(i == place)}" for i in range(len(tensors)))
                own = mapped(lambda x, devices=devices: put(x, next(devices)), arguments)
                with pytest.raises(
                    ValueError, match="Not all tensors were on the same device"
                ) as info:
                    getattr(rs.sparse, name)(*own)
                assert "sim:0" in str(info.value) and "sim:1" in str(info.value)
                names.add(name)
    assert len(names) == 13


def test_an_op_runs_on_its_own_devices_current_stream():
    with rs.simulate(2), rs.Stream("sim:1") as stream, rs.device("sim:0"):
        ids = rs.empty(3, "int32", "sim:1")
        stream.launch(lambda target: rs.copy(target, np.array([7, 1, 13])), writes=[ids])
        results = rs.sparse.block_bucketize_sparse_features(
            put(ints([2, 1]), "sim:1"), ids, False, False, put(ints([5]), "sim:1"), 2
        )
        assert rs.current_device("sim") == 0
        assert [x.numpy().tolist() for x in results[:2]] == [[1, 0, 1, 1], [1, 2, 6]]


def test_the_checker_sees_an_op_on_a_stream_that_has_not_waited():
    with pytest.raises(rs.RaceError, match="asynchronous_complete_cumsum"), rs.simulate(1):
        lengths = put(ints([2, 1]), "sim:0")
        with rs.Stream("sim:0"):
            rs.sparse.asynchronous_complete_cumsum(lengths)
