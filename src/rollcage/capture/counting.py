"""Reads the source of the code that takes a step's records, to see whether it goes by their positions.

If a record is left out ahead of `zip(records, labels)` or `if number % workers == id`, each later record gets another's
label or another worker. No checksum can show that, so no record is left out of such a step. Only the usual forms within
one function are found.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator
from types import CodeType

from rollcage.capture import source_code

_PAIRING = ("zip", "zip_longest", "compress")
_PASSING_ON = ("map", "filter", "iter", "tqdm", "enumerate")
_Function = ast.FunctionDef | ast.Lambda


@functools.cache
def after_samples(code: CodeType, line: int) -> str | None:
    """Return what goes by the positions of the records that `samples` returns on this line, if anything does."""

    def is_the_call(node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and node.lineno <= line <= _last_line(node) and _called(node) == "samples"

    around = [one for one in _functions(code) if any(map(is_the_call, ast.walk(one)))]
    return _found_in(max(around, key=lambda one: one.lineno), is_the_call) if around else None


@functools.cache
def in_stage(code: CodeType) -> str | None:
    """Return what in this function goes by the positions of the records that it is called with, if anything does."""
    names = [name for name in code.co_varnames[: code.co_argcount] if name != "self"][:1]
    own = [one for one in _functions(code) if code.co_firstlineno == _first_line(one)]
    found = (_found_in(one, lambda node: isinstance(node, ast.Name) and node.id in names) for one in own)
    return next(filter(None, found), None)


def _functions(code: CodeType) -> list[_Function]:
    return [node for node in source_code.nodes_in(code.co_filename) if isinstance(node, _Function)]


def _first_line(function: _Function) -> int:
    return min(node.lineno for node in [function, *getattr(function, "decorator_list", ())])


def _last_line(node: ast.Call) -> int:
    return node.end_lineno or node.lineno


def _called(node: ast.AST) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _found_in(function: _Function, is_source: Callable[[ast.AST], bool]) -> str | None:
    aliases: set[str] = set()

    def has_records(node: ast.AST) -> bool:
        if isinstance(node, ast.GeneratorExp):
            return has_records(node.generators[0].iter)
        if isinstance(node, ast.Call) and _called(node) in _PASSING_ON:
            return any(map(has_records, node.args))
        return is_source(node) or (isinstance(node, ast.Name) and node.id in aliases)

    for assignment in sorted((one for one in ast.walk(function) if isinstance(one, ast.Assign)), key=_line):
        if has_records(assignment.value):
            aliases.update(map(ast.unparse, assignment.targets))
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and any(map(has_records, node.args)):
            is_striding = _called(node) == "islice" and len(node.args) == 4
            if is_striding or (_called(node) in _PAIRING and len(node.args) > 1):
                return f"{_called(node)}() on line {node.lineno}"
        elif isinstance(node, ast.For | ast.GeneratorExp):
            head = node if isinstance(node, ast.For) else node.generators[0]
            if has_records(head.iter) and (used := set(_counters(node, head)) & set(_positions_used(node))):
                return f"the counter `{min(used)}` in the loop on line {node.lineno}"
    return None


def _line(node: ast.stmt) -> int:
    return node.lineno


def _counters(loop: ast.AST, head: ast.For | ast.comprehension) -> Iterator[str]:
    if _called(head.iter) == "enumerate" and isinstance(head.target, ast.Tuple):
        yield ast.unparse(head.target.elts[0])
    for node in ast.walk(loop):
        if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add) and ast.unparse(node.value) == "1":
            yield ast.unparse(node.target)


def _positions_used(loop: ast.For | ast.GeneratorExp) -> Iterator[str]:
    """Yield the names that are used as an index, that are yielded, or whose remainder picks some of the records."""
    uses: list[ast.AST] = [loop.elt] if isinstance(loop, ast.GeneratorExp) else []
    for node in ast.walk(loop):
        if isinstance(node, ast.Yield) or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)):
            uses.append(node.slice if isinstance(node, ast.Subscript) else node)
        elif isinstance(node, ast.comprehension):
            uses += [test for test in node.ifs if _picks_by_remainder(test)]
        elif isinstance(node, ast.If) and _picks_by_remainder(node.test):
            uses += [node.test] * any(isinstance(part, ast.Continue | ast.Yield) for part in ast.walk(node))
    return (ast.unparse(node) for use in uses for node in ast.walk(use) if isinstance(node, ast.Name | ast.Attribute))


def _picks_by_remainder(test: ast.expr) -> bool:
    """Return whether the test takes a remainder. `count % size == 0` is left aside, since it only makes groups."""
    match test:
        case ast.Compare(ast.BinOp(ast.Name() | ast.Attribute(), ast.Mod()), _, [ast.Constant()]):
            return False
    return any(isinstance(node, ast.Mod) for node in ast.walk(test))
