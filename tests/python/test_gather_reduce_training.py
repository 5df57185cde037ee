"""Gather-reduce's gradients, its long groups and its several tables."""

import dataclasses

import numpy as np
import pytest
import torch

import kernelwire as kw
from problems.common import relative_error
from problems.gather_reduce import PROBLEMS, definition, gradients
from test_gather_reduce import FLOATS, REDUCTIONS, TABLE, TOLERANCE, random_table
from test_gradients import check


def assert_gradients_right(gpu, table, indices, weights, offsets=None, reduce="sum", dtype=None):
    groups = len(indices) if offsets is None else len(offsets) - 1
    rng = np.random.default_rng(0)
    cotangent = random_table(rng, groups, table.shape[1], dtype or table.dtype)
    arguments = cotangent, table, indices, weights, offsets, reduce
    results = gpu.gather_reduce_backward(*arguments)
    for result, expected, of in zip(results, gradients(*arguments), (table, weights), strict=True):
        assert result.dtype == of.dtype
        assert relative_error(result, expected) <= TOLERANCE[of.dtype.type], table.shape
    return results


def random_weights(rng, shape, dtype):
    return rng.standard_normal(shape).astype(np.float64 if dtype == np.float64 else np.float32)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_gradients_of_every_width_match_the_definition(gpu, dtype, reduce):
    rng = np.random.default_rng(1)
    for width, size in [(1, 1), (7, 7), (8, 8), (10, 9), (136, 3), (1025, 2)]:
        indices = rng.integers(-1, 20, (9, size)).astype(rng.choice([np.int32, np.int64]))
        weights = random_weights(rng, indices.shape, dtype)
        table = random_table(rng, 20, width, dtype)
        assert_gradients_right(gpu, table, indices, weights, reduce=reduce)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("weight_dtype", FLOATS[:3])
def test_the_cotangent_and_the_weights_take_other_dtypes(gpu, dtype, weight_dtype):
    rng = np.random.default_rng(2)
    table, indices = random_table(rng, 9, 19, kw.bfloat16), rng.integers(-1, 9, (5, 3))
    weights = rng.standard_normal(indices.shape).astype(weight_dtype)
    assert_gradients_right(gpu, table, indices, weights, dtype=dtype)


@pytest.mark.parametrize("dtype", [kw.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("width", [5, 40])
def test_long_groups_and_repeated_rows_are_right_both_ways(gpu, dtype, reduce, width):
    rng = np.random.default_rng(3)
    # Groups start and end on, and next to, the multiples of 128 where a GPU cuts them.
    offsets = np.cumsum([3, 125, 128, 129, 0, 127, 256, 1, 700, 130, 200, 2, 0])
    indices = rng.zipf(1.5, offsets[-1] + 140) % 30 - 1
    indices[offsets[9] : offsets[10]] = -1
    table, weights = random_table(rng, 30, width, dtype), random_weights(rng, len(indices), dtype)
    arguments = table, indices, weights, offsets, reduce
    assert relative_error(gpu.gather_reduce(*arguments), definition(*arguments)) <= TOLERANCE[dtype]
    assert_gradients_right(gpu, *arguments)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_long_groups_of_one_size_are_right(gpu, reduce):
    rng = np.random.default_rng(4)
    table, indices = random_table(rng, 50, 8), rng.integers(-1, 50, (3, 2500))
    out = gpu.gather_reduce(table, indices, reduce=reduce)
    assert relative_error(out, definition(table, indices, reduce=reduce)) < 3e-7


def test_rows_that_no_index_names_get_zeros_in_a_table_of_mostly_such(gpu):
    rng = np.random.default_rng(5)
    for dtype, reduce, width in (np.float32, "sum", 12), (kw.bfloat16, "mean", 5):
        # One row's run is long enough to be cut, and the first and the last row are used.
        indices = rng.choice([-1, 0, 7, 7, 7, 8, 2999, *rng.integers(3000, size=9)], (100, 9))
        indices[:20] = rng.integers(3000, size=(20, 9))
        table, weights = random_table(rng, 3000, width, dtype), rng.random((100, 9), np.float32)
        gradient, _ = assert_gradients_right(gpu, table, indices, weights, reduce=reduce)
        assert not np.delete(gradient, indices[indices >= 0], 0).any()


def test_zipf_indices_give_the_same_bits_on_every_run(gpu):
    rng = np.random.default_rng(5)
    problem = dataclasses.replace(PROBLEMS["bags"], rows=300, width=16, groups=100)
    arguments = random_table(rng, problem.rows, problem.width), *problem.skewed_lookups(rng)
    first, second = (assert_gradients_right(gpu, *arguments) for _ in range(2))
    assert [each.tobytes() for each in first] == [each.tobytes() for each in second]


def test_4096_bfloat16_ones_add_up_in_one_row(gpu):
    ones = np.ones((4096, 8), kw.bfloat16)
    gradient = gpu.gather_reduce_backward(ones, ones[:2], np.ones((4096, 1), int))
    assert gradient[:, 0].astype(float).tolist() == [0, 4096]


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_grad_agrees_with_pytorch(gpu, reduce):
    rng = np.random.default_rng(6)
    indices, offsets = rng.integers(0, 12, 40), np.array([0, 7, 7, 30, 40])
    variables = [random_table(rng, 12, 6, np.float64)] + [rng.random(40)] * (reduce == "sum")

    def loss(table, weights=None):
        return gpu.gather_reduce(table, indices, weights, offsets, reduce).sin().sum()

    leaves = [torch.tensor(each, requires_grad=True) for each in variables]
    torch.nn.functional.embedding_bag(
        torch.tensor(indices),
        leaves[0],
        torch.tensor(offsets[:-1]),
        mode=reduce,
        per_sample_weights=leaves[1] if reduce == "sum" else None,
    ).sin().sum().backward()
    for position, leaf in enumerate(leaves):
        assert relative_error(gpu.grad(loss, position)(*variables), leaf.grad) < 1e-14


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("skip", [False, True])
def test_second_derivatives_equal_finite_differences(gpu, reduce, skip):
    rng = np.random.default_rng(7)
    indices, kept = np.array([[0, -1, 1], [1, 1, 0]]), np.array([[1, 1, 1], [1, 0, 1]])

    def function(table, weights):
        return gpu.gather_reduce(table, indices, weights * kept, None, reduce, skip).sin()

    check(gpu, function, rng.standard_normal((2, 2)), rng.standard_normal((2, 3)))


def test_a_maximum_has_no_second_derivative(gpu):
    slope = gpu.grad(lambda table: gpu.gather_reduce(table, [[0, 1]], reduce="max").sin().sum())
    with pytest.raises(kw.Unimplemented, match="maximum has no derivative rule"):
        gpu.grad(lambda table: slope(table).sum())(TABLE)


def test_a_float64_table_has_a_float64_gradient_whatever_the_result_is(gpu):
    weights = np.array([[1 + 2.0**-40]])
    slope = gpu.grad(lambda x: gpu.gather_reduce(x, [[0]], weights, out_dtype=np.float16).sum())
    assert slope(np.ones((1, 1))) == weights


def test_equal_maxima_share_a_gradient_and_nan_takes_it(gpu):
    table = np.array([[1, 5, np.nan], [1, -np.inf, 2]], np.float32)
    cotangent, weights = np.full((1, 3), 6, np.float32), np.ones((1, 2), np.float32)
    of_table, of_weights = gpu.gather_reduce_backward(
        cotangent, table, [[0, 1]], weights, reduce="max"
    )
    assert of_table.tolist() == [[3, 6, 6], [3, 0, 0]]
    np.testing.assert_array_equal(of_weights, [[np.nan, 3]])


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_skipped_nan_row_spoils_no_gradient(gpu, reduce):
    table, weights = np.array([[np.nan], [4]]), np.array([[0, 2, np.nan]])
    results = gpu.gather_reduce_backward([[1.0]], table, [[0, 1, -1]], weights, None, reduce, True)
    share = 0.5 if reduce == "mean" else 1
    assert [each.tolist() for each in results] == [[[0], [2 * share]], [[0, 4 * share, 0]]]


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    ("table_shape", "index_shape"),
    [((4, 3), (0, 2)), ((4, 3), (2, 0)), ((4, 0), (2, 2)), ((0, 4), (2, 2))],
)
def test_empty_tensors_have_gradients_of_zero(gpu, reduce, table_shape, index_shape):
    arguments = np.ones(table_shape), np.full(index_shape, -1), np.ones(index_shape)
    assert_gradients_right(gpu, *arguments, reduce=reduce)


@pytest.mark.parametrize("view", [np.s_[:, 1:17], np.s_[:, 2:18], np.s_[::-1, :16], np.s_[:, ::2]])
def test_views_give_the_same_gradients(gpu, view):
    rng = np.random.default_rng(8)
    both = [random_table(rng, 6, 32, np.float16) for _ in range(2)]
    indices, weights = rng.integers(0, 6, (6, 2)), rng.random((6, 2), np.float32)
    results = gpu.gather_reduce_backward(*(gpu.put(x)[view] for x in both), indices, weights)
    expected = gradients(*(x[view] for x in both), indices, weights)
    assert max(map(relative_error, results, expected)) < 2**-11


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"indices": np.arange(300) // 50}, r"indices\[200\] is 4, but table has 4 rows"),
        ({"offsets": [0, 290, 10, 300]}, r"offsets\[2\] is 10, which is less than"),
        ({"offsets": [0, -5, 10, 2**40]}, r"offsets\[1\] is -5, but must be from 0 to 300"),
        ({"cotangent": TABLE}, r"cotangent has shape \[4, 3\], .* \[3, 3\] like the result"),
        ({"table": TABLE.astype(float)}, "cotangent is float32, but must be float64"),
    ],
)
def test_backward_names_bad_input(gpu, reduce, arguments, message):
    good = {"cotangent": TABLE[:3], "table": TABLE, "indices": np.zeros(300, int)}
    good |= {"weights": np.ones(300), "offsets": [0, 1, 2, 300], "reduce": reduce}
    with pytest.raises(kw.InvalidArgument, match=r"\(gather_reduce_backward\): " + message):
        gpu.gather_reduce_backward(**good | arguments)


@pytest.mark.large
def test_a_gradient_of_more_than_2_to_the_31_elements_is_written_at_its_last_row(gpu):
    cotangent = np.arange(1024, dtype=np.float16)[None]

    @gpu.program
    def last_rows(cotangent):
        table = gpu.broadcast_to(cotangent, (2**21 + 1, 1024))
        return gpu.gather_reduce_backward(cotangent, table, [[2**21]])[-2:]

    np.testing.assert_array_equal(last_rows(cotangent), [0 * cotangent[0], cotangent[0]])


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtypes", [FLOATS * 2, [np.float32] * 64], ids=["mixed", "most"])
def test_tables_of_any_shapes_each_match_the_definition(gpu, reduce, dtypes):
    rng = np.random.default_rng(9)
    problems = []
    for number, dtype in enumerate(dtypes):
        # Positive, so that no small sum's relative error is raised by cancellation.
        table = abs(random_table(rng, 5 + number, number * 3 % 20, dtype))
        offsets = np.array([0, 2, 300]) if number % 3 == 0 else None
        indices = rng.integers(-1, len(table), (number % 5, 3) if offsets is None else 300)
        weights = rng.random(indices.shape) if number % 2 else None
        problems.append((table, indices, weights, offsets))
    results = gpu.gather_reduce_tables(*zip(*problems, strict=True), reduce=reduce)
    for result, problem, dtype in zip(results, problems, dtypes, strict=True):
        assert result.dtype == dtype
        # The tolerances of the wide types are for short sums, and here are some of 300.
        tolerance = TOLERANCE[dtype] * (1 if result.itemsize == 2 else 4)
        assert relative_error(result, definition(*problem, reduce)) <= tolerance


def test_each_table_gets_its_gradient(gpu):
    def loss(tables, weights):
        first, _, third = gpu.gather_reduce_tables(tables, [[[0, 1]]] * 3, [None, None, weights])
        return first.sum() + 2 * third.sum()

    of_tables, of_weights = gpu.grad(loss, (0, 1))([TABLE[:2]] * 3, np.array([[3.0, 4.0]]))
    assert [each[:, 0].tolist() for each in of_tables] == [[1, 1], [0, 0], [6, 8]]
    assert of_weights.tolist() == [[6, 24]]


def test_an_error_names_its_table(gpu):
    with pytest.raises(kw.InvalidArgument, match=r"table 1: indices\[0, 1\] is 2, but table has 2"):
        gpu.gather_reduce_tables([TABLE, TABLE[:2], TABLE[:1]], [[[0, 2]]] * 3)
    with pytest.raises(kw.InvalidArgument, match=r"table 1: offsets\[1\] is 9"):
        gpu.gather_reduce_tables([TABLE] * 2, [[0]] * 2, offsets=[[0, 1], [0, 9]])
    with pytest.raises(kw.InvalidArgument, match="table 1: table is int64"):
        gpu.gather_reduce_tables([TABLE, [[1]]], [[[0]]] * 2)
    with pytest.raises(kw.InvalidArgument, match="indices has 1 items, but tables has 2"):
        gpu.gather_reduce_tables([TABLE] * 2, [[[0]]])
    with pytest.raises(kw.InvalidArgument, match="at least one table"):
        gpu.gather_reduce_tables([], [])
    with pytest.raises(kw.ResourceExhausted, match="65 tables, but the limit is 64"):
        gpu.gather_reduce_tables([TABLE] * 65, [[[0]]] * 65)


def test_very_many_empty_groups_of_empty_rows_take_no_time(gpu):
    table, indices = np.zeros((1, 0)), np.zeros((1 << 39, 0), int)
    out = gpu.gather_reduce(table, indices, timeout=20)
    assert out.shape == indices.shape
    assert gpu.gather_reduce_tables([table], [indices], timeout=20)[0].shape == out.shape
    assert gpu.gather_reduce_backward(out, table, indices, timeout=20).shape == table.shape
