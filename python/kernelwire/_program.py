"""A Python function that is traced once, kept on the server, and called by handle."""

import functools
import inspect
import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from kernelwire import _trees
from kernelwire._dtypes import as_array
from kernelwire._errors import InvalidArgument
from kernelwire._job import Job, Order, Source, same
from kernelwire._leases import Lease
from kernelwire._lines import Line
from kernelwire._operations.base import CallOptions, R
from kernelwire._recipes import ArrayRecipe, Recipe
from kernelwire._recording import Recording
from kernelwire._replica import Replica
from kernelwire._rpc import Deadline
from kernelwire._trace import Trace, parameter_name
from kernelwire._traced import TRACING
from kernelwire._values import Donated, RemoteTensor
from kernelwire.v1 import job_pb2, service_pb2

if TYPE_CHECKING:
    from kernelwire._runner import Runner

Dynamic: TypeAlias = Mapping[str | int, int | Iterable[int]] | Iterable[str]
"""For arguments by name or position, their dynamic axes; or names, whose first axes are dynamic."""

# Each holds a handle on the server.
_MAX_TRACES = 128
_OPTIONS = CallOptions.__optional_keys__


class _ProgramRecipe(Recipe):
    def __init__(self, message: job_pb2.Program) -> None:
        super().__init__()
        self._request = service_pb2.CreateProgramRequest(program=message)
        self.steps = self._request.program.steps

    def make(self, replica: Replica, deadline: Deadline) -> Lease:
        return replica.hold(replica.rpcs.create_program(self._request, deadline.left()).handle, 0)


class _Captured(ArrayRecipe):
    def __init__(self, array: NDArray[Any]) -> None:
        super().__init__(array)
        self.array = array


@dataclass(frozen=True)
class _Traced:
    recipe: _ProgramRecipe
    captured: dict[str, Source]
    lines: list[Line]
    kept: frozenset[str]
    outputs: list[str]
    arrange: Callable[[list[Any]], Any]

    def replay(self, trace: Trace, tensors: list[Any]) -> Any:
        """Add the steps to another trace, and return the function's result there."""
        parameters = [parameter_name(position) for position in range(len(tensors))]
        captured = {
            name: source.array if isinstance(source, _Captured) else source
            for name, source in self.captured.items()
        }
        recording = Recording(parameters, captured, self.recipe.steps, self.lines, self.outputs)
        return self.arrange(recording.replay(trace, tensors))


@dataclass(frozen=True)
class _Tensor:
    """An argument that each call brings anew."""

    source: RemoteTensor | NDArray[Any]
    weak: bool
    donated: bool
    dynamic: frozenset[int]


class Program(Generic[R]):
    """What `gpu.program` gives. Call it as the function, and with any call's keywords.

    Inside another program it is traced as part of that one. Threads may share it.
    """

    def __init__(
        self, runner: "Runner[R]", function: Callable[..., Any], dynamic: Dynamic | None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._runner = runner
        self._function = function
        self._signature = inspect.signature(function)
        if reserved := _OPTIONS & self._signature.parameters.keys():
            raise InvalidArgument(f"{min(reserved)!r} is a keyword of every call, not a parameter")
        inherited = function._dynamic if isinstance(function, Program) else {}
        self._dynamic: dict[str, tuple[int, ...]] = inherited | self._named_axes(dynamic or {})
        self._traces: OrderedDict[Hashable, _Traced] = OrderedDict()
        # By the id of the array that was copied, so that later traces upload nothing again.
        self._captured: weakref.WeakValueDictionary[int, _Captured] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        self.trace_count = 0
        """How often the function has been traced."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *arguments: Any, **keywords: Any) -> R:
        """Run the program in one round trip, once it has been traced for such arguments."""
        options = cast(
            "CallOptions", {key: keywords.pop(key) for key in _OPTIONS & keywords.keys()}
        )
        bound = self._signature.bind(*arguments, **keywords)
        if TRACING.get() is not None:
            return cast("R", self._function(*bound.args, **bound.kwargs))
        return self._run(*self._traced_for(bound, options), options)

    def _vjp(self, arguments: tuple[Any, ...], options: CallOptions) -> tuple[R, Callable[..., R]]:
        """Run, and return the pullback of those very steps.

        Traced again, the function might find that a variable has changed, or draw other numbers.
        """
        traced, leaves = self._traced_for(self._signature.bind(*arguments), options)
        is_tensor = [isinstance(each, _Tensor) for each in leaves]

        def backward(primals: tuple[Any, ...], cotangent: Any) -> Any:
            trace = cast("Trace", TRACING.get())

            def forward(*given: Any) -> Any:
                values: list[Any] = []
                _trees.flatten(given, values)
                return traced.replay(trace, list(itertools.compress(values, is_tensor)))

            return trace.vjp(forward, primals, has_aux=False)[1](cotangent)

        pullback = functools.partial(Program(self._runner, backward, None), arguments)
        return self._run(traced, leaves, options), pullback

    def _traced_for(
        self, bound: inspect.BoundArguments, options: CallOptions
    ) -> tuple[_Traced, list[Any]]:
        """Return the trace for these arguments, and their classified leaves."""
        leaves: list[Any] = []
        structures = []
        for name, argument in bound.arguments.items():
            first = len(leaves)
            structures.append((name, _trees.flatten(argument, leaves)))
            leaves[first:] = [self._classified(name, each) for each in leaves[first:]]
        key = (*structures, *map(_key_of, leaves))
        with self._lock:
            traced = self._traces.get(key)
            if traced is None:
                deadline = Deadline(options.get("timeout"))
                traced = self._traces[key] = self._trace(bound, structures, leaves, deadline)
                if len(self._traces) > _MAX_TRACES:
                    self._traces.popitem(last=False)
            self._traces.move_to_end(key)
        return traced, leaves

    def _run(self, traced: _Traced, leaves: list[Any], options: CallOptions) -> R:
        job = _job_of(traced, [each for each in leaves if isinstance(each, _Tensor)])
        return self._runner._run(Order(job, traced.outputs, options, traced.arrange))

    def _named_axes(self, dynamic: Dynamic) -> dict[str, tuple[int, ...]]:
        if not isinstance(dynamic, Mapping):
            dynamic = dict.fromkeys([dynamic] if isinstance(dynamic, str) else dynamic, 0)
        names = list(self._signature.parameters)
        axes = {}
        for given, each in dynamic.items():
            name = names[given] if isinstance(given, int) and 0 <= given < len(names) else given
            if name not in names:
                raise InvalidArgument(f"dynamic names {given!r}, but the parameters are {names}")
            axes[str(name)] = tuple(each) if isinstance(each, Iterable) else (each,)
        return axes

    def _classified(self, name: str, leaf: Any) -> Any:
        """Return a `_Tensor`, or what the trace depends on."""
        if isinstance(leaf, np.integer | np.bool_):
            return leaf  # Static, as an int is, but with a dtype.
        donated = isinstance(leaf, Donated)
        source = leaf.tensor if donated else leaf
        if not isinstance(source, RemoteTensor):
            if not _is_data(leaf):
                return leaf
            source = as_array(leaf)
        rank, axes = source.ndim, self._dynamic.get(name, ())
        if rank > 0 and not all(-rank <= axis < rank for axis in axes):
            raise InvalidArgument(f"{name} has shape {source.shape}, but dynamic names axes {axes}")
        dynamic = frozenset(axis % rank for axis in axes if rank > 0)
        return _Tensor(source, type(leaf) in (float, complex), donated, dynamic)

    def _trace(
        self,
        bound: inspect.BoundArguments,
        structures: list[tuple[str, Hashable]],
        leaves: list[Any],
        deadline: Deadline,
    ) -> _Traced:
        trace = Trace(self._runner._client, deadline)
        values = (
            trace.parameter((each.source.dtype, each.source.shape), each.weak, each.dynamic)
            if isinstance(each, _Tensor)
            else each
            for each in leaves
        )
        for name, structure in structures:
            bound.arguments[name] = _trees.unflatten(structure, values)
        with trace._tracing():
            outputs, arrange = trace.outputs(self._function(*bound.args, **bound.kwargs))
        self.trace_count += 1
        if trace._donated:
            raise InvalidArgument("a program cannot donate a tensor that it captured; pass it in")
        origins = {name: identity for identity, name in trace._names.items()}
        captured = {
            name: self._capture(origins.get(name, id(source)), source)
            for name, source in trace._inputs.items()
        }
        recipe = _ProgramRecipe(trace.message())
        return _Traced(recipe, captured, trace._lines, trace._kept, outputs, arrange)

    def _capture(self, identity: int, source: Source) -> Source:
        if not isinstance(source, np.ndarray):
            return source
        known = self._captured.get(identity)
        if known is None or not same(known.array, source):
            known = self._captured[identity] = _Captured(source)
        return known


def _is_data(leaf: Any) -> bool:
    if isinstance(leaf, float | complex | list | memoryview):
        return True
    protocols = "__array__", "__array_interface__"
    return not isinstance(leaf, type | str) and any(hasattr(leaf, each) for each in protocols)


def _key_of(leaf: Any) -> Hashable:
    if isinstance(leaf, _Tensor):
        shape = leaf.source.shape
        if leaf.dynamic:
            shape = tuple(-1 if axis in leaf.dynamic else size for axis, size in enumerate(shape))
        return leaf.source.dtype, shape, leaf.weak
    try:
        hash(leaf)  # A frozen dataclass is Hashable even if its fields are not.
    except TypeError:
        raise InvalidArgument(
            f"a {type(leaf).__name__} is no array, and cannot be a static argument since it has no "
            "hash; put its arrays in a tuple or a dict"
        ) from None
    return leaf.__class__, leaf


def _job_of(traced: _Traced, tensors: list[_Tensor]) -> Job:
    job = Job()
    job._program, job._lines, job._kept = traced.recipe, traced.lines, traced.kept
    named = {parameter_name(position): each for position, each in enumerate(tensors)}
    job._inputs = {name: each.source for name, each in named.items()} | traced.captured
    job._weak = frozenset(name for name, each in named.items() if each.weak)
    job._donated = frozenset(name for name, each in named.items() if each.donated)
    return job
