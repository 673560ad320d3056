"""PyTorch on the restride backend, and the tensor-parallel example."""

import json
import runpy
import subprocess
import sys

import pytest

from helpers import ROOT, reshard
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


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def results(request, tmp_path_factory):
    """One launch serves all the checks, because importing PyTorch takes longer than they do."""
    folder = tmp_path_factory.mktemp("torch")
    torchrun(SIZE, ROOT / "tests/python/torch_programs.py", folder, request.param)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", CHECKS)
def test_pytorch(results, name):
    assert results[name] is None, results[name]


def test_gpt2_runs_tensor_parallel_from_a_resharded_checkpoint(tmp_path):
    runpy.run_path(ROOT / "examples/reshard_gpt2.py")["generate_model"](tmp_path)
    shards = reshard(tmp_path, tmp_path / "tp2", "tp=2")
    assert "logits match" in torchrun(
        2, ROOT / "examples/gpt2_tensor_parallel.py", shards, tmp_path
    )
