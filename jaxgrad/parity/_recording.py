"""One side of a check, kept so that the other side can run later or elsewhere."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

import ml_dtypes
import numpy as np

from jaxgrad.parity import _format
from jaxgrad.parity._measured import Key, Measured, Results

PathLike = str | os.PathLike[str]
Kind = Literal["function", "optimizer", "model", "run"]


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
    """

    kind: Kind
    source: str
    given: dict[str, Any]
    entries: list[Entry]
    evidence: list[dict[str, Any]] | None = None
    unchecked: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(
        cls, kind: Kind, source: str, given: dict[str, Any], results: Results, unchecked: Iterable[str] = ()
    ) -> "Recording":
        entries = [Entry(*key, found.value, 0.0) for key, found in results.items()]
        defaults = vars(Measured(np.zeros(0)))
        evidence = [
            {
                k: v
                for k, v in vars(found).items()
                if k != "value" and (isinstance(v, np.ndarray) or v != defaults[k])
            }
            for found in results.values()
        ]
        return cls(kind, source, given, entries, evidence, list(unchecked))

    def results(self) -> Results:
        """The entries with their evidence, as the judge takes them."""
        if self.evidence is None:
            rough = "a version 1 recording has none (record it again)"
            return {Key(*e[:3]): Measured(e.value, rough=rough, allowed=e.allowed) for e in self.entries}
        pairs = zip(self.entries, self.evidence, strict=True)
        return {Key(*entry[:3]): Measured(entry.value, **evidence) for entry, evidence in pairs}

    def save(self, path: PathLike) -> None:
        """Write the file atomically. It holds JSON and raw arrays, and no pickle."""
        content = vars(self) | {"entries": [tuple(entry) for entry in self.entries]}
        if self.evidence is None:
            del content["evidence"], content["unchecked"]
        _format.write(path, content, version=1 if self.evidence is None else 2)

    def __repr__(self) -> str:
        return f"Recording({self.kind}, from {self.source}, {len(self.entries)} results)"


def _is_sound(recording: Recording) -> bool:
    entry_types = (str, str, int | None, np.ndarray, float)
    for entry in recording.entries:
        if not all(map(isinstance, entry, entry_types)):
            return False
    for found in recording.results().values():
        ml_dtypes.finfo(found.coarsest), ml_dtypes.finfo(found.dtype or float)
        for field in dataclasses.fields(found):
            if not isinstance(getattr(found, field.name), field.type):  # type: ignore[arg-type]
                return False
        if any(array.shape != found.value.shape for array in found.arrays().values()):
            return False
    texts = [recording.source, *recording.unchecked]
    return (
        recording.kind in get_args(Kind)
        and isinstance(recording.given, dict)
        and all(type(x) is str for x in texts)
    )


def load(path: PathLike, *, max_bytes: int = _format.MAX_BYTES) -> Recording:
    """Read a recording. One that would take more than `max_bytes` (2 GiB) of memory is refused first.

    Raises:
        RecordingError: The file is damaged, too large, from a newer version, or no recording.
    """
    content = _format.read(path, max_bytes)
    try:
        recording = Recording(**content | {"entries": [Entry(*entry) for entry in content["entries"]]})
        if _is_sound(recording):
            return recording
    except (KeyError, TypeError, ValueError, SyntaxError):
        pass
    raise _format.RecordingError(f"{path} is damaged: its fields are not a recording's")


def opened(recording: Recording | PathLike) -> Recording:
    return recording if isinstance(recording, Recording) else load(recording)
