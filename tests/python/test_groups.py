"""Groups on one host. The ranks import this module, so it leaves PyTorch out."""

import os
import time
from functools import partial

import numpy as np
import pytest

import restride as rs
from rank_programs import check_everything, error_of, held_by, same, share_one_gpu


@pytest.mark.parametrize("size", [1, 2, 3, pytest.param(8, marks=pytest.mark.long)])
def test_every_call_matches_numpy(size):
    assert all(text.startswith("shared memory") for text in rs.spawn(check_everything, size))


def test_the_same_without_single_copy(monkeypatch):
    monkeypatch.setenv("RESTRIDE_SINGLE_COPY", "0")
    assert rs.spawn(check_everything, 2) == ["shared memory"] * 2


def test_shared_tensors_are_reduced_freed_and_outlive_their_group():
    def run(g):
        def shared_bytes():
            files = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
            return sum(
                512 * os.stat(file).st_blocks for file in files if "memfd" in os.path.realpath(file)
            )

        def values(rank, count):
            return np.arange(count, dtype=np.float32) + rank

        g.barrier()
        before = shared_bytes()
        for count in (0, 1, 300_001, 3_000_000, 300_001):  # larger ones move the others' mappings
            x = g.empty(count).numpy()
            x[:] = values(g.rank, count)
            if os.fork() == 0:  # as a data loader's worker does
                del x
                os._exit(0)
            os.wait()
            same(g.all_reduce(x, out=x), sum(values(rank, count) for rank in range(g.size)))
        g.barrier()
        assert shared_bytes() - before < g.size * (x.nbytes + (3 << 20))
        with pytest.raises(MemoryError, match="empty: cannot share 1125899906842624 bytes"):
            g.empty(1 << 50, "uint8")
        g.close()
        with pytest.raises(rs.Error, match="empty: "):
            g.empty(1)
        return x[-1]

    assert rs.spawn(run, 3) == [900_003] * 3


def test_tensors_on_simulated_devices_have_no_race():
    def run(g):
        with rs.simulate(devices=2):
            check_everything(g, "sim:1")
            with rs.Stream("sim:1"):
                x = rs.zeros(1000, device="sim:1").fill_(g.rank + 1)
                work = g.all_gather(x, async_op=True)
            result = work.wait()
            assert result.device == "sim:1"
            same(result, np.repeat(np.float32([1, 2]), 1000))

    rs.spawn(run, 2)


def on_gpu(g, poses_as_hosts):
    if poses_as_hosts:
        share_one_gpu(g.rank)
    return check_everything(g, "cuda:0")


@pytest.mark.cuda
@pytest.mark.parametrize("size", [2, 3])
def test_tensors_on_a_gpu_go_through_nccl(size):
    for transports in rs.spawn(partial(on_gpu, poses_as_hosts=True), size, timeout=60):
        assert ", NCCL 2." in transports


@pytest.mark.cuda
def test_ranks_that_nccl_refuses_use_cuda_ipc():
    for transports in rs.spawn(partial(on_gpu, poses_as_hosts=False), 2, timeout=60):
        assert transports.endswith("CUDA IPC")


def test_reported_bugs_of_two_ranks():
    def run(g):
        same(g.scatter(np.tile(np.arange(6), 2)[::2], 0), np.array([0, 2, 4]))
        matrix = np.zeros((2, 2), int)
        g.broadcast(np.array([[1, 2], [3, 4]])[:, 0], 0, out=matrix[:, 0])
        same(matrix, np.array([[1, 0], [3, 0]]))

        columns = np.broadcast_to(np.arange(130) * (g.rank + 1), (1, 1, 64, 130))
        own = np.arange(65 * g.rank, 65 * g.rank + 65) * 3
        same(g.reduce_scatter(columns, 3), np.broadcast_to(own, (1, 1, 64, 65)))
        halves = g.reduce_scatter(np.arange(8).reshape(1, 2, 2, 2) * (g.rank + 1), 2)
        assert halves.ravel().tolist() == [[0, 3, 12, 15], [6, 9, 18, 21]][g.rank]
        row = np.arange(1, 4).reshape(1, 1, 1, 3) + 3 * g.rank
        same(g.all_gather(row, 3), np.arange(1, 7).reshape(1, 1, 1, 6))

    rs.spawn(run, 2)


def test_reported_bugs_of_more_ranks():
    def run(g):
        x = np.arange(48).reshape(16, 3)
        same(g.all_gather(x[2 * g.rank : 2 * g.rank + 2]), x)
        four = g.split(g.rank // 4)
        assert four.all_gather(np.zeros((1, 0, 2))).shape == (4, 0, 2)
        x = np.arange(15).reshape(5, 3)
        rows = [x[:2], x[2:3], x[3:4], x[4:]][four.rank]
        same(rs.from_local(rows, rs.Mesh(four, (2, 2)), [rs.Shard(0), rs.Shard(0)]).full(), x)

    rs.spawn(run, 8)


def test_four_trainers_send_a_model_to_two_servers():
    def run(g):
        trainers, servers = rs.Mesh(g, (2, 2), ranks=range(4)), rs.Mesh(g, ranks=[4, 5])
        w, b = held_by(0, 10, 6), held_by(1, 7)
        model = {
            "w": rs.distribute(w, trainers, [rs.Shard(0), rs.Shard(1)]),
            "b": rs.from_local(
                b / 2 if g.rank < 4 else None, trainers, [rs.Partial(), rs.Replicate()]
            ),
        }
        assert (model["w"].local() is None) == (servers.own_rank is not None) == (g.rank >= 4)
        wanted = {"w": [rs.StridedShard(1, 3)], "b": [rs.Replicate()]}
        plan = rs.plan_redistribute(model, wanted, mesh=servers)
        for step in (1, 2, 4):
            plan.run()
            if g.rank >= 4:
                same(plan.outputs["w"].local(), w[:, g.rank - 4 :: 2] * step)
                same(plan.outputs["b"].local(), b)
            else:
                model["w"].local()[:] *= 2
        same(model["w"].full(), w * 8)

    rs.spawn(run, 6)


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_a_large_redistribution_needs_little_scratch():
    def run(g):
        import resource

        mesh = rs.Mesh(g)
        rows = rs.from_local(np.full((4096, 8192), g.rank, np.float32), mesh, [rs.Shard(0)])
        out = rs.from_local(np.full((8192, 4096), -1, np.float32), mesh, [rs.Shard(1)])
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        rows.redistribute([rs.Shard(1)], out=out)
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        return grown * 1024, out.local()[[0, 4095, 4096, -1], -1].tolist()

    for grown, corners in rs.spawn(run, 2):
        assert grown < 16 << 20 and corners == [0, 0, 1, 1]


@pytest.mark.long
def test_memory_stays_flat_over_100_000_mixed_calls():
    def run(g):
        mesh, other, sizes = rs.Mesh(g), 1 - g.rank, []
        arrays = [held_by(g.rank, 2 * n) for n in (1, 3, 50, 1000, 20_000)]
        for i in range(10_000):
            x = arrays[i % 5]
            assert g.all_reduce(x)[0] == 3
            g.all_gather(x[::-1])
            g.reduce_scatter(x, op="max", async_op=True).wait()
            g.all_to_all(x, 0, 0, sizes=[1, len(x) - 1])
            g.broadcast(x.copy(), i % 2)
            g.scatter(x, 0)
            sent = g.send(x, other, i, async_op=True)
            assert g.recv(np.empty_like(x), other, i)[0] == other + 1
            sent.wait()
            rs.from_local(x, mesh, [rs.Partial()], x.shape).redistribute([rs.Shard(0)])
            g.split(0).barrier() if i % 100 == 0 else g.barrier()
            if i in (1000, 9999):
                sizes.append((resident_bytes(), len(os.listdir("/proc/self/fd"))))
        return sizes

    for (early, descriptors), (late, later_descriptors) in rs.spawn(run, 2):
        assert late - early < 2 << 20 and later_descriptors == descriptors


def test_ranks_that_disagree_all_say_so_and_nothing_is_written():
    def run(g):
        odd = g.rank == 1
        x, out = np.ones(4, np.float32), np.zeros(4, np.float32)
        d = rs.from_local(x, rs.Mesh(g), [rs.Shard(0)])
        calls = [
            lambda: g.all_reduce(np.ones(6, np.float32)) if odd else g.all_reduce(x, out=out),
            lambda: g.all_reduce(x.reshape(2, 2)) if odd else g.all_reduce(x, out=out),
            lambda: g.all_reduce(x, "max" if odd else "sum", out=out),
            lambda: g.all_reduce(x.astype(np.int32), "avg") if odd else g.all_reduce(x, "avg"),
            lambda: g.broadcast(x, int(odd), out=out),
            lambda: g.scatter(x, int(odd)),
            lambda: g.barrier() if odd else g.all_gather(x),
            lambda: g.reduce_scatter(x, sizes=[4, 0, 0] if odd else None, async_op=True).wait(),
            lambda: g.all_to_all(np.ones((3, 2 + odd)), 0, 0, sizes=[1, 1, 1]),
            lambda: d.redistribute([rs.Partial() if odd else rs.Replicate()]),
            lambda: g.split(0) if odd else g.barrier(),
        ]
        errors = [error_of(call)[:2] for call in calls]
        assert not out.any() and g.all_reduce(x)[0] == 3
        return errors

    first, *others = rs.spawn(run, 3)
    assert {kind for errors in (first, *others) for kind, _ in errors} == {rs.MismatchError}
    assert first[0][1] == (
        "all_reduce: the ranks disagree: ranks 0, 2 have all_reduce (sum) of float32 (4,); "
        "rank 1 has all_reduce (sum) of float32 (6,)"
    )
    said = ["(2, 2)", "(max)", "int32", "root 1", "root 1", "has barrier", "[4, 0, 0]"]
    said += ["rank 0 sends (1, 2) to rank 1, which expects (1, 3)", "Partial", "has split"]
    for errors in (first, *others):
        assert [
            part for part, (_, text) in zip(said, errors[1:], strict=True) if part not in text
        ] == []


def test_one_ranks_bad_argument_does_not_leave_the_others_waiting():
    def run(g):
        x = np.ones(4)
        d = rs.from_local(x, rs.Mesh(g), [rs.Shard(0)])
        errors = [
            error_of(lambda: g.all_reduce(x, out=np.zeros(4 + g.rank)))[:2],
            error_of(lambda: d.redistribute([rs.Shard(g.rank)]))[:2],
        ]
        sent = g.send(np.ones(3), 1 - g.rank, async_op=True)
        errors.append(error_of(lambda: g.recv(x, 1 - g.rank))[:2])
        sent.wait()
        return errors, g.all_reduce(x)[0]

    (fine, total), (bad, _) = rs.spawn(run, 2)
    assert [kind for kind, _ in bad] == [ValueError, IndexError, rs.MismatchError]
    assert [kind for kind, _ in fine] == [rs.MismatchError] * 3
    assert f"rank 1 refused the call: {bad[0][1]}" in fine[0][1]
    assert "rank 1 sent float64 (3,) with tag 0; rank 0 expects float64 (4,)" in fine[2][1]
    assert total == 2


X = np.arange(4.0)
FROZEN = np.broadcast_to(np.arange(4.0), 4)


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda g: g.all_reduce(X.astype(complex), "max"), ValueError, "all_reduce: .* complex"),
        (lambda g: g.all_reduce(X, "band"), ValueError, "bitwise"),
        (lambda g: g.all_reduce(X, out=X.astype("f4")), ValueError, "need one dtype"),
        (lambda g: g.all_reduce(X, out=FROZEN), ValueError, "read-only"),
        (lambda g: g.all_reduce([1.0]), TypeError, "all_reduce: a tensor has type list"),
        (lambda g: g.all_reduce(None), TypeError, "all_reduce"),
        (lambda g: g.reduce(X, 1), IndexError, r"reduce: root 1 is outside \[0, 1\)"),
        (lambda g: g.broadcast(X, -1), IndexError, "root -1"),
        (lambda g: g.all_gather(X, 1), IndexError, "all_gather: dimension 1"),
        (lambda g: g.all_gather(np.array(1.0)), IndexError, "all_gather: dimension 0"),
        (lambda g: g.all_gather(X, sizes=[3]), ValueError, "extent of 3"),
        (lambda g: g.reduce_scatter(X, sizes=[2, 2]), ValueError, "2 sizes for 1 ranks"),
        (lambda g: g.scatter(X, 0, sizes=[-4]), ValueError, "size -4"),
        (lambda g: g.scatter(None, 0), ValueError, "the root has no tensor"),
        (lambda g: g.scatter(None, 5), IndexError, "root 5"),
        (lambda g: g.all_to_all(X, 0, 0, sizes=[5]), ValueError, "add up to 5"),
        (lambda g: g.send(X, 1), IndexError, "send: dst 1"),
        (lambda g: g.recv(FROZEN, 0), ValueError, "recv: the destination is read-only"),
        (lambda g: g.recv(X.copy(), 0), rs.TimeoutError, "rank 0 sent nothing with tag 0"),
        (lambda g: g.barrier(async_op=True).wait(-1), ValueError, "must be positive"),
        (lambda g: rs.Mesh(g, ranks=[0, 0]), ValueError, "rank 0 comes twice"),
        (lambda g: rs.Mesh(g, ranks=[1]), IndexError, "rank 1"),
        (lambda g: rs.Mesh(g, (2,)), ValueError, "does not suit 1 ranks"),
        (lambda g: rs.from_local(None, rs.Mesh(g), [rs.Shard(0)]), ValueError, "gave 0 tensors"),
        (lambda g: rs.all_reduce([X], mesh=rs.Mesh(g)), ValueError, "the group's own"),
        (
            lambda g: rs.distribute(X, rs.Mesh(g), [rs.Shard(0)]).redistribute(
                [rs.Shard(0)], rs.Mesh(["cpu"])
            ),
            ValueError,
            "over one group",
        ),
        (lambda g: rs.init(timeout=float("nan")), ValueError, "must be positive"),
        (lambda g: rs.spawn(print, 0), ValueError, "spawn: 0 ranks"),
        (lambda g: rs.spawn(3, 2), TypeError, "must be callable"),
    ],
)
def test_bad_arguments_are_refused_and_the_group_still_works(call, kind, text):
    g = rs.init(timeout=0.1)
    with pytest.raises(kind, match=text):
        call(g)
    same(g.all_reduce(X), np.arange(4.0))


def test_a_call_in_the_background_keeps_its_tensors_alive():
    def run(g):
        if g.rank == 1:
            g.recv(np.empty(()), 0)
        work = g.all_reduce(np.full(1 << 20, g.rank + 1.0), async_op=True)
        if g.rank == 0:
            np.full(1 << 20, -1.0)
            assert error_of(lambda: work.wait(0.01))[0] is rs.TimeoutError
            assert not work.is_completed()
            g.send(np.array(0.0), 1)
        assert work.wait() is work.wait()
        return set(work.wait())

    assert rs.spawn(run, 2) == [{3}, {3}]


def test_spawn_raises_the_first_cause_and_ends_every_rank():
    def run(g):
        if g.rank == 2:
            raise KeyError("the cause")
        g.barrier() if g.rank == 0 else time.sleep(600)

    with pytest.raises(KeyError, match="the cause") as raised:
        rs.spawn(run, 3)
    assert "in rank 2" in str(raised.value.__cause__)
    with pytest.raises(rs.PeerLostError, match="rank 1 exited with status 86"):
        rs.spawn(lambda g: os._exit(86) if g.rank else g.barrier(), 2)
    (tensor,) = rs.spawn(lambda g: rs.zeros(2, "bfloat16"), 1)
    assert (type(tensor), tensor.dtype) == (rs.Tensor, "bfloat16")
