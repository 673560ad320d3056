"""Whole models from transformers under torch.compile, with restride's backend and with Inductor."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

import restride as rs
from restride._bench.cold import wait_for_idle_workers
from restride._bench.measure import Row, Settings, Work, race, seconds_of

BACKENDS = {"restride": "restride", "torch.compile": "inductor"}
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "RESTRIDE_CACHE_DIR")


def _model(name: str, device: str, quick: bool) -> tuple[Any, dict[str, Any]]:
    torch.manual_seed(0)
    on_gpu = device != "cpu"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    if name == "Llama":
        width, batch, length = (64, 1, 8) if quick else (1024, 8, 1024) if on_gpu else (256, 2, 256)
        config = transformers.LlamaConfig(
            vocab_size=4096,
            hidden_size=width,
            intermediate_size=width * 11 // 4,
            num_hidden_layers=1 if quick else 4,
            num_attention_heads=8,
            num_key_value_heads=2,
            use_cache=False,
        )
        model = transformers.LlamaForCausalLM(config)
        inputs = {"input_ids": torch.randint(4096, (batch, length), device=device)}
    else:
        width, batch, side = (8, 1, 56) if quick else (96, 64, 224) if on_gpu else (48, 2, 224)
        config = transformers.SwinConfig(
            image_size=side, embed_dim=width, depths=[2, 2], num_heads=[2, 4], drop_path_rate=0.0
        )
        model = transformers.SwinForImageClassification(config)
        inputs = {"pixel_values": torch.randn(batch, 3, side, side, device=device, dtype=dtype)}
    return model.to(device, dtype), inputs


def _step(model: Any, inputs: dict[str, Any], trains: bool) -> Any:
    with torch.set_grad_enabled(trains):
        logits = model(**inputs).logits
    if trains:
        model.zero_grad()
        logits.backward(logits.detach())
    if logits.is_cuda:
        torch.cuda.synchronize()
    return logits.detach()


def _first_result_seconds(name: str, mode: str, device: str, backend: str) -> float:
    model, inputs = _model(name, device, quick=False)
    _step(model.train(mode == "training"), inputs, mode == "training")  # loads PyTorch's kernels
    return seconds_of(
        lambda: _step(torch.compile(model, backend=backend), inputs, mode == "training")
    )


def _in_a_new_process(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, "-m", __name__, *arguments],
            env=os.environ | dict.fromkeys(CACHES, cache),
            stdout=subprocess.PIPE,
            check=True,
        )
    return float(done.stdout.split()[-1])


def _rested_seconds(work: Work) -> float:
    wait_for_idle_workers()
    return seconds_of(work)


def run(settings: Settings, device: str = "cpu") -> Iterator[Row]:
    backends = BACKENDS if settings.compile else {"restride": "restride"}
    for name in ("Llama",) if settings.quick else ("Llama", "Swin"):
        for mode in ("inference",) if settings.quick else ("inference", "training"):
            model, inputs = _model(name, device, settings.quick)
            model.train(mode == "training")
            torch.compiler.reset()
            ways = {way: torch.compile(model, backend=own) for way, own in backends.items()}
            steps: dict[str, Any] = {
                way: partial(_step, own, inputs, mode == "training")
                for way, own in (ways | {"torch": model}).items()
            }
            ours, theirs = steps["restride"]().float(), steps["torch"]().float()
            if not (ours - theirs).norm() <= (1e-4 if device == "cpu" else 0.03) * theirs.norm():
                raise rs.Error(f"bench: restride's result for {name!r} differs from the reference")
            timings = race(steps, 3 if settings.quick else 15, _rested_seconds)
            notes = {
                f"{way}'s first result ms": 1e3 * _in_a_new_process(name, mode, device, backend)
                for way, backend in backends.items()
                if not settings.quick
            }
            yield Row(f"{name}, {mode}", timings, "torch", notes=notes)


if __name__ == "__main__":
    print(_first_result_seconds(*sys.argv[1:]))
