"""Runs the suites in a process that is fair to the peers."""

import atexit
import datetime
import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import restride as rs

# Peers get a warm allocator, so that we win nothing on page faults. These are read when a process
# starts.
FAIR_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}
PEERS = {
    "fusion": ("torch",),
    "layers": ("torch",),
    "lengths": ("torch",),
    "models": ("torch", "transformers"),
    "formats": ("torch", "safetensors"),
    "quantized": ("torch", "safetensors"),
    "catalogs": ("torch",),
    "state": ("torch",),
    "sync": ("torch",),
    "backend": ("torch",),
    "dtensor": ("torch",),
    "lookup": ("fbgemm_gpu",),
    "sparse": ("fbgemm_gpu",),
    "torchrec": ("torchrec",),
    "training": ("torch",),
}
FOLDERS = {
    **dict.fromkeys(
        ("checkpoints", "formats", "catalogs", "quantized", "state", "sync"), "checkpoint."
    ),
    **dict.fromkeys(("collectives", "redistribute", "devices"), "distributed."),
    **dict.fromkeys(("fusion", "layers", "lengths", "models"), "fused."),
    **dict.fromkeys(("lookup", "sparse", "torchrec"), "embeddings."),
}
BETWEEN_PROCESSES = ("collectives", "backend", "dtensor", "state", "sync")
CUDA_PEERS = {
    "lookup": ("cupy",),
    "models": ("transformers",),
    "state": ("safetensors",),
    "quantized": ("safetensors",),
}


def _check_arguments(scale: int, json_path: str | None, chart_path: str | None) -> None:
    if not 1 <= scale <= 64:
        raise ValueError(f"bench: --scale {scale} is outside [1, 64]")
    for path in filter(None, (json_path, chart_path)):
        if not Path(path).parent.is_dir() or Path(path).is_dir():
            raise ValueError(f"bench: cannot save to {path!r}; name a file in a folder that exists")
    if chart_path and not chart_path.lower().endswith((".png", ".svg", ".pdf")):
        raise ValueError(f"bench: --chart {chart_path!r} must end in .png, .svg or .pdf")
    if chart_path and not importlib.util.find_spec("matplotlib"):
        raise ValueError("bench: --chart needs matplotlib; install restride[bench]")


def _cuda_suites(suites: Sequence[str], torch: Any) -> dict[str, Callable[[Any], Iterator[Any]]]:
    if torch is None or not torch.cuda.is_available():
        raise ValueError("bench: --device cuda needs PyTorch with CUDA; install restride[bench]")
    from restride._bench.checkpoint import sync
    from restride._bench.gpu import (
        cuda_collectives,
        cuda_devices,
        cuda_lookup,
        cuda_moves,
        cuda_quantized,
        cuda_sparse,
        cuda_state,
    )

    homes = {
        "nccl": cuda_collectives,
        "ipc": cuda_collectives,
        "devices": cuda_devices,
        "lookup": cuda_lookup,
        "sparse": cuda_sparse,
        "state": cuda_state,
        "quantized": cuda_quantized,
    }
    return {
        name: partial(sync.measure_on, "cuda")
        if name == "sync"
        else getattr(homes.get(name, cuda_moves), name)
        for name in suites
    }


def _find_suite(name: str) -> Any:
    if name in ("backend", "dtensor"):
        from restride._bench.distributed.collectives import beside_torch

        return partial(beside_torch, name)
    return importlib.import_module(f"restride._bench.{FOLDERS.get(name, '')}{name}").run


def run(
    suites: Sequence[str],
    device: str,
    scale: int,
    quick: bool,
    compile: bool,
    json_path: str | None,
    chart_path: str | None,
) -> int:
    _check_arguments(scale, json_path, chart_path)
    if any(name not in os.environ for name in FAIR_ENVIRONMENT):
        os.execve(
            sys.executable,
            [sys.executable, *sys.orig_argv[1:]],
            FAIR_ENVIRONMENT | dict(os.environ),
        )

    if device == "cuda":
        # First calls find no kernel from an earlier run, in our cache or in NVIDIA's.
        cache = tempfile.mkdtemp(prefix="restride-bench-")
        atexit.register(shutil.rmtree, cache, ignore_errors=True)
        os.environ.update(
            RESTRIDE_CUDA_DEVICES="4", RESTRIDE_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1"
        )
    from restride._bench import report
    from restride._bench.measure import Settings, torch

    machine = rs.config() | {"processor": rs.get_device_properties("cpu").name}
    machine["date"] = datetime.date.today().isoformat()
    if torch is not None:
        torch.set_num_threads(rs.get_num_threads())
        machine["torch"] = torch.__version__
    title = f"{machine['processor']}, {machine['threads']} threads, {machine['cpu'].split()[0]}"
    if rs.device_count(device) == 0:
        raise ValueError(f"bench: {device} is {machine[device]}")
    on_cuda = _cuda_suites(suites, torch) if device == "cuda" else {}
    if device != "cpu":
        title = f"{machine[device]}; {title}"
    print(f"{title}; PyTorch {machine.get('torch', 'is not installed')}")
    print("Medians, with the interquartile range in brackets.", "Sizes are tiny." if quick else "")
    results = {}
    for suite in suites:
        needs = (CUDA_PEERS if on_cuda else PEERS).get(suite, ())
        if missing := [name for name in needs if not importlib.util.find_spec(name)]:
            print(f"\n{suite}: skipped, because it needs {' and '.join(missing)}")
            continue
        if suite in BETWEEN_PROCESSES and rs.get_num_threads() < 2 and not quick:
            print(f"\n{suite}: skipped, because its ranks need a core each")
            continue
        measure = on_cuda.get(suite) or _find_suite(
            f"gpu.xpu_{suite}" if device == "xpu" else suite
        )
        results[suite] = list(measure(Settings(scale, quick, compile and not quick)))
        print(f"\n{report.format_suite(suite, results[suite])}", flush=True)
        if json_path:
            report.save_json(json_path, machine, results)
    if json_path and not results:
        report.save_json(json_path, machine, results)
    if chart_path:
        report.save_chart(chart_path, title, results)
    return 0
