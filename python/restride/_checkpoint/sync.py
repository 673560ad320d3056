"""rs.WeightSender and rs.WeightReceiver, on which PyTorch's build."""

import contextlib
import gc
import logging
import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from restride import _core, _internal
from restride._checkpoint import sources
from restride._checkpoint.sources import StrPath
from restride._checkpoint.venue import Venue

Self = TypeVar("Self", bound="_Endpoint")


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """For many tensors, the garbage collector would take longer than all the rest."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class FollowedState:
    """Collects a state's tensors again only when they have moved."""

    module_type: type | None = None

    def __init__(self, state: Any, is_written: bool) -> None:
        self.state, self.is_written = state, is_written
        self.watch: _internal.StateWatch | None = None
        # Tensors that were made for the current call, and must last for it.
        self.made: list[Any] = []

    def add_to(self, live: _internal.LiveState, op: str) -> list[Any]:
        """Gives the PyTorch tensors among them that the state might not hold itself."""
        if not isinstance(self.state, Mapping):
            raise TypeError(
                f"{op}: the state has type {type(self.state).__name__}; it must be a dict"
            )
        for name, value in self.state.items():
            live.add(str(name), value)
        return []

    def collect(self, op: str) -> _internal.LiveState:
        self.watch, live = None, _internal.LiveState(op)
        with _no_collections():
            self.made = self.add_to(live, op)
            self.watch = _internal.StateWatch(self.state, self.module_type, self.made)
            if self.watch.is_complete:
                self.made = []
        return live

    def refresh(self, op: str) -> _internal.LiveState | None:
        if not self._has_changed():
            return None
        live = self.collect(op)
        self._has_changed()  # which tells autograd about the new tensors
        return live

    def _has_changed(self) -> bool:
        return self.watch is None or self.watch.has_changed(will_write=self.is_written)

    def after_receiving(self) -> None:
        """For what the core cannot write itself."""

    def after_call(self, has_failed: bool) -> None:
        self.made = []
        if has_failed:
            self.watch = None  # the core may have refused what was collected


def _close(core: Any, venue: Venue) -> None:
    core.close()
    venue.close()


class _Endpoint:
    _closer: Any

    def close(self) -> None:
        """Hangs up, and lets go of the other side's memory. Dropping the object does that too."""
        self._closer()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class WeightSender(_Endpoint):
    """Sends a dict of DistTensors or plain tensors to other processes, version after version.

    `address` is a path on this host, or "host:port" with a `token`. All ranks of `group` make the
    same calls; by default that is the group of the tensors' meshes, or this process alone.
    """

    #: How many receivers got the latest version.
    delivered = 0

    def __init__(
        self,
        state: Mapping[str, Any],
        address: StrPath,
        receivers: int = 1,
        token: str | bytes | None = None,
        *,
        group: _core.Group | None = None,
    ) -> None:
        if group is None and isinstance(state, Mapping):
            meshes = [own.mesh for own in state.values() if isinstance(own, _core.DistTensor)]
            groups = (mesh.group for mesh in meshes if mesh.group is not None)
            group = max(groups, key=lambda own: own.size, default=None)
        self._open(FollowedState(state, False), address, receivers, token, group, "")

    def _open(
        self,
        state: FollowedState,
        address: StrPath,
        receivers: int,
        token: str | bytes | None,
        group: _core.Group | None,
        config: str,
    ) -> None:
        op = "WeightSender"
        if not isinstance(receivers, int):
            raise TypeError(f"{op}: receivers is {receivers!r}; it must be a whole number")
        venue = Venue(op, address, token, sends=True)
        self._state = state
        self._core = _internal.Sender(lambda: state.collect(op), venue, receivers, config, group)
        self._closer = weakref.finalize(self, _close, self._core, venue)
        state.after_call(has_failed=False)

    def send(self, timeout: float | None = 600) -> int:
        """Waits until `receivers` processes are in `receive`, serves all that are, and gives the
        version. The tensors may then be written again. After a TimeoutError it is still usable."""
        seconds, version, self.delivered = math.inf if timeout is None else timeout, 0, 0
        try:
            version, self.delivered, failures = self._core.send(
                seconds, lambda: self._state.refresh("send")
            )
        finally:
            self._state.after_call(has_failed=version == 0)
        for failure in failures:
            logging.getLogger("restride").warning(
                "send: version %d missed one: %s", version, failure
            )
        return version


class WeightReceiver(_Endpoint):
    """Fills a dict of tensors in place with each version of a WeightSender's.

    A DistTensor gets its own part. A plain tensor gets the whole, or with `layout` what `rank` of
    it holds, as `restride reshard` would write it with these options.
    """

    _follow: type[FollowedState] = FollowedState

    def __init__(
        self,
        state: Any,
        address: StrPath,
        token: str | bytes | None = None,
        *,
        layout: str | None = None,
        rank: int | None = None,
        format: str = "safetensors",
        rules: StrPath | None = None,
        invert: bool = False,
        quantize: str | None = None,
        select: str | None = None,
        config: StrPath | None = None,
        revision: str | None = None,
    ) -> None:
        op = "WeightReceiver"
        if (layout is None) != (rank is None) and layout != "full":
            raise ValueError(f"{op}: layout is {layout!r} and rank is {rank}; give both or neither")
        venue = Venue(op, address, token, sends=False)
        sources.check_revision(revision, config)
        folder = None if config is None else sources.locate(config, revision, [])
        source = _internal.SourceOptions(select or "", folder, False)
        self._state = self._follow(state, True)
        self._core = _internal.Receiver(
            self._state.collect(op),
            venue,
            source,
            layout or "full",
            rank or 0,
            rules,
            invert,
            format,
            quantize,
        )
        self._closer = weakref.finalize(self, _close, self._core, venue)
        self._state.after_call(has_failed=False)

    def receive(self, timeout: float | None = None) -> int:
        """Waits for the next version, and gives its number once the state has all of it. After a
        PeerLostError the state may have parts of two, until a later call succeeds."""
        has_failed = True
        try:
            version = self._core.receive(timeout, lambda: self._state.refresh("receive"))
            self._state.after_receiving()
            has_failed = False
        except _core.TimeoutError:
            has_failed = False
            raise
        finally:
            self._state.after_call(has_failed)
        return version

    @property
    def transports(self) -> str:
        """What carried the latest version, such as "CUDA IPC"."""
        return self._core.transports()
