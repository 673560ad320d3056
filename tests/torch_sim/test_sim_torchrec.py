"""FBGEMM's ops and TorchRec's sharded inference on sim devices."""

import copy

import pytest
import torch
from torch.testing import assert_close

import restride.torch as rst
from restride._bench.fbgemm import load_fbgemm

load_fbgemm()

from restride._bench import torchrec_model  # noqa: E402

TABLES, ROWS = 5, 37


@pytest.mark.parametrize(("ranks", "peer_access"), [(2, "all"), (4, "all"), (4, "none")])
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_sharded_tables_give_the_unsharded_result(sharding, ranks, peer_access):
    whole = torchrec_model.quantized_model(TABLES, ROWS, 16)
    batches = [torchrec_model.batch(name, TABLES, ROWS, 6, 3) for name in ("bag", "seq")]
    expected = whole(*batches)
    assert len(expected[-1].unique(dim=0)) > 5

    with rst.simulate(ranks, peer_access, alias="cuda"):
        output = f"cuda:{ranks - 1}"
        sharded = torchrec_model.shard(copy.deepcopy(whole), sharding, ranks, output)
        tables = {name: x for name, x in whole.state_dict().items() if ".tbes." not in name}
        sharded.load_state_dict(tables, strict=False)
        assert all(torch.cuda.memory_allocated(rank) > 0 for rank in range(ranks))
        actual = sharded(*(batch.to(torch.device(output)) for batch in batches))
        assert torch.cuda.current_device() == 0
        assert {x.device for x in actual} == {torch.device(output)}
        actual = [x.cpu() for x in actual]
    assert_close(actual, expected)
    # Only a row-wise bag is summed in another order.
    exact = slice(TABLES if sharding == "row_wise" else 0, None)
    assert_close(actual[exact], expected[exact], rtol=0, atol=0)


@pytest.mark.parametrize("library", ["fbgemm", "restride"])
def test_the_ops_follow_their_inputs_device_and_stream(sim, library):
    ops = getattr(torch.ops, library)
    with torch.Stream("sim:1"), torch.accelerator.device_index(0):
        lengths = torch.tensor([1, -1, 2], device="sim:1") + 1
        offsets = ops.asynchronous_complete_cumsum(lengths)
        assert (offsets.device, offsets.tolist()) == (lengths.device, [0, 2, 2, 5])
        merged = ops.merge_pooled_embeddings(
            [offsets.view(2, 2), torch.full((2, 1), 7, device="sim:0")], 2, torch.device("sim:0")
        )
        assert (merged.device.index, merged.tolist()) == (0, [[0, 2, 7], [2, 5, 7]])
        with pytest.raises(RuntimeError, match="Not all tensors were on the same device"):
            ops.permute_1D_sparse_data(torch.arange(3, device="sim:0").int(), lengths, offsets)


def test_a_jagged_op_has_its_gradient(sim):
    values = torch.ones(3, 2, device="sim:1", requires_grad=True)
    offsets = torch.tensor([0, 2, 3], device="sim:1")
    dense = torch.ops.restride.jagged_to_padded_dense(values, [offsets], [2])
    dense.backward(torch.arange(8.0, device="sim:1").view(2, 2, 2))
    assert values.grad.tolist() == [[0, 1], [2, 3], [4, 5]]
