"""The other sparse ops on FBGEMM's benchmark shapes, beside it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import restride as rs
from restride._bench.embeddings.fbgemm import load_fbgemm
from restride._bench.measure import Row, Settings, check_equal, race_on_threads, torch

Case = tuple[str, str, tuple[Any, ...]]  # a description, the op, and its arguments
Size = Callable[[int], int]


def _lengths(longest: int, *shape: int) -> Any:
    return torch.randint(longest + 1, shape)


def _sums(lengths: Any) -> Any:
    return rs.sparse.asynchronous_complete_cumsum(lengths)


def _bucketize_cases(size: Size) -> Iterator[Case]:
    rows, buckets = 2_560_000, 16
    lengths = torch.full((size(2048),), 300_000 // 2048)
    ids, sizes = torch.randint(rows, (int(lengths.sum()),)), torch.tensor([rows // buckets])
    name = "block_bucketize_sparse_features"
    yield "bucketize", name, (lengths, ids, False, False, sizes, buckets)
    full = (lengths, ids, True, True, sizes, buckets, torch.rand(len(ids)))
    yield "bucketize, all outputs", name, full
    bounds = [torch.arange(buckets + 1) ** 2 * (rows // buckets**2)]
    yield "bucketize, uneven", name, (*full, None, -1, bounds)
    out = rs.sparse.block_bucketize_sparse_features_inference(*full, None, -1, None, True)
    yield "populate permute", "populate_bucketized_permute", (lengths, out[0], out[5])


def _permute_cases(size: Size) -> Iterator[Case]:
    for ndim, lengths in ((2, _lengths(size(2000), 40, 128)), (1, _lengths(size(10_000), 100))):
        values = torch.randint(10**6, (int(lengths.sum()),), dtype=torch.int32)
        order = torch.randperm(len(lengths)).int()
        yield (
            f"permute {ndim}D",
            f"permute_{ndim}D_sparse_data",
            (order, lengths, values, torch.rand(len(values))),
        )
    offsets = [_sums(own).int() for own in (lengths, lengths[order])]
    yield "expand into jagged", "expand_into_jagged_permute", (order, *offsets, len(values))
    yield "offsets_range", "offsets_range", (offsets[0][:-1], len(values))
    yield "invert", "invert_permute", (torch.randperm(size(1 << 20)).int(),)
    widths, order = 4 * torch.randint(8, 64, (100,)), torch.randperm(100)
    lists = (_sums(widths), order, _sums(widths[order]), order.argsort())
    yield (
        "permute pooled",
        "permute_pooled_embs",
        (torch.rand(size(1024), int(widths.sum())).half(), *lists),
    )
    matrix = _lengths(100, size(2048), 1024).int()
    yield "cumsum 2D", "asynchronous_complete_cumsum", (matrix,)
    yield "cumsum 1D", "asynchronous_complete_cumsum", (matrix.flatten(),)


def _jagged_cases(size: Size) -> Iterator[Case]:
    lengths = _lengths(size(500), size(4096))
    values = torch.rand(1, 256).half() + torch.rand(int(lengths.sum()), 1).half()
    yield (
        "jagged select",
        "jagged_index_select",
        (values, lengths, torch.randint(len(lengths), lengths.shape)),
    )
    offsets = _sums(_lengths(128, size(128)))
    values = torch.rand(int(offsets[-1]), 128)
    yield "to padded", "jagged_to_padded_dense", (values, [offsets], [128])
    yield "to jagged", "dense_to_jagged", (torch.rand(size(128), 128, 128), [offsets], len(values))
    ids = torch.randint(100_000, (32 * size(512) * 20,), dtype=torch.int32)
    bags = torch.arange(0, len(ids) + 1, 20, dtype=torch.int32)
    yield (
        "bounds check",
        "bounds_check_indices",
        (torch.full((32,), 100_000), ids, bags, 1, torch.zeros(1).long()),
    )


def _quantize_cases(size: Size) -> Iterator[Case]:
    for side in (16, 128, size(512)):
        x, shape = torch.rand(side, side), f"{side} x {side}"
        for bits, forward, backward, rate in (
            (8, "FloatToFused8BitRowwiseQuantized", "Fused8BitRowwiseQuantizedToFloat", ()),
            (
                4,
                "FloatToFusedNBitRowwiseQuantizedSBHalf",
                "FusedNBitRowwiseQuantizedSBHalfToFloat",
                (4,),
            ),
        ):
            yield f"quantize to {bits} bits, {shape}", forward, (x, *rate)
            yield (
                f"dequantize {bits} bits, {shape}",
                backward,
                (getattr(rs.sparse, forward)(x, *rate), *rate),
            )


def cases(settings: Settings) -> Iterator[Case]:
    torch.manual_seed(0)
    for group in (_bucketize_cases, _permute_cases, _jagged_cases, _quantize_cases):
        yield from group(lambda size: size // 16 if settings.quick else size)


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [x for item in value for x in tensors_in(item)]
    return [value] if torch.is_tensor(value) else []


def run(settings: Settings) -> Iterator[Row]:
    fbgemm = load_fbgemm()
    for case, name, arguments in cases(settings):
        ours = partial(getattr(rs.sparse, name), *arguments)
        theirs = partial(getattr(fbgemm, name), *arguments)
        for own, other in zip(tensors_in(ours()), tensors_in(theirs()), strict=True):
            check_equal(case, own, other)
        rounds = 3 if settings.quick else 21
        yield from race_on_threads(case, ours, "FBGEMM", {"itself": theirs}, rounds)
