"""The `finufft` package's functions and `Plan`, run on `kw.default()`. See docs/frameworks.md."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from kernelwire._default import default
from kernelwire._errors import InvalidArgument
from kernelwire._operations.base import choose, reading

Array: TypeAlias = NDArray[Any]

_TYPES = {1: 1, 2: 2, 3: 3}
_DTYPES = {np.dtype(each): np.dtype(each) for each in (np.complex64, np.complex128)}
# These choose how FINUFFT does the work on its own threads, and leave the answer as it is.
_IGNORED = frozenset(
    {
        "allow_tol_too_small",
        "debug",
        "fftw",
        "fftw_lock_data",
        "fftw_lock_fun",
        "fftw_unlock_fun",
        "maxbatchsize",
        "nthreads",
        "showwarn",
        "spread_debug",
        "spread_kerevalmeth",
        "spread_kerformula",
        "spread_kerpad",
        "spread_max_sp_size",
        "spread_nthr_atomic",
        "spread_sort",
        "spread_thread",
        "upsampfac",
    }
)


class Plan:
    """`finufft.Plan`. Its points stay on the server, sorted, until the next `setpts`."""

    def __init__(
        self,
        nufft_type: int,
        n_modes_or_dim: int | Iterable[int],
        n_trans: int = 1,
        eps: float = 1e-6,
        isign: int | None = None,
        dtype: DTypeLike = "complex128",
        *,
        modeord: int = 0,
        spreadinterponly: int = 0,
        **kwargs: Any,
    ) -> None:
        if unknown := kwargs.keys() - _IGNORED:
            raise InvalidArgument(f"there is no option {min(unknown)!r} here")
        if spreadinterponly:
            raise InvalidArgument("spreadinterponly must be 0, since the spreading kernels differ")
        self.type = choose("nufft_type", nufft_type, _TYPES)
        with reading("n_modes_or_dim"):
            sizes = tuple(np.asarray(n_modes_or_dim, np.int64).ravel().tolist())
        self.n_modes = None if self.type == 3 else sizes
        self.dim = sizes[0] if self.type == 3 and len(sizes) == 1 else len(sizes)
        if not 1 <= self.dim <= 3 or (self.type == 3 and len(sizes) != 1):
            wanted = "1, 2 or 3" if self.type == 3 else "one, two or three sizes"
            raise InvalidArgument(f"n_modes_or_dim is {n_modes_or_dim}, but must be {wanted}")
        self.n_trans = n_trans
        self.dtype = choose("dtype", np.dtype(dtype), _DTYPES)
        self._eps = eps
        self._sign = (-1 if self.type == 2 else 1) if isign is None else -1 if isign < 0 else 1
        self._modeord: Any = modeord
        self._gpu = default()
        self._sets: list[Any] = []

    def setpts(
        self,
        x: ArrayLike | None = None,
        y: ArrayLike | None = None,
        z: ArrayLike | None = None,
        s: ArrayLike | None = None,
        t: ArrayLike | None = None,
        u: ArrayLike | None = None,
    ) -> None:
        """Set the points' coordinates, and for type 3 the targets'."""
        self._sets = list(map(self._gpu.put, self._stacked(x=x, y=y, z=z, s=s, t=t, u=u)))

    def execute(self, data: ArrayLike, out: Array | None = None) -> Array:
        """Transform strengths or, for type 2, modes."""
        return self._transform(self.type, self._sets, self._sign, data, out)

    def execute_adjoint(self, data: ArrayLike, out: Array | None = None) -> Array:
        """Apply the adjoint of `execute`."""
        return self._transform((2, 1, 3)[self.type - 1], self._sets[::-1], -self._sign, data, out)

    def _stacked(self, **coordinates: ArrayLike | None) -> list[Array]:
        sets = ["xyz"[: self.dim], "stu"[: self.dim]][: 1 + (self.type == 3)]
        real = np.empty(0, self.dtype).real.dtype
        arrays = {name: _widened(name, x, real) for name, x in coordinates.items() if x is not None}
        shapes = {name: array.shape for name, array in arrays.items()}
        if shapes.keys() != set("".join(sets)) or any(
            shapes[name] != shapes[names[0]] or len(shapes[name]) != 1
            for names in sets
            for name in names
        ):
            wanted = " and ".join(", ".join(names) + " of one length" for names in sets)
            raise InvalidArgument(f"the coordinates have shapes {shapes}, but must be {wanted}")
        return [np.stack([arrays[name] for name in names], axis=1) for names in sets]

    def _transform(
        self, kind: int, sets: list[Any], sign: int, data: ArrayLike, out: Array | None
    ) -> Array:
        if not sets:
            raise InvalidArgument("the plan has no points; call setpts first")
        data = _widened("data", data, self.dtype)
        each = (kind == 2 and self.n_modes) or sets[0].shape[:1]
        if data.shape != (self.n_trans, *each) and (data.shape, self.n_trans) != (each, 1):
            raise InvalidArgument(
                f"data has shape {data.shape}, but the plan takes {self.n_trans} of shape {each}"
            )
        result: Any
        if kind == 1:
            assert self.n_modes is not None
            result = self._gpu.nufft1(sets[0], data, self.n_modes, self._eps, sign, self._modeord)
        elif kind == 2:
            result = self._gpu.nufft2(sets[0], data, self._eps, sign, self._modeord)
        else:
            result = self._gpu.nufft3(sets[0], data, sets[1], self._eps, sign)
        if out is None:
            return np.asarray(result)
        if out.dtype != self.dtype or out.squeeze().shape != result.squeeze().shape:
            raise InvalidArgument(
                f"out is {out.dtype} {out.shape}, but must be {self.dtype} {result.shape}"
            )
        out[...] = result.reshape(out.shape)
        return out


def _widened(name: str, value: ArrayLike, dtype: np.dtype[Any]) -> Array:
    """Refuse, as FINUFFT does, what would lose digits or its imaginary part."""
    array = np.asarray(value)
    if array.dtype.kind not in "iu" and not np.can_cast(array.dtype, dtype):
        raise InvalidArgument(f"{name} is {array.dtype}, but this transform takes {dtype}")
    return array.astype(dtype, copy=False)


def _simple(dim: int, kind: int) -> Callable[..., Array]:
    """Return `nufft{dim}d{kind}`."""
    required = [*"xyz"[:dim], "f" if kind == 2 else "c", *("stu"[:dim] if kind == 3 else "")]
    optional = {"n_modes": None} if kind == 1 else {}
    defaults = optional | {"out": None, "eps": 1e-6, "isign": -1 if kind == 2 else 1}
    either = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [
            *(inspect.Parameter(name, either) for name in required),
            *(inspect.Parameter(name, either, default=x) for name, x in defaults.items()),
            inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD),
        ]
    )

    def transform(*arguments: Any, **keywords: Any) -> Array:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        given = bound.arguments
        data, out = np.asarray(given[required[dim]]), given["out"]
        sizes: Any
        if kind != 1:
            sizes = data.shape[-dim:] if kind == 2 else dim
        elif given["n_modes"] is not None:
            sizes = given["n_modes"] if np.ndim(given["n_modes"]) else (given["n_modes"],) * dim
        elif out is not None:
            sizes = out.shape[-dim:]
        else:
            raise InvalidArgument("either n_modes or out must be given")
        if kind != 3 and len(sizes) != dim:
            raise InvalidArgument(f"the modes have shape {sizes}, but must have {dim} axes")
        count = len(data) if data.ndim > (dim if kind == 2 else 1) else 1
        dtype = np.complex64 if np.asarray(given["x"]).dtype == np.float32 else np.complex128
        plan = Plan(kind, sizes, count, given["eps"], given["isign"], dtype, **given["kwargs"])
        # They travel with the job, in one round trip.
        plan._sets = plan._stacked(**{name: given.get(name) for name in "xyzstu"})
        return plan.execute(data, out)

    transform.__name__ = transform.__qualname__ = f"nufft{dim}d{kind}"
    transform.__doc__ = f"As `finufft.{transform.__name__}`, in the precision of `x`."
    transform.__signature__ = signature  # type: ignore[attr-defined]
    return transform


nufft1d1, nufft1d2, nufft1d3 = (_simple(1, kind) for kind in _TYPES)
nufft2d1, nufft2d2, nufft2d3 = (_simple(2, kind) for kind in _TYPES)
nufft3d1, nufft3d2, nufft3d3 = (_simple(3, kind) for kind in _TYPES)
