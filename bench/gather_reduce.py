"""The gather.* workloads, against a Triton kernel and against PyTorch's embedding_bag."""

import functools
import itertools
import statistics
from typing import Any

import numpy as np

import kernelwire as kw
from bench.harness import REPEATS, Measurement, Workload, cuda_torch, time_ours, time_peer
from problems.common import Array, relative_error
from problems.gather_reduce import PROBLEMS, Problem, definition, gradients

# Sets of indices and weights, used in turn. Each reads far more than the cache holds.
_LOOKUPS = 6
_CHECKED_GROUPS = 256
_CHUNK_ELEMENTS = 1 << 26


def _random_table(problem: Problem, torch: Any) -> tuple[Array, Any]:
    """Return the table on the host, and on the card for the peer if there is one."""
    shape = problem.rows, problem.width
    if torch is not None:
        dtype = getattr(torch, np.dtype(problem.dtype).name)
        table = torch.randn(shape, dtype=dtype, device="cuda")
        return table.view(torch.uint8).cpu().numpy().view(problem.dtype), table
    rng = np.random.default_rng(0)
    flat = np.empty(problem.rows * problem.width, problem.dtype)
    for first in range(0, flat.size, _CHUNK_ELEMENTS):
        chunk = flat[first : first + _CHUNK_ELEMENTS]
        chunk[:] = rng.random(chunk.size, np.float32) - 0.5
    return flat.reshape(shape), None


def _time_triton(torch: Any, table: Any, lookups: list[tuple[Array, Array]]) -> float:
    from bench.gather_triton import fastest

    on_card = [tuple(torch.from_numpy(each).cuda() for each in lookup) for lookup in lookups]
    kernel = fastest(table, *on_card[0])
    turns = itertools.cycle(on_card)
    return time_peer(lambda: kernel(table, *next(turns)))


def _measure(problem: Problem, gpu: kw.Connection) -> Measurement:
    rng = np.random.default_rng(0)
    torch = cuda_torch()
    table, peer_table = _random_table(problem, torch)
    resident = gpu.put(table)
    lookups = [problem.lookups(rng) for _ in range(_LOOKUPS)]
    uploaded = [(gpu.put(indices), gpu.put(weights)) for indices, weights in lookups]

    sample = slice(None, None, -(problem.groups // _CHECKED_GROUPS))
    indices, weights = lookups[0]
    out = gpu.gather_reduce(resident, *uploaded[0], keep=True)
    error = relative_error(out[sample], definition(table, indices[sample], weights[sample]))

    times = [
        gpu.benchmark(gpu.gather_reduce, resident, *lookup, repeats=1, cold_cache=True).median
        for lookup in itertools.islice(itertools.cycle(uploaded), REPEATS)
    ]
    peer_ms = None if torch is None else _time_triton(torch, peer_table, lookups)
    return Measurement(statistics.median(times) * 1e3, error, peer_ms=peer_ms)


def _backward_error(
    results: Any, cotangent: Array, table: Array, indices: Array, weights: Array, offsets: Array
) -> float:
    """Check the gradients of a sample of the rows, and those of their weights."""
    rows = np.unique(indices[:: len(indices) // _CHECKED_GROUPS])
    sampled = np.isin(indices, rows)
    renumbered = np.where(sampled, np.searchsorted(rows, indices), -1)
    of_rows, of_weights = gradients(cotangent, table[rows], renumbered, weights, offsets)
    return max(
        relative_error(results[0][rows], of_rows),
        relative_error(results[1].numpy()[sampled], of_weights[sampled]),
    )


def _time_embedding_bag(torch: Any, table: Any, lookup: list[Array], backward: bool) -> float:
    indices, weights, offsets = (torch.from_numpy(each).cuda() for each in lookup)
    variables = [table, weights.to(table.dtype)]
    # PyTorch has no gradient for bfloat16 weights, so there it does less than we do.
    differentiable = variables[:1] if table.dtype == torch.bfloat16 else variables
    wanted = [each.requires_grad_(backward) for each in differentiable]
    forward = functools.partial(
        torch.nn.functional.embedding_bag,
        indices,
        variables[0],
        offsets,
        mode="sum",
        per_sample_weights=variables[1],
        include_last_offset=True,
    )
    if not backward:
        return time_peer(forward)
    out = forward()
    cotangent = torch.randn_like(out)
    return time_peer(lambda: torch.autograd.grad(out, wanted, cotangent, retain_graph=True))


def _measure_training(
    problem: Problem, skewed: bool, backward: bool, gpu: kw.Connection
) -> Measurement:
    rng = np.random.default_rng(0)
    torch = cuda_torch()
    table, peer_table = _random_table(problem, torch)
    if skewed:
        lookup = list(problem.skewed_lookups(rng))
    else:
        offsets = np.arange(problem.groups + 1, dtype=np.int32) * problem.size
        lookup = [*(each.ravel() for each in problem.lookups(rng)), offsets]
    resident: list[Any] = [gpu.put(each) for each in (table, *lookup)]
    call: Any
    if backward:
        cotangent = rng.random((problem.groups, problem.width), np.float32).astype(problem.dtype)
        call = functools.partial(gpu.gather_reduce_backward, gpu.put(cotangent), *resident)
        error = _backward_error(call(keep=True), cotangent, table, *lookup)
    else:
        call = functools.partial(gpu.gather_reduce, *resident)
        error = relative_error(call(), definition(table, lookup[0], lookup[1], lookup[2]))
    peer_ms = None if torch is None else _time_embedding_bag(torch, peer_table, lookup, backward)
    return Measurement(time_ours(gpu, call), error, peer_ms=peer_ms)


def _tolerance(problem: Problem) -> float:
    """Return one rounding to the output's dtype, or a float32 sum's few."""
    return 2**-8 if problem.dtype == kw.bfloat16 else 1e-6


WORKLOADS = [
    Workload(
        f"gather.{name}",
        "Triton by hand",
        recorded_ms,
        _tolerance(PROBLEMS[name]),
        functools.partial(_measure, PROBLEMS[name]),
    )
    for name, recorded_ms in {"moe": 0.718, "bags": 0.398, "narrow": 0.167}.items()
] + [
    Workload(
        f"gather.{name}{'.zipf' * skewed}{'.bwd' * backward}",
        "torch embedding_bag",
        None,
        _tolerance(PROBLEMS[name]),
        functools.partial(_measure_training, PROBLEMS[name], skewed, backward),
    )
    for name, skewed, backward in [
        ("moe", False, True),
        ("bags", False, True),
        ("bags", True, False),
        ("bags", True, True),
    ]
]
