"""Runs a function on fake tensors, and its backward too, and records what PyTorch makes of it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from restride import _core
from restride._fuse import spellings
from restride._fuse.arguments import substituted, unpacked
from restride._fuse.state import State
from restride.torch.compile._expansions import picks_one_of_each_row, scatter_one
from restride.torch.compile._recorder import (
    Recorder,
    Unsupported,
    is_query,
    tensors_in,
    written_by,
)
from restride.torch.compile._steps import Step, Value, flat, mapped

# What these do with a tensor reaches no dispatch mode.
_UNSEEN = frozenset(
    "tolist numpy __array__ __dlpack__ data_ptr untyped_storage storage is_set_to apply_ map_ "
    "register_hook retain_grad backward __set__ grad grad_fn is_leaf _version _base".split()
)
_BACKWARD = "the backward"
_DATA_DEPENDENT = {
    "__bool__": "a branch on a tensor (bool)",
    "__getitem__": "indexing by a tensor",
    "__setitem__": "indexing by a tensor",
    **{name: name.strip("_") for name in ("item", "equal", "tolist", "numpy", "__array__")},
    **{f"__{name}__": name for name in ("float", "int", "index")},
}


@dataclass
class Input:
    value: Value
    number: int | None  # among the state's tensors
    constant: Any = None  # the tensor, if it is not one of those
    leaf: Any = None  # what its gradient is taken for
    is_tracked: bool = False  # autograd has recorded a write to it


@dataclass
class Backward:
    outputs: list[Value]  # that have gradients
    tangents: list[Value]
    steps: list[Step]
    gradients: dict[Value, Value]  # by input


@dataclass
class Recording:
    inputs: list[Input]
    steps: list[Step]
    results: list[Value]
    pack: Callable[[Any], Any]
    outputs: list[Value] = field(default_factory=list)  # the results, or what they view
    keeps_strides: set[Value] = field(default_factory=set)
    has_gradient: set[Value] = field(default_factory=set)
    backward: Backward | None = None
    is_only_for: str | None = None


def layout_of(tensor: Any) -> tuple[Any, Any]:
    """Another library's array counts as row-major if PyTorch could not have its strides."""
    if isinstance(tensor, torch.Tensor):
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        return (tensor.shape, tensor.stride()) if is_dense else ((), ())
    view = _core.asarray(tensor)
    if min(view.strides, default=0) >= 0:
        return view.shape, view.strides
    return view.shape, torch.empty(view.shape, device="meta").stride()


class _Ops(TorchDispatchMode):  # type: ignore[misc]
    records_for_fusion = True

    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_query(op):
            return op(*args, **(kwargs or {}))
        return self._tracer.dispatch(op, args, kwargs or {})


class _Functions(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tracer.call(func, args, kwargs or {})


class Tracer:
    """What needs no argument's values is also computed for real, so that the function can look at
    it or keep it. With `lengths` nothing is."""

    def __init__(self, state: State, lengths: Any = None) -> None:
        self._state = state
        self._lengths = lengths
        self._mode = FakeTensorMode(
            shape_env=lengths and lengths.shape_env, static_shapes=not lengths
        )
        self._mode.cache_enabled &= (
            not lengths
        )  # with symbols, its entries cost more than they save
        self._recorder = Recorder(self._mode, is_eager_like=False)
        self._numbers = {id(tensor): i for i, tensor in enumerate(state.tensors)}
        self._layouts = [layout_of(tensor) for tensor in state.tensors]
        if lengths is not None:
            self._layouts = [
                lengths.add(*layout, is_fixed=i >= state.num_arguments)
                for i, layout in enumerate(self._layouts)
            ]
        self._fakes: dict[int, tuple[Any, Any]] = {}  # by the id of a real tensor, which is kept
        self._inputs: list[tuple[Input, Any, Any]] = []  # with the fake and its first grad_fn
        self._unreal: set[Value] = set()  # owners whose real tensors lack a write
        self._fixed: set[Value] = set()  # owners that are the same at every call
        self._records_gradients = torch.is_grad_enabled()
        self._function = ""  # of PyTorch's, in which the present op is
        self._formats: set[Any] = set()
        self._has_written_state = False
        self._is_only_for: str | None = None

    def trace(self) -> Recording:
        state = self._state
        arguments = state.tensors[: state.num_arguments]
        args, kwargs = substituted(state.root[1:], {id(x): self._fake_of(x) for x in arguments})
        try:
            with self._recording(), _Functions(self):
                returned = state.root[0](*args, **kwargs)
            results, pack = unpacked(returned, lambda x: isinstance(x, torch.Tensor))
            if state.objection(state.root) is not None:
                self._check_nothing_escaped()
        except BaseException:
            state.restore()
            raise
        recorder = self._recorder
        values = [recorder[self._fake_of(x)] for x in results]
        inputs = [entry for entry, _, _ in self._inputs]
        recording = Recording(inputs, recorder.steps, values, pack, is_only_for=self._is_only_for)
        tensors = dict(zip(values, results, strict=True))
        self._choose_outputs(recording, tensors)
        if self._records_gradients:
            self._differentiate(recording, tensors)
        return recording

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        # An enclosing checkpoint must not count the fakes among what it saves.
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
            torch.autograd.set_multithreading_enabled(False),
            _Ops(self),
        ):
            yield

    def _new_fake(self, shape: Any, strides: Any, dtype: Any, device: Any) -> Any:
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return FakeTensor(self._mode, meta, device)

    def _fake_of(self, tensor: Any) -> Any:
        if self._recorder.knows(tensor):
            return tensor
        if id(tensor) in self._fakes:
            return self._fakes[id(tensor)][1]
        if isinstance(tensor, FakeTensor):
            raise ValueError(
                "fuse: a traced value was kept from another call; it exists only inside its own"
            )
        number = self._numbers.get(id(tensor))
        if number is None:
            self._limit("it uses a tensor that is not in an argument, a variable or an attribute")
        return self._add_input(tensor, number)

    def _add_input(self, tensor: Any, number: int | None) -> Any:
        is_torch = isinstance(tensor, torch.Tensor)
        with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
            if is_torch and (tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta):
                _core.asarray(tensor.detach())  # says what is wrong with it
            layout = layout_of(tensor) if number is None else self._layouts[number]
            dtype = tensor.dtype if is_torch else getattr(torch, _core.asarray(tensor).dtype)
            device = tensor.device if is_torch else torch.device("cpu")
            fake, leaf = self._new_fake(*layout, dtype, device), None
            if is_torch and tensor.requires_grad:
                # Not a leaf itself, so that it takes whatever the real one might.
                leaf = self._new_fake(*layout, dtype, device).requires_grad_()
                fake = _Alias.apply(leaf, [fake]) if self._records_gradients else leaf
            if is_torch:
                vars(fake).update(vars(tensor))
                fake._is_param = isinstance(tensor, torch.nn.Parameter)
            value = self._recorder.bind(fake, Value(fake))
            value.is_input = True
            entry = Input(value, number, tensor if number is None else None, leaf)
            self._inputs.append((entry, fake, fake.grad_fn))
        self._fakes[id(tensor)] = tensor, fake
        return fake

    def _add_constant(self, tensor: Any) -> Any:
        fake = self._add_input(tensor.clone(), None)
        self._fakes[id(tensor)] = tensor, fake
        self._fixed.add(self._recorder[fake])
        return fake

    def _limit(self, reason: str) -> None:
        self._is_only_for = self._is_only_for or reason

    def _refuse(self, name: str) -> NoReturn:
        if self._function in _DATA_DEPENDENT and name.startswith(
            ("_local", "index", self._function)
        ):
            spellings.refuse_values(_DATA_DEPENDENT[self._function])()
        function = self._function.strip("_")
        if function == _BACKWARD:
            spellings.refuse(f"{name} in {_BACKWARD}")
        if function in name:
            spellings.refuse(name)
        spellings.refuse(function, name)

    def _is_real(self, tensor: Any) -> bool:
        if isinstance(tensor, FakeTensor) or self._lengths is not None:
            return False
        return self._recorder[self._fake_of(tensor)].owner not in self._unreal

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Sees PyTorch's Python functions, above autograd."""
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        outer, self._function = self._function, self._function or name
        try:
            self._formats.add(kwargs.get("memory_format"))
            offset = len(args) > 3 or kwargs.get("storage_offset") is not None
            if name == "storage_offset" or (name.startswith("as_strided") and offset):
                self._check_offsets(name, args[0])
            if name in _UNSEEN and isinstance(args[0], torch.Tensor):
                if not self._is_real(args[0]) or (name == "__set__" and tensors_in(args[1:])):
                    self._refuse(name)
                self._limit(f"it uses a captured tensor's {name}")
            elif self._records_gradients:
                # Or autograd would record the trace in the real parameters' graphs.
                args, kwargs = torch.utils._pytree.tree_map_only(
                    torch.Tensor,
                    lambda x: self._fake_of(x) if self._needs_gradient(x) else x,
                    (args, kwargs),
                )
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "its data is not allocated yet" in str(error):  # C++ has read a fake's memory
                spellings.refuse_values(name)()
            raise
        finally:
            self._function = outer

    def _needs_gradient(self, x: Any) -> bool:
        if not x.requires_grad or isinstance(x, FakeTensor):
            return False
        return id(x) not in self._fakes or self._recorder[self._fakes[id(x)][1]].is_input

    def _check_offsets(self, name: str, x: Any) -> None:
        """Fakes begin their storages, and no signature has an offset."""
        owner = self._recorder[self._fake_of(x)].owner
        for entry, _, _ in self._inputs:
            if entry.value is owner and entry.number is not None:
                if getattr(self._state.tensors[entry.number], "storage_offset", int)():
                    self._refuse(f"{name} of an input that does not begin its storage")
                self._limit(f"it uses an input's {name}")

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Sees ATen's ops, below autograd."""
        if op is torch.ops.aten.lift_fresh.default:
            return self._lift(args[0])
        if self._function == _BACKWARD and picks_one_of_each_row(op, args):
            with _Ops(self):
                return scatter_one(*args)
        tensors = tensors_in((args, kwargs))
        fakes = mapped(
            lambda x: self._fake_of(x) if isinstance(x, torch.Tensor) else x, (args, kwargs)
        )
        places = [kwargs[key] if key in kwargs else args[i] for i, key in written_by(op)]
        written = {self._recorder[self._fake_of(x)].owner for x in tensors_in(places)}
        writes_state = any(owner.is_input and owner not in self._fixed for owner in written)
        is_real = self._lengths is None and all(map(self._is_real, tensors)) and not writes_state
        owners = [self._recorder[x].owner for x in tensors_in(fakes)]
        is_fixed = all(owner in self._fixed for owner in owners)
        try:
            results = self._recorder.run(op, *fakes)
        except Unsupported as error:
            if not is_real or (self._has_written_state and not is_fixed):
                self._refuse(str(error))
            return self._run_unrecorded(op, args, kwargs, written, is_fixed)
        self._has_written_state |= writes_state
        if not is_fixed:
            self._fixed -= written
        if not is_real:
            self._unreal |= written
            return (places[0] if len(places) == 1 else tuple(places)) if places else results
        reals = op(*args, **kwargs)
        for real, fake in zip(flat(reals), flat(results), strict=True):
            if isinstance(real, torch.Tensor):
                self._fakes[id(real)] = real, fake
                if is_fixed:
                    self._fixed.add(self._recorder[fake].owner)
        return reals

    def _lift(self, tensor: Any) -> Any:
        """A tensor of Python's numbers, or a view of a NumPy array."""
        if not tensor.untyped_storage().resizable():
            fake = self._fake_of(tensor)
        elif tensor.numel() != 1:
            fake = self._add_constant(tensor)
        else:
            fake = self._recorder.run(torch.ops.aten.lift_fresh.default, [tensor], {})
            self._fakes[id(tensor)] = tensor, fake
            self._fixed.add(self._recorder[fake])
        return tensor if self._lengths is None else fake

    def _run_unrecorded(self, op: Any, args: Any, kwargs: Any, written: Any, is_fixed: bool) -> Any:
        """PyTorch runs it now, and its results are inputs."""
        is_fixed = is_fixed and op.namespace == "aten"
        if not is_fixed or torch.Tag.nondeterministic_seeded in op.tags or written:
            is_fixed = False
            self._limit(f"PyTorch runs {op.overloadpacket.__name__} for it")
        results = op(*args, **kwargs)
        for key, (_, fake) in list(self._fakes.items() if written else ()):
            if self._recorder[fake].owner in written:
                del self._fakes[key]
        for x in tensors_in(results) if is_fixed else ():
            self._add_constant(x)
        return results

    def _check_nothing_escaped(self) -> None:
        for tensor in State(self._state.root).tensors:
            if id(tensor) in self._numbers or not isinstance(tensor, torch.Tensor):
                continue
            fake = self._fakes.get(id(tensor), (None, tensor))[1]
            if self._recorder.knows(fake) and not self._is_real(tensor):
                spellings.refuse("keeping a tensor in a variable, an attribute or an item")

    def _choose_outputs(self, recording: Recording, tensors: dict[Value, Any]) -> None:
        """Results that share memory are made again as views of what they share."""
        by_owner: dict[Value, list[Value]] = {}
        for value in tensors:
            by_owner.setdefault(value.owner, []).append(value)
        constants = {entry.value for entry in recording.inputs if entry.value in self._fixed}
        formats = self._formats & {torch.channels_last, torch.channels_last_3d}
        for owner, values in by_owner.items():
            if owner.is_input and owner not in constants:
                continue
            recording.outputs.append(values[0] if len(values) == 1 else owner)
            tensor = tensors[values[0]]
            if len(values) > 1 or any(tensor.is_contiguous(memory_format=f) for f in formats):
                recording.keeps_strides.add(recording.outputs[-1])

    def _differentiate(self, recording: Recording, tensors: dict[Value, Any]) -> None:
        recording.has_gradient = {value for value, x in tensors.items() if x.requires_grad}
        direct = set(recording.outputs)
        differentiated = {v: x for v, x in tensors.items() if v in direct and x.requires_grad}
        for value in recording.has_gradient:
            if value in direct and value not in recording.keeps_strides:
                continue
            view = value.viewed
            while view is not None and not view.is_in_function:
                view = view.parent.viewed
            if view is not None:
                spellings.refuse("returning a view that an autograd.Function has made")
            if value.owner in direct and value is not value.owner:
                base = tensors[value]._base
                if base is None or self._recorder[self._fake_of(base)] is not value.owner:
                    if value.owner.is_written:
                        spellings.refuse("a gradient of results that share written memory")
                    base = self._recorder.fake_of(value.owner)
                differentiated[value.owner] = base
        for entry, fake, grad_fn in self._inputs:
            entry.is_tracked = fake.grad_fn is not grad_fn
            if entry.is_tracked:
                differentiated[entry.value] = fake
            elif entry.value in self._unreal and self._is_tracked_for_real(entry):
                spellings.refuse("writing what needs a gradient to a captured tensor")
        if not differentiated:
            return
        leaves = [entry for entry in recording.inputs if entry.leaf is not None]
        _check_leaves(differentiated.values(), {id(entry.leaf) for entry in leaves})
        tangents = [x.new_empty(x.shape) for x in map(self._fake_of, differentiated.values())]
        values = [self._recorder.bind(x, Value(x)) for x in tangents]
        self._recorder.steps, self._function = [], _BACKWARD
        with self._recording():
            gradients = torch.autograd.grad(
                list(differentiated.values()), [x.leaf for x in leaves], tangents, allow_unused=True
            )
        recording.is_only_for = self._is_only_for
        recording.inputs = [entry for entry, _, _ in self._inputs]
        recording.backward = Backward(
            list(differentiated),
            values,
            self._recorder.steps,
            {
                entry.value: self._recorder[self._fake_of(gradient)]
                for entry, gradient in zip(leaves, gradients, strict=True)
                if gradient is not None
            },
        )

    def _is_tracked_for_real(self, entry: Input) -> bool:
        tensor = entry.constant if entry.number is None else self._state.tensors[entry.number]
        if entry.leaf is not None or not getattr(tensor, "requires_grad", False):
            return False
        tensor.detach_()  # its graph is the trace's
        return True


class _Alias(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, leaf: Any, twin: list[Any]) -> Any:
        return twin[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient, None


def _check_leaves(outputs: Any, known: set[int]) -> None:
    """An autograd.Function gets its arguments unseen."""
    pending, seen = [x.grad_fn for x in outputs], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and id(node.variable) not in known:
            spellings.refuse(
                "a gradient for a tensor that the function makes, or captures and gives to an "
                "autograd.Function"
            )
        pending += [following for following, _ in node.next_functions]
