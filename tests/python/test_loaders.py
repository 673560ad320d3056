"""What other libraries save goes through shards, and their own loaders then open the whole."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from helpers import ROOT, assert_refused, cli, reshard, shard_name

pytestmark = pytest.mark.long
IDS = torch.arange(3, 12)[None]


def round_trip(source, tmp_path, layout="fsdp=3"):
    return reshard(reshard(source, tmp_path / "shards", layout), tmp_path / "full", "full")


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 101}
    config = transformers.LlamaConfig(
        num_attention_heads=4, num_key_value_heads=2, **sizes, **options
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_transformers_parts(tmp_path, variant):
    model = llama()
    model.save_pretrained(tmp_path / "source", max_shard_size="20kB", variant=variant)
    merged = round_trip(tmp_path / "source", tmp_path, "fsdp=2,tp=2")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(merged, variant=variant)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


def test_transformers_with_weights_that_the_config_names(tmp_path):
    model, source = llama(), tmp_path / "source"
    model.save_pretrained(source)
    (source / "model.safetensors").rename(source / "w.safetensors")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(
        json.dumps(config | {"transformers_weights": "w.safetensors"})
    )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(round_trip(source, tmp_path, "tp=2"))
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("name", "dtype"), [("google-t5/t5-small", "float16"), ("distilbert/distilgpt2", "bfloat16")]
)
def test_a_cast_of_a_hub_model_gives_what_transformers_would_load(tmp_path, name, dtype):
    output = reshard(name, tmp_path / "out", "full", "--dtype", dtype)
    ours = transformers.AutoModel.from_pretrained(output).state_dict()
    theirs = transformers.AutoModel.from_pretrained(name, dtype=dtype).state_dict()
    assert ours.keys() == theirs.keys()
    assert all(ours[k].dtype == x.dtype and torch.equal(ours[k], x) for k, x in theirs.items())
    assert transformers.AutoTokenizer.from_pretrained(output)("a test").input_ids


def test_our_list_of_what_stays_in_float32_is_transformers_own():
    from transformers.models.auto import configuration_auto as auto

    listed = {
        model_type: {*family.get("always", ()), *family.get("in_float16", ())}
        for family in json.loads((ROOT / "src/checkpoint/models/float32.json").read_text())
        for model_type in family.get("model_types", ())
    }
    found = {}
    for model_type in auto.CONFIG_MAPPING_NAMES:
        name = auto.model_type_to_module_name(model_type)
        path = Path(transformers.__file__).parent / f"models/{name}/modeling_{name}.py"
        lists = (
            re.findall(r"_keep_in_fp32_modules\w* = \[(.*?)\]", path.read_text(), re.S)
            if path.exists()
            else []
        )
        if names := set(re.findall(r'"(.*?)"', "".join(lists))) - {"e_score_correction_bias"}:
            found[model_type] = names
    assert listed == found and "t5" in found


def test_peft_with_several_adapters(tmp_path):
    import peft

    def lora():
        return peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)

    model = peft.get_peft_model(llama(), lora())
    model.add_adapter("other", lora())
    model.save_pretrained(tmp_path / "source")
    merged = round_trip(tmp_path / "source", tmp_path)
    for adapter, folder in [("default", merged), ("other", merged / "other")]:
        model.set_adapter(adapter)
        loaded = peft.PeftModel.from_pretrained(llama(), folder)
        assert torch.equal(loaded(IDS).logits, model.eval()(IDS).logits)


def test_the_ranks_of_a_peft_model_add_up(tmp_path):
    import peft
    from safetensors.torch import save_model

    options = {"r": 4, "lora_alpha": 4, "init_lora_weights": False}
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear", **options))
    model.config.save_pretrained(tmp_path)
    save_model(model, tmp_path / "model.safetensors")
    shards = reshard(tmp_path, tmp_path / "tp", "tp=2")

    def linear(weights, name, x):
        prefix = f"base_model.model.model.layers.1.mlp.{name}"
        a, b = (weights[f"{prefix}.lora_{side}.default.weight"] for side in "AB")
        return x @ (weights[f"{prefix}.base_layer.weight"] + b @ a).T

    x, total = torch.randn(5, 32), 0
    for rank in range(2):
        own = load_file(shards / shard_name(rank))
        hidden = torch.nn.functional.silu(linear(own, "gate_proj", x)) * linear(own, "up_proj", x)
        assert hidden.shape == (5, 24)
        total = total + linear(own, "down_proj", hidden)
    torch.testing.assert_close(total, model.base_model.model.model.layers[1].mlp(x))


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_diffusers_pipeline(tmp_path, variant):
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(8, block_out_channels=(32, 32), layers_per_block=1, **blocks)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(10))
    pipeline.save_pretrained(tmp_path / "source", max_shard_size="500kB", variant=variant)
    assert len(list((tmp_path / "source/unet").glob("*.safetensors"))) > 2

    def image(pipeline):
        generator = torch.Generator().manual_seed(0)
        return pipeline(generator=generator, num_inference_steps=2, output_type="np").images

    merged = round_trip(tmp_path / "source", tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(merged, variant=variant)
    torch.testing.assert_close(loaded.unet.state_dict(), unet.state_dict(), rtol=0, atol=0)
    # PyTorch's kernels round by their operands' alignment, which a mapped file changes.
    torch.testing.assert_close(image(loaded), image(pipeline), rtol=0, atol=1e-5)


@pytest.mark.parametrize("layout", ["fsdp=3", "tp=2"])
def test_sentence_transformers_from_the_hub_and_with_a_dense_head(tmp_path, layout):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A tensor moves.", "Rain."]
    model = SentenceTransformer(name)
    loaded = SentenceTransformer(str(round_trip(name, tmp_path / "hub", layout)))
    assert (loaded.encode(texts) == model.encode(texts)).all()

    model = SentenceTransformer(modules=[model[0], model[1], Dense(384, 16), model[2]])
    model.save(str(tmp_path / "source"))
    loaded = SentenceTransformer(str(round_trip(tmp_path / "source", tmp_path, layout)))
    assert (loaded.encode(texts) == model.encode(texts)).all()


SAVE_WITH_DCP = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp, transformers
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
dist.init_process_group("gloo")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
layouts = {"hsdp": ((2, 2), [Shard(0), Replicate()]), "fsdp": ((4,), [Shard(0)])}
for name, (shape, placements) in layouts.items():
    mesh = init_device_mesh("cpu", shape)
    state = {k: distribute_tensor(x, mesh, placements) for k, x in model.state_dict().items()}
    writer = dcp.HuggingFaceStorageWriter(f"{sys.argv[1]}-{name}", save_distributed=True)
    dcp.save(state, storage_writer=writer)
dist.barrier()
os._exit(0)  # Gloo's threads can abort the interpreter's shutdown
"""


def test_dcps_shards_of_a_real_model_with_ranks_that_are_silent_or_lost(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "save.py").write_text(SAVE_WITH_DCP)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=4"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, tmp_path / "save.py", tmp_path / "model"], env=env, check=True)
    for name in ("hsdp", "fsdp"):
        model.config.save_pretrained(source := tmp_path / f"model-{name}")
        assert "'config.json' confirms" in cli("inspect", source).stdout
        loaded = transformers.AutoModelForCausalLM.from_pretrained(
            reshard(source, tmp_path / name, "full")
        )
        assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    (source / shard_name(3)).unlink()
    assert_refused(cli("inspect", source), "a shard is missing")
    (source / "config.json").unlink()
    assert_refused(cli("inspect", source), "is not the last shard")


def test_the_example_of_fp8_changes_a_hub_models_logits_little(tmp_path):
    command = [sys.executable, ROOT / "examples/quantize_and_shard.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 0 < float(re.search(r"KL divergence: (\S+)", done.stdout)[1]) < 0.05
