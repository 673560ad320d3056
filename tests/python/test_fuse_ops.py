"""Every op that `rs.fuse` takes, on the samples of PyTorch's own tests."""

import re
from collections import Counter

import pytest
import torch

from op_samples import compare_samples, op_infos
from restride.torch.compile._expansions import expansion_of
from restride.torch.compile._rules import rule_for

pytestmark = pytest.mark.filterwarnings("ignore")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# OpInfo's names. These take all their samples, but for REFUSED.
VIEWS = """alias_copy as_strided atleast_3d broadcast_to chunk contiguous diagonal expand flatten mT
    movedim narrow permute real reshape select split split_with_sizes squeeze t transpose unbind
    unflatten unfold unsqueeze view view_as_complex view_as_real""".split()
POINTWISE = """abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp cos cosh
    div.floor_rounding div.no_rounding_mode div.trunc_rounding eq erf exp exp2 expm1 floor fmax fmin
    fmod frac ge gt isfinite isinf isnan le lerp log log10 log1p log2 logical_and logical_not
    logical_or logical_xor lt masked_fill maximum minimum mul nan_to_num ne neg polar pow reciprocal
    remainder round rsqrt rsub sigmoid sign sin sinh sqrt square sub tan tanh trunc where""".split()
COPIES = """arange bfloat16 cat clone constant_pad_nd diagonal_scatter empty_like fill flip full
    full_like new_zeros ones_like repeat roll select_scatter slice_scatter stack tile tril triu
    zeros""".split()
REDUCTIONS = """all amax amin aminmax any argmax argmin log_softmax logsumexp max.reduction_with_dim
    mean softmax std sum var var_mean""".split()
FUNCTIONAL = """elu gelu glu hardsigmoid hardswish hardtanh layer_norm leaky_relu logsigmoid mish
    pad.circular pad.constant pad.reflect pad.replicate pixel_shuffle pixel_unshuffle relu rms_norm
    silu softplus""".split()
TAKEN = [*VIEWS, *POINTWISE, *COPIES, *REDUCTIONS, *(f"nn.functional.{x}" for x in FUNCTIONAL)]
WAYS = [
    (torch.float32, "plain"),
    (torch.bfloat16, "plain"),
    (torch.int32, "plain"),
    (torch.float32, "in place"),
    (torch.float64, "gradients"),
]


# They change an argument's shape, take a size from a tensor's values, or need complex math.
REFUSED = re.compile(r"fuse: (\w+_ is not|narrow .* _local_scalar_dense|sgn of complex)")
# PyTorch's own slope is a float32: hardswish's on CUDA only.
LESS_EXACT = {("nn.functional.hardsigmoid", device) for device in ("cpu", "cuda")}
LESS_EXACT |= {("nn.functional.hardswish", "cuda")}


def refusals(counts):
    return [key for key in counts if key != "compared" and not REFUSED.match(key)]


def counts_of(names, ways, device, most):
    counts = Counter()
    for name in names:
        for dtype, way in ways:
            own = torch.float32 if way == "gradients" and (name, device) in LESS_EXACT else dtype
            counts += compare_samples(name, own, device, way, most)
    return counts


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TAKEN)
def test_all_samples_of_each_op(name, device, record_property):
    counts = counts_of([name], WAYS, device, most=None)
    counts += counts_of([name], [(torch.complex64, "plain")] * ("view_as" in name), device, None)
    record_property("compared", counts["compared"])
    assert not refusals(counts) and counts["compared"] > 0


@pytest.mark.long
@pytest.mark.parametrize("part", range(16))
def test_any_op_is_right_or_refused_by_name(part, record_property):
    # One takes no tensor, and the other reads outside its argument.
    names = sorted(op_infos().keys() - {"broadcast_shapes", "as_strided.partial_views"})
    others = [(dtype, "plain") for dtype in (torch.bool, torch.uint8, torch.complex64)]
    counts = counts_of(names[part::16], WAYS + others, "cpu", most=4)
    record_property("compared", counts["compared"])
    assert counts["compared"] > 100


def test_every_pointwise_op_of_core_aten_is_taken():
    names = torch._C._dispatch_get_all_op_names()
    parts = [name[6:].partition(".") for name in names if name.startswith("aten::")]
    ops = [getattr(getattr(torch.ops.aten, name), form or "default") for name, _, form in parts]
    core = [op for op in ops if {torch.Tag.core, torch.Tag.pointwise} <= set(op.tags)]
    assert len(core) > 70
    assert [op for op in core if not (rule_for(op) or expansion_of(op))] == []
