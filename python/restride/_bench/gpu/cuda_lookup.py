"""The lookup on a GPU, beside a kernel that only reads the same rows."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import restride as rs
from restride._bench.embeddings.lookup import ALIGNMENT, CODES, IRREGULAR, ODD_WIDTH, TABLES, Tables
from restride._bench.gpu.cuda_measure import DEVICE, check_equal, device_seconds
from restride._bench.measure import Row, Settings, Work, race, torch

# Neighbouring threads read a row's 16-byte words, of ROWS rows each. The store never happens, but
# the compiler cannot know that.
READER = """
extern "C" __global__ void read_rows(const uint4* tables, const int* ids, unsigned* never) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned first = thread / WORDS * ROWS;
  if (first >= COUNT) return;
  const uint4* table = tables + first / (COUNT / TABLES) * TABLE_WORDS + thread % WORDS;
  uint4 words[ROWS];
  for (int i = 0; i < ROWS; ++i) words[i] = table[(long long)ids[first + i] * WORDS];
  unsigned bits = 0;
  for (int i = 0; i < ROWS; ++i) bits |= words[i].x | words[i].y | words[i].z | words[i].w;
  if (bits == ~0U) *never = bits;
}"""
BLOCK_THREADS = 256
ROWS_IN_FLIGHT = (2, 4, 10)


def _reader(tables: Tables, ids: Any, rows_each: int) -> Work:
    import cupy

    ids = ids.view(TABLES, -1)
    is_kept = ids >= 0
    each = int(is_kept.sum(1).min()) // rows_each * rows_each
    ids = torch.cat([own[kept][:each] for own, kept in zip(ids, is_kept, strict=True)])
    words = tables.pitch // 16
    sizes = {"WORDS": words, "ROWS": rows_each, "COUNT": len(ids), "TABLES": TABLES}
    options = [f"-D{name}={size}" for name, size in sizes.items()]
    kernel = cupy.RawKernel(
        READER, "read_rows", (*options, f"-DTABLE_WORDS={tables.rows * words}LL")
    )
    blocks = len(ids) // rows_each * words // BLOCK_THREADS + 1
    arrays = tuple(cupy.from_dlpack(x) for x in (tables.memory, ids, ids[:1].clone()))
    return partial(kernel, (blocks,), (BLOCK_THREADS,), arrays)


def _measure(tables: Tables, read: Tables, spread: str, batch: int, rounds: int) -> Row:
    """`read` has the same rows, aligned."""
    function = rs.sparse.int_nbit_split_embedding_codegen_lookup_function
    case = f"{tables.kind}, {tables.rows} rows, batch {batch}, {spread}"
    bags = tables.bags(spread, batch)
    arguments = tables.arguments(bags)
    # All tables are equal, so the CPU needs only one.
    on_host = [x.cpu() if torch.is_tensor(x) else x for x in arguments[1:]]
    on_host[2].zero_()
    one_table = tables.memory[: tables.rows * tables.pitch].cpu()
    check_equal(case, function(*arguments).cpu(), function(one_table, *on_host))
    contenders: dict[str, Work] = {"restride": partial(function, *arguments)}
    contenders |= {f"reading by {each}": _reader(read, bags.ids, each) for each in ROWS_IN_FLIGHT}
    return Row(case, race(contenders, rounds, device_seconds), "reading", tables.moved_bytes(bags))


def lookup(settings: Settings) -> Iterator[Row]:
    shapes = [(100, 8)] if settings.quick else [(1000, 2048), (100_000, 512), (1_000_000, 2048)]
    rounds = 3 if settings.quick else 11
    for kind, (rows, batch) in itertools.product(CODES, shapes):
        tables = Tables(kind, rows, DEVICE, alignment=ALIGNMENT)
        for spread in ("uniform", "Zipf"):
            yield _measure(tables, tables, spread, batch, rounds)
        if (rows, batch) == shapes[len(shapes) // 2]:
            yield from (_measure(tables, tables, spread, batch, rounds) for spread in IRREGULAR)
            packed, read = (Tables(kind, rows, DEVICE, ODD_WIDTH, to) for to in (1, ALIGNMENT))
            yield _measure(packed, read, "unaligned rows", batch, rounds)
