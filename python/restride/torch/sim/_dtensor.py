"""DTensor's random ops on sim devices.

It moves each shard to its own offset in a GPU's Philox stream. The CPU's generator has no offsets,
so here an offset picks a seed instead, together with one number that all ranks draw.
"""

from typing import Any

import torch

# A seed and an offset.
_PHILOX_BYTES = 16
# The CPU's state begins with what `initial_seed` answers.
_SEED = slice(8)


class _OffsetState:
    def __init__(self, state: Any) -> None:
        self._start = state.cpu()
        self.offset = torch.zeros(1, dtype=torch.int64, device="cpu")

    @property
    def state(self) -> Any:
        generator = torch.Generator().set_state(self._start)
        drawn = torch.randint(1 << 62, (), generator=generator, device="cpu")
        state = generator.manual_seed(int(drawn + self.offset)).get_state()
        state[_SEED] = self._start[_SEED]
        return state


def give_offsets(module: Any) -> None:
    """`module` is torch.distributed.tensor._random."""
    philox = module._PhiloxState
    module._PhiloxState = lambda x: (philox if len(x) == _PHILOX_BYTES else _OffsetState)(x)
