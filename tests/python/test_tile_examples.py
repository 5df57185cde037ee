"""The example kernels against PyTorch in float64, at sizes that are no multiples of their tiles."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import kernelwire as kw
from examples.tile import add, addmm, attention, conv2d, matmul, max_pool2d, rms_norm, softmax
from kernelwire.tile import Output
from problems.common import relative_error

TOLERANCES = {np.float64: 1e-14, np.float32: 1e-6, np.float16: 1e-3, kw.bfloat16: 6e-3}


def normal(dtype, *shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def check(gpu, example, definition, arguments, **keywords):
    wide = (torch.tensor(x.astype(float)) if isinstance(x, np.ndarray) else x for x in arguments)
    expected, dtype = definition(*wide).numpy(), arguments[0].dtype
    output = Output(expected.shape, dtype)
    result = gpu.tile_kernel(example.kernel, *arguments, output, tune=False, **keywords)
    assert result.dtype == dtype
    assert relative_error(result, expected) <= TOLERANCES[dtype.type]


@pytest.mark.parametrize("size", [0, 1, 2047, 2048, 2049, 5000])
def test_add(gpu, size):
    check(gpu, add, torch.add, normal(np.float32, size, size))


@pytest.mark.parametrize(
    ("dtype", "shape"), [(np.float32, (5, 781)), (kw.bfloat16, (3, 4096)), (np.float16, (7, 1))]
)
def test_softmax(gpu, dtype, shape):
    check(gpu, softmax, lambda x: x.softmax(1), [x - 90 for x in normal(np.float32, shape)])
    check(gpu, softmax, lambda x: x.softmax(1), normal(dtype, shape))


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 333), (kw.bfloat16, 1000)])
def test_rms_norm(gpu, dtype, width):
    def definition(x, weight, eps):
        return functional.rms_norm(x, weight.shape, weight, eps)

    check(gpu, rms_norm, definition, [*normal(dtype, (9, width), width), 0.25])


@pytest.mark.parametrize("window", [2, 3])
def test_max_pool2d(gpu, window):
    def definition(x):
        return functional.max_pool2d(x, window, ceil_mode=True)

    check(gpu, max_pool2d, definition, normal(np.float32, (2, 3, 17, 22)), window=window)


def test_max_pool2d_of_negative_integers(gpu):
    x, out = np.full((1, 1, 3, 3), -5, np.int32), Output((1, 1, 2, 2), np.int32)
    assert (gpu.tile_kernel(max_pool2d.kernel, x, out, window=2, tune=False) == -5).all()


@pytest.mark.parametrize(
    ("dtype", "m", "k", "n"),
    [
        (np.float32, 65, 70, 33),
        (np.float64, 3, 129, 65),
        (np.float32, 5, 0, 3),
        (np.float16, 70, 328, 136),
        (kw.bfloat16, 63, 131, 66),
        (kw.bfloat16, 100, 20, 12),
    ],
)
def test_matmul(gpu, dtype, m, k, n):
    check(gpu, matmul, torch.matmul, normal(dtype, (m, k), (k, n)))


@pytest.mark.parametrize(
    "settings",
    [
        {"block_m": 128, "block_n": 128, "block_k": 32},
        {"block_m": 32, "block_n": 16, "block_k": 16, "warps": 4, "stages": 1},
        {"block_m": 16, "block_n": 64, "block_k": 128, "warps": 1, "stages": 2},
        {"block_m": 24, "block_n": 40, "block_k": 56, "stages": 4},
        {"block_m": 3, "block_n": 3, "block_k": 3},
    ],
)
def test_matmul_of_transposes_with_any_blocks(gpu, settings):
    a, b = normal(kw.bfloat16, (200, 40), (56, 200))
    views = gpu.put(a).T, gpu.put(b).T
    result = gpu.tile_kernel(matmul.kernel, *views, Output((40, 56), np.float32), **settings)
    assert relative_error(result, a.T.astype(float) @ b.T.astype(float)) < 1e-6


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_addmm(gpu, dtype):
    def definition(c, a, b, beta, alpha):
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)

    check(gpu, addmm, definition, [*normal(dtype, (70, 72), (70, 40), (40, 72)), 0.5, -2.0])


@pytest.mark.parametrize("ignored", [0, np.nan])
def test_addmm_scales_the_product_before_it_is_rounded(gpu, ignored):
    a = np.full((16, 16), 100, np.float16)
    arguments = np.full_like(a, ignored), a, a, 0.0, 0.001, Output(a.shape, a.dtype)
    assert (gpu.tile_kernel(addmm.kernel, *arguments, tune=False) == 160).all()


@pytest.mark.parametrize(
    ("dtype", "stride", "dilation"), [(np.float32, 2, 3), (kw.bfloat16, 1, 1), (np.float16, 3, 2)]
)
def test_conv2d(gpu, dtype, stride, dilation):
    def definition(x, filters):
        return functional.conv2d(x, filters, stride=stride, dilation=dilation)

    arguments = normal(dtype, (2, 12, 14, 11), (21, 12, 3, 2))
    check(gpu, conv2d, definition, arguments, stride=stride, dilation=dilation)


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 24), (kw.bfloat16, 64), (np.float16, 40)])
def test_attention(gpu, dtype, size):
    def definition(q, k, v, scale):
        return functional.scaled_dot_product_attention(q, k, v, scale=scale)

    queries, keys = (1, 2, 70, size), (1, 2, 150, size)
    check(gpu, attention, definition, [*normal(dtype, queries, keys, keys), 0.2])


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
@pytest.mark.parametrize(
    ("m", "n", "k", "warps", "stages"),
    [(64, 64, 128, 4, 1), (128, 128, 64, 4, 2), (64, 256, 64, 8, 2), (128, 200, 64, 8, 3)],
)
def test_large_blocks_go_to_warpgroups(gpu, backend, transposed, m, n, k, warps, stages):
    a, b = normal(kw.bfloat16, (136, 328), (328, 264))
    views = [gpu.put(x.T.copy()).T if name in transposed else x for name, x in [("a", a), ("b", b)]]
    settings = {"block_m": m, "block_n": n, "block_k": k, "warps": warps, "stages": stages}
    if backend != "cpu" and gpu.info().compute_capability != "9.0":
        pytest.skip("the stages may not fit")
    result = gpu.tile_kernel(matmul.kernel, *views, Output((136, 264), np.float32), **settings)
    assert relative_error(result, a.astype(float) @ b.astype(float)) < 1e-6
    assert ("products" in gpu.last_timing.steps[0].choices) == (backend == "cuda")
