"""One side of a check, kept so that the other side can run later or elsewhere."""

import dataclasses
import os
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxgrad.parity import _format
from jaxgrad.parity._compare import absent, checked_tolerance, compare, named_leaves
from jaxgrad.parity._report import Finding, Report

PathLike = str | os.PathLike[str]


class Entry(NamedTuple):
    name: str
    what: str
    step: int | None
    value: np.ndarray
    allowed: float
    """The absolute tolerance that the measured noise gives."""


@dataclasses.dataclass(repr=False)
class Recording:
    """What was fed to one side, and what came out.

    Attributes:
        kind: What was recorded.
        source: The framework that ran it, with its version.
        given: The inputs, cotangents or gradients.
        entries: The results, causes before their effects.
    """

    kind: Literal["function", "optimizer"]
    source: str
    given: dict[str, Any]
    entries: list[Entry]

    def save(self, path: PathLike) -> None:
        """Write the file atomically. It holds JSON and raw arrays, and no pickle."""
        _format.write(path, {**vars(self), "entries": [tuple(entry) for entry in self.entries]})

    def __repr__(self) -> str:
        return f"Recording({self.kind}, from {self.source}, {len(self.entries)} results)"


def load(path: PathLike, *, max_bytes: int = _format.MAX_BYTES) -> Recording:
    """Read a recording. One that declares more than `max_bytes` (2 GiB) is refused before it is unpacked.

    Raises:
        RecordingError: The file is damaged, too large, from a newer version, or no recording.
    """
    content = _format.read(path, max_bytes)
    try:
        recording = Recording(**content | {"entries": [Entry(*entry) for entry in content["entries"]]})
        types = (str, str, int | None, np.ndarray, float)
        valid = all(
            isinstance(x, t) for entry in recording.entries for x, t in zip(entry, types, strict=True)
        )
        if valid and recording.kind in ("function", "optimizer") and isinstance(recording.given, dict):
            return recording
    except (KeyError, TypeError):
        pass
    raise _format.RecordingError(f"{path} is damaged: its fields are not a recording's")


def opened(recording: Recording | PathLike) -> Recording:
    return recording if isinstance(recording, Recording) else load(recording)


def _same_given(a: Any, b: Any) -> bool:
    first, second = named_leaves(a, ""), named_leaves(b, "")
    return first.keys() == second.keys() and all(
        np.asarray(x).tobytes() == np.asarray(second[name]).tobytes()
        and np.shape(x) == np.shape(second[name])
        for name, x in first.items()
    )


def compare_entries(reference: Recording, other: Recording, tolerance: float | None) -> Report:
    checked_tolerance(tolerance)
    theirs = {entry[:3]: entry for entry in other.entries}
    findings: list[Finding] = []
    for entry in reference.entries:
        if (twin := theirs.pop(entry[:3], None)) is None:
            findings.append(absent(entry.name, entry.what, reference.source, entry.step))
        else:
            allowed = max(entry.allowed, twin.allowed)
            findings.append(
                compare(*entry[:2], entry.value, twin.value, allowed, tolerance=tolerance, step=entry.step)
            )
    extra = [absent(entry.name, entry.what, other.source, entry.step) for entry in theirs.values()]
    return Report(f"{reference.kind} in {other.source} against {reference.source}", extra + findings)


def diff(a: Recording | PathLike, b: Recording | PathLike, *, tolerance: float | None = None) -> Report:
    """Compare two recordings of the same inputs, with `a` as the reference. `jaxgrad diff A B` runs this.

    Raises:
        ValueError: They were not given the same inputs, so they cannot be compared.
    """
    first, second = opened(a), opened(b)
    if first.kind != second.kind or not _same_given(first.given, second.given):
        raise ValueError(
            "the recordings were not given the same inputs: make the second with replay(..., save=)"
        )
    return compare_entries(first, second, tolerance)


def jax_side(recording: Recording, entries: list[Entry]) -> Recording:
    return dataclasses.replace(recording, source=f"jax {jax.__version__}", entries=entries)
