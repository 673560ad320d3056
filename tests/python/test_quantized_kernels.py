"""Every way of computing quantized weights gives the same bits."""

import math
import os

import pytest
import torch
from safetensors.torch import load_file

import restride as rs
import restride.torch as rst
from helpers import assert_holds, assert_same_bits, cli, save, shard_name
from restride._bench.checkpoint.quantized import FORMS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
UP = "model.layers.0.mlp.up_proj.weight"
FP8 = torch.float8_e4m3fn


def in_blocks(x):
    """Codes and scales, a block at a time."""
    codes = torch.empty(x.shape, dtype=FP8)
    scales = torch.empty(*x.shape[:-2], *(math.ceil(size / 128) for size in x.shape[-2:]))
    for i in range(scales.shape[-2]):
        for j in range(scales.shape[-1]):
            block = ..., slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128)
            largest = x[block].float().abs().amax((-2, -1), keepdim=True)
            factor = torch.where(largest > 0, 448 / largest, 1)
            codes[block], scales[..., i, j] = x[block].float() * factor, 1 / factor[..., 0, 0]
    return codes, scales


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 1), (129, 127), (130, 16416), (3, 130, 288)], ids=str)
def test_blocks_of_any_shape(tmp_path, shape, dtype, device):
    torch.manual_seed(0)
    name = UP if len(shape) == 2 else "model.layers.0.mlp.experts.down_proj"
    x = (torch.randn(shape) * torch.logspace(-3, 2, shape[-1])).to(dtype)
    x[..., :128, 128:256] = 0
    expected = dict(zip([name, f"{name}_scale_inv"], in_blocks(x), strict=True))
    source = save(tmp_path / "source", {name: x})
    rs.reshard(source, tmp_path / "cut", "fsdp=3", quantize="fp8", max_memory="2MiB")
    rs.reshard(tmp_path / "cut", tmp_path / "out")
    assert_holds(tmp_path / "out/model.safetensors", expected)
    last = load_file(tmp_path / "cut" / shard_name(1))
    state = {key: torch.empty_like(own, device=device) for key, own in last.items()}
    rst.load(state, source, layout="fsdp=3", rank=1, quantize="fp8")
    for key, own in last.items():
        assert_same_bits(state[key].cpu(), own)

    codes, scales = expected.values()
    every = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
    values = {name: torch.empty_like(x, device=device)}
    rst.load(values, tmp_path / "cut")
    product = codes.float() * every[..., : shape[-2], : shape[-1]]
    assert_same_bits(values[name].cpu(), product.to(dtype))


def every_form():
    torch.manual_seed(0)
    modules = {f"m{i}": form(256, 384) for i, form in enumerate(FORMS.values())}
    modules["reordered"] = FORMS["GPTQ"](256, 384)
    modules["reordered"]["g_idx"] = torch.randperm(384).int() // 128
    modules["odd"] = FORMS["compressed-tensors, 4 bits"](256, 384)
    modules["odd"]["weight_packed"] = modules["odd"]["weight_packed"][:, :36].contiguous()
    codes = torch.arange(256 * 64).to(torch.uint8).view(256, 64)
    for dtype in (FP8, torch.float8_e5m2, torch.int8):
        scales = torch.logspace(-40, 1, 256)[:, None]
        modules[str(dtype)] = {"weight": codes.view(dtype).clone(), "weight_scale": scales}
    blocks = torch.randint(256, (2, 96, 3, 16), dtype=torch.uint8)
    modules["oss"] = {"up_blocks": blocks, "up_scales": blocks[..., 0] % 16 + 120}
    return {f"{name}.{leaf}": x for name, own in modules.items() for leaf, x in own.items()}


def assert_same_but_for_nans(actual, expected):
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same_bits(actual.nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_load_of_any_part_dequantizes_as_the_scalar_code_does(tmp_path, dtype, device):
    source = save(tmp_path / "source", every_form())
    (tmp_path / "rules").write_text(
        '[{"match": "*.weight", "dim": 1}, {"match": "*.up", "dim": 1}]'
    )
    for layout in ("fsdp=3,tp=2", "tp=5"):
        rules = tmp_path / "rules"
        rs.reshard(source, tmp_path / layout, layout, rules=rules, dtype=dtype, verify=True)
        expected = load_file(tmp_path / layout / shard_name(3))
        state = {name: torch.empty_like(x, device=device) for name, x in expected.items()}
        rst.load(state, source, layout=layout, rank=3, rules=rules)
        for name, x in expected.items():
            assert_same_but_for_nans(state[name].cpu(), x)


@pytest.mark.parametrize("simd", ["AVX2", "SSE4"])
def test_other_simd_targets_pass_the_scalar_check(tmp_path, simd):
    env = os.environ | {"RESTRIDE_SIMD": simd}
    if cli("info", env=env).returncode != 0:
        pytest.skip(f"this processor lacks {simd}")
    # Each bfloat16 up to 448, in blocks that 448 leaves unscaled.
    values = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).view(-1, 128)
    values = torch.where(values.abs() <= 448, values, 448).index_fill(1, torch.tensor(1), 448)
    for tensors, flags in [
        (every_form(), ["--dtype", "bf16"]),
        ({UP: values}, ["--quantize", "fp8"]),
    ]:
        source = save(tmp_path / "source", tensors)
        done = cli(
            "reshard",
            source,
            tmp_path / "out",
            "--to",
            "full",
            "--verify",
            "--force",
            *flags,
            env=env,
        )
        assert done.returncode == 0, done.stderr
    assert_same_bits(load_file(tmp_path / "out/model.safetensors")[UP], values.to(FP8))
