import gc
import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("helpers", "sparse_support", "sync_programs")

import restride as rs  # noqa: E402
from helpers import ADDRESSES  # noqa: E402
from on_devices import CUDA, WIRINGS, XPU, OpsOn, hostile_devices  # noqa: E402
from processes import Process  # noqa: E402
from sparse_support import SparseOn  # noqa: E402

os.environ.setdefault("RESTRIDE_CUDA_DEVICES", "9")
os.environ.setdefault("RESTRIDE_XPU_DEVICES", "9")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for kind in ("cuda", "xpu"):
        if rs.device_count(kind) == 0:
            skip = pytest.mark.skip(reason=f"{kind} is {rs.config()[kind]}")
            for item in items:
                if item.get_closest_marker(kind):
                    item.add_marker(skip)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking all that the peers import, then and later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(params=[*WIRINGS, CUDA, XPU])
def devices(request):
    """Eight devices, under the race checker unless they are real."""
    with hostile_devices(request.param) as names:
        yield names


@pytest.fixture(params=["cpu", CUDA, XPU])
def numerics(request):
    """The same for tests of values alone, on each kind of kernel."""
    return rs if request.param == "cpu" else OpsOn(f"{request.param}:0")


@pytest.fixture(params=["cpu", *WIRINGS, CUDA, XPU])
def ops(request):
    """`rs`, or a stand-in that runs each op on a device."""
    if request.param == "cpu":
        yield rs
    else:
        with hostile_devices(request.param, 2) as names:
            yield OpsOn(names[1])


@pytest.fixture(params=["cpu", "sim", CUDA, XPU])
def sparse(request):
    """`rs.sparse` on the CPU, or on device 1 while device 0 is current."""
    if request.param == "cpu":
        yield SparseOn("cpu")
    else:
        wiring = "none" if request.param == "sim" else request.param
        with hostile_devices(wiring, 2) as names, rs.device(names[0]):
            yield SparseOn(names[1])


@pytest.fixture
def start():
    """Makes Processes that end with the test."""
    started = []

    def start(**options):
        started.append(Process(**options))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture(scope="module")
def hosts():
    """Two network namespaces joined by a cable, as the commands that enter them."""
    names = [f"restride-{os.getpid()}-{number}" for number in (0, 1)]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        steps += [f"-n {name} address add {address}/24 dev cable"]
        steps += [f"-n {name} link set {link} up" for link in ("lo", "cable")]
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    try:
        for step in steps:
            done = subprocess.run(["ip", *step.split()], capture_output=True, text=True)
            if done.returncode != 0:
                pytest.skip(f"cannot make network namespaces: {done.stderr.strip()}")
        yield [["ip", "netns", "exec", name, "env", "GLOO_SOCKET_IFNAME=cable"] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
