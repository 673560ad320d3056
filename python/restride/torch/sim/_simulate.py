"""Starts and ends the simulation behind the PyTorch device "sim"."""

import multiprocessing.util
import os
import sys
from pathlib import Path
from typing import Any

import torch

from restride import _core, _internal
from restride.torch.sparse import _fbgemm, _ops

ALIASES = ("cuda", "xpu")


class Simulation:
    """Runs until `finish()`, the end of a `with` block, or the end of the process."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._context = _core.simulate(**options).__enter__()
        self._alias: Any = None
        # Backward on the caller's thread has the caller's lines, and a repeatable order.
        self._threads = torch.autograd.set_multithreading_enabled(False)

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
        self._context.__exit__(*error)

    def _answer_to(self, alias: str | None) -> None:
        from restride.torch.sim._alias import Alias

        if alias is not None and self._alias is None:
            self._alias = Alias(alias)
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
    try:
        _running.finish()
    except (_core.Error, OSError) as error:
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
        _running._options["trace"] = None
        _running._context = _core.simulate(**_running._options).__enter__()


def _register_device() -> None:
    from restride.torch.sim import _cells, _module, _shim

    taken_by = torch._C._get_privateuse1_backend_name()
    if taken_by != "privateuseone":
        raise _core.DeviceError(
            f"simulate: PyTorch has room for one outside device, and {taken_by!r} has taken it"
        )
    _shim.start()
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _cells.register()
    _ops.serve_on_sim()
    _fbgemm.serve_on_sim()
    for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]):
        _internal.look_through_folder(f"{folder}/")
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
