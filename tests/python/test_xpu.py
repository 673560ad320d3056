"""The XPU runtime on a SYCL device: memory, exit, DLPack and the benchmark."""

import ctypes
import json
import os

import pytest
import torch

import restride as rs
import restride.torch
from helpers import ROOT, assert_refused, cli, run_python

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
def test_running_out_of_memory_names_the_op_and_is_not_fatal():
    x = rs.zeros(1, device="xpu:0")
    with pytest.raises(MemoryError, match=r"^contiguous: .*out of memory"):
        rs.contiguous(x.expand(1 << 45))
    assert rs.pad(x, (0, 1), 2).numpy().tolist() == [0, 2]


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
