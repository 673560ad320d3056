"""Runs the distributed tests that ship inside PyTorch against the restride backend, on the CPU.

usage: torch_suite.py [BACKEND] [NAME] [PATTERN]

The tests choose by a backend's name what they run, and skip nearly everything for one that they do
not know. So they are told that it is NAME: "gloo", or "mpi" for the all_to_all tests. BACKEND is
what runs, "restride" or "gloo". Ranks are forked, because importing PyTorch takes so long.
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

RANKS = 4
SECONDS_PER_TEST = 120


def serve_as_gloo() -> None:
    from torch.distributed import distributed_c10d as c10d

    from restride.torch.distributed import _profile

    _profile.PREFIX = "gloo"
    create = c10d._new_process_group_helper

    def create_ours(
        size: int, rank: int, ranks: Any, backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        group, store = create(
            size, rank, ranks, "restride" if backend == "gloo" else backend, *args, **kwargs
        )
        if store is not None:
            c10d._world.pg_map[group] = (backend, store)
        return group, store

    c10d._new_process_group_helper = create_ours


def run_rank(case: Any, name: str, rank: int, folder: str) -> None:
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    from torch.testing._internal.common_distributed import TEST_SKIPS

    outcome = ["passed", ""]

    def run_test(self: Any, name: str, pipe: Any) -> None:
        try:
            getattr(case, name)(self)
        except unittest.SkipTest as skip:
            outcome[:] = "skipped", str(skip)
        except SystemExit as exit:
            outcome[:] = (
                "skipped",
                next(skip.message for skip in TEST_SKIPS.values() if skip.exit_code == exit.code),
            )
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


def main(backend: str = "restride", alias: str = "gloo", pattern: str = "") -> None:
    os.environ.update(BACKEND=alias, WORLD_SIZE=str(RANKS), OMP_NUM_THREADS="1")
    os.environ["TEMP_DIR"] = tempfile.gettempdir()
    import torch._dynamo
    from torch.testing._internal.distributed import distributed_test as suite

    # The skips are settled by now.
    suite.BACKEND = os.environ["BACKEND"] = "gloo"
    if backend == "restride":
        serve_as_gloo()
    case = type("Suite", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})
    counts: collections.Counter[str] = collections.Counter()
    for name in dir(case):
        if name.startswith("test_") and re.search(pattern, name):
            outcome, reason = run_case(case, name, RANKS)
            counts[outcome] += 1
            print(outcome, name, " ".join(reason.split())[:300], flush=True)
    print(f"PyTorch {torch.__version__}, {backend} as {alias}: {dict(counts)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
