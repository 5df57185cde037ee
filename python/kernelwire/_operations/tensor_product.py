"""Tensor products."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import DTypeLike

from kernelwire._arithmetic import Arithmetic
from kernelwire._dtypes import as_array, wire_dtype
from kernelwire._errors import InvalidArgument
from kernelwire._operations.base import Argument, Caller, CallOptions, R, choose, reading
from kernelwire._operations.symmetric_contraction import SymmetricContraction
from kernelwire._operations.tensor_product_descriptors import (
    SegmentedPolynomial,
    TensorProduct,
    degrees_of,
)
from kernelwire.v1 import job_pb2, tensor_product_pb2

__all__ = [
    "SegmentedPolynomial",
    "SymmetricContraction",
    "TensorProduct",
    "TensorProductOperations",
]

_HARMONIC_NORMALIZATIONS = {
    "integral": tensor_product_pb2.HARMONIC_NORMALIZATION_INTEGRAL,
    "component": tensor_product_pb2.HARMONIC_NORMALIZATION_COMPONENT,
    "norm": tensor_product_pb2.HARMONIC_NORMALIZATION_NORM,
}


def _by_axis(indices: Any) -> Sequence[Argument | None]:
    """Give a buffer's index for each batch axis. A list of numbers, or of lists, is one array."""
    if isinstance(indices, list) and not all(isinstance(i, Number | list | tuple) for i in indices):
        return indices
    return indices if isinstance(indices, tuple) else (indices,)


class TensorProductOperations(Caller[R]):
    """The tensor product family."""

    def segmented_polynomial(
        self,
        descriptor: SegmentedPolynomial,
        inputs: Sequence[Argument],
        outputs: Sequence[tuple[Sequence[int], DTypeLike]],
        indices: Mapping[int, Argument | Sequence[Argument | None]] | None = None,
        math_dtype: DTypeLike | None = None,
        **options: Unpack[CallOptions],
    ) -> R:
        """Add `coefficient * product of input segments` to an output segment, for every path.

        Args:
            descriptor: The operations and their paths.
            inputs: Each `[batch axes..., segments, extent]`, of any float dtype. The extent is the
                common number of channels, or 1 to broadcast. A batch axis of size 1 is shared.
            outputs: `(shape, dtype)` for each. An output sums over what it shares: over the
                channels if its extent is 1, and over a batch axis of size 1.
            indices: By the descriptor's number for a buffer, the int32 or int64 array that indexes
                its first batch axis, or a tuple or list with an array or None for each batch axis.
                An array has an axis for each batch axis, and broadcasts. An indexed output is a
                scatter-add.
            math_dtype: float32 or float64. The default is float64 only if some buffer is.
            **options: `keep`, `timeout` and `priority`.

        Returns:
            A tuple of the outputs.
        """
        if len(inputs) != descriptor.num_inputs:
            raise InvalidArgument(
                f"there are {len(inputs)} inputs, but the descriptor has {descriptor.num_inputs}"
            )
        step = job_pb2.Step()
        message = step.segmented_polynomial
        message.polynomial.CopyFrom(descriptor._message)
        message.math_dtype = wire_dtype(math_dtype)
        with reading("outputs"):
            for number, (shape, dtype) in enumerate(outputs):
                message.outputs.add(dtype=wire_dtype(dtype))
                self._set_sizes(step, f"segmented_polynomial.outputs.{number}.shape", shape)
        # An array that indexes several buffers is sent once.
        arrays: dict[int, Argument] = {}
        with reading("indices"):
            for buffer, axes in dict(indices or {}).items():
                for axis, array in enumerate(_by_axis(axes)):
                    if array is not None:
                        arrays[id(array)] = array
                        index = list(arrays).index(id(array))
                        message.indexed_axes.add(buffer=buffer, axis=axis, index=index)
        return self._call(step, (*inputs, *arrays.values()), options, descriptor.num_outputs)

    def tensor_product(
        self,
        tp: TensorProduct,
        x: Argument,
        y: Argument,
        weights: Argument | None = None,
        senders: Argument | None = None,
        receivers: Argument | None = None,
        num_nodes: int | None = None,
        **options: Unpack[CallOptions],
    ) -> R:
        """Compute `tp(x, y, weights)`, alone or as a convolution on a graph.

        The convolution is `out[receivers[e]] += tp(x[senders[e]], y[e], weights[e])`.

        Args:
            tp: The product.
            x: `[..., tp.dim_in1]`, of any float dtype; on a graph `[nodes, tp.dim_in1]`.
            y: `[..., tp.dim_in2]`; on a graph `[edges, tp.dim_in2]`. The leading axes broadcast.
            weights: `[..., tp.weight_numel]` like `y`, or `[tp.weight_numel]` if they are shared.
            senders: `[edges]`, int32 or int64. An edge with an end of -1 is padding.
            receivers: Likewise, in any order.
            num_nodes: The result's rows on a graph; those of `x` by default.
            **options: `keep`, `timeout` and `priority`.

        Returns:
            `[..., tp.dim_out]` or `[num_nodes, tp.dim_out]`, with the dtype of `x`.
        """
        step = job_pb2.Step()
        step.tensor_product.CopyFrom(tp._message)
        if num_nodes is not None:
            self._set_size(step, "tensor_product.num_nodes", num_nodes)
        return self._call(step, (x, y, weights, senders, receivers), options)

    def spherical_harmonics(
        self,
        ls: int | Sequence[int] | str,
        vectors: Argument,
        normalize: bool,
        normalization: Literal["integral", "component", "norm"] = "integral",
        **options: Unpack[CallOptions],
    ) -> R:
        """Compute e3nn's real spherical harmonics.

        Args:
            ls: A degree, or several in any order, up to 12; or irreps such as `"1o+2e"`.
            vectors: `[..., 3]`, of any float dtype.
            normalize: Whether to scale the vectors to length 1 first.
            normalization: The squares of a degree sum to `(2l + 1) / (4 pi)`, `2l + 1` or 1.
            **options: `keep`, `timeout` and `priority`.

        Returns:
            `[..., the sum of 2l + 1]`.
        """
        step = job_pb2.Step()
        message = step.spherical_harmonics
        if isinstance(ls, str):
            ls = degrees_of(ls)
        with reading("ls"):
            message.ls.extend(np.atleast_1d(getattr(ls, "ls", ls)).tolist())
        message.normalize = bool(normalize)
        message.normalization = choose("normalization", normalization, _HARMONIC_NORMALIZATIONS)
        return self._call(step, (vectors,), options)

    def symmetric_contraction(
        self,
        contraction: SymmetricContraction,
        x: Argument,
        weights: Argument,
        species: Argument,
        **options: Unpack[CallOptions],
    ) -> R:
        """Compute MACE's symmetric contraction.

        Args:
            contraction: Its U matrices.
            x: `[nodes, channels, contraction.features]`, of any float dtype.
            weights: `[species, contraction.weight_count, channels]`.
            species: `[nodes]`, int32 or int64.
            **options: `keep`, `timeout` and `priority`.

        Returns:
            `[nodes, channels * sum(contraction.components)]`, in e3nn's layout.
        """
        features, matrices = (
            each if isinstance(each, Arithmetic) else as_array(each) for each in (x, weights)
        )
        count = contraction.weight_count
        if features.shape[2:] != (contraction.features,) or matrices.shape[1:] != (
            count,
            features.shape[1],
        ):
            raise InvalidArgument(
                f"x has shape {features.shape} and weights {matrices.shape}, but they must be"
                f" [nodes, channels, {contraction.features}] and [species, {count}, channels]"
            )
        nodes, channels, _ = features.shape

        def steps(job: Any) -> Any:
            (out,) = job.segmented_polynomial(
                contraction._polynomial,
                [job.transpose(features, (0, 2, 1)), matrices],
                [((nodes, sum(contraction.components), channels), features.dtype)],
                indices={1: (species,)},
            )
            ends = np.cumsum(contraction.components).tolist()
            blocks = [
                out[:, end - size : end].transpose(0, 2, 1).reshape(nodes, channels * size)
                for end, size in zip(ends, contraction.components, strict=True)
            ]
            return job.concatenate(blocks, axis=1)

        return self._compose(steps, options)
