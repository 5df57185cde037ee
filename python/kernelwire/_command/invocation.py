"""From the words of a command line to a call of an operation."""

import ast
import contextlib
import difflib
import functools
import inspect
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelwire import _trees
from kernelwire._command import files
from kernelwire._errors import InvalidArgument
from kernelwire._lines import without_line
from kernelwire._operations import Operations
from kernelwire._operations.tensor_product import TensorProduct
from kernelwire._options import options_of, with_plain_options

_KEYWORD = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_MEMBER = re.compile(r"(.*\.npz):(.+)", re.IGNORECASE | re.DOTALL)
# Such as `a.npy,b.npz:x`, or `a.npy,` for one.
_LIST = re.compile(r"(?=.*,)([^,]*\.np(y|z|z:[^,]+)(,|$))+", re.IGNORECASE)
# A word such as `mean` or `bottom_right` is an option's value. Anything else was meant as a file.
_FILE = re.compile(r".*(/|\.[A-Za-z]\w*$)")
# The first file of a word.
_PATH = re.compile(r".*?\.(np[yz]|json)(?=[:,]|$)", re.IGNORECASE | re.DOTALL)
_SUFFIXES = ".npy", ".npz", ".json"
_CONSTANTS = {"true": True, "false": False, "inf": np.inf, "nan": np.nan}


class Invocation:
    """An operation with its arguments, which have been read."""

    def __init__(self, operation: str, words: Sequence[str]) -> None:
        known = [name for name in dir(Operations) if not name.startswith("_")]
        if operation not in known:
            near = difflib.get_close_matches(operation, known) or known
            raise InvalidArgument(f"there is no operation {operation!r}; try {', '.join(near)}")
        self._operation = operation
        _, *parameters = inspect.signature(getattr(Operations, operation)).parameters.values()
        self._parameters = {x.name: x for x in parameters if x.kind is not x.VAR_KEYWORD}
        self._usage = f"{operation} takes {', '.join(self._parameters) or 'nothing'}"
        self.arguments: list[Any] = []
        self.keywords: dict[str, Any] = {}
        self._files: dict[int, str] = {}
        for word in words:
            if keyword := self._keyword(word):
                self._name(keyword[1], self._value(keyword[2]))
            elif word.lower().endswith(".npz") and not _LIST.fullmatch(word):
                for name, array in files.read_archive(Path(word)).items():
                    self._from_archive(name, self._noted(array, f"{word}:{name}"))
            else:
                self.arguments.append(self._value(word))
        self._operands = self._bind()
        self.arguments, self.keywords = with_plain_options(
            options_of(operation), self.arguments, self.keywords
        )

    def call(self, caller: Any, **options: Any) -> Any:
        """Run it on a connection, or on its futures."""
        return getattr(caller, self._operation)(*self.arguments, **self.keywords, **options)

    def replace_arrays(self, function: Callable[[Any], Any]) -> None:
        """Put `function` of each array in its place, in lists too, unless it is only a setting."""

        def replaced(leaf: Any) -> Any:
            return function(leaf) if isinstance(leaf, np.ndarray) else leaf

        bound = self._bound()
        for name, value in bound.arguments.items():
            if _takes_tensor(self._parameters[name]):
                bound.arguments[name] = _trees.mapped(replaced, value)
        self.arguments, self.keywords = list(bound.args), bound.kwargs

    @contextlib.contextmanager
    def naming_files(self) -> Iterator[None]:
        """Add to a refusal the files of the operands that it names, or else of all."""
        try:
            yield
        # Python's own errors come of a value of the wrong kind, such as a word for a descriptor.
        except (InvalidArgument, AttributeError, OverflowError, TypeError, ValueError) as error:
            cause = without_line(error)
            message = cause if isinstance(error, InvalidArgument) else f"{self._usage}: {cause}"
            words = re.findall(r"\w+", cause)
            named = [(name, text) for name, text in self._operands if name in words]
            lines = (f"\n  {name} is {text}" for name, text in named or self._operands)
            raise InvalidArgument(f"{message}{''.join(lines)}") from None

    def _keyword(self, word: str) -> re.Match[str] | None:
        """Match NAME=VALUE, unless it is a file such as `lr=0.1.npy`."""
        keyword = _KEYWORD.fullmatch(word)
        if keyword is None or not _PATH.match(word):
            return keyword
        known = keyword[1] in self._parameters
        if _exists(word):
            return keyword if known and _exists(keyword[2]) else None
        if not known:
            raise InvalidArgument(
                f"{self._usage}, but not {keyword[1]}, and there is no file {word}"
            )
        return keyword

    def _from_archive(self, name: str, array: Any) -> None:
        if re.fullmatch(r"arr_\d+", name):  # Saved with no name.
            self.arguments.append(array)
        else:
            self._name(name, array)

    def _name(self, name: str, value: Any) -> None:
        if name in self.keywords:
            raise InvalidArgument(f"{name} is given twice{self._origin(value)}")
        self.keywords[name] = value

    def _value(self, text: str) -> Any:
        lower, path = text.lower(), Path(text)
        if _LIST.fullmatch(text):
            return [self._value(each) for each in text.removesuffix(",").split(",")]
        if lower.endswith(".npy"):
            return self._noted(files.read_array(path), text)
        if member := _MEMBER.fullmatch(text):
            return self._noted(files.read_archive(Path(member[1]), member[2])[member[2]], text)
        if lower.endswith(".npz"):
            arrays = files.read_archive(path)
            if len(arrays) != 1:
                raise InvalidArgument(f"{text} has {list(arrays)}; choose one with {text}:ARRAY")
            return self._noted(arrays.popitem()[1], text)
        if lower.endswith(".json"):
            with files.reading(f"{text} does not describe a product"):
                return self._noted(TensorProduct(**json.loads(path.read_bytes())), text)
        with contextlib.suppress(SyntaxError, TypeError, ValueError):
            return ast.literal_eval(_Constants().visit(ast.parse(text.strip(), mode="eval")))
        if _FILE.match(text) and "..." not in text:
            raise InvalidArgument(f"{text} must end in .npy, .npz or .json{_suggestion(text)}")
        return text

    def _noted(self, value: Any, file: str) -> Any:
        if isinstance(value, np.ndarray):
            file += f", {value.dtype} {list(value.shape)}"
        self._files[id(value)] = file
        return value

    def _origin(self, value: Any) -> str:
        return f" ({self._files[id(value)]})" if id(value) in self._files else ""

    def _bound(self) -> inspect.BoundArguments:
        signature = inspect.Signature(list(self._parameters.values()))
        return signature.bind(*self.arguments, **self.keywords)

    def _bind(self) -> list[tuple[str, str]]:
        """Check the arguments against the signature, and return each file with its parameter."""
        for name, value in self.keywords.items():
            if name not in self._parameters:
                raise InvalidArgument(f"{self._usage}, but not {name}{self._origin(value)}")
        try:
            bound = self._bound()
        except TypeError as error:
            given = "".join(f"\n  {file}" for file in self._files.values())
            raise InvalidArgument(f"{self._usage}: {error}{given}") from None
        for parameter in self._parameters.values():
            value = bound.arguments.get(parameter.name)
            if _takes_tensor(parameter) or parameter.annotation is TensorProduct:
                _trees.mapped(functools.partial(_refuse_word, parameter), value)
            if isinstance(value, np.ndarray) and _takes_tensors(parameter):
                raise InvalidArgument(
                    f"{parameter.name} is a list of arrays, such as A.npy,B.npy or A.npy, with its "
                    f"comma, but has one array{self._origin(value)}"
                )
        return [
            (name, self._files[id(each)])
            for name, value in bound.arguments.items()
            for each in (value if isinstance(value, tuple | list) else (value,))
            if id(each) in self._files
        ]


class _Constants(ast.NodeTransformer):
    """Reads `inf` and the like, for which Python has no literal."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _exists(text: str) -> bool:
    path = _PATH.match(text)
    return path is not None and os.path.isfile(path[0])


def _suggestion(word: str) -> str:
    found = [word + suffix for suffix in _SUFFIXES if os.path.isfile(word + suffix)]
    return f"; try {found[0]}" if found else ""


def _refuse_word(parameter: inspect.Parameter, value: Any) -> None:
    if isinstance(value, str):
        wanted = "numbers, or a .npy or .npz file" if _takes_tensor(parameter) else "a .json file"
        raise InvalidArgument(
            f"{parameter.name} is the word {value!r}, but must be {wanted}{_suggestion(value)}"
        )


def _takes_tensor(parameter: inspect.Parameter) -> bool:
    return "RemoteTensor" in str(parameter.annotation)


def _takes_tensors(parameter: inspect.Parameter) -> bool:
    annotation = str(parameter.annotation)
    return annotation.startswith("collections.abc.Sequence[") and "RemoteTensor" in annotation
