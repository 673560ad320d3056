"""rst.load and rst.save of a Llama-shaped model on two CPU ranks and tmpfs, beside DCP."""

import shutil
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import restride as rs
from restride._bench.checkpoint.checkpoints import folder_in_memory
from restride._bench.measure import Row, Settings, Work, race, seconds_of, torch

RANKS = 2


def llama_shapes(layers: int, hidden: int) -> dict[str, tuple[tuple[int, ...], int | None]]:
    """Each tensor's shape, and the dimension that tensor parallelism cuts."""
    keys, wide = hidden // 4, hidden * 7 // 2
    layer: dict[str, tuple[tuple[int, ...], int | None]] = {
        "self_attn.q_proj": ((hidden, hidden), 0),
        "self_attn.k_proj": ((keys, hidden), 0),
        "self_attn.v_proj": ((keys, hidden), 0),
        "self_attn.o_proj": ((hidden, hidden), 1),
        "mlp.gate_proj": ((wide, hidden), 0),
        "mlp.up_proj": ((wide, hidden), 0),
        "mlp.down_proj": ((hidden, wide), 1),
        "input_layernorm": ((hidden,), None),
        "post_attention_layernorm": ((hidden,), None),
    }
    return {f"model.layers.{i}.{k}.weight": v for i in range(layers) for k, v in layer.items()}


def check_loads(loads: dict[str, Work], filled: list[Any], expected: list[Any]) -> None:
    for name, load in loads.items():
        for tensor in filled:
            tensor.zero_()
        load()
        if not all(map(torch.equal, filled, expected)):
            raise rs.Error(f"bench: what {name} has loaded differs from what was saved")


def _on_rank(work: Path, layers: int, hidden: int, threads: int, g: rs.Group) -> list[Row]:
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    import restride.torch as rst

    warnings.simplefilter("ignore")
    rs.set_num_threads(threads)
    torch.set_num_threads(threads)
    dist.init_process_group("gloo", f"file://{work}/store", rank=g.rank, world_size=g.size)
    mesh = init_device_mesh("cpu", (g.size,))
    torch.manual_seed(g.rank)
    local = {
        name: torch.randn(shape[0] // g.size, *shape[1:], dtype=torch.bfloat16)
        for name, (shape, _) in llama_shapes(layers, hidden).items()
    }
    state = {name: DTensor.from_local(x, mesh, [Shard(0)]) for name, x in local.items()}
    size, output = g.size * sum(x.nbytes for x in local.values()), work / "output"

    def save_by_dcp(folder: Path, count: int) -> None:
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=count))

    def once(contender: Work) -> float:
        if g.rank == 0:
            shutil.rmtree(output, ignore_errors=True)
        g.barrier()
        return float(g.all_reduce(np.array(seconds_of(contender)), "max"))

    def timer(contender: Work) -> float:
        # A virtual machine hands idle pages back to its host, and they are then slow to get. So
        # each contender finds those that it has just used, as in a run that saves again and again.
        once(contender)
        return once(contender)

    save_by_dcp(work / "theirs", 1)
    rst.save(state, work / "ours")
    loads: dict[str, Work] = {
        "restride": partial(rst.load, state, work / "theirs"),
        "DCP": partial(dcp.load, state, checkpoint_id=work / "theirs"),
    }
    crossed = {"DCP, from restride": partial(dcp.load, state, checkpoint_id=work / "ours")}
    check_loads(loads | crossed, [*local.values()], [x.clone() for x in local.values()])
    saves: dict[str, Work] = {"restride": partial(rst.save, state, output)}
    saves |= {f"DCP by {n} threads": partial(save_by_dcp, output, n) for n in {1, threads}}
    rows = [
        Row(f"{case}, {g.size} ranks", race(dict(sorted(ways.items())), 5, timer), "DCP", size)
        for case, ways in (("load", loads), ("save", saves))
    ]
    dist.destroy_process_group()
    return rows


def run(settings: Settings) -> Iterator[Row]:
    layers, hidden = (1, 128) if settings.quick else (16, 2048)
    with folder_in_memory(4 * layers * 26 * hidden**2) as work:
        threads = max(rs.get_num_threads() // RANKS, 1)
        yield from rs.spawn(partial(_on_rank, work, layers, hidden, threads), RANKS)[0]
