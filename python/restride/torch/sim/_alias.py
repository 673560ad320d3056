"""Lets "cuda" or "xpu" name the sim devices.

The program sees the alias, and PyTorch's own Python the truth: it would otherwise take paths that
need the real driver.
"""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from restride import _internal
from restride.torch.sim import _module
from restride.torch.sim._streams import index_of

_LIBRARIES = ("torch", "restride")


def _caller_is_program() -> bool:
    """Whoever called the function that calls this."""
    module = sys._getframe(2).f_globals.get("__name__") or ""
    return module.partition(".")[0] not in _LIBRARIES


def _cuda_capability(device: Any = None) -> tuple[int, int]:
    """Programs ask in order to choose between float16 and bfloat16."""
    return (8, 0) if _module.get_device_properties(device).has_bfloat16_conversions else (7, 0)


def _cuda_properties(device: Any = None) -> SimpleNamespace:
    major, minor = _cuda_capability(device)
    return SimpleNamespace(
        **_module.get_device_capability(device),
        major=major,
        minor=minor,
        warp_size=32,
        multi_processor_count=1,
    )


_CUDA_FORMS = {"get_device_capability": _cuda_capability, "get_device_properties": _cuda_properties}


class _Renaming(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, alias: "Alias") -> None:
        super().__init__()
        self._alias = alias
        self._to_device = getattr(torch._C.TensorBase, alias.name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._alias.is_undone:
            return func(*args, **(kwargs or {}))
        if func is self._to_device:
            func = _to_sim
        return self._alias.renaming(func)(*args, **(kwargs or {}))


def _to_sim(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    index = index_of(device)
    return tensor.to(torch.device("sim", index), non_blocking=non_blocking, **options)


class Alias:
    def __init__(self, name: str) -> None:
        self.name = name
        self.is_undone = False
        self._pattern = re.compile(rf"{name}(:\d+)?")
        self._true_type = torch.device.type.__get__
        self._undo = contextlib.ExitStack()
        self._rename_in_arguments()
        self._replace_module()
        self._rename_in_answers()

    def undo(self) -> None:
        self.is_undone = True
        self._undo.close()

    def renamed(self, value: Any) -> Any:
        if isinstance(value, str) and (named := self._pattern.fullmatch(value)):
            return f"sim{named[1] or ''}"
        if isinstance(value, torch.device) and self._true_type(value) == self.name:
            return torch.device("sim", value.index)
        return value

    def renaming(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            kwargs = {key: self.renamed(value) for key, value in kwargs.items()}
            return function(*map(self.renamed, args), **kwargs)

        return call

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        assign: Any = _internal.set_type_attribute if owner is torch.device else setattr
        if name in vars(owner):
            self._undo.callback(assign, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        assign(owner, name, value)

    def _rename_in_arguments(self) -> None:
        mode = self._undo.enter_context(_Renaming(self))
        start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

        def start_in_mode(thread: threading.Thread) -> None:
            with mode:
                start(thread)

        self._replace(threading.Thread, "_bootstrap_inner", start_in_mode)
        # No mode sees these.
        for owner, name in (
            (torch.amp.autocast, "__init__"),
            (torch.amp.GradScaler, "__init__"),
            (torch, "is_autocast_enabled"),
            (torch, "get_autocast_dtype"),
            (torch.serialization, "default_restore_location"),
            (torch, "load"),
        ):
            function = getattr(owner, name)
            self._replace(owner, name, functools.wraps(function)(self.renaming(function)))
        for name in ("Generator", "Stream", "Event"):
            self._replace(torch, name, self._renaming_class(getattr(torch, name)))

    def _renaming_class(self, original: Any) -> Any:
        """It stands in for `original`, and makes objects of that."""
        renaming = self.renaming

        class StandIn(type(original)):  # type: ignore[misc]
            def __call__(cls, *args: Any, **kwargs: Any) -> Any:
                make = original if cls is stand_in else super().__call__
                return renaming(make)(*args, **kwargs)

            def __instancecheck__(cls, instance: Any) -> bool:
                return type.__instancecheck__(original if cls is stand_in else cls, instance)

            def __subclasscheck__(cls, kind: type) -> bool:
                return type.__subclasscheck__(original if cls is stand_in else cls, kind)

            def __eq__(cls, other: object) -> bool:
                return other is cls or (cls is stand_in and other is original)

            def __hash__(cls) -> int:
                return type.__hash__(original if cls.__base__ is original else cls)

        stand_in = StandIn(original.__name__, (original,), {"__module__": "torch"})
        return stand_in

    def _replace_module(self) -> None:
        module = getattr(torch, self.name)
        owners = (module, module.memory, module.random, module.streams)
        for name in (*_module.__all__, "_DeviceGuard"):
            ours = getattr(_module, name)
            if self.name == "cuda":
                ours = _CUDA_FORMS.get(name, ours)
            if not hasattr(module, name):
                continue
            theirs = getattr(module, name)
            is_class = isinstance(ours, type)
            stand_in = self._renaming_class(ours) if is_class else self._for_program(ours, theirs)
            for owner in owners:
                if getattr(owner, name, None) is theirs:
                    self._replace(owner, name, stand_in)
        self._replace(module, "default_generators", _module.default_generators)

    def _for_program(self, ours: Any, theirs: Any) -> Any:
        renaming = self.renaming(ours)

        @functools.wraps(theirs)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (renaming if _caller_is_program() else theirs)(*args, **kwargs)

        return call

    def _rename_in_answers(self) -> None:
        flag = f"is_{self.name}"
        true_flag = getattr(torch.Tensor, flag).__get__

        def type_of(device: Any) -> str:
            true_type: str = self._true_type(device)
            return self.name if true_type == "sim" and _caller_is_program() else true_type

        def is_on_alias(tensor: Any) -> bool:
            return bool(true_flag(tensor) or (tensor.is_sim and _caller_is_program()))

        self._replace(torch.device, "type", property(type_of))
        self._replace(torch.Tensor, flag, property(is_on_alias))
