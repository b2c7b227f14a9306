"""Finding the weights, the optimizer and the scheduler in a checkpoint, and loading them into torch objects.

Nothing depends on the keys that a script has chosen. `forms` searches the content for dicts that look like
weights, like an optimizer's state or like a scheduler's, and gives the place of each. In
`{"net": {...}, "opts": [{...}]}` the weights are at `("net",)` and the optimizer at `("opts", 0)`. An
`Origin` keeps those places, so that `write_checkpoint` can put new content into the same ones.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
import pathlib
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from jaxgrad._bridge.disk import Disk
from jaxgrad._bridge.loops import DISABLED_SCALER, Scheduler
from jaxgrad._bridge.names import Patterns
from jaxgrad._bridge.snapshots import ModelState, TensorState, all_or_nothing
from jaxgrad._bridge.torch_internals import module_versions
from jaxgrad.port._checkpoint.adapters import assigned, load_adapter
from jaxgrad.port._checkpoint.files import CheckpointError
from jaxgrad.port._checkpoint.fit import fitted_optimizer, fitted_scheduler
from jaxgrad.port._checkpoint.forms import (
    Form,
    Place,
    has_tensors,
    is_adapter_file,
    is_optimizer,
    is_scheduler,
    is_weights,
    read_form,
)
from jaxgrad.port._checkpoint.parts import (
    COUNT,
    Optimizers,
    Scalers,
    by_saved_name,
    inside,
    is_named_as_average,
    is_scaler,
    names_inside,
    place_of_average,
    place_of_count,
)
from jaxgrad.port._checkpoint.shards import ShardedWeights
from jaxgrad.port._checkpoint.trainers import saved_loop
from jaxgrad.port._checkpoint.weights import Weights, fitted_weights, load_weights, plain_names

if TYPE_CHECKING:
    import torch

_USUAL_KEYS = (
    "state_dict",
    "model_state_dict",
    "model",
    "model_state",
    "net",
    "network",
    "weights",
    "module",
)
# With Lightning's WeightAveraging, `state_dict` is the average, and this is what the optimizer trains.
LIVE_WEIGHTS = "current_model_state"


class _Loadable(Protocol):
    def load_state_dict(self, state_dict: dict[str, Any], /) -> object: ...


_Load = tuple[_Loadable, dict[str, Any]]
"""One of the user's objects, and the state that it is to get."""


@dataclasses.dataclass
class Origin:
    """Where a checkpoint's parts came from, for `write_checkpoint`."""

    form: Form
    weights: Place | None
    trained: Place | None
    """The weights that the optimizer's state belongs to."""
    names: dict[str, str]
    """The name in the file of each weight."""
    optimizers: dict[str, Place]
    schedulers: dict[str, Place]
    adapter: str | None = None
    """What `load_into` was told."""

    @property
    def is_average(self) -> bool:
        """Whether the weights are an average that was saved beside the live ones."""
        return (
            is_named_as_average(self.form, self.trained or ()) and len(list(self.form.find(is_weights))) > 1
        )

    def scalers(self) -> dict[str, Any]:
        return {name: self.form.at(place) for name, place in self.form.places(is_scaler).items()}

    def sets_for(self, model: torch.nn.Module, place: Place | None) -> dict[str | None, Place | None]:
        """Where the weights of each of the model's adapters are, or under None those of the whole model."""
        file = self.weights[0] if self.weights else self.form.path.name
        if not is_adapter_file(file):
            return {None: place}
        # `state_dict` is the adapter at the top, or else the first that has a folder of its own.
        first = str(file).rpartition("/")[0]
        places = {first: place}
        for name in self.form.files:
            folder, _, inside = name.partition("/")
            if inside and folder != first:
                places[folder] = (name,)
        top = self.form.path if self.form.is_folder else self.form.path.parent
        adapters = assigned(model, list(places), top.resolve().name, self.adapter)
        if left_out := [name or "default" for name in places if name not in adapters]:
            warnings.warn(f"the model has no place for the checkpoint's adapters {left_out}", stacklevel=3)
        return {adapter: places[name] for name, adapter in adapters.items()}

    def names_at(self, place: Place | None) -> dict[str, str]:
        """The name in the file of each weight there."""
        if place is None or place in (self.weights, self.trained):
            return self.names
        saved = list(self.form.at(place))
        return dict(zip(plain_names(saved), saved, strict=True))

    def state_dict(self, place: Place | None) -> Any:
        saved = {} if place is None else self.form.at(place)
        if isinstance(saved, ShardedWeights):
            return ShardedWeights(self.form.shards[place[0] if place else ""], self.names_at(place))
        return {name: saved[old] for name, old in self.names_at(place).items()}

    @property
    def versions(self) -> Any:
        """The saved modules' versions, which `load_state_dict` reads. They go by the names in the file."""
        if self.weights is None or any(name != old for name, old in self.names.items()):
            return None
        return module_versions(self.form.at(self.weights))


@dataclasses.dataclass(repr=False)
class Checkpoint:
    """The content of a checkpoint, with tensors on the CPU in their saved dtypes.

    Attributes:
        state_dict: The weights, without the prefixes that `DataParallel` and `torch.compile` add. For shards
            it is a read-only mapping that reads each tensor when it is asked for.
        optimizers: The `state_dict` of each optimizer, by its dotted key in the file.
        schedulers: Likewise for the schedulers.
        extra: Everything else at the top of the file, such as the epoch.
        foreign: The class of each object that was replaced by an inert stand-in, by its dotted key.
        origin: Where in the files each part was, for `write_checkpoint`.
    """

    state_dict: dict[str, Any]
    optimizers: dict[str, Any]
    schedulers: dict[str, Any]
    extra: dict[str, Any]
    foreign: dict[str, str] = dataclasses.field(default_factory=dict)
    origin: Origin | None = None

    def load_into(
        self,
        model: torch.nn.Module,
        optimizer: Optimizers = None,
        scheduler: Scheduler = None,
        *,
        adapter: str | None = None,
        scaler: Scalers = None,
        average: torch.nn.Module | None = None,
    ) -> None:
        """Restore torch objects that were built as for the saved run, ready for `match` and `resume`.

        Nothing is written unless all of them fit. A tied weight may be saved under just one of its names.
        Each adapter from peft goes to its namesake in a peft model, whose base weights stay as they are.

        Args:
            model: Gets the weights.
            optimizer: Gets the optimizer's state. Several go in a dict, under their keys in `optimizers`.
            scheduler: Gets the scheduler's state. Several go in a dict, under their keys in `schedulers`.
            adapter: Which of a peft model's adapters gets `state_dict`, where the folders' names do not say.
            scaler: A `torch.amp.GradScaler`, for the saved one.
            average: An `AveragedModel` or a copy of the model, for the average that was saved beside the
                weights.

        Returns:
            Nothing. The objects are changed in place. Each optimizer also keeps what the checkpoint says
                about its loop, such as the Trainer's clipping, for `resume`.

        Raises:
            CheckpointError: If anything does not fit. The message lists every misfit.
            ValueError: If `adapter` is not one of the model's.
        """
        if self.origin is not None:
            self.origin.adapter = adapter
        problems: list[str] = []
        is_trained = optimizer is not None
        whole_model, adapters = self._weights_for(model, is_for_training=is_trained or average is not None)
        weights = None
        if whole_model is not None:
            versions = None if self.origin is None else self.origin.versions
            weights = fitted_weights(model, whole_model, versions, problems)
        loads = self._fitted_states(model, optimizer, scheduler, problems)
        loads += self._fitted_scalers(scaler, problems)
        if average is not None:
            loads.append((average, self._fitted_average(average, problems)))

        # peft checks an adapter only by loading it, so that has to be undone if anything does not fit.
        with all_or_nothing(ModelState(model, Disk()) if adapters else TensorState([])):
            for name, saved in adapters.items():
                problems += _loaded_adapter(model, name, saved, is_trained)
            if problems:
                raise CheckpointError("the checkpoint does not fit:\n  " + "\n  ".join(problems))

        if weights is not None:
            load_weights(model, weights)
        for target, state in loads:
            target.load_state_dict(state)
        if self.origin is not None:
            for one in by_saved_name("optimizer", optimizer, self.optimizers).values():
                saved_loop(self.origin.form).leave_on(one)

    def _fitted_states(
        self, model: torch.nn.Module, optimizer: Optimizers, scheduler: Scheduler, problems: list[str]
    ) -> list[_Load]:
        """Return each scheduler and optimizer with its state. What does not fit is added to `problems`."""
        loads: list[_Load] = []
        for name, one in by_saved_name("scheduler", scheduler, self.schedulers).items():
            loads.append((one, fitted_scheduler(one, self.schedulers[name], problems)))
        for name, one in by_saved_name("optimizer", optimizer, self.optimizers).items():
            loads.append((one, fitted_optimizer(one, self.optimizers[name], model, problems)))
        if optimizer is not None and self.origin is not None and self.origin.is_average:
            problems.append(
                "the optimizer's state belongs to the live weights, not to their average: leave out key="
            )
        return loads

    def _fitted_scalers(self, scaler: Scalers, problems: list[str]) -> list[_Load]:
        saved = {} if self.origin is None else self.origin.scalers()
        loads: list[_Load] = []
        for name, one in by_saved_name("scaler", scaler, saved).items():
            if not one.is_enabled():
                problems.append(f"the saved loss scale would be lost, since {DISABLED_SCALER}")
            loads.append((one, saved[name]))
        return loads

    def _fitted_average(self, average: torch.nn.Module, problems: list[str]) -> dict[str, Any]:
        if (origin := self.origin) is None:
            raise CheckpointError("only a checkpoint from read_checkpoint has an average")
        place = place_of_average(origin.form, origin.weights, origin.trained)
        names = names_inside(origin.form, place, origin.names)
        weights = {name: origin.form.at(place)[in_file] for name, in_file in names.items()}
        fitted = fitted_weights(inside(average), weights, None, problems)
        if inside(average) is average:
            return fitted
        state = average.state_dict() | {f"module.{name}": x for name, x in fitted.items()}
        if COUNT in state:
            if (count := place_of_count(origin.form, place)) is None:
                problems.append("the average was saved without its n_averaged: load it into average.module")
            else:
                state[COUNT] = origin.form.at(count)
        return state

    def _weights_for(
        self, model: torch.nn.Module, is_for_training: bool
    ) -> tuple[Weights | None, dict[str, Weights]]:
        """Return the weights of the whole model, or else None and those of each of its adapters."""
        origin = self.origin
        if origin is None:
            return self.state_dict, {}
        whole_model = None
        adapters = {}
        chosen = origin.trained if is_for_training else origin.weights
        for adapter, place in origin.sets_for(model, chosen).items():
            # The user may have edited `state_dict`.
            weights = self.state_dict if place == origin.weights else origin.state_dict(place)
            if adapter is None:
                whole_model = weights
            else:
                adapters[adapter] = weights
        return whole_model, adapters

    def __repr__(self) -> str:
        foreign = f", stand-ins for {self.foreign}" if self.foreign else ""
        return (
            f"Checkpoint({len(self.state_dict)} tensors, optimizers={list(self.optimizers)}, "
            f"schedulers={list(self.schedulers)}, extra={list(self.extra)}{foreign})"
        )


def _loaded_adapter(model: torch.nn.Module, name: str, saved: Weights, is_trained: bool) -> list[str]:
    before = list(model.parameters())
    problems = load_adapter(model, name, saved)
    if is_trained and not set(map(id, model.parameters())) <= set(map(id, before)):
        problems.append(
            "peft has cut the adapter to its saved ranks, as AdaLoRA does at the end of its budget, and the "
            "optimizer's state is for the whole: load the weights alone, and make a new optimizer after that"
        )
    return problems


def _sets_in_folder(form: Form) -> dict[str, Place]:
    """Of the adapters in folders of their own, the first counts if there is nothing at the top."""
    sets = form.places(is_weights)
    at_the_top = {key: place for key, place in sets.items() if "/" not in key}
    return at_the_top or dict(itertools.islice(sets.items(), 1))


def _sets_of_weights(form: Form) -> dict[str, Place]:
    """Return the place of each set of weights, by its dotted key."""
    if form.is_folder:
        return _sets_in_folder(form)
    sets = form.places(is_weights)
    names: set[str] = set()
    for place in sets.values():
        names.update(form.at(place))
    # A dict with more than tensors in it counts too, if it has a usual key or the names of another set.
    for key, place in form.places(has_tensors).items():
        is_inside_a_set = any(place[: len(other)] == other for other in sets.values())
        is_alike = key in _USUAL_KEYS or not names.isdisjoint(form.at(place))
        if is_alike and not is_inside_a_set:
            sets[key] = place
    return sets


def _default_key(form: Form, keys: list[str]) -> str:
    """Return the only key, or else the only usual one."""
    usual = []
    if not form.is_folder:
        usual = [key for key in keys if key.split(".")[0] in _USUAL_KEYS]
    candidates = usual or keys
    # A whole module that was pickled under a usual key may be the one that is meant.
    unreadable = [key for key in form.foreign() if key in _USUAL_KEYS]
    if len(candidates) == 1 and (usual or not unreadable):
        return candidates[0]
    others = f", and an object that cannot be read under {unreadable[0]!r}" if unreadable else ""
    raise CheckpointError(
        f"{form.path} is ambiguous: it has weights under {candidates}{others}. Choose with key="
    )


def _chosen_weights(form: Form, sets: dict[str, Place], key: str | None) -> Place:
    if key is None:
        key = _default_key(form, list(sets))
    if key not in sets:
        raise CheckpointError(f"{form.path} has no weights under {key!r}, only under {list(sets)}")
    return sets[key]


def _no_weights(form: Form) -> CheckpointError:
    if foreign := list(form.foreign().values()):
        return CheckpointError(
            f"{form.path} holds no state_dict, but a pickled {foreign[0]}, and loading that would run code. "
            "Save state_dict()s and plain values instead of whole objects."
        )
    content = form.content
    held = f"the keys {list(content)[:8]}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
    return CheckpointError(f"{form.path} holds no state_dict, only {held}")


def _under_prefix(form: Form, saved: list[str], prefix: str) -> list[tuple[str, str]]:
    """Return each name under the prefix, without that, beside the name in the file."""
    if prefix:
        prefix = prefix.rstrip(".") + "."
    if "_orig_mod" in prefix.split("."):
        names = saved
    else:
        names = plain_names(saved, unless_starting_with=prefix or None)
    chosen = []
    for name, in_file in zip(names, saved, strict=True):
        if name.startswith(prefix):
            chosen.append((name.removeprefix(prefix), in_file))
    if saved and not chosen:
        raise CheckpointError(f"no name in {form.path} starts with {prefix!r}; the first is {names[0]!r}")
    return chosen


def _names(form: Form, saved: Iterable[str], prefix: str, ignore: Iterable[str]) -> dict[str, str]:
    """Return the name in the file for each weight that the user has asked for."""
    chosen = _under_prefix(form, list(saved), prefix)
    names = plain_names(name for name, _ in chosen)
    if len(set(names)) < len(names):
        raise CheckpointError(
            f"{form.path} has the same names with and without '_orig_mod.': choose with prefix="
        )
    ignored = Patterns("ignore", ignore)
    found = {}
    for name, (_, in_file) in zip(names, chosen, strict=True):
        if not ignored.find(name):
            found[name] = in_file
    if unused := ignored.unused():
        raise CheckpointError(f"{unused[0]} in {form.path}")
    return found


def _extra(form: Form, used: list[Place]) -> dict[str, Any]:
    """What else is at the top. There is nothing if the top itself is one of the places that are used."""
    if not isinstance(form.content, dict) or not all(used):
        return {}
    rest = {key: x for key, x in form.content.items() if key not in {place[0] for place in used}}
    if form.is_folder:
        return {form.key((name,)): x for name, x in rest.items()}
    return rest


def read_checkpoint(
    path: str | os.PathLike[str], *, key: str | None = None, prefix: str = "", ignore: Iterable[str] = ()
) -> Checkpoint:
    """Read what `torch.save`, safetensors, transformers, accelerate, peft, Lightning or timm wrote.

    No code from a file is run. Foreign objects become inert stand-ins, which `foreign` lists.

    Args:
        path: A file, a folder, or the index of shards.
        key: The dotted key of the weights, if there are several sets or the key is unusual.
        prefix: Keep only the weights under this name, and remove it: "model" for a Lightning module that
            holds its network as `self.model`.
        ignore: Names to leave out, without the prefixes, such as buffers that the model no longer has. As in
            `match`, a name covers everything under it and `*` stands for one part.

    Returns:
        A `Checkpoint`, with the weights, the optimizers' and schedulers' states, and all else in the file.

    Raises:
        CheckpointError: If it is truncated, damaged, foreign or ambiguous, or a shard is missing.
        FileNotFoundError: If there is nothing at `path`.

    Examples:
        >>> torch.save({"model": torch.nn.Linear(2, 3).state_dict(), "epoch": 4}, "run.pt")
        >>> port.read_checkpoint("run.pt")
        Checkpoint(2 tensors, optimizers=[], schedulers=[], extra=['epoch'])
    """
    form = read_form(pathlib.Path(path))
    sets = _sets_of_weights(form)
    optimizers = form.places(is_optimizer)
    schedulers = form.places(is_scheduler)
    if not sets and () not in (*optimizers.values(), *schedulers.values()):
        raise _no_weights(form)
    weights = _chosen_weights(form, sets, key) if sets else None
    trained = weights
    if weights == ("state_dict",) and LIVE_WEIGHTS in sets:
        trained = sets[LIVE_WEIGHTS]
    names = _names(form, () if weights is None else form.at(weights), prefix, ignore)
    origin = Origin(form, weights, trained, names, optimizers, schedulers)
    extra = _extra(form, [weights or (), *optimizers.values(), *schedulers.values()])
    return Checkpoint(
        origin.state_dict(weights),
        {name: form.at(place) for name, place in optimizers.items()},
        {name: form.at(place) for name, place in schedulers.items()},
        extra,
        form.foreign(),
        origin,
    )
