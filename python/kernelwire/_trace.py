"""A job that a Python function builds by running: the steps of a program, a loop or a gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelwire import _trees
from kernelwire._arithmetic import Arithmetic
from kernelwire._dtypes import numpy_dtype, wire_dtype
from kernelwire._errors import Error, InvalidArgument
from kernelwire._job import Job
from kernelwire._lines import Line, explain
from kernelwire._operations.base import Argument, is_weak
from kernelwire._recipes import Recipe
from kernelwire._rpc import Deadline
from kernelwire._traced import Size, Value
from kernelwire.v1 import job_pb2, service_pb2

if TYPE_CHECKING:
    from kernelwire._client import Client

Type = tuple[np.dtype[Any], tuple[int, ...]]

_PLAIN = (int, float, complex, str, bytes, list, np.generic, np.dtype, type(None))


def parameter_name(position: int) -> str:
    """Return the name that a trace gives its parameter at this position."""
    return f"parameter{position}"


class Trace(Job):
    """It asks the server for a value's type if the function wants to know that."""

    def __init__(self, client: "Client", deadline: Deadline) -> None:
        super().__init__()
        self._client = client
        self._deadline = deadline
        self._parameters: dict[str, Type] = {}
        self._dynamic: dict[str, frozenset[int]] = {}
        self._described: dict[str, Type] = {}
        # For each loop whose body is being traced: the steps and lines before it, and steps that
        # stand for it by giving its carried values their names.
        self._enclosing: list[tuple[list[job_pb2.Step], list[Line]]] = []

    def parameter(self, kind: Type, weak: bool, dynamic: frozenset[int]) -> Value:
        """Add a value that each call brings."""
        name = parameter_name(len(self._parameters))
        self._parameters[name] = kind
        if weak:
            self._weak |= {name}
        if dynamic:
            self._dynamic[name] = dynamic
        return Value(self, name)

    def message(self) -> job_pb2.Program:
        """Return the steps so far as a program."""
        program = job_pb2.Program()
        for name in (*self._parameters, *self._inputs):
            dtype, shape = self._type_of(name)
            parameter = program.parameters.add(name=name, weak=name in self._weak)
            parameter.type.dtype = wire_dtype(dtype)
            parameter.type.shape.extend(shape)
        for steps, _ in self._enclosing:
            program.steps.extend(steps)
        program.steps.extend(self._steps)
        return program

    def outputs(self, result: Any) -> tuple[list[str], Callable[[list[Any]], Any]]:
        """Return the names in a function's result, and how to put their values in their places."""
        leaves: list[Any] = []
        structure = _trees.flatten(result, leaves)
        for leaf in leaves:
            if not _is_tensor(leaf) and not isinstance(leaf, _PLAIN):
                raise InvalidArgument(
                    f"the result has a {type(leaf).__name__}, but may have only tensors, numbers,"
                    " strings and None, in tuples, lists and dicts"
                )
        names = [self._name(each) for each in leaves if _is_tensor(each)]
        fixed = {i: each for i, each in enumerate(leaves) if not _is_tensor(each)}
        return names, functools.partial(_arranged, structure, len(leaves), fixed)

    def vjp(
        self, function: Callable[..., Any], arguments: Sequence[Any], has_aux: bool
    ) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
        """Trace `function(*arguments)`. The pullback takes None for a real scalar's 1."""
        sources: list[Any] = []
        structure = _trees.flatten(tuple(arguments), sources)
        # New names, since the function may reach the same values in other ways too.
        sources = [self._identity(each) for each in sources]
        returned = function(*_trees.unflatten(structure, iter(sources)))
        if has_aux and not (isinstance(returned, tuple) and len(returned) == 2):
            raise InvalidArgument("with has_aux, the function must return a pair")
        results: list[Any] = []
        shape = _trees.flatten(returned[0] if has_aux else returned, results)

        def pullback(cotangent: Any) -> tuple[Any, ...]:
            cotangents: list[Any] = []
            if not _trees.flatten_like(shape, cotangent, cotangents):
                raise InvalidArgument(
                    "the function must return one real scalar"
                    if cotangent is None
                    else "the cotangent must be nested as the function's result is"
                )
            step = job_pb2.Step()
            step.gradient.results = len(results)
            gradients = self._call(step, (*results, *cotangents, *sources), {}, len(sources))
            return tuple(_trees.unflatten(structure, iter(gradients)))

        return returned, pullback

    def loop(
        self,
        body: Callable[[Any], Any],
        carry: Any,
        max_iterations: Any,
        until: Callable[[Any], Any] | None,
    ) -> tuple[Any, Any]:
        """Trace a loop, and return its last carry and its count."""
        step = job_pb2.Step()
        self._set_size(step, "loop.max_iterations", max_iterations)
        first: list[Any] = []
        structure = _trees.flatten(carry, first)
        first = [Value(self, self._name(each)) for each in first]
        done = [] if until is None else [until(_trees.unflatten(structure, iter(first)))]
        step.loop.carry.extend(f"carry{self._count}.{i}" for i in range(len(first)))
        self._count += 1

        before = self._steps, self._lines
        stand_ins = [
            job_pb2.Step(inputs=[value.name], outputs=[name], identity={})
            for value, name in zip(first, step.loop.carry, strict=True)
        ]
        self._enclosing.append((before[0] + stand_ins, before[1] + [Line.of_caller()] * len(first)))
        self._steps, self._lines = [], []
        try:
            carried = (Value(self, name) for name in step.loop.carry)
            following: list[Any] = []
            if not _trees.flatten_like(
                structure, body(_trees.unflatten(structure, carried)), following
            ):
                raise InvalidArgument("the body must return a carry that is nested as the first is")
            following = [Value(self, self._name(each)) for each in following]
            step.loop.next.extend(each.name for each in following)
            if until is not None:
                step.loop.until = self._name(until(_trees.unflatten(structure, iter(following))))
            step.loop.steps.extend(self._steps)
            line = Line.of_caller(self._lines)
        finally:
            self._enclosing.pop()
            self._steps, self._lines = before
        *last, count = self._call(step, (*first, *done), {}, len(first) + 1)
        self._lines[-1] = line
        return _trees.unflatten(structure, iter(last)), count

    def _name(self, argument: Argument, copy: bool = True) -> str:
        return super()._name(self.full((), argument) if is_weak(argument) else argument, copy)

    def _type_of(self, name: str) -> Type:
        source = self._inputs.get(name)
        if source is not None and not isinstance(source, Recipe):
            return source.dtype, source.shape
        if name not in self._parameters and name not in self._described:
            self._describe()
        kind = self._parameters.get(name) or self._described.get(name)
        if kind is None:
            raise InvalidArgument("a value that a loop's body made cannot be used outside it")
        return kind

    def _shape_of(self, value: Value) -> tuple[Any, ...]:
        shape = self._type_of(value.name)[1]
        if not self._dynamic or value.name in self._inputs:
            return shape
        given = value.name in self._parameters
        return tuple(
            size
            if given and axis not in self._dynamic.get(value.name, ())
            else Size(self, size, functools.partial(self._axis_size, value, axis), dynamic=given)
            for axis, size in enumerate(shape)
        )

    def _describe(self) -> None:
        request = service_pb2.DescribeProgramRequest(program=self.message())
        try:
            described = self._client.on_home(
                lambda home: home.rpcs.describe_program(request, self._deadline.left()),
                self._deadline,
            )
        except Error as error:
            lines = [line for _, each in self._enclosing for line in each] + self._lines
            raise explain(error, lines) from None
        for value in described.values:
            self._described[value.name] = numpy_dtype(value.type.dtype), tuple(value.type.shape)

    def _identity(self, x: Any) -> Any:
        if x is None or isinstance(x, str):
            raise InvalidArgument(f"there is no gradient with respect to {x!r}")
        value = self._call(job_pb2.Step(identity={}), (x,), {})
        source = self._steps[-1].inputs[0]
        if source in self._parameters or source in self._inputs or source in self._described:
            self._described[value.name] = self._type_of(source)
        return value


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Arithmetic | np.ndarray)


def _arranged(structure: Any, count: int, fixed: dict[int, Any], values: list[Any]) -> Any:
    computed = iter(values)
    return _trees.unflatten(
        structure, (fixed[i] if i in fixed else next(computed) for i in range(count))
    )
