"""Runs an application's statements, of which assignments and loops mean more than in Python."""

import ast
import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from kernelwire._errors import InvalidArgument
from kernelwire._lines import Line
from kernelwire._operations.base import reading
from kernelwire.tile._symbols import Operand, formula_of, recorder
from kernelwire.tile._tensors import origin_of
from kernelwire.tile._tiles import DTypeOf, Part, Tile, pinned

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


class _Rewriter(ast.NodeTransformer):
    """Routes expressions through `_HOOKS`.

    A tile is pinned where it is named, so that no container sees later stores. Only a call's
    arguments, a store's target and the operands of `is` are the parts themselves.
    """

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return _hook("__pinned__", node, node) if isinstance(node.ctx, ast.Load) else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        node.value, node.slice = self._reference(node.value), self.visit(node.slice)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        call = _hook("__call__", node, *map(self._reference, [node.func, *node.args]))
        call.keywords = node.keywords
        for keyword in call.keywords:
            keyword.value = self._reference(keyword.value)
        return call

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if not all(isinstance(each, ast.Is | ast.IsNot) for each in node.ops):
            return self.generic_visit(node)
        operands = [self._reference(each) for each in (node.left, *node.comparators)]
        # Even a dtype is known not to be None.
        if not any(isinstance(each, ast.Constant) for each in node.comparators):
            operands = [_hook("__known__", node, each) for each in operands]
        node.left, *node.comparators = operands
        return node

    def _reference(self, node: ast.expr) -> Any:
        match node:
            case ast.Name():
                return node
            case ast.Starred(value):
                node.value = self._reference(value)
                return node
            case ast.Subscript(value, key):
                return _hook("__item__", node, self._reference(value), self.visit(key))
        return self.visit(node)


def _hook(name: str, place: ast.expr, *arguments: ast.expr) -> ast.Call:
    function = ast.copy_location(ast.Name(name, ast.Load()), place)
    return ast.copy_location(ast.Call(function, list(arguments), []), place)


@functools.lru_cache(256)
def _body(code: CodeType) -> list[ast.stmt]:
    try:
        lines, first = inspect.getsourcelines(code)
        # An indented `def` is parsed as a block: its comments and strings need not be indented.
        nested = lines[0][0].isspace()
        outer: Any = ast.parse("if True:\n" * nested + "".join(lines)).body[0]
        definition = outer.body[0] if nested else outer
    except (OSError, SyntaxError):
        definition = ast.Pass()
    if not isinstance(definition, ast.FunctionDef) or definition.name != code.co_name:
        raise InvalidArgument(
            f"the source of {code.co_name} cannot be read; an application is a `def` in a file"
        )
    ast.increment_lineno(definition, first - 1 - nested)
    return [_Rewriter().visit(statement) for statement in definition.body]


def run(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Run a function as an application."""
    if not isinstance(function, FunctionType):
        raise InvalidArgument(f"an application is a function, not a {type(function).__name__}")
    signature = inspect.signature(function, follow_wrapped=False)
    # Those that go into a dict are values, as in any other.
    keywords = {
        name: each if name in signature.parameters else pinned(each)
        for name, each in keywords.items()
    }
    with reading(function.__name__):
        bound = signature.bind(*arguments, **keywords)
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
    return function(*pinned(arguments), **{name: pinned(each) for name, each in keywords.items()})


def _item(whole: Any, key: Any) -> Any:
    return whole._indexed(key) if isinstance(whole, Part) and not whole._is_tile else whole[key]


def _known(value: Any) -> Any:
    return value._refuse() if isinstance(value, DTypeOf) else value


_HOOKS = {"__call__": _call, "__item__": _item, "__known__": _known, "__pinned__": pinned}


class _Frame:
    def __init__(self, function: FunctionType, arguments: dict[str, Any]) -> None:
        self._code = function.__code__
        outer = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        own = set().union(*map(_assigned, _body(self._code)))
        # One dictionary throughout, so that a lambda sees later assignments, as in Python.
        self._scope = {name: value for name, value in outer.items() if name not in own}
        self._scope.update(arguments | _HOOKS)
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
                    self._assign(target, pinned(result))
            case ast.AnnAssign(target, _, value) if value is not None:
                self._assign(target, self._evaluate(value))
            case ast.AugAssign(ast.Name(name) as target, op, value):
                old = self._evaluate(ast.copy_location(ast.Name(name, ast.Load()), target))
                self._assign(target, _OPERATORS[type(op)](pinned(old), self._evaluate(value)))
            case ast.AugAssign(ast.Subscript() as target, op, value):
                part = self._part(target)
                part._store(_OPERATORS[type(op)](pinned(part), self._evaluate(value)))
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
                # As in Python, a generator gives all of its items before the first store.
                items = list(itertools.islice(value, len(targets) + 1))
                for each, item in zip(targets, items, strict=True):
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
