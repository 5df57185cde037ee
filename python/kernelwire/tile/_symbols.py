"""Sizes that are not known when a kernel is written, and the operators of an application."""

import itertools
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from kernelwire._errors import InvalidArgument
from kernelwire._lines import Line
from kernelwire._operations.base import CallOptions

if TYPE_CHECKING:
    from kernelwire.tile._tiles import Recorder

Formula: TypeAlias = int | tuple[Any, ...]
"""A number, `("symbol", name, kind, lower, upper)`, `("axis", source, axis)`, or a key of
`FOLDS` and two formulas."""

FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": lambda x, y: x // y if y else 0,
    "maximum": max,
    "minimum": min,
}

RECORDER: "ContextVar[Recorder]" = ContextVar("recorder")
"""Takes the instructions of the application that is being traced."""

_UNNAMED = itertools.count()
# What a call or a drawing takes by keyword, beside the symbols.
_KEYWORDS = CallOptions.__optional_keys__ | {"tune", "warps", "stages", "compile_seconds", "others"}


def recorder() -> "Recorder":
    """Return the recorder, which there is only inside an application."""
    try:
        return RECORDER.get()
    except LookupError:
        raise InvalidArgument(
            "this works only inside an application; sizes elsewhere have +, -, *, // and %"
        ) from None


def apply(function: str, *operands: Any) -> Any:
    """Compute an elementwise function. That of sizes is a size, where it can be."""
    if len(operands) == 2 and all(isinstance(each, Symbol | int | np.integer) for each in operands):
        x, y = operands
        if function == "remainder":
            return x - x // y * y
        if function in FOLDS:
            return as_size(fold(function, formula_of(x), formula_of(y)))
    return recorder().apply(function, operands)


def fold(function: str, x: Formula, y: Formula) -> Formula:
    """Return the formula of a function of two."""
    if isinstance(x, int) and isinstance(y, int):
        return FOLDS[function](x, y)
    neutral = {"add": 0, "subtract": 0, "multiply": 1, "floor_divide": 1}.get(function)
    return x if y == neutral else (function, x, y)


def _both(function: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (lambda x, y: apply(function, x, y)), (lambda y, x: apply(function, x, y))


class Operand:
    """What takes part in an application's arithmetic."""

    __array_ufunc__ = None

    __add__, __radd__ = _both("add")
    __sub__, __rsub__ = _both("subtract")
    __mul__, __rmul__ = _both("multiply")
    __truediv__, __rtruediv__ = _both("divide")
    __floordiv__, __rfloordiv__ = _both("floor_divide")
    __mod__, __rmod__ = _both("remainder")
    __pow__, __rpow__ = _both("power")
    __and__, __rand__ = _both("bitwise_and")
    __or__, __ror__ = _both("bitwise_or")
    __xor__, __rxor__ = _both("bitwise_xor")
    __lt__, __gt__ = _both("less")
    __le__, __ge__ = _both("less_equal")
    __eq__, __ne__ = _both("equal")[0], _both("not_equal")[0]

    def __hash__(self) -> int:
        # A set or a dict would silently find that a size or a counter equals none of its keys.
        return id(self) if RECORDER.get(None) is None else self._refuse()

    def __neg__(self) -> Any:
        return 0 - self if isinstance(self, Symbol) else apply("negative", self)

    def __abs__(self) -> Any:
        return apply("abs", self)

    def __invert__(self) -> Any:
        return apply("invert", self)

    def _refuse(self) -> NoReturn:
        raise InvalidArgument(
            "this value is not known until the kernel runs, so Python cannot decide by it; use "
            "tile.where, & and |, or a loop over range(size)"
        )

    __bool__ = __index__ = __float__ = __iter__ = _refuse


class Symbol(Operand):
    """An integer that a call gives by name. Arithmetic on symbols and on shapes gives more.

    Args:
        name: The keyword that gives its value. It cannot be one of a call's own, like `timeout`.
        constexpr: Compile a kernel for each value. Otherwise the value is an argument.
        meta: It is a block size: a constant that the server chooses, unless the call gives it.
        lower_bound: The least block size that the server may choose.
        upper_bound: The most.
    """

    def __init__(
        self,
        name: str,
        constexpr: bool = False,
        meta: bool = False,
        lower_bound: int = 0,
        upper_bound: int = 0,
    ) -> None:
        if name in _KEYWORDS:
            raise InvalidArgument(
                f"a symbol cannot be named {name!r}, since these keywords have their own meaning: "
                f"{', '.join(sorted(_KEYWORDS))}\n{Line.of_caller()}"
            )
        kind = "KIND_BLOCK_SIZE" if meta else "KIND_CONSTANT" if constexpr else "KIND_UNSPECIFIED"
        self._formula: Formula = ("symbol", name, kind, lower_bound, upper_bound)

    def __repr__(self) -> str:
        return _text(self._formula)


def block_size(name: str | None = None, lower_bound: int = 0, upper_bound: int = 0) -> Symbol:
    """Return a symbol whose value the server chooses, as a power of two within the bounds."""
    name = name or f"block_size_{next(_UNNAMED)}"
    return Symbol(name, meta=True, lower_bound=lower_bound, upper_bound=upper_bound)


def formula_of(size: Any) -> Formula:
    """Return the formula of a symbol or an integer."""
    if isinstance(size, Symbol):
        return size._formula
    if isinstance(size, int | np.integer):
        return int(size)
    raise InvalidArgument(f"a size must be an integer or a symbol, not {size!r}")


def as_size(formula: Formula) -> Any:
    """Return an int where the formula is one, and otherwise a symbol."""
    if isinstance(formula, int):
        return formula
    symbol = Symbol("")
    symbol._formula = formula
    return symbol


def _text(formula: Formula) -> str:
    if isinstance(formula, int):
        return str(formula)
    if formula[0] == "symbol":
        return str(formula[1])
    if formula[0] == "axis":
        return f"{formula[1].name}.shape[{formula[2]}]"
    return f"{formula[0]}({_text(formula[1])}, {_text(formula[2])})"
