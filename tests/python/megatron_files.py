"""Has megatron-core save tiny models, and their logits, in a folder. Run it under torchrun."""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

TOKENS = torch.arange(3, 93, 5).view(2, 9)
EXPERTS = {"num_moe_experts": 6, "moe_ffn_hidden_size": 24}
SHARED = {"moe_shared_expert_intermediate_size": 40, "moe_shared_expert_gate": True}
MODELS = {
    "llama": {},
    "qwen2": {"add_qkv_bias": True},
    "qwen3": {"qk_layernorm": True, "hetereogenous_dist_checkpoint": True},
    "qwen2_moe": EXPERTS | SHARED | {"add_qkv_bias": True, "moe_router_pre_softmax": True},
    "qwen3_moe": EXPERTS | {"qk_layernorm": True, "moe_router_pre_softmax": True},
}
TIED = "qwen2"


def build(name, tp):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=4,
        hidden_size=64,
        num_attention_heads=4,
        num_query_groups=2,
        ffn_hidden_size=80,
        normalization="RMSNorm",
        layernorm_epsilon=1e-6,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tp,
        **MODELS[name],
    )
    layers = get_gpt_layer_local_spec(
        config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
    )
    options = {"position_embedding_type": "rope", "parallel_output": False}
    return GPTModel(
        config, layers, 128, 64, share_embeddings_and_output_weights=name == TIED, **options
    )


def main(root):
    # It asks CUDA for things that the CPU does not need.
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None  # it is left undefined without Transformer Engine
    tensor_parallel.get_cuda_rng_tracker = lambda: SimpleNamespace(fork=contextlib.nullcontext)
    torch.distributed.init_process_group("gloo")
    tp = torch.distributed.get_world_size()
    parallel_state.initialize_model_parallel(tp)
    for name in MODELS:
        torch.manual_seed(0)
        model = build(name, tp).eval()
        with torch.no_grad():
            for x in model.parameters():
                x.add_(torch.randn_like(x) / 8)
            future = torch.ones(1, 1, 9, 9).triu(1).bool()
            logits = model(TOKENS, torch.arange(9).expand(2, 9), future)
        (root / name).mkdir(exist_ok=True)
        dist_checkpointing.save(model.sharded_state_dict() | {"iteration": 7}, str(root / name))
        if torch.distributed.get_rank() == 0:
            torch.save(logits, root / f"{name}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
