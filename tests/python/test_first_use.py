"""Linear algebra and routing, when many threads bring the same new problem at once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from problems.common import relative_error

SIDE = 23
DIAGONAL = np.full(SIDE, 2.0), np.arange(SIDE), np.arange(SIDE + 1)

CALLS = {
    "matmul": (lambda gpu, x: gpu.matmul(x, x, algorithm="autotune"), lambda x: x @ x),
    "einsum": (lambda gpu, x: gpu.einsum("ij,kj,kl->il", x, x, x), lambda x: x @ x.T @ x),
    "fft": (lambda gpu, x: gpu.fft(x), np.fft.fft2),
    "spmm": (lambda gpu, x: gpu.spmm(DIAGONAL, x), lambda x: 2 * x),
    "argsort": (lambda gpu, x: gpu.argsort(x), np.argsort),
    "cumsum": (lambda gpu, x: gpu.cumsum(x, axis=1), lambda x: x.cumsum(1)),
}


def test_each_thread_gets_its_own_result(start):
    gpu, inputs = start(), np.random.default_rng(0).standard_normal((8, SIDE, SIDE))
    with ThreadPoolExecutor(len(inputs)) as threads:
        for name, (ours, definition) in CALLS.items():
            results = threads.map(ours, [gpu] * len(inputs), inputs)
            for result, x in zip(results, inputs, strict=True):
                assert relative_error(result, definition(x)) < 1e-13, name
