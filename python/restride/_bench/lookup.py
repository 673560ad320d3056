"""The embedding lookup on FBGEMM's benchmark shape, on one thread and on all."""

import importlib.util
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import restride as rs
from restride._bench.fbgemm import load_fbgemm
from restride._bench.measure import Row, Settings, Work, check_equal, race, torch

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

    def arguments(self, ids: Any) -> tuple[Any, ...]:
        """For a sum, as float16."""
        each = torch.ones(TABLES, dtype=torch.int32, device=self.device)
        steps = partial(torch.arange, device=self.device)
        return (
            *(self.memory, self.memory[:0], 3 * each, steps(TABLES) * self.rows * self.pitch),
            *((CODES[self.kind][0] * each).byte(), WIDTH * steps(TABLES + 1).int(), TABLES * WIDTH),
            *(WIDTH * (self.kind == kind) for kind in ("INT2", "INT4", "INT8", "FP16", "FP32")),
            *(ids, steps(0, len(ids) + 1, IDS_EACH).int(), 0, None, 1, None, None, self.alignment),
        )

    def moved_bytes(self, ids: Any) -> int:
        return len(ids) * (self.row_bytes + 4) + len(ids) // IDS_EACH * WIDTH * 2


def on_threads(count: int, work: Work) -> object:
    before = rs.get_num_threads()
    rs.set_num_threads(count)
    try:
        return work()
    finally:
        rs.set_num_threads(before)


def _in_turn(function: Any, batches: list[tuple[Any, ...]]) -> Work:
    """New ids each time, or a large cache would hold the rows of the last call."""
    turns = itertools.cycle(batches)
    return lambda: function(*next(turns))


def run(settings: Settings) -> Iterator[Row]:
    ours = rs.sparse.int_nbit_split_embedding_codegen_lookup_function
    peer = load_fbgemm() if importlib.util.find_spec("fbgemm_gpu") else None
    sizes = [100] if settings.quick else [1000, 100_000, 1_000_000]
    rounds = 3 if settings.quick else 11
    for kind, rows in itertools.product(CODES, sizes):
        tables = Tables(kind, rows // 2 if kind == "FP16" and rows == 1_000_000 else rows)
        for spread in ("uniform", "Zipf"):
            case = f"{kind}, {tables.rows} rows, {spread}"
            batches = [
                tables.arguments(tables.ids(spread, 8 if settings.quick else 512))
                for _ in range(3 * rounds)
            ]
            contenders: dict[str, Work] = {
                "restride": _in_turn(ours, batches[0::3]),
                "restride, 1 thread": partial(on_threads, 1, _in_turn(ours, batches[1::3])),
            }
            if peer is not None:
                theirs = peer.int_nbit_split_embedding_codegen_lookup_function
                check_equal(case, ours(*batches[0]), theirs(*batches[0]))
                contenders["FBGEMM"] = _in_turn(theirs, batches[2::3])
            baseline = "restride, 1 thread" if peer is None else "FBGEMM"
            yield Row(case, race(contenders, rounds), baseline, tables.moved_bytes(batches[0][12]))
        del tables, batches, contenders
