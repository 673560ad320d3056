"""Weight sync from trainers (float32, by rows) into tensor-parallel servers (bfloat16).

There are two of each, on one GPU or with equal shares of the cores; on fewer than four cores, one.
Each process makes its share of the copy.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
from torch.multiprocessing.reductions import reduce_tensor

import restride as rs
import restride.torch as rst
from restride._bench.measure import Row, Settings, Work, race, set_threads, slowest_seconds

# By name: the shape, and the dimension that tensor parallelism cuts.
Model = dict[str, tuple[tuple[int, ...], int | None]]
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@dataclass(frozen=True)
class Case:
    name: str
    layers: int
    hidden: int
    experts: int = 0
    dtype: torch.dtype = torch.float32
    fp8: bool = False
    expandable: bool = False

    def model(self) -> Model:
        """Llama 3's proportions without its embeddings, or a Mixtral of tiny experts."""
        h, ffn = self.hidden, self.hidden * 7 // 2
        layer: Model = {f"self_attn.{x}_proj": ((h // 4, h), 0) for x in "kv"}
        layer |= {"self_attn.q_proj": ((h, h), 0), "self_attn.o_proj": ((h, h), 1)}
        layer |= {f"{x}_layernorm": ((h,), None) for x in ("input", "post_attention")}
        if not self.experts:
            layer |= {f"mlp.{x}_proj": ((ffn, h), 0) for x in ("gate", "up")}
            layer |= {"mlp.down_proj": ((h, ffn), 1)}
        for number in range(self.experts):
            expert, ffn = f"block_sparse_moe.experts.{number}", h * 11 // 16
            layer |= {f"{expert}.{x}": ((ffn, h), 0) for x in ("w1", "w3")}
            layer |= {f"{expert}.w2": ((h, ffn), 1)}
        return {
            f"model.layers.{i}.{k}.weight": v for i in range(self.layers) for k, v in layer.items()
        }

    def config(self) -> dict[str, Any]:
        kind = {"model_type": "mixtral", "num_local_experts": self.experts} if self.experts else {}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": self.hidden}
        heads |= {"num_hidden_layers": self.layers, "vocab_size": 128}
        return {"model_type": "llama", **heads, **kind}


def _in_fp8(cut: dict[str, Any]) -> dict[str, Any]:
    """Fused as vLLM has them, and quantized as transformers does."""
    state: dict[str, Any] = {}
    for name, x in cut.items():
        fused = [(own, parts) for own, parts in FUSED.items() if any(p in name for p in parts)]
        if x.ndim == 1 or (fused and fused[0][1][0] not in name):
            state |= {name: x.bfloat16()} if x.ndim == 1 else {}
            continue
        for own, parts in fused:
            x = torch.cat([cut[name.replace(parts[0], part)] for part in parts])
            name = name.replace(parts[0], own)
        blocks = x.reshape(len(x) // 128, 128, -1, 128)
        factors = blocks.abs().amax((1, 3), keepdim=True).reciprocal() * 448
        state[name] = (blocks * factors).to(torch.float8_e4m3fn).view(x.shape)
        state[name + "_scale_inv"] = factors.reciprocal()[:, 0, :, 0].contiguous()
    return state


class _Rank:
    def __init__(self, g: rs.Group, folder: Path, device: str) -> None:
        self.g, self.folder, self.device, self.pairs = g, folder, device, g.size // 2
        self.trains, self.rank = g.rank < self.pairs, g.rank % self.pairs
        cores = sorted(os.sched_getaffinity(0))[: rs.get_num_threads() * g.size]
        os.sched_setaffinity(0, own := cores[g.rank :: g.size] or cores)
        set_threads(len(own))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", f"file://{folder}/store", rank=g.rank, world_size=g.size)
        self.trainers = dist.new_group(list(range(self.pairs)))
        if device == "cuda":
            torch.cuda.set_device(0)

    def whole(self, model: Model) -> Iterator[tuple[str, Any, int | None]]:
        generator = torch.Generator(self.device).manual_seed(0)
        for name, (shape, dim) in model.items():
            yield name, torch.randn(shape, device=self.device, generator=generator), dim

    def cut(self, x: Any, dim: int | None) -> Any:
        return x if dim is None else x.chunk(self.pairs, dim)[self.rank]

    def seconds(self, work: Work) -> float:
        return slowest_seconds(self.g, self.device, work)

    def kept_handles(self, model: Model, own: dict[str, Any]) -> Work:
        """The best that a script can do on a GPU: map the trainers' shards once, and copy boxes."""
        sent: list[Any] = [None] * self.g.size
        dist.all_gather_object(sent, {k: reduce_tensor(x) for k, x in own.items() if self.trains})
        targets: list[Any] = []
        sources: list[Any] = []
        for name, (_, dim) in ({} if self.trains else model).items():
            shards = [rebuild(*how) for rebuild, how in (sent[i][name] for i in range(self.pairs))]
            targets += [own[name]] if dim == 0 else own[name].chunk(self.pairs)
            sources += [shards[self.rank]] if dim == 0 else [self.cut(x, dim) for x in shards]
        return lambda: [to.copy_(source) for to, source in zip(targets, sources, strict=True)]

    def broadcast(self, model: Model, own: dict[str, Any]) -> None:
        for name, (shape, dim) in model.items():
            full = torch.empty(shape, dtype=torch.bfloat16)
            if self.trains:
                dist.all_gather(list(full.chunk(self.pairs)), own[name].bfloat16(), self.trainers)
            dist.broadcast(full, 0)
            if not self.trains:
                own[name].copy_(self.cut(full, dim))

    def copies(self, moved_bytes: int) -> dict[str, Work]:
        def pair(count: int) -> tuple[Any, Any]:
            x = torch.ones(count // 8, dtype=torch.int32, device=self.device)
            return x, x.clone()

        x, y = pair(moved_bytes // self.g.size)
        ways: dict[str, Work] = {
            "copy by torch": partial(y.copy_, x),
            "copy by restride": partial(rs.copy, y, x),
        }
        if self.device == "cuda":
            x, y = pair(moved_bytes if self.g.rank == 0 else 0)
            ways["one process's copy"] = partial(y.copy_, x)
        return ways

    def measure(self, case: Case, rounds: int) -> Row:
        if case.expandable:
            torch.cuda.empty_cache()
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        model, address = case.model(), self.folder / "weights"
        own, expected = {}, {}
        if self.trains:
            mesh = DeviceMesh.from_group(self.trainers, self.device)
            own = {k: self.cut(x, 0).to(case.dtype, copy=True) for k, x, _ in self.whole(model)}
            state = {k: DTensor.from_local(x, mesh, [Shard(0)]) for k, x in own.items()}
            # vLLM's layout is refused without these. The servers leave them out.
            state |= {
                f"{k}.weight": torch.zeros(128, case.hidden)
                for k in ("model.embed_tokens", "lm_head")
            }
            state |= {"model.norm.weight": torch.zeros(case.hidden)}
            (self.folder / "config.json").write_text(json.dumps(case.config()))
        else:
            cut = {k: self.cut(x, dim).clone() for k, x, dim in self.whole(model)}
            expected = _in_fp8(cut) if case.fp8 else {k: x.bfloat16() for k, x in cut.items()}
            own = {
                k: torch.zeros(x.shape, dtype=x.dtype, device=self.device)
                for k, x in expected.items()
            }
            del cut
        ends: list[Any] = []

        def open_and_sync() -> None:
            where: dict[str, Any] = {
                "layout": f"tp={self.pairs}",
                "rank": self.rank,
                "config": self.folder,
            }
            where |= {"format": "vllm", "quantize": "fp8"} if case.fp8 else {}
            ends.append(
                rst.WeightSender(state, address, self.pairs, process_group=self.trainers)
                if self.trains
                else rst.WeightReceiver(own, address, **where)
            )
            sync()

        def sync() -> None:
            ends[0].send() if self.trains else ends[0].receive()

        first_seconds = self.seconds(open_and_sync)
        if not all(
            torch.equal(own[k].view(torch.uint8), x.contiguous().view(torch.uint8))
            for k, x in expected.items()
        ):
            raise rs.Error(f"bench: restride's result for {case.name!r} differs from the reference")
        moved_bytes = int(self.g.all_reduce(np.array(sum(x.nbytes for x in own.values()))))
        contenders = {"restride": sync, **self.copies(moved_bytes)}
        is_plain = not (case.fp8 or case.experts or case.expandable)
        if is_plain and self.device == "cuda":
            contenders["kept handles"] = self.kept_handles(model, own)
        timings = race(contenders, rounds, self.seconds)
        if is_plain and self.device == "cpu" and case.dtype == torch.float32:
            timings |= race({"broadcast": partial(self.broadcast, model, own)}, 2, self.seconds)
        ends[0].close()
        self.g.barrier()
        return Row(case.name, timings, "copy", moved_bytes, {"first sync ms": 1e3 * first_seconds})


def _measure(folder: Path, device: str, cases: list[Case], rounds: int, g: rs.Group) -> list[Row]:
    rank = _Rank(g, folder, device)
    rows = [rank.measure(case, rounds) for case in cases]
    dist.destroy_process_group()
    return rows


def measure_on(device: str, settings: Settings) -> Iterator[Row]:
    layers = 1 if settings.quick else (4 if device == "cuda" else 2) * settings.scale
    hidden, experts = (1024, 4) if settings.quick else (4096, 256)
    stacks = 1 if settings.quick else 26 * settings.scale
    cases = [
        Case("float32 to bfloat16", layers, hidden),
        Case("bfloat16 to bfloat16", layers, hidden, dtype=torch.bfloat16),
        Case("fused, to block FP8", layers, hidden, fp8=True),
        Case(f"{stacks * (3 * experts + 6):,} small tensors", stacks, 256, experts),
    ]
    if device == "cuda":
        cases.append(Case("expandable segments", layers, hidden, expandable=True))
    size = 4 if device == "cuda" or rs.get_num_threads() >= 4 else 2
    with tempfile.TemporaryDirectory() as folder:
        rounds = 2 if settings.quick else 21
        yield from rs.spawn(partial(_measure, Path(folder), device, cases, rounds), size, 300)[0]


def run(settings: Settings) -> Iterator[Row]:
    return measure_on("cpu", settings)
