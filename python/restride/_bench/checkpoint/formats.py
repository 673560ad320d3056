"""The `checkpoints` suite's model as trainers write it, converted by whole processes."""

import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import restride as rs
from restride._bench.checkpoint.checkpoints import WAYS, beside_cp, folder_in_memory, write_model
from restride._bench.measure import Row, Settings, Work, torch


def _read(work: Path) -> dict[str, Any]:
    return {name: torch.from_dlpack(x[...]) for name, x in rs.Checkpoint(work / "full").items()}


def _save_by_dcp(work: Path, g: rs.Group) -> None:
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    dist.init_process_group("gloo", f"file://{work}/store", rank=g.rank, world_size=g.size)
    mesh, state = init_device_mesh("cpu", (g.size,)), {}
    for name, stored in rs.Checkpoint(work / "full").items():
        rows = stored.shape[0] // g.size
        local = torch.from_dlpack(stored[g.rank * rows : (g.rank + 1) * rows])
        state[name] = DTensor.from_local(local, mesh, [Shard(0)])
    dcp.save(state, checkpoint_id=work / "source")
    dist.destroy_process_group()


def save_as_zero3(folder: Path, tensors: Mapping[str, Any], ranks: int) -> None:
    """DeepSpeed's files, less its optimizer's moments. The ranks divide each tensor's size."""
    folder.mkdir()
    shapes = {name: x.shape for name, x in tensors.items()}
    for rank in range(ranks):
        flat = torch.cat([x.view(ranks, -1)[rank] for x in tensors.values()])
        state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
        start = f"{folder}/zero_pp_rank_{rank}_mp_rank_00"
        torch.save({"optimizer_state_dict": state}, f"{start}_optim_states.pt")
        torch.save({"module": {}, "param_shapes": [shapes]}, f"{start}_model_states.pt")


def save_as_dtensors(folder: Path, tensors: Mapping[str, Any], ranks: int) -> None:
    """A file for each rank, as verl saves them. The ranks divide each tensor's rows."""
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    folder.mkdir()
    for rank in range(ranks):
        dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
        mesh = init_device_mesh("cpu", (ranks,))
        parts = ((name, x.unflatten(0, (ranks, -1))[rank].clone()) for name, x in tensors.items())
        state = {name: DTensor.from_local(part, mesh, [Shard(0)]) for name, part in parts}
        torch.save(state, folder / f"model_world_size_{ranks}_rank_{rank}.pt")
        dist.destroy_process_group()


def _by_dcp(source: Path, output: Path) -> None:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    output.mkdir()
    dcp_to_torch_save(source, output / "model.pt")


def _by_script(source: Path, output: Path) -> None:
    from safetensors.torch import save_file

    output.mkdir()
    save_file(torch.load(source / "pytorch_model.bin", mmap=True), output / "model.safetensors")


def run(settings: Settings) -> Iterator[Row]:
    layers, hidden, rounds = (2, 128, 2) if settings.quick else (16, 2048, 3)
    with folder_in_memory(4 * layers * 30 * hidden**2) as work:
        write_model(work / "full", layers, hidden)
        source, output = work / "source", work / "output"
        yield beside_cp("full to DCP", work / "full", ["full", "--format", "dcp"], {}, rounds)

        rs.spawn(partial(_save_by_dcp, work), WAYS)
        peers: dict[str, Work] = {"dcp_to_torch_save": partial(_by_dcp, source, output)}
        yield beside_cp(f"DCP of {WAYS} ranks to full", source, ["full"], peers, rounds)
        flags = [f"tp={WAYS}", "--config", str(work / "full")]
        yield beside_cp(f"DCP of {WAYS} ranks to tp={WAYS}", source, flags, {}, rounds)
        shutil.rmtree(source)

        source.mkdir()
        torch.save(_read(work), source / "pytorch_model.bin")
        peers = {"safetensors script": partial(_by_script, source, output)}
        yield beside_cp("torch.save to full", source, ["full"], peers, rounds)
        shutil.rmtree(source)

        # Master weights are float32, so half as many make the same bytes.
        save_as_zero3(source, {k: x.view(torch.float32) for k, x in _read(work).items()}, WAYS)
        yield beside_cp(f"ZeRO-3 of {WAYS} ranks to full", source, ["full"], {}, rounds)
