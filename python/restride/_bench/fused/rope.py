"""Rotary embeddings as eight models compute them, forward and backward, written for PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from restride._bench.measure import torch


def rotate(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def _rotate_back(dy: Any, cos: Any, sin: Any) -> Any:
    first, second = (dy * sin).chunk(2, -1)
    return dy * cos + torch.cat((second, -first), -1)


@dataclass(frozen=True)
class Variant:
    """The results are [batch, heads, tokens, size], with each key and value head repeated."""

    name: str
    batch: int
    heads: int
    groups: int
    size: int
    # grouped: [B, T, G, r + 2, D]; blocked: [B, T, (H + 2G) D]; separate: three of [B, T, n D]
    layout: Literal["grouped", "blocked", "separate"]
    returns_values: bool = True
    theta: float = 0  # if not 0, cos and sin are computed from positions and frequencies
    has_table_gradients: bool = False

    def inputs(self, tokens: int) -> list[Any]:
        b, h, g, d = self.batch, self.heads, self.groups, self.size
        shapes: list[tuple[int, ...]] = [(b, tokens, n * d) for n in (h, g, g)]
        if self.layout != "separate":
            shapes = [
                (b, tokens, g, h // g + 2, d)
                if self.layout == "grouped"
                else (b, tokens, (h + 2 * g) * d)
            ]
        if not self.theta:
            shapes += [(b if self.has_table_gradients else 1, tokens, d)] * 2
        generator = torch.Generator().manual_seed(0)
        tensors = [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]
        if self.theta:
            tensors += [
                torch.arange(tokens).float(),
                self.theta ** (torch.arange(d // 2) * (-2 / d)),
            ]
        return tensors

    def forward(self, *inputs: Any) -> list[Any]:
        q, k, v = self._heads(inputs[:-2])
        cos, sin = self._tables(inputs[-2], inputs[-1], q.dtype)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        results = (q, k, v) if self.returns_values else (q, k)
        return [x.expand(q.shape).flatten(1, 2).contiguous() for x in results]

    def backward_inputs(self, inputs: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
        return [*gradients, *(inputs[:2] if self.has_table_gradients else []), *inputs[-2:]]

    def backward(self, *inputs: Any) -> list[Any]:
        cos, sin = self._tables(inputs[-2], inputs[-1], inputs[0].dtype)
        dq, *repeated = (
            x.unflatten(1, (self.groups, -1)) for x in inputs[: 2 + self.returns_values]
        )
        dk, *dv = (x.sum(2, keepdim=True) for x in repeated)
        parts = [
            _rotate_back(dq, cos, sin),
            _rotate_back(dk, cos, sin),
            dv[0] if dv else torch.zeros_like(dk),
        ]
        parts = [x.permute(0, 3, 1, 2, 4) for x in parts]
        if self.layout == "grouped":
            return [torch.cat(parts, 3)]
        results = [x.flatten(2).contiguous() for x in parts]
        if self.has_table_gradients:
            q, k = self._heads(inputs[3:5])
            results.append((dq * q).sum((1, 2)) + (dk * k).sum((1, 2)))
            q, k = (
                torch.cat((-x[..., self.size // 2 :], x[..., : self.size // 2]), -1) for x in (q, k)
            )
            results.append((dq * q).sum((1, 2)) + (dk * k).sum((1, 2)))
        return results if self.layout == "separate" else [torch.cat(results, 2)]

    def _heads(self, inputs: Sequence[Any]) -> list[Any]:
        """Each as [B, G, heads of a group, T, D]."""
        h, g, d = self.heads, self.groups, self.size
        if self.layout == "grouped":
            return list(inputs[0].permute(0, 2, 3, 1, 4).split((h // g, 1, 1), 2))
        if self.layout == "blocked":
            inputs = inputs[0].split((h * d, g * d, g * d), 2)
        return [x.unflatten(2, (g, -1, d)).permute(0, 2, 3, 1, 4) for x in inputs]

    def _tables(self, first: Any, second: Any, dtype: Any) -> tuple[Any, Any]:
        if self.theta:
            angles = first[None, :, None] * torch.cat((second, second))
            first, second = angles.cos().to(dtype), angles.sin().to(dtype)
        return first[:, None, None], second[:, None, None]


VARIANTS = [
    Variant("Llama-2-7B", 2, 32, 32, 128, "grouped", returns_values=False),
    Variant("Llama-3-8B", 2, 32, 8, 128, "grouped", returns_values=False),
    Variant("Qwen2.5-7B", 1, 28, 4, 128, "separate", has_table_gradients=True),
    Variant("Phi-3.5-mini", 1, 32, 32, 96, "blocked", theta=1e4),
    Variant("Mistral-Nemo", 1, 32, 8, 128, "separate", theta=1e6),
    Variant("LitGPT Gemma-2-9B", 1, 16, 8, 256, "grouped"),
    Variant("LitGPT Llama-3-8B", 1, 32, 8, 128, "grouped"),
    Variant("LitGPT Phi-3.5-mini", 1, 32, 32, 96, "grouped"),
]
