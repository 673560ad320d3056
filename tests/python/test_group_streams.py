"""Collectives and messages in stream order, on simulated devices and on a GPU."""

import contextlib
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import restride as rs
from rank_programs import error_of, held_by, same, share_one_gpu

KINDS = ["sim", pytest.param("cuda", marks=pytest.mark.cuda)]


def on_ranks(kind, program, size=2, timeout=60):
    """Runs `program(g, device)` on a group that has made its first call on that device."""

    def run(g):
        share_one_gpu(g.rank)
        with rs.simulate() if kind == "sim" else contextlib.nullcontext():
            g.all_reduce(rs.zeros(1, device=f"{kind}:0")).numpy()
            return program(g, f"{kind}:0")

    return rs.spawn(run, size, timeout)


@pytest.mark.parametrize("kind", KINDS)
def test_calls_return_before_the_peer_has_made_its_own(kind):
    def program(g, device):
        other, host = 1 - g.rank, g.split(0)
        x, into = rs.asarray(held_by(g.rank, 4, 6), device), rs.empty((6, 4), device=device).T
        d = rs.from_local(x, rs.Mesh(g), [rs.Shard(0)], shape=(8, 6))

        def calls():
            sent = g.send(x, other, async_op=True)
            got = g.recv(into, other, async_op=True)
            results = [
                g.all_reduce(x),
                g.all_reduce(x, "max", async_op=True).wait(),
                g.all_to_all(x, 1, 0),
                d.redistribute([rs.Shard(1)]).local(),
            ]
            return [*results, sent.wait() or got.wait()]

        calls()  # connects, and loads the kernels
        rs.synchronize(device)
        if g.rank == 1:
            host.barrier()
        results = calls()
        if g.rank == 0:
            host.barrier()
        xs = [held_by(rank, 4, 6) for rank in (0, 1)]
        columns = np.concatenate(xs)[:, 3 * g.rank :][:, :3]
        for result, expected in zip(
            results, [sum(xs), xs[1], columns, columns, xs[other]], strict=True
        ):
            same(result, expected)

    on_ranks(kind, program)


@pytest.mark.parametrize("kind", KINDS)
def test_neither_a_call_nor_its_wait_runs_the_stream(kind):
    def program(g, device):
        x, gate = rs.asarray(held_by(g.rank, 5), device), threading.Event()
        g.all_reduce(x).numpy()
        rs.current_stream(device).launch(lambda: gate.wait(60))
        work = g.all_reduce(g.all_reduce(x), async_op=True)
        assert work.is_enqueued()
        result = work.wait()
        assert not work.is_completed()
        with pytest.raises(rs.TimeoutError, match="still under way"):
            work.wait(timeout=0.05)
        gate.set()
        g.barrier()
        assert work.is_completed()
        same(result, 2 * (held_by(0, 5) + held_by(1, 5)))

    on_ranks(kind, program)


@pytest.mark.parametrize("kind", KINDS)
def test_messages_keep_their_tags_and_may_change_between_host_and_device(kind):
    def program(g, device):
        after, before = (g.rank + 1) % g.size, (g.rank - 1) % g.size
        for here, there in [(device, device)] * 2 + [("cpu", device), (device, "cpu")]:
            for tag in (0, 5):
                g.send(rs.asarray(held_by(g.rank + tag, 3, 5), here), after, tag)
            for tag, source in ((5, before), (0, None)):
                same(
                    g.recv(rs.empty((3, 5), device=there), source, tag), held_by(before + tag, 3, 5)
                )
        g.send(rs.asarray(held_by(g.rank, 2), device), after, 6)
        same(g.recv(np.empty(2, np.float32), before, 6), held_by(before, 2))

    on_ranks(kind, program, 3)


def test_more_tags_than_channels_go_through_the_host():
    def program(g, device):
        works = [
            g.send(rs.asarray(held_by(tag, 3), device), 1 - g.rank, tag, async_op=True)
            for tag in range(12)
        ]
        for tag in reversed(range(12)):
            same(g.recv(rs.empty(3, device=device), 1 - g.rank, tag), held_by(tag, 3))
        return [work.is_enqueued() for work in works]

    assert on_ranks("sim", program) == [[True] * 8 + [False] * 4] * 2


BUGS = {
    "read before wait": lambda g, x: (g.all_reduce(x, out=x, async_op=True), x.clone()),
    "write before wait": lambda g, x: (g.all_gather(x, async_op=True), x.fill_(0)),
    "write under a send": lambda g, x: (
        g.send(x, 1 - g.rank, async_op=True),
        x.fill_(0),
        g.recv(x.clone(), 1 - g.rank),
    ),
    "another stream": lambda g, x: (g.all_reduce(x, out=x), on_a_side_stream(x.clone)),
    "wait on another stream": lambda g, x: (
        on_a_side_stream(g.all_reduce(x, out=x, async_op=True).wait),
        x.clone(),
    ),
}


def on_a_side_stream(call):
    with rs.Stream("sim:0"):
        return call()


def test_the_checker_finds_missing_waits_between_processes():
    def find(g, bug):
        with rs.simulate():
            BUGS[bug](g, rs.zeros(8, device="sim:0").fill_(1))

    for errors in rs.spawn(lambda g: [error_of(lambda b=b: find(g, b)) for b in BUGS], 2):
        assert [kind for kind, _, _ in errors] == [rs.RaceError] * len(BUGS), errors
        assert "all_reduce" in errors[0][1] and "a group's own" in errors[0][1]


def test_tensors_may_be_dropped_under_asynchronous_work():
    def program(g, device):
        with rs.Stream(device):
            work = g.all_reduce(rs.zeros(64, device=device).fill_(g.rank + 1), async_op=True)
            side = rs.current_stream(device)
        g.all_reduce(rs.zeros(64, device=device), async_op=True)
        result = work.wait()
        with side:
            reused = [rs.zeros(64, device=device) for _ in range(3)]
        reused += [rs.zeros(64, device=device) for _ in range(3)]
        same(result, np.full(64, 3, np.float32))

    on_ranks("sim", program)


DISAGREEMENTS = {
    "op": (lambda g, x: g.all_reduce(x, "product" if g.rank else "sum"), "(product)"),
    "shape": (lambda g, x: g.all_reduce(x[: 4 + 2 * g.rank]), "(6,)"),
    "call": (lambda g, x: g.all_gather(x) if g.rank else g.all_reduce(x), "all_gather"),
    "place": (lambda g, x: g.all_reduce(x.to("cpu") if g.rank else x), "in host memory"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_disagreement_comes_at_the_next_synchronization_and_ends_the_group(kind):
    def program(g, device):
        x, errors = rs.zeros(8, device=device), {}
        for name, (call, _) in DISAGREEMENTS.items():
            part = g.split(0)
            part.all_reduce(x)
            errors[name] = [
                error_of(lambda call=call, part=part: call(part, x).numpy()),
                error_of(part.barrier),
            ]
        same(g.all_reduce(x.fill_(1)), np.full(8, 2, np.float32))
        return errors

    for errors in on_ranks(kind, program):
        for name, (_, text) in DISAGREEMENTS.items():
            for error, message, _ in errors[name]:
                assert error is rs.MismatchError and text in message, (name, message)


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_that_all_refuse_leaves_the_group_and_one_that_one_refuses_ends_it(kind):
    def program(g, device):
        x = rs.zeros(8, device=device)
        assert error_of(lambda: g.all_gather(x, dim=3))[0] is IndexError
        assert error_of(g.all_gather(x, dim=3, async_op=True).wait)[0] is IndexError
        g.all_reduce(x).numpy()
        first = error_of(lambda: g.all_reduce(x, out=x[: 8 - g.rank]).numpy())
        return first, error_of(g.barrier)

    (first, later), (own, theirs) = on_ranks(kind, program)
    assert own[0] is ValueError
    for kind, text, _ in (first, later, theirs):
        assert kind is rs.MismatchError and "rank 1 refused" in text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_first", [True, False])
def test_a_message_of_another_shape_is_a_mismatch(kind, is_first):
    def program(g, device):
        x, host = rs.zeros(8, device=device), g.split(0)
        if not is_first:
            g.recv(x, 0).numpy() if g.rank else g.send(x, 1)
        call = (lambda: g.recv(x[:5], 0).numpy()) if g.rank else lambda: g.send(x, 1)
        error = error_of(call)
        host.barrier()
        error_of(g.close)
        return error

    kind, text, _ = on_ranks(kind, program)[1]
    assert kind is rs.MismatchError and "sent float32 (8,)" in text, text


@pytest.mark.parametrize("kind", KINDS)
def test_a_stalled_peer_is_a_timeout_at_the_next_synchronization(kind, tmp_path):
    def program(g, device):
        rs._internal.C10d(g).timeout = 0.5
        if g.rank == 1:
            while not (tmp_path / "done").exists():
                time.sleep(0.02)
            return None
        g.all_reduce(rs.zeros(4, device=device))
        error = error_of(lambda: rs.synchronize(device))
        (tmp_path / "done").touch()
        return error

    kind, text, _ = on_ranks(kind, program)[0]
    assert kind is rs.TimeoutError and "all_reduce: rank 1 did not arrive" in text, text


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_that_nothing_has_raised_fails_the_process_at_exit(kind):
    code = f"""if True:
        import restride as rs
        from rank_programs import share_one_gpu
        g = rs.init()
        share_one_gpu(g.rank)
        if "{kind}" == "sim":
            (simulation := rs.simulate()).__enter__()
        x = rs.zeros(4, device="{kind}:0")
        g.all_reduce(x)
        g.all_reduce(x, "product" if g.rank else "sum")
    """
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": str(os.getpid())}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            env=os.environ | job | {"RANK": str(rank)},
            cwd=os.path.dirname(__file__),
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    for rank in ranks:
        assert "the ranks disagree" in rank.communicate(timeout=120)[1] and rank.returncode == 1


@pytest.mark.cuda
@pytest.mark.parametrize("size", [2, 3])
def test_a_graph_captures_collectives_and_a_bound_redistribution(size):
    def program(g, device):
        import torch

        x = torch.zeros(6, 6 * g.size, device=device)
        half = torch.zeros(1 << 16, device=device, dtype=torch.bfloat16)
        rows = {"x": rs.from_local(x, rs.Mesh(g), [rs.Shard(0)])}
        plan = rs.plan_redistribute(rows, {"x": [rs.Shard(1)]})

        def calls():
            plan.run()
            return g.all_reduce(x), g.all_gather(x.T, async_op=True).wait(), g.all_reduce(half)

        with torch.cuda.stream(side := torch.cuda.Stream()):
            calls()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            total, joined, halves = calls()
        for step in range(3):
            xs = [held_by(rank + step, *x.shape) for rank in range(g.size)]
            x.copy_(torch.from_numpy(xs[g.rank]))
            half.fill_(step + g.rank)
            graph.replay()
            same(total, sum(xs))
            same(joined, np.concatenate([x.T for x in xs]))
            same(plan.outputs["x"].local(), np.concatenate(xs)[:, 6 * g.rank :][:, :6])
            assert (halves == sum(step + rank for rank in range(g.size))).all()

    on_ranks("cuda", program, size)
