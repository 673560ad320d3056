"""The output is the whole model, under the names that its loader looks for, or there is none."""

import json
import os

import pytest
import torch

from helpers import (
    add_files,
    assert_holds,
    assert_refused,
    cli,
    distinct,
    reshard,
    save,
    save_parts,
    shard_name,
    snapshot,
)
from servers import hub_of

A, B = {"a": distinct(4, 3)}, {"b": distinct(5, start=12)}
COMPANIONS = ["config.json", "tokenizer.model.v3", "bpe.codes", "modeling_x.py"]
COMPANIONS += ["additional_chat_templates/tool_use.jinja"]
WANTED = [*COMPANIONS, "1_Pooling/config.json", "MODEL_LICENSE", "training_args.bin", "é [1].txt"]
WANTED += ["3_Other/pytorch_model.bin", "speech_tokenizer.onnx", "model.non_ema.bin"]
LEFT = {
    "other copies of the weights": [
        *["consolidated.safetensors", "model.fp16.safetensors", "onnx/model.onnx", "tf_model.h5"],
        *["pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json"],
        "2_Dense/pytorch_model.bin",
    ],
    "training checkpoints": ["checkpoint-500/model.safetensors", "best/trainer_state.json"],
    "version control": [".git/HEAD", ".gitattributes"],
    "caches": [".cache/huggingface/x", "__pycache__/x.pyc", "._model.safetensors"],
}


@pytest.fixture
def source(tmp_path):
    folder = add_files(tmp_path / "source", *WANTED, *(x for names in LEFT.values() for x in names))
    save(folder, A, {"dtype": "float32"})
    save(folder, B, name="mtp.safetensors")
    save(folder / "2_Dense", B)
    return folder


def assert_whole(output, source, report):
    weights = {"model.safetensors": A, "mtp.safetensors": B, "2_Dense/model.safetensors": B}
    written = snapshot(output)
    assert sorted(written) == sorted([*WANTED, *weights])
    assert all(written[name] == (source / name).read_bytes() for name in WANTED)
    for name, tensors in weights.items():
        assert_holds(output / name, tensors)
    for reason, names in LEFT.items():
        (line,) = [line for line in report.splitlines() if f"left behind ({reason})" in line]
        assert all(f"'{name.split('/')[0]}" in line for name in names)


def test_everything_comes_along_and_the_report_names_the_rest(tmp_path, source):
    (source / "2_Normalize").mkdir()
    (source / "MODEL_LICENSE").chmod(0o600)
    done = cli("reshard", source, tmp_path / "shards", "--to", "fsdp=2", "--verify")
    assert f"in 3 tensors and {len(WANTED)} other files" in done.stdout
    assert "replicated, as one file for all ranks: '2_Dense/model'" in done.stdout
    output = reshard(tmp_path / "shards", tmp_path / "full", "full")
    assert_whole(output, source, done.stdout)
    assert (output / "2_Normalize").is_dir()
    assert (output / "MODEL_LICENSE").stat().st_mode & 0o777 == 0o600


def test_a_hub_name_gives_what_its_folder_would(tmp_path, source):
    with hub_of({"main": snapshot(source)}, tmp_path / "cache") as (env, fetched):
        done = cli("reshard", "a/b", tmp_path / "out", "--to", "full", env=env)
    assert done.returncode == 0, done.stderr
    assert_whole(tmp_path / "out", source, done.stdout)
    assert fetched == set(snapshot(tmp_path / "out"))
    env["HF_HUB_OFFLINE"] = "1"
    done = cli("reshard", "a/b", tmp_path / "offline", "--to", "full", env=env)
    assert "only cached files" in done.stdout
    assert set(snapshot(tmp_path / "offline")) == fetched


def test_a_lone_file_takes_only_what_is_surely_its_own(tmp_path, source):
    done = cli("reshard", source / "mtp.safetensors", tmp_path / "out", "--to", "full")
    assert sorted(snapshot(tmp_path / "out")) == sorted([*COMPANIONS, "model.safetensors"])
    assert_holds(tmp_path / "out/model.safetensors", B)
    assert "'MODEL_LICENSE'" in done.stdout.split("left behind")[1]


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("named", ["", "-00002-of-00002.safetensors"])
@pytest.mark.parametrize(
    "stem", ["model", "diffusion_pytorch_model", "diffusion_pytorch_model.fp16"]
)
def test_parts_merge_under_their_own_stem_also_through_shards(tmp_path, stem, named, index):
    source = save_parts(tmp_path / "source", [A, B], stem, index)
    shards = reshard(source / (named and stem + named), tmp_path / "shards", "fsdp=2")
    assert sorted(os.listdir(shards)) == [shard_name(0), shard_name(1)]
    merged = reshard(shards, tmp_path / "full", "full")
    assert os.listdir(merged) == [f"{stem}.safetensors"]
    assert_holds(merged / f"{stem}.safetensors", A | B)


def test_parts_that_count_from_0_and_a_file_that_only_the_index_names(tmp_path):
    names = {"a": "model-00000-of-00001.safetensors", "b": "mtp.safetensors"}
    source = save(tmp_path / "source", A, name=names["a"])
    assert_holds(reshard(source, tmp_path / "part", "full") / "model.safetensors", A)
    save(source, B, name=names["b"])
    save(source, {"a": distinct(1)}, name="model-00001-of-00007.safetensors")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    done = cli("reshard", source, tmp_path / "out", "--to", "full")
    assert "left behind (not in the index): 'model-00001-of-00007.safetensors'" in done.stdout
    assert_holds(tmp_path / "out/model.safetensors", A | B)


def test_the_same_weights_twice_are_taken_once(tmp_path):
    source = save(save_parts(tmp_path / "source", [A, B]), A | B)
    for _ in range(2):
        reshard(source, source / "shards", "fsdp=2", "--force")
    save(source / "ema", {"a": A["a"] + 1} | B)
    (source / "loop").symlink_to(".")
    output = reshard(source, tmp_path / "out", "full")
    assert sorted(snapshot(output)) == ["ema/model.safetensors", "model.safetensors"]


@pytest.mark.parametrize("entry", ["w.safetensors", "w.safetensors.index.json"])
@pytest.mark.parametrize("stem", ["w", "model"], ids=["there", "stale"])
def test_the_file_that_the_config_names_is_written(tmp_path, entry, stem):
    source = save(tmp_path / "source", A, {"transformers_weights": entry}, f"{stem}.safetensors")
    merged = reshard(reshard(source, tmp_path / "shards", "fsdp=2"), tmp_path / "full", "full")
    assert set(os.listdir(merged)) == {"config.json", "w.safetensors", entry}
    assert_holds(merged / "w.safetensors", A)


def test_each_network_of_a_pipeline_is_sharded_and_cast(tmp_path):
    source = add_files(tmp_path / "source", "model_index.json", "scheduler/scheduler_config.json")
    save(source / "unet", A, {}, "diffusion_pytorch_model.safetensors")
    save(source / "text_encoder", B, {"dtype": "float32"})
    shards = reshard(source, tmp_path / "shards", "fsdp=2", "--dtype", "bf16")
    assert_holds(shards / "unet" / shard_name(1), {"a": A["a"][2:].bfloat16()})
    assert json.loads((shards / "text_encoder/config.json").read_text()) == {"dtype": "bfloat16"}
    assert sorted(snapshot(reshard(shards, tmp_path / "full", "full"))) == sorted(snapshot(source))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["checkpoint-5/model.safetensors"], "such as 'checkpoint-5/'"),
        (["pytorch_model.bin", "2_Dense/model.safetensors"], "nor a pickle"),
    ],
)
def test_weights_further_in_do_not_pass_for_the_model(tmp_path, names, cause):
    source = add_files(tmp_path / "source", *names)
    save((source / names[-1]).parent, A)
    assert_refused(cli("reshard", source, tmp_path / "out", "--to", "full"), cause)


CONFIG = {"model_type": "other", "vocab_size": 1001, "hidden_size": 8, "num_hidden_layers": 2}
MODEL = {"model.embed_tokens.weight": distinct(1001, 8), "model.norm.weight": distinct(8)}
MODEL |= {f"model.layers.{i}.mlp.up_proj.weight": distinct(12, 8, start=i) for i in range(2)}


def save_by_rank(folder, pieces, config):
    """`pieces` has each rank's names, and which of how many pieces of their rows it holds."""
    for rank, (names, piece, count) in pieces.items():
        steps = {name: -(-len(MODEL[name]) // count) for name in names}
        tensors = {k: MODEL[k][piece * n : (piece + 1) * n].clone() for k, n in steps.items()}
        info = {k: {"saved_offsets": [piece * n, 0][: MODEL[k].ndim]} for k, n in steps.items()}
        save(folder, tensors, config, shard_name(rank), DCP_SHARDING_INFO=json.dumps(info))
    return folder


@pytest.mark.parametrize(
    ("name", "content", "stem"),
    [
        ("config.json", {"_class_name": "UNet2DModel"}, "diffusion_pytorch_model"),
        ("adapter_config.json", {}, "adapter_model"),
    ],
)
def test_dcps_shards_merge_under_the_name_that_their_config_implies(tmp_path, name, content, stem):
    source = save_by_rank(tmp_path / "dcp", {i: (list(MODEL), i, 2) for i in range(2)}, None)
    (source / name).write_text(json.dumps(content))
    assert_holds(reshard(source, tmp_path / "full", "full") / f"{stem}.safetensors", MODEL)


def test_a_lost_last_shard_of_dcps(tmp_path):
    def run(names, config):
        source = tmp_path / f"{len(names)}{bool(config)}"
        save_by_rank(source, {rank: (names, rank, 4) for rank in range(3)}, config)
        return cli("reshard", source, f"{source}-out", "--to", "full", "--verify")

    assert_refused(run(list(MODEL), CONFIG), "1001", "753", "shard is missing")
    assert_refused(run(list(MODEL), None), "is not the last shard")
    report = run(["model.embed_tokens.weight"], None).stdout
    assert "shapes were inferred" in report and "would not show" in report


def test_ranks_of_dcps_that_wrote_nothing(tmp_path):
    replicated = {0: (list(MODEL), 0, 2), 2: (list(MODEL), 1, 2)}
    done = cli("inspect", save_by_rank(tmp_path / "config", replicated, CONFIG))
    assert "'config.json' confirms" in done.stdout

    bare = save_by_rank(tmp_path / "bare", replicated, None)
    assert_refused(cli("inspect", bare), shard_name(1), "--assume-complete")
    merged = reshard(bare, tmp_path / "vouched", "full", "--assume-complete")
    assert_holds(merged / "model.safetensors", MODEL)
    index = {"weight_map": dict.fromkeys(MODEL, "model-00001-of-00001.safetensors")}
    (bare / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_holds(reshard(bare, tmp_path / "indexed", "full") / "model.safetensors", MODEL)

    for lost in MODEL.keys() - {"model.norm.weight"}:
        rest = [name for name in MODEL if name != lost]
        stages = save_by_rank(tmp_path / lost, {0: (rest[:1], 0, 1), 2: (rest[1:], 0, 1)}, CONFIG)
        assert_refused(cli("inspect", stages), shard_name(1), "--assume-complete")
        (stages / "model.safetensors.index.json").write_text(json.dumps(index))
        assert_refused(cli("inspect", stages, "--assume-complete"), shard_name(1), lost)


@pytest.mark.parametrize(
    ("name", "shape", "fits"),
    [
        ("model.embed_tokens.weight", (753, 8), False),
        ("model.embed_tokens.weight", (1003, 8), False),
        ("model.embed_tokens.weight", (1024, 8), True),
        ("model.layers.1.mlp.up_proj.weight", (11, 8), False),
        ("model._orig_mod.model.layers.0.self_attn.k_proj.weight", (8, 8), False),
        ("model.layers.0.self_attn.k_proj.weight", (4, 8), True),
        ("vision.layers.0.self_attn.k_proj.weight", (8, 8), True),
    ],
)
def test_shapes_are_held_against_the_config(tmp_path, name, shape, fits):
    config = CONFIG | {"model_type": "llama", "intermediate_size": 12}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    done = cli("inspect", save(tmp_path, {name: torch.zeros(shape)}, config))
    if fits:
        assert done.returncode == 0, done.stderr
    else:
        assert_refused(done, "config.json", name, shape[0])
