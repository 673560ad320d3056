"""Other people's libraries, unedited. docs/reference/checking.md lists their real races."""

import json
import re
import socket

import pytest

from commands import CHECK_CUDA, PROGRAMS, PYTHON, TORCHRUN, assert_clean

pytestmark = pytest.mark.long
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def losses_of(done):
    found = re.search(r"^losses: (.*)", done.stdout, re.M)
    assert found, done.stderr[-5000:]
    return json.loads(found[1])


def assert_same_losses(done, on_cpu):
    assert losses_of(done) == pytest.approx(losses_of(on_cpu), rel=1e-5)


def assert_all_reports_name(done, place):
    firsts = re.findall(r"^  first: .*", done.stderr, re.M)
    assert done.returncode == 1 and firsts and all(place in line for line in firsts), done.stderr
    assert "the command failed" not in done.stderr


@pytest.mark.parametrize(
    ("options", "processes"),
    [(["--devices=1"], 1), (["--devices=2"], 1), (["--nproc=2"], 2)],
    ids=["alone", "DataParallel", "DDP"],
)
def test_the_hugging_face_trainer(run, options, processes):
    done = run([*CHECK_CUDA, *options, PROGRAMS / "trainer.py"])
    assert_clean(done, processes)
    assert_same_losses(done, run([*PYTHON, PROGRAMS / "trainer.py"], **NO_GPU))


def test_accelerates_own_test_of_gradient_synchronization(run):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [*PYTHON, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    test = ["-m", "accelerate.test_utils.scripts.test_sync"]
    assert_clean(run([*CHECK_CUDA, "--devices=2", "--", *launch, *test]), 2)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "fsdp"])
def test_lightning(run, strategy):
    command = [*PYTHON, PROGRAMS / "lightning_module.py"]
    done = run([*CHECK_CUDA, "--devices=2", "--", *command, strategy])
    assert_same_losses(done, run([*command, "ddp"], **NO_GPU))
    if strategy == "fsdp":
        assert_clean(done, 2)
    else:
        assert_all_reports_name(done, "torch/distributed/utils.py")


@pytest.mark.parametrize(
    "options",
    [
        {"offload_type": "block_level", "num_blocks_per_group": 1},
        {"offload_type": "leaf_level", "record_stream": True, "low_cpu_mem_usage": True},
        {"offload_type": "leaf_level", "offload_to_disk_path": "offloaded"},
    ],
)
def test_diffusers_group_offloading(run, options):
    done = run(
        [*CHECK_CUDA, PROGRAMS / "group_offloading.py", json.dumps(options | {"use_stream": True})]
    )
    assert_clean(done, 1)
    assert "on 2 streams" in done.stderr


@pytest.mark.parametrize("way", ["offloaded", "device_map", "continuous_async"])
def test_generation(run, way):
    done = run([*CHECK_CUDA, PROGRAMS / "generation.py", way])
    assert_clean(done, 1)
    assert "tokens: right" in done.stdout


@pytest.mark.parametrize(
    ("command", "place"),
    [
        ([PROGRAMS / "generation.py", "offloaded_beams"], "transformers/cache_utils.py"),
        ([PROGRAMS / "generation.py", "continuous"], "continuous_batching/input_outputs.py"),
        (["--nproc=2", PROGRAMS / "power_sgd.py"], "powerSGD_hook.py"),
    ],
    ids=["beams", "continuous", "PowerSGD"],
)
def test_a_race_that_the_guide_lists_is_found(run, command, place):
    assert_all_reports_name(run([*CHECK_CUDA, *command]), place)


def test_dlrm_trains_to_the_cpus_losses(run):
    kinds = ("table_wise", "row_wise", "column_wise")
    program = [
        PROGRAMS / "dlrm.py",
        *(k + way for k in kinds for way in ("", ":pipelined", ":variable")),
    ]
    done = run([*CHECK_CUDA, "--nproc=2", *program])
    assert_clean(done, 2)
    on_cpu = run([*TORCHRUN, "--nproc-per-node=2", *program], **NO_GPU)
    assert_same_losses(done, on_cpu)
