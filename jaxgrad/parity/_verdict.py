"""The third stage: from the results of two sides to a report."""

from collections.abc import Iterable

import numpy as np

from jaxgrad.parity._findings import absent, checked_tolerance, compare, fallback_note
from jaxgrad.parity._measured import Key, Measured
from jaxgrad.parity._recording import PathLike, Recording, opened
from jaxgrad.parity._report import Report
from jaxgrad.parity._trees import PyTree, named_leaves


def report_on(
    reference: Recording, source: str, results: Iterable[tuple[Key, Measured]], tolerance: float | None
) -> Report:
    """`results` are the other side's, in any order. Each is let go once it is judged."""
    checked_tolerance(tolerance)
    expected, judged, extra, notes = reference.results(), {}, [], []
    for key, found in results:
        if key not in expected:
            extra.append(absent(key, source))
            continue
        judged[key] = compare(key, expected[key], found, tolerance)
        if tolerance is None and judged[key].question == "value":
            notes.append(fallback_note(expected[key], found))
    findings = extra + [judged.get(key) or absent(key, reference.source) for key in expected]
    unchecked = list(reference.unchecked)
    outputs = [f for f in findings if f.name.startswith("output")]
    if reference.kind == "function" and any(f.question == "form" for f in outputs):
        # Without outputs of torch's form there are no gradients, which is no fault of its own.
        kept = [f for f in findings if f in outputs or Key(f.name, f.what, f.step) in judged]
        if len(kept) < len(findings):
            findings, unchecked = kept, [*unchecked, "gradients, since the outputs differ in form"]
    title = f"{reference.kind} in {source} against {reference.source}"
    if reference.kind == "optimizer":
        title += f", over {len(reference.given['grads'])} steps"
    return Report(title, findings, list(dict.fromkeys(filter(None, notes))), unchecked)


def _same_given(a: PyTree, b: PyTree) -> bool:
    first, second = named_leaves(a, ""), named_leaves(b, "")
    return first.keys() == second.keys() and all(
        np.asarray(x).tobytes() == np.asarray(second[name]).tobytes()
        and np.shape(x) == np.shape(second[name])
        for name, x in first.items()
    )


def diff(a: Recording | PathLike, b: Recording | PathLike, *, tolerance: float | None = None) -> Report:
    """Judge two recordings of the same inputs, with `a` as the reference. `jaxgrad diff A B` runs this.

    Raises:
        ValueError: They were not given the same inputs, so they cannot be compared.
    """
    first, second = opened(a), opened(b)
    if "run" in (first.kind, second.kind):
        raise ValueError("a watched run has no second side to compare with: give it to parity.check_run")
    if first.kind != second.kind or not _same_given(first.given, second.given):
        raise ValueError(
            "the recordings were not given the same inputs: make the second with replay(..., save=)"
        )
    return report_on(first, second.source, second.results().items(), tolerance)
