"""Tracing, calling by handle, fusion, memory and dynamic axes."""

import asyncio
import collections
import concurrent.futures
import dataclasses
import gc
import sys

import numpy as np
import pytest

import kernelwire as kw
from random_programs import random_program
from support import Stub, metric, refusal, request, used_bytes

X = np.arange(12.0).reshape(4, 3)


def kernels(gpu):
    return sum(step.kernels for step in gpu.last_timing.steps)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_equal_numpys_results(gpu, seed):
    function, arguments = random_program(1000 + seed, 60)
    for result, expected in zip(
        gpu.program(function)(*arguments), function(*arguments), strict=True
    ):
        assert result.shape == expected.shape
        np.testing.assert_allclose(result, expected, 1e-11, 1e-11)


def test_arguments_and_results_may_be_nested(gpu):
    Pair = collections.namedtuple("Pair", "left right")

    @gpu.program
    def function(pair, layers, *rest, scale=1.0, mode="add", **more):
        total = sum(layer["w"] for layer in layers) + pair.left + pair.right + rest[0] + more["k"]
        return {"total": total * scale, "same": (pair.left, pair.left), "mode": [mode, None]}

    result = function(Pair(X, gpu.put(X)), [{"w": X}, {"w": [1, 2, 3]}], X.T.T, scale=2.0, k=X[0])
    np.testing.assert_array_equal(result["total"], 2 * (4 * X + [1, 2, 3] + X[0]))
    np.testing.assert_array_equal(result["same"], [X, X])
    assert result["mode"] == ["add", None]
    kept = function(Pair(X, X), [], X, k=X, keep=True, timeout=60, priority=1)
    np.testing.assert_array_equal(kept["total"].numpy(), 4 * X)


def test_floats_are_run_time_scalars_and_the_rest_is_static(gpu):
    @gpu.program
    def function(x, scale, repeats, name):
        for _ in range(repeats):
            x = getattr(gpu, name)(x, scale / 2)
        return x

    x = X.astype(np.float32)
    for scale in 2.0, 4.0, 1.0:
        result = function(x, scale, 2, "multiply")
        assert result.dtype == np.float32
        np.testing.assert_array_equal(result, x * scale**2 / 4)
    assert function.trace_count == 1
    np.testing.assert_array_equal(function(x, 2.0, np.int64(3), "add"), x + 3)
    function(X, 2.0, 3, "add")
    function(X[:2], 2.0, 3, "add")
    function(np.asfortranarray(X[:2]).astype(">f8"), 2.0, 3, "add")
    assert function.trace_count == 4
    assert gpu.program(lambda x, n: x + n)(np.int8([100]), np.int64(100)) == 200
    assert gpu.program(lambda a: gpu.full(2, a))(0.5).tolist() == [0.5, 0.5]


def test_a_captured_array_is_copied_and_uploaded_once(start):
    gpu = start()
    table = np.ones((1000, 100))
    function = gpu.program(lambda rows: gpu.take(table, rows, 0).sum() + table.shape[0])
    for count in 1, 1, 2, 3:
        assert function(np.zeros(count, int)) == 1000 + 100 * count
    assert table.nbytes <= metric(gpu, "transferred_bytes_total") < 1.1 * table.nbytes
    table[:] = 2
    assert function(np.zeros(1, int)) == 1100
    del function
    gc.collect()
    assert used_bytes(gpu) == 0
    assert metric(gpu, "handles") == 0


def test_a_call_is_one_job(start):
    gpu = start()
    inner = gpu.program(lambda x: gpu.gather_reduce(x, [[0, 1]]))
    outer = gpu.program(lambda x: inner(x * 2).T @ inner(x))
    for _ in range(3):
        np.testing.assert_array_equal(outer(X), 2 * np.outer(X[0] + X[1], X[0] + X[1]))
    assert metric(gpu, "jobs_total") == metric(gpu, "jobs_total", operation="program") == 3


def test_neighbouring_steps_fuse(gpu):
    x = np.linspace(-1, 1, 24).reshape(4, 6)
    gpu.program(lambda x, w: np.where(x > 0, np.tanh(x * w + 1), x.astype(np.float32).silu()))(
        x, x[0]
    )
    assert kernels(gpu) == 1
    gpu.program(lambda x: x * (x * x).mean(-1, keepdims=True).rsqrt())(x)
    assert kernels(gpu) == 1
    gpu.program(lambda z: (abs(np.exp(1j * z) * z) ** 2).sum())(x + 1j)
    assert kernels(gpu) == 1
    # One kernel stores both, and views and unused steps take none.
    gpu.program(lambda x: [(y := x.T[1:] + 1), np.sin(y), gpu.matmul(x, x.T)][:2])(x)
    assert kernels(gpu) == 1


def test_a_long_chain_is_split_into_kernels_of_bounded_size(gpu):
    def chain(x):
        for i in range(600):
            x = (x + i) * 0.5
        return x

    np.testing.assert_array_equal(gpu.program(chain)(X), chain(X))
    assert 2 <= kernels(gpu) <= 12
    many = [X + i for i in range(100)]
    np.testing.assert_array_equal(gpu.program(lambda xs: sum(xs))(many), sum(many))


def test_intermediates_share_memory(start):
    gpu = start("--device_memory_mib=128", "--pool_memory=true")

    @gpu.program
    def flips(x):
        for _ in range(50):
            x = x[::-1] + 1
        return x.sum()

    assert flips(gpu.zeros(2**21, keep=True)) == 50 * 2**21


def test_a_thousand_sizes_cause_no_new_trace_or_compile(start):
    gpu = start()
    rng = np.random.default_rng(0)
    table, weights = rng.standard_normal((9, 3)), rng.standard_normal((3, 5))

    def energy(table, rows, scales):
        hidden = np.tanh(table[rows] * scales[:, None]) @ weights
        flat = hidden.reshape(rows.shape[0] * hidden.shape[1])
        return (flat * flat).sum() / rows.shape[0] + hidden[1:].mean(0).max()

    function = gpu.value_and_grad(energy, dynamic={"rows": 0, 2: [0]})
    for count in range(3, 1003):
        arguments = table, rng.integers(9, size=count), rng.random(count)
        assert function(*arguments)[0] == pytest.approx(energy(*arguments), rel=1e-12)
        if count == 3:
            plans = metric(gpu, "cache_misses_total", cache="plan")
    assert function.trace_count == 1
    assert plans > 0
    assert metric(gpu, "cache_misses_total", cache="plan") == plans


def test_dynamic_sizes_reach_every_option_that_is_a_size(gpu):
    tp = kw.TensorProduct("1x0e", "1x0e", "1x0e", [(0, 0, 0, "uvu", False)])

    @gpu.program(dynamic=["x"])
    def function(x):
        n = x.shape[0]
        assert x.shape[1] == 1
        assert (x + 1).shape == x.shape
        nodes = gpu.arange(n)
        return (
            gpu.pad(x[: n // 2, 0], (n % 3, 0)),
            gpu.zeros((2 * n - 1, 2)),
            gpu.tensor_product(tp, x, x, senders=nodes, receivers=nodes + 1, num_nodes=n + 1),
            gpu.nufft1(x * 0, x[:, 0] + 0j, n, eps=1e-12) / n,
            x[n - 1],
            n,
        )

    for n in 4, 7, 1:
        x = np.arange(1.0, n + 1)[:, None]
        padded, zeros, squares, modes, last, count = function(x)
        assert padded.tolist() == [0] * (n % 3) + list(range(1, n // 2 + 1))
        assert zeros.shape == (2 * n - 1, 2)
        np.testing.assert_allclose(squares[:, 0], np.arange(n + 1.0) ** 2)
        np.testing.assert_allclose(modes, np.full(n, x.mean()))
        assert (last[0], count) == (n, n)
    assert function.trace_count == 1


def test_python_never_silently_keeps_a_dynamic_size(gpu):
    with pytest.raises(kw.InvalidArgument, match="cannot be a Python int"):
        gpu.program(lambda x: x / len(x), dynamic="x")(X)
    for function in lambda x: x / len(x + 1), lambda x: x if x.shape[0] > 3 else -x:
        program = gpu.program(function, dynamic="x")
        np.testing.assert_array_equal(program(X), function(X))
        with pytest.raises(kw.InvalidArgument, match=r"choose otherwise.*\n.*test_programs.py"):
            program(X[:2])


@pytest.mark.parametrize(
    "factor",
    [lambda size: 2 if size in {4, 8} else 3, lambda size: {4: 2}.get(size, 3), {4: 2}.__getitem__],
)
def test_a_size_that_is_looked_up_is_guarded_or_refused(gpu, factor):
    program = gpu.program(lambda x: x * factor((x + 1).shape[0]), dynamic="x")
    np.testing.assert_array_equal(program(np.ones(4)), [2] * 4)
    with pytest.raises(kw.InvalidArgument, match="choose otherwise"):
        program(np.ones(5))
    with pytest.raises(kw.InvalidArgument, match="cannot be a Python int"):
        gpu.program(lambda x: x * factor(x.shape[0]), dynamic="x")(np.ones(4))


@pytest.mark.parametrize("method", ["numpy", "item"])
def test_fetching_a_traced_value_is_explained(gpu, method):
    with pytest.raises(kw.InvalidArgument, match="not known while its program is traced"):
        gpu.program(lambda x: getattr(x, method)())(X)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_dataclass_of_arrays_is_refused_with_the_remedy(gpu, frozen):
    holder = dataclasses.make_dataclass("Holder", ["x"], frozen=frozen)(X)
    with pytest.raises(kw.InvalidArgument, match="put its arrays in a tuple or a dict"):
        gpu.program(lambda holder: holder.x + 1)(holder)


def test_errors_give_the_step_and_the_users_line(gpu):
    @gpu.program
    def function(x, rows):
        doubled = x * 2
        return doubled[rows] + x

    line = sys._getframe().f_lineno - 2
    place = rf'\n  File ".*test_programs.py", line {line}, in function\n    return doubled\[rows\]'
    with pytest.raises(kw.InvalidArgument, match=r"^step 2 \(elementwise\): shapes .*" + place):
        function(X, [0, 1])
    with pytest.raises(kw.InvalidArgument, match=r"^step 1 \(take\): indices\[3\] is 9.*" + place):
        function(X, [0, 1, 2, 9])
    with pytest.raises(kw.InvalidArgument, match=r"^step 0 \(matmul\).*\n.*\n.*\(x @ x\)"):
        gpu.program(lambda x: (x @ x).shape)(X)
    np.testing.assert_array_equal(function(X, [0, 1, 2, 3]), 3 * X)


def test_misuse_of_tracing_is_explained(gpu):
    with pytest.raises(kw.InvalidArgument, match="use `where`"):
        gpu.program(lambda x: x if x.sum() > 0 else -x)(X)
    leaked = []
    gpu.program(lambda x: leaked.append(x))(X)
    with pytest.raises(kw.InvalidArgument, match="only in the job that made it"):
        gpu.program(lambda x: x + leaked[0])(X)
    with pytest.raises(
        kw.InvalidArgument, match=r"dynamic names 'y', but the parameters are \['x'\]"
    ):
        gpu.program(lambda x: x, dynamic={"y": 0})
    with pytest.raises(kw.InvalidArgument, match="a set is no array"):
        gpu.program(lambda x: x)({1})
    with pytest.raises(kw.InvalidArgument, match="the result has a deque"):
        gpu.program(lambda x: collections.deque([x]))(X)
    assert gpu.sum(X) == 66


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (
            'steps {inputs: "b" outputs: "a" identity {}} '
            'steps {inputs: "a" outputs: "b" identity {}}',
            'step 0 (identity): no input or earlier step defines "b": step 1 does, but steps run '
            "in order and cannot form a cycle",
        ),
        ('steps {inputs: "a" outputs: "b" identity {}}', "step 0 (identity): no input or earlier"),
        (
            'steps {outputs: "a" arange {}} steps {outputs: "a" arange {}}',
            "step 1 (arange): the name",
        ),
        (
            'steps {outputs: "a" arange {}} steps {outputs: "b" arange {} sizes {value: "a"}}',
            'step 1 (arange): "a" is no size',
        ),
        (
            'steps {outputs: "a" full {value {integer: 1}}} '
            'steps {outputs: "b" arange {} sizes {field: "dtype" value: "a"}}',
            'step 1 (arange): the operation has no 64-bit integer at "dtype"',
        ),
    ],
)
def test_malformed_programs_are_refused_with_the_steps_number(gpu, steps, message):
    stub, job = Stub(gpu), request(f"job {{{steps}}}")
    create = kw.v1.service_pb2.CreateProgramRequest(program={"steps": job.job.steps})
    for call, argument in (stub.Run, job), (stub.CreateProgram, create):
        code, details = refusal(call, argument)
        assert code == "INVALID_ARGUMENT"
        assert details.startswith(message)


def test_limits_on_programs_name_their_flags(start):
    gpu = start("--max_job_items=50", "--tenant_program_mib=1")

    def negate(x, times):
        for _ in range(times):
            x = -x
        return x

    with pytest.raises(kw.ResourceExhausted, match=r"^step 50 .*--max_job_items\)\n.*\n    x = -x"):
        gpu.program(negate)(X, 51)
    wide = kw.SegmentedPolynomial(1, 1, [([0, 1], [((0, 0), 1.0)] * 65536)])
    with pytest.raises(kw.ResourceExhausted, match="--tenant_program_mib"):
        gpu.program(lambda x: gpu.segmented_polynomial(wide, [x], [((1, 1), float)]))(
            np.ones((1, 1))
        )

    function = lambda t: np.exp(np.sin(t)) / t  # noqa: E731
    for _ in range(12):
        function = gpu.grad(function)
    with pytest.raises(kw.ResourceExhausted, match=r"\(gradient\): .* elementary operations"):
        function(1.0)


def test_gradient_steps_that_add_nothing_count_towards_the_limit(gpu):
    steps = ['steps {outputs: "0" full {value {real: 1 imaginary: 1}}}']
    steps += [
        f'steps {{inputs: "{i}" outputs: "{i + 1}" elementwise {{function: FUNCTION_SQRT}}}}'
        for i in range(1000)
    ]
    steps += [
        f'steps {{inputs: ["0", "0", "0"] outputs: "g{i}" gradient {{results: 1}}}}'
        for i in range(3000)
    ]
    code, details = refusal(Stub(gpu).Run, request(f"job {{{' '.join(steps)}}}"))
    assert (code, "elementary operations" in details) == ("RESOURCE_EXHAUSTED", True)


def test_a_power_of_a_size_is_a_size(gpu):
    function = gpu.program(lambda x: gpu.zeros(x.shape[0] ** 2), dynamic=["x"])
    assert [function(np.ones(count)).shape for count in (3, 4)] == [(9,), (16,)]


def test_subscripts_and_new_axes_are_spelled_as_in_numpy(gpu):
    def function(x):
        return np.expand_dims(x[np.array(1)], (0, -1))

    np.testing.assert_array_equal(gpu.program(function)(X), function(X), strict=True)
    np.testing.assert_array_equal(function(gpu.put(X)), function(X))


def test_a_forgotten_return_and_a_future_as_an_argument_are_named(gpu):
    with pytest.raises(kw.InvalidArgument, match="but this is None"):
        gpu.loop(lambda carry: None, X, 3)
    with pytest.raises(kw.InvalidArgument, match="but this is None"):
        gpu.loop(lambda carry: carry, X, 3, until=lambda carry: None)
    with pytest.raises(kw.InvalidArgument, match="but this is a Future"):
        gpu.add(gpu.futures.add(X, X), X)


def test_threads_futures_and_asyncio_share_programs(gpu):
    function = gpu.program(lambda x, k: (x * k).sum())
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda k: function(X, float(k)), range(32))) == [
            66 * k for k in range(32)
        ]
    assert function.trace_count == 1
    assert gpu.futures.program(lambda x: {"sum": gpu.sum(x)})(X).result() == {"sum": 66}

    async def main():
        connection = kw.aio.Connection(gpu)
        return await connection.grad(lambda x: connection.vdot(x, x))(X)

    np.testing.assert_array_equal(asyncio.run(main()), 2 * X)


def test_a_program_can_be_benchmarked_and_be_a_method(gpu):
    class Model:
        weights = X

        @gpu.program
        def forward(self, x):
            return x @ self.weights

    np.testing.assert_array_equal(Model().forward(X.T), X.T @ X)
    assert len(gpu.benchmark(Model().forward, X.T, repeats=3).seconds) == 3
