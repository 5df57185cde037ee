"""An application means what it would in Python, or is refused."""

import collections
import functools
import inspect
import itertools
import math
import queue
import random
import runpy

import numpy as np
import pytest
import scipy.stats

import kernelwire as kw
from kernelwire import tile

X = np.arange(5, dtype=np.float32)


def make(application):
    def arrangement(x, y):
        return x.tile((4,)), y.tile((4,))

    return tile.make(arrangement, application, [tile.Tensor(1)] * 2)


def result_of(gpu, application):
    return gpu.tile_kernel(make(application), X, tile.Output(X.shape, X.dtype))


class Counter:
    def __init__(self):
        self.count = 0

    def step(self):
        self.count += 1
        return self.count


def from_a_queue():
    numbers = queue.SimpleQueue()
    for number in range(100):
        numbers.put(number)
    return numbers.get


def from_an_array():
    count = np.zeros(1)
    return lambda: np.add(count, 1, out=count)[0]


@pytest.mark.parametrize(
    "start",
    [
        lambda: Counter().step,
        lambda: itertools.cycle([1, -1]).__next__,
        lambda: random.random,
        lambda: np.random.default_rng(0).normal,
        from_a_queue,
        from_an_array,
    ],
)
def test_a_loop_whose_passes_differ_in_python_is_refused_with_the_line(start):
    def application(x, y):
        term = start()
        for _ in range(2):
            for _ in range(9):
                y += x * term()

    lines, first = inspect.getsourcelines(application)
    last = first + len(lines) - 1
    with pytest.raises(kw.InvalidArgument, match=f'tracing.py:{last}": the application differs'):
        make(application)


COUNTER = Counter()


def changes_a_global(x, y):
    y = x * COUNTER.step()


def counts_in_a_list(x, y):
    seen = []
    for _ in range(9):
        seen.append(1)
    y = x + len(seen)


def counts_in_an_inner_loop(x, y):
    for _ in range(9):
        counter = Counter()
        for _ in range(9):
            y += x * counter.step()


def collects_tiles(x, y):
    parts = [x]
    for _ in range(9):
        parts.append(parts.pop() + 1)
    y = parts[0]


@pytest.mark.parametrize(
    ("application", "message"),
    [
        (changes_a_global, "differs each time"),
        (counts_in_a_list, "differs each time"),
        (counts_in_an_inner_loop, "differs each time"),
        (collects_tiles, "has kept a tile"),
    ],
)
def test_an_application_that_depends_on_what_it_changes_is_refused(application, message):
    with pytest.raises(kw.InvalidArgument, match=message):
        make(application)


MEMO = {}


@pytest.mark.parametrize(
    "term",
    [
        lambda: MEMO.setdefault("root", math.sqrt(9)),
        lambda: np.random.default_rng(0).normal(),
        lambda: scipy.stats.norm.ppf(0.9),
        lambda: math.nan,
    ],
)
def test_a_loop_may_call_whatever_gives_the_same_each_time(gpu, term):
    def application(x, y):
        for _ in range(9):
            y += x * term()

    np.testing.assert_allclose(result_of(gpu, application), 9 * X * term(), rtol=1e-6)


class Adder:
    def __call__(self, total, x):
        total += x

    def add(self, total, x):
        total += x


class Heir(Adder):
    def add(self, total, x):
        super().add(total, x)


def passed_on(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper


@pytest.mark.parametrize(
    "add", [Adder(), Heir().add, functools.partial(Adder.add, None), passed_on(Adder().add)]
)
def test_any_kind_of_callable_stores_to_its_parameter(gpu, add):
    def application(x, y):
        y = x
        add(y, x)

    np.testing.assert_array_equal(result_of(gpu, application), 2 * X)


def test_a_comprehension_leaves_a_carried_variable_of_the_same_name_alone(gpu):
    def application(x, y):
        k = 0
        for _ in range(9):
            k += 1  # noqa: SIM113
            y += x * k * sum(k for k in (1,))

    np.testing.assert_array_equal(result_of(gpu, application), 45 * X)


def test_a_lambda_sees_a_later_assignment(gpu):
    def application(x, y):
        scale = 1
        scaled = lambda value: value * scale  # noqa: E731
        scale = 2
        y = scaled(x)

    np.testing.assert_array_equal(result_of(gpu, application), 2 * X)


def test_an_augmented_assignment_changes_a_list_in_place(gpu):
    def application(x, y):
        terms = same = [x]
        terms += [x]
        y = sum(same)

    np.testing.assert_array_equal(result_of(gpu, application), 2 * X)


Pair = collections.namedtuple("Pair", "first second")


def listed(*items, **named):
    return [*items, *named.values()]


def swaps_by_a_list(x, y):
    x, y = [y, x]


def swaps_by_a_generator(x, y):
    x, y = (1 * each for each in (y, x))


def swaps_by_a_generator_of_names(x, y):
    x, y = (x if i else y for i in range(2))


def swaps_by_a_dict(x, y):
    old = {"x": x, "y": y}
    x = old["y"]
    y = old["x"]


def swaps_by_a_named_tuple(x, y):
    old = Pair(x, second=y)
    x = old.second
    y = old.first


def swaps_by_appending(x, y):
    old = []
    old.append(x)
    x = y
    y = old[0]


def swaps_by_a_call(x, y):
    old = listed(x, other=y)
    x = old[1]
    y = old[0]


@pytest.mark.parametrize(
    "application",
    [
        swaps_by_a_list,
        swaps_by_a_generator,
        swaps_by_a_generator_of_names,
        swaps_by_a_dict,
        swaps_by_a_named_tuple,
        swaps_by_appending,
        swaps_by_a_call,
    ],
)
def test_a_container_does_not_see_later_stores(gpu, application):
    np.testing.assert_array_equal(gpu.tile_kernel(make(application), X, 10 * X), [10 * X, X])


Row = tile.Tensor(1).tile((1,)).tile((-1,))


def test_a_list_of_indexed_tiles_does_not_see_later_stores(gpu):
    @tile.jit
    def reverse(x: Row):
        old = [x[i] for i in range(5)]
        for i in range(5):
            x[i] = old[4 - i]

    np.testing.assert_array_equal(gpu.tile_kernel(reverse, X), X[::-1])


def test_a_function_stores_to_an_indexed_tile_in_its_own_loop(gpu):
    def add_often(total, x):
        for _ in range(9):
            total += x

    @tile.jit
    def kernel(x: Row):
        passed_on(add_often)(x[0], x[1][:, None].sum())
        add_often(total=x[2], x=x[1])

    assert gpu.tile_kernel(kernel, X).tolist() == [9, 1, 11, 3, 4]


@pytest.mark.parametrize("count", [8, 9])
def test_a_negative_index_counts_from_the_end_in_a_loop_of_any_length(gpu, count):
    @tile.jit
    def differences(x: Row, y: Row):
        for i in range(count):
            y[i - count] = x[i] - x[i - 1] + x[i - 2 * count]

    x = np.arange(1.0, count + 1)
    np.testing.assert_array_equal(gpu.tile_kernel(differences, x, 0 * x), x - np.roll(x, 1))


def test_a_nested_function_may_have_lines_that_are_not_indented(gpu, tmp_path):
    lines = ["if True:", "  def f(x, y):", "# comment", "    y = x * len('''", "  ''')"]
    path = tmp_path / "nested.py"
    path.write_text("\n".join(lines))
    np.testing.assert_array_equal(result_of(gpu, runpy.run_path(str(path))["f"]), 3 * X)
    path = tmp_path / "wrong.py"
    path.write_text("\n".join([*lines, "    y = z"]))
    with pytest.raises(kw.InvalidArgument, match="line 6, in f"):
        make(runpy.run_path(str(path))["f"])
