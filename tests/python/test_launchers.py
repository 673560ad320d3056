"""rs.init under each launcher, on one host and across network namespaces."""

import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import restride as rs
from helpers import ADDRESSES

PROGRAM = [sys.executable, str(Path(__file__).with_name("rank_programs.py"))]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
OPEN_MPI = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


def run_together(*commands):
    """The lines that they print."""
    processes = [
        subprocess.Popen(c, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for c in commands
    ]
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for out, errors in outputs:
        print(out, errors)
    assert [p.returncode for p in processes] == [0] * len(processes)
    return sorted(
        line for out, _ in outputs for line in out.splitlines() if line.startswith("rank")
    )


def assert_ran(lines, size, between_hosts=""):
    found = [line.replace(", single copy", "") for line in lines]
    assert found == [f"rank {r} of {size}: shared memory{between_hosts}" for r in range(size)]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(
            [*TORCHRUN, "--standalone", "--nproc-per-node=2"], id="torchrun", marks=pytest.mark.long
        ),
        pytest.param([*OPEN_MPI, "-n", "2"], id="openmpi", marks=needs("mpirun.openmpi")),
        pytest.param(["mpirun.mpich", "-n", "2"], id="mpich", marks=needs("mpirun.mpich")),
    ],
)
def test_one_host(launcher):
    assert_ran(run_together([*launcher, *PROGRAM]), 2)


def test_two_steps_with_the_variables_that_srun_sets():
    def task(step, rank):
        names = (
            f"JOB_ID={os.getpid()} STEP_ID={step} PROCID={rank} STEP_NUM_TASKS=2 STEP_NUM_NODES=1"
        )
        return ["env", *(f"SLURM_{name}" for name in names.split()), *PROGRAM]

    lines = run_together(*(task(step, rank) for step in (0, 1) for rank in (0, 1)))
    assert_ran(lines[::2], 2)
    assert_ran(lines[1::2], 2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(
    ("survivor", "through_store"),
    [(0, False), (1, False), *(pytest.param(n, True, marks=pytest.mark.long) for n in (0, 1))],
)
def test_a_process_that_has_been_in_a_group_meets_a_fresh_one(through_store, survivor):
    ports = [free_port()] * 2 + [free_port()]
    code = """if True:
        import os, subprocess, sys, numpy as np, restride as rs
        def meet():
            os.write(1, f"rank {rs.init(timeout=60).all_reduce(np.ones(1))}\\n".encode())
        if len(sys.argv) == 1:
            meet()
        for port in sys.argv[1:]:
            os.environ["MASTER_PORT"] = port
            other = os.environ | {"RANK": str(1 - int(os.environ["RANK"]))}
            with subprocess.Popen(sys.orig_argv[:3], env=other):
                meet()
    """
    job = [f"RANK={survivor}", "WORLD_SIZE=2"]
    job.append("MASTER_ADDR=127.0.0.1" if through_store else "LOCAL_WORLD_SIZE=2")
    command = ["env", *job, sys.executable, "-c", code, *map(str, ports)]
    assert run_together(command) == ["rank [2.]"] * 6


@pytest.mark.long
def test_agents_whose_restart_counts_differ_meet_again(tmp_path):
    code = f"""if True:
        import os, pathlib, time, numpy as np, restride as rs
        g, mark = rs.init(timeout=120), pathlib.Path({str(tmp_path / "failed")!r})
        is_again = mark.exists()
        g.barrier()
        if not is_again:
            if g.rank == 1:
                mark.touch()
                os._exit(1)
            time.sleep(200)
        print("rank", g.all_reduce(np.ones(1)), os.environ["TORCHELASTIC_RESTART_COUNT"])
    """
    options = ["--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    command = [*TORCHRUN, *options, f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    lines = run_together(*[[*command, sys.executable, "-c", code]] * 2)
    assert lines == ["rank [2.] 0", "rank [2.] 1"]


def test_ranks_meet_in_a_store_that_earlier_processes_have_used():
    import torch.distributed as dist

    from restride import _gloo

    store = dist.HashStore()
    for rank in (0, 1, 1):
        with pytest.raises(rs.TimeoutError, match=f"rank {1 - rank} did not join"):
            _gloo.connect(store, rank, 2, 0.05)
    with ThreadPoolExecutor(2) as pool:
        groups = list(pool.map(lambda rank: _gloo.connect(store, rank, 2, 60), (0, 1)))
    assert [g.rank for g in groups] == [0, 1]


@needs("mpirun.mpich")
def test_srun_takes_the_mpi_that_the_program_has_started_at_its_thread_level():
    code = """if True:
        import ctypes, os
        mpi = ctypes.CDLL("libmpich.so.12")
        mpi.MPI_Init_thread(None, None, 2, ctypes.byref(ctypes.c_int()))
        rank = os.environ.pop("PMI_RANK")
        os.environ.update(SLURM_PROCID=rank, SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NUM_NODES="2")
        os.environ.update(SLURM_JOB_ID="1", SLURM_STEP_ID="0")
        import numpy as np, restride as rs
        total = rs.init(timeout=60).all_reduce(np.ones(1), async_op=True).wait()
        has_open_mpi = "libmpi.so.40" in open("/proc/self/maps").read()
        os.write(1, f"rank {total} {has_open_mpi}\\n".encode())
        mpi.MPI_Finalize()
    """
    lines = run_together(["mpirun.mpich", "-n", "2", sys.executable, "-c", code])
    assert lines == ["rank [2.] False"] * 2


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (
            "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_PORT={pid}",
            "rank 1 did not join within 0.2 s",
        ),
        ("RANK=2 WORLD_SIZE=2", "RANK is '2' and WORLD_SIZE is '2'"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_PORT is not"),
        ("PMI_RANK=0 PMI_SIZE=2 RESTRIDE_MPI=/nowhere.so", "init: MPI is missing"),
    ],
)
def test_a_launch_that_cannot_work_says_why(variables, message):
    code = "import restride; restride.init(timeout=0.2)"
    command = ["env", *variables.format(pid=os.getpid()).split(), sys.executable, "-c", code]
    assert message in subprocess.run(command, capture_output=True, text=True, timeout=60).stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_gets_nothing_from_a_group_that_is_forming():
    job = ["env", "WORLD_SIZE=2", "LOCAL_WORLD_SIZE=2", f"MASTER_PORT={os.getpid()}"]
    code = "import restride; print('rank', restride.init(timeout=60).rank)"
    with subprocess.Popen(
        [*job, "RANK=0", sys.executable, "-c", code], stdout=subprocess.PIPE
    ) as first:
        names = []
        while not names and first.poll() is None:
            time.sleep(0.05)
            owned = [os.path.realpath(path) for path in Path(f"/proc/{first.pid}/fd").iterdir()]
            rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
            names = [
                row[7] for row in rows if len(row) > 7 and any(f"[{row[6]}]" in fd for fd in owned)
            ]
        stranger = f"""if True:
            import os, socket
            os.setuid(65534)
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            connection.connect("\\0{names[0][1:]}")
            print("rank of a stranger:", socket.recv_fds(connection, 4, 1)[:2])
        """
        assert run_together([sys.executable, "-c", stranger]) == ["rank of a stranger: (b'', [])"]
        assert run_together([*job, "RANK=1", sys.executable, "-c", code]) == ["rank 1"]
        assert first.stdout.read() == b"rank 0\n"


def test_gloo_between_two_hosts(hosts):
    options = ["--nnodes=2", "--nproc-per-node=2", f"--master-addr={ADDRESSES[0]}"]
    commands = [
        [*host, *TORCHRUN, *options, f"--node-rank={n}", *PROGRAM] for n, host in enumerate(hosts)
    ]
    assert_ran(run_together(*commands), 4, ", Gloo")


def test_a_death_on_another_host_is_an_error(hosts):
    code = """if True:
        import os, restride as rs, restride.torch, torch, torch.distributed as dist
        dist.init_process_group("restride")
        dist.all_reduce(x := torch.ones(1))
        if dist.get_rank() == 1:
            os._exit(0)
        try:
            dist.all_reduce(x)
        except rs.PeerLostError as error:
            print("rank 0 has", x.item(), error)
    """
    job = [f"MASTER_ADDR={ADDRESSES[0]}", "MASTER_PORT=29501", "WORLD_SIZE=2"]
    (line,) = run_together(
        *([*host, *job, f"RANK={n}", sys.executable, "-c", code] for n, host in enumerate(hosts))
    )
    assert line.startswith("rank 0 has 2.0 all_reduce: rank 1 is lost (Gloo: ")


@pytest.mark.long
def test_a_group_that_a_background_call_lets_go_of_last_does_not_abort_the_exit(hosts):
    code = """if True:
        import numpy as np, restride as rs
        print("rank", rs.init().all_reduce(np.ones(1), async_op=True).wait())
    """
    for port in range(29530, 29536):
        job = [f"MASTER_ADDR={ADDRESSES[0]}", f"MASTER_PORT={port}", "WORLD_SIZE=2"]
        ranks = (
            [*host, *job, f"RANK={n}", sys.executable, "-c", code] for n, host in enumerate(hosts)
        )
        assert run_together(*ranks) == ["rank [2.]"] * 2


def test_gloo_takes_no_thread_for_each_message(hosts):
    code = """if True:
        import threading, numpy as np, restride as rs
        started = []
        def count(thread, start=threading.Thread.start):
            started.append(start(thread))
        threading.Thread.start = count
        g = rs.init()
        for _ in range(200):
            g.all_reduce(np.ones(4))
        print("rank", len(started) < 20)
    """
    job = [f"MASTER_ADDR={ADDRESSES[0]}", "MASTER_PORT=29503", "WORLD_SIZE=2"]
    commands = (
        [*host, *job, f"RANK={n}", sys.executable, "-c", code] for n, host in enumerate(hosts)
    )
    assert run_together(*commands) == ["rank True"] * 2


def test_exit_waits_for_the_threads_that_are_inside_pytorch(hosts):
    # The threads linger, so that the main one gets to the exit first.
    code = """if True:
        import atexit, os, threading, time
        atexit.register(lambda: print("rank", os.environ["RANK"], threading.active_count()))
        def run_late(thread, run=threading.Thread.run):
            run(thread)
            time.sleep(0.5)
        threading.Thread.run = run_late

        import restride.torch, torch, torch.distributed as dist
        dist.init_process_group("restride")
        dist.all_reduce(torch.ones(1000), async_op=True).get_future().then(id).wait()
    """
    job = [f"MASTER_ADDR={ADDRESSES[0]}", "MASTER_PORT=29502", "WORLD_SIZE=2"]
    commands = (
        [*host, *job, f"RANK={n}", sys.executable, "-c", code] for n, host in enumerate(hosts)
    )
    assert run_together(*commands) == ["rank 0 1", "rank 1 1"]


@needs("mpirun.openmpi")
def test_mpi_between_two_hosts(hosts, tmp_path):
    shell = tmp_path / "remote-shell"
    shell.write_text(f'#!/bin/sh\nshift\nTMPDIR={tmp_path} exec {" ".join(hosts[1])} sh -c "$*"\n')
    shell.chmod(0o755)
    options = [
        "--mca",
        "plm_rsh_agent",
        str(shell),
        "--mca",
        "btl",
        "self,tcp",
        "--mca",
        "pml",
        "ob1",
    ]
    options += ["--host", ",".join(f"{address}:2" for address in ADDRESSES), "-n", "4"]
    assert_ran(run_together([*hosts[0], *OPEN_MPI, *options, *PROGRAM]), 4, ", Open MPI")
