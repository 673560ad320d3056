"""What takes a process of its own: starting, forking and ending."""

from commands import PYTHON, RACE

START = "import torch, restride.torch as rst; rst.simulate(devices=2)\n"


def test_a_race_fails_a_script_that_never_finishes_its_simulation(run):
    done = run(PYTHON, START + RACE.replace("cuda", "sim"))
    assert done.returncode == 1 and "program.py:8" in done.stderr


def test_nothing_changes_until_asked_and_no_compiler_is_a_clear_error(run, tmp_path):
    source = """import sys, torch
assert "restride" not in sys.modules
before = torch.accelerator.current_accelerator()
import restride as rs, restride.torch as rst
try:
    rst.simulate()
except rs.DeviceError as error:
    print(error)
assert torch.accelerator.current_accelerator() == before and not hasattr(torch, "sim")
"""
    done = run(PYTHON, source, CXX="absent-c++", RESTRIDE_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert "needs a C++20 compiler" in done.stdout and "absent-c++" in done.stdout


def test_the_shim_is_compiled_once(sim, run):
    done = run(PYTHON, START + "print(torch.ones(1, device='sim:1'))", CXX="absent-c++")
    assert (done.returncode, done.stdout) == (0, "tensor([1.], device='sim:1')\n"), done.stderr


def test_a_child_has_devices_only_if_forked_before_their_first_use(run):
    source = """import multiprocessing
def use():
    print(torch.ones(3, device="sim:1").sum().item(), flush=True)
def in_child():
    child = multiprocessing.get_context("fork").Process(target=use)
    child.start()
    child.join()
    print(torch.sim.is_initialized(), child.exitcode, flush=True)
torch.manual_seed(torch.sim.device_count())
in_child()
use()
in_child()
"""
    done = run(PYTHON, START + source)
    assert done.stdout.splitlines() == ["3.0", "False 0", "3.0", "True 1"], done.stderr
    assert done.returncode == 0 and "Cannot re-initialize SIM in forked" in done.stderr


def test_a_future_may_outlive_its_devices(run):
    source = """import pytest, torch, restride.torch as rst
with rst.simulate(devices=2):
    futures = [torch.futures.Future(devices=["sim:1"]) for _ in range(2)]
    for future in futures:
        future.set_result(torch.ones(2, device="sim:1"))
del future, futures[0]
with rst.simulate(devices=2):
    assert torch.ones(2, device="sim:1").device.index == 1
with rst.simulate(devices=1):
    with pytest.raises(RuntimeError, match="out of range"):
        torch.ones(2, device="sim:1")
    del futures
"""
    done = run(PYTHON, source)
    assert done.returncode == 0, done.stderr
