"""The arithmetic between kernels, against NumPy."""

import itertools
import math

import numpy as np
import pytest

import kernelwire as kw
from kernelwire._numpy_names import FUNCTIONS

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]
TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-6, "complex64": 4e-6}

erf = np.vectorize(math.erf)
DEFINITIONS = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": erf,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "softplus": lambda x: np.logaddexp(0, x),
    "complex": lambda x, y: x + 1j * y,
}


def definition(name):
    return DEFINITIONS.get(name) or getattr(np, name)


def arity(name):
    return {"where": 3, "complex": 2}.get(name) or getattr(definition(name), "nin", 1)


def sample(dtype, shape, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape) * 2
    if "complex" in str(dtype):
        values = values + 2j * rng.standard_normal(shape)
    elif "int" in str(dtype):
        values = rng.integers(-100, 100, shape)
    return np.asarray(values > 0 if dtype == "bool" else values).astype(dtype)


def assert_matches(result, expected, slack=1):
    expected = np.asarray(expected)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)
        return
    tolerance = slack * TOLERANCES.get(expected.dtype.name, 1e-14)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(
        result.astype(wide), expected.astype(wide), tolerance, tolerance / 10
    )


def in_one_job(gpu, calls):
    job = kw.Job()
    values = [call(job) for call in calls]
    return gpu.run(job, *values, job.zeros(0))[:-1]


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_function_equals_its_definition(gpu, dtype):
    names = [name for name in FUNCTIONS if not name.startswith(("bitwise", "invert"))]
    operands = [sample(dtype, (5, 24), seed) for seed in range(3)]
    operands[0][0, :6] = [0, -0.0, np.inf, -np.inf, np.nan, 1]
    operands[1][0, 5:10] = [0, np.nan, np.inf, 1, -1]
    # The definitions above do not give the limits at infinity.
    finite = [
        np.nan_to_num(each.astype(float), False, 0, 30, -30).astype(dtype) for each in operands
    ]
    arguments = {
        name: (finite if name in DEFINITIONS else operands)[: arity(name)] for name in names
    }
    results = in_one_job(gpu, [lambda job, n=n: getattr(job, n)(*arguments[n]) for n in names])
    for name, result in zip(names, results, strict=True):
        expected = definition(name)(*(each.astype(np.float64) for each in arguments[name]))
        kind = {"b": bool, "c": np.result_type(np.dtype(dtype), np.complex64)}
        try:
            assert_matches(result, expected.astype(kind.get(expected.dtype.kind, dtype)), slack=4)
        except AssertionError as error:
            raise AssertionError(name) from error


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_functions_equal_numpys(gpu, dtype):
    names = "add subtract multiply divide power negative abs square equal not_equal isnan isfinite"
    names = f"{names} sqrt exp log sin cos real imag conj angle where".split()
    operands = [sample(dtype, (40,), seed) for seed in range(3)]
    operands[0][:4] = [-4, complex(-4, -0.0), 2j, 1e-3]
    results = in_one_job(
        gpu, [lambda job, n=n: getattr(job, n)(*operands[: arity(n)]) for n in names]
    )
    for name, result in zip(names, results, strict=True):
        assert_matches(result, definition(name)(*operands[: arity(name)]), slack=10)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_integers_wrap_and_divide_as_numpys_do(gpu, dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, limits.max - 1, 0, 1, 2, 7], dtype)
    x, y = np.meshgrid(*[np.concatenate([values, -values])] * 2)
    names = "add subtract multiply floor_divide remainder negative abs sign maximum minimum less"
    names = [*names.split(), "bitwise_and", "bitwise_or", "bitwise_xor", "invert", "square"]
    results = in_one_job(
        gpu, [lambda job, n=n: getattr(job, n)(*(x, y)[: arity(n)]) for n in names]
    )
    for name, result in zip(names, results, strict=True):
        assert_matches(result, definition(name)(*(x, y)[: arity(name)]))
    assert_matches(gpu.power(x, y % 67), x ** (y % 67))
    # Each step wraps, even inside one kernel.
    assert_matches(gpu.program(lambda x: (x + x) // 2)(x), (x + x) // 2)


def test_dtypes_are_promoted_as_in_numpy(gpu):
    def described(*arrays):
        pairs = itertools.product(arrays, [*arrays, True, 1, 1.0, 1j])
        dtypes.extend((x * y).dtype for x, y in [(x * y, True) for x, y in pairs])
        dtypes.extend(each.dtype for x in arrays for each in (x.sqrt(), x / x, x.sum(), x.mean()))

    dtypes = []
    arrays = [np.ones(2, dtype) for dtype in DTYPES]
    gpu.program(described)(*arrays)
    expected = [(x * y).dtype for x, y in itertools.product(arrays, [*arrays, True, 1, 1.0, 1j])]
    # ml_dtypes makes this one float32, unlike PyTorch, JAX and NumPy's own 16-bit float.
    expected[DTYPES.index("bfloat16") * (len(DTYPES) + 4) + len(DTYPES) + 2] = kw.bfloat16
    expected += [each.dtype for x in arrays for each in (np.sqrt(x), x / x, x.sum(), x.mean())]
    assert dtypes == expected


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("source", DTYPES)
def test_casts_equal_numpys(gpu, source):
    x = (abs(sample("float64", (33,))) * 11).astype(source)
    x[0] = 0
    results = gpu.program(lambda x: [x.astype(target) for target in DTYPES])(x)
    for target, result in zip(DTYPES, results, strict=True):
        assert_matches(result, (x.real if target == "bfloat16" else x).astype(target), slack=0)


def test_a_double_is_rounded_once_to_sixteen_bits(gpu):
    just_above_a_tie = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-8 + 2.0**-40, 1e300, 1e-300])
    assert gpu.astype(just_above_a_tie, np.float16)[[0, 2, 3]].tolist() == [1 + 2**-10, np.inf, 0]
    assert gpu.astype(just_above_a_tie, kw.bfloat16)[1] == 1 + 2**-7


def test_a_weak_integer_must_fit_unless_it_is_compared(gpu):
    x = np.array([1, 200], np.uint8)
    with pytest.raises(kw.InvalidArgument, match="the integer 300 does not fit in uint8"):
        gpu.add(x, 300)
    assert gpu.less(x, 300).tolist() == gpu.greater(x, -1).tolist() == [True, True]


@pytest.mark.parametrize("columns", [0, 1, 3, 7, 8, 9, 511, 512, 513, 4097, 70_001])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_broadcast_arithmetic_at_every_size_and_alignment(gpu, columns, dtype):
    x, row, column = (sample(dtype, shape) for shape in [(3, columns + 1), (columns,), (3, 1)])
    result = gpu.program(lambda x, row, column: x * row + column)(gpu.put(x)[:, 1:], row, column)
    assert_matches(result, (x[:, 1:].astype(float) * row + column).astype(dtype), slack=4)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *[((4, 5, 6), axis) for axis in [None, 0, 1, -1, (0, 2), (1, 2), (0, 1), ()]],
        ((300_001,), None),
        ((3, 100_000), 1),
        ((100_000, 3), 0),
        ((700, 130), 0),
        ((2000, 3), 1),
        ((5, 1), 1),
        ((0, 4), 1),
        ((), None),
    ],
)
def test_reductions_equal_numpys(gpu, shape, axis):
    def reductions(x, integers, complexes):
        return [
            *(getattr(x, name)(axis) for name in ("sum", "mean", "max", "min")),
            x.T.sum(axis, keepdims=True),
            *(integers.sum(axis), integers.max(axis), (integers > 0).min(axis)),
            complexes.mean(axis),
        ]

    arrays = [sample(dtype, shape) for dtype in ("float64", "int8", "complex128")]
    for result, expected in zip(gpu.program(reductions)(*arrays), reductions(*arrays), strict=True):
        assert_matches(result, expected, slack=1e4)


def test_sums_of_narrow_floats_are_rounded_once(gpu):
    assert gpu.sum(np.array([256, 1, 1, 1, 1, 1, 1, 0], kw.bfloat16)) == 262
    assert gpu.mean(np.full(5000, 1000, np.float16)) == 1000
    x = np.random.default_rng(0).random(3_000_000, np.float32)
    assert gpu.sum(x) == pytest.approx(x.sum(dtype=float), rel=1e-6)
    assert gpu.sum(x) == gpu.sum(x)


def test_empty_axes_and_nan_in_reductions(gpu):
    assert gpu.sum(np.zeros((0, 3)), 0).tolist() == [0, 0, 0]
    with pytest.raises(kw.InvalidArgument, match="an empty axis has no maximum"):
        gpu.max(np.zeros((0, 3)), 0)
    x = np.arange(5000.0)
    x[4321] = np.nan
    assert np.isnan([gpu.max(x), gpu.min(x)]).all()
    assert gpu.max(np.array([-np.inf])) == -np.inf


def test_vdot_conjugates_its_first_operand(gpu):
    x, y = sample("complex64", (6, 7)), sample("complex64", (42,), 1)
    assert_matches(gpu.vdot(x, y), np.vdot(x, y), slack=5)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "shape",
    [(5, 1), (7, 33), (9, 4096), (5, 1032), (2, 8192), (2, 8200), (2, 150_000), (3, 4, 40), (0, 5)],
)
def test_softmax_and_layer_norm_are_one_kernel_each(gpu, dtype, shape):
    x, weight, bias = sample(dtype, shape), sample(dtype, shape[-1], 1), sample(dtype, shape[-1], 2)
    wide = x.astype(float)
    weights = np.exp(wide - wide.max(-1, keepdims=True))
    assert_matches(gpu.softmax(x), (weights / weights.sum(-1, keepdims=True)).astype(dtype), 10)
    assert gpu.last_timing.steps[0].kernels == 1
    normal = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    expected = (normal * weight.astype(float) + bias.astype(float)).astype(dtype)
    assert_matches(gpu.layer_norm(x, weight, bias), expected, slack=20)
    assert gpu.last_timing.steps[0].kernels == 1


def test_softmax_along_any_axis_and_of_huge_scaled_scores(gpu):
    x = sample("float64", (4, 5, 6))
    for axis in 0, 1:
        assert_matches(gpu.softmax(x, axis), np.exp(x) / np.exp(x).sum(axis, keepdims=True), 10)
    scores = np.array([[3e30, 1e30, -np.inf]], np.float32)
    assert gpu.program(lambda x: (x * 0.37).softmax())(scores).tolist() == [[1, 0, 0]]


def test_layer_norm_is_accurate_far_from_zero(gpu):
    x = (1e4 + sample("float64", (3, 1000))).astype(np.float32)
    wide = x.astype(float)
    expected = (wide - wide.mean(-1, keepdims=True)) / wide.std(-1, keepdims=True)
    np.testing.assert_allclose(gpu.layer_norm(x), expected, atol=2e-3)


VIEWS = [
    lambda x: x.T,
    lambda x: x.transpose(1, -1, 0),
    lambda x: x[1:, ::-2, None],
    lambda x: x[..., 2],
    lambda x: x[-1, 5:2:-1, -100:100],
    lambda x: x[2:1],
    lambda x: x.reshape(-1, 3),
    lambda x: x.T.reshape(2, -1),
    lambda x: x[:, :, ::2].reshape(2, 2, 5, 3),
    lambda x: x.swapaxes(0, 2).ravel(),
    lambda x: x[:, :1].squeeze(1),
    lambda x: np.broadcast_to(x[:, :1], (2, 4, 5, 6)),
    lambda x: np.concatenate([x, 2 * x[:, :2], x[:, :0]], axis=1),
    lambda x: np.concatenate([x, (x > 0)], -1),
    lambda x: np.stack([x, -x], 1),
    lambda x: np.stack([x, -x], -1),
    lambda x: np.pad(x, 1),
    lambda x: np.pad(x, ((0, 1), (2, 0), (0, 0)), constant_values=7),
    lambda x: np.take(x, [[3, -1], [0, 0]], axis=1),
    lambda x: np.take(x, np.array([119, 0], np.uint8)),
    lambda x: np.take(x.T, np.zeros(0, np.int32), -1),
    lambda x: x[np.array([2, 0])],
    lambda x: x[1:, ..., [5, 0]],
    lambda x: x[np.arange(4), [0, -1, 2, 2]],
    lambda x: x[:, [[1], [4]], [0, 5, -2]],
    lambda x: x[0, [2, 1], None, 1:3],
    lambda x: x[..., [1, 0], -1],
    lambda x: x[[]],
    lambda x: np.concatenate([x, x[0]], axis=None),
    lambda x: np.squeeze(np.expand_dims(np.amax(x, 0, keepdims=True), -1)),
    lambda x: np.logical_and(np.reshape(x, (20, 6)), np.transpose(x[0, :1].T) > 0),
    lambda x: np.pad(x, 1, mode="constant"),
    lambda x: np.clip(x, a_min=0, a_max=1),
    lambda x: np.where(x > 0, x, np.zeros_like(x)),
]


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_views_joins_and_indexing_equal_numpys(gpu, dtype):
    x = sample(dtype, (4, 5, 6))
    resident = gpu.put(x)
    traced = gpu.program(lambda x: [view(x + 0) for view in VIEWS])(x)
    for view, result in zip(VIEWS, traced, strict=True):
        assert_matches(result, view(x))
        assert_matches(view(resident).numpy(), view(x))


def test_tensors_are_made_on_the_server(gpu):
    assert_matches(gpu.zeros((2, 3)), np.zeros((2, 3)))
    assert_matches(gpu.ones(3, np.complex64), np.ones(3, np.complex64))
    assert_matches(gpu.full((2, 0), 7), np.full((2, 0), 7))
    assert_matches(gpu.full(2, np.float16(0.1)), np.full(2, np.float16(0.1)))
    for arguments in [(5,), (2, 11, 3), (5, -5, -2), (3, 3), (0, 1, 0.125), (2**40, 2**40 + 2)]:
        assert_matches(gpu.arange(*arguments), np.arange(*arguments))
    assert_matches(gpu.arange(1000, dtype=np.float32), np.arange(1000, dtype=np.float32))


@pytest.mark.parametrize("dtype", [*FLOATS, "complex64", "complex128", "int32"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 7), (7, 3)),
        ((7,), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 4, 5, 7), (7,)),
        ((3, 1, 5, 7), (2, 7, 3)),
        ((193, 200), (200, 257)),
        ((4, 0), (0, 3)),
        ((0, 5, 7), (7, 3)),
    ],
)
def test_matmul_equals_numpys(gpu, dtype, left, right):
    a, b = sample(dtype, left), sample(dtype, right, 1)
    wide = np.result_type(a.dtype, np.float64)
    expected = a.astype(wide) @ b.astype(wide)
    result = gpu.matmul(a, b)
    assert (result.dtype, result.shape) == (dtype, expected.shape)
    bound = TOLERANCES.get(dtype, 1e-14) * abs(expected).max(initial=0)
    np.testing.assert_allclose(result.astype(wide), expected, 0, bound)


def test_matmul_takes_transposed_strided_and_misaligned_views(gpu):
    x = sample("float32", (3, 21, 21))
    resident = gpu.put(x)
    views = [
        lambda x: x[:, 1:9, 1:9],
        lambda x: x.swapaxes(1, 2)[:, :8, 3:11],
        lambda x: x[::-1, :16:2, :8],
    ]
    for left, right in itertools.product(views, views):
        result = (left(resident) @ right(resident)).numpy()
        np.testing.assert_allclose(result, left(x) @ right(x), atol=2e-5)


def test_operators_on_remote_tensors_give_remote_tensors(gpu):
    def arithmetic(x, y):
        z = 1 - x / 2 + (3.0 * -y) ** 2 % 5 // 1 + 2**x - abs(x @ y.T).mean()
        return np.exp(np.where((x < y) & ~(x == 0) | (x >= 1), z, np.ones(3, np.float32) - x) / 9)

    x, y = sample("float32", (2, 3)), sample("float32", (2, 3), 1)
    result = arithmetic(gpu.put(x), gpu.put(y))
    assert isinstance(result, kw.RemoteTensor)
    assert_matches(result.numpy(), arithmetic(x, y), slack=4)
    assert float(result.max()) == result.numpy().max()
    assert bool(result.min() > 0)
    assert f"{result.max():.3f}" == f"{result.numpy().max():.3f}"


def test_numpys_other_calls_fetch_a_remote_tensor_and_refuse_a_traced_value(gpu):
    x = sample("float32", (2, 3))
    for call in [
        np.cbrt,
        np.var,
        np.add.reduce,
        lambda x: np.sum(x, dtype=float),
        lambda x: np.pad(x, 1, "edge"),
        lambda x: np.where(x > 0),
    ]:
        np.testing.assert_array_equal(call(gpu.put(x)), call(x))
        with pytest.raises(
            kw.InvalidArgument, match="no operation of a program does what this call"
        ):
            gpu.program(call)(x)


def test_a_value_equals_its_maximum_whichever_is_stored(gpu):
    def compare(x):
        largest = (scaled := x * 1.1).max(-1, keepdims=True)
        return scaled == largest, largest

    for dtype in "float16", "bfloat16":
        x = sample(dtype, (9, 4))
        assert gpu.program(compare)(x)[0].any(-1).all()
        assert gpu.value_and_grad(lambda x: (x * 1.1).max())(x)[1].sum() == np.array(1.1, dtype)


def test_work_that_takes_no_memory_is_bounded_too(start):
    gpu = start("--streams=1")
    total = gpu.program(lambda count: gpu.arange(count).astype(float).sin().sum())
    with pytest.raises(kw.ResourceExhausted, match=r"^step 3 \(reduce\): .* limit is 2\^39"):
        total(2**40)
    if gpu.info().backend == "cpu":
        with pytest.raises(kw.DeadlineExceeded):
            total(2**36, timeout=0.3)
    assert gpu.add(1, [2], timeout=60).tolist() == [3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda gpu, x: gpu.add(x, np.zeros(2)), r"shapes \[2, 3\] and \[2\] do not broadcast"),
        (lambda gpu, x: gpu.add(x), "there are 1 inputs, but add takes 2"),
        (lambda gpu, x: gpu.less(x, 1j), "less does not take complex128"),
        (lambda gpu, x: gpu.bitwise_and(x, x), "bitwise_and does not take float64"),
        (lambda gpu, x: gpu.power([2], -1), "negative power"),
        (lambda gpu, x: gpu.sum(x, 2), r"axis is 2, but the input has shape \[2, 3\]"),
        (lambda gpu, x: gpu.sum(x, (1, -1)), "axis 1 is named twice"),
        (lambda gpu, x: gpu.reshape(x, (4, -1)), r"cannot be reshaped to \[4, -1\]"),
        (lambda gpu, x: gpu.concatenate([x, x.T]), r"input 1 has shape \[3, 2\]"),
        (lambda gpu, x: gpu.pad(x, -1), "a width is -1"),
        (lambda gpu, x: gpu.matmul(x, x), "their inner sizes must be equal"),
        (lambda gpu, x: gpu.take(x, [0, 3], 1), r"indices\[1\] is 3, but the axis has size 3"),
        (lambda gpu, x: gpu.put(x)[[0], [3]], r"indices\[0\] is 3, but the axis has size 3"),
        (lambda gpu, x: gpu.take(x, [[-7]]), r"indices\[0, 0\] is -7"),
        (lambda gpu, x: gpu.take(x, np.array([2**64 - 1], np.uint64)), r"indices\[0\] is 922"),
        (lambda gpu, x: gpu.take(x, [True]), "indices is bool, but must be integers"),
        (lambda gpu, x: gpu.write_rows(x, [2], 0), r"indices\[0\] is 2, but table has 2 rows"),
        (lambda gpu, x: gpu.softmax([1]), "x is int64, but must be float16"),
        (lambda gpu, x: gpu.layer_norm(x, x), r"weight has shape \[2, 3\]"),
        (lambda gpu, x: gpu.zeros((2**30, 2**30)), r"more than 2\^40 elements"),
        (lambda gpu, x: gpu.zeros(2.5), "shape is 2.5, but must be integers"),
        (lambda gpu, x: gpu.arange(0, 5, 0), "step is 0"),
    ],
)
def test_bad_operands_are_named(gpu, call, message):
    with pytest.raises(kw.InvalidArgument, match=message):
        call(gpu, np.zeros((2, 3)))
    assert gpu.add(1, [2]).tolist() == [3]


@pytest.mark.large
def test_more_than_two_to_the_31_elements(gpu):
    rows = 2**21 + 1

    @gpu.program
    def ends(row):
        table = (gpu.arange(rows) % 3).astype(np.int8)[:, None] + row
        return table[-1], gpu.take(table, [-2], 0)[0]

    row = (np.arange(1024) % 100).astype(np.int8)
    last, before = ends(row)
    np.testing.assert_array_equal([last, before], [row + (rows - 1) % 3, row + (rows - 2) % 3])
