"""The backward of fused functions and of the moves, against autograd's."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import restride as rs
from helpers import distinct
from restride._bench.fused.layers import LAYERS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def with_gradients(fn, inputs):
    results = fn(*inputs)
    results = list(results) if isinstance(results, tuple | list) else [results]
    loss = sum((y * (distinct(*y.shape) % 7 - 3).to(y)).sum() for y in results)
    return results, torch.autograd.grad(loss, inputs, allow_unused=True)


def aten_ops_of(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    names = {
        event.name.removeprefix("aten::") for event in profile.events() if "aten::" in event.name
    }
    return names - {"empty", "empty_strided", "detach", "as_strided", "alias", "record_stream"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rows", "width"), [(300, 64), (3, 4100)])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_run_nothing_of_pytorchs_either_way(name, rows, width, device):
    fn, kinds = LAYERS[name]
    shapes = {"x": (2, rows, width), "w": (width,), "t": (rows, width)}
    inputs = leaves(*map(shapes.get, kinds), dtype=torch.bfloat16, device=device)
    fused = rs.fuse(fn)
    ours = with_gradients(fused, inputs)
    exact = with_gradients(fn, [x.detach().double().requires_grad_() for x in inputs])
    assert_close(ours, exact, rtol=2**-8, atol=2e-4, check_dtype=False)
    assert fused.explain(*inputs).passes == 1
    tangent = torch.ones_like(inputs[0])
    assert not aten_ops_of(lambda: torch.autograd.grad(fused(*inputs), inputs, tangent))


def test_a_norm_keeps_its_inputs_and_one_number_for_each_row():
    x, w = leaves((5, 64), (64,))
    kept = rs.fuse(LAYERS["RMSNorm"][0])(x, w).grad_fn.saved_tensors
    assert [tuple(own.shape) for own in kept] == [(5, 64), (64,), (5, 1)]
    assert_close(kept[2], (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


def overwriting(x, w):
    y = x * w
    y[:, ::2] = y[:, 1::2].exp()
    y.T[0].mul_(3)
    return y


def without_gradient(x, w):
    with torch.no_grad():
        scale = x.abs().amax()
    return x / scale + w.detach()


@pytest.mark.parametrize(
    "fn",
    [
        overwriting,
        without_gradient,
        lambda x, w: Reversed.apply(x * 3) * w,
        lambda x, w: (x.T, x * w, w),
        lambda x, w: (x * w).chunk(2, 1),
        lambda x, w: (x > 0, x.softmax(0), x.log_softmax(1) * w),
        lambda x, w: x.amax(1, keepdim=True) * w + x.var(0),
        lambda x, w: F.pad(x[None], (2, 3), "reflect") + F.pad(w[None], (4, 1), "circular"),
        lambda x, w: torch.view_as_real(
            torch.view_as_complex(x.view(3, 2, 2)) * torch.complex(w[:2], w[2:])
        ),
        lambda x, w: rs.cat([rs.pad(x, (1, -1)), rs.silu(x) * w], 0),
    ],
)
def test_gradients_are_autograds(fn):
    inputs, fused = leaves((3, 4), (4,)), rs.fuse(fn)
    for _ in range(2):
        assert_close(with_gradients(fused, inputs), with_gradients(fn, inputs))


def test_a_result_that_is_not_used_adds_nothing():
    x, y = torch.zeros(2, requires_grad=True), torch.zeros(2, requires_grad=True)
    used, _ = rs.fuse(lambda x, y: (x * 2, (x + y).sqrt()))(x, y)
    used.sum().backward()
    assert x.grad.tolist() == [2, 2] and y.grad is None


def test_a_write_to_an_input_is_in_the_graph():
    def outer(inner):
        def fn(x, w):
            own = x * 2
            return inner(own, w), own

        return fn

    def inner(x, w):
        return x.mul_(w).sin()

    inputs = leaves((3, 4), (4,))
    assert_close(
        with_gradients(outer(rs.fuse(inner)), inputs), with_gradients(outer(inner), inputs)
    )
    with pytest.raises(RuntimeError, match="leaf Variable"):
        rs.fuse(inner)(*inputs)
    assert_close(inputs, leaves((3, 4), (4,)))


def test_a_module_trains_to_the_same_weights():
    def train(wrap):
        torch.manual_seed(0)
        norm, x = torch.nn.LayerNorm(8), torch.randn(5, 8)
        optimizer = torch.optim.SGD(norm.parameters(), 0.1)
        loss = wrap(lambda x: (F.gelu(norm(x) * (1 + norm.weight)) - x).pow(2).mean())
        for _ in range(4):
            optimizer.zero_grad()
            checkpoint(loss, x, use_reentrant=False).backward()
            optimizer.step()
        return list(norm.parameters())

    assert_close(train(rs.fuse), train(lambda fn: fn))


def test_what_would_give_a_wrong_gradient_raises():
    (x,) = leaves((3,))
    fused, own = rs.fuse(lambda x: x.sin()), x * 1
    with pytest.raises(ValueError, match="create_graph is not supported"):
        torch.autograd.grad(fused(x).sum(), x, create_graph=True)
    with pytest.raises(ValueError, match="cannot have an out"):
        fused(x, out=torch.empty_like(x))
    y = fused(own)
    own.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_transforms_see_the_functions_ops():
    (x,) = leaves((3, 4))
    fused = rs.fuse(lambda x: rs.pad(x.sin(), (1, 0)).sum())
    assert_close(torch.vmap(torch.func.grad(fused))(x), x.cos())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, y: rs.pad(x, (2, -1, 0, 1), 5), lambda x, y: F.pad(x, (2, -1, 0, 1), value=5)),
        (lambda x, y: rs.pad(x, (2, 1), mode="reflect"), lambda x, y: F.pad(x, (2, 1), "reflect")),
        (lambda x, y: rs.cat([x, y.T, x], -1), lambda x, y: torch.cat([x, y.T, x], -1)),
        (lambda x, y: rs.stack([x, y.T], 1), lambda x, y: torch.stack([x, y.T], 1)),
        (lambda x, y: rs.contiguous(y.T), lambda x, y: y.T.contiguous()),
        (lambda x, y: rs.contiguous(y.T, "float32"), lambda x, y: y.T.float()),
    ],
)
def test_moves_are_differentiable(ours, theirs, device):
    inputs = leaves((3, 4), (4, 3), device=device)
    assert_close(with_gradients(ours, inputs), with_gradients(theirs, inputs))
    assert torch.autograd.gradgradcheck(
        lambda x, y: ours(x, y).double() ** 2, inputs, eps=1e-2, atol=1e-2
    )
