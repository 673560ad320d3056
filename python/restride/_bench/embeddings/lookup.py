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


@dataclass
class Tables:
    """Equal tables of random rows."""

    kind: str
    rows: int
    device: str = "cpu"

    def __post_init__(self) -> None:
        self.row_bytes = WIDTH * CODES[self.kind][1] // 8 + (0 if self.kind == "FP16" else 4)
        self.alignment = 1 if self.device == "cpu" else ALIGNMENT
        self.pitch = self.row_bytes + -self.row_bytes % self.alignment
        # As float16, whether values or scales, these bits are all ordinary numbers.
        block = torch.randint(0x2000, 0x3C00, (self.rows * self.pitch // 2,), dtype=torch.int16)
        self.memory = block.to(self.device).view(torch.uint8).repeat(TABLES)

    def ids(self, spread: str, batch: int) -> Any:
        count = TABLES * batch * IDS_EACH
        if spread == "uniform":
            return torch.randint(self.rows, (count,), dtype=torch.int32).to(self.device)
        shares = torch.arange(1, self.rows + 1, dtype=torch.float64).pow(-ZIPF_EXPONENT).cumsum(0)
        ranks = torch.searchsorted(shares, torch.rand(count, dtype=torch.float64) * shares[-1])
        return torch.randperm(self.rows)[ranks].int().to(self.device)

    def arguments(self, ids: Any, first: int = 0, count: int = TABLES) -> tuple[Any, ...]:
        """For a sum, as float16, over `count` of the tables."""
        ids = ids.view(TABLES, -1)[first : first + count].flatten()
        each = torch.ones(count, dtype=torch.int32, device=self.device)
        steps = partial(torch.arange, device=self.device)
        offsets = steps(first, first + count) * self.rows * self.pitch
        return (
            *(self.memory, self.memory[:0], 3 * each, offsets),
            *((CODES[self.kind][0] * each).byte(), WIDTH * steps(count + 1).int(), count * WIDTH),
            *(WIDTH * (self.kind == kind) for kind in ("INT2", "INT4", "INT8", "FP16", "FP32")),
            *(ids, steps(0, len(ids) + 1, IDS_EACH).int(), 0, None, 1, None, None, self.alignment),
        )

    def moved_bytes(self, ids: Any) -> int:
        return len(ids) * (self.row_bytes + 4) + len(ids) // IDS_EACH * WIDTH * 2


def run(settings: Settings) -> Iterator[Row]:
    ours = rs.sparse.int_nbit_split_embedding_codegen_lookup_function
    theirs = load_fbgemm().int_nbit_split_embedding_codegen_lookup_function
    threads = min(rs.get_num_threads(), TABLES)
    bounds = [TABLES * i // threads for i in range(threads + 1)]
    pool = ThreadPoolExecutor(threads)

    def shared_out(shares: list[tuple[Any, ...]]) -> list[Any]:
        """FBGEMM's lookup uses one thread, so a user would give each some of the tables."""
        return list(pool.map(lambda share: theirs(*share), shares))

    sizes = [100] if settings.quick else [1000, 100_000, 1_000_000]
    for kind, rows in itertools.product(CODES, sizes):
        tables = Tables(kind, rows // 2 if kind == "FP16" and rows == 1_000_000 else rows)
        for spread in ("uniform", "Zipf"):
            case = f"{kind}, {tables.rows} rows, {spread}"
            ids = tables.ids(spread, 8 if settings.quick else 512)
            whole = tables.arguments(ids)
            shares = [tables.arguments(ids, a, b - a) for a, b in itertools.pairwise(bounds)]
            check_equal(case, ours(*whole), theirs(*whole))
            check_equal(case, ours(*whole), torch.cat(shared_out(shares), 1))
            ways: dict[str, Work] = {
                "itself": partial(theirs, *whole),
                "a pool": partial(shared_out, shares),
            }
            rounds = 3 if settings.quick else 11
            yield from race_on_threads(case, partial(ours, *whole), "FBGEMM", ways, rounds)
        del tables, whole, shares, ways
