"""rst.WeightSender and rst.WeightReceiver."""

from collections.abc import Mapping
from typing import Any

import torch

from restride import _internal
from restride._checkpoint import sync
from restride._checkpoint.sources import StrPath
from restride.torch.checkpoint import _save, _state


def _unwrapped(value: Any) -> Any:
    """The other side knows a model by the names that it has without DDP and torch.compile."""
    if isinstance(value, torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(value.module)
    is_compiled = isinstance(value, torch.nn.Module) and "_orig_mod" in value._modules
    return _unwrapped(value._orig_mod) if is_compiled else value


class _TorchState(sync.FollowedState):
    module_type = torch.nn.Module

    def add_to(self, live: _internal.LiveState, op: str) -> list[Any]:
        state = _unwrapped(self.state)
        if isinstance(state, Mapping):
            state = {key: _unwrapped(value) for key, value in state.items()}
        is_alone = _state.is_stateful(state)
        opened = state.state_dict() if is_alone else _state.open_state(op, state)
        tensors = {}
        for name, slot in _state.flatten(op, opened).items():
            if _state.is_tensor(value := slot.value):
                # Layers may be compiled one by one.
                tensors[name.replace("_orig_mod.", "")] = _state.parts_of(op, name, value)
            elif self.is_written and value is not None:
                kind = type(value).__name__
                raise TypeError(f"{op}: {name!r} has type {kind}; only tensors can be received")
        if not tensors and self.is_written:
            raise ValueError(f"{op}: the state has no tensors")
        if self.is_written:
            used, self._copies = _state.add_destinations(live, tensors)
            self._opened = (
                [(state, opened)]
                if is_alone
                else [(state[key], own) for key, own in opened.items()]
            )
            return used
        return [
            local
            for name, parts in tensors.items()
            for local in _state.add_sources(live, name, parts)
        ]

    def after_receiving(self) -> None:
        for local, filled in self._copies:
            local.copy_(filled)
        if not self.made:
            return
        torch.autograd.graph.increment_version(self.made)
        # A state dict with tensors of its own making has to be loaded.
        for owner, values in self._opened:
            if _state.is_stateful(owner):
                owner.load_state_dict(values)


def _config_of(state: Any) -> str:
    """That of a model from transformers, if the state is one or has just one."""
    models = map(_unwrapped, state.values() if isinstance(state, Mapping) else [state])
    configs = [getattr(own, "config", None) for own in models if isinstance(own, torch.nn.Module)]
    to_text = getattr(configs[0], "to_json_string", None) if len(configs) == 1 else None
    return to_text() if to_text is not None else ""


class WeightSender(sync.WeightSender):
    """Sends a model, or a nested dict as `save` takes, to other processes, version after version.

    `address` is a path on this host, or "host:port" with a `token`. All ranks of the default group
    or of `process_group` make the same calls; with `no_dist`, this process sends alone.
    """

    def __init__(
        self,
        state: Any,
        address: StrPath,
        receivers: int = 1,
        token: str | bytes | None = None,
        *,
        process_group: Any = None,
        no_dist: bool = False,
    ) -> None:
        group = None if no_dist else _save.own_group("WeightSender", process_group)
        self._open(_TorchState(state, False), address, receivers, token, group, _config_of(state))


class WeightReceiver(sync.WeightReceiver):
    """Fills a model, or a nested dict, in place with each version of a WeightSender's.

    A DTensor gets its own part. A plain tensor gets the whole, or with `layout` what `rank` of it
    holds, as `restride reshard` would write it with these options.
    """

    _follow = _TorchState
