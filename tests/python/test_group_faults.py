"""Ranks that are killed, stall or are interrupted. They import this, so it leaves PyTorch out."""

import contextlib
import os
import pickle
import random
import signal
import stat
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import restride as rs
from rank_programs import error_of, share_one_gpu


def in_ranks(folder, program, size):
    """The results of those that survive."""

    def run(g):
        (folder / f"{g.rank}.result").write_bytes(pickle.dumps(program(g)))

    with pytest.raises(rs.PeerLostError, match=r"spawn: rank \d+ (was killed|exited)"):
        rs.spawn(run, size)
    return {int(path.stem): pickle.loads(path.read_bytes()) for path in folder.glob("*.result")}


def die(folder):
    (folder / "death").write_text(repr(time.monotonic()))
    os.kill(os.getpid(), signal.SIGKILL)


def assert_all_lost(folder, errors, size, victim):
    death = float((folder / "death").read_text())
    assert set(errors) == set(range(size)) - {victim}
    for kind, text, when in errors.values():
        assert kind is rs.PeerLostError, text
        assert when - death < 2, text
    assert any(f"rank {victim} " in text for _, text, _ in errors.values())


def keep_busy(g, seed, device="cpu"):
    small, large = (rs.zeros(count * g.size, device=device) for count in (1, 1 << 18))
    after, before = (g.rank + 1) % g.size, (g.rank - 1) % g.size
    d = rs.from_local(large, rs.Mesh(g), [rs.Partial()])
    calls = [
        g.barrier,
        lambda: g.all_reduce(small),
        lambda: g.all_reduce(large),
        lambda: g.all_to_all(large, 0, 0),
        lambda: g.all_gather(large, async_op=True).wait(),
        lambda: (g.send(large, after), g.recv(large, before)),
        lambda: d.redistribute([rs.Shard(0)]),
        lambda: g.split(0).barrier(),
    ]
    order = random.Random(seed)
    while True:
        order.choice(calls)()


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed >= 6)) for seed in range(12)]
)
def test_a_kill_at_a_random_point_is_an_error_on_every_other_rank(tmp_path, seed):
    size, victim = 3 + seed % 2, seed % 3

    def program(g):
        g.barrier()
        if g.rank == victim:
            threading.Timer(random.Random(seed).uniform(0.002, 0.1), die, [tmp_path]).start()
        error = error_of(lambda: keep_busy(g, seed))
        assert error_of(g.barrier)[0] is rs.PeerLostError
        return error

    assert_all_lost(tmp_path, in_ranks(tmp_path, program, size), size, victim)


def test_shared_memory_has_no_name_that_could_outlive_a_kill():
    def program(g):
        g.split(0).all_reduce(rs.zeros(1 << 18))
        rows = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
        return {row[-1] for row in rows if row[1] == "rw-s"}

    assert rs.spawn(program, 3) == [{"/memfd:restride (deleted)"}] * 3


@pytest.mark.parametrize("kind", ["sim", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_kill_during_work_on_a_device_is_an_error_too(tmp_path, kind):
    def program(g):
        share_one_gpu(g.rank)
        with rs.simulate() if kind == "sim" else contextlib.nullcontext():
            return reduce_until_killed(g, rs.zeros(1 << 22, device=f"{kind}:0"))

    def reduce_until_killed(g, x):
        g.all_reduce(x, out=x).numpy()
        g.barrier()  # or a slow rank 0 would hear of the death in the line above
        if g.rank == 1:
            threading.Timer(0.02, die, [tmp_path]).start()
        return error_of(lambda: [g.all_reduce(x, out=x) for _ in range(10_000)])

    assert_all_lost(tmp_path, in_ranks(tmp_path, program, 2), 2, victim=1)


def test_a_child_of_the_dead_rank_does_not_hide_its_death(tmp_path):
    def program(g):
        part = g.split(0)
        if g.rank == 0:
            reader, writer = os.pipe()
            if os.fork() == 0:
                os.write(writer, error_of(part.barrier)[1].encode())
                time.sleep(4)
                os._exit(0)
            (tmp_path / "child").write_bytes(os.read(reader, 200))
        g.barrier()
        if g.rank == 0:
            die(tmp_path)
        return error_of(lambda: part.all_reduce(np.ones(1)))

    assert_all_lost(tmp_path, in_ranks(tmp_path, program, 2), 2, victim=0)
    assert "belongs to the parent of this fork" in (tmp_path / "child").read_text()


def test_what_a_rank_sent_before_it_ended_still_arrives(tmp_path):
    def program(g):
        if g.rank == 0:
            g.send(np.arange(3), 1)
            os._exit(0)
        time.sleep(0.3)
        assert g.recv(np.zeros(3, int), 0).tolist() == [0, 1, 2]
        return error_of(lambda: g.recv(np.zeros(3, int)))[:2]

    assert in_ranks(tmp_path, program, 2) == {
        1: (rs.PeerLostError, "recv: rank 0 is lost: its process has ended")
    }


def test_a_stalled_rank_is_named(tmp_path):
    def program(g):
        pids = g.all_gather(np.array([os.getpid()]))
        part = g.split(g.rank % 2)
        rs._internal.C10d(g).timeout = 0.5  # a short one for the start would fail on a busy machine
        if g.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        errors = [error_of(call)[:2] for call in (g.barrier, partial(g.all_reduce, pids))]
        part.barrier()
        if g.rank == 0:
            os.kill(pids[1], signal.SIGCONT)
        return errors

    errors = rs.spawn(program, 3)
    for kind, text in errors[0] + errors[2]:
        assert kind is rs.TimeoutError and "rank 1 did not arrive" in text
    assert (
        errors[1][1][0] is rs.PeerLostError and "gave up waiting for this rank" in errors[1][1][1]
    )


def test_ctrl_c_interrupts_every_kind_of_wait():
    def interrupted(call):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        return error_of(call)[0]

    def program(g):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        part, x = g.split(0), np.zeros(1)
        if g.rank == 1:
            g.recv(x, 0)
            g.barrier()
            g.recv(x, 0)
            return error_of(part.barrier)[:2]
        work = g.barrier(async_op=True)
        kinds = [
            interrupted(call) for call in (work.wait, g.barrier, lambda: g.recv(x, 1), part.barrier)
        ]
        g.send(x, 1)
        work.wait()
        g.send(x, 1)
        return kinds, error_of(part.barrier)[:2]

    (kinds, afterwards), _ = rs.spawn(program, 2)
    assert kinds == [KeyboardInterrupt] * 4
    assert afterwards == (rs.Error, "barrier: the group is unusable: barrier was cut short")


def test_shared_memory_has_no_name_and_is_this_users_alone():
    def program(g):
        g.all_reduce(np.ones(1 << 24, np.float32))
        files = [
            path for path in Path("/proc/self/fd").iterdir() if "restride" in os.path.realpath(path)
        ]
        return [
            (os.readlink(path), stat.S_IMODE(path.stat().st_mode), path.stat().st_blocks * 512)
            for path in files
        ]

    for ((name, mode, used_bytes),) in rs.spawn(program, 2):
        assert (name, mode) == ("/memfd:restride (deleted)", 0o600)
        assert used_bytes < 8 << 20
