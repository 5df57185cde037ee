"""kernelwire.torch, and the modules that stand in for e3nn's."""

import collections
import copy
import enum
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from e3nn import o3
from torch.utils.checkpoint import checkpoint

import kernelwire as kw
import kernelwire.e3nn as stand_ins
import kernelwire.torch as kwt
from framework_cases import PRODUCT, cases
from support import eventually, metric, used_bytes

pytestmark = pytest.mark.usefixtures("float64_torch")


def variables(case):
    return [torch.tensor(each, requires_grad=True) for each in case.variables]


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.filterwarnings("ignore:Input #. requires gradient and is not a double")
@pytest.mark.parametrize("name", cases())
def test_an_operation_equals_the_connections_and_passes_gradcheck(gpu, name):
    case = cases()[name]
    function, inputs = case.on(kwt, gpu=gpu), variables(case)
    np.testing.assert_allclose(function(*inputs).detach(), case.on(gpu)(*case.variables), 1e-6)
    settings = {"eps": case.step, "atol": case.tolerance, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(function, inputs, **settings)
    if case.order == 2:
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, **settings)


@pytest.mark.usefixtures("default")
def test_every_operation_compiles_into_one_graph_with_its_backward():
    functions = [case.on(kwt) for case in cases().values()]
    inputs = [variables(case) for case in cases().values()]

    def loss(inputs):
        return sum(f(*each).abs().sum() for f, each in zip(functions, inputs, strict=True))

    flat = [tensor for each in inputs for tensor in each]
    results = [f(inputs) for f in (compiled(loss), loss)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each, flat) for each in results))


def test_the_default_compiler_finds_results_laid_out_as_promised():
    """Inductor asserts their strides and alignment, which the other back ends leave alone."""

    def model(x):
        fetched, inline = wrapped(2 * x)
        return (fetched.cos() * inline[:, None]).sum()

    x = torch.rand(401, 403, requires_grad=True)
    with kw.local(device="cpu") as gpu:
        wrapped = kwt.wrap(lambda x: (x.tanh().T, x.sum(axis=0)), gpu)
        results = [f(x) for f in (compiled(model, "inductor"), model)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in results))


def test_a_compiled_function_may_return_detached_stats(gpu):
    def attend(q):
        out, lse, _ = kwt.attention(q, q, q, return_stats=True, gpu=gpu)
        return out, lse.detach()

    q = torch.rand(1, 1, 4, 8, dtype=torch.float32, requires_grad=True)
    results = [f(q) for f in (compiled(attend), attend)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), q) for out, _ in results))


def test_an_operations_error_names_step_0_when_its_inputs_are_kept(gpu):
    table = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(kw.InvalidArgument, match=r"^step 0 \(gather_reduce\)"):
        kwt.gather_reduce(table, [[7]], gpu=gpu)


def test_an_operations_error_does_not_name_the_line_of_an_earlier_call(gpu):
    table = torch.ones(2, 3)
    kwt.gather_reduce(table, torch.tensor([[1]]), gpu=gpu)
    with pytest.raises(kw.InvalidArgument, match=r"is 7, but table has 2 rows$"):
        kwt.gather_reduce(table, torch.tensor([[7]]), gpu=gpu)


def test_a_compiled_function_notices_another_descriptor_number_or_size(gpu):
    other = kw.TensorProduct.channelwise("2x0e+2x1o", "0e+1o", "0e+1o", irrep_normalization="norm")
    scaled = kwt.wrap(lambda x, by: {"scaled": x * by, "signs": x > 0, "nothing": None}, gpu)

    def model(product, by, *tensors):
        return scaled(kwt.tensor_product(product, *tensors, gpu=gpu), by)

    fast, inputs = compiled(model), variables(cases()["tensor_product"])
    for product, by, rows in (PRODUCT, 2.0, 3), (other, 2.0, 3), (other, 3.0, 2), (other, 4.0, 1):
        tensors = [each[:rows] for each in inputs]
        expected = gpu.tensor_product(product, *(each.detach() for each in tensors))
        result = fast(product, by, *tensors)
        np.testing.assert_allclose(result["scaled"].detach(), by * expected)
        assert result["signs"].tolist() == (expected > 0).tolist()
        assert result["nothing"] is None


@pytest.mark.parametrize(
    "prepare", [lambda function: function, compiled], ids=["eager", "compiled"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_dtype_may_be_pytorchs(gpu, prepare, dtype):
    convert = kwt.wrap(lambda x, to: x.astype(to), gpu)

    def model(table, indices):
        return kwt.gather_reduce(table, indices, out_dtype=dtype, gpu=gpu), convert(table, dtype)

    table = torch.tensor([[1.0, 2.0], [4.0, 8.0]], dtype=torch.float16)
    pooled, converted = prepare(model)(table, torch.tensor([[0, 1]]))
    assert (pooled.dtype, pooled.tolist()) == (dtype, [[5, 10]])
    assert (converted.dtype, converted.tolist()) == (dtype, table.tolist())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.float32, torch.float16),
        (np.float32, kw.bfloat16),
        (np.dtype("f4"), np.dtype("f2")),
        (float, int),
        (type("First", (), {}), type("Second", (), {})),
        (b"first", b"second"),
        (torch.device("cpu"), torch.device("meta")),
        tuple(enum.Enum("Choice", "FIRST SECOND")),
        (frozenset([1]), frozenset([2])),
        (np.sin, np.cos),
    ],
    ids=lambda value: type(value).__name__,
)
def test_compiled_code_follows_each_kind_of_static_argument(gpu, first, second):
    marked = kwt.wrap(lambda x, static: x + [first, second].index(static), gpu)
    fast = compiled(lambda x, static: marked(x, static))
    assert [fast(torch.zeros(()), each) for each in (first, second, first)] == [0, 1, 0]


def test_numpys_values_give_the_same_results_when_compiled(gpu):
    scaled, by, n_modes = kwt.wrap(lambda x, by: x * by, gpu), np.sqrt(4), np.array([2, 3])

    def model(points, strengths):
        return scaled(kwt.nufft1(points, strengths, n_modes, eps=np.float64(1e-9), gpu=gpu), by)

    torch.compiler.reset()
    for function in model, torch.compile(model, backend="aot_eager"):
        modes = function(torch.zeros(1, 2), torch.tensor([1j]))
        np.testing.assert_allclose(modes, np.full((2, 3), 2j), atol=1e-7)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older releases refuse it")
def test_compiling_works_after_the_collector_is_frozen(gpu):
    double = kwt.wrap(lambda x: 2 * x, gpu)
    gc.freeze()
    try:
        assert compiled(double)(torch.tensor(3.0)) == 6
    finally:
        gc.unfreeze()


Pair = collections.namedtuple("Pair", "first second")


def test_results_keep_their_nest_when_compiled(gpu):
    def nested(x):
        return x + 1, [x + 2, {"pair": Pair(x + 3, (x + 4, 5))}]

    wrapped, x = kwt.wrap(nested, gpu), torch.tensor(0.5)
    for function in wrapped, compiled(wrapped):
        assert repr(function(x)) == repr(nested(x))


def test_a_program_is_one_function_whose_dynamic_axes_stay_dynamic(gpu):
    table, traces = np.arange(8.0).reshape(4, 2), []
    resident = gpu.put(table)

    @gpu.program(dynamic=["rows"])
    def model(weights, rows):
        traces.append(None)
        hidden = np.tanh(resident[rows] @ weights["w"] + weights["b"])
        return hidden, (hidden**2).sum()

    wrapped = kwt.wrap(model)
    weights = {"w": torch.rand(2, 3) / 9, "b": torch.rand(3, requires_grad=True)}
    for count in range(2, 6):
        rows = torch.arange(count) % 4
        hidden = torch.tanh(torch.from_numpy(table)[rows] @ weights["w"] + weights["b"])
        ours, _ = wrapped(weights, rows=rows, timeout=60)
        torch.testing.assert_close(ours, hidden)
        torch.testing.assert_close(
            *(torch.autograd.grad(each.sin().sum(), weights["b"]) for each in (ours, hidden))
        )
    assert len(traces) == 1


def test_backward_sees_what_the_function_saw_in_the_forward_pass(gpu):
    x, rng = torch.ones(3, requires_grad=True), np.random.default_rng(0)
    losses = []
    for factor in 1, 2, 3:
        losses.append(kwt.wrap(lambda x: (factor * x).sum(), gpu)(x))  # noqa: B023
    assert torch.autograd.grad(sum(losses), x)[0].tolist() == [6, 6, 6]
    noisy = kwt.wrap(lambda x: x * rng.random(3), gpu)(x)
    torch.testing.assert_close(torch.autograd.grad(noisy.sum(), x)[0], noisy)


def test_loops_and_dynamic_sizes_are_replayed(gpu):
    @gpu.program(dynamic=["x"])
    def model(x, start):
        power, _ = gpu.loop(lambda y: 2 * y, start, 9, until=lambda y: y > 5)
        return x.reshape(x.shape[0], 1) * gpu.arange(x.shape[0])[:, None] * power, x.shape[0]

    wrapped = kwt.wrap(model)
    for count in 3, 5, 0:
        x = torch.ones(count, requires_grad=count != 3)
        y, size = wrapped(x, torch.tensor(1.0))
        assert (y[:, 0].tolist(), size) == ([8 * i for i in range(count)], count)
        if x.requires_grad:
            torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y[:, 0])


def layer(library, w, x):
    return library.tanh(x @ w), (x > 0).sum()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_torch_func_gives_what_it_gives_for_torchs_own_function(gpu):
    func, w, xs = torch.func, torch.randn(3, 2), torch.randn(35, 3)

    def loss(f):
        return lambda w, x: f(w, x)[0].square().sum()

    ours = kwt.wrap(lambda *x: layer(np, *x), gpu)
    for transform in (
        lambda f: func.vmap(f, (None, 1))(w, xs.T),
        lambda f: func.vmap(f, (None, 0))(w, xs[:0]),
        lambda f: func.vmap(func.grad(loss(f)), (None, 0))(w, xs[:3]),
        lambda f: func.grad(loss(func.vmap(f, (None, 0))))(w, xs[:3]),
        lambda f: func.jvp(lambda x: f(w, x)[0], (xs[0],), (xs[1],)),
        lambda f: func.jacrev(f, has_aux=True)(w, xs[0]),
        lambda f: func.hessian(loss(f), 1)(w, xs[0]),
    ):
        torch.testing.assert_close(transform(ours), transform(lambda *x: layer(torch, *x)))


def test_training_on_forces_from_threads_equals_torchs_own_and_leaves_nothing(start):
    gpu = start()
    first, xs = torch.randn(3, 2), torch.randn(4, 5, 3)

    def train(f):
        w = torch.nn.Parameter(first.clone())
        optimiser = torch.optim.Adam([w], 0.1)
        for x in xs.clone().requires_grad_():
            hidden, _ = checkpoint(f, w, x, use_reentrant=False)
            (forces,) = torch.autograd.grad(hidden.mul_(2).sum(), x, create_graph=True)
            optimiser.zero_grad()
            forces.square().sum().backward(retain_graph=True)
            hidden.sum().backward()
            optimiser.step()
        return w.detach()

    ours = kwt.wrap(lambda w, x: (np.tanh(x @ w), (x > 0).sum()), gpu)
    expected = train(lambda w, x: (torch.tanh(x @ w).clone(), None))
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(train, [ours] * 3):
            torch.testing.assert_close(result, expected)
    eventually(lambda: used_bytes(gpu) == 0)


def test_results_share_no_memory_and_an_unused_input_gets_zeros(gpu):
    constant = np.ones(2)
    function = kwt.wrap(lambda x, unused: (x, x, constant, x > 0), gpu)
    x, unused = (torch.ones(2, requires_grad=True) for _ in range(2))
    for call in function, function, compiled(function):
        first, second, third, _ = call(x, unused)
        (first.mul_(2) + second + third.mul_(3)).sum().backward()
        assert (second.tolist(), third.tolist(), x.tolist()) == ([1, 1], [3, 3], [1, 1])
    assert (x.grad.tolist(), unused.grad.tolist()) == ([9, 9], [0, 0])


def test_options_may_come_as_lists_and_arrays(gpu):
    vectors = torch.randn(4, 3)
    expected = o3.spherical_harmonics([0, 1], vectors, True)
    for ls in [0, 1], np.arange(2), torch.arange(2), o3.Irreps("0e+1o"):
        torch.testing.assert_close(kwt.spherical_harmonics(ls, vectors, True, gpu=gpu), expected)
    harmonics = compiled(lambda x: kwt.spherical_harmonics([0, 1], x, True, gpu=gpu))
    torch.testing.assert_close(harmonics(vectors), expected)
    case = cases()["convolution"]
    keywords = case.keywords | {"num_nodes": torch.tensor(4)}
    assert len(kwt.tensor_product(PRODUCT, *variables(case), gpu=gpu, **keywords)) == 4


@pytest.mark.parametrize("transform", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_the_numbers_in_a_list_are_static(gpu, transform):
    def function(x, shape, factors):
        assert type(shape) is list
        return x.reshape(shape) * factors["rows"][0][1]

    wrapped = transform(kwt.wrap(function, gpu))
    for x, shape, factor in (
        (torch.ones(4), [2, 2], 0.5),
        (torch.ones(4), [2, 2], 3.0),
        (torch.arange(4), [4, 1], 3),
    ):
        arguments = x, shape, {"rows": [[1, factor]]}
        torch.testing.assert_close(wrapped(*arguments), function(*arguments))


def test_a_list_in_a_tensors_place_is_a_tensor(gpu):
    table = torch.arange(6.0).reshape(3, 2)
    program = gpu.program(lambda table, rows: gpu.gather_reduce(table, rows), dynamic=["rows"])
    for function in kwt.wrap(program), lambda *x: kwt.gather_reduce(*x, gpu=gpu):
        assert function(table, [[0, 2]]).tolist() == [[4, 6]]
        assert compiled(function)(table, [[1], [2]]).tolist() == [[2, 3], [4, 5]]


def test_a_captured_tensor_is_a_constant_and_a_captured_parameter_is_refused(gpu):
    x, weight = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    assert compiled(kwt.wrap(lambda y: y + x, gpu))(x).tolist() == [2, 2]
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode(), pytest.raises(kw.InvalidArgument, match="pass it as an argument"):
            kwt.wrap(lambda x: x * weight, gpu)(x)
    with pytest.raises(kw.InvalidArgument, match="scale is an option"):
        kwt.attention(x, x, x, scale=weight[0], gpu=gpu)


def test_backward_sends_no_input_again_and_then_frees_them(start):
    gpu = start()
    square = kwt.wrap(lambda x: (x * x).sum(), gpu)
    x = torch.rand(50_000, requires_grad=True)
    with torch.no_grad():
        square(x)
    assert used_bytes(gpu) == 0
    loss = square(x)
    assert used_bytes(gpu) >= x.nbytes
    before = metric(gpu, "transferred_bytes_total", direction="upload")
    assert before >= 2 * x.nbytes
    loss.backward()
    assert metric(gpu, "transferred_bytes_total", direction="upload") - before < 1000
    torch.testing.assert_close(x.grad, 2 * x)
    eventually(lambda: used_bytes(gpu) == 0)
    square(x)  # Its graph is dropped with no backward.
    eventually(lambda: used_bytes(gpu) == 0)


def test_backward_outlives_a_restart_of_the_server(serve):
    first = serve()
    with kw.connect(first.address) as gpu:
        x = torch.rand(5, requires_grad=True)
        loss = kwt.wrap(lambda x: (x * x).sum(), gpu)(x)
        first.stop()
        serve(f"--listen={first.address}")
        loss.backward()
    torch.testing.assert_close(x.grad, 2 * x)


def test_views_conjugates_and_bfloat16_arrive_as_their_values(gpu):
    double = kwt.wrap(lambda x: x + x, gpu)
    whole = torch.randn(4, 6)
    for x in whole.T[::2], whole.bfloat16().T, torch.complex(whole, whole).conj(), whole[0, 0]:
        torch.testing.assert_close(double(x), x + x)


def test_what_cannot_be_wrapped_is_refused_with_the_cause(gpu):
    table = torch.ones(4, 2)
    with pytest.raises(kw.InvalidArgument, match="captures it"):
        kwt.gather_reduce(gpu.put(table), [[0]], gpu=gpu)
    with pytest.raises(kw.InvalidArgument, match="keep=True"):
        kwt.gather_reduce(table, [[0]], gpu=gpu, keep=True)
    with pytest.raises(kw.InvalidArgument, match=r"indices\[0, 0\] is 9.*\n.*test_torch.py"):
        kwt.wrap(lambda x: gpu.gather_reduce(x, [[9]]), gpu)(table)
    with pytest.raises(kw.InvalidArgument, match="blocking"):
        kwt.wrap(gpu.futures.program(lambda x: x))


@pytest.mark.usefixtures("default")
def test_a_stand_in_loads_e3nns_weights_and_trains_alike():
    irreps = "2x0e+3x1o", "0e+1o", "2x0e+2x1o"
    theirs = o3.FullyConnectedTensorProduct(*irreps)
    ours = stand_ins.FullyConnectedTensorProduct(*irreps)
    ours.load_state_dict(theirs.state_dict())
    x, y = torch.randn(2, 5, 11), torch.randn(5, 4)
    results = [module(x, y) for module in (copy.deepcopy(ours), ours, theirs)]
    assert type(results[0].grad_fn).__name__ == "_CallBackward"
    torch.testing.assert_close(results[0], results[2])
    for result in results:
        result.sin().sum().backward()
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)


@pytest.mark.usefixtures("default")
def test_a_refused_product_is_named_and_leaves_the_model_unconverted():
    model = torch.nn.ModuleDict(
        {"a": o3.FullTensorProduct("1o", "1o"), "b": o3.TensorSquare("2x1o")}
    )
    with pytest.raises(kw.Unimplemented, match=r"^b \(TensorSquare\): .*u<v"):
        stand_ins.convert(model)
    assert type(model["a"]) is o3.FullTensorProduct


def test_a_converted_model_keeps_its_results_and_gains_the_convolution():
    instructions = [(0, 0, 0, "uvu", True)]
    theirs = torch.nn.ModuleList(
        [
            o3.TensorProduct("3x1o", "1o", "3x1e", instructions, shared_weights=False),
            o3.FullTensorProduct("3x1o", "1o"),
            o3.TensorSquare("1o"),
        ]
    )
    torch.save(stand_ins.convert(copy.deepcopy(theirs)), file := io.BytesIO())
    ours = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    x, y, weights = (torch.randn(4, size, requires_grad=True) for size in (9, 3, 3))
    for mine, other, inputs in zip(ours, theirs, [(x, y, weights), (x, y), (y,)], strict=True):
        assert type(mine(*inputs).grad_fn).__name__ == "_CallBackward"
        torch.testing.assert_close(mine(*inputs), other(*inputs))
    senders, receivers = torch.tensor([3, 0, 0, 1]), torch.tensor([1, 1, 2, 0])
    torch.testing.assert_close(
        ours[0](x, y, weights, senders=senders, receivers=receivers),
        torch.zeros(4, 9).index_add(0, receivers, theirs[0](x[senders], y, weights)),
    )
