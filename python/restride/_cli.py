"""The `restride` command. Start-up time counts against every job, so heavy imports wait."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from restride import _core, _internal
from restride._checkpoint import commands as checkpoints
from restride._text import format_table, printable

BENCH_SUITES = (
    "moves",
    "permutations",
    "fusion",
    "layers",
    "lengths",
    "models",
    "calls",
    "redistribute",
    "devices",
    "checkpoints",
    "formats",
    "quantized",
    "catalogs",
    "state",
    "sync",
    "collectives",
    "backend",
    "dtensor",
    "lookup",
    "sparse",
    "torchrec",
    "training",  # last, because its device stays PyTorch's accelerator
)
SUITES_BY_DEVICE = {
    "cpu": BENCH_SUITES,
    "cuda": (
        "moves",
        "permutations",
        "fusion",
        "layers",
        "lengths",
        "models",
        "calls",
        "devices",
        "lookup",
        "sparse",
        "state",
        "quantized",
        "nccl",
        "ipc",
        "sync",
    ),
    "xpu": ("moves",),
}


def _info(args: argparse.Namespace) -> int:
    print(format_table(list(_core.config().items())))
    return 0


def _check(args: argparse.Namespace) -> int:
    from restride._check import check, script_command

    is_command = args.program[:1] == ["--"]
    program = args.program[is_command:]
    if not program:
        raise ValueError("check: name a script, or a command after --")
    if args.nproc is not None and not 1 <= args.nproc <= 64:
        raise ValueError(f"check: --nproc is {args.nproc}; it must be from 1 to 64")
    # A script may follow -- too, as any positional argument may.
    if not is_command or (program[0].endswith(".py") and os.path.isfile(program[0])):
        program = script_command(program[0], program[1:], args.nproc)
    elif args.nproc is not None:
        raise ValueError("check: --nproc takes a script; a command starts its own processes")
    devices = max(4, args.nproc or 0) if args.devices is None else args.devices
    names = ("peer_access", "seed", "alias", "trace")
    return check(program, devices=devices, **{name: getattr(args, name) for name in names})


def _bench(args: argparse.Namespace) -> int:
    known = SUITES_BY_DEVICE[args.device]
    for suite in args.suites:
        if suite not in known:
            raise ValueError(f"bench: suite {suite!r} is not one of {', '.join(known)}")
    from restride._bench.runner import run

    return run(
        args.suites or known,
        args.device,
        args.scale,
        args.quick,
        not args.no_compile,
        args.json,
        args.chart,
    )


def _add_checkpoint_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    source_help = "a checkpoint's folder or file, an s3:// URL, or a Hugging Face model name"
    memory_help = "memory for data in flight (default 256MiB)"
    reshard = commands.add_parser(
        "reshard", help="write a checkpoint in another layout or format", allow_abbrev=False
    )
    reshard.set_defaults(run=checkpoints.reshard)
    add = reshard.add_argument
    add("src", metavar="SRC", help=source_help)
    add("dst", metavar="DST", help="the folder or s3:// prefix to create")
    add("--to", required=True, metavar="LAYOUT", help="full, or any of pp=N,fsdp=N,ep=N,tp=N")
    add("--format", default="safetensors", help="of the output: safetensors (default), dcp or vllm")
    add("--config", metavar="PATH", help="a folder or hub name with the config and tokenizer")
    add("--rules", metavar="FILE", help="rules that rename, fuse, pad or cut tensors")
    add("--invert", action="store_true", help="undo what --rules does to names and shapes")
    add("--dtype", metavar="T", help="cast or dequantize the weights, for example to bf16")
    add("--quantize", metavar="fp8", help="quantize the linear layers, in blocks of 128 by 128")
    add("--max-memory", metavar="SIZE", help=memory_help)
    add("--verify", action="store_true", help="reread the output and compare it with the source")
    add("--dry-run", action="store_true", help="show the layout and write nothing")
    add("--force", action="store_true", help="replace the checkpoint in DST")
    add("--no-sync", action="store_true", help="do not wait until the output is on the disk")
    add("--alone", action="store_true", help="under a launcher, do not work with the other ranks")

    inspect = commands.add_parser("inspect", help="check a checkpoint and show its layout")
    inspect.set_defaults(run=checkpoints.inspect)
    inspect.add_argument("path", metavar="PATH", help=source_help)

    diff = commands.add_parser(
        "diff", help="compare two checkpoints, in any formats and layouts", allow_abbrev=False
    )
    diff.set_defaults(run=checkpoints.diff)
    add = diff.add_argument
    add("a", metavar="A", help=source_help)
    add("b", metavar="B", help="another")
    add("--atol", type=float, metavar="X", help="accept differences up to X, and other dtypes")
    add("--all", action="store_true", help="also list the tensors that are the same")
    add("--max-memory", metavar="SIZE", help=memory_help)

    for command in (reshard, inspect, diff):
        add = command.add_argument
        add("--select", metavar="PREFIX", help="only what is under 'PREFIX.', without that prefix")
        add("--revision", metavar="R", help="the branch, tag or commit of a name on the hub")
        add(
            "--assume-complete",
            action="store_true",
            help="vouch that the ranks without a DCP shard had nothing to save",
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="restride",
        description="Moves tensors at the speed of a plain copy.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"restride {_internal.version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_checkpoint_commands(commands)
    commands.add_parser("info", help="show the build and this machine").set_defaults(run=_info)

    check = commands.add_parser(
        "check",
        help="run a PyTorch program on simulated devices, and find races",
        usage="%(prog)s [options] SCRIPT ...\n       %(prog)s [options] -- COMMAND ...",
        allow_abbrev=False,
    )
    check.set_defaults(run=_check)
    add = check.add_argument
    add("--devices", type=int, metavar="N", help="how many (default 4, or one for each rank)")
    add("--nproc", type=int, metavar="N", help="start N ranks of the script, as torchrun does")
    add("--alias", choices=("cuda", "xpu"), help="let this name the simulated devices too")
    add("--peer-access", default="all", metavar="WIRING", help="all, none, ring or line")
    add("--seed", type=int, default=0, metavar="N", help="picks the order of unordered work")
    add("--trace", metavar="FILE", help="save a trace that Perfetto opens")
    add(
        "program",
        nargs=argparse.REMAINDER,
        metavar="...",
        help="a script, or -- and a command, all of whose Python processes are checked",
    )

    bench = commands.add_parser(
        "bench", help="measure restride beside the installed peers", allow_abbrev=False
    )
    bench.set_defaults(run=_bench)
    add = bench.add_argument
    add(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(BENCH_SUITES)} (default all)"
    )
    add("--device", choices=SUITES_BY_DEVICE, default="cpu", help="where the moves run")
    add("--scale", type=int, default=1, metavar="N", help="make the moves N times as large")
    add("--quick", action="store_true", help="tiny sizes: checks the set-up, not the speed")
    add("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    add("--json", metavar="FILE", help="save the results")
    add("--chart", metavar="FILE", help="save a chart, as .png or .svg (needs matplotlib)")
    return parser


def _stop(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = _parser().parse_args(argv)
    for number in (signal.SIGTERM, signal.SIGHUP):
        # Unwinding removes a half-written output. A signal that nohup ignores stays ignored.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _stop)
    try:
        if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:  # as the entry point left it
            signal.signal(signal.SIGINT, signal.default_int_handler)
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("restride: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # `restride inspect ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, IndexError, OSError, MemoryError, _core.Error) as error:
        ours = isinstance(error, OSError) and error.filename is None and error.strerror
        message = str(getattr(error, "strerror", "") if ours else error) or type(error).__name__
        print("restride:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
        # As in diff(1), 1 says that the two differ.
        return 2 if args.run is checkpoints.diff else 1
