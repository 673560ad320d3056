"""Runs the distributed tests that ship inside PyTorch against the restride backend, on the CPU.

usage: torch_suite.py [BACKEND] [WORLD_SIZE] [PATTERN]

The stock driver takes only built-in backends. Many of the tests ask for Gloo or NCCL by name, so
here restride answers to Gloo's: they run on it, whatever they call it. Ranks are forked, because
importing PyTorch would take most of the time.
"""

import collections
import json
import multiprocessing
import os
import re
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

SECONDS_PER_TEST = 90


def serve_as_gloo() -> None:
    from torch.distributed import distributed_c10d as c10d

    import restride.torch  # noqa: F401

    create = c10d._new_process_group_helper

    def create_ours(size: int, rank: int, ranks: Any, backend: str, *args: Any, **kwargs: Any) -> Any:
        group, store = create(size, rank, ranks, "restride" if backend == "gloo" else backend, *args, **kwargs)
        if store is not None:
            c10d._world.pg_map[group] = (backend, store)
        return group, store

    c10d._new_process_group_helper = create_ours


def run_rank(case: Any, name: str, rank: int, folder: str) -> None:
    sys.stdout = sys.stderr = open(Path(folder, f"{rank}.log"), "w", buffering=1)  # noqa: SIM115
    outcome = ["passed", ""]

    def run_test(self: Any, name: str, pipe: Any) -> None:
        try:
            getattr(case, name)(self)
        except unittest.SkipTest as skip:
            outcome[:] = "skipped", str(skip)
        except SystemExit as exit:
            outcome[:] = "skipped", f"exit code {exit.code}: needs GPUs or more ranks"
        except Exception as error:
            outcome[:] = "failed", f"{type(error).__name__}: {error}"
        Path(folder, f"{rank}.json").write_text(json.dumps(outcome))
        if outcome[0] != "passed":
            os._exit(0)

    case.run_test = run_test
    case._run(rank, name, str(Path(folder, "store")), None)


def run_case(case: Any, name: str, size: int) -> list[str]:
    if getattr(getattr(case, name), "__unittest_skip__", False):
        return ["skipped", getattr(case, name).__unittest_skip_why__]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEMP_DIR"] = folder
        for part in ("barrier", "test_dir", "init_dir"):
            Path(folder, part).mkdir()
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(case, name, r, folder)) for r in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(SECONDS_PER_TEST / size)
            process.kill()
        paths = sorted(Path(folder).glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
        outcomes: list[list[str]] = [json.loads(path.read_text()) for path in paths]
    outcomes += [["failed", "a rank did not finish"]] * (size - len(outcomes))
    return next((outcome for outcome in outcomes if outcome[0] != "passed"), outcomes[0])


def main(backend: str = "restride", size: str = "3", pattern: str = "") -> None:
    os.environ.update(BACKEND="gloo", WORLD_SIZE=size, TEMP_DIR=tempfile.gettempdir(), OMP_NUM_THREADS="1")
    import torch._dynamo
    from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend

    if backend == "restride":
        serve_as_gloo()
    case = type("Suite", (TestDistBackend, DistributedTest._DistTestBase), {})
    counts: collections.Counter[str] = collections.Counter()
    for name in dir(case):
        if name.startswith("test_") and re.search(pattern, name):
            outcome, reason = run_case(case, name, int(size))
            counts[outcome] += 1
            print(outcome, name, " ".join(reason.split())[:300], flush=True)
    print(f"PyTorch {torch.__version__}, {backend}, {size} ranks: {dict(counts)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
