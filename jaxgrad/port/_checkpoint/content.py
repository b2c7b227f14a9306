"""Putting a run's objects into the content of the checkpoint that it was read from."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from jaxgrad._bridge import lightning_internals
from jaxgrad._bridge.conversions import as_in_the_file, as_in_the_model, shapes_of
from jaxgrad._bridge.loops import DISABLED_SCALER, recall
from jaxgrad._bridge.tensors import require
from jaxgrad.port._checkpoint import counters
from jaxgrad.port._checkpoint.adapters import saved_form
from jaxgrad.port._checkpoint.files import CheckpointError
from jaxgrad.port._checkpoint.fit import fitted_optimizer, fitted_scheduler, under_saved_keys
from jaxgrad.port._checkpoint.forms import Place, is_adapter_file, is_weights
from jaxgrad.port._checkpoint.parts import (
    COUNT,
    by_saved_name,
    inside,
    is_scaler,
    names_inside,
    place_of_average,
    place_of_count,
)
from jaxgrad.port._checkpoint.reading import Checkpoint, Origin
from jaxgrad.port._checkpoint.shards import ShardedWeights
from jaxgrad.port._checkpoint.weights import own_names

if TYPE_CHECKING:
    import torch


def _with(node: Any, place: Place, value: Any) -> Any:
    if not place:
        return value
    changed = list(node) if isinstance(node, tuple) else copy.copy(node)
    changed[place[0]] = _with(node[place[0]], place[1:], value)
    return tuple(changed) if isinstance(node, tuple) else changed


def _plain_weights(model: torch.nn.Module) -> dict[str, Any]:
    own = model.state_dict(keep_vars=True)
    return {plain: own[name] for plain, name in own_names(model).items()}


def _narrowed(name: str, new: Any, saved: Any) -> bool:
    """Whether the model has the weight with fewer digits than the file had."""
    torch = require()
    old_dtype = (
        saved.dtype_of(name) if isinstance(saved, ShardedWeights) else getattr(saved[name], "dtype", None)
    )
    if (
        not torch.is_tensor(new)
        or old_dtype is None
        or not (new.is_floating_point() and old_dtype.is_floating_point)
    ):
        return False
    return torch.finfo(new.dtype).eps > torch.finfo(old_dtype).eps


@dataclasses.dataclass
class Content:
    """The checkpoint's content, as its parts are replaced.

    Attributes:
        replaced: The places that have new content.
        keep: The names of the parts that the user has said are still right.
    """

    like: Checkpoint
    origin: Origin
    value: Any
    keep: set[str]
    replaced: list[Place] = dataclasses.field(default_factory=list)

    def _put(self, place: Place, part: Any) -> None:
        self.value = _with(self.value, place, part)
        self.replaced.append(place)

    def _put_set(self, place: Place, names: dict[str, str], own: Mapping[str, Any]) -> None:
        """`own` under the file's `names`, beside the weights that were left out in reading."""
        saved = self.origin.form.at(place)
        new = {}
        for name, in_file in names.items():
            if name not in own:
                raise CheckpointError(f"the model has no {name}, which the checkpoint has")
            new[in_file] = own[name]
        if narrowed := [name for name, x in new.items() if _narrowed(name, x, saved)]:
            raise CheckpointError(
                f"the model has {narrowed[0]} in {new[narrowed[0]].dtype}, which has fewer digits than the "
                "checkpoint had. To keep those, load it into a model of its own dtype. If the run was meant "
                "to be in the narrower one, cast the model to the checkpoint's dtype before you write it"
            )
        if isinstance(saved, dict):
            weights = copy.copy(saved)
        else:
            weights = {name: saved[name] for name in saved if name not in new}
        weights.update({name: x.detach() if require().is_tensor(x) else x for name, x in new.items()})
        self._put(place, weights)

    def put_weights(self, model: torch.nn.Module) -> None:
        sets = self.origin.sets_for(model, self.origin.trained)
        written: set[str] = set()
        for adapter, place in sets.items():
            if place is None:
                return  # The file is an optimizer's alone.
            names = self.origin.names_at(place)
            if adapter is None:
                saved = self.origin.state_dict(place)
                own = as_in_the_file(model, shapes_of(saved)) or _plain_weights(model)
                written |= as_in_the_model(model, saved).keys()
            else:
                own = saved_form(model, adapter, names)
                if lost := [name for name in own if name not in names]:
                    raise CheckpointError(f"the checkpoint has no place for {lost[0]}, which would be lost")
                written |= names.keys() | {name for name in own_names(model) if adapter in name.split(".")}
            self._put_set(place, names, own)
        weights = _plain_weights(model)
        kept = {id(weights[name]) for name in written if name in weights}
        for name, tensor in model.named_parameters():
            if id(tensor) not in kept and (tensor.requires_grad or None in sets):
                raise CheckpointError(f"the checkpoint has no place for {name}, which would be lost")

    def put_average(self, average: Any) -> None:
        form = self.origin.form
        place = place_of_average(form, self.origin.weights, self.origin.trained)
        self._put_set(place, names_inside(form, place, self.origin.names), _plain_weights(inside(average)))
        if hasattr(average, COUNT) and (count := place_of_count(form, place)):
            self._put(count, getattr(average, COUNT).clone())

    def put_scaler(self, scaler: Any) -> None:
        for name, one in by_saved_name("scaler", scaler, self.origin.scalers()).items():
            if not one.is_enabled():
                raise CheckpointError(f"the checkpoint's loss scale would be lost, since {DISABLED_SCALER}")
            self._put(self.origin.form.places(is_scaler)[name], one.state_dict())

    def _given(self, kind: str, given: Any, states: Mapping[str, Any]) -> dict[str, Any]:
        found = by_saved_name(kind, given, states)
        if missing := [name for name in states if name not in found]:
            which = f" under {missing[0]!r}" if len(states) > 1 else ""
            raise ValueError(
                f"the checkpoint has {kind} state{which}, which would be stale beside new weights: "
                f"pass the {kind}"
            )
        return found

    def put_states(self, model: torch.nn.Module, optimizers: Any, schedulers: Any) -> None:
        problems: list[str] = []
        for name, optimizer in self._given("optimizer", optimizers, self.like.optimizers).items():
            fitted = fitted_optimizer(optimizer, self.like.optimizers[name], model, problems)
            if not problems:
                self._put(self.origin.optimizers[name], under_saved_keys(optimizer.state_dict(), fitted))
        for name, scheduler in self._given("scheduler", schedulers, self.like.schedulers).items():
            fitted_scheduler(scheduler, self.like.schedulers[name], problems)
            self._put(self.origin.schedulers[name], scheduler.state_dict())
        if problems:
            raise CheckpointError("the checkpoint does not fit:\n  " + "\n  ".join(problems))

    def check_nothing_is_stale(self) -> set[str]:
        """Return the names that `keep` may have for parts of the content."""
        form = self.origin.form
        # Deeper down, a trainer's callbacks keep dicts of tensors that are no weights, such as the best
        # scores.
        names = set(self.origin.names.values())
        weights = {
            key: place
            for key, place in form.places(is_weights).items()
            if len(place) == 1 or names & set(form.at(place))
        }
        # An adapter that the model does not have has not been trained.
        weights = {
            key: place for key, place in weights.items() if not is_adapter_file(place[0] if place else "")
        }
        by_argument = {
            "average": weights,
            "optimizer": self.origin.optimizers,
            "scheduler": self.origin.schedulers,
            "scaler": form.places(is_scaler),
        }
        renewed = {place[:depth] for place in self.replaced for depth in range(len(place) + 1)}
        for argument, places in by_argument.items():
            for key, place in places.items():
                if place not in renewed and key not in self.keep:
                    raise CheckpointError(
                        f"the checkpoint also has {key!r}, which would be stale beside new weights. If that "
                        f"is the run's {argument}, pass it as {argument}=. If training has not changed it, "
                        f"pass keep=[{key!r}]"
                    )
        return {"epoch", *counters.step_counters(self.value)}.union(*by_argument.values())

    def leave_out_loader_state(self, leave_out: Collection[str]) -> None:
        """Lightning saves the state of a data loader that has one, and only that loader can move it on."""
        if not lightning_internals.is_lightnings(self.value) or not lightning_internals.has_loader_state(
            self.value
        ):
            return
        if lightning_internals.LOADER_STATE not in leave_out:
            raise CheckpointError(
                "the checkpoint has the data loader's state at the older step. Pass "
                f"leave_out=[{lightning_internals.LOADER_STATE!r}], and set the loader's position yourself"
            )
        self.value = lightning_internals.without_loader_state(self.value)

    def _steps_since(self, optimizers: dict[str, Any]) -> int:
        if not optimizers:
            raise ValueError("the checkpoint counts steps: pass steps=, the number since it was saved")
        form = self.origin.form
        new = dataclasses.replace(form, content=self.value)
        scalers = [
            (form.at(place), new.at(place)) for place in form.find(is_scaler) if place in self.replaced
        ]
        steps = []
        for name, optimizer in optimizers.items():
            saved = self.like.optimizers[name]
            steps.append(counters.steps_since(saved, optimizer, recall(optimizer), scalers))
        return max(steps)

    def move_counters(self, given: Any, steps: int | None, epoch: counters.Epoch) -> None:
        if not counters.has_counters(self.value):
            return
        optimizers = by_saved_name("optimizer", given, self.like.optimizers)
        if steps is None:
            steps = self._steps_since(optimizers)
        loops = [loop for loop in map(recall, optimizers.values()) if loop is not None]
        # The scheduler's epoch is the loop's, unless the user says otherwise.
        if loops and (loops[0].steps_per_epoch or 1) > 1:
            epoch = epoch._replace(steps=epoch.steps or loops[0].steps_per_epoch)
        if steps:
            since_average = max((loop.steps_since_average for loop in loops), default=0)
            self.value = counters.moved_on(self.value, steps, epoch, since_average, self.keep)
