"""The step that an optimizer would take, not taken."""

from __future__ import annotations

from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from jaxgrad import optim
from jaxgrad._checks import check_transformation


def lookahead(tx: optax.GradientTransformation, detach: bool = True) -> optax.GradientTransformationExtraArgs:
    """Wrap `tx` so that `update` returns the next update and the state unchanged.

    This has nothing to do with `optax.lookahead`, which is an optimizer with slow and fast weights.

    Args:
        tx: Any optax transformation. The result takes the same state and the same extra arguments.
        detach: Treat the update as a constant. Otherwise it is differentiable in the gradients, parameters,
            state and hyperparameters; for `jaxgrad.optim`, with finite derivatives at zero gradients.

    Returns:
        A transformation with the `init` of `tx`. Its `update` returns `(change, state)`: the change is what
            `tx` would add to the parameters, and the state is the very object that was passed.

    Raises:
        TypeError: If `tx` is no optax transformation.

    Examples:
        >>> tx, p = optim.adam(0.1), jnp.ones(())
        >>> delta, state = jaxgrad.lookahead(tx).update(2 * p, tx.init(p), p)
        >>> round(float(delta), 4), int(state.count)
        (-0.1, 0)
    """
    check_transformation("tx", tx)
    inner = tx if isinstance(tx, optax.MultiSteps) else optax.with_extra_args_support(tx)

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        delta, _ = inner.update(updates, state, params, **extra)
        return jax.lax.stop_gradient(delta) if detach else delta, state

    return optax.GradientTransformationExtraArgs(tx.init, update)


def calc_delta_theta(
    tx: optax.GradientTransformation,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params | None,
    use_sgd_change: bool = False,
    lr: ArrayLike | None = None,
    detach_dt: bool = True,
    **extra: Any,
) -> optax.Updates:
    """The change that `tx` would make to `params` next, under hypnettorch's name for it.

    With `use_sgd_change` it is `-lr * grads` instead, whatever `tx` is. `detach_dt` is `lookahead`'s
    `detach`, and `extra` goes to `update`.

    Args:
        tx: Any optax transformation.
        grads: The gradients that the step would get.
        state: The transformation's state. It is not changed.
        params: The parameters.
        use_sgd_change: Return `-lr` times the gradients, whatever the optimizer is.
        lr: The rate for `use_sgd_change`.
        detach_dt: Make the result a constant. If False, it is differentiable.
        **extra: Further keywords for `update`, such as `active=`.

    Returns:
        A pytree like `grads`, with what would be added to each parameter. It has no gradient unless
            `detach_dt` is False.

    Raises:
        ValueError: If `use_sgd_change` is set without `lr`.

    Examples:
        >>> tx, p = optim.adamw(0.1, weight_decay=0.1), jnp.ones(())
        >>> round(float(jaxgrad.calc_delta_theta(tx, 0.5 * p, tx.init(p), p)), 4)
        -0.11
    """
    if use_sgd_change:
        if lr is None:
            raise ValueError("use_sgd_change=True needs lr")
        tx = optim.sgd(lr)
        state = tx.init(grads if params is None else params)
    return lookahead(tx, detach_dt).update(grads, state, params, **extra)[0]
