"""Devices, streams, events, memory and tensors on devices."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import restride as rs
from helpers import assert_same_bits, cli, iota, run_python
from on_devices import put

MIB = 1 << 20


@pytest.fixture
def three():
    with rs.simulate(3, max_delay=100):
        yield


@pytest.mark.skipif(
    "rs.device_count('cuda') + rs.device_count('xpu') > 0", reason="this machine has a GPU"
)
def test_without_a_simulation_there_is_only_the_cpu():
    assert [rs.device_count(kind) for kind in ("cpu", "sim", "cuda", "xpu", None)] == [
        1,
        0,
        0,
        0,
        1,
    ]
    assert not rs.is_bf16_supported()
    assert rs.get_device_properties().total_memory > 0
    with pytest.raises(rs.DeviceError, match="start one with simulate"):
        rs.empty(1, device="sim:0")
    info = cli("info").stdout
    assert all(part in info for part in ("compiler", "NVIDIA driver", "simulate()", "transports"))

    start, end, x = rs.Event(True), rs.Event(True), np.zeros(2)
    with rs.device("cpu"), rs.Stream() as stream:
        start.record()
        stream.launch(lambda out: out.fill(1), writes=[x])
        end.record()
    assert x.tolist() == [1, 1] and stream.query() and start.elapsed_time(end) > 0
    with pytest.raises(ZeroDivisionError):
        stream.launch(lambda: 1 / 0)


def test_guards_restore_and_each_thread_has_its_own(three):
    guard = rs.device("sim:2")
    with guard, rs.device(None), rs.Stream() as side:
        rs.synchronize("sim:1")
        assert rs.current_device("sim") == 2 and rs.empty(1, device="sim").device == "sim:2"
        with ThreadPoolExecutor() as pool:
            assert pool.submit(rs.current_device).result() == 0
            assert pool.submit(rs.current_stream, "sim:2").result() == rs.default_stream(2) != side
        rs.set_device(1)
        with pytest.raises(KeyError), guard:
            raise KeyError
        assert rs.current_device() == 1
    assert rs.current_device() == 0


@pytest.mark.parametrize("device", ["sim:3", "sim:-1", 3, -1, "sim:99999999999"])
def test_an_index_out_of_range_gives_the_range(three, device):
    calls = [rs.set_device, rs.synchronize, rs.Stream, rs.current_stream, rs.memory_stats]
    calls += [rs.get_device_properties, rs.zeros(1).to, lambda d: rs.device(d).__enter__()]
    for call in [*calls, lambda d: rs.can_device_access_peer(0, d), lambda d: rs.Mesh([d])]:
        with pytest.raises(IndexError, match=r"out of range.*\[0, 3\)"):
            call(device)
    assert rs.current_device() == 0


@pytest.mark.parametrize(
    ("wiring", "peers"), [("all", [1, 2, 3]), ("none", []), ("ring", [1, 3]), ("line", [1])]
)
def test_peer_access(wiring, peers):
    with rs.simulate(4, wiring):
        assert [i for i in range(4) if rs.can_device_access_peer(0, i)] == peers
        assert [i for i in range(4) if rs.can_device_access_peer(i, 0)] == peers
        assert wiring in rs.config()["sim"]


def test_capabilities_can_be_set():
    with rs.simulate(total_memory=12345678, has_fp64=False, has_bfloat16_conversions=False):
        p = rs.get_device_properties("sim:1")
        assert (p.total_memory, p.has_fp16, p.has_fp64, p.has_atomic64) == (
            12345678,
            True,
            False,
            True,
        )
        assert p.name and p.vendor and p.version and p.driver_version
        assert rs.is_bf16_supported() and not rs.is_bf16_supported(including_emulation=False)
        x = put(iota(2, 3, dtype=np.complex128), "sim:0")
        assert_same_bits(rs.pad(x.T, (0, 1), 2)[:, :2], iota(2, 3, dtype=np.complex128).T)
        for call in (lambda: rs.reduce([x, x]), lambda: rs.contiguous(x, "float32")):
            with pytest.raises(rs.DeviceError, match="sim:0 has no fp64"):
                call()


@pytest.mark.parametrize(
    "options",
    [
        {"devices": 0},
        {"devices": 65},
        {"peer_access": "star"},
        {"total_memory": 0},
        {"max_delay": float("nan")},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))), rs.simulate(**options):
        pass


def test_one_simulation_runs_at_a_time_and_its_objects_end_with_it():
    simulation = rs.simulate(2)
    with simulation:
        for second in (simulation, rs.simulate()):
            with pytest.raises(rs.DeviceError, match="running already"), second:
                pass
        rs.set_device(1)
        x, stream = rs.zeros(2, device="sim:0"), rs.Stream()
    with simulation:
        assert rs.current_device() == 0
        for call in (x.numpy, x.clone, stream.query, stream.__enter__):
            with pytest.raises(rs.DeviceError, match="has ended"):
                call()


def test_with_a_stream_is_reentrant_and_restores_both_devices(three):
    first, second, other = rs.Stream("sim:0"), rs.Stream("sim:1"), rs.Stream("sim:1")
    rs.set_stream(other)
    assert rs.current_device() == 1
    rs.set_stream(first)
    with second as entered:
        assert entered is second and rs.current_device() == 1
        rs.set_stream(rs.default_stream("sim:0"))
        with second, second:
            assert rs.current_stream() == second
        assert rs.current_device() == 0
    assert (rs.current_stream(), rs.current_stream("sim:1")) == (first, other)


def test_streams_are_pooled_values(three):
    streams = [rs.Stream("sim:1", priority=-1) for _ in range(33)]
    assert len(set(streams)) == 32 and streams[32] == streams[0] != rs.default_stream("sim:1")
    assert [rs.Stream(priority=p).priority for p in (-5, 0, 1, 9)] == [-1, 0, 1, 1]
    assert streams[0] != "stream" and streams[0].device == "sim:1"
    with pytest.raises(TypeError):
        sorted(streams)
    assert rs.get_stream_from_external(streams[3].native_handle, "sim:1") == streams[3]
    with pytest.raises(ValueError, match="not the handle"):
        rs.get_stream_from_external(streams[3].native_handle, "sim:0")


def test_events(three):
    plain, start, end = rs.Event(), rs.Event(True), rs.Event(enable_timing=True)
    assert plain.event_id == 0 and plain.query() and plain.device is None
    assert "uninitialized" in repr(plain)
    plain.synchronize()
    with pytest.raises(ValueError, match="enable_timing"):
        plain.elapsed_time(end)
    with pytest.raises(ValueError, match="recorded"):
        start.elapsed_time(end)
    stream = rs.Stream("sim:1")
    start.record(stream)
    stream.launch(lambda: threading.Event().wait(0.02))
    assert stream.record_event(end) is end
    with pytest.raises(RuntimeError, match="completed"):
        start.elapsed_time(end)
    end.wait()
    rs.current_stream().synchronize()
    assert end.query() and start.elapsed_time(end) >= 20
    assert len({0, start.event_id, end.event_id}) == 3 and end.device == "sim:1"
    with pytest.raises(ValueError, match="first recorded on sim:1"):
        end.record()


def test_streams_run_by_themselves_and_beside_each_other():
    first, second = threading.Event(), threading.Event()
    with rs.simulate(max_delay=0.01):
        rs.Stream().launch(first.set)
        rs.Stream().launch(lambda: first.wait() and second.set())
        assert second.wait(60)


def test_a_function_gets_views_of_what_it_declared(three):
    x, y = put(iota(2, 3), "sim:0"), rs.zeros((3, 4), device="sim:0")
    rs.current_stream().launch(lambda a, out: np.multiply(a, 2, out=out), [x.T], [y[:, ::2]])
    assert_same_bits(y[:, ::2], 2 * iota(2, 3).T)
    rs.current_stream().launch(lambda a: a.fill(0), reads=[x])
    with pytest.raises(rs.DeviceError, match="read-only"):
        rs.synchronize()
    with pytest.raises(TypeError, match="list of tensors"):
        rs.current_stream().launch(id, reads=x)


def test_an_asynchronous_error_surfaces_at_the_next_synchronization():
    def faulty():
        raise KeyError("boom")

    with pytest.raises(rs.DeviceError, match="boom"), rs.simulate():
        rs.current_stream().launch(faulty)
        x = rs.zeros(2, device="sim:0")
        with pytest.raises(
            rs.DeviceError, match=r"(?s)'faulty'.*test_runtime.py.*KeyError: 'boom'"
        ):
            x.numpy()
        assert x.numpy().tolist() == [0, 0]
        rs.Stream().launch(faulty)


def test_the_allocator_has_pytorchs_sizes_and_keys(three):
    small, large = rs.empty(256, device="sim:1"), rs.empty(MIB + 1, "uint8", "sim:1")
    stats = rs.memory_stats("sim:1")
    assert len(stats) == 4 * 3 * 4 + 2
    assert stats["active_bytes.small_pool.current"] == 1024
    assert stats["allocated_bytes.large_pool.current"] == MIB + 512
    assert stats["requested_bytes.all.current"] == 1024 + MIB + 1
    assert (rs.memory_reserved("sim:1"), rs.memory_reserved("sim:0")) == (22 * MIB, 0)
    del large
    assert (rs.memory_allocated(1), rs.max_memory_allocated(1)) == (1024, MIB + 1536)
    rs.reset_peak_memory_stats(1)
    rs.empty_cache()
    assert (rs.max_memory_allocated(1), rs.memory_reserved(1)) == (1024, 2 * MIB)
    address = small.data_ptr()
    del small
    with rs.Stream("sim:1"):
        assert rs.empty(256, device="sim:1").data_ptr() != address
    assert rs.empty(1, device="sim:1").data_ptr() == address
    with pytest.raises(ValueError, match="cpu"):
        rs.memory_stats("cpu")


def test_record_stream_holds_a_block_until_that_stream_is_done(three):
    x, side = rs.empty(256, device="sim:0"), rs.Stream("sim:1")
    address = x.data_ptr()
    x.record_stream(side)
    side.launch(int)
    del x
    stats = rs.memory_stats()
    assert (stats["allocated_bytes.all.current"], stats["active_bytes.all.current"]) == (0, 1024)
    assert rs.empty(256, device="sim:0").data_ptr() != address
    side.synchronize()
    assert rs.empty(256, device="sim:0").data_ptr() == address


def test_running_out_of_memory_retries_first_and_is_not_fatal():
    with rs.simulate(total_memory=40 * MIB):
        with rs.Stream():
            rs.zeros(30 * MIB, "uint8", "sim:0")
        kept = rs.zeros(39 * MIB, "uint8", "sim:0")
        for size in (2 * MIB, 1 << 50):
            with pytest.raises(MemoryError, match=f"sim:0. Tried to allocate {size} bytes"):
                rs.empty(size, "uint8", "sim:0")
        assert rs.memory_stats()["num_alloc_retries"] == 3 and rs.memory_stats()["num_ooms"] == 2
        del kept
        assert not rs.zeros(2 * MIB, "uint8", "sim:0").numpy().any()
    with rs.simulate(total_memory=4096):
        assert rs.zeros(1024, device="sim:0").nbytes == 4096


def test_fresh_and_freed_memory_is_poisoned(three):
    assert np.isnan(rs.empty(1000, device="sim:0").numpy()).all()
    address = rs.zeros(1000, device="sim:0").data_ptr()
    again = rs.empty(1000, device="sim:0")
    assert again.data_ptr() == address and np.isnan(again.numpy()).all()


def test_pinned_memory_and_owners_that_outlive_the_call(three):
    x = put(iota(4), "sim:0")
    assert x.to("cpu", non_blocking=True).is_pinned() and not x.to("cpu").is_pinned()
    assert rs.asarray(rs.zeros(4, pinned=True).numpy()[1:]).is_pinned()
    with pytest.raises(ValueError, match="only cpu memory is pinned"):
        rs.empty(1, device="sim:0", pinned=True)
    array = np.zeros(4, np.float32)
    alive = weakref.ref(array)
    rs.copy(array, x, non_blocking=True)
    del array
    assert alive() is not None
    rs.synchronize()
    assert alive() is None
    assert rs.copy(torch.zeros(4), x).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("device", ["cpu", "sim:1"])
def test_views_and_resizing_on_any_device(three, device):
    host = iota(4, 6, dtype=np.complex64) * (1 + 2j)
    x = rs.asarray(host).clone().to(device)
    assert x.to(device).data_ptr() == x.data_ptr() != x.clone().data_ptr()
    assert_same_bits(
        x.T[::-2, None].expand(3, 2, 4), np.broadcast_to(host.T[::-2, None], (3, 2, 4))
    )
    assert_same_bits(x.T.reshape(-1), host.T.reshape(-1))
    assert_same_bits(x.view_as_real()[..., 1], host.imag)
    assert rs.empty_strided((2, 3), (1, -4), device=device).fill_(1).strides == (1, -4)

    view = x[1:]
    assert view.resize_(2, 2) is view and view.data_ptr() == x[1:].data_ptr()
    assert_same_bits(view.resize_((1000,))[:18], host[1:].reshape(-1))
    assert view.device == device and x.resize_(0).resize_(4, 6).shape == (4, 6)
    assert_same_bits(x, host)
    with pytest.raises(ValueError, match="cannot grow"):
        rs.asarray(host).resize_(25)


def test_numpy_gets_a_read_only_copy_and_dlpack_orders_the_consumer(three):
    class Producer:
        def __init__(self, tensor, stream):
            self.tensor, self.stream = tensor, stream
            self.__dlpack_device__ = tensor.__dlpack_device__

        def __dlpack__(self, **options):
            with self.stream:
                return self.tensor.__dlpack__(**options)

    with rs.Stream("sim:1") as stream:
        x = put(iota(3), "sim:1")
    assert x.__dlpack_device__() == (12, 1)
    shared = rs.asarray(Producer(x, stream))
    assert (shared.device, shared.data_ptr()) == ("sim:1", x.data_ptr())
    assert shared.numpy().tolist() == [0, 1, 2] and not x.numpy().flags.writeable
    assert np.from_dlpack(x, device="cpu").tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(x, device="cpu", copy=False)


def test_a_child_forked_after_first_use_keeps_only_the_cpu():
    printed = run_python("""
import os, warnings
import restride as rs

warnings.simplefilter("ignore")

def in_child(work):
    if os.fork() == 0:
        try:
            print(work(), flush=True)
        except rs.DeviceError as error:
            print(error, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0

def simulate():
    with rs.simulate():
        return rs.zeros(1, device="sim:0").numpy()

in_child(simulate)
with rs.simulate():
    xs, stream = [rs.zeros(1, device="sim:0")], rs.Stream()
    for work in (simulate, xs[0].numpy, stream.synchronize, lambda: rs.empty(1, device="sim:0")):
        in_child(work)
    in_child(lambda: (xs.clear(), rs.empty_cache(), rs.zeros(9, pinned=True).numpy().sum())[2])
    print(xs[0].numpy())
""").splitlines()
    assert printed[0] == printed[6] == "[0.]" and printed[5] == "0.0"
    assert all("in a forked subprocess" in line for line in printed[1:5])


def test_ctrl_c_ends_a_wait_for_a_function_that_never_returns():
    printed = run_python("""
import os, signal, time
import restride as rs

def endless():
    os.kill(os.getpid(), signal.SIGINT)
    while True:
        time.sleep(0.001)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with rs.simulate():
        rs.current_stream().launch(endless)
        rs.synchronize()
except KeyboardInterrupt:
    print("interrupted", rs.device_count("sim"))
rs.simulate().__enter__()
rs.current_stream().launch(print)  # left pending at exit
""")
    assert printed.startswith("interrupted 0")
