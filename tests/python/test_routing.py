import numpy as np
import pytest

import kernelwire as kw
from problems.common import relative_error
from test_gradients import check, normal

FLOATS = [np.float16, kw.bfloat16, np.float32, np.float64]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]

X = np.array([[3, 1, 2], [0, 5, 4]], np.float32)


def with_ties(shape, dtype):
    """Draw from some dozens of values, with the dtype's extremes among them."""
    rng = np.random.default_rng(0)
    if dtype in FLOATS:
        edges = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7, -1e-7, 1 + 1e-12, 1]
        pool = np.array([*edges, *rng.standard_normal(40)]).astype(dtype)
    elif dtype is bool:
        pool = np.array([False, True])
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = np.append(np.array([low, high, 0], dtype), rng.integers(low, high, 40, dtype))
    return rng.choice(pool, shape)


def order_of(x, axis=-1, descending=False):
    x = x.astype(np.float32) if x.dtype == kw.bfloat16 else x
    if not descending:
        return np.argsort(x, axis, kind="stable")
    # Reversing before and after keeps ties in order.
    return x.shape[axis] - 1 - np.flip(order_of(np.flip(x, axis), axis), axis)


def assert_top_k_right(gpu, x, k, axis=-1, largest=True):
    values, indices = gpu.top_k(x, k, axis, largest=largest)
    assert (values.dtype, indices.dtype) == (x.dtype, np.int64)
    np.testing.assert_array_equal(indices, order_of(x, axis, largest).take(range(k), axis))
    assert values.tobytes() == np.take_along_axis(x, indices, axis).tobytes()


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, bool])
@pytest.mark.parametrize("descending", [False, True])
def test_every_dtype_sorts_as_in_numpy(gpu, dtype, descending):
    for shape in (7, 60), (2, 200):
        x = with_ties(shape, dtype)
        order = gpu.argsort(x, descending=descending)
        np.testing.assert_array_equal(order, order_of(x, -1, descending), strict=True)
        assert_top_k_right(gpu, x, 9, largest=descending)


@pytest.mark.parametrize("dtype", [np.float16, np.int64])
@pytest.mark.parametrize("length", [1, 96, 97, 256, 257, 2048, 2049])
def test_lengths_on_either_side_of_a_tile_sort(gpu, dtype, length):
    for rows in 1, 3:
        x = with_ties((rows, length), dtype)
        np.testing.assert_array_equal(gpu.argsort(x), order_of(x))


@pytest.mark.parametrize(("length", "k"), [(2049, 1), (4100, 50), (9000, 512), (9000, 513)])
def test_the_top_of_a_long_row_is_found(gpu, length, k):
    assert_top_k_right(gpu, with_ties((2, length), np.float32), k)
    assert_top_k_right(gpu, np.arange(length, dtype=np.int32), k)


@pytest.mark.parametrize(
    ("length", "ks"), [(97, (1, 6)), (256, (8, 16, 17)), (600, (8, 37)), (4100, (9, 128, 129))]
)
def test_a_few_of_many_distinct_or_equal_values_are_found(gpu, length, ks):
    x = np.random.default_rng(3).standard_normal((4, length))
    x[1] = x[1].round(1)
    x[2, 5:] = -np.inf
    x[3] = np.nan
    for k in ks:
        assert_top_k_right(gpu, x, k)
        assert_top_k_right(gpu, x.astype(np.float32), k, largest=False)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_axis_of_any_view_works(gpu, axis):
    whole = with_ties((4, 5, 13), np.int16)
    ours, x = gpu.put(whole)[::-1, :, 1::2], whole[::-1, :, 1::2]
    np.testing.assert_array_equal(ours.argsort(axis), order_of(x, axis))
    np.testing.assert_array_equal(
        ours.top_k(2, axis)[1], order_of(x, axis, True).take([0, 1], axis)
    )
    np.testing.assert_array_equal(ours.cumsum(axis), x.cumsum(axis))


def test_no_axis_means_all_elements_and_numpys_functions_run_on_the_server(gpu):
    results = gpu.program(lambda x: (np.argsort(x, None), np.argsort(x), np.cumsum(x)))(X)
    expected = np.argsort(X, None), np.argsort(X), np.cumsum(X)
    assert [each.tolist() for each in results] == [each.tolist() for each in expected]
    assert gpu.argsort(X, None).tolist() == expected[0].tolist()
    assert gpu.cumsum(np.float32(2)).tolist() == [2]


def test_huge_values_that_cancel_do_not_overflow_a_running_sum(gpu):
    x = np.tile(np.float32([2.0**127, -(2.0**127)]), 2500)
    np.testing.assert_array_equal(gpu.cumsum(x), np.cumsum(x))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_tensors_work(gpu, shape):
    x = np.zeros(shape)
    assert gpu.argsort(x).shape == gpu.cumsum(x, 0).shape == gpu.cumsum(x, 1).shape == shape
    assert gpu.grad(lambda x: x.top_k(0)[0].sum())(x).shape == shape
    none = np.zeros(0, int)
    assert gpu.bincount(none, length=shape[0]).tolist() == [0] * shape[0]
    assert gpu.bincount(none, none, length=shape[0]).tolist() == [0] * shape[0]


@pytest.mark.parametrize("dtype", [*INTEGERS, bool])
def test_integers_of_any_dtype_are_counted_and_summed(gpu, dtype):
    x = np.random.default_rng(1).integers(0, 100, 300).astype(dtype)
    expected = np.bincount(x.astype(int), minlength=101)
    np.testing.assert_array_equal(gpu.bincount(x, length=101), expected, strict=True)
    extremes = with_ties(300, dtype)
    np.testing.assert_array_equal(gpu.cumsum(extremes), np.cumsum(extremes), strict=True)


@pytest.mark.parametrize("x", [[3, 0, 3], [True, False], np.array([255], np.uint8), np.arange(0)])
@pytest.mark.parametrize("keywords", [{}, {"minlength": 0}, {"minlength": 2}, {"minlength": 300}])
def test_an_array_in_the_client_gets_numpys_bins(gpu, x, keywords):
    for weights in None, np.full(len(x), 0.5):
        expected = np.bincount(x, weights, **keywords)
        assert gpu.bincount(x, weights, **keywords).tolist() == expected.tolist()


def test_minlength_is_the_length_for_a_tensor_on_the_server(gpu):
    x = gpu.put([2, 0, 2])
    assert np.asarray(gpu.bincount(x, None, 4)).tolist() == [1, 0, 2, 0]
    assert gpu.program(lambda x: gpu.bincount(x, minlength=3))([2, 0, 2]).tolist() == [1, 0, 2]
    with pytest.raises(kw.InvalidArgument, match=r"x\[0\] is 2, but must be less than length"):
        gpu.bincount(x, minlength=2)


@pytest.mark.parametrize("length", [1, 4096, 4097])
def test_many_values_are_counted_with_and_without_weights(gpu, length):
    rng = np.random.default_rng(2)
    x, weights = length - 1 - rng.zipf(1.2, 4097) % length, rng.random(4097, np.float32)
    np.testing.assert_array_equal(gpu.bincount(x, length=length), np.bincount(x, None, length))
    sums = gpu.bincount(x, weights, length=length)
    assert sums.dtype == np.float64
    assert relative_error(sums, np.bincount(x, weights, length)) < 1e-15


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "shape", [(3, 128, 1), (3, 129, 1), (2, 2048, 1), (2, 2049, 1), (2, 129, 515), (1, 16400, 2)]
)
def test_running_sums_cross_every_tile(gpu, shape, reverse):
    x = np.random.default_rng(3).integers(-9, 10, shape)
    expected = x[:, ::-1].cumsum(1)[:, ::-1] if reverse else x.cumsum(1)
    np.testing.assert_array_equal(gpu.cumsum(x, 1, reverse=reverse), expected)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [*zip(FLOATS, [2**-11, 2**-8, 3e-7, 1e-14], strict=True), (np.complex64, 3e-7)],
)
def test_running_sums_of_floats_are_accurate_and_repeatable(gpu, dtype, tolerance):
    x = (normal(5000, complexes=dtype == np.complex64) + 1).astype(dtype)
    sums = gpu.cumsum(x)
    assert sums.dtype == dtype
    assert relative_error(sums, x.astype(np.complex128).cumsum()) < tolerance
    assert sums.tobytes() == gpu.cumsum(x).tobytes()


def test_nan_and_infinity_spoil_only_later_sums(gpu):
    x = np.ones((2, 3000))
    x[:, 2100], x[1, 2500] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(gpu.cumsum(x, 1), x.cumsum(1))


@pytest.mark.parametrize(
    "function",
    [
        lambda gpu, x: x.top_k(2)[0].sin(),
        lambda gpu, x: x.top_k(1, 0, largest=False)[0].sin(),
        lambda gpu, x: x.cumsum().sin(),
        lambda gpu, x: gpu.cumsum(x * (1 + 2j), 0, reverse=True).sin(),
        lambda gpu, x: gpu.bincount([2, 0, 2, 2, 0, 3], x.ravel(), length=5).sin(),
    ],
)
def test_first_and_second_derivatives_equal_finite_differences(gpu, function):
    check(gpu, lambda x: function(gpu, x), normal(2, 3))


def test_sizes_may_follow_a_dynamic_axis(gpu):
    @gpu.program(dynamic=["x"])
    def program(x):
        return x.top_k(x.shape[0] - 1)[0], gpu.bincount(x, length=x.shape[0])

    for x in np.array([2, 0, 2]), np.array([1, 3, 0, 3]):
        top, counts = program(x)
        assert (top.tolist(), counts.tolist()) == (sorted(x)[:0:-1], np.bincount(x).tolist())
    assert program.trace_count == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda gpu: gpu.top_k(X, 4), "k is 4, but must be from 0 to 3, the size of the axis"),
        (lambda gpu: gpu.top_k(X, -1), "k is -1, but must be from 0 to 3"),
        (lambda gpu: gpu.top_k(X, 1.5), "^k: "),
        (lambda gpu: gpu.argsort(X, 2), r"axis is 2, but x has shape \[2, 3\]"),
        (lambda gpu: gpu.cumsum(X, -3), r"axis is -3, but x has shape \[2, 3\]"),
        (lambda gpu: gpu.argsort(X * 1j), "x is complex64, but must not be complex"),
        (lambda gpu: gpu.bincount([0, 3, 4], length=3), r"x\[1\] is 3, but must be less than len"),
        (lambda gpu: gpu.bincount([0, -1], length=3), r"x\[1\] is -1, but must not be negative"),
        (lambda gpu: gpu.bincount([-1, 7], [1, 1], length=3), r"x\[0\] is -1, but must not be neg"),
        (lambda gpu: gpu.bincount([0], [1, 1], length=3), r"weights has shape \[2\], .* like x"),
        (lambda gpu: gpu.bincount([0.0], length=3), "x is float64, but must be integers or bools"),
        (lambda gpu: gpu.bincount([[0]], length=3), r"x has shape \[1, 1\], but must be \[count\]"),
        (lambda gpu: gpu.bincount([0], length=-1), "length: .*-1"),
        (lambda gpu: gpu.bincount([-2]), r"x\[0\] is -2, but must not be negative"),
        (lambda gpu: gpu.bincount([np.nan]), "x is float64, but must be integers or bools"),
        (lambda gpu: gpu.bincount([0], minlength=-1), "minlength is -1, but must not be negative"),
        (lambda gpu: gpu.bincount([0], minlength=1, length=1), "length or minlength, but not both"),
        (lambda gpu: gpu.bincount(gpu.put([0])), "x is on the server, so bincount needs length"),
    ],
)
def test_bad_input_is_named_and_the_next_job_works(gpu, call, message):
    with pytest.raises(kw.InvalidArgument, match=message):
        call(gpu)
    assert gpu.bincount([2, 0, 2], length=3).tolist() == [1, 0, 2]
