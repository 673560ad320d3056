"""torch.sim's streams and events."""

from typing import Any

import torch

from restride import _core, _internal


def index_of(device: Any) -> int:
    """Of a device, its name or its index. None, and "sim" alone, mean the current one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "sim":
            raise ValueError(f"Expected a sim device, but got: {device}")
        device = device.index
    if device is not None and not isinstance(device, int):
        raise ValueError(f"Expected a torch.device, its name or an index, but got: {device!r}")
    current = torch.accelerator.current_device_index()
    if device is not None and not 0 <= device < (count := _core.device_count("sim")):
        raise RuntimeError(
            f"The device index is out of range. It must be in [0, {count}), but got {device}."
        )
    return int(current if device is None else device)


class Stream(torch.Stream):  # type: ignore[misc]
    """A lower priority is more urgent."""

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if identity:
            return super().__new__(cls, **identity)  # type: ignore[no-any-return]
        device = torch.device("sim", index_of(device))
        return super().__new__(cls, device, priority=priority)  # type: ignore[no-any-return]

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 1, -1

    @property
    def priority(self) -> int:
        return _internal.sim_stream(self.device_index, self.stream_id).priority

    @property
    def cuda_stream(self) -> int:
        return _internal.sim_stream(self.device_index, self.stream_id).native_handle

    sycl_queue = cuda_stream

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def __repr__(self) -> str:
        return f"torch.sim.Stream(device={self.device}, stream_id={self.stream_id})"


class Event(torch.Event):  # type: ignore[misc]
    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> "Event":
        return super().__new__(cls, "sim", enable_timing=enable_timing)  # type: ignore[no-any-return]

    def elapsed_time(self, end_event: Any) -> float:
        """In milliseconds. PyTorch's own method refuses a subclass."""
        if not isinstance(end_event, torch.Event) or end_event.device.type != "sim":
            raise TypeError(f"elapsed_time: end_event is {end_event!r}; it must be a sim event")
        return _internal.sim_elapsed_time(self.event_id, end_event.event_id)

    def __repr__(self) -> str:
        state = f"event_id={self.event_id:#x}" if self.event_id else "uninitialized"
        return f"torch.sim.Event({state})"


def as_ours(stream: Any) -> Stream:
    return Stream(
        stream_id=stream.stream_id,
        device_index=stream.device_index,
        device_type=stream.device_type,
    )


class StreamContext:
    """Makes a stream and its device current inside `with`. None changes nothing."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream is not None:
            self.stream.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self.stream is not None:
            self.stream.__exit__(*error)
