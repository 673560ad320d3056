"""These tests have a process of their own, because the sim device stays PyTorch's accelerator."""

import os
import subprocess

import pytest

import restride.torch as rst


@pytest.fixture
def sim():
    """Two devices. A race fails the test."""
    with rst.simulate(devices=2) as simulation:
        yield simulation


@pytest.fixture
def run(tmp_path):
    """Runs a command in an empty folder. A `source` goes after it, as program.py."""

    def run(command, source=None, *arguments, **environment):
        if source is not None:
            (tmp_path / "program.py").write_text(source)
        return subprocess.run(
            [*command, *["program.py"] * (source is not None), *arguments],
            cwd=tmp_path,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "MASTER_ADDR": "127.0.0.1"} | environment,
            capture_output=True,
            text=True,
            timeout=600,
        )

    return run
