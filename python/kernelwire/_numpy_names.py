"""NumPy's functions in terms of our operations, whose owner is each entry's first parameter."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelwire.v1 import glue_pb2

FUNCTIONS: dict[str, Any] = {
    name.removeprefix("FUNCTION_").lower(): number
    for name, number in glue_pb2.Function.items()
    if number != glue_pb2.FUNCTION_UNSPECIFIED
}
"""The elementwise functions, by the names of the operations that compute them."""


def _same(name: str) -> Callable[..., Any]:
    return lambda ours, *operands: getattr(ours, name)(*operands)


def _logical(name: str) -> Callable[..., Any]:
    return lambda ours, *operands: getattr(ours, name)(*(ours.astype(x, bool) for x in operands))


def _reduction(name: str) -> Callable[..., Any]:
    return lambda ours, a, axis=None, *, keepdims=False: getattr(ours, name)(
        a, axis, keepdims=keepdims
    )


def _pad(
    ours: Any, array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0
) -> Any:
    return ours.pad(array, pad_width, constant_values) if mode == "constant" else NotImplemented


def _expand_dims(ours: Any, a: Any, axis: Any) -> Any:
    sizes = np.expand_dims(np.empty((0,) * a.ndim), axis).shape
    return ours._index(a, [None if size == 1 else slice(None) for size in sizes])


def _dot(ours: Any, a: Any, b: Any) -> Any:
    return (
        ours.matmul(a, b)
        if {getattr(a, "ndim", 0), getattr(b, "ndim", 0)} <= {1, 2}
        else NotImplemented
    )


def _norm(ours: Any, x: Any, *, axis: Any = None, keepdims: bool = False) -> Any:
    return (abs(x * 1.0) ** 2).sum(axis, keepdims=keepdims).sqrt()


def _einsum(ours: Any, subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    return ours.einsum(subscripts, *operands) if isinstance(subscripts, str) else NotImplemented


def _transforms(name: str) -> dict[str, Callable[..., Any]]:
    def over(default: Any) -> Callable[..., Any]:
        return lambda ours, a, *, axes=default, norm=None: getattr(ours, name)(a, axes, norm)

    return {
        name: lambda ours, a, *, axis=-1, norm=None: getattr(ours, name)(a, axis, norm),
        f"{name}2": over((-2, -1)),
        f"{name}n": over(None),
    }


BY_NUMPY_NAME: dict[str, Callable[..., Any]] = {
    **{name: _same(name) for name in (*FUNCTIONS, "matmul", "vdot")},
    **{name: _reduction(name) for name in ("sum", "mean", "max", "min")},
    **_transforms("fft"),
    **_transforms("ifft"),
    **_transforms("rfft"),
    **_transforms("irfft"),
    "absolute": _same("abs"),
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "argsort": lambda ours, a, axis=-1, kind=None, *, stable=None: ours.argsort(a, axis),
    "broadcast_to": lambda ours, array, shape: ours.broadcast_to(array, shape),
    "clip": lambda ours, a, a_min=None, a_max=None: ours.clip(a, a_min, a_max),
    "concatenate": lambda ours, arrays, axis=0: ours.concatenate(arrays, axis),
    "conjugate": _same("conj"),
    "cumsum": lambda ours, a, axis=None: ours.cumsum(a, axis),
    "dot": _dot,
    "einsum": _einsum,
    "expand_dims": _expand_dims,
    "expit": _same("sigmoid"),
    "fabs": _same("abs"),
    "logical_and": _logical("bitwise_and"),
    "logical_not": _logical("invert"),
    "logical_or": _logical("bitwise_or"),
    "logical_xor": _logical("bitwise_xor"),
    "ndim": lambda ours, a: a.ndim,
    "norm": _norm,
    "ones_like": lambda ours, a, dtype=None: ours.ones_like(a, dtype),
    "pad": _pad,
    "ravel": lambda ours, a: a.ravel(),
    "reshape": lambda ours, a, shape: a.reshape(shape),
    "shape": lambda ours, a: a.shape,
    "squeeze": lambda ours, a, axis=None: a.squeeze(axis),
    "stack": lambda ours, arrays, axis=0: ours.stack(arrays, axis),
    "swapaxes": lambda ours, a, axis1, axis2: a.swapaxes(axis1, axis2),
    "take": lambda ours, a, indices, axis=None: ours.take(a, indices, axis),
    "transpose": lambda ours, a, axes=None: a.transpose(axes),
    "where": lambda ours, condition, x, y: ours.where(condition, x, y),
    "zeros_like": lambda ours, a, dtype=None: ours.zeros_like(a, dtype),
}
"""A call that does not fit an entry's parameters, or gets NotImplemented, is NumPy's to make."""
