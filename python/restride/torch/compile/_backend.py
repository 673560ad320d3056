"""`torch.compile(model, backend="restride")`. PyTorch finds it through an entry point."""

from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition

from restride.torch.compile import _dynamo  # noqa: F401
from restride.torch.compile._partition import partitioned
from restride.torch.compile._recorder import tensors_in
from restride.torch.compile._regions import Region, load_kernels


def _compile(module: Any, example_inputs: Any) -> Any:
    module = partitioned(module)
    # It takes its inputs out of the list, so that a backward frees each when it is done with it.
    module.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    module.recompile()
    unloaded = [node.target for node in module.graph.nodes if isinstance(node.target, Region)]

    def run(inputs: list[Any]) -> Any:
        if unloaded:
            load_kernels(unloaded.copy())
            unloaded.clear()
        return module.forward(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _finds_ties(node: Any) -> bool:
    sources = tensors_in([x.meta.get("val") for x in node.all_input_nodes])
    return node.target is torch.ops.aten.eq.Tensor and any(
        x.is_floating_point() and x.itemsize < 4 for x in sources
    )


def _split(joint: Any, inputs: Any, **options: Any) -> Any:
    """A narrow float that the backward computes again may be rounded at other places. The backward
    of a maximum, which looks for equal values, would then find none."""
    saves_all = any(map(_finds_ties, joint.graph.nodes))
    partition = default_partition if saves_all else min_cut_rematerialization_partition
    return partition(joint, inputs, **options)


def backend(module: Any, example_inputs: Any, **options: Any) -> Any:
    if given := [name for name, value in options.items() if value not in (None, "default", {})]:
        raise ValueError(f"torch.compile: got {' and '.join(given)}; the restride backend has none")
    compiler = aot_autograd(
        fw_compiler=_compile, partition_fn=_split, keep_inference_input_mutations=True
    )
    return compiler(module, example_inputs)
