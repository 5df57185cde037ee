"""Programs and operations as differentiable JAX functions. See docs/frameworks.md."""

import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from kernelwire._connection import Connection
from kernelwire._differentiable import TICKET_BYTES, Function, Source, Ticket, join, open_list

__all__ = [
    "attention",
    "gather_reduce",
    "indexed_linear",
    "nufft1",
    "nufft2",
    "nufft3",
    "spherical_harmonics",
    "symmetric_contraction",
    "tensor_product",
    "triangle_attention",
    "triangle_multiplicative_update",
    "wrap",
]

# XLA copies a ticket's bytes and never says when it drops them. So a ticket lives until it is used,
# or until this many later ones wait: enough for each call in the step of a deep model. Some are
# never used, such as those under jax.checkpoint, so the bytes of all but the last are bounded too.
_MAX_WAITING_TICKETS = 64
_MAX_WAITING_BYTES = 2**30
_waiting: OrderedDict[bytes, Ticket] = OrderedDict()
_lock = threading.Lock()

_NO_TICKET = np.zeros(TICKET_BYTES, np.uint8)

# From a ticket and the inputs to a ticket and the outputs.
_call = Primitive("kernelwire")
_call.multiple_results = True


def wrap(program: Callable[..., Any], gpu: Connection | None = None) -> Callable[..., Any]:
    """Make a program one differentiable function of JAX arrays, or of pytrees of them.

    Forward and backward are one round trip each. Between them the arguments stay on the server.

    Args:
        program: A `kw.Program`, or a function that could be made one.
        gpu: Where a plain function runs; by default `kw.default()`.
    """
    source = Source(program, gpu, opener=_open)
    return functools.update_wrapper(_callable(source), program, updated=())


@dataclass(frozen=True)
class _Builder:
    """Builds one level of a pytree."""

    definition: Any

    def __call__(self, items: Sequence[Any]) -> Any:
        return self.definition.unflatten(items)


def _open(leaf: Any) -> tuple[Hashable, Sequence[Any]] | None:
    """Open a list of numbers, or an instance of a class that is registered as a pytree."""
    if leaf is None or isinstance(leaf, list) or jax.tree_util.all_leaves([leaf]):
        return open_list(leaf)
    items, definition = jax.tree.flatten(leaf, is_leaf=lambda each: each is not leaf)
    return _Builder(definition), items


def _operation(name: str) -> Callable[..., Any]:
    function = _callable(Source(name))
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`Connection.{name}` for JAX arrays, on `gpu=` or else `kw.default()`."
    return function


def _callable(source: Source) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        template, tensors = source.split(arguments, keywords, _array_of)
        function = source.function(template)
        _, *outputs = _call.bind(_NO_TICKET, *tensors, function=function, keep=False)
        assert function.results is not None
        return join(function.results, outputs)

    return call


def _array_of(leaf: Any) -> jax.Array | None:
    return jnp.asarray(leaf) if isinstance(leaf, jax.Array | np.ndarray | list) else None


def _run(ticket: Any, *inputs: Any, function: Function, keep: bool) -> list[Any]:
    with _lock:
        found = _waiting.pop(np.asarray(ticket).tobytes(), None)
    outputs, issued = function.call([np.asarray(each) for each in inputs], found, keep)
    if keep:
        with _lock:
            _waiting[issued.tobytes()] = issued
            while len(_waiting) > _MAX_WAITING_TICKETS or (
                len(_waiting) > 1 and _waiting_bytes() > _MAX_WAITING_BYTES
            ):
                _waiting.popitem(last=False)
    return [np.array(issued), *outputs]


def _waiting_bytes() -> int:
    return sum(tensor.nbytes for ticket in _waiting.values() for tensor in ticket.residents)


@_call.def_impl
def _run_eagerly(*arguments: Any, **parameters: Any) -> list[jax.Array]:
    return [jnp.asarray(each) for each in _run(*arguments, **parameters)]


@_call.def_abstract_eval
def _types(ticket: Any, *inputs: Any, function: Function, keep: bool) -> list[Any]:
    outputs = function.describe(tuple((each.dtype, each.shape) for each in inputs))
    return [
        jax.core.ShapedArray(shape, jax.dtypes.canonicalize_dtype(dtype))
        for dtype, shape in ((_NO_TICKET.dtype, _NO_TICKET.shape), *outputs)
    ]


def _run_compiled(*arguments: Any, **parameters: Any) -> Any:
    types = _types(*arguments, **parameters)

    def callback(*values: Any) -> list[Any]:
        outputs = _run(*values, **parameters)
        return [np.asarray(each, kind.dtype) for each, kind in zip(outputs, types, strict=True)]

    return jax.pure_callback(callback, types, *arguments)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, function: Function, keep: bool
) -> tuple[list[Any], list[Any]]:
    wanted = tuple(
        i
        for i, each in enumerate(tangents[1:])
        if not isinstance(each, ad.Zero) and each.dtype != jax.dtypes.float0
    )
    ticket, *outputs = _call.bind(*primals, function=function, keep=keep or bool(wanted))
    ranks = tuple(
        x.ndim if wanted and jnp.issubdtype(x.dtype, jnp.inexact) else None for x in outputs
    )
    pushed: list[Any] = []
    if any(rank is not None for rank in ranks):
        arguments = *primals[1:], *(tangents[1 + each] for each in wanted)
        pushforward = function.pushforward(wanted, ranks)
        _, *pushed = _call.bind(ticket, *arguments, function=pushforward, keep=False)
    rest = iter(pushed)
    results = [ticket, *outputs]
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if rank is None else next(rest)
        for result, rank in zip(results, (None, *ranks), strict=True)
    ]


def _transpose(
    cotangents: Sequence[Any], ticket: Any, *arguments: Any, function: Function, keep: bool
) -> list[Any]:
    """Pull back to the unknown arguments, in which the function is promised to be linear.

    JAX's complex cotangents are the conjugates of the server's.
    """
    # An unused result is left out, since its derivative may be missing or infinite.
    used = [not isinstance(each, ad.Zero) for each in cotangents[1:]]
    given = [jnp.conj(each) for each in itertools.compress(cotangents[1:], used)]
    if not given:
        return [None] * (1 + len(arguments))
    unknown = tuple(i for i, each in enumerate(arguments) if ad.is_undefined_primal(each))
    pullback = function.transpose and function.transpose(used)
    if pullback and (count := pullback.arity - len(given)) <= unknown[0]:
        point, wanted = arguments[:count], tuple(range(count, len(arguments)))
    else:
        # A linear function has the same pullback everywhere, so zeros will do.
        point = tuple(
            jnp.zeros(x.aval.shape, x.aval.dtype) if i in unknown else x
            for i, x in enumerate(arguments)
        )
        ranks = tuple(None if isinstance(x, ad.Zero) else jnp.ndim(x) for x in cotangents[1:])
        ticket, wanted, pullback = _NO_TICKET, unknown, function.pullback(unknown, ranks)
    _, *gradients = _call.bind(ticket, *point, *given, function=pullback, keep=False)
    found = dict(zip(wanted, gradients, strict=True))
    return [None, *(jnp.conj(found[i]) if i in unknown else None for i in range(len(arguments)))]


def _batch(
    arguments: Sequence[Any], axes: Sequence[int | None], *, function: Function, keep: bool
) -> tuple[list[Any], list[int | None]]:
    """A batch keeps nothing on the server, since a ticket for each element would be of no use."""
    ticket, inputs = arguments[0] if axes[0] is None else _NO_TICKET, dict(enumerate(arguments[1:]))
    batch = {i: jnp.moveaxis(inputs[i], x, 0) for i, x in enumerate(axes[1:]) if x is not None}

    def run(function: Function, batch: dict[int, Any]) -> Any:
        return _call.bind(ticket, *(inputs | batch).values(), function=function, keep=False)[1:]

    if not batch:
        outputs = run(function, {})
        return [_NO_TICKET, *outputs], [None] * (1 + len(outputs))
    size, limit = len(next(iter(batch.values()))), None
    # Mapped, a pushforward would lose its transpose.
    if size > 0 and function.transpose is None:
        types = [(x.dtype, x.shape[i in batch :]) for i, x in (inputs | batch).items()]
        limit = function.batch_limit(types)
    if limit and size <= limit:
        outputs = run(function.mapped(tuple(i in batch for i in inputs)), batch)
    else:
        outputs = jax.lax.map(functools.partial(run, function), batch, batch_size=limit)
    return [_NO_TICKET, *outputs], [None] + [0] * len(outputs)


mlir.register_lowering(_call, mlir.lower_fun(_run_compiled), cacheable=False)
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
batching.primitive_batchers[_call] = _batch

attention = _operation("attention")
gather_reduce = _operation("gather_reduce")
indexed_linear = _operation("indexed_linear")
nufft1 = _operation("nufft1")
nufft2 = _operation("nufft2")
nufft3 = _operation("nufft3")
spherical_harmonics = _operation("spherical_harmonics")
symmetric_contraction = _operation("symmetric_contraction")
tensor_product = _operation("tensor_product")
triangle_attention = _operation("triangle_attention")
triangle_multiplicative_update = _operation("triangle_multiplicative_update")
