"""One side of a check, kept so that the other side can run later or elsewhere."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from jaxgrad.parity._io import archive
from jaxgrad.parity._io.fields import evidence_of, is_sound_evidence, with_evidence
from jaxgrad.parity._judge.measured import Key, Results

PathLike = str | os.PathLike[str]
Subject = Literal["function", "optimizer", "model", "run"]


class Entry(NamedTuple):
    name: str
    what: str
    step: int | None
    value: np.ndarray
    allowed: float
    """The absolute tolerance of a version 1 recording. Later ones have `evidence` instead, and 0 here."""


@dataclasses.dataclass(repr=False)
class Recording:
    """What was fed to one side, and what came out.

    Attributes:
        kind: What was recorded.
        source: The framework that ran it, with its version.
        given: The inputs, cotangents or gradients.
        entries: The results, causes before their effects.
        evidence: For each entry, its float64 twin and its noise. None in a version 1 recording.
        unchecked: What was not recorded, which every report on this recording repeats.
        version: Of the format that it is saved in, which is the one that it was read from.
        traces: torch's values and lines, for each pass, by which a failure is located.
    """

    kind: Subject
    source: str
    given: dict[str, Any]
    entries: list[Entry]
    evidence: list[dict[str, Any]] | None = None
    unchecked: list[str] = dataclasses.field(default_factory=list)
    version: int = archive.VERSIONS[-1]
    traces: dict[Any, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        kind: Subject,
        source: str,
        given: dict[str, Any],
        results: Results,
        unchecked: Iterable[str] = (),
    ) -> Recording:
        entries = [Entry(key.name, key.what, key.step, found.value, 0.0) for key, found in results.items()]
        evidence = [evidence_of(found) for found in results.values()]
        return cls(kind, source, given, entries, evidence, list(unchecked))

    def results(self) -> Results:
        """The entries with their evidence, as the judge takes them."""
        results = {}
        for i, entry in enumerate(self.entries):
            if self.evidence is None:
                evidence = {
                    "rough": "a version 1 recording has none (record it again)",
                    "allowed": entry.allowed,
                }
            else:
                evidence = self.evidence[i]
            results[Key(entry.name, entry.what, entry.step)] = with_evidence(entry.value, evidence)
        return results

    def save(self, path: PathLike) -> None:
        """Write the file atomically. It holds JSON and raw arrays, and no pickle.

        Args:
            path: The file to write.
        """
        entries = [(entry.name, entry.what, entry.step, entry.value, entry.allowed) for entry in self.entries]
        content: dict[str, Any] = {
            "kind": self.kind,
            "source": self.source,
            "given": self.given,
            "entries": entries,
        }
        if self.evidence is None:
            archive.write(path, content, version=1)
        else:
            content |= {"evidence": self.evidence, "unchecked": self.unchecked}
            if self.traces:
                content["traces"] = self.traces
            archive.write(path, content, self.version)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks the later fields."""
        vars(self).update({"evidence": None, "unchecked": [], "traces": {}} | state)

    def __repr__(self) -> str:
        return f"Recording({self.kind}, from {self.source}, {len(self.entries)} results)"


def _from_content(content: dict[str, Any], version: int) -> Recording:
    entries = []
    for name, what, step, value, allowed in content["entries"]:
        entries.append(Entry(name=name, what=what, step=step, value=value, allowed=allowed))
    return Recording(
        kind=content["kind"],
        source=content["source"],
        given=content["given"],
        entries=entries,
        evidence=content.get("evidence"),
        unchecked=content.get("unchecked", []),
        version=version,
        traces=content.get("traces", {}),
    )


def _is_sound(recording: Recording) -> bool:
    entry_types = (str, str, int | None, np.ndarray, float)
    for entry in recording.entries:
        if not all(map(isinstance, entry, entry_types)):
            return False
    if recording.evidence is not None:
        for entry, evidence in zip(recording.entries, recording.evidence, strict=True):
            if not is_sound_evidence(entry.value, evidence):
                return False
    texts = [recording.source, *recording.unchecked]
    return (
        recording.kind in get_args(Subject)
        and isinstance(recording.given, dict)
        and all(type(x) is str for x in texts)
    )


def load(path: PathLike, *, max_bytes: int = archive.MAX_BYTES) -> Recording:
    """Read a recording.

    Args:
        path: A file that `Recording.save` wrote.
        max_bytes: A file that would take more memory than this (2 GiB) is refused before it is unpacked.

    Raises:
        RecordingError: The file is damaged, too large, from a newer version, or no recording.
    """
    content, version = archive.read(path, max_bytes)
    with contextlib.suppress(KeyError, TypeError, ValueError, SyntaxError):  # A field can hold anything.
        recording = _from_content(content, version)
        if _is_sound(recording):
            return recording
    raise archive.RecordingError(f"{path} is damaged: its fields are not a recording's")


def opened(recording: Recording | PathLike) -> Recording:
    return recording if isinstance(recording, Recording) else load(recording)
