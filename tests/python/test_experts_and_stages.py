"""Layouts with ep and pp."""

import itertools
import json
import re

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import restride as rs
import restride.torch as rst
from helpers import assert_holds, assert_refused, cli, distinct, reshard, save, shard_name
from model_zoo import tiny_model


def part_of(name, x, sizes, place, tied):
    """What a rank holds of a Qwen3-MoE with 4 layers and 6 experts, or None."""
    (pp, fsdp, ep, tp), (stage, row, group, column) = sizes, place
    layer = re.search(r"layers\.(\d)", name)
    stages = [0, pp - 1] if "embed" in name and tied else [0] if "embed" in name else [pp - 1]
    if layer:
        stages = [{1: "0000", 2: "0011", 3: "0112"}[pp][int(layer[1])]]
    experts = torch.arange(6).tensor_split(ep)[group]
    expert = re.search(r"experts\.(\d)", name)
    if stage not in map(int, stages) or (expert and int(expert[1]) not in experts):
        return None
    if x.ndim == 3:
        x = x[experts]
    if "gate_up" in name:
        x = torch.cat([half.chunk(tp, 1)[column] for half in x.chunk(2, 1)], 1)
    elif x.ndim > 1 and ".gate." not in name:
        x = x.chunk(tp, -1 if "o_proj" in name or "down_proj" in name else 0)[column]
    return [*x.chunk(fsdp), *[x[:0]] * fsdp][row]


@pytest.mark.parametrize("stacked", [False, True], ids=["one by one", "stacked"])
@pytest.mark.parametrize("sizes", [(2, 2, 2, 2), (3, 1, 1, 1), (1, 1, 4, 1), (2, 3, 6, 1)], ids=str)
def test_any_mix_and_back(tmp_path, sizes, stacked):
    tied = stacked
    model = tiny_model("qwen3_moe", tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "whole", save_original_format=not stacked)
    whole = load_file(tmp_path / "whole/model.safetensors")
    layout = "tp={3}, EP={2},pp={0},fsdp={1}".format(*sizes)
    rs.reshard(tmp_path / "whole", tmp_path / "cut", layout, verify=True)
    for rank, place in enumerate(itertools.product(*map(range, sizes))):
        parts = {name: part_of(name, x, sizes, place, tied) for name, x in whole.items()}
        parts = {name: x for name, x in parts.items() if x is not None}
        state = {name: torch.empty(x.shape) for name, x in parts.items()}
        rst.load(state, tmp_path / "whole", layout=layout, rank=rank)
        assert all(torch.equal(state[name], x) for name, x in parts.items())
        if tied and sizes[3] > 1 and place[0] == sizes[0] - 1:
            parts["lm_head.weight"] = parts["model.embed_tokens.weight"]
        assert_holds(tmp_path / "cut" / shard_name(rank), parts)
    with safe_open(tmp_path / "cut" / shard_name(0), "pt") as file:
        assert json.loads(file.metadata()["restride"])["version"] == 1
    rs.reshard(tmp_path / "cut", tmp_path / "dcp", "ep=3,pp=4", format="dcp", verify=True)
    rs.reshard(tmp_path / "dcp", tmp_path / "back")
    assert_holds(tmp_path / "back/model.safetensors", whole)


def test_a_lost_stage_is_refused_and_so_is_another_ranks_tensor(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "whole")
    (reshard(tmp_path / "whole", tmp_path / "cut", "pp=2") / shard_name(1)).unlink()
    assert_refused(cli("reshard", tmp_path / "cut", tmp_path / "o", "--to", "full"), "rank 1 of 2")
    with pytest.raises(ValueError, match=r"rank 0 of pp=2 does not hold tensor 'model\.norm"):
        rst.load({"model.norm.weight": torch.empty(64)}, tmp_path / "whole", layout="pp=2", rank=0)


def test_optimizer_state_goes_with_its_layer_and_its_expert(tmp_path):
    names = [
        f"{prefix}layers.{layer}.mlp.experts.{expert}.w.weight{state}"
        for layer in range(2)
        for expert in range(2)
        for prefix, state in [
            ("model.", ""),
            ("optim.state.", ".exp_avg"),
            ("optim.state.", ".step"),
        ]
    ]
    tensors = {name: distinct(2, 2, start=4 * i) for i, name in enumerate(names)}
    output = reshard(save(tmp_path / "source", tensors), tmp_path / "out", "pp=2,ep=2")
    for rank in range(4):
        assert_holds(output / shard_name(rank), {k: tensors[k] for k in names[3 * rank :][:3]})


def test_own_rules_place_tensors(tmp_path):
    tensors = {f"h.{i}.moe": distinct(4, 2, 2, start=16 * i) for i in range(2)}
    source = save(tmp_path / "source", tensors | {"probe": distinct(3), "other": distinct(5)})
    rules = [{"match": "*.moe", "experts": True}, {"match": "probe", "stage": "first"}]
    (tmp_path / "rules").write_text(json.dumps(rules))
    output = reshard(source, tmp_path / "out", "pp=2,ep=2", "--rules", tmp_path / "rules")
    assert_holds(output / shard_name(3), {"h.1.moe": tensors["h.1.moe"][2:], "other": distinct(5)})


@pytest.mark.parametrize(
    ("shapes", "layout", "cause"),
    [
        ({"layers.0.w": (2, 2)}, "ep=2", "needs routed experts"),
        ({"layers.0.experts.w": (3, 2, 2)}, "ep=4", "more than the 3 experts"),
        ({"layers.0.experts.mlp.w1": (8, 2)}, "ep=2", "neither numbered nor its first dimension"),
        ({"layers.0.w": (2,), "layers.1.w": (2,)}, "pp=3", "a layer for each stage, and 2"),
        ({"w": (2,)}, "pp=400,ep=400", "too many ranks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_divided_is_refused(tmp_path, shapes, layout, cause):
    source = save(tmp_path / "source", {name: distinct(*shape) for name, shape in shapes.items()})
    assert_refused(cli("reshard", source, tmp_path / "out", "--to", layout), cause)
