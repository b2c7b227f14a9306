"""What all checks share. A check only says what to run, and hands each pair of results to a `Ledger`.

The stages are: record torch, measure the port, compare, blame, and report. This file owns the comparing, the
memory estimate, the progress and the lock. A check changes torch's global settings and the user's own model
for a while, so only one runs at a time, and it undoes that even after Ctrl-C.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import numpy as np
from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from jaxgrad._checks import NON_NEGATIVE
from jaxgrad.parity._judge.finding import Finding, Location, finding_on
from jaxgrad.parity._judge.keys import Key, Kind
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import is_float, wide
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._judge.wording import compare, note_on_products, notes_on
from jaxgrad.parity._memory import explaining_memory, reserve
from jaxgrad.parity._outside.isolated import explaining_leaks

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_LOCK = threading.RLock()
_OWED: dict[object, Callable[[], object]] = {}
"""What the thread that has the lock has yet to undo, in order."""


def _settle(debt: object) -> None:
    if debt in _OWED:
        _OWED[debt]()
        del _OWED[debt]


@contextlib.contextmanager
def undone_by(undo: Callable[[], object]) -> Iterator[None]:
    """Call `undo` after the block. If that is itself interrupted, `exclusive` calls it once more."""
    debt = object()
    _OWED[debt] = undo
    try:
        yield
    finally:
        _settle(debt)


def exclusive(check: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let one check run at a time, and finish whatever undoing it has left."""

    @functools.wraps(check)
    def locked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _LOCK:
            earlier = len(_OWED)
            try:
                return check(*args, **kwargs)
            finally:
                for debt in reversed(list(_OWED)[earlier:]):
                    _settle(debt)

    return locked


Show = Callable[[str], None]
"""Tells the user which stage a check has reached."""

PROGRESS_DELAY = 3.0
_WEIGHTS = Key("the weights", "update", kind=Kind.UPDATE)
_NOT_MOVED = (
    "No step has moved any of them, so nothing shows whether the optimizers agree. Take more steps, until "
    "the rate is above 0 and a loss scaler no longer skips them."
)
_OTHERWISE = "Use other inputs, or leave it out on both sides."


@contextlib.contextmanager
def _progress(title: str) -> Iterator[Show]:
    # A notebook gets a terminal's plain line, since rich's own display there needs ipywidgets.
    console = Console(stderr=True, force_jupyter=False, force_terminal=Console().is_jupyter or None)
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=console,
        refresh_per_second=1,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    task = progress.add_task(title)
    timer = threading.Timer(PROGRESS_DELAY, progress.start)  # A quick check shows nothing.
    timer.daemon = True
    timer.start()
    try:
        yield lambda stage: progress.update(task, description=f"{title}: {stage}")
    finally:
        timer.cancel()
        timer.join()
        progress.live.stop()


@contextlib.contextmanager
def running(name: str, memory: float, disk: float = 0) -> Iterator[Show]:
    """Refuse a check that needs more bytes than are free, show its progress, and explain a lack of memory."""
    with explaining_memory(), explaining_leaks(), _progress(reserve(name, memory, disk)) as show:
        yield show


def _could_show_a_fault(values: np.ndarray) -> bool:
    """Return whether the values hold any number that a wrong formula would have changed."""
    if not is_float(values):
        return bool(values.size)
    values = wide(values)
    finite = np.isfinite(values)
    # Beside NaN, a zero is what a mask or an unused row has left, whatever the formula is.
    return bool(values[finite].any() if np.isnan(values).any() else finite.any())


def checked_tolerance(tolerance: float | None) -> float | None:
    if tolerance is not None:
        NON_NEGATIVE.check("tolerance", tolerance)
    return tolerance


class Ledger:
    """Compares results, and keeps account of what has been covered, so that a pass has to be earned.

    A *subject* is something that a pass vouches for, such as an output or a parameter's update. It is covered
    by any one comparison in which a fault could have shown. One that never is makes the verdict inconclusive.

    An *assumption* is a subject that no comparison can cover, such as that a factor on the loss does no harm.
    Whenever a check goes on without having decided something, it calls `assume`. The assumption then ends in
    one of three ways: `confirm` shows it to be true, `refute` shows it to be false, or it stays open and
    makes the verdict inconclusive.

    Attributes:
        tolerance: The user's bound, which replaces the judge's rule.
        report: The check adds its findings to this, in the order in which a fault spreads.
    """

    def __init__(self, title: str, tolerance: float | None = None) -> None:
        self.tolerance = checked_tolerance(tolerance)
        self.report = Report(title)
        self._required: dict[Key, Finding] = {}
        """For each subject, what the report says if it is never covered."""
        self._covered: set[Key] = set()

    def require(self, subject: Key, advice: str) -> None:
        """Say that `subject` has to be covered. The advice tells the user what would settle it."""
        self.assume(subject, advice)

    def assume(
        self, subject: Key, advice: str, torch_at: Location | None = None, jax_at: Location | None = None
    ) -> None:
        """Enter an assumption. The advice says what is not known, and what would settle it."""
        if subject not in self._required:
            finding = finding_on(subject.at_any_step(), "noise", detail=advice)
            self._required[subject] = dataclasses.replace(finding, torch_at=torch_at, jax_at=jax_at)

    def confirm(self, subject: Key) -> None:
        """Say that an assumption has been shown to be true. That may come before `assume` or after it."""
        self._covered.add(subject)

    def refute(self, subject: Key, detail: str) -> None:
        """Say that an assumption has been shown to be false, which is a fault."""
        self.report.findings.append(finding_on(subject, "fault", "form", detail))

    def require_a_step(self) -> None:
        """Say that some weight has to move, since all optimizers agree on a step of zero."""
        self.require(_WEIGHTS, _NOT_MOVED)

    def compare(self, key: Key, reference: Measured, port: Measured, subject: Key | None) -> Finding:
        """Judge one result. It counts towards `subject`, or towards nothing if that is None."""
        if reference.is_frozen and port.value.shape == reference.value.shape and not port.value.any():
            self.report.unchecked.append(f"{key.name}: {key.what}, since both sides have frozen the weight")
            return finding_on(key, "empty")
        finding = compare(key, reference, port, self.tolerance)
        self._add_notes(finding, reference, port)
        # An empty output may hide a fault that other inputs would show. An empty weight or gradient cannot.
        if subject is not None and (reference.value.size or key.kind is Kind.OUTPUT):
            self._count_towards(subject, finding, reference)
        return finding

    def _add_notes(self, finding: Finding, reference: Measured, port: Measured) -> None:
        if not port.is_traced:
            self.report.notes.append("the port cannot be traced, so it will not run under jax.jit")
        if self.tolerance is None:
            self.report.notes += notes_on(finding, reference, port)
        if note := note_on_products(reference, port):
            self.report.notes.append(note)

    def _count_towards(self, subject: Key, finding: Finding, reference: Measured) -> None:
        state = "is NaN or infinite" if reference.value.size else "is empty"
        self.require(subject, f"It {state} on both sides, so no fault could have shown in it. {_OTHERWISE}")
        compared = reference.value
        if reference.exact is not None and self.tolerance is None:
            compared = reference.exact
        if finding.status == "empty" or not _could_show_a_fault(compared):
            return
        self._covered.add(subject)
        if finding.kind is Kind.UPDATE and compared.any():
            self._covered.add(_WEIGHTS)

    def _uncovered(self) -> list[Key]:
        """They keep the order of the findings. Weights that never moved come after what may explain that."""
        positions: dict[str, int] = {}
        for position, finding in enumerate(self.report.findings):
            positions.setdefault(finding.name, position)
        uncovered = [subject for subject in self._required if subject not in self._covered]
        return sorted(uncovered, key=lambda subject: (subject == _WEIGHTS, positions.get(subject.name, -1)))

    def close(self) -> Report:
        """Return the report. Unless it has a fault, each subject that is not covered leaves it unresolved."""
        report = self.report
        if not report.failures:
            report.findings += [self._required[subject] for subject in self._uncovered()]
        report.notes = list(dict.fromkeys(report.notes))
        report.unchecked = list(dict.fromkeys(report.unchecked))
        return report
