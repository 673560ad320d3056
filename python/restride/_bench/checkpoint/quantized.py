"""Conversions that quantize or dequantize, beside the plain one of the same model."""

import json
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from restride._bench.checkpoint.checkpoints import WAYS, folder_in_memory, reshard_by_command
from restride._bench.checkpoint.state import llama_shapes
from restride._bench.measure import Row, Settings, Work, cold_seconds, race, torch

Tensors = dict[str, Any]


def _words(*shape: int) -> Any:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _scales(*shape: int, dtype: Any) -> Any:
    return (torch.rand(shape) / 8 + 1 / 64).to(dtype)


def _plain(outputs: int, inputs: int) -> Tensors:
    return {"weight": torch.randn(outputs, inputs, dtype=torch.bfloat16)}


def _block_fp8(outputs: int, inputs: int) -> Tensors:
    return {
        "weight": (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(torch.float8_e4m3fn),
        "weight_scale_inv": _scales(outputs // 128, inputs // 128, dtype=torch.float32),
    }


def _packed(outputs: int, inputs: int) -> Tensors:
    return {
        "weight_packed": _words(outputs, inputs // 8),
        "weight_scale": _scales(outputs, inputs // 128, dtype=torch.bfloat16),
        "weight_shape": torch.tensor([outputs, inputs]),
    }


def _awq(outputs: int, inputs: int) -> Tensors:
    return {
        "qweight": _words(inputs, outputs // 8),
        "qzeros": _words(inputs // 128, outputs // 8),
        "scales": _scales(inputs // 128, outputs, dtype=torch.float16),
    }


def _gptq(outputs: int, inputs: int) -> Tensors:
    groups = torch.arange(inputs, dtype=torch.int32) // 128
    return _awq(outputs, inputs) | {"qweight": _words(inputs // 8, outputs), "g_idx": groups}


def _nvfp4(outputs: int, inputs: int) -> Tensors:
    return {
        "weight_packed": _words(outputs, inputs // 8).view(torch.uint8),
        "weight_scale": _scales(outputs, inputs // 16, dtype=torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([3.0]),
    }


def _mxfp4(outputs: int, inputs: int) -> Tensors:
    return {
        "weight_packed": _words(outputs, inputs // 8).view(torch.uint8),
        "weight_scale": torch.randint(115, 125, (outputs, inputs // 32), dtype=torch.uint8),
    }


FORMS = {
    "block FP8": _block_fp8,
    "compressed-tensors, 4 bits": _packed,
    "GPTQ": _gptq,
    "AWQ": _awq,
    "NVFP4": _nvfp4,
    "MXFP4": _mxfp4,
}


def write_form(
    folder: Path, layers: int, hidden: int, form: Callable[[int, int], Tensors] = _plain
) -> dict[str, tuple[int, ...]]:
    """The matrices of a Llama's layers, all alike. Returns their shapes."""
    from safetensors.torch import save_file

    shapes = {
        name: shape
        for name, (shape, _) in llama_shapes(layers, hidden).items()
        if name.endswith("_proj.weight")
    }
    made = {shape: form(*shape) for shape in set(shapes.values())}
    tensors = {
        name.removesuffix("weight") + leaf: x.clone()
        for name, shape in shapes.items()
        for leaf, x in made[shape].items()
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "llama", "num_attention_heads": 16, "num_key_value_heads": 4}
    (folder / "config.json").write_text(json.dumps(config))
    return shapes


def _beside_plain(case: str, source: Path, flags: list[str], rounds: int) -> Row:
    plain, output = source.parent / "plain", source.parent / "output"
    convert = partial(reshard_by_command, source, output, *flags)
    baseline = partial(reshard_by_command, plain, output, flags[0])

    def timer(contender: Work) -> float:
        baseline()  # which leaves fresh pages, as in the checkpoints suite
        shutil.rmtree(output)
        seconds = cold_seconds(contender)
        shutil.rmtree(output)
        return seconds

    # `--verify` is scalar code, so it checks the first layer alone.
    convert("--select", "model", "--rules", str(source.parent / "first.json"), "--verify")
    shutil.rmtree(output)
    peaks: list[float] = []
    timings = race({"restride": lambda: peaks.append(convert()), "plain": baseline}, rounds, timer)
    size = 2 * (plain / "model.safetensors").stat().st_size
    return Row(case, timings, "plain", size, {"peak MiB": max(peaks)})


def run(settings: Settings) -> Iterator[Row]:
    layers, hidden, rounds = (2, 512, 2) if settings.quick else (16, 2048, 5)
    layout = "full" if settings.quick else f"tp={WAYS}"
    with folder_in_memory(4 * layers * 30 * hidden**2) as work:
        (work / "first.json").write_text('[{"drop": "layers.[1-9]*"}]')
        write_form(work / "plain", layers, hidden)
        yield _beside_plain("to block FP8", work / "plain", [layout, "--quantize", "fp8"], rounds)
        for name, form in FORMS.items():
            write_form(work / "source", layers, hidden, form)
            yield _beside_plain(
                f"from {name}", work / "source", [layout, "--dtype", "bf16"], rounds
            )
            shutil.rmtree(work / "source")
