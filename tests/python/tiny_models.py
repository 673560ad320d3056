"""Unedited models from transformers, as small as they go."""

import torch
import transformers

TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONFIGS = {
    "Llama": TEXT,
    "Qwen3Moe": TEXT | EXPERTS,
    "Gemma": TEXT,
    "ViT": {
        "image_size": 16,
        "patch_size": 4,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    },
    "Swin": {
        "image_size": 16,
        "patch_size": 2,
        "embed_dim": 16,
        "window_size": 2,
        "depths": [2, 1],
        "num_heads": [2, 2],
        "drop_path_rate": 0.0,
    },
}


def tiny_model(name):
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**CONFIGS[name])
    task = "CausalLM" if "vocab_size" in CONFIGS[name] else "ImageClassification"
    model = getattr(transformers, f"{name}For{task}")(config)
    with torch.no_grad():
        for parameter in model.parameters():  # norms start as ones, and biases as zeros
            parameter.add_(torch.randn_like(parameter) / 8)
    return model


def batch_for(name, size=2, length=12):
    torch.manual_seed(length)
    if "vocab_size" in CONFIGS[name]:
        tokens = torch.randint(64, (size, length))
        return {"input_ids": tokens, "labels": tokens.clone()}
    return {"pixel_values": torch.randn(size, 3, 16, 16), "labels": torch.randint(2, (size,))}


def logits_and_gradients(model, batch, device="cpu"):
    model.zero_grad()
    output = model(**{key: x.to(device) for key, x in batch.items()})
    if output.loss.requires_grad:
        output.loss.backward()
    gradients = [x.grad for x in model.parameters() if x.grad is not None]
    return [x.detach().cpu() for x in (output.logits, output.loss, *gradients)]
