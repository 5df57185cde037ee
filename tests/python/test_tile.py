"""The language of tile kernels, and their calls."""

import concurrent.futures
import ctypes
import math
import shutil
import subprocess

import numpy as np
import pytest

import kernelwire as kw
from examples.tile import add, matmul, rms_norm, softmax
from kernelwire import tile
from kernelwire.tile import Output, Tensor

Threes = Tensor(1).tile((3,))
Whole = Tensor(2).tile((-1, -1))


def like(x):
    return Output(x.shape, x.dtype)


@tile.jit
def accumulate(total: Tensor(1).tile((add.BLOCK,)), x: Tensor(1).tile((add.BLOCK,))):
    total += x


def test_a_kernel_that_accumulates_adds_once_a_call_even_when_it_is_tuned(gpu):
    x = np.arange(700, dtype=np.int32)
    total = gpu.tile_kernel(accumulate, kw.donate(gpu.put(x)), x)
    np.testing.assert_array_equal(total.numpy(), 2 * x)
    total = gpu.tile_kernel(accumulate, kw.donate(total), x)
    np.testing.assert_array_equal(total.numpy(), 3 * x)
    np.testing.assert_array_equal(gpu.tile_kernel(accumulate, like(x), x, block=3), x)


def test_a_tensor_that_is_not_donated_is_left_as_it_was(gpu):
    @tile.jit
    def swap(difference: Threes, x: Threes, y: Threes):
        x, y = y, x
        difference = x - y

    x, y = gpu.put(np.arange(7.0)), gpu.put(np.arange(14.0))[::2]
    results = gpu.tile_kernel(swap, like(x), x, y)
    np.testing.assert_array_equal(results, np.arange(7.0) * [[1], [2], [1]])
    np.testing.assert_array_equal([x.numpy(), y.numpy()], np.arange(7.0) * [[1], [2]])


def test_what_an_output_does_not_cover_is_zero(gpu):
    @tile.jit
    def mark(out: Tensor(1).tile((2,), strides=(3,), floor_mode=True)):
        out = 1

    result = gpu.tile_kernel(mark, Output(7, np.float32))
    np.testing.assert_array_equal(result, [1, 1, 0, 1, 1, 0, 0])


def test_reductions_over_tiles_of_three_see_the_fill_and_no_padding(gpu):
    @tile.jit
    def extremes(x: Tensor(1, other=-1).tile((3,)), top: Tensor(1), total: Tensor(1)):
        top, total = x.max(), tile.sum(x + 1)

    x = np.array([-5, -4, -6, -9], np.int8)
    top, total = gpu.tile_kernel(extremes, x, Output(2, np.int8), Output(2, np.int64))
    assert (top.tolist(), total.tolist()) == ([-4, -1], [-12, -8])


def test_an_index_from_data_that_is_out_of_range_gives_the_fill(gpu):
    def arrangement(table, rows, out):
        table = table.tile((1, -1)).tile((-1, -1)).squeeze(1).expand(rows.shape)
        table.dtype = table.dtype.squeeze(1)
        return table, rows, out.tile((1, -1)).squeeze(1)

    def application(table, row, out):
        out = table[row]

    kernel = tile.make(arrangement, application, (Tensor(2, other=7), Tensor(1), Tensor(2)))
    table = np.arange(24, dtype=np.float32).reshape(3, 8)
    rows = np.array([2, 3, -4, 2**32, -(2**63), 0, -2])
    expected = np.full((7, 8), 7, np.float32)
    expected[[0, 5, 6]] = table[[2, 0, -2]]
    np.testing.assert_array_equal(gpu.tile_kernel(kernel, table, rows, like(expected)), expected)


@pytest.mark.parametrize(
    ("dtype", "index", "expected"), [(np.int8, -1, 300), (np.uint64, 2**64 - 1, 0)]
)
def test_a_negative_index_counts_from_the_end_whatever_its_dtype(gpu, dtype, index, expected):
    @tile.jit
    def pick(x: Tensor(1).tile((1,)).tile((-1,)), i: Tensor(1), out: Tensor(1).tile((1,))):
        out = x[i]

    result = gpu.tile_kernel(pick, np.arange(1, 301), np.array([index], dtype), Output(1, int))
    assert result.tolist() == [expected]


def fill_of(gpu, other, dtype):
    @tile.jit
    def widen(x: Tensor(1, other=other).tile((3,)), out: Threes):
        out = x

    return gpu.tile_kernel(widen, np.zeros(1, dtype), Output(3, dtype))[2].item()


@pytest.mark.parametrize(
    ("other", "dtype", "expected"),
    [
        (-math.inf, np.int8, -128),
        (math.inf, np.int32, 2**31 - 1),
        (-math.inf, np.int64, -(2**63)),
        (math.inf, np.uint64, 2**64 - 1),
        (-math.inf, np.uint8, 0),
        (-math.inf, bool, False),
        (math.inf, bool, True),
        (1e9, np.int32, 10**9),
        (2**63 - 1, np.int64, 2**63 - 1),
        (65519, np.float16, 65504),
    ],
)
def test_a_fill_takes_the_dtype_and_an_infinity_is_its_extreme(gpu, other, dtype, expected):
    assert fill_of(gpu, other, dtype) == expected


@pytest.mark.parametrize(
    ("other", "dtype"),
    [
        (1e9, np.int16),
        (2.0**63, np.int64),
        (-1, np.uint8),
        (0.5, np.int32),
        (math.nan, np.int32),
        (2, bool),
        (-65520, np.float16),
        (1e39, np.float32),
    ],
)
def test_a_fill_that_does_not_fit_is_refused(gpu, other, dtype):
    with pytest.raises(kw.InvalidArgument, match=r'test_tile.py:\d+": the fill value of "x"'):
        fill_of(gpu, other, dtype)


def test_a_tile_of_integers_that_is_full_of_infinity_has_the_extreme(gpu):
    @tile.jit
    def lowest(out: Threes):
        out = tile.full(out.shape, -math.inf, out.dtype)

    assert gpu.tile_kernel(lowest, Output(2, np.int16)).tolist() == [-32768] * 2


@pytest.mark.parametrize(
    ("dtype", "limit"), [(np.float16, 15), (kw.bfloat16, 127), (np.float32, 127), (float, 1023)]
)
def test_log2_and_exp2_are_exact_at_powers_of_two(gpu, dtype, limit):
    @tile.jit
    def both(powers: Threes, exponents: Threes, logarithms: Threes, raised: Threes):
        logarithms, raised = tile.log2(powers), tile.exp2(exponents)

    exponents = np.arange(1 - limit, limit + 1)
    inputs = (2.0**exponents).astype(dtype), exponents.astype(dtype)
    results = gpu.tile_kernel(both, *inputs, *[Output(exponents.shape, float)] * 2)
    np.testing.assert_array_equal(results, [exponents, 2.0**exponents])


def test_offsets_count_along_the_source(gpu):
    @tile.jit
    def number(out: Tensor(2).permute((1, 0)).tile((3, 4))):
        out = 100 * out.offsets(0)[None, :] + out.offsets(1)[:, None]

    result = gpu.tile_kernel(number, Output((9, 5), np.int32))
    np.testing.assert_array_equal(result, 100 * np.arange(9)[:, None] + np.arange(5))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_arithmetic_has_numpys_dtypes_and_values(gpu, dtype):
    def formula(x, y, names):
        chosen = names.where((x > y) & ~(x == 9) | (y <= 1), x * 50 - y, x // y + x % y)
        return chosen, names.tanh(x / y) + names.sqrt(abs(-x) ** 2 * 1.5)

    @tile.jit
    def kernel(x: Whole, y: Whole, chosen: Whole, real: Whole):
        chosen, real = formula(x, y, tile)

    x, y = np.arange(12, dtype=dtype).reshape(4, 3), np.array([[1, 5, 7]], dtype)
    results = gpu.tile_kernel(kernel, x, y, *[Output(x.shape, float)] * 2)
    np.testing.assert_allclose(results, formula(x, y, np), rtol=1e-6)


def test_every_function_has_its_definition(gpu):
    one = "abs sign floor ceil rint sqrt exp exp2 expm1 log log2 log1p isnan isfinite"
    one += " sin cos tan arcsin arccos arctan sinh cosh tanh"
    others = {
        "erf": np.vectorize(math.erf),
        "gelu": lambda x: x * (1 + others["erf"](x / 2**0.5)) / 2,
        "relu": abs,
        "rsqrt": lambda x: x**-0.5,
        "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "silu": lambda x: x / (1 + np.exp(-x)),
        "softplus": lambda x: np.log1p(np.exp(x)),
    }
    definitions = {name: getattr(np, name) for name in one.split()} | others

    @tile.jit
    def kernel(x: Whole, out: Tensor(2).tile((1, -1)).tile((-1, 1))):
        for i, name in enumerate(definitions):
            out[i, 0] = getattr(tile, name)(x)

    x = np.linspace(0.01, 0.99, 500, dtype=np.float32)[None]
    result = gpu.tile_kernel(kernel, x, Output((len(definitions), 500), np.float32))
    expected = np.vstack([definition(x.astype(float)) for definition in definitions.values()])
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_loops_nest_carry_and_take_run_time_counts(gpu):
    count = tile.Symbol("count")

    def fibonacci(x, steps):
        a, b, odd = x, x + 1, 0
        for i in range(steps):
            a, b = b, a + b
            for j in range(40, 10, -3):
                odd += (i + j) % 2 * 0.5
        return a + odd

    @tile.jit
    def kernel(x: Threes, out: Threes):
        out = fibonacci(x, count)

    x = np.arange(5)
    for steps in (12, 1, 0, -3):
        result = gpu.tile_kernel(kernel, x, Output(5, float), count=steps)
        np.testing.assert_array_equal(result, fibonacci(x, steps))
        assert steps == 12 or gpu.last_timing.compile == 0


def test_a_loop_stores_a_tile_at_a_time(gpu):
    @tile.jit
    def running_sum(x: Tensor(1).tile((4,)).tile((-1,))):
        for i in range(1, x.shape[0]):
            x[i] += x[i - 1]

    x = np.arange(40, dtype=np.float32)
    expected = x.reshape(10, 4).cumsum(0).ravel()
    np.testing.assert_array_equal(gpu.tile_kernel(running_sum, x), expected)


def test_a_tile_larger_than_shared_memory_is_transposed(gpu):
    @tile.jit
    def transpose(x: Whole, out: Whole):
        out = x.T

    x = np.arange(100 * 120, dtype=np.float32).reshape(100, 120)
    np.testing.assert_array_equal(gpu.tile_kernel(transpose, x, like(x.T)), x.T)


@pytest.mark.parametrize("view", [np.s_[1:41], np.s_[2:42], np.s_[::-2], np.s_[8:48]])
def test_any_view_is_read_in_place(gpu, view):
    x = np.arange(80, dtype=np.float16)
    result = gpu.tile_kernel(add.kernel, gpu.put(x)[view], x[:40], like(x[:40]), block=32)
    np.testing.assert_array_equal(result, x[view] + x[:40])


def test_indices_beyond_two_to_the_31_are_right(gpu):
    @tile.jit
    def ends(x: Tensor(2).flatten().tile((4,), strides=(2**32 - 2,)), out: Tensor(1).tile((4,))):
        out = x

    @gpu.program
    def program(row):
        return gpu.tile_kernel(ends, gpu.broadcast_to(row, (2**30, 5)), Output(12, np.uint8))

    assert program(np.arange(1, 6, dtype=np.uint8)).tolist() == [1, 2, 3, 4, 5, 1, 2, 3, 0, 0, 0, 0]


@pytest.mark.large
def test_the_end_of_a_buffer_of_more_than_two_to_the_31_elements_is_reached(gpu):
    @tile.jit
    def number_the_ends(x: Tensor(1).tile((4,), strides=(2**31,))):
        x += x.offsets() % 7

    x = gpu.tile_kernel(number_the_ends, kw.donate(gpu.full(2**31 + 3, 1, np.uint8, keep=True)))
    assert (x[:5].numpy().tolist(), x[-4:].numpy().tolist()) == ([1, 2, 3, 4, 1], [1, 3, 4, 5])


def test_a_program_calls_kernels_with_dynamic_sizes(gpu):
    @gpu.program(dynamic=["x"])
    def layer(x, weight, eps):
        normed = gpu.tile_kernel(rms_norm.kernel, x * 2, weight, eps, like(x))
        return gpu.tile_kernel(softmax.kernel, normed, like(x)).sum(1)

    for rows in (5, 7):
        x = np.random.default_rng(rows).standard_normal((rows, 20), np.float32)
        np.testing.assert_allclose(layer(x, x[0], 1e-5), np.ones(rows), rtol=1e-6)
    assert (layer.trace_count, gpu.last_timing.compile) == (1, 0)
    with pytest.raises(kw.Unimplemented, match="tile_kernel"):
        gpu.grad(lambda x: gpu.tile_kernel(softmax.kernel, x, like(x)).sum())(x)


def test_many_threads_bring_the_same_new_kernel(gpu):
    def call(size):
        x = np.arange(size, dtype=np.uint16)
        return gpu.tile_kernel(add.kernel, x, x, like(x), block=5).tolist()

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        for size, result in enumerate(threads.map(call, range(16))):
            assert result == list(range(0, 2 * size, 2))


def test_tuning_is_kept_on_disk_and_a_long_compile_fails_only_its_job(start, tmp_path):
    x = np.arange(3000, dtype=np.float32)
    for how in ("timed", "cached"):
        gpu = start(f"--cache_dir={tmp_path}")
        np.testing.assert_array_equal(gpu.tile_kernel(add.kernel, x, x, like(x)), 2 * x)
        choices = gpu.last_timing.steps[0].choices
        assert int(choices["block"]).bit_count() == 1
        if gpu.info().backend == "cpu":
            return
        assert choices["tuning"] == how
    with pytest.raises(kw.ResourceExhausted, match="compiling took more than"):
        gpu.tile_kernel(add.kernel, x, x, like(x), block=7, compile_seconds=1e-6)
    np.testing.assert_array_equal(gpu.tile_kernel(add.kernel, x, x, like(x), block=7), 2 * x)


def test_a_precompiled_kernel_needs_no_plan(start, tmp_path):
    x = np.ones((6, 40), np.float32)
    rms_norm.kernel.save(tmp_path / "norm.kernel", x[:2], x[0], 0.0, like(x[:2]))
    gpu = start(f"--precompile={tmp_path / 'norm.kernel'}")
    np.testing.assert_allclose(gpu.tile_kernel(rms_norm.kernel, x, x[0], 3.0, like(x)), x / 2, 1e-6)
    assert gpu.last_timing.compile == 0
    with pytest.raises(kw.Unavailable, match=r"--precompile.*cannot be read"):
        start(f"--precompile={tmp_path / 'missing'}")


class CTensor(ctypes.Structure):
    _fields_ = [(name, ctypes.c_void_p) for name in ("data", "shape", "strides")]


def export_and_build(folder, name, *arguments):
    subprocess.run(["kernelwire-server", f"--export_kernel={name}.kernel"], cwd=folder, check=True)
    assert f"int launch_{name}(struct CUstream_st* stream," in (folder / f"{name}.h").read_text()
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        pytest.skip("there is no nvcc")
    command = [nvcc, "-std=c++17", "-arch=sm_80", f"{name}.cu", *arguments]
    subprocess.run(command, cwd=folder, check=True)


def test_an_exported_kernel_runs_without_the_server(gpu, tmp_path):
    if gpu.info().backend == "cpu":
        pytest.skip("it needs a GPU")
    add.kernel.save(tmp_path / "add.kernel", *[np.zeros(7, np.int32)] * 2, Output(7, np.int32))
    (tmp_path / "main.c").write_text("""
        #include <cuda_runtime_api.h>
        #include "add.h"
        int main(void) {
          int values[3000];
          for (int i = 0; i < 3000; ++i) values[i] = i;
          const int64_t size = 3000, stride = 1;
          kernelwire_tensor x = {0, &size, &stride}, total = x;
          if (cudaMalloc(&x.data, sizeof values) || cudaMalloc(&total.data, sizeof values) ||
              cudaMemcpy(x.data, values, sizeof values, cudaMemcpyHostToDevice) ||
              launch_add(0, x, x, total) ||
              cudaMemcpy(values, total.data, sizeof values, cudaMemcpyDeviceToHost)) return 1;
          for (int i = 0; i < 3000; ++i) if (values[i] != 2 * i) return 2;
          return 0;
        }""")
    export_and_build(tmp_path, "add", "main.c", "-o", "main")
    assert subprocess.run(tmp_path / "main").returncode == 0


def test_an_exported_kernel_builds_and_refuses_what_was_not_verified(tmp_path):
    a = np.zeros((128, 128), kw.bfloat16)
    matmul.kernel.save(tmp_path / "product.kernel", a, a, like(a))
    export_and_build(tmp_path, "product", "-shared", "-Xcompiler=-fPIC", "-o", "product.so")
    launch = ctypes.CDLL(str(tmp_path / "product.so")).launch_product

    def status(*shapes, address=256):
        layouts = np.array([[shape, (shape[1], 1)] for shape in shapes], np.int64)
        return launch(None, *(CTensor(address, x.ctypes.data, y.ctypes.data) for x, y in layouts))

    # With no rows there is nothing to launch, and so no need for a GPU. 1 is cudaErrorInvalidValue.
    assert status((0, 8), (8, 200), (0, 200)) == 0
    assert status((0, 8), (8, 200), (0, 200), address=2) == 1
    assert status((64, 8), (8, 200), (65, 200)) == 1


def test_a_drawing_says_how_to_give_what_it_lacks():
    a, _, c = matmul.kernel.arranged
    blocks = {"block_m": 4, "block_n": 4, "block_k": 4}
    with pytest.raises(kw.InvalidArgument, match="shape of c; give it as `others="):
        tile.draw(a, (6, 8), **blocks)
    with pytest.raises(kw.InvalidArgument, match="give it as `block_m="):
        tile.draw(c, (6, 10))
    assert len(tile.draw(a, (6, 8), others={c: (6, 10)}, **blocks).axes) == 6


def test_a_drawing_has_a_panel_for_each_program():
    windows = Tensor(2).tile((2, tile.Symbol("width")), strides=(1, -1)).tile((1, -1))
    assert tile.indices(windows, (3, 3), width=2)[1, 0, 0].tolist() == [
        [[3, 4], [6, 7]],
        [[5, -1], [8, -1]],
    ]
    panels = tile.draw(windows, (3, 3), width=2).axes
    assert [panel.get_title() for panel in panels] == ["program [0, 0]", "program [1, 0]"]
    colours = panels[1].collections[0].get_array().filled(-1)
    assert colours.tolist() == [[-1, -1, -1], [0, 0, 1], [0, 0, 1]]
