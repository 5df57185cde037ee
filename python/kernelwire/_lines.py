"""Which line of the user's code made each step, for errors that name a step."""

import linecache
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType

from kernelwire._errors import Error

# Their functions call ours.
_LIBRARIES = frozenset({"jax", "kernelwire", "numpy", "torch"})
_STEP = re.compile(r"step (\d+) \(\w+\): ")


@dataclass(frozen=True)
class Line:
    """Where a step was made, and the steps inside it if it is a loop."""

    file: str
    number: int
    function: str
    inner: Sequence["Line"] = ()

    @staticmethod
    def of_caller(inner: Sequence["Line"] = ()) -> "Line":
        """Return the innermost line that is the user's."""
        frame: FrameType = sys._getframe(1)
        while _package(frame) in _LIBRARIES and frame.f_back is not None:
            frame = frame.f_back
        return Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, inner)

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.number).strip()
        place = f'  File "{self.file}", line {self.number}, in {self.function}'
        return f"{place}\n    {source}" if source else place


NOWHERE = Line("", 0, "")
"""For a step that calls from many lines share."""


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def explain(error: Error, lines: Sequence[Line]) -> Error:
    """Add the user's line to an error that starts with a step's name."""
    message, position, line = str(error), 0, NOWHERE
    while (named := _STEP.match(message, position)) and int(named[1]) < len(lines):
        line = lines[int(named[1])]
        lines, position = line.inner, named.end()
    if line is not NOWHERE:
        error.args = (f"{message}\n{line}",)
    return error


def without_line(error: BaseException) -> str:
    """Return an error's message without what `explain` added, for a user who wrote no code."""
    return str(error).partition('\n  File "')[0]
