"""The triangle multiplicative update and the Pairformer example, against PyTorch."""

import re

import numpy as np
import pytest
import torch

import kernelwire as kw
from examples import pairformer
from problems.common import relative_error, to_torch
from problems.pairformer import (
    block_weights,
    each_array,
    random_pairs,
    torch_block,
    torch_update,
    update_weights,
)

both_directions = pytest.mark.parametrize("direction", ["outgoing", "incoming"])


def in_float64(array):
    return to_torch(array) if array.dtype == bool else to_torch(array).double()


def expected_update(direction, convert=in_float64, eps=1e-5, **arrays):
    return torch_update(direction=direction, eps=eps, **each_array(convert, arrays)).double()


def small_arguments(dtype=np.float64):
    x, mask = random_pairs(2, 7, 6, dtype)
    return {"x": x, "mask": mask} | update_weights(6, 5, 3, dtype)


@both_directions
@pytest.mark.parametrize("dtype", [np.float16, kw.bfloat16, np.float32])
@pytest.mark.parametrize(("batch", "length", "channels"), [(1, 40, 64), (2, 13, 24)])
def test_the_error_is_at_most_twice_pytorchs(gpu, direction, dtype, batch, length, channels):
    x, mask = random_pairs(batch, length, channels, dtype)
    arguments = {"x": x, "mask": mask} | update_weights(channels, channels, channels, dtype)
    found = gpu.triangle_multiplicative_update(direction=direction, **arguments)
    expected = expected_update(direction, **arguments)
    assert found.dtype == dtype
    allowed = 2 * relative_error(expected_update(direction, to_torch, **arguments), expected)
    assert relative_error(found, expected) <= allowed


def test_precision_allows_tf32_only_when_asked(gpu):
    x, mask = random_pairs(1, 64, 64, np.float32)
    arguments = {"x": x, "mask": mask} | update_weights(64, 64, 64, np.float32)
    expected = expected_update("outgoing", **arguments)
    for precision, tolerance in (None, 2e-6), ("IEEE", 2e-6), ("TF32", 4e-3):
        found = gpu.triangle_multiplicative_update(precision=precision, **arguments)
        assert relative_error(found, expected) < tolerance
    with pytest.raises(kw.InvalidArgument, match="precision is 'fast', but must be one of"):
        gpu.triangle_multiplicative_update(precision="fast", **arguments)


@both_directions
@pytest.mark.parametrize("leading", [(), (1,), (2, 3)], ids=str)
@pytest.mark.parametrize("length", [0, 1, 5])
def test_any_leading_axes_and_widths(gpu, direction, leading, length):
    rng = np.random.default_rng(0)
    x, mask = rng.standard_normal((*leading, length, length, 6)), rng.random((length, length))
    arguments = {"x": x, "mask": mask} | update_weights(6, 5, 3, np.float64)
    found = gpu.triangle_multiplicative_update(direction=direction, eps=0.1, **arguments)
    assert relative_error(found, expected_update(direction, eps=0.1, **arguments)) < 1e-13


def test_only_the_projections_weights_are_needed(gpu):
    given = small_arguments()
    needed = {name: array for name, array in given.items() if re.match("x|[pg]_.*weight", name)}
    for name in ["x", *given.keys() - needed.keys()]:
        arguments = needed | {name: given[name]}
        found = gpu.triangle_multiplicative_update(**arguments)
        assert relative_error(found, expected_update("outgoing", **arguments)) < 1e-13, name


def test_float32_parameters_go_with_16_bit_pairs(gpu):
    arguments = small_arguments(np.float32)
    arguments["x"] = arguments["x"].astype(np.float16)
    found = gpu.triangle_multiplicative_update(**arguments)
    assert found.dtype == np.float16
    assert relative_error(found, expected_update("outgoing", **arguments)) < 2**-8


def test_what_a_bool_mask_hides_reaches_no_other_pair(gpu):
    arguments = small_arguments()
    expected, kept = expected_update("outgoing", **arguments).numpy(), arguments["mask"]
    arguments["x"][~kept] = np.nan
    found = gpu.triangle_multiplicative_update(**arguments)
    assert relative_error(found[kept], expected[kept]) < 1e-13


def test_every_argument_may_be_a_view(gpu):
    arguments = small_arguments()
    views = each_array(lambda array: gpu.put(array[::-1].T.copy()).T[::-1], arguments)
    found = gpu.triangle_multiplicative_update(**views)
    assert relative_error(found, expected_update("outgoing", **arguments)) < 1e-13


@both_directions
def test_no_kernel_only_copies(gpu, direction):
    gpu.triangle_multiplicative_update(direction=direction, **small_arguments(np.float32))
    products, norms, gates = 5, 1 + 3, 2
    assert gpu.last_timing.steps[0].kernels == products + norms + gates


@both_directions
def test_every_gradient_is_pytorchs(gpu, direction):
    arguments = small_arguments()
    arguments["mask"] = 0.5 + arguments["mask"]
    leaves = each_array(lambda array: to_torch(array).requires_grad_(), arguments)
    torch_update(direction=direction, **leaves).sin().sum().backward()

    def loss(own):
        return np.sin(gpu.triangle_multiplicative_update(direction=direction, **own)).sum()

    for name, found in gpu.grad(loss)(arguments).items():
        assert relative_error(found, leaves[name].grad) < 1e-12, name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((7, 6))}, "x has shape [7, 6], but must be [..., N, N, C]"),
        ({"x": np.ones((7, 8, 6))}, "x has shape [7, 8, 6], but must be [..., N, N, C]"),
        ({"x": np.ones((7, 7, 6), int)}, "x is int64, but must be float16"),
        ({"p_in_weight": None}, "input 1 (p_in_weight) is missing"),
        ({"p_in_weight": np.ones(6)}, "p_in_weight has shape [6], but must be [2 H, C]"),
        ({"p_in_weight": np.ones((9, 6))}, "p_in_weight has 9 rows, but must have an even number"),
        ({"g_in_weight": np.ones((6, 10))}, "g_in_weight has shape [6, 10], but must have shape"),
        ({"p_out_weight": np.ones((3, 6))}, "must have shape [3, 5] for [O, H]"),
        ({"norm_out_bias": np.ones(6)}, "norm_out_bias has shape [6], but must have shape [5] for"),
        ({"g_out_bias": np.ones(3, int)}, "g_out_bias is int64, but must be float16"),
        ({"mask": np.ones((3, 7, 7))}, "mask has shape [3, 7, 7], which does not broadcast to the"),
        ({"mask": np.ones(7, complex)}, "mask is complex128, but must be bools or real numbers"),
        ({"eps": -1}, "eps is -1, but must be finite and not negative"),
        ({"direction": "up"}, "direction is 'up', but must be one of 'outgoing', 'incoming'"),
    ],
)
def test_bad_input_is_refused_by_name(gpu, change, message):
    with pytest.raises(kw.InvalidArgument, match=re.escape(message)):
        gpu.triangle_multiplicative_update(**small_arguments() | change)


def block_arguments(dtype):
    pair, mask = random_pairs(2, 19, 32, dtype)
    return {"weights": block_weights(32, 2, dtype), "pair": pair, "mask": mask}


@pytest.mark.parametrize("dtype", [kw.bfloat16, np.float32])
def test_the_pairformer_example_matches_pytorch(gpu, dtype):
    arguments = block_arguments(dtype)
    expected = torch_block(**each_array(in_float64, arguments))
    allowed = 2 * relative_error(torch_block(**each_array(to_torch, arguments)).double(), expected)
    found = pairformer.pairformer_block(gpu)(*arguments.values())
    assert relative_error(found, expected) <= allowed


def test_the_pairformer_examples_gradients_match_pytorch(gpu):
    weights, pair, mask = block_arguments(np.float32).values()
    variables = weights | {"input": {"pair": pair}}
    leaves = each_array(lambda array: in_float64(array).requires_grad_(), variables)
    torch_block(leaves, leaves["input"]["pair"], torch.from_numpy(mask)).square().sum().backward()
    block = pairformer.pairformer_block(gpu)
    found = gpu.grad(lambda own: (block(own, own["input"]["pair"], mask) ** 2).sum())(variables)
    for layer, own in leaves.items():
        for name, leaf in own.items():
            assert relative_error(found[layer][name], leaf.grad) < 1e-5, (layer, name)
