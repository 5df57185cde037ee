"""Functions of each element, with NumPy's names, broadcasting and dtypes."""

from collections.abc import Callable
from typing import Any, Unpack

from numpy.typing import DTypeLike

from kernelwire._dtypes import wire_dtype
from kernelwire._errors import InvalidArgument
from kernelwire._numpy_names import FUNCTIONS
from kernelwire._operations.base import Argument, Caller, CallOptions, R, is_weak, set_scalar
from kernelwire.v1 import job_pb2


def _function(name: str) -> Callable[..., Any]:
    def operation(self: Caller[Any], *operands: Argument, **options: Unpack[CallOptions]) -> Any:
        step = job_pb2.Step()
        step.elementwise.function = FUNCTIONS[name]
        for operand in operands:
            if operand is None:
                raise InvalidArgument(f"an operand of {name} is None")
            if is_weak(operand):
                set_scalar(step.elementwise.scalars.add(), operand)
        return self._call(step, [None if is_weak(each) else each for each in operands], options)

    operation.__name__ = name
    operation.__doc__ = f"Compute `{name}` of each element. Python's numbers are weak, as in NumPy."
    return operation


def _functions(names: str) -> list[Callable[..., Any]]:
    return [_function(name) for name in names.split()]


class ElementwiseOperations(Caller[R]):
    """In a job or a program, neighbours among these fuse into one kernel."""

    add, subtract, multiply, divide = _functions("add subtract multiply divide")
    floor_divide, remainder, power, square = _functions("floor_divide remainder power square")
    negative, abs, sign, maximum, minimum = _functions("negative abs sign maximum minimum")
    equal, not_equal, less, less_equal = _functions("equal not_equal less less_equal")
    greater, greater_equal, where = _functions("greater greater_equal where")
    isnan, isfinite, floor, ceil, rint = _functions("isnan isfinite floor ceil rint")
    bitwise_and, bitwise_or, bitwise_xor = _functions("bitwise_and bitwise_or bitwise_xor")
    invert, sqrt, rsqrt = _functions("invert sqrt rsqrt")
    exp, exp2, expm1, log, log2, log1p = _functions("exp exp2 expm1 log log2 log1p")
    sin, cos, tan, arcsin, arccos, arctan = _functions("sin cos tan arcsin arccos arctan")
    arctan2, hypot, sinh, cosh, tanh, erf = _functions("arctan2 hypot sinh cosh tanh erf")
    relu, sigmoid, silu, gelu, softplus = _functions("relu sigmoid silu gelu softplus")
    real, imag, conj, angle, complex = _functions("real imag conj angle complex")

    def clip(
        self,
        x: Argument,
        min: Argument | None = None,
        max: Argument | None = None,
        **options: Unpack[CallOptions],
    ) -> R:
        """Compute `minimum(maximum(x, min), max)`. Either bound may be None."""

        def steps(job: Any) -> Any:
            raised = x if min is None else job.maximum(x, min)
            return raised if max is None else job.minimum(raised, max)

        return self._compose(steps, options)

    def astype(self, x: Argument, dtype: DTypeLike, **options: Unpack[CallOptions]) -> R:
        """Convert to another dtype. A complex number loses its imaginary part."""
        return self._call(job_pb2.Step(cast={"dtype": wire_dtype(dtype)}), (x,), options)

    def stop_gradient(self, x: Argument, **options: Unpack[CallOptions]) -> R:
        """Return `x` as a constant, through which no gradient passes."""
        return self._call(job_pb2.Step(identity={"stop_gradient": True}), (x,), options)
