"""What the tests that start processes share."""

import re
import sys
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")
PYTHON = [sys.executable]
TORCHRUN = [*PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
CHECK = [str(Path(sys.executable).with_name("restride")), "check"]
CHECK_CUDA = [*CHECK, "--alias", "cuda"]
RACE = """import sys, torch
x = torch.ones(4, device="cuda:1")
side = torch.cuda.Stream(1)
if "--wait" in sys.argv:
    side.wait_stream(torch.cuda.current_stream(1))
with torch.cuda.stream(side):
    print(x.sum().item())
"""


def assert_clean(done, processes):
    assert done.returncode == 0, done.stderr[-5000:]
    verdict = rf"restride: no race found in \d+ operations on \d+ streams? of {processes} process"
    assert re.match(verdict, done.stderr.splitlines()[-1]), done.stderr[-5000:]
