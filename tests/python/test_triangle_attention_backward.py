"""Triangle attention's gradients against float64, with plain PyTorch as the yardstick."""

import re
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import kernelwire as kw
from plain_attention import Tf32Product
from problems.common import relative_error, to_torch
from problems.triangle_attention import MASKED_SCORE, Inputs, Shape, gradients, random_inputs
from test_triangle_attention import every_dtype, zeros

NAMES = ("dq", "dk", "dv", "dbias")


def pytorch_gradients(inputs, dout, scale=None, dtype=None, product=torch.matmul):
    q, k, v, bias = leaves = [to_torch(array).to(dtype).requires_grad_() for array in inputs[:4]]
    scores = product(q, k.mT) * (q.shape[-1] ** -0.5 if scale is None else scale) + bias
    if inputs.mask is not None:
        masked_score = max(MASKED_SCORE, torch.finfo(scores.dtype).min)
        scores = scores.masked_fill(torch.from_numpy(~inputs.mask), masked_score)
    out = product(scores.softmax(-1).to(v.dtype), v)
    found = torch.autograd.grad(out, leaves, to_torch(dout).to(dtype))
    return [each.double().numpy() for each in found]


def cotangent(inputs):
    return np.random.default_rng(99).standard_normal(inputs.q.shape).astype(inputs.q.dtype)


def backward(gpu, inputs, dout, **options):
    saved = gpu.triangle_attention(*inputs, return_stats=True, **options)
    return gpu.triangle_attention_backward(dout, *saved, *inputs, **options)


def assert_twice_the_error_at_most(found, yardstick, expected):
    for name, ours, theirs, right in zip(NAMES, found, yardstick, expected, strict=True):
        assert relative_error(ours, right) <= 2 * relative_error(theirs, right), name


def assert_accurate(gpu, inputs, scale=None, arguments=None):
    dout = cotangent(inputs)
    found = backward(gpu, arguments or inputs, dout, scale=scale)
    assert [each.dtype for each in found] == [each.dtype for each in inputs[:4]]
    yardstick = pytorch_gradients(inputs, dout, scale)
    assert_twice_the_error_at_most(found, yardstick, gradients(inputs, dout, scale))
    return found


def assert_same_bits(found, expected):
    for ours, right in zip(found, expected, strict=True):
        assert ours.tobytes() == right.tobytes()


def test_the_definition_is_pytorchs_in_float64():
    inputs = random_inputs(Shape(batch=2), np.float32)
    inputs.mask[:, 1] = False
    dout = cotangent(inputs)
    expected = pytorch_gradients(inputs, dout, 0.3, torch.float64)
    assert max(map(relative_error, gradients(inputs, dout, 0.3), expected)) < 1e-13


@every_dtype
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_are_accurate(gpu, dtype, seed):
    rng = np.random.default_rng(seed)
    shape = Shape(*map(int, rng.integers(1, [3, 6, 4, 200, 200])), 8 * int(rng.integers(1, 17)))
    bias_dtype = np.float32 if seed % 2 else dtype
    assert_accurate(gpu, random_inputs(shape, dtype, bias_dtype, [None, 0.1, 0.9][seed % 3], seed))


@every_dtype
@pytest.mark.parametrize("axis", ["queries", "keys"])
def test_lengths_either_side_of_every_tile(gpu, dtype, axis):
    for tile in (1, 8, 16, 32, 64, 96, 128, 256):
        for length in range(max(tile - 1, 1), tile + 2):
            assert_accurate(gpu, random_inputs(Shape(**{axis: length}), dtype))


@every_dtype
@pytest.mark.parametrize("head_size", [1, 4, 7, 8, 16, 24, 32, 40, 64, 72, 128])
def test_head_sizes(gpu, dtype, head_size):
    shape = Shape(heads=1, queries=130, keys=165, head_size=head_size)
    for bias_dtype in {dtype, np.float32}:
        assert_accurate(gpu, random_inputs(shape, dtype, bias_dtype))


@pytest.mark.parametrize("dtype", [kw.bfloat16, np.float32])
@pytest.mark.parametrize("rows", [1, 2, 5, 37])
def test_dbias_sums_any_count_of_rows(gpu, dtype, rows):
    assert_accurate(gpu, random_inputs(Shape(batch=2, rows=rows, heads=1), dtype))


@pytest.mark.parametrize("bias_dtype", [np.float16, np.float32])
def test_more_tasks_than_multiprocessors_are_accurate(gpu, bias_dtype):
    assert_accurate(gpu, random_inputs(Shape(2, 51, 3, 130, 140, 16), np.float16, bias_dtype))


@pytest.mark.parametrize("dtype", [np.float16, kw.bfloat16])
@pytest.mark.parametrize("float32_bias", [False, True])
def test_a_few_unusual_queries_may_lie_among_ordinary_ones(gpu, dtype, float32_bias):
    shape = Shape(queries=256, keys=150)
    inputs = random_inputs(shape, dtype, np.float32 if float32_bias else dtype)
    inputs.mask[..., 5], inputs.mask[..., 77] = True, False
    inputs.bias[..., 70, :] = np.where(np.arange(shape.keys) == 5, 0, -np.inf)
    inputs.bias[..., 200:203, :] += np.array([[50], [62], [100]], inputs.bias.dtype)
    dirty = Inputs(*(array.copy() for array in inputs))
    dirty.k[..., 77, :] = dirty.bias[..., 77] = np.nan
    dq, dk, dv, dbias = assert_accurate(gpu, inputs, arguments=dirty)
    assert not any(each.any() for each in (dq[..., 70, :], dbias[..., 70, :], dbias[..., 77]))
    assert not any(each[..., 77, :].any() for each in (dk, dv))


def test_dbias_keeps_float32s_digits_over_3000_rows(gpu):
    assert_accurate(gpu, random_inputs(Shape(1, 3000, 1, 9, 11, 8), np.float32))


@every_dtype
@pytest.mark.parametrize("axis", ["queries", "keys"])
def test_long_sums_are_accurate(gpu, dtype, axis):
    assert_accurate(gpu, random_inputs(Shape(rows=1, heads=1, **{axis: 3000}), dtype))


@pytest.mark.parametrize("head_size", [4, 32, 64, 128])
def test_tf32_is_as_accurate_as_rounding_the_operands(gpu, backend, head_size):
    inputs = random_inputs(Shape(heads=1, queries=130, keys=165, head_size=head_size), np.float32)
    inputs.bias[..., ::2, :] *= 20
    dout = cotangent(inputs)
    found, expected = backward(gpu, inputs, dout, compute="tf32"), gradients(inputs, dout)
    yardstick = pytorch_gradients(inputs, dout, product=Tf32Product.apply)
    assert_twice_the_error_at_most(found, yardstick, expected)
    assert (relative_error(found[2], expected[2]) > 1e-5) == (backend != "cpu")


@every_dtype
@pytest.mark.parametrize("scale", [0, -0.3, 1])
def test_any_scale(gpu, dtype, scale):
    assert_accurate(gpu, random_inputs(Shape(), dtype), scale)


@every_dtype
@pytest.mark.parametrize("spread", [10, 50])
def test_a_float32_bias_may_give_a_few_keys_all_the_weight(gpu, dtype, spread):
    inputs = random_inputs(Shape(), dtype, np.float32)
    inputs.bias[...] *= spread
    assert_accurate(gpu, inputs)


@every_dtype
def test_kept_keys_may_tie_with_masked_ones(gpu, dtype):
    inputs = random_inputs(Shape(), dtype, np.float32, masked=0.5)
    inputs.bias[...] = MASKED_SCORE
    dout = cotangent(inputs)
    # Only float32 rounds the products away, and so makes the tie.
    expected = pytorch_gradients(inputs, dout, dtype=torch.float32)
    errors = map(relative_error, backward(gpu, inputs, dout), expected)
    assert max(errors) < 4 * float(ml_dtypes.finfo(dtype).eps)


@every_dtype
@pytest.mark.parametrize("keys", [5, 130])
def test_a_row_with_every_key_masked_passes_gradients_only_to_v(gpu, dtype, keys):
    inputs = random_inputs(Shape(keys=keys), dtype)
    inputs.mask[:, 1] = False
    dq, dk, dv, _ = found = assert_accurate(gpu, inputs)
    assert not dq[:, 1].any()
    assert not dk[:, 1].any()
    share = cotangent(inputs)[:, 1].astype(np.float64).sum(axis=-2, keepdims=True) / keys
    rounding = float(ml_dtypes.finfo(dtype).eps)
    assert relative_error(dv[:, 1], np.broadcast_to(share, dv[:, 1].shape)) < 3 * rounding
    inputs.q[:, 1] = np.nan
    np.testing.assert_equal(backward(gpu, inputs, cotangent(inputs)), found)


@every_dtype
@pytest.mark.parametrize("garbage", [np.nan, np.inf, 6e4])
def test_nothing_of_a_masked_key_shows(gpu, dtype, garbage):
    inputs = random_inputs(Shape(keys=200), dtype)
    hidden = [0, 37, 100, 199]
    inputs.mask[..., hidden] = False
    dirty = Inputs(*(array.copy() for array in inputs))
    dirty.k[..., hidden, :] = dirty.bias[..., hidden] = garbage
    dirty.v[..., hidden, :] = 6e4
    _, dk, dv, dbias = assert_accurate(gpu, inputs, arguments=dirty)
    assert not any(each.any() for each in (dk[..., hidden, :], dv[..., hidden, :]))
    assert not dbias[..., hidden].any()


@every_dtype
def test_a_lone_key_passes_gradients_only_to_v(gpu, dtype):
    kept = [0, 31, 32, 140, 199]
    inputs = random_inputs(Shape(rows=len(kept), keys=200), dtype, masked=1)
    inputs.mask[0, range(len(kept)), 0, 0, kept] = True
    dq, dk, _, dbias = assert_accurate(gpu, inputs)
    assert not any(each.any() for each in (dq, dk, dbias))


@every_dtype
def test_a_bias_of_minus_infinity_hides_keys(gpu, dtype):
    inputs = random_inputs(Shape(keys=300), dtype, masked=None)
    inputs.bias[..., ::2, :170] = inputs.bias[..., 1::2, 100:] = -np.inf
    assert not assert_accurate(gpu, inputs)[3][np.isinf(inputs.bias)].any()


@every_dtype
@pytest.mark.parametrize("value", [-1e30, 1e30])
def test_a_bias_that_swamps_every_product_weighs_the_keys_equally(gpu, dtype, value):
    inputs = random_inputs(Shape(keys=130), dtype, np.float32, masked=None)
    inputs.bias[..., ::3, :] = value
    assert_accurate(gpu, inputs)


@every_dtype
@pytest.mark.parametrize(("offset", "slope"), [(-120, 0), (120, 0), (-100, 0.3)])
def test_scores_may_lie_far_from_zero(gpu, dtype, offset, slope):
    inputs = random_inputs(Shape(rows=2, heads=1, keys=704), dtype, np.float32)
    inputs.bias[...] += offset + slope * np.arange(704)
    assert_accurate(gpu, inputs)


@every_dtype
@pytest.mark.parametrize("columns", [slice(8, 40), slice(1, 33), slice(9, 4, -1)], ids=str)
def test_transposed_reversed_and_unaligned_views_give_the_same_bits(gpu, dtype, columns):
    inputs = random_inputs(Shape(2, 5, 3, 37, 45, len(range(64)[columns])), dtype)
    arguments = (cotangent(inputs), *gpu.triangle_attention(*inputs, return_stats=True), *inputs)

    def view(array):
        """Store the axes as the ending node does, with the rows reversed and in wider lines."""
        has_heads = array.shape in (inputs.q.shape, inputs.k.shape)
        order = (0, 3, 1, 2, 4) if has_heads else tuple(reversed(range(array.ndim)))
        index = np.s_[:, ::-1, ..., columns if has_heads else slice(None)]
        whole = np.zeros((*array.shape[:-1], 64) if has_heads else array.shape, array.dtype)
        whole[index] = array
        stored = gpu.put(np.ascontiguousarray(whole.transpose(order)))
        return stored.transpose(*np.argsort(order).tolist())[index]

    found = gpu.triangle_attention_backward(*map(view, arguments))
    assert_same_bits(found, gpu.triangle_attention_backward(*arguments))


@pytest.mark.parametrize("axis", ["batch", "rows", "heads", "queries", "keys"])
def test_with_no_scores_every_gradient_is_zero(gpu, axis):
    inputs = random_inputs(Shape(**{axis: 0}), np.float16, np.float32)
    for found, like in zip(backward(gpu, inputs, cotangent(inputs)), inputs[:4], strict=True):
        np.testing.assert_array_equal(found, np.zeros_like(like), strict=True)


def test_many_threads_get_the_same_bits(gpu):
    inputs = random_inputs(Shape(rows=21, heads=1, head_size=88), np.float16, np.float32)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: backward(gpu, inputs, cotangent(inputs)), range(8)))
    expected = assert_accurate(gpu, inputs)
    for result in results:
        assert_same_bits(result, expected)


@pytest.mark.parametrize("argnums", [(0, 1, 2, 3), (0,), (1,), (2,), (3,), (1, 3)], ids=str)
@pytest.mark.parametrize("masked", [None, 0.1])
def test_grad_takes_the_backward_step_for_what_is_wanted(gpu, argnums, masked):
    inputs = random_inputs(Shape(), np.float32, masked=masked)
    dout = cotangent(inputs)

    def loss(q, k, v, bias):
        return (gpu.triangle_attention(q, k, v, bias, inputs.mask, 0.3, "tf32") * dout).sum()

    expected = backward(gpu, inputs, dout, scale=0.3, compute="tf32")
    assert_same_bits(gpu.grad(loss, argnums)(*inputs[:4]), [expected[i] for i in argnums])


def test_grad_runs_the_forward_kernel_once(gpu):
    inputs = random_inputs(Shape(), np.float32)

    @gpu.program
    def both(dout, *inputs):
        out, pullback = gpu.vjp(lambda *own: gpu.triangle_attention(*own, inputs[4]), *inputs[:4])
        return out, pullback(dout)

    both(cotangent(inputs), *inputs)
    assert sum(step.kernels for step in gpu.last_timing.steps) == 2


def test_grad_adds_up_an_input_that_has_three_roles(gpu):
    x, _, _, bias, _ = random_inputs(Shape(keys=40), np.float32)
    found = gpu.grad(lambda x: gpu.triangle_attention(x, x, x, bias).sum())(x)
    assert relative_error(found, sum(gradients(Inputs(x, x, x, bias), np.ones_like(x))[:3])) < 1e-5


def test_no_gradient_passes_through_the_stats(gpu):
    q, *others = random_inputs(Shape(), np.float32)
    with pytest.raises(kw.Unimplemented, match="lse and amax have no derivative rule"):
        gpu.grad(lambda q: gpu.triangle_attention(q, *others, return_stats=True)[1].sum())(q)


def test_a_deadline_frees_a_cpu_from_minutes_of_work(serve):
    with kw.connect(serve("--streams=1").address) as gpu:
        length, zero = 2**12, gpu.put(np.zeros(1, np.float32))
        q = zero.broadcast_to((1, 2**10, 1, length, 1))
        inputs = q, q, q, zero.broadcast_to((1, 1, 1, length, length))
        with pytest.raises(kw.DeadlineExceeded):
            gpu.triangle_attention(*inputs, timeout=0.2)
        with pytest.raises(kw.DeadlineExceeded):
            gpu.triangle_attention_backward(q, q, q[..., 0], q[..., 0], *inputs, timeout=0.5)
        assert gpu.add(zero, 1, timeout=20) == 1


@pytest.mark.large
def test_3000_rows_queries_and_keys_and_offsets_past_two_to_the_31(gpu, backend):
    if backend == "cpu":
        pytest.skip("it would take a CPU most of an hour")
    length, heads = 3000, 8
    # Every row and head is the same, which a broadcast gives without memory of its own.
    one = random_inputs(Shape(1, 1, 1, length, length, 32), kw.bfloat16)
    dout = cotangent(one)
    q, k, v, big_dout = (
        gpu.put(array).broadcast_to((1, length, heads, length, 32)) for array in (*one[:3], dout)
    )
    bias = gpu.put(one.bias).broadcast_to((1, 1, heads, length, length))
    mask = gpu.put(one.mask).broadcast_to((1, length, 1, 1, length))
    found = backward(gpu, (q, k, v, bias, mask), big_dout, keep=True)
    dq, dk, dv, dbias = gradients(one, dout)
    for ours, expected in zip(found, (dq, dk, dv, length * dbias), strict=True):
        assert relative_error(ours[:, -1:, -1:].numpy(), expected) < 2**-7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dout": zeros(1, 3, 2, 41, 32)}, "dout has shape [1, 3, 2, 41, 32], but must have shape"),
        ({"dout": zeros(1, 3, 2, 40, 32, dtype="f")}, "dout is float32, but must be float16"),
        ({"dout": None}, "input 8 (dout) is missing"),
        ({"out": zeros(3)}, "out has shape [3], but must have shape [1, 3, 2, 40, 32] like q"),
        ({"lse": zeros(1, 3, 2, 40)}, "lse is float16, but must be float32"),
        ({"amax": zeros(40, dtype="f")}, "amax has shape [40], but must have shape [1, 3, 2, 40]"),
        ({"amax": None}, "input 7 (amax) is missing"),
        ({"v": zeros(1, 3, 2, 71, 32)}, "v has shape [1, 3, 2, 71, 32], but must have shape [1, 3"),
        ({"q": zeros(1, 3, 2, 40, 136)}, "q has head size 136, but it must be 1 to 7 or a"),
        ({"scale": np.inf}, "scale is inf, but must be finite"),
    ],
)
def test_bad_input_is_refused_by_name(gpu, change, message):
    inputs = random_inputs(Shape(), np.float16)
    stats = zeros(1, 3, 2, 40, dtype="f")
    saved = {"dout": inputs.q, "out": inputs.q, "lse": stats, "amax": stats}
    with pytest.raises(kw.InvalidArgument, match=re.escape(message)):
        gpu.triangle_attention_backward(**saved | inputs._asdict() | change)
