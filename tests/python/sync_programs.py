"""Trainers and servers for the tests of weight sync. Most of these run in a Process."""

import ctypes
import os
import socket
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import restride as rs
import restride.torch as rst
from helpers import ADDRESSES, assert_same_bits
from on_devices import hostile_devices
from processes import on_all

TOKEN = "a secret of the tests"
SHAPES = {"rows": (1501, 1024), "columns": (700, 2050), "norm": (33,), "scale": (), "none": (0, 3)}


def values_of(name, version, shapes=SHAPES):
    """Distinct in float32, and different in each version even in bfloat16."""
    count = torch.Size(shapes[name]).numel()
    ramp = torch.arange(count, dtype=torch.float32).view(shapes[name]) + 100 * len(name) + 1
    return ramp * 2.0 ** (version % 60 - 30)


def free_port(host="127.0.0.1"):
    with socket.create_server((host, 0)) as probe:
        return f"{host}:{probe.getsockname()[1]}"


def in_background(function, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def sync_here(sender, *receivers):
    """With all sides in this process."""
    pending = [in_background(receiver.receive, 30) for receiver in receivers]
    while not any(own.done() and own.exception() for own in pending):
        try:
            version = sender.send(0.2)
        except rs.TimeoutError:
            continue
        assert [own.result() for own in pending] == [version] * len(receivers)
        return version
    raise next(own.exception() for own in pending if own.done() and own.exception())


def join(me, store, rank, size):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    me.rank = rank


def start_trainers(start, store, count, **options):
    trainers = [start(**options) for _ in range(count)]
    for rank, trainer in enumerate(trainers):
        trainer.begin(join, store, rank, count)
    for trainer in trainers:
        trainer.result()
    return trainers


def open_trainer(me, address, receivers, device="cpu", shapes=SHAPES):
    me.mesh, me.shapes, me.version = init_device_mesh(device, (dist.get_world_size(),)), shapes, 0
    me.state = {
        name: distribute_tensor(
            torch.zeros(shape), me.mesh, [Shard(0) if shape else Replicate()], src_data_rank=None
        )
        for name, shape in shapes.items()
    }
    me.sender = rst.WeightSender(me.state, address, receivers, TOKEN)


def train(me, version):
    for name, own in me.state.items():
        whole = values_of(name, version, me.shapes)
        part = whole.chunk(me.mesh.size())[me.rank] if whole.ndim and len(whole) else whole
        own.to_local().copy_(part)


def step(me, timeout=30):
    """Writes the next version, sends it, and spoils it at once."""
    train(me, me.version + 1)
    me.version = me.sender.send(timeout)
    for own in me.state.values():
        own.to_local().fill_(torch.nan)
    return me.version, me.sender.delivered


def open_server(me, address, device="cpu", dtype=torch.bfloat16, shapes=SHAPES):
    me.shapes = shapes
    me.state = {k: torch.zeros(shape, dtype=dtype, device=device) for k, shape in shapes.items()}
    me.receiver = rst.WeightReceiver(me.state, address, TOKEN)


def check(me, version):
    for name, own in me.state.items():
        assert_same_bits(own.cpu(), values_of(name, version, me.shapes).to(own.dtype))


def take(me, timeout=30):
    check(me, version := me.receiver.receive(timeout))
    return version


def sync(trainers, servers):
    for server in servers:
        server.begin(take)
    (version, delivered), *_ = on_all(trainers, step)
    assert [server.result() for server in servers] == [version] * len(servers)
    assert delivered == len(servers)
    return version


def transports_of(server):
    return server(lambda me: me.receiver.transports)


def shard_model(me, weights, device, address, saved, receivers=2):
    mesh = init_device_mesh(device, (torch.distributed.get_world_size(),))
    state = {
        k: distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None) for k, x in weights.items()
    }
    rst.save(state, saved)
    me.sender = rst.WeightSender(state, address, receivers, TOKEN)


def shard_noise(me, shapes, address, saved):
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    shard_model(me, weights, "cpu", address, saved, receivers=1)


def serve_rank(me, tensors, device, address, where):
    state = {name: x.to(device) for name, x in load(tensors).items()}
    addresses = [x.data_ptr() for x in state.values()]
    me.receiver = rst.WeightReceiver(state, address, TOKEN, **where)
    assert me.receiver.receive(30) == 1 and addresses == [x.data_ptr() for x in state.values()]
    return save({name: x.cpu() for name, x in state.items()})


def open_server_for(me, expected, address, options):
    me.expected = load(expected)
    me.state = {name: torch.empty_like(x) for name, x in me.expected.items()}
    me.receiver = rst.WeightReceiver(me.state, address, TOKEN, **options)


def take_into_zeros(me):
    for own in me.state.values():
        own.zero_()
    me.receiver.receive(30)
    for name, own in me.state.items():
        assert_same_bits(own, me.expected[name])
    return me.receiver.transports


def hold_a_stage(me, weights, address):
    """Two stages, each with FSDP2 over TP."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
    name = f"stage{mesh['pp'].get_local_rank()}"
    layers = {"up": torch.nn.Linear(10, 12), "down": torch.nn.Linear(12, 10)}
    stage = torch.nn.ModuleDict({name: torch.nn.ModuleDict(layers)})
    stage.load_state_dict({key: weights[key] for key in stage.state_dict()})
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    parallel.parallelize_module(stage[name], mesh["tp"], plan)
    fully_shard(stage[name].up, mesh=mesh["dp"])
    fully_shard(stage[name].down, mesh=mesh["dp"])
    experts = distribute_tensor(
        weights[f"{name}.experts"], mesh["dp", "tp"], [Replicate(), Shard(0)]
    )
    stage[name].experts = torch.nn.Parameter(experts)
    return rst.WeightSender({"model": stage, "step": 7}, address).send(30)


def reallocate(me, how):
    if how == "replaced":
        me.state["rows"] = torch.zeros_like(me.state["rows"])
    elif how == "data":
        me.state["rows"]._local_tensor.data = me.state["rows"].to_local().clone()
    else:
        # All at once, so that the driver gets the memory back, and may reuse the addresses.
        storages = [own.to_local().untyped_storage() for own in me.state.values()]
        sizes = [storage.nbytes() for storage in storages]
        for storage in storages:
            storage.resize_(0)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        for storage, size in zip(storages, sizes, strict=True):
            storage.resize_(size)


def slowly_fill(x, value):
    def fill(array):
        time.sleep(0.05)
        array.fill(value)

    rs.current_stream(x.device).launch(fill, writes=[x])


def train_on_sim(me, address):
    with hostile_devices("none", 2) as (_, second):
        x = rs.zeros((600, 2000), "float32", device=second)
        sender = rs.WeightSender({"x": x}, address, token=TOKEN)
        rs.synchronize(second)
        with rs.Stream(second):
            for version in (1, 2, 3):
                slowly_fill(x, version)
                assert sender.send(30) == version
            x.fill_(-1)
            rs.synchronize(second)


def serve_on_sim(me, address):
    with hostile_devices("none", 2) as (first, _):
        x = rs.zeros((600, 2000), "float16", device=first)
        receiver, seen = rs.WeightReceiver({"x": x}, address, TOKEN), []
        for _ in range(3):
            receiver.receive(30)
            seen.append(x.clone())  # which is still under way in the next call
        return [np.unique(own.numpy()).tolist() for own in seen], receiver.transports


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_in_use():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    counts = mallinfo2().counts
    return counts[4] + counts[7]  # in mappings of their own, and in arenas


def resources(me):
    with open("/proc/self/maps") as maps, open("/proc/self/statm") as pages:
        mappings, resident = len(maps.readlines()), int(pages.read().split()[1]) // 256
    files, threads = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task"))
    memory = {"resident MiB": resident, "heap MiB": heap_in_use() >> 20}
    return {"files": files, "threads": threads, "mappings": mappings, **memory}


def pose_as_host(me, name):
    """For a machine with one GPU, and perhaps no network namespaces."""
    from restride._checkpoint.venue import Venue

    Venue.takes_shortcuts = False
    os.environ.update(NCCL_HOSTID=name, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def simulate(me, seed):
    me.simulation = rst.simulate(devices=1, seed=seed)


class Way:
    """Starts the processes of a sync that should take this transport."""

    def __init__(self, name, request, start, folder):
        name, is_checked = name.removesuffix(", checked"), name.endswith(", checked")
        self.name, self.folder, self.count = name, folder, 0
        self.device = "sim" if is_checked else "cuda" if name in ON_GPUS else "cpu"
        self.dtype = torch.float32 if name == "single copy" else torch.bfloat16
        self.hosts = request.getfixturevalue("hosts") if name == "Gloo" else [None, None]
        self.address = str(folder / "weights")
        if name in ("Gloo", "NCCL"):
            self.address = f"{ADDRESSES[0]}:29400" if name == "Gloo" else free_port()
        self._start = start

    def start(self, side, **options):
        process = self._start(host=self.hosts[side], **options)
        self.count += 1
        if self.name == "NCCL":
            process(pose_as_host, f"host{self.count}")
        if self.device == "sim":
            process(simulate, self.count)
        return process

    def ranks(self, count):
        pooled = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
        options = {"env": pooled} if self.name == "a buffer in CUDA IPC" else {}
        store = self.folder / f"store{self.count}"
        ranks = start_trainers(lambda: self.start(0, **options), store, count)
        if self.name == "CUDA IPC, of pages":
            settings = "expandable_segments:True"
            on_all(ranks, lambda me: torch._C._accelerator_setAllocatorSettings(settings))
        return ranks

    def trainers(self, receivers, count=2, shapes=SHAPES):
        trainers = self.ranks(count)
        on_all(trainers, open_trainer, self.address, receivers, self.device, shapes)
        return trainers

    def server(self, shapes=SHAPES):
        server = self.start(1)
        server(open_server, self.address, self.device, self.dtype, shapes)
        return server


ON_GPUS = ["CUDA IPC", "CUDA IPC, of pages", "a buffer in CUDA IPC", "NCCL"]


@pytest.fixture(
    params=["shared memory", "single copy", "Gloo"]
    + [
        pytest.param(f"{name}, checked", marks=pytest.mark.long)
        for name in ("shared memory", "Gloo")
    ]
    + [pytest.param(name, marks=pytest.mark.cuda) for name in ON_GPUS]
)
def way(request, start, tmp_path):
    """Each transport of weight sync."""
    return Way(request.param, request, start, tmp_path)
