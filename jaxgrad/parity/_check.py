"""Checks of functions and optimizers: a recording of the torch side, replayed in JAX."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax

from jaxgrad.parity._function import record, replay_function
from jaxgrad.parity._optimizer import record_optimizer, replay_optimizer
from jaxgrad.parity._recording import PathLike, Recording, compare_entries, jax_side, opened
from jaxgrad.parity._report import Report


def replay(
    recording: Recording | PathLike,
    subject: Any,
    *,
    tolerance: float | None = None,
    save: PathLike | None = None,
) -> Report:
    """Run a JAX function or an optax transformation on a recording's inputs, and compare. It needs no torch.

    Args:
        recording: From `record` or `record_optimizer`, or the path of a saved one.
        subject: The JAX function, or the transformation.
        tolerance: Replaces the measured tolerances, relative to each tensor's largest element.
        save: A path for the JAX side's own recording, which `diff` can compare with any other.
    """
    reference = opened(recording)
    run = replay_function if reference.kind == "function" else replay_optimizer
    ours, unchecked = jax_side(reference, run(reference, subject)), []
    if save is not None:
        ours.save(save)
    if (
        reference.kind == "function"
        and reference.given["order"]
        and not any("grad" in e.what for e in ours.entries)
    ):
        values = [entry for entry in reference.entries if entry.what.startswith("value")]
        reason = (
            "the outputs differ in form"
            if len(values) < len(reference.entries)
            else "no float output has a float array as input"
        )
        reference, unchecked = dataclasses.replace(reference, entries=values), [f"gradients, since {reason}"]
    return dataclasses.replace(compare_entries(reference, ours, tolerance), unchecked=unchecked)


def check(
    torch_fn: Callable[..., Any],
    jax_fn: Callable[..., Any],
    *inputs: Any,
    order: int = 1,
    probes: bool = False,
    tolerance: float | None = None,
    seed: int = 0,
) -> Report:
    """Compare two functions in structure, shapes, dtypes, values and derivatives.

    Args:
        torch_fn: The reference.
        jax_fn: The port.
        *inputs: NumPy arrays or pytrees of them. Integer arrays and Python values get no gradient.
        order: 0 for values only, 1 for gradients under a random cotangent and its negative, 2 for second
            derivatives too.
        probes: Also try inputs of the same shapes that are made of 0, ±1, other usual kinks, and ties.
        tolerance: The allowed error, relative to each tensor's largest element. By default it follows from
            the rounding noise that is measured in `torch_fn`.
        seed: For the cotangents.

    Examples:
        >>> x = np.linspace(-2, 2, 8, dtype=np.float32)
        >>> parity.check(torch.abs, jnp.abs, x).ok
        True
        >>> parity.check(torch.abs, jnp.abs, x, probes=True).failures[0].label
        'grad(inputs[0]): gradient at kinks, probe 1'
    """
    return replay(
        record(torch_fn, *inputs, order=order, probes=probes, seed=seed), jax_fn, tolerance=tolerance
    )


def check_optimizer(
    make_optimizer: Callable[[list[Any]], Any],
    tx: optax.GradientTransformation,
    *,
    tolerance: float | None = None,
    **options: Any,
) -> Report:
    """Feed both optimizers the same gradients, and compare every parameter's change at every step.

    `make_optimizer` turns a list of parameters into a torch optimizer, or `(optimizer, scheduler)`.
    `options` are those of `record_optimizer`.

    Examples:
        >>> parity.check_optimizer(torch.optim.RMSprop, optim.rmsprop()).ok
        True
        >>> parity.check_optimizer(torch.optim.RMSprop, optax.rmsprop(1e-2)).failures[0].label
        'step 1, weight: update'
    """
    return replay(record_optimizer(make_optimizer, **options), tx, tolerance=tolerance)
