"""What a run has around its optimizer: a loss scaler, and an average of the weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from jaxgrad import optim
from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.loops import DISABLED_SCALER, Loop
from jaxgrad._bridge.mapping import Mapping
from jaxgrad._bridge.models import PyTree
from jaxgrad._bridge.tensors import require
from jaxgrad.port._optimizer.average import Average, BufferAverageState, average_writer
from jaxgrad.port._optimizer.groups import Groups
from jaxgrad.port._optimizer.options import ResumeOptions
from jaxgrad.port._optimizer.transformation import Transformation

_DISABLED = {
    "scale": 1.0,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
    "_growth_tracker": 0,
}
# For each scaler that was resumed, the tensors that its optimizer trains, for as long as those exist.
_RESUMED_FOR: weakref.WeakKeyDictionary[object, list[weakref.ref[object]]] = weakref.WeakKeyDictionary()


class Layers(NamedTuple):
    """The parts of a state from `resume`, from the inside out."""

    optimizer: optax.OptState
    scaler: optim.GradScalerState | None
    average: Any = None
    buffers: BufferAverageState | None = None


def layers_of(state: optax.OptState) -> Layers:
    averages = []
    if type(state) is tuple and len(state) in (2, 3) and hasattr(state[1], "n_averaged"):
        state, *averages = state
    if isinstance(state, optim.GradScalerState):
        return Layers(state.inner_state, state, *averages)
    return Layers(state, None, *averages)


class Around:
    """Making it does all that can fail. Without a mapping there can be no average."""

    def __init__(self, mapping: Mapping | None, groups: Groups, loop: Loop, options: ResumeOptions) -> None:
        self.scaler: Any = options.get("scaler")
        self._trained = [tensor for _, tensor in groups.all_members()]
        if self.scaler is not None:
            self._check_scaler(options.get("shared_scaler", False))
        self.advance_schedule = options.get("advance_schedule") is not False
        self.axis_name = options.get("axis_name")
        loop.counts_skipped_steps = self.scaler is None or self.advance_schedule
        self.average = None
        if options.get("average") is not None:
            if mapping is None:
                raise TypeError("average= needs a mapping, so it is for resume")
            self.average = Average(mapping, groups, loop, options)

    def _check_scaler(self, is_shared: bool) -> None:
        if not isinstance(self.scaler, require().amp.GradScaler):
            raise TypeError(f"scaler must be a torch.amp.GradScaler, got {type(self.scaler).__name__}")
        earlier = {id(tensor()) for tensor in _RESUMED_FOR.get(self.scaler, ()) if tensor() is not None}
        serves_another = bool(earlier) and earlier.isdisjoint(map(id, self._trained))
        if serves_another and self.scaler.is_enabled() and not is_shared:
            raise ValueError(
                "scaler was already resumed with another optimizer, and the two scales would drift apart in "
                "JAX. Call optim.share_loss_scale on their states where torch's loop calls scaler.update(), "
                "and pass shared_scaler=True to say that you do"
            )

    def wrapped(
        self, tx: Transformation, state: optax.OptState, params: PyTree
    ) -> tuple[Transformation, Any]:
        if self.scaler is not None:
            saved: dict[str, Any] = self.scaler.state_dict() or _DISABLED
            tx = optim.grad_scaler(
                tx,
                saved["scale"],
                **{key: saved[key] for key in ("growth_factor", "backoff_factor", "growth_interval")},
                enabled=saved is not _DISABLED,
                advance_schedule=self.advance_schedule,
                axis_name=self.axis_name or None,
            )
            scale = jnp.array(saved["scale"], jnp.float32)
            tracker = jnp.array(saved["_growth_tracker"], jnp.int32)
            state = optim.GradScalerState(scale, tracker, jnp.array(False), state)
            _RESUMED_FOR[self.scaler] = [weakref.ref(tensor) for tensor in self._trained]
        return (tx, state) if self.average is None else self.average.after(tx, state, params)


def writer(
    mapping: Mapping | None, layers: Layers, scaler: Any, average: Any
) -> Callable[[Callable[[], object]], None]:
    """Do all that can fail. The result writes the scaler and the average, given what writes all else."""
    for name, given, state in (("scaler", scaler, layers.scaler), ("average", average, layers.average)):
        if given is None and state is not None:
            raise ValueError(f"the state has its own {name}, which would be lost: pass torch's as {name}=")
        if given is not None and state is None:
            raise ValueError(f"the state has no {name}: it gets one from resume's {name}=")
    if layers.scaler is not None and not scaler.is_enabled() and float(on_host(layers.scaler.scale)) != 1:
        raise ValueError(f"the state's loss scale would be lost, since {DISABLED_SCALER}")
    write_average = None
    if average is not None and mapping is not None:
        write_average = average_writer(mapping, average, layers.average, layers.buffers)

    def write(write_the_rest: Callable[[], object]) -> None:
        if write_average is None:
            write_the_rest()
        else:
            write_average(write_the_rest)
        if layers.scaler is not None and scaler.is_enabled():
            numbers = {
                "scale": float(on_host(layers.scaler.scale)),
                "_growth_tracker": int(on_host(layers.scaler.growth_tracker)),
            }
            scaler.load_state_dict(scaler.state_dict() | numbers)

    return write
