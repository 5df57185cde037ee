"""The descriptors of the tensor products: plain values, which need no connection."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from kernelwire._errors import Unimplemented
from kernelwire._operations.base import choose, reading
from kernelwire._operations.polynomial_sources import Path, cuequivariance_operations
from kernelwire.v1 import tensor_product_pb2

_IRREP_BLOCK = re.compile(r"\s*(?:(\d+)\s*x\s*)?(\d+)([eoy])\s*")


def _by_name(enum: Any, prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix).lower(): number for name, number in enum.items() if number}


_MODES = _by_name(tensor_product_pb2.ConnectionMode, "CONNECTION_MODE_")
_E3NN_ONLY_MODES = ("uvu<v", "u<vw")
_LAYOUTS = _by_name(tensor_product_pb2.IrrepLayout, "IRREP_LAYOUT_")
_PARITIES = {1: "e", -1: "o"}
_IRREP_NORMALIZATIONS = _by_name(tensor_product_pb2.IrrepNormalization, "IRREP_NORMALIZATION_")
_PATH_NORMALIZATIONS = _by_name(tensor_product_pb2.PathNormalization, "PATH_NORMALIZATION_")


class _Descriptor:
    """Equal where their messages are."""

    _message: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and bool(self._message == other._message)

    def __hash__(self) -> int:
        return hash((type(self), self._message.ByteSize()))


class SegmentedPolynomial(_Descriptor):
    """What `segmented_polynomial` computes, whatever the batch, the channels and the dtypes.

    Args:
        num_inputs: The inputs are the buffers from 0 up.
        num_outputs: The outputs are the buffers after those.
        operations: Pairs `(buffers, paths)`. Exactly one of the buffers is an output, and an input
            may be listed again. A path is `(segments, coefficient)`: a segment for each buffer.
    """

    def __init__(
        self,
        num_inputs: int,
        num_outputs: int,
        operations: Iterable[tuple[Sequence[int], Iterable[Path]]],
    ) -> None:
        with reading("num_inputs and num_outputs"):
            self._message = tensor_product_pb2.Polynomial(
                input_count=num_inputs, output_count=num_outputs
            )
        for number, operation in enumerate(operations):
            with reading(f"operation {number}"):
                buffers, paths = operation
                message = self._message.operations.add(buffers=buffers)
                for segments, coefficient in paths:
                    if len(segments) != len(buffers):
                        raise ValueError(
                            f"path {len(message.coefficients)} has {len(segments)} segments,"
                            f" but there are {len(buffers)} buffers"
                        )
                    message.segments.extend(segments)
                    message.coefficients.append(coefficient)

    @classmethod
    def from_cuequivariance(cls, polynomial: Any) -> tuple[Self, list[tuple[int, int]]]:
        """Convert a `cuequivariance.SegmentedPolynomial`.

        Returns:
            The descriptor, and the `(segments, extent)` that each buffer's flat rows reshape to.
        """
        polynomial = getattr(polynomial, "polynomial", polynomial)
        operations, shapes = cuequivariance_operations(polynomial)
        return cls(polynomial.num_inputs, polynomial.num_outputs, operations), shapes

    @property
    def num_inputs(self) -> int:
        """The number of inputs, apart from index buffers."""
        return int(self._message.input_count)

    @property
    def num_outputs(self) -> int:
        """The number of outputs."""
        return int(self._message.output_count)

    @property
    def operations(self) -> list[tuple[tuple[int, ...], list[Path]]]:
        """A copy of the operations, in the form that the constructor takes."""
        operations = []
        for operation in self._message.operations:
            arity = len(operation.buffers)
            paths: list[Path] = [
                (tuple(operation.segments[path * arity : (path + 1) * arity]), coefficient)
                for path, coefficient in enumerate(operation.coefficients)
            ]
            operations.append((tuple(operation.buffers), paths))
        return operations

    def __repr__(self) -> str:
        paths = sum(len(operation.coefficients) for operation in self._message.operations)
        return f"<SegmentedPolynomial {self.num_inputs} -> {self.num_outputs}, {paths} paths>"


class TensorProduct(_Descriptor):
    """What `tensor_product` computes. The arguments mean what they do in `e3nn.o3.TensorProduct`.

    Args:
        irreps_in1: Such as `"128x0e + 128x1o"`, `[(128, "0e"), (128, (1, -1))]`, or an
            `e3nn.o3.Irreps`.
        irreps_in2: The same for the second operand.
        irreps_out: The same for the result.
        instructions: Tuples `(i1, i2, i_out, mode, has_weight[, path_weight])`. The modes are
            `uvu`, `uvw`, `uvv`, `uuw`, `uuu` and `uvuv`.
        shared_weights: Whether one set of weights serves every row, as it does by default.
        layout: Whether a block is `[mul, 2l + 1]`, as in e3nn, or `[2l + 1, mul]`.
        irrep_normalization: What each instruction's squared factor is multiplied by;
            `"component"` by default.
        path_normalization: What it is divided by; `"element"` by default.
        in1_var: A variance for each block of `irreps_in1`; 1 by default.
        in2_var: The same for `irreps_in2`.
        out_var: The same for `irreps_out`.
        coefficients: From three degrees to an array `[2 l1 + 1, 2 l2 + 1, 2 l3 + 1]`, in place of
            the Clebsch-Gordan coefficients of e3nn 0.5 and later.
    """

    def __init__(
        self,
        irreps_in1: object,
        irreps_in2: object,
        irreps_out: object,
        instructions: Iterable[Sequence[Any]],
        shared_weights: bool | None = None,
        layout: Literal["mul_ir", "ir_mul"] = "mul_ir",
        *,
        irrep_normalization: Literal["component", "norm", "none"] | None = None,
        path_normalization: Literal["element", "path", "none"] | None = None,
        in1_var: Sequence[float] | None = None,
        in2_var: Sequence[float] | None = None,
        out_var: Sequence[float] | None = None,
        coefficients: Callable[[int, int, int], ArrayLike] | None = None,
    ) -> None:
        if irrep_normalization is None:
            irrep_normalization = "component"
        if path_normalization is None:
            path_normalization = "element"
        self._message = tensor_product_pb2.TensorProduct(
            irreps_in1=_parse_irreps("irreps_in1", irreps_in1, in1_var),
            irreps_in2=_parse_irreps("irreps_in2", irreps_in2, in2_var),
            irreps_out=_parse_irreps("irreps_out", irreps_out, out_var),
            instructions=[_parse_instruction(*numbered) for numbered in enumerate(instructions)],
            shared_weights=shared_weights is None or bool(shared_weights),
            layout=choose("layout", layout, _LAYOUTS),
            irrep_normalization=choose(
                "irrep_normalization", irrep_normalization, _IRREP_NORMALIZATIONS
            ),
            path_normalization=choose(
                "path_normalization", path_normalization, _PATH_NORMALIZATIONS
            ),
        )
        for number, instruction in enumerate(self._message.instructions if coefficients else ()):
            assert coefficients is not None
            with reading(f"instruction {number}"):
                degrees = [block.l for block in self._blocks(instruction)]
                array = np.asarray(coefficients(*degrees), np.float64)
                if array.shape != tuple(2 * degree + 1 for degree in degrees):
                    raise ValueError(f"the coefficients of {degrees} have shape {array.shape}")
                instruction.coefficients.extend(array.ravel().tolist())

    @classmethod
    def from_e3nn(cls, module: Any) -> Self:
        """Return the product of an `e3nn.o3.TensorProduct`, with the installed e3nn's signs.

        Pass its weights, or `module.weight` if it has its own, to the call.
        """
        import e3nn.o3
        import torch

        def coefficients(*degrees: int) -> Any:
            return e3nn.o3.wigner_3j(*degrees, dtype=torch.float64, device="cpu").numpy()

        release = [int(part) for part in e3nn.__version__.split(".")[:2]]
        return cls(
            module.irreps_in1,
            module.irreps_in2,
            module.irreps_out,
            # A module's path_weight is the finished factor.
            [(*each[:5], each.path_weight**2) for each in module.instructions],
            module.shared_weights,
            irrep_normalization="none",
            path_normalization="none",
            coefficients=coefficients if release < [0, 5] else None,
        )

    @classmethod
    def fully_connected(
        cls, irreps_in1: object, irreps_in2: object, irreps_out: object, **options: Any
    ) -> Self:
        """Return e3nn's `FullyConnectedTensorProduct`: a `uvw` instruction for each path."""
        paths = _allowed_paths(irreps_in1, irreps_in2, irreps_out)
        instructions = [(*path, "uvw", True) for path, _ in paths]
        return cls(irreps_in1, irreps_in2, irreps_out, instructions, **options)

    @classmethod
    def channelwise(
        cls, irreps_in1: object, irreps_in2: object, allowed: object, **options: Any
    ) -> Self:
        """Return the product of MACE's and NequIP's convolutions, with weights for each row.

        Each path into one of the `allowed` irreps is a `uvu` instruction with an output block of
        its own. Blocks are sorted as e3nn sorts irreps, and the instructions by their blocks.
        """
        # A dict, since an irrep may be allowed twice.
        paths = {
            (block.l, not block.odd, i, j): (block.multiplicity, _notation(block).partition("x")[2])
            for (i, j, _), block in _allowed_paths(irreps_in1, irreps_in2, allowed)
        }
        order = sorted(paths)
        instructions = [(*key[2:], out, "uvu", True) for out, key in enumerate(order)]
        options = {"shared_weights": False} | options
        return cls(irreps_in1, irreps_in2, [paths[key] for key in order], instructions, **options)

    @property
    def irreps_out(self) -> str:
        """The result's blocks."""
        return "+".join(map(_notation, self._message.irreps_out))

    @property
    def dim_in1(self) -> int:
        """The elements in a row of the first operand."""
        return _dimension(self._message.irreps_in1)

    @property
    def dim_in2(self) -> int:
        """The elements in a row of the second operand."""
        return _dimension(self._message.irreps_in2)

    @property
    def dim_out(self) -> int:
        """The elements in a row of the result."""
        return _dimension(self._message.irreps_out)

    @property
    def weight_numel(self) -> int:
        """The weights for one row."""
        total = 0
        for number, instruction in enumerate(self._message.instructions):
            mode = tensor_product_pb2.ConnectionMode.Name(instruction.mode).rpartition("_")[2]
            with reading(f"instruction {number}"):
                copies = [block.multiplicity for block in self._blocks(instruction)]
            sizes = dict(zip(mode[:2] if mode == "UVUV" else mode, copies, strict=False))
            total += instruction.has_weight * math.prod(sizes.values())
        return total

    def _blocks(self, instruction: Any) -> list[tensor_product_pb2.IrrepBlock]:
        return [
            _block(
                f"irreps_{name}",
                getattr(self._message, f"irreps_{name}"),
                getattr(instruction, name),
            )
            for name in ("in1", "in2", "out")
        ]

    def __repr__(self) -> str:
        message = self._message
        in1, in2, out = (
            "+".join(map(_notation, irreps))
            for irreps in (message.irreps_in1, message.irreps_in2, message.irreps_out)
        )
        return f"<TensorProduct {in1} x {in2} -> {out}, {len(message.instructions)} instructions>"


def _notation(block: tensor_product_pb2.IrrepBlock) -> str:
    return f"{block.multiplicity}x{block.l}{'eo'[block.odd]}"


def _allowed_paths(*irreps: object) -> list[tuple[tuple[int, int, int], Any]]:
    """Return each path's three positions, and its output's irrep with the first input's copies."""
    names = "irreps_in1", "irreps_in2", "irreps_out"
    parsed = (enumerate(_parse_irreps(*pair, None)) for pair in zip(names, irreps, strict=True))
    return [
        (
            (i, j, k),
            tensor_product_pb2.IrrepBlock(multiplicity=x.multiplicity, l=out.l, odd=out.odd),
        )
        for (i, x), (j, y), (k, out) in itertools.product(*parsed)
        if abs(x.l - y.l) <= out.l <= x.l + y.l and out.odd == (x.odd != y.odd)
    ]


def _dimension(irreps: Iterable[tensor_product_pb2.IrrepBlock]) -> int:
    return sum(block.multiplicity * (2 * block.l + 1) for block in irreps)


def _block(
    keyword: str, irreps: Sequence[tensor_product_pb2.IrrepBlock], number: int
) -> tensor_product_pb2.IrrepBlock:
    if not 0 <= number < len(irreps):
        raise ValueError(f"it names block {number}, but {keyword} has {len(irreps)} blocks")
    return irreps[number]


def _is_plain_sequence(value: object) -> bool:
    """Leave out e3nn's own types, which are tuples too, but print in the usual notation."""
    return type(value) in (list, tuple)


def _term(block: Any) -> str:
    """Write an item of a list of irreps, such as `(2, (1, -1))`, in the usual notation."""
    if not _is_plain_sequence(block):
        return str(block)
    if len(block) != 2:
        raise ValueError(f"{block!r} is not a pair (multiplicity, irrep)")
    multiplicity, irrep = block
    if _is_plain_sequence(irrep):
        if len(irrep) != 2 or irrep[1] not in _PARITIES:
            raise ValueError(f"{irrep!r} is not a pair (l, parity) with a parity of 1 or -1")
        irrep = f"{irrep[0]}{_PARITIES[irrep[1]]}"
    return f"{multiplicity}x{irrep}"


def degrees_of(irreps: str) -> list[int]:
    """Return the degree of each copy of each irrep."""
    blocks = _parse_irreps("ls", irreps, None)
    return [block.l for block in blocks for _ in range(block.multiplicity)]


def _parse_irreps(
    keyword: str, irreps: Any, variances: Sequence[float] | None
) -> list[tensor_product_pb2.IrrepBlock]:
    blocks = []
    with reading(keyword):
        text = "+".join(map(_term, irreps)) if _is_plain_sequence(irreps) else str(irreps).strip()
        for term in text.split("+") if text else ():
            match = _IRREP_BLOCK.fullmatch(term)
            if match is None:
                raise ValueError(f"{term!r} is not an irrep such as '1o' or '128x2e'")
            multiplicity, degree, parity = int(match[1] or 1), int(match[2]), match[3]
            odd = degree % 2 == 1 if parity == "y" else parity == "o"
            blocks.append(
                tensor_product_pb2.IrrepBlock(multiplicity=multiplicity, l=degree, odd=odd)
            )
        if variances is not None:
            if len(variances) != len(blocks):
                raise ValueError(f"there are {len(variances)} variances for {len(blocks)} blocks")
            for block, variance in zip(blocks, variances, strict=True):
                block.variance = float(variance)
    return blocks


def _parse_instruction(
    number: int, instruction: Sequence[Any]
) -> tensor_product_pb2.ProductInstruction:
    with reading(f"instruction {number}"):
        if len(instruction) == 7:
            raise ValueError(
                "it has the 7 fields of an e3nn module's, whose path_weight is already normalized."
                " Use kw.TensorProduct.from_e3nn(module)"
            )
        if len(instruction) not in (5, 6):
            raise ValueError("it must be (i1, i2, i_out, mode, has_weight[, path_weight])")
        in1, in2, out, mode, has_weight, *path_weight = instruction
        if mode in _E3NN_ONLY_MODES:
            raise Unimplemented(
                f"instruction {number}: mode is {mode!r}, but only {', '.join(_MODES)} are"
                " implemented"
            )
        return tensor_product_pb2.ProductInstruction(
            in1=in1,
            in2=in2,
            out=out,
            mode=choose("mode", mode, _MODES),
            has_weight=bool(has_weight),
            path_weight=path_weight[0] if path_weight else None,
        )
