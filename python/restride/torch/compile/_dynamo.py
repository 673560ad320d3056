"""Importing this tells Dynamo which PyTorch ops restride's functions are."""

import torch

from restride import _core
from restride.torch.compile._spelled import SPELLED

for _name, _function in SPELLED.items():
    torch.compiler.substitute_in_graph(getattr(_core, _name), skip_signature_check=True)(_function)
