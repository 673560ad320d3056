"""Diffusers' group offloading, which prefetches on a stream. The argument: its options as JSON."""

import json
import sys

import torch
from diffusers import FluxTransformer2DModel

torch.manual_seed(0)
model = FluxTransformer2DModel(1, 4, None, 3, 3, 16, 2, 32, 32, axes_dims_rope=(4, 4, 8)).eval()
shapes = [(2, 16, 4), (2, 6, 32), (2, 32), (2,), (16, 3), (6, 3)]
inputs = [torch.rand(shape) for shape in shapes]
with torch.no_grad():
    expected = model(*inputs).sample
    model.enable_group_offload(torch.device("cuda"), **json.loads(sys.argv[1]))
    for _ in range(3):
        torch.testing.assert_close(model(*(x.cuda() for x in inputs)).sample.cpu(), expected)
