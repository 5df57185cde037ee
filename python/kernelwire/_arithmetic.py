"""NumPy's operators and methods, for all that stands for a tensor on the server."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kernelwire import _trees
from kernelwire._errors import InvalidArgument
from kernelwire._numpy_names import BY_NUMPY_NAME


def _method(name: str) -> Callable[..., Any]:
    def method(self: "Arithmetic", *arguments: Any, **keywords: Any) -> Any:
        return _apply(name, (self, *arguments), keywords)

    method.__doc__ = f"Return the connection's `{name}` of this tensor."
    return method


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def operator(self: "Arithmetic", other: Any) -> Any:
        if not isinstance(other, Arithmetic | complex | float | int | list | tuple) and not hasattr(
            other, "__array__"
        ):
            return NotImplemented
        return _apply(name, (other, self) if reflected else (self, other), {})

    return operator


def _operators(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, reflected=True)


def _leader(arguments: Sequence[Any]) -> "Arithmetic":
    """Return the operand that says where a call is made: in a job if any is, or on the server."""
    listed = arguments[0] if arguments and isinstance(arguments[0], list | tuple) else ()
    ours = (each for each in (*arguments, *listed) if isinstance(each, Arithmetic))
    return max(ours, key=lambda each: each._traced)


def _apply(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return getattr(_leader(arguments)._operations(), name)(*arguments, **keywords)


def _numpy_call(
    name: str, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """Make a call of NumPy's with our operations, or else on fetched values."""
    leaves: list[Any] = []
    _trees.flatten((*arguments, keywords), leaves)
    leader = _leader(leaves)
    if (entry := BY_NUMPY_NAME.get(name)) is not None and _fits(entry, arguments, keywords):
        result = entry(leader._operations(), *arguments, **keywords)
        if result is not NotImplemented:
            return result
    if leader._traced:
        raise InvalidArgument(
            f"no operation of a program does what this call of NumPy's {name} does"
        )
    out = keywords.get("out")
    if any(isinstance(each, Arithmetic) for each in (out if isinstance(out, tuple) else (out,))):
        raise InvalidArgument("a remote tensor never changes, so it cannot be `out`")
    arguments, keywords = _trees.mapped(_fetched, (tuple(arguments), keywords))
    return function(*arguments, **keywords)


def _fits(entry: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
    try:
        inspect.signature(entry).bind(None, *arguments, **keywords)
    except TypeError:
        return False
    return True


class Arithmetic(ABC):
    """A `RemoteTensor` gives remote tensors, and a value of a job or program gives such values."""

    _traced = True

    @property
    @abstractmethod
    def shape(self) -> tuple[Any, ...]:
        """The sizes of the axes."""

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""

    @abstractmethod
    def _operations(self) -> Any:
        """Return what has the operations as methods."""

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Any:
        """The number of elements."""
        return math.prod(self.shape)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("power")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __matmul__, __rmatmul__ = _operators("matmul")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _method("negative"), _method("abs"), _method("invert")
    __hash__ = object.__hash__

    abs, sign, square, clip = map(_method, ("abs", "sign", "square", "clip"))
    maximum, minimum, isnan, isfinite = map(_method, ("maximum", "minimum", "isnan", "isfinite"))
    floor, ceil, rint, sqrt, rsqrt = map(_method, ("floor", "ceil", "rint", "sqrt", "rsqrt"))
    exp, expm1, log, log1p, erf = map(_method, ("exp", "expm1", "log", "log1p", "erf"))
    exp2, log2 = map(_method, ("exp2", "log2"))
    sin, cos, tan, sinh, cosh, tanh = map(_method, ("sin", "cos", "tan", "sinh", "cosh", "tanh"))
    arcsin, arccos, arctan = map(_method, ("arcsin", "arccos", "arctan"))
    relu, sigmoid, silu, gelu = map(_method, ("relu", "sigmoid", "silu", "gelu"))
    softplus, softmax, layer_norm = map(_method, ("softplus", "softmax", "layer_norm"))
    conj, conjugate, angle, vdot = map(_method, ("conj", "conj", "angle", "vdot"))
    sum, mean, max, min = map(_method, ("sum", "mean", "max", "min"))
    top_k, argsort, cumsum = map(_method, ("top_k", "argsort", "cumsum"))
    take, pad, broadcast_to = map(_method, ("take", "pad", "broadcast_to"))
    real, imag = property(_method("real")), property(_method("imag"))

    def astype(self, dtype: DTypeLike) -> Any:
        """Return the values in another dtype."""
        return _apply("astype", (self, dtype), {})

    def transpose(self, *axes: int | Sequence[int]) -> Any:
        """Return a view with the axes in this order, or reversed."""
        return _apply("transpose", (self, unpacked(axes) or None), {})

    @property
    def T(self) -> Any:  # noqa: N802
        """A view with the axes reversed."""
        return self.transpose()

    def swapaxes(self, first: int, second: int) -> Any:
        """Return a view with two axes exchanged."""
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def reshape(self, *shape: Any) -> Any:
        """Return the elements under another shape, in which one size may be -1."""
        return _apply("reshape", (self, unpacked(shape)), {})

    def ravel(self) -> Any:
        """Return the elements along one axis."""
        return self.reshape(-1)

    def squeeze(self, axis: int | None = None) -> Any:
        """Return a view without an axis of size 1, or without all of them."""
        if axis is None:
            return self[tuple(0 if size == 1 else slice(None) for size in self.shape)]
        if self.shape[axis] != 1:
            raise InvalidArgument(f"axis {axis} of shape {self.shape} does not have size 1")
        return self[(slice(None),) * (axis % self.ndim) + (0,)]

    def __getitem__(self, key: Any) -> Any:
        """Return a view by NumPy's basic indexing, or entries by arrays of integers."""
        items = key if isinstance(key, tuple) else (key,)
        if not any(map(is_array_index, items)):
            return _apply("_index", (self, items), {})
        basic = [each is None or each is Ellipsis or isinstance(each, slice) for each in items]
        first, end = basic.index(False), len(items) - basic[::-1].index(False)
        if any(basic[first:end]):
            raise IndexError("arrays of indices, and integers among them, must be side by side")
        from_end = any(each is Ellipsis for each in items[:first])
        axis = first - len(items) if from_end else first
        whole = (slice(None),) * (end - first)
        view = self[(*items[:first], *whole, *items[end:])] if any(basic) else self
        if end - first == 1:
            return view.take(items[first], axis)
        shape, axis = view.shape, axis % view.ndim
        ours, flat = _leader((self, *items))._operations(), 0
        for size, indices in zip(shape[axis:], items[first:end], strict=False):
            # Taking from a range checks each index, and counts a negative one from the end.
            flat = flat * size + ours.take(ours.arange(size), indices)
        after = axis + end - first
        merged = view.reshape(*shape[:axis], math.prod(shape[axis:after]), *shape[after:])
        return merged.take(flat, axis)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return int(self.shape[0])

    def __iter__(self) -> Any:
        return (self[position] for position in range(len(self)))

    def __pos__(self) -> Any:
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _numpy_call(name, getattr(ufunc, method), inputs, keywords)

    def __array_function__(
        self, function: Any, types: Iterable[type], arguments: Any, keywords: dict[str, Any]
    ) -> Any:
        return _numpy_call(function.__name__, function._implementation, arguments, keywords)


def unpacked(arguments: tuple[Any, ...]) -> Sequence[Any]:
    """Take `f(2, 3)` and `f((2, 3))` alike."""
    if len(arguments) == 1 and isinstance(arguments[0], Sequence | np.ndarray):
        return list(arguments[0])
    return () if len(arguments) == 1 and arguments[0] is None else arguments


def is_array_index(item: Any) -> bool:
    """Say whether an item of a subscript holds indices, as opposed to being one."""
    if isinstance(item, Arithmetic):
        return not getattr(item, "_is_size", False)
    return isinstance(item, list) or np.ndim(item) > 0


def _fetched(operand: Any) -> Any:
    return np.asarray(operand) if isinstance(operand, Arithmetic) else operand
