"""Random programs, written for PyTorch, with an interpreter that is the reference."""

import contextlib
import math
import random

import torch
import torch.nn.functional as F

HALVES = (torch.float16, torch.bfloat16)
EXACT_UNARY = [torch.neg, torch.abs, lambda x: -x, lambda x: x * 3, lambda x: 2 - x]
EXACT_BINARY = [
    torch.add,
    lambda a, b: a - b,
    lambda a, b: a * b,
    torch.minimum,
    torch.max,
    lambda a, b: torch.where(a > b, a, b * 2),
    lambda a, b: torch.where(a <= b, 1, a),
    lambda a, b: a * (a != b),
]
FLOAT_BINARY = [lambda a, b: a / (b.abs() + 1), lambda a, b: a * 0.3 + b]
TRANSCENDENTAL = [
    torch.sin,
    torch.cos,
    torch.tanh,
    torch.sigmoid,
    lambda x: x.tanh().exp(),
    lambda x: torch.log(x.abs() + 1),
    lambda x: x.abs().sqrt(),
    lambda x: torch.rsqrt(x * x + 1),
]


def _factors(rng, count):
    shape = []
    for _ in range(rng.randint(0, 2)):
        shape.append(rng.choice([n for n in range(1, min(count, 64) + 1) if count % n == 0] or [1]))
        count //= shape[-1]
    shape.append(count)
    rng.shuffle(shape)
    return shape


def _index(rng, shape):
    def one(size):
        if size and rng.random() < 0.1:
            return rng.randrange(-size, size)
        start = rng.choice([None, rng.randint(0, size // 2)])
        return slice(start, rng.choice([None, None, -1, size + 2]), rng.choice([1, 1, 1, 2, 3]))

    count = rng.randint(0, len(shape))
    if rng.random() < 0.5:
        key = [..., *map(one, shape[len(shape) - count :])]
    else:
        key = [*map(one, shape[:count])]
    if rng.random() < 0.3:
        key.insert(rng.randint(0, len(key)), None)
    return tuple(key)


def _rearrangement(rng, x):
    """A function of one tensor shaped as `x`."""
    if x.ndim == 0:
        return lambda t: t[None].expand(3)
    dim, other = rng.randrange(-x.ndim, x.ndim), rng.randrange(x.ndim)
    order, key = rng.sample(range(x.ndim), x.ndim), _index(rng, x.shape)
    shape, small = _factors(rng, x.numel()), rng.randint(1, 3)
    amounts = []
    for size in x.shape[::-1][: rng.randint(1, x.ndim)]:
        amounts += [rng.randint(-((size - 1) // 2), 3) if size else 1 for _ in range(2)]
    value, shift = rng.choice([0, 0, 2]), rng.randint(-9, 9)
    times = [rng.choice([1, 1, 2, 3]) for _ in x.shape]

    def overwritten(t):
        t = t.clone()
        t[key] = t[key] * 2
        t.transpose(dim, other)[:small] += 1
        return t

    return rng.choice(
        [
            lambda t: t[key],
            lambda t: t[key],
            lambda t: t.permute(order),
            lambda t: t.transpose(dim, other),
            lambda t: t.reshape(shape),
            lambda t: t.unsqueeze(0).expand(small, *t.shape),
            lambda t: t.split(small, dim)[-1],
            lambda t: torch.cat(t.chunk(small + 1, dim)[::-1], dim),
            lambda t: t.flip(dim),
            lambda t: torch.roll(t, shift, dim),
            lambda t: t.roll(shift),
            lambda t: t.repeat(times),
            lambda t: F.pad(t, amounts, value=value),
            lambda t: F.pad(t, amounts, value=value),
            lambda t: torch.cat([t, -t.flip(other)], dim),
            lambda t: torch.stack([t, t * t], dim),
            lambda t: _sum_in_order(t.narrow(dim, 0, min(t.shape[dim], 4)), dim),
            overwritten,
        ]
    )


def _sum_in_order(t, dim):
    """PyTorch picks its own order."""
    if not isinstance(t, torch.Tensor) or not t.is_floating_point() or t.shape[dim] == 0:
        return t.sum(dim)
    first, *others = t.unbind(dim)
    return sum(others, first.clone())


def _fitted(a, b):
    """`b`, cropped or padded so that it broadcasts to `a`."""
    b = b.reshape(-1)
    shape = [1 if (size + b.shape[0]) % 4 == 0 else size for size in a.shape[b.shape[0] % 2 :]]
    return F.pad(
        b[: math.prod(shape)], (0, max(math.prod(shape) - b.shape[0], 0)), value=1
    ).reshape(shape)


def _input(rng, generator, dtype, scale):
    shape = [rng.choice([1, 2, 3, 4, 5, 8]) for _ in range(rng.randint(0, 3))]
    shape.append(rng.choice([1, 2, 6, 16, 33, 64]))
    if scale > 1:
        shape.insert(rng.randint(0, len(shape)), 1024 * scale // math.prod(shape) + 1)
    x = torch.randperm(math.prod(shape) + 1, generator=generator) - math.prod(shape) // 2
    if dtype.is_floating_point:
        x = (x + 0.37) * (4 / x.numel())
    x = x.to(dtype)[1:].view(shape)
    return x.permute(rng.sample(range(x.ndim), x.ndim)) if rng.random() < 0.3 else x


class Program:
    """A function of `inputs`. Each step appends a value, and transcendental ones come last, so
    that no cancellation or comparison magnifies their last bits."""

    def __init__(self, seed, scale=1):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.dtype = rng.choice(
            [*HALVES, torch.float32, torch.float32, torch.float64, torch.int32, torch.int8]
        )
        self.inputs = [_input(rng, generator, self.dtype, scale) for _ in range(rng.randint(1, 3))]
        self.is_exact = not self.dtype.is_floating_point or rng.random() < 0.7
        self._steps = []
        values = self._widened()
        length = rng.randint(2, 9)
        while len(self._steps) < length:
            step = self._step(rng, values)
            value = step(values)
            if (
                value.numel() <= 20_000 * scale
                and value.ndim <= 6
                and (value.numel() or rng.random() < 0.2)
            ):
                self._steps.append(step)
                values.append(value)
        self._results = {len(values) - 1, *rng.sample(range(len(values)), rng.randint(0, 2))}
        self._last = (lambda x: x) if self.is_exact else rng.choice(TRANSCENDENTAL)

    def _step(self, rng, values):
        i = len(values) - 1 if rng.random() < 0.8 else rng.randrange(len(values))
        j, kind = rng.randrange(len(values)), rng.random()
        if kind < 0.7:
            unary = _rearrangement(rng, values[i]) if kind < 0.6 else rng.choice(EXACT_UNARY)
            return lambda v: unary(v[i])
        binary = rng.choice(EXACT_BINARY + FLOAT_BINARY * self.dtype.is_floating_point)
        return lambda v: binary(v[i], v[j] if v[i].shape == v[j].shape else _fitted(v[i], v[j]))

    def _widened(self):
        return [x.float() if x.dtype in HALVES else x for x in self.inputs]

    def __call__(self, *inputs):
        values = list(inputs)
        for step in self._steps:
            values.append(step(values))
        return [self._last(values[i]) for i in sorted(self._results)]

    def expected(self):
        results = self(*self._widened())
        return [x.to(self.dtype) for x in results] if self.dtype in HALVES else results


def _view(rng, x):
    """It is a view, or a copy, as PyTorch decides."""
    key, order = _index(rng, x.shape), rng.sample(range(x.ndim), x.ndim)
    shape, dim = _factors(rng, x.numel()), rng.randrange(max(x.ndim, 1))
    return rng.choice(
        [
            lambda t: t[key],
            lambda t: t[key],
            lambda t: t.permute(order),
            lambda t: t.reshape(shape),
            lambda t: t.flatten(),
            lambda t: t.contiguous(),
            lambda t: t.to(torch.int64),
            lambda t: t.clone(),
            lambda t: t.diagonal(),
            lambda t: t.unfold(dim, 2, 3),
            lambda t: t.chunk(2, dim)[-1],
            lambda t: t.flip(dim),
            lambda t: t * 3,
            lambda t: t - t.sum(dim, keepdim=True),
        ]
    )


WRITES = [
    lambda x, y: x.add_(y, alpha=2),
    lambda x, y: x.copy_(y),
    lambda x, y: x.__ixor__(y),
    lambda x, y: x.masked_fill_(y > 9, -1),
    lambda x, y: x.clamp_(max=20).neg_(),
    lambda x, y: torch.maximum(x, y, out=x),
    lambda x, y: x.fill_(5),
]


class AliasingProgram:
    """Views and copies of integer inputs, and writes through any of them."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self._layouts = []
        for _ in range(rng.randint(1, 2)):
            shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 3))]
            self._layouts.append(
                (shape, rng.sample(range(len(shape)), len(shape)), rng.randint(1, 2))
            )
        self._steps, values = [], self.inputs()
        while len(self._steps) < 7:
            i, j = rng.randrange(len(values)), rng.randrange(len(values))
            view, write = _view(rng, values[i]), rng.choice(WRITES)

            def step(v, i=i, j=j, view=view, write=write, writes=rng.random() < 0.4):  # noqa: B008
                return write(v[i], _fitted(v[i], v[j])) if writes else view(v[i])

            with contextlib.suppress(RuntimeError, IndexError):  # too few dimensions or elements
                values.append(step(values))
                self._steps.append(step)
        self._results = rng.sample(range(len(values)), 3)

    def inputs(self):
        return [
            torch.arange(math.prod(shape) * step)[::step].view(shape).permute(order)
            for shape, order, step in self._layouts
        ]

    def __call__(self, *inputs):
        values = list(inputs)
        for step in self._steps:
            values.append(step(values))
        return [values[i] for i in self._results]
