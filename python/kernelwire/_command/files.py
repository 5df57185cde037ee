"""NumPy's files. Nothing is ever unpickled."""

import contextlib
import functools
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from kernelwire._dtypes import as_array, bfloat16
from kernelwire._errors import InvalidArgument


@contextlib.contextmanager
def reading(complaint: str) -> Iterator[None]:
    """Report any failure to parse a file, unless it names the file already.

    No list of types would do: NumPy evaluates a header as Python, and each decompressor has errors
    of its own.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise InvalidArgument(f"{complaint}: {error}") from None


def read_array(path: Path) -> NDArray[Any]:
    """Read a `.npy` file."""
    return _read(lambda: path.open("rb"), str(path))


def read_archive(path: Path, only: str | None = None) -> dict[str, NDArray[Any]]:
    """Read the arrays of a `.npz` file, or one of them."""
    with reading(f"{path} is not a .npz file, or is cut short"):
        archive = zipfile.ZipFile(path)
    with archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        if only is not None and only not in members:
            raise InvalidArgument(f"{path} has no array {only!r}, only {list(members)}")
        return {
            name: _read(functools.partial(archive.open, member), f"{path}:{name}")
            for name, member in members.items()
            if only in (None, name)
        }


def _read(opener: Callable[[], IO[bytes]], name: str) -> NDArray[Any]:
    with reading(f"{name} is not a whole array of numbers"):
        with opener() as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        if array.dtype.kind == "U" and array.ndim == 0:  # An option, such as reduce="mean".
            return np.asarray(array)
        # The format has no name for bfloat16, which NumPy saves as any two bytes.
        return as_array(array.view(bfloat16) if array.dtype == np.dtype("V2") else array)


def check_destination(path: Path) -> None:
    """Refuse, before the work is done, a path that `save` could not write."""
    if path.suffix.lower() not in (".npy", ".npz"):
        raise InvalidArgument(f"{path} must end in .npy or .npz")
    check_writable(path)


def check_writable(path: Path) -> None:
    """Refuse a path that is a folder, or not in one that can be written."""
    if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise InvalidArgument(f"{path} must name a file in a folder that can be written")


def save(path: Path, results: Sequence[Any]) -> list[str]:
    """Replace the file only once the new one is whole, and return a line about each array."""
    arrays = {f"arr_{position}": np.asarray(each) for position, each in enumerate(results)}
    archive = path.suffix.lower() == ".npz"
    if not archive and len(arrays) != 1:
        raise InvalidArgument(f"there are {len(arrays)} results, so {path} must end in .npz")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        whole = Path(folder, path.name)
        with whole.open("wb") as file:
            if archive:
                np.savez(file, *arrays.values())
            else:
                np.save(file, arrays["arr_0"])
        whole.replace(path)
    return [
        f"{f'{path}:{name}' if archive else path}: {array.dtype} {list(array.shape)}"
        for name, array in arrays.items()
    ]
