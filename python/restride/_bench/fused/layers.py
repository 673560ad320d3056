"""Norms, activations and RoPE, forward and backward, beside PyTorch eager and torch.compile."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F

import restride as rs
from restride._bench.fused.rope import rotate
from restride._bench.measure import PlainCopies, Row, Settings, Work, race

WIDTHS = (64, 1024, 4096, 16384)
HEADS = 8

# Each is PyTorch's fastest spelling, with its arguments: "x" is as large as the result, "w" is a
# row of weights, and "t" a table for all heads, which gets no gradient.
LAYERS: dict[str, tuple[Callable[..., Any], str]] = {
    "RMSNorm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), "xw"),
    "LayerNorm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), "xww"),
    "SwiGLU": (lambda gate, up: F.silu(gate) * up, "xx"),
    "GELU": (lambda x: F.gelu(x), "x"),
    "RoPE": (rotate, "xtt"),
}

Race = Callable[[str, Mapping[str, Work], int], Row]


def _inputs(kinds: str, elements: int, width: int, device: str) -> list[Any]:
    tokens = max(elements // HEADS // width, 2)
    shapes = {"x": (HEADS, tokens, width), "w": (width,), "t": (tokens, width)}
    torch.manual_seed(0)
    return [torch.randn(shapes[kind], device=device).bfloat16() for kind in kinds]


def _backward(function: Callable[..., Any], inputs: list[Any], kinds: str, tangent: Any) -> Work:
    given = [x.detach().requires_grad_(k != "t") for x, k in zip(inputs, kinds, strict=True)]
    leaves = [x for x in given if x.requires_grad]
    return partial(torch.autograd.grad, function(*given), leaves, tangent, retain_graph=True)


def _check(case: str, ours: Any, wide: Any) -> None:
    for result, expected in zip(ours, wide, strict=True):
        if not (result - expected).abs().max() <= 2**-7 * expected.abs().max():
            raise rs.Error(f"bench: restride's result for {case!r} differs from the reference")


def measure(settings: Settings, device: str, elements: int, beside_the_copy: Race) -> Iterator[Row]:
    torch._functorch.config.donated_buffer = False  # or Inductor's backward could run only once
    for name, (function, kinds) in LAYERS.items():
        for width in WIDTHS[:1] if settings.quick else WIDTHS:
            inputs = _inputs(kinds, 1 << 12 if settings.quick else elements, width, device)
            wide = [x.float() for x in inputs]
            ways: dict[str, Any] = {"restride": rs.fuse(function), "torch": function}
            if settings.compile:
                torch.compiler.reset()
                ways["torch.compile"] = torch.compile(function, dynamic=False)

            case = f"{name} {width}"
            contenders: dict[str, Work] = {way: partial(f, *inputs) for way, f in ways.items()}
            _check(case, [contenders["restride"]()], [function(*wide)])
            read = sum(x.nbytes for x in inputs)
            yield beside_the_copy(case, contenders, read + inputs[0].nbytes)

            case, tangent = f"{case}, backward", torch.randn_like(inputs[0])
            contenders = {way: _backward(f, inputs, kinds, tangent) for way, f in ways.items()}
            gradients: Any = contenders["restride"]()
            _check(case, gradients, _backward(function, wide, kinds, tangent.float())())
            read += 0 if "t" in kinds else tangent.nbytes  # a rotation's backward needs no x
            yield beside_the_copy(case, contenders, read + sum(x.nbytes for x in gradients))


def run(settings: Settings) -> Iterator[Row]:
    def beside_the_copy(case: str, contenders: Mapping[str, Work], moved: int) -> Row:
        everyone = {**contenders, **PlainCopies(moved).contenders(moved)}
        return Row(case, race(everyone, 3 if settings.quick else 9), moved_bytes=moved)

    return measure(settings, "cpu", settings.scale << 24, beside_the_copy)
