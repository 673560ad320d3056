"""Running tests on devices, in the way that is most likely to show a missing wait."""

import contextlib

import numpy as np
import pytest
import torch

import restride as rs

WIRINGS = ["all", "none", "ring", "line"]
# Real streams. The wiring is RESTRIDE_..._PEER_ACCESS, and conftest.py asks for nine devices.
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
XPU = pytest.param("xpu", marks=pytest.mark.xpu)


@contextlib.contextmanager
def hostile_devices(wiring, count=8, seed=0):
    """Gives devices that each have a side stream current, and of which none is current."""
    with contextlib.ExitStack() as stack:
        kind = "sim" if wiring in WIRINGS else wiring
        if kind == "sim":
            stack.enter_context(rs.simulate(count + 1, wiring, seed))
        else:
            stack.callback(rs.synchronize, f"{kind}:0")
        devices = [f"{kind}:{i}" for i in range(count)]
        for device in devices:
            stack.enter_context(rs.Stream(device))
        stack.enter_context(rs.device(f"{kind}:{count}"))
        yield devices


def put(x, device):
    """A copy with the same strides, which the device is still writing on return."""
    x = rs.asarray(x)
    result = rs.empty_strided(x.shape, x.strides, x.dtype, device)
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in x.strides)
    result[once].copy_(x[once], non_blocking=True)
    return result


def spoil(xs):
    """Overwrites an op's inputs at once, which is safe only if their streams have waited for it."""
    for x in xs:
        x.fill_(1)


class OpsOn:
    """Stands in for `rs`: runs an op on device copies of its arrays, which alias as they do."""

    def __init__(self, device):
        self._device = device

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._run(getattr(rs, name), args, kwargs)

    def _run(self, op, args, kwargs):
        wholes, originals = {}, {}

        def mirror(x):
            if isinstance(x, list):
                return [mirror(item) for item in x]
            if not isinstance(x, np.ndarray | torch.Tensor):
                return x
            root = x
            while isinstance(getattr(root, "base", None), np.ndarray):
                root = root.base
            if isinstance(x, torch.Tensor) or x.size == 0:
                result = put(x, self._device)
            else:
                flat = root.ravel("K").view(x.dtype)
                if id(root) not in wholes:
                    wholes[id(root)] = flat, put(flat, self._device)
                offset = (x.ctypes.data - flat.ctypes.data) // x.itemsize
                result = wholes[id(root)][1].as_strided(x.shape, rs.asarray(x).strides, offset)
            originals[id(result)] = x, result
            return result

        result = op(*map(mirror, args), **{key: mirror(value) for key, value in kwargs.items()})
        assert result.device == self._device
        for host, on_device in wholes.values():
            rs.copy(host, on_device)
        if id(result) in originals:
            return originals[id(result)][0]
        first = next(iter(originals.values()))[0]
        result = result.to("cpu")
        return torch.from_dlpack(result) if isinstance(first, torch.Tensor) else result.numpy()
