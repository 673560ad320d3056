"""PyTorch on the restride backend, and the examples that torchrun starts."""

import json
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import restride as rs
from helpers import ROOT, reshard
from rank_programs import share_one_gpu
from torch_programs import CHECKS, SIZE


def torchrun(size, *args):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    done = subprocess.run(
        [*launcher, f"--nproc-per-node={size}", *map(str, args)],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(
    scope="module",
    params=[
        "cpu",
        pytest.param("cpu cpu:restride,cuda:gloo", marks=pytest.mark.long),
        pytest.param("sim", marks=pytest.mark.long),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ],
)
def results(request, tmp_path_factory):
    """One launch serves all the checks, because importing PyTorch takes longer than they do."""
    folder = tmp_path_factory.mktemp("torch")
    torchrun(SIZE, ROOT / "tests/python/torch_programs.py", folder, *request.param.split())
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", CHECKS)
def test_pytorch(results, name):
    assert results[name] is None, results[name]


BESIDE_OTHERS = """if True:
    import torch, torch.distributed as dist, restride.torch
    for number, (backend, level) in enumerate(SETTINGS):
        dist.set_debug_level(getattr(dist.DebugLevel, level))
        dist.init_process_group(backend, f"file://{STORE}{number}", rank=RANK, world_size=2)
        for device in DEVICES:
            dist.all_reduce(x := torch.arange(3.0, device=device) + RANK)
            assert x.tolist() == [1, 3, 5]
            shared = restride.torch.empty_shared((2, 30_000), dtype=torch.int32)
            shared.copy_(torch.arange(60_000).view(2, -1) + RANK)
            dist.reduce_scatter_tensor(piece := torch.empty(1, 30_000, dtype=torch.int32), shared)
            assert piece.equal(2 * shared[RANK, None] + 1 - 2 * RANK)
            dist.all_gather_into_tensor(both := torch.empty(6, device=device), x + RANK)
            assert both.tolist() == [1, 3, 5, 2, 4, 6]
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).to(device))
            model(x * RANK).backward()
            assert model.module.weight.grad.tolist() == [[0.5, 1.5, 2.5]]
        work = dist.all_reduce(x := torch.ones(1), async_op=True)
        assert work.wait() and work.is_completed() and work.result()[0].item() == 2
        assert (dist.send(x, 0) is None) if RANK else (dist.recv(x) == 1)
        work = dist.barrier(dist.new_group(backend="gloo"), async_op=True)
        assert work.wait() and work.is_completed()
        with torch.autograd.profiler.profile() as profile:
            dist.all_reduce(torch.ones(1))
        assert any(event.name == "restride:all_reduce" for event in profile.function_events)
        dist.barrier()
        dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    "devices",
    [
        pytest.param(["cpu"], marks=pytest.mark.long),
        pytest.param(["cpu", "cuda"], marks=pytest.mark.cuda),
    ],
)
def test_it_is_one_half_of_a_group_and_works_under_pytorchs_debugging(tmp_path, devices):
    other = "nccl" if "cuda" in devices else "gloo"
    settings = [(f"cpu:restride,cuda:{other}", "OFF"), ("restride", "DETAIL")]

    def run(g):
        share_one_gpu(g.rank)
        names = {"SETTINGS": settings, "DEVICES": devices, "STORE": tmp_path / "s", "RANK": g.rank}
        exec(BESIDE_OTHERS, names)

    rs.spawn(run, 2)


@pytest.mark.long
def test_gpt2_runs_tensor_parallel_from_a_resharded_checkpoint(tmp_path):
    runpy.run_path(ROOT / "examples/reshard_gpt2.py")["generate_model"](tmp_path)
    shards = reshard(tmp_path, tmp_path / "tp2", "tp=2")
    assert "logits match" in torchrun(
        2, ROOT / "examples/gpt2_tensor_parallel.py", shards, tmp_path
    )


@pytest.mark.long
def test_a_tensor_parallel_server_learns_from_an_fsdp2_trainer(tmp_path):
    script, model = ROOT / "examples/gpt2_weight_sync.py", "distilbert/distilgpt2"
    shards = reshard(model, tmp_path / "tp2", "tp=2")
    with ThreadPoolExecutor() as pool:
        training = pool.submit(torchrun, 2, script, "train", model, tmp_path / "weights")
        lines = torchrun(2, script, "serve", shards, tmp_path / "weights").splitlines()
        training.result()
    assert [line.split()[1] for line in lines] == ["1", "2", "3", "4"]
    assert ["touch each byte once" in line for line in lines[::3]] == [False, True]
