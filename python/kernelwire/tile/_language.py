"""The functions of an application. Names, broadcasting and dtypes are NumPy's."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy import float16, float32, float64, int32, int64

from kernelwire._dtypes import bfloat16
from kernelwire.tile._symbols import apply, formula_of, recorder
from kernelwire.tile._tiles import Tile

# fmt: off
__all__ = [
    "abs", "arccos", "arcsin", "arctan", "arctan2", "bfloat16", "cast", "ceil", "clip", "cos",
    "cosh", "dot", "erf", "exp", "exp2", "expm1", "float16", "float32", "float64", "floor", "full",
    "gelu", "hypot", "int32", "int64", "isfinite", "isnan", "log", "log1p", "log2", "max",
    "maximum", "mean", "min", "minimum", "relu", "rint", "rsqrt", "sigmoid", "sign", "silu", "sin",
    "sinh", "softplus", "sqrt", "sum", "tan", "tanh", "trans", "where", "zeros",
]
# fmt: on


def _functions(names: str) -> list[Callable[..., Any]]:
    def function(name: str) -> Callable[..., Any]:
        def compute(*operands: Any) -> Any:
            return apply(name, *operands)

        compute.__name__, compute.__doc__ = name, f"Compute `{name}` of each element."
        return compute

    return [function(name) for name in names.split()]


def _reductions(names: str) -> list[Callable[..., Any]]:
    def reduction(name: str) -> Callable[..., Any]:
        def compute(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
            return getattr(recorder().tile(x), name)(axis, keepdims)

        compute.__name__, compute.__doc__ = name, getattr(Tile, name).__doc__
        return compute

    return [reduction(name) for name in names.split()]


abs, sign, maximum, minimum, where = _functions("abs sign maximum minimum where")
isnan, isfinite, floor, ceil, rint = _functions("isnan isfinite floor ceil rint")
sqrt, rsqrt, exp, expm1, log, log1p = _functions("sqrt rsqrt exp expm1 log log1p")
exp2, log2 = _functions("exp2 log2")
sin, cos, tan, arcsin, arccos, arctan = _functions("sin cos tan arcsin arccos arctan")
arctan2, hypot, sinh, cosh, tanh, erf = _functions("arctan2 hypot sinh cosh tanh erf")
relu, sigmoid, silu, gelu, softplus = _functions("relu sigmoid silu gelu softplus")
sum, mean, max, min = _reductions("sum mean max min")


def clip(x: Any, low: Any, high: Any) -> Any:
    """Compute `minimum(maximum(x, low), high)`."""
    return minimum(maximum(x, low), high)


def cast(x: Any, dtype: Any) -> Tile:
    """Convert to a NumPy dtype, or to a tile's `dtype`."""
    return recorder().tile(x).to(dtype)


def full(shape: Sequence[Any], value: Any, dtype: Any = float32) -> Tile:
    """Return `value`, which may be a tile, converted and broadcast."""
    sizes = [recorder().size(formula_of(size)) for size in shape]
    return Tile(recorder().emit([cast(value, dtype)], broadcast={"sizes": sizes}), shape)


def zeros(shape: Sequence[Any], dtype: Any = float32) -> Tile:
    """Return a tile of zeros."""
    return full(shape, 0, dtype)


def dot(a: Any, b: Any) -> Tile:
    """Multiply float matrices, in float32 or float64. 16-bit operands use the tensor cores."""
    return recorder().tile(a) @ recorder().tile(b)


def trans(x: Any) -> Tile:
    """Reverse the axes."""
    return recorder().tile(x).T
