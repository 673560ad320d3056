"""An ordinary TorchRec inference model, quantized and sharded."""

import logging
from typing import Any

import torch
import torchrec
from torchrec.distributed import sharding_plan
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.types import ShardingPlan
from torchrec.inference import modules
from torchrec.quant import embedding_modules


class Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.tables = tables

        def configs(kind: Any, prefix: str) -> list[Any]:
            names = [f"{prefix}{i}" for i in range(tables)]
            return [kind(rows, width, name=name, feature_names=[name]) for name in names]

        self.pooled = torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig, "bag"))
        self.sequence = torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig, "seq"))

    def forward(self, bags: Any, sequences: Any) -> list[Any]:
        """Each pooled feature, and then each other one. Their own order depends on the sharding."""
        pooled, rows = self.pooled(bags).to_dict(), self.sequence(sequences)
        return [*map(pooled.get, sorted(pooled)), *(rows[name].values() for name in sorted(rows))]


def quantized_model(tables: int, rows: int, width: int) -> Any:
    torch.manual_seed(0)
    logging.getLogger("torchrec").setLevel(logging.ERROR)
    model = Model(tables, rows, width)
    # A sharded model has its state in this form.
    kinds = [type(model.pooled), type(model.sequence)]
    embedding_modules.quant_prep_enable_quant_state_dict_split_scale_bias_for_types(model, kinds)
    return modules.quantize_inference_model(model)


def shard(model: Any, sharding: str, ranks: int, output: str = "cpu") -> Any:
    """`sharding` is table_wise, row_wise or column_wise. The ranks are of the output's kind."""
    kind = output.partition(":")[0]
    set_propogate_device(kind == "cpu")

    def placement(prefix: str, i: int) -> Any:
        if sharding == "row_wise":
            return sharding_plan.row_wise()
        # On the CPU, TorchRec cuts only pooled tables by columns.
        if sharding == "column_wise" and prefix == "bag":
            return sharding_plan.column_wise(list(range(ranks)))
        return sharding_plan.table_wise(i % ranks)

    plans = {
        name: sharding_plan.construct_module_sharding_plan(
            getattr(model, name),
            {f"{prefix}{i}": placement(prefix, i) for i in range(model.tables)},
            sharder,
            local_size=ranks,
            world_size=ranks,
            device_type=kind,
        )
        for name, prefix, sharder in zip(
            ("pooled", "sequence"), ("bag", "seq"), modules.DEFAULT_SHARDERS, strict=False
        )
    }
    plan = ShardingPlan(plans)
    return modules.shard_quant_model(model, ranks, kind, output, sharding_plan=plan)[0]


def sharded_model(sharding: str, tables: int, rows: int, width: int, ranks: int = 2) -> Any:
    """On the CPU, with random tables."""
    sharded = shard(quantized_model(tables, rows, width), sharding, ranks)
    # Sharding leaves the tables zero.
    for module in sharded.modules():
        for codes, header in getattr(module, "split_embedding_weights", list)():
            codes.random_(256)
            header.copy_(torch.rand(len(header), 2).half().view(torch.uint8))
    return sharded


def batch(prefix: str, tables: int, rows: int, size: int, ids_each: int) -> Any:
    """Its features come in another order than the model's."""
    generator = torch.Generator().manual_seed(ids_each)
    lengths = torch.randint(2 * ids_each + 1, (tables * size,), generator=generator).int()
    ids = torch.randint(rows, (int(lengths.sum()),), generator=generator).int()
    keys = [f"{prefix}{i}" for i in reversed(range(tables))]
    return torchrec.KeyedJaggedTensor(keys, ids, lengths=lengths)
