"""One run of a Python function, whose steps other traces repeat."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from kernelwire._job import same
from kernelwire._lines import Line
from kernelwire._trace import Trace
from kernelwire._traced import Value
from kernelwire.v1 import job_pb2


@dataclass(frozen=True)
class Recording:
    """Steps from `parameters` and `captured` values to `outputs`, with the line that made each."""

    parameters: Sequence[str]
    captured: Mapping[str, Any]
    steps: Sequence[job_pb2.Step]
    lines: Sequence[Line]
    outputs: Sequence[str]

    @classmethod
    def of(cls, trace: Trace, outputs: Sequence[Any], others: Iterable["Recording"]) -> Self:
        """Record a trace, which gets no more steps. An equal array in `others` is shared."""
        names = [trace._name(each) for each in outputs]
        known = [source for other in others for source in other.captured.values()]
        captured = {
            name: next((each for each in known if same(each, source)), source)
            for name, source in trace._inputs.items()
        }
        return cls(list(trace._parameters), captured, trace._steps, trace._lines, names)

    @functools.cached_property
    def step_count(self) -> int:
        """With those inside loops."""
        return _count(self.steps)

    def replay(self, trace: Trace, inputs: Sequence[Any]) -> list[Value]:
        """Add the steps to `trace`, with `inputs` for the parameters, and return the results."""
        given = {**dict(zip(self.parameters, inputs, strict=True)), **self.captured}
        names = {"": ""} | {name: trace._name(each, copy=False) for name, each in given.items()}
        prefix = f"replay{trace._count}."
        trace._count += 1

        def renamed(name: str) -> str:
            return names.get(name, prefix + name)

        for step in self.steps:
            trace._steps.append(copy := job_pb2.Step())
            copy.CopyFrom(step)
            _rename(copy, renamed)
        trace._lines.extend(self.lines)
        return [Value(trace, renamed(name)) for name in self.outputs]


def _count(steps: Iterable[job_pb2.Step]) -> int:
    return sum(1 + _count(step.loop.steps) for step in steps)


def _rename(step: job_pb2.Step, renamed: Callable[[str], str]) -> None:
    lists = [step.inputs, step.outputs]
    if step.HasField("loop"):
        lists += [step.loop.carry, step.loop.next]
        step.loop.until = renamed(step.loop.until)
        for inner in step.loop.steps:
            _rename(inner, renamed)
    for names in lists:
        names[:] = map(renamed, list(names))
    for size in step.sizes:
        size.value = renamed(size.value)
