"""The XPU runtime on a SYCL device: streams, transfers, memory, DLPack and the benchmark."""

import ctypes
import json
import os
import threading

import numpy as np
import pytest
import torch

import restride as rs
import restride.torch
from helpers import ROOT, assert_refused, assert_same_bits, cli, iota, random_bits, run_python

xpu = pytest.mark.xpu
ONEAPI = 14


def test_the_cpu_device_is_taken_only_on_request():
    printed = run_python(
        "import restride as rs; print(rs.config()['xpu'])",
        env={name: value for name, value in os.environ.items() if name != "RESTRIDE_XPU_TYPE"},
    )
    assert "(the CPU device)" not in printed
    assert any(part in printed for part in ("make install-xpu", "finds no Intel GPU", "(GPU)"))
    assert_refused(
        cli("info", env=os.environ | {"RESTRIDE_XPU_TYPE": "fpga"}), "neither gpu nor cpu"
    )


def test_pytorchs_xpu_tensors_have_kernels():
    assert torch._C._dispatch_has_kernel_for_dispatch_key("restride::invert_permute", "XPU")


@xpu
def test_info_and_properties():
    properties = rs.get_device_properties("xpu:0")
    assert properties.name in cli("info").stdout and "on no Intel GPU" in rs.config()["xpu"]
    assert properties.total_memory > 0 and "Intel" in properties.vendor
    assert rs.is_bf16_supported()
    assert rs.is_bf16_supported(including_emulation=False) == properties.has_bfloat16_conversions


@xpu
def test_streams_events_and_functions():
    x, y = rs.asarray(iota(2, 3), "xpu:0"), rs.zeros((3, 4), device="xpu:0")
    go, start, end = threading.Event(), rs.Event(True), rs.Event(True)
    side = rs.Stream("xpu:0", priority=-1)
    side.wait_stream(rs.current_stream("xpu:0"))
    start.record(side)
    side.launch(lambda a, out: go.wait(60) and np.multiply(a, 2, out=out), [x.T], [y[:, ::2]])
    end.record(side)
    assert not side.query() and not end.query()
    go.set()
    end.synchronize()
    assert start.elapsed_time(end) > 0
    assert_same_bits(y[:, ::2], 2 * iota(2, 3).T)
    side.launch(lambda: 1 / 0, name="faulty")
    with pytest.raises(rs.DeviceError, match=r"(?s)'faulty' failed.*ZeroDivisionError"):
        side.synchronize()
    side.synchronize()
    with pytest.raises(ValueError, match="not the handle"):
        rs.get_stream_from_external(8, "xpu:0")


@xpu
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_large_strided_transfers(pinned, non_blocking):
    values = random_bits((1501, 4003), "int32")
    host = rs.empty(values.shape, "int32", pinned=pinned).copy_(values)
    for view in (lambda x: x, lambda x: x.T, lambda x: x[::-1, 5:-1], lambda x: x[:, ::2].T):
        on_device = view(host).to("xpu:0", non_blocking)
        back = rs.zeros(values.shape, "int32", pinned=pinned)
        rs.copy(view(back), on_device, non_blocking)
        rs.synchronize("xpu:0")
        expected = np.zeros_like(values)
        view(expected)[...] = view(values)
        assert np.array_equal(back.numpy(), expected)


@xpu
def test_running_out_of_memory_names_the_op_and_is_not_fatal():
    x = rs.zeros(1, device="xpu:0")
    with pytest.raises(MemoryError, match=r"^contiguous: .*out of memory"):
        rs.contiguous(x.expand(1 << 45))
    assert rs.pad(x, (0, 1), 2).numpy().tolist() == [0, 2]


@xpu
def test_a_forked_child_keeps_only_the_cpu():
    printed = run_python("""
import os, restride as rs
x, pinned = rs.zeros(2, device="xpu:0"), rs.zeros(2, pinned=True)
if os.fork() == 0:
    try:
        x.numpy()
    except rs.DeviceError as error:
        print(error)
    del x, pinned
    print(rs.zeros(1, pinned=True).numpy(), flush=True)
    os._exit(0)
assert os.wait()[1] == 0
print(x.numpy())
""").splitlines()
    assert "forked subprocess" in printed[0] and printed[1:] == ["[0.]", "[0. 0.]"]


@xpu
def test_a_process_may_end_with_work_in_flight():
    printed = run_python("""
import restride as rs, time
x = rs.pad(rs.zeros(1 << 24, device="xpu:0"), (1, 1))
for _ in range(2):
    rs.current_stream("xpu:0").launch(lambda: time.sleep(0.5))
    x.fill_(1)
print("done")
""")
    assert printed == "done\n"


@xpu
def test_a_stream_that_has_been_waited_for_is_idle():
    stream, x = rs.current_stream("xpu:0"), rs.zeros(4, device="xpu:0")
    for value in range(100):
        x.fill_(value)
        stream.synchronize()
        assert stream.query()


class Managed(ctypes.Structure):
    """DLPack's DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        *((name, ctypes.c_void_p) for name in ("strides", "offset", "context", "deleter")),
    )


def python_function(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class Outside:
    """Another SYCL library's queue, and a vector of three int32 in its memory."""

    NAME = b"dltensor"  # a capsule only points to its name

    def __init__(self):
        path = ROOT / "build/release/tests/liboutside.so"
        if not path.exists():
            pytest.skip("the stand-in for another SYCL library is not built; `make test-xpu` does")
        self.library = library = ctypes.CDLL(str(path))
        library.outside_queue.restype = library.outside_allocate.restype = ctypes.c_void_p
        library.outside_read.restype = ctypes.c_bool
        self.device = rs.empty(1, device="xpu:0").__dlpack_device__()
        self.queue = ctypes.c_void_p(library.outside_queue(self.device[1], True))
        self.count = ctypes.c_int64(3)
        self.data = ctypes.c_void_p(library.outside_allocate(self.queue, self.count))
        self.managed = Managed(self.data, self.device, 1, (0, 32, 1, 0), ctypes.pointer(self.count))

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None):
        assert stream is None
        new = python_function("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
        return new(ctypes.addressof(self.managed), self.NAME, None)

    def read(self, capsule):
        pointer = python_function(
            "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
        )
        managed, values = (
            Managed.from_address(pointer(capsule, b"dltensor")),
            (ctypes.c_int32 * 3)(),
        )
        assert tuple(managed.device) == self.device
        assert self.library.outside_read(
            self.queue, values, ctypes.c_void_p(managed.data), self.count
        )
        return list(values)


@xpu
def test_memory_passes_to_and_from_another_library_in_order():
    outside = Outside()
    assert outside.device[0] == ONEAPI
    x = rs.asarray(outside)
    assert (x.device, x.data_ptr()) == ("xpu:0", outside.data.value)
    theirs = rs.get_stream_from_external(outside.queue.value, "xpu:0")
    assert theirs.native_handle == outside.queue.value
    for stream in (outside.queue.value, None):
        outside.library.outside_pause(outside.queue)
        outside.library.outside_count(outside.queue, outside.data, outside.count, 5)
        rs.current_stream("xpu:0").wait_stream(theirs)
        y = x.flip(0).clone()
        assert not rs.current_stream("xpu:0").query()
        outside.library.outside_resume()
        assert outside.read(y.__dlpack__(stream=stream)) == [7, 6, 5]
        x.fill_(0)
        rs.synchronize("xpu:0")


@xpu
def test_bench_runs_the_moves(tmp_path):
    done = cli("bench", "--quick", "--device", "xpu", "--json", tmp_path / "b.json")
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "b.json").read_text())["suites"]["moves"]
    assert len(rows) == 10 and set(rows[0]["timings"]) == {"restride", "memcpy"}
