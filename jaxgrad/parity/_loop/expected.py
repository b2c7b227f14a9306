"""torch's side of a watched step, as the judge takes it."""

import collections
import dataclasses

import numpy as np

from jaxgrad._bridge.disk import loaded
from jaxgrad._bridge.links import Link
from jaxgrad._bridge.models import Values
from jaxgrad._bridge.pairing import Pairing
from jaxgrad.parity._io.fields import AVERAGE, Arrays, NoFloat64, WatchedLoop, WatchedStep
from jaxgrad.parity._judge.elementwise import magnitudes
from jaxgrad.parity._judge.keys import Key, Kind, loss_key, loss_scale_key, state_key, step_key
from jaxgrad.parity._judge.measured import Measured, Results, Scalars, as_update, with_scalars
from jaxgrad.parity._judge.numbers import folded, folded_change, is_float, largest, wide
from jaxgrad.parity._judge.rules import gradient_error
from jaxgrad.parity._judge.tolerances import AMPLIFIED
from jaxgrad.parity._loop.run import TorchStep


def change_key(pairing: Pairing, name: str, step: int) -> Key:
    return step_key(Kind.UPDATE if name in pairing.parameters else Kind.STATISTIC, name, step)


def result_of(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return what is compared of a weight or a buffer: its change, or a counter's value."""
    return folded_change(before, after) if is_float(after) else np.asarray(after)


def _gradient_errors(step: WatchedStep) -> dict[str, float]:
    sizes = {name: float(magnitudes(grad).mean()) for name, grad in step.grads.items() if grad.size}
    top = max(sizes.values(), default=0)
    errors = {}
    for name, size in sizes.items():
        errors[name] = gradient_error(size, top, step.autocast or step.grads[name].dtype)
    return errors


def _with_units(results: Results) -> Results:
    """Whether a tensor has cancelled to nothing shows beside the largest of its kind."""
    units: dict[tuple[Kind, str], float] = collections.defaultdict(float)
    for key, result in results.items():
        size = largest(result.value if result.exact is None else result.exact)
        if key.kind is Kind.UPDATE:
            size *= AMPLIFIED
        units[key.kind, key.slot] = max(units[key.kind, key.slot], size)
    return {
        key: dataclasses.replace(result, unit=units[key.kind, key.slot] or result.unit)
        for key, result in results.items()
    }


def _without_float64(step: WatchedStep, results: Results, reason: str) -> Results:
    """In place of measured noise, each result gets the share of its gradient that may be rounding."""
    errors = _gradient_errors(step)
    for key, result in results.items():
        if is_float(result.value) and result.value.size:
            sizes = magnitudes(result.value)
            constant_error = np.asarray(errors.get(key.name, 0) * (sizes + sizes.mean()))
            coarsest = step.autocast or result.kept_in.name
            results[key] = dataclasses.replace(
                result, constant_error=constant_error, fallback_reason=reason, coarsest=coarsest
            )
    return results


@dataclasses.dataclass(frozen=True)
class Expected:
    """`like` has the shapes of the JAX model's leaves."""

    loop: WatchedLoop
    pairing: Pairing
    like: Values

    def _with_sums(self, tensors: Arrays) -> Arrays:
        if not self.pairing.summed() <= tensors.keys():
            return tensors
        return tensors | self.pairing.as_sums(tensors, self.like)

    def _changes(self, step: TorchStep) -> Results:
        watched = step.whole
        before = self._with_sums(watched.before)
        after = self._with_sums(watched.after)
        if watched.float64 is not None:
            exact_before = self._with_sums(step.exact_before)
            exact_after = self._with_sums(watched.exact_after)
        results = {}
        for link in self.pairing.links:
            name = link.name
            result = Measured(result_of(before[name], after[name]))
            if watched.float64 is not None:
                exact = result_of(exact_before[name], exact_after[name])
                error = loaded(watched.float64.after_error.get(name))
                result = dataclasses.replace(result, exact=exact, constant_error=error)
            if is_float(after[name]):
                result = as_update(result, watched.after[name].dtype, largest(folded(after[name])))
            results[change_key(self.pairing, name, step.number)] = result
        return results

    def _states(self, step: TorchStep, links: list[Link]) -> Results:
        """Return the optimizers' state, slot by slot, and the averages."""
        watched = step.whole
        results = {}
        for link in links:
            for slot, value in watched.state.get(link.name, {}).items():
                dtype = value.dtype.name if is_float(value) else "float64"
                result = Measured(wide(folded(value)), dtype=dtype)
                if watched.float64 is not None:
                    exact = wide(watched.float64.state[link.name][slot])
                    error = loaded(watched.float64.state_error[link.name][slot])
                    result = dataclasses.replace(result, exact=exact, constant_error=error)
                if slot == AVERAGE:
                    results[step_key(Kind.AVERAGE, link.name, step.number)] = result
                else:
                    results[state_key(link.name, slot, step.number)] = result
        return dict(sorted(results.items(), key=lambda item: item[0].slot))

    def _witness(self, step: TorchStep) -> list[Link]:
        """Return the link of the parameter with the largest elements in its gradient, if any has one."""
        watched = step.whole
        links = [link for link in self.pairing.parameter_links() if watched.norms.get(link.name, 0) > 0]
        links.sort(key=lambda link: watched.norms[link.name] ** 2 / watched.before[link.name].size)
        return links[-1:]

    def _loss_and_gradients(self, step: TorchStep) -> Results:
        watched = step.whole
        assert watched.gradients is not None
        results = {}
        if watched.losses:
            real, exact, error = watched.losses[-1]
            loss = Measured(real, exact, constant_error=error)
            results[loss_key(step.number)] = loss.map(lambda x: x.reshape(()))
        for link in reversed(self.pairing.parameter_links()):
            if link.name in watched.gradients:
                real, exact, error = watched.gradients[link.name]
                dtype = watched.before[link.name].dtype.name
                key = step_key(Kind.GRADIENT, link.name, step.number)
                results[key] = Measured(real, exact, constant_error=error, dtype=dtype)
        return results

    def results(self, step: TorchStep) -> Results:
        """Return them in the order in which a fault spreads: the state, the changes, and the average."""
        has_gradients = step.whole.gradients is not None  # They say directly what the state would hint at.
        results = (
            self._loss_and_gradients(step)
            if has_gradients
            else self._states(step, self.pairing.parameter_links())
        )
        results |= self._changes(step)
        if has_gradients:  # But an optax chain may still scale them, which any one parameter's state shows.
            results |= self._states(step, self._witness(step))
        results = dict(sorted(results.items(), key=lambda item: item[0].kind is Kind.AVERAGE))
        for key, result in _with_units(results).items():
            is_trained = key.kind not in (Kind.LOSS, Kind.GRADIENT)
            results[key] = dataclasses.replace(result, is_trained=is_trained, products=self.loop.products)
        if (scale := step.whole.loss_scale) is not None:
            results[loss_scale_key(step.number)] = Measured(np.array(scale), np.array(scale), dtype="float32")

        facts = self.loop.float64
        if isinstance(facts, NoFloat64):
            return _without_float64(step.whole, results, facts.reason)
        for key, result in results.items():
            results[key] = dataclasses.replace(
                result, fallback_reason=facts.fallback_reason, coarsest=facts.coarsest
            )
        return with_scalars(results, Scalars(set(facts.kept), set(facts.rounded)), facts.coarsest)
