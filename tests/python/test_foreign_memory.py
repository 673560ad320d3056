"""Whatever a program does to its own tensors, restride reads no freed memory."""

import contextlib
import ctypes
import gc
import pickle
import sys
import threading
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import restride as rs
import restride.torch

SIZE = 1 << 24  # the allocator unmaps this much when it is freed, so a stray read is a crash
ON_BOTH = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
REBINDS = {
    "data": lambda t: setattr(t, "data", torch.zeros(1, device=t.device)),
    "set_": lambda t: t.set_(),
    "swap": lambda t: torch.utils.swap_tensors(t, torch.zeros(1, device=t.device)),
}
MOVES = {
    "release": lambda t: t.untyped_storage().resize_(0),
    "shrink": lambda t: t.untyped_storage().resize_(64),
    "grow": lambda t: t.resize_(2 * SIZE),
}
HOST_MOVES = {**MOVES, "share": lambda t: t.share_memory_()}
EXPORTS = [rs.Tensor.numpy, np.asarray, np.from_dlpack, torch.from_dlpack]


def values(device="cpu"):
    return torch.arange(SIZE, dtype=torch.int32, device=device)


def reuse_freed_memory(device="cpu"):
    gc.collect()
    return [torch.full((SIZE,), -1, dtype=torch.int32, device=device) for _ in range(2)]


@ON_BOTH
@pytest.mark.parametrize("change", REBINDS)
def test_a_view_keeps_the_old_values_of_a_tensor_that_gets_other_memory(device, change):
    t = values(device)
    view, sliced = rs.asarray(t), rs.fuse(lambda x: x[5:])(rs.asarray(t))
    sharded = rs.from_local([t], rs.Mesh([device]), [rs.Shard(0)])
    REBINDS[change](t)
    _ = reuse_freed_memory(device)
    assert torch.equal(torch.from_dlpack(view.clone()), values(device))
    assert torch.equal(torch.from_dlpack(sliced.clone()), values(device)[5:])
    assert torch.equal(sharded.full(), values(device))


@ON_BOTH
@pytest.mark.parametrize("change", MOVES)
def test_a_view_of_a_storage_that_has_moved_is_refused(device, change):
    t = values(device)
    view = rs.asarray(t)[100:]
    sharded = rs.from_local([t], rs.Mesh([device]), [rs.Shard(0)])
    scaled = rs.fuse(lambda x: x * view[:4])
    ones = rs.asarray(torch.ones(4, dtype=torch.int32, device=device))
    assert scaled(ones).numpy().tolist() == [100, 101, 102, 103]
    MOVES[change](t)
    for use in (
        view.clone,
        view.numpy,
        view[0].item,
        lambda: view.fill_(0),
        lambda: torch.from_dlpack(view),
        lambda: rs.pad(view, (1, 1)),
        lambda: rs.sparse.asynchronous_complete_cumsum(view),
        lambda: scaled(ones),
        sharded.full,
        sharded.local,
    ):
        with pytest.raises(ValueError, match=r"resized or moved|has changed"):
            use()


@ON_BOTH
@pytest.mark.parametrize("change", ["release", "shrink"])
def test_a_tensor_that_reaches_past_its_storage_is_refused(device, change):
    t = values(device)[100:]
    MOVES[change](t)
    error, message = ValueError, r"contiguous|null address"
    if torch.__version__ < "2.10":  # it refuses to share the tensor before restride sees it
        error, message = RuntimeError, "out of bounds"
    with pytest.raises(error, match=message):
        rs.contiguous(t)


def test_views_that_go_back_to_pytorch_share_the_storage_itself():
    t = torch.arange(8.0)
    views = [rs.fuse(lambda x: x[2:])(t), rs.view_as_complex(t.view(4, 2))]
    t.share_memory_()
    t += 1
    assert views[0].tolist() == t[2:].tolist() and views[1][1] == 3 + 4j


@pytest.mark.parametrize("change", HOST_MOVES)
@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_keeps_the_old_memory(export, change):
    t = values()
    first, second = export(rs.asarray(t)), export(rs.asarray(t))
    t[0] = 7
    del first
    HOST_MOVES[change](t)
    _ = reuse_freed_memory()
    assert second[0] == 7 and np.array_equal(second[1:], values()[1:])
    del second
    if change == "share":
        assert t.is_shared() and t[0] == 7 and torch.equal(t[1:], values()[1:])


@pytest.mark.parametrize("last", ["export", "tensor"])
def test_the_old_memory_goes_with_the_last_of_its_owners(last):
    memory = np.arange(8.0)
    t, is_alive = torch.from_numpy(memory), weakref.ref(memory)
    owners = {"export": rs.asarray(t).numpy(), "tensor": t}
    del memory, t
    owners = {last: owners[last]}
    assert is_alive() is not None
    owners.clear()
    assert is_alive() is None


def test_an_export_leaves_pytorchs_own_protections():
    t = torch.arange(4.0)
    lazy = t._lazy_clone()
    exported = rs.asarray(t).numpy()
    exported[0] = 9
    assert t[0] == 9 and lazy[0] == 0
    lazy = t._lazy_clone()
    lazy[1] = 9
    assert t[1] == 1
    with rs.simulate(devices=1):
        rs.copy(lazy := t._lazy_clone(), rs.zeros(4, device="sim:0"))
    assert t[3] == 3 and lazy[3] == 0
    t.numpy()
    del exported
    with pytest.raises(RuntimeError, match="not resizable"):
        t.resize_(100)


@pytest.mark.parametrize("kind", ["shared", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_memory_that_cannot_outlive_a_resize_is_not_resized_under_an_export(kind):
    t = values("cuda") if kind == "cuda" else values().share_memory_()
    first, second = (torch.from_dlpack(rs.asarray(t)) for _ in range(2))
    del first
    with pytest.raises(RuntimeError, match="not resizable"):
        MOVES["release"](t)
    assert t.is_shared() and torch.equal(second, values(t.device))
    del second
    MOVES["release"](t)
    assert t.untyped_storage().nbytes() == 0


@pytest.mark.parametrize("export", EXPORTS)
def test_a_numpy_array_is_not_resized_under_an_export(export):
    array = np.arange(SIZE, dtype=np.int32)
    exported = export(rs.asarray(array[1:]))
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(1, refcheck=False)
    assert exported[-1] == SIZE - 1
    del exported
    array.resize(1, refcheck=False)


@pytest.mark.parametrize("owns_its_memory", [True, False])
@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_keeps_the_old_memory_of_a_numpy_array_that_is_unpickled_into(
    export, owns_its_memory
):
    array = np.arange(SIZE, dtype=np.int32)
    if not owns_its_memory:
        array = pickle.loads(pickle.dumps(array, protocol=4))
    assert array.flags.owndata == owns_its_memory
    first, second = export(rs.asarray(array)), export(rs.asarray(array))
    del first
    array.__setstate__(np.arange(3).__reduce__()[2])
    _ = reuse_freed_memory()
    assert np.array_equal(second, values()) and array.tolist() == [0, 1, 2]


class Mallinfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_heaps", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def allocated_bytes():
    """The resident size would not do: malloc may keep what is freed."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    counts = mallinfo()
    return counts.mapped + counts.in_heaps


@pytest.mark.parametrize("change", ["none", "resize", "unpickle"])
def test_the_memory_of_an_exported_numpy_array_is_given_back(change):
    array = np.arange(SIZE, dtype=np.int32)
    exported = rs.asarray(array).numpy()
    if change == "unpickle":
        array.__setstate__(np.arange(3).__reduce__()[2])
    before = allocated_bytes()
    del exported
    if change == "resize":
        array.resize(2 * SIZE, refcheck=False)
        assert array[SIZE - 1] == SIZE - 1
    del array
    assert before - allocated_bytes() > 0.9 * 4 * SIZE


@pytest.mark.parametrize("kind", ["torch", "shared", "numpy"])
def test_a_call_keeps_a_large_argument_that_another_thread_resizes(kind):
    if kind == "numpy":
        x = np.arange(SIZE, dtype=np.int32)
        release = partial(x.resize, 1, refcheck=False)
    else:
        x = values().share_memory_() if kind == "shared" else values()
        release = partial(MOVES["release"], x)
    out, gate = rs.empty(SIZE, "int32"), threading.Event()
    rs.copy(out[:1], x[:1])  # a first call may import

    def try_to_release():
        gate.wait()
        with contextlib.suppress(RuntimeError, ValueError):
            release()

    thread, interval = threading.Thread(target=try_to_release), sys.getswitchinterval()
    sys.setswitchinterval(100)  # so that it runs only once the call lets go of the GIL
    try:
        thread.start()
        gate.set()
        rs.copy(out, x)
    finally:
        sys.setswitchinterval(interval)
    thread.join()
    assert np.array_equal(out.numpy(), values())


def test_a_numpy_array_that_is_resized_by_force():
    array = np.arange(SIZE, dtype=np.int32)
    view = rs.asarray(array[1:])
    array.resize(1, refcheck=False)
    with pytest.raises(ValueError, match="resized or moved"):
        view.clone()


def test_a_view_holds_a_numpy_array_that_has_both_a_base_and_memory_of_its_own():
    base, flags = np.arange(SIZE, dtype=np.int32), ["readwrite", "updateifcopy"]
    with np.nditer(base, op_flags=flags, op_dtypes=np.int64, casting="unsafe") as iterator:
        copy = iterator.operands[0]
        assert copy.base is base and copy.flags.owndata
        view, is_alive = rs.asarray(copy), weakref.ref(copy)
    del copy, iterator
    assert is_alive() is not None
    assert np.array_equal(view.numpy(), base)


def test_a_call_in_the_background_keeps_its_inputs():
    changes = [REBINDS["data"], *HOST_MOVES.values()]

    def main(g):
        ts = [torch.full((SIZE,), g.rank + 1, dtype=torch.int32) for _ in changes]
        if g.rank == 1:
            g.recv(np.zeros(1), 0)
        works = [g.all_reduce(t, async_op=True) for t in ts]
        if g.rank == 0:
            for change, t in zip(changes, ts, strict=True):
                change(t)
            g.send(np.zeros(1), 1)
        return [[int(x) for x in work.wait().aminmax()] for work in works]

    assert rs.spawn(main, 2) == [[[3, 3]] * len(changes)] * 2


@pytest.mark.long
def test_a_call_in_the_background_tells_of_an_output_that_has_moved():
    def main(g):
        ts = [torch.ones(SIZE, dtype=torch.int32) for _ in range(3)]
        if g.rank == 1:
            g.recv(np.zeros(1), 0)
            g.all_reduce(ts[0], out=ts[0])
            g.send(ts[1], 0)
        else:
            works = [g.all_reduce(ts[0], out=ts[0], async_op=True), g.recv(ts[1], 1, async_op=True)]
            HOST_MOVES["share"](ts[0])
            HOST_MOVES["release"](ts[1])
            g.send(np.zeros(1), 1)
            for work in works:
                with pytest.raises(ValueError, match="lacks the result"):
                    work.wait()
        # A call that is over does not mind.
        work = g.all_reduce(ts[2], out=ts[2], async_op=True)
        g.barrier()
        HOST_MOVES["share"](ts[2])
        return int(work.wait().min()), int(ts[0].min())

    assert rs.spawn(main, 2) == [(2, 1), (2, 2)]


def test_a_launched_function_tells_of_an_output_that_has_moved():
    source, target, gate, seen = values(), values(), threading.Event(), []
    with rs.simulate(devices=1):
        stream = rs.Stream("sim:0")
        stream.launch(gate.wait)
        stream.launch(lambda x, y: seen.append(x[-1] + y[-1]), reads=[source], writes=[target])
        for t in (source, target):
            MOVES["release"](t)
        gate.set()
        with pytest.raises(rs.DeviceError, match="lacks the result"):
            stream.synchronize()
    assert seen == [2 * (SIZE - 1)]


@pytest.mark.parametrize("view", [lambda t: t, rs.asarray], ids=["tensor", "view"])
@pytest.mark.parametrize("change", ["release", "share"])
def test_a_non_blocking_copy_keeps_the_hosts_memory(change, view):
    t, gate = values(), threading.Event()
    with rs.simulate(devices=1):
        zeros = rs.zeros(SIZE, "int32", device="sim:0")
        rs.current_stream("sim:0").launch(gate.wait)
        rs.copy(view(t), zeros, non_blocking=True)
        HOST_MOVES[change](t)
        others = reuse_freed_memory()
        gate.set()
    assert all(other.max() == -1 for other in others)


@pytest.mark.parametrize("view", [lambda t: t, rs.asarray], ids=["tensor", "view"])
@pytest.mark.parametrize("kind", ["shared", "numpy"])
def test_other_host_memory_is_not_resized_under_a_non_blocking_copy(kind, view):
    if kind == "shared":
        host = values().share_memory_()
        release, refusal = partial(MOVES["release"], host), "not resizable"
    else:
        host = np.arange(SIZE, dtype=np.int32)
        release, refusal = partial(host.resize, 1, refcheck=False), "cannot resize"
    gate = threading.Event()
    with rs.simulate(devices=1):
        zeros = rs.zeros(SIZE - 1, "int32", device="sim:0")
        stream = rs.current_stream("sim:0")
        stream.launch(gate.wait)
        rs.copy(view(host[1:]), zeros, non_blocking=True)
        try:
            with pytest.raises((RuntimeError, ValueError), match=refusal):
                release()
        finally:
            gate.set()
        stream.synchronize()
        assert not host.any()
        release()


@pytest.mark.cuda
@pytest.mark.parametrize("view", [lambda t: t, rs.asarray], ids=["tensor", "view"])
def test_pinned_memory_is_not_reused_under_a_non_blocking_copy(view):
    t = torch.empty(SIZE, dtype=torch.int32, pin_memory=True).copy_(values())
    uploaded = torch.empty_like(t, device="cuda")
    rs.copy(uploaded, t)  # loading a kernel would wait for the GPU
    torch.empty(SIZE, dtype=torch.int32, pin_memory=True)  # and so would pinning more
    uploaded.zero_()
    torch.cuda._sleep(10**9)
    rs.copy(uploaded, view(t), non_blocking=True)
    MOVES["release"](t)
    torch.empty(SIZE, dtype=torch.int32, pin_memory=True).fill_(-1)
    assert torch.equal(uploaded, values("cuda"))


@ON_BOTH
@pytest.mark.parametrize("change", ["half", "release", "out"])
def test_a_plan_names_the_tensor_whose_memory_has_changed(device, change):
    module, mesh = torch.nn.Linear(2048, 2048, device=device), rs.Mesh([device])
    module.requires_grad_(False)
    targets = {name: torch.empty_like(p) for name, p in module.named_parameters()}
    tensors, out = (
        {name: rs.from_local([x], mesh, [rs.Shard(0)]) for name, x in named}
        for named in (module.named_parameters(), targets.items())
    )
    plan = rs.plan_redistribute(tensors, {name: [rs.Shard(0)] for name in tensors}, out)
    module.weight += 1
    plan.run()
    assert torch.equal(targets["weight"], module.weight)
    if change == "half":
        module.half()
    else:
        MOVES["release"](module.weight) if change == "release" else REBINDS["data"](
            targets["weight"]
        )
    with pytest.raises(ValueError, match="tensor 'weight' has changed"):
        plan.run()


@pytest.mark.long
def test_the_other_ranks_of_such_a_plan_hear_of_it():
    def main(g):
        t = torch.ones(4)
        tensors = {"w": rs.from_local(t, rs.Mesh(g), [rs.Shard(0)])}
        plan = rs.plan_redistribute(tensors, {"w": [rs.Replicate()]})
        if g.rank == 1:
            t.untyped_storage().resize_(0)
        with pytest.raises(
            rs.MismatchError if g.rank == 0 else ValueError, match="'w' has changed"
        ):
            plan.run()
        return g.all_reduce(np.ones(1)).item()

    assert rs.spawn(main, 2) == [2, 2]


@ON_BOTH
@pytest.mark.parametrize("change", ["bfloat16", "share_memory"])
@pytest.mark.parametrize("operand", ["weight", "view", "buffer"])
def test_a_fused_function_follows_the_tensors_that_it_captures(device, change, operand):
    m = torch.nn.Linear(2048, 2048, device=device).requires_grad_(False)
    m.register_buffer("buffer", m.weight + 1)

    def function(x):
        return x * (m.weight.T if operand == "view" else getattr(m, operand))

    fused, x = rs.fuse(function), torch.randn(2048, device=device)
    fused(x), fused(x), fused(x[None])
    getattr(m, change)()
    m.weight += 1
    m.buffer += 1
    _ = reuse_freed_memory(device)
    assert torch.equal(fused(x), function(x))


@pytest.mark.cuda
def test_a_released_storage_is_not_reused_under_a_stream_of_ours():
    t, side = values("cuda"), rs.Stream("cuda:0")
    view = rs.asarray(t)
    view.clone()  # loading the kernel would wait for the GPU
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(side.native_handle)):
        torch.cuda._sleep(10**9)
    with side:
        copy = view.clone()
    MOVES["release"](t)
    _ = reuse_freed_memory("cuda")
    side.synchronize()
    assert np.array_equal(copy.numpy(), values())


def jit_trace(function, x):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    return torch.jit.trace(function, x, check_trace=False)


TRACERS = {
    "jit": jit_trace,
    "make_fx": lambda f, x: make_fx(f)(x),
    "pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
}
OPS = {
    "pad": lambda x: rs.pad(x, (1, 0)),
    "fuse": rs.fuse(lambda x: x * 2),
    "asarray": lambda x: torch.from_dlpack(rs.asarray(x).clone()),
}
ignore_deprecation = pytest.mark.filterwarnings("ignore:.*torch.jit")


@ignore_deprecation
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_gets_no_frozen_result(tracer, op):
    def function(x):
        return OPS[op](x) + 1

    if op == "asarray":
        with pytest.raises(ValueError, match="PyTorch is tracing"):
            TRACERS[tracer](function, torch.ones(3))
    else:
        x = torch.arange(3.0)
        assert torch.equal(TRACERS[tracer](function, torch.ones(3))(x), function(x))


@ignore_deprecation
@pytest.mark.parametrize("tracer", TRACERS)
def test_custom_ops_are_traced_rightly(tracer):
    def function(x):
        return torch.ops.restride.asynchronous_complete_cumsum(x)

    traced = TRACERS[tracer](function, torch.tensor([1, 1, 1]))
    assert traced(torch.tensor([2, 0, 3])).tolist() == [0, 2, 2, 5]


class Padded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return OPS["pad"](x)

    @staticmethod
    def jvp(ctx, tangent):
        return OPS["pad"](tangent)


@ignore_deprecation
def test_an_autograd_function_works_under_jit_and_forward_mode():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.tensor([3.0, 4]))
        assert forward_ad.unpack_dual(Padded.apply(dual)).tangent.tolist() == [0, 3, 4]
    traced = jit_trace(lambda x: Padded.apply(x), torch.ones(2))
    assert traced(torch.tensor([3.0, 4])).tolist() == [0, 3, 4]


@ignore_deprecation
@pytest.mark.parametrize("op", ["pad", "fuse"])
def test_a_tangent_goes_through_what_pytorch_has_too(op):
    x, tangent = torch.ones(3), torch.arange(3.0)
    with forward_ad.dual_level():
        result = forward_ad.unpack_dual(OPS[op](forward_ad.make_dual(x, tangent)))
    expected = OPS[op](x), OPS[op](tangent)
    torch.testing.assert_close(tuple(result), expected)
    torch.testing.assert_close(torch.func.jvp(OPS[op], (x,), (tangent,)), expected)


@ignore_deprecation
@pytest.mark.parametrize("op", ["asarray", "custom op"])
def test_no_tangent_is_dropped(op):
    def custom(x):
        return torch.ops.restride.jagged_to_padded_dense(x[:, None], [torch.tensor([0, 3])], [4])

    function, x = OPS.get(op, custom), torch.ones(3)
    expected = function(x)
    with forward_ad.dual_level():
        assert torch.equal(function(x), expected)
        with pytest.raises(ValueError, match="tangent"):
            function(forward_ad.make_dual(x, x))
    with pytest.raises((ValueError, RuntimeError)):
        torch.func.jvp(function, (x,), (x,))
