"""Drops FSDP2's own waits, and expects a report for each that is needed.

Of its twelve, seven are needed alone. Three are made by the all-gather stream for what its copy-in
stream has waited for, which it follows anyway. And two end the backward with the same point of the
reduce-scatter stream, so that either is enough.
"""

import linecache
import sys

import torch
import torch.distributed as dist
from parallel import RANK, blocks, shard_fully, train

import restride as rs
import restride.torch as rst

seen, dropped = {}, set()


def droppable(wait):
    def call(stream, other):
        frame = sys._getframe(1)
        site = frame.f_code.co_filename, frame.f_lineno
        if "_fully_shard" in site[0]:
            seen[site] = f"{frame.f_code.co_name}: {linecache.getline(*site).strip()}"
        if site not in dropped:
            wait(stream, other)

    return call


def report_without(*sites):
    dropped.update(sites)
    try:
        with rst.simulate(devices=2):
            train(shard_fully(blocks().cuda()), "cuda")
    except rs.RaceError as error:
        return str(error)
    finally:
        dropped.clear()
    return None


rst.simulate(devices=2, alias="cuda")
torch.cuda.set_device(RANK)
dist.init_process_group("nccl")
for name in ("wait_stream", "wait_event"):
    setattr(torch.sim.Stream, name, droppable(getattr(torch.sim.Stream, name)))
assert report_without() is None and len(seen) == 12, seen
following = [site for site, text in seen.items() if "ctx.all_gather_stream.wait" in text]
ending = [site for site, text in seen.items() if "final" in text]
assert (len(following), len(ending)) == (3, 2), seen
assert report_without(*following, ending[0]) is None and report_without(ending[1]) is None
for sites in [*([site] for site in sorted(seen.keys() - {*following, *ending})), ending]:
    report = report_without(*sites) or ""
    assert "parallel.py:" in report and "_fully_shard/" in report, (seen[sites[0]], report)
dist.destroy_process_group()
print("all were reported")
