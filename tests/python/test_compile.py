"""torch.compile with restride's backend, and fused functions under other backends."""

import os
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import restride as rs
import restride.torch as rst
from helpers import distinct, run_python
from programs import Program
from restride.torch.compile import _regions
from tiny_models import CONFIGS, batch_for, logits_and_gradients, tiny_model

LONG = pytest.mark.long
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """Counts the ops that restride's kernels have run."""
    counts = Counter()

    def watch(region, trace, sizes, tensors):
        assert not isinstance(trace, str), trace
        counts.update(
            str(node.target).split(".")[1] for node in region.nodes if "aten." in str(node.target)
        )

    torch.compiler.reset()
    monkeypatch.setattr(_regions, "watchers", [watch])
    return counts


def compiled(fn, **options):
    return torch.compile(fn, backend="restride", **options)


SIGNATURE_OPS = {
    "Llama": {"rsqrt", "cat", "silu", "silu_backward"},
    "Qwen3Moe": {"rsqrt", "_softmax", "silu", "silu_backward"},
    "Gemma": {"rsqrt", "gelu", "gelu_backward"},
    "ViT": {"native_layer_norm", "native_layer_norm_backward", "gelu", "gelu_backward"},
    "Swin": {"native_layer_norm", "native_layer_norm_backward", "roll", "gelu_backward"},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[LONG] * (name not in ("Llama", "Swin"))) for name in CONFIGS]
)
def test_models_match_eager_in_outputs_and_gradients(name, device, ran):
    model, batch = tiny_model(name).to(device), batch_for(name)
    with torch.backends.cudnn.flags(allow_tf32=False):
        ours = logits_and_gradients(compiled(model), batch, device)
        assert_close(ours, logits_and_gradients(model, batch, device), rtol=1e-4, atol=1e-5)
    assert len(ours) > 10 and ran.keys() >= SIGNATURE_OPS[name]


@LONG
@pytest.mark.parametrize("name", CONFIGS)
def test_models_with_dynamic_shapes_in_inference_and_in_bfloat16(name, ran):
    model = tiny_model(name)
    # PyTorch takes many minutes to trace Swin's pads with symbols, so only its batch gets one.
    dynamic = compiled(model, dynamic=None if name == "Swin" else True)
    for size, length in [(3, 12), (5, 7), (2, 21)]:
        batch = batch_for(name, size, length)
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode():
                ours, theirs = (logits_and_gradients(m, batch) for m in (dynamic, model))
            assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert ran.keys() >= SIGNATURE_OPS[name]
    exact = torch.cat([x.flatten() for x in logits_and_gradients(model, batch)])
    with torch.autocast("cpu"):
        ours, theirs = (
            torch.cat([x.flatten() for x in logits_and_gradients(m, batch)])
            for m in (dynamic, model)
        )
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()


@LONG
def test_generation_gives_the_same_tokens(ran):
    model, prompt = tiny_model("Llama").eval(), batch_for("Llama")["input_ids"]
    expected = model.generate(prompt, max_new_tokens=8)
    model.forward = compiled(model.forward)
    assert torch.equal(model.generate(prompt, max_new_tokens=8), expected)
    assert ran["silu"] == 8


def block(x, w):
    y = F.rms_norm(x, w.shape[:1]) @ w
    gate, up = y.chunk(2, -1)
    return (F.silu(gate) * up).transpose(0, 1) / x.shape[1], y.softmax(1)


def test_one_graph_serves_every_length_with_pytorchs_strides(ran):
    counter = CompileCounterWithBackend("restride")
    fn, w = torch.compile(block, backend=counter, dynamic=True), torch.randn(8, 12).requires_grad_()
    for length in (5, 7, 300):
        x = torch.randn(3, length, 8, requires_grad=True)
        ours, theirs = fn(x, w), block(x, w)
        assert_close(ours, theirs, check_stride=True)
        assert_close(
            *(torch.autograd.grad(y[0].sum(), (x, w)) for y in (ours, theirs)), rtol=1e-4, atol=1e-4
        )
    assert counter.frame_count == 1
    assert ran["silu_backward"] == 3 and "mm" not in ran


def test_writes_aliases_and_random_numbers_are_eagers(ran):
    def fn(x, cache):
        old = cache * 2
        cache[1:3].copy_(F.dropout(x.exp(), 0.5))
        x.T.add_(1)
        return old, cache[0], cache + x[0], x[x > 3] * 2

    def outcome(function):
        torch.manual_seed(0)
        x, cache = distinct(2, 3), distinct(4, 3)
        results = function(x, cache)
        results[1].add_(1)
        return results, x, cache

    assert_close(outcome(compiled(fn)), outcome(fn))
    assert ran["exp"] == 1


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 400), marks=LONG)], ids=["few", "many"]
)
def test_generated_programs(seeds, ran):
    from torch.fx.experimental.proxy_tensor import make_fx

    for seed in seeds:
        torch.compiler.reset()
        program = Program(seed)
        if program.dtype in (torch.float16, torch.bfloat16):
            continue  # PyTorch's ops and ours round at other places
        graph = make_fx(lambda *xs, program=program: program(*xs))(*program.inputs)
        results = compiled(graph, dynamic=False)(*program.inputs)
        assert_close(
            results,
            program.expected(),
            equal_nan=True,
            msg=lambda text, seed=seed: f"seed {seed}: {text}",
        )
    assert ran.total() > 2 * len(seeds)


@LONG
def test_it_is_found_by_name_and_needs_no_compiler(tmp_path):
    code = """
import sys, torch
assert "restride" not in sys.modules
x = torch.ones(2, requires_grad=True)
torch.compile(lambda x: (x * x + 1).sum(), backend="restride")(x).backward()
print(x.grad.tolist(), "restride._core" in sys.modules)
"""
    env = os.environ | {"PATH": str(tmp_path), "CXX": "absent", "CC": "absent"}
    assert run_python(code, env=env) == "[2.0, 2.0] True\n"


def test_a_region_is_traced_ahead_as_its_first_call_will_be(monkeypatch):
    """A GPU's kernels are compiled from those traces, side by side."""
    pairs = []

    def watch(region, trace, sizes, tensors):
        pairs.append((region.expected_trace().fingerprint(), trace.fingerprint()))

    monkeypatch.setattr(_regions, "watchers", [watch])
    x = distinct(6, 40).float().T.requires_grad_()
    compiled(lambda x: (x * 2).softmax(0), dynamic=True)(x).backward(torch.ones_like(x))
    assert len(pairs) == 2 and all(ahead == real for ahead, real in pairs)


def test_options_are_refused():
    with pytest.raises(Exception, match="got mode; the restride backend has none"):
        compiled(torch.sin, mode="max-autotune")(torch.ones(2))


@rs.fuse
def padded(x, w):
    return rs.pad(F.silu(x) * w, (1, 0)).sum(-1)


class Inner(torch.nn.Module):
    @rs.fuse
    def forward(self, x):
        return rs.cat([x, rs.exp(x)], dim=1)


class Outer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()
        self.w = torch.nn.Parameter(distinct(4))

    @rs.fuse
    def scaled(self, x):
        return x * self.w

    def forward(self, x):
        return padded(self.scaled(x).cumsum(0), self.w) + self.inner(x).sum(1)


@pytest.mark.parametrize("backend", ["aot_eager", "restride", pytest.param("inductor", marks=LONG)])
def test_a_fused_function_is_part_of_another_backends_graph(backend):
    model, x = Outer(), torch.randn(3, 4)
    ours, theirs = torch.compile(model, backend=backend, fullgraph=True)(x), model(x)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(y.sum(), model.w) for y in (ours, theirs)))


@pytest.mark.parametrize("strict", [False, True])
def test_a_fused_function_is_exported(strict):
    model, rows = Outer(), torch.export.Dim("rows")
    program = torch.export.export(
        model, (torch.randn(3, 4),), dynamic_shapes=[{0: rows}], strict=strict
    )
    x = torch.randn(7, 4)
    assert_close(program.module()(x), model(x))


def test_explain_shows_regions_widths_and_bytes_saved():
    def fn(gate, up):
        return F.silu(gate) * up

    gate, up = torch.randn(16, 64, requires_grad=True), torch.randn(16, 64)
    report = rst.explain(fn, gate, up)
    forward, backward = report.regions
    assert (forward.ops, forward.is_backward, backward.is_backward) == (
        ("silu", "mul"),
        False,
        True,
    )
    assert forward.bytes_saved == 2 * gate.nbytes and forward.explanation.widths == [[4, 4, 4]]
    assert "silu_backward" in str(report) and gate.grad is None
