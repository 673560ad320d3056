import pytest
from hypothesis import HealthCheck, settings

import restride as rs
from on_devices import WIRINGS, OpsOn, hostile_devices

pytest.register_assert_rewrite("helpers")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(params=WIRINGS)
def devices(request):
    """Eight devices under the race checker."""
    with hostile_devices(request.param) as names:
        yield names


@pytest.fixture(params=["cpu", *WIRINGS])
def ops(request):
    """`rs`, or a stand-in that runs each op on a device under the race checker."""
    if request.param == "cpu":
        yield rs
    else:
        with hostile_devices(request.param, 2) as names:
            yield OpsOn(names[1])
