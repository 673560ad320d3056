"""The pytest plug-in. It does nothing unless one of its options is given."""

from collections.abc import Generator
from typing import Any

import pytest

from restride import _core, _internal


def pytest_addoption(parser: Any) -> None:
    add = parser.getgroup("restride").addoption
    add("--restride-fbgemm", action="store_true", help="serve torch.ops.fbgemm.* with restride")
    add("--sim-devices", type=int, metavar="N", help="simulate N devices; a race fails its test")
    add("--sim-alias", choices=("cuda", "xpu"), help="let this name the simulated devices too")
    add("--sim-peer-access", default="all", metavar="WIRING", help="all, none, ring or line")


class _FailRaces:
    def __init__(self) -> None:
        self._race: _core.RaceError | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, Any]:
        """A failure of the test, which a race may have caused, becomes the race's context."""
        try:
            return (yield)
        finally:
            try:
                _internal.sim_raise_new_races()
            except _core.RaceError as race:
                self._race = race
                raise

    pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, Any]:
        """For a unittest case, pytest reports the case's own outcome in place of the race."""
        report = yield
        race, self._race = self._race, None
        if race is not None and (call.excinfo is None or call.excinfo.value is not race):
            report.outcome = "failed"
            report.longrepr = f"{report.longreprtext}\n\nRaceError: {race}"
        return report


# Before any conftest.py, which may ask for the devices.
@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: Any) -> None:
    options = early_config.known_args_namespace
    if options.sim_devices is None:
        if options.sim_alias:
            raise pytest.UsageError("--sim-alias needs --sim-devices")
        return
    from restride.torch import simulate

    try:
        simulate(options.sim_devices, options.sim_peer_access, alias=options.sim_alias)
    except (ValueError, _core.Error) as error:
        raise pytest.UsageError(f"--sim-devices: {error}") from None
    early_config.pluginmanager.register(_FailRaces())


def pytest_configure(config: Any) -> None:
    if config.getoption("restride_fbgemm"):
        from restride.torch import accelerate_fbgemm

        accelerate_fbgemm()


def pytest_report_header(config: Any) -> list[str]:
    lines = ["restride serves torch.ops.fbgemm"] * config.getoption("restride_fbgemm")
    if count := config.getoption("sim_devices"):
        lines.append(f"restride checks {count} simulated devices")
    return lines
