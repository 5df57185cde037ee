"""Runs an application's statements, of which assignments and loops mean more than in Python."""

import ast
import functools
import inspect
import operator
import sys
import textwrap
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, MethodType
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
# Their functions run as plain Python, even when they are given a tile.
_LIBRARIES = sys.stdlib_module_names | {"kernelwire", "numpy"}

_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.iadd,
    ast.Sub: operator.isub,
    ast.Mult: operator.imul,
    ast.MatMult: operator.imatmul,
    ast.Div: operator.itruediv,
    ast.FloorDiv: operator.ifloordiv,
    ast.Mod: operator.imod,
    ast.Pow: operator.ipow,
    ast.BitAnd: operator.iand,
    ast.BitOr: operator.ior,
    ast.BitXor: operator.ixor,
    ast.LShift: operator.ilshift,
    ast.RShift: operator.irshift,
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
        bound = inspect.signature(function, follow_wrapped=False).bind(*arguments, **keywords)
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
    if isinstance(function, functools.partial):
        return _call(function.func, *function.args, *arguments, **function.keywords | keywords)
    if isinstance(function, MethodType):
        return _call(function.__func__, function.__self__, *arguments, **keywords)
    if isinstance(inspect.getattr_static(type(function), "__call__", None), FunctionType):
        return _call(type(function).__call__, function, *arguments, **keywords)
    if (
        isinstance(function, FunctionType)
        and function.__name__ != "<lambda>"
        and (function.__module__ or "").partition(".")[0] not in _LIBRARIES
        and any(isinstance(each, Operand) for each in (*arguments, *keywords.values()))
    ):
        return run(function, *arguments, **keywords)
    return function(*arguments, **keywords)


class _Frame:
    def __init__(self, function: FunctionType, arguments: dict[str, Any]) -> None:
        self._code = function.__code__
        outer = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        own = set().union(*map(_assigned, _body(self._code)))
        # One dictionary throughout, so that a lambda sees later assignments, as in Python.
        self._scope = {name: value for name, value in outer.items() if name not in own}
        self._scope.update(arguments, __call__=_call)
        if "__class__" in outer:  # A bare super() would look for these in the function's frame.
            implied = outer["__class__"], next(iter(arguments.values()), None)
            self._scope["super"] = lambda *given: super(*(given or implied))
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
        if any(isinstance(each, ast.NamedExpr) for each in ast.walk(expression)):
            raise InvalidArgument("an application assigns with `=`, not with `:=`")
        code = compile(ast.Expression(expression), self._code.co_filename, "eval")
        return eval(code, self._scope)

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
                self._scope[name]._store(value)
            case ast.Name(name):
                self._scope[name] = value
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
        loops = (each for each in ast.walk(loop) if isinstance(each, ast.For))
        self._forget({name for each in loops for name in _assigned(each.target)} - self._parts)
        names = sorted(assigned & self._scope.keys())
        for name in names:
            if not isinstance(self._scope[name], Operand | int | float | np.generic):
                raise InvalidArgument(f"the loop changes {name}, which must be a tile or a number")
        tiles = [trace.tile(self._scope[name]) for name in names]
        first = [Tile(each._node(), each.shape) for each in tiles]
        trace.blocks.append([])
        counter: Any = Tile(trace.emit(loop=trace.size(formula_of(count))), ())
        carried = {
            name: Tile(trace.emit([each], carry=True), each.shape)
            for name, each in zip(names, first, strict=True)
        }
        self._scope.update(carried)
        if (formula_of(start), formula_of(step)) != (0, 1):
            counter = counter * step + start
        self._assign(loop.target, counter)
        self._trace_body(loop)
        trace.origin = origin
        trace.emit([self._scope[name] for name in names], end=True)
        body = trace.blocks.pop()
        trace.blocks[-1] += body
        self._forget(assigned)
        self._scope.update(carried)

    def _trace_body(self, loop: ast.For) -> None:
        """Record a counted loop's body once, after any rehearsals, which leave no instructions."""
        trace, scope = recorder(), dict(self._scope)
        start, rehearsals = len(trace.blocks[-1]), trace.rehearsals
        self._loops += 1
        trace.rehearsals = 0  # Or inner loops would multiply them.
        for _ in range(rehearsals):
            self.run(loop.body)
            del trace.blocks[-1][start:]
            self._scope.clear()
            self._scope.update(scope)
        trace.rehearsals = rehearsals
        self.run(loop.body)
        self._loops -= 1

    def _forget(self, names: set[str]) -> None:
        for name in names:
            self._scope.pop(name, None)


def _assigned(tree: ast.AST) -> set[str]:
    """Return the variables that a statement assigns to. A comprehension's are its own."""
    if isinstance(tree, ast.Name) and isinstance(tree.ctx, ast.Store):
        return {tree.id}
    inner = (each for each in ast.iter_child_nodes(tree) if not isinstance(each, ast.comprehension))
    return set().union(*map(_assigned, inner))


def _snapshot(value: Any) -> Any:
    return tuple(map(_snapshot, value)) if type(value) is tuple else pinned(value)
