"""What is compiled for a GPU runs uncompiled on sim devices."""

import functools
import os
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from restride.torch.sim._alias import Alias


def register() -> None:
    """Inductor generates no code for these devices, so their graphs run as they are."""
    wrapper = torch._TorchCompileInductorWrapper
    compile_graph = wrapper.__call__

    def call(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
        if any(getattr(value, "is_sim", False) for value in values):
            return graph.forward
        return compile_graph(self, graph, inputs, **options)

    wrapper.__call__ = call


def _serve_flex_attention(alias: Alias, module: Any) -> None:
    """By its reference form, which autograd follows into the tensors that a score_mod captures."""
    from torch._higher_order_ops.flex_attention import sdpa_dense

    validate, operator = module._validate_device, module.flex_attention_hop

    def attend(query: Any, key: Any, value: Any, *rest: Any) -> Any:
        if not query.is_sim:
            return operator(query, key, value, *rest)
        dtype = torch.get_autocast_dtype("sim") if torch.is_autocast_enabled("sim") else None
        with torch.autocast("sim", enabled=False):
            return sdpa_dense(*(x.to(dtype) for x in (query, key, value)), *rest)

    alias.replace(module, "_validate_device", lambda *xs: xs[0].is_sim or validate(*xs))
    alias.replace(module, "flex_attention_hop", attend)


def answer_to(alias: Alias) -> None:
    """Dynamo would trace what the alias replaces, and be taken for the caller, so it is off."""
    # Transformers would fetch compiled CUDA kernels for some layers.
    if "USE_HUB_KERNELS" not in os.environ:
        os.environ["USE_HUB_KERNELS"] = "0"
        alias.on_undo(lambda: os.environ.pop("USE_HUB_KERNELS", None))
    alias.when_imported(
        "torch._dynamo", lambda dynamo: alias.enter(dynamo.set_stance("force_eager"))
    )
    alias.when_imported(
        "torch.nn.attention.flex_attention", functools.partial(_serve_flex_attention, alias)
    )
