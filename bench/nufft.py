"""NUFFT types 1 and 2 on points that are already sorted, against cuFINUFFT."""

import functools
import importlib.util
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import kernelwire as kw
from bench.harness import Measurement, Workload, time_ours, time_peer
from problems import nufft
from problems.common import Array, relative_error

# Type 2 is checked at this many points. Type 1's direct sum takes a pass over all points for each
# mode, so it is checked on this many modes of each axis, by the number of dimensions.
_SAMPLED_POINTS = 256
_SAMPLED_FREQUENCIES = {2: 16, 3: 6}
_BLOCK = 1 << 18


@dataclass(frozen=True)
class _Case:
    name: str
    n_modes: tuple[int, ...]
    count: int
    tuned_ms: tuple[float, float]
    """The peer's times for types 1 and 2, with its best method and upsampling."""
    defaults_ms: float
    """Its time for type 1 with no options."""
    set_up_ms: float
    batch: tuple[int, ...] = ()
    real: type = np.float32
    eps: float = 1e-4
    spokes: int = 0
    """Radial points lie on this many lines; without any they are uniform."""


_CASES = (
    _Case("mri", (256, 256), 256 * 512, (1.143, 0.365), 2.94, 0.13, batch=(24,), spokes=256),
    _Case("cryo", (179, 179), 16_020, (6.31, 4.92), 18.6, 0.04, batch=(512,)),
    _Case("dense2d", (1024, 1024), 1 << 24, (1.744, 2.138), 2.78, 0.85),
    _Case("dense3d", (128,) * 3, 1 << 23, (3.248, 1.938), 11.7, 0.45),
    _Case("double3d", (256,) * 3, 1 << 24, (32.0, 18.3), 160, 1.2, real=np.float64, eps=1e-6),
)

# Each is of a new copy of the points. The first also loads kernels and grows the pool.
_SORTS = 9
# The peer's least measured error is 0.9 eps, and ours may be half as much again.
_TOLERANCE_IN_EPS = 1.5 * 0.9


@functools.lru_cache(maxsize=1)
def _points(case: _Case) -> Array:
    if case.spokes:
        return nufft.radial_points(case.spokes, case.count // case.spokes, case.real)
    return nufft.uniform_points((case.count, len(case.n_modes)), case.real)


def _direct_type1(points: Array, strengths: Array, ks: list[Array]) -> Array:
    """Do `nufft.direct_type1_at` for one transform, on the GPU where PyTorch has one."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    total: Any = 0
    for start in range(0, len(points), _BLOCK):
        block = torch.tensor(points[start : start + _BLOCK], device=device).double()
        terms = torch.tensor(strengths[start : start + _BLOCK, None], device=device).cdouble()
        *first, last = (
            torch.exp(1j * torch.outer(x, torch.tensor(k, device=device).double()))
            for x, k in zip(block.T, ks, strict=True)
        )
        for waves in first:
            terms = (terms[:, :, None] * waves[:, None, :]).flatten(1)
        total = total + terms.T @ last
    return np.reshape(total.cpu().numpy(), [len(k) for k in ks])


def _error(case: _Case, kind: int, data: Array, result: Array) -> float:
    """Compare a random sample of the last transform's results with the direct sum."""
    random = np.random.default_rng(2)
    if case.batch:
        data = data[-1]
    if kind == 2:
        chosen = random.choice(case.count, _SAMPLED_POINTS, replace=False)
        return relative_error(result[chosen], nufft.direct_type2(_points(case)[chosen], data))
    each = _SAMPLED_FREQUENCIES[len(case.n_modes)]
    indices = [random.choice(size, each, replace=False) for size in case.n_modes]
    ks = [index - size // 2 for index, size in zip(indices, case.n_modes, strict=True)]
    return relative_error(result[np.ix_(*indices)], _direct_type1(_points(case), data, ks))


def _peer_ms(case: _Case, kind: int, data: Array) -> float | None:
    """Time cuFINUFFT with each spreading method and upsampling factor, and return the best."""
    if importlib.util.find_spec("cufinufft") is None:
        return None
    import cufinufft
    import torch

    axes = torch.tensor(_points(case).T.copy(), device="cuda")
    on_device = torch.tensor(data, device="cuda")
    transforms = case.batch[0] if case.batch else 1
    times = []
    for method in (1, 2, 3) if kind == 1 else (1, 2):
        for upsampling in (2.0, 1.25):
            options = {"dtype": data.dtype, "gpu_method": method, "upsampfac": upsampling}
            try:
                plan = cufinufft.Plan(kind, case.n_modes, transforms, case.eps, **options)
                plan.setpts(*axes)
                out = plan.execute(on_device)
            except RuntimeError:  # It refuses a method whose bins do not fit shared memory.
                continue
            times.append(time_peer(functools.partial(plan.execute, on_device, out)))
    return min(times)


def _measure(case: _Case, kind: int, gpu: kw.Connection) -> Measurement:
    data = nufft.random_values(
        (*case.batch, *((case.count,) if kind == 1 else case.n_modes)), case.real
    )
    points, resident = gpu.put(_points(case)), gpu.put(data)
    transform: Callable[..., Any] = (
        functools.partial(gpu.nufft1, n_modes=case.n_modes) if kind == 1 else gpu.nufft2
    )

    def call(at: kw.RemoteTensor = points) -> Any:
        return transform(at, resident, eps=case.eps, keep=True)

    def prepare_seconds() -> float:
        call(gpu.multiply(points, 1, keep=True)).release()
        assert gpu.last_timing is not None
        return gpu.last_timing.prepare

    prepare_ms = statistics.median(prepare_seconds() for _ in range(_SORTS)) * 1e3
    result = call()
    timing = gpu.last_timing
    assert timing is not None
    error = _error(case, kind, data, (result[-1] if case.batch else result).numpy())
    result.release()
    extra: dict[str, float | str] = {"peer_prepare_ms": case.set_up_ms, **timing.steps[0].choices}
    if kind == 1:
        extra["peer_defaults_ms"] = case.defaults_ms
    return Measurement(
        ms=time_ours(gpu, call),
        error=error,
        prepare_ms=prepare_ms,
        peer_ms=_peer_ms(case, kind, data),
        extra=extra,
    )


WORKLOADS = [
    Workload(
        name=f"nufft.{case.name}.{kind}",
        peer="cuFINUFFT, tuned",
        recorded_peer_ms=case.tuned_ms[kind - 1],
        tolerance=_TOLERANCE_IN_EPS * case.eps,
        measure=functools.partial(_measure, case, kind),
    )
    for case in _CASES
    for kind in (1, 2)
]
