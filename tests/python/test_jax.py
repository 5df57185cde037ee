"""kernelwire.jax."""

import dataclasses
import os

# The server has the GPU.
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.sparse import linalg
from jax.test_util import check_grads

import kernelwire as kw
import kernelwire.jax as kwj
from framework_cases import cases
from support import eventually, metric, used_bytes

jax.config.update("jax_enable_x64", True)


@pytest.mark.parametrize("name", cases())
def test_an_operation_passes_check_grads_and_works_under_jit_and_vmap(gpu, name):
    case = cases()[name]
    function = case.on(kwj, gpu=gpu)
    # Forward mode needs a rule for the backward step, which attention's has not.
    modes = ["rev"] if "attention" in name else ["fwd", "rev"]
    tolerance = dict.fromkeys(("atol", "rtol"), 10 * case.tolerance)
    check_grads(function, case.variables, case.order, modes, eps=case.step, **tolerance)

    first, *rest = case.variables
    batch = np.stack([first, first / 2], axis=-1)
    mapped = jax.jit(jax.vmap(function, (-1, *[None] * len(rest))))
    expected = [case.on(gpu)(each, *rest) for each in (first, first / 2)]
    np.testing.assert_allclose(mapped(batch, *rest), expected, 1e-6)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_an_unused_result_is_not_differentiated(gpu, transform):
    def halve_twice(x):
        return gpu.loop(lambda x: x / 2, x, 2)[0]

    wrapped = kwj.wrap(lambda x: (x > 0, x.sqrt(), (x * x).sum(), halve_twice(x)), gpu)
    gradient = transform(jax.grad(lambda x: wrapped(x)[2]))(jnp.array([0.0, 3.0]))
    assert gradient.tolist() == [0, 6]

    q = np.random.default_rng(0).random((1, 2, 4, 8), np.float32)
    with_stats = jax.grad(lambda q: kwj.attention(q, q, q, return_stats=True, gpu=gpu)[0].sum())
    expected = gpu.grad(lambda q: gpu.attention(q, q, q).sum())(q)
    np.testing.assert_allclose(transform(with_stats)(q), expected, 1e-5)


def test_a_program_equals_jaxs_own_function_under_each_transformation(gpu):
    def model(library, weights, z):
        return (library.abs(library.exp(z * weights["w"]) + weights["b"]) ** 2).sum()

    ours = kwj.wrap(lambda *arguments: model(np, *arguments), gpu)
    weights = {"w": jnp.array([0.3 + 0.2j, -0.1j]), "b": jnp.array(0.5)}
    zs = jnp.array([[1.0, 2.0], [0.5, -1.0], [0.0, 3.0]])
    for transform in (
        lambda f: jax.jit(jax.vmap(jax.value_and_grad(f), (None, 0))),
        lambda f: jax.grad(lambda *arguments: jax.vmap(f, (None, 0))(*arguments).sum(), (0, 1)),
        lambda f: lambda weights, zs: jax.hessian(f, 1)(weights, zs[0]),
        lambda f: lambda weights, zs: jax.grad(jax.checkpoint(f))(weights, zs[1]),
    ):
        results = (transform(f)(weights, zs) for f in (ours, lambda *x: model(jnp, *x)))
        jax.tree.map(np.testing.assert_allclose, *results)


def test_scans_branches_and_maps_of_any_size_equal_jaxs_own(gpu):
    def step(library, w, x, count):
        return library.tanh(x * w) * count.astype(x.dtype), count + 1

    def scanned(f, w, xs):
        def body(carry, x):
            return f(carry[0], x, carry[1]), None

        return jax.lax.scan(body, (w, jnp.array(1)), xs)[0][0].sum()

    def branched(f, w, x):
        return jax.lax.cond(x[0] > 0, lambda: f(w, x, one)[0], lambda: 2 * w).sum()

    def mapped(f):
        return jax.vmap(lambda x: f(w, x, one))

    ours = kwj.wrap(lambda *arguments: step(np, *arguments), gpu)
    w, one = jnp.array([0.3, -0.7]), np.array(1)
    xs = jnp.sin(jnp.arange(70.0)).reshape(35, 2)
    for transform in (
        lambda f: jax.grad(scanned, (1, 2))(f, w, xs[:3]),
        lambda f: jax.vmap(jax.grad(lambda x: branched(f, w, x)))(xs[:4]),
        lambda f: (mapped(f)(xs), mapped(f)(xs[:0]), jax.vmap(mapped(f))(xs[:6].reshape(2, 3, 2))),
        lambda f: jax.jacrev(lambda w: f(w, xs[1], one)[0])(w),
        lambda f: jax.grad(lambda w: f(w, xs[1], one)[0].sum())(np.float64(2)),
    ):
        results = (transform(f) for f in (ours, lambda *x: step(jnp, *x)))
        jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=1e-12, strict=True), *results)


def test_a_modest_batch_is_one_job_each_way_and_keeps_nothing(start):
    gpu = start()
    xs = jnp.arange(24.0).reshape(8, 3)
    _, gradients = jax.vmap(jax.value_and_grad(kwj.wrap(lambda x: (x * x).sum(), gpu)))(xs)
    np.testing.assert_allclose(gradients, 2 * xs)
    assert metric(gpu, "jobs_total") == 2
    assert used_bytes(gpu) == 0


def test_options_may_be_lists_under_jit(gpu):
    points, strengths = cases()["nufft1"].variables
    result = jax.jit(lambda x: kwj.nufft1(x, strengths, [4, 3], np.array(1e-9), gpu=gpu))(points)
    np.testing.assert_allclose(result, gpu.nufft1(points, strengths, (4, 3), 1e-9))


def test_the_numbers_in_a_list_are_static(gpu):
    wrapped = kwj.wrap(lambda x, shape, factors: x.reshape(shape) * factors[0], gpu)
    result = jax.jit(lambda x: wrapped(x, [2, 2], [0.5, 2.0]))(jnp.ones(4, jnp.float32))
    np.testing.assert_array_equal(result, np.full((2, 2), 0.5, np.float32), strict=True)


def test_a_registered_class_is_a_nest_and_another_is_refused(gpu):
    @dataclasses.dataclass(frozen=True)
    class Layer:
        weights: object
        power: int

    def loss(layer):
        return (layer.weights["inner"].weights ** layer.power).sum()

    def layer(power):
        return Layer({"inner": Layer(jnp.array([1.0, 2.0]), 0), "bias": None}, power)

    wrapped = kwj.wrap(gpu.program(loss, dynamic=["layer"]))
    with pytest.raises(kw.InvalidArgument, match=r"a Layer is no tensor.*no hash"):
        wrapped(layer(2))
    jax.tree_util.register_dataclass(Layer, ["weights"], ["power"])
    for gradient in jax.grad(wrapped), jax.jit(jax.grad(wrapped)):
        assert gradient(layer(2)).weights["inner"].weights.tolist() == [2, 4]
        assert gradient(layer(3)).weights["inner"].weights.tolist() == [3, 12]


def test_a_linear_function_has_jaxs_own_transpose(gpu):
    def linear(library, w, z, x):
        return w * z[::-1] + library.conj(z) * 2j + x, (w * z).real.sum(), w * w

    def transposed(f, *primals):
        return lambda cotangent: jax.linear_transpose(f, *primals)(cotangent)

    def of_z(f):
        return lambda z: f(w, z, jnp.zeros(2))[0]

    ours = kwj.wrap(lambda *arguments: linear(np, *arguments), gpu)
    w, z, x = jnp.array([1 + 2j, -3j]), jnp.array([0.5 - 1j, 2 + 1j]), jnp.ones(2)
    zs = jnp.stack([z, w])
    for transform in (
        lambda f: transposed(lambda z, x: f(w, z, x)[:2], z, x)((z, 3.0)),
        lambda f: transposed(lambda z: transposed(of_z(f), z)(z)[0], z)(w),
        lambda f: jax.jit(transposed(jax.vmap(of_z(f)), zs))(zs),
        lambda f: transposed(lambda z: jax.jvp(lambda w: f(w, z, x)[0], (w,), (w,))[1], z)(z),
    ):
        results = (transform(f) for f in (ours, lambda *x: linear(jnp, *x)))
        jax.tree.map(lambda *x: np.testing.assert_allclose(*x, strict=True), *results)


@pytest.mark.parametrize("solver", [linalg.gmres, linalg.bicgstab, linalg.cg])
def test_a_solver_inverts_a_nufft_and_has_its_gradient(gpu, solver):
    def normal(points, modes):
        return gpu.nufft1(points, gpu.nufft2(points, modes, 1e-12), 3, 1e-12) + modes

    def solved(points, b):
        return solver(lambda modes: wrapped(points, modes), b, tol=1e-10)[0]

    def exact(points, b):
        matrix = jnp.exp(-1j * points * jnp.arange(-1, 2))
        return jnp.linalg.solve(matrix.conj().T @ matrix + jnp.eye(3), b)

    wrapped = kwj.wrap(normal, gpu)
    points, b = jnp.array([[-2.0], [0.3], [1.0], [2.5]]), jnp.array([1, 2j, 3 - 1j])
    results = (
        jax.value_and_grad(lambda *x, f=f: jnp.abs(f(*x)).sum(), (0, 1))(points, b)
        for f in (solved, exact)
    )
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=1e-8), *results)


def test_backward_sends_no_input_again_and_then_frees_them(start):
    gpu = start()
    square = kwj.wrap(lambda x: (x * x).sum(), gpu)
    x = jnp.linspace(0, 1, 50_000)
    np.testing.assert_allclose(jax.jit(jax.grad(square))(x), 2 * x)
    assert x.nbytes <= metric(gpu, "transferred_bytes_total", direction="upload") < x.nbytes + 1000
    eventually(lambda: used_bytes(gpu) == 0)


def test_a_pullback_works_again_and_those_never_called_hold_bounded_memory(start, monkeypatch):
    gpu = start()
    square = kwj.wrap(lambda x: (x * x).sum(), gpu)
    x = jnp.ones(4096)
    pullbacks = [jax.vjp(square, x * number)[1] for number in range(80)]
    eventually(lambda: used_bytes(gpu) == 64 * x.nbytes)
    for number in 1, 79, 79:
        np.testing.assert_allclose(pullbacks[number](1.0)[0], 2 * number * x)
    monkeypatch.setattr(kwj, "_MAX_WAITING_BYTES", 3 * x.nbytes)
    jax.vjp(square, x)
    eventually(lambda: used_bytes(gpu) == 3 * x.nbytes)


def test_results_have_jaxs_own_dtypes_without_x64(gpu):
    with jax.enable_x64(False):
        count = kwj.wrap(lambda x: ((x > 0).sum(), x + x), gpu)
        x = jnp.array([1, -2], jnp.bfloat16)
        for positive, doubled in count(x), jax.jit(count)(x):
            assert (positive.dtype, doubled.dtype) == (jnp.int32, jnp.bfloat16)
            assert (positive, doubled.tolist()) == (1, [2, -4])
        widened = kwj.wrap(lambda x: (x * np.arange(2.0)).sum(), gpu)
        assert jax.grad(widened)(jnp.ones(2)).tolist() == [0, 1]
        assert jax.jacfwd(widened)(jnp.ones(2)).tolist() == [0, 1]


def test_a_wrong_shape_is_refused_while_jit_traces(gpu):
    with pytest.raises(kw.InvalidArgument, match="table has shape"):
        jax.jit(lambda table: kwj.gather_reduce(table, [[0]], gpu=gpu))(jnp.ones(3))
