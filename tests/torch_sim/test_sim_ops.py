"""Ops on the sim device, beside PyTorch's on the CPU."""

import json
import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import restride as rs
import restride.torch as rst

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
]


def values(*shape, dtype=torch.float32, start=1):
    x = torch.arange(start, start + math.prod(shape)).view(shape) * 1.375
    if dtype == torch.bool:
        return x.int() % 3 == 0
    return torch.complex(x, 2 - x) if dtype.is_complex else x.to(dtype)


OWN = {
    "clone": lambda a, b: a.mT.clone(),
    "contiguous": lambda a, b: a.permute(2, 0, 1).contiguous(),
    "cast": lambda a, b: a[:, ::2].to(torch.complex128),
    "copy_": lambda a, b: a[1:].copy_(b[:1]),
    "fill_": lambda a, b: (a[..., 1].fill_(3), a)[1],
    "zero_": lambda a, b: (a[:, 1].zero_(), a)[1],
    "add": lambda a, b: a + b[0],
    "add_": lambda a, b: a.add_(b),
    "sub": lambda a, b: a - b,
    "sub_": lambda a, b: a.sub_(2),
    "mul": lambda a, b: a.mT * b.mT,
    "mul_": lambda a, b: a.mul_(b[:, :1]),
    "div": lambda a, b: a / b,
    "div_": lambda a, b: a.div_(4),
    "abs": lambda a, b: a.mT.abs(),
    "abs_": lambda a, b: a.abs_(),
    "cat": lambda a, b: torch.cat([a, b[:, 1:]], 1),
    "pad": lambda a, b: functional.pad(a, (2, -1, 0, 1), value=1),
}
OTHERS = {
    "views": lambda a, b: a.view(6, 4).unfold(1, 2, 1).as_strided((2, 2), (1, 5), 3) + 0,
    "as_complex": lambda a, b: torch.view_as_complex(a.view(-1, 2)).conj().clone(),
    "as_real": lambda a, b: torch.view_as_real(a).sum(-1),
    "resize_": lambda a, b: a.resize_(5, 8).view(-1)[:24],
    "resize_as_": lambda a, b: a.resize_as_(b[0]),
    "and_resize": lambda a, b: (
        torch._copy_from_and_resize(a, b[:0].clone()) if a.is_sim else a.clone()
    ),
    "alpha": lambda a, b: torch.add(a, b, alpha=3),
    "promotion": lambda a, b: a * 0.5 + b.sum(),
    "out_resized": lambda a, b: torch.mul(a, b, out=b.new_empty(0)),
    "matmul": lambda a, b: a @ b.mT,
    "two_results": lambda a, b: a.sort(1, descending=True),
    "size_by_data": lambda a, b: a[a != b.flip(0)],
    "host_indices": lambda a, b: a[torch.tensor([1, 0]), :, [3, 1]],
    "host_scalar": lambda a, b: a * torch.tensor(2),
    "list": lambda a, b: torch._foreach_add([a, b], [b, a]),
    "many_dimensions": lambda a, b: a.view([2, 3, 4] + [1] * 15).transpose(0, 2).contiguous() + 1,
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OWN | OTHERS)
def test_an_op_gives_the_cpus_result_or_its_error(sim, name, dtype):
    op = (OWN | OTHERS)[name]
    inputs = [values(2, 3, 4, dtype=dtype, start=start) for start in (1, 30)]
    on_device = [x.to("sim:1") for x in inputs]
    try:
        expected = op(*inputs)
    except (RuntimeError, TypeError) as error:
        assert dtype != torch.float32 or name == "as_real"
        with pytest.raises(type(error)):
            op(*on_device)
        return
    actual = op(*on_device)
    exact = {} if dtype.is_complex else {"rtol": 0, "atol": 0}
    assert_close(actual, expected, check_device=False, check_stride=True, equal_nan=True, **exact)
    for x in actual if isinstance(actual, tuple) else [actual]:
        assert x.device == torch.device("sim:1")


@pytest.mark.parametrize("name", [*OWN, "matmul"])
def test_restrides_kernels_wait_in_the_stream_and_pytorchs_run_at_once(name):
    """So only the former leave stale data to a host that does not wait."""
    with pytest.raises(rs.RaceError), rst.simulate(1, max_delay=60):
        a, b = (values(2, 3, 4, start=start).to("sim") for start in (-5, 30))
        seen = torch.zeros(1, pin_memory=True)
        seen.copy_(b[0, 0, :1], non_blocking=True)
        (OWN | OTHERS)[name](a, b)
        has_run = seen.item() != 0
    assert has_run == (name == "matmul")


def test_the_trace_names_pytorchs_ops(tmp_path):
    with rst.simulate(1, trace=tmp_path / "trace.json"):
        torch.ones(4, device="sim").cumsum(0)
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert {"fill", "cumsum"} <= {event["name"] for event in trace["traceEvents"]}


@pytest.mark.parametrize("other", ["cpu", "sim:0"])
@pytest.mark.parametrize(
    "op", [torch.add, torch.mm, torch.maximum, torch.Tensor.mul_, lambda a, b: torch.cat([a, b])]
)
def test_mixed_devices_raise(sim, op, other):
    a, b = torch.ones(2, 2, device="sim:1"), torch.ones(2, 2, device=other)
    for pair in ((a, b), (b, a)):
        with pytest.raises(RuntimeError, match=r"same device|expected device"):
            op(*pair)
    assert a.tolist() == b.tolist() == [[1, 1], [1, 1]]


def test_bad_arguments_raise_and_change_nothing(sim):
    x = values(4).to("sim:0")
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].copy_(x[:-1])
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:1].expand(4).add_(x + 1)
    with pytest.raises(RuntimeError, match="size"):
        x.copy_(torch.ones(3))
    with pytest.raises(IndexError, match="out of bounds"):
        x[torch.tensor([4])]
    with pytest.raises(NotImplementedError, match="no sparse"):
        x.to_sparse()
    assert torch.equal(x.cpu(), values(4))
    x.untyped_storage().resize_(4)
    for op in (torch.sin, torch.clone, torch.Tensor.cpu):
        with pytest.raises(RuntimeError, match=r"allocated memory|out of bounds for storage"):
            op(x)


def test_any_byte_but_zero_is_true(sim):
    flags = torch.tensor([0, 2, 128, 255], dtype=torch.uint8).to("sim").view(torch.bool)
    assert (flags * flags.flip(0)).int().tolist() == [0, 1, 1, 0]
    for result in (flags + flags, flags.float(), flags.clone()):
        assert result.int().tolist() == [0, 1, 1, 1]


def test_restrides_functions_take_sim_tensors_on_pytorchs_stream(sim):
    with torch.Stream("sim:1"):
        x = values(2, 3).to("sim:1").sin()
        padded = rs.pad(x.T, (1, 0))
        assert padded.device == x.device
        assert torch.equal(padded.cpu(), functional.pad(values(2, 3).sin().T, (1, 0)))
    pieces = rs.all_gather([torch.full((2,), i, device=f"sim:{i}") for i in range(2)], 0)
    assert [(x.device.index, x.tolist()) for x in pieces] == [(i, [0, 0, 1, 1]) for i in range(2)]


def test_a_device_without_fp64_only_copies_it():
    with rst.simulate(1, has_fp64=False):
        x = values(3, dtype=torch.float64).to("sim")
        assert torch.equal(x.clone().cpu(), values(3, dtype=torch.float64))
        for op in (torch.sin, torch.abs):
            with pytest.raises(RuntimeError, match="fp64"):
                op(x)
