"""What the front end and the verifier refuse, and how they say it."""

import inspect
import re

import numpy as np
import pytest

import kernelwire as kw
from examples.tile import add, matmul, softmax
from kernelwire import tile
from kernelwire.tile import Output, Tensor

X = np.ones((8, 8), np.float32)
OUT = Output(X.shape, X.dtype)
COUNT = tile.Symbol("count")


@pytest.fixture(scope="module")
def gpu():
    """The verifier needs no device."""
    with kw.local("--device=cpu") as connection:
        yield connection


def tiled(x, y):
    return x.tile((4, 2)), y.tile((4, 2))


def copy(x, y):
    y = x


def make(arrangement=tiled, application=copy):
    return tile.make(arrangement, application, [Tensor(2)] * 2)


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if "# here" in line)


def branches_on_data(x, y):
    if x.sum() > 0:  # here
        y = x


def loops_on_data(x, y):
    for _ in range(x.sum()):  # here
        y = x


def loops_for_ever(x, y):
    while True:  # here
        y = x


def misspells(x, y):
    z = x + 1
    y = tile.exp(z, axis=0)  # here


def slices(x, y):
    y = x[1:]  # here


def leaks(x, y):
    for _ in range(COUNT):
        z = x
    y = z  # here


def carries_a_tuple(x, y):
    pair = x, x
    for _ in range(COUNT):  # here
        pair = pair[1], pair[0] + 1
        y = pair[0]


def looks_up_its_counter(x, y):
    for i in range(COUNT):
        y += x * {0: 5}.get(i, 1)  # here


def leaks_over_a_global(x, y):
    for _ in range(COUNT):
        X = x  # noqa: N806
    y = X  # here


def reads_an_inner_counter_early(x, y):
    j = 5
    for _ in range(COUNT):
        y += x * j  # here
        for j in range(2):
            y += j


def assigns_in_an_expression(x, y):
    scale = 1
    y = x * (scale := 2)  # here
    y += scale


def compares_a_dtype(x, y):
    if x.dtype == tile.float32:  # here
        y = x


def compares_with_a_dtype(x, y):
    y = x * (np.dtype("f4") != x.dtype)  # here


def identifies_a_dtype(x, y):
    y = x * (x.dtype is tile.float32)  # here


def searches_for_a_dtype(x, y):
    y = x * (x.dtype in (tile.float16, tile.float32))  # here


def looks_up_a_dtype(x, y):
    y = x * {tile.float32: 5}.get(x.dtype, 1)  # here


def looks_up_a_size(x, y):
    y = x * {8: 5}.get(x.source.shape[0], 1)  # here


def stores_to_an_old_value(x, y):
    old = y
    for _ in range(COUNT):
        old[...] += x  # here


@pytest.mark.parametrize(
    ("application", "message"),
    [
        (branches_on_data, "tile.where"),
        (loops_on_data, "must follow from sizes"),
        (loops_for_ever, "has only assignments"),
        (misspells, "axis"),
        (slices, "takes only `:`"),
        (leaks, "'z' is not defined"),
        (carries_a_tuple, "changes pair"),
        (looks_up_its_counter, "not known until the kernel runs"),
        (leaks_over_a_global, "'X' is not defined"),
        (reads_an_inner_counter_early, "'j' is not defined"),
        (assigns_in_an_expression, "not with `:=`"),
        (compares_a_dtype, "dtype is not known"),
        (compares_with_a_dtype, "dtype is not known"),
        (identifies_a_dtype, "dtype is not known"),
        (searches_for_a_dtype, "dtype is not known"),
        (looks_up_a_dtype, "dtype is not known"),
        (looks_up_a_size, "not known until the kernel runs"),
        (stores_to_an_old_value, "held before the loop"),
    ],
)
def test_a_mistake_in_an_application_names_its_line(application, message):
    def caller(x, y):
        application(x, y)

    with pytest.raises(kw.InvalidArgument, match=message) as raised:
        make(application=caller)
    assert f"line {marked_line(application)}, in {application.__name__}" in str(raised.value)


@pytest.mark.parametrize("name", ["timeout", "keep", "request_id", "warps", "tune", "others"])
def test_a_symbol_cannot_have_the_name_of_a_keyword(name):
    with pytest.raises(kw.InvalidArgument, match=f"(?s)cannot be named '{name}'.*test_tile_errors"):
        tile.block_size(name)


def bad_dot(x, y):
    y = tile.dot(x, x)  # here


def bad_broadcast(x, y):
    z = x + x.T  # here
    y = x


def bad_store(x, y):
    y = x.T  # here


def bad_dtype(x, y):
    y = x & x  # here


def growing_carry(x, y):
    total = 0.0
    for _ in range(x.source.shape[0]):  # here
        total += x
    y = total


def long_loop(x, y):
    for _ in range(2**40):  # here
        y = x


def large_tile(x, y):
    y = tile.zeros((300, 200)).sum()  # here


def large_dot(x, y):
    y = tile.dot(tile.zeros((16, 2048)), tile.zeros((2048, 16))).sum()  # here


def many_registers(x, y):
    parts = [tile.full((256, 256), i) + x.sum() for i in range(6)]  # here
    y = sum(part.sum() for part in parts)


def overlapping_tiles(x, y):
    return x.tile((4, 2), (3, 2)), y.tile((4, 2), (3, 2))  # here


def expanded_output(x, y):
    x = x.tile((4, 2))
    return x, y.tile((4, -1)).expand(x.shape)  # here


def bad_squeeze(x, y):
    return x.tile((4, 2)).squeeze(0), y.tile((4, 2))  # here


def overflowing(x, y):
    x = x.tile((2**40, 2**40), dilation=(2**40, 1))  # here
    return x, y.tile((4, 2))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (bad_dot, kw.InvalidArgument, "but has [4, 2] and [4, 2]"),
        (bad_broadcast, kw.InvalidArgument, "shape [2, 4] does not broadcast to [4, 2]"),
        (bad_store, kw.InvalidArgument, 'in a store to "y"'),
        (bad_dtype, kw.InvalidArgument, "bitwise_and does not take float32"),
        (growing_carry, kw.InvalidArgument, "must keep its shape"),
        (long_loop, kw.ResourceExhausted, "a loop of 1099511627776 iterations"),
        (large_tile, kw.ResourceExhausted, "shape [300, 200], but the limit is 65536"),
        (large_dot, kw.ResourceExhausted, "262144 bytes of shared memory"),
        (many_registers, kw.ResourceExhausted, "bytes of registers"),
        (overlapping_tiles, kw.InvalidArgument, '"y": it is stored to, but its tiles overlap'),
        (expanded_output, kw.InvalidArgument, "axis 1 expands to 4, so that stores would overlap"),
        (bad_squeeze, kw.InvalidArgument, "axis 0 of shape [2, 4] cannot be squeezed"),
        (overflowing, kw.InvalidArgument, "indices would overflow"),
    ],
)
def test_the_verifier_names_the_line_and_the_next_job_works(gpu, function, error, message):
    arranges = "return" in inspect.getsource(function)
    kernel = make(function) if arranges else make(application=function)
    with pytest.raises(error, match=re.escape(message)) as raised:
        gpu.tile_kernel(kernel, X, OUT)
    assert f'at "test_tile_errors.py:{marked_line(function)}"' in str(raised.value)
    np.testing.assert_array_equal(gpu.tile_kernel(make(), X, OUT), X)


@pytest.mark.parametrize(
    ("kernel", "tensors", "keywords", "message"),
    [
        (make(), (X[:4], OUT), {}, '"x" the outer shape [1, 4] and "y" [2, 4], but they must be'),
        (make(), (X[0], OUT), {}, '"x": it has shape [8], but must have rank 2'),
        (make(), (X * 1j, OUT), {}, "a tile cannot be complex64"),
        (make(), (OUT, OUT), {}, '"x": it is an output, but is never stored to'),
        (make(), (X,), {}, "the kernel takes x, y, but has 1 tensors"),
        (make(), (X, OUT), {"block": 3}, "no symbol 'block'"),
        (make(), (X, OUT), {"warps": 3}, "warps is 3"),
        (make(lambda x, y: (x.tile((COUNT, 1)), y)), (X, OUT), {}, '"count" has no value'),
        (add.kernel, (X[0], X[0], X[0]), {"block": 0}, "size along axis 0 is 0"),
        (add.kernel, (X[0], X[0], X[0]), {"block": 2**62}, '"block" is beyond 2^40'),
        (matmul.kernel, (X > 0, X > 0, OUT), {}, "dot takes floats, but has bool"),
        (softmax.kernel, (np.ones((1, 70_000)),) * 2, {}, "loop over smaller tiles"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(gpu, kernel, tensors, keywords, message):
    with pytest.raises(kw.Error, match=re.escape(message)):
        gpu.tile_kernel(kernel, *tensors, **keywords)


def test_a_long_kernel_on_the_cpu_stops_at_its_deadline(gpu):
    @tile.jit
    def spin(x: Tensor(1).tile((1,))):
        for _ in range(COUNT):
            x += 1

    with pytest.raises(kw.DeadlineExceeded):
        gpu.tile_kernel(spin, np.zeros(100), count=2**22, timeout=0.1)
    gpu.synchronize(timeout=5)
    assert gpu.tile_kernel(spin, np.zeros(2), count=3).tolist() == [3, 3]
