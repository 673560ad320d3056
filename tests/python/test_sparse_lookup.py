"""Quantization and the lookup against FBGEMM."""

import itertools

import numpy as np
import pytest
import torch

from sparse_support import (
    BF16,
    FP8,
    FP16,
    FP32,
    INDEX_TYPES,
    INT2,
    INT4,
    INT8,
    LOOKUP,
    MEAN,
    NONE,
    SUM,
    assert_same,
    complete_sums,
    distinct,
    ints,
    longs,
    lookup_arguments,
    random_rows,
)

FLOATS = {"Float": torch.float32, "Half": torch.float16}
FLOAT8 = {"fp8_exponent_bits": 4, "fp8_exponent_bias": 7}


@pytest.fixture
def random():
    return np.random.default_rng(11)


def awkward_rows(random, rows, width, dtype):
    x = torch.as_tensor(
        random.normal(size=(rows, width)) * 10.0 ** random.integers(-7, 4, (rows, 1))
    )
    x[1::11] = 3.25
    x[2::11] = x[2::11].relu()
    x[3::11] = torch.as_tensor(random.integers(0, 511, x[3::11].shape) / 2)
    return x.to(dtype)


@pytest.mark.parametrize("kind", FLOATS)
def test_eight_bit_rows(sparse, random, kind):
    for rows, width in ((1, 1), (12, 7), (12, 16), (23, 37), (600, 130), (3, 1031), (0, 4)):
        x = awkward_rows(random, rows, width, FLOATS[kind])
        sparse.check("FloatOrHalfToFused8BitRowwiseQuantized", x)
        codes = sparse.check(f"{kind}ToFused8BitRowwiseQuantized", x)
        sparse.check(f"Fused8BitRowwiseQuantizedTo{kind}", codes)
        sparse.check("Fused8BitRowwiseQuantizedToFloatOrHalf", codes, FP16)
        values = sparse.check("Fused8BitRowwiseQuantizedToFloatOrHalf", codes)
        # FBGEMM rounds bfloat16's ties away from zero.
        assert_same(sparse.Fused8BitRowwiseQuantizedToFloatOrHalf(codes, BF16), values.bfloat16())
    sparse.check(
        f"{kind}ToFused8BitRowwiseQuantized",
        awkward_rows(random, 6, 20, FLOATS[kind]).view(2, 3, 20),
    )


@pytest.mark.parametrize("kind", FLOATS)
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_rows_of_fewer_bits(sparse, random, kind, bits):
    for rows, width in ((1, 8), (12, 16), (23, 40), (600, 136), (3, 1032)):
        x = awkward_rows(random, rows, width, FLOATS[kind])
        sparse.check("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf", x, bits)
        codes = sparse.check(f"{kind}ToFusedNBitRowwiseQuantizedSBHalf", x, bits)
        sparse.check(f"FusedNBitRowwiseQuantizedSBHalfTo{kind}", codes, bits)
        for code in (FP32, FP16):
            values = sparse.check("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf", codes, bits, code)
            header_first = codes.roll(4, 1)
            assert_same(
                sparse.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(
                    header_first, bits, code, False
                ),
                values,
            )
            if bits == 8:
                assert_same(
                    sparse.Fused8BitRowwiseQuantizedToFloatOrHalf(header_first, code, False, False),
                    values,
                )


def test_bfloat16_is_quantized_as_its_float32_values(sparse, random):
    x = awkward_rows(random, 23, 40, torch.bfloat16)
    assert_same(
        sparse.FloatOrHalfToFused8BitRowwiseQuantized(x),
        sparse.reference("FloatToFused8BitRowwiseQuantized")(x.float()),
    )


def random_batch(random, features, batch, longest, rows, dtype, least_id=0):
    offsets = complete_sums(random.integers(0, longest + 1, features * batch), dtype)
    return ints(random.integers(least_id, rows, int(offsets[-1])), dtype), offsets


@pytest.mark.parametrize("code", [FP32, FP16, INT8, INT4, INT2, FP8])
@pytest.mark.parametrize("pooling", [SUM, MEAN, NONE])
def test_lookup(sparse, random, code, pooling):
    for width, output in itertools.product((4, 24, 64, 100, 128, 272), (FP32, FP16)):
        dtype, alignment = INDEX_TYPES[random.integers(2)], int(random.choice([1, 16]))
        tables = [random_rows(random, code, 37, width, alignment) for _ in range(2)]
        # FBGEMM's FP8 kernel stops at a pruned id, and without pooling it has none.
        least = -1 if code != FP8 and pooling != NONE else 0
        ids, offsets = random_batch(random, 3, 19, 12, 37, dtype, least)
        weights = (
            torch.as_tensor(random.normal(size=len(ids))).float() if random.integers(2) else None
        )
        sparse.check(
            LOOKUP,
            *lookup_arguments(tables, [code] * 2, [width] * 2, [1, 0, 1]),
            ids,
            offsets,
            pooling,
            weights,
            output,
            row_alignment=alignment,
            max_float8_D=width * (code == FP8),
            **FLOAT8,
        )


@pytest.mark.parametrize("pooling", [SUM, MEAN])
def test_mixed_tables_in_a_large_batch(sparse, random, pooling):
    codes, widths = [INT4, FP16, INT2, FP32, INT8, FP8], [128, 20, 48, 8, 132, 16]
    tables = [random_rows(random, c, 500, w) for c, w in zip(codes, widths, strict=True)]
    batch = random_batch(random, 6, 300, 40, 500, torch.int64)
    sparse.check(
        LOOKUP,
        *lookup_arguments(tables, codes, widths),
        *batch,
        pooling,
        None,
        FP32,
        row_alignment=1,
        max_float8_D=16,
        **FLOAT8,
    )


@pytest.mark.parametrize("bits,bias", [(2, 1), (5, 15), (3, 11)])
def test_other_float8_formats(sparse, bits, bias):
    arguments = lookup_arguments([distinct(8, 32, dtype=torch.uint8)], [FP8], [32])
    sparse.check(
        LOOKUP,
        *arguments,
        longs(range(8)),
        longs(range(9)),
        SUM,
        None,
        FP32,
        row_alignment=1,
        max_float8_D=32,
        fp8_exponent_bits=bits,
        fp8_exponent_bias=bias,
    )


def test_tables_may_be_in_either_buffer_and_of_bfloat16(sparse, random):
    table = random_rows(random, BF16, 9, 40)
    own = list(lookup_arguments([table], [BF16], [40]))
    own[0], own[1], own[2] = own[1], own[0], ints([1])
    ids = longs([8, 0, -1, 3])
    result = sparse.run(LOOKUP, *own, ids, longs([0, 1, 4]), MEAN, None, BF16)
    values = table.view(torch.bfloat16).float()
    assert_same(
        result, torch.stack([values[8], (values[0] + values[3]) * np.float32(1 / 3)]).bfloat16()
    )


def test_a_pruned_id_gives_zeros_without_pooling(sparse):
    arguments = lookup_arguments([(distinct(2, 4) + 1).view(torch.uint8)], [FP32], [4])
    result = sparse.run(LOOKUP, *arguments, longs([1, -1]), longs([0, 2]), NONE, None, FP32)
    assert result.tolist() == [[5, 6, 7, 8], [0, 0, 0, 0]]


@pytest.mark.parametrize("pooling", [SUM, NONE])
@pytest.mark.parametrize("place", [1, 4])
@pytest.mark.parametrize("bad", [8, 2**32 + 1, -(2**32)])
def test_a_bad_id_is_named_in_a_whole_round_and_after_it(sparse, random, pooling, place, bad):
    """Feature 0 reads the first table, and only the last of 70 features tells where that ends."""
    tables = [random_rows(random, INT8, 8, 16, 16) for _ in range(3)]
    arguments = lookup_arguments(tables, [INT8] * 3, [16] * 3, [0, *[2] * 68, 1])
    ids = longs([0, 1, 2, 3, 7])
    ids[place] = bad
    batch = (ids, longs([0, *[5] * 70]), pooling, None, FP32)
    sparse.refuses(f"id {bad}", LOOKUP, *arguments, *batch, row_alignment=16)


def test_quantized_outputs(sparse, random):
    tables = [random_rows(random, INT8, 37, 24, 16) for _ in range(2)]
    arguments = (
        *lookup_arguments(tables, [INT8] * 2, [24] * 2),
        *random_batch(random, 2, 9, 5, 37, torch.int32),
    )
    quantize = sparse.reference("FloatToFused8BitRowwiseQuantized")
    for pooling in (SUM, NONE):
        floats = sparse.reference(LOOKUP)(*arguments, pooling, None, FP32, row_alignment=16)
        expected = torch.cat([quantize(part.contiguous()) for part in floats.split(24, 1)], 1)
        if pooling == NONE and sparse.device.startswith(("cpu", "sim")):
            expected = sparse.reference(LOOKUP)(*arguments, NONE, None, INT8, row_alignment=16)
        assert_same(sparse.run(LOOKUP, *arguments, pooling, None, INT8, row_alignment=16), expected)
    table = random_rows(random, INT4, 37, 24)
    ids = longs([5, 36, 0, 5])
    rows = sparse.run(
        LOOKUP, *lookup_arguments([table], [INT4], [24]), ids, longs([0, 4]), NONE, None, INT4
    )
    assert_same(rows, table[ids])
