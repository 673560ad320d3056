"""The pytest plug-in. It does nothing unless one of its options is given."""

from typing import Any


def pytest_addoption(parser: Any) -> None:
    parser.getgroup("restride").addoption(
        "--restride-fbgemm", action="store_true", help="serve torch.ops.fbgemm.* with restride"
    )


def pytest_configure(config: Any) -> None:
    if config.getoption("restride_fbgemm"):
        from restride.torch import accelerate_fbgemm

        accelerate_fbgemm()


def pytest_report_header(config: Any) -> list[str]:
    return ["restride serves torch.ops.fbgemm"] * config.getoption("restride_fbgemm")
