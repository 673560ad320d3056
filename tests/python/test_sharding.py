import itertools
import os
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor.placement_types import Shard, _StridedShard

import restride as rs
from helpers import assert_same_bits, iota, run_python
from on_devices import put, spoil


def mesh_of(*shape, names=None):
    return rs.Mesh(["cpu"] * int(np.prod(shape)), shape, names)


def torch_locals(x, mesh, placements):
    """By DTensor's own splitting code."""
    parts = [torch.from_numpy(x)]
    for ranks, p in zip(mesh.shape, placements, strict=True):
        if isinstance(p, rs.Replicate):
            parts = [part for part in parts for _ in range(ranks)]
        elif isinstance(p, rs.Shard) and p.sizes:
            parts = [piece for part in parts for piece in part.split(p.sizes, p.dim)]
        else:
            theirs = (
                Shard(p.dim)
                if isinstance(p, rs.Shard)
                else _StridedShard(p.dim, split_factor=p.split_factor)
            )
            parts = [
                piece
                for part in parts
                for piece in theirs._split_tensor(part, ranks, with_padding=False)[0]
            ]
    return parts


@st.composite
def shardings(draw, shape, mesh=None):
    mesh = mesh or mesh_of(
        *draw(st.sampled_from([(1,), (2,), (3,), (7,), (2, 2), (3, 2), (2, 2, 2)]))
    )
    placements, cut = [], set()
    for ranks in mesh.shape:
        dim = draw(st.integers(0, len(shape) - 1))
        options = [rs.Replicate(), rs.Shard(dim), rs.StridedShard(dim, draw(st.integers(1, 4)))]
        if dim not in cut:
            edges = draw(
                st.lists(st.integers(0, shape[dim]), min_size=ranks - 1, max_size=ranks - 1)
            )
            options.append(rs.Shard(dim, sizes=np.diff([0, *sorted(edges), shape[dim]])))
        placements.append(draw(st.sampled_from(options)))
        cut.add(dim)
    return mesh, placements


@given(st.lists(st.integers(0, 13), min_size=1, max_size=3), st.booleans(), st.data())
def test_any_sharding_goes_to_any_other(shape, same_mesh, data):
    x = iota(*shape)
    mesh, placements = data.draw(shardings(shape))
    new_mesh, new_placements = data.draw(shardings(shape, mesh if same_mesh else None))
    expected = torch_locals(x, mesh, placements)
    for ours, theirs in zip(rs.distribute(x, mesh, placements).local(), expected, strict=True):
        assert_same_bits(ours, theirs)

    adopted = rs.from_local(expected, mesh, placements)
    assert adopted.shape == x.shape
    moved = adopted.redistribute(new_placements, new_mesh)
    for ours, theirs in zip(moved.local(), torch_locals(x, new_mesh, new_placements), strict=True):
        assert ours.is_contiguous()
        assert_same_bits(ours, theirs)
    assert_same_bits(moved.full(), x)


@settings(max_examples=100)
@given(st.lists(st.integers(0, 13), min_size=1, max_size=3), st.booleans(), st.data())
def test_any_sharding_goes_to_any_other_on_devices(devices, shape, same_mesh, data):
    def on_devices(mesh):
        choices = st.lists(
            st.sampled_from([*devices, "cpu"]), min_size=mesh.size, max_size=mesh.size
        )
        return rs.Mesh(data.draw(st.just(devices[: mesh.size]) | choices), mesh.shape)

    x = iota(*shape)
    mesh, placements = data.draw(shardings(shape))
    new_mesh, new_placements = data.draw(shardings(shape, mesh if same_mesh else None))
    mesh = on_devices(mesh)
    new_mesh = mesh if same_mesh else on_devices(new_mesh)
    source = rs.distribute(put(x, devices[3]), mesh, placements)
    moved = source.redistribute(new_placements, new_mesh)
    spoil(source.local())
    assert [local.device for local in moved.local()] == new_mesh.devices
    for ours, theirs in zip(moved.local(), torch_locals(x, new_mesh, new_placements), strict=True):
        assert_same_bits(ours, theirs)
    assert_same_bits(moved.full(), x)


@pytest.mark.parametrize("shape", [(5, 6), (300, 333)])
def test_partial_tensors_on_devices_get_the_cpus_bits(devices, shape):
    parts = list(np.random.default_rng(0).standard_normal((8, *shape), np.float32))
    mesh, before = rs.Mesh(devices, (2, 4)), [rs.Partial("avg"), rs.Partial()]
    kinds = [rs.Replicate(), rs.Shard(1), rs.Partial()]
    for after in itertools.product(kinds, repeat=2):
        source = rs.from_local(list(map(put, parts, devices)), mesh, before)
        moved = source.redistribute(after)
        spoil(source.local())
        expected = rs.from_local(parts, mesh_of(2, 4), before).redistribute(after)
        for ours, theirs in zip(moved.local(), expected.local(), strict=True):
            assert_same_bits(ours, theirs)


def test_a_bound_plan_on_devices_may_write_over_its_source(devices):
    mesh, x = rs.Mesh(devices[:4]), iota(8, 8)
    rows = rs.distribute(x, mesh, [rs.Shard(0)])
    columns = rs.from_local([local.T for local in rows.local()], mesh, [rs.Shard(1)])
    plan = rs.plan_redistribute({"x": rows}, {"x": [rs.Shard(1)]}, out={"x": columns})
    for expected in (x.T, x, x.T):
        plan.run()
        assert_same_bits(rows.full(), expected)


def test_another_mesh_reads_the_replica_on_its_own_device():
    with rs.simulate(3):
        marked = [rs.empty(2, device=f"sim:{i}").fill_(i) for i in range(3)]
        replicas = rs.from_local(marked, rs.Mesh([x.device for x in marked]), [rs.Replicate()])
        moved = replicas.redistribute([rs.Shard(0)], rs.Mesh(["sim:2", "sim:1"]))
        assert moved.full().numpy().tolist() == [2, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.int32])
def test_every_pair_of_placements_keeps_the_tensor(dtype):
    x = iota(5, 6, dtype=dtype) * (1 - 2j if dtype == np.complex64 else 1)
    kinds = [rs.Replicate(), rs.Shard(0), rs.Shard(1), rs.StridedShard(0, 2), rs.Partial()]
    kinds += [] if dtype == np.int32 else [rs.Partial("avg")]
    pairs = list(itertools.product(kinds, repeat=2))
    for before in pairs:
        source = rs.distribute(x, mesh_of(2, 4), before)
        for after in pairs:
            np.testing.assert_array_equal(
                source.redistribute(after).full(), x, f"{before} {after}", strict=True
            )


@pytest.mark.parametrize(
    ("op", "reference"),
    [("sum", np.sum), ("avg", np.mean), ("min", np.min), ("max", np.max), ("product", np.prod)],
)
def test_partial_reduces_along_its_axis_only(op, reference):
    parts = (
        np.random.default_rng(0)
        .permutation(iota(2 * 4 * 3 * 5, dtype=np.float64))
        .reshape(2, 4, 3, 5)
    )
    tensor = rs.from_local(
        list(parts.reshape(8, 3, 5)), mesh_of(2, 4), [rs.Shard(0), rs.Partial(op)]
    )
    expected = reference(parts, axis=1).reshape(6, 5)
    assert_same_bits(tensor.full(), expected)
    assert_same_bits(tensor.redistribute([rs.Replicate(), rs.Shard(1)]).local(6), expected[:, 4:])
    kept = tensor.redistribute([rs.Replicate(), rs.Partial(op)])
    assert_same_bits(kept.local(5), parts[:, 1].reshape(6, 5))


def test_what_each_rank_holds_after_becoming_partial():
    mesh = mesh_of(2)

    def locals_of(x, before, op):
        return [
            a.tolist()
            for a in rs.distribute(x, mesh, [before]).redistribute([rs.Partial(op)]).local()
        ]

    x = np.array([3.0, 5.0])
    assert locals_of(x, rs.Replicate(), "sum") == [[1.5, 2.5], [1.5, 2.5]]
    assert locals_of(x, rs.Replicate(), "max") == [[3, 5], [3, 5]]
    assert locals_of(x, rs.Replicate(), "product") == [[3, 5], [1, 1]]
    assert locals_of(x.astype(int), rs.Replicate(), "sum") == [[3, 5], [0, 0]]
    assert locals_of(x, rs.Shard(0), "sum") == [[3, 0], [0, 5]]


def test_a_scalar_can_be_replicated_or_partial():
    parts = [np.array(value) for value in (1.0, 2.0, 4.0)]
    assert rs.from_local(parts, mesh_of(3), [rs.Partial()]).redistribute(
        [rs.Replicate()]
    ).local() == [7, 7, 7]


def test_results_are_new_memory_and_out_may_be_the_input():
    x = iota(4, 4)
    rows = rs.from_local([x[:2], x[2:]], mesh_of(2), [rs.Shard(0)])
    assert np.shares_memory(rows.local(1), x)
    assert not np.shares_memory(rows.redistribute([rs.Shard(0)]).local(1), x)
    columns = rs.from_local([x[:2].T, x[2:].T], mesh_of(2), [rs.Shard(1)])
    assert rows.redistribute([rs.Shard(-1)], out=columns) is columns
    assert_same_bits(x, iota(4, 4).T)


def test_a_whole_model_is_one_plan_that_can_run_again():
    mesh = mesh_of(2, 2)
    arrays = {"z": iota(7, 5), "a": torch.arange(9), "m": iota(2, 3, 4, dtype=np.complex128)}
    model = {k: rs.distribute(x, mesh, [rs.Shard(0), rs.Replicate()]) for k, x in arrays.items()}
    wanted = {k: [rs.Replicate(), rs.Shard(-1)] for k in model}
    moved = rs.redistribute_all(model, wanted)
    assert list(moved) == ["z", "a", "m"]
    for name, x in arrays.items():
        assert type(moved[name].full()) is type(x)
        assert_same_bits(moved[name].full(), x)

    plan = rs.plan_redistribute(model, wanted, out=moved)
    for local in model["z"].local():
        local += 100
    del model
    plan.run()
    assert plan.outputs["z"] is moved["z"]
    assert_same_bits(moved["z"].full(), arrays["z"] + 100)
    assert rs.redistribute_all({}, {}) == {}


@settings(max_examples=60)
@given(st.sampled_from([torch.bfloat16, torch.float64, torch.int16]), st.data())
def test_values_are_cast_to_the_dtype_of_out(devices, dtype, data):
    x = iota(30, 13)
    mesh, placements = data.draw(shardings(x.shape))
    new_mesh, new_placements = data.draw(shardings(x.shape))
    source = rs.distribute(x, rs.Mesh(devices[: mesh.size], mesh.shape), placements)
    new_mesh = rs.Mesh(devices[::-1][: new_mesh.size], new_mesh.shape)
    out = rs.distribute(torch.zeros(x.shape, dtype=dtype), new_mesh, new_placements)
    rs.plan_redistribute({"x": source}, {"x": new_placements}, out={"x": out}).run()
    for ours, theirs in zip(out.local(), torch_locals(x, new_mesh, new_placements), strict=True):
        assert_same_bits(ours, theirs.to(dtype))


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32])
@pytest.mark.parametrize("placement", [rs.Replicate(), rs.Shard(1)])
def test_a_reduction_is_cast_after_its_last_term(devices, dtype, placement):
    parts = [iota(300, 33) / 4 + 0.3 * rank for rank in range(4)]
    mesh = rs.Mesh(devices[:4])
    source = rs.from_local(list(map(put, parts, devices)), mesh, [rs.Partial()])
    out = rs.distribute(np.zeros((300, 33), dtype), mesh, [placement])
    assert_same_bits(source.redistribute([placement], out=out).full(), sum(parts).astype(dtype))


def test_only_floats_are_cast_before_they_are_reduced():
    source = rs.distribute(iota(4, 6), mesh_of(2), [rs.Shard(0)])
    wide, whole = (
        rs.from_local([np.zeros((4, 6), dtype) for _ in range(2)], mesh_of(2), [rs.Partial("max")])
        for dtype in (np.float64, np.int32)
    )
    assert_same_bits(
        source.redistribute(wide.placements, out=wide).full(), iota(4, 6, dtype=np.float64)
    )
    with pytest.raises(ValueError, match="out is int32 and Partial, and the source is float32"):
        source.redistribute(whole.placements, out=whole)


def _shared_outputs(d):
    same = rs.from_local([iota(4, 6)] * 2, d.mesh, [rs.Replicate()])
    d.redistribute([rs.Replicate()], out=same)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: rs.Mesh([]), ValueError, "empty"),
        (lambda d: rs.Mesh("cpu"), TypeError, "a list"),
        (lambda d: rs.Mesh(["cpu"] * 4, (3, 2)), ValueError, r"\(3, 2\) does not suit 4"),
        (lambda d: mesh_of(2, 2, names=("a", "a")), ValueError, "two axes are named 'a'"),
        (lambda d: rs.Mesh(["sim:0"]), rs.DeviceError, "sim:0"),
        (lambda d: d.redistribute([rs.Shard(2)]), IndexError, "dimension 2"),
        (lambda d: d.redistribute([rs.Shard(0)] * 2), ValueError, "one placement per mesh axis"),
        (lambda d: d.redistribute(["Shard(0)"]), TypeError, "rs.Shard"),
        (
            lambda d: d.redistribute([rs.Shard(0, sizes=[1, 2])]),
            ValueError,
            "add up to 3, but it cuts 4",
        ),
        (lambda d: d.redistribute([rs.Shard(0, sizes=[4])]), ValueError, "1 sizes"),
        (lambda d: d.redistribute([rs.Shard(0, sizes=[5, -1])]), ValueError, "size -1"),
        (lambda d: d.redistribute([rs.StridedShard(0, 0)]), ValueError, "split_factor 0"),
        (
            lambda d: d.redistribute([rs.Partial(), rs.Partial("max")], mesh_of(2, 2)),
            ValueError,
            "only sum and avg",
        ),
        (lambda d: d.redistribute([rs.Shard(1)], out=d), ValueError, "out is"),
        (_shared_outputs, ValueError, "outputs 0 and 1 share memory"),
        (lambda d: d.local(2), IndexError, r"rank 2 is outside \[0, 2\)"),
        (
            lambda d: rs.from_local([iota(2)], d.mesh, d.placements),
            ValueError,
            "1 tensors for a mesh of 2",
        ),
        (lambda d: rs.from_local([iota(1), iota(3)], d.mesh, d.placements), ValueError, "sizes="),
        (
            lambda d: rs.from_local([iota(2), iota(2, 1)], d.mesh, d.placements),
            ValueError,
            "rank 1 has",
        ),
        (
            lambda d: rs.from_local(d.local(), d.mesh, d.placements, (5, 6)),
            ValueError,
            "rank 0 has shape",
        ),
        (lambda d: rs.redistribute_all({"w": d}, {}), ValueError, "'w' is missing"),
        (lambda d: rs.redistribute_all({"w": d}, {"w": [rs.Shard(5)]}), IndexError, "tensor 'w'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(rs.distribute(iota(4, 6), mesh_of(2), [rs.Shard(0)]))


@pytest.mark.parametrize("op", ["min", "max", "product"])
def test_complex_tensors_have_no_order_or_product(op):
    x = iota(4, dtype=np.complex64)
    for call in (rs.from_local, lambda xs, *rest: rs.distribute(xs[0], *rest)):
        with pytest.raises(ValueError, match=f"{op} of complex64"):
            call([x, x], mesh_of(2), [rs.Partial(op)])


def table_of(tensor, capsys):
    tensor.show()
    lines = capsys.readouterr().out.splitlines()
    return [[cell.strip() for cell in line.split("│")[1:-1]] for line in lines if "│" in line]


def test_show_draws_who_owns_what(capsys):
    tensor = rs.distribute(iota(5, 8), mesh_of(2, 2), [rs.Shard(0), rs.StridedShard(1, 2)])
    assert table_of(tensor, capsys) == [
        ["dim 0 \\ dim 1", "0:2", "2:4", "4:6", "6:8"],
        ["0:3", "0", "1", "0", "1"],
        ["3:5", "2", "3", "2", "3"],
    ]
    tensor = rs.distribute(iota(3), mesh_of(2, 2), [rs.Replicate(), rs.Shard(0)])
    assert table_of(tensor, capsys) == [["dim 0", "0:2", "2:3"], ["", "0,2", "1,3"]]
    assert table_of(rs.distribute(iota(), mesh_of(2), [rs.Replicate()]), capsys)[1] == ["", "0,1"]
    assert len(table_of(rs.distribute(iota(100, 2), mesh_of(100), [rs.Shard(0)]), capsys)) == 33


def test_show_is_coloured_and_names_stay_text():
    name = "<b>[red]\x1b[2J"
    html = rs.distribute(iota(4), mesh_of(2, names=[name]), [rs.Shard(0)])._repr_html_()
    assert "&lt;b&gt;[red]\\x1b[2J" in html
    assert len(set(re.findall(r"background-color: (#\w+)", html))) == 2

    code = (
        "import restride as rs, sys; mesh = rs.Mesh(['cpu'] * 2, names=sys.argv[1:]);"
        "rs.distribute(rs.zeros(4), mesh, [rs.Shard(0)]).show()"
    )
    env = {
        "PATH": os.environ["PATH"],
        "FORCE_COLOR": "1",
        "TERM": "xterm-256color",
        "LANG": "C.UTF-8",
    }
    text = run_python(code, name, env=env)
    assert len(set(re.findall(r"48;5;\d+", text))) == 2
    assert "\x1b[2J" not in text and "[red]" in text


def test_rows_to_columns_on_many_ranks_takes_memory_by_the_rank_and_not_by_the_pair():
    source = """import resource, numpy as np, restride as rs
x = np.arange(512 * 512, dtype=np.int32).reshape(512, 512)
rows = rs.distribute(x, rs.Mesh(["cpu"] * 512), [rs.Shard(0)])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
plan = rs.plan_redistribute({"x": rows}, {"x": [rs.Shard(1)]})
for columns, offset in ((rows.redistribute([rs.Shard(1)]), 0), (plan.outputs["x"], 1)):
    x += offset
    for rank in range(512):
        rows.local(rank)[:] = x[rank]
    plan.run()
    assert (np.hstack([columns.local(rank) for rank in range(512)]) == x).all()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    assert int(run_python(source)) < 64 << 10  # in KiB; a move for each pair takes 700 MiB
