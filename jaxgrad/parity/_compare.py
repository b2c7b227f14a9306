"""Comparing two arrays, and naming the arrays in a nest."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import jax
import numpy as np

from jaxgrad._checks import NON_NEGATIVE
from jaxgrad.parity._noise import distance, is_inexact, scale_of, wide
from jaxgrad.parity._report import Finding, Report, Status


def named_leaves(tree: Any, name: str) -> dict[str, Any]:
    """The leaves under names that two frameworks agree on: a tuple is a list, and a record is a dict."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, Mapping | type):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if isinstance(tree, Mapping | list | tuple):
        items = (
            sorted(tree.items(), key=lambda item: repr(item[0]))
            if isinstance(tree, Mapping)
            else enumerate(tree)
        )
        return {k: v for key, child in items for k, v in named_leaves(child, f"{name}[{key!r}]").items()}
    return {name + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def checked_tolerance(tolerance: float | None) -> float | None:
    if tolerance is not None:
        NON_NEGATIVE.check("tolerance", tolerance)
    return tolerance


def _kind(x: np.ndarray) -> str:
    """JAX narrows integers by default, which changes no value."""
    return "an integer" if x.dtype.kind in "iu" else x.dtype.name


def _hint(expected: np.ndarray, actual: np.ndarray, allowed: float) -> str:
    def close(a: np.ndarray, b: np.ndarray) -> bool:
        return a.shape == b.shape and bool(np.all(np.abs(a - b) <= allowed))

    if np.iscomplexobj(expected) and close(expected.conj(), actual):
        return " They are complex conjugates."
    if expected.ndim == 2 and close(expected.T, actual):
        return " One is the other's transpose."
    if 2 < expected.size < 10**7 and close(np.sort(expected, None), np.sort(actual, None)):
        return " These are the same numbers in another order."
    factor = np.vdot(expected, actual).real / (np.vdot(expected, expected).real or 1)
    if expected.size > 2 and factor and close(factor * expected, actual):
        return f" It is the reference times {factor:.7g}."
    return ""


def _closer_look(expected: np.ndarray, actual: np.ndarray, allowed: float) -> tuple[float, str]:
    """The largest difference, where NaN and inf have to be in the same places, and what is wrong."""
    ours, theirs = wide(actual), wide(expected)
    with np.errstate(invalid="ignore", over="ignore"):
        same = (actual == expected) | (np.isnan(ours) & np.isnan(theirs))
        difference = np.nan_to_num(distance(theirs, ours), nan=np.inf, posinf=np.inf)
        # Large integers can differ and still round to one float.
        difference = np.where(same, 0, difference if is_inexact(expected) else np.maximum(difference, 1))
        worst = float(difference.max(initial=0))
        if worst <= allowed:
            return worst, ""
        at = tuple(map(int, np.unravel_index(difference.argmax(), difference.shape)))
        # Near the tolerance, a factor of almost 1 would seem to explain any difference.
        hint = _hint(theirs, ours, allowed) if worst > 100 * allowed else ""
        return worst, (
            f"{int((difference > allowed).sum())} of {difference.size} elements are off; at {list(at)} it is "
            f"{ours[at]:.9g}, not {theirs[at]:.9g}.{hint}"
        )


def compare(
    name: str,
    what: str,
    expected: np.ndarray,
    actual: Any,
    allowed: float,
    *,
    tolerance: float | None = None,
    step: int | None = None,
) -> Finding:
    """`allowed` is absolute. A `tolerance` replaces it, relative to the reference's largest element."""
    actual = np.asarray(actual)
    if expected.shape != actual.shape:
        return Finding(
            name, what, "fault", step=step, detail=f"The shape is {actual.shape}, not {expected.shape}."
        )
    if _kind(expected) != _kind(actual):
        return Finding(
            name, what, "fault", step=step, detail=f"The dtype is {actual.dtype}, not {expected.dtype}."
        )
    scale = scale_of(expected)
    if tolerance is not None and is_inexact(expected):
        allowed = tolerance * scale
    unit, status = scale or 1.0, "noise" if tolerance is None and 0 < scale < 2 * allowed else "ok"
    worst, detail = float(distance(expected, actual).max(initial=0)), ""
    if not (worst <= allowed and expected.size and is_inexact(expected)):
        worst, detail = _closer_look(expected, actual, allowed)
        status = "fault" if detail else status if np.isfinite(wide(expected)).any() else "empty"
    return Finding(name, what, cast(Status, status), worst / unit, allowed / unit, step, detail)


def absent(name: str, what: str, side: str, step: int | None = None) -> Finding:
    return Finding(name, what, "fault", step=step, detail=f"The structures differ: only {side} has it.")


def excuse_noise(report: Report) -> None:
    noisy = dict.fromkeys(f"{f.name} ({f.what})" for f in report.findings if f.status == "noise")
    if noisy:
        report.notes.append(f"lost in rounding noise: {', '.join(noisy)}")
    report.findings = [f for f in report.findings if f.status != "noise"]
