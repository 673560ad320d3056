"""How a conversion's time grows with the tensors and the ranks. Linear growth gives 10 or 8."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import restride as rs
from restride._bench.checkpoint.checkpoints import folder_in_memory, reshard_by_command
from restride._bench.checkpoint.formats import save_as_dtensors, save_as_zero3
from restride._bench.measure import Row, Settings, race, seconds_of, torch

FORMATS = ("safetensors", "torch.save", "DCP", "ZeRO-3", "DTensor files")


def _write(format: str, folder: Path, tensors: int, ranks: int) -> None:
    values = torch.arange(tensors * ranks * 8.0).view(tensors, ranks, 8)
    state = {f"layers.{i}.weight": x.clone() for i, x in enumerate(values)}
    if format == "ZeRO-3":
        return save_as_zero3(folder, state, ranks)
    if format == "DTensor files":
        return save_as_dtensors(folder, state, ranks)
    whole = folder if format == "torch.save" else folder.with_name("whole")
    whole.mkdir()
    torch.save(state, whole / "pytorch_model.bin")
    if whole != folder:
        rs.reshard(whole, folder, f"fsdp={ranks}" if ranks > 1 else "full", format=format)
        shutil.rmtree(whole)


def _compare(case: str, write: Callable[[Path, int], None], sizes: tuple[int, int]) -> Row:
    with folder_in_memory(1 << 30) as work:
        output, peaks = work / "output", {}

        def convert(size: int) -> None:
            peaks[size] = reshard_by_command(work / str(size), output, "full")

        def timer(contender: Callable[[], object]) -> float:
            shutil.rmtree(output, ignore_errors=True)
            return seconds_of(contender)

        for size in sizes:
            write(work / str(size), size)
        reshard_by_command(work / str(sizes[0]), output, "full", "--verify")
        contenders = {"fewer": partial(convert, sizes[0]), "restride": partial(convert, sizes[1])}
        timings = race(contenders, 5, timer)
    notes = {"seconds": timings["restride"].seconds, "peak MiB": peaks[sizes[1]]}
    return Row(case, timings, "fewer", notes=notes)


def run(settings: Settings) -> Iterator[Row]:
    tensors, ranks = (100, 16) if settings.quick else (100_000, 1024)
    for format in FORMATS:
        case = f"{format}, {tensors:,} tensors against a tenth"
        yield _compare(case, partial(_write, format, ranks=1), (tensors // 10, tensors))
    for format in FORMATS:
        if format != "torch.save":
            case = f"{format}, 200 tensors on {ranks:,} ranks against an eighth"
            yield _compare(case, partial(_write_by_ranks, format), (ranks // 8, ranks))


def _write_by_ranks(format: str, folder: Path, ranks: int) -> None:
    _write(format, folder, 200, ranks)
