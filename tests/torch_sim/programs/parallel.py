"""PyTorch's ways to train in parallel, written for GPUs. Each must give the losses of one CPU.

Its arguments name the cases.
"""

import io
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, experimental
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS, WIDTH = 3, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        heads = [f(x).view(*x.shape[:2], 4, -1).transpose(1, 2) for f in (self.q, self.k, self.v)]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(4)))


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.Tanh(), nn.Conv1d(4, 2, 3))


def batch(step):
    return torch.randn(8, 5, WIDTH, generator=torch.Generator().manual_seed(step))


def train(model, device="cpu", part=0, parts=1, steps=STEPS):
    """Each step's loss over the whole batch, of which this rank has that part."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.2, momentum=0.5), []
    # An upload between the steps would make the host wait, and so cover up a missing wait.
    for x in [batch(step).chunk(parts)[part].to(device) for step in range(steps)]:
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        if parts > 1:
            dist.all_reduce(losses[-1], dist.ReduceOp.AVG)
    return torch.stack(losses).cpu()


def shard_fully(model, **options):
    for module in (*model, model):
        fsdp.fully_shard(module, **options)
    return model


def shard_heads(model, mesh):
    plan = {f"*.{name}": ColwiseParallel(use_local_output=False) for name in "qkv"}
    return parallelize_module(model, mesh, plan | {"*.out": RowwiseParallel()})


def ddp_with_sync_batch_norm():
    alone = normed()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(normed()).cuda()
    wrapped = nn.parallel.DistributedDataParallel(model, device_ids=[RANK])
    assert_close(train(wrapped, "cuda", RANK, SIZE), train(alone))
    assert_close(model.cpu().state_dict(), alone.state_dict())


def fully_sharded():
    assert_close(train(shard_fully(blocks().cuda()), "cuda", RANK, SIZE), train(blocks()))


def offloaded():
    model = shard_fully(blocks(), offload_policy=fsdp.CPUOffloadPolicy())
    assert_close(train(model, "cuda", RANK, SIZE), train(blocks()))
    assert all(x.is_cpu for x in model.parameters())


def hybrid_sharded():
    mesh = init_device_mesh("cuda", (2, SIZE // 2), mesh_dim_names=("replicas", "shards"))
    model = shard_fully(blocks().cuda(), mesh=mesh)
    assert_close(train(model, "cuda", RANK, SIZE), train(blocks()))


def tensor_parallel():
    model = shard_heads(blocks().cuda(), init_device_mesh("cuda", (SIZE,)))
    assert_close(train(model, "cuda"), train(blocks()))


def fully_sharded_and_tensor_parallel():
    mesh = init_device_mesh("cuda", (SIZE // 2, 2), mesh_dim_names=("dp", "tp"))
    model = shard_fully(shard_heads(blocks().cuda(), mesh["tp"]), mesh=mesh["dp"])
    assert_close(train(model, "cuda", RANK // 2, SIZE // 2), train(blocks()))


def masked_attention():
    mesh = init_device_mesh("cuda", (SIZE,))
    torch.manual_seed(0)
    for dim, mask_shape in [(1, (6, 6)), (1, (4, 1, 6, 6)), (1, (1, 4, 6, 6)), (0, (4, 1, 6, 6))]:
        q, mask = torch.randn(4, 4, 6, 8, requires_grad=True), torch.randn(mask_shape)
        own = distribute_tensor(q.detach().cuda(), mesh, [Shard(dim)]).requires_grad_()
        out = F.scaled_dot_product_attention(own, own, own, distribute_tensor(mask.cuda(), mesh))
        expected = F.scaled_dot_product_attention(q, q, q, mask)
        for result in (out, expected):
            result.square().sum().backward()
        assert_close([x.full_tensor().cpu() for x in (out, own.grad)], [expected, q.grad])
    # With dropout it is made of plain ops.
    dropped = F.scaled_dot_product_attention(own, own, own, dropout_p=0.5).full_tensor()
    assert dropped.isfinite().all() and not torch.allclose(dropped.cpu(), expected)


def context_parallel():
    torch.manual_seed(0)
    q = torch.randn(1, 2, 16, 8, requires_grad=True)
    expected = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    expected.square().sum().backward()
    own = [x.detach().cuda() for x in (q, expected, q.grad)]
    mesh = init_device_mesh("cuda", (SIZE,))
    with experimental.context_parallel(mesh, buffers=own, buffer_seq_dims=[2] * 3):
        x = own[0].clone().requires_grad_()
        out = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        out.square().sum().backward()
        assert_close([out, x.grad], own[1:])


def pipelined():
    for schedule in (pipelining.ScheduleGPipe, pipelining.Schedule1F1B):
        own = blocks()[RANK * 4 // SIZE : (RANK + 1) * 4 // SIZE].cuda()
        stage = pipelining.PipelineStage(own, RANK, SIZE, torch.device("cuda", RANK))
        run = schedule(stage, 4, lambda y, _: y.square().mean())
        optimizer, losses = torch.optim.SGD(own.parameters(), 0.2, momentum=0.5), []
        for step in range(STEPS):
            optimizer.zero_grad()
            x, parts = batch(step).cuda(), []
            run.step(*[x][: RANK == 0], target=x, losses=parts)
            optimizer.step()
            losses += [torch.stack(parts).mean().cpu()] if parts else []
        if RANK == SIZE - 1:
            assert_close(torch.stack(losses), train(blocks()))


def started_on_meta():
    """As on GPUs, shards draw different numbers, replicas the same, and a seed repeats them."""
    mesh = init_device_mesh("cuda", (SIZE,))

    def drawn():
        with torch.device("meta"):
            layer = fsdp.fully_shard(nn.Linear(WIDTH, WIDTH), mesh=mesh)
        layer.to_empty(device="cuda").reset_parameters()
        return layer.weight.full_tensor()

    torch.manual_seed(5)
    first, second = drawn(), drawn()
    assert len(torch.cat([first, second]).unique()) == 2 * WIDTH * WIDTH
    assert torch.cuda.initial_seed() == 5
    torch.manual_seed(5)
    assert torch.equal(drawn(), first)
    replica = distribute_tensor(torch.zeros(4, device="cuda"), mesh, [Replicate()]).normal_()
    everyones = [None] * SIZE
    dist.all_gather_object(everyones, replica.to_local().tolist())
    assert everyones == [everyones[0]] * SIZE and len(set(everyones[0])) == 4


def saved_dtensor():
    mesh = init_device_mesh("cuda", (SIZE,))
    x, file = distribute_tensor(torch.arange(8.0).cuda(), mesh, [Shard(0)]), io.BytesIO()
    torch.save(x, file)
    assert mesh.device_type == "cuda" and b"sim" not in file.getvalue()
    file.seek(0)
    assert (torch.load(file) + x).full_tensor().tolist() == list(range(0, 16, 2))


def backends():
    total = SIZE * (SIZE - 1) // 2
    for name in ("nccl", "xccl", "gloo", "cpu:gloo,cuda:nccl", None):
        group = dist.new_group(backend=name)
        assert dist.get_backend(group) == (name or dist.get_backend())
        for x in (torch.tensor([RANK]).cuda(), torch.tensor([RANK])):
            if x.is_cuda or "gloo" in (name or ""):
                dist.all_reduce(x, group=group)
                assert x.item() == total
            else:
                with pytest.raises(RuntimeError, match="No backend type"):
                    dist.all_reduce(x, group=group)
    # NCCL's barrier also waits for the current stream.
    downloaded = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    dist.barrier(device_ids=[RANK])
    assert downloaded.tolist() == [1, 1]


def messages():
    """A synchronization ends a receive, with no wait() before it."""
    x, out = torch.tensor([RANK], device="cuda"), torch.empty(1, dtype=torch.int64, device="cuda")
    calls = [dist.P2POp(dist.isend, x, (RANK + 1) % SIZE)]
    works = dist.batch_isend_irecv([*calls, dist.P2POp(dist.irecv, out, (RANK - 1) % SIZE)])
    torch.cuda.synchronize()
    assert out.item() == (RANK - 1) % SIZE and all(work.is_completed() for work in works)


if __name__ == "__main__":
    torch.cuda.set_device(RANK)
    dist.init_process_group(device_id=torch.device("cuda", RANK))
    for name in sys.argv[1:]:
        globals()[name]()
        print(f"passed: {name}", flush=True)
    dist.destroy_process_group()
