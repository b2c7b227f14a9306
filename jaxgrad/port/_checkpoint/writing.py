"""Writing a run back in the form that it was read from."""

from __future__ import annotations

import copy
import dataclasses
import os
import pathlib
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxgrad._atomic import adding_to, replacing
from jaxgrad._bridge.conversions import as_in_the_file, as_in_the_model, shapes_of
from jaxgrad._bridge.loops import Scheduler, recall, unwrapped
from jaxgrad._bridge.tensors import require
from jaxgrad._checks import check_count
from jaxgrad.port._checkpoint import counters
from jaxgrad.port._checkpoint.adapters import saved_form
from jaxgrad.port._checkpoint.beside import check_target, copy_files, files_to_copy
from jaxgrad.port._checkpoint.files import CheckpointError, save_file
from jaxgrad.port._checkpoint.fit import fitted_optimizer, fitted_scheduler, under_saved_keys
from jaxgrad.port._checkpoint.forms import Form, Place, is_weights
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


def _steps_since(saved: Mapping[str, Any], optimizer: torch.optim.Optimizer) -> int:
    def count(states: Mapping[Any, Any]) -> int:
        return max((int(state.get("step", 0)) for state in states.values()), default=0)

    loop = recall(optimizer)
    if loop is not None and loop.counts_skipped_steps and loop.count > loop.first_count:
        return loop.count - loop.first_count
    if count(optimizer.state):
        return count(optimizer.state) - count(saved["state"])
    if loop is None:
        raise ValueError(
            f"{type(optimizer).__name__} counts no steps: pass steps=, the number since the checkpoint"
        )
    return loop.count - loop.first_count


def _plain_weights(model: torch.nn.Module) -> dict[str, Any]:
    own = model.state_dict(keep_vars=True)
    return {plain: own[name] for plain, name in own_names(model).items()}


def _states(kind: str, given: Any) -> dict[str, Any]:
    """For a file of our own form."""
    named = given if isinstance(given, Mapping) else {kind: given}
    return {name: unwrapped(x).state_dict() for name, x in named.items() if x is not None}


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
class _Content:
    """The checkpoint's content, as its parts are replaced.

    Attributes:
        replaced: The places that have new content.
        warnings: They are given only once nothing has been refused.
    """

    like: Checkpoint
    origin: Origin
    value: Any
    replaced: list[Place] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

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
            self.warnings.append(
                f"{narrowed[0]} and {len(narrowed) - 1} more weights are written in the model's "
                f"{new[narrowed[0]].dtype}, which has fewer digits than the checkpoint had. To keep those, "
                "load it into a model of its own dtype"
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

    def warn_of_the_rest(self) -> None:
        form = self.origin.form
        # Deeper down, a trainer's callbacks keep dicts of tensors that are no weights, such as the best
        # scores.
        names = set(self.origin.names.values())
        weights = {
            key: place
            for key, place in form.places(is_weights).items()
            if len(place) == 1 or names & set(form.at(place))
        }
        kinds = {
            "weights": weights,
            "optimizers": self.origin.optimizers,
            "schedulers": self.origin.schedulers,
            "scalers": form.places(is_scaler),
        }
        for kind, places in kinds.items():
            if others := [key for key, place in places.items() if place not in self.replaced]:
                self.warnings.append(
                    f"the other {kind} in the checkpoint stay as they were: {', '.join(others)}"
                )

    def move_counters(self, given: Any, steps: int | None, steps_per_epoch: int | None) -> None:
        if not counters.has_counters(self.value):
            return
        optimizers = by_saved_name("optimizer", given, self.like.optimizers)
        if steps is None and optimizers:
            each = [_steps_since(self.like.optimizers[name], x) for name, x in optimizers.items()]
            steps = max(each, key=abs)
        if steps is not None and steps < 0:
            raise ValueError(
                f"the optimizer is {-steps} steps behind the checkpoint: was it restored and handed back?"
            )
        loop = recall(next(iter(optimizers.values()), None))
        if steps_per_epoch is None and loop is not None and (loop.steps_per_epoch or 1) > 1:
            steps_per_epoch = loop.steps_per_epoch
        if steps:
            self.value = counters.moved_on(self.value, steps, steps_per_epoch)


def _save(form: Form, name: str, path: pathlib.Path, content: Any) -> None:
    """One of the form's files, and its shards if it is an index."""
    path.parent.mkdir(exist_ok=True, parents=True)
    if (shards := form.shards.get(name)) is None:
        save_file(path, form.files[name], content)
        return
    for shard, like in shards.forms.items():
        (path.parent / shard).parent.mkdir(exist_ok=True, parents=True)
        save_file(
            path.parent / shard, like, {n: content[n] for n, file in shards.files.items() if file == shard}
        )
    save_file(path, shards.index, shards.index.content)


def _write_folder(path: pathlib.Path, form: Form, content: _Content) -> None:
    if path.is_file() or path.suffix == ".json":
        raise ValueError(f"path must be a folder, since the checkpoint has several files, got {path}")
    # An index that was read by itself goes by the name "".
    file_names = {name: name or form.path.name for name in form.files}
    written = {*file_names.values(), *(shard for shards in form.shards.values() for shard in shards.forms)}
    copied, messages = files_to_copy(form.path, path, written)
    for message in content.warnings + check_target(path, written) + messages:
        warnings.warn(message, stacklevel=3)
    with adding_to(path) as new:
        for name, file_name in file_names.items():
            _save(form, name, new / file_name, content.value[name] if name else content.value)
        copy_files(form.path, new, copied)


def write_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Any = None,
    scheduler: Scheduler = None,
    *,
    like: Checkpoint | None = None,
    steps: int | None = None,
    steps_per_epoch: int | None = None,
    scaler: Any = None,
    average: torch.nn.Module | None = None,
) -> None:
    """Save torch objects, usually after `hand_back`. An error leaves `path` as it was.

    In a folder it replaces only the checkpoint's own files. It warns of whatever else is stale or left out.

    Args:
        path: The file or folder to write. It may be the one that was read. Shards need a folder.
        model: The weights.
        optimizer: Its state. It is needed if `like` has one. Several go in a dict, under their saved names.
        scheduler: Likewise.
        like: What `read_checkpoint` returned. The result has the same files, names and other content, with
            the step counters moved on. Without it, one file has the keys "model", "optimizer", "scheduler",
            "scaler" and "average", or the names in a dict.
        steps: The optimizer steps since `like`, where neither the optimizer nor `hand_back` has counted them.
        steps_per_epoch: For moving an epoch counter on, where neither `resume` nor the checkpoint tells.
        scaler: The run's `GradScaler`.
        average: The run's average of the weights, as in `load_into`.
    """
    path = pathlib.Path(path)
    if not isinstance(model, require().nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, number, least in (("steps", steps, 0), ("steps_per_epoch", steps_per_epoch, 1)):
        if number is not None:
            check_count(name, number, least)
    if like is None:
        given = {
            "model": model,
            "optimizer": optimizer,
            "scheduler": scheduler,
            "scaler": scaler,
            "average": average,
        }
        states = [pair for kind, x in given.items() for pair in _states(kind, x).items()]
        if len(dict(states)) < len(states):
            raise ValueError(f"two of the objects have one name, among {[name for name, _ in states]}")
        with replacing(path) as temporary, temporary.open("xb") as file:
            require().save(dict(states), file)
        return
    if not isinstance(like, Checkpoint) or like.origin is None:
        raise TypeError("like must come from read_checkpoint")
    form = like.origin.form
    content = _Content(like, like.origin, form.content)
    content.put_weights(model)
    content.put_states(model, optimizer, scheduler)
    content.put_scaler(scaler)
    if average is not None:
        content.put_average(average)
    content.warn_of_the_rest()
    content.move_counters(optimizer, steps, steps_per_epoch)
    if form.is_folder or form.shards:
        _write_folder(path, form, content)
        return
    for message in content.warnings:
        warnings.warn(message, stacklevel=2)
    with replacing(path) as temporary:
        save_file(temporary, form.files[""], content.value)
