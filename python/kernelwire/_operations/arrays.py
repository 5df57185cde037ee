"""Making, joining, indexing and viewing tensors. Sizes may be those of a program's dynamic axes."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from kernelwire._arithmetic import Arithmetic
from kernelwire._dtypes import wire_dtype
from kernelwire._errors import InvalidArgument
from kernelwire._operations.base import (
    Argument,
    Caller,
    CallOptions,
    R,
    Shape,
    reading,
    set_scalar,
)
from kernelwire._traced import Size
from kernelwire.v1 import job_pb2


def _as_indices(indices: Argument) -> Argument:
    """NumPy would make floats of an empty list."""
    return np.zeros(0, int) if isinstance(indices, list) and not indices else indices


class ArrayOperations(Caller[R]):
    """NumPy's functions of the same names."""

    def full(
        self,
        shape: Shape,
        fill_value: Any,
        dtype: DTypeLike | None = None,
        **options: Unpack[CallOptions],
    ) -> R:
        """Make a tensor of one number, which may be a scalar on the server."""
        if isinstance(fill_value, Arithmetic):
            dtype = fill_value.dtype if dtype is None else dtype
            return self._compose(
                lambda job: job.broadcast_to(job.astype(fill_value, dtype), shape), options
            )
        step = job_pb2.Step()
        if isinstance(fill_value, np.generic) and dtype is None:
            dtype = fill_value.dtype
        set_scalar(step.full.value, fill_value)
        step.full.dtype = wire_dtype(dtype)
        self._set_sizes(step, "full.shape", shape)
        return self._call(step, (), options)

    def zeros(self, shape: Shape, dtype: DTypeLike = float, **options: Unpack[CallOptions]) -> R:
        """Make a tensor of zeros."""
        return self.full(shape, 0, dtype, **options)

    def ones(self, shape: Shape, dtype: DTypeLike = float, **options: Unpack[CallOptions]) -> R:
        """Make a tensor of ones."""
        return self.full(shape, 1, dtype, **options)

    def zeros_like(
        self, x: Argument, dtype: DTypeLike | None = None, **options: Unpack[CallOptions]
    ) -> R:
        """Make zeros with the shape of `x`, and by default its dtype."""
        return self._filled_like(x, 0, dtype, options)

    def ones_like(
        self, x: Argument, dtype: DTypeLike | None = None, **options: Unpack[CallOptions]
    ) -> R:
        """Make ones with the shape of `x`, and by default its dtype."""
        return self._filled_like(x, 1, dtype, options)

    def arange(
        self,
        start: Any,
        stop: Any = None,
        step: Any = 1,
        dtype: DTypeLike | None = None,
        **options: Unpack[CallOptions],
    ) -> R:
        """Make the numbers from `start` up to `stop`, or from 0 up to the one that is given."""
        start, stop = (0, start) if stop is None else (start, stop)
        if any(isinstance(each, float | np.floating) for each in (start, stop, step)):
            if step == 0:
                raise InvalidArgument("step is 0")
            count = int(np.ceil((stop - start) / step))
            return self._compose(
                lambda job: (job.arange(count) * float(step) + start).astype(dtype or float),
                options,
            )
        message = job_pb2.Step(arange={"dtype": wire_dtype(dtype)})
        for field, size in ("start", start), ("stop", stop), ("step", step):
            self._set_size(message, f"arange.{field}", size)
        return self._call(message, (), options)

    def concatenate(
        self, arrays: Sequence[Argument], axis: int | None = 0, **options: Unpack[CallOptions]
    ) -> R:
        """Join tensors along an axis that they have, or with None all their elements."""
        if axis is None:
            return self._compose(
                lambda job: job.concatenate([job.reshape(x, -1) for x in arrays]), options
            )
        with reading("axis"):
            step = job_pb2.Step(concatenate={"axis": axis})
        return self._call(step, list(arrays), options)

    def stack(self, arrays: Sequence[Argument], axis: int = 0, **options: Unpack[CallOptions]) -> R:
        """Join tensors along a new axis."""
        whole = slice(None)
        key = (*[whole] * axis, None) if axis >= 0 else (..., None, *[whole] * (-1 - axis))
        return self._compose(
            lambda job: job.concatenate([job._index(each, key) for each in arrays], axis), options
        )

    def pad(
        self, x: Argument, pad_width: Any, constant_values: Any = 0, **options: Unpack[CallOptions]
    ) -> R:
        """Add a border: one width, a pair `(before, after)`, or a pair for each axis."""
        pairs = pad_width if isinstance(pad_width, Sequence | np.ndarray) else [pad_width]
        if len(pairs) > 0 and not isinstance(pairs[0], Sequence | np.ndarray):
            pairs = [pairs]
        if not all(
            isinstance(pair, Sequence | np.ndarray) and len(pair) in (1, 2) for pair in pairs
        ):
            raise InvalidArgument(
                f"pad_width is {pad_width!r}, but must be widths or pairs of them"
            )
        step = job_pb2.Step()
        set_scalar(step.pad.value, constant_values)
        self._set_sizes(step, "pad.before", [pair[0] for pair in pairs])
        self._set_sizes(step, "pad.after", [pair[-1] for pair in pairs])
        return self._call(step, (x,), options)

    def take(
        self,
        x: Argument,
        indices: Argument,
        axis: int | None = None,
        **options: Unpack[CallOptions],
    ) -> R:
        """Pick entries along an axis, or of all elements. A negative index counts from the end."""
        with reading("axis"):
            step = job_pb2.Step(take={"axis": axis})
        return self._call(step, (x, _as_indices(indices)), options)

    def write_rows(
        self, table: Argument, indices: Argument, rows: Argument, **options: Unpack[CallOptions]
    ) -> R:
        """Return `table` after `table[indices] = rows`. Of equal indices, the last wins.

        With `kw.donate(table)` only the rows are written, and the result is a `RemoteTensor`.
        """
        return self._call(job_pb2.Step(write_rows={}), (table, _as_indices(indices), rows), options)

    def reshape(self, x: Argument, shape: Shape, **options: Unpack[CallOptions]) -> R:
        """Give the elements another shape, in which one size may be -1."""
        step = job_pb2.Step(reshape={})
        self._set_sizes(step, "reshape.shape", shape)
        return self._call(step, (x,), options)

    def transpose(
        self, x: Argument, axes: Sequence[int] | None = None, **options: Unpack[CallOptions]
    ) -> R:
        """Put the axes in this order, or reverse them."""
        with reading("axes"):
            step = job_pb2.Step(transpose={"order": None if axes is None else {"axes": axes}})
        return self._call(step, (x,), options)

    def broadcast_to(self, x: Argument, shape: Shape, **options: Unpack[CallOptions]) -> R:
        """Repeat a tensor to a shape."""
        step = job_pb2.Step(broadcast_to={})
        self._set_sizes(step, "broadcast_to.shape", shape)
        return self._call(step, (x,), options)

    def _index(self, x: Argument, items: Sequence[Any]) -> R:
        step = job_pb2.Step(index={})
        for position, item in enumerate(items):
            entry, path = step.index.items.add(), f"index.items.{position}"
            if isinstance(item, np.ndarray):
                item = item[()]
            if item is None:
                entry.new_axis = True
            elif item is Ellipsis:
                entry.ellipsis = True
            elif isinstance(item, slice):
                entry.slice.SetInParent()
                for field in "start", "stop", "step":
                    if getattr(item, field) is not None:
                        self._set_size(step, f"{path}.slice.{field}", getattr(item, field))
            elif isinstance(item, Size | int | np.integer) and not isinstance(item, bool):
                self._set_size(step, f"{path}.position", item)
            else:
                raise IndexError("a subscript takes integers, slices, None, ... and integer arrays")
        return self._call(step, (x,), {})

    def _axis_size(self, x: Argument, axis: int) -> R:
        return self._call(job_pb2.Step(axis_size={"axis": axis}), (x,), {})

    def _filled_like(self, x: Any, number: int, dtype: DTypeLike | None, options: CallOptions) -> R:
        like = x if isinstance(x, Arithmetic) else np.asarray(x)
        return self.full(like.shape, number, like.dtype if dtype is None else dtype, **options)
