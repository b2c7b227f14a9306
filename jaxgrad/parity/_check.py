"""Checks of functions and optimizers: record the torch side, replay the port, and judge."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxgrad._bridge.tensors import require
from jaxgrad._checks import check_choice, check_count, check_transformation
from jaxgrad.parity._findings import checked_tolerance
from jaxgrad.parity._function_jax import replay_function
from jaxgrad.parity._measured import Key, Measured
from jaxgrad.parity._model import replay_model
from jaxgrad.parity._numbers import is_float
from jaxgrad.parity._optimizer_jax import replay_optimizer, takes
from jaxgrad.parity._progress import progress
from jaxgrad.parity._recording import PathLike, Recording, opened
from jaxgrad.parity._report import Report
from jaxgrad.parity._trees import PyTree, as_numpy
from jaxgrad.parity._verdict import report_on

if TYPE_CHECKING:
    import torch

Arrays = Mapping[str, Any]


def record(
    torch_fn: Callable[..., PyTree],
    *inputs: PyTree,
    order: int = 1,
    probes: bool = False,
    seed: int = 0,
    cotangents: PyTree | None = None,
    device: torch.device | str | None = None,
) -> Recording:
    """Run the torch side of `check`, which describes the arguments, for `replay` to compare with later."""
    require()
    from jaxgrad.parity._function_torch import on_device, record_function

    check_choice("order", order, (0, 1, 2))
    if not callable(torch_fn):
        raise TypeError(f"torch_fn must be a function, got {type(torch_fn).__name__}")
    if cotangents is not None and not order:
        raise ValueError("cotangents are for gradients, so order must be 1 or 2")
    return record_function(
        on_device(torch_fn, inputs, device), as_numpy(inputs), order, probes, seed, cotangents
    )


def record_optimizer(
    make_optimizer: Callable[[list[Any]], Any],
    *,
    params: Arrays | None = None,
    grads: Sequence[Arrays] | None = None,
    steps: int | None = None,
    missing: bool = False,
    before_step: Callable[[list[Any]], object] | None = None,
    seed: int = 0,
    dtype: DTypeLike = "float64",
    like: optax.GradientTransformation | None = None,
    device: torch.device | str = "cpu",
) -> Recording:
    """Run the torch side of `check_optimizer`, for `replay` to compare with later.

    Args:
        make_optimizer: From a list of parameters to an optimizer, or to `(optimizer, scheduler)`.
        params: Arrays by name. The default is seven small ones of 0 to 4 dimensions, or only the three
            matrices among them for an optimizer that does not take the rest.
        grads: For each step, torch's gradients by name, None for a missing one. The default is random.
        steps: The number of random steps. The default is 30, or 5 past the scheduler's milestones up to step
            300. The report says how far a schedule was followed.
        missing: Leave out every third random gradient of one parameter: `"rare"`, or the last of `params`.
            JAX gets zeros and `active=`.
        before_step: Called with the parameters before each torch step, for clipping.
        seed: For the random numbers.
        dtype: Of the default parameters.
        like: The transformation that will be replayed, if it may have labels for the three matrices only.
        device: Of torch's parameters.
    """
    require()
    from jaxgrad.parity._optimizer_torch import record_steps

    if not callable(make_optimizer):
        raise TypeError(
            f"make_optimizer must be a function of the parameters, got {type(make_optimizer).__name__}"
        )
    if steps is not None:
        check_count("steps", steps)
    if params is not None and (
        not isinstance(params, Mapping)
        or not params
        or not all(is_float(as_numpy(p)) for p in params.values())
    ):
        raise TypeError("params must be a dict of float arrays")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float dtype, got {dtype!r}")
    options = (params, grads, steps, missing, before_step, seed, jnp.dtype(dtype), device)
    return record_steps(make_optimizer, *options, lambda defaults: like is None or takes(like, defaults))


def replay(
    recording: Recording | PathLike,
    subject: Any,
    *,
    tolerance: float | None = None,
    save: PathLike | None = None,
    flax_fn: Callable[..., Any] | None = None,
) -> Report:
    """Run a JAX function, transformation or model on a recording's inputs, and compare. It needs no torch.

    Args:
        recording: From `record`, `record_optimizer` or `record_model`, or the path of a saved one.
        subject: The JAX function, the optax transformation, or the model. A model runs on the recorded
            weights.
        tolerance: Replaces the judge's rule with one bound, relative to each tensor's largest element.
        save: A path for the JAX side's own recording, which `diff` can compare with any other.
        flax_fn: For a model, as in `check_model`.
    """
    checked_tolerance(tolerance)
    reference, source = opened(recording), f"jax {jax.__version__}"
    if reference.kind == "run":
        raise TypeError("this recording is of a watched run: give it to parity.check_run")
    if reference.kind == "model":
        return replay_model(reference, subject, flax_fn, tolerance, save)
    real_only = save is None and (tolerance is not None or reference.evidence is None)
    results: Iterable[tuple[Key, Measured]]
    if reference.kind == "function":
        results = replay_function(reference, subject, real_only)
    else:
        results = replay_optimizer(reference, subject, real_only).items()
    if save is not None:
        found = dict(results)
        in_order = {key: found[key] for key in reference.results() if key in found} | found
        Recording.of(reference.kind, source, reference.given, in_order, reference.unchecked).save(save)
        results = found.items()
    return report_on(reference, source, results, tolerance)


def check(
    torch_fn: Callable[..., PyTree],
    jax_fn: Callable[..., PyTree],
    *inputs: PyTree,
    order: int = 1,
    probes: bool = False,
    tolerance: float | None = None,
    seed: int = 0,
    cotangents: PyTree | None = None,
    device: torch.device | str | None = None,
) -> Report:
    """Compare two functions in structure, shapes, dtypes, values and derivatives.

    Args:
        torch_fn: The reference.
        jax_fn: The port.
        *inputs: NumPy arrays or pytrees of them. Integer arrays and Python values get no gradient.
        order: 0 for values only, 1 for gradients, 2 for second derivatives too.
        probes: Also try the inputs much smaller and much larger, and inputs of the same shapes that are made
            of 0, ±1, other usual kinks, and ties.
        tolerance: Replaces the judge's rule with one bound on the results in their real dtype, relative to
            each tensor's largest element.
        seed: For the cotangents.
        cotangents: A nest like the float outputs, in torch's convention. The default is random ones of both
            signs and three magnitudes.
        device: Where `torch_fn` gets its inputs. The default is the device of an input that is a tensor, or
            else that of `torch_fn`'s weights if it is a module, or else the CPU.

    Examples:
        >>> x = np.linspace(-2, 2, 8, dtype=np.float32)
        >>> parity.check(torch.abs, jnp.abs, x).verdict
        'pass'
        >>> parity.check(torch.abs, jnp.abs, x, probes=True).failures[0].label
        'grad(inputs[0]): gradient at kinks, probe 1'
    """
    checked_tolerance(tolerance)
    with progress("check") as show:
        show("torch")
        recording = record(
            torch_fn, *inputs, order=order, probes=probes, seed=seed, cotangents=cotangents, device=device
        )
        show("JAX")
        return replay(recording, jax_fn, tolerance=tolerance)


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
    check_transformation("tx", tx)
    with progress("check_optimizer") as show:
        show("torch")
        recording = record_optimizer(make_optimizer, like=tx, **options)
        show("JAX")
        return replay(recording, tx, tolerance=tolerance)
