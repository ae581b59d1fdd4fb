"""Tells from its source whether a line of a module only checks its input, by raising an error."""

import ast
import functools
import linecache
from collections.abc import Iterator, Sequence

from cpu_tbe.torch.dataflow import Line


def is_check(stack: Sequence[Line]) -> bool:
    """Whether all that the innermost line can do with a value is to raise an error, which the module does not catch."""
    found = [(line, *_lines("".join(linecache.getlines(line.file)))) for line in stack]
    is_caught = any(line.number in caught and not line.is_torch for line, _, caught in found)
    return stack[0].number in found[0][1] and not is_caught


def _span(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _checks(tree: ast.AST) -> Iterator[ast.stmt | ast.expr]:
    for node in ast.walk(tree):
        parts: list[ast.stmt | ast.expr] = []
        if isinstance(node, ast.Assert | ast.Raise):
            parts = [node]
        elif isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise):
            parts = [node.test, *node.body]
        escapes = ast.NamedExpr | ast.Return | ast.Break | ast.Continue
        if not any(isinstance(inner, escapes) for part in parts for inner in ast.walk(part)):
            yield from parts


@functools.lru_cache(64)
def _lines(source: str) -> tuple[set[int], set[int]]:
    """Those that check, or give a name to a value that only checks read; and those whose errors may be caught."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # a notebook's cell, or a file that has changed
        return set(), set()
    checking = {number for part in _checks(tree) for number in _span(part)}
    named, caught = set[int](), set[int]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and node.handlers:
            caught.update(number for statement in node.body for number in _span(statement))
        elif isinstance(node, ast.FunctionDef):
            inner = list(ast.walk(node))
            loads = [x for x in inner if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)]
            used = {x.id for x in loads if x.lineno not in checking}
            used.update(name for x in inner if isinstance(x, ast.Global | ast.Nonlocal) for name in x.names)
            used.update(x.target.id for x in inner if isinstance(x, ast.AugAssign) and isinstance(x.target, ast.Name))
            for x in (x for x in inner if isinstance(x, ast.Assign)):
                if all(isinstance(target, ast.Name) and target.id not in used for target in x.targets):
                    named.update(_span(x) if {y.id for y in loads} & {ast.unparse(y) for y in x.targets} else ())
    return checking | named, caught
