"""Programs and operations as differentiable PyTorch functions. See docs/frameworks.md."""

import contextlib
import enum
import functools
import gc
import types
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes

from kernelwire._connection import Connection
from kernelwire._differentiable import TICKET_BYTES, Function, Source, Ticket, join
from kernelwire._dtypes import as_array, bfloat16, numpy_dtype, wire_dtype
from kernelwire._errors import InvalidArgument
from kernelwire._trace import Type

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

# A custom operator takes no objects, so it is given a function's name. Names are random, since
# torch.compile's caches outlive the process.
_names: "weakref.WeakKeyDictionary[Function, str]" = weakref.WeakKeyDictionary()
_functions: "weakref.WeakValueDictionary[str, Function]" = weakref.WeakValueDictionary()
# Nothing says when a compiled graph that names one of these is gone. They are attributes, since
# Dynamo would not see the keys that a dict gains while it traces.
_compiled = types.SimpleNamespace()
# Older releases cannot pass an instance to a function whose result is assumed to be constant.
_HIDES_INSTANCES = torch.__version__ < "2.16"
# Dynamo guards on these by itself, and older releases cannot take their ids.
_PLAIN = (
    *(int, float, complex, str, bytes, frozenset, type, enum.Enum),
    *(np.dtype, np.ufunc, torch.dtype, torch.device),
)


def wrap(program: Callable[..., Any], gpu: Connection | None = None) -> Callable[..., Any]:
    """Make a program one differentiable function of torch tensors, or of nests of them.

    Forward and backward are one round trip each. Between them the arguments stay on the server.

    Args:
        program: A `kw.Program`, or a function that could be made one.
        gpu: Where a plain function runs; by default `kw.default()`.
    """
    return functools.update_wrapper(_callable(Source(program, gpu, _tracing)), program, updated=())


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Let captured tensors be read under torch.compile, but refuse a captured parameter.

    With gradients off, as they are in a forward pass, that would silently become a constant.
    """
    try:
        with _disable_current_modes(), torch.enable_grad():
            yield
    except InvalidArgument as error:
        if "requires grad" not in str(error.__cause__):
            raise
        raise InvalidArgument(
            "the function captures a tensor that requires a gradient; pass it as an argument"
        ) from error


def _operation(name: str) -> Callable[..., Any]:
    function = _callable(Source(name))
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`Connection.{name}` for torch tensors, on `gpu=` or else `kw.default()`."
    return function


def _callable(source: Source) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        (structure, leaves), tensors = source.split(arguments, keywords, _tensor_of)
        # Both have torch.compile guard on what is static: numbers by value, and objects by id.
        static = [guard_scalar(x) if isinstance(x, int | float) else x for x in leaves]
        traced = torch.compiler.is_dynamo_compiling()
        if traced:
            constants = [source, *static]
            identities = [None if _is_plain(each) else id(each) for each in constants]
            name = _name_for(identities, structure, *map(_unless_instance, constants))
        else:
            name = _name_of(source.function((structure, tuple(static))))
        outputs = _apply(name, tensors, None)
        function: Any = getattr(_compiled, name) if traced else _functions[name]
        return join(function.results, outputs)

    return call


def _is_plain(leaf: Any) -> bool:
    return leaf is ... or leaf is None or isinstance(leaf, _PLAIN)


def _unless_instance(leaf: Any) -> Any:
    is_instance = not _is_plain(leaf) and hasattr(leaf, "__dict__")
    return None if _HIDES_INSTANCES and is_instance else leaf


@torch.compiler.assume_constant_result
def _name_for(identities: list[int | None], structure: Any, *constants: Any) -> str:
    """Name the function of a source and its leaves. Hidden ones are found by their ids."""
    pairs = list(zip(identities, constants, strict=True))
    hidden = {at for at, each in pairs if at is not None and each is None}
    found = {id(each): each for each in gc.get_objects() if id(each) in hidden} if hidden else {}
    if len(found) < len(hidden):
        raise InvalidArgument("torch.compile after gc.freeze() needs PyTorch 2.16 or later")
    source, *leaves = (found[at] if at in hidden else each for at, each in pairs)
    return _name_of(source.function((structure, tuple(leaves))))


def _name_of(function: Function) -> str:
    name = _names.setdefault(function, f"function_{uuid.uuid4().hex}")
    _functions[name] = function
    return name


@torch.compiler.allow_in_graph
def _apply(name: str, tensors: list[torch.Tensor], ticket: torch.Tensor | None) -> Any:
    keep = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return _Call.apply(name, ticket, keep, *tensors)[:-1]


@torch.library.custom_op("kernelwire::call", mutates_args=())
def _call(
    name: str, tensors: list[torch.Tensor], ticket: torch.Tensor | None, keep: bool
) -> list[torch.Tensor]:
    """Return the outputs, and last a ticket, whose storage keeps the inputs on the server."""
    found = None if ticket is None else Ticket.find(ticket.numpy())
    outputs, issued = _functions[name].call([_to_numpy(each) for each in tensors], found, keep)
    return [*(_from_numpy(each).to(_device(tensors)) for each in outputs), torch.from_numpy(issued)]


@_call.register_fake
def _(name: str, tensors: list[torch.Tensor], ticket: Any, keep: bool) -> list[torch.Tensor]:
    function = _functions[name]
    setattr(_compiled, name, function)
    outputs = [_empty(each, tensors) for each in function.describe(tuple(map(_type_of, tensors)))]
    return [*outputs, _no_ticket()]


class _Call(torch.autograd.Function):  # type: ignore[misc]
    """The operator's rules. Those registered on it would serve neither torch.func nor tangents."""

    @staticmethod
    def forward(name: str, ticket: torch.Tensor | None, keep: bool, *tensors: torch.Tensor) -> Any:
        return tuple(_call(name, list(tensors), ticket, keep))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.function = _functions[inputs[0]]
        ctx.ranks = tuple(
            each.ndim if each.is_floating_point() or each.is_complex() else None
            for each in output[:-1]
        )
        ctx.save_for_backward(output[-1], *inputs[3:])
        ctx.save_for_forward(output[-1], *inputs[3:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        ticket, *tensors = ctx.saved_tensors
        wanted = tuple(i for i, needed in enumerate(ctx.needs_input_grad[3:]) if needed)
        ranks = tuple(
            None if each is None else rank
            for each, rank in zip(gradients[:-1], ctx.ranks, strict=True)
        )
        cotangents: Any = [gradients[i] for i, rank in enumerate(ranks) if rank is not None]
        found = {}
        if cotangents:
            name = _name_of(ctx.function.pullback(wanted, ranks))
            pulled = _apply(name, [*tensors, *cotangents], ticket)
            found = {i: each.to(tensors[i].device) for i, each in zip(wanted, pulled, strict=True)}
        return None, None, None, *(found.get(i) for i in range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        ticket, *tensors = ctx.saved_tensors
        given = {i: each for i, each in enumerate(tangents[3:]) if each is not None}
        pushed: Iterator[torch.Tensor] = iter(())
        if any(rank is not None for rank in ctx.ranks):
            name = _name_of(ctx.function.pushforward(tuple(given), ctx.ranks))
            pushed = iter(_apply(name, [*tensors, *given.values()], ticket))
        return *(None if rank is None else next(pushed) for rank in ctx.ranks), None

    @staticmethod
    def vmap(info: Any, axes: Any, name: str, ticket: Any, keep: bool, *tensors: Any) -> Any:
        function, batched = _functions[name], tuple(each is not None for each in axes[3:])
        pairs = [
            (each, False) if axis is None else (each.movedim(axis, 0), True)
            for each, axis in zip(tensors, axes[3:], strict=True)
        ]
        element = tuple(_type_of(x, first_axis=int(sliced)) for x, sliced in pairs)
        limit, name = function.batch_limit(element), _name_of(function.mapped(batched))
        parts = [
            _apply(name, [x[i : i + limit] if sliced else x for x, sliced in pairs], ticket)
            for i in range(0, info.batch_size, limit)
        ] or [[_empty((dtype, (0, *x)), tensors) for dtype, x in function.describe(element)]]
        outputs = [torch.cat(each) for each in zip(*parts, strict=True)]
        return (*outputs, _no_ticket()), (*[0] * len(outputs), None)


def _tensor_of(leaf: Any) -> torch.Tensor | None:
    if isinstance(leaf, np.ndarray | list):
        if torch.compiler.is_dynamo_compiling():  # Its arrays have no `dtype` to read.
            return torch.from_numpy(np.asarray(leaf))
        return _from_numpy(as_array(leaf).copy())
    return leaf if isinstance(leaf, torch.Tensor) else None


def _device(tensors: Sequence[torch.Tensor]) -> torch.device:
    return tensors[0].device if tensors else torch.device("cpu")


def _type_of(tensor: torch.Tensor, first_axis: int = 0) -> Type:
    return numpy_dtype(wire_dtype(tensor.dtype)), tuple(map(int, tensor.shape[first_axis:]))


def _empty(kind: Type, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.empty(kind[1], dtype=getattr(torch, kind[0].name), device=_device(inputs))


def _no_ticket() -> torch.Tensor:
    return torch.zeros(TICKET_BYTES, dtype=torch.uint8, device="cpu")


def _to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    if tensor.dtype == torch.bfloat16:
        return np.asarray(_to_numpy(tensor.detach().view(torch.int16)).view(bfloat16))
    return np.asarray(tensor.numpy(force=True))


def _from_numpy(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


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
