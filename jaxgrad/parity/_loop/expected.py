"""torch's side of a watched step, as the judge takes it."""

import collections
import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxgrad._bridge.disk import loaded
from jaxgrad._bridge.models import Values
from jaxgrad._bridge.pairing import Pairing
from jaxgrad.parity._io.fields import AVERAGE, SCALER, Arrays, WatchedStep
from jaxgrad.parity._judge.elementwise import magnitudes
from jaxgrad.parity._judge.measured import Key, Measured, Results, Scalars, as_update, with_scalars
from jaxgrad.parity._judge.numbers import folded, folded_change, is_float, largest, wide
from jaxgrad.parity._judge.rules import gradient_error
from jaxgrad.parity._judge.tolerances import AMPLIFIED
from jaxgrad.parity._loop.run import Cut


def exact_weights(run: Cut, number: int) -> Arrays:
    """Return the weights of the float64 run after step `number`, or else the real ones. 0 is the start."""
    if not number:
        return run.steps[0]["before"]
    step = run.steps[number - 1]
    if "twin" in step:
        return step["after"] | step["twin"]["after"]
    return step["after"]


def change_key(pairing: Pairing, name: str, number: int) -> Key:
    return Key(name, "update" if name in pairing.parameters else "statistic", number)


def result_of(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return what is compared of a weight or a buffer: its change, or a counter's value."""
    return folded_change(before, after) if is_float(after) else np.asarray(after)


def _gradient_errors(step: WatchedStep) -> dict[str, float]:
    sizes = {name: float(magnitudes(grad).mean()) for name, grad in step["grads"].items() if grad.size}
    top = max(sizes.values(), default=0)
    return {
        name: gradient_error(size, top, step["autocast"] or step["grads"][name].dtype)
        for name, size in sizes.items()
    }


@dataclasses.dataclass
class Expected:
    """`like` has the shapes of the JAX model's leaves."""

    run: Cut
    pairing: Pairing
    like: Values

    def _with_sums(self, tensors: Arrays) -> Arrays:
        if not self.pairing.summed() <= tensors.keys():
            return tensors
        return tensors | self.pairing.as_sums(tensors, self.like)

    def _changes(self, number: int) -> Iterator[tuple[Key, Measured]]:
        step = self.run.steps[number - 1]
        before = self._with_sums(step["before"])
        after = self._with_sums(step["after"])
        float64 = step.get("twin")
        if float64 is not None:
            exact_before = self._with_sums(exact_weights(self.run, number - 1))
            exact_after = self._with_sums(exact_weights(self.run, number))
        for link in self.pairing.links:
            name = link.name
            result = Measured(result_of(before[name], after[name]))
            if float64 is not None:
                exact = result_of(exact_before[name], exact_after[name])
                result = dataclasses.replace(
                    result, exact=exact, constant_error=loaded(float64["doubt"].get(name))
                )
            if is_float(after[name]):
                result = as_update(result, step["after"][name].dtype, largest(folded(after[name])))
            yield change_key(self.pairing, name, number), result

    def _states(self, number: int) -> Iterator[tuple[Key, Measured]]:
        step = self.run.steps[number - 1]
        for link in self.pairing.parameter_links():
            for key, value in step["state"].get(link.name, {}).items():
                dtype = value.dtype.name if is_float(value) else "float64"
                result = Measured(wide(folded(value)), dtype=dtype)
                if "twin" in step:
                    exact = wide(step["twin"]["state"][link.name][key])
                    result = dataclasses.replace(
                        result,
                        exact=exact,
                        constant_error=loaded(step["twin"]["state_doubt"][link.name][key]),
                    )
                yield Key(link.name, key, number), result

    def _passes(self, number: int) -> Iterator[tuple[Key, Measured]]:
        step = self.run.steps[number - 1]
        seen = {Key("loss", "value", number): loss for loss in step["losses"]}
        dtypes = {}
        for link in reversed(self.pairing.parameter_links()):
            if link.name in step["gradients"]:
                seen[Key(link.name, "gradient", number)] = step["gradients"][link.name]
                dtypes[link.name] = step["before"][link.name].dtype.name
        for key, (real, exact, error) in seen.items():
            if key.name == "loss":
                real, exact, error = (x if x is None else x.reshape(()) for x in (real, exact, error))  # type: ignore[assignment]
            yield key, Measured(real, exact, constant_error=error, dtype=dtypes.get(key.name))

    def results(self, number: int) -> Results:
        """Return them in the order in which a fault spreads: the state, the changes, and the average."""
        if "gradients" in self.run.steps[number - 1]:  # They say directly what the state would hint at.
            states = list(self._passes(number))
        else:
            states = sorted(self._states(number), key=lambda pair: pair[0].what)
        results = dict(sorted([*states, *self._changes(number)], key=lambda pair: pair[0].what == AVERAGE))
        # Whether a tensor has cancelled to nothing shows beside the largest of its kind.
        units: dict[str, float] = collections.defaultdict(float)
        for key, result in results.items():
            units[key.what] = max(
                units[key.what], largest(result.value if result.exact is None else result.exact)
            )
        units["update"] *= AMPLIFIED
        for key, result in results.items():
            results[key] = dataclasses.replace(
                result,
                unit=units[key.what] or result.unit,
                is_trained=key.what not in ("value", "gradient"),
                products=self.run.products,
            )
        if (scale := self.run.steps[number - 1].get("scale")) is not None:
            results[Key(SCALER, "scale", number)] = Measured(
                np.array(scale), np.array(scale), dtype="float32"
            )
        if isinstance(self.run.float64, str):
            return self._without_float64(self.run.steps[number - 1], results, self.run.float64)
        float64 = self.run.float64
        for key, result in results.items():
            results[key] = dataclasses.replace(
                result, fallback_reason=float64["rough"], coarsest=float64["coarsest"]
            )
        return with_scalars(
            results, Scalars(set(float64["kept"]), set(float64["rounded"])), float64["coarsest"]
        )

    def _without_float64(self, step: WatchedStep, results: Results, reason: str) -> Results:
        errors = _gradient_errors(step)
        for key, result in results.items():
            if is_float(result.value) and result.value.size:
                sizes = magnitudes(result.value)
                constant_error = np.asarray(errors.get(key.name, 0) * (sizes + sizes.mean()))
                coarsest = step["autocast"] or result.kept_in.name
                results[key] = dataclasses.replace(
                    result, constant_error=constant_error, fallback_reason=reason, coarsest=coarsest
                )
        return results
