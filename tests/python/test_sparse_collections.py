"""Sharded tables against the lookup of whole ones."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import restride as rs
from helpers import ROOT, assert_same_bits, run_python
from on_devices import hostile_devices, put, spoil
from restride.sparse import EmbeddingBagCollection, EmbeddingCollection, Table
from sparse_support import (
    FP8,
    FP16,
    FP32,
    INT2,
    INT4,
    INT8,
    LOOKUP,
    MEAN,
    NONE,
    SUM,
    SparseOn,
    complete_sums,
    distinct,
    ints,
    longs,
    lookup_arguments,
    random_rows,
)

SHARDINGS = ["table_wise", "row_wise", "column_wise", "auto"]
CPU = SparseOn("cpu")


def fetched(x):
    return torch.from_dlpack(rs.asarray(x).to("cpu"))


class Model:
    """Five tables and six features, and what they give when whole."""

    def __init__(self, seed, pools):
        self.random = random = np.random.default_rng(seed)
        self.pools = pools
        self.codes = random.permutation([FP32, FP16, INT8, INT4, INT2, FP8])[:5].tolist()
        self.widths = (4 * random.integers(1, 20, 5 if pools else 1)).tolist() * (1 if pools else 5)
        self.rows = random.choice([1, 5, 64, 101], 5).tolist()
        self.data = [
            random_rows(random, *own)
            for own in zip(self.codes, self.rows, self.widths, strict=True)
        ]
        self.modes = random.choice([SUM, MEAN], 5).tolist()
        self.owners = [0, 1, 1, 2, 3, 4]

    def tables(self, shardings):
        return [
            Table(
                f"t{t}",
                self.data[t],
                dtype=self.codes[t],
                features=["a", "b"] if t == 1 else None,
                pooling=self.modes[t],
                sharding=sharding,
            )
            for t, sharding in enumerate(shardings)
        ]

    def batch(self, size):
        lengths = self.random.integers(0, 7, (6, size))
        ids = [
            self.random.integers(-1, self.rows[t], own.sum())
            for t, own in zip(self.owners, lengths, strict=True)
        ]
        return longs(np.concatenate(ids)), ints(lengths)

    def expected(self, ids, lengths, weights=None):
        counts, parts = lengths.sum(1).tolist(), []
        for f, t in enumerate(self.owners):
            parts.append(
                CPU.run(
                    LOOKUP,
                    *lookup_arguments([self.data[t]], [self.codes[t]], [self.widths[t]]),
                    ids.split(counts)[f],
                    complete_sums(lengths[f]),
                    self.modes[t] if self.pools else NONE,
                    None if weights is None else weights.split(counts)[f],
                    FP32,
                    max_float8_D=self.widths[t],
                    fp8_exponent_bits=4,
                    fp8_exponent_bias=7,
                )
            )
        return torch.cat(parts, int(self.pools))


def check(model, devices, shardings, places, dtype=torch.float32):
    kind = EmbeddingBagCollection if model.pools else EmbeddingCollection
    collection = kind(model.tables(shardings), rs.Mesh(devices), dtype)
    for size, (source, target) in zip((9, 1, 0), places, strict=False):
        batch = list(model.batch(size))
        if model.pools and model.random.integers(2):
            batch.append(torch.as_tensor(model.random.normal(size=len(batch[0]))).float())
        inputs = [put(x, source) for x in batch]
        result = collection(*inputs, device=target)
        spoil(inputs)
        assert result.device == (target or source)
        expected = model.expected(*batch).to(dtype)
        if model.pools and len(devices) > 1 and {"row_wise", "auto"} & set(shardings):
            error = 4 * torch.finfo(dtype).eps
            torch.testing.assert_close(fetched(result), expected, rtol=error, atol=1e-3)
        else:
            assert_same_bits(fetched(result), expected)


@pytest.mark.parametrize("pools", [False, True], ids=["sequence", "pooled"])
def test_any_sharding_gives_the_unsharded_result_on_any_device(devices, pools):
    for count in range(1, 9):
        model = Model(count, pools)
        pick = model.random.choice
        for shardings in [*([own] * 5 for own in SHARDINGS), pick(SHARDINGS, 5).tolist()]:
            places = [
                (str(pick(devices)), str(pick(devices))),
                ("cpu", devices[-1]),
                (devices[0], None),
            ]
            places[1] = places[1][:: pick([1, -1])]
            check(model, devices[:count], shardings, places, pick([torch.float32, torch.float16]))


@pytest.mark.parametrize("pools", [False, True], ids=["sequence", "pooled"])
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_ranks_may_share_the_cpu(pools, sharding):
    check(Model(0, pools), ["cpu"] * 3, [sharding] * 5, [("cpu", None)] * 3)


def test_a_row_wise_mean_is_over_the_whole_bag(devices):
    rows = torch.tensor([[1.0], [2], [3], [10]])
    mean, total = (Table(name, rows, pooling=name, sharding="row_wise") for name in ("mean", "sum"))
    mesh = rs.Mesh(devices[:2])
    result = EmbeddingBagCollection([mean], mesh)(ints([0, 1, 3]), ints([3]))
    assert result.item() == pytest.approx(13 / 3, 1e-6)
    lengths = put(ints([0, 2, 0, 2]), devices[1])
    result = EmbeddingBagCollection([mean, total], mesh)(
        put(ints([0, 3, 1, 2]), devices[1]), lengths
    )
    assert result.numpy().tolist() == [[0, 0], [5.5, 5]]
    assert lengths.numpy().tolist() == [0, 2, 0, 2]


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_three_tables_on_any_number_of_devices(devices, count):
    tables = [
        Table(str(t), (10 * t + distinct(3, 1)).expand(3, 4), sharding="table_wise")
        for t in range(3)
    ]
    result = EmbeddingBagCollection(tables, rs.Mesh(devices[:count]))(
        ints([1, 2, 0]), ints([1, 1, 1])
    )
    assert result.tolist() == [[1] * 4 + [12] * 4 + [20] * 4]


@pytest.mark.parametrize("dtype", ["int8", "int4", "int2", "float16", "bfloat16", "float8", None])
def test_tables_are_quantized_from_arrays_and_from_files(tmp_path, dtype):
    weights = torch.randn(50, 32, generator=torch.Generator().manual_seed(0))
    save_file({"t": weights, "other": weights.half()}, tmp_path / "model.safetensors")
    if str(dtype).startswith("int"):
        bits = int(dtype[3])
        codes = CPU.reference("FloatToFusedNBitRowwiseQuantizedSBHalf")(weights, bits)
        expected = CPU.reference("FusedNBitRowwiseQuantizedSBHalfToFloat")(codes, bits)
    else:
        expected = (
            weights.to(
                getattr(torch, {"float8": "float8_e4m3fn", None: "float32"}.get(dtype, dtype))
            ).float()
            + 0
        )
    for source in (
        weights,
        weights.T.contiguous().T.numpy(),
        tmp_path,
        (str(tmp_path / "model.safetensors"), "t"),
    ):
        for sharding in SHARDINGS:
            collection = EmbeddingCollection(
                [Table("t", source, dtype=dtype, sharding=sharding)], rs.Mesh(["cpu"] * 3)
            )
            assert_same_bits(collection(longs(range(50)), ints([50])), expected)


def test_a_table_larger_than_a_slab(tmp_path):
    weights = distinct(70_000, 64)
    save_file({"t": weights}, tmp_path / "model.safetensors")
    for source in (weights, tmp_path):
        collection = EmbeddingCollection(
            [Table("t", source, sharding="row_wise")], rs.Mesh(["cpu"] * 3)
        )
        assert_same_bits(collection(longs(range(70_000)), ints([70_000])), weights)


def placed(tables, count):
    shards = EmbeddingBagCollection(tables, rs.Mesh(["cpu"] * count)).shards
    return [(s.table, s.rank, s.rows, s.columns) for s in shards]


def test_the_default_placement_balances_memory_and_load():
    def table(name, rows, columns=8, **options):
        return Table(name, torch.zeros(rows, columns), **options)

    assert placed([table("a", 30), table("b", 10), table("c", 20), table("d", 20)], 2) == [
        ("a", 0, 30, 8),
        ("b", 0, 10, 8),
        ("c", 1, 20, 8),
        ("d", 1, 20, 8),
    ]
    assert placed([table("large", 90), table("b", 5), table("c", 5)], 2)[:2] == [
        ("large", 0, 45, 8),
        ("large", 1, 45, 8),
    ]
    assert placed([table("busy", 4, load=50), table("b", 4), table("c", 4)], 2)[:2] == [
        ("busy", 0, 2, 8),
        ("busy", 1, 2, 8),
    ]
    assert placed([table("wide", 9, 128)], 2) == [("wide", 0, 9, 64), ("wide", 1, 9, 64)]
    assert placed(
        [table("a", 9, ranks=[2]), table("b", 9, 16, sharding="column_wise", ranks=[3, 1])], 4
    ) == [("a", 2, 9, 8), ("b", 3, 9, 8), ("b", 1, 9, 8)]


@pytest.mark.parametrize("wiring,is_direct", [("all", True), ("none", False)])
def test_lookups_write_into_the_result_where_they_reach_it(wiring, is_direct):
    with hostile_devices(wiring, 2) as devices:
        collection = EmbeddingBagCollection(
            [Table("t", distinct(4, 256), ranks=[1])], rs.Mesh(devices)
        )
        before = rs.memory_allocated("sim:1")
        rs.reset_peak_memory_stats("sim:1")
        result = collection(ints([3] * 1000), ints([1] * 1000), device="sim:0")
        assert (rs.max_memory_allocated("sim:1") - before < result.numel()) == is_direct
        assert_same_bits(fetched(result), distinct(4, 256)[[3] * 1000])


ROWS = distinct(4, 8)
BAD_TABLES = [
    ("list of tables is empty", list),
    ("'t' is there twice", lambda: [Table("t", ROWS)] * 2),
    ("the feature 't'", lambda: [Table("t", ROWS), Table("u", ROWS, features=["t"])]),
    ("must have 2 dimensions", lambda: [Table("t", ROWS[0])]),
    ("is int32; it must be floats", lambda: [Table("t", ROWS.int())]),
    ("whole bytes", lambda: [Table("t", ROWS[:, :3], dtype="int4")]),
    ("dtype 'int3' is not", lambda: [Table("t", ROWS, dtype="int3")]),
    ("sharding 'rows' is not", lambda: [Table("t", ROWS, sharding="rows")]),
    ("sum or by mean", lambda: [Table("t", ROWS, pooling="none")]),
    ("the rank 2", lambda: [Table("t", ROWS, ranks=[2])]),
    ("the load nan", lambda: [Table("t", ROWS, load=float("nan"))]),
    ("without pooling all need as many", lambda: [Table("t", ROWS), Table("u", ROWS.T)]),
]


@pytest.mark.parametrize("message,tables", BAD_TABLES, ids=[case[0] for case in BAD_TABLES])
def test_bad_tables_are_refused(message, tables):
    with pytest.raises(ValueError, match=message):
        EmbeddingCollection(tables(), rs.Mesh(["cpu"] * 2))


@pytest.mark.parametrize("sharding", SHARDINGS[:3])
@pytest.mark.parametrize("kind", [EmbeddingCollection, EmbeddingBagCollection])
def test_bad_batches_are_refused(kind, sharding):
    collection = kind(
        [Table("t", ROWS, features=["a", "b"], sharding=sharding)], rs.Mesh(["cpu"] * 3)
    )
    for message, ids, lengths in (
        ("feature 1 has the id 4, .* 4 rows", [0, 4], [1, 1]),
        ("feature 0 has the id -2", [-2, 0], [1, 1]),
        ("the lengths add up to 1, but there are 2", [0, 1], [1, 0]),
        ("each of the 2 features", [0], [1, 0, 0]),
    ):
        with pytest.raises(ValueError, match=f"{kind.__name__}: .*{message}"):
            collection(ints(ids), ints(lengths))
    assert (collection.features, collection.dims) == (["a", "b"], [8, 8])


def test_the_example_runs_on_a_small_model(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["the"], show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    weights = torch.randn(256, 64, generator=torch.Generator().manual_seed(0))
    save_file({"wte.weight": weights}, tmp_path / "model.safetensors")
    printed = run_python((ROOT / "examples/gpt2_embeddings.py").read_text(), tmp_path)
    assert "'tokens'[192:256, 0:64] on rank 3" in printed
    assert "within 9% of the float32" in printed and printed.count("is most like") == 3
