"""One side of a check, kept so that the other side can run later or elsewhere."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from jaxgrad.parity._cause.trace import as_imported, without_folders
from jaxgrad.parity._io import archive
from jaxgrad.parity._io.fields import evidence_of, is_sound_evidence, key_from, with_evidence
from jaxgrad.parity._io.migrate import migrate, version_of_pickle
from jaxgrad.parity._judge.elementwise import Status
from jaxgrad.parity._judge.measured import Results

PathLike = str | os.PathLike[str]
Subject = Literal["function", "optimizer", "model", "run"]


class Entry(NamedTuple):
    name: str
    what: str
    step: int | None
    value: np.ndarray
    allowed: float
    """An absolute tolerance that the first format had. The judge reads only `evidence`."""


@dataclasses.dataclass(repr=False)
class Recording:
    """What was fed to one side, and what came out.

    Attributes:
        kind: What was recorded.
        source: The framework that ran it, with its version.
        given: The inputs, cotangents or gradients.
        entries: The results, causes before their effects.
        evidence: For each entry, its float64 result and its noise.
        unchecked: What was not recorded, which every report on this recording repeats.
        version: Of the format that it was read from. It is always saved in the newest.
        traces: torch's values and lines, for each pass, by which a failure is located.
        objections: For a port's side, what was wrong or open about its random draws, which its results do not
            show. Each is the name, the `what`, the status and the detail of a finding.
    """

    kind: Subject
    source: str
    given: dict[str, Any]
    entries: list[Entry]
    evidence: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    unchecked: list[str] = dataclasses.field(default_factory=list)
    version: int = archive.VERSIONS[-1]
    traces: dict[Any, dict[str, Any]] = dataclasses.field(default_factory=dict)
    objections: list[tuple[str, str, Status, str]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        if self.entries and not self.evidence:  # Entries alone are what the first format had.
            migrate(vars(self), 1)

    @classmethod
    def of(
        cls,
        kind: Subject,
        source: str,
        given: dict[str, Any],
        results: Results,
        unchecked: Iterable[str] = (),
    ) -> Recording:
        """Make a recording of one side's results. The checks call this.

        Returns:
            A recording in the newest format, without traces.
        """
        entries = [Entry(key.name, key.what, key.step, result.value, 0.0) for key, result in results.items()]
        evidence = [evidence_of(result) for result in results.values()]
        return cls(kind, source, given, entries, evidence, list(unchecked))

    def results(self) -> Results:
        """Join the entries with their evidence.

        Returns:
            Each result by its key, as the judge takes it.
        """
        results = {}
        for entry, evidence in zip(self.entries, self.evidence, strict=True):
            results[key_from(entry.name, entry.what, entry.step)] = with_evidence(entry.value, evidence)
        return results

    def save(self, path: PathLike) -> None:
        """Write the file atomically. It holds JSON and raw arrays, and no pickle and no absolute path.

        Args:
            path: The file to write.

        Raises:
            TypeError: An input is not made of arrays, numbers, strings, dicts, lists and tuples.
            OSError: The file cannot be written. One that was there is left as it was.
        """
        content = {
            "kind": self.kind,
            "source": self.source,
            "given": _without_folders(self.given),
            "entries": [tuple(entry) for entry in self.entries],
            "evidence": self.evidence,
            "unchecked": self.unchecked,
            "traces": {key: without_folders(trace) for key, trace in self.traces.items()},
            "objections": self.objections,
        }
        archive.write(path, content)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"version": archive.VERSIONS[-1]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrate(state, version_of_pickle(state))
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"Recording({self.kind}, from {self.source}, {len(self.entries)} results)"


def _without_folders(given: Any) -> Any:
    """Return what was given, with the lines of its draws cut as those of a trace are."""
    if type(given) is list:
        return list(map(_without_folders, given))
    if type(given) is not dict:
        return given
    if "distribution" in given and given.get("at"):
        file, *rest = given["at"]
        return given | {"at": (as_imported(file), *rest)}
    return {key: _without_folders(x) for key, x in given.items()}


def _from_content(content: dict[str, Any], version: int) -> Recording:
    migrate(content, version)
    return Recording(
        kind=content["kind"],
        source=content["source"],
        given=content["given"],
        entries=[Entry(*entry) for entry in content["entries"]],
        evidence=content["evidence"],
        unchecked=content["unchecked"],
        version=version,
        traces=content["traces"],
        objections=content["objections"],
    )


def _is_sound(recording: Recording) -> bool:
    entry_types = (str, str, int | None, np.ndarray, float)
    for entry in recording.entries:
        if not all(map(isinstance, entry, entry_types)):
            return False
    for entry, evidence in zip(recording.entries, recording.evidence, strict=True):
        if not is_sound_evidence(entry.value, evidence):
            return False
    texts = [recording.source, *recording.unchecked]
    for name, what, status, detail in recording.objections:
        if status not in ("fault", "noise"):
            return False
        texts += [name, what, detail]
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

    Returns:
        The recording, for `replay`, `diff` or `check_run`. One of an earlier version has been migrated.

    Raises:
        RecordingError: The file is damaged, too large, from a newer version, or no recording.
        OSError: The file cannot be opened.
    """
    content, version = archive.read(path, max_bytes)
    # A field can hold anything.
    with contextlib.suppress(KeyError, TypeError, ValueError, SyntaxError, AttributeError):
        recording = _from_content(content, version)
        if _is_sound(recording):
            return recording
    raise archive.RecordingError(f"{path} is damaged: its fields are not a recording's")


def opened(recording: Recording | PathLike) -> Recording:
    return recording if isinstance(recording, Recording) else load(recording)
