"""Gradients against finite differences in float64."""

import functools

import numpy as np
import pytest

import kernelwire as kw
from random_programs import random_program


def slopes(function, arguments, position, step=1e-5):
    """Return the gradient of a real scalar by central differences, as df/dx + i df/dy."""
    x = np.asarray(arguments[position])
    gradient = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        for direction in (1, 1j) if np.iscomplexobj(x) else (1,):
            ends = []
            for sign in 1, -1:
                moved = x.copy()
                moved[index] += sign * step * direction
                ends.append(function(*arguments[:position], moved, *arguments[position + 1 :]))
            gradient[index] += direction * (ends[0] - ends[1]) / (2 * step)
    return gradient


def scalar_of(result):
    weights = np.cos(np.arange(np.prod(result.shape, dtype=int)) + 1.0).reshape(result.shape)
    return (result * weights * (1 + 0.5j)).real.sum()


def check(gpu, function, *arguments, tolerance=1e-7):
    """Compare the first and second derivatives of a function with differences."""
    positions = tuple(range(len(arguments)))
    first = gpu.program(lambda *given: scalar_of(function(*given)))

    @gpu.program
    def second(*given):
        return sum(
            scalar_of(np.sin(each.real) + each) for each in gpu.grad(first, positions)(*given)
        )

    for scalar in first, second:
        gradients = gpu.grad(scalar, positions)(*arguments)
        for position, gradient in enumerate(gradients):
            assert gradient.dtype == arguments[position].dtype
            expected = slopes(scalar, arguments, position)
            np.testing.assert_allclose(gradient, expected, 0, tolerance * (1 + abs(expected).max()))


def normal(*shape, seed=0, complexes=False):
    rng = np.random.default_rng(seed)
    return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if complexes else 0)


@pytest.mark.parametrize("seed", range(25))
def test_random_programs_have_numpys_finite_differences(gpu, seed):
    function, arguments = random_program(seed, 25)

    def loss(*given):
        return sum(scalar_of(each) for each in function(*given))

    value, gradients = gpu.value_and_grad(loss, (0, 1, 2))(*arguments)
    assert value == pytest.approx(loss(*arguments), rel=1e-11, abs=1e-11)
    for position, gradient in enumerate(gradients):
        np.testing.assert_allclose(gradient, slopes(loss, arguments, position), 1e-6, 1e-7)


@pytest.mark.parametrize(
    "names",
    [
        "negative abs square sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tan",
        "arcsin arccos arctan sinh cosh tanh erf floor sign",
        "relu sigmoid silu gelu softplus real imag conj",
    ],
)
def test_functions_of_one_operand(gpu, names):
    x = np.array([[0.3, 0.7]] * len(names.split()))
    check(gpu, lambda x: gpu.stack([getattr(gpu, n)(x[i]) for i, n in enumerate(names.split())]), x)


def test_functions_of_two_operands_sum_over_what_was_broadcast(gpu):
    names = "add subtract multiply divide remainder power maximum minimum arctan2 hypot complex"
    x, y = np.array([[0.4], [1.7]]), np.array([0.9, 0.3, 2.2])
    check(
        gpu,
        lambda x, y: gpu.stack([getattr(gpu, name)(x, y) for name in names.split()]),
        x,
        y,
        tolerance=1e-6,
    )


def test_complex_functions(gpu):
    def functions(z, w):
        unary = [np.sqrt, np.exp, np.log, np.sin, np.cos, np.abs, np.angle, np.conj]
        return gpu.stack([*(f(z) for f in unary), z * w, z / w, z**w, z**3, z * gpu.vdot(z, w)])

    z = np.array([0.5 + 0.8j, -0.7 + 0.4j, 1.2j, -0.6 - 0.9j])
    check(gpu, functions, z, np.array([1 - 0.5j, 0.3 + 0.9j, 0.7, -0.8j]), tolerance=1e-6)


@pytest.mark.parametrize("complexes", [False, True])
def test_products_indexing_and_writing(gpu, complexes):
    def function(a, b):
        product = a @ b
        rows = gpu.write_rows(product[0], [2, 0, -1], product[1] * a[0, :, :1])
        return gpu.take(rows, [[1, 0], [-1, 1]], 1) * gpu.take(b, [3, 3])

    check(gpu, function, normal(2, 3, 2, complexes=complexes) / 2, normal(2, 2, seed=1) / 2)


def test_reductions_and_normalisations(gpu):
    def function(x, weight, bias):
        return x.layer_norm(weight, bias).softmax(0) * x.max(1, keepdims=True) + x.min() * x.mean(0)

    check(gpu, function, normal(3, 4), normal(4, seed=1), normal(4, seed=2))


@pytest.mark.parametrize("modeord", [0, 1])
@pytest.mark.parametrize(
    ("points", "batch", "modes"),
    [((3, 1), (), (5,)), ((2, 2), (2,), (3, 2)), ((2, 1, 3), (2, 1), (2, 1, 3))],
)
def test_nuffts_by_their_data_and_their_points(gpu, points, batch, modes, modeord):
    options = {"eps": 1e-13, "modeord": modeord}
    x = normal(*points)
    strengths = normal(*batch, points[-2], seed=1, complexes=True) / 2
    image = normal(*batch, *modes, seed=2, complexes=True) / 4
    check(gpu, lambda x, c: gpu.nufft1(x, c, modes, **options), x, strengths, tolerance=1e-6)
    check(gpu, lambda x, f: gpu.nufft2(x, f, isign=1, **options), x, image, tolerance=1e-6)


@pytest.mark.parametrize(
    ("sets", "batch", "dimensions", "bound"), [((), (), 1, 40), ((2,), (2, 1), 2, None)]
)
def test_type_3_by_its_points_strengths_and_targets(gpu, sets, batch, dimensions, bound):
    x, t = normal(*sets, 3, dimensions) / 2, normal(*sets, 2, dimensions, seed=2) / 2
    strengths = normal(*batch, 3, seed=1, complexes=True) / 2
    check(gpu, lambda x, c, t: gpu.nufft3(x, c, t, 1e-13, -1, bound), x, strengths, t)


@pytest.mark.parametrize(
    ("sets", "batch", "coils"), [((), (), (2,)), ((2,), (2, 2), (2,)), ((2,), (2, 1), (2, 2))]
)
def test_coil_maps_and_weights(gpu, sets, batch, coils):
    x, weights = normal(*sets, 2, 1), normal(*sets, 2, seed=3) / 2
    samples = normal(*batch, 2, 2, seed=1, complexes=True) / 2
    image = normal(*batch, 3, seed=2, complexes=True) / 2
    maps = normal(*coils, 3, seed=4, complexes=True) / 2
    for transform, data in (functools.partial(gpu.nufft1, n_modes=3), samples), (gpu.nufft2, image):

        def weighted(x, data, maps, weights, transform=transform):
            return transform(x, data, eps=1e-13, smaps=maps, weights=weights)

        check(gpu, weighted, x, data, maps, weights, tolerance=1e-6)

    def normal_operator(x, image, maps, weights):
        kernel = gpu.toeplitz_kernel(x, 3, 1e-13, weights=weights)
        return gpu.toeplitz_normal(kernel, image, smaps=maps)

    check(gpu, normal_operator, x, image, maps, weights, tolerance=1e-6)


@pytest.mark.parametrize("modeord", [0, 1])
def test_the_toeplitz_operator_by_its_kernel(gpu, modeord):
    image = normal(3, 2, complexes=True) / 4
    check(gpu, lambda kernel: gpu.toeplitz_normal(kernel, image, modeord), normal(1, 6, 4) / 4)


def test_spreading_alone_by_its_strengths_but_not_its_points(gpu):
    x, strengths = normal(3, 1), normal(3, complexes=True)
    check(gpu, lambda c: gpu.nufft1(x, c, 16, spread_only=True), strengths)
    with pytest.raises(kw.Unimplemented, match="with respect to points"):
        gpu.grad(lambda x: gpu.nufft1(x, strengths, 16, spread_only=True).real.sum())(x)


def test_gradients_at_the_edges_of_smoothness(gpu):
    zero = np.zeros(2)
    assert gpu.grad(lambda z: (abs(z) ** 2).sum())(zero + 0j).tolist() == [0, 0]
    assert gpu.grad(lambda x: x.relu().sum() + (x**2.5).sum())(zero).tolist() == [0, 0]
    assert gpu.grad(lambda x: x.max())(zero).tolist() == [0.5, 0.5]
    huge = np.array([-1000.0, 1000.0])
    assert gpu.grad(lambda x: (x.softplus() + x.silu() + x.sigmoid()).sum())(huge).tolist() == [
        0,
        2,
    ]
    # The maximum of rounded values must still be found among them.
    x = np.array([1.01, 3.03, 2.02], kw.bfloat16)
    assert gpu.grad(lambda x: (x * x).max())(x).tolist() == [0, 2 * x[1], 0]


def test_the_gradient_of_a_negative_power_is_finite_wherever_it_fits(gpu):
    x = np.float32([0.02, 1, 100, 1e7])
    expected = (-12 * x.astype(float) ** -13).astype(np.float32)
    np.testing.assert_allclose(gpu.grad(lambda x: (x**-12).sum())(x), expected, 1e-5)


def test_a_thousand_repeats_of_one_index_add_up_in_float32(gpu):
    table = np.ones((2, 3), kw.bfloat16)
    gradient = gpu.grad(lambda table: table[np.zeros(4096, int)].sum())(table)
    assert gradient.tolist() == [[4096] * 3, [0] * 3]


def test_nested_arguments_auxiliary_results_and_floats(gpu):
    def loss(parameters, x, power):
        hidden = x @ parameters["w"] + parameters["b"][0]
        return (hidden**power).sum() * gpu.stop_gradient(parameters["b"][1]), hidden

    parameters, x = {"w": normal(3, 2), "b": (normal(2), 3.0)}, normal(4, 3)
    (value, hidden), gradient = gpu.value_and_grad(loss, has_aux=True)(parameters, x, 2)
    assert value == pytest.approx(3 * (hidden**2).sum())
    np.testing.assert_allclose(gradient["w"], 6 * x.T @ hidden)
    np.testing.assert_allclose(gradient["b"][0], 6 * hidden.sum(0))
    assert gradient["b"][1] == 0
    assert gpu.grad(gpu.grad(gpu.grad(lambda t: t**5)))(2.0) == 240


def test_an_argument_that_is_also_captured_counts_once(gpu):
    outer = gpu.program(lambda x: gpu.grad(lambda y: (x * y).sum())(x))
    assert outer(np.array([3.0])).tolist() == [3]


def test_vjp_pulls_any_cotangent_back(gpu):
    a, x, g = normal(3, 2), normal(2, seed=1), normal(3, seed=2)
    result, pullback = gpu.vjp(lambda a, x: {"y": a @ x, "norm": x @ x}, a, x)
    np.testing.assert_allclose(result["y"], a @ x)
    original, a[:] = a.copy(), 0
    by_a, by_x = pullback({"norm": 1.0, "y": g})
    np.testing.assert_allclose(by_a, np.outer(g, x))
    np.testing.assert_allclose(by_x, original.T @ g + 2 * x)
    with pytest.raises(kw.InvalidArgument, match=r"cotangent 0 is float64 \[2\], but its result"):
        pullback({"y": x, "norm": 1.0})


def test_a_pullback_is_of_the_function_that_gave_the_result(gpu):
    rng, ones, layers = np.random.default_rng(0), np.ones(16), []
    for factor in 2, 3:
        weights = factor * ones
        layers.append(gpu.vjp(lambda x: x * weights * (rng.random(16) > 0.5), ones))  # noqa: B023
    weights += 5
    for factor, (result, pullback) in zip((2, 3), layers, strict=True):
        assert set(result) == {0, factor}
        np.testing.assert_array_equal(pullback(ones)[0], result)


def test_vjp_of_a_traced_program_takes_nests_scalars_and_resident_tensors(gpu):
    x, weights, resident = normal(4), np.full(4, 2.0), gpu.put(np.full(4, 3.0))

    @gpu.program(dynamic=["pair"])
    def program(scale, pair):
        return scale * pair[0] * pair[1] * weights * resident / pair[0].shape[0]

    program(0.5, (x, x))
    weights += 5
    result, pullback = gpu.vjp(program, 0.5, (x, gpu.put(x)))
    np.testing.assert_allclose(result, 0.75 * x * x)
    by_scale, by_pair = pullback(np.ones(4))
    np.testing.assert_allclose(by_scale, 1.5 * x @ x)
    np.testing.assert_allclose(by_pair, [0.75 * x] * 2)
    assert program.trace_count == 1


def test_an_operation_with_no_rule_says_so_by_name(gpu):
    def attend(q):
        bias, stats = np.zeros((1, 1, 1, 2, 2), np.float32), np.zeros((1, 1, 1, 2), np.float32)
        return gpu.triangle_attention_backward(q, q, stats, stats, q, q, q, bias, scale=0)[2].sum()

    q = np.ones((1, 1, 1, 2, 8), np.float32)
    with pytest.raises(
        kw.Unimplemented, match=r"\(triangle_attention_backward\): .* no derivative rule\n.*attend"
    ):
        gpu.grad(attend)(q)
    with pytest.raises(kw.Unimplemented, match=r"\(loop\): the operation has no derivative rule"):
        gpu.grad(lambda x: gpu.loop(lambda c: c * x, 1.0, 3)[0])(2.0)
    slope = gpu.grad(lambda q: gpu.attention(q, q, q).sum())
    with pytest.raises(kw.Unimplemented, match="attention_backward has no derivative rule"):
        gpu.grad(lambda q: slope(q).sum())(q[0])
    # It needs none where the gradient does not pass through it.
    assert gpu.grad(lambda x: x * attend(q))(2.0) == 32


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda x: x, np.zeros(2), r"the result is float64 \[2\], but must be a real scalar"),
        (lambda x: x.sum() * 1j, np.zeros(2), "the result is complex128"),
        (lambda x: (x.sum(), x.sum()), np.zeros(2), "must return one real scalar"),
        (lambda x: x.sum() / 2, np.zeros(2, int), "only floats and complex numbers have gradients"),
    ],
)
def test_what_has_no_gradient_is_refused(gpu, function, argument, message):
    with pytest.raises(kw.InvalidArgument, match=message):
        gpu.grad(function)(argument)
