"""rst.load and rst.save, in one process and between a few."""

import argparse
import datetime
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.tensor import Partial, Replicate, Shard, init_device_mesh

import restride as rs
import restride.torch as rst
from helpers import assert_same_bits, distinct, save, shard_name, snapshot
from on_devices import CUDA
from tiny_models import tiny_model
from trainer_files import STATE, as_rank, load_dcp, placements_for, save_dcp, sharded, write


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


def trainer(seed, device="cpu"):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1 / (seed + 2))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(seed + 1):
        model(torch.randn(5, 3, device=device)).square().sum().backward()
        optimizer.step()
        schedule.step()
    more = {"rng": np.random.RandomState(seed).get_state(), "list": [torch.randn(2), seed]}
    return {"model": model, "optim": optimizer, "schedule": schedule, "step": seed, "more": more}


def spelled(state):
    opened = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}
    return json.dumps(opened, default=lambda array: array.tolist())


SAVES = {
    "ours": rst.save,
    "ours in the background": lambda state, path: rst.save(state, path, async_op=True).result(),
    "DCP": lambda state, path: save_dcp(path, state),
}


@pytest.mark.parametrize("load", [rst.load, load_dcp], ids=["ours", "DCP"])
@pytest.mark.parametrize("saver", SAVES)
def test_a_trainer_resumes_through_either_library(tmp_path, device, saver, load):
    saved, fresh = trainer(2, device), trainer(0, device)
    SAVES[saver](saved, tmp_path / "new/step")
    weight = fresh["model"][0].weight
    load(fresh, tmp_path / "new/step")
    assert spelled(fresh) == spelled(saved) and fresh["model"][0].weight is weight


@pytest.mark.parametrize("async_op", [False, True])
def test_large_and_strided_tensors_keep_every_bit(tmp_path, device, async_op):
    state = STATE | {"large": distinct(3000, 1500), "across": distinct(1500, 3000).T}
    state = {name: x.to(device) for name, x in state.items()}
    state["stepped"] = state["large"][1::2, ::3]
    if future := rst.save(state, tmp_path / "step", async_op):
        future.wait()
    guarded = {k: torch.ones(*x.shape, 2, device=device).to(x.dtype) for k, x in state.items()}
    spaced = {name: x[..., 0] for name, x in guarded.items()}
    dense = {name: torch.empty(x.shape, dtype=x.dtype, device=device) for name, x in state.items()}
    for loaded in (spaced, dense):
        rst.load(loaded, tmp_path / "step")
        for name, x in state.items():
            assert_same_bits(loaded[name].cpu(), x.cpu())
    assert all(x[..., 1].float().eq(1).all() for x in guarded.values())


@pytest.mark.cuda
def test_both_come_in_their_turn_on_the_current_stream(tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1 << 22, device="cuda")
        for value, async_op in enumerate([False, True], 1):
            torch.cuda._sleep(200_000_000)
            x.fill_(value)
            future = rst.save({"x": x}, tmp_path / "step", async_op)
            x.fill_(-1)
            assert future is None or future.result() is None
            torch.cuda._sleep(200_000_000)
            x.fill_(-2)
            rst.load({"x": x}, tmp_path / "step")
            assert x.eq(value).all()


def test_the_state_may_change_once_it_is_staged(tmp_path):
    state, futures = {"w": distinct(2000, 1000), "seen": [0]}, []
    for step in range(3):
        futures.append(rst.save(state, tmp_path / str(step), async_op=True))
        state["w"] += 1
        state["seen"].append(step)
    for step, future in enumerate(futures):
        future.result()
        loaded = load_dcp({"w": torch.zeros(2000, 1000), "seen": []}, tmp_path / str(step))
        assert torch.equal(loaded["w"], distinct(2000, 1000, start=step))
        assert len(loaded["seen"]) == step + 1


def test_dtensors_of_any_placement_get_their_own_parts(tmp_path):
    source = write("DCP", tmp_path / "source")
    for rank in range(6):
        with as_rank(rank, 2, 3) as mesh:
            wanted = {
                k: sharded(x, mesh, placements_for(rank + i, x))
                for i, (k, x) in enumerate(STATE.items())
            }
            state = {
                k: sharded(torch.ones(x.shape).to(x.dtype), mesh, x.placements)
                for k, x in wanted.items()
            }
            rst.load(state, source)
            for name, x in wanted.items():
                assert_same_bits(state[name].to_local(), x.to_local())
            with pytest.raises(ValueError, match="'rows' is Partial"):
                rst.load({"rows": sharded(STATE["rows"], mesh, [Partial(), Shard(0)])}, source)


@pytest.mark.parametrize("layout", ["tp=4", "fsdp=3,tp=2"])
def test_plain_tensors_are_a_ranks_as_reshard_writes_them(tmp_path, device, layout):
    model = tiny_model("Llama")
    model.config.save_pretrained(tmp_path / "config")
    source = save_dcp(tmp_path / "step", {"model": model})
    where = {"select": "model", "config": tmp_path / "config"}
    for rank in range(
        len(rs.reshard(source, tmp_path / "out", layout, dtype="bf16", **where).files)
    ):
        wanted = load_file(tmp_path / "out" / shard_name(rank))
        state = {name: torch.zeros_like(x, device=device) for name, x in wanted.items()}
        rst.load(state, source, layout=layout, rank=rank, **where)
        for name, x in wanted.items():
            assert_same_bits(state[name].cpu(), x)


def test_a_tied_weight_needs_only_one_of_its_names(tmp_path):
    tied = torch.zeros(3)
    rst.load({"embed": tied, "head": tied.detach()}, save(tmp_path, {"embed": distinct(3)}))
    assert torch.equal(tied, distinct(3))
    with pytest.raises(ValueError, match="lacks 'head'"):
        rst.load({"embed": tied, "head": tied.clone()}, tmp_path)


def test_tensors_whose_memory_is_not_their_value(tmp_path):
    values = torch.complex(distinct(3), distinct(3, start=5))
    rst.save({"w": values.conj()}, tmp_path)
    state = {"w": torch.zeros_like(values).conj()}
    rst.load(state, tmp_path)
    assert torch.equal(state["w"], values.conj())


def test_autograd_notices_a_load(tmp_path):
    weight = torch.ones(3, requires_grad=True)
    loss = weight.square().sum()
    rst.load({"w": weight}, save(tmp_path, {"w": distinct(3)}))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("more", "where", "cause"),
    [
        ({"z": torch.zeros(2)}, {}, "lacks 'z'"),
        ({"z": 0}, {}, "lacks 'z'"),
        ({"w": torch.zeros(2)}, {}, "lacks 'w'; it has 'model.w'"),
        ({"model.w": 0}, {}, "except as a tensor"),
        ({"model.w": torch.zeros(3)}, {}, r"has shape \(3,\), and .* has \(2,\)"),
        ({"model.w": torch.zeros(1).expand(2)}, {}, "expanded"),
        ({"model.w": torch.zeros(2).to(torch.float8_e5m2)}, {}, "needs scales"),
        ({"q.weight": torch.zeros(2)}, {}, "needs scales"),
        ({"args": None}, {}, "without running code of argparse.Namespace"),
        ({}, {"layout": "fsdp=2", "rank": 1}, "for rank 1 of fsdp=2"),
        ({}, {"layout": "fsdp=2", "rank": 2}, "rank 2 is outside"),
        ({}, {"layout": "fsdp=2"}, "give both"),
    ],
)
def test_a_load_that_cannot_work_writes_nothing(tmp_path, more, where, cause):
    saved = {"a": distinct(2), "lr": 1.0, "model": {"w": distinct(2)}, "args": argparse.Namespace()}
    saved["q"] = {"weight": distinct(2).to(torch.float8_e4m3fn), "weight_scale": distinct(1)}
    state = {"a": torch.zeros(2), "lr": 0.0} | more
    with pytest.raises(ValueError, match=cause):
        rst.load(state, save_dcp(tmp_path, saved), **where)
    assert state["a"].tolist() == [0, 0] and state["lr"] == 0


def test_trainers_usual_values_are_rebuilt(tmp_path):
    times = (datetime.timedelta(2), datetime.datetime(2026, 1, 2), np.float32(3))
    rst.save({"times": times, "buffer": io.BytesIO(b"losses")}, tmp_path)
    rst.load(state := {"times": None, "buffer": None}, tmp_path)
    assert state["times"] == times and state["buffer"].getvalue() == b"losses"


def test_a_class_that_the_user_allows_is_rebuilt(tmp_path):
    rst.save({"args": argparse.Namespace(lr=2)}, tmp_path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        rst.load(state := {"args": None}, tmp_path)
    assert state["args"].lr == 2


def test_a_value_does_not_become_inf(tmp_path):
    with pytest.raises(ValueError, match="'w' holds 70000"):
        rst.load({"w": torch.zeros(1).half()}, save(tmp_path, {"w": torch.tensor([7e4])}))


def test_saving_again_replaces_the_checkpoint_and_nothing_else(tmp_path):
    save_dcp(tmp_path, {"w": distinct(2), "old": distinct(2)}, thread_count=2)
    others = {
        k: v
        for k, v in snapshot(save(tmp_path, {"w": distinct(5)}, {})).items()
        if "." in k[1:] and "dist" not in k
    }
    for start, name in [(1, "__0_2.distcp"), (2, "__0_3.distcp")]:
        rst.save({"w": distinct(2, start=start)}, tmp_path)
        assert set(os.listdir(tmp_path)) == {*others, ".metadata", name}
        rst.load(state := {"w": torch.zeros(2)}, tmp_path)
        assert torch.equal(state["w"], distinct(2, start=start))
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match="'w' is on the meta device"):
        rst.save({"w": torch.empty(2, device="meta")}, tmp_path)
    assert snapshot(tmp_path) == before and others.items() <= before.items()


@pytest.mark.long
@pytest.mark.parametrize("fails", [False, True])
def test_a_save_that_nobody_waits_for_finishes_or_fails_the_process(tmp_path, fails):
    code = """if True:
        import resource, signal, sys, torch, restride.torch as rst
        if sys.argv[2] == "True":
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        rst.save({"w": torch.ones(10**7)}, sys.argv[1], async_op=True)
    """
    command = [sys.executable, "-c", code, tmp_path / "step", str(fails)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == fails and ("was not written" in done.stderr) == fails
    assert os.listdir(tmp_path) == ["step"] * (not fails)


@pytest.mark.parametrize(
    "backend",
    [
        "gloo",
        pytest.param("restride", marks=pytest.mark.long),
        pytest.param("nccl", marks=pytest.mark.cuda),
    ],
)
def test_ranks_write_each_replica_once_and_fail_together(tmp_path, backend):
    def on_ranks(g):  # in here, so that the ranks do not import this module, and transformers
        dist.init_process_group(backend, f"file://{tmp_path}/store", rank=g.rank, world_size=g.size)
        if backend == "nccl":  # it takes no two ranks on one GPU, but a save does not call it
            torch.zeros(1, device="cuda:0")
        mesh = init_device_mesh("cuda" if backend == "nccl" else "cpu", (g.size,))
        state = {
            f"replica {i}": sharded(distinct(100, 1000), mesh, [Replicate()]) for i in range(2)
        }
        state |= {f"plain {i}": distinct(100, 1000) for i in range(2)}
        state |= {"rows": sharded(distinct(1, 7), mesh, [Shard(0)]), f"own {g.rank}": g.rank}
        future = rst.save(state, tmp_path / "step", async_op=True)
        if backend != "nccl":
            dist.all_reduce(torch.ones(1))
        future.result()
        rst.load(loaded := {"rows": torch.zeros_like(state["rows"])}, tmp_path / "step")
        assert torch.equal(loaded["rows"].to_local(), state["rows"].to_local())
        faults = [
            ({"w": distinct(1 + g.rank)}, "bad", "a plain tensor is the same on all ranks"),
            (
                {"w": sharded(distinct(4), mesh, [Shard(0)])} if g.rank else {},
                "bad",
                "is not whole",
            ),
            ({"w": torch.empty(1, device=["cpu", "meta"][g.rank])}, "bad", "meta device"),
            ({"w": distinct(1)}, f"bad {g.rank}", "name one folder"),
        ]
        for bad, name, cause in faults:
            with pytest.raises((ValueError, rs.Error), match=cause):
                rst.save(bad, tmp_path / name)
        rst.save({"rank": g.rank}, tmp_path / f"alone {g.rank}", no_dist=True)
        dist.destroy_process_group()

    rs.spawn(on_ranks, 2)
    assert set(os.listdir(tmp_path)) - {"store"} == {"step", "alone 0", "alone 1"}
    sizes = [(tmp_path / f"step/__{rank}_0.distcp").stat().st_size for rank in range(2)]
    assert all(800_000 < size < 810_000 for size in sizes)
    state = {"plain 1": torch.zeros(100, 1000), "rows": torch.zeros(1, 7), "own 0": 5, "own 1": 5}
    load_dcp(state, tmp_path / "step")
    assert torch.equal(state.pop("plain 1"), distinct(100, 1000))
    assert torch.equal(state.pop("rows"), distinct(1, 7)) and state == {"own 0": 0, "own 1": 1}


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("name", ["earlier", "new"])
def test_a_rank_that_dies_leaves_the_earlier_checkpoint_or_none(tmp_path, victim, name):
    code = """if True:
        import os, resource, signal, sys, torch, torch.distributed as dist, restride.torch as rst
        store, path, rank, victim = sys.argv[1:]
        dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
        rst.save({}, f"{store}.first")
        if rank == victim:  # it dies in the midst of its file
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        rst.save({name: torch.ones(10**6) for name in "vw"}, path)
    """
    folder = tmp_path / "run"
    rst.save({"w": distinct(2)}, folder / "earlier")
    command = [sys.executable, "-c", code, tmp_path / "store", folder / name]
    ranks = [
        subprocess.Popen([*command, own, str(victim)], stderr=subprocess.PIPE, text=True)
        for own in "01"
    ]
    errors = [own.communicate(timeout=120)[1] for own in ranks]
    assert ranks[victim].returncode < 0 and "PeerLostError" in errors[1 - victim]
    assert not (folder / "new").exists()
    assert load_dcp({"w": torch.zeros(2)}, folder / "earlier")["w"].tolist() == [0, 1]
    rst.save({"w": distinct(2)}, folder / name)
    assert not list(folder.rglob(".*restride*"))
