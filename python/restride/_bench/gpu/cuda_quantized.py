"""Loads that quantize or dequantize on the GPU, beside the plain load of the same model."""

import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

from restride._bench.checkpoint.checkpoints import folder_in_memory
from restride._bench.checkpoint.quantized import FORMS, write_form
from restride._bench.gpu.cuda_measure import DEVICE
from restride._bench.measure import Row, Settings, Work, race, seconds_of, torch


def _beside_plain(case: str, load: Any, state: dict[str, Any], plain: Work) -> Row:
    first = seconds_of(partial(load, state))
    on_cpu = {name: torch.empty_like(x, device="cpu") for name, x in state.items() if ".0." in name}
    load(on_cpu)
    for name, x in on_cpu.items():
        if not torch.equal(x.view(torch.uint8), state[name].cpu().view(torch.uint8)):
            raise AssertionError(f"{case}: the GPU's {name} differs from the CPU's")
    timings = race({"restride": partial(load, state), "plain": plain}, 5, seconds_of)
    return Row(
        case,
        timings,
        "plain",
        sum(x.nbytes for x in state.values()),
        {"first call ms": first * 1e3},
    )


def quantized(settings: Settings) -> Iterator[Row]:
    import restride.torch as rst

    layers, hidden = (2, 512) if settings.quick else (16, 4096)
    with folder_in_memory(2 * layers * 30 * hidden**2) as work:
        shapes = write_form(work / "plain", layers, hidden)
        empty = partial(torch.empty, device=DEVICE)
        values = {name: empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
        plain = partial(rst.load, values, work / "plain")
        plain()
        codes = {name: empty(shape, dtype=torch.float8_e4m3fn) for name, shape in shapes.items()}
        codes |= {f"{name}_scale_inv": empty([n // 128 for n in shapes[name]]) for name in shapes}
        load = partial(rst.load, src=work / "plain", quantize="fp8")
        yield _beside_plain("to block FP8", load, codes, plain)
        for name, form in FORMS.items():
            write_form(work / "source", layers, hidden, form)
            load = partial(rst.load, src=work / "source")
            yield _beside_plain(f"from {name}", load, values, plain)
            shutil.rmtree(work / "source")
