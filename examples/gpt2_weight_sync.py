"""Trains a GPT-2 with FSDP2, while a tensor-parallel server generates from each new version.

usage: restride reshard distilbert/distilgpt2 out/tp2 --to tp=2
       run="torchrun --standalone --nproc-per-node 2 gpt2_weight_sync.py"
       $run serve out/tp2 out/weights &
       $run train distilbert/distilgpt2 out/weights
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from gpt2_tensor_parallel import Shard
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers import AutoTokenizer, GPT2LMHeadModel

import restride.torch as rst

PROMPT, LESSON = "The fastest way to move a tensor is", " to touch each byte once."
VERSIONS = 4


def train(name: str, address: str) -> None:
    model, tokenizer = GPT2LMHeadModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    prompt, text = (torch.tensor([tokenizer.encode(x)]) for x in (PROMPT, PROMPT + LESSON))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    # These travel with the weights, for the server to check its own against.
    model.transformer.register_buffer("prompt_logits", torch.zeros(model.config.vocab_size))

    sender = rst.WeightSender(model, address, receivers=2)
    for _ in range(VERSIONS):
        model(text, labels=text).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model.transformer.prompt_logits.copy_(model(prompt).logits[0, -1])
        sender.send()


def serve(folder: str, address: str) -> None:
    shard, tokenizer = Shard(Path(folder)), AutoTokenizer.from_pretrained(folder)
    expected = torch.zeros(shard.config["vocab_size"])
    state = shard.weights | {"prompt_logits": expected}
    rank, version = dist.get_rank(), 0

    receiver = rst.WeightReceiver(state, address, layout="tp=2", rank=rank, select="transformer")
    while version < VERSIONS:
        version = receiver.receive(timeout=600)
        tokens = tokenizer.encode(PROMPT)
        logits = shard.logits(torch.tensor(tokens))[-1]
        torch.testing.assert_close(logits, expected, rtol=1e-5, atol=1e-4)
        for _ in tokenizer.encode(LESSON):
            tokens.append(int(shard.logits(torch.tensor(tokens))[-1].argmax()))
        if rank == 0:
            print(f"Version {version} has the trainer's logits: {tokenizer.decode(tokens)!r}")


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in ("train", "serve"):
        sys.exit(__doc__)
    dist.init_process_group("restride")
    (train if sys.argv[1] == "train" else serve)(*sys.argv[2:])
    dist.destroy_process_group()
