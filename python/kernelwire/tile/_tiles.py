"""The values of an application, and what records their instructions."""

import copy
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from kernelwire._dtypes import wire_dtype
from kernelwire._errors import InvalidArgument
from kernelwire._numpy_names import FUNCTIONS
from kernelwire._operations.base import set_scalar
from kernelwire.tile._symbols import Formula, Operand, Symbol, as_size, formula_of, recorder
from kernelwire.tile._tensors import Source, Tensor, axes_among, axis_among
from kernelwire.v1 import glue_pb2, tile_pb2


@dataclass(eq=False)
class Node:
    """An instruction whose arguments have no numbers yet."""

    message: tile_pb2.TileInstruction
    arguments: Sequence["Node"]


class Recorder:
    """Builds a kernel's message while its application runs."""

    def __init__(
        self, sources: Sequence[Source], changing: frozenset[int], rehearsals: int
    ) -> None:
        self.message = tile_pb2.TileKernel()
        self.sources = sources
        # The tensors that are taken to be stored to, and so are loaded anew for each use.
        self.changing = changing
        self.stored: set[int] = set()
        # How many times a counted loop's body runs before the time that is recorded.
        self.rehearsals = rehearsals
        # The kernel's instructions, and then each open loop's.
        self.blocks: list[list[Node]] = [[]]
        self.origin = ""
        self._sizes: dict[Formula, int] = {}
        self._symbols: dict[str, Formula] = {}

    def size(self, formula: Formula) -> int:
        """Return a size's position in the message."""
        if formula not in self._sizes:
            fields = self._size_fields(formula)
            self._sizes[formula] = len(self.message.sizes)
            self.message.sizes.add(**fields)
        return self._sizes[formula]

    def emit(self, arguments: Sequence[Any] = (), **operation: Any) -> Node:
        """Add an instruction on tiles, symbols and numbers."""
        node = Node(
            tile_pb2.TileInstruction(origin=self.origin, **operation),
            [self.tile(each)._node() for each in arguments],
        )
        self.blocks[-1].append(node)
        return node

    def tile(self, value: Any) -> "Tile":
        """Return any operand as a tile."""
        if isinstance(value, Tile):
            return value
        if isinstance(value, Symbol):
            return Tile(self.emit(size=self.size(formula_of(value))), ())
        if not isinstance(value, int | float | np.generic):
            raise InvalidArgument(f"a {type(value).__name__} is no tile, symbol or real number")
        scalar = glue_pb2.Scalar()
        set_scalar(scalar, value)
        constant = Tile(self.emit(constant=scalar), ())
        return constant.to(value.dtype) if isinstance(value, np.generic) else constant

    def apply(self, function: str, operands: Sequence[Any]) -> "Tile":
        """Add an elementwise function."""
        tiles = [self.tile(each) for each in operands]
        shape: list[Any] = [1] * max((each.ndim for each in tiles), default=0)
        for each in tiles:
            for axis, size in enumerate(each.shape, len(shape) - each.ndim):
                shape[axis] = size if formula_of(shape[axis]) == 1 else shape[axis]
        return Tile(self.emit(tiles, function=FUNCTIONS[function]), shape)

    def index(self, value: Any, size: Any) -> "Tile":
        """Return an index along an axis of a level. A negative one counts from the end."""
        if isinstance(value, int) and value >= 0:
            return self.tile(value)
        node = self.emit([value], index=self.size(formula_of(size)))
        # Once, and outside the loops that it does not depend on, so that loads can run ahead.
        self.blocks[-1].pop()
        block = next((each for each in self.blocks if node.arguments[0] in each), self.blocks[-1])
        for each in block:
            if each.arguments == node.arguments and each.message == node.message:
                return Tile(each, ())
        block.append(node)
        return Tile(node, ())

    def finish(self) -> None:
        """Put the instructions into the message."""
        # A tile is loaded wherever it is named, even if only for its shape.
        used = {each for node in self.blocks[0] for each in node.arguments}
        nodes = [
            node for node in self.blocks[0] if node in used or not node.message.HasField("load")
        ]
        numbers = {node: number for number, node in enumerate(nodes)}
        for node in nodes:
            if not all(each in numbers for each in node.arguments):
                raise InvalidArgument(
                    f'at "{node.message.origin}": a Python object has kept a tile from an earlier '
                    "pass of a loop, or from an earlier tracing; carry it in a variable"
                )
            node.message.arguments.extend(numbers[each] for each in node.arguments)
            self.message.instructions.append(node.message)

    def _size_fields(self, formula: Formula) -> dict[str, Any]:
        if isinstance(formula, int):
            return {"constant": formula}
        kind, first, second, *bounds = formula
        if kind == "axis":
            if first not in self.sources:
                raise InvalidArgument("a size is that of a tensor which the kernel does not have")
            return {"axis": {"tensor": self.sources.index(first), "axis": second}}
        if kind != "symbol":
            operands = {"left": self.size(first), "right": self.size(second)}
            return {"formula": {"function": FUNCTIONS[kind], **operands}}
        if self._symbols.setdefault(first, formula) != formula:
            raise InvalidArgument(f"two different symbols are both named {first!r}")
        self.message.symbols.add(
            name=first, kind=second, lower_bound=bounds[0], upper_bound=bounds[1]
        )
        return {"symbol": len(self.message.symbols) - 1}


@dataclass(frozen=True, eq=False)
class DTypeOf:
    """A tile's dtype, which only the server knows."""

    tile: "Tile"

    def _refuse(self, *_: Any) -> NoReturn:
        raise InvalidArgument(
            "a tile's dtype is not known until the kernel is called, so Python cannot decide by "
            "it; pass it to `to`, `zeros` or `full`, or make a kernel for each dtype"
        )

    __eq__ = __ne__ = __hash__ = _refuse


class Tile(Operand):
    """A value in an application: a small array, with NumPy's broadcasting and dtypes."""

    def __init__(self, node: Node, shape: Sequence[Any]) -> None:
        self._known: Node | None = node
        self.shape = tuple(shape)

    @property
    def ndim(self) -> int:
        """The rank."""
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """What stands for its dtype in `to`, `zeros` and `full`."""
        return DTypeOf(self)

    @property
    def T(self) -> "Tile":  # noqa: N802
        """The tile with its axes reversed."""
        return self.permute(range(self.ndim)[::-1])

    def to(self, dtype: Any) -> "Tile":
        """Convert to a NumPy dtype, or to another tile's."""
        if isinstance(dtype, DTypeOf):
            return Tile(recorder().emit([self, dtype.tile], cast={}), self.shape)
        return Tile(recorder().emit([self], cast={"dtype": wire_dtype(dtype)}), self.shape)

    astype = to

    def permute(self, axes: Sequence[int]) -> "Tile":
        """Put the axes in this order. Any that are left out must have size 1."""
        return self._view(axes_among(axes, self.ndim))

    def sum(self, axis: Any = None, keepdims: bool = False) -> "Tile":
        """Add up along an axis, several or all. 16-bit floats give float32."""
        return self._reduce("KIND_SUM", axis, keepdims)

    def max(self, axis: Any = None, keepdims: bool = False) -> "Tile":
        """Return the largest along an axis, several or all."""
        return self._reduce("KIND_MAX", axis, keepdims)

    def min(self, axis: Any = None, keepdims: bool = False) -> "Tile":
        """Return the smallest along an axis, several or all."""
        return self._reduce("KIND_MIN", axis, keepdims)

    def mean(self, axis: Any = None, keepdims: bool = False) -> Any:
        """Return the sum over the count, in which elements outside the tensor take part."""
        count = 1
        for each in self._axes(axis):
            count *= self.shape[each]
        return self.sum(axis, keepdims) / count

    def __matmul__(self, other: "Tile") -> "Tile":
        if not isinstance(other, Tile) or (self.ndim, other.ndim) != (2, 2):
            raise InvalidArgument(f"dot takes two matrices, but has {self!r} and {other!r}")
        return Tile(recorder().emit([self, other], dot=True), (self.shape[0], other.shape[1]))

    def __getitem__(self, key: Any) -> "Tile":
        items = key if isinstance(key, tuple) else (key,)
        whole = [each for each in items if isinstance(each, slice) and each == slice(None)]
        if len(whole) > self.ndim or len(whole) != sum(
            each is not None and each is not ... for each in items
        ):
            raise InvalidArgument(f"{self!r} takes only `:`, `None` and `...` as indices")
        axes: list[int] = []
        left = iter(range(self.ndim))
        for each in items:
            count = self.ndim - len(whole) if each is ... else 1
            axes += [-1] if each is None else [next(left) for _ in range(count)]
        return self._view([*axes, *left])

    def __repr__(self) -> str:
        return f"a tile of shape {list(self.shape)}"

    def _node(self) -> Node:
        assert self._known is not None
        return self._known

    def _axes(self, axis: Any) -> list[int]:
        return list(range(self.ndim)) if axis is None else axes_among(axis, self.ndim)

    def _view(self, axes: list[int]) -> "Tile":
        shape = [1 if axis < 0 else self.shape[axis] for axis in axes]
        return Tile(recorder().emit([self], view={"axes": axes}), shape)

    def _reduce(self, kind: str, axis: Any, keepdims: bool) -> "Tile":
        result, axes = self, self._axes(axis)
        for each in sorted(axes, reverse=True):
            shape = (*result.shape[:each], 1, *result.shape[each + 1 :])
            result = Tile(recorder().emit([result], reduce={"kind": kind, "axis": each}), shape)
        return result if keepdims else result._view([i for i in range(self.ndim) if i not in axes])


class Part(Tile):
    """A program's part of a tensor. With its levels indexed, it is a tile that can be stored."""

    def __init__(self, tensor: Tensor, depth: int = 1, indices: Sequence[Tile] = ()) -> None:
        while depth + 1 < len(tensor._levels) and not tensor._levels[depth]:
            depth += 1
        self.source = tensor.source
        self._tensor, self._depth, self._indices = tensor, depth, indices
        self._level = tensor._levels[depth] if depth < len(tensor._levels) else ()
        self._number = recorder().sources.index(tensor.source)
        self._block = recorder().blocks[-1]
        self._known = None
        # If it is `pinned`, the block in which it was read.
        self._pinned_in: list[Node] | None = None
        self.shape = tuple(as_size(size) for size, _ in self._level)

    @property
    def dtype(self) -> Any:
        """The level beneath this one, or what stands for the elements' dtype."""
        return DTypeOf(self) if self._is_tile else self[(0,) * self.ndim]

    def offsets(self, dim: int = -1) -> Tile:
        """Return the indices along an axis of the source, for the tile's axes that run along it."""
        self._expect_tile()
        axis = axis_among(dim, self.source.ndim)
        node = recorder().emit(self._indices, offsets={"tensor": self._number, "axis": axis})
        return Tile(node, [as_size(size) for size, along in self._level if axis in along])

    def __getitem__(self, key: Any) -> Tile:
        return super().__getitem__(key) if self._is_tile else pinned(self._indexed(key))

    def _indexed(self, key: Any) -> "Part":
        items = key if isinstance(key, tuple) else (key,)
        if len(items) != self.ndim:
            raise InvalidArgument(f"{self!r} takes {self.ndim} indices, but has {len(items)}")
        indices = map(recorder().index, items, self.shape)
        return Part(self._tensor, self._depth + 1, [*self._indices, *indices])

    def __repr__(self) -> str:
        kind = "tile" if self._is_tile else "level"
        return f"the {kind} of {self.source.name} of shape {list(self.shape)}"

    @property
    def _is_tile(self) -> bool:
        return self._depth + 1 >= len(self._tensor._levels)

    def _expect_tile(self) -> None:
        if not self._is_tile:
            raise InvalidArgument(f"{self!r} has tiles and not numbers, so index it first")

    def _node(self) -> Node:
        if self._known is not None:
            return self._known
        self._expect_tile()
        trace = recorder()
        node = trace.emit(self._indices, load=self._number)
        if self._number not in trace.changing and any(each is self._block for each in trace.blocks):
            # Once, and before the loops that have been entered since this part was chosen.
            self._block.append(trace.blocks[-1].pop())
            self._known = node
        return node

    def _store(self, value: Any) -> None:
        self._expect_tile()
        trace = recorder()
        if self._pinned_in is not None and self._pinned_in is not trace.blocks[-1]:
            raise InvalidArgument(
                f"this is what {self!r} held before the loop, so the loop cannot store to it; use "
                "the parameter itself, and not a variable or a container"
            )
        trace.emit([*self._indices, value], store=self._number)
        trace.stored.add(self._number)
        self._known = None
        if self._pinned_in is not None:
            self._known = self._node()


def pinned(value: Any) -> Any:
    """Return a value as it is now: later stores do not change it."""
    if type(value) is tuple:  # A function's `*arguments` are the parts themselves.
        items = tuple(map(pinned, value))
        return value if all(map(operator.is_, items, value)) else items
    if (
        not isinstance(value, Part)
        or not value._is_tile
        or value._number not in recorder().changing
    ):
        return value
    result = copy.copy(value)
    result._known = value._node()
    if result._pinned_in is None:
        result._pinned_in = recorder().blocks[-1]
    return result
