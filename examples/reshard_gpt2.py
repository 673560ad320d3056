"""Reshards GPT-2 for 4 ranks. Without the hub, it uses a small model of the same form.

usage: reshard_gpt2.py OUTPUT_FOLDER
"""

import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MODEL = "openai-community/gpt2"


def restride(*args: str) -> list[str]:
    return [sys.executable, "-m", "restride", *args]


def generate_model(folder: Path, layers: int = 2, width: int = 96, vocabulary: int = 1001) -> None:
    shapes: dict[str, tuple[int, ...]] = {
        "wte.weight": (vocabulary, width),
        "wpe.weight": (64, width),
    }
    linears = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    norms = ["ln_f"]
    for layer in range(layers):
        norms += [f"h.{layer}.ln_1", f"h.{layer}.ln_2"]
        for name, (inputs, outputs) in linears.items():
            shapes[f"h.{layer}.{name}.weight"] = (inputs * width, outputs * width)
            shapes[f"h.{layer}.{name}.bias"] = (outputs * width,)
    shapes |= {f"{norm}.{kind}": (width,) for norm in norms for kind in ("weight", "bias")}

    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    data = np.random.default_rng(0).normal(0, 0.02, end // 4).astype("<f4").tobytes()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    config = {
        "model_type": "gpt2",
        "n_embd": width,
        "n_head": 12,
        "n_layer": layers,
        "n_positions": 64,
        "vocab_size": vocabulary,
    }
    (folder / "config.json").write_text(json.dumps(config))


def main(output: str) -> int:
    print(f"Looking for {MODEL} (550 MB) in the hub's cache, or else on the hub.", flush=True)
    found = subprocess.run(restride("inspect", MODEL), stdout=subprocess.DEVNULL).returncode == 0
    with tempfile.TemporaryDirectory() as generated:
        if not found:
            print("The hub is out of reach; using a small generated GPT-2-shaped checkpoint.")
            generate_model(Path(generated))
        job = ["reshard", MODEL if found else generated, output, "--to", "fsdp=2,tp=2", "--verify"]
        if os.path.exists(output):
            job.append("--force")
        print("$ restride", shlex.join(job), flush=True)
        return subprocess.run(restride(*job)).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
