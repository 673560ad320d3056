"""rs.fuse against PyTorch."""

import re
import threading

import einops
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import restride as rs
from helpers import assert_same_bits, iota
from on_devices import CUDA, hostile_devices, put
from programs import AliasingProgram, Program
from restride._bench.fused import rope
from restride.torch.compile import _function


def tensor(*shape, dtype=torch.float32):
    return torch.from_numpy(iota(*shape)).to(dtype)


def check_program(seed, place=lambda x: x, scale=1):
    program = Program(seed, scale)
    before = [x.clone() for x in program.inputs]
    results = rs.fuse(program)(*map(place, program.inputs))
    tolerance = 0 if program.is_exact else 4 * torch.finfo(program.dtype).eps
    for result, expected in zip(results, program.expected(), strict=True):
        result = torch.from_dlpack(rs.asarray(result, "cpu"))
        torch.testing.assert_close(
            result,
            expected,
            rtol=tolerance,
            atol=tolerance / 4,
            equal_nan=True,
            msg=lambda text: f"seed {seed}: {text}",
        )
    for x, original in zip(program.inputs, before, strict=True):
        assert_same_bits(x, original)
    return len(results)


def check_aliasing_program(seed):
    """Gives the number of tensors compared."""
    program = AliasingProgram(seed)

    def outcome(function):
        inputs = program.inputs()
        tensors = [*inputs, *function(*inputs)]
        seen = [[x.clone() for x in tensors]]
        for x in tensors:  # a write to each shows in the same others
            if x.numel():
                x[(0,) * x.ndim] += 1
            seen.append([x.clone() for x in tensors])
        return seen, [[x is y for x in inputs] for y in tensors]

    ours, theirs = outcome(rs.fuse(program)), outcome(program)
    torch.testing.assert_close(
        ours, theirs, rtol=0, atol=0, msg=lambda text: f"seed {seed}: {text}"
    )
    return len(ours[0][0])


@pytest.fixture
def one_length(monkeypatch):
    """Tracing for all other lengths too would take most of the time."""
    monkeypatch.setattr(_function, "MOST_RECORDINGS", 0)


def sampled(firsts):
    return [
        pytest.param(first, marks=[pytest.mark.long] * (i > 0)) for i, first in enumerate(firsts)
    ]


@pytest.mark.parametrize("first", sampled(range(0, 2000, 100)))
@pytest.mark.parametrize("kind", [Program, AliasingProgram])
def test_generated_programs(kind, first, one_length):
    check = check_program if kind is Program else check_aliasing_program
    assert sum(map(check, range(first, first + 100))) > 150


@pytest.mark.parametrize(
    ("scale", "count"), [(10, 40), (400, 6), pytest.param(400, 20, marks=pytest.mark.long)]
)
def test_generated_programs_large_enough_for_tiles_and_threads(scale, count, one_length):
    for seed in range(count):
        check_program(seed, scale=scale)


@pytest.mark.parametrize("wiring", ["none", CUDA])
@pytest.mark.parametrize("first", sampled(range(2000, 2150, 25)))
def test_generated_programs_on_a_device(wiring, first, one_length):
    with hostile_devices(wiring, 2) as devices:
        for seed in range(first, first + 25):
            check_program(seed, lambda x: put(x, devices[1]), scale=400 if seed % 5 == 0 else 1)


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(variant, id=variant.name, marks=[pytest.mark.long] * (i not in (1, 2, 3)))
        for i, variant in enumerate(rope.VARIANTS)
    ],
)
def test_rope_variants_are_one_pass_each_way_and_match_autograd(variant):
    inputs = variant.inputs(tokens=24)
    wide = [x.double().requires_grad_() for x in inputs]
    forward = rs.fuse(variant.forward)
    results = forward(*inputs)
    for result, expected in zip(
        results, variant.forward(*[x.float() for x in inputs]), strict=True
    ):
        torch.testing.assert_close(
            result, expected.bfloat16(), rtol=2**-7, atol=2**-7 if variant.theta else 0
        )
    assert forward.explain(*inputs).passes == 1

    gradients = [torch.randn_like(result) for result in results]
    arguments = variant.backward_inputs(inputs, gradients)
    backward = rs.fuse(variant.backward)
    ours = backward(*arguments)
    theirs = torch.autograd.grad(
        variant.forward(*wide), wide[: len(ours)], [g.double() for g in gradients]
    )
    for result, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(
            result.double(), expected, rtol=2**-7, atol=2**-5 if variant.theta else 1e-4
        )
    assert backward.explain(*arguments).passes == 1


def test_fills_go_through_later_math():
    result = rs.fuse(lambda x: rs.exp(rs.pad(x, (1, 2))))(np.float32([[1]]))
    np.testing.assert_allclose(result, [[1, np.e, 1, 1]], rtol=1e-6)


def test_half_types_round_once_and_at_each_cast():
    x = torch.tensor([256.0], dtype=torch.bfloat16)
    assert rs.fuse(lambda x: x + 1 + 1)(x).item() == 258
    assert rs.fuse(lambda x: (x.float() + 1).to(x.dtype) + 1)(x).item() == 256


def test_explain_counts_and_gives_reasons():
    f = rs.fuse(lambda x: rs.pad(x[:, 1:-3] * 2, (4, 4)))
    explanation = f.explain(rs.zeros((8, 12)))
    assert (explanation.passes, explanation.moves, explanation.launches) == (1, 3, 1)
    assert explanation.bytes == 4 * 8 * (8 + 16)
    assert explanation.widths == [[4], [4, 1], [4]]
    assert "load  input 0 at +1: width 1, limited by its address; can be shifted" in str(
        explanation
    )


@pytest.mark.parametrize(
    ("shape", "pads", "extent"),
    [
        ((4, 8, 16), [(4, 2)], 2),
        ((4, 8, 16), [(32, 32)], 16),
        ((4, 8, 16), [(-8, -8)], 0),
        ((4, 8, 16), [(0, 0, -2, -2)], 32),
        ((4, 8, 8), [(24, 24)], 8),
        ((4, 8, 32), [(8, 8, 4, 4)], 8),
        ((4, 8, 36), [(-6, -6), (9, 9)], 3),
        ((4, 8, 36), [(-9, -9), (-9, -9)], 0),
    ],
)
def test_explain_shows_the_inner_extent(shape, pads, extent):
    def fn(x):
        for amounts in pads:
            x = F.pad(x, amounts)
        return x

    explanation = rs.fuse(fn).explain(tensor(*shape))
    assert explanation.inner_extent == extent
    assert f"contiguous inner extent {extent}" in str(explanation)


def test_widths_follow_each_calls_addresses():
    f = rs.fuse(lambda x: x + 1)
    base = rs.asarray(iota(40)).clone()
    assert [f.explain(base[i : i + 8]).widths for i in (0, 1, 2, 4)] == [
        [[4, w]] for w in (4, 1, 2, 4)
    ]


def blur(x):
    for _ in range(8):
        p = F.pad(x, (1, 1, 1, 1))
        x = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]
    return x


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (
            lambda x: (x.T + 1).reshape(311, 307).T * 2,
            r"its reshape to \(311, 307\) cannot be a view",
        ),
        (blur, "regions|recomputed"),
    ],
)
def test_what_cannot_be_one_pass_is_materialized_and_explained(fn, reason):
    x = tensor(311, 307, dtype=torch.int64)
    assert_same_bits(rs.fuse(fn)(x), fn(x))
    explanation = rs.fuse(fn).explain(x)
    assert 1 < explanation.passes <= 8
    assert re.search(f"is materialized: .*({reason})", str(explanation))


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, rs.asarray])
def test_results_are_of_the_kind_given_and_alias_only_as_plain_views(convert):
    base = iota(2, 3)
    x = convert(base)
    f = rs.fuse(
        lambda x: (
            x.T[1:],
            rs.pad(x, (0, 0)),
            rs.cat([x]),
            x * 1,
            rs.contiguous(x),
        )
    )
    view, *copies = results = f(x)
    assert type(results) is tuple and {type(result) for result in results} == {type(x)}
    base += 10
    assert np.asarray(view).tolist() == base.T[1:].tolist()
    assert all(np.asarray(copy).tolist() == iota(2, 3).tolist() for copy in copies)


def test_a_view_keeps_its_input_alive_and_suits_its_library():
    view = rs.fuse(lambda x: x[1:])(iota(100_000))
    np.ones(100_000, np.float32)
    assert_same_bits(view, iota(100_000)[1:])
    assert rs.fuse(lambda x: x.flip(0))(tensor(3)).tolist() == [2, 1, 0]


def test_out_takes_any_layout_and_may_be_an_input():
    f = rs.fuse(lambda a, b: (a + b.T, a - b))
    a, b = iota(300, 300), iota(300, 300) * 3
    expected = a + b.T, a - b
    out = [b.T, a]
    assert "overlap an input" in str(f.explain(a, b, out=out))
    assert f(a, b, out=out) is out
    assert_same_bits(b.T, expected[0])
    assert_same_bits(a, expected[1])


def test_writes_inside_the_function_reach_the_input_and_its_views():
    def fn(x):
        row = x[1]
        x[:, ::2] = 7
        x.T[1].mul_(row[0])
        return row + 0

    ours, theirs = tensor(3, 5), tensor(3, 5)
    version = ours._version
    assert_same_bits(rs.fuse(fn)(ours), fn(theirs))
    assert_same_bits(ours, theirs)
    assert ours._version > version


def test_a_write_that_another_input_would_miss_is_refused():
    f = rs.fuse(lambda a, b: (a.add_(1), b * 2))
    x = iota(4)
    with pytest.raises(ValueError, match="writes to input 0 and then uses another tensor"):
        f(x[:2], x[1:3])
    assert_same_bits(x, iota(4))
    assert f(x[:2], x[2:])[1].tolist() == [4, 6]


def test_other_arguments_are_part_of_the_key_and_captured_tensors_are_read_each_time():
    table = tensor(3)

    @rs.fuse
    def f(xs, scale=1, *, flip=False):
        total = table * xs[0] + xs[1]["bias"] * scale
        return total.flip(0) if flip else total

    xs = [torch.ones(3), {"bias": torch.ones(3)}]
    assert f(xs).tolist() == [1, 2, 3]
    assert f(xs, 2, flip=True).tolist() == [4, 3, 2]
    table += 1
    assert f(xs).tolist() == [2, 3, 4]


def test_fused_functions_nest_and_can_be_methods():
    class Model:
        @rs.fuse
        def double(self, x):
            return x * 2

    outer = rs.fuse(lambda x: Model().double(x) + 1)
    assert outer(iota(3)).tolist() == [1, 3, 5]
    assert outer.explain(iota(3)).passes == 1
    assert Model().double(iota(3)).tolist() == [0, 2, 4]


def test_numpy_spellings():
    def fn(x):
        return np.concatenate([np.sqrt(x), np.where(x > 2, x, np.float32(2) * -x)], axis=1).astype(
            x.dtype
        ) + iota(6)

    assert_same_bits(rs.fuse(fn)(iota(2, 3)), fn(iota(2, 3)))


def test_threads_share_a_function():
    f = rs.fuse(lambda x: rs.pad(x, (1, 0)) * 2)
    sums = {}

    def work(first):
        for n in range(first, 400, 4):
            sums[n] = f(iota(n * 20)).sum(dtype=np.float64)

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sums == {n: n * 20 * (n * 20 - 1) for n in range(400)}


def masked(m, k):
    m &= k


def copy_of_a_transpose(x):
    y = x.T * 2
    y.reshape(-1)[0] = 7
    return y


@pytest.mark.parametrize(
    ("fn", "inputs"),
    [
        (masked, [[True, True], [True, False]]),
        (lambda x, y: torch.add(x, y.byte(), alpha=2), [[0.0], [200]]),
        (lambda x: x.contiguous().mul_(2), [[1.0, 2.0]]),
        (copy_of_a_transpose, [[[1.0, 2.0], [3.0, 4.0]]]),
        (lambda x, b: x + b if torch.is_tensor(b) else x, [[1.0], [2.0]]),
        (lambda x: (x.sum(0), torch.ones(2).add_(x), F.dropout(x, 0.5, False)), [3.0]),
        (lambda x: einops.rearrange(x, "a (b c) -> c (b a)", b=2), [iota(3, 4)]),
        (
            lambda x: einops.repeat(einops.reduce(x, "a (b 2) -> a b", "max"), "a b -> b a 3"),
            [iota(3, 4)],
        ),
    ],
)
def test_it_means_what_pytorch_means(fn, inputs):
    ours, theirs = ([torch.tensor(x) for x in inputs] for _ in range(2))
    torch.testing.assert_close((rs.fuse(fn)(*ours), ours), (fn(*theirs), theirs))


def test_results_are_row_major_unless_a_memory_format_is_asked_for():
    x = tensor(2, 3, 4, 5)
    last = rs.fuse(lambda x: (x * 2).contiguous(memory_format=torch.channels_last))(x)
    assert last.stride() == (60, 1, 15, 3) and torch.equal(last, x * 2)
    assert rs.fuse(lambda x: x + 1)(last).is_contiguous()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: rs.pad(x, (2, -5), 7),
        lambda x: rs.pad(x, (1, 2, 1, 0), mode="circular"),
        lambda x: rs.contiguous(x.T, "float16"),
        lambda x: rs.stack([x, rs.roll(x, 1), rs.repeat(x[:1], 3, 1)], 1),
        lambda x: rs.where(rs.gt(x, 3), rs.div(1, x), rs.sub(2, x)),
        lambda x: rs.sum(x, 1, True) + rs.amax(x) + rs.var(rs.sqrt(x), 0, correction=0),
        lambda x: rs.minimum(rs.gelu(x), 2.5),
        lambda x: rs.copy(rs.neg(x), x[1]),
        lambda x: rs.add(x, 1, out=x),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_restrides_functions_mean_what_they_do_unfused(fn, dtype):
    ours, theirs = tensor(3, 4, dtype=dtype), tensor(3, 4, dtype=dtype)
    torch.testing.assert_close((rs.fuse(fn)(ours), ours), (fn(theirs), theirs))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x @ x, "matmul is not supported"),
        (lambda x: x.cumsum(0), "cumsum is not supported"),
        (lambda x: F.dropout(x, 0.5), "dropout"),
        (lambda x: x.tensor_split(x[0].long()), "tensor_split is data-dependent"),
        (lambda x: x.to("meta"), "has no memory"),
        (lambda x: rs.reduce([x, x]), "reduce: it is not supported"),
        (lambda x: x if x.sum() > 0 else -x, r"a branch on a tensor \(bool\) is data-dependent"),
        (lambda x: x * x[0, 0].item(), "item is data-dependent"),
        (lambda x: x[x > 0], "indexing by a tensor is data-dependent"),
        (lambda x: x.expand(2, 3, 3).add_(1), "overlaps itself"),
        (lambda x: x[0].add_(x), r"the tensor, float32 \(3,\), cannot hold it"),
    ],
)
def test_errors_name_what_is_unsupported_and_change_nothing(fn, message):
    x = tensor(3, 3)
    with pytest.raises(ValueError, match=message):
        rs.fuse(lambda x: fn(x.add_(1)))(x)
    assert_same_bits(x, tensor(3, 3))


def test_bad_calls():
    f, x, kept = rs.fuse(lambda x: -x), iota(3), []
    rs.fuse(kept.append)(x)
    for call, error, message in [
        (lambda: rs.fuse(3), TypeError, "must be a function"),
        (lambda: f(3), ValueError, "got no tensor"),
        (lambda: f(x, out=iota(4)), ValueError, r"out has shape \(4,\)"),
        (lambda: f(x, out=(x, x)), ValueError, "out has 2 tensors; there are 1 results"),
        (lambda: rs.fuse(lambda x: {"y": x})(x), TypeError, "a result has type dict"),
        (lambda: rs.fuse(lambda x: x + kept[0])(x), ValueError, "kept from another call"),
    ]:
        with pytest.raises(error, match=message):
            call()
    with rs.simulate(2), pytest.raises(ValueError, match="tensors are on sim:1 and cpu"):
        rs.fuse(lambda a, b: a + b)(rs.asarray(x, "sim:1"), x)
