"""Linear algebra and routing whose results have more than 2^31 elements."""

import numpy as np
import pytest

from problems.common import relative_error

ROWS = 2**21 + 1
ROW = (np.arange(1024) % 3 - 1).astype(np.float16)


def product(gpu, row, scales):
    return scales[:, None] @ row[None]


def sparse_product(gpu, row, scales):
    offsets = gpu.arange(ROWS + 1)
    return gpu.spmm((scales, 0 * offsets[1:], offsets), row[None])


def transform(gpu, row, scales):
    return gpu.fft(scales[:, None] * row.astype(np.complex64), -1)


def running_sum(gpu, row, scales):
    return gpu.cumsum(scales[:, None] * row, axis=1)


@pytest.mark.large
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (product, ROW),
        (sparse_product, ROW),
        (transform, np.fft.fft(ROW.astype(float))),
        (running_sum, np.cumsum(ROW)),
    ],
)
def test_the_last_rows_are_right(gpu, backend, function, expected):
    if backend != "cuda":
        pytest.skip("it needs up to 32 GiB, and no kernel of Hopper's own")
    scales = np.zeros(ROWS, np.float16)
    scales[-2:] = 1, 2
    last = gpu.program(lambda *given: function(gpu, *given)[-2:])(ROW, scales)
    assert relative_error(last, [expected, 2 * expected]) < 1e-6
