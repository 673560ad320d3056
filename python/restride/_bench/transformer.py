"""A small language model in plain PyTorch, with each half on a device of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

VOCABULARY = 512


class Transformer(nn.Module):  # type: ignore[misc]
    """`reentrant` turns on activation checkpointing, in that mode."""

    def __init__(
        self,
        devices: Sequence[str],
        width: int,
        dropout: float = 0.0,
        reentrant: bool | None = None,
    ) -> None:
        super().__init__()
        self.devices, self.reentrant = devices, reentrant
        self.embedding = nn.Embedding(VOCABULARY, width).to(devices[0])
        options = {"dropout": dropout, "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, **options).to(device)
            for device in devices
        )
        self.head = nn.Linear(width, VOCABULARY).to(devices[-1])

    def forward(self, tokens: Any) -> Any:
        """The loss of predicting each next token."""
        x = self.embedding(tokens[:, :-1].to(self.devices[0]))
        for layer, device in zip(self.layers, self.devices, strict=True):
            mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device)
            arguments = (x.to(device), mask, None, True)
            if self.reentrant is None:
                x = layer(*arguments)
            else:
                x = checkpoint(layer, *arguments, use_reentrant=self.reentrant)
        return cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten().to(x.device))


def trainer(
    devices: Sequence[str], width: int, batch: int, length: int, *, mesh: Any = None, **options: Any
) -> Callable[[], float]:
    """Each call of the result takes one step, and gives its loss. With a mesh, under FSDP2."""
    torch.manual_seed(0)
    model = Transformer(devices, width, **options)
    if mesh is not None:
        from torch.distributed.fsdp import fully_shard

        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
    tokens = torch.randint(VOCABULARY, (batch, length + 1))
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        optimizer.zero_grad()
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step
