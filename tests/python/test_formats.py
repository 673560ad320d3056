"""The suite that every format passes, and then what is particular to each."""

import argparse
import collections
import gc
import json
import os
import random
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import Partial, Shard

import restride as rs
import restride.torch as rst
from helpers import (
    DTYPES,
    ROOT,
    add_files,
    assert_holds,
    assert_same_bits,
    cli,
    distinct,
    random_bits,
    run_python,
    save,
    shard_name,
    snapshot,
)
from trainer_files import (
    STATE,
    WRITERS,
    as_rank,
    load_dcp,
    piece,
    quietly,
    save_dcp,
    sharded,
    without_checksums,
    write,
)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    return {name: write(name, folder / name) for name in WRITERS}


@pytest.fixture(params=WRITERS)
def source(request, sources):
    return sources[request.param]


def blank(state):
    return {name: torch.zeros(x.shape).to(x.dtype) for name, x in state.items()}


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same_bits(actual[name], tensor)


def read_all(source, **options):
    return {k: torch.from_dlpack(x[...]) for k, x in rs.Checkpoint(source, **options).items()}


def weights_of(source):
    return sorted(path for path in source.rglob("*") if path.is_file() and path.name != "latest")


def test_it_converts_to_any_layout(tmp_path, source):
    before = snapshot(source)
    assert rs.reshard(source, tmp_path / "full", verify=True, max_memory="1MiB").verified
    assert os.listdir(tmp_path / "full") == ["model.safetensors"]
    assert_holds(tmp_path / "full/model.safetensors", STATE)
    rs.reshard(source, tmp_path / "shards", "fsdp=4", verify=True)
    for rank in range(4):
        own = {name: piece(x, 0, 4, rank) if x.ndim else x for name, x in STATE.items()}
        assert_holds(tmp_path / "shards" / shard_name(rank), own)
    assert snapshot(source) == before


def test_stock_dcp_loads_what_it_becomes(tmp_path, source):
    rs.reshard(source, tmp_path / "out", "fsdp=2", format="dcp", verify=True)
    assert_same_state(load_dcp(blank(STATE), tmp_path / "out"), STATE)


def test_any_slice_is_read(source):
    checkpoint, chance = rs.Checkpoint(source), random.Random(0)
    assert list(checkpoint) == sorted(STATE)

    def key_for(size):
        ends = [chance.choice([None, chance.randint(-size - 1, size + 1)]) for _ in range(2)]
        key = slice(*ends, chance.choice([None, 1, 2, 3, 20_000, -1, -2]))
        return chance.randrange(-size, size) if size and chance.random() < 0.25 else key

    for name, x in STATE.items():
        whole = np.asarray(rs.asarray(x))
        assert (checkpoint[name].shape, checkpoint[name].dtype) == (whole.shape, whole.dtype.name)
        for _ in range(12):
            key = [key_for(size) for size in x.shape]
            key = chance.choice([key, key[:1], [..., *key[-1:]], [None, *key]])
            assert_same_bits(
                np.asarray(checkpoint[name][tuple(key)]), np.asarray(whole[tuple(key)])
            )


def test_a_rank_loads_its_part_and_casts_it(source):
    with as_rank(3, 2, 2) as mesh:
        wanted = {
            k: sharded(STATE[k].double(), mesh, [Shard(0), Shard(1)]) for k in ("turned", "wide")
        }
        state = {name: torch.zeros_like(x) for name, x in wanted.items()}
        rst.load(state, source)
    for name, x in wanted.items():
        assert_same_bits(state[name].to_local(), x.to_local())


def test_a_lost_or_short_file_is_named(tmp_path, source):
    for number, path in enumerate(weights_of(source)):
        for fault in ("lost", "short"):
            copy = shutil.copytree(source, tmp_path / f"{number} {fault}")
            own = copy / path.relative_to(source)
            own.unlink() if fault == "lost" else os.truncate(own, own.stat().st_size // 2)
            if fault == "lost" and own.name.endswith(".index.json"):
                continue  # the parts' own numbers show them whole
            with pytest.raises((ValueError, OSError), match=f"{number} {fault}"):
                rs.reshard(copy, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_file_that_is_saved_again_is_not_mixed_in(tmp_path, source):
    copy = shutil.copytree(source, tmp_path / "copy")
    checkpoint = rs.Checkpoint(copy)
    for path in weights_of(copy):
        os.utime(path, (1, 1))
    with pytest.raises(ValueError, match="changed while it was being read"):
        rst.load(blank(STATE), checkpoint)


def test_reading_needs_no_pytorch(tmp_path, sources):
    code = """if True:
        import sys
        sys.modules["torch"] = None
        import restride as rs
        for number, source in enumerate(sys.argv[2:]):
            rs.reshard(source, f"{sys.argv[1]}/{number}", format="dcp", verify=True)
    """
    run_python(code, tmp_path, *sources.values())
    assert len(os.listdir(tmp_path)) == len(sources)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_pythons_collector_rests_while_a_format_reads(tmp_path, is_enabled):
    class Probe:
        name = "probe"

        def find(self, folder, named):
            return {"files": [named]} if named == "a.probe" else None

        def read(self, folder, files, catalog):
            raise ValueError(f"collecting: {gc.isenabled()}")

    rs.register_format(Probe())
    gc.enable() if is_enabled else gc.disable()
    try:
        with pytest.raises(ValueError, match="collecting: False"):
            rs.Checkpoint(add_files(tmp_path, "a.probe") / "a.probe")
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_a_formats_own_stem_names_the_output_of_a_named_file(tmp_path):
    class Head:
        name = "head"

        def find(self, folder, named):
            return {"files": [named], "stem": "head"} if named == "a.head" else None

        def read(self, folder, files, catalog):
            catalog.add("w", "float32", (2,), files[0], lambda: (0, 8))
            return "head"

    rs.register_format(Head())
    distinct(2).numpy().tofile(tmp_path / "a.head")
    rs.reshard(tmp_path / "a.head", tmp_path / "out")
    assert_holds(tmp_path / "out/head.safetensors", {"w": distinct(2)})


def test_an_empty_config_does_not_bring_a_named_files_neighbours_along(tmp_path):
    source = add_files(write("safetensors", tmp_path / "source"), "private.txt")
    weight_map = dict.fromkeys(STATE, "model.safetensors")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (source / "config.json").write_text("")
    rs.reshard(source / "model.safetensors", tmp_path / "out")
    assert set(snapshot(tmp_path / "out")) == {"config.json", "model.safetensors"}


def test_every_dtype_goes_through_dcp_both_ways(tmp_path):
    state = {name: torch.from_dlpack(rs.asarray(random_bits((3, 5), name))) for name in DTYPES}
    rs.reshard(save_dcp(tmp_path / "theirs", state), tmp_path / "ours", format="dcp")
    empty = {name: torch.empty_like(x) for name, x in state.items()}
    assert_same_state(load_dcp(empty, tmp_path / "ours"), state)
    with pytest.raises(ValueError, match="'complex128' of complex128, whose dtype"):
        rs.reshard(tmp_path / "ours", tmp_path / "out")


def trained():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.25)
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def training_state():
    model, optimizer = trained()
    nested = {"a.b": [distinct(2), {"c": (1, "x")}], "plain": [1, [2.5, None]]}
    return {"model": model.state_dict(), "optim": optimizer.state_dict(), "more": nested, "step": 7}


@pytest.mark.parametrize("format", ["DCP", "torch.save"])
def test_nested_state_keeps_its_nesting_and_its_other_values(tmp_path, format):
    state = training_state()
    save_dcp(tmp_path / "theirs", state)
    torch.save(state, tmp_path / "last.ckpt")
    source = tmp_path / ("theirs" if format == "DCP" else "last.ckpt")
    rs.reshard(source, tmp_path / "ours", "fsdp=3", format="dcp", verify=True)
    rs.reshard(source, tmp_path / "optim", format="dcp", select="optim")
    with quietly():
        for name in ("theirs", "ours", "optim"):
            dcp_to_torch_save(tmp_path / name, tmp_path / f"{name}.pt")
    theirs, ours, optim = (
        torch.load(tmp_path / f"{name}.pt") for name in ("theirs", "ours", "optim")
    )

    def spelled(value):
        return json.dumps(value, sort_keys=True, default=torch.Tensor.tolist)

    assert spelled(ours) == spelled(theirs) and ours["optim"]["param_groups"][0]["lr"] == 0.25
    assert spelled(optim) == spelled(theirs["optim"])

    report = rs.reshard(source, tmp_path / "model", select="model", dtype=torch.float64)
    cast = {k: x.double() if x.is_floating_point() else x for k, x in state["model"].items()}
    assert_holds(tmp_path / "model/model.safetensors", cast)
    assert "left out" not in str(report)
    assert "'optim.param_groups.*.lr'" in str(rs.reshard(source, tmp_path / "all"))
    with pytest.raises(ValueError, match="takes no tensor; the names start with 'model', 'more'"):
        rs.reshard(source, tmp_path / "none", select="module")


def test_views_of_shared_storages(tmp_path):
    base = distinct(40, 700)
    state = {
        "base": base,
        "tied": torch.nn.Parameter(base),
        "inner": base[3:30:2, 5:600:7],
        "column": base[:, 699],
        "expanded": base[1, :5].expand(3, 2, 5),
        "windows": base[0].unfold(0, 9, 2),
        "turned": distinct(600, 1100).T,
        "picture": distinct(2, 3, 4, 5).to(memory_format=torch.channels_last),
    }
    torch.save(state, tmp_path / "model.pt")
    rs.reshard(tmp_path / "model.pt", tmp_path / "out", verify=True, max_memory="1MiB")
    assert_holds(tmp_path / "out/model.safetensors", {k: x.detach() for k, x in state.items()})


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_module_gives_its_state_dict(tmp_path, zipped):
    model, _ = trained()
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    torch.save(model, tmp_path / "model", _use_new_zipfile_serialization=zipped)
    assert_same_state(read_all(tmp_path / "model"), model.state_dict())


def test_an_archive_that_was_packed_again_or_has_no_checksums(tmp_path):
    with without_checksums():
        torch.save(STATE, tmp_path / "unchecked.pt")
    torch.save(STATE, tmp_path / "stored.pt")
    with (
        zipfile.ZipFile(tmp_path / "stored.pt") as stored,
        zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))
    for name in ("unchecked.pt", "packed.pt"):
        assert_same_state(read_all(tmp_path / name), STATE)


class Pair(list):
    class Inner:
        pass

    def __getstate__(self):
        return 1, 2

    def __setstate__(self, state):
        self.state = state


class Outputs(dict):
    pass


def test_what_cannot_be_read_is_named_and_stops_no_tensor(tmp_path):
    others = {
        "average": argparse.Namespace(w=distinct(2)),
        "ring": (ring := argparse.Namespace()),
        "nested": Pair.Inner(),
        "sparse": torch.eye(3).to_sparse(),
        "conjugate": torch.tensor([1j]).conj(),
        "meta": torch.empty(3, device="meta"),
    }
    ring.own = ring
    with as_rank(0, 1) as mesh:
        others["partial"] = sharded(distinct(2), mesh, [Partial()])
        torch.save({"w": distinct(2), "in": Outputs(v=distinct(3))} | others, tmp_path / "a.pt")
    report = str(rs.reshard(tmp_path / "a.pt", tmp_path / "out"))
    assert_holds(tmp_path / "out/model.safetensors", {"w": distinct(2), "in.v": distinct(3)})
    assert "themselves or code): 2 values, 'average', 'ring'" in report
    assert all(f"'{name}'" in report for name in others)


@pytest.mark.parametrize("source", ["theirs", "a.pt"])
def test_any_object_is_carried_into_dcp(tmp_path, source):
    safe = {
        "rng": np.random.RandomState(0).get_state(),
        "more": (collections.Counter("aab"), {1}, b"\xff", torch.Size([2]), torch.float16, 1 << 70),
    }
    others = safe | {"args": argparse.Namespace(lr=3, path=tmp_path), "pair": Pair([1, {2}])}
    save_dcp(tmp_path / "theirs", {"w": distinct(2)} | others)
    torch.save({"w": distinct(2)} | others, tmp_path / "a.pt")
    rs.reshard(tmp_path / source, tmp_path / "ours", format="dcp")
    loaded = load_dcp(dict.fromkeys(others), tmp_path / "ours")
    assert repr(loaded) == repr(others) and loaded["pair"].state == (1, 2)
    rst.load(loaded := dict.fromkeys(safe), tmp_path / source)
    assert repr(loaded) == repr(safe)


@pytest.mark.parametrize("name", ["dcp-of-pytorch-2.3", "dcp-1"])
def test_stored_dcp_keeps_opening(name):
    state = {"model": {"w": torch.zeros(5, 3), "t": torch.zeros(3, 2)}}
    state["optim"] = {"param_groups": [{"lr": 0.0}], "state": {"w": {"step": torch.zeros(())}}}
    state["schedule"] = {"last": 0, "warm": {"steps": 0}}
    rst.load(state, ROOT / "tests/data" / name)
    assert_same_state(state["model"], {"w": distinct(5, 3), "t": distinct(2, 3).T})
    assert state["optim"] == {"param_groups": [{"lr": 0.5}], "state": {"w": {"step": 7}}}
    assert state["schedule"] == {"last": 3, "warm": {"steps": 9}}


def test_fused_tensors_under_tp_become_chunks_that_stock_dcp_reads(tmp_path):
    state = {"qkv": distinct(3, 24), "norm": distinct(5)}
    segments = [{"heads": 8, "groups": 2}, *[{"heads": 2, "replicate": True}] * 2]
    (tmp_path / "rules.json").write_text(
        json.dumps([{"match": "qkv", "dim": 1, "segments": segments}])
    )
    source = save(tmp_path / "source", state)
    rs.reshard(source, tmp_path / "out", "tp=4", format="dcp", rules=tmp_path / "rules.json")
    assert_same_state(load_dcp(blank(state), tmp_path / "out"), state)
    assert rs.Checkpoint(tmp_path / "out").layout == "DCP, 4 ranks"


def test_a_config_and_a_tokenizer_come_from_elsewhere_only_if_the_source_has_none(tmp_path):
    other = add_files(
        save(tmp_path / "other", {"x": distinct(1)}, {"dtype": "float32"}), "README.md"
    )
    add_files(other, "tokenizer.json", "vocab.json", "additional_chat_templates/tools.jinja")
    source = save_dcp(tmp_path / "source", {"w": distinct(2)})
    rs.reshard(source, tmp_path / "1", config=other, dtype="bf16", verify=True)
    expected = set(snapshot(other)) - {"README.md"}
    assert set(snapshot(tmp_path / "1")) == expected
    assert json.loads((tmp_path / "1/config.json").read_text()) == {"dtype": "bfloat16"}

    (add_files(source, "tokenizer.model") / "config.json").write_text('{"own": 1}')
    report = rs.reshard(source, tmp_path / "2", config=other / "config.json")
    assert set(snapshot(tmp_path / "2")) == {"config.json", "model.safetensors", "tokenizer.model"}
    assert "own" in (tmp_path / "2/config.json").read_text() and "of its own" in str(report)
    with pytest.raises(ValueError, match=r"is neither a folder with a config\.json"):
        rs.reshard(source, tmp_path / "3", config=tmp_path)


def test_verls_folder_gives_a_model_with_its_config(tmp_path):
    source = write("verl", tmp_path / "actor", {"w": distinct(7, 2)})
    add_files(source, "optim_world_size_6_rank_0.pt", "huggingface/tokenizer.json")
    (source / "huggingface/config.json").write_text("{}")
    report = rs.reshard(source, tmp_path / "out")
    assert set(snapshot(tmp_path / "out")) == {"config.json", "model.safetensors", "tokenizer.json"}
    assert "left behind (the trainer's other state): 'optim_world" in str(report)


def test_a_folders_one_pickle_is_its_model(tmp_path):
    others = ["README.md", "docs/use.md", "training_args.bin"]
    rs.reshard(
        add_files(write("torch.save before zip", tmp_path / "source"), *others), tmp_path / "out"
    )
    assert sorted(snapshot(tmp_path / "out")) == sorted([*others, "model.safetensors"])


def test_a_pipeline_of_pickles_keeps_its_loaders_names(tmp_path):
    for name, file in [("unet", "diffusion_pytorch_model.bin"), ("text", "pytorch_model.bin")]:
        (add_files(tmp_path / "source", f"{name}/config.json") / name / "tf_model.h5").touch()
        torch.save({name: distinct(2)}, tmp_path / "source" / name / file)
    report = rs.reshard(add_files(tmp_path / "source", "all-in-one.ckpt"), tmp_path / "out")
    assert set(report.files) == {
        "unet/diffusion_pytorch_model.safetensors",
        "text/model.safetensors",
    }
    assert list(load_file(tmp_path / "out/text/model.safetensors")) == ["text"]
    assert not (tmp_path / "out/text/tf_model.h5").exists()


@pytest.mark.parametrize(
    ("names", "named", "cause"),
    [
        (["a.pt", "b.pt"], "", "such as 'a.pt', 'b.pt'"),
        (["a.pt", "step-5/.metadata"], "", "such as 'a.pt', 'step-5/'"),
        (["pytorch_model.bin", "pytorch_model.bin.index.json"], "", "name either"),
        (["pytorch_model-00001-of-00002.bin"], "", "00002-of-00002.bin': is missing"),
        (["consolidated.00.pth", "consolidated.01.pth"], "consolidated.00.pth", "one rank's part"),
        (["mp_rank_00_model_states.pt", "mp_rank_01_model_states.pt"], "", "tensor, pipeline"),
        (["__0_0.distcp"], "", "its save is not over"),
        (["__0_0.distcp", ".metadata"], "__0_0.distcp", "name its folder"),
    ],
)
def test_a_part_does_not_pass_for_the_whole(tmp_path, names, named, cause):
    add_files(tmp_path, *names)
    with pytest.raises(ValueError, match=cause):
        rs.Checkpoint(tmp_path / named)


def test_ranks_files_whose_replicas_differ_are_refused(tmp_path):
    for rank in range(2):
        torch.save({"w": distinct(2, start=rank)}, tmp_path / f"model_world_size_2_rank_{rank}.pt")
    with pytest.raises(ValueError, match="from its replica"):
        rs.Checkpoint(tmp_path)["w"][1]


def test_force_gives_up_a_training_checkpoint_only_for_another(tmp_path, sources):
    earlier = save_dcp(tmp_path / "earlier", {"w": distinct(2)})
    with pytest.raises(ValueError, match=r"will not delete: '\.metadata'"):
        rs.reshard(sources["verl"], earlier, force=True)
    rs.reshard(sources["verl"], earlier, force=True, format="dcp")
    assert_same_state(read_all(earlier), STATE)


def test_diff_finds_each_kind_of_difference(tmp_path, sources):
    same = cli("diff", sources["verl"], sources["ZeRO-3"])
    assert same.returncode == 0 and same.stdout.endswith("the same: 12 tensors\n")
    other = {name: x.clone() for name, x in STATE.items() if name != "odd"} | {"new": distinct(1)}
    other["wide"][4, -1] += 0.25
    other["wide"][0, 0] -= 2
    other["counts"][1, 1] += 1
    other["rows"][0, 0] = -0.0
    other["cube"][0, 0, 0] = torch.nan
    other |= {"short": distinct(1, 2), "half": STATE["half"].float()}
    done = cli("diff", sources["DCP"], write("torch.save", tmp_path / "other", other))
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in done.stdout.splitlines()[1:]}
    assert done.returncode == 1
    assert rows == {
        "counts": "int64 (5, 2) int64 (5, 2) 1 1 of 10 elements differ",
        "cube": "float32 (5, 3, 4) float32 (5, 3, 4) inf 1 of 60 elements differ",
        "half": "bfloat16 (4, 3) float32 (4, 3) 0 dtypes differ",
        "new": "- float32 (1,) - only in B",
        "odd": "uint8 (7,) - - only in A",
        "rows": "float32 (13, 6) float32 (13, 6) 0 1 of 78 elements differ",
        "short": "float32 (2,) float32 (1, 2) - shapes differ",
        "wide": "float32 (5, 60001) float32 (5, 60001) 2 2 of 300005 elements differ",
        "different:": "8 of 13 tensors",
    }
    assert cli("diff", sources["DCP"], tmp_path / "absent").returncode == 2


def test_diff_of_a_training_checkpoint_and_its_export(tmp_path):
    weights = {"model.norm.weight": distinct(3, start=257), "lm_head.weight": distinct(2)}
    source = save_dcp(tmp_path / "step", {"model": weights, "optim": {"m": distinct(2)}})
    rs.reshard(source, tmp_path / "export", select="model", dtype="bf16")
    for atol, status in [(1, 0), (0.5, 1)]:
        done = cli("diff", source, tmp_path / "export", "--select", "model", "--atol", atol)
        assert done.returncode == status and "selected 'model' in the first" in done.stdout
