"""What an arrangement does to a tensor of a given shape, as numbers and as a picture."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelwire._errors import InvalidArgument
from kernelwire.tile._symbols import FOLDS, Formula
from kernelwire.tile._tensors import Tensor, cut_axis

_PANELS_IN_A_ROW = 4
_MOST_PANELS = 16


def indices(
    tensor: Tensor,
    shape: Sequence[int],
    /,
    others: Mapping[Tensor, Sequence[int]] | None = None,
    **symbols: int,
) -> NDArray[np.int64]:
    """Return the row-major position that each place of an arranged tensor reads, or -1 outside.

    Args:
        tensor: The arranged tensor.
        shape: That of the tensor before its arrangement.
        others: The shapes of other tensors that the arrangement depends on.
        **symbols: The symbols' values.

    Returns:
        An array with the axes of all levels, from the outermost.
    """
    shapes = {each.source: sizes for each, sizes in {**(others or {}), tensor: shape}.items()}

    def value(formula: Formula) -> int:
        if isinstance(formula, int):
            return formula
        kind, first, second = formula[:3]
        if kind in FOLDS:
            return FOLDS[kind](value(first), value(second))
        if kind == "symbol" and first not in symbols:
            raise InvalidArgument(f"the arrangement depends on {first}; give it as `{first}=...`")
        if kind == "axis" and first not in shapes:
            raise InvalidArgument(
                f"the arrangement depends on the shape of {first.name}; give it as "
                f"`others={{tensor: shape}}`, where `tensor` is {first.name} in `kernel.arranged`"
            )
        return symbols[first] if kind == "symbol" else shapes[first][second]

    if len(shape) != tensor.source.ndim:
        raise InvalidArgument(f"shape is {shape}, but the tensor has rank {tensor.source.ndim}")
    array = np.arange(math.prod(shape), dtype=np.int64).reshape(shape)
    ranks = [len(shape)]
    for name, level, _, operands in tensor._changes:
        first, rank = sum(ranks[:level]), ranks[level]
        before, own, after = np.split(np.array(array.shape, int), [first, first + rank])
        if name == "tile":
            for axis, cut in enumerate(operands[0]):
                known = tuple(None if each is None else value(each) for each in cut)
                array = _cut(array, first + axis, first + rank + axis, known, operands[1])
            ranks.insert(level, rank)
        elif name == "expand":
            own[operands[0]] = value(operands[1])
            array = np.broadcast_to(array, (*before, *own, *after))
        elif name == "view":
            kept = [first + axis for axis in operands if axis >= 0]
            array = np.moveaxis(array, kept, range(first, first + len(kept)))
            array = array.reshape((*before, *(own[a] if a >= 0 else 1 for a in operands), *after))
            ranks[level] = len(operands)
        elif name == "flatten":
            start, end = operands
            array = array.reshape(
                (*before, *own[:start], own[start:end].prod(), *own[end:], *after)
            )
            ranks[level] -= end - start - 1
        else:
            ranks[level:] = [sum(ranks[level:])]
    return array


def _cut(array: NDArray[Any], axis: int, inner_axis: int, cut: tuple[Any, ...], floor: bool) -> Any:
    size = array.shape[axis]
    count, inner = cut_axis(size, cut, floor)
    places = np.arange(count)[:, None] * (cut[1] or inner) + np.arange(inner) * cut[2]
    widths = [(0, int(each == axis)) for each in range(array.ndim)]
    padded = np.pad(array, widths, constant_values=-1)
    return np.moveaxis(padded.take(np.minimum(places, size), axis), axis + 1, inner_axis)


def draw(
    tensor: Tensor,
    shape: Sequence[int],
    /,
    others: Mapping[Tensor, Sequence[int]] | None = None,
    **symbols: int,
) -> Any:
    """Return a matplotlib figure of what each of the first 16 programs has of a tensor.

    A panel shows the tensor as a matrix of its last axis by all others, with a colour for each of
    the program's tiles. The arguments are those of `indices`.
    """
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("drawing needs matplotlib: pip install 'kernelwire[plot]'") from error
    places = indices(tensor, shape, others, **symbols)
    outer = places.shape[: len(tensor._levels[0])]
    tile_rank = len(tensor._levels[-1]) if len(tensor._levels) > 1 else 0
    tiles = math.prod(places.shape[len(outer) : places.ndim - tile_rank])
    programs = [program for program, _ in zip(np.ndindex(outer), range(_MOST_PANELS), strict=False)]
    columns = max(min(len(programs), _PANELS_IN_A_ROW), 1)
    rows = max(math.ceil(len(programs) / columns), 1)
    figure = Figure(figsize=(3 * columns, 3 * rows), layout="constrained")
    for number, program in enumerate(programs, start=1):
        # The last entry takes what is outside.
        colours = np.full(math.prod(shape) + 1, np.nan)
        for position, part in enumerate(np.split(places[program].ravel(), tiles) if tiles else ()):
            colours[part] = position % 10
        panel = figure.add_subplot(rows, columns, number, title=f"program {list(program)}")
        matrix = colours[:-1].reshape(math.prod(shape[:-1]), math.prod(shape[-1:]))
        panel.pcolormesh(matrix, cmap="tab10", vmin=0, vmax=10, edgecolors="lightgrey")
        panel.set(aspect="equal", xticks=[], yticks=[], ylim=(len(matrix), 0))
    return figure
