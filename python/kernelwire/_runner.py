"""What a connection, its futures and an asyncio connection have in common."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Unpack, overload

import numpy as np

from kernelwire import _trees
from kernelwire._errors import InvalidArgument
from kernelwire._job import Job, Order
from kernelwire._operations import Operations
from kernelwire._operations.base import Argument, CallOptions, R
from kernelwire._program import Dynamic, Program
from kernelwire._rpc import Deadline
from kernelwire._trace import Trace
from kernelwire._traced import TRACING, Value
from kernelwire.v1 import job_pb2

if TYPE_CHECKING:
    from kernelwire._client import Client

Function = Callable[..., Any]


class Runner(Operations[R]):
    """Runs orders. While a program is traced, its operations become steps of that instead."""

    _client: "Client"

    def run(self, job: Job, *outputs: Value, **options: Unpack[CallOptions]) -> R:
        """Run a job. The result is that of its one output, or a tuple for several."""
        return self._run(Order.of_job(job, outputs, options))

    @overload
    def program(self, function: Function, *, dynamic: Dynamic | None = None) -> Program[R]: ...
    @overload
    def program(self, *, dynamic: Dynamic | None = None) -> Callable[[Function], Program[R]]: ...
    def program(self, function: Function | None = None, *, dynamic: Dynamic | None = None) -> Any:
        """Make a function of this connection's operations run in one round trip; a decorator.

        Arguments and results may be nests of tuples, lists and dicts. A float is a run-time scalar,
        and whatever else is no array is static. The function is traced again for new static values,
        dtypes and shapes. An array that it captures is copied and uploaded once.

        Args:
            function: It runs only when it is traced.
            dynamic: Axes whose sizes may change with no new trace, such as `{"edges": 0}`.
        """
        if function is None:
            return functools.partial(self.program, dynamic=dynamic)
        return Program(self, function, dynamic)

    def value_and_grad(
        self,
        function: Function,
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        *,
        dynamic: Dynamic | None = None,
    ) -> Program[R]:
        """Return a program that gives a function's real scalar and the gradient of that.

        With respect to a complex `x + iy`, the gradient is `df/dx + i df/dy`.

        Args:
            function: A function or a program.
            argnums: The position of the argument to differentiate by, or several for a tuple.
            has_aux: The function returns a pair, of which the second is only passed on.
            dynamic: As for `program`, which those of a program are added to.
        """
        return self._differentiated(function, argnums, has_aux, dynamic, lambda *both: both)

    def grad(
        self,
        function: Function,
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        *,
        dynamic: Dynamic | None = None,
    ) -> Program[R]:
        """Return `value_and_grad` without the value: the gradient, or with `has_aux` a pair."""

        def pick(value: Any, gradient: Any) -> Any:
            return (gradient, value[1]) if has_aux else gradient

        return self._differentiated(function, argnums, has_aux, dynamic, pick)

    def vjp(
        self, function: Function, *arguments: Any, **options: Unpack[CallOptions]
    ) -> tuple[R, Callable[..., R]]:
        """Return `function(*arguments)`, and a function from its cotangent to each argument's.

        Outside a program, each call of the second repeats the function's steps on the server.
        """
        if isinstance(trace := TRACING.get(), Trace):
            return trace.vjp(function, arguments, has_aux=False)  # type: ignore[return-value]
        arguments = _trees.mapped(lambda x: x.copy() if isinstance(x, np.ndarray) else x, arguments)
        forward = function if isinstance(function, Program) else self.program(function)
        return forward._vjp(arguments, options)

    def loop(
        self,
        body: Callable[[Any], Any],
        carry: Any,
        max_iterations: int,
        until: Callable[[Any], Any] | None = None,
        **options: Unpack[CallOptions],
    ) -> R:
        """Repeat `carry = body(carry)` on the server, and return the last carry and the count.

        Args:
            body: It is traced once, and keeps each value's shape and dtype.
            carry: A tensor, a number, or a nest of them.
            max_iterations: At most 1,000,000.
            until: From a carry to a bool scalar. No iteration starts once that is true.
            **options: `keep`, `timeout` and `priority`, outside a program.
        """
        if isinstance(trace := TRACING.get(), Trace):
            return trace.loop(body, carry, max_iterations, until)  # type: ignore[return-value]
        trace = Trace(self._client, Deadline(options.get("timeout")))
        with trace._tracing():
            outputs, arrange = trace.outputs(trace.loop(body, carry, max_iterations, until))
        return self._run(Order(trace, outputs, options, arrange))

    def _differentiated(
        self,
        function: Function,
        argnums: int | Sequence[int],
        has_aux: bool,
        dynamic: Dynamic | None,
        pick: Callable[[Any, Any], Any],
    ) -> Program[R]:
        positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]

        @functools.wraps(function, updated=())
        def differentiated(*arguments: Any, **keywords: Any) -> Any:
            count = len(arguments)
            chosen = [each % count for each in positions if -count <= each < count]
            if len(set(chosen)) != len(positions) or not chosen:
                raise InvalidArgument(
                    f"argnums is {argnums}, but must be different positions among {count} arguments"
                )

            def partial(*sources: Any) -> Any:
                given = dict(enumerate(arguments)) | dict(zip(chosen, sources, strict=True))
                return function(*given.values(), **keywords)

            trace = TRACING.get()
            assert isinstance(trace, Trace)
            value, pullback = trace.vjp(partial, [arguments[each] for each in chosen], has_aux)
            gradients = pullback(None)
            return pick(value, gradients if isinstance(argnums, Sequence) else gradients[0])

        program = Program(self, differentiated, dynamic)
        if isinstance(function, Program):
            program._dynamic = function._dynamic | program._dynamic
        return program

    def _call(
        self,
        step: job_pb2.Step,
        inputs: Sequence[Argument | None],
        options: CallOptions,
        outputs: int | None = None,
    ) -> R:
        if (trace := TRACING.get()) is not None:
            return trace._call(step, inputs, options, outputs)  # type: ignore[no-any-return]
        return self._run(Order.of_step(step, inputs, options, outputs))

    def _compose(self, steps: Callable[[Job], Any], options: CallOptions) -> R:
        if (trace := TRACING.get()) is not None:
            return trace._compose(steps, options)  # type: ignore[no-any-return]
        job = Job()
        return self.run(job, steps(job), **options)

    @abstractmethod
    def _run(self, order: Order) -> R: ...


class Resident(Runner[Any]):
    """The operations beneath a remote tensor's operators, whose results stay on the server."""

    def __init__(self, client: "Client") -> None:
        self._client = client

    def _run(self, order: Order) -> Any:
        order.options = {"keep": True, **order.options}
        return self._client.call(order)
