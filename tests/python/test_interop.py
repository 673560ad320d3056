import gc
import weakref

import numpy as np
import pytest
import torch

import restride as rs
from helpers import DTYPES, assert_same_bits, iota, random_bits


class Producer:
    """An array of a library that restride has never heard of."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class LegacyProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class ArrayApiProducer(Producer):
    def __array_namespace__(self):
        return ArrayApiProducer

    @staticmethod
    def from_dlpack(x):
        return ArrayApiProducer(np.from_dlpack(x))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_passes_both_ways_without_a_copy(dtype):
    array = random_bits((5, 7), dtype)[1:, ::2]
    tensor = rs.asarray(array)
    assert (tensor.dtype, tensor.shape, tensor.strides) == (dtype, (4, 4), (7, 2))
    in_torch = torch.from_dlpack(tensor)
    back = rs.asarray(in_torch).numpy()
    assert in_torch.dtype == getattr(torch, dtype)
    assert tensor.data_ptr() == in_torch.data_ptr() == back.ctypes.data == array.ctypes.data
    assert_same_bits(back, array)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (np.asarray, np.ndarray),
        (torch.from_numpy, torch.Tensor),
        (rs.asarray, rs.Tensor),
        (Producer, rs.Tensor),
        (LegacyProducer, rs.Tensor),
        (ArrayApiProducer, ArrayApiProducer),
    ],
)
def test_results_are_of_the_kind_given(make, kind):
    array = iota(2, 3)
    x = make(array)
    assert rs.asarray(x).data_ptr() == array.ctypes.data
    sharded = rs.distribute(x, rs.Mesh(["cpu"]), [rs.Shard(0)])
    for result in (
        rs.contiguous(x),
        rs.pad(x, (0, 0)),
        rs.cat([x]),
        rs.reduce([x]),
        sharded.full(),
        sharded.local(0),
    ):
        assert type(result) is kind
        assert_same_bits(rs.asarray(result).numpy(), array)


@pytest.mark.parametrize("make", [np.asarray, Producer, LegacyProducer, torch.from_numpy])
@pytest.mark.parametrize(
    "export", [np.asarray, np.from_dlpack, torch.from_dlpack, lambda t: t.__dlpack__()]
)
def test_memory_lives_exactly_as_long_as_its_last_view(make, export):
    array = iota(6).copy()
    watch = weakref.ref(array)
    view = export(rs.asarray(make(array))[2:])
    del array
    gc.collect()
    assert watch() is not None
    del view
    gc.collect()
    assert watch() is None


def test_read_only_survives_the_round_trip():
    array = iota(4)
    array.flags.writeable = False
    for tensor in (rs.asarray(array), rs.asarray(Producer(array))):
        assert tensor.read_only
        assert not tensor.numpy().flags.writeable
        assert not np.from_dlpack(tensor).flags.writeable
        with pytest.raises(BufferError, match="read-only"):
            tensor.__dlpack__()
        with pytest.raises(ValueError, match="read-only"):
            tensor[1:].fill_(0)


def test_dlpack_options():
    tensor = rs.asarray(iota(4))
    assert not np.shares_memory(np.from_dlpack(tensor, copy=True), tensor.numpy())
    with pytest.raises(BufferError, match="device"):
        tensor.__dlpack__(dl_device=(2, 0))


@pytest.mark.parametrize("shape", [(), (0,), (1, 0, 2)])
def test_scalars_and_empty_tensors(shape):
    x = torch.full(shape, 3.0)
    assert_same_bits(rs.contiguous(x), x)
    assert_same_bits(rs.asarray(x).numpy(), x)


def test_lazy_conjugates_are_read_by_value_and_never_written():
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert rs.contiguous(z.conj()).tolist() == [1 - 2j, 3 + 4j]
    assert rs.contiguous(z.conj().imag).tolist() == [-2, 4]
    for call in (lambda: rs.copy(z.conj(), z.clone()), lambda: rs.asarray(z.conj().imag)):
        with pytest.raises(ValueError, match="resolve_conj"):
            call()


def test_each_tensor_of_a_list_is_read_as_it_would_be_alone():
    z = torch.complex(torch.arange(48.0), -torch.arange(48.0) / 4).view(4, 12)
    odd = [
        *(z.conj()[:, :3], torch._neg_view(z[:, 3:6]), z.T.contiguous().T[:, 5:7], z[:, :0]),
        *(z[:1, 7:9].expand(4, 2), z.to(torch.complex128), z.real, torch.nn.Parameter(z, False)),
    ]
    for x in odd:
        xs = [z[:, 1:3], x, x, z[:, 2::3], z.clone()]
        assert rs.cat(xs, 1).equal(torch.cat(xs, 1))
    deep = list(torch.arange(192.0).view(3, 2, 2, 2, 2, 2, 2))
    assert rs.cat(deep, 5).equal(torch.cat(deep, 5))

    plain, weight, emptied = torch.ones(3), torch.ones(3, requires_grad=True), torch.ones(3)
    assert rs.cat([plain, weight]).requires_grad
    emptied.untyped_storage().resize_(4)
    with pytest.raises(ValueError, match="needs 12 bytes of its storage"):
        rs.cat([plain, emptied])
    with pytest.raises(ValueError, match="cannot share"):
        rs.cat([plain, plain.to("meta")])


def test_autograd_is_never_cut_or_misled_silently():
    weight = torch.nn.Parameter(torch.ones(3))
    with pytest.raises(ValueError, match="requires a gradient"):
        rs.reduce([weight, weight])
    loss = (weight * weight).sum()
    with torch.no_grad():
        rs.copy(weight, torch.arange(3))
    assert weight.tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert rs.copy(torch.zeros(3), weight).tolist() == [0, 1, 2]


class Wrapper(torch.Tensor):
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4,), strides=(1,), storage_offset=2)

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: iota(4).astype(">f4"), ValueError, "byte order"),
        (lambda: np.array(["a"]), ValueError, "dtype <U1"),
        (lambda: np.zeros(2, np.longdouble), ValueError, "not supported"),
        (lambda: np.zeros(3, "f4,i1")["f0"], ValueError, "stride of 5 bytes"),
        (lambda: np.zeros((1,) * 17), ValueError, "17 dimensions"),
        (lambda: torch.zeros((1,) * 17), ValueError, "17 dimensions"),
        (lambda: torch.zeros(3, device="meta"), ValueError, "cannot share"),
        (lambda: torch.zeros(3).to_sparse(), ValueError, "cannot share"),
        (Wrapper, TypeError, "plain torch.Tensor"),
    ],
)
def test_what_cannot_be_viewed_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        rs.contiguous(make())
