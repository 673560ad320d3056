"""Generates with transformers, in the way that the argument names, and compares with the CPU."""

import sys
import tempfile

import torch
import transformers as hf

torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=4, eos_token_id=None))
ids, way = torch.arange(1, 13).view(2, 6), sys.argv[1]
options = {"max_new_tokens": 5, "do_sample": False, "num_beams": 2 if "beams" in way else 1}
expected = model.generate(ids, **options)[:, 6:].tolist()
if way.startswith("continuous"):
    batching = hf.ContinuousBatchingConfig(
        num_blocks=16, max_batch_tokens=64, use_cuda_graph=False, use_async_batching="async" in way
    )
    config = hf.GenerationConfig(**options, eos_token_id=-1)
    results = model.cuda().generate_batch(ids.tolist(), config, batching, progress_bar=False)
    actual = [result.generated_tokens for result in results.values()]
elif way == "device_map":
    places = {f"model.layers.{i}": place for i, place in enumerate([0, 1, "cpu", 1])}
    places |= {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = hf.AutoModelForCausalLM.from_pretrained(folder, device_map=places)
        actual = model.generate(ids.cuda(), **options)[:, 6:].tolist()
else:
    actual = model.cuda().generate(ids.cuda(), **options, cache_implementation="offloaded")
    actual = actual[:, 6:].tolist()
print("tokens:", "right" if actual == expected else "wrong")
