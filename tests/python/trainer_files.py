"""One state, written in each format by PyTorch itself, without starting any ranks."""

import contextlib
import itertools
import json
import math
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from helpers import distinct

FLOATS = {
    "rows": distinct(13, 6),
    "turned": distinct(9, 7, start=100).T,
    "cube": distinct(3, 4, 5, start=200).permute(2, 0, 1),
    "short": distinct(2, start=300),
    "wide": distinct(5, 60_001, start=400),
}
STATE = FLOATS | {
    "odd": distinct(7, start=3).to(torch.uint8),
    "half": distinct(4, 3).bfloat16(),
    "eighth": distinct(3, 5).to(torch.float8_e4m3fn),
    "counts": distinct(5, 2).long() << 40,
    "mask": distinct(3, 3) % 2 > 0,
    "step": torch.tensor(1001.0),
    "none": torch.empty(0, 4),
}


@contextlib.contextmanager
def as_rank(rank, *shape):
    """Yields a mesh whose collectives do nothing."""
    dist.init_process_group("fake", rank=rank, world_size=math.prod(shape), store=FakeStore())
    try:
        yield init_device_mesh("cpu", shape)
    finally:
        dist.destroy_process_group()


def piece(x, dim, parts, index):
    step = -(-x.shape[dim] // parts)
    return x[(slice(None),) * dim + (slice(index * step, (index + 1) * step),)]


def local_of(x, mesh, placements):
    for size, index, placement in zip(mesh.shape, mesh.get_coordinate(), placements, strict=True):
        if isinstance(placement, _StridedShard):
            dim, factor = placement.dim, placement.split_factor
            own = [piece(piece(x, dim, factor, i), dim, size, index) for i in range(factor)]
            x = torch.cat(own, dim)
        elif isinstance(placement, Shard):
            x = piece(x, placement.dim, size, index)
    return x


def sharded(x, mesh, placements):
    local = local_of(x, mesh, placements).clone()
    return DTensor.from_local(local, mesh, placements, shape=x.shape, stride=x.stride())


def placements_for(number, x):
    choices = [[Shard(0), Replicate()], [_StridedShard(0, split_factor=2), Shard(0)]]
    choices += [[Shard(0), Shard(1)], [Shard(1), Shard(1)]] if x.ndim > 1 else []
    return choices[number % len(choices)] if x.ndim else [Replicate(), Replicate()]


class InChunks(torch.Tensor):
    """Has DCP write the chunks of a 3 x 2 mesh, the empty ones too, in their own strides."""

    def __new__(cls, x):
        return cls._make_subclass(cls, x)

    def __init__(self, x):
        self.x, self.chunks = x, {}
        for index in itertools.product(*map(range, (3, 2)[: x.ndim])):
            local, start = x, [0] * x.ndim
            for dim, i in enumerate(index):
                start[dim] = min(-(-x.shape[dim] // (3, 2)[dim]) * i, x.shape[dim])
                local = piece(local, dim, (3, 2)[dim], i)
            self.chunks[torch.Size(start)] = local.clone()

    def __create_write_items__(self, name, _):
        properties = metadata.TensorProperties(self.x.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, start),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    metadata.ChunkStorageMetadata(start, local.shape), properties, self.x.shape
                ),
            )
            for start, local in self.chunks.items()
        ]

    def __get_tensor_shard__(self, index):
        return self.chunks[index.offset]


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # DCP's, that there is one process
        yield


@contextlib.contextmanager
def without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(True)


def save_dcp(folder, state, use_collectives=True, **options):
    with quietly():
        writer = dcp.FileSystemWriter(folder, **options)
        dcp.save(state, storage_writer=writer, no_dist=True, use_collectives=use_collectives)
    return folder


def load_dcp(state, folder):
    with quietly():
        dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def _dcp(**options):
    return lambda folder, state: save_dcp(
        folder, {k: InChunks(x) for k, x in state.items()}, **options
    )


def _dcp_of_safetensors(folder, state):
    whole = {name: x.contiguous() for name, x in state.items()}
    save_dcp(folder, whole | {"lr": 0.5}, serialization_format=SerializationFormat.SAFETENSORS)


def _safetensors(folder, state):
    save_file({name: x.contiguous() for name, x in state.items()}, folder / "model.safetensors")


def _torch_save(folder, state):
    torch.save(state, folder / "pytorch_model.bin")


def _before_zip(folder, state):
    torch.save(state, folder / "weights.pth", _use_new_zipfile_serialization=False)


def _indexed(folder, state):
    weight_map = {
        name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(state)
    }
    for file in set(weight_map.values()):
        torch.save(
            {name: x for name, x in state.items() if weight_map[name] == file}, folder / file
        )
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


def _verl(folder, state):
    for rank in range(6):
        with as_rank(rank, 3, 2) as mesh:
            own = {
                k: sharded(x, mesh, placements_for(i, x)) for i, (k, x) in enumerate(state.items())
            }
            torch.save(own, folder / f"model_world_size_6_rank_{rank}.pt")


def _zero(stage):
    """After DeepSpeed's own, which the long tests use."""

    def write(folder, state):
        trained = {name: x for name, x in state.items() if name in FLOATS}
        module = {k: torch.empty(0) if stage == 3 and k in trained else x for k, x in state.items()}
        model = {"module": module, "buffer_names": [k for k in state if k not in trained]}
        model["param_shapes"] = [{name: x.shape for name, x in trained.items()}]
        flats = [x.flatten() for x in trained.values()]
        padded = [torch.nn.functional.pad(x, (0, -len(x) % 3)).view(3, -1) for x in flats]
        (folder / "latest").write_text("global_step7\n")
        (step := folder / "global_step7").mkdir()
        for rank in range(3):
            own = {"zero_stage": stage, "partition_count": 3}
            if stage == 3:
                own["fp32_flat_groups"] = torch.cat([x[rank] for x in padded]).split(40_000)
            else:
                own["single_partition_of_fp32_groups"] = [torch.cat(flats).chunk(3)[rank].clone()]
            start = f"zero_pp_rank_{rank}_mp_rank_00"
            torch.save({"optimizer_state_dict": own}, step / f"{start}_optim_states.pt")
            torch.save(model, step / f"{start if stage == 3 else 'mp_rank_00'}_model_states.pt")

    return write


WRITERS = {
    "safetensors": _safetensors,
    "torch.save": _torch_save,
    "torch.save before zip": _before_zip,
    "torch.save with an index": _indexed,
    "verl": _verl,
    "DCP": _dcp(thread_count=3),
    "DCP with zstd": _dcp(_extensions=[ZStandard()]),
    "DCP without collectives": _dcp(use_collectives=False),
    "DCP of safetensors": _dcp_of_safetensors,
    "ZeRO-2": _zero(2),
    "ZeRO-3": _zero(3),
}


def write(format, folder, state=STATE):
    folder.mkdir(parents=True)
    WRITERS[format](folder, state)
    return folder
