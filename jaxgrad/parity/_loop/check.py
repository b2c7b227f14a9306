"""Checking the user's own JAX step against a torch loop that was watched."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxgrad._bridge.devices import mesh_of
from jaxgrad._bridge.mapping import Mapping
from jaxgrad._bridge.models import jax_model
from jaxgrad.parity._cause import explain
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._float64.program import real_precision
from jaxgrad.parity._io.fields import AVERAGE, SCALER, WatchedStep
from jaxgrad.parity._io.recording import PathLike, Recording, opened
from jaxgrad.parity._judge.display import listed
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.findings import as_consequence, compared_arrays, with_hint
from jaxgrad.parity._judge.measured import Key, Measured, Results
from jaxgrad.parity._judge.numbers import is_float
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._judge.rules import hidden_share
from jaxgrad.parity._judge.tolerances import RESOLUTION
from jaxgrad.parity._loop import causes
from jaxgrad.parity._loop.expected import Expected
from jaxgrad.parity._loop.jax_side import Port, TraceOfPort
from jaxgrad.parity._loop.lines import with_line
from jaxgrad.parity._loop.optimizer_state import has_average, overflow_flags
from jaxgrad.parity._loop.run import Run
from jaxgrad.parity._memory import Sizes
from jaxgrad.parity._model.pairing import Pairing, pairing_of
from jaxgrad.parity._model.settings import with_advice
from jaxgrad.parity._model.stored import pairing_from
from jaxgrad.parity._pipeline import Ledger, running
from jaxgrad.parity._process import exclusive


@dataclasses.dataclass
class _RunReport:
    """Collects the findings, step by step."""

    run: Run
    pairing: Pairing
    ledger: Ledger
    unread: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """For each key of torch's state, the parameters for which the port's could not be read."""
    hidden: float = 0.0
    """The largest fault that a step without twins could hide, as a share of that step."""

    @property
    def report(self) -> Report:
        return self.ledger.report

    def _with_cause(
        self,
        key: Key,
        findings: dict[Key, Finding],
        theirs: Results,
        ours: Results,
        trace: TraceOfPort | None,
    ) -> Finding:
        """With `trace`, it gets its line too."""
        finding = findings[key]
        if finding.what == "statistic":
            return with_advice(finding, self.pairing, finding.name)
        if finding.status != "fault" or finding.question not in ("formula", "value"):
            return finding
        if key.what == AVERAGE or key.name == SCALER:  # No line of the model computes these.
            return finding
        step = self.run.steps[(key.step or 0) - 1]
        expected, actual = compared_arrays(finding.question, theirs[key], ours[key])
        factor = causes.gradient_factor(step, key.name, key.what, expected, actual - expected)
        if factor is not None and key.what != "update":
            finding = with_hint(finding, f"The gradients are torch's times {factor:.5g}.")
        moments = [findings.get(key._replace(what=moment)) for moment in causes.FIRST_MOMENTS]
        gradients_agree = any(moment and moment.status == "ok" for moment in moments)
        if trace is not None and not gradients_agree and key.step in self.run.traces:
            try:
                their_trace = Trace.from_stored(self.run.traces[key.step])
                finding = with_line(finding, their_trace, *trace(their_trace), factor) or finding
            except Exception as error:  # The verdict stands without it.
                finding = explain.unknown(finding, error)
        if finding.jax_at or finding.torch_at:
            return finding
        if key.what != "update":
            return finding if factor is None else with_hint(finding, causes.of_gradients(step, factor))
        rate = ours.get(key._replace(what="lr"))
        return with_hint(
            finding,
            causes.of_update(
                step, key.name, expected, actual - expected, None if rate is None else float(rate.value)
            ),
        )

    def _with_resolution(
        self, step: WatchedStep, finding: Finding, theirs: Measured, ours: Measured
    ) -> Finding:
        """Without twins, two steps also agree if both are lost in the rounding of their weights."""
        is_moved = (
            np.any(step["grads"].get(finding.name, 0))
            and float(step["groups"][finding.name].get("lr") or 0) > 0
        )
        if not is_moved or self.ledger.tolerance is not None:
            return finding
        share = hidden_share(theirs, ours)
        if share <= RESOLUTION:
            self.hidden = max(self.hidden, share)
            return finding
        detail = (
            f"There is no float64 to compare, since {theirs.fallback_reason or ours.fallback_reason}. "
            f"Rounding could hide a fault of {min(share, 1):.0%} of this step."
        )
        return dataclasses.replace(finding, status="noise", detail=detail)

    def add_step(self, number: int, theirs: Results, ours: Results, trace: TraceOfPort) -> None:
        step = self.run.steps[number - 1]
        findings: dict[Key, Finding] = {}
        for key, reference in theirs.items():
            if key not in ours:
                self.unread.setdefault(key.what, []).append(key.name)
                continue
            # A skipped step shows nothing of the formulas, and a state matters only through its updates.
            is_evidence = not step["skipped"] and key.what in ("update", "statistic")
            subject = key._replace(step=None) if is_evidence else None
            finding = self.ledger.compare(key, reference, ours[key], subject)
            if step["is_random"] and finding.status in ("fault", "noise"):
                detail = (
                    "The torch model drew random numbers, which JAX's are not. Watch a run with dropout "
                    "turned off."
                )
                finding = dataclasses.replace(finding, status="noise", detail=detail)
            elif finding.what == "update" and finding.question == "value" and finding.status != "fault":
                finding = self._with_resolution(step, finding, reference, ours[key])
            findings[key] = finding
        # After a step that is wrong, or that drew other numbers, the optimizers' states no longer agree.
        if any(finding.status == "fault" for finding in self.report.findings) or (
            any(earlier["is_random"] for earlier in self.run.steps[: number - 1]) and self.report.unresolved
        ):
            self.report.findings += map(as_consequence, findings.values())
        else:
            first = next((key for key, finding in findings.items() if finding.status == "fault"), None)
            for key in findings:
                self.report.findings.append(
                    self._with_cause(key, findings, theirs, ours, trace if key == first else None)
                )

    def _require_all_optimizers(self, unstepped: list[str]) -> None:
        self.ledger.require_a_step()
        if all(step["skipped"] for step in self.run.steps):
            return
        for name in unstepped:
            self.ledger.require(
                Key(name, "its steps"),
                "It has not stepped in any watched step. Watch more steps, or leave it out.",
            )
        if names := self.run.given["unwatched"]:
            self.ledger.require(
                Key(f"torch's optimizer of {listed(names)}", "its steps"),
                "It first steps after the watched steps. Watch more steps, or end the block before then.",
            )

    def finished(self, has_average: bool, unstepped: list[str]) -> Report:
        report = self.report
        self._require_all_optimizers(unstepped)
        if self.hidden:
            report.notes.append(
                f"without float64, a fault of {self.hidden:.2%} of a step could hide where the steps agree"
            )
        for key, names in self.unread.items():
            if key != "step":  # Other optimizers keep one count for all, which the steps themselves show.
                report.unchecked.append(
                    f"the optimizer's state {key} of {listed(names)}, which cannot be read in JAX"
                )
        if self.unread.keys() & causes.FIRST_MOMENTS:
            report.unchecked.append(
                "a factor on the gradients, if the optimizer's step hides it as Adam's does"
            )
        if has_average and not any(finding.what == AVERAGE for finding in report.findings):
            report.unchecked.append("the average of the weights in the JAX optimizer's state")
        for number, step in enumerate(self.run.steps, 1):
            if step["skipped"] and not any(finding.step == number for finding in report.findings):
                report.unchecked.append(f"step {number}, which torch skipped")
        report.unchecked += [f"{name}, which the mapping ignores" for name in self.pairing.ignored]
        if unmapped := self._unmapped_changes():
            report.unchecked.append(
                f"{listed(unmapped)}, which the loop changes and the mapping does not pair"
            )
        return self.ledger.close()

    def _unmapped_changes(self) -> list[str]:
        known = {name for link in self.pairing.links for name in link.names} | set(self.pairing.ignored)
        first = self.run.steps[0]["before"]
        last = self.run.steps[-1]["after"]
        others = [name for name in first if name not in known and is_float(first[name])]
        return [name for name in others if not np.array_equal(first[name], last.get(name, ()))]


def _batches(run: Run, batches: Iterable[Any] | None, with_skipped: bool) -> dict[int, Any]:
    taken = [number for number, step in enumerate(run.steps, 1) if with_skipped or not step["skipped"]]
    if not run.steps:
        raise ValueError(
            "run has no steps: the loop inside `watch` has to call the model and then optimizer.step()"
        )
    if batches is None:
        if not all(run.inputs):
            raise ValueError(
                "the loop did not call the watched model itself, so its inputs are unknown: pass batches="
            )
        batches = run.inputs
    given = list(itertools.islice(batches, len(run.steps)))
    if len(given) < len(run.steps):
        raise ValueError(
            f"batches has {len(given)} entries, but the run has {len(run.steps)} steps, skipped ones included"
        )
    return {number: given[number - 1] for number in taken}


@exclusive
def check_run(
    run: Run | Recording | PathLike,
    mapping: Any,
    optimizer: Any,
    train_step: Callable[..., Any],
    batches: Iterable[Any] | None = None,
    *,
    tolerance: float | None = None,
) -> Report:
    """Drive your own JAX step through the steps that `watch` saw, each from torch's weights, and compare.

    It compares the changes of the weights and of the buffers, and the optimizer's state if that is
    `jaxgrad.optim`'s or optax's Adam's. It asks of each whether the formula is the same in float64, and
    whether the port is as precise. It names the first step and tensor that differ. If the gradients do, it
    names the line on each side too. It works on copies of the model and the optimizer.

    Args:
        run: From `watch`, or the path of a saved one.
        mapping: From `port.match`. For a run that was saved with its mapping, the JAX model is enough.
        optimizer: Whatever `train_step` takes, in the state that torch's had when the watch began. It may be
            several optimizers, as in a tuple.
        train_step: `train_step(model, optimizer, batch)`, jitted or not. With NNX it works in place.
            Otherwise it returns `(model, optimizer)`, and may return more after those.
        batches: One for each watched step. The default is `run.inputs`.
        tolerance: Replaces the judge's rule with one bound, relative to each tensor's largest element.
    """
    recording = opened(run)
    if recording.kind != "run":
        raise TypeError(f"run must come from parity.watch, but it is the recording of a {recording.kind}")
    watched = Run(**vars(recording))
    if isinstance(mapping, Mapping):
        pairing = pairing_of(mapping)
        flax = mapping.flax
    elif watched.given["pairing"] is None:
        raise TypeError(
            "mapping must come from port.match, unless the run was saved with run.save(path, mapping)"
        )
    else:
        pairing = pairing_from(watched.given["pairing"])
        flax = jax_model(mapping)
    by_step = _batches(watched, batches, with_skipped=bool(overflow_flags(optimizer)))
    if missing := [link.name for link in pairing.links if link.name not in watched.steps[0]["before"]]:
        raise ValueError(f"the watched model has no {missing[0]}: watch the module that the mapping is of")
    pairing.check_fits(flax, watched.steps[0]["before"])
    title = f"run in JAX against {watched.source}, over {len(by_step)} steps"
    found = _RunReport(watched, pairing, Ledger(title, tolerance))
    found.report.unchecked += watched.unchecked
    sizes = Sizes.of(flax.values().values())
    trained = Sizes.of(watched.steps[0]["grads"].values())
    # The real step has its results beside its arguments. The twin has a few of the largest tensor at once.
    memory = max(
        sizes.total + 7 * trained.total, sizes.working_room + 4 * sizes.largest + 8 * trained.largest
    )
    with (
        running("check_run", memory, disk=2 * sizes.total + 20 * trained.total) as show,
        real_precision(flax.values()),
        mesh_of(list(flax.values().values())),
    ):
        port = Port(watched, pairing, flax, optimizer, train_step, by_step)
        for step in port.measure(Expected(watched, pairing, flax.values()).results, show):
            found.add_step(*step)
    return found.finished(has_average(optimizer), port.unstepped)
