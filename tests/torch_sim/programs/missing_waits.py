"""Collectives and messages with a wait left out, each after its corrected twin.

The argument names the backend. Each fault must bring a report with its marked lines and its fix.
"""

import inspect
import os
import sys
import time

import torch
import torch.distributed as dist

import restride.torch as rst

RANK = int(os.environ["RANK"])
FAULTS = {}


def fault(op, fix):
    return lambda program: FAULTS.setdefault(program, (op, fix))


def values():
    return torch.arange(8.0, device="cuda") + RANK


def side_stream():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


@fault("all_reduce", "call wait() on the Work of 'all_reduce'")
def the_result_is_read_long_after(waits):
    x = values()
    work = dist.all_reduce(x, async_op=True)  # racing
    time.sleep(0.05)
    if waits:
        work.wait()
    return x.max().item() == 15  # racing


@fault("reduce_scatter", "call wait() on the Work of 'reduce_scatter'")
def the_input_is_cleared(waits):
    x, out = values(), torch.empty(4, device="cuda")
    work = dist.reduce_scatter_tensor(out, x, async_op=True)  # racing
    if waits:
        work.wait()
    x.zero_()  # racing
    work.wait()
    return out[0].item() == 1 + 8 * RANK


@fault("all_gather", "call wait() on the Work of 'all_gather', while stream")
def another_stream_has_waited(waits):
    side, out = side_stream(), torch.empty(16, device="cuda")
    work = dist.all_gather_into_tensor(out, values(), async_op=True)  # racing
    work.wait()
    with side:
        if waits:
            work.wait()
        return out.sum().item() == 64  # racing


@fault("broadcast", "make the stream that is current at the second wait for stream")
def the_producer_is_on_another_stream(waits):
    x, side = values(), side_stream()
    with side:
        x *= 2  # racing
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    dist.broadcast(x, 1, async_op=True).wait()  # racing
    return x[0].item() == 2


@fault("all_to_all", "make the default stream of")
def a_blocking_call_blocks_only_its_stream(waits):
    x, out = values(), values()
    with side_stream() as side:
        dist.all_to_all_single(out, x)  # racing
    dist.all_reduce(values())
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    return out[0].item() == 4 * RANK  # racing


@fault("send", "call wait() on the Work of 'send'")
def what_is_being_sent_changes(waits):
    x, out = values(), values()
    receiving = dist.irecv(out, 1 - RANK)
    work = dist.isend(x, 1 - RANK)  # racing
    if waits:
        work.wait()
    x.neg_()  # racing
    work.wait(), receiving.wait()
    return out[0].item() == 1 - RANK


@fault("recv", "call wait() on the Work of 'recv'")
def a_message_is_read_before_it_is_even_sent(waits):
    out = values()
    work = dist.irecv(out, 1 - RANK, tag=5 + waits)  # racing
    early = None if waits else out[0].item()  # racing
    dist.all_reduce(torch.zeros(1), group=ON_HOST)
    dist.isend(values(), 1 - RANK, tag=5 + waits).wait()
    work.wait()
    return (out[0].item() if waits else early) == 1 - RANK


if __name__ == "__main__":
    simulation = rst.simulate(devices=2, alias="cuda")
    torch.cuda.set_device(RANK)
    dist.init_process_group(sys.argv[1])
    ON_HOST = dist.new_group(backend="gloo")
    for program, (op, fix) in FAULTS.items():
        before = len(simulation.races)
        assert program(True) and simulation.races[before:] == [], simulation.races[before:]
        torch.cuda.synchronize()
        program(False)
        torch.cuda.synchronize()
        lines, first = inspect.getsourcelines(program)
        marked = [f"waits.py:{first + i}\n" for i, line in enumerate(lines) if "# racing" in line]
        report = simulation.races[before]
        assert all(part in report for part in [f"'{op}'", fix, *marked]), report
    dist.destroy_process_group()
