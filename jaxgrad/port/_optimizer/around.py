"""What a run has around its optimizer: a loss scaler, and an average of the weights."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import optax

from jaxgrad import optim
from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.loops import DISABLED_SCALER
from jaxgrad._bridge.mapping import Mapping
from jaxgrad._bridge.models import PyTree
from jaxgrad._bridge.tensors import require
from jaxgrad.port._optimizer.average import Average, AverageWriter, BufferAverageState
from jaxgrad.port._optimizer.groups import Groups
from jaxgrad.port._optimizer.options import ResumeOptions
from jaxgrad.port._optimizer.transformation import Transformation

if TYPE_CHECKING:
    import torch

# A disabled scaler has an empty `state_dict`.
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
    """The parts of a state from `resume`, from the inside out.

    With all of them, that state is `(GradScalerState(..., optimizer), average, buffers)`.
    """

    optimizer: optax.OptState
    scaler: optim.GradScalerState | None
    average: optax.OptState = None
    buffers: BufferAverageState | None = None


def layers_of(state: optax.OptState) -> Layers:
    averages = []
    if type(state) is tuple and len(state) in (2, 3) and hasattr(state[1], "n_averaged"):
        state, *averages = state
    if isinstance(state, optim.GradScalerState):
        return Layers(state.inner_state, state, *averages)
    return Layers(state, None, *averages)


class Around:
    """The scaler and the average on their way to JAX. Making this does all that can fail.

    Attributes:
        counts_skipped_steps: Whether the state's count will include the steps that the scaler skips.
    """

    def __init__(self, mapping: Mapping | None, groups: Groups, count: int, options: ResumeOptions) -> None:
        self.scaler = options.get("scaler")
        self._trained = [tensor for _, tensor in groups.all_members()]
        if self.scaler is not None:
            self._check_scaler(self.scaler, options.get("shared_scaler", False))
        self.advance_schedule = options.get("advance_schedule") is not False
        self.axis_name = options.get("axis_name")
        self.counts_skipped_steps = self.scaler is None or self.advance_schedule
        self.average = None
        if options.get("average") is not None:
            if mapping is None:
                raise TypeError("average= needs a mapping, so it is for resume")
            self.average = Average(mapping, groups, count, options)

    def _check_scaler(self, scaler: torch.amp.GradScaler, is_shared: bool) -> None:
        if not isinstance(scaler, require().amp.GradScaler):
            raise TypeError(f"scaler must be a torch.amp.GradScaler, got {type(scaler).__name__}")
        earlier = {id(tensor()) for tensor in _RESUMED_FOR.get(scaler, ()) if tensor() is not None}
        serves_another = bool(earlier) and earlier.isdisjoint(map(id, self._trained))
        if serves_another and scaler.is_enabled() and not is_shared:
            raise ValueError(
                "scaler was already resumed with another optimizer, and the two scales would drift apart in "
                "JAX. Call optim.share_loss_scale on their states where torch's loop calls scaler.update(), "
                "and pass shared_scaler=True to say that you do"
            )

    def _scaled(
        self, scaler: torch.amp.GradScaler, tx: Transformation, state: optax.OptState
    ) -> tuple[Transformation, optim.GradScalerState]:
        saved: dict[str, Any] = scaler.state_dict() if scaler.is_enabled() else _DISABLED
        tx = optim.grad_scaler(
            tx,
            saved["scale"],
            growth_factor=saved["growth_factor"],
            backoff_factor=saved["backoff_factor"],
            growth_interval=saved["growth_interval"],
            enabled=scaler.is_enabled(),
            advance_schedule=self.advance_schedule,
            axis_name=self.axis_name or None,
        )
        scale = jnp.array(saved["scale"], jnp.float32)
        tracker = jnp.array(saved["_growth_tracker"], jnp.int32)
        _RESUMED_FOR[scaler] = [weakref.ref(tensor) for tensor in self._trained]
        return tx, optim.GradScalerState(scale, tracker, jnp.array(False), state)

    def wrapped(
        self, tx: Transformation, state: optax.OptState, params: PyTree
    ) -> tuple[Transformation, optax.OptState]:
        """Return the transformation and its state, with the scaler around them and the average after."""
        if self.scaler is not None:
            tx, state = self._scaled(self.scaler, tx, state)
        if self.average is not None:
            tx, state = self.average.after(tx, state, params)
        return tx, state


def _check_both_sides_have(name: str, in_torch: object, in_state: object) -> None:
    if in_torch is None and in_state is not None:
        raise ValueError(f"the state has its own {name}, which would be lost: pass torch's as {name}=")
    if in_torch is not None and in_state is None:
        raise ValueError(f"the state has no {name}: it gets one from resume's {name}=")


class AroundWriter:
    """The scaler and the average on their way back to torch. Making this does all that can fail."""

    def __init__(
        self, mapping: Mapping | None, layers: Layers, scaler: torch.amp.GradScaler | None, average: object
    ) -> None:
        _check_both_sides_have("scaler", scaler, layers.scaler)
        _check_both_sides_have("average", average, layers.average)
        self._scaler = scaler
        self._scaler_state: dict[str, float] = {}
        if scaler is not None and layers.scaler is not None:
            scale = float(on_host(layers.scaler.scale))
            if not scaler.is_enabled() and scale != 1:
                raise ValueError(f"the state's loss scale would be lost, since {DISABLED_SCALER}")
            self._scaler_state = {
                "scale": scale,
                "_growth_tracker": int(on_host(layers.scaler.growth_tracker)),
            }
        self._average = None
        if mapping is not None and layers.average is not None:
            self._average = AverageWriter(mapping, average, layers.average, layers.buffers)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Write both. The block writes all else, and if it fails they are as they were."""
        with contextlib.nullcontext() if self._average is None else self._average.writing():
            yield
        if self._scaler is not None and self._scaler.is_enabled():
            self._scaler.load_state_dict(self._scaler.state_dict() | self._scaler_state)
