"""Runs GPT-2 tensor-parallel from the output of `restride reshard`, and checks its logits.

usage: restride reshard openai-community/gpt2 out/gpt2-tp2 --to tp=2
       torchrun --nproc-per-node 2 gpt2_tensor_parallel.py out/gpt2-tp2 openai-community/gpt2
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.nn import functional

import restride.torch  # noqa: F401

# "The quick brown fox jumps over the lazy"
TOKENS = [464, 2068, 7586, 21831, 18045, 625, 262, 16931]


class Shard:
    """One rank's part of the model: some of the heads, of the MLP and of the vocabulary."""

    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        files = sorted(folder.glob("shard-*.safetensors"))
        if len(files) != dist.get_world_size():
            sys.exit(f"{folder} has {len(files)} shards; start that many ranks")
        stored = load_file(files[dist.get_rank()])
        # Old checkpoints also hold the causal mask.
        self.weights = {
            name.removeprefix("transformer."): weight
            for name, weight in stored.items()
            if not name.endswith(".attn.bias")
        }

    def norm(self, x: Any, name: str) -> Any:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(x, weight.shape, weight, bias)

    def widen(self, x: Any, name: str) -> Any:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def narrow(self, x: Any, name: str) -> Any:
        partial = x @ self.weights[f"{name}.weight"]
        dist.all_reduce(partial)
        return partial + self.weights[f"{name}.bias"]

    def logits(self, tokens: Any) -> Any:
        table, vocabulary = self.weights["wte.weight"], self.config["vocab_size"]
        step = -(-vocabulary // dist.get_world_size())
        own = tokens - step * dist.get_rank()
        x = table[own.clamp(0, len(table) - 1)] * ((own >= 0) & (own < len(table)))[:, None]
        dist.all_reduce(x)
        x = x + self.weights["wpe.weight"][: len(tokens)]

        head_size = self.config["n_embd"] // self.config["n_head"]
        for layer in (f"h.{number}" for number in range(self.config["n_layer"])):
            qkv = self.widen(self.norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
            heads = qkv.view(len(tokens), 3, -1, head_size).permute(1, 2, 0, 3)
            attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + self.narrow(attended.transpose(0, 1).flatten(1), f"{layer}.attn.c_proj")
            hidden = self.widen(self.norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
            x = x + self.narrow(functional.gelu(hidden, approximate="tanh"), f"{layer}.mlp.c_proj")

        # The pieces are uneven, strided views of the result.
        logits = torch.empty(len(tokens), vocabulary)
        dist.all_gather(list(logits.split(step, 1)), self.norm(x, "ln_f") @ table.T)
        return logits


def main(folder: str, model: str) -> None:
    dist.init_process_group("restride")
    shard = Shard(Path(folder))
    tokens = torch.tensor(TOKENS) % shard.config["vocab_size"]
    logits = shard.logits(tokens)
    if dist.get_rank() == 0:
        from transformers import GPT2LMHeadModel

        expected = GPT2LMHeadModel.from_pretrained(model)(tokens[None]).logits[0]
        torch.testing.assert_close(logits, expected, rtol=1e-5, atol=1e-4)
        difference = (logits - expected).abs().max()
        print(f"The logits match those of transformers, to within {difference:.1e}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
