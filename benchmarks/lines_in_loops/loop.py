"""What the driver needs to know about a training loop.

A loop is watched once in torch, and is then checked against many changed copies of its port:

    case_for = loop.watch()
    report = case_for(loop.port).check()  # Or pass a changed copy of that module.
"""

import ast
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from jaxgrad import parity, port


class Case(NamedTuple):
    """The arguments of `parity.check_run` for one version of a port."""

    run: parity.Run
    mapping: port.Mapping
    optimizer: Any
    train_step: Callable[..., Any]
    batches: Sequence[Any]

    def check(self) -> parity.Report:
        return parity.check_run(self.run, self.mapping, self.optimizer, self.train_step, self.batches)


CaseFor = Callable[[ModuleType], Case]


class Loop(NamedTuple):
    """A training loop in torch, and its port.

    Attributes:
        watch: Runs the torch loop, and returns the function that makes a `Case` from a version of `port`.
        port: The module with the right port. It imports `jax` and `jnp`, which the faults use.
        formulas: The names of the functions and methods in `port` that get faults.
        plumbing: A line of those functions gets no fault if it has one of these words.
    """

    watch: Callable[[], CaseFor]
    port: ModuleType
    formulas: tuple[str, ...]
    plumbing: tuple[str, ...] = ()

    def source(self) -> str:
        return inspect.getsource(self.port)

    def formula_lines(self) -> set[int]:
        """Return the numbers of the lines in `source()` that may get a fault."""
        source = self.source()
        lines: set[int] = set()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef) and node.name in self.formulas:
                assert node.end_lineno
                lines.update(range(node.lineno, node.end_lineno + 1))
        for number, text in enumerate(source.splitlines(), 1):
            if any(word in text for word in self.plumbing):
                lines.discard(number)
        return lines
