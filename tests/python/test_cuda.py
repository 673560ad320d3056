"""The CUDA runtime on a real GPU: memory, errors and the kernel cache."""

import os
import subprocess
import sys

import pytest
import torch

import restride as rs
from helpers import cli, run_python
from sparse_support import FP16, LOOKUP, NONE, SUM, ints, lookup_arguments, mapped

pytestmark = pytest.mark.cuda


def test_info_and_properties():
    properties, theirs = rs.get_device_properties("cuda:0"), torch.cuda.get_device_properties(0)
    assert (properties.name, properties.version) == (theirs.name, f"{theirs.major}.{theirs.minor}")
    assert properties.name in cli("info").stdout and "NVRTC 1" in rs.config()["cuda"]
    assert rs.device_count() == rs.device_count("cuda") and rs.is_bf16_supported()


def test_without_nvrtc_only_kernels_fail():
    printed = run_python(
        """
import numpy as np, restride as rs
print(rs.config()["cuda"])
x = rs.asarray(np.arange(4), "cuda:0")
try:
    rs.pad(x, (1, 1))
except rs.DeviceError as error:
    print(error)
print(x.numpy())
""",
        env=os.environ | {"RESTRIDE_NVRTC": "/nowhere"},
    ).splitlines()
    assert "RESTRIDE_NVRTC" in printed[0] and printed[1].startswith("pad: RESTRIDE_NVRTC")
    assert printed[2] == "[0 1 2 3]"


def test_running_out_of_memory_names_the_op_and_is_not_fatal():
    for x in (rs.zeros(1, device="cuda:0"), torch.zeros(1, device="cuda:0")):
        with pytest.raises(MemoryError, match=r"^contiguous: .*out of memory"):
            rs.contiguous(x.expand(1 << 45))
        assert rs.asarray(rs.pad(x, (0, 1), 2)).numpy().tolist() == [0, 2]


def test_a_fault_raises_and_leaves_the_cpu():
    printed = run_python("""
import numpy as np, restride as rs, torch
x = torch.zeros(1 << 20, device="cuda")
stray = torch._C._construct_storage_from_data_pointer(1 << 12, x.device, x.nbytes)
rs.copy(x, x.new_empty(0).set_(stray))
for call in (rs.synchronize, lambda: rs.pad(rs.asarray(x), (1, 1))):
    try:
        call()
    except rs.DeviceError as error:
        print(error)
print(rs.pad(np.ones(1), (1, 0)))
""").splitlines()
    assert printed[0].startswith("synchronize: ") and printed[1].startswith("pad: ")
    assert "ILLEGAL_ADDRESS" in printed[0] and printed[2] == "[0. 1.]"


def test_ranks_share_the_cache_and_mend_it(tmp_path):
    program = """
import numpy as np, restride as rs
for n in (40, 72, 1000):
    x = np.arange(n * 8, dtype=np.float32).reshape(n, 8)
    y = rs.fuse(lambda x: x * (n + 0.5) + x)(rs.asarray(x, "cuda:0"))
    assert np.array_equal(y.numpy(), x * (n + 0.5) + x)
"""

    def run_ranks(count):
        env = os.environ | {"RESTRIDE_CACHE_DIR": str(tmp_path)}
        ranks = [subprocess.Popen([sys.executable, "-c", program], env=env) for _ in range(count)]
        assert [rank.wait(300) for rank in ranks] == [0] * count
        (entry,) = tmp_path.iterdir()  # neither shapes nor numbers are compiled in
        return entry

    entry = run_ranks(4)
    whole, written = entry.read_bytes(), entry.stat().st_ino
    assert run_ranks(1).stat().st_ino == written
    entry.write_bytes(whole[:-100] + bytes([whole[-100] ^ 1]) + whole[-99:])
    assert run_ranks(2).read_bytes() == whole


def test_a_thousand_small_tensors_are_one_launch():
    xs = [torch.randn(3, 1 + i % 50, device="cuda").T for i in range(1000)]
    assert torch.equal(rs.cat(xs), torch.cat(xs))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rs.cat(xs)
        torch.cuda.synchronize()
    assert [event.name for event in profile.events()].count("restride_moves") == 1


def test_offsets_and_counts_pass_two_to_the_32():
    rows, columns = 65_539, 65_541
    if torch.cuda.mem_get_info()[0] < 5 * rows * columns:
        pytest.skip("needs 22 GB of free GPU memory")
    # A period that divides no power of two, so an offset that wraps finds another value.
    period = torch.arange(251, dtype=torch.uint8, device="cuda")
    x = period.repeat(rows * columns // 251 + 1)[: rows * columns].view(rows, columns)
    assert torch.equal(rs.contiguous(x.T), x.T)
    assert torch.equal(rs.pad(x, (-1, 2), 7)[:, :-2], x[:, 1:])
    assert torch.equal(rs.add(x.view(-1)[1:], 3), x.view(-1)[1:] + 3)
    del x
    torch.cuda.empty_cache()


def test_sparse_ops_pass_two_to_the_31_elements():
    rows, width = 2**21 + 3, 1024
    if torch.cuda.mem_get_info()[0] < 12 * rows * width:
        pytest.skip("needs 26 GB of free GPU memory")
    period = torch.arange(251, dtype=torch.float16, device="cuda")
    table = period.repeat(rows * width // 251 + 1)[: rows * width].view(rows, width)
    ids = torch.arange(rows, dtype=torch.int32, device="cuda").flip(0)
    offsets = torch.arange(rows + 1, dtype=torch.int32, device="cuda")
    expected = table.flip(0)

    def same(x):
        return torch.equal(x.view(rows, width), expected)

    lengths = torch.full_like(ids, width)
    assert same(rs.sparse.permute_1D_sparse_data(ids, lengths, table.view(-1))[1])
    assert same(rs.sparse.jagged_to_padded_dense(expected, [offsets], [1]))
    assert same(rs.sparse.dense_to_jagged(expected[:, None], [offsets])[0])
    codes = rs.sparse.HalfToFused8BitRowwiseQuantized(table)
    assert torch.equal(
        codes[-2:].cpu(), rs.sparse.HalfToFused8BitRowwiseQuantized(table[-2:].cpu())
    )
    del codes
    described = lookup_arguments([ints([0], torch.uint8)], [FP16], [width])[1:]
    arguments = (table.view(torch.uint8).view(-1), *mapped(torch.Tensor.cuda, described))
    for pooling in (SUM, NONE):
        assert same(getattr(rs.sparse, LOOKUP)(*arguments, ids, offsets, pooling, None, FP16))
