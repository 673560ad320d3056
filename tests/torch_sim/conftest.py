"""These tests have a process of their own, because the sim device stays PyTorch's accelerator."""

import pytest

import restride.torch as rst


@pytest.fixture
def sim():
    """Two devices. A race fails the test."""
    with rst.simulate(devices=2) as simulation:
        yield simulation
