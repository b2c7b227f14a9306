"""A Python function of the step that JAX cannot trace, in a form that works under `jit`.

Its values up to `total_steps` go into a table. A run that goes on for longer gets the later ones by a call
back into Python, so it is slower there but still right.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._checks import check_count, concrete


class Table:
    """`fn` for integer steps, which may be traced."""

    def __init__(self, fn: Callable[[int], float], total_steps: int) -> None:
        check_count("total_steps", total_steps)
        self._fn = fn
        self._total_steps = total_steps
        self._table = np.array([float(fn(step)) for step in range(total_steps + 1)])

    def __call__(self, steps: Array) -> Array:
        known = concrete(steps)
        if known is not None:
            return jnp.asarray(self._on_host(known))
        tabulated = jnp.asarray(self._table)[jnp.clip(steps, 0, self._total_steps)]
        is_later = steps > self._total_steps

        def ask_python() -> Array:
            return jnp.where(is_later, self._from_host(steps, tabulated.dtype), tabulated)

        return jax.lax.cond(is_later.any(), ask_python, lambda: tabulated)

    def _from_host(self, steps: Array, dtype: np.dtype) -> Array:
        # The values come back as bytes, since a callback cannot return float64 where that is only enabled
        # for a part of the program.
        def as_bytes(steps: Array) -> np.ndarray:
            return self._on_host(np.asarray(steps)).astype(dtype)[..., None].view(np.uint8)

        result = jax.ShapeDtypeStruct((*steps.shape, dtype.itemsize), np.uint8)
        received = jax.pure_callback(as_bytes, result, steps.astype(np.int32), vmap_method="expand_dims")
        return jax.lax.bitcast_convert_type(received, dtype)

    def _on_host(self, steps: np.ndarray) -> np.ndarray:
        return np.array([self._at(int(step)) for step in steps.flat]).reshape(steps.shape)

    def _at(self, step: int) -> float:
        if step <= self._total_steps:
            return self._table[max(step, 0)]  # `optax.join_schedules` asks for steps before the first.
        try:
            value = float(self._fn(step))
        except Exception as error:
            raise self._no_rate_at(step) from error
        if not math.isfinite(value):
            raise self._no_rate_at(step)
        return value

    def _no_rate_at(self, step: int) -> ValueError:
        return ValueError(
            f"The run has reached step {step}, which is past total_steps={self._total_steps}, and the "
            "schedule has no learning rate there. Stop the run earlier, or let another schedule take over "
            "with schedules.sequential_lr."
        )
