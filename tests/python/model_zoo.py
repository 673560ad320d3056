"""A tiny random model of any type that transformers has."""

import json

import torch
import transformers
from transformers.models.auto import modeling_auto

from helpers import ROOT

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
LAYERS = 4
# Each goes into the configs that have its key. They differ, so that a wrong one shows.
SIZES = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": 100,
    "hidden_size n_embd d_model": 64,
    "num_hidden_layers n_layer num_layers num_decoder_layers": LAYERS,
    "num_attention_heads n_head num_heads": 4,
    "num_key_value_heads": 2,
    "head_dim d_kv": 16,
    "intermediate_size n_inner d_ff ffn_hidden_size intermediate_size_mlp": 80,
    "moe_intermediate_size expert_ffn_hidden_size": 24,
    "shared_expert_intermediate_size shared_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 40,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 6,
    "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts": 2,
    "n_group topk_group first_k_dense_replace num_dense_layers": 1,
    "q_lora_rank": 28,
    "kv_lora_rank": 20,
    "qk_rope_head_dim rotary_dim": 8,
    "qk_nope_head_dim": 10,
    "v_head_dim": 12,
    "index_n_heads indexer_n_heads index_num_heads swa_num_key_value_heads o_groups": 2,
    "index_head_dim indexer_head_dim swa_head_dim linear_head_dim hidden_size_per_layer_input": 16,
    "index_topk indexer_budget index_pool_size rel_extent": 32,
    "linear_num_heads linear_num_value_heads swa_num_attention_heads": 4,
    "linear_num_key_heads zero_expert_num n_layers_per_attn_res_block": 2,
    "linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size": 8,
    "mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size mamba_dt_rank": 8,
    "mamba_d_head mamba_head_dim": 16,
    "mamba_d_ssm": 128,
    "n_groups num_expert_group n_input_layers n_output_layers": 1,
    "o_lora_rank laurel_rank hc_lowrank loop_gate_rank gated_norm_rank router_hidden_size": 14,
    "first_dense_intermediate_size dense_intermediate_size mlp_only_intermediate_size": 88,
    "shared_experts_intermediate_size": 40,
    "max_position_embeddings n_positions": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SIZES = {key: size for keys, size in SIZES.items() for key in keys.split()}
MHA = {"num_key_value_heads": 4}
TOWER = {"hidden_size": 32, "embed_dim": 32, "intermediate_size": 36, "out_hidden_size": 64}
TOWER |= {"num_attention_heads": 2, "num_heads": 2, "num_hidden_layers": 2, "depth": 2}
TOWER |= {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
OWN = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": SECTIONS}},
    "qwen2_5_vl_text": {"rope_parameters": SECTIONS},
    "qwen2_vl_text": {"rope_parameters": SECTIONS},
    "glm4v_text": {"rope_parameters": SECTIONS},
    "glm4v_moe_text": {"rope_parameters": SECTIONS | {"mrope_section": [2, 1, 1]}},
    "cohere": {"use_qk_norm": True},
    "dory": {"n_recurrent_layers": 2},
    "youtu": {"pad_token_id": None},
    "mpt": {"n_heads": 4, "n_layers": 4},
    "laguna": {"num_attention_heads_per_layer": [4, 8, 8, 4]},
    "opt": {"word_embed_proj_dim": 64, "ffn_dim": 80},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 28,
        "swa_kv_lora_rank": 22,
        "swa_qk_nope_head_dim": 6,
        "swa_qk_rope_head_dim": 8,
        "swa_head_dim": 14,
        "swa_v_head_dim": 12,
    },
    "gemma3n_text": {"num_kv_shared_layers": 1, "intermediate_size": 80},
    "gemma4_text": {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "phi4_multimodal": {
        "vision_config": TOWER | {"image_size": 28, "crop_size": 28},
        "audio_config": TOWER
        | {"num_blocks": 1, "ext_pw_out_channel": 32, "nemo_conv_channels": 32}
        | {"depthwise_separable_out_channel": 32},
    },
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config):
    values = config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    options = {key: SIZES[key] for key in values if key in SIZES}
    for key, value in values.items():
        if isinstance(value, list) and len(value) == layers and layers > LAYERS:
            kinds = list(dict.fromkeys(value))  # every kind of layer stays
            options[key] = (kinds + kinds[-1:] * LAYERS)[:LAYERS]
    for key in getattr(config, "sub_configs", {}):
        nested = getattr(config, key)
        if key == "text_config":
            own = OWN.get(nested.model_type, {}) | {"model_type": nested.model_type}
            options[key] = _shrunk(nested) | own
        elif nested is not None:
            own = {key: size for key, size in TOWER.items() if key in nested.to_dict()}
            options[key] = own | {"model_type": nested.model_type}
    if "kv_lora_rank" in options:
        options |= MHA
        options.pop("head_dim", None)
    return options


def tiny_config(model_type, **changes):
    options = _shrunk(transformers.AutoConfig.for_model(model_type))
    return transformers.AutoConfig.for_model(
        model_type, **options | OWN.get(model_type, {}) | changes
    )


def randomize(model):
    with torch.no_grad():
        for parameter in model.parameters():  # norms start as ones, and biases as zeros
            parameter.add_(torch.randn_like(parameter) / 8)
    return model.eval()


def tiny_model(model_type, **changes):
    torch.manual_seed(0)
    config = tiny_config(model_type, **changes)
    auto = transformers.AutoModel
    if config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    elif model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        auto = transformers.AutoModelForImageTextToText
    elif model_type in CAUSAL:
        auto = transformers.AutoModelForCausalLM
    return randomize(auto.from_config(config))


def load_like(model, folder):
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return loaded


def output_of(model):
    tokens = torch.arange(3, 93, 5).view(2, 9)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=tokens, use_cache=False, **more)[0]


def listed_types(format=None):
    files = (ROOT / "src/checkpoint/models/rules").glob("*.json")
    families = [family for file in files for family in json.loads(file.read_text())]
    return sorted(
        name
        for family in families
        if family.get("format") == format
        for name in family.get("model_types", [])
    )


def types_with_a_plan():
    configs = transformers.CONFIG_MAPPING
    return [
        name
        for name in CAUSAL
        if configs[name].base_model_tp_plan or configs[name].base_model_ep_plan
    ]
