"""A fused function is never stale, and keeps nothing alive."""

import dataclasses
import functools
import gc
import random
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import restride as rs
from helpers import distinct, iota
from restride.torch.compile import _tracing

FACTOR = 2


@pytest.fixture
def traces(monkeypatch):
    """Grows whenever a function is run on fake tensors."""
    made, trace = [], _tracing.Tracer.trace
    monkeypatch.setattr(_tracing.Tracer, "trace", lambda self: made.append(1) or trace(self))
    return made


@dataclasses.dataclass
class Config:
    shift: float = 0.5
    order: tuple = (0, 1)


class Layer(nn.Module):
    gain = 1

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(distinct(4, start=1))
        self.register_buffer("seen", torch.zeros(4))
        self.k, self.config, self.options = 3, Config(), {"biases": [1.0]}
        self.activation = nn.ReLU()

    @property
    def scale(self):
        return self.k * self.gain

    def forward(self, x):
        y = self.activation(x * (1 + self.weight) - 4) * self.scale + self.config.shift
        if self.training:
            self.seen.add_(y.detach().sum(0))
        return y.permute(self.config.order) + sum(self.options["biases"]) + self.seen


def step(m, n):
    with torch.no_grad():
        m.weight -= n / 8


CHANGES = [
    step,
    lambda m, n: setattr(m, "weight", nn.Parameter(distinct(4, start=n))),
    lambda m, n: setattr(m.weight, "data", distinct(8, start=n)[::2]),
    lambda m, n: m.weight.requires_grad_(n % 2 == 0),
    lambda m, n: m.load_state_dict({"weight": distinct(4) * n, "seen": distinct(4)}),
    lambda m, n: m.load_state_dict({"weight": distinct(4) - n, "seen": distinct(4)}, assign=True),
    lambda m, n: m.train(n % 2 == 0),
    lambda m, n: m.to(torch.float64 if n % 2 else torch.float32),
    lambda m, n: setattr(m, "k", [2, 2.0, True, -0.0, 0.0][n % 5]),
    lambda m, n: setattr(m, "gain", n),
    lambda m, n: setattr(type(m), "gain", n),
    lambda m, n: setattr(m.config, "shift", n),
    lambda m, n: setattr(m, "config", Config(order=(n % 2, 1 - n % 2))),
    lambda m, n: m.options["biases"].append(n),
    lambda m, n: m.options.update(biases=[distinct(4, start=n)]),
    lambda m, n: setattr(m, "activation", nn.LeakyReLU(n / 4)),
    lambda m, n: setattr(m.activation, "negative_slope", n / 2),
    lambda m, n: m.activation.register_forward_hook(lambda module, args, y: y + n),
]


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(s, marks=pytest.mark.long) for s in range(3, 30))]
)
def test_generated_changes_between_calls(seed):
    rng = random.Random(seed)
    ours, theirs = (type("Own", (Layer,), {"gain": 1})() for _ in range(2))
    fused = [rs.fuse(ours), rs.fuse(lambda x: ours(x)), rs.fuse(ours.forward)][seed % 3]
    compared = 0
    for change in rng.sample(CHANGES, len(CHANGES)):
        n = rng.randint(1, 9)
        for module in (ours, theirs):
            change(module, n)
        for _ in range(2):
            with torch.set_grad_enabled(rng.random() < 0.3):
                x = distinct(4, 4, start=rng.randint(-9, 9)) / 4
                result, expected = fused(x), theirs(x)
            torch.testing.assert_close((result, ours.seen), (expected, theirs.seen))
            assert result.requires_grad == expected.requires_grad
            for module in (ours, theirs):
                module.seen.div_(64)
            compared += 1
    assert compared == 2 * len(CHANGES)


@pytest.mark.parametrize("convert", [torch.from_numpy, np.asarray, rs.asarray])
def test_globals_closures_defaults_and_items(convert, monkeypatch):
    shift, box, space = 1, {"a": [1]}, types.SimpleNamespace(b=1)

    def helper(x, power=1):
        return x * power

    def fn(x):
        return helper(x) * FACTOR + shift + box["a"][0] * space.b

    fused, x = rs.fuse(fn), convert(iota(3))

    def check():
        for _ in range(2):
            assert np.asarray(fused(x)).tolist() == np.asarray(fn(x)).tolist()

    check()
    monkeypatch.setitem(globals(), "FACTOR", 5)
    check()
    shift = 7
    check()
    box["a"][0] = 3
    check()
    space.b = 4
    check()
    helper.__defaults__ = (2,)
    check()
    assert "traced at each call" not in str(fused.explain(x))


def test_modes():
    def fn(x):
        return x / 3 + torch.ones(3) * torch.is_grad_enabled(), F.softmax(x.bfloat16(), 0)

    fused, x = rs.fuse(fn), torch.arange(3)
    for mode in (
        torch.enable_grad,
        torch.no_grad,
        torch.inference_mode,
        functools.partial(torch.autocast, "cpu"),
    ):
        for dtype in (torch.float64, torch.float32):
            torch.set_default_dtype(dtype)
            with mode():
                torch.testing.assert_close(fused(x), fn(x))


@pytest.mark.parametrize("convert", [torch.from_numpy, np.asarray])
def test_what_no_guard_can_see_is_traced_at_each_call(convert):
    numbers, calls, table = iter(range(1, 9)), [], np.ones(3, np.float32)
    x = convert(iota(3))
    for fn, expected, reason in [
        (lambda x: x * next(numbers), [2, 4], "a range_iterator"),
        (lambda x: calls.append(1) or x * len(calls), [2, 4], "it changes"),
        (lambda x: x * float(table.sum()), [6 * 3, 6 * 4], "captured ndarray"),
    ]:
        fused, results = rs.fuse(fn), []
        table[:] = 2
        for _ in range(2):
            table[:] += 1
            results.append(float(fused(x)[2]))
        assert results == expected
        assert reason in str(fused.explain(x))


def test_random_numbers_are_drawn_at_each_call():
    def fn(x):
        return x + torch.randn(3) + random.random()

    def draws(function):
        torch.manual_seed(0)
        random.seed(0)
        return [function(torch.zeros(3)) for _ in range(3)]

    torch.testing.assert_close(draws(rs.fuse(fn)), draws(fn))


def test_layers_of_one_class_share_a_trace_and_are_freed(traces):
    class Scale(nn.Module):
        def __init__(self, start):
            super().__init__()
            self.weight = nn.Parameter(distinct(3, start=start))

        @rs.fuse
        def forward(self, x):
            return x * (1 + self.weight)

    layers = [Scale(start) for start in range(5)]
    assert [layer(torch.ones(3))[0].item() for layer in layers] == [1, 2, 3, 4, 5]
    assert len(traces) == 2  # for these sizes, and for any
    left = [weakref.ref(x) for layer in layers for x in (layer, layer.weight)]
    del layers
    gc.collect()
    assert [ref() for ref in left] == [None] * 10


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_new_length_is_not_traced(traces, needs_gradient):
    def fn(x, cos):
        first, second = x.transpose(0, 1).chunk(2, -1)
        return F.rms_norm(torch.cat((-second, first), -1), (6,)) * cos / x.shape[0]

    fused = rs.fuse(fn)
    for length in range(5, 40):
        x, cos = distinct(length, 2, 6).requires_grad_(needs_gradient), distinct(length, 6)
        result, expected = fused(x, cos), fn(x, cos)
        torch.testing.assert_close(result, expected)
        if needs_gradient:
            torch.testing.assert_close(
                *(torch.autograd.grad(y.sum(), x) for y in (result, expected))
            )
    assert len(traces) == 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * 2 if len(x) % 3 else -x,
        lambda x: x[:6] + 1,
        lambda x: x * (2 if isinstance(x.shape[0], int) else 3),
        lambda x: x * len(str(x.shape[0])),
        lambda x: torch.stack([row * i for i, row in enumerate(x)]),
        lambda x: x * x.shape[0] ** -0.5 + torch.arange(x.shape[0]),
        lambda x: torch.cat(x.split(4)[::-1]),
        lambda x: x + {4: 1, 9: 2}.get(len(x), 0),
    ],
)
def test_a_function_may_depend_on_the_length_in_any_way(fn):
    fused = rs.fuse(fn)
    for length in (4, 5, 6, 1, 9, 12, 2):
        torch.testing.assert_close(fused(distinct(length)), fn(distinct(length)))


def test_one_tensor_twice_and_then_two():
    def fn(a, b):
        return a.add_(1) * (2 if a is b else 3) + b

    fused = rs.fuse(fn)
    for is_same in (True, False, True):
        ours, theirs = ([distinct(3)] * 2 if is_same else [distinct(3), distinct(3)] for _ in "ab")
        torch.testing.assert_close((fused(*ours), ours), (fn(*theirs), theirs))
