"""Runs an application's statements, of which assignments and loops mean more than in Python."""

import ast
import functools
import inspect
import operator
import random
import textwrap
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from kernelwire._errors import InvalidArgument
from kernelwire._lines import Line
from kernelwire._operations.base import reading
from kernelwire.tile._symbols import Operand, formula_of, recorder
from kernelwire.tile._tensors import origin_of
from kernelwire.tile._tiles import Part, Tile, pinned

# A loop of a known count up to this is unrolled, and its counter is a Python int.
_MAX_UNROLLED = 8
# Their state changes as they are read.
_ADVANCING = Iterator, random.Random, np.random.Generator, np.random.RandomState

_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.MatMult: operator.matmul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
}


class _Return(BaseException):
    pass


class _RouteCalls(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = ast.copy_location(ast.Name("__call__", ast.Load()), node)
        return ast.copy_location(ast.Call(name, [node.func, *node.args], node.keywords), node)


@functools.lru_cache(256)
def _body(code: CodeType) -> list[ast.stmt]:
    try:
        lines, first = inspect.getsourcelines(code)
        definition = ast.parse(textwrap.dedent("".join(lines))).body[0]
    except (OSError, SyntaxError):
        definition = ast.Pass()
    if not isinstance(definition, ast.FunctionDef) or definition.name != code.co_name:
        raise InvalidArgument(
            f"the source of {code.co_name} cannot be read; an application is a `def` in a file"
        )
    ast.increment_lineno(definition, first - 1)
    return [_RouteCalls().visit(statement) for statement in definition.body]


def run(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Run a function as an application."""
    if not isinstance(function, FunctionType):
        raise InvalidArgument(f"an application is a function, not a {type(function).__name__}")
    with reading(function.__name__):
        bound = inspect.signature(function).bind(*arguments, **keywords)
    bound.apply_defaults()
    origin = recorder().origin
    try:
        _Frame(function, dict(bound.arguments)).run(_body(function.__code__))
    except _Return as returned:
        return returned.args[0]
    finally:
        recorder().origin = origin
    return None


def _call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Make a call that an application has. The user's own functions of tiles are applications."""
    function = getattr(function, "application", function)
    if (
        isinstance(function, FunctionType)
        and function.__name__ != "<lambda>"
        and not (function.__module__ or "").startswith(("kernelwire.", "numpy"))
        and any(isinstance(each, Operand) for each in (*arguments, *keywords.values()))
    ):
        return run(function, *arguments, **keywords)
    return function(*arguments, **keywords)


class _Frame:
    def __init__(self, function: FunctionType, arguments: dict[str, Any]) -> None:
        self._code = function.__code__
        self._globals = {**function.__globals__, "__call__": _call}
        self._globals.update(inspect.getclosurevars(function).nonlocals)
        self._locals = arguments
        # To assign to one of these is to store.
        self._parts = {name for name, value in arguments.items() if isinstance(value, Part)}
        self._loops = 0

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            line = Line(self._code.co_filename, statement.lineno, self._code.co_name)
            recorder().origin = origin_of(line)
            try:
                self._execute(statement)
            except Exception as error:
                if '\n  File "' in str(error):
                    raise  # It has an inner statement's line.
                raise InvalidArgument(f"{error}\n{line}") from error

    def _evaluate(self, expression: ast.expr) -> Any:
        code = compile(ast.Expression(expression), self._code.co_filename, "eval")
        return eval(code, self._globals | self._locals)

    def _execute(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value):
                result = self._evaluate(value)
                for target in targets:
                    self._assign(target, _snapshot(result))
            case ast.AnnAssign(target, _, value) if value is not None:
                self._assign(target, _snapshot(self._evaluate(value)))
            case ast.AugAssign(ast.Name(name) as target, op, value):
                old = self._evaluate(ast.copy_location(ast.Name(name, ast.Load()), target))
                self._assign(target, _OPERATORS[type(op)](old, self._evaluate(value)))
            case ast.AugAssign(ast.Subscript() as target, op, value):
                part = self._part(target)
                part._store(_OPERATORS[type(op)](part, self._evaluate(value)))
            case ast.For(orelse=[]):
                self._repeat(statement)
            case ast.If(test, body, orelse):
                self.run(body if self._evaluate(test) else orelse)
            case ast.Return(value) if not self._loops:
                raise _Return(None if value is None else self._evaluate(value))
            case ast.Expr(value):
                self._evaluate(value)
            case ast.Pass():
                pass
            case _:
                raise InvalidArgument(
                    "an application has only assignments, calls, `for`, `if` on what is known when "
                    "it is traced, and `return` outside loops"
                )

    def _part(self, target: ast.Subscript) -> Part:
        whole, key = self._evaluate(target.value), self._evaluate(target.slice)
        if isinstance(whole, Part):
            if not whole._is_tile:
                return whole._indexed(key)
            if key is ... or (isinstance(key, slice) and key == slice(None)):
                return whole
        raise InvalidArgument("only a whole tile of one of the kernel's tensors can be stored")

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name) if name in self._parts:
                self._locals[name]._store(value)
            case ast.Name(name):
                self._locals[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                for each, item in zip(targets, value, strict=True):
                    self._assign(each, item)
            case ast.Subscript():
                self._part(target)._store(value)
            case _:
                raise InvalidArgument("only variables and tiles can be assigned to")

    def _repeat(self, loop: ast.For) -> None:
        match loop.iter:
            case ast.Call(args=[ast.Name("range"), *given], keywords=[]) if 1 <= len(given) <= 3:
                bounds = [self._evaluate(each) for each in given]
                start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
                if any(isinstance(each, Tile) for each in bounds):
                    raise InvalidArgument("a loop's count must follow from sizes, not from tiles")
                backward = isinstance(step, int) and step < 0
                count = (stop - start + (step + (1 if backward else -1))) // step
                if not isinstance(count, int) or count > _MAX_UNROLLED:
                    return self._count(loop, count, start, step)
                items: Any = [start + step * i for i in range(count)]
            case _:
                items = self._evaluate(loop.iter)
        for item in items:
            self._assign(loop.target, item)
            self.run(loop.body)

    def _count(self, loop: ast.For, count: Any, start: Any, step: Any) -> None:
        """Record a loop. It carries the variables that exist before it and that it assigns to."""
        trace, origin = recorder(), recorder().origin
        assigned = _assigned(loop) - self._parts
        inner = (each for each in ast.walk(loop) if isinstance(each, ast.For | ast.comprehension))
        counters = {name for each in inner for name in _assigned(each.target)}
        names = sorted((assigned - counters) & self._locals.keys())
        for name in names:
            if not isinstance(self._locals[name], Operand | int | float | np.generic):
                raise InvalidArgument(f"the loop changes {name}, which must be a tile or a number")
        tiles = [trace.tile(self._locals[name]) for name in names]
        first = [Tile(each._node(), each.shape) for each in tiles]
        trace.blocks.append([])
        counter: Any = Tile(trace.emit(loop=trace.size(formula_of(count))), ())
        carried = {
            name: Tile(trace.emit([each], carry=True), each.shape)
            for name, each in zip(names, first, strict=True)
        }
        self._locals.update(carried)
        if (formula_of(start), formula_of(step)) != (0, 1):
            counter = counter * step + start
        self._assign(loop.target, counter)
        self._run_once(loop)
        trace.origin = origin
        trace.emit([self._locals[name] for name in names], end=True)
        body = trace.blocks.pop()
        trace.blocks[-1] += body
        self._locals = {k: v for k, v in self._locals.items() if k not in assigned} | carried

    def _run_once(self, loop: ast.For) -> None:
        """Trace a counted loop's body, which therefore must not change a list or its like."""
        scope = self._globals | self._locals
        used = {node.id for node in ast.walk(loop) if isinstance(node, ast.Name)} & scope.keys()
        before = {name: _contents(scope[name]) for name in sorted(used)}
        for name, contents in before.items():
            if any(isinstance(each, _ADVANCING) for each in (scope[name], *contents)):
                raise InvalidArgument(f"the loop's body is traced once, so cannot draw from {name}")
        self._loops += 1
        self.run(loop.body)
        self._loops -= 1
        for name, contents in before.items():
            if list(map(id, _contents(scope[name]))) != list(map(id, contents)):
                raise InvalidArgument(f"the loop changes {name}, which must be a tile or a number")


def _contents(value: Any) -> list[Any]:
    """Return all that a collection holds, at any depth."""
    if isinstance(value, dict):
        return _contents([*value, *value.values()])
    if not isinstance(value, list | tuple | set | deque):
        return []
    return [item for each in value for item in (each, *_contents(each))]


def _assigned(tree: ast.AST) -> set[str]:
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}


def _snapshot(value: Any) -> Any:
    return tuple(map(_snapshot, value)) if type(value) is tuple else pinned(value)
