"""The averages of the weights that torch loops keep: torch's, timm's, diffusers' and plain copies.

All that is read of those libraries' averages is read here.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgrad._bridge.tensors import named_tensors, require

if TYPE_CHECKING:
    import torch


Curve = Callable[[ArrayLike], ArrayLike]
"""A decay as a function of a count."""
LibraryAverage = Any
"""An object of timm or diffusers, which are no dependencies and so have no types here."""


class EqualShares:
    """In place of a decay: the average is the plain mean of all the weights that it has taken."""


@dataclasses.dataclass
class TorchAverage:
    """One of those averages, in the terms of `optim.ema`.

    Attributes:
        tensors: Its parameters and buffers, under the model's names.
        decay: A number, a function of the number of weights taken so far, or None if it is unknown.
        taken: How often it has taken the weights, or None if it does not count.
        from_init: Whether it starts from the initial weights, and not from a copy of the first ones it takes.
        averages_buffers: Whether the buffers are averaged too, or None if only the loop knows.
        rounds_at_random: Whether an average in bfloat16 is rounded stochastically, and so does not stall.
        set_taken: Writes a new count into it.
    """

    tensors: dict[str, torch.Tensor]
    decay: float | Curve | EqualShares | None = None
    taken: int | None = None
    from_init: bool = True
    averages_buffers: bool | None = None
    rounds_at_random: bool = False
    set_taken: Callable[[int], object] = lambda taken: None


def _share_of_new(average: torch.optim.swa_utils.AveragedModel, taken: int) -> float:
    """Return the share that an `AveragedModel` gives new weights after so many, found by trying it."""
    torch = require()
    old, new = torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64)
    if average.multi_avg_fn is not None:
        average.multi_avg_fn([old], [new], torch.tensor(taken))
        return float(old)
    if average.avg_fn is not None:
        return float(average.avg_fn(old, new, torch.tensor(taken)))
    return 1 / (taken + 1)


def _of_torch(average: torch.optim.swa_utils.AveragedModel) -> TorchAverage:
    shares = {taken: _share_of_new(average, taken) for taken in (1, 2, 100, 10**6)}
    decay: float | EqualShares | None = None
    if len(set(shares.values())) == 1:
        decay = 1 - shares[1]
    elif all(math.isclose(share, 1 / (taken + 1), rel_tol=1e-6) for taken, share in shares.items()):
        decay = EqualShares()
    return TorchAverage(
        named_tensors(average.module),
        decay,
        int(average.n_averaged),
        from_init=False,
        averages_buffers=average.use_buffers,
        set_taken=average.n_averaged.fill_,
    )


def _warming_up(average: LibraryAverage, curve: Curve) -> Curve | None:
    """Return timm's or diffusers' `get_decay` for JAX, or None if a subclass computes something else."""
    delay = average.update_after_step

    def decay(taken: ArrayLike) -> jax.Array:
        step = jnp.asarray(taken - delay, float)
        return jnp.where(step > 0, curve(jnp.maximum(step, 1)), 0)

    probes = [0, *(delay + step for step in (0, 1, 2, 10, 1000, 10**6))]
    is_same = all(math.isclose(decay(n), average.get_decay(n + 1), abs_tol=1e-6) for n in probes)
    return decay if is_same else None


def _limited(average: LibraryAverage, curve: Curve) -> Curve:
    least, most = average.min_decay, average.decay
    return lambda step: jnp.maximum(jnp.minimum(curve(step), most), least)


def _by_power(gamma: float, power: float) -> Curve:
    return lambda step: 1 - (1 + step / gamma) ** -power


def _of_timm(average: LibraryAverage, steps: int) -> TorchAverage:
    """`ModelEmaV3` warms up only if the loop gives it the number of updates so far, as timm's own does."""
    decay: float | Curve | None = average.decay
    if average.use_warmup:
        decay = _warming_up(average, _limited(average, _by_power(average.warmup_gamma, average.warmup_power)))
    elif average.update_after_step:
        decay = _warming_up(average, lambda step: average.decay)
    elif not steps:
        decay = None  # Its first update is a copy if the loop passes step=, and is none if it does not.
    return TorchAverage(
        named_tensors(average.module),
        decay,
        averages_buffers=not average.exclude_buffers,
        rounds_at_random=getattr(average, "stochastic_rounding", False),
    )


def _of_diffusers(average: LibraryAverage, model: torch.nn.Module) -> TorchAverage:
    """`EMAModel` keeps a list, of all parameters or of the trained ones."""
    everything = dict(model.named_parameters())
    trained = {name: p for name, p in everything.items() if p.requires_grad}
    shapes = [shadow.shape for shadow in average.shadow_params]
    fitting = [named for named in (everything, trained) if [p.shape for p in named.values()] == shapes]
    if not fitting:
        raise ValueError("average has other shapes than model.parameters(): is it an average of this model?")
    shadows = {id(p): shadow for p, shadow in zip(fitting[0].values(), average.shadow_params, strict=True)}
    # What it leaves out is frozen, and so is its own average.
    tensors = {name: shadows.get(id(p), p) for name, p in model.named_parameters(remove_duplicate=False)}

    def by_count(step: ArrayLike) -> ArrayLike:
        return (1 + step) / (10 + step)

    def set_taken(taken: int) -> None:
        average.optimization_step = taken
        average.cur_decay_value = average.get_decay(taken)

    curve = _by_power(average.inv_gamma, average.power) if average.use_ema_warmup else by_count
    decay = _warming_up(average, _limited(average, curve))
    return TorchAverage(
        tensors, decay, average.optimization_step, averages_buffers=False, set_taken=set_taken
    )


def read_average(average: LibraryAverage, model: torch.nn.Module, steps: int = 0) -> TorchAverage:
    """Return any of the known averages in common terms. The loop has taken so many `steps`."""
    torch = require()
    classes = {cls.__name__ for cls in type(average).__mro__}
    if isinstance(average, torch.optim.swa_utils.AveragedModel):
        return _of_torch(average)
    if "EMAModel" in classes and hasattr(average, "shadow_params"):
        return _of_diffusers(average, model)
    if "ModelEmaV3" in classes:
        return _of_timm(average, steps)
    if classes & {"ModelEma", "ModelEmaV2"}:
        copy = average.module if hasattr(average, "module") else average.ema
        return TorchAverage(named_tensors(copy), average.decay, averages_buffers=True)
    if not isinstance(average, torch.nn.Module):
        raise TypeError(
            "average must be an AveragedModel, timm's ModelEma, diffusers' EMAModel or a copy of the model, "
            f"got {type(average).__name__}"
        )
    if average is model:
        raise ValueError("average is the model itself: pass the copy that holds the average")
    is_wrapped = hasattr(average, "module") and not hasattr(model, "module")
    return TorchAverage(named_tensors(average.module if is_wrapped else average))
