"""What PyTorch and JAX share: a program as a function of flat tensors, and its derivatives.

A derivative is again such a function, whose first inputs are the original's. So one call that can
be differentiated serves every order. A call may leave its inputs on the server under a *ticket*,
which spares a derivative their upload. That is all it does: no result depends on a ticket's fate.

The user's function runs once for each type of input, and derivatives repeat the recorded steps. Run
again, it might find that a variable has changed since the forward pass, or draw other numbers.
"""

import contextlib
import functools
import inspect
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelwire import _trees
from kernelwire._arithmetic import Arithmetic
from kernelwire._connection import Connection
from kernelwire._default import default
from kernelwire._errors import InvalidArgument, NotFound
from kernelwire._lines import NOWHERE
from kernelwire._operations.base import CallOptions
from kernelwire._options import options_of, with_plain_options
from kernelwire._program import Program
from kernelwire._recording import Recording
from kernelwire._rpc import Deadline
from kernelwire._trace import Trace, Type
from kernelwire._traced import TRACING, Value
from kernelwire._values import Donated, RemoteTensor

TICKET_BYTES = 16

Template: TypeAlias = tuple[Any, tuple[Any, ...]]
"""A nest's structure, and its leaves with `...` for each tensor."""

Axes: TypeAlias = tuple[int, ...]

Opener: TypeAlias = Callable[[Any], tuple[Hashable, Sequence[Any]] | None]
"""For a leaf that is a nest after all, gives what builds it from a tuple of items, and those."""

# Each holds a program's traces.
_MAX_FUNCTIONS = 128
_MAX_RECORDINGS = 128
# A mapped function repeats its steps for each element. It stays within a quarter of the steps that
# a server allows by default, to leave room for its derivatives.
_MAX_BATCH = 32
_MAX_BATCH_STEPS = 1024

_tickets: "weakref.WeakValueDictionary[bytes, Ticket]" = weakref.WeakValueDictionary()


def open_list(leaf: Any) -> tuple[Hashable, Sequence[Any]] | None:
    """Open a list of numbers, which is otherwise one leaf."""
    return (list, leaf) if isinstance(leaf, list) else None


def _flatten(tree: Any, leaves: list[Any], opener: Opener) -> Hashable:
    """Do as `_trees.flatten`, but go on into the leaves that `opener` opens."""
    closed: list[Any] = []
    structure = _trees.flatten(tree, closed)
    return _grafted(structure, iter(closed), leaves, opener)


def _grafted(structure: Any, closed: Iterator[Any], leaves: list[Any], opener: Opener) -> Hashable:
    if structure is not None:
        kind, keys, branches = structure
        return kind, keys, tuple([_grafted(each, closed, leaves, opener) for each in branches])
    leaf = next(closed)
    if (opened := opener(leaf)) is None:
        leaves.append(leaf)
        return None
    return opened[0], None, tuple([_flatten(each, leaves, opener) for each in opened[1]])


def split(
    tree: Any, tensor_of: Callable[[Any], Any], opener: Opener | None = None
) -> tuple[Template, list[Any]]:
    """Take the tensors out of a nest. `tensor_of` gives None for any other leaf."""
    leaves: list[Any] = []
    structure = _trees.flatten(tree, leaves) if opener is None else _flatten(tree, leaves, opener)
    fixed, tensors = [], []
    for leaf in leaves:
        tensor = tensor_of(leaf)
        fixed.append(leaf if tensor is None else ...)
        if tensor is not None:
            tensors.append(tensor)
    return (structure, tuple(fixed)), tensors


def join(template: Template, tensors: Sequence[Any]) -> Any:
    """Put tensors in the places that `split` left."""
    rest = iter(tensors)
    leaves = [next(rest) if each is ... else each for each in template[1]]
    return _trees.unflatten(template[0], iter(leaves))


class Ticket(np.ndarray[Any, np.dtype[np.uint8]]):
    """Random bytes that name a call's inputs on the server, for as long as this array lives."""

    residents: list[RemoteTensor]

    @classmethod
    def issue(cls, residents: list[RemoteTensor]) -> "Ticket":
        """Return a new ticket."""
        ticket = np.frombuffer(bytearray(os.urandom(TICKET_BYTES)), np.uint8).view(cls)
        ticket.residents = residents
        _tickets[ticket.tobytes()] = ticket
        return ticket

    @staticmethod
    def find(copy: NDArray[np.uint8]) -> "Ticket | None":
        """Return the living ticket with these bytes."""
        return _tickets.get(copy.tobytes())


class Function:
    """From tensors to a nest of tensors, on the server. Threads may share it.

    Args:
        body: It is traced as a program is.
        dynamic: The dynamic axes of each input.
        gpu: None stands for the default connection at the time of each call.
        options: The keywords of each call.
    """

    results: Template | None = None
    """Of the result, once the function has been traced."""
    transpose: "Callable[[Sequence[bool]], Function] | None" = None
    """Of a pushforward, the pullback from those of its outputs that are given a cotangent."""

    def __init__(
        self,
        body: Callable[..., Any],
        dynamic: Sequence[Axes],
        gpu: Connection | None,
        options: CallOptions,
    ) -> None:
        self.arity = len(dynamic)
        self._body = body
        self._dynamic = dynamic
        self._gpu = gpu
        self._options = options
        self._lock = threading.Lock()
        self._recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self.mapped = functools.cache(self._mapped)
        self._program_on = functools.lru_cache(maxsize=1)(self._make_program)
        self.pullback = functools.cache(self._pullback)
        self.pushforward = functools.cache(self._pushforward)
        self.describe: Callable[[tuple[Type, ...]], list[Type]]
        self.describe = functools.lru_cache(maxsize=16)(self._describe)

    def call(
        self, inputs: Sequence[NDArray[Any]], ticket: Ticket | None, keep: bool
    ) -> tuple[list[NDArray[Any]], Ticket]:
        """Run in one round trip. With `keep`, the new ticket is for all the inputs."""
        gpu = self._gpu or default()
        held = []
        for resident, given in zip(
            [] if ticket is None else ticket.residents, inputs, strict=False
        ):
            # An input has another shape if a map has added an axis since.
            if resident._client is not gpu._client or resident.shape != given.shape:
                break
            held.append(resident)
        first_kept = len(held) if keep else self.arity
        try:
            outputs, kept = self._program_on(gpu)(
                first_kept, *held, *inputs[len(held) :], **self._options
            )
        except NotFound:
            if not held:
                raise
            return self.call(inputs, None, keep)  # The server has restarted.
        # A value that is returned twice comes as one array, which its user might change in place.
        owners = {id(each): position for position, each in enumerate(outputs)}
        arrays = [
            (np.asarray if owners[id(x)] == i else np.array)(x) for i, x in enumerate(outputs)
        ]
        return arrays, Ticket.issue([*held, *kept] if keep else [])

    def batch_limit(self, element: Sequence[Type]) -> int:
        """Return how many elements, with inputs of these types, to give `mapped` at once."""
        steps = self._recording(element).step_count + 2 * self.arity + 2
        return max(1, min(_MAX_BATCH, _MAX_BATCH_STEPS // steps))

    def _new_trace(self) -> Trace:
        return Trace((self._gpu or default())._client, Deadline(self._options.get("timeout")))

    def _describe(self, inputs: tuple[Type, ...]) -> list[Type]:
        """Return the outputs' dtypes and shapes, and run nothing."""
        trace = self._new_trace()
        values = [trace.parameter(each, False, frozenset()) for each in inputs]
        return [trace._type_of(each.name) for each in self._recording(inputs).replay(trace, values)]

    def _traced(self, *inputs: Value) -> list[Value]:
        trace = _trace()
        return self._recording([trace._type_of(each.name) for each in inputs]).replay(trace, inputs)

    def _recording(self, inputs: Sequence[Type]) -> Recording:
        dynamic = [
            _dynamic_axes(x, axes) for (_, x), axes in zip(inputs, self._dynamic, strict=True)
        ]
        key = tuple(
            (dtype, *(-1 if axis in axes else size for axis, size in enumerate(shape)))
            for (dtype, shape), axes in zip(inputs, dynamic, strict=True)
        )
        with self._lock:
            if key not in self._recordings:
                self._recordings[key] = self._record(inputs, dynamic)
                if len(self._recordings) > _MAX_RECORDINGS:
                    self._recordings.popitem(last=False)
            self._recordings.move_to_end(key)
            return self._recordings[key]

    def _record(self, inputs: Sequence[Type], dynamic: Sequence[frozenset[int]]) -> Recording:
        def tensor_of(leaf: Any) -> Any:
            return leaf if isinstance(leaf, Arithmetic | np.ndarray) else None

        trace = self._new_trace()
        values = [trace.parameter(x, False, axes) for x, axes in zip(inputs, dynamic, strict=True)]
        with trace._tracing():
            result = self._body(*values)
            trace.outputs(result)  # Refuses an object, which might hide tensors.
            results, outputs = split(result, tensor_of)
            if self.results not in (None, results):
                raise InvalidArgument(
                    "apart from its tensors, the result must be the same whatever the shapes"
                )
            self.results = results
            return Recording.of(trace, outputs, self._recordings.values())

    def _make_program(self, gpu: Connection) -> Program[Any]:
        def run(first_kept: int, *inputs: Any) -> Any:
            outputs = tuple(self._traced(*inputs))
            keep: CallOptions = {"keep": True}
            kept = [gpu._compose(lambda _, x=x: x, keep) for x in inputs[first_kept:]]  # type: ignore[misc]
            return outputs, tuple(kept)

        # A program's dynamic axes belong to named parameters.
        kind = inspect.Parameter.POSITIONAL_ONLY
        names = ["first_kept", *(f"tensor{i}" for i in range(self.arity))]
        run.__signature__ = inspect.Signature([inspect.Parameter(x, kind) for x in names])  # type: ignore[attr-defined]
        return gpu.program(run, dynamic=dict(zip(names[1:], self._dynamic, strict=True)))

    def _mapped(self, batched: tuple[bool, ...]) -> "Function":
        """Return this function over a new first axis of the `batched` inputs and of all outputs."""

        def body(*tensors: Any) -> Any:
            pairs = list(zip(tensors, batched, strict=True))
            size = tensors[batched.index(True)].shape[0]
            # All at first, so that one round trip tells their types.
            elements = [[x[i] if sliced else x for x, sliced in pairs] for i in range(size)]
            outputs = [self._traced(*each) for each in elements]
            return tuple(map(_trace().stack, zip(*outputs, strict=True)))

        return Function(body, [()] * self.arity, self._gpu, self._options)

    def _pullback(self, wanted: Axes, ranks: tuple[int | None, ...]) -> "Function":
        """Return the function from the inputs and cotangents to the gradients of `wanted` inputs.

        `ranks` has the rank of each output that is given a cotangent, and None for the others.
        """

        def body(*tensors: Any) -> Any:
            return self._pull(tensors[: self.arity], wanted, ranks, tensors[self.arity :])

        varying = any(self._dynamic)
        cotangents = [tuple(range(rank * varying)) for rank in ranks if rank is not None]
        return Function(body, [*self._dynamic, *cotangents], self._gpu, self._options)

    def _pushforward(self, wanted: Axes, ranks: tuple[int | None, ...]) -> "Function":
        """Return the pullback's transpose: from the inputs and tangents to outputs' tangents."""

        def body(*tensors: Any) -> Any:
            inputs, tangents = tensors[: self.arity], tensors[self.arity :]
            # The pullback is linear in its cotangents, so any values of their shapes will do.
            anywhere = _chosen(self._traced(*inputs), ranks)
            _, push = _trace().vjp(lambda *x: self._pull(inputs, wanted, ranks, x), anywhere, False)
            return push(tangents)

        def transpose(given: Sequence[bool]) -> "Function":
            rest = iter(given)
            return self.pullback(
                wanted, tuple(None if rank is None or not next(rest) else rank for rank in ranks)
            )

        dynamic = [*self._dynamic, *(self._dynamic[each] for each in wanted)]
        function = Function(body, dynamic, self._gpu, self._options)
        function.transpose = transpose
        # Reverse mode asks for these types and never runs it, so needs no second derivative.
        function.describe = lambda types: list(_chosen(self.describe(types[: self.arity]), ranks))
        return function

    def _pull(
        self,
        inputs: Sequence[Any],
        wanted: Axes,
        ranks: Sequence[int | None],
        cotangents: Sequence[Any],
    ) -> tuple[Any, ...]:
        def partial(*sources: Any) -> tuple[Any, ...]:
            given = dict(enumerate(inputs)) | dict(zip(wanted, sources, strict=True))
            return _chosen(self._traced(*given.values()), ranks)

        return _trace().vjp(partial, [inputs[each] for each in wanted], False)[1](tuple(cotangents))


class Source:
    """A program or an operation, which becomes a `Function` for each way of calling it.

    Args:
        callee: A program, a function that could be made one, or an operation's name.
        gpu: Where a plain function runs.
        tracing: Gives the context in which `callee` is traced.
        opener: Finds further nests in the arguments, unless they are an operation's, to which a
            list of numbers is a tensor.
    """

    def __init__(
        self,
        callee: Callable[..., Any] | str,
        gpu: Connection | None = None,
        tracing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
        opener: Opener = open_list,
    ) -> None:
        self._opener = None if isinstance(callee, str) else opener
        self._tracing = tracing
        self._options = options_of(callee) if isinstance(callee, str) else {}
        self._dynamic: dict[str, Axes] = {}
        if isinstance(callee, Program):
            if not isinstance(callee._runner, Connection):
                raise InvalidArgument("the program must be a blocking connection's")
            self._dynamic, gpu = callee._dynamic, callee._runner
        self._callee = callee
        self._gpu = gpu
        self._lock = threading.Lock()
        self._functions = functools.lru_cache(_MAX_FUNCTIONS, typed=True)(self._make)

    def split(
        self, arguments: Sequence[Any], keywords: dict[str, Any], tensor_of: Callable[[Any], Any]
    ) -> tuple[Template, list[Any]]:
        """Take the tensors out of a call."""
        arguments, keywords = with_plain_options(self._options, arguments, keywords)
        return split((tuple(arguments), keywords), tensor_of, self._opener)

    def function(self, arguments: Template) -> Function:
        """Return the function of the tensors in a call's `(arguments, keywords)`."""
        structure, leaves = arguments
        for leaf in leaves:
            if isinstance(leaf, RemoteTensor | Donated):
                raise InvalidArgument(
                    "a RemoteTensor cannot be an argument here; wrap a function that captures it"
                )
            try:
                hash(leaf)  # A frozen dataclass is Hashable even if its fields are not.
            except TypeError as error:
                raise InvalidArgument(
                    f"a {type(leaf).__name__} is no tensor, and cannot be a static argument since "
                    f"it has no hash ({error}); put its tensors in a tuple or a dict"
                ) from None
        with self._lock:
            return self._functions(structure, *leaves)

    def _make(self, structure: Any, *leaves: Any) -> Function:
        count = sum(each is ... for each in leaves)
        places = [_Place() for _ in range(count)]
        arguments, keywords = join((structure, leaves), places)
        gpu = keywords.pop("gpu", None) if isinstance(self._callee, str) else self._gpu
        if keywords.get("keep"):
            raise InvalidArgument("keep=True is not for a function that returns local tensors")
        options: Any = {x: keywords.pop(x) for x in CallOptions.__optional_keys__ & keywords.keys()}
        if self._dynamic:
            bound = inspect.signature(self._callee).bind(*arguments, **keywords).arguments  # type: ignore[arg-type]
            for name, axes in self._dynamic.items():
                for place in split(bound.get(name), _place_of, self._opener)[1]:
                    place.axes = axes
        template, _ = split((arguments, keywords), _place_of, self._opener)

        def body(*tensors: Any) -> Any:
            arguments, keywords = join(template, tensors)
            with self._tracing():
                if not isinstance(self._callee, str):
                    return self._callee(*arguments, **keywords)
                trace = _trace()
                result = getattr(trace, self._callee)(*arguments, **keywords)
                trace._lines = [NOWHERE] * len(trace._lines)
                return result

        return Function(body, [each.axes for each in places], gpu, options)


class _Place:
    axes: Axes = ()


def _place_of(leaf: Any) -> _Place | None:
    return leaf if isinstance(leaf, _Place) else None


def _dynamic_axes(shape: tuple[int, ...], axes: Axes) -> frozenset[int]:
    return frozenset(axis % len(shape) for axis in axes if shape)


def _chosen(outputs: Sequence[Any], ranks: Sequence[int | None]) -> tuple[Any, ...]:
    return tuple(each for each, rank in zip(outputs, ranks, strict=True) if rank is not None)


def _trace() -> Trace:
    trace = TRACING.get()
    assert isinstance(trace, Trace)
    return trace
