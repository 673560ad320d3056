"""The CUDA runtime on a real GPU: streams, transfers, memory, errors and the kernel cache."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import restride as rs
from helpers import assert_same_bits, cli, iota, random_bits, run_python

pytestmark = pytest.mark.cuda


def test_info_and_properties():
    properties, theirs = rs.get_device_properties("cuda:0"), torch.cuda.get_device_properties(0)
    assert (properties.name, properties.version) == (theirs.name, f"{theirs.major}.{theirs.minor}")
    assert properties.name in cli("info").stdout and "NVRTC 1" in rs.config()["cuda"]
    assert rs.device_count() == rs.device_count("cuda") and rs.is_bf16_supported()


def test_without_nvrtc_only_kernels_fail():
    printed = run_python(
        """
import numpy as np, restride as rs
print(rs.config()["cuda"])
x = rs.asarray(np.arange(4), "cuda:0")
try:
    rs.pad(x, (1, 1))
except rs.DeviceError as error:
    print(error)
print(x.numpy())
""",
        env=os.environ | {"RESTRIDE_NVRTC": "/nowhere"},
    ).splitlines()
    assert "RESTRIDE_NVRTC" in printed[0] and printed[1].startswith("pad: RESTRIDE_NVRTC")
    assert printed[2] == "[0 1 2 3]"


def test_streams_events_and_functions():
    x, y = rs.asarray(iota(2, 3), "cuda:0"), rs.zeros((3, 4), device="cuda:0")
    rs.contiguous(y[:, ::2])  # loading a kernel may wait for the GPU
    go, start, end, side = threading.Event(), rs.Event(True), rs.Event(True), rs.Stream("cuda:0")
    side.wait_stream(rs.current_stream("cuda:0"))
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
        rs.get_stream_from_external(7, "cuda:0")


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_large_strided_transfers(pinned, non_blocking):
    values = random_bits((3001, 4003), "int32")
    host = rs.empty(values.shape, "int32", pinned=pinned).copy_(values)
    for view in (lambda x: x, lambda x: x.T, lambda x: x[::-1, 5:-1], lambda x: x[:, ::2].T):
        on_device = view(host).to("cuda:0", non_blocking)
        back = rs.zeros(values.shape, "int32", pinned=pinned)
        rs.copy(view(back), on_device, non_blocking)
        rs.synchronize("cuda:0")
        expected = np.zeros_like(values)
        view(expected)[...] = view(values)
        assert np.array_equal(back.numpy(), expected)


def test_running_out_of_memory_names_the_op_and_is_not_fatal():
    for x in (rs.zeros(1, device="cuda:0"), torch.zeros(1, device="cuda:0")):
        with pytest.raises(MemoryError, match=r"^contiguous: .*out of memory"):
            rs.contiguous(x.expand(1 << 45))
        assert rs.asarray(rs.pad(x, (0, 1), 2)).numpy().tolist() == [0, 2]


def test_a_fault_raises_and_leaves_the_cpu():
    printed = run_python("""
import numpy as np, restride as rs, torch
x = torch.zeros(1 << 20, device="cuda")
stray = torch._C._construct_storage_from_data_pointer(1 << 12, x.device, x.nbytes)
rs.copy(x, x.new_empty(0).set_(stray))
for call in (rs.synchronize, lambda: rs.pad(rs.asarray(x), (1, 1))):
    try:
        call()
    except rs.DeviceError as error:
        print(error)
print(rs.pad(np.ones(1), (1, 0)))
""").splitlines()
    assert printed[0].startswith("synchronize: ") and printed[1].startswith("pad: ")
    assert "ILLEGAL_ADDRESS" in printed[0] and printed[2] == "[0. 1.]"


def test_a_forked_child_keeps_only_the_cpu():
    printed = run_python("""
import os, restride as rs
x, pinned = rs.zeros(2, device="cuda:0"), rs.zeros(2, pinned=True)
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


def test_ranks_share_the_cache_and_mend_it(tmp_path):
    program = """
import numpy as np, restride as rs
for n in (40, 72, 1000):
    x = np.arange(n * 8, dtype=np.float32).reshape(n, 8)
    y = rs.fuse(lambda x: x * (n + 0.5) + x)(rs.asarray(x, "cuda:0"))
    assert np.array_equal(y.numpy(), x * (n + 0.5) + x)
"""

    def run_ranks(count):
        env = os.environ | {"RESTRIDE_CACHE_DIR": str(tmp_path)}
        ranks = [subprocess.Popen([sys.executable, "-c", program], env=env) for _ in range(count)]
        assert [rank.wait(300) for rank in ranks] == [0] * count
        (entry,) = tmp_path.iterdir()  # neither shapes nor numbers are compiled in
        return entry

    entry = run_ranks(4)
    whole, written = entry.read_bytes(), entry.stat().st_ino
    assert run_ranks(1).stat().st_ino == written
    entry.write_bytes(whole[:-100] + bytes([whole[-100] ^ 1]) + whole[-99:])
    assert run_ranks(2).read_bytes() == whole


def test_a_thousand_small_tensors_are_one_launch():
    xs = [torch.randn(3, 1 + i % 50, device="cuda").T for i in range(1000)]
    assert torch.equal(rs.cat(xs), torch.cat(xs))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rs.cat(xs)
        torch.cuda.synchronize()
    assert [event.name for event in profile.events()].count("restride_moves") == 1


def test_offsets_and_counts_pass_two_to_the_32():
    rows, columns = 65_539, 65_541
    if torch.cuda.mem_get_info()[0] < 5 * rows * columns:
        pytest.skip("needs 22 GB of free GPU memory")
    # A period that divides no power of two, so an offset that wraps finds another value.
    period = torch.arange(251, dtype=torch.uint8, device="cuda")
    x = period.repeat(rows * columns // 251 + 1)[: rows * columns].view(rows, columns)
    assert torch.equal(rs.contiguous(x.T), x.T)
    assert torch.equal(rs.pad(x, (-1, 2), 7)[:, :-2], x[:, 1:])
    assert torch.equal(rs.add(x.view(-1)[1:], 3), x.view(-1)[1:] + 3)
    del x
    torch.cuda.empty_cache()
