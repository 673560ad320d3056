"""`restride reshard` under a launcher: the ranks divide the files, and commit once."""

import os
import signal
import subprocess
import sys

import pytest

import restride as rs
from helpers import ADDRESSES, RESTRIDE, cli, distinct, save, snapshot
from servers import SeaweedFS, use_s3
from test_launchers import OPEN_MPI, TORCHRUN, needs

STATE = {f"w{i}": distinct(1500, 1000, start=i) for i in range(6)}
long = pytest.mark.long

# The command, which also prints how much it has written. As VICTIM, it kills itself midway.
COUNTING = """
import contextlib, os, signal, sys
from restride import _cli
def progress(stage, done, total):
    if done > 0 and os.environ.get("VICTIM"):
        os.kill(os.getpid(), signal.SIGKILL)
_cli.checkpoints.progress_bar = lambda is_shown: contextlib.nullcontext(progress)
status = _cli.main(sys.argv[1:])
print("read", open("/proc/self/io").read().split()[1])
sys.exit(status)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(tmp_path_factory.mktemp("source"), STATE, {"model_type": "other"})


def run_all(*commands, cwd=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": cwd}
    processes = [subprocess.Popen(list(map(str, command)), **pipes) for command in commands]
    try:
        outputs = [process.communicate(timeout=120) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(own.returncode, *output) for own, output in zip(processes, outputs, strict=True)]


def by_srun(rank, size=3):
    names = f"JOB_ID={os.getpid()} STEP_ID=7 PROCID={rank} STEP_NUM_TASKS={size} STEP_NUM_NODES=1"
    return ["env", *(f"SLURM_{name}" for name in names.split())]


def counting(*arguments):
    return [sys.executable, "-c", COUNTING, "reshard", *arguments]


def assert_same(a, b):
    assert cli("diff", a, b).stdout == "the same: 6 tensors\n"


@pytest.mark.parametrize("flags", ["--to=full", "--to=fsdp=6", "--to=fsdp=3 --format=dcp"])
def test_each_rank_reads_only_its_share(tmp_path, source, flags):
    ranks = run_all(
        *([*by_srun(r), *counting(source, tmp_path / "out", *flags.split())] for r in range(3))
    )
    assert [status for status, _, _ in ranks] == [0] * 3, ranks
    assert ["by 3 ranks" in out for _, out, _ in ranks] == [True, False, False]
    assert all(12e6 < int(out.split()[-1]) < 20e6 for _, out, _ in ranks)
    assert os.listdir(tmp_path) == ["out"] and (tmp_path / "out/config.json").exists()
    assert_same(source, tmp_path / "out")


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param([*TORCHRUN, "--standalone", "--nproc-per-node=2"], id="torchrun", marks=long),
        pytest.param([*OPEN_MPI, "-n", "2"], id="openmpi", marks=[long, needs("mpirun.openmpi")]),
        pytest.param(["mpirun.mpich", "-n", "2"], id="mpich", marks=needs("mpirun.mpich")),
    ],
)
def test_launchers(tmp_path, source, launcher):
    ((status, out, errors),) = run_all(
        [*launcher, RESTRIDE, "reshard", source, tmp_path / "out", "--to=fsdp=3", "--verify"]
    )
    assert status == 0 and out.count("by 2 ranks") == out.count("verified") == 1, errors
    assert_same(source, tmp_path / "out")


def test_a_fault_on_one_rank_is_every_ranks(tmp_path):
    source = save(tmp_path / "source", {"w": distinct(2, 1) * 1e6})
    command = [RESTRIDE, "reshard", source, tmp_path / "out"]
    cases = {
        "holds 1000000": [["--to=fsdp=2", "--dtype=fp16"]] * 2,
        "differ": [["--to=fsdp=2"], ["--to=full"]],
    }
    for cause, flags in cases.items():
        ranks = run_all(*([*by_srun(rank, 2), *command, *flags[rank]] for rank in range(2)))
        assert all(status == 1 and cause in errors for status, _, errors in ranks), ranks
        assert "on rank 1: " in ranks[0][2] and os.listdir(tmp_path) == ["source"]


def test_ranks_with_destinations_of_their_own_work_apart(tmp_path, source):
    ranks = run_all(
        *(
            [*by_srun(r), RESTRIDE, "reshard", source, tmp_path / str(r // 2), "--to=full"]
            for r in range(3)
        )
    )
    assert ["by 2 ranks" in out for _, out, _ in ranks] == [
        True,
        False,
        False,
    ] and "wrote" in ranks[2][1]
    for name in "01":
        assert_same(source, tmp_path / name)


@pytest.mark.parametrize("how", ["by a trainer", "by a flag"])
def test_one_rank_can_run_it_alone(tmp_path, source, how):
    command = [RESTRIDE, "reshard", source, tmp_path / "out", "--to=full"]
    trainer = [
        sys.executable,
        "-c",
        "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)",
    ]
    ((status, out, _),) = run_all(
        [*by_srun(0), *(trainer + command if how == "by a trainer" else [*command, "--alone"])]
    )
    assert status == 0 and "ranks" not in out


@long
@pytest.mark.parametrize("victim", [0, 3])
def test_across_hosts_a_killed_rank_leaves_the_earlier_output(tmp_path, source, hosts, victim):
    def job(port, victim):
        common = [
            f"MASTER_ADDR={ADDRESSES[0]}",
            f"MASTER_PORT={port}",
            "WORLD_SIZE=4",
            "LOCAL_WORLD_SIZE=2",
        ]
        command = counting(source, tmp_path / "out", "--to=fsdp=8", "--force", "--verify")
        return run_all(
            *(
                [*hosts[r // 2], *common, f"RANK={r}", f"VICTIM={'1' * (r == victim)}", *command]
                for r in range(4)
            )
        )

    before = snapshot(save(tmp_path / "out", {"earlier": distinct(2)}))
    ranks = job(29510 + victim, victim)
    assert ranks.pop(victim)[0] == -signal.SIGKILL
    assert all(
        status == 1 and "\nrestride: reshard: rank " in f"\n{errors}" for status, _, errors in ranks
    ), ranks
    assert snapshot(tmp_path / "out") == before

    ranks = job(29520 + victim, None)
    assert [status for status, _, _ in ranks] == [0] * 4 and "by 4 ranks" in ranks[0][1], ranks
    assert os.listdir(tmp_path) == ["out"]
    assert_same(source, tmp_path / "out")


@long
def test_ranks_write_to_s3_together(tmp_path, monkeypatch, source):
    server = SeaweedFS(tmp_path)
    use_s3(monkeypatch, server.endpoint)
    server.start()
    try:
        reports = rs.spawn(
            lambda g: str(rs.reshard(source, "s3://bucket/a", "fsdp=3", verify=True, group=g)), 2
        )
        assert "by 2 ranks" in reports[0] and len(server.names("a")) == 4
        assert_same(source, "s3://bucket/a")
    finally:
        server.kill()
