"""What the methods of every operation family are written against."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from kernelwire._errors import InvalidArgument
from kernelwire._traced import Size, Value
from kernelwire._values import Donated, Progress, RemoteTensor
from kernelwire.v1 import glue_pb2, job_pb2

Argument: TypeAlias = RemoteTensor | Donated | Value | Size | ArrayLike
"""A resident tensor, a value of the job being built, or anything that NumPy can view."""

Shape: TypeAlias = int | Size | Sequence[int | Size]

R = TypeVar("R")
T = TypeVar("T")


class CallOptions(TypedDict, total=False):
    """The keywords that every call takes."""

    keep: bool
    """Leave the results on the server, and return `RemoteTensor`s."""
    timeout: float | None
    """Seconds until the call fails with `DeadlineExceeded`."""
    priority: int
    """Of the jobs that wait on the server, the highest runs first."""
    progress: Progress | None
    """Called as large arguments and results move, with the bytes done and the total of each."""
    request_id: str | None
    """The caller's name for the job, which the server's log, the timing and an error repeat."""
    traceparent: str | None
    """The job's W3C trace context, which they repeat too."""


class Caller(ABC, Generic[R]):
    """Something that can be given a step: a connection, its futures or a job being built."""

    @abstractmethod
    def _call(
        self,
        step: job_pb2.Step,
        inputs: Sequence[Argument | None],
        options: CallOptions,
        outputs: int | None = None,
    ) -> R:
        """Run `step`, which has only its operation set, on `inputs`; None leaves an input out.

        The call has one result if `outputs` is None, and otherwise a tuple of that many.
        """

    @abstractmethod
    def _compose(self, steps: Callable[[Any], Any], options: CallOptions) -> R:
        """Run the steps that `steps` adds to a job, for the one value that it returns."""

    @staticmethod
    def _set_size(step: job_pb2.Step, path: str, size: Any) -> None:
        """Set an integer of the step, such as `"arange.stop"`, which may follow a dynamic axis."""
        operation, *inner, last = path.split(".")
        if isinstance(size, Size):
            step.sizes.add(field=".".join((*inner, last)), value=size._job._name(size))
            size = size._hint
        target = getattr(step, operation)
        for part in inner:
            target = target[int(part)] if part.isdigit() else getattr(target, part)
        with reading(inner[-1] if last.isdigit() else last):
            if last.isdigit():
                target.append(operator.index(size))
            else:
                setattr(target, last, operator.index(size))

    @classmethod
    def _set_sizes(cls, step: job_pb2.Step, path: str, sizes: Any) -> None:
        """Fill a list of integers likewise. One alone stands for a list of it."""
        sizes = sizes.tolist() if isinstance(sizes, np.ndarray) else sizes
        listed = isinstance(sizes, Sequence)
        for position, size in enumerate(sizes if listed else (sizes,)):
            if not isinstance(size, Size | int | np.integer):
                name = path.rpartition(".")[2]
                raise InvalidArgument(f"{name} is {sizes!r}, but must be integers")
            cls._set_size(step, f"{path}.{position}", size)


def is_weak(argument: Any) -> bool:
    """Say whether an argument is one of Python's numbers, which have no dtype of their own."""
    return isinstance(argument, int | float | complex) and not isinstance(argument, np.generic)


def set_scalar(scalar: glue_pb2.Scalar, number: Any) -> None:
    """Write a number of Python's or NumPy's."""
    if isinstance(number, np.generic):
        number = number.item()
    if isinstance(number, bool):
        scalar.boolean = number
    elif isinstance(number, int):
        with reading("an integer"):
            scalar.integer = number
    elif isinstance(number, float | complex):
        scalar.real = number.real
        if isinstance(number, complex):
            scalar.imaginary = number.imag
    else:
        raise InvalidArgument(f"{number!r} must be a number")


class reading:  # noqa: N801
    """A context that reports a value that cannot be unpacked, or put in a message, by its name."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, failure: object, traceback: object) -> None:
        if isinstance(failure, TypeError | ValueError):
            raise InvalidArgument(f"{self._what}: {failure}") from None


def choose(keyword: str, value: Any, choices: Mapping[Any, T]) -> T:
    """Look `value` up in `choices`, or say what the keyword takes."""
    try:
        return choices[value]
    except (KeyError, TypeError):
        allowed = ", ".join(map(repr, choices))
        raise InvalidArgument(f"{keyword} is {value!r}, but must be one of {allowed}") from None
