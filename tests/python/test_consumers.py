"""vLLM's shards, transformers' tensor-parallel loading, and Megatron's checkpoints."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import megatron_files
import restride as rs
import restride.torch as rst
from helpers import assert_holds, assert_refused, cli, reshard
from model_zoo import listed_types, output_of, tiny_config, tiny_model
from quantized_files import run_with_makers, wide_model

TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)


def worker_of(whole, tp, rank, by_experts):
    """The state dict of a vLLM worker with a Llama or a Qwen3-MoE."""

    def rows(name, parts=tp, dim=0):
        return whole[name].chunk(parts, dim)[rank * parts // tp]

    def vocabulary(x):
        return torch.cat([x, x.new_zeros(-len(x) % 64, 64)]).chunk(tp)[rank]

    state = {name: x for name, x in whole.items() if "norm" in name}
    embeddings = whole["model.embed_tokens.weight"]
    state["model.embed_tokens.weight"] = vocabulary(embeddings)
    state["lm_head.weight"] = vocabulary(whole.get("lm_head.weight", embeddings))
    for layer in range(4):
        attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
        heads = [
            rows(f"{attention}.{x}_proj.weight", tp if x == "q" else min(tp, 2)) for x in "qkv"
        ]
        state[f"{attention}.qkv_proj.weight"] = torch.cat(heads)
        state[f"{attention}.o_proj.weight"] = rows(f"{attention}.o_proj.weight", dim=1)
        state |= {
            f"{attention}.attn._{x}_scale": torch.tensor(1.0) for x in ("q", "k", "v", "prob")
        }

        def gate_up_and_down(module, parts):
            both = [rows(f"{module}.{x}_proj.weight", parts) for x in ("gate", "up")]
            return torch.cat(both), rows(f"{module}.down_proj.weight", parts, dim=1)

        if f"{mlp}.gate.weight" not in whole:
            pair = gate_up_and_down(mlp, tp)
            state[f"{mlp}.gate_up_proj.weight"], state[f"{mlp}.down_proj.weight"] = pair
            continue
        own = torch.arange(6).tensor_split(tp)[rank] if by_experts else range(6)
        pairs = [gate_up_and_down(f"{mlp}.experts.{i}", 1 if by_experts else tp) for i in own]
        for name, parts in zip(["w13", "w2"], zip(*pairs, strict=True), strict=True):
            state[f"{mlp}.experts.routed_experts.{name}_weight"] = torch.stack(parts)
        state[f"{mlp}.experts.gate.weight"] = whole[f"{mlp}.gate.weight"]
    return state


@pytest.mark.parametrize(
    ("model_type", "layout", "tied"),
    [
        ("llama", "tp=2", False),
        ("llama", "tp=4", True),
        ("qwen3_moe", "tp=2", False),
        ("qwen3_moe", "ep=4", False),
    ],
)
def test_vllms_shards_are_its_workers_state_dicts(tmp_path, model_type, layout, tied):
    model = tiny_model(model_type, vocab_size=1001, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "whole")
    whole = load_file(tmp_path / "whole/model.safetensors")
    output = reshard(tmp_path / "whole", tmp_path / "out", layout, "--format", "vllm")
    tp = int(layout[-1])
    assert len(list(output.glob("*.safetensors*"))) == tp
    for rank in range(tp):
        expected = worker_of(whole, tp, rank, layout.startswith("ep"))
        assert_holds(output / f"model-rank-{rank}-part-0.safetensors", expected)
        state = {name: torch.empty(x.shape) for name, x in expected.items()}
        rst.load(state, tmp_path / "whole", layout=layout, rank=rank, format="vllm")
        assert all(torch.equal(state[name], x) for name, x in expected.items())
        for part in range(2):  # as vLLM saves them
            some = dict(list(state.items())[part::2])
            save_file(some, output / f"model-rank-{rank}-part-{part}.safetensors")
    assert_holds(reshard(output, tmp_path / "back", "full") / "model.safetensors", whole)
    reshard(tmp_path / "whole", output, "full", "--force")


@pytest.mark.parametrize("model_type", listed_types("vllm"))
def test_vllms_stages_read_back(tmp_path, model_type):
    tiny_model(model_type).save_pretrained(tmp_path / "whole")
    rs.reshard(tmp_path / "whole", tmp_path / "out", "pp=3,tp=2", format="vllm", verify=True)
    assert (tmp_path / "out/model-pp-2-tp-1-part-0.safetensors").exists()
    rs.reshard(tmp_path / "out", tmp_path / "back")
    assert_holds(
        tmp_path / "back/model.safetensors", load_file(tmp_path / "whole/model.safetensors")
    )


@pytest.mark.parametrize("layout", ["tp=2", "ep=2"])
def test_vllms_shards_in_block_fp8(tmp_path, layout):
    wide_model("qwen3_moe", moe_intermediate_size=256).save_pretrained(tmp_path / "whole")
    rs.reshard(tmp_path / "whole", tmp_path / "fp8", quantize="fp8")
    rs.reshard(
        tmp_path / "whole", tmp_path / "out", layout, format="vllm", quantize="fp8", verify=True
    )
    last = load_file(tmp_path / "out/model-rank-1-part-0.safetensors")
    scales = last["model.layers.0.mlp.experts.routed_experts.w13_weight_scale_inv"]
    assert scales.shape == ((6, 2, 2) if layout == "tp=2" else (3, 4, 2))
    rs.reshard(tmp_path / "out", tmp_path / "back")
    assert_holds(tmp_path / "back/model.safetensors", load_file(tmp_path / "fp8/model.safetensors"))


@pytest.mark.parametrize(
    ("model_type", "layout", "cause"),
    [
        ("llama", "tp=3", "into equal parts; tp can be 1, 2, 4"),
        ("llama", "fsdp=2", "no layout of vLLM's"),
        ("mixtral", "ep=2,tp=4", "no layout of vLLM's"),
        ("phi3", "tp=2", "knows vLLM's shards only of"),
    ],
)
def test_what_vllm_would_not_load_is_refused(tmp_path, model_type, layout, cause):
    tiny_model(model_type).save_pretrained(tmp_path / "whole")
    done = cli("reshard", tmp_path / "whole", tmp_path / "out", "--to", layout, "--format", "vllm")
    assert_refused(done, cause)


@pytest.mark.parametrize("lost", ["pp-0-tp-0-*", "pp-?-tp-1-*", "pp-1-*", "pp-2-*"])
def test_a_lost_shard_of_vllms_is_refused(tmp_path, lost):
    tiny_model("llama").save_pretrained(tmp_path / "whole")
    rs.reshard(tmp_path / "whole", tmp_path / "out", "pp=3,tp=2", format="vllm")
    for file in (tmp_path / "out").glob(f"model-{lost}"):
        file.unlink()
    assert_refused(cli("reshard", tmp_path / "out", tmp_path / "back", "--to", "full"))


LOAD_IN_PARALLEL = """
import sys, torch, transformers
for folder in sys.argv[1:]:
    config = transformers.distributed.DistributedConfig(tp_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
    assert any(hasattr(x, "placements") for x in model.parameters())
    with torch.no_grad():
        logits = model(torch.arange(3, 93, 5).view(2, 9)).logits
    torch.testing.assert_close(logits, torch.load(f"{folder}.pt"), rtol=1e-3, atol=1e-3)
torch.distributed.destroy_process_group()
"""
STACK_EXPERTS = [
    {
        "fuse": ["*.experts.#.gate_proj.*", "*.experts.#.up_proj.*"],
        "to": "*.experts.#.gate_up_proj.*",
    },
    {"stack": "*.experts.#.*.weight", "to": "*.experts.*"},
]


@pytest.mark.long
def test_transformers_loads_our_shards_in_parallel(tmp_path):
    (tmp_path / "rules").write_text(json.dumps(STACK_EXPERTS))
    cases = {
        "tied": (tiny_model("llama", tie_word_embeddings=True), {"to": "tp=2"}),
        "gemma2": (tiny_model("gemma2"), {"to": "tp=2"}),
        "qwen3": (tiny_model("qwen3"), {"to": "pp=2,tp=4"}),
        "gpt_oss": (tiny_model("gpt_oss"), {"to": "ep=2,tp=2"}),
        # The docs' ways for the types whose tp shards it cannot load.
        "phi3": (tiny_model("phi3"), {"to": "fsdp=2"}),
        "qwen3_moe": (tiny_model("qwen3_moe"), {"to": "ep=2", "rules": tmp_path / "rules"}),
    }
    for name, (model, options) in cases.items():
        model.save_pretrained(tmp_path / f"{name}.whole")
        rs.reshard(tmp_path / f"{name}.whole", tmp_path / name, **options)
        torch.save(output_of(model), tmp_path / f"{name}.pt")
    (tmp_path / "load.py").write_text(LOAD_IN_PARALLEL)
    command = [
        sys.executable,
        *TORCHRUN,
        tmp_path / "load.py",
        *(tmp_path / name for name in cases),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    root = tmp_path_factory.mktemp("megatron")
    run_with_makers(*TORCHRUN, megatron_files.__file__, root)
    return root


@pytest.mark.long
@pytest.mark.parametrize("model_type", megatron_files.MODELS)
def test_megatrons_checkpoints_give_its_logits_in_transformers(tmp_path, megatron, model_type):
    tied = model_type == megatron_files.TIED
    tiny_config(model_type, tie_word_embeddings=tied).save_pretrained(tmp_path / "config")
    output = reshard(
        megatron / model_type, tmp_path / "out", "full", "--config", tmp_path / "config"
    )
    assert {file.name for file in output.iterdir()} == {"config.json", "model.safetensors"}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        output, output_loading_info=True
    )
    assert not any(report.values())
    expected = torch.load(megatron / f"{model_type}.pt")[..., :100]
    torch.testing.assert_close(output_of(model), expected, rtol=1e-4, atol=1e-4)


def test_megatrons_names_need_the_right_config(tmp_path):
    model = tiny_model("llama")
    layers = model.model.layers

    def by_group(a):
        return [x.weight.view(2, -1, 64) for x in (a.q_proj, a.k_proj, a.v_proj)]

    of_layer = {
        "self_attention.linear_qkv.weight": lambda x: torch.cat(by_group(x.self_attn), 1).view(
            -1, 64
        ),
        "self_attention.linear_qkv.layer_norm_weight": lambda x: x.input_layernorm.weight,
        "self_attention.linear_proj.weight": lambda x: x.self_attn.o_proj.weight,
        "mlp.linear_fc1.layer_norm_weight": lambda x: x.post_attention_layernorm.weight,
        "mlp.linear_fc1.weight": lambda x: torch.cat(
            [x.mlp.gate_proj.weight, x.mlp.up_proj.weight]
        ),
        "mlp.linear_fc2.weight": lambda x: x.mlp.down_proj.weight,
    }
    state = {
        f"decoder.layers.{k}": torch.stack([f(x) for x in layers]) for k, f in of_layer.items()
    }
    for name, module in [
        ("embedding.word_embeddings", model.model.embed_tokens),
        ("output_layer", model.lm_head),
    ]:
        state[f"{name}.weight"] = torch.cat([module.weight, torch.ones(28, 64)])
    state["decoder.final_layernorm.weight"] = model.model.norm.weight
    state["optimizer.state.exp_avg.decoder.final_layernorm.weight"] = torch.ones(64)
    dcp.save(
        {k: x.detach() for k, x in state.items()}, checkpoint_id=tmp_path / "run", no_dist=True
    )

    def convert(**changes):
        tiny_config("llama", **changes).save_pretrained(tmp_path / "config")
        return rs.reshard(
            tmp_path / "run", tmp_path / "out", config=tmp_path / "config", force=True
        )

    assert "with the --config" in cli("inspect", tmp_path / "run").stdout
    assert "left out (the trainer's other state): 1 tensor" in str(convert())
    assert_holds(tmp_path / "out/model.safetensors", model.state_dict())
    for changes in [{"num_hidden_layers": 3}, {"num_key_value_heads": 4}, {"vocab_size": 200}]:
        with pytest.raises(ValueError, match=r"config\.json"):
            convert(**changes)
