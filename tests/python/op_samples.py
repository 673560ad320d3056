"""Comparing a fused op with the op itself, on the samples of PyTorch's own tests (OpInfo)."""

import functools
from collections import Counter

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import restride as rs

HALVES = (torch.float16, torch.bfloat16)


@functools.cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def _tensors(value):
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def _twin(x):
    """With the same strides, in a storage of its own."""
    if x.layout != torch.strided or x.is_conj() or x.is_neg():
        return x.detach().clone()
    storage = x.untyped_storage().clone()
    twin = x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
    return twin.requires_grad_(x.requires_grad)


def _shared(results, inputs):
    return [
        [
            x.numel() > 0 and x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
            for y in inputs
        ]
        for x in results
    ]


def _assert_close(ours, theirs, wide, slack=1):
    """Narrow floats round once, so they may be nearer to the `wide` result than to PyTorch's."""
    assert (ours.dtype, ours.shape, ours.device) == (theirs.dtype, theirs.shape, theirs.device)
    if not (ours.is_floating_point() or ours.is_complex()):
        torch.testing.assert_close(ours, theirs)
        return
    finite = theirs[theirs.isfinite()].abs()
    size = max(float(finite.max()), 1) if finite.numel() else 1
    error = slack * torch.finfo(ours.dtype).eps * (2 if ours.dtype in HALVES else 32)
    close = functools.partial(
        torch.isclose, rtol=error, atol=error * min(size, 100) / 4, equal_nan=True
    )
    if wide is not None and wide.shape == ours.shape:
        theirs = torch.where(close(ours, wide.to(ours.dtype)), ours, theirs)
    assert close(ours, theirs).all(), f"{ours} is not {theirs}"


def _gradients(results, inputs):
    generator = torch.Generator().manual_seed(0)
    results = [x for x in results if x.requires_grad]
    tangents = [torch.randn(x.shape, generator=generator).to(x) for x in results]
    inputs = [x for x in inputs if x.requires_grad]
    if not results:
        return []
    return torch.autograd.grad(results, inputs, tangents, materialize_grads=True)


def compare(op, sample, fuse=rs.fuse, has_values=True):
    """Results, writes, aliasing and gradients. Gives the number of tensors compared."""
    leaves, spec = tree_flatten(([sample.input, *sample.args], sample.kwargs))

    def function(*tensors):
        given = iter(tensors)
        own = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
        args, kwargs = tree_unflatten(own, spec)
        return _tensors(op(*args, **kwargs))

    tensors = _tensors(leaves) or [torch.zeros(1, device=sample.kwargs.get("device"))]
    theirs_given, ours_given = ([_twin(x) for x in tensors] for _ in range(2))
    versions = [x._version for x in theirs_given]
    try:
        theirs = function(*theirs_given)
        their_gradients = _gradients(theirs, theirs_given)
    except Exception:
        return 0  # such as an op in place whose result would need another shape
    wide = [None] * len(theirs)
    if any(x.dtype in HALVES for x in tensors):
        wide = function(*tree_map_only(torch.Tensor, _widened, [_twin(x) for x in tensors]))
    ours = fuse(function)(*ours_given)
    assert _shared(ours, ours_given) == _shared(theirs, theirs_given)
    assert [x.requires_grad for x in ours] == [x.requires_grad for x in theirs]
    for own, other, exact in zip(ours, theirs, wide, strict=True):
        _assert_close(*((own, other) if has_values else (own.zero_(), other.zero_())), exact)
    for own, other, version in zip(ours_given, theirs_given, versions, strict=True):
        if other._version != version:
            _assert_close(own, other, wide[0])
        else:
            torch.testing.assert_close(own, other, rtol=0, atol=0, equal_nan=True)
    for own, other in zip(_gradients(ours, ours_given), their_gradients, strict=True):
        _assert_close(own, other, None, slack=64)
    return len(ours) + len(their_gradients)


def _widened(x):
    return x.float() if x.dtype in HALVES else x


def _stays_on(device, sample):
    """A fused function has one device, and a few of CUDA's samples also use the CPU."""
    places = [x.device for x in _tensors(sample.args)] + [sample.kwargs.get("device") or device]
    return all(torch.device(place).type == torch.device(device).type for place in places)


def compare_samples(name, dtype, device="cpu", way="plain", most=None):
    """`way` is "plain", "in place" or "gradients". Counts comparisons, and each refusal."""
    info, counts = op_infos()[name], Counter()
    op = info.inplace_variant if way == "in place" else info.op
    supported = info.supported_backward_dtypes if way == "gradients" else info.supported_dtypes
    if (
        op is None
        or dtype not in supported(device)
        or (way == "gradients" and not info.supports_autograd)
    ):
        return counts
    torch.manual_seed(0)
    samples = info.sample_inputs(device, dtype, requires_grad=way == "gradients")
    samples = [sample for sample in samples if _stays_on(device, sample)]
    for sample in samples[:: -(len(samples) // most + 1) if most else 1]:
        try:
            counts["compared"] += compare(op, sample, has_values="empty" not in name)
        except ValueError as error:
            if not str(error).startswith(("fuse: ", "asarray: ")):
                raise
            counts[str(error).partition(";")[0]] += 1
        except AssertionError as error:
            raise AssertionError(f"{name}, {dtype}, {way}, {sample.summary()}: {error}") from None
    return counts
