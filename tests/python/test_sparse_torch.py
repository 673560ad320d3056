"""torch.ops.restride, and restride behind torch.ops.fbgemm."""

import subprocess
import sys

import pytest
import torch

import restride as rs
import restride.torch as rst
from helpers import run_python
from on_devices import CUDA
from restride.torch.sparse import _ops
from sparse_support import (
    FP32,
    INT4,
    INT8,
    LOOKUP,
    NONE,
    SUM,
    assert_same,
    distinct,
    fbgemm_ops,
    ints,
    longs,
    lookup_arguments,
    mapped,
    needs_fbgemm,
)

ops = torch.ops.restride
LENGTHS, OFFSETS, CPU = ints([[1, 0], [2, 1]]), longs([0, 1, 4]), torch.device("cpu")
BUCKETIZE = (ints([2, 1]), ints([7, 1, 13]), True, True, ints([5]), 2, distinct(3))
POOLED = (distinct(2, 3), *map(longs, ([0, 1, 3], [1, 0], [0, 2, 3], [1, 0])))
ROWS = distinct(2, 8) / 3
CODES = rs.sparse.FloatToFusedNBitRowwiseQuantizedSBHalf(ROWS, 8)
TABLE = (
    *lookup_arguments([torch.nn.functional.pad(CODES.roll(4, 1), (0, 4))], [INT8], [8]),
    ints([1, 0, 1]),
    ints([0, 2, 3]),
)
CALLS = [
    ("all_to_one_device", [ROWS, ROWS.T], CPU),
    ("merge_pooled_embeddings", [ROWS, distinct(2, 3)], 2, CPU),
    ("sum_reduce_to_one", [ROWS, ROWS + 1], CPU),
    ("block_bucketize_sparse_features", *BUCKETIZE),
    ("block_bucketize_sparse_features_inference", *BUCKETIZE, None, -1, None, True),
    ("populate_bucketized_permute", ints([2, 1]), ints([1, 0, 1, 1]), ints([1, 0, 1])),
    ("permute_2D_sparse_data", ints([1, 0, 1]), LENGTHS, ints([5, 6, 7, 8]), distinct(4)),
    ("permute_1D_sparse_data", ints([2, 0, 2]), LENGTHS.flatten(), distinct(4), None, 5),
    ("invert_permute", ints([2, 0, 1])),
    ("expand_into_jagged_permute", ints([1, 0]), ints([0, 2, 5]), ints([0, 3, 5]), 5),
    *(
        (f"permute_pooled_embs{x}", *POOLED)
        for x in ("", "_auto_grad", "_split", "_auto_grad_split")
    ),
    *((f"asynchronous_{x}_cumsum", LENGTHS) for x in ("complete", "inclusive", "exclusive")),
    ("segment_sum_csr", 1, ints([0, 1, 3]), LENGTHS.flatten()),
    ("offsets_range", OFFSETS, 6),
    ("jagged_index_select", distinct(3, 2), longs([1, 2]), longs([1, 0, 1])),
    (
        "jagged_index_select_2d_forward",
        distinct(3, 2),
        *map(longs, ([1, 0, 1], [1, 3], [2, 3, 5])),
        5,
    ),
    *((f"jagged_to_padded_dense{x}", distinct(4, 2), [OFFSETS], [2], 9) for x in ("", "_forward")),
    *((f"dense_to_jagged{x}", distinct(2, 3, 2), [OFFSETS]) for x in ("", "_forward")),
    ("bounds_check_indices", longs([9]), ints([0, 3]), ints([0, 2]), 1, longs([0])),
    (LOOKUP, *TABLE, SUM, distinct(3), FP32, None, None, 16),
    (LOOKUP, *TABLE, NONE, None, INT8, None, None, 16),
    *(
        (f"{x}ToFused8BitRowwiseQuantized", ROWS.half() if x == "Half" else ROWS)
        for x in ("Float", "Half", "FloatOrHalf")
    ),
    *(
        (f"{x}ToFusedNBitRowwiseQuantizedSBHalf", ROWS.half() if x == "Half" else ROWS, 4)
        for x in ("Float", "Half", "FloatOrHalf")
    ),
    *((f"Fused8BitRowwiseQuantizedTo{x}", CODES * 0 + 1) for x in ("Float", "Half", "FloatOrHalf")),
    *(
        (f"FusedNBitRowwiseQuantizedSBHalfTo{x}", CODES, 2)
        for x in ("Float", "Half", "FloatOrHalf")
    ),
]
HAVE_GRADIENTS = ("merge_", "permute_", "jagged_", "dense_")
each_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])


@pytest.fixture
def fbgemm():
    yield fbgemm_ops()
    rst.accelerate_fbgemm(False)


@pytest.fixture
def served(monkeypatch):
    """The names of the ops whose kernels restride has run."""
    names = []
    for op in _ops.OPS:
        monkeypatch.setitem(
            vars(op),
            "kernel",
            lambda *args, op=op, run=op.kernel: names.append(op.name) or run(*args),
        )
    return names


def test_every_op_has_a_call_here():
    assert {call[0] for call in CALLS} == {op.name for op in _ops.OPS}
    assert {name for name in vars(rs.sparse) if type(getattr(rs.sparse, name)) is type(rs.pad)} <= {
        call[0] for call in CALLS
    }


@each_call
def test_an_op_has_fbgemms_schema_and_result_and_can_replace_it(fbgemm, served, call):
    name, *arguments = call
    own, other = (str(getattr(x, name).default._schema).partition("::")[2] for x in (ops, fbgemm))
    assert own == other
    expected = getattr(fbgemm, name)(*arguments)
    assert served == []
    assert_same(getattr(ops, name)(*arguments), expected)
    for enabled in (True, False):
        served.clear()
        rst.accelerate_fbgemm(enabled)
        assert_same(getattr(fbgemm, name)(*arguments), expected)
        assert bool(served) == enabled


@each_call
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_fake_kernels_and_gradients_suit_the_real_ones(call, device):
    name, *arguments = call
    arguments = [torch.device(device, 0) if x is CPU and device != "cpu" else x for x in arguments]
    has_gradient = name.startswith(HAVE_GRADIENTS)
    arguments = mapped(
        lambda x: x.to(device, copy=True).requires_grad_(has_gradient and x.is_floating_point()),
        arguments,
    )
    # These give back some of their inputs, as FBGEMM's do.
    checks = ["test_schema"] * (name not in ("all_to_one_device", "dense_to_jagged"))
    checks += ["test_faketensor"] * (name != "all_to_one_device") + ["test_autograd_registration"]
    torch.library.opcheck(getattr(ops, name), tuple(arguments), test_utils=checks)
    if has_gradient:
        precise = mapped(lambda x: x.double() if x.is_floating_point() else x, arguments)
        inputs = []
        mapped(inputs.append, precise)

        def floats_of(*values):
            turns, results = iter(values), []
            mapped(results.append, getattr(ops, name)(*mapped(lambda _: next(turns), precise)))
            return tuple(x for x in results if x.is_floating_point())

        assert torch.autograd.gradcheck(floats_of, inputs, nondet_tol=1e-12)


def test_compile_traces_through_them():
    def forward(picks, lengths, ids, table):
        lengths, ids, _ = ops.permute_2D_sparse_data(picks, lengths, ids)
        offsets = ops.asynchronous_complete_cumsum(lengths.flatten())
        ops.bounds_check_indices(torch.tensor([2]), ids, offsets, 2, torch.tensor([0]))
        rows = getattr(ops, LOOKUP)(*table, ids, offsets, NONE, None, FP32, row_alignment=16)
        return 2 * ops.jagged_to_padded_dense(rows, [offsets], [2])

    arguments = (ints([1, 0]), LENGTHS, ints([1, 0, 5, 1]), TABLE[:-2])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(forward, backend="aot_eager", fullgraph=True, dynamic=True)
        assert_same(compiled(*arguments), forward(*arguments))


def test_errors_are_pytorchs_kind_and_ours():
    for kind in (RuntimeError, ValueError):
        with pytest.raises(kind, match=r"invert_permute: permute\[0\] is 4"):
            ops.invert_permute(ints([4]))
    assert torch.is_grad_enabled()
    assert_same(ops.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.nn.Parameter(ROWS), 8), CODES)


def test_four_bit_rows_come_in_pytorchs_dtype(fbgemm):
    table = rs.sparse.FloatToFusedNBitRowwiseQuantizedSBHalf(ROWS, 4).roll(4, 1)
    arguments = (
        *lookup_arguments([table], [INT4], [8]),
        ints([1, 0, 1]),
        ints([0, 3]),
        NONE,
        None,
        INT4,
    )
    own, other = (getattr(x, LOOKUP)(*arguments) for x in (ops, fbgemm))
    assert (own.dtype, own.shape) == (other.dtype, other.shape)
    assert own.untyped_storage().tolist() == other.untyped_storage().tolist()


def test_fbgemms_gradients_still_flow(fbgemm, served):
    rst.accelerate_fbgemm()
    x = distinct(4, 2).requires_grad_()
    fbgemm.jagged_to_padded_dense(x, [OFFSETS], [2]).sum().backward()
    assert x.grad[:, 0].tolist() == [1, 1, 1, 0]
    assert served[0] == "jagged_to_padded_dense_forward"


USE = """
import torch, restride.torch as rst
rst.accelerate_fbgemm(); rst.accelerate_fbgemm(False); rst.accelerate_fbgemm()
x = torch.ones(3, 1, requires_grad=True)
torch.ops.fbgemm.jagged_to_padded_dense(x, [torch.tensor([0, 3])], [2]).sum().backward()
print(x.grad.flatten().tolist(), torch.ops.fbgemm.invert_permute(torch.tensor([2, 0, 1])).tolist())
try:
    torch.ops.fbgemm.invert_permute(torch.tensor([1, 1]))
except RuntimeError as error:
    print(error)
"""


@needs_fbgemm
@pytest.mark.long
def test_fbgemm_may_be_absent_or_imported_later():
    expected = [
        "[1.0, 1.0, 0.0] [1, 2, 0]",
        "invert_permute: permute lacks 0; it must have each of [0, 2) once",
    ]
    assert run_python(USE + "import fbgemm_gpu\n" + USE).splitlines() == expected * 2
    hide = "import sys; sys.modules['fbgemm_gpu'] = None\n"
    late = (
        "del sys.modules['fbgemm_gpu']\ntry: import fbgemm_gpu\nexcept ImportError as e: print(e)"
    )
    *printed, refusal = run_python(hide + USE + late).splitlines()
    assert printed == expected and "make FBGEMM importable before that call" in refusal


@pytest.mark.long
def test_the_pytest_option_turns_it_on(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest, torch\n"
        "def test_it():\n"
        "    with pytest.raises(ValueError, match='permute lacks 0'):\n"
        "        torch.ops.fbgemm.invert_permute(torch.tensor([1, 1]))\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--restride-fbgemm"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "sharding,own_ops",
    [
        ("table_wise", {"merge_pooled_embeddings"}),
        ("row_wise", {"block_bucketize_sparse_features_inference", "sum_reduce_to_one"}),
        ("column_wise", {"merge_pooled_embeddings"}),
    ],
)
def test_a_torchrec_model_gives_the_same_output(fbgemm, served, sharding, own_ops):
    pytest.importorskip("torchrec")
    from restride._bench.embeddings.torchrec_model import batch, sharded_model

    model = sharded_model(sharding, 3, 101, 256)
    results = []
    for enabled in (False, True):
        rst.accelerate_fbgemm(enabled)
        results.append(model(batch("bag", 3, 101, 9, 3), batch("seq", 3, 101, 9, 2)))
        assert bool(served) == enabled
    assert_same(*results)
    assert all(x.unique().numel() > 100 for x in results[0])
    assert set(served) >= {
        LOOKUP,
        "asynchronous_complete_cumsum",
        "permute_2D_sparse_data",
        *own_ops,
    }
