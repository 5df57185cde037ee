"""What stands in Python for values that a job or a program has yet to compute."""

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from kernelwire._arithmetic import Arithmetic
from kernelwire._errors import InvalidArgument
from kernelwire.v1 import job_pb2

if TYPE_CHECKING:
    from kernelwire._job import Job

TRACING: "ContextVar[Job | None]" = ContextVar("tracing", default=None)
"""The job that a connection's operations add steps to, in place of running."""


class Value(Arithmetic):
    """An argument or a step's result in a job or program that is being built."""

    def __init__(self, job: "Job", name: str) -> None:
        self.job = job
        self.name = name

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes of the axes. Where a program has dynamic axes, some are `Size`s."""
        return self.job._shape_of(self)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self.job._type_of(self.name)[0]

    def _operations(self) -> Any:
        return self.job

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InvalidArgument(
            "this value is not known while its program is traced. To choose by it use `where`, to "
            "repeat by it `loop`, and to index an array by it `take`. NumPy's `arange`, `zeros` "
            "and the like cannot take it, but the connection's can; an option cannot depend on it"
        )

    __array__ = __bool__ = __float__ = __int__ = __complex__ = numpy = item = _refuse

    def __repr__(self) -> str:
        return f"Value({self.name})"


def _arithmetic(name: str, fold: Callable[[int, int], int], reflected: bool) -> Callable[..., Any]:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, Size | int | np.integer):
            return getattr(self._job, name)(*((other, self) if reflected else (self, other)))
        other = other if isinstance(other, Size) else int(other)
        pair = (other, self) if reflected else (self, other)
        dynamic = self._dynamic or (isinstance(other, Size) and other._dynamic)
        hint = fold(*map(hint_of, pair))
        return Size(self._job, hint, lambda: getattr(self._job, name)(*pair), dynamic)

    return method


def _both(name: str, fold: Callable[[int, int], int]) -> tuple[Any, Any]:
    return _arithmetic(name, fold, False), _arithmetic(name, fold, True)


def _comparison(name: str, compare: Callable[[int, int], bool]) -> Callable[..., Any]:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, Size | int | np.integer):
            return getattr(Arithmetic, f"__{compare.__name__}__")(self, other)
        other = other if isinstance(other, Size) else int(other)
        outcome = compare(self._hint, hint_of(other))
        self._expect(getattr(self._job, name)(self, other), outcome)
        return outcome

    return method


class Size(Arithmetic):
    """A size in a program with dynamic axes, which the server works out anew for each call.

    It goes wherever an operation takes a size, and takes part in arithmetic as an int does. Where
    Python decides something by it, calls whose sizes would decide otherwise are refused.
    """

    _is_size = True

    def __init__(self, job: "Job", hint: int, emit: Callable[[], Value], dynamic: bool) -> None:
        self._job = job
        # What it is in the call that is being traced.
        self._hint = hint
        # At each use, since one inside a loop defines nothing for those after it.
        self._emit = emit
        # Whether it is known to follow a dynamic axis.
        self._dynamic = dynamic

    @property
    def shape(self) -> tuple[Any, ...]:
        """That of a scalar."""
        return ()

    @property
    def dtype(self) -> np.dtype[Any]:
        """int64."""
        return np.dtype(np.int64)

    def _operations(self) -> Any:
        return self._job

    def _expect(self, value: Any, expected: int) -> None:
        step = job_pb2.Step()
        step.expect_size.size = int(expected)
        self._job._call(step, (value,), {}, outputs=0)

    __add__, __radd__ = _both("add", operator.add)
    __sub__, __rsub__ = _both("subtract", operator.sub)
    __mul__, __rmul__ = _both("multiply", operator.mul)
    __floordiv__, __rfloordiv__ = _both("floor_divide", operator.floordiv)
    __mod__, __rmod__ = _both("remainder", operator.mod)
    __eq__, __ne__ = _comparison("equal", operator.eq), _comparison("not_equal", operator.ne)
    __lt__, __le__ = _comparison("less", operator.lt), _comparison("less_equal", operator.le)
    __gt__, __ge__ = _comparison("greater", operator.gt), _comparison("greater_equal", operator.ge)

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __neg__(self) -> Any:
        return 0 - self

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, int) and 0 < exponent < 64:
            return math.prod([self] * exponent)
        return super().__pow__(exponent)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        if self._dynamic:
            raise InvalidArgument(
                "the size of a dynamic axis changes from call to call, so it cannot be a Python "
                "int; use `x.shape[0]` and not `len(x)`, and give it to operations as it is"
            )
        self._expect(self, self._hint)
        return self._hint

    def __repr__(self) -> str:
        return f"Size({self._hint})"


def hint_of(size: Any) -> Any:
    """Return what a size is in the call that is being traced."""
    return size._hint if isinstance(size, Size) else size
