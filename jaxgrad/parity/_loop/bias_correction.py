"""The digits that Adam's bias correction loses in float32.

torch computes `1 - beta2**step` in Python, and optax in float32. In the first steps, nearly all of its digits
cancel, which leaves the update off by about 1e-5 of itself. Mostly the rounding of the weight is larger. But
not for a weight that starts at 0, such as a bias, and the port is no less right for that.
"""

import dataclasses

import numpy as np

from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._judge.elementwise import magnitudes
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import distance, epsilon


def without_its_rounding(update: Measured, step: WatchedStep, name: str) -> Measured:
    """Return the port's update, with an error from which that of a float32 correction has been taken off."""
    betas = step.groups.get(name, {}).get("betas", ())
    state = step.state.get(name, {})
    if len(betas) != 2 or not {"step", "exp_avg_sq"} <= state.keys() or update.exact is None:
        return update
    count = float(np.asarray(state["step"]))
    correction = 1 - float(betas[1]) ** count
    if correction <= 0:
        return update
    # Below 1, a rounding is at most a quarter of epsilon. The power has beta's `count` times, and two more.
    rounding = (count + 2) * epsilon("float32") / 4
    share = rounding / correction / 2  # The update has its square root.
    error = distance(update.value, update.exact) if update.error is None else update.error
    return dataclasses.replace(update, error=np.maximum(error - share * magnitudes(update.exact), 0))
