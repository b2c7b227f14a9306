"""Comparing two arrays, and naming the arrays in a nest."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxgrad._checks import NON_NEGATIVE
from jaxgrad.parity._noise import is_inexact, scale_of, wide
from jaxgrad.parity._report import Finding, Status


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
    ours, theirs = wide(actual), wide(expected)
    with np.errstate(invalid="ignore", over="ignore"):
        same = (actual == expected) | (np.isnan(ours) & np.isnan(theirs))
        difference = np.where(same, 0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf))
        if not is_inexact(expected):
            difference = np.where(same, 0, np.maximum(difference, 1))  # Large integers round alike as floats.
        worst, unit = float(difference.max(initial=0)), scale or 1.0
        status: Status = "ok" if np.isfinite(theirs).any() else "empty"
        detail = ""
        if worst > allowed:
            at = tuple(map(int, np.unravel_index(difference.argmax(), difference.shape)))
            status = "fault"
            detail = (
                f"{int((difference > allowed).sum())} of {difference.size} elements are off; at {list(at)} "
                "it is "
                f"{ours[at]:.9g}, not {theirs[at]:.9g}.{_hint(theirs, ours, allowed)}"
            )
        elif tolerance is None and 0 < scale < 2 * allowed:
            status = "noise"
    return Finding(name, what, status, worst / unit, allowed / unit, step, detail)


def absent(name: str, what: str, side: str, step: int | None = None) -> Finding:
    return Finding(name, what, "fault", step=step, detail=f"The structures differ: only {side} has it.")
