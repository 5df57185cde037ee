"""The Fourier transforms against NumPy's in float64."""

import numpy as np
import pytest

import kernelwire as kw
from problems.common import relative_error
from test_glue import sample
from test_gradients import check, normal

NAMES = ["fft", "ifft", "rfft", "irfft"]


def compare(gpu, name, x, axes=None, norm="backward", n=None):
    """The spectra are random, so irfft must also ignore what NumPy's does."""
    values = np.asarray(x)
    single = values.dtype.name in ("float16", "bfloat16", "float32", "complex64")
    values = values.astype(complex if np.iscomplexobj(values) else float)
    listed = range(values.ndim) if axes is None else np.atleast_1d(axes).tolist()
    sizes = None if n is None else [*(values.shape[axis] for axis in listed[:-1]), n]
    expected = getattr(np.fft, f"{name}n")(values, sizes, listed, norm)
    result = getattr(gpu, name)(x, axes, norm, **({} if n is None else {"n": n}))
    assert result.dtype.kind == expected.dtype.kind
    assert result.itemsize == expected.itemsize // (2 if single else 1)
    assert relative_error(result, expected) < (1e-6 if single else 1e-14), (values.shape, axes, n)


def data(name, shape, bits=32):
    return sample(f"float{bits}" if name == "rfft" else f"complex{2 * bits}", shape)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("bits", [32, 64])
def test_any_length_has_full_accuracy(gpu, name, bits):
    # The largest is a prime, at which a quadratic method would take minutes.
    for n in [
        *range(1, 18),
        49,
        60,
        127,
        1000,
        1024,
        2 * 1009,
        65_537,
    ]:
        x = data(name, (3, n // 2 + 1 if name == "irfft" else n), bits)
        compare(gpu, name, x, -1, n=n if name == "irfft" else None)


@pytest.mark.parametrize("name", NAMES)
def test_random_shapes_axes_and_norms(gpu, name):
    rng = np.random.default_rng(NAMES.index(name))
    for _ in range(40):
        shape = rng.choice([1, 2, 3, 4, 7, 10], rng.integers(1, 6))
        axes = rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)]
        axes -= len(shape) * rng.integers(0, 2, len(axes))
        n = int(rng.integers(1, 12)) if name == "irfft" else None
        norm = str(rng.choice(["backward", "ortho", "forward"]))
        compare(gpu, name, data(name, shape, 64), axes, norm, n)


@pytest.mark.parametrize("name", NAMES)
def test_all_axes_are_transformed_by_default(gpu, name):
    compare(gpu, name, data(name, (3, 4, 2, 5, 6)))


@pytest.mark.parametrize("name", NAMES)
def test_a_new_count_of_rows_needs_no_new_plan(gpu, name):
    for number, rows in enumerate([16, 17, 37, 255, 1001, 1002]):
        compare(gpu, name, data(name, (rows, 15)), 1, n=29 if name == "irfft" else None)
        assert number == 0 or gpu.last_timing.compile == 0


@pytest.mark.parametrize("name", NAMES)
def test_views_are_taken_and_left_as_they_were(gpu, name):
    x = data(name, (6, 9))
    resident = gpu.put(x)
    for view in resident, resident[1:], resident.T, resident[::-2, 1:]:
        compare(gpu, name, view)
    np.testing.assert_array_equal(resident.numpy(), x)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float16", "bfloat16", "float64"])
def test_other_dtypes_are_widened(gpu, dtype):
    for name in NAMES:
        compare(gpu, name, sample(dtype, (4, 6)))


def test_an_empty_batch_gives_an_empty_result(gpu):
    for name, size in zip(NAMES, [6, 6, 4, 10], strict=True):
        assert getattr(gpu, name)(np.ones((0, 6)), 1).shape == (0, size)


def test_numpys_functions_run_on_the_server(gpu):
    x = normal(4, 6)
    for function in np.fft.fft, np.fft.irfft, np.fft.rfftn, np.fft.ifft2:
        result = function(gpu.put(x), norm="ortho")
        assert isinstance(result, kw.RemoteTensor)
        assert relative_error(result, function(x, norm="ortho")) < 1e-14


@pytest.mark.parametrize(
    ("name", "shape", "keywords"),
    [
        ("fft", (3, 2), {"axes": 0}),
        ("ifft", (2, 3), {"norm": "ortho"}),
        ("rfft", (3, 4), {}),
        ("rfft", (5, 2), {"axes": 0}),
        ("irfft", (3, 3), {}),
        ("irfft", (2, 2), {"axes": (1, 0), "n": 5}),
    ],
)
def test_gradients_equal_finite_differences(gpu, name, shape, keywords):
    x = normal(*shape, complexes=name != "rfft")
    check(gpu, lambda x: getattr(gpu, name)(x, **keywords) ** 2 / 16, x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda gpu, x: gpu.fft(x, 2), r"axis is 2, but the input has shape \[2, 1\]"),
        (lambda gpu, x: gpu.fft(x, (0, -2)), "axis 0 is named twice"),
        (lambda gpu, x: gpu.fft(x, 0.5), "axes"),
        (lambda gpu, x: gpu.fft(x, norm="unit"), "must be one of 'backward', 'ortho', 'forward'"),
        (lambda gpu, x: gpu.fft(x[:0]), "along axis 0 has 0 points"),
        (lambda gpu, x: gpu.irfft(x), "along axis 1 has 0 points"),
        (lambda gpu, x: gpu.irfft(x, n=2**31), "must have from 1 to 1073741824"),
        (lambda gpu, x: gpu.rfft(x * 1j), "x is complex128, but must be real"),
        (lambda gpu, x: gpu.rfft(x, ()), "a real transform needs one"),
    ],
)
def test_bad_arguments_are_refused(gpu, call, message):
    with pytest.raises(kw.InvalidArgument, match=message):
        call(gpu, np.ones((2, 1)))
