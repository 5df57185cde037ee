"""NumPy's dtypes and arrays, and the wire's."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from kernelwire._errors import InvalidArgument
from kernelwire.v1 import tensor_pb2

bfloat16 = ml_dtypes.bfloat16

_TO_WIRE: dict[np.dtype[Any], Any] = {
    np.dtype(name.removeprefix("DTYPE_").lower()): number
    for name, number in tensor_pb2.Dtype.items()
    if number != tensor_pb2.DTYPE_UNSPECIFIED
}
_FROM_WIRE = {number: dtype for dtype, number in _TO_WIRE.items()}


def wire_dtype(dtype: DTypeLike | None) -> Any:
    """Return the `Dtype` number of NumPy's dtype in either byte order, or of PyTorch's.

    None is unspecified.
    """
    if dtype is None:
        return tensor_pb2.DTYPE_UNSPECIFIED
    if isinstance(dtype, np.dtype) and (number := _TO_WIRE.get(dtype)):
        return number
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        parsed = np.dtype(dtype)
        return _TO_WIRE[parsed if parsed.isnative else parsed.newbyteorder()]
    except (KeyError, TypeError):
        known = ", ".join(known.name for known in _TO_WIRE)
        raise InvalidArgument(f"dtype {dtype} is not one of {known}") from None


def numpy_dtype(number: int) -> np.dtype[Any]:
    """Return the NumPy dtype of a `Dtype` number."""
    return _FROM_WIRE[number]


def as_array(value: Any) -> NDArray[Any]:
    """View or copy `value` as an array in the wire's form: row-major and little-endian."""
    if type(value) is np.ndarray and value.dtype in _TO_WIRE and value.flags.c_contiguous:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidArgument("a masked array would lose its mask; pass array.filled(value)")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as cause:
        raise InvalidArgument(f"NumPy cannot view a {type(value).__name__}: {cause}") from cause
    if array.dtype == object and not isinstance(value, np.ndarray | list | tuple | int):
        given = "None" if value is None else f"a {type(value).__name__}"
        raise InvalidArgument(f"a tensor or a number is needed, but this is {given}")
    return np.asarray(array, _FROM_WIRE[wire_dtype(array.dtype)], order="C")


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """View a row-major array as its bytes."""
    return array.reshape(-1).view(np.uint8)
