"""Ranks that disagree, or wait for each other. The argument names the case.

A line that a report must name ends with a mark.
"""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])


def other_collective(x):
    if RANK == 0:
        dist.all_reduce(x)  # other_collective
    else:
        dist.broadcast(x, 0)  # other_collective


def other_size(x):
    if RANK == 0:
        dist.send(x, 1)  # other_size
    else:
        dist.recv(x[1:], 0)  # other_size


def groups_in_turn(x):
    a, b = dist.new_group(), dist.new_group()
    if RANK == 0:
        dist.all_reduce(x, group=a)  # groups_in_turn
        dist.all_reduce(x, group=b)
    else:
        dist.all_reduce(x, group=b)  # groups_in_turn
        dist.all_reduce(x, group=a)


def both_send(x):
    dist.send(x, 1 - RANK)  # both_send
    dist.recv(x, 1 - RANK)


def receive_and_barrier(x):
    if RANK == 0:
        dist.recv(x, 1)  # receive_and_barrier
    else:
        dist.barrier()  # receive_and_barrier


def one_makes_a_group(x):
    if RANK == 0:
        dist.new_group()  # one_makes_a_group
    dist.barrier()  # one_makes_a_group


def on_the_host(x):
    dist.recv(x.cpu(), 1 - RANK, dist.new_group(backend="gloo"))  # on_the_host


def merely_slow(x):
    """Rank 0 waits throughout, and so in the end does the first thread of rank 1."""
    other = dist.new_group()
    if RANK == 0:
        dist.recv(x, 1)
        dist.send(x, 1, other)
        return
    begun = threading.Event()

    def send_late():
        torch.cuda.set_device(RANK)
        with torch.cuda.stream(torch.cuda.Stream()):
            own = torch.ones(4, device="cuda")
            dist.all_reduce(own, group=ALONE)
            begun.set()
            time.sleep(1.5)
            dist.send(own, 0)

    threading.Thread(target=send_late).start()
    begun.wait()
    dist.recv(x, 0, other)


if __name__ == "__main__":
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl")
    ALONE = dist.new_group([1])
    x = torch.ones(4, device="cuda")
    globals()[sys.argv[1]](x)
    print(x.tolist())
