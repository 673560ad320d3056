"""A Llama-shaped model between files in memory and a GPU's parameters, beside other loaders."""

import importlib.util
import json
import shutil
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import restride as rs
from restride._bench.checkpoint.checkpoints import folder_in_memory
from restride._bench.checkpoint.state import check_loads, llama_shapes
from restride._bench.gpu.cuda_measure import DEVICE
from restride._bench.measure import Row, Settings, Work, race, seconds_of, torch

Tensors = dict[str, Any]
TP, RANK = 4, 1


def _by_safetensors(files: list[str], state: Tensors, cut: Callable[[str, Any], Any]) -> None:
    from safetensors import safe_open

    for path in files:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                state[name].copy_(cut(name, file.get_tensor(name)))


def _by_instanttensor(files: list[str], state: Tensors) -> None:
    import instanttensor

    with instanttensor.safe_open(files, framework="pt", device=0) as opened:
        for name, tensor in opened.tensors():
            state[name].copy_(tensor)


def _by_fastsafetensors(files: list[str], state: Tensors) -> None:
    import fastsafetensors

    with fastsafetensors.fastsafe_open(filenames=files, nogds=True, device=DEVICE) as opened:
        for name in opened.keys():  # noqa: SIM118
            state[name].copy_(opened.get_tensor(name))


def _by_runai(files: list[str], state: Tensors) -> None:
    import runai_model_streamer

    with runai_model_streamer.SafetensorsStreamer() as streamer:
        streamer.stream_files(files)
        for name, tensor in streamer.get_tensors():
            state[name].copy_(tensor)


LOADERS = {
    "InstantTensor": ("instanttensor", _by_instanttensor),
    "fastsafetensors": ("fastsafetensors", _by_fastsafetensors),
    "Run:ai": ("runai_model_streamer", _by_runai),
}


def _synchronized(work: Work) -> float:
    torch.cuda.synchronize()
    return seconds_of(lambda: (work(), torch.cuda.synchronize()))


class _Bench:
    def __init__(self, work: Path, layers: int, hidden: int) -> None:
        from safetensors.torch import save_file

        self.work, self.shapes = work, llama_shapes(layers, hidden)
        self.model = {
            name: torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)
            for name, (shape, _) in self.shapes.items()
        }
        self.size = sum(x.nbytes for x in self.model.values())
        self.pinned = torch.empty(self.size, dtype=torch.uint8, pin_memory=True)
        self.on_gpu = torch.empty(self.size, dtype=torch.uint8, device=DEVICE)
        (work / "hub").mkdir()
        config = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8}
        (work / "hub/config.json").write_text(json.dumps(config))
        self.files = [f"{work}/hub/model-{i:05}-of-00002.safetensors" for i in (1, 2)]
        names, half = list(self.model), len(self.model) // 2
        for path, own in zip(self.files, (names[:half], names[half:]), strict=True):
            save_file({name: self.model[name].cpu() for name in own}, path)

    def _load_row(self, case: str, loads: dict[str, Work], state: Tensors, wanted: Tensors) -> Row:
        first = _synchronized(loads["restride"])
        check_loads(loads, list(state.values()), list(wanted.values()))
        size = sum(x.nbytes for x in state.values())
        bus = partial(self.on_gpu[:size].copy_, self.pinned[:size])
        timings = race(loads | {"bus": bus}, 3, _synchronized)
        notes = {"GB/s": size / timings["restride"].seconds / 1e9, "first call ms": first * 1e3}
        return Row(case, timings, "bus", size, notes)

    def loads(self) -> Iterator[Row]:
        import torch.distributed.checkpoint as dcp

        import restride.torch as rst

        state = {name: torch.empty_like(x) for name, x in self.model.items()}
        loads: dict[str, Work] = {
            "restride": partial(rst.load, state, self.work / "hub"),
            "safetensors": partial(_by_safetensors, self.files, state, lambda _, x: x),
        }
        for name, (module, load) in LOADERS.items():
            if importlib.util.find_spec(module):
                loads[name] = partial(load, self.files, state)
        yield self._load_row("load from safetensors", loads, state, self.model)

        folder = self.work / "dcp"
        dcp.save(self.model, storage_writer=dcp.FileSystemWriter(folder, thread_count=8))
        loads = {
            "restride": partial(rst.load, state, folder),
            "DCP": partial(dcp.load, state, checkpoint_id=folder),
        }
        yield self._load_row("load from DCP", loads, state, self.model)
        shutil.rmtree(folder)

        def cut(name: str, tensor: Any) -> Any:
            dim = self.shapes[name][1]
            return tensor if dim is None else tensor.chunk(TP, dim)[RANK]

        wanted = {name: cut(name, x).contiguous() for name, x in self.model.items()}
        state = {name: torch.empty_like(x) for name, x in wanted.items()}
        loads = {
            "restride": partial(rst.load, state, self.work / "hub", layout=f"tp={TP}", rank=RANK),
            "safetensors": partial(_by_safetensors, self.files, state, cut),
        }
        yield self._load_row(f"load one rank of tp={TP}", loads, state, wanted)

    def saves(self) -> Iterator[Row]:
        import torch.distributed.checkpoint as dcp
        from safetensors.torch import save_file

        import restride.torch as rst

        output, pending = self.work / "output", list[Any]()

        def timer(work: Work) -> float:
            shutil.rmtree(output, ignore_errors=True)
            seconds = _synchronized(work)
            while pending:
                pending.pop().result()
            return seconds

        def by_safetensors() -> None:
            output.mkdir()
            save_file(self.model, output / "model.safetensors")

        def by_dcp() -> None:
            dcp.save(self.model, storage_writer=dcp.FileSystemWriter(output, thread_count=8))

        cases: dict[str, dict[str, Work]] = {
            "save": {
                "restride": partial(rst.save, self.model, output),
                "DCP": by_dcp,
                "safetensors": by_safetensors,
            },
            "stall of an asynchronous save": {
                "restride": lambda: pending.append(rst.save(self.model, output, async_op=True)),
                "DCP": lambda: pending.append(dcp.async_save(self.model, checkpoint_id=output)),
            },
        }
        state = {name: torch.empty_like(x) for name, x in self.model.items()}
        reload: dict[str, Work] = {"DCP": partial(dcp.load, state, checkpoint_id=output)}
        for case, saves in cases.items():
            first = timer(saves["restride"])
            check_loads(reload, list(state.values()), list(self.model.values()))
            timings = race(saves | {"bus": partial(self.pinned.copy_, self.on_gpu)}, 2, timer)
            speed = self.size / timings["restride"].seconds / 1e9
            yield Row(
                case, timings, "bus", self.size, {"GB/s": speed, "first call ms": first * 1e3}
            )


def state(settings: Settings) -> Iterator[Row]:
    layers, hidden = (2, 256) if settings.quick else (16, 4096)
    with folder_in_memory(3 * layers * 26 * hidden**2) as work, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # DCP's, that there is one process
        bench = _Bench(work, layers, hidden)
        yield from bench.loads()
        yield from bench.saves()
    rs.empty_cache()
