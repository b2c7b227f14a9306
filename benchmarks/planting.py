"""Planting faults in source code by script, and counting how well the reports name them."""

import ast
import collections
import importlib.util
import pathlib
import random
import sys
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax

from jaxgrad import parity

_OPERATORS = {ast.Add: "-", ast.Sub: "+", ast.Mult: "/", ast.Div: "*"}
_WRAPPERS = (
    "(1.1 * ({}))",
    "jnp.tanh({})",
    "jnp.roll({}, 1, -1)",
    "jnp.flip({}, 1)",
    "jax.lax.stop_gradient({})",
)
OUTCOMES = ("first", "among the suspects", "not listed", "wrong line alone")


class Mutation(NamedTuple):
    """`lines` are those of the statement, and `source` is the whole changed file."""

    lines: range
    text: str
    source: str


def _changes(statement: ast.Assign | ast.Return, source: str) -> Iterator[tuple[ast.expr, str]]:
    assert statement.value is not None
    whole = ast.get_source_segment(source, statement.value)
    if not isinstance(statement.value, ast.Tuple | ast.Constant):
        for wrapper in _WRAPPERS:
            yield statement.value, wrapper.format(whole)
    for node in ast.walk(statement.value):
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS and node.lineno == node.end_lineno:
            left, right = (ast.get_source_segment(source, side) for side in (node.left, node.right))
            yield node, f"(({left}) {_OPERATORS[type(node.op)]} ({right}))"
        elif isinstance(node, ast.Constant) and type(node.value) in (int, float):
            yield node, repr(node.value + 1)  # type: ignore[operator]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("stop_gradient"):
            yield node, f"({ast.get_source_segment(source, node.args[0])})"


def mutations(source: str, lines: Container[int], rng: random.Random) -> Iterator[Mutation]:
    """Yield changes of the statements at these lines, in a random order. Each statement is equally likely."""
    starts = [0, *(i + 1 for i, byte in enumerate(source.encode()) if byte == ord("\n"))]
    options = []
    for statement in ast.walk(ast.parse(source)):
        if isinstance(statement, ast.Assign | ast.Return) and statement.value and statement.lineno in lines:
            options.append((statement, list(_changes(statement, source))))
    while options := [option for option in options if option[1]]:
        statement, changes = rng.choice(options)
        node, text = changes.pop(rng.randrange(len(changes)))
        assert node.end_lineno and node.end_col_offset and statement.end_lineno
        start = starts[node.lineno - 1] + node.col_offset
        stop = starts[node.end_lineno - 1] + node.end_col_offset
        changed = source.encode()[:start] + text.encode() + source.encode()[stop:]
        yield Mutation(range(statement.lineno, statement.end_lineno + 1), text, changed.decode())


def imported(name: str, path: pathlib.Path) -> ModuleType:
    """Import a changed file as the module of this name."""
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # A fault may use `jax`, which the file need not import.
    module.jax = jax  # type: ignore[attr-defined]
    spec.loader.exec_module(module)
    return module


def _count(
    counts: collections.Counter[str], name: str, mutation: Mutation, path: pathlib.Path, report: parity.Report
) -> None:
    """Add the outcome for the changed file at `path`, and print the report unless that is the best one."""
    suspects = [at for first in report.failures[:1] for at in first.suspects if at.side == "JAX"]
    hits = [at.file == str(path) and at.line in mutation.lines for at in suspects]
    if any(hits):
        outcome = "first" if hits[0] else "among the suspects"
    else:
        outcome = "wrong line alone" if len(hits) == 1 else "not listed"
    counts[outcome] += 1
    counts["several faults"] += len(report.failures) > 1
    if outcome != "first" or len(report.failures) > 1:
        print(f"{name}, line {mutation.lines[0]}: {mutation.text} ({outcome})\n{report}\n", flush=True)


def outcomes(
    name: str,
    candidates: Iterable[Mutation],
    prepare: Callable[[pathlib.Path], Callable[[], parity.Report]],
    faults: int,
) -> collections.Counter[str]:
    """Check one changed file after another, until `faults` of them have not passed.

    Args:
        name: Of the model or the loop, for the reports that are printed.
        candidates: The changes, in the order in which to try them.
        prepare: Loads and traces the changed file at a path, and returns the function that checks it. If
            `prepare` raises, the change is skipped. An error in the check itself is not caught.
        faults: How many changes to count.

    Returns:
        How often each of `OUTCOMES` occurred, and how many reports had "several faults".
    """
    counts = collections.Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        for i, mutation in enumerate(candidates):
            if sum(counts[outcome] for outcome in OUTCOMES) >= faults:
                break
            path = pathlib.Path(folder, f"changed_{i}.py")
            path.write_text(mutation.source)
            try:
                check = prepare(path)
            except Exception:  # A random change can raise anything.
                continue
            report = check()
            if report.verdict != "pass":
                _count(counts, name, mutation, path, report)
    return counts


def print_table(heading: str, table: dict[str, collections.Counter[str]]) -> int:
    """Return the exit code, which is 1 if a wrong line was named alone."""
    table = table | {"all": sum(table.values(), collections.Counter[str]())}
    columns = (*OUTCOMES, "several faults")
    print(f"| {heading} |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for name, counts in table.items():
        print(f"| {name} |", " | ".join(str(counts[column]) for column in columns), "|")
    return int(table["all"]["wrong line alone"] > 0)
