"""Finding the lines that define what a suspect line reads, where no trace can show them.

    spacing = (high - low) / atoms       # Python computes this, so it makes no JAX operation.
    position = (value - low) / spacing

If the first line is wrong, the values first differ in the second. So the source is read for such lines.
"""

import ast
import dataclasses
import functools
import linecache
from collections.abc import Iterator

from jaxgrad.parity._judge.finding import Location

_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef)


@functools.lru_cache(maxsize=4)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # A notebook's cell may have lines that are no Python.
        return ast.parse("")


def _has_line(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", 0)


def _visible_statements(scope: ast.AST, line: int) -> Iterator[ast.stmt]:
    """Yield those of the scopes around the line, in order."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _SCOPES) and not _has_line(node, line):
            continue
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return):
            yield node
        yield from _visible_statements(node, line)


def _names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, context)}


def plain_definitions(at: Location) -> list[Location]:
    """Return the latest assignments to the names that the line reads, but for those that call anything."""
    lines = linecache.getlines(at.file) if at.code else []
    statements = list(_visible_statements(_parsed("".join(lines)), at.line))
    wanted = set().union(*(_names(x, ast.Load) for x in statements if _has_line(x, at.line)))
    found = []
    for statement in reversed(statements):
        assigned = wanted & _names(statement, ast.Store)
        if not assigned or statement.lineno >= at.line or _has_line(statement, at.line):
            continue
        wanted -= assigned
        if not any(isinstance(node, ast.Call) for node in ast.walk(statement)):
            code = lines[statement.lineno - 1].strip()
            found.append(dataclasses.replace(at, line=statement.lineno, operation="assignment", code=code))
    return found
