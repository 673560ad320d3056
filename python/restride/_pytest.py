"""The pytest plug-in. It does nothing without one of its options, or `restride check`."""

import shutil
import tempfile
from collections.abc import Generator
from typing import Any

import pytest

from _restride_autoload import check_folder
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


class _Verdict:
    """Says how much was checked, also by pytest-xdist's workers, and fails a run in vain."""

    def __init__(self, config: Any) -> None:
        folder = getattr(config, "workerinput", {}).get("restride_log_folder")
        self._folder = folder or tempfile.mkdtemp(prefix="restride-check-")
        self._is_worker = folder is not None
        if not self._is_worker:
            config.add_cleanup(lambda: shutil.rmtree(self._folder, ignore_errors=True))
        _internal.sim_keep_log(self._folder)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["restride_log_folder"] = self._folder

    def pytest_sessionfinish(self, session: Any) -> None:
        has_passed = session.exitstatus == pytest.ExitCode.OK and not self._is_worker
        if has_passed and _internal.read_verdict(self._folder).operations == 0:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(f"restride: {_internal.read_verdict(self._folder).summary}")


# Before any conftest.py, which may ask for the devices.
@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: Any) -> None:
    options = early_config.known_args_namespace
    if options.sim_devices is not None or check_folder() is not None:
        early_config.pluginmanager.register(_FailRaces())
    if options.sim_devices is None:
        if options.sim_alias:
            raise pytest.UsageError("--sim-alias needs --sim-devices")
        return
    from restride.torch import simulate

    try:
        simulate(options.sim_devices, options.sim_peer_access, alias=options.sim_alias)
    except (ValueError, _core.Error) as error:
        raise pytest.UsageError(f"--sim-devices: {error}") from None


def pytest_configure(config: Any) -> None:
    runs_tests = not config.getoption("collectonly")
    if config.getoption("sim_devices") is not None and check_folder() is None and runs_tests:
        config.pluginmanager.register(_Verdict(config))
    if config.getoption("restride_fbgemm"):
        from restride.torch import accelerate_fbgemm

        accelerate_fbgemm()


def pytest_report_header(config: Any) -> list[str]:
    lines = ["restride serves torch.ops.fbgemm"] * config.getoption("restride_fbgemm")
    if count := config.getoption("sim_devices"):
        lines.append(f"restride checks {count} simulated devices")
    return lines
