"""General attention against its definition in float64, with plain PyTorch as the yardstick."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kernelwire as kw
from plain_attention import Tf32Product, evaluate
from problems.attention import one_head, random_inputs
from problems.common import relative_error, to_torch

DTYPES = [np.float16, kw.bfloat16, np.float32]
every_dtype = pytest.mark.parametrize("dtype", DTYPES)


def normal(shape, dtype, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def run(gpu, arguments, dout):
    out, lse, amax = gpu.attention(**arguments, return_stats=True)
    gradients = gpu.attention_backward(dout, out, lse, amax, **arguments)
    results = dict(zip(("dq", "dk", "dv", "dbias"), gradients, strict=False))
    return {"out": out, "log_sums": lse.astype(np.float64) + amax, **results}


def assert_within_rule(results, arguments, dout=None, multiply=torch.matmul):
    expected, plain = evaluate(arguments, dout), evaluate(arguments, dout, None, multiply)
    for name in results.keys() - {"log_sums"}:
        assert results[name].dtype == arguments[{"out": "q"}.get(name, name[1:])].dtype
        allowed = 2 * relative_error(plain[name], expected[name])
        assert relative_error(results[name], expected[name]) <= allowed, name
    return expected


def assert_accurate(gpu, arguments, given=None):
    """Check the output, the stats and every gradient. `given` replaces arguments on the server."""
    dout = normal(arguments["q"].shape, arguments["q"].dtype)
    results = run(gpu, arguments | (given or {}), dout)
    expected = assert_within_rule(results, arguments, dout)
    # A GPU's soft cap has 11 bits in the 16-bit dtypes.
    tolerance = 2e-3 if "soft_cap" in arguments else 2e-5
    np.testing.assert_allclose(results["log_sums"], expected["log_sums"], tolerance, tolerance)
    return results


def random_arguments(dtype, seed):
    rng = np.random.default_rng([seed, DTYPES.index(dtype)])

    def chance(share=0.4):
        return rng.random() < share

    def some_of(shape):
        shape = [size if chance(0.6) else 1 for size in shape]
        return shape[rng.integers(0, 3) :]

    sequences, key_heads, group = map(int, rng.integers(1, [4, 3, 5]))
    sizes = {"query": int(rng.integers(20, 150)), "key": int(rng.integers(40, 200))}
    head_size = int(rng.choice([16, 24, 40, 64, 80, 128]))
    arguments = random_inputs(
        dtype, sequences, key_heads * group, key_heads, *sizes.values(), head_size, seed=seed
    )
    for side, names in (("query", "q"), ("key", "kv")):
        room = np.full(sequences, sizes[side])
        if chance():
            arguments |= {name: arguments[name][:1] for name in names}
            ends = np.sort(rng.integers(sizes[side] // 4, sizes[side] + 1, sequences))
            arguments[f"{side}_offsets"] = np.array([0, *ends], rng.choice([np.int32, np.int64]))
            room = np.diff(arguments[f"{side}_offsets"])
        if chance():
            arguments[f"{side}_lengths"] = rng.integers(room // 2, room + 1)
    scores = (*arguments["q"].shape[:3], sizes["key"])
    if chance():
        shape = [*some_of(scores)[:-1], sizes["key"]]
        arguments["bias"] = normal(shape, dtype if chance(0.6) else np.float32, seed)
    if chance():
        arguments["mask"] = rng.random(some_of(scores)) < 0.8
    if chance(0.6):
        arguments["causal"] = str(rng.choice(["top_left", "bottom_right"]))
    if chance():
        arguments["window"] = tuple(int(rng.integers(3, 80)) if chance(0.7) else None for _ in "lr")
    if chance(0.3):
        arguments["soft_cap"] = rng.uniform(1, 30)
    if chance(0.3):
        arguments["scale"] = rng.uniform(-0.3, 0.3)
    return arguments


def paged(arguments, size, seed=0):
    """Scatter k and v over shuffled pages. All that no sequence owns is NaN, or page -1."""
    batch, heads, keys, head_size = arguments["k"].shape
    table = np.random.default_rng(seed).permutation(batch * keys // size + 2)[2:].reshape(batch, -1)
    owned = np.arange(keys) < np.asarray(arguments["key_lengths"])[:, None]
    caches = {}
    for name in "kv":
        rows = arguments[name].transpose(0, 2, 1, 3).copy()
        rows[~owned] = np.nan
        cache = np.full((table.size + 2, size, heads, head_size), np.nan, rows.dtype)
        cache[table] = rows.reshape(batch, -1, size, heads, head_size)
        caches[name] = cache.transpose(0, 2, 1, 3)
    return caches | {"page_table": np.where(owned[:, ::size], table, -1).astype(np.int32)}


@every_dtype
@pytest.mark.parametrize("seed", range(16))
def test_random_shapes_and_options_are_accurate(gpu, dtype, seed):
    assert_accurate(gpu, random_arguments(dtype, seed))


@every_dtype
@pytest.mark.parametrize("keys", [2, 3, 4, 8])
def test_a_few_keys_are_accurate(gpu, dtype, keys):
    for seed, head_size in enumerate([16, 64, 128, 64]):
        assert_accurate(gpu, random_inputs(dtype, 2, 4, 2, 50, keys, head_size, seed=seed))


@pytest.mark.parametrize("causal", [None, "top_left"])
def test_both_definitions_are_pytorchs(causal):
    arguments = random_inputs(np.float32, 1, 1, 1, queries=600) | {"causal": causal}
    peer = torch.nn.functional.scaled_dot_product_attention(
        *(to_torch(arguments[name]).double() for name in "qkv"),
        is_causal=bool(causal),
        enable_gqa=True,
    )
    dout = normal(arguments["q"].shape, np.float32)
    expected = evaluate(arguments, dout)
    assert relative_error(expected["out"], peer.numpy()) < 1e-14
    head = one_head(*(arguments[name][0, 0] for name in "qkv"), dout[0, 0], causal=bool(causal))
    for name, result in zip(("out", "dq", "dk", "dv"), head, strict=True):
        assert relative_error(result, expected[name][0, 0]) < 1e-14


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"causal": "top_left"}, ["10000", "11000", "11100"]),
        ({"causal": "bottom_right"}, ["11100", "11110", "11111"]),
        ({"causal": "bottom_right", "key_lengths": [2]}, ["00000", "10000", "11000"]),
        ({"causal": "bottom_right", "query_lengths": [2]}, ["11110", "11111", "00000"]),
        ({"causal": "top_left", "window": (1, 3)}, ["10000", "11000", "01100"]),
        ({"window": (0, 1)}, ["00110", "00011", "00001"]),
        ({"window": (2**62, None)}, ["11111", "11111", "11111"]),
        ({"query_offsets": [0, 1, 3], "key_offsets": [0, 2, 4]}, ["11000", "00110", "00110"]),
    ],
)
def test_which_keys_a_query_sees(gpu, options, seen):
    keys = np.eye(5, 8, dtype=np.float32)[None, None]
    out = gpu.attention(np.zeros((1, 1, 3, 8), np.float32), keys, keys, **options)
    assert ["".join(str(int(weight > 0)) for weight in row[:5]) for row in out[0, 0]] == seen


@pytest.mark.parametrize("axis", ["queries", "keys"])
@pytest.mark.parametrize("causal", [None, "bottom_right"])
@pytest.mark.parametrize("head_size", [32, 64])
def test_lengths_either_side_of_every_tile(gpu, axis, causal, head_size):
    for length in (2, *(tile + step for tile in (16, 32, 64, 128, 256) for step in (-1, 0, 1))):
        arguments = random_inputs(kw.bfloat16, 1, 2, 2, head_size=head_size, **{axis: length})
        assert_accurate(gpu, arguments | {"causal": causal})


@every_dtype
@pytest.mark.parametrize("head_size", [3, 4, 8, 24, 32, 64, 128, 136, 256])
def test_head_sizes(gpu, dtype, head_size):
    assert_accurate(gpu, random_inputs(dtype, 1, 2, 1, head_size=head_size))


@pytest.mark.parametrize(
    ("dtype", "head_size"), [(np.float16, 64), (kw.bfloat16, 80), (kw.bfloat16, 128)]
)
@pytest.mark.parametrize("options", [{}, {"causal": "bottom_right"}, {"window": (200, 70)}])
def test_sequences_longer_than_shared_memory_holds(gpu, dtype, head_size, options):
    assert_accurate(gpu, random_inputs(dtype, 1, 2, 1, 520, 1100, head_size) | options)


def test_hopper_takes_plain_16_bit_heads(gpu, backend):
    if backend == "cpu":
        pytest.skip("the CPU back end has one method")
    is_hopper = backend == "cuda" and gpu.info().compute_capability == "9.0"
    for head_size, options, suits in [
        (64, {}, True),
        (32, {}, False),
        (64, {"soft_cap": 9}, False),
    ]:
        arguments = random_inputs(np.float16, head_size=head_size) | options
        expected = "wgmma" if is_hopper and suits else "mma.sync"
        results = gpu.attention(**arguments, return_stats=True)
        assert gpu.last_timing.steps[0].choices["products"] == expected
        gpu.attention_backward(results[0], *results, **arguments)
        assert gpu.last_timing.steps[0].choices["products"] == expected


def test_tf32_is_as_good_as_pytorch_with_rounded_operands(gpu):
    arguments = random_inputs(np.float32, head_size=64) | {"causal": "bottom_right"}
    dout = normal(arguments["q"].shape, np.float32)
    results = run(gpu, arguments | {"compute": "tf32"}, dout)
    assert_within_rule(results, arguments, dout, Tf32Product.apply)


@pytest.mark.parametrize(
    "shape", [(2, 4, 40, 70), (1, 4, 40, 70), (2, 1, 40, 70), (2, 1, 1, 70), (40, 70), (70,)]
)
@pytest.mark.parametrize("dtype", [kw.bfloat16, np.float32])
def test_a_broadcast_bias_gets_its_summed_gradient(gpu, dtype, shape):
    assert_accurate(
        gpu, random_inputs(dtype) | {"bias": normal(shape, dtype), "causal": "top_left"}
    )


@every_dtype
@pytest.mark.parametrize("spread", [10, 16, 50])
def test_a_float32_bias_may_give_a_few_keys_all_the_weight(gpu, dtype, spread):
    arguments = random_inputs(dtype, 1, 2, 1) | {"bias": spread * normal((2, 40, 70), np.float32)}
    dout = normal(arguments["q"].shape, dtype, 5)
    assert_within_rule(run(gpu, arguments, dout), arguments, dout)


@pytest.mark.parametrize("plain", [True, False])
def test_views_give_the_same_bits(gpu, plain):
    scores = {"bias": normal((4, 80, 140), np.float16), "mask": normal((80, 140), np.float32) < 1}
    scores = {} if plain else scores
    arguments = random_inputs(np.float16, queries=80, keys=140, head_size=64) | scores
    expected = assert_accurate(gpu, arguments)

    def tokens_first(array):
        return gpu.put(array.swapaxes(1, 2).copy()).transpose(0, 2, 1, 3)

    def unaligned(array):
        return gpu.put(np.pad(array, [(0, 0)] * 3 + [(1, 2)]))[..., 1:-2]

    def reversed_rows(array):
        return gpu.put(array[:, :, ::-1].copy())[:, :, ::-1]

    for view in (tokens_first, unaligned, reversed_rows):
        given = {name: view(arguments[name]) for name in "qkv"}
        given |= {name: gpu.put(array.T.copy()).T for name, array in scores.items()}
        results = assert_accurate(gpu, arguments, given)
        for name in ("out", "dq", "dk", "dv"):
            np.testing.assert_array_equal(results[name], expected[name])


def test_keys_may_be_broadcast_over_sequences_and_heads(gpu):
    q, k, v = random_inputs(kw.bfloat16, queries=80, keys=140, head_size=64).values()

    @gpu.program
    def attend(q, *shared):
        return gpu.attention(q, *(gpu.broadcast_to(each, k.shape) for each in shared))

    out = attend(q, k[0, 0], v[0, 0])
    k[:], v[:] = k[0, 0], v[0, 0]
    assert_within_rule({"out": out}, {"q": q, "k": k, "v": v})


@every_dtype
@pytest.mark.parametrize("head_size", [32, 128])
def test_nan_past_each_length_does_not_show(gpu, dtype, head_size):
    arguments = random_inputs(dtype, 3, queries=140, keys=200, head_size=head_size)
    arguments |= {"query_lengths": [140, 77, 3], "key_lengths": [133, 200, 0]}
    spoilt = {name: arguments[name].copy() for name in "qkv"}
    for number in range(3):
        spoilt["q"][number, :, arguments["query_lengths"][number] :] = np.nan
        for name in "kv":
            spoilt[name][number, :, arguments["key_lengths"][number] :] = np.nan
    results = assert_accurate(gpu, arguments, spoilt)
    for zeros in (results["out"][2], results["dq"][1, :, 77:], results["dv"][0, :, 133:]):
        assert not zeros.any()


@every_dtype
def test_a_query_with_no_key_gives_zeros(gpu, dtype):
    mask, bias = np.ones((40, 70), bool), np.zeros((40, 70), dtype)
    mask[3], bias[5], bias[7, :66] = False, -np.inf, -np.inf
    results = assert_accurate(gpu, random_inputs(dtype) | {"mask": mask, "bias": bias})
    assert not results["out"][:, :, [3, 5]].any()
    assert not results["dq"][:, :, [3, 5]].any()


def test_a_bias_that_swamps_every_score_keeps_the_weights_whole(gpu):
    arguments = random_inputs(np.float32) | {"bias": np.full((40, 70), -3e38, np.float32)}
    dout = np.ones_like(arguments["q"])
    results = run(gpu, arguments, dout)
    np.testing.assert_allclose(results["dv"], 2 * 40 / 70, rtol=1e-5)


@every_dtype
def test_scores_near_minus_120_have_finite_gradients(gpu, dtype):
    arguments = random_inputs(dtype, 1, 1, 1, 704, 704)
    arguments["q"][..., 0], arguments["k"][..., 0] = -26, 26
    assert np.median(assert_accurate(gpu, arguments)["log_sums"]) < -110


@every_dtype
@pytest.mark.parametrize("causal", ["top_left", "bottom_right"])
def test_causal_with_one_key(gpu, dtype, causal):
    arguments = random_inputs(dtype, queries=5, keys=1) | {"causal": causal}
    results = assert_accurate(gpu, arguments)
    assert not results["dq"].any()
    assert not results["dk"].any()


@pytest.mark.parametrize(("queries", "keys"), [(1, 6), (1, 344), (4, 18), (4, 129)])
def test_a_few_queries_with_sharp_weights_are_accurate_in_float32(gpu, queries, keys):
    arguments = random_inputs(np.float32, queries=queries, keys=keys, head_size=128)
    for causal in ("top_left", None):
        assert_accurate(gpu, arguments | {"causal": causal, "scale": 0.35})


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys"])
def test_empty_sizes_give_zeros(gpu, empty):
    arguments = random_inputs(np.float32, **{empty: 0}) | {"bias": np.ones(1, np.float32)}
    results = run(gpu, arguments, np.ones_like(arguments["q"]))
    assert np.isneginf(results.pop("log_sums")).all()
    for name, result in results.items():
        np.testing.assert_array_equal(
            result, np.zeros_like(arguments.get(name[1:], arguments["q"]))
        )


def test_grad_is_the_backward_step(gpu):
    arguments = random_inputs(np.float32) | {"bias": normal((40, 70), np.float32)}
    options = {"causal": "bottom_right", "soft_cap": 5.0, "key_lengths": np.array([70, 51])}
    dout = normal(arguments["q"].shape, np.float32)

    def loss(tensors):
        return (gpu.attention(**tensors, **options) * dout).sum()

    gradients = {f"d{name}": each for name, each in gpu.grad(loss)(arguments).items()}
    assert_within_rule(gradients, arguments | options, dout)
    dq = gpu.grad(lambda q: loss(arguments | {"q": q}))(arguments["q"])
    assert_within_rule({"dq": dq}, arguments | options, dout)


def test_what_has_no_gradient_says_so(gpu):
    q, k, v = random_inputs(np.float32).values()
    refusals = {
        "through lse or amax": lambda x: gpu.attention(x, k, v, return_stats=True)[1],
        "page_table has no gradients": lambda x: gpu.attention(x, k, v, page_table=[[0], [1]]),
        "no derivative rule": lambda x: gpu.append_to_cache(k, x[:, :2], [0, 0]),
    }
    for message, function in refusals.items():
        with pytest.raises(kw.Unimplemented, match=message):
            gpu.grad(lambda x, function=function: function(x).sum())(q)


@every_dtype
@pytest.mark.parametrize(("queries", "page_size"), [(1, 16), (3, 7), (50, 112)])
def test_decoding_reads_a_paged_cache(gpu, dtype, queries, page_size):
    arguments = random_inputs(dtype, 3, 8, 2, queries, 1120, 64)
    arguments |= {"key_lengths": [1120, 0, 613], "causal": "bottom_right"}
    out, lse, amax = gpu.attention(**arguments | paged(arguments, page_size), return_stats=True)
    expected = assert_within_rule({"out": out}, arguments)
    np.testing.assert_allclose(lse + amax, expected["log_sums"], atol=2e-5)
    if gpu.info().backend == "cuda" and queries == 1:
        assert int(gpu.last_timing.steps[0].choices["splits"]) > 1


def test_packed_queries_need_no_page_behind_their_window(gpu):
    arguments = random_inputs(kw.bfloat16, 3, queries=30, keys=96)
    arguments |= {"q": arguments["q"][:1], "query_offsets": [0, 1, 1, 28]}
    arguments |= {"key_lengths": [96, 5, 90], "causal": "bottom_right", "window": (20, None)}
    cache = paged(arguments, 16)
    cache["page_table"][:, :2] = -1
    assert_within_rule({"out": gpu.attention(**arguments | cache)}, arguments)


@pytest.mark.parametrize(("dtype", "head_size"), [(kw.bfloat16, 32), (np.float32, 3)])
def test_appending_writes_only_the_new_rows(gpu, dtype, head_size):
    cache, new = normal((6, 2, 8, head_size), dtype), normal((2, 2, 11, head_size), dtype, 2)
    table, lengths, counts = np.array([[4, 1, 3], [0, 5, -1]]), [13, 2], [11, 9]
    expected = cache.copy()
    for number in range(2):
        keys = lengths[number] + np.arange(counts[number])
        rows = new[number, :, : counts[number]].swapaxes(0, 1)
        expected[table[number, keys // 8], :, keys % 8] = rows
    resident = gpu.put(cache)
    padded = gpu.append_to_cache(resident, new, lengths, table, new_lengths=counts)
    np.testing.assert_array_equal(padded, expected)
    np.testing.assert_array_equal(resident.numpy(), cache)
    packed = np.concatenate(new, axis=1)[None]
    donated = kw.donate(resident)
    resident = gpu.append_to_cache(donated, packed, lengths, table, new_offsets=[0, 11, 20])
    np.testing.assert_array_equal(resident.numpy(), expected)


def test_a_program_decodes_in_a_cache_that_fills_the_memory(start):
    gpu = start("--device_memory_mib=24")
    whole = random_inputs(np.float16, queries=6, keys=6)
    caches = [gpu.full((2, 2, 1 << 15, 32), np.nan, np.float16, keep=True) for _ in "kv"]

    @gpu.program
    def decode(caches, lengths, q, *new):
        k, v = (gpu.append_to_cache(*pair, lengths) for pair in zip(caches, new, strict=True))
        return [k, v], gpu.attention(q, k, v, key_lengths=lengths + 1)

    outs = []
    for token in range(6):
        step = (whole[name][:, :, [token]] for name in "qkv")
        caches, out = decode(kw.donate(caches), np.full(2, token), *step)
        outs.append(out.numpy())
    assert_within_rule({"out": np.concatenate(outs, axis=2)}, whole | {"causal": "top_left"})


@pytest.mark.large
def test_the_last_page_of_a_cache_of_more_than_2_to_the_31_elements(gpu):
    arguments = random_inputs(np.float16, 1, 4, 2, 1, 16, 64)
    pages = 2**31 // (2 * 16 * 64) + 1
    cache = gpu.full((pages, 2, 16, 64), 0, np.float16, keep=True)
    cache = gpu.append_to_cache(kw.donate(cache), arguments["k"], [0], [[pages - 1]])
    out = gpu.attention(arguments["q"], cache, cache, page_table=[[pages - 1]])
    assert_within_rule({"out": out}, arguments | {"v": arguments["k"]})


def test_a_new_problem_from_many_threads(gpu):
    arguments = random_inputs(np.float16, head_size=56)
    with ThreadPoolExecutor(8) as threads:
        outs = list(threads.map(lambda _: gpu.attention(**arguments), range(8)))
    assert all((out == outs[0]).all() for out in outs)
    assert_within_rule({"out": outs[0]}, arguments)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


PACKED = {"q": zeros(1, 4, 40, 32), "k": zeros(1, 2, 70, 32), "v": zeros(1, 2, 70, 32)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": zeros(2, 4, 40)}, "q has shape [2, 4, 40], but must be [B, H, Q, D]"),
        ({"q": zeros(2, 4, 40, 264)}, "q has head size 264, but it must be from 1 to 256"),
        ({"q": zeros(2, 4, 40, 32, dtype=np.float64)}, "q is float64"),
        ({"q": zeros(2, 3, 40, 32)}, "k has 2 heads, but their number must divide the 3 of q"),
        ({"q": zeros(3, 4, 40, 32)}, "k has shape [2, 2, 70, 32], but must have shape [3, 2,"),
        ({"v": zeros(2, 2, 71, 32)}, "v has shape [2, 2, 71, 32], but must have shape"),
        ({"bias": zeros(2, 40, 70)}, "bias has shape [2, 40, 70], but must broadcast to [2, 4,"),
        ({"mask": zeros(70)}, "mask is float32, but must be bool"),
        ({"causal": True}, "causal is True, but must be one of None, 'top_left', 'bottom_right'"),
        ({"window": 5}, "window must be (left, right)"),
        ({"window": (-1, 0)}, "window_left is -1, but must not be negative"),
        ({"soft_cap": 0}, "soft_cap is 0, but must be from"),
        ({"scale": np.nan}, "scale is nan"),
        ({"key_lengths": [1, 2, 3]}, "key_lengths has shape [3], but must have shape [2]"),
        ({"key_lengths": [1.0, 2.0]}, "key_lengths is float64, but must be int32 or int64"),
        ({"key_lengths": [70, 71]}, "key_lengths[1] is 71, but must be from 0 to 70"),
        ({"query_lengths": [-(2**40), 41]}, f"query_lengths[0] is {-(2**40)}, but must be from 0"),
        ({"query_offsets": [0, 9, 40]}, "must have shape [1, 4, 40, 32] to go with query_offsets"),
        (PACKED | {"query_offsets": [0]}, "query_offsets gives no sequence, but q has 40 tokens"),
        (PACKED | {"key_offsets": [1, 70]}, "key_offsets[0] is 1, but offsets must start at 0"),
        (PACKED | {"key_offsets": [0, 71]}, "key_offsets[1] is 71"),
        (
            PACKED | {"query_offsets": [0, 30, 2, 40], "key_offsets": [0, 1, 2, 3]},
            "query_offsets[2] is 2",
        ),
        (PACKED | {"key_offsets": [0, 9], "key_lengths": [10]}, "key_lengths[0] is 10"),
        ({"page_table": [[0, 1], [1, 2]]}, "page_table[1, 1] is 2, but the cache has 2 pages"),
        ({"page_table": [[0], [-1]]}, "page_table[1, 0] is -1"),
        ({"page_table": [[0], [1]], "key_offsets": [0, 1, 2]}, "both key_offsets and a page_table"),
    ],
)
def test_bad_input_is_named_and_the_next_job_works(gpu, change, message):
    arguments = random_inputs(np.float32)
    with pytest.raises(kw.InvalidArgument, match=re.escape(message)):
        gpu.attention(**arguments | change)
    assert_within_rule({"out": gpu.attention(**arguments)}, arguments)


def test_bad_backward_input_is_named(gpu):
    q, k, v = random_inputs(np.float32).values()
    stats = zeros(2, 4, 40)
    with pytest.raises(kw.InvalidArgument, match=r"dout has shape \[2, 2, 70, 32\].* like q"):
        gpu.attention_backward(k, q, stats, stats, q, k, v)
    with pytest.raises(kw.InvalidArgument, match=r"amax has shape \[4, 40\]"):
        gpu.attention_backward(q, q, stats, stats[0], q, k, v)
    with pytest.raises(kw.InvalidArgument, match=r"key_lengths\[0\] is 99"):
        gpu.attention_backward(q, q, stats, stats, q, k, v, key_lengths=[99, 0])


@pytest.mark.parametrize(
    ("lengths", "table", "message"),
    [
        ([0, 6], None, "lengths[1] is 6, but must be from 0 to 8 less the sequence's new tokens"),
        ([-1, 0], None, "lengths[0] is -1"),
        ([0, 14], [[0, 1], [0, 1]], "lengths[1] is 14, but must be from 0 to 16 less"),
        ([0, 6], [[0, 9], [1, 2]], "page_table[1, 1] is 2, but the cache has 2 pages"),
    ],
)
def test_an_append_past_the_cache_is_refused(gpu, lengths, table, message):
    with pytest.raises(kw.InvalidArgument, match=re.escape(message)):
        gpu.append_to_cache(zeros(2, 1, 8, 8), zeros(2, 1, 3, 8), lengths, table)


def test_work_that_no_memory_bounds_has_a_limit(gpu):
    def attend(length):
        x = gpu.broadcast_to(zeros(8), (1, 1, length, 8))
        return gpu.attention(x[:, :, : 1 << 29], x, x)[0, 0, 0]

    with pytest.raises(kw.InvalidArgument, match="k has 536870913 tokens, but may have at most"):
        gpu.program(attend)(2**29 + 1)
    with pytest.raises(kw.ResourceExhausted, match=r"the limit is 2\^52"):
        gpu.program(attend)(2**25)
