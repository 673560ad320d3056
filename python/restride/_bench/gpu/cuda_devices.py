"""Moves across four devices, which may share a GPU, and between a GPU and the host."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import restride as rs
from restride._bench.gpu.cuda_measure import DEVICE, beside_the_copy, check_equal, random_bits
from restride._bench.measure import Row, Settings, Work, race, torch

DEVICES = [f"cuda:{i}" for i in range(4)]


def _on_all_devices(work: Work) -> Work:
    """Puts the work between the events that time the first device's stream."""
    first, *others = map(rs.current_stream, DEVICES)

    def run() -> None:
        for stream in others:
            stream.wait_stream(first)
        work()
        for stream in others:
            first.wait_stream(stream)

    return run


def _gpt2_shapes(width: int, layers: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"wte": (50257, width), "wpe": (1024, width)}
    matrices = {"c_attn": (1, 3), "attn.c_proj": (1, 1), "c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(layers):
        for name, (rows, columns) in matrices.items():
            shapes[f"{layer}.{name}.weight"] = (rows * width, columns * width)
            shapes[f"{layer}.{name}.bias"] = (columns * width,)
    for norm in range(2 * layers + 1):
        shapes[f"ln.{norm}.weight"] = shapes[f"ln.{norm}.bias"] = (width,)
    return shapes


def _reshard(settings: Settings) -> Row:
    shapes = _gpt2_shapes(*((32, 2) if settings.quick else (768, 12)))
    mesh = rs.Mesh(DEVICES)
    wholes = {name: random_bits(shape, torch.float32) for name, shape in shapes.items()}
    rows = {name: rs.distribute(rs.asarray(x), mesh, [rs.Shard(0)]) for name, x in wholes.items()}
    plan = rs.plan_redistribute(rows, {name: [rs.Shard(x.ndim - 1)] for name, x in wholes.items()})
    plan.run()
    case = f"GPT-2's {len(shapes)} tensors from rows to columns, f32, bound plan"
    for name, result in plan.outputs.items():
        check_equal(case, torch.from_dlpack(result.full()), wholes[name])
    moved = 2 * sum(x.nbytes for x in wholes.values())
    return beside_the_copy(case, {"restride": _on_all_devices(plan.run)}, moved)


def _merge(batch: int) -> Row:
    tables = [random_bits((batch, 32 * (1 + i % 8)), torch.float16) for i in range(100)]
    spread = [rs.asarray(x, DEVICES[i % len(DEVICES)]) for i, x in enumerate(tables)]
    views = [torch.from_dlpack(x) for x in spread]
    ours = partial(rs.merge_pooled_embeddings, spread, batch, DEVICE)
    case = f"merge_pooled_embeddings, 100 tables of {batch} x 32..256 f16"
    check_equal(case, torch.from_dlpack(ours()), torch.cat(tables, 1))

    def copies_and_cat() -> Any:
        pairs = zip(views, spread, strict=True)
        return torch.cat([x.to(DEVICE, copy=ours.device != DEVICE) for x, ours in pairs], 1)

    moved = 2 * sum(x.nbytes for x in tables)
    return beside_the_copy(case, {"restride": ours, "torch": copies_and_cat}, moved)


def _transfers(rows: int) -> Iterator[Row]:
    columns = 8192
    on_device = random_bits((rows, columns), torch.float32)
    pinned = torch.empty(rows, columns, pin_memory=True)
    views: dict[str, Callable[[Any], Any]] = {
        "contiguous": lambda x: x[: rows * columns].view(rows, columns),
        "cropped": lambda x: x.view(rows, -1)[:, 3 : columns + 3],
        "transposed": lambda x: x[: rows * columns].view(columns, rows).T,
        "every other column": lambda x: x.view(rows, -1)[:, ::2],
    }

    def finished(copy: Callable[[Any, Any], Any], target: Any, source: Any) -> None:
        copy(target, source)
        torch.cuda.synchronize()

    for kind in ("pinned", "pageable"):
        memory = torch.zeros(2 * rows * columns, pin_memory=kind == "pinned")
        for name, view in views.items():
            host, back = view(memory), torch.empty_like(on_device)
            check_equal(name, rs.copy(back, rs.copy(host, on_device)), on_device)
            check_equal(name, host.to(DEVICE), on_device)
            for way, pair, plain in (
                ("from", (back, host), (back, pinned)),
                ("to", (host, on_device), (pinned, on_device)),
            ):
                contenders: dict[str, Work] = {
                    "restride": partial(finished, rs.copy, *pair),
                    "torch": partial(finished, torch.Tensor.copy_, *pair),
                    "copy by pinned memory": partial(finished, torch.Tensor.copy_, *plain),
                }
                yield Row(f"{way} {kind}, {name}", race(contenders, 5), moved_bytes=host.nbytes)


def devices(settings: Settings) -> Iterator[Row]:
    yield _reshard(settings)
    for batch in (64,) if settings.quick else (2048, 16384):
        yield _merge(batch)
    yield from _transfers(64 if settings.quick else 8192 * settings.scale)
