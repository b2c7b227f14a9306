"""Comparing a recording with the other side's results, from Python or with the `jaxgrad diff` command."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxgrad._params import PyTree
from jaxgrad.parity import _blame
from jaxgrad.parity._io.archive import MAX_BYTES
from jaxgrad.parity._io.recording import PathLike, Recording, load, opened
from jaxgrad.parity._judge.finding import Finding, absent
from jaxgrad.parity._judge.keys import Key, Kind
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._optimizer.findings import report_on_steps
from jaxgrad.parity._pipeline import Ledger
from jaxgrad.parity._trees import named_leaves


def report_on(
    reference: Recording,
    source: str,
    results: Iterable[tuple[Key, Measured]],
    tolerance: float | None,
    conclude: Callable[[Ledger], None] = lambda ledger: None,
) -> Report:
    """`results` are the other side's, in any order. Each is let go once it is judged.

    `conclude` gets the ledger with all comparisons, before it is closed.
    """
    if reference.kind == "optimizer":
        return report_on_steps(reference, source, results, tolerance)
    title = f"{reference.kind} in {source} against {reference.source}"
    ledger = Ledger(title, tolerance)
    report = ledger.report
    report.unchecked += reference.unchecked
    expected = reference.results()
    compared = {}
    findings = {}
    for key, result in results:
        if key not in expected:
            findings[key] = absent(key, source)
            continue
        # One probe, backward pass or step is enough to cover a result, but one mode of a model is not.
        subject = key if reference.kind == "model" else Key(key.name, "every comparison")
        compared[key] = ledger.compare(key, expected[key], result, subject)
    for key in expected:
        findings[key] = compared.get(key) or absent(key, reference.source)
    if reference.kind == "function":
        _leave_out_impossible_derivatives(findings, compared.keys(), report)
    report.findings += findings.values()
    conclude(ledger)
    return ledger.close()


def _leave_out_impossible_derivatives(
    findings: dict[Key, Finding], compared: Collection[Key], report: Report
) -> None:
    """Without outputs of torch's form the port has no gradients, which is no fault of its own."""
    outputs = [finding for key, finding in findings.items() if not key.kind.is_derivative]
    if all(output.question != "form" for output in outputs):
        return
    not_taken = [key for key in findings if key.kind.is_derivative and key not in compared]
    for key in not_taken:
        del findings[key]
    if not_taken:
        report.unchecked.append("gradients, since the outputs differ in form")


def replayed(
    reference: Recording,
    jax_side: Callable[[bool], Iterable[tuple[Key, Measured]]],
    tolerance: float | None,
    save: PathLike | None = None,
    conclude: Callable[[Ledger], None] = lambda ledger: None,
) -> Report:
    """Judge what `jax_side(real_only)` gives."""
    source = f"jax {jax.__version__}"
    # A float64 run is of no use beside a tolerance, or against a recording that has none, unless it is to be
    # saved.
    has_float64 = any("exact" in evidence for evidence in reference.evidence)
    real_only = save is None and (tolerance is not None or not has_float64)
    results = jax_side(real_only)
    if save is None:
        return report_on(reference, source, results, tolerance, conclude)
    kept = dict(results)
    report = report_on(reference, source, kept.items(), tolerance, conclude)
    in_order = {key: kept[key] for key in reference.results() if key in kept} | kept
    save_port(
        Recording.of(reference.kind, source, reference.given, in_order, reference.unchecked), report, save
    )
    return report


def save_port(results: Recording, report: Report, path: PathLike) -> None:
    """Save the port's side. It has had torch's draws, so only `report` knows if its own would be right."""
    for finding in report.findings:
        if finding.kind in (Kind.DRAW, Kind.RANDOMNESS) and finding.status in ("fault", "noise"):
            results.objections.append((finding.name, finding.what, finding.status, finding.detail))
    results.save(path)


def _add_objections(port: Recording, ledger: Ledger) -> None:
    if port.objections:
        causes = [
            Finding(name, what, status, detail=detail) for name, what, status, detail in port.objections
        ]
        ledger.report.findings = _blame.after_unequal_conditions(causes, ledger.report.findings)


def _is_same_leaf(a: Any, b: Any) -> bool:
    return np.shape(a) == np.shape(b) and np.asarray(a).tobytes() == np.asarray(b).tobytes()


def _same_given(a: PyTree, b: PyTree) -> bool:
    # Only one of the two may have been saved, which shortens the paths in its draws.
    first, second = (
        {name: x for name, x in named_leaves(given, "").items() if "['at']" not in name} for given in (a, b)
    )
    return first.keys() == second.keys() and all(_is_same_leaf(x, second[name]) for name, x in first.items())


def diff(a: Recording | PathLike, b: Recording | PathLike, *, tolerance: float | None = None) -> Report:
    """Judge two recordings of the same inputs, with `a` as the reference. `jaxgrad diff A B` runs this.

    Args:
        a: The reference, or the path of a saved one.
        b: The other side, as `replay(..., save=)` writes it.
        tolerance: Replaces the judge's rule with one bound, relative to each tensor's largest element.

    Returns:
        The report. Its faults name results, and no lines.

    Raises:
        ValueError: They were not given the same inputs, or one is of a watched run.
        RecordingError: A file is damaged or no recording.
    """
    first = opened(a)
    second = opened(b)
    if "run" in (first.kind, second.kind):
        raise ValueError("a watched run has no second side to compare with: give it to parity.check_run")
    if first.kind != second.kind or not _same_given(first.given, second.given):
        raise ValueError(
            "the recordings were not given the same inputs: make the second with replay(..., save=)"
        )
    conclude = functools.partial(_add_objections, second)
    return report_on(first, second.source, second.results().items(), tolerance, conclude)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxgrad")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "diff",
        help="compare two parity recordings",
        description="Exits with 0 if they agree, 1 if they differ, and 2 if that cannot be settled.",
    )
    command.add_argument("a", metavar="A", help="the reference")
    command.add_argument("b", metavar="B")
    command.add_argument(
        "--tolerance", type=float, help="relative to each tensor's scale (default: the judge's rule)"
    )
    command.add_argument(
        "--max-bytes", type=int, default=MAX_BYTES, help="refuse files that take more memory (default: 2 GiB)"
    )
    command.add_argument("--json", action="store_true", help="print the report as JSON")
    args = parser.parse_args(argv)
    try:
        a = load(args.a, max_bytes=args.max_bytes)
        b = load(args.b, max_bytes=args.max_bytes)
        report = diff(a, b, tolerance=args.tolerance)
    except (OSError, ValueError, TypeError, MemoryError) as error:
        print(f"jaxgrad diff: {error}", file=sys.stderr)
        return 2
    print(report.to_json() if args.json else report)
    return {"pass": 0, "fail": 1, "inconclusive": 2}[report.verdict]
