"""The built-in rules, judged by their purpose: the ranks' results must add up to the model's."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from helpers import assert_refused, assert_same_bits, cli, reshard, shard_name

HEADS, HEAD = 6, 4
SIZES = {
    "hidden_size": HEADS * HEAD,
    "num_attention_heads": HEADS,
    "num_hidden_layers": 1,
    "vocab_size": 37,
}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = SIZES | {"intermediate_size": 14, "num_key_value_heads": 2, "head_dim": HEAD}
EXPERTS = GROUPED | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 20}
CONFIGS = {
    "gpt2": SIZES,
    "bert": SIZES | {"intermediate_size": 14},
    "llama": GROUPED | {"attention_bias": True, "mlp_bias": True},
    "mistral": GROUPED,
    "phi3": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 10},
    "qwen3_moe": EXPERTS,
}


def linear(weights, name, x, transposed=False, bias=True):
    def find(suffix):
        return next(
            (w.double() for key, w in weights.items() if key.endswith(f"{name}.{suffix}")), None
        )

    y = x @ (find("weight") if transposed else find("weight").T)
    return y + find("bias") if bias and find("bias") is not None else y


def attend(q, k, v):
    if q.numel() == 0:
        return q
    q, k, v = (x.unflatten(1, (-1, HEAD)).transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    return ((q @ k.mT).softmax(-1) @ v).transpose(0, 1).flatten(1)


def layer(family, w, x):
    """Attention plus MLP on one rank's weights, as a tensor-parallel rank computes its summand."""
    if family == "gpt2":
        attention = attend(*linear(w, "attn.c_attn", x, True).tensor_split(3, 1))
        hidden = linear(w, "mlp.c_fc", x, True).tanh()
        return linear(w, "attn.c_proj", attention, True, False) + linear(
            w, "mlp.c_proj", hidden, True, False
        )
    if family == "bert":
        attention = attend(*(linear(w, name, x) for name in ("query", "key", "value")))
        hidden = linear(w, "intermediate.dense", x).tanh()
        return linear(w, "attention.output.dense", attention, bias=False) + linear(
            w, "0.output.dense", hidden, bias=False
        )
    if family == "phi3":
        qkv = linear(w, "qkv_proj", x)
        queries = w["model.layers.0.self_attn.o_proj.weight"].shape[1]
        attention = attend(qkv[:, :queries], *qkv[:, queries:].tensor_split(2, 1))
        gate, up = linear(w, "gate_up_proj", x).tensor_split(2, 1)
    else:
        attention = attend(*(linear(w, f"{name}_proj", x) for name in "qkv"))
        gate, up = linear(w, "gate_proj", x), linear(w, "up_proj", x)
    return linear(w, "o_proj", attention, bias=False) + linear(
        w, "down_proj", gate.tanh() * up, bias=False
    )


@pytest.mark.parametrize("family", CONFIGS)
def test_ranks_add_up_to_the_model_and_merge_back(tmp_path, family):
    torch.manual_seed(0)
    auto = (
        transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(transformers.AutoConfig.for_model(family, **CONFIGS[family])).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    model.save_pretrained(folder := tmp_path / "source")
    whole = load_file(folder / "model.safetensors")
    x = torch.randn(5, HEADS * HEAD, dtype=torch.float64)

    for tp in (2, 3, 4, 8):
        folder = reshard(folder, tmp_path / f"tp{tp}", f"tp={tp}")
        ranks = [load_file(folder / shard_name(rank)) for rank in range(tp)]
        torch.testing.assert_close(sum(layer(family, w, x) for w in ranks), layer(family, whole, x))
        for name, tensor in whole.items():
            if tensor.shape[0] == SIZES["vocab_size"]:
                assert_same_bits(torch.cat([w[name] for w in ranks]), tensor)

    merged = reshard(reshard(folder, tmp_path / "both", "fsdp=3,tp=4"), tmp_path / "full", "full")
    ids = torch.arange(3, 10)[None]
    with torch.no_grad():
        assert torch.equal(auto.from_pretrained(merged).eval()(ids).logits, model(ids).logits)


def checkpoint(folder, config, tensors):
    save_file(tensors, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_too_few_key_value_heads_are_replicated(tmp_path):
    k = torch.arange(8.0).view(4, 2)
    config = {"model_type": "llama", "num_attention_heads": 8, "num_key_value_heads": 2}
    output = reshard(checkpoint(tmp_path, config, {"a.k_proj.weight": k}), tmp_path / "out", "tp=4")
    for rank, rows in enumerate([k[:2], k[:2], k[2:], k[2:]]):
        assert_same_bits(load_file(output / shard_name(rank))["a.k_proj.weight"], rows)


def test_experts_stacked_in_one_tensor(tmp_path):
    x = torch.arange(16.0).view(2, 4, 2)
    tensors = {"a.experts.gate_up_proj": x, "a.experts.down_proj": x + 100}
    output = reshard(
        checkpoint(tmp_path, {"model_type": "qwen3_moe"}, tensors), tmp_path / "out", "tp=2"
    )
    stored = load_file(output / shard_name(1))
    assert_same_bits(stored["a.experts.gate_up_proj"], x[:, [1, 3]])
    assert_same_bits(stored["a.experts.down_proj"], x[:, :, 1:] + 100)


@pytest.mark.parametrize("config", [None, {"model_type": "mamba"}])
def test_an_unknown_model_is_shown_rules_that_work(tmp_path, config):
    checkpoint(tmp_path, config, {"a.down_proj.weight": torch.ones(2, 4)})
    done = cli("reshard", tmp_path, tmp_path / "out", "--to", "tp=2")
    assert done.returncode == 1 and "config.json" in done.stderr and "--rules" in done.stderr
    assert not (tmp_path / "out").exists()
    reshard(tmp_path, tmp_path / "fsdp", "fsdp=2")

    (tmp_path / "rules").write_text(
        done.stderr[done.stderr.index('{"rules"') : done.stderr.index("]}") + 2]
    )
    output = reshard(tmp_path, tmp_path / "out", "tp=2", "--rules", tmp_path / "rules")
    assert load_file(output / shard_name(0))["a.down_proj.weight"].shape == (2, 2)


def test_rules_that_cut_nothing_get_a_warning(tmp_path):
    (tmp_path / "rules").write_text('[{"match": "w", "dim": null}, {"match": "*", "dim": 0}]')
    checkpoint(tmp_path, None, {"w": torch.ones(4)})
    done = cli("reshard", tmp_path, tmp_path / "out", "--to", "tp=2", "--rules", tmp_path / "rules")
    assert done.returncode == 0 and "no rule cut any tensor" in done.stderr


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"dim": 0}, 'needs "match"'),
        ({"match": "w"}, 'needs "dim"'),
        ({"match": "w", "dim": "0"}, 'needs "dim"'),
        ({"match": "w", "dim": 0, "haeds": 2}, "unknown key 'haeds'"),
        ({"match": "w", "dim": 2}, "no dimension 2"),
        ({"match": "w", "dim": 0, "heads": 0}, "positive number"),
        ({"match": "w", "dim": 0, "heads": 4}, "6 does not divide into 4 heads"),
        ({"match": "w", "dim": 0, "heads": 3, "groups": 2}, "3 heads do not divide into 2 groups"),
        ({"match": "w", "dim": 0, "segments": 4}, "4 equal segments"),
        ({"match": "w", "dim": 0, "segments": [2, 4]}, 'needs "heads"'),
        ({"match": "w", "dim": 0, "heads": "absent"}, 'lacks "absent"'),
        ({"match": "w", "dim": 0, "heads": "text.heads"}, "positive whole number"),
    ],
)
def test_bad_rules(tmp_path, rule, cause):
    checkpoint(tmp_path, {"text": {"heads": 1.5}}, {"w": torch.ones(6, 2)})
    (tmp_path / "rules.json").write_text(json.dumps([rule]))
    done = cli(
        "reshard",
        tmp_path,
        tmp_path / "new/out",
        "--to",
        "tp=2",
        "--rules",
        tmp_path / "rules.json",
    )
    assert_refused(done, ".json'", cause)
    assert not (tmp_path / "new").exists()
