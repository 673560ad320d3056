"""PyTorch programs that must work on the restride backend. Under torchrun, each rank runs them all.

usage: torch_programs.py FOLDER [DEVICE [BACKEND]]
Rank 0 writes each one's traceback, or null, to results.json.
"""

import contextlib
import itertools
import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import restride as rs
import restride.torch as rst
from rank_programs import held_by, share_one_gpu

SIZE = 4
RANKS = range(SIZE)


def of(rank, *shape, dtype="float32"):
    return torch.from_numpy(held_by(rank, *shape, dtype=dtype)).to(device)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_collectives_on_strided_tensors():
    total = sum(of(r, 4, 6) for r in RANKS)
    for async_op in (False, True):

        def run(function, *args, async_op=async_op, **kwargs):
            work = function(*args, **kwargs, async_op=async_op)
            assert work is None or (work.wait() and (device != "cpu" or work.is_completed()))

        run(dist.all_reduce, (x := of(rank, 4, 6)).T)
        same(x, total)
        run(dist.all_reduce, x := of(rank, 4, 6).requires_grad_(), dist.ReduceOp.AVG)
        same(x.detach(), total / SIZE)
        run(dist.all_reduce, x := of(rank, 4, 6), dist._make_nccl_premul_sum(0.5))
        same(x, total / 2)
        run(dist.reduce, x := of(rank, 3, dtype="complex64"), 1)
        same(x, sum(of(r, 3, dtype="complex64") for r in (RANKS if rank == 1 else [rank])))
        x = of(0, 2, 2) * (rank == 0)
        run(dist.broadcast, x[:, 0], 0)
        same(x[:, 0], of(0, 2, 2)[:, 0])
        assert rank == 0 or not x[:, 1].any()
        run(dist.scatter, x := of(0, 3), [of(0, 6)[::2]] * SIZE if rank == 0 else None)
        same(x, of(0, 6)[::2])
        run(dist.gather, of(rank, 6)[::2], list((x := of(0, 3, SIZE)).T) if rank == 2 else None, 2)
        assert rank != 2 or torch.equal(x.T, torch.stack([of(r, 6)[::2] for r in RANKS]))
        run(dist.all_gather, xs := [of(0, 1, 0, 2) for _ in RANKS], of(rank, 1, 0, 2))
        run(dist.all_gather, xs := [of(0, r) for r in RANKS], of(rank, rank))
        same(xs, [of(r, r) for r in RANKS])
        for shape in ((SIZE * 2, 3), (SIZE, 2, 3), (SIZE * 6,)):
            run(dist.all_gather_into_tensor, x := of(0, *shape), of(rank, 2, 3))
            same(x.flatten(), torch.cat([of(r, 6) for r in RANKS]))
        run(dist.reduce_scatter_tensor, x := of(0, 6), of(rank, 4, 6))
        same(x, total[rank])
        run(dist.reduce_scatter, x := of(0, 6), list(of(rank, 4, 6)))
        same(x, total[rank])
        run(dist.all_to_all, xs := list(of(0, 4, 6)), list(of(rank, 4, 6)))
        same(xs, [of(r, 4, 6)[rank] for r in RANKS])
        run(
            dist.all_to_all_single, x := of(0, rank * SIZE), of(rank, 6), [rank] * SIZE, list(RANKS)
        )
        same(x, torch.cat([of(r, 6).split(list(RANKS))[rank] for r in RANKS]))
        run(dist.barrier)
    future = dist.all_reduce(of(rank, 4, 6), async_op=True).get_future()
    same(future.then(lambda done: done.value()[0] * 2).wait(), total * 2)


def check_only_the_sizes_must_agree():
    for async_op in (False, True):

        def run(function, *args, async_op=async_op):
            work = function(*args, async_op=async_op)
            assert work is None or work.wait()

        run(dist.all_to_all_single, x := of(0, SIZE, 2), of(rank, 2 * SIZE))
        same(x, torch.stack([of(r, SIZE, 2)[rank] for r in RANKS]))
        run(dist.all_gather, [x := of(0, 3)] * SIZE, of(rank, 3))
        same(x, of(SIZE - 1, 3))
        run(dist.all_reduce, x := of(rank, 1).reshape((1,) * (rank % 3)))
        same(x.flatten(), sum(of(r, 1) for r in RANKS))
        x = of(rank, 6, 4).T.contiguous().T if rank % 2 else of(rank, 24)
        run(dist.all_reduce, x)
        same(x.flatten(), sum(of(r, 24) for r in RANKS))


def check_a_future_of_one_group_does_not_hold_up_another():
    late = dist.new_group()
    if device != "cpu":
        dist.all_reduce(of(rank, 1), group=late)
    x = torch.ones(3)
    future = dist.all_reduce(x, group=late, async_op=True).get_future() if rank == 0 else None
    losses_of(torch.nn.parallel.DistributedDataParallel(new_model()))
    future.wait() if future else dist.all_reduce(x, group=late)
    assert x.tolist() == [SIZE] * 3


def check_asynchronous_calls_on_two_groups():
    groups, xs = [dist.new_group() for _ in "ab"], [of(rank + i, 999) for i in range(8)]
    works = [dist.all_reduce(x, group=groups[i % 2], async_op=True) for i, x in enumerate(xs)]
    for i in reversed(range(8)) if rank % 2 else range(8):
        works[i].wait()
        same(xs[i], sum(of(r + i, 999) for r in RANKS))


def check_a_compressing_hook_on_a_side_stream():
    def train():
        model = torch.nn.parallel.DistributedDataParallel(new_model())
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return losses_of(model)

    expected, module = train(), torch.get_device_module(device)
    with module.stream(module.Stream()):
        same(train(), expected)
    module.synchronize()


def check_sparse_all_reduce():
    place = "cpu" if device == "sim" else device  # it has no sparse tensors
    x = torch.sparse_coo_tensor([[rank, 0]], [1.0, 2.0], (6,), device=place)
    dist.all_reduce(x)
    assert x.to_dense().tolist() == [9, 1, 1, 1, 0, 0]


def check_messages_and_objects():
    after, before, x = (rank + 1) % SIZE, (rank - 1) % SIZE, of(0, 300_000)
    ops = [dist.P2POp(dist.isend, of(rank, 300_000), after), dist.P2POp(dist.irecv, x, before)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    same(x, of(before, 300_000))
    dist.send(of(rank, 2, 2).T, after, tag=7)
    x = of(0, 4)
    assert dist.recv(x, tag=7) == before
    same(x, of(before, 2, 2).T.flatten())

    dist.all_gather_object(objects := [None] * SIZE, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * r} for r in RANKS]
    dist.broadcast_object_list(objects := [rank, None], 3)
    assert objects == [3, None]
    dist.scatter_object_list(objects := [None], ["a", "bb", "", None] if rank == 0 else None)
    assert objects == [["a", "bb", "", None][rank]]


def check_functional_collectives():
    world, total = dist.group.WORLD, sum(of(r, 4, 8) for r in RANKS)
    reduced = functional.all_reduce(of(rank, 4, 8), "sum", world)
    dist.all_reduce(reduced)
    same(reduced + 0, total * SIZE)
    same(
        functional.all_gather_tensor(of(rank, 2, 3), 1, world) + 0,
        torch.cat([of(r, 2, 3) for r in RANKS], 1),
    )
    same(
        functional.reduce_scatter_tensor(of(rank, 4, 8), "sum", 1, world) + 0,
        total.chunk(SIZE, 1)[rank],
    )
    same(
        functional.all_to_all_single(of(rank, 4), None, None, world) + 0,
        torch.stack([of(r, 4)[rank] for r in RANKS]),
    )
    same(functional.broadcast(of(rank, 3), 2, world) + 0, of(2, 3))
    for group in (world, gloo) if device == "cpu" else [world]:
        ops, out = torch.ops._c10d_functional, of(0, SIZE * 3)
        ops.wait_tensor(
            ops.all_gather_into_tensor_out(of(rank, 3), SIZE, group.group_name, out=out)
        )
        same(out, torch.cat([of(r, 3) for r in RANKS]))


def check_the_profiler_shows_each_call():
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(of(rank, 3))
        dist.all_gather_into_tensor(of(0, 2 * SIZE), of(rank, 2), async_op=True).wait()
    shown = [(e.name, e.input_shapes) for e in profile.function_events if "restride" in e.name]
    assert sorted(shown) == [("restride:all_gather", [[2]]), ("restride:all_reduce", [[3]])], shown


def check_errors():
    # On a device, a disagreement ends its group.
    groups = [None if device == "cpu" else dist.new_group() for _ in "ab"]
    with pytest.raises(rs.MismatchError, match=r"float32 \(4,\); rank 3 has .* \(6,\)"):
        dist.all_reduce(of(rank, 6 if rank == 3 else 4), group=groups[0])
        dist.barrier(groups[0])
    with pytest.raises(RuntimeError, match=r"rank 0 sends \(1,\) to rank 1, which expects \(2,\)"):
        sizes = [1 + (rank == 1), 1, 1, 1]
        out = of(0, sum(sizes))
        work = dist.all_to_all_single(out, of(rank, 4), sizes, group=groups[1], async_op=True)
        work.get_future().wait()
        dist.barrier(groups[1])
    with pytest.raises(RuntimeError, match="complex tensors reduce with sum"):
        dist.reduce_scatter_tensor(
            of(0, 1, dtype="complex64"), of(rank, 4, dtype="complex64"), dist.ReduceOp.MAX
        )
    pair = dist.new_group([0, 1], timeout=timedelta(seconds=60))
    if rank == 0:
        dist.destroy_process_group(pair)
    elif rank == 1:
        with pytest.raises(rs.PeerLostError, match="rank 0"):
            dist.all_reduce(torch.ones(1), group=pair)


def new_model(on=None):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 12), torch.nn.Tanh(), torch.nn.Linear(12, 7)]
    return torch.nn.Sequential(*layers).to(on or device)


def losses_of(model):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    place = next(model.parameters()).device
    data = torch.Generator().manual_seed(rank // 2)
    for _ in range(6):
        optimizer.zero_grad()
        loss = (model(torch.randn(5, 8, generator=data).to(place)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    return torch.tensor(losses)


def losses_under_gloo():
    model = new_model("cpu" if device == "sim" else device)
    return losses_of(torch.nn.parallel.DistributedDataParallel(model, process_group=gloo))


def check_ddp_matches_gloo():
    def train(group, hook=None):
        model = torch.nn.parallel.DistributedDataParallel(new_model(), process_group=group)
        if hook:
            model.register_comm_hook(group, hook)
        return losses_of(model)

    expected = losses_under_gloo()
    torch.testing.assert_close(train(dist.group.WORLD), expected)
    torch.testing.assert_close(train(dist.group.WORLD, default_hooks.allreduce_hook), expected)


def check_fsdp2_matches_gloo():
    def train(mesh, tp=None):
        model = new_model()
        if tp is not None:
            parallelize_module(model, tp, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model[0], mesh=mesh)
        return losses_of(fully_shard(model, mesh=mesh))

    expected = (
        train(DeviceMesh.from_group(gloo, device)) if device == "cpu" else losses_under_gloo()
    )
    torch.testing.assert_close(train(line), expected)
    torch.testing.assert_close(train(square), expected)
    torch.testing.assert_close(train(square["dp"], square["tp"]), expected)
    rst.accelerate_dtensor()
    try:
        torch.testing.assert_close(train(square["dp"], square["tp"]), expected)
    finally:
        rst.accelerate_dtensor(False)


def check_distributed_checkpoints():
    state = {"w": distribute_tensor(of(0, 5, 6), line, [Shard(0)]), "step": 3}
    dcp.save(state, checkpoint_id=folder / "now")
    dcp.async_save(state, checkpoint_id=folder / "later").result()
    for name in ("now", "later"):
        loaded = {"w": distribute_tensor(of(1, 5, 6), square, [Shard(1), Shard(0)]), "step": 0}
        dcp.load(loaded, checkpoint_id=folder / name)
        same(loaded["w"].full_tensor(), of(0, 5, 6))
        assert loaded["step"] == 3


def part_of(whole, mesh, placements):
    """Worked out by hand. Partial ranks hold different multiples, which add up to the whole."""
    for index, size, placement in zip(mesh.get_coordinate(), mesh.shape, placements, strict=True):
        if placement.is_partial():
            whole = whole * (index + 1 if index else 2 - size * (size + 1) // 2)
        elif placement.is_shard():
            step = -(-whole.shape[placement.dim] // size)
            whole = whole[
                (slice(None),) * placement.dim + (slice(index * step, (index + 1) * step),)
            ]
    return whole


def dtensor_of(whole, mesh, placements):
    local = part_of(whole, mesh, placements).clone()
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def check_every_transition_of_complex_tensors():
    whole = of(0, 5, 7, dtype="complex64")
    kinds = [Replicate(), Shard(0), Shard(1), Partial()]
    for mesh in (line, square):
        choices = list(itertools.product(kinds, repeat=mesh.ndim))
        for source, target in itertools.product(choices, choices):
            result = rst.redistribute(dtensor_of(whole, mesh, source), target)
            assert result.placements == target
            if not any(placement.is_partial() for placement in target):
                same(result.to_local(), part_of(whole, mesh, target))
            same(rst.redistribute(result, [Replicate()] * mesh.ndim).to_local(), whole)
    rows = rst.redistribute(
        dtensor_of(of(0, 5), square, kinds[:1] * 2), [_StridedShard(0, split_factor=2), Shard(-1)]
    )
    same(rows.to_local(), of(0, 5)[[[0, 1], [3], [2], [4]][rank]])


def check_gradients_match_dtensors():
    weights = dtensor_of(of(1, 6, 8), square, [Replicate()] * 2)
    kinds = [
        [Shard(0), Shard(1)],
        [Partial(), Shard(0)],
        [Replicate(), Shard(1)],
        [Shard(1), Shard(1)],
    ]
    for source, target in itertools.product(kinds, [kinds[0], *kinds[2:]]):
        gradients = []
        for change in (rst.redistribute, lambda x, placements: x.redistribute(square, placements)):
            x = dtensor_of(of(0, 6, 8), square, source).requires_grad_()
            (change(x, target).square() * weights).sum().backward()
            gradients.append((x.grad.to_local(), [str(p) for p in x.grad.placements]))
        same(gradients[0][0], gradients[1][0])
        assert gradients[0][1] == gradients[1][1]


def check_changing_meshes():
    trainers, server = DeviceMesh(device, [0, 1, 2]), DeviceMesh(device, [3])
    x = distribute_tensor(of(0, 5, 4), trainers, [Shard(0)])
    result = rst.redistribute(x, [Shard(1)], server)
    assert result.device_mesh == server and result.shape == (5, 4)
    same(result.to_local(), of(0, 5, 4) if rank == 3 else of(0, 0))
    same(rst.redistribute(result, [Replicate(), Shard(0)], square).full_tensor(), of(0, 5, 4))


def check_a_state_dict_changes_placements_and_meshes():
    wholes = {"w": of(0, 5, 7), "codes": of(1, 6, 3, dtype="int64")}
    state = {k: dtensor_of(x, line, [Shard(0)]) for k, x in wholes.items()} | {"step": 3}
    for wanted in (
        [Shard(1), Replicate()],
        {"w": [Shard(1)] * 2, "codes": [Replicate(), Shard(0)]},
    ):
        result = rst.redistribute(state, wanted, square)
        assert list(result) == list(state) and result["step"] == 3
        for name, whole in wholes.items():
            own = wanted[name] if isinstance(wanted, dict) else wanted
            assert result[name].placements == tuple(own)
            same(result[name].to_local(), part_of(whole, square, own))
    with pytest.raises(TypeError, match=r"give placements, or out \(for 'codes'\)"):
        rst.redistribute(state, {"w": [Replicate()]})


def check_out_gives_the_placements_the_mesh_and_the_dtype():
    trainers, server = DeviceMesh(device, [0, 1, 2]), DeviceMesh(device, [3])
    whole = of(0, 50, 7)
    state = {"w": distribute_tensor(whole, trainers, [Shard(0)]), "mask": of(1, 3)}
    blank = torch.zeros_like(whole, dtype=torch.bfloat16)
    out = {"w": distribute_tensor(blank.clone(), server, [Shard(1)]), "mask": of(0, 3).double()}
    assert rst.redistribute(state, out=out) is out
    same(out["w"].to_local(), whole.bfloat16() if rank == 3 else blank.new_empty(0))
    same(out["mask"], of(1, 3).double())

    columns = dtensor_of(blank, square, [Shard(1), Replicate()])
    assert rst.redistribute(dtensor_of(whole, line, [Partial()]), out=columns) is columns
    same(columns.to_local(), part_of(whole.bfloat16(), square, columns.placements))
    with pytest.raises(ValueError, match="'mask' is missing from out"):
        rst.redistribute(state, out={"w": out["w"]})
    with pytest.raises(ValueError, match="not as asked"):
        rst.redistribute(columns, [Replicate()] * 2, out=columns)


def check_accelerated_dtensor_makes_no_collective_of_its_own():
    def collectives():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            x = dtensor_of(whole, line, [Shard(0)]).requires_grad_()
            same(x.redistribute(line, [Shard(1)]).to_local(), part_of(whole, line, [Shard(1)]))
            same((x @ x).full_tensor(), whole @ whole)
            (x.redistribute(line, [Shard(1)]) * x).full_tensor().sum().backward()
            same(x.grad.full_tensor(), 2 * whole)
        return [event.name for event in profile.events() if "c10d" in event.name]

    whole = of(0, 8, 8)
    assert collectives()
    rst.accelerate_dtensor()
    try:
        assert collectives() == []
        values = of(0, 5, 3, dtype="complex128")
        same(
            dtensor_of(values, line, [Partial()]).redistribute(line, [Shard(1)]).full_tensor(),
            values,
        )
        norm = torch.linalg.vector_norm(dtensor_of(whole, line, [Shard(0)]))
        torch.testing.assert_close(norm.full_tensor(), whole.norm())
    finally:
        rst.accelerate_dtensor(False)


CHECKS = {name: check for name, check in globals().items() if name.startswith("check_")}

if __name__ == "__main__":
    folder, device = Path(sys.argv[1]), (*sys.argv, "cpu")[2]
    simulation = rst.simulate(devices=SIZE) if device == "sim" else contextlib.nullcontext()
    simulation.__enter__()
    dist.init_process_group((*sys.argv[3:], "restride")[0], timeout=timedelta(seconds=60))
    rank = dist.get_rank()
    if device == "sim":
        torch.sim.set_device(rank)
    if device == "cuda":
        share_one_gpu(rank)
        torch.cuda.set_device(0)
        torch.cuda.init()
    gloo = dist.new_group(backend="gloo")
    line = init_device_mesh(device, (SIZE,))
    square = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    results = {}
    for name, check in CHECKS.items():
        try:
            check()
            if device == "sim":
                rs._internal.sim_raise_new_races()
            failure = None
        except BaseException:
            failure = f"rank {rank}: {traceback.format_exc()}"
        dist.all_gather_object(failures := [None] * SIZE, failure, gloo)
        results[name] = next(filter(None, failures), None)
        if rank == 0:
            (folder / "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()
    simulation.__exit__(None, None, None)
