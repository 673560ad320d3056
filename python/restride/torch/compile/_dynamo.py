"""Importing this lets Dynamo put restride's functions in its graphs. On the fake tensors that trace
those, they run as the PyTorch ops that they equal."""

from torch._dynamo import trace_rules

from restride import _core
from restride.torch.compile._spelled import SPELLED

# As torch.compiler.allow_in_graph does, but that needs a weak reference.
for _name in SPELLED:
    trace_rules._allowed_callable_ids.add(id(getattr(_core, _name)))
