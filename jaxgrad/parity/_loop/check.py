"""Checking the user's own JAX step against a torch loop that was watched."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgrad._bridge.mapping import Mapping
from jaxgrad._bridge.models import JaxModel, jax_model
from jaxgrad.parity._float64.inputs import moved
from jaxgrad.parity._float64.program import real_precision
from jaxgrad.parity._io.fields import Arrays, WatchedStep
from jaxgrad.parity._io.recording import PathLike, Recording, opened
from jaxgrad.parity._judge import rules
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.findings import as_consequence, with_hint
from jaxgrad.parity._judge.measured import Key
from jaxgrad.parity._judge.numbers import carried_over, epsilon, folded, is_float, wide
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._judge.tolerances import Measuring
from jaxgrad.parity._loop import causes
from jaxgrad.parity._loop.jax_side import Driver
from jaxgrad.parity._loop.run import Run
from jaxgrad.parity._model.pairing import Pairing, pairing_of
from jaxgrad.parity._model.settings import with_advice
from jaxgrad.parity._model.stored import pairing_from
from jaxgrad.parity._progress import progress

_SAMPLE = 1 << 15


class _View(NamedTuple):
    """A large tensor in little memory."""

    sample: np.ndarray
    sums: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> _View:
        return cls(wide(x.flat[:: (x.size // _SAMPLE) | 1]), wide(folded(np.asarray(x))).ravel())

    def minus(self, other: _View) -> _View:
        with np.errstate(invalid="ignore"):
            return _View(self.sample - other.sample, self.sums - other.sums)

    @property
    def spread(self) -> np.ndarray:
        return rules.spread(*self)


class _Result(NamedTuple):
    """One of the port's tensors after a step. A weight comes with its value `before` and its `state`."""

    key: Key
    after: np.ndarray
    before: np.ndarray | None = None
    state: Arrays | None = None

    def view(self) -> _View:
        after = _View.of(self.after)
        return after if self.before is None else after.minus(_View.of(self.before))


@dataclasses.dataclass
class _Pair:
    """One tensor in one step. `stored` is what gets rounded: the weight, if the tensor is its change."""

    theirs: _View
    ours: _View
    stored: _View
    dtype: np.dtype
    noise: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(3))
    inherited: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(3))

    def judged(self) -> rules.Judgement:
        gap = self.ours.minus(self.theirs).spread
        return rules.judge_watched(
            self.theirs.spread, gap, self.noise, self.inherited, self.stored.spread, self.dtype
        )


@dataclasses.dataclass
class _RunCheck:
    run: Run
    pairing: Pairing
    flax: JaxModel
    optimizer: Any
    train_step: Callable[..., Any]
    batches: dict[int, Any]
    """By the number of the step, for those that were not skipped."""

    def _drive(self, last: int, trial: int | None = None) -> Iterator[_Result]:
        """The port's results up to step `last`. In a trial the weights are moved in their last bits."""
        driver = Driver(self.pairing, self.flax, self.optimizer, self.train_step)
        for number in (number for number in self.batches if number <= last):
            step = self.run.steps[number - 1]
            weights = {link.name: step["before"][link.name] for link in self.pairing.links}
            for name in self.pairing.parameters if trial is not None else ():
                x = weights[name]
                share = Measuring.WEIGHT_JITTER * epsilon(step["autocast"] or x.dtype)
                weights[name] = moved(x, share, salt=trial or 0).astype(x.dtype)
            before, after = driver.step(weights, self.batches[number])
            state: dict[str, Arrays] = {}
            for key, tensors in sorted(driver.state().items()):
                for name, x in tensors.items():
                    if key in step["state"].get(name, ()) and x.shape == step["state"][name][key].shape:
                        state.setdefault(name, {})[key] = x
                        yield _Result(Key(name, key, number), x)
            for link in self.pairing.links:
                if is_float(weights[link.name]) and weights[link.name].size:
                    what = "update" if link.name in self.pairing.parameters else "statistic"
                    yield _Result(
                        Key(link.name, what, number),
                        link.read(after),
                        link.read(before),
                        state.get(link.name),
                    )

    def _pairs(self) -> dict[Key, _Pair]:
        links = {link.name: link for link in self.pairing.links}
        like = self.flax.values()
        pairs = {}
        summed = self.pairing.summed()

        def weight(step: WatchedStep, when: str, name: str) -> np.ndarray:
            weights: Any = step[when]  # type: ignore[literal-required]
            if name not in summed:
                return weights[name]
            return links[name].read(self.pairing.leaves({other: weights[other] for other in summed}, like))

        for ours in self._drive(len(self.run.steps)):
            key = ours.key
            step = self.run.steps[key.step - 1]  # type: ignore[operator]
            if ours.before is None:
                after = step["state"][key.name][key.what]
                stored = _View.of(after)
                pairs[key] = _Pair(stored, ours.view(), stored, after.dtype)
                continue
            after, before = (weight(step, when, key.name) for when in ("after", "before"))
            stored = _View.of(after)
            pair = pairs[key] = _Pair(stored.minus(_View.of(before)), ours.view(), stored, after.dtype)
            state = {what: x for what, x in (ours.state or {}).items() if x.shape == after.shape}
            if state and pair.judged().status == "fault":
                sources = ((step["state"][key.name][what], x) for what, x in state.items())
                with np.errstate(all="ignore"):
                    part = carried_over(after - before, ours.after - ours.before, *sources)
                pair.inherited = _View.of(part).spread
        return pairs

    def _only_rounding(self) -> set[str]:
        """The parameters whose gradient has cancelled in every step. What Adam makes of that is noise."""
        found = set(self.pairing.parameters)
        nonzero = set[str]()
        for step in (self.run.steps[number - 1] for number in self.batches):
            sizes = {
                name: float(np.abs(wide(folded(grad))).mean())
                for name, grad in step["grads"].items()
                if grad.size
            }
            nonzero |= {name for name, size in sizes.items() if size}
            top = max(sizes.values(), default=0)
            found &= {
                n for n, size in sizes.items() if rules.is_only_rounding(size, top, step["grads"][n].dtype)
            }
        return found & nonzero

    def _measure_noise(self, pairs: dict[Key, _Pair], show: Callable[[str], None]) -> None:
        """Only until it accounts for every difference. Several trials let a ReLU input near 0 flip."""
        for trial in range(Measuring.NOISE_TRIALS):
            faults = [key for key, pair in pairs.items() if pair.judged().status == "fault"]
            if not (faulty := [key.step or 0 for key in faults]):
                return
            if trial == 2:
                earliest = [key for key in faults if key.step == min(faulty)]
                causes = [self._cause(key, pairs[key], gradients_agree=False) for key in earliest]
                if sum(map(bool, causes)) >= max(
                    len(causes) / 4, 3
                ):  # No flip gives several tensors one factor.
                    return
            show(f"measuring the noise, trial {trial + 1}")
            # After two trials the first faulty step decides, since the later ones follow from it.
            for result in self._drive(
                max(faulty) if trial < 2 or trial == Measuring.NOISE_TRIALS - 1 else min(faulty), trial
            ):
                if pair := pairs.get(result.key):
                    noise = np.nan_to_num(result.view().minus(pair.ours).spread, posinf=0)
                    pair.noise = np.maximum(pair.noise, noise)

    def _cause(self, key: Key, pair: _Pair, gradients_agree: bool) -> str:
        gap = pair.ours.minus(pair.theirs)
        if key.what == "update":
            return causes.of_update(pair.theirs.sample, pair.stored.sample, gap.sample, gradients_agree)
        return causes.of_state(self.run.steps[(key.step or 0) - 1], key.name, key.what, gap.sums)

    def _finding(self, key: Key, pair: _Pair, findings: dict[Key, Finding]) -> Finding:
        found = pair.judged()
        step = self.run.steps[(key.step or 0) - 1]
        finding = Finding(
            key.name, key.what, found.status, float(found.error), float(found.allowed), key.step
        )
        if step["is_random"] and found.status != "ok":
            detail = (
                "The torch model drew random numbers, which JAX's are not. Watch a run with dropout "
                "turned off."
            )
            return dataclasses.replace(finding, status="noise", detail=detail)
        if found.status == "noise":
            return dataclasses.replace(
                finding, detail="Rounding could hide a fault of 1%. Watch a run in a wider dtype."
            )
        if key.what == "statistic":
            return with_advice(finding, self.pairing, key.name)
        if found.status == "fault":
            moments = (findings.get(key._replace(what=what)) for what in ("exp_avg", "momentum_buffer"))
            agree = any(moment and moment.status == "ok" for moment in moments)
            return with_hint(finding, self._cause(key, pair, agree))
        if key.what != "update":
            return finding
        is_stepped = np.any(step["grads"].get(key.name, 0)) and float(step["groups"][key.name]["lr"]) > 0
        moves = np.abs(pair.theirs.sample[pair.theirs.sample != 0])
        if is_stepped and rules.is_rounded_away(
            moves.max(initial=0) or pair.theirs.spread[2], pair.stored.spread[0], pair.dtype
        ):
            detail = (
                f"The step is lost in the rounding of {pair.dtype} weights. Watch a run with a higher "
                "rate or a wider dtype."
            )
            return dataclasses.replace(finding, status="noise", detail=detail)
        return finding

    def report(self, show: Callable[[str], None]) -> Report:
        report = Report(
            f"run in JAX against {self.run.source}, over {len(self.batches)} steps",
            unchecked=list(self.run.unchecked),
        )
        show("the steps")
        noisy = self._only_rounding()
        pairs = {key: pair for key, pair in self._pairs().items() if key.name not in noisy}
        if not all(self.run.steps[number - 1]["is_random"] for number in self.batches):
            self._measure_noise(pairs, show)
        findings: dict[Key, Finding] = {}
        for key, pair in pairs.items():
            findings[key] = self._finding(key, pair, findings)
        first = min(
            (f.step or 0 for f in findings.values() if f.status == "fault"), default=len(self.run.steps)
        )
        report.findings = [as_consequence(f) if (f.step or 0) > first else f for f in findings.values()]
        if noisy:
            report.unchecked.append(f"{', '.join(sorted(noisy))}, whose gradients are zero but for rounding")
        if any(any(step["state"].values()) for step in self.run.steps) and {k.what for k in pairs} <= {
            "update",
            "statistic",
        }:
            report.unchecked.append(
                "the optimizer's state, which cannot be read, so a factor on Adam's gradients would not show"
            )
        report.unchecked += [
            f"step {n}, which torch skipped"
            for n in range(1, len(self.run.steps) + 1)
            if n not in self.batches
        ]
        report.unchecked += [f"{name}, which the mapping ignores" for name in self.pairing.ignored]
        return report


def _batches(run: Run, batches: Iterable[Any] | None) -> dict[int, Any]:
    taken = [number for number, step in enumerate(run.steps, 1) if not step["skipped"]]
    if not taken:
        raise ValueError(
            "run has no steps: the loop inside `watch` has to call the model and then optimizer.step()"
        )
    if batches is None and not all(run.inputs):
        raise ValueError(
            "the loop did not call the watched model itself, so its inputs are unknown: pass batches="
        )
    given = [batch for _, batch in zip(run.steps, run.inputs if batches is None else batches, strict=False)]
    if len(given) < len(run.steps):
        raise ValueError(
            f"batches has {len(given)} entries, but the run has {len(run.steps)} steps, skipped ones included"
        )
    return {number: given[number - 1] for number in taken}


def check_run(
    run: Run | Recording | PathLike,
    mapping: Any,
    optimizer: Any,
    train_step: Callable[..., Any],
    batches: Iterable[Any] | None = None,
) -> Report:
    """Drive your own JAX step through the steps that `watch` saw, each from torch's weights, and compare.

    It compares the changes of the weights and of the statistics, and the optimizer's state if that is
    `jaxgrad.optim`'s or optax's Adam's. It names the first step and tensor that differ, and the likely cause.
    It works on copies of the model and the optimizer.

    Args:
        run: From `watch`, or the path of a saved one.
        mapping: From `port.match`. For a run that was saved with its mapping, the JAX model is enough.
        optimizer: Whatever `train_step` takes, in the state that torch's had when the watch began.
        train_step: `train_step(model, optimizer, batch)`, jitted or not. With NNX it works in place.
            Otherwise it returns `(model, optimizer)`, and may return more after those.
        batches: One for each watched step. The default is `run.inputs`.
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
    check = _RunCheck(watched, pairing, flax, optimizer, train_step, _batches(watched, batches))
    if missing := [link.name for link in pairing.links if link.name not in watched.steps[0]["before"]]:
        raise ValueError(f"the watched model has no {missing[0]}: watch the module that the mapping is of")
    pairing.check_fits(flax, watched.steps[0]["before"])
    with progress("check_run") as show, real_precision(flax.values()):
        return check.report(show)
