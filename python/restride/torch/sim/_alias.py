"""Lets "cuda" or "xpu" name the sim devices.

The program sees the alias, and PyTorch's own Python the truth: it would otherwise take paths that
need the real driver.
"""

import contextlib
import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import wrapt
from torch.overrides import TorchFunctionMode

from restride import _internal
from restride.torch.sim import _module
from restride.torch.sim._streams import index_of

_LIBRARIES = ("torch", "restride")
# These count the devices for `--nproc-per-node gpu`, and synchronize only where there is CUDA.
_LIKE_PROGRAMS = (
    "torch.distributed.run",
    "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook",
)
# What PyTorch's own code hears, also on a machine that has a GPU.
_ABSENT = {"is_available": False, "is_initialized": False, "device_count": 0}
_DEVICE_NAMES = frozenset({str, torch.device})
_OPERATORS = frozenset({torch._ops.OpOverload, torch._ops.OpOverloadPacket})
# PyTorch 2.11 lacks it.
_redispatch = getattr(torch.overrides, "redispatch_function", None)


def _caller_is_program() -> bool:
    """Whoever called the function that calls this."""
    module = sys._getframe(2).f_globals.get("__name__") or ""
    return module.partition(".")[0] not in _LIBRARIES or module in _LIKE_PROGRAMS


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
        rename = self._alias.renamed
        if kwargs:
            kwargs = {key: rename(value) for key, value in kwargs.items()}
        for value in args:  # this runs for every op, so it calls nothing for most
            if type(value) in _DEVICE_NAMES:
                args = tuple(map(rename, args))
                break
        # A mode is off during its own call, but a custom op's Python may name a device too.
        if type(func) in _OPERATORS and not types and _redispatch is not None:
            with self:
                return _redispatch(func, types, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return call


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
        self._rename_in_calls()
        self._rename_in_autocast()
        self._replace_module()
        self._rename_in_answers()
        self._rename_in_files()

    def undo(self) -> None:
        self.is_undone = True
        self._undo.close()

    def renamed(self, value: Any) -> Any:
        """From the program's name for a device to the true one. Other values stay."""
        if isinstance(value, str) and (named := self._pattern.fullmatch(value)):
            return f"sim{named[1] or ''}"
        if isinstance(value, torch.device) and self._true_type(value) == self.name:
            return torch.device("sim", value.index)
        return value

    def shown(self, text: str) -> str:
        """The other way, for a device's name, type or repr."""
        return re.sub(r"\bsim\b", self.name, text)

    def renaming(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            kwargs = {key: self.renamed(value) for key, value in kwargs.items()}
            return function(*map(self.renamed, args), **kwargs)

        return call

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Until `undo`."""
        assign: Any = _internal.set_type_attribute if owner is torch.device else setattr
        if name in vars(owner):
            self._undo.callback(assign, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        assign(owner, name, value)

    def enter(self, context: Any) -> None:
        """Until `undo`."""
        self._undo.enter_context(context)

    def on_undo(self, callback: Callable[[], Any]) -> None:
        self._undo.callback(callback)

    def when_imported(self, name: str, adapt: Callable[[Any], None]) -> None:
        """Now, or once the program has imported that module."""
        wrapt.register_post_import_hook(lambda own: None if self.is_undone else adapt(own), name)

    def rename_arguments(self, owner: Any, name: str) -> None:
        """Of a function that no mode sees, with its defaults."""
        function = getattr(owner, name)
        self.replace(owner, name, functools.wraps(function)(self.renaming(function)))
        original = inspect.unwrap(function)
        if defaults := getattr(original, "__defaults__", None):
            self._undo.callback(setattr, original, "__defaults__", defaults)
            original.__defaults__ = tuple(map(self.renamed, defaults))

    def _rename_in_calls(self) -> None:
        mode = self._undo.enter_context(_Renaming(self))
        # A new thread has no mode, and neither has backward, which runs inside the mode's own call.
        for owner, name in (
            (threading.Thread, "_bootstrap_inner"),
            (torch.autograd, "_engine_run_backward"),
        ):
            self.replace(owner, name, mode.around(getattr(owner, name)))
        self.rename_arguments(torch.random, "fork_rng")
        for name in ("Generator", "Stream", "Event"):
            self.replace(torch, name, self._renaming_class(getattr(torch, name)))

    def _rename_in_autocast(self) -> None:
        for owner, name in (
            (torch.amp.autocast, "__init__"),
            (torch.amp.GradScaler, "__init__"),
            (torch, "is_autocast_enabled"),
            (torch, "set_autocast_enabled"),
            (torch, "get_autocast_dtype"),
            (torch, "set_autocast_dtype"),
        ):
            self.rename_arguments(owner, name)
        cast = torch.amp.autocast_mode._cast  # custom_fwd's

        def cast_on_sim(value: Any, device_type: str, dtype: Any) -> Any:
            return cast(value, self.renamed(device_type), dtype)

        self.replace(torch.amp.autocast_mode, "_cast", cast_on_sim)
        if self.name == "cuda":  # which these mean when they name no device
            is_enabled = torch.is_autocast_enabled
            self.replace(
                torch, "is_autocast_enabled", lambda device_type="sim": is_enabled(device_type)
            )
            self.replace(torch, "get_autocast_gpu_dtype", lambda: torch.get_autocast_dtype("sim"))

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
            if isinstance(ours, type):
                stand_in = self._renaming_class(ours)
            elif name in _ABSENT:
                stand_in = functools.wraps(theirs)(_for_program(ours, _ABSENT[name]))
            else:
                stand_in = functools.wraps(theirs)(self.renaming(ours))
            for owner in owners:
                if getattr(owner, name, None) is theirs:
                    self.replace(owner, name, stand_in)
        self.replace(module, "default_generators", _module.default_generators)

    def _rename_in_answers(self) -> None:
        flag = f"is_{self.name}"
        true_flag = getattr(torch.Tensor, flag).__get__

        def type_of(device: Any) -> str:
            true_type: str = self._true_type(device)
            return self.name if true_type == "sim" and _caller_is_program() else true_type

        def is_on_alias(tensor: Any) -> bool:
            return bool(true_flag(tensor) or (tensor.is_sim and _caller_is_program()))

        self.replace(torch.device, "type", property(type_of))
        self.replace(torch.Tensor, flag, property(is_on_alias))
        for name in ("__str__", "__repr__"):
            self.replace(torch.device, name, self.showing(getattr(torch.device, name)))

    def showing(self, describe: Callable[[Any], str]) -> Callable[[Any], str]:
        def call(value: Any) -> str:
            return self.shown(describe(value)) if _caller_is_program() else describe(value)

        return call

    def _rename_in_files(self) -> None:
        """So that they open on a GPU, or anywhere with map_location."""
        tag_of, reduce = torch.serialization.location_tag, torch.device.__reduce__

        def reduce_device(device: Any) -> Any:
            kind, (device_type, *index) = reduce(device)
            return kind, (self.shown(device_type), *index)

        self.replace(torch.serialization, "location_tag", lambda x: self.shown(tag_of(x)))
        self.replace(torch.device, "__reduce__", reduce_device)
        self.rename_arguments(torch.serialization, "default_restore_location")
        self.rename_arguments(torch, "load")


def _for_program(ours: Callable[[], Any], otherwise: Any) -> Callable[[], Any]:
    return lambda: ours() if _caller_is_program() else otherwise
