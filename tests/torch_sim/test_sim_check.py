"""`restride check` and the pytest plug-in: one report and one exit status for all processes."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from commands import CHECK, CHECK_CUDA, PYTHON, RACE, assert_clean


def test_check_fails_on_a_race_and_passes_its_twin(run):
    done = run(CHECK_CUDA, RACE)
    assert done.returncode == 1 and done.stderr.count("read after write") == 1
    assert "program.py:2" in done.stderr and "program.py:7" in done.stderr
    done = run(CHECK_CUDA, RACE, "--wait")
    assert (done.returncode, done.stdout) == (0, "4.0\n"), done.stderr
    # The fill, the sum and the download.
    assert done.stderr.endswith("no race found in 3 operations on 2 streams of 1 process\n")


def test_the_guide_shows_its_programs_report(run, tmp_path):
    guide = (Path(__file__).parents[2] / "docs/guides/check-a-program.md").read_text()
    source, report = (guide.split(f"```{kind}\n")[1].split("```")[0] for kind in ("py", "text"))
    done = run([*CHECK_CUDA, "--nproc", "2"], source)
    assert done.returncode == 1
    assert report in done.stderr.replace(str(tmp_path / "program.py"), "train.py")


def test_check_keeps_the_commands_own_failure(run):
    assert run(CHECK, "raise SystemExit(7)").returncode == 7
    assert run([*CHECK, "--", "sh", "-c", "kill $$"]).returncode == 128 + signal.SIGTERM
    done = run(CHECK, "1 / 0")
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["absent.py"], "absent.py"),
        (["/dev/null"], "/dev/null"),
        (["--", "absent-command"], "absent-command"),
        (["--"], "name a script"),
        (["--nproc", "0", "x.py"], "--nproc is 0"),
        (["--nproc", "2", "--", "true"], "--nproc takes a script"),
        (["--devices", "0", "--", "true"], "devices is 0"),
        (["--trace", "absent/t.json", "--", "true"], "absent/t.json"),
    ],
)
def test_bad_arguments_get_one_line(run, arguments, named):
    done = run([*CHECK, *arguments])
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and named in done.stderr


def test_a_run_that_checks_nothing_fails(run):
    done = run(CHECK, "print('on the CPU')")
    assert (done.returncode, done.stdout) == (1, "on the CPU\n")
    assert "nothing was checked" in done.stderr and "--alias cuda" in done.stderr


def test_a_program_without_pytorch_is_checked_too(run):
    assert_clean(run(CHECK, "import restride as rs; rs.zeros(2, device='sim:3').numpy()"), 1)


def test_children_are_checked_however_they_start_and_end(run, tmp_path):
    """One is isolated from PYTHONPATH and killed, one forked, and one outlives the command."""
    source = f"""import multiprocessing, subprocess, sys
race = {RACE!r}
late = subprocess.Popen([sys.executable, "-c", race + "sys.stdin.read(); x + 1", "--wait"],
                        stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
killed = subprocess.Popen([sys.executable, "-Ic", race + "import os; os.kill(os.getpid(), 9)"])
import torch
forked = multiprocessing.get_context("fork").Process(target=exec, args=(race,))
forked.start(), forked.join(), killed.wait(), late.stdout.read(1)
"""
    done = run([*CHECK_CUDA, "--trace", "t.json", "--", *PYTHON], source, PYTHONUNBUFFERED="1")
    assert done.returncode == 1 and done.stderr.count("read after write") == 1, done.stderr
    assert done.stderr.endswith("1 race found in 10 operations on 6 streams of 3 processes\n")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    sums = [event for event in events if event["name"] == "sum"]
    assert len({event["pid"] for event in sums}) == len(sums) == 2


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.long)]
)
def test_a_signal_reaches_the_command_and_the_verdict_still_comes(number):
    command = [*CHECK, "--", "sh", "-c", "echo; exec sleep 100"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == 128 + number and b"nothing was checked" in process.stderr.read()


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
    assert "restride: 1 race found in 9 operations" in done.stdout


@pytest.mark.long
@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
def test_the_plug_in_fails_a_run_that_checks_nothing(run, workers):
    tests = "import torch\ndef test_on_cpu(): pass\ndef test_on_sim(): torch.ones(1, device='sim')"
    command = [*PYTHON, "-m", "pytest", "--sim-devices", "1", *workers]
    done = run(command, tests, "-k", "on_cpu")
    assert done.returncode == 1 and "nothing was checked" in done.stdout
    done = run(command, tests)
    assert done.returncode == 0 and "in 1 operation on 1 stream of 1 process" in done.stdout


@pytest.mark.long
def test_pytest_under_check_fails_the_test_that_races(run):
    tests = f"def test_races(): exec({RACE!r})\ndef test_other(): pass"
    done = run([*CHECK_CUDA, "--", *PYTHON, "-m", "pytest", "-n", "2"], tests)
    assert done.returncode == 1 and "1 failed, 1 passed" in done.stdout
    assert "1 race found" in done.stderr
