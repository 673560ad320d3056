"""Starts and ends the simulation behind the PyTorch device "sim"."""

import multiprocessing.util
import os
import site
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch
import typing_extensions
import wrapt

from _restride_autoload import check_folder
from restride import _core, _internal
from restride.torch.sparse import _fbgemm as sparse_fbgemm
from restride.torch.sparse import _ops

ALIASES = ("cuda", "xpu")
# How the names begin of its files that only pass a call on, and would tell a reader nothing.
_PYTORCHS_WRAPPERS = (
    *("_", "accelerator/", "autograd/", "cuda/", "xpu/", "utils/_", "overrides", "functional"),
    *("nn/functional", "nn/modules/", "distributed/distributed_c10d", "distributed/c10d_logger"),
)


class Simulation:
    """Runs until `finish()`, the end of a `with` block, or the end of the process."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._log_folder = check_folder()
        self._start()
        self._alias: Any = None
        torch.ops._restride_sim.pin_in_cudas_place(True)
        # Backward on the caller's thread has the caller's lines, and a repeatable order.
        self._threads = torch.autograd.set_multithreading_enabled(False)

    def _start(self) -> None:
        """Under `restride check`, it writes into the run's folder, and that reports."""
        options = self._options
        if self._log_folder is not None and options.get("trace"):
            options = options | {"trace": f"{self._log_folder}/{os.getpid()}.trace"}
        self._context = _core.simulate(**options).__enter__()
        torch.nn.parallel._functions._streams = None  # DataParallel's, of an earlier simulation
        if self._log_folder is not None:
            _internal.sim_keep_log(self._log_folder)

    @property
    def races(self) -> list[str]:
        """A report for each distinct race so far."""
        return self._context.races

    def finish(self) -> None:
        """Runs what is left and removes the devices. Raises RaceError if there was a race."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "Simulation":
        return self

    def __exit__(self, *error: Any) -> None:
        global _running
        if _running is not self:
            return
        _running = None
        self._threads.__exit__(None, None, None)
        if self._alias is not None:
            self._alias.undo()
        torch.ops._restride_sim.pin_in_cudas_place(False)
        self._context.__exit__(*error)

    def _answer_to(self, alias: str | None) -> None:
        from restride.torch.sim import _groups, _uncompiled
        from restride.torch.sim._alias import Alias

        if alias is not None and self._alias is None:
            self._alias = Alias(alias)
            _groups.answer_to(self._alias)
            _uncompiled.answer_to(self._alias)
        elif alias is not None and alias != self._alias.name:
            raise _core.DeviceError(f"simulate: the devices answer to {self._alias.name} already")


class _Nested(Simulation):
    """The simulation that was running already, which whoever started it will end."""

    def __init__(self, outer: Simulation) -> None:
        self._context = outer._context

    def __exit__(self, *error: Any) -> None:
        if _running is not None and _running._context is self._context:
            _internal.sim_raise_new_races()


_running: Simulation | None = None
_was_untouched = False


def _report_at_exit(in_multiprocessing_child: bool) -> None:
    if _running is None:
        return
    is_logged = _running._log_folder is not None
    try:
        _running.finish()
    except (_core.Error, OSError) as error:
        if is_logged and isinstance(error, _core.RaceError):
            return
        print(f"restride: {error}", file=sys.stderr, flush=True)
        if in_multiprocessing_child:
            sys.stdout.flush()
            os._exit(1)
        _internal.fail_at_exit()


def _arrange_report(_: object = None) -> None:
    # Unlike atexit's handlers, these also run in the children of multiprocessing.
    is_child = multiprocessing.parent_process() is not None
    multiprocessing.util.Finalize(None, _report_at_exit, (is_child,), exitpriority=-100)


def _before_fork() -> None:
    global _was_untouched
    _was_untouched = _internal.sim_is_untouched()


def _in_forked_child() -> None:
    """A child that was forked before the devices' first use gets devices of its own."""
    if _running is not None and _was_untouched:
        _internal.sim_drop_inherited()
        if _running._log_folder is None:
            _running._options["trace"] = None
        _running._start()


def _tell_libraries_from_the_program() -> None:
    pytorch, own = Path(torch.__file__).parent, Path(__file__).parents[2]
    libraries = (*site.getsitepackages(), site.getusersitepackages(), pytorch)
    wrappers = [
        f"{sysconfig.get_path('stdlib')}/",
        "<frozen ",
        typing_extensions.__file__,
        f"{own}/",
    ]
    wrappers += [f"{pytorch}/{name}" for name in _PYTORCHS_WRAPPERS]
    if "--multiprocessing-fork" in sys.orig_argv:
        wrappers.append("<string>")  # the line that starts a spawned child
    _internal.set_library_folders([f"{folder}/" for folder in libraries], wrappers)


def _register_device() -> None:
    from restride.torch.sim import (
        _composed,
        _data_parallel,
        _dtensor,
        _fbgemm,
        _groups,
        _module,
        _saving,
        _shim,
        _uncompiled,
    )

    taken_by = torch._C._get_privateuse1_backend_name()
    if taken_by != "privateuseone":
        raise _core.DeviceError(
            f"simulate: PyTorch has room for one outside device, and {taken_by!r} has taken it"
        )
    _shim.start()
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    for part in (_composed, _data_parallel, _groups, _saving, _uncompiled):
        part.register()
    wrapt.register_post_import_hook(_dtensor.give_offsets, "torch.distributed.tensor._random")
    _ops.serve_on_sim()
    sparse_fbgemm.serve_on_sim()
    wrapt.register_post_import_hook(_fbgemm.serve, "fbgemm_gpu")
    _tell_libraries_from_the_program()
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
    multiprocessing.util.register_after_fork(_module, _arrange_report)
    _arrange_report()


def simulate(
    devices: int = 4,
    peer_access: str = "all",
    seed: int = 0,
    *,
    alias: str | None = None,
    **options: Any,
) -> Simulation:
    """Makes PyTorch's devices sim:0, sim:1, ..., under the race checker; see rs.simulate.

    With `alias`, "cuda" or "xpu" names them too. If such a simulation is running already, as under
    `restride check`, and has enough devices, that one goes on.
    """
    global _running
    if alias is not None and alias not in ALIASES:
        raise ValueError(f"simulate: alias is {alias!r}; it must be 'cuda', 'xpu' or None")
    options |= {"devices": devices, "peer_access": peer_access, "seed": seed}
    _core.simulate(**options)  # refuses bad options before anything is compiled
    if _running is not None:
        if devices > _running._options["devices"]:
            raise _core.DeviceError(
                f"simulate: devices is {devices}, and a simulation with "
                f"{_running._options['devices']} is running already; one runs at a time"
            )
        _running._answer_to(alias)
        return _Nested(_running)
    if not hasattr(torch, "sim"):
        _register_device()
    _running = Simulation(options)
    torch.sim.manual_seed_all(torch.initial_seed())
    _running._answer_to(alias)
    return _running
