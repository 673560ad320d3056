"""Serves GPT-2's token embeddings in 4 bits from four simulated devices, and compares sentences.

usage: gpt2_embeddings.py [FOLDER]    with model.safetensors and tokenizer.json; else from the hub
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import restride as rs
from restride.sparse import EmbeddingBagCollection, EmbeddingCollection, Table

SENTENCES = [
    "The ship left the harbour at dawn and sailed into a storm.",
    "Bake the bread for forty minutes, then let it cool.",
    "The central bank raised interest rates to slow inflation.",
    "Sailors lowered the boats as the waves broke over the deck.",
    "Knead the dough with flour and butter, and heat the oven.",
    "Investors sold bonds when the currency fell and prices rose.",
]


def directions(x: Any) -> Any:
    x = x - x.mean(0)
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def main(folder: Path) -> None:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = [tokenizer.encode(sentence).ids for sentence in SENTENCES]
    ids, lengths = np.concatenate(tokens), np.array([len(own) for own in tokens])
    stored = (folder / "model.safetensors", "wte.weight")

    exact = EmbeddingCollection([Table("tokens", stored)], rs.Mesh(["cpu"]))(ids, lengths)
    with rs.simulate(devices=4):
        mesh = rs.Mesh([f"sim:{i}" for i in range(4)])
        table = Table("tokens", stored, dtype="int4", pooling="mean", sharding="row_wise")
        bags = EmbeddingBagCollection([table], mesh)
        print(*bags.shards, sep="\n")
        print(f"Each device holds {rs.memory_allocated('sim:0') / 1e6:.1f} MB.")
        means = bags(ids, lengths, device="sim:3").numpy()
        rows = EmbeddingCollection([table], mesh)(ids, lengths)

    error = np.linalg.norm(rows - exact) / np.linalg.norm(exact)
    print(f"The rows of {len(ids)} tokens are within {error:.0%} of the float32 ones.")
    likeness = directions(means) @ directions(means).T - 2 * np.eye(len(SENTENCES))
    for sentence, nearest in zip(SENTENCES[:3], likeness.argmax(1), strict=False):
        print(f"\n{sentence}\n  is most like: {SENTENCES[nearest]}")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(__doc__)
    files = ["model.safetensors", "tokenizer.json"]
    main(
        Path(
            sys.argv[1]
            if sys.argv[1:]
            else snapshot_download("openai-community/gpt2", allow_patterns=files)
        )
    )
