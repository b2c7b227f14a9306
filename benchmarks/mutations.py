"""How often `parity.check_model` names a line that a script has changed in transformers' own Flax models.

Each fault changes one expression of a line that the model runs. One that makes the model raise, or changes
neither its output nor its gradients, is drawn again. It exits with 1 if a wrong line is named alone.
"""

import argparse
import ast
import collections
import concurrent.futures
import contextlib
import importlib.util
import inspect
import multiprocessing
import pathlib
import random
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import transformers

from benchmarks import flax_models
from benchmarks.power import start_worker

# The search was developed on the first two, and has not been changed for any fault in the others.
DEVELOPMENT = ("BERT", "Llama")
UNSEEN = ("ALBERT", "RoFormer", "ViT", "GPT-2", "GPT-J", "GPT-Neo", "OPT", "BLOOM", "BART")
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


def _flax_class(name: str) -> Any:
    return getattr(transformers, f"Flax{flax_models.ARCHITECTURES[name].name}Model")


def _lines_that_run(name: str) -> set[int]:
    """Return the lines of the forward pass. Those of `setup` only build layers."""
    file = inspect.getfile(_flax_class(name))
    lines = set()

    def note(frame: Any, event: str, _: Any) -> Any:
        if frame.f_code.co_filename != file or frame.f_code.co_name in ("setup", "__init__", "init_weights"):
            return None
        lines.add(frame.f_lineno)
        return note

    _, mapping, flax_fn, inputs = flax_models.built(flax_models.ARCHITECTURES[name])
    sys.settrace(note)
    try:
        jax.eval_shape(lambda: flax_fn(mapping.flax_model, False, **inputs))
    finally:
        sys.settrace(None)
    return lines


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


def mutations(name: str, seed: int) -> Iterator[Mutation]:
    """Yield them in a random order that depends only on the seed. Each statement is equally likely."""
    source = inspect.getsource(sys.modules[_flax_class(name).__module__])
    lines = _lines_that_run(name)
    starts = [0, *(i + 1 for i, byte in enumerate(source.encode()) if byte == ord("\n"))]
    rng = random.Random(f"{name} {seed}")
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


def loaded(original: Any, path: pathlib.Path) -> Any:
    """Return the class of this name from a changed copy of its file."""
    spec: Any = importlib.util.spec_from_file_location(f"{original.__module__}_changed", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    module.jax = jax  # type: ignore[attr-defined]
    spec.loader.exec_module(module)
    return getattr(module, original.__name__)


def outcomes(name: str, count: int, seed: int) -> collections.Counter[str]:
    counts = collections.Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        for i, mutation in enumerate(mutations(name, seed)):
            path = pathlib.Path(folder, f"changed_{i}.py")
            path.write_text(mutation.source)
            built = None
            with contextlib.suppress(Exception):
                attempt = flax_models.built(flax_models.ARCHITECTURES[name], loaded(_flax_class(name), path))
                jax.eval_shape(lambda x=attempt: x.flax_fn(x.mapping.flax_model, False, **x.inputs))
                built = attempt
            if built is None or (report := flax_models.checked(built, "eval")).verdict == "pass":
                continue
            first = report.failures[0] if report.failures else None
            suspects = [at for at in first.suspects if at.side == "JAX"] if first else []
            hits = [at.file == str(path) and at.line in mutation.lines for at in suspects]
            outcome = OUTCOMES[0 if hits[:1] == [True] else 1 if any(hits) else 2 if len(hits) != 1 else 3]
            counts[outcome] += 1
            counts["several faults"] += len(report.failures) > 1
            if outcome != "first" or len(report.failures) > 1:
                print(
                    f"{name}, line {mutation.lines[0]}: {mutation.text} ({outcome})\n{report}\n", flush=True
                )
            if sum(counts[outcome] for outcome in OUTCOMES) == count:
                break
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--development", action="store_true", help="take the two models of the development")
    parser.add_argument("--faults", type=int, default=7, help="how many in each model")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    names = DEVELOPMENT if args.development else UNSEEN
    with tempfile.TemporaryDirectory() as cache:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(2, context, start_worker, (cache,)) as pool:
            futures = {name: pool.submit(outcomes, name, args.faults, args.seed) for name in names}
            table = {name: future.result() for name, future in futures.items()}
    table["all"] = sum(table.values(), collections.Counter[str]())
    columns = (*OUTCOMES, "several faults")
    print("| model |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for name, counts in table.items():
        print(f"| {name} |", " | ".join(str(counts[column]) for column in columns), "|")
    return int(table["all"]["wrong line alone"] > 0)


if __name__ == "__main__":
    sys.exit(main())
