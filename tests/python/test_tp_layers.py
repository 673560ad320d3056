"""Under tp a layer is cut whole, with all that belongs to its weights, or it is refused."""

import json

import pytest

from helpers import assert_holds, assert_refused, cli, distinct, save, shard_name

LLAMA = {"model_type": "llama", "hidden_size": 8, "num_attention_heads": 4}
BERT = {"model_type": "bert", "hidden_size": 24, "num_attention_heads": 12}
Q, DOWN = "layers.0.self_attn.q_proj", "layers.0.mlp.down_proj"


@pytest.fixture
def run(tmp_path):
    def run(shapes, config=None, rules=None, tp=2):
        source = save(tmp_path / "source", {k: distinct(*v) for k, v in shapes.items()}, config)
        (tmp_path / "rules.json").write_text(json.dumps(rules))
        flags = ["--rules", tmp_path / "rules.json"] if rules else []
        return cli("reshard", source, tmp_path / "out", "--to", f"tp={tp}", "--force", *flags)

    return run


@pytest.mark.parametrize(
    "rules",
    [
        None,
        [
            {"match": [f"model.{Q}.weight", "lm_head.weight"], "dim": 0},
            {"match": f"model.{DOWN}.weight", "dim": 1},
            {"match": "*", "dim": None},
        ],
    ],
    ids=["built in", "own"],
)
def test_state_adapters_and_prefixed_names_are_cut_as_their_weight(tmp_path, run, rules):
    dims = {
        f"model.model.{Q}.base_layer.weight": ((8, 8), 0),
        f"model.model.{Q}.lora_A.default.weight": ((2, 8), None),
        f"model.model.{Q}.lora_B.default.weight": ((8, 2), 0),
        f"model._orig_mod.model.{DOWN}.weight": ((8, 6), 1),
        f"model.model.{DOWN}.lora_A.weight": ((2, 6), 1),
        f"model.model.{DOWN}.lora_B.weight": ((8, 2), None),
        "model.lm_head.weight": ((10, 8), 0),
        "model.model.norm.weight": ((8,), None),
        f"optim.state.model.{Q}.weight.exp_avg": ((8, 8), 0),
        f"optim.state.model.{Q}.weight.step": ((), None),
        f"optim.state.model.{Q}.lora_B.default.weight.exp_avg_sq": ((8, 2), 0),
        f"optim.state.model.{DOWN}.weight.row_var": ((8, 1), None),
        f"optim.state.model.{DOWN}.weight.col_var": ((1, 6), 1),
        "optim.state.lm_head.weight.momentum_buffer": ((10, 8), 0),
    }
    done = run({name: shape for name, (shape, _) in dims.items()}, LLAMA, rules)
    assert "replicated over tp: 5 tensors" in done.stdout, done.stderr
    assert "'model.model.norm.weight'" in done.stdout
    expected = {
        name: distinct(*shape) if dim is None else distinct(*shape).chunk(2, dim)[1]
        for name, (shape, dim) in dims.items()
    }
    assert_holds(tmp_path / "out" / shard_name(1), expected)


ATTENTION = "encoder.layer.0.attention"
SCALED = {f"{Q}.weight": (768, 256), f"{Q}.weight_scale_inv": (6, 2)}
ONLY_Q = {"match": "*.q_proj.weight", "dim": 0}


@pytest.mark.parametrize(
    ("shapes", "config", "rules", "cause"),
    [
        (
            {
                f"{ATTENTION}.self.Wqkv.weight": (72, 24),
                f"{ATTENTION}.output.dense.weight": (24, 24),
            },
            BERT,
            None,
            "Wqkv",
        ),
        (
            {f"{ATTENTION}.self.query.weight": (12, 24)},
            BERT | {"pruned_heads": {"0": [0, 1, 2, 3, 4, 5]}},
            None,
            "heads of 1, and the config's have 2",
        ),
        ({f"vision_tower.{Q}.weight": (8, 8)}, LLAMA, None, "not the language model's"),
        ({f"{Q}.weight": (8, 8), "layers.0.self_attn.sinks": (4,)}, LLAMA, None, "sinks"),
        ({f"{Q}.weight": (8, 8), "layers.0.ffn.w1.weight": (6, 8)}, LLAMA, None, "ffn.w1"),
        ({f"{Q}.weight": (8, 8), "optim.state.0.exp_avg": (8, 8)}, LLAMA, None, "does not name"),
        ({f"{DOWN}.weight": (8, 8), f"{DOWN}.weight.exp_avg_sq_row": (8,)}, LLAMA, None, "sq_row"),
        (
            {f"{Q}.weight": (36, 48)},
            {"hidden_size": 48, "num_attention_heads": 12},
            [ONLY_Q | {"heads": "num_attention_heads"}],
            "heads of 3, and the config's have 4",
        ),
        (
            {f"{Q}.weight": (8, 8), "layers.0.self_attn.k_proj.weight": (8, 8)},
            None,
            [ONLY_Q],
            "k_proj",
        ),
        ({f"{Q}.weight": (8, 8), f"{Q}.bias": (8,)}, None, [ONLY_Q], "q_proj.bias"),
        (SCALED, None, [ONLY_Q], "weight_scale_inv"),
        (SCALED, None, [ONLY_Q, {"match": "*", "dim": None}], "its scales"),
        (SCALED, None, [ONLY_Q, {"match": "*", "dim": 1}], "cut both alike"),
        (SCALED, None, [{"match": "*", "dim": 0}], "6 blocks of 128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_half_a_cut_is_refused(tmp_path, run, shapes, config, rules, cause):
    assert_refused(run(shapes, config, rules, tp=4), cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("tp", "heads", "rows"), [(3, {}, 256), (4, {"heads": 6}, 256)])
def test_own_rules_may_cut_whole_blocks(tmp_path, run, tp, heads, rows):
    assert run(SCALED, None, [{"match": "*", "dim": 0} | heads], tp).returncode == 0
    expected = {f"{Q}.weight": distinct(768, 256)[rows : 2 * rows]}
    expected[f"{Q}.weight_scale_inv"] = distinct(6, 2)[2:4]
    assert_holds(tmp_path / "out" / shard_name(1), expected)


def test_an_empty_config_is_not_called_missing(tmp_path, run):
    shapes = {f"model.{Q}.weight": (8, 8)}
    assert_refused(run(shapes), "config.json", "is missing")
    (tmp_path / "source/config.json").touch()
    assert_refused(run(shapes), "config.json", "holds no JSON object")
