"""The built-in rules, proved by running each model type's shards."""

import json
import re

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

import restride as rs
from helpers import ROOT, assert_holds, save, shard_name
from model_zoo import LAYERS, listed_types, load_like, output_of, tiny_model, types_with_a_plan
from parallel_run import Ranks, cut_dims, write_ranks

SAMPLE = "mixtral gemma2 gemma3 deepseek_v3 gpt_oss glm4 olmo2 t5 qwen3_next".split()
# Served without being listed, because they fit a family exactly.
UNLISTED = ["opt", "roberta", "stablelm"]
MULTIMODAL = (
    "gemma3 llava mistral3 qwen2_5_vl qwen3_vl qwen3_vl_moe paligemma idefics3 llama4".split()
)
TYPES = [
    pytest.param(name, marks=() if name in [*SAMPLE, "opt"] else pytest.mark.long)
    for name in sorted({*listed_types(), *SAMPLE, *UNLISTED, *MULTIMODAL})
]


def has_experts(model):
    return any(x.ndim == 3 and ".experts." in name for name, x in model.named_parameters())


def ranks_of(model, folder, as_published=True, rules=None):
    model.save_pretrained(folder / "whole", save_original_format=as_published)
    layout = "ep=2,tp=2" if has_experts(model) else "tp=2"
    rs.reshard(folder / "whole", folder / "shards", layout, rules=rules)
    folders = write_ranks(folder / "whole", folder / "shards", 2, model.config.model_type)
    return [load_like(model, own) for own in folders]


def assert_same_output(models, expected):
    for output in Ranks(models, tp=2).run(output_of):
        torch.testing.assert_close(output, expected, rtol=1e-3, atol=1e-3)


def test_every_type_with_a_plan_is_listed():
    assert not set(types_with_a_plan()) - set(listed_types())


@pytest.mark.parametrize("as_published", [True, False], ids=["published", "in memory"])
@pytest.mark.parametrize("model_type", TYPES)
def test_the_ranks_give_the_whole_models_output(tmp_path, model_type, as_published):
    model = tiny_model(model_type)
    models = ranks_of(model, tmp_path, as_published)
    assert any(cut_dims(x) for name, x in models[0].named_parameters() if re.search(r"\.\d", name))
    assert_same_output(models, output_of(load_like(model, tmp_path / "whole")))
    rs.reshard(tmp_path / "shards", tmp_path / "back", "full")
    assert_holds(
        tmp_path / "back/model.safetensors", load_file(tmp_path / "whole/model.safetensors")
    )


@pytest.mark.parametrize(
    ("model_type", "rule"),
    [
        ("gpt_oss", {"match": "*.sinks", "dim": None}),
        ("glm4", {"match": "*.gate_up_proj.weight", "dim": 0}),
    ],
)
def test_a_wrong_rule_gives_another_output(tmp_path, model_type, rule):
    model = tiny_model(model_type)
    (tmp_path / "rules").write_text(json.dumps({"extends": True, "rules": [rule]}))
    models = ranks_of(model, tmp_path, rules=tmp_path / "rules")
    with pytest.raises(AssertionError, match="not close"):
        assert_same_output(models, output_of(model))


@pytest.mark.parametrize("model_type", ["bloom", "falcon", "persimmon", "bitnet", "mpt"])
def test_an_unknown_type_is_refused_with_rules_that_are_right(tmp_path, model_type):
    model = tiny_model(model_type)
    with pytest.raises(ValueError, match=f'"{model_type}" has no built-in') as error:
        ranks_of(model, tmp_path)
    offered = re.search(r'\{"rules".*', str(error.value))
    # BitNet has norms over all the heads and all the units.
    assert (offered is None) == (model_type == "bitnet")
    if offered:
        (tmp_path / "rules").write_text(offered[0])
        assert_same_output(ranks_of(model, tmp_path, rules=tmp_path / "rules"), output_of(model))


def test_a_nested_config_may_leave_out_its_defaults(tmp_path):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    model = tiny_model("gemma3_text", **sizes)
    model.save_pretrained(tmp_path / "whole")
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}
    (tmp_path / "whole/config.json").write_text(json.dumps(config))
    rs.reshard(tmp_path / "whole", tmp_path / "shards", "tp=8")
    name = "model.layers.0.self_attn.k_proj.weight"
    last = load_file(tmp_path / "shards" / shard_name(7))[name]
    assert torch.equal(last, model.state_dict()[name][768:])


@pytest.mark.long
def test_the_docs_name_the_types_whose_shards_transformers_cannot_load(tmp_path):
    found = {"Stored under other names": [], "Fused": []}
    for model_type in types_with_a_plan():
        model = tiny_model(model_type)
        model.save_pretrained(tmp_path / model_type)
        rs.reshard(tmp_path / model_type, tmp_path / "shards", "tp=2", force=True)
        with safe_open(tmp_path / "shards" / shard_name(0), "pt") as file:
            boxes = json.loads(file.metadata()["DCP_SHARDING_INFO"])
        if not boxes.keys() >= model.state_dict().keys():
            found["Stored under other names"].append(model_type)
        elif any("saved_offsets" not in box for box in boxes.values()):
            found["Fused"].append(model_type)
    page = (ROOT / "docs/reference/models.md").read_text()
    for cause, types in found.items():
        assert f"| {cause} | {', '.join(types)} |" in page


STYLES = {"colwise": -2, "packed_colwise": -2, "unit_colwise": -2, "rowwise": -1}
# These run some layers several times.
LOOPING = ["dory", "hrm_text", "inkling2_loop_text"]


@pytest.mark.parametrize("model_type", TYPES)
def test_the_cuts_are_those_of_transformers_plan(tmp_path, model_type):
    model = tiny_model(model_type)
    plan = model.config.get_text_config().base_model_tp_plan or {}
    compared = 0
    for name, weight in ranks_of(model, tmp_path)[0].named_parameters():
        key = re.sub(r"\.\d+", ".*", name).removesuffix(".weight")
        style = next((plan[own] for own in plan if key.endswith("." + own)), None)
        if style not in STYLES or weight.ndim < 2 or re.search("vis|audio|image", name):
            continue
        if model_type == "doge" and "self_attn" in name:  # its mask is made of all heads' values
            continue
        dims = cut_dims(weight) - ({0} if weight.ndim == 3 else set())
        assert dims == {weight.ndim + STYLES[style]}, name
        compared += 1
    if not compared:
        pytest.skip("transformers cuts none of its matrices")


@pytest.mark.parametrize("model_type", TYPES)
def test_each_stage_has_what_it_runs(tmp_path, model_type):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path / "whole", save_original_format=False)
    rs.reshard(tmp_path / "whole", tmp_path / "stages", "pp=2", verify=True)
    stages = [set(load_file(tmp_path / "stages" / shard_name(i))) for i in range(2)]
    names = {id(x): name for name, x in model.named_parameters()}
    stored = stages[0] | stages[1]
    for name, x in model.named_parameters(remove_duplicate=False):
        if name in stored:
            names[id(x)] = name
    used = []
    for module in model.modules():
        own = [names[id(x)] for x in module.parameters(recurse=False)]
        module.register_forward_pre_hook(lambda *_, own=own: used.extend(own))
    output_of(model)
    if model_type in LOOPING:
        assert set(used) <= stored and stages[0] - stages[1] and stages[1] - stages[0]
        return
    switch = next(i for i, name in enumerate(used) if name not in stages[0])
    assert 0 < switch < len(used) and set(used[switch:]) <= stages[1]
    assert re.search(rf"\.({LAYERS // 2}|0)\.", used[switch])
    assert not any(re.search(r"(layers?|h|block)\.\d", name) for name in stages[0] & stages[1])


@pytest.mark.long
@pytest.mark.parametrize("model_type", TYPES)
def test_the_ranks_of_an_adapter_give_the_adapted_models_output(tmp_path, model_type):
    import peft

    model = tiny_model(model_type)
    bases = ranks_of(model, tmp_path, as_published=False)
    linear = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    targets = [
        name
        for name, module in model.named_modules()
        if type(module) in linear
        and re.search(r"\.\d", name)
        and not re.search(r"mamba|mixer\.out_proj", name)
    ]
    stacked = {
        name.split(".", name.count(".") - 1)[-1]
        for name, x in model.named_parameters()
        if x.ndim == 3 and re.search(r"\.experts\.\w+_proj$", name)
    }
    lora = peft.LoraConfig(
        r=3, target_modules="|".join(targets), target_parameters=sorted(stacked) or None
    )
    adapted = peft.get_peft_model(model, lora)
    for name, x in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(x, std=0.1)
    adapted.save_pretrained(tmp_path / "adapter")
    layout = "ep=2,tp=2" if stacked else "tp=2"
    rs.reshard(tmp_path / "adapter", tmp_path / "cut", layout, config=tmp_path / "whole")
    weights = "adapter_model.safetensors"
    folders = list(write_ranks(tmp_path / "adapter", tmp_path / "cut", 2, model_type, weights))
    models = [
        peft.PeftModel.from_pretrained(base, folders[rank % len(folders)]).merge_and_unload()
        for rank, base in enumerate(bases)
    ]
    whole = load_like(adapted.unload(), tmp_path / "whole")
    whole = peft.PeftModel.from_pretrained(whole, tmp_path / "adapter").merge_and_unload()
    assert_same_output(models, output_of(whole))


def test_a_gate_as_wide_as_its_mlp_is_not_taken_for_a_router(tmp_path):
    model = tiny_model("llama")
    tensors = {name.replace("gate_proj", "gate"): x for name, x in model.state_dict().items()}
    save(tmp_path / "whole", tensors, model.config.to_dict() | {"model_type": "other"})
    with pytest.raises(ValueError, match='"other" has no built-in'):
        rs.reshard(tmp_path / "whole", tmp_path / "shards", "tp=2")
