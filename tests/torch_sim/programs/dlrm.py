"""Trains TorchRec's DLRM on whatever devices there are, and prints the losses.

Each argument is a sharding, with ":pipelined" or ":variable" (batches) after it.
"""

import os
import sys

import torch
import torch.distributed as dist
import torchrec
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
KEYS, ROWS, BATCH = ["a", "b", "c", "d"], 50, 6
PLACEMENTS = {
    "table_wise": lambda i: sharding_plan.table_wise(i % SIZE),
    "row_wise": lambda i: sharding_plan.row_wise(),
    "column_wise": lambda i: sharding_plan.column_wise(list(range(SIZE))),
}


def sharded_model(sharding, device):
    torch.manual_seed(0)
    configs = [torchrec.EmbeddingBagConfig(ROWS, 16, name=key, feature_names=[key]) for key in KEYS]
    tables = torchrec.EmbeddingBagCollection(configs)
    model = DLRMTrain(DLRM(tables, 5, [8, 16], [8, 1]))
    whole = {name: x.clone() for name, x in model.state_dict().items()}
    apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, tables.parameters(), {"lr": 0.1})
    placements = {key: PLACEMENTS[sharding](i) for i, key in enumerate(KEYS)}
    plan = sharding_plan.construct_module_sharding_plan(
        tables, placements, local_size=SIZE, world_size=SIZE, device_type=device.type
    )
    plans = ShardingPlan({"model.sparse_arch.embedding_bag_collection": plan})
    model = DistributedModelParallel(model, device=device, plan=plans)
    for name, x in model.state_dict().items():
        for shard in getattr(x, "local_shards", list)():
            (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.tensor.shape
            shard.tensor.copy_(whole[name][row : row + rows, column : column + columns])
    return model


def batch(step, is_variable):
    generator = torch.Generator().manual_seed(step * SIZE + RANK)

    def below(most, count):
        return torch.randint(most, (count,), generator=generator)

    sizes, options = [2, 3, 4, 5] if is_variable else [BATCH] * 4, {}
    if is_variable:
        options["stride_per_key_per_rank"] = [[size] for size in sizes]
        options["inverse_indices"] = KEYS, torch.stack([below(size, BATCH) for size in sizes])
    lengths = below(4, sum(sizes)).int()
    ids = torchrec.KeyedJaggedTensor(
        KEYS, below(ROWS, int(lengths.sum())), None, lengths, **options
    )
    return Batch(torch.rand(BATCH, 5, generator=generator), ids, below(2, BATCH))


def train(sharding, way, device):
    model = sharded_model(sharding, device)
    dense = [x for name, x in model.named_parameters() if "sparse" not in name]
    optimizer = torch.optim.SGD(dense, 0.5)
    batches = iter([batch(step, way == "variable") for step in range(4)])
    if way == "pipelined":
        pipeline = TrainPipelineSparseDist(model, optimizer, device)
        yield from (pipeline.progress(batches)[0].item() for _ in range(4))
    for own in batches:
        optimizer.zero_grad()
        loss = model(own.to(device))[0]
        loss.backward()
        optimizer.step()
        yield loss.item()


device = torch.device("cuda", RANK) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
losses = [loss for case in sys.argv[1:] for loss in train(*case.partition(":")[::2], device)]
if RANK == 0:
    print("losses:", losses)
dist.destroy_process_group()
