"""What a run has around its optimizer: a loss scaler, and an average of the weights."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgrad import optim
from jaxgrad._bridge.devices import on_host, placed, sharding_of
from jaxgrad._bridge.links import by_leaf, host_leaf, read_on_host
from jaxgrad._bridge.loops import Loop
from jaxgrad._bridge.mapping import Mapping
from jaxgrad._bridge.models import PyTree, by_keys, replaced
from jaxgrad._bridge.snapshots import TensorState, all_or_nothing
from jaxgrad._bridge.tensors import named_tensors, require, to_numpy, to_tensor
from jaxgrad.port._optimizer.options import ResumeOptions
from jaxgrad.port._optimizer.transformation import Transformation


class Layers(NamedTuple):
    """Of a state from `resume`, from the inside out."""

    optimizer: optax.OptState
    scaler: optim.GradScalerState | None
    average: Any


def layers_of(state: optax.OptState) -> Layers:
    average = None
    if type(state) is tuple and len(state) == 2 and hasattr(state[1], "n_averaged"):
        state, average = state
    if isinstance(state, optim.GradScalerState):
        return Layers(state.inner_state, state, average)
    return Layers(state, None, average)


def _weight_of_new(average: Any, taken: int) -> float:
    """The share that the average gives new weights after so many, found by trying it."""
    torch = require()
    old, new = torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64)
    if average.multi_avg_fn is not None:
        average.multi_avg_fn([old], [new], torch.tensor(taken))
        return float(old)
    return 1 / (taken + 1) if average.avg_fn is None else float(average.avg_fn(old, new, torch.tensor(taken)))


def _averaging(average: Any, every: int) -> Transformation:
    if not isinstance(average, require().optim.swa_utils.AveragedModel):
        raise TypeError(
            f"average must be a torch.optim.swa_utils.AveragedModel, got {type(average).__name__}"
        )
    weights = {taken: _weight_of_new(average, taken) for taken in (1, 2, 100, 10**6)}
    if len(set(weights.values())) == 1:
        return optim.ema(1 - weights[1], every=every, count_empty=True)
    if all(math.isclose(weight, 1 / (taken + 1), rel_tol=1e-6) for taken, weight in weights.items()):
        return optim.swa(every=every, count_empty=True)
    raise NotImplementedError(
        "the average's function is neither a mean nor a fixed decay: leave average= out, and chain optim.ema "
        "with a schedule for its decay"
    )


def _tensors_of(mapping: Mapping, average: Any) -> dict[str, Any]:
    tensors = named_tensors(average.module)
    own = named_tensors(mapping.torch_model)
    for link in mapping.parameter_links():
        if link.name not in tensors or tensors[link.name].shape != own[link.name].shape:
            raise ValueError(
                f"average has no {link.name} of the model's shape: is it an average of this model?"
            )
    return tensors


class Around:
    """Making it does all that can fail. Without a mapping there can be no average."""

    def __init__(self, mapping: Mapping | None, loop: Loop, options: ResumeOptions) -> None:
        self.mapping = mapping
        self.loop = loop
        scaler = options.get("scaler")
        if scaler is not None and not isinstance(scaler, require().amp.GradScaler):
            raise TypeError(f"scaler must be a torch.amp.GradScaler, got {type(scaler).__name__}")
        self.scaler = None if scaler is None else scaler.state_dict() or _DISABLED
        self.advance_schedule = options.get("advance_schedule", True)
        loop.counts_skipped_steps = scaler is not None and self.advance_schedule
        self.average: Any = options.get("average")
        if self.average is None:
            return
        if mapping is None:
            raise TypeError("average= needs a mapping, so it is for resume")
        every = options.get("average_every")
        self.averaging = _averaging(self.average, every or 1)
        _tensors_of(mapping, self.average)
        if every is None and int(self.average.n_averaged) < loop.count:
            warnings.warn(
                f"the average has taken in {int(self.average.n_averaged)} of {loop.count} steps. It "
                "will now take in each: pass average_every= to say how often it does (1 for always)",
                stacklevel=3,
            )
        if self.average.use_buffers and list(self.average.module.buffers()):
            warnings.warn("the average's buffers are not carried: they stay as they are now", stacklevel=3)

    def _average_state(self, mapping: Mapping, params: PyTree) -> Any:
        tensors = _tensors_of(mapping, self.average)
        own = by_keys(params)
        leaves = {}
        for path, links in by_leaf(mapping.parameter_links()).items():
            leaf = host_leaf(path, links, lambda link: to_numpy(tensors[link.name]), own[path])
            leaves[path] = placed(leaf, sharding_of(own[path], str(path)))
        state = jax.eval_shape(self.averaging.init, params)
        counts = (jnp.array(int(count), jnp.int32) for count in (self.loop.count, self.average.n_averaged))
        return type(state)(
            *counts, replaced(params, {path: leaves.get(path, jnp.copy(x)) for path, x in own.items()})
        )

    def wrapped(
        self, tx: Transformation, state: optax.OptState, params: PyTree
    ) -> tuple[Transformation, Any]:
        if self.scaler is not None:
            settings: dict[str, Any] = {
                key: self.scaler[key] for key in ("growth_factor", "backoff_factor", "growth_interval")
            }
            tx = optim.grad_scaler(
                tx,
                self.scaler["scale"],
                **settings,
                enabled=self.scaler is not _DISABLED,
                advance_schedule=self.advance_schedule,
            )
            scale = jnp.array(self.scaler["scale"], jnp.float32)
            state = optim.GradScalerState(
                scale, jnp.array(self.scaler["_growth_tracker"], jnp.int32), jnp.array(False), state
            )
        if self.average is not None and self.mapping is not None:
            tx = optax.chain(tx, self.averaging)  # A loop updates its average also after a skipped step.
            state = state, self._average_state(self.mapping, params)
        return tx, state


_DISABLED = {
    "scale": 1.0,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
    "_growth_tracker": 0,
}


def writer(
    mapping: Mapping | None, layers: Layers, scaler: Any, average: Any
) -> Callable[[Callable[[], object]], None]:
    """Do all that can fail. The result writes the scaler and the average, given what writes all else."""
    for name, given, state in (("scaler", scaler, layers.scaler), ("average", average, layers.average)):
        if given is None and state is not None:
            raise ValueError(f"the state has its own {name}, which would be lost: pass torch's as {name}=")
        if given is not None and state is None:
            raise ValueError(f"the state has no {name}: it gets one from resume's {name}=")
    tensors = {} if average is None or mapping is None else _tensors_of(mapping, average)

    def write(write_the_rest: Callable[[], object]) -> None:
        snapshot = TensorState([*tensors.values(), average.n_averaged] if tensors else [])
        with require().no_grad(), all_or_nothing(snapshot):
            if tensors and mapping is not None:
                leaves = by_keys(layers.average.params)
                for link, value in read_on_host(mapping.parameter_links(), leaves, is_weight=True):
                    tensors[link.name].copy_(to_tensor(value))
                average.n_averaged.fill_(int(on_host(layers.average.n_averaged)))
            write_the_rest()
        if tensors and mapping is not None and not average.use_buffers:  # As `update_parameters` does.
            for theirs, ours in zip(average.module.buffers(), mapping.torch_model.buffers(), strict=True):
                theirs.copy_(ours)
        if layers.scaler is not None and scaler.is_enabled():
            numbers = {
                "scale": float(on_host(layers.scaler.scale)),
                "_growth_tracker": int(on_host(layers.scaler.growth_tracker)),
            }
            scaler.load_state_dict(scaler.state_dict() | numbers)

    return write
