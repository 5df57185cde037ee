"""An arrangement and an application as one message, and the step that calls it."""

import inspect
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kernelwire._dtypes import wire_dtype
from kernelwire._errors import InvalidArgument
from kernelwire._operations.base import Caller, Shape, is_weak, reading, set_scalar
from kernelwire.tile._statements import run
from kernelwire.tile._symbols import RECORDER
from kernelwire.tile._tensors import Source, Tensor
from kernelwire.tile._tiles import Part, Recorder
from kernelwire.v1 import job_pb2, tile_pb2

# A prime, so that state which repeats every 2, 3 or 4 passes shows.
_REHEARSALS = 7


@dataclass(frozen=True)
class Output:
    """In a call, a new tensor for the kernel to store to. What it leaves alone is 0."""

    shape: Shape
    dtype: DTypeLike


class Kernel:
    """What `make` and `jit` give, for a connection's `tile_kernel`.

    Attributes:
        application: The function. Another application may call it, or the kernel itself.
        arranged: The tensors as the application gets them.
    """

    def __init__(
        self, sources: Sequence[Source], arranged: Sequence[Tensor], application: Callable[..., Any]
    ) -> None:
        self.application = application
        self.arranged = tuple(arranged)
        # How a tensor is loaded depends on whether it is stored to, which one run finds out.
        self._stored = frozenset(self._record(sources, frozenset()).stored)
        if not self._stored:
            raise InvalidArgument(f"{application.__name__} assigns to none of its parameters")
        self._message = self._record(sources, self._stored).message
        # A body that steps a Python counter, say, would be recorded with its first value alone.
        _expect_same(self._message, self._record(sources, self._stored, _REHEARSALS).message)

    def save(self, path: str | os.PathLike[str], /, *tensors: Any, **keywords: Any) -> None:
        """Write a call to a file, for the server's `--export_kernel` and `--precompile`.

        The arguments are those of `tile_kernel`, but only the tensors' shapes and dtypes count.
        """
        program = job_pb2.Program(steps=[self._step(tensors, keywords)])
        step = program.steps[0]
        for position, each in enumerate(tensors):
            if position in self._stored:
                step.outputs.append(f"output{position}")
            if not isinstance(each, Output):
                typed = each if hasattr(each, "dtype") else np.asarray(each)
                kind: Any = {"dtype": wire_dtype(typed.dtype), "shape": typed.shape}
                step.inputs.append(f"input{position}")
                program.parameters.add(name=step.inputs[-1], type=kind, weak=is_weak(each))
        Path(path).write_bytes(program.SerializeToString())

    def _record(
        self, sources: Sequence[Source], changing: frozenset[int], rehearsals: int = 0
    ) -> Recorder:
        recorder = Recorder(sources, changing, rehearsals)
        by_source = {each.source: each for each in self.arranged}
        for source in sources:
            _write_tensor(by_source[source], recorder)
        token = RECORDER.set(recorder)
        try:
            run(self.application, *map(Part, self.arranged))
        finally:
            RECORDER.reset(token)
        recorder.finish()
        return recorder

    def _step(self, tensors: Sequence[Any], keywords: dict[str, Any]) -> job_pb2.Step:
        step = job_pb2.Step(tile_kernel=self._message)
        kernel, keywords = step.tile_kernel, dict(keywords)
        if len(tensors) != len(kernel.tensors):
            names = ", ".join(each.name for each in kernel.tensors)
            raise InvalidArgument(f"the kernel takes {names}, but has {len(tensors)} tensors")
        for position, each in enumerate(tensors):
            if isinstance(each, Output):
                kernel.tensors[position].output.dtype = wire_dtype(each.dtype)
                Caller._set_sizes(step, f"tile_kernel.tensors.{position}.output.shape", each.shape)
        for position, symbol in enumerate(kernel.symbols):
            if symbol.name in keywords:
                path = f"tile_kernel.symbols.{position}.value"
                Caller._set_size(step, path, keywords.pop(symbol.name))
        kernel.tune = bool(
            keywords.pop("tune", any(not s.HasField("value") for s in kernel.symbols))
        )
        for name in ("warps", "stages", "compile_seconds"):
            with reading(name):
                setattr(kernel, name, keywords.pop(name, None) or 0)
        if keywords:
            raise InvalidArgument(f"the kernel has no symbol {min(keywords)!r}")
        return step


def _expect_same(first: tile_pb2.TileKernel, second: tile_pb2.TileKernel) -> None:
    if first.SerializeToString() == second.SerializeToString():  # As bytes, NaN equals NaN.
        return
    pairs = itertools.zip_longest(first.instructions, second.instructions)
    origins = ((a or b).origin for a, b in pairs if str(a) != str(b))
    place = next((f'at "{origin}": ' for origin in origins), "")
    raise InvalidArgument(
        f"{place}the application differs each time that it or a loop's body is traced; it must "
        "not depend on random numbers, or on a Python object that it changes"
    )


def _write_tensor(tensor: Tensor, recorder: Recorder) -> None:
    message = recorder.message.tensors.add(name=tensor.source.name, rank=tensor.source.ndim)
    if tensor.source.other is not None:
        set_scalar(message.fill, tensor.source.other)
    for name, level, origin, operands in tensor._changes:
        change: Any
        if name == "tile":
            cuts = [
                tile_pb2.TileArrangement.Cut(
                    **{
                        field: recorder.size(size)
                        for field, size in zip(("size", "stride", "dilation"), cut, strict=True)
                        if size is not None
                    }
                )
                for cut in operands[0]
            ]
            change = {"cuts": cuts, "floor": operands[1]}
        elif name == "expand":
            change = {"axis": operands[0], "size": recorder.size(operands[1])}
        elif name == "flatten":
            change = {"start": operands[0], "end": operands[1]}
        else:
            change = {"axes": operands} if name == "view" else True
        message.arrangement.add(level=level, origin=origin, **{name: change})


def make(
    arrangement: Callable[..., Any], application: Callable[..., Any], tensors: Sequence[Tensor]
) -> Kernel:
    """Make a kernel.

    Args:
        arrangement: Takes the tensors and returns each, arranged to one outermost shape.
        application: Takes what one element of that shape holds of each. To assign to a parameter,
            or to an indexed one, is to store.
        tensors: A `Tensor` for each that a call brings.
    """
    if not all(isinstance(each, Tensor) for each in tensors):
        raise InvalidArgument("`tensors` must be kw.tile.Tensors")
    parameters = inspect.signature(arrangement).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    names += (f"tensor{position}" for position in range(len(names), len(tensors)))
    named = [each._named(name) for each, name in zip(tensors, names, strict=False)]
    result = arrangement(*named)
    arranged = list(result) if isinstance(result, Sequence) else [result]
    sources = [each.source for each in named]
    returned = {each.source for each in arranged if isinstance(each, Tensor) and not each._depth}
    if len(arranged) != len(sources) or returned != set(sources):
        raise InvalidArgument("an arrangement must return each of its tensors once")
    return Kernel(sources, arranged, application)


def jit(application: Callable[..., Any]) -> Kernel:
    """Make a kernel of a function whose parameters are annotated with their arranged tensors."""
    annotations = inspect.get_annotations(application, eval_str=True)
    arranged = []
    for name, parameter in inspect.signature(application).parameters.items():
        if isinstance(annotations.get(name), Tensor):
            arranged.append(annotations[name]._named(name))
        elif parameter.default is parameter.empty:
            raise InvalidArgument(f"{name} must be annotated with a kw.tile.Tensor")
    return Kernel([each.source for each in arranged], arranged, application)
