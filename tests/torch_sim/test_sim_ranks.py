"""Unedited programs of several processes under `restride check`. They are in programs/."""

import pytest

from commands import CHECK, CHECK_CUDA, PROGRAMS, PYTHON, TORCHRUN, assert_clean

long = pytest.mark.long
ON_TWO = (
    "backends messages ddp_with_sync_batch_norm fully_sharded offloaded hybrid_sharded "
    "tensor_parallel masked_attention context_parallel pipelined started_on_meta saved_dtensor"
)
ON_FOUR = "messages hybrid_sharded fully_sharded_and_tensor_parallel pipelined"


@pytest.mark.parametrize(
    ("ranks", "cases"), [(2, ON_TWO), pytest.param(4, ON_FOUR, marks=long)], ids=["2", "4"]
)
def test_parallel_training_has_the_cpus_losses(run, ranks, cases):
    done = run([*CHECK_CUDA, f"--nproc={ranks}", PROGRAMS / "parallel.py", *cases.split()])
    assert_clean(done, ranks)
    assert done.stdout.count("passed: ") == ranks * len(cases.split())


@pytest.mark.parametrize("backend", ["nccl", pytest.param("restride", marks=long)])
def test_each_missing_wait_is_reported_and_its_twin_is_not(run, backend):
    done = run([*CHECK, "--nproc=2", PROGRAMS / "missing_waits.py", backend])
    assert done.returncode == 1 and done.stderr.count("ranks 0, 1: ") >= 6, done.stderr
    assert done.stderr.endswith(" of 2 processes\n"), done.stderr


@long
def test_each_wait_that_fsdp2_needs_is_reported_when_dropped(run):
    done = run([*TORCHRUN, "--nproc-per-node=2", PROGRAMS / "fsdp_waits.py"])
    assert done.returncode == 0 and done.stdout.count("all were reported") == 2, done.stderr


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("groups_in_turn", "the ranks wait for each other"),
        ("other_collective", "the ranks disagree"),
        pytest.param("other_size", "the ranks disagree", marks=long),
        pytest.param("both_send", "has begun 'send' to rank 0", marks=long),
        pytest.param("receive_and_barrier", "rank 1 waits in 'barrier'", marks=long),
        pytest.param("one_makes_a_group", "rank 0 waits in 'new_group'", marks=long),
        pytest.param("on_the_host", "rank 0 waits in 'recv'", marks=long),
    ],
)
def test_a_conflict_is_reported_once_with_each_ranks_line(run, case, words):
    program = PROGRAMS / "conflicts.py"
    done = run([*CHECK_CUDA, "--nproc=2", program, case])
    report, verdict = done.stderr.rsplit("=====\n", 1)[1].split("\n\n")
    assert done.returncode == 1 and "1 conflict between ranks" in verdict and words in report
    lines = enumerate(program.read_text().splitlines(), 1)
    marked = [f"conflicts.py:{number}\n" for number, line in lines if line.endswith(f"# {case}")]
    assert marked and all(line in report + "\n" for line in marked), report
    assert "rank 0 " in report and "rank 1 " in report


@long
def test_a_slow_thread_is_no_deadlock(run):
    assert_clean(run([*CHECK_CUDA, "--nproc=2", PROGRAMS / "conflicts.py", "merely_slow"]), 2)


@pytest.mark.parametrize("alias", [pytest.param("xpu", marks=long), None])
def test_spawned_ranks_of_a_portable_program_get_a_default_backend(run, alias):
    source = """import torch, torch.distributed as dist
def work(rank):
    torch.accelerator.set_device_index(rank)
    dist.init_process_group(init_method="file:store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False).to(rank))
    model(torch.tensor([1.0, 2.0]).to(rank) * (1 + 2 * rank)).backward()
    assert model.module.weight.grad.tolist() == [[2, 4]]
    print(dist.get_default_backend_for_device(torch.accelerator.current_accelerator()))
if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
"""
    done = run([*CHECK, *(["--alias", alias] if alias else []), "--", *PYTHON], source)
    assert_clean(done, 2)
    assert done.stdout.count("xccl" if alias else "restride") == 2
