"""PyTorch's, CuPy's and JAX's arrays on a GPU."""

import gc
import weakref

import numpy as np
import pytest
import torch

import restride as rs
from helpers import iota
from restride._bench.fused import fusion, rope

pytestmark = pytest.mark.cuda

LONG_CYCLES = 2_000_000_000  # about a second


def counting(*shape):
    return torch.from_numpy(iota(*shape)).cuda()


def test_results_are_pytorchs_own_tensors():
    x = counting(300, 200)
    before, ours = torch.cuda.memory_allocated(), rs.memory_allocated("cuda:0")
    y = rs.contiguous(x.T)
    assert (
        torch.cuda.memory_allocated() >= before + y.nbytes and rs.memory_allocated("cuda:0") == ours
    )
    assert torch.equal(y, x.T) and y.resize_(1000, 1000).is_cuda
    del y
    assert torch.cuda.memory_allocated() == before
    assert torch.from_dlpack(rs.asarray(x)).data_ptr() == x.data_ptr()
    assert torch.equal(rs.cat([x[:0], x[:0]]), x[:0])
    assert torch.equal(rs.merge_pooled_embeddings([x, x], 300, "cpu"), torch.cat([x, x], 1).cpu())


def test_ops_run_on_the_current_stream_without_blocking():
    x, stream = torch.zeros(64, 48, device="cuda"), torch.cuda.Stream()
    double = rs.fuse(lambda x: x + x)
    pinned = torch.zeros(48, 66).pin_memory()

    def work(value):
        y = double(rs.pad(x.fill_(value).T, (1, 1)))
        rs.copy(pinned, y, non_blocking=True)
        return rs.cat([y] * 100).sum()

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work(1)  # loading a kernel may wait for the GPU
        torch.cuda._sleep(LONG_CYCLES)
        total = work(3)
        assert not stream.query()
    stream.synchronize()
    assert total == 100 * pinned.sum() == 100 * 6 * x.numel()


def test_an_input_that_is_dropped_is_not_reused_early():
    x, stream = counting(1000, 1000), torch.cuda.Stream()
    expected = rs.contiguous(x.T)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.empty_like(x)
        torch.cuda._sleep(LONG_CYCLES)
        y = rs.contiguous(x.T)
    del x
    others = [torch.zeros_like(y) for _ in range(4)]
    stream.synchronize()
    assert torch.equal(y, expected) and not any(other.any() for other in others)


def test_no_input_of_a_list_is_reused_early():
    xs, stream = [counting(1000, 100) + i for i in range(5)], torch.cuda.Stream()
    expected = rs.cat(xs, 1)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.empty_like(expected)
        torch.cuda._sleep(LONG_CYCLES)
        y = rs.cat(xs, 1)
    dropped = {x.data_ptr() for x in xs}
    del xs
    others = [torch.zeros(1000, 100, dtype=y.dtype, device=y.device) for _ in range(20)]
    assert not stream.query() and dropped.isdisjoint(other.data_ptr() for other in others)
    stream.synchronize()
    assert torch.equal(y, expected)


def test_our_tensors_and_pytorchs_are_ordered_in_one_op_and_when_exchanged():
    ours, theirs = rs.zeros(100, device="cuda:0"), torch.zeros(100, device="cuda")
    rs.add(theirs, ours)
    torch.cuda.synchronize()
    with rs.Stream("cuda:0") as stream, torch.cuda.stream(torch.cuda.Stream()):

        def delay_ours():
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.native_handle)):
                torch.cuda._sleep(LONG_CYCLES)

        delay_ours()
        assert rs.add(theirs, ours.fill_(2)).sum() == 200
        torch.cuda._sleep(LONG_CYCLES)
        assert rs.copy(ours, theirs.fill_(3)).numpy().sum() == 300
        torch.cuda._sleep(LONG_CYCLES)
        assert rs.asarray(theirs.fill_(4)).numpy().sum() == 400
        delay_ours()
        assert torch.from_dlpack(ours.fill_(5)).sum() == 500


def test_a_graph_replays_ops_large_tables_and_bound_plans():
    x, pinned = torch.zeros(40, 600, device="cuda"), torch.zeros(600, 40).pin_memory()
    mesh = rs.Mesh(["cuda:0"] * 2)
    rows = rs.from_local(list(x.chunk(2)), mesh, [rs.Shard(0)])
    plan = rs.plan_redistribute({"x": rows}, {"x": [rs.Shard(1)]})
    fused = rs.fuse(lambda x: x.T * 3 - 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        joined, computed = rs.cat(x.split(3, 1)[::-1], 1), fused(x)
        plan.run()
        rs.copy(pinned, x.T, non_blocking=True)
        rs.copy(computed[1:], computed[:-1])  # staged through scratch memory
    del rows
    for step in range(3):
        x.copy_(counting(40, 600) + step)
        rs.empty_cache()
        graph.replay()
        assert torch.equal(joined, torch.cat(x.split(3, 1)[::-1], 1))
        assert torch.equal(computed[1:], (x.T * 3 - 1)[:-1])
        assert torch.equal(plan.outputs["x"].local(1), x[:, 300:])
        assert torch.equal(pinned, x.T.cpu())


def test_a_graph_refuses_pageable_memory_and_goes_on():
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(rs.DeviceError, match="copy: a graph cannot capture"):
            rs.copy(x, np.ones(4, np.float32), non_blocking=True)
        y = rs.add(x, 2)
    graph.replay()
    assert y.tolist() == [2] * 4


def test_sharding_a_host_tensor_gives_pytorchs_tensors_where_it_knows_the_device():
    last = f"cuda:{rs.device_count('cuda') - 1}"
    x = torch.from_numpy(iota(6, 4))
    first, second = rs.distribute(x, rs.Mesh(["cuda:0", last]), [rs.Shard(1)]).local()
    assert torch.equal(first, x[:, :2].cuda())
    assert isinstance(second, rs.Tensor) == (rs.device_count("cuda") > torch.cuda.device_count())
    assert torch.equal(torch.from_dlpack(second).cpu(), x[:, 2:])


@pytest.mark.parametrize("variant", rope.VARIANTS, ids=lambda variant: variant.name)
def test_rope_variants(variant):
    inputs = [x.cuda() for x in variant.inputs(tokens=50)]
    backward_inputs = variant.backward_inputs(inputs, variant.forward(*inputs))
    for function, arguments in ((variant.forward, inputs), (variant.backward, backward_inputs)):
        fusion.check(variant.name, rs.fuse(function)(*arguments), function, arguments)


def test_cupy_lends_its_stream_and_memory():
    cupy = pytest.importorskip("cupy")
    x, out = cupy.zeros((300, 200), "float32"), cupy.zeros((200, 300), "float32")
    rs.contiguous(x.T)
    assert rs.asarray(x).data_ptr() == x.data.ptr
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(LONG_CYCLES)
        x.fill(2)
        used = cupy.get_default_memory_pool().used_bytes()
        y = rs.contiguous(x.T)
        assert cupy.get_default_memory_pool().used_bytes() >= used + y.nbytes
        assert isinstance(y, cupy.ndarray) and rs.copy(out, y) is out
        assert out.sum() == 2 * x.size
    alive = weakref.ref(x)
    rs.copy(out.T, x[::-1])
    del x
    rs.synchronize("cuda:0")
    gc.collect()
    assert alive() is None


def test_jax_arrays_go_in_and_out():
    jax = pytest.importorskip("jax")
    x = jax.numpy.arange(60_000.0).reshape(300, 200)
    if x.device.platform != "gpu":
        pytest.skip("this JAX has no GPU")
    assert rs.asarray(x).data_ptr() == x.unsafe_buffer_pointer()
    with rs.Stream("cuda:0"):
        y = rs.pad(x * 2, (1, 0))
    assert isinstance(y, jax.Array) and y.device == x.device
    assert np.array_equal(y, np.pad(iota(300, 200) * 2, ((0, 0), (1, 0))))
