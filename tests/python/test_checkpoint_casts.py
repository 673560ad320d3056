"""--dtype rounds values, and does them no other harm."""

import json

import pytest
import torch

from helpers import assert_holds, assert_refused, cli, distinct, reshard, save

CODES = distinct(4, 4).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("value", "before", "after"),
    [
        (70000, torch.float32, "fp16"),
        (-65520, torch.float32, "fp16"),
        (1e5, torch.bfloat16, "fp16"),
        (torch.finfo(torch.float32).min, torch.float32, "bf16"),
        (1e39, torch.float64, "fp32"),
    ],
)
@pytest.mark.parametrize("layout", ["full", "fsdp=3"])
def test_a_finite_value_never_becomes_infinite(tmp_path, value, before, after, layout):
    weight = torch.zeros(700, 1001, dtype=before)
    weight[0, 0], weight[-1, -1] = -torch.inf, value
    source = save(tmp_path / "source", {"a": distinct(2), "large": weight})
    done = cli("reshard", source, tmp_path / "new/out", "--to", layout, "--dtype", after)
    assert_refused(done, "'large'", "inf")
    assert not (tmp_path / "new").exists()


def test_infinities_and_the_largest_values_pass(tmp_path):
    mask = torch.tensor([-torch.inf, 65519, torch.inf, -65504, 1e-30])
    output = reshard(
        save(tmp_path / "source", {"m": mask}), tmp_path / "o", "full", "--dtype", "f16"
    )
    assert_holds(output / "model.safetensors", {"m": mask.half()})


@pytest.mark.parametrize(
    "tensors",
    [
        {"a.weight": CODES, "a.weight_scale_inv": torch.ones(3, 5)},
        {"a.weight": CODES, "a.pre_quant_scale": torch.ones(2), "a.weight_scale": torch.ones(())},
        {"a.qweight": torch.ones(2, 2, dtype=torch.int32), "a.scales": torch.ones(1, 2)},
        {"a.weight": torch.ones(8, 1, dtype=torch.uint8), "a.weight.absmax": torch.ones(1)},
        {"a.weight": torch.ones(2, 2, dtype=torch.int8), "a.SCB": torch.ones(2)},
        {"a.up_blocks": CODES.view(torch.uint8), "a.up_scales": torch.ones(4, dtype=torch.uint8)},
    ],
    ids=lambda tensors: list(tensors)[1],
)
def test_unknown_quantizations_are_neither_cast_nor_cut_by_the_built_in_rules(tmp_path, tensors):
    source = save(tmp_path / "source", tensors, {"model_type": "llama"})
    for flags in (["--to", "full", "--dtype", "bf16"], ["--to", "tp=2"]):
        assert_refused(cli("reshard", source, tmp_path / "out", *flags), "is quantized")
    merged = reshard(reshard(source, tmp_path / "shards", "fsdp=3"), tmp_path / "full", "full")
    assert_holds(merged / "model.safetensors", tensors)


def test_codes_whose_scales_are_in_another_file(tmp_path):
    source = save(tmp_path / "source", {"a.weight": CODES})
    (source / "hf_quant_config.json").write_text("{}")
    done = cli("reshard", source, tmp_path / "out", "--to", "full", "--dtype", "bf16")
    assert_refused(done, "is quantized")


@pytest.mark.parametrize(
    ("config", "dtype", "kept", "cast"),
    [
        ({}, "bfloat16", "optim.state.a.weight.step", "optim.state.a.weight.exp_avg"),
        ({}, "bfloat16", "global_step", "logit_scale"),
        ({}, "float16", "mlp.gate.e_score_correction_bias", "mlp.gate.weight"),
        ({"model_type": "t5"}, "float16", "DenseReluDense.wo.weight", "DenseReluDense.wi.weight"),
        ({"model_type": "t5"}, "bfloat16", "step", "DenseReluDense.wo.weight"),
        ({"_class_name": "WanTransformer3DModel"}, "bfloat16", "scale_shift_table", "a.weight"),
        ({"text_config": {"model_type": "deepseek_v3"}}, "bfloat16", "mlp.gate.weight", "a.weight"),
    ],
)
def test_counters_and_what_the_model_keeps_in_float32(tmp_path, config, dtype, kept, cast):
    tensors = {kept: torch.tensor(2049.0), cast: torch.tensor(2051.0)}
    source = save(tmp_path / "source", tensors, config)
    done = cli("reshard", source, tmp_path / "out", "--to", "full", "--dtype", dtype, "--verify")
    assert f"not cast: 1 tensor, '{kept}'" in done.stdout
    expected = tensors | {cast: tensors[cast].to(getattr(torch, dtype))}
    assert_holds(tmp_path / "out/model.safetensors", expected)
    assert json.loads((tmp_path / "out/config.json").read_text()) == config
