"""Fused functions and the compile backend on simulated devices, under the race checker."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import restride as rs
import restride.torch as rst
from restride.torch.compile import _regions


def block(x, w):
    return F.gelu(F.layer_norm(x, w.shape, w)).softmax(-1) * w


def outcome(fn, device):
    torch.manual_seed(0)
    x, w = (torch.randn(shape).to(device).requires_grad_() for shape in [(5, 24), (24,)])
    y = fn(x, w)
    return [own.cpu() for own in (y, *torch.autograd.grad((y @ w).sum(), (x, w)))]


@pytest.mark.parametrize("other", ["cpu", "sim:0"])
def test_a_fused_function_gives_no_result_on_another_device(sim, other):
    x = torch.arange(3.0, device="sim:1")
    with pytest.raises(ValueError, match=f"fuse: a result is on {other}; .* tensor, sim:1"):
        rs.fuse(lambda x: (x + 1, torch.ones_like(x, device=other)))(x)
    assert rs.fuse(lambda x: x * torch.tensor(2.0))(x).tolist() == [0, 2, 4]
    assert rs.fuse(lambda x: torch.ones(3, device="sim"))(x.to("sim:0")).tolist() == [1, 1, 1]


def test_a_fused_function_and_its_backward(sim):
    assert_close(outcome(rs.fuse(block), "sim:1"), outcome(block, "cpu"))


def test_the_backend_runs_regions_on_the_device(sim, monkeypatch):
    ran = []
    watcher = lambda region, trace, sizes, xs: ran.append((type(trace).__name__, str(xs[0].device)))  # noqa: E731
    monkeypatch.setattr(_regions, "watchers", [watcher])
    compiled = torch.compile(block, backend="restride")
    assert_close(outcome(compiled, "sim:1"), outcome(block, "cpu"))
    assert ran == [("Trace", "sim:1")] * 2


def test_a_missing_wait_before_a_compiled_function_is_a_race():
    compiled = torch.compile(lambda x: x.sin() + 1, backend="restride")
    with pytest.raises(rs.RaceError), rst.simulate(1):
        with torch.Stream("sim:0"):
            x = torch.ones(8, device="sim")
        compiled(x).cpu()


def test_inductor_leaves_the_devices_graphs_uncompiled(sim):
    assert_close(outcome(torch.compile(block), "sim:1"), outcome(block, "cpu"))
