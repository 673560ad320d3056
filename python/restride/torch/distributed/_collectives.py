"""The methods of a process group, which PyTorch's two kinds of Python backend have in common."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler

import restride as rs
from restride import _core, _internal
from restride._threads import Workers
from restride.torch.distributed import _profile
from restride.torch.distributed._work import FOR_MESSAGES, InvalidArgument, Work, is_enqueued

# By the hash, which is an op's number and takes a fifth of the time to read.
_OPS = {
    hash(getattr(dist.ReduceOp, name.upper())): name
    for name in ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
}
# PyTorch only waits for a synchronous call's Work, and making one costs as much as a small call.
_DONE = Work((), [])
# In place of the options that messages lack.
_MESSAGE = object()
_Call = tuple[Any, ...]


def _op_of(opts: Any) -> Any:
    if opts is None:
        return "sum"
    op = getattr(opts, "reduceOp", opts)
    name = _OPS.get(hash(op))
    if name is not None:
        return name
    kind = getattr(op, "op", op)
    if kind != dist.ReduceOp.PREMUL_SUM:
        raise InvalidArgument(f"restride: {kind} is not a reduction")
    return rs.premul_sum(float(op.factor if hasattr(op, "factor") else op.__getstate__()[1]))


def _root_of(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _only(op: str, tensors: Any) -> Any:
    """PyTorch's groups take a tensor where they take a list of one."""
    if type(tensors) is not list and isinstance(tensors, torch.Tensor):
        return tensors
    if len(tensors) != 1:
        raise InvalidArgument(f"{op}: got {len(tensors)} tensors; a rank has one")
    return tensors[0]


def _by_rank(op: str, lists: Sequence[Any]) -> Sequence[Any]:
    return lists if not lists or isinstance(lists[0], torch.Tensor) else _only(op, lists)


class Collectives:
    def _serve(self, group: _core.Group) -> None:
        self._c10d, self._group = _internal.C10d(group), group
        # A group's collectives end in order, and hooks that start more of them count on that.
        self._completer = Workers(most=1)
        self._coalesced: list[_core.Work] | None = None
        self._num_collectives = 0
        self._has_own_run = type(self)._run is not Collectives._run

    def _start_coalescing(self, device: Any = None) -> None:
        """Calls still start at once."""
        self._coalesced = []

    def _end_coalescing(self, device: Any = None) -> Work:
        pending, self._coalesced = self._coalesced or [], None
        return Work(pending, [], self._completer)

    def shutdown(self) -> None:
        self._c10d.shutdown()

    def abort(self) -> None:
        self._c10d.abort()

    def _run(
        self, method: Callable[..., Any], calls: Sequence[_Call], outputs: Any, opts: Any
    ) -> Work:
        is_async = getattr(opts, "asyncOp", True)
        self._num_collectives += opts is not _MESSAGE
        span = _profile.begin(method.__name__, calls) if profiler._is_profiler_enabled else None
        try:
            if span is None and not is_async:
                for arguments in calls:
                    method(*arguments, False)
                return _DONE
            pending = [method(*arguments, is_async) for arguments in calls]
        except (ValueError, IndexError) as error:
            raise InvalidArgument(*error.args) from None
        pending = pending if is_async else []
        if self._coalesced is not None:
            self._coalesced += pending
        # A call on a device ends, for the host, when it is enqueued.
        awaited = [] if is_enqueued(pending) else pending
        watcher = None if span is None else _profile.end_after(span, awaited)
        work = Work(
            pending, outputs, FOR_MESSAGES if opts is _MESSAGE else self._completer, watcher
        )
        if not is_async:
            work.wait()
        return work

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensor = _only("all_reduce", tensors)
        reduction = _op_of(opts if op is None else op)
        if tensor.is_sparse:
            return self._all_reduce_sparse(tensor, reduction)
        if getattr(opts, "asyncOp", True) or profiler._is_profiler_enabled or self._has_own_run:
            return self._run(self._c10d.all_reduce, [(tensor, reduction)], [tensor], opts)
        # Decoding makes two of these for each layer and token, and `_run` would add a quarter.
        self._num_collectives += 1
        try:
            self._c10d.all_reduce(tensor, reduction, False)
        except (ValueError, IndexError) as error:
            raise InvalidArgument(*error.args) from None
        return _DONE

    def _all_reduce_sparse(self, tensor: Any, op: Any) -> Work:
        if op != "sum":
            raise InvalidArgument(f"all_reduce: got {op} for a sparse tensor; it takes only sum")
        own = tensor.detach().coalesce()
        counts = torch.empty(self._group.size, dtype=torch.int64)
        self._c10d.all_gather_single(counts, torch.tensor([own._nnz()]), False)
        parts = []
        for x in (own.indices().T, own.values()):
            parts.append(x.new_empty((int(counts.sum()), *x.shape[1:])))
            self._c10d.all_gather(parts[-1].split(counts.tolist()), [x], "sum", 0, False)
        whole = torch.sparse_coo_tensor(parts[0].T, parts[1], tensor.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(whole.coalesce())
        return Work((), [tensor])

    def allreduce_coalesced(self, tensors: list[Any], opts: Any = None) -> Work:
        op = _op_of(opts)
        return self._run(self._c10d.all_reduce, [(x, op) for x in tensors], tensors, opts)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensor = _only("reduce", tensors)
        reduction = _op_of(opts if hasattr(opts, "reduceOp") else op)
        return self._run(self._c10d.reduce, [(tensor, reduction, _root_of(opts))], [tensor], opts)

    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0) -> Work:
        tensor = _only("broadcast", tensors)
        return self._run(self._c10d.broadcast, [(tensor, _root_of(opts or root))], [tensor], opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        pieces = _by_rank("all_gather", outputs)
        call = (pieces, [_only("all_gather", inputs)], "sum", 0)
        return self._run(self._c10d.all_gather, [call], pieces, opts)

    def allgather_coalesced(self, outputs: list[Any], inputs: list[Any], opts: Any = None) -> Work:
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise InvalidArgument(f"all_gather: each rank's list needs {len(inputs)} tensors")
        calls = [([of_rank[i] for of_rank in outputs], [x], "sum", 0) for i, x in enumerate(inputs)]
        flat = [output for of_rank in outputs for output in of_rank]
        return self._run(self._c10d.all_gather, calls, flat, opts)

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        return self._run(self._c10d.all_gather_single, [(output, input)], [output], opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        calls = list(zip(outputs, inputs, strict=True))
        return self._run(self._c10d.all_gather_single, calls, outputs, opts)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        pieces = _by_rank("gather", outputs)
        call = (pieces, [_only("gather", inputs)], "sum", _root_of(opts))
        return self._run(self._c10d.gather, [call], pieces, opts)

    def gather_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        return self._run(
            self._c10d.gather_single, [(output, input, _root_of(opts))], [output], opts
        )

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        output = _only("scatter", outputs)
        call = ([output], _by_rank("scatter", inputs), "sum", _root_of(opts))
        return self._run(self._c10d.scatter, [call], [output], opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        output = _only("reduce_scatter", outputs)
        call = ([output], _by_rank("reduce_scatter", inputs), _op_of(opts), 0)
        return self._run(self._c10d.reduce_scatter, [call], [output], opts)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        call = (output, input, _op_of(opts))
        return self._run(self._c10d.reduce_scatter_single, [call], [output], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        op = _op_of(opts)
        calls = [(output, x, op) for output, x in zip(outputs, inputs, strict=True)]
        return self._run(self._c10d.reduce_scatter_single, calls, outputs, opts)

    def alltoall(self, outputs: list[Any], inputs: list[Any], opts: Any = None) -> Work:
        return self._run(self._c10d.all_to_all, [(outputs, inputs, "sum", 0)], outputs, opts)

    def all_to_all_single(
        self, output: Any, input: Any, output_sizes: Any, input_sizes: Any, opts: Any = None
    ) -> Work:
        call = (output, input, output_sizes, input_sizes)
        return self._run(self._c10d.all_to_all_single, [call], [output], opts)

    def barrier(self, opts: Any = None) -> Work:
        timeout = getattr(opts, "timeout", timedelta())
        if timeout > timedelta() and not opts.asyncOp:
            self.monitored_barrier(timeout)
            return _DONE
        return self._run(self._c10d.barrier, [()], [], opts)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every rank names all those that are missing."""
        usual = self._c10d.timeout
        self._c10d.timeout = getattr(timeout, "timeout", timeout).total_seconds() or 1e-3
        try:
            self._c10d.barrier(False)
        finally:
            self._c10d.timeout = usual

    def set_timeout(self, timeout: timedelta) -> None:
        self._c10d.timeout = timeout.total_seconds()

    def _post(self, is_send: bool, tensors: Any, peer: int | None, tag: int) -> Work:
        tensor = _only("send" if is_send else "recv", tensors)
        return self._run(self._c10d.post, [(is_send, tensor, peer, tag)], [tensor], _MESSAGE)

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Work:
        return self._post(True, tensors, dstRank, tag)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Work:
        return self._post(False, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self._post(False, tensors, None, tag)

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
