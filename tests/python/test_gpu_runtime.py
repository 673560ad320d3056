"""What the CUDA and XPU runtimes have in common: streams, transfers and forks."""

import threading

import numpy as np
import pytest

import restride as rs
from helpers import assert_same_bits, iota, random_bits, run_python
from on_devices import CUDA, XPU


@pytest.fixture(params=[CUDA, XPU])
def gpu(request):
    return f"{request.param}:0"


@pytest.mark.parametrize("priority", [0, -1])
def test_streams_events_and_functions(gpu, priority):
    x, y = rs.asarray(iota(2, 3), gpu), rs.zeros((3, 4), device=gpu)
    rs.contiguous(y[:, ::2])  # loading a kernel may wait for the GPU
    go, start, end, side = (
        threading.Event(),
        rs.Event(True),
        rs.Event(True),
        rs.Stream(gpu, priority),
    )
    side.wait_stream(rs.current_stream(gpu))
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
    for handle in (7, 8):
        with pytest.raises(ValueError, match="not the handle"):
            rs.get_stream_from_external(handle, gpu)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_large_strided_transfers(gpu, pinned, non_blocking):
    values = random_bits((3001, 4003), "int32")
    host = rs.empty(values.shape, "int32", pinned=pinned).copy_(values)
    for view in (lambda x: x, lambda x: x.T, lambda x: x[::-1, 5:-1], lambda x: x[:, ::2].T):
        on_device = view(host).to(gpu, non_blocking)
        back = rs.zeros(values.shape, "int32", pinned=pinned)
        rs.copy(view(back), on_device, non_blocking)
        rs.synchronize(gpu)
        expected = np.zeros_like(values)
        view(expected)[...] = view(values)
        assert np.array_equal(back.numpy(), expected)


def test_a_forked_child_keeps_only_the_cpu(gpu):
    printed = run_python(
        """
import os, sys, restride as rs
x, pinned = rs.zeros(2, device=sys.argv[1]), rs.zeros(2, pinned=True)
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
""",
        gpu,
    ).splitlines()
    assert "forked subprocess" in printed[0] and printed[1:] == ["[0.]", "[0. 0.]"]
