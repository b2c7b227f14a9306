"""Putting a run's objects into the content of the checkpoint that it was read from."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from jaxgrad._bridge import lightning_internals
from jaxgrad._bridge.conversions import as_in_the_file, as_in_the_model, shapes_of
from jaxgrad._bridge.loops import DISABLED_SCALER, Scheduler, recall
from jaxgrad._bridge.tensors import require
from jaxgrad.port._checkpoint import counters
from jaxgrad.port._checkpoint.adapters import saved_form
from jaxgrad.port._checkpoint.files import CheckpointError
from jaxgrad.port._checkpoint.fit import fitted_optimizer, fitted_scheduler, under_saved_keys
from jaxgrad.port._checkpoint.forms import Place, is_adapter_file, is_weights
from jaxgrad.port._checkpoint.parts import (
    COUNT,
    Optimizers,
    Scalers,
    by_saved_name,
    inside,
    is_scaler,
    names_inside,
    place_of_average,
    place_of_count,
)
from jaxgrad.port._checkpoint.reading import Checkpoint, Origin
from jaxgrad.port._checkpoint.shards import ShardedWeights
from jaxgrad.port._checkpoint.weights import Weights, own_names

if TYPE_CHECKING:
    import torch


def _with(node: Any, place: Place, value: Any) -> Any:
    """Return `node` with `value` at this place. Only the containers on the way there are copied."""
    if not place:
        return value
    changed = list(node) if isinstance(node, tuple) else copy.copy(node)
    changed[place[0]] = _with(node[place[0]], place[1:], value)
    return tuple(changed) if isinstance(node, tuple) else changed


def _plain_weights(model: torch.nn.Module) -> dict[str, Any]:
    own = model.state_dict(keep_vars=True)
    return {plain: own[name] for plain, name in own_names(model).items()}


def _has_fewer_digits(name: str, new: Any, saved: Weights) -> bool:
    """Return whether the model has the weight with fewer digits than the file had."""
    torch = require()
    if isinstance(saved, ShardedWeights):
        old_dtype = saved.dtype_of(name)
    else:
        old_dtype = getattr(saved[name], "dtype", None)
    if old_dtype is None or not old_dtype.is_floating_point:
        return False
    if not torch.is_tensor(new) or not new.is_floating_point():
        return False
    return torch.finfo(new.dtype).eps > torch.finfo(old_dtype).eps


def _check_no_parameter_is_lost(model: torch.nn.Module, written: set[str], has_whole_model: bool) -> None:
    """Beside adapters, only the trained parameters need a place, since the base model is saved elsewhere."""
    weights = _plain_weights(model)
    kept = {id(weights[name]) for name in written if name in weights}
    for name, tensor in model.named_parameters():
        if id(tensor) not in kept and (tensor.requires_grad or has_whole_model):
            raise CheckpointError(f"the checkpoint has no place for {name}, which would be lost")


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
        """Put `own` there under the file's `names`, beside the weights that were left out in reading."""
        saved = self.origin.form.at(place)
        new = {}
        for name, in_file in names.items():
            if name not in own:
                raise CheckpointError(f"the model has no {name}, which the checkpoint has")
            new[in_file] = own[name]
        narrowed = [name for name, x in new.items() if _has_fewer_digits(name, x, saved)]
        if narrowed:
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

    def _put_whole_model(self, model: torch.nn.Module, place: Place) -> set[str]:
        """Return the model's names of the weights that were written."""
        saved = self.origin.state_dict(place)
        weights = as_in_the_file(model, shapes_of(saved)) or _plain_weights(model)
        self._put_set(place, self.origin.names_at(place), weights)
        return set(as_in_the_model(model, saved))

    def _put_adapter(self, model: torch.nn.Module, adapter: str, place: Place) -> set[str]:
        """Return the model's names of the weights that were written."""
        names = self.origin.names_at(place)
        weights = saved_form(model, adapter, names)
        for name in weights:
            if name not in names:
                raise CheckpointError(f"the checkpoint has no place for {name}, which would be lost")
        self._put_set(place, names, weights)
        # peft leaves the adapter's own name out of the names that it saves.
        return names.keys() | {name for name in own_names(model) if adapter in name.split(".")}

    def put_weights(self, model: torch.nn.Module) -> None:
        sets = self.origin.sets_for(model, self.origin.trained)
        written: set[str] = set()
        for adapter, place in sets.items():
            if place is None:
                return  # The file is an optimizer's alone.
            if adapter is None:
                written |= self._put_whole_model(model, place)
            else:
                written |= self._put_adapter(model, adapter, place)
        _check_no_parameter_is_lost(model, written, has_whole_model=None in sets)

    def put_average(self, average: torch.nn.Module) -> None:
        form = self.origin.form
        place = place_of_average(form, self.origin.weights, self.origin.trained)
        self._put_set(place, names_inside(form, place, self.origin.names), _plain_weights(inside(average)))
        if hasattr(average, COUNT) and (count := place_of_count(form, place)):
            self._put(count, getattr(average, COUNT).clone())

    def put_scaler(self, scaler: Scalers) -> None:
        for name, one in by_saved_name("scaler", scaler, self.origin.scalers()).items():
            if not one.is_enabled():
                raise CheckpointError(f"the checkpoint's loss scale would be lost, since {DISABLED_SCALER}")
            self._put(self.origin.form.places(is_scaler)[name], one.state_dict())

    def _given(self, kind: str, given: object, states: Mapping[str, object]) -> dict[str, Any]:
        found = by_saved_name(kind, given, states)
        if missing := [name for name in states if name not in found]:
            which = f" under {missing[0]!r}" if len(states) > 1 else ""
            raise ValueError(
                f"the checkpoint has {kind} state{which}, which would be stale beside new weights: "
                f"pass the {kind}"
            )
        return found

    def put_states(self, model: torch.nn.Module, optimizers: Optimizers, schedulers: Scheduler) -> None:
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

    def _sets_of_weights(self) -> dict[str, Place]:
        """Return the sets of weights that training may have made stale."""
        form = self.origin.form
        names = set(self.origin.names.values())
        found = {}
        for key, place in form.places(is_weights).items():
            # An adapter that the model does not have has not been trained.
            if place and is_adapter_file(place[0]):
                continue
            # Deeper down, a trainer's callbacks keep dicts of tensors that are no weights, such as scores.
            if len(place) == 1 or not names.isdisjoint(form.at(place)):
                found[key] = place
        return found

    def _parts(self) -> dict[str, dict[str, Place]]:
        """Return the parts that belong to one step, under the argument that would renew each."""
        return {
            "average": self._sets_of_weights(),
            "optimizer": self.origin.optimizers,
            "scheduler": self.origin.schedulers,
            "scaler": self.origin.form.places(is_scaler),
        }

    def names_of_parts(self) -> set[str]:
        """Return the names that `keep` may have for parts of the content."""
        return {"epoch", *counters.step_counters(self.value)}.union(*self._parts().values())

    def check_nothing_is_stale(self) -> None:
        for argument, places in self._parts().items():
            for key, place in places.items():
                is_renewed = any(new[: len(place)] == place for new in self.replaced)
                if not is_renewed and key not in self.keep:
                    raise CheckpointError(
                        f"the checkpoint also has {key!r}, which would be stale beside new weights. If that "
                        f"is the run's {argument}, pass it as {argument}=. If training has not changed it, "
                        f"pass keep=[{key!r}]"
                    )

    def leave_out_loader_state(self, leave_out: Collection[str]) -> None:
        """Lightning saves the state of a data loader that has one, and only that loader can move it on."""
        if not lightning_internals.is_lightnings(self.value):
            return
        if not lightning_internals.has_loader_state(self.value):
            return
        if lightning_internals.LOADER_STATE not in leave_out:
            raise CheckpointError(
                "the checkpoint has the data loader's state at the older step. Pass "
                f"leave_out=[{lightning_internals.LOADER_STATE!r}], and set the loader's position yourself"
            )
        self.value = lightning_internals.without_loader_state(self.value)

    def _steps_since(self, optimizers: dict[str, torch.optim.Optimizer]) -> int:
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
            loop = recall(optimizer)
            history = None if loop is None else loop.history
            steps.append(counters.steps_since(saved, optimizer, history, scalers))
        return max(steps)

    def move_counters(self, given: Optimizers, steps: int | None, epoch: counters.Epoch) -> None:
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
            since_average = max((loop.history.steps_since_average for loop in loops), default=0)
            self.value = counters.moved_on(self.value, steps, epoch, since_average, self.keep)
