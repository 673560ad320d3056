"""Takes a model to block FP8 on 2 ranks and back, and reports how far its logits move.

usage: quantize_and_shard.py OUTPUT_FOLDER [MODEL]    (it needs PyTorch and transformers)
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import restride as rs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A large model does not fit on one GPU, so each layer is cut into parts, and every GPU keeps "
    "one of them. Storing the weights in eight bits halves the memory that they take, at the cost "
    "of a small error in each one."
)


def main(output: Path, name: str) -> None:
    shards, merged = output / "fp8-tp2", output / "bf16"
    print(rs.reshard(name, shards, "tp=2", quantize="fp8", force=True), end="\n\n")
    print(rs.reshard(shards, merged, "full", dtype="bf16", force=True), end="\n\n")

    tokens = AutoTokenizer.from_pretrained(merged)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        before, after = (
            AutoModelForCausalLM.from_pretrained(own, dtype=torch.float32)(tokens).logits[0]
            for own in (name, merged)
        )
    change = (after - before).abs()
    same = int((after.argmax(-1) == before.argmax(-1)).sum())
    divergence = (before.softmax(-1) * (before.log_softmax(-1) - after.log_softmax(-1))).sum(-1)
    print(f"change in the logits: mean {change.mean():.3f}, largest {change.max():.3f}")
    print(f"their own standard deviation: {before.std():.3f}")
    print(f"mean KL divergence: {divergence.mean():.4f}")
    print(f"the likeliest token is the same at {same} of {len(before)} positions")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) == 3 else MODEL)
