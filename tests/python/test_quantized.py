"""Quantized checkpoints are cut, dequantized and made as their own libraries would have it."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import restride as rs
import restride.torch as rst
from helpers import assert_holds, assert_refused, assert_same_bits, cli, reshard, save, shard_name
from model_zoo import tiny_model
from quantized_files import APART, COMMON, loaded_fp8, made, wide_model
from test_quantized_kernels import DEVICES, FP8, UP, in_blocks

FORMS = [*COMMON, *(pytest.param(name, marks=pytest.mark.long) for name in APART)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("quantized")


def dtype_of(expected):
    return expected["model.norm.weight"].dtype


def assert_same_values(actual, expected):
    """Some libraries lose the sign of a zero."""
    assert actual.keys() == expected.keys()
    for name, x in expected.items():
        assert actual[name].dtype == x.dtype and torch.equal(actual[name], x), name


@pytest.mark.parametrize("form", FORMS)
def test_dequantizing_gives_what_the_formats_library_does(tmp_path, root, form):
    source, expected = made(form, root)
    shards = tmp_path / "shards"
    rs.reshard(source, shards, "fsdp=3")
    # Small slabs, which end within blocks and words.
    for own, limit in [(source, None), (shards, "1MiB")]:
        output = tmp_path / "out"
        rs.reshard(own, output, dtype=dtype_of(expected), max_memory=limit, verify=True, force=True)
        assert_same_values(load_file(output / "model.safetensors"), expected)
    assert {file.name for file in output.glob("*quant*")} == set()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        output, output_loading_info=True
    )
    assert not hasattr(model.config, "quantization_config") and not any(report.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", FORMS)
def test_a_load_dequantizes_a_ranks_part(tmp_path, root, form, device):
    source, expected = made(form, root)
    save(tmp_path / "plain", expected, name="model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": None}
    (tmp_path / "plain/config.json").write_text(json.dumps(config))
    rs.reshard(tmp_path / "plain", tmp_path / "cut", "fsdp=3,tp=2")
    part = load_file(tmp_path / "cut" / shard_name(3))
    state = {name: torch.empty_like(x, device=device) for name, x in part.items()}
    rst.load(state, source, layout="fsdp=3,tp=2", rank=3)
    assert_same_values({name: x.cpu() for name, x in state.items()}, part)


def dimension_cut(name, x, form):
    """Where vLLM's loaders cut each stored tensor."""
    module, _, leaf = name.rpartition(".")
    by_inputs = module.endswith(("o_proj", "down_proj"))
    if leaf == "g_idx":
        return 0 if by_inputs else None
    if x.ndim < 2 or (by_inputs and "reordered" in form and leaf != "qweight"):
        return None
    dim = int(by_inputs != (leaf in ("qweight", "qzeros", "scales")))
    return dim if x.shape[dim] > 1 else None


@pytest.mark.parametrize("form", [form for form in FORMS if form != "gpt-oss"])
def test_scales_and_zeros_are_cut_with_their_weights(tmp_path, root, form):
    source, _ = made(form, root)
    rs.reshard(source, tmp_path / "cut", "tp=2", verify=True)
    ranks = [load_file(tmp_path / "cut" / shard_name(rank)) for rank in range(2)]
    whole = load_file(source / "model.safetensors")
    by_halves = form in ("FP8", "FP8_DYNAMIC", "W8A8") or any(
        own in form for own in ("FP4", "MXFP8", "v2", "one group", "reordered", "ModelOpt")
    )
    for name, x in whole.items():
        dim = dimension_cut(name, x, form)
        first = 0 if dim is None else x.shape[dim] // 2
        if dim is not None and ".mlp." in name and not by_halves:
            first = x.shape[dim] * 3 // 5
        parts = [x, x] if dim is None else x.tensor_split([first], dim)
        for rank, part in zip(ranks, parts, strict=True):
            assert_same_bits(rank[name], part)
    rs.reshard(tmp_path / "cut", tmp_path / "back")
    assert_holds(tmp_path / "back/model.safetensors", whole)


def test_gpt_oss_is_cut_in_blocks_of_32_and_by_experts(tmp_path, root):
    source, _ = made("gpt-oss", root)
    rs.reshard(source, tmp_path, "ep=2,tp=2", verify=True)
    whole, last = load_file(source / "model.safetensors"), load_file(tmp_path / shard_name(3))
    for name, x in whole.items():
        if ".gate_up_proj" in name:
            assert_same_bits(last[name], x[3:, 2 * 96 :])
        elif ".down_proj" in name:
            assert_same_bits(last[name], x[3:] if x.ndim == 2 else x[3:, :, 3:])


@pytest.mark.parametrize("form", ["block FP8", "W4A16"])
def test_a_cut_within_a_block_is_refused_with_the_sizes_that_work(tmp_path, root, form):
    done = cli("reshard", made(form, root)[0], tmp_path / "out", "--to", "tp=8")
    assert_refused(done, "tp=8", "whole blocks of 128", "tp can be 1, 2, 3, 4, 5, or any")


def test_heads_smaller_than_a_block_stay_together(tmp_path):
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 192}
    wide_model(head_dim=64, **sizes).save_pretrained(tmp_path / "whole")
    rs.reshard(tmp_path / "whole", tmp_path / "cut", "tp=2", quantize="fp8", verify=True)
    last = load_file(tmp_path / "cut" / shard_name(1))
    shapes = {
        name[-1]: [tuple(last[f"{name}_proj.weight{own}"].shape) for own in ("", "_scale_inv")]
        for name in (f"model.layers.0.self_attn.{letter}" for letter in "qko")
    }
    assert shapes == {
        "q": [(128, 192), (1, 2)],
        "k": [(64, 192), (1, 2)],
        "o": [(192, 128), (2, 1)],
    }


def test_own_rules_for_the_codes_count_their_dimensions(tmp_path):
    words = torch.arange(32 * 64, dtype=torch.int32).view(32, 64)
    tensors = {"a.qweight": words, "a.qzeros": words[:2, :8] + 1, "a.scales": torch.rand(2, 64)}
    source = save(tmp_path / "source", tensors)
    for rules, dim in [([{"match": "a.*", "dim": 1}], 1), ([{"match": "a.weight", "dim": 1}], 0)]:
        (tmp_path / "rules").write_text(json.dumps(rules))
        output = reshard(source, tmp_path / "out", "tp=2", "--rules", tmp_path / "rules", "--force")
        assert_holds(output / shard_name(1), {k: x.chunk(2, dim)[1] for k, x in tensors.items()})
    rules = [{"match": "a.scales", "dim": None}, {"match": "a.*", "dim": 1}]
    (tmp_path / "rules").write_text(json.dumps(rules))
    done = cli("reshard", source, tmp_path / "o", "--to", "tp=2", "--rules", tmp_path / "rules")
    assert_refused(done, "rule 1", "a.scales", "cut both alike")


def test_quantizing_gives_transformers_own_bits(tmp_path, root):
    theirs, values = made("block FP8", root)
    wide_model().save_pretrained(tmp_path / "whole")
    output = reshard(tmp_path / "whole", tmp_path / "out", "full", "--quantize", "fp8")
    assert_holds(output / "model.safetensors", load_file(theirs / "model.safetensors"))
    assert_same_values(loaded_fp8(output).state_dict(), values)


@pytest.mark.parametrize("model_type", ["qwen2_moe", "mixtral", "deepseek_v3", "gemma3"])
def test_norms_embeddings_routers_and_towers_are_left_alone(tmp_path, model_type):
    tiny_model(model_type).bfloat16().save_pretrained(tmp_path / "whole")
    output = reshard(tmp_path / "whole", tmp_path / "out", "full", "--quantize", "fp8")
    before, after = (load_file(own / "model.safetensors") for own in (tmp_path / "whole", output))
    declared = json.loads((output / "config.json").read_text())["quantization_config"]
    for name, x in before.items():
        module = name.removesuffix(".weight")
        is_linear = module.endswith(("_proj", "_mqa", ".w1", ".w2", ".w3")) and "vision" not in name
        assert after[name].dtype == (FP8 if is_linear else x.dtype), name
        is_listed = module in declared["modules_to_not_convert"]
        assert is_listed == (x.ndim == 2 and not is_linear and module != name)


def test_other_quantizations_become_fp8_and_fp8_stays(tmp_path, root):
    source, expected = made("W4A16", root)
    output = reshard(source, tmp_path / "fp8", "full", "--quantize", "fp8")
    tensors = load_file(output / "model.safetensors")
    assert_same_bits(tensors[UP], in_blocks(expected[UP])[0])
    assert transformers.AutoConfig.from_pretrained(output).quantization_config["fmt"] == "e4m3"
    again = reshard(output, tmp_path / "again", "full", "--quantize", "fp8", "--dtype", "bf16")
    assert_holds(again / "model.safetensors", tensors)


@pytest.mark.parametrize(
    "config",
    [
        '{"quantization_config": {"a": "}\\""}, "limit": Infinity}',
        '{"limit": Infinity,\n "text_config": {"quantization_config": {}}, "quantization": null}',
    ],
)
def test_the_rest_of_the_config_stays_as_it_was(tmp_path, config):
    source = save(
        tmp_path / "source", {UP: torch.ones(2, 2).to(FP8), f"{UP}_scale": torch.ones(())}
    )
    (source / "config.json").write_text(config)
    output = reshard(source, tmp_path / "out", "full", "--dtype", "bf16")
    edited = json.loads((output / "config.json").read_text())
    assert edited.pop("text_config", {}) == {} and edited == {"limit": math.inf}


@pytest.mark.parametrize(
    ("tensors", "flags", "cause"),
    [
        ({UP: torch.tensor([[1, math.nan]])}, ["--quantize", "fp8"], "inf or NaN"),
        ({UP: torch.tensor([[1, -math.inf]])}, ["--quantize", "fp8"], "inf or NaN"),
        ({"w": torch.ones(2, 2)}, ["--quantize", "fp8"], "finds no matrix"),
        ({UP: torch.ones(2, 2)}, ["--quantize", "int4"], "is not fp8"),
        (
            {UP: torch.full((2, 2), 448).to(FP8), f"{UP}_scale": torch.tensor(200.0)},
            ["--dtype", "float16"],
            "inf as float16",
        ),
        (
            {
                "a.qweight": torch.ones(1, 8, dtype=torch.int32),
                "a.qzeros": torch.ones(2, 1, dtype=torch.int32),
                "a.scales": torch.ones(2, 8),
                "a.g_idx": torch.arange(8),
            },
            ["--dtype", "bf16"],
            "names group 2, and there are 2",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_wrong_is_refused(tmp_path, tensors, flags, cause):
    source = save(tmp_path / "source", tensors)
    assert_refused(cli("reshard", source, tmp_path / "out", "--to", "full", *flags), cause)
    assert not (tmp_path / "out").exists()


def test_rotated_weights_are_not_dequantized(tmp_path, root):
    source = shutil.copytree(made("W4A16", root)[0], tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"]["transform_config"] = {"config_groups": {"u": {}}}
    (source / "config.json").write_text(json.dumps(config))
    done = cli("reshard", source, tmp_path / "out", "--to", "full", "--dtype", "bf16")
    assert_refused(done, "transform_config")


def test_an_output_inside_its_source_is_replaced_and_a_part_of_the_model_is_not(tmp_path):
    wide_model().save_pretrained(tmp_path)
    part = save(tmp_path / "2_Dense", {"linear.weight": torch.ones(2, 2)})
    for _ in range(2):
        reshard(tmp_path, tmp_path / "fp8", "full", "--quantize", "fp8", "--force")
    assert_refused(cli("reshard", tmp_path, part, "--to", "full", "--quantize", "fp8", "--force"))
