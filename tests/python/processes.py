"""Processes that a test drives call by call, and may stop or kill at any point."""

import ctypes
import multiprocessing
import os
import signal
import time
import types
from pathlib import Path

import cloudpickle

CLONE_NEWNET = 0x40000000
# Forking from a server that has imported PyTorch takes a hundredth of the time of importing it.
FORKING = multiprocessing.get_context("forkserver")
FORKING.set_forkserver_preload(
    [
        "restride.torch",
        "torch.distributed.fsdp",
        "torch._dynamo",
        "cloudpickle",
        "pytest",
        "ml_dtypes",
        "safetensors.torch",
    ]
)


def serve(pipe, host):
    import torch

    torch.set_num_threads(1)  # its spinning workers would hold up the other processes
    os.environ["GLOO_SOCKET_IFNAME"] = "cable" if host else "lo"
    if host:
        with open(f"/run/netns/{host[3]}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    me = types.SimpleNamespace()
    while True:
        function, args = cloudpickle.loads(pipe.recv_bytes())
        try:
            outcome = function(me, *args), None
            assert not hasattr(me, "simulation") or me.simulation.races == [], me.simulation.races
        except Exception as error:
            outcome = None, error
        pipe.send_bytes(cloudpickle.dumps(outcome))


class Process:
    """A function gets `me`, which lasts from call to call. A race in `me.simulation` fails it.

    `host` is one of the fixture's.
    """

    def __init__(self, host=None, env=None):
        context = multiprocessing.get_context("spawn") if env else FORKING
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, host), daemon=True)
        before = dict(os.environ)
        os.environ.update(env or {})
        try:
            self.process.start()
        finally:
            os.environ.clear()
            os.environ.update(before)
        theirs.close()

    def begin(self, function, *args):
        self.pipe.send_bytes(cloudpickle.dumps((function, args)))

    def result(self):
        assert self.pipe.poll(120), "the process hangs"
        value, error = cloudpickle.loads(self.pipe.recv_bytes())
        if error is not None:
            raise error
        return value

    def __call__(self, function, *args):
        self.begin(function, *args)
        return self.result()

    def stall(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def wait_until_stalled(self):
        status = Path(f"/proc/{self.process.pid}/status")
        while "State:\tT" not in status.read_text():
            time.sleep(0.01)

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def on_all(processes, function, *args):
    for process in processes:
        process.begin(function, *args)
    return [process.result() for process in processes]
