"""What takes a process of its own: `restride check`, the plug-in, starting, forking and ending."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PYTHON = [sys.executable]
CHECK = [str(Path(sys.executable).with_name("restride")), "check"]
START = "import torch, restride.torch as rst; rst.simulate(devices=2)\n"
RACE = """import sys, torch
x = torch.ones(4, device="cuda:1")
side = torch.cuda.Stream(1)
if "--wait" in sys.argv:
    side.wait_stream(torch.cuda.current_stream(1))
with torch.cuda.stream(side):
    print(x.sum().item())
"""


@pytest.fixture
def run(tmp_path):
    def run(command, source, *arguments, **environment):
        (tmp_path / "program.py").write_text(source)
        return subprocess.run(
            [*command, "program.py", *arguments],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=600,
        )

    return run


def test_check_fails_on_a_race_and_passes_its_twin(run):
    command = [*CHECK, "--devices", "2", "--alias", "cuda"]
    done = run(command, RACE)
    assert done.returncode == 1 and "read after write" in done.stderr
    assert "program.py:2" in done.stderr and "program.py:7" in done.stderr
    done = run(command, RACE, "--wait")
    assert (done.returncode, done.stdout) == (0, "4.0\n"), done.stderr


def test_check_keeps_the_scripts_own_failure(run):
    assert run(CHECK, "raise SystemExit(7)").returncode == 7
    done = run(CHECK, "1 / 0")
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr
    assert "runpy" not in done.stderr
    for path in ("absent.py", os.devnull):
        done = run([*CHECK, path], "")
        assert done.returncode == 1 and done.stderr.count("\n") == 1 and path in done.stderr


def test_a_race_fails_a_script_that_never_finishes_its_simulation(run):
    done = run(PYTHON, START + RACE.replace("cuda", "sim"))
    assert done.returncode == 1 and "program.py:8" in done.stderr


def test_the_plug_in_fails_the_test_that_races(run):
    tests = f"""import sys, unittest
def test_races(): exec({RACE!r})
class Case(unittest.TestCase):
    def test_fails_too(self): exec({RACE!r}); self.fail("its own failure")
def test_waits(): sys.argv.append("--wait"); exec({RACE!r})
"""
    options = ["-v", "--sim-devices", "2", "--sim-alias", "cuda"]
    done = run([*PYTHON, "-m", "pytest", *options], tests)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "test_races FAILED" in done.stdout and "test_waits PASSED" in done.stdout
    plain, case = done.stdout.split("_ Case.test_fails_too _")
    assert "read after write" in plain and "read after write" in case and "own failure" in case


def test_nothing_changes_until_asked_and_no_compiler_is_a_clear_error(run, tmp_path):
    source = """import torch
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


def test_data_parallel_ranks_train_on_their_own_devices(run):
    source = """import torch.distributed as dist
dist.init_process_group("restride")
rank = dist.get_rank()
torch.accelerator.set_device_index(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False).to("sim"))
for _ in range(3):
    model.zero_grad()
    model(torch.tensor([1.0, 2.0], device="sim") * (1 + 2 * rank)).backward()
    assert model.module.weight.grad.tolist() == [[2, 4]]
dist.destroy_process_group()
"""
    torchrun = [*PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = run([*torchrun, "--local-addr=127.0.0.1"], START + source)
    assert done.returncode == 0, done.stderr
