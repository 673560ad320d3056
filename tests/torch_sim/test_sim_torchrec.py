"""FBGEMM's ops and TorchRec's models on sim devices."""

import copy

import pytest
import torch
from torch.testing import assert_close

import restride as rs
import restride.torch as rst
from restride._bench.embeddings.fbgemm import load_fbgemm

load_fbgemm()

import torchrec  # noqa: E402
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training  # noqa: E402
from torchrec.distributed.planner import ParameterConstraints  # noqa: E402
from torchrec.inference import modules  # noqa: E402
from torchrec.models.dlrm import DLRM  # noqa: E402
from torchrec.quant import embedding_modules  # noqa: E402

from restride._bench.embeddings import torchrec_model  # noqa: E402

TABLES, ROWS = 5, 37


@pytest.mark.parametrize(("ranks", "peer_access"), [(2, "all"), (4, "all"), (4, "none")])
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise"])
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


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise"])
def test_sharded_dlrm_gives_the_unsharded_result(sharding):
    torch.manual_seed(0)
    keys = [f"bag{i}" for i in range(4)]
    tables = [torchrec.EmbeddingBagConfig(ROWS, 64, name=key, feature_names=[key]) for key in keys]
    model = DLRM(torchrec.EmbeddingBagCollection(tables), 5, [8, 64], [8, 1])
    # Without this, TorchRec plans with the quantized rows' bytes for the tables' columns.
    embedding_modules.quant_prep_enable_quant_state_dict_split_scale_bias_for_types(
        model, [torchrec.EmbeddingBagCollection]
    )
    whole = modules.quantize_inference_model(model)
    dense, ids = torch.rand(6, 5), torchrec_model.batch("bag", 4, ROWS, 6, 3)
    expected = whole(dense, ids)
    with rst.simulate(2, alias="cuda"):
        constraints = {key: ParameterConstraints([sharding], min_partition=32) for key in keys}
        sharded, plan = modules.shard_quant_model(
            copy.deepcopy(whole), 2, "cuda", "cuda:0", constraints=constraints
        )
        assert sharding in str(plan)
        sharded.load_state_dict(
            {k: x for k, x in whole.state_dict().items() if ".tbes." not in k}, strict=False
        )
        for part in (sharded.dense_arch, sharded.inter_arch, sharded.over_arch):
            part.cuda()
        assert_close(sharded(dense.cuda(), ids.to(torch.device("cuda:0"))).cpu(), expected)


def test_a_fused_optimizer_updates_its_tables_in_backward_on_the_stream():
    def step(device, location, compute):
        tables = training.SplitTableBatchedEmbeddingBagsCodegen(
            [(5, 4, location, compute)],
            optimizer=training.OptimType.EXACT_ROWWISE_ADAGRAD,
            device=device,
        )
        weights = tables.split_embedding_weights()[0]
        weights.copy_(torch.arange(20.0).view(5, 4))
        pooled = tables(torch.tensor([0, 3, 3]).to(device), torch.tensor([0, 2, 3]).to(device))
        pooled.square().sum().backward()
        return pooled, weights

    expected = step("cpu", training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)
    assert expected[1][0, 1] < 1
    with (
        pytest.raises(rs.RaceError, match=r"pt2 \(backward\)' writes"),
        rst.simulate(1, alias="cuda"),
    ):
        actual = step("cuda", training.EmbeddingLocation.DEVICE, training.ComputeDevice.CUDA)
        with torch.cuda.Stream():
            actual[1].sum()
        actual = [x.cpu() for x in actual]
    assert_close(actual, list(expected))


def test_ops_with_a_gradient_only_for_fbgemms_cpu_keep_it(sim):
    def outcome(device):
        x = torch.arange(6.0).view(2, 3).to(device).requires_grad_()
        lists = [torch.tensor(own).to(device) for own in ([0, 1, 3], [1, 0], [0, 2, 3], [1, 0])]
        y = torch.ops.fbgemm.permute_pooled_embs_auto_grad_split(x, *lists)
        y = torch.ops.fbgemm.group_index_select_dim0([y], [lists[1]])[0]
        return [own.cpu() for own in (y, *torch.autograd.grad(y.square().sum(), x))]

    assert_close(outcome("sim:1"), outcome("cpu"))


def test_keyed_selection_picks_the_same_bags_of_each_key(sim):
    values, lengths, offsets, picks = (
        torch.tensor(x).to("sim")
        for x in ([1, 2, 3, 4, 5, 6], [1, 2, 0, 3], [0, 1, 3, 3, 6], [1, 1, 0])
    )
    picked = torch.ops.fbgemm.keyed_jagged_index_select_dim1(values, lengths, offsets, picks, 2)
    assert [x.tolist() for x in picked] == [[2, 3, 2, 3, 1, 4, 5, 6, 4, 5, 6], [2, 2, 1, 3, 3, 0]]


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
