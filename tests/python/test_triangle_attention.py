"""Triangle attention against its definition in float64, with plain PyTorch as the yardstick."""

import re
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import kernelwire as kw
from plain_attention import round_to_tf32
from problems import triangle_attention
from problems.common import relative_error, to_torch
from problems.triangle_attention import MASKED_SCORE, Inputs, Shape, protein_inputs, random_inputs

every_dtype = pytest.mark.parametrize("dtype", [np.float16, kw.bfloat16, np.float32])


def plain_pytorch(inputs, scale=None, dtype=None, operand=lambda tensor: tensor):
    q, k, v, bias = (to_torch(array).to(dtype) for array in inputs[:4])
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = operand(q) @ operand(k).mT * scale + bias
    if inputs.mask is not None:
        masked_score = max(MASKED_SCORE, torch.finfo(scores.dtype).min)
        scores = scores.masked_fill(torch.from_numpy(~inputs.mask), masked_score)
    return (operand(scores.softmax(-1).to(v.dtype)) @ operand(v)).double().numpy()


def assert_accurate(gpu, inputs, scale=None, arguments=None):
    """Check the accuracy rule and the stats, and that asking for the stats changes no bit."""
    arguments = arguments or inputs
    out, lse, amax = gpu.triangle_attention(*arguments, scale=scale, return_stats=True)
    assert (out.dtype, lse.dtype, amax.dtype) == (inputs.q.dtype, np.float32, np.float32)
    expected, expected_lse, expected_amax = triangle_attention.triangle_attention(inputs, scale)
    allowed = 2 * relative_error(plain_pytorch(inputs, scale), expected)
    assert relative_error(out, expected) <= allowed
    np.testing.assert_allclose(amax, expected_amax, rtol=2e-6, atol=2e-5)
    np.testing.assert_allclose(lse, expected_lse, atol=1e-4)
    assert (gpu.triangle_attention(*arguments, scale=scale) == out).all()
    return out


def assert_mean_of_values(out, v):
    mean = np.broadcast_to(v.astype(np.float64).mean(axis=-2, keepdims=True), out.shape)
    rounding = float(ml_dtypes.finfo(v.dtype).eps)
    np.testing.assert_allclose(out.astype(np.float64), mean, rtol=rounding, atol=2e-7)


@every_dtype
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_are_accurate(gpu, dtype, seed):
    rng = np.random.default_rng(seed)
    shape = Shape(*map(int, rng.integers(1, [3, 6, 4, 200, 200])), 8 * int(rng.integers(1, 17)))
    bias_dtype = np.float32 if seed % 2 else dtype
    masked = [None, 0.1, 0.9][seed % 3]
    assert_accurate(gpu, random_inputs(shape, dtype, bias_dtype, masked, seed))


@every_dtype
@pytest.mark.parametrize("axis", ["queries", "keys"])
def test_lengths_either_side_of_every_tile(gpu, dtype, axis):
    for tile in (1, 8, 16, 32, 64, 96, 128, 256):
        for length in range(max(tile - 1, 1), tile + 2):
            assert_accurate(gpu, random_inputs(Shape(**{axis: length}), dtype))


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 9])
def test_any_count_of_rows_shares_the_bias(gpu, rows):
    assert_accurate(gpu, random_inputs(Shape(batch=2, rows=rows), kw.bfloat16))


@every_dtype
@pytest.mark.parametrize("head_size", [1, 3, 4, 7, 8, 16, 24, 32, 40, 64, 72, 120, 128])
def test_head_sizes(gpu, dtype, head_size):
    shape = Shape(queries=130, keys=165, head_size=head_size)
    for bias_dtype in {dtype, np.float32}:
        assert_accurate(gpu, random_inputs(shape, dtype, bias_dtype))


@pytest.mark.parametrize("bias_dtype", [kw.bfloat16, np.float32])
def test_more_blocks_than_a_card_runs_at_once(gpu, bias_dtype):
    assert_accurate(gpu, random_inputs(Shape(3, 101, 3, 20, 150, 8), kw.bfloat16, bias_dtype))


def test_hopper_takes_small_16_bit_heads(gpu, backend):
    if backend == "cpu":
        pytest.skip("the CPU back end has one method")
    is_hopper = backend == "cuda" and gpu.info().compute_capability == "9.0"
    for head_size, dtype in [(32, np.float16), (40, np.float16), (32, np.float32)]:
        inputs = random_inputs(Shape(head_size=head_size), dtype)
        takes_wgmma = is_hopper and (head_size, dtype) == (32, np.float16)
        products = "wgmma" if takes_wgmma else "mma.sync"
        saved = gpu.triangle_attention(*inputs, return_stats=True)
        assert gpu.last_timing.steps[0].choices["products"] == products
        gpu.triangle_attention_backward(inputs.q, *saved, *inputs)
        assert gpu.last_timing.steps[0].choices["products"] == products


@every_dtype
def test_long_keys_are_accurate(gpu, dtype):
    assert_accurate(gpu, random_inputs(Shape(rows=1, heads=1, keys=5000), dtype))


@pytest.mark.parametrize("head_size", [4, 16, 32, 64, 128])
def test_tf32_is_as_accurate_as_rounding_the_operands(gpu, backend, head_size):
    inputs = random_inputs(Shape(queries=130, keys=165, head_size=head_size), np.float32)
    expected, _, expected_amax = triangle_attention.triangle_attention(inputs)
    out, _, amax = gpu.triangle_attention(*inputs, compute="tf32", return_stats=True)
    error = relative_error(out, expected)
    assert error <= 2 * relative_error(plain_pytorch(inputs, operand=round_to_tf32), expected)
    assert (error > 1e-5) == (backend != "cpu")
    assert relative_error(amax, expected_amax) < 2**-11
    np.testing.assert_array_equal(gpu.triangle_attention(*inputs, compute="32F_FAST_TF32"), out)


@every_dtype
@pytest.mark.parametrize("scale", [0, -0.3, 1])
def test_any_scale(gpu, dtype, scale):
    assert_accurate(gpu, random_inputs(Shape(), dtype), scale)


@every_dtype
def test_bias_from_a_protein_agrees_with_pytorch_in_float64(gpu, dtype):
    inputs = protein_inputs(72, dtype)
    expected = plain_pytorch(inputs, dtype=torch.float64)
    error = relative_error(gpu.triangle_attention(*inputs), expected)
    assert error <= 2 * relative_error(plain_pytorch(inputs), expected)


def test_the_demonstration_is_right(gpu):
    shown = triangle_attention.demonstrate(gpu)
    assert relative_error(shown.result, shown.expected) <= shown.tolerance


@every_dtype
@pytest.mark.parametrize("keys", [5, 130])
def test_a_row_with_every_key_masked_gives_the_mean_of_v(gpu, dtype, keys):
    inputs = random_inputs(Shape(keys=keys), dtype)
    inputs.mask[:, 1] = False
    assert_accurate(gpu, inputs)
    inputs.q[:, 1] = np.nan
    out, lse, amax = gpu.triangle_attention(*inputs, return_stats=True)
    assert_mean_of_values(out[:, 1], inputs.v[:, 1])
    np.testing.assert_allclose(lse[:, 1], np.log(keys), rtol=1e-6)
    assert (amax[:, 1] == MASKED_SCORE).all()


@every_dtype
@pytest.mark.parametrize("garbage", [np.nan, np.inf, 6e4])
def test_nothing_of_a_masked_key_shows(gpu, dtype, garbage):
    inputs = random_inputs(Shape(keys=200), dtype)
    hidden = [0, 37, 100, 199]
    inputs.mask[..., hidden] = False
    dirty = Inputs(*(array.copy() for array in inputs))
    dirty.k[..., hidden, :] = dirty.bias[..., hidden] = garbage
    dirty.v[..., hidden, :] = 6e4
    assert_accurate(gpu, inputs, arguments=dirty)


@every_dtype
def test_the_only_kept_key_may_come_anywhere(gpu, dtype):
    kept = [0, 31, 32, 140, 199]
    inputs = random_inputs(Shape(rows=len(kept), keys=200), dtype, masked=1)
    inputs.mask[0, range(len(kept)), 0, 0, kept] = True
    out = gpu.triangle_attention(*inputs)
    for row, key in enumerate(kept):
        assert (out[0, row] == inputs.v[0, row, :, key : key + 1]).all()


@every_dtype
@pytest.mark.parametrize("lowest", ["infinity", "finite"])
def test_a_very_negative_bias_hides_keys(gpu, dtype, lowest):
    inputs = random_inputs(Shape(keys=300), dtype, masked=None)
    value = -np.inf if lowest == "infinity" else ml_dtypes.finfo(dtype).min
    inputs.bias[..., ::2, :170] = inputs.bias[..., 1::2, 100:] = value
    assert_accurate(gpu, inputs)


@every_dtype
@pytest.mark.parametrize("value", [-1e9, -1e30, np.finfo(np.float32).min, 1e30])
def test_a_bias_that_swamps_every_product_gives_the_mean_of_v(gpu, dtype, value):
    inputs = random_inputs(Shape(keys=130), dtype, np.float32, masked=None)
    inputs.bias[..., 3, :] = value
    out, lse, amax = gpu.triangle_attention(*inputs, return_stats=True)
    assert_mean_of_values(out[..., 3:4, :], inputs.v)
    np.testing.assert_allclose(lse[..., 3], np.log(130), rtol=1e-6)
    assert (amax[..., 3] == np.float32(value)).all()


@every_dtype
def test_masked_keys_outweigh_a_bias_of_minus_infinity(gpu, dtype):
    inputs = random_inputs(Shape(rows=1, keys=130), dtype, masked=0.5)
    inputs.bias[...] = -np.inf
    assert_mean_of_values(gpu.triangle_attention(*inputs), inputs.v[..., ~inputs.mask.ravel(), :])


@every_dtype
def test_an_undefined_softmax_is_nan_for_that_query_alone(gpu, dtype):
    inputs = random_inputs(Shape(keys=130), dtype, masked=None)
    expected = triangle_attention.triangle_attention(inputs)[0]
    inputs.bias[..., 0, :] = -np.inf
    inputs.bias[..., 1, 70] = np.nan
    inputs.bias[..., 2, 70] = np.inf
    _, lse, amax = gpu.triangle_attention(*inputs, return_stats=True)
    assert np.isneginf([lse[..., 0], amax[..., 0]]).all()
    assert np.isnan(lse[..., 1:3]).all()
    out = gpu.triangle_attention(*inputs).astype(np.float64)
    assert np.isnan(out[..., :3, :]).all()
    rounding = float(ml_dtypes.finfo(dtype).eps)
    assert relative_error(out[..., 3:, :], expected[..., 3:, :]) < 4 * rounding


@every_dtype
@pytest.mark.parametrize(
    ("offset", "slope"), [(-120, 0), (120, 0), (0, 0.02), (0, 0.15), (-100, 0.3), (0, -0.3)]
)
def test_scores_may_lie_far_from_zero_and_keep_rising(gpu, dtype, offset, slope):
    inputs = random_inputs(Shape(rows=2, heads=1, keys=704), dtype, np.float32)
    inputs.bias[...] += offset + slope * np.arange(704)
    assert_accurate(gpu, inputs)


@every_dtype
def test_the_ending_node_form_takes_transposed_views(gpu, dtype):
    length, heads = 37, 2
    inputs = random_inputs(Shape(1, length, heads, length, length), dtype)
    # How a model holds them: [B, I, J, H, D], [B, 1, I, J, H] and [B, I, 1, 1, J].
    orders = [(0, 3, 1, 2, 4)] * 3 + [(0, 1, 4, 3, 2), (0, 4, 2, 3, 1)]
    views = [
        gpu.put(np.ascontiguousarray(array.transpose(order))).transpose(*np.argsort(order).tolist())
        for array, order in zip(inputs, orders, strict=True)
    ]
    assert_accurate(gpu, inputs, arguments=views)


@every_dtype
@pytest.mark.parametrize(
    "columns", [slice(8, 40), slice(1, 33), slice(0, 64, 2), slice(3, 8), slice(9, 1, -1)], ids=str
)
def test_strided_reversed_and_unaligned_views(gpu, dtype, columns):
    whole = random_inputs(Shape(2, 5, 3, 50, 101, 64), dtype)
    rows, heads, queries, keys = np.s_[::-2], np.s_[1:], np.s_[3:], np.s_[99:0:-2]
    indices = [
        np.s_[:, rows, heads, queries, columns],
        np.s_[:, rows, heads, keys, columns],
        np.s_[:, 1:4, :2, 1:51, columns],
        np.s_[:, :, heads, queries, keys],
        np.s_[:, rows, :, :, keys],
    ]
    inputs = Inputs(*(array[index].copy() for array, index in zip(whole, indices, strict=True)))
    views = [gpu.put(array)[index] for array, index in zip(whole, indices, strict=True)]
    assert_accurate(gpu, inputs, arguments=views)


@pytest.mark.parametrize("axis", ["batch", "rows", "heads", "queries", "keys"])
def test_empty_tensors(gpu, axis):
    inputs = random_inputs(Shape(**{axis: 0}), np.float16)
    out, lse, amax = gpu.triangle_attention(*inputs, return_stats=True)
    np.testing.assert_array_equal(out, np.zeros_like(inputs.q), strict=True)
    for stats in (lse, amax):
        np.testing.assert_array_equal(stats, np.full(out.shape[:-1], -np.inf, "f"), strict=True)


def test_many_threads_get_the_same_bits(gpu):
    inputs = random_inputs(Shape(head_size=88), np.float16)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: gpu.triangle_attention(*inputs), range(8)))
    expected = assert_accurate(gpu, inputs)
    assert all((result == expected).all() for result in results)


@pytest.mark.large
@pytest.mark.parametrize("head_size", [32, 128])
def test_offsets_past_two_to_the_31(gpu, backend, head_size):
    if backend == "cpu" and head_size == 128:
        pytest.skip("only on a GPU do the two head sizes take different kernels")
    length = 128
    rows = 2**31 // (length * head_size) + 1
    # Row n of the big tensor is row n % 3 of the small one.
    small = random_inputs(Shape(1, 3, 1, length, length, head_size), np.float16, masked=None)
    expected = gpu.triangle_attention(small.q, small.q, small.q, small.bias)
    indices = np.arange(rows)[:, None] % 3
    big = gpu.gather_reduce(small.q.reshape(3, -1), indices, keep=True)
    # All the rows would take a CPU a minute, so it gets the first and the last.
    view = big.reshape(1, rows, 1, length, head_size)[:, :: rows - 1 if backend == "cpu" else 1]
    out = gpu.triangle_attention(view, view, view, small.bias, keep=True)
    assert (out[0, 0].numpy() == expected[0, 0]).all()
    assert (out[0, -1].numpy() == expected[0, (rows - 1) % 3]).all()


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": zeros(3, 2, 40, 32)}, "q has shape [3, 2, 40, 32], but must be [B, N, H, Q, D]"),
        ({"q": zeros(1, 3, 2, 40, 32, dtype="d")}, "q is float64, but must be float16, bfloat16"),
        ({"k": zeros(1, 3, 2, 70, 32, dtype="f")}, "k is float32, but must be float16"),
        ({"k": zeros(1, 3, 1, 70, 32)}, "k has shape [1, 3, 1, 70, 32], but must have shape [1, 3"),
        ({"v": zeros(1, 3, 2, 71, 32)}, "v has shape [1, 3, 2, 71, 32], but must have shape [1, 3"),
        ({"bias": zeros(1, 3, 2, 40, 70)}, "must have shape [1, 1, 2, 40, 70] for [B, 1, H, Q, K]"),
        ({"bias": zeros(1, dtype=kw.bfloat16)}, "bias is bfloat16, but must be float16 or float32"),
        ({"bias": None}, "input 3 (bias) is missing"),
        ({"mask": zeros(1, 3, 1, 1, 70)}, "mask is float16, but must be bool"),
        ({"mask": zeros(3, 70, dtype=bool)}, "mask has shape [3, 70], but must have shape [1, 3,"),
        ({"scale": np.nan}, "scale is nan, but must be finite"),
        ({"scale": 1e39}, "scale is 1e+39, but must be finite as a float32"),
        ({"compute": "64F"}, "compute is '64F', but must be one of"),
    ],
)
def test_bad_input_is_refused_by_name(gpu, change, message):
    inputs = random_inputs(Shape(), np.float16)
    with pytest.raises(kw.InvalidArgument, match=re.escape(message)):
        gpu.triangle_attention(**inputs._asdict() | change)


@every_dtype
@pytest.mark.parametrize("head_size", [0, 12, 136])
def test_other_head_sizes_are_refused(gpu, dtype, head_size):
    message = f"q has head size {head_size}, but it must be 1 to 7 or a multiple of 8 up to 128"
    with pytest.raises(kw.InvalidArgument, match=message):
        gpu.triangle_attention(*random_inputs(Shape(head_size=head_size), dtype))


def test_work_that_no_memory_bounds_has_a_limit(gpu):
    @gpu.program
    def attend(length):
        x = gpu.broadcast_to(np.zeros(8, np.float32), (1, 1, 1, length, 8))
        bias = gpu.broadcast_to(np.zeros(1, np.float32), (1, 1, 1, 1 << 15, length))
        q = gpu.broadcast_to(np.zeros(8, np.float32), (1, 1 << 12, 1, 1 << 15, 8))
        k = gpu.broadcast_to(x, (1, 1 << 12, 1, length, 8))
        return gpu.triangle_attention(q, k, k, bias)[0, 0, 0, 0]

    with pytest.raises(kw.ResourceExhausted, match=r"the limit is 2\^52"):
        attend(2**23)
