"""The embedding lookup on FBGEMM's benchmark shape, on one thread and on all."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import restride as rs
from restride._bench.embeddings.fbgemm import load_fbgemm
from restride._bench.measure import Row, Settings, Work, check_equal, race_on_threads, torch

TABLES, WIDTH, IDS_EACH, ALIGNMENT = 32, 128, 20, 16
CODES = {"INT4": (3, 4), "INT8": (2, 8), "FP16": (1, 16)}  # FBGEMM's code, and the bits
ZIPF_EXPONENT = 1.15
# Rows of this width fill neither whole vectors nor whole cache lines.
ODD_WIDTH = 100
IRREGULAR = ("a third pruned", "uneven bags")


@dataclass
class Bags:
    """Each table has as many bags and as many ids."""

    ids: Any
    offsets: Any

    def of_tables(self, first: int, count: int) -> "Bags":
        bags = (len(self.offsets) - 1) // TABLES
        offsets = self.offsets[first * bags : (first + count) * bags + 1]
        return Bags(self.ids[offsets[0] : offsets[-1]], offsets - offsets[0])


@dataclass
class Tables:
    """Equal tables of random rows."""

    kind: str
    rows: int
    device: str = "cpu"
    width: int = WIDTH
    alignment: int = 1

    def __post_init__(self) -> None:
        self.row_bytes = self.width * CODES[self.kind][1] // 8 + (0 if self.kind == "FP16" else 4)
        self.pitch = self.row_bytes + -self.row_bytes % self.alignment
        # As float16, whether values or scales, these bits are all ordinary numbers.
        block = torch.randint(0x2000, 0x3C00, (self.rows * self.pitch // 2,), dtype=torch.int16)
        self.memory = block.to(self.device).view(torch.uint8).repeat(TABLES)

    def bags(self, spread: str, batch: int) -> Bags:
        count = TABLES * batch * IDS_EACH
        ids, offsets = torch.randint(self.rows, (count,)), torch.arange(0, count + 1, IDS_EACH)
        if spread == "Zipf":
            shares = torch.arange(1, self.rows + 1).double().pow(-ZIPF_EXPONENT).cumsum(0)
            ranks = torch.searchsorted(shares, torch.rand(count).double() * shares[-1])
            ids = torch.randperm(self.rows)[ranks]
        elif spread == "a third pruned":
            ids[torch.rand(count) < 1 / 3] = -1
        elif spread == "uneven bags":  # log-normal: half have under 13 ids, and a few over 200
            ends = torch.randn(TABLES, batch).double().exp().cumsum(1)
            ends = ends / ends[:, -1:] + torch.arange(TABLES)[:, None]
            offsets[1:] = (ends.flatten() * batch * IDS_EACH).round()
        return Bags(ids.int().to(self.device), offsets.int().to(self.device))

    def arguments(self, bags: Bags, first: int = 0, count: int = TABLES) -> tuple[Any, ...]:
        """For a sum, as float16, over `count` of the tables."""
        bags = bags.of_tables(first, count)
        each = torch.ones(count, dtype=torch.int32, device=self.device)
        steps = partial(torch.arange, device=self.device)
        starts = steps(first, first + count) * self.rows * self.pitch
        width, kinds = self.width, ("INT2", "INT4", "INT8", "FP16", "FP32")
        return (
            *(self.memory, self.memory[:0], 3 * each, starts),
            *((CODES[self.kind][0] * each).byte(), width * steps(count + 1).int(), count * width),
            *(width * (self.kind == kind) for kind in kinds),
            *(bags.ids, bags.offsets, 0, None, 1, None, None, self.alignment),
        )

    def moved_bytes(self, bags: Bags) -> int:
        rows = int((bags.ids >= 0).sum())
        return rows * self.row_bytes + 4 * len(bags.ids) + len(bags.offsets) * self.width * 2


def cases(settings: Settings) -> Iterator[tuple[Tables, str]]:
    """Tables and the spread of their ids."""
    sizes = [100] if settings.quick else [1000, 100_000, 1_000_000]
    for kind, rows in itertools.product(CODES, sizes):
        tables = Tables(kind, rows // 2 if kind == "FP16" and rows == 1_000_000 else rows)
        yield from ((tables, spread) for spread in ("uniform", "Zipf"))
        if rows == sizes[len(sizes) // 2]:
            yield from ((tables, spread) for spread in IRREGULAR)
            yield Tables(kind, rows, width=ODD_WIDTH), "unaligned rows"


def run(settings: Settings) -> Iterator[Row]:
    ours = rs.sparse.int_nbit_split_embedding_codegen_lookup_function
    theirs = load_fbgemm().int_nbit_split_embedding_codegen_lookup_function
    threads = min(rs.get_num_threads(), TABLES)
    bounds = [TABLES * i // threads for i in range(threads + 1)]
    pool = ThreadPoolExecutor(threads)

    def shared_out(shares: list[tuple[Any, ...]]) -> list[Any]:
        """FBGEMM's lookup uses one thread, so a user would give each some of the tables."""
        return list(pool.map(lambda share: theirs(*share), shares))

    for tables, spread in cases(settings):
        case = f"{tables.kind}, {tables.rows} rows, {spread}"
        bags = tables.bags(spread, 8 if settings.quick else 512)
        whole = tables.arguments(bags)
        shares = [tables.arguments(bags, a, b - a) for a, b in itertools.pairwise(bounds)]
        check_equal(case, ours(*whole), theirs(*whole))
        check_equal(case, ours(*whole), torch.cat(shared_out(shares), 1))
        ways: dict[str, Work] = {
            "itself": partial(theirs, *whole),
            "a pool": partial(shared_out, shares),
        }
        rounds = 3 if settings.quick else 11
        yield from race_on_threads(case, partial(ours, *whole), "FBGEMM", ways, rounds)
        del tables, whole, shares, ways
