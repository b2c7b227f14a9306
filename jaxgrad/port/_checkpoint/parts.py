"""Which of a checkpoint's states each of the user's objects is for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from jaxgrad._bridge.loops import unwrapped
from jaxgrad.port._checkpoint.files import CheckpointError
from jaxgrad.port._checkpoint.forms import Form, Place, is_weights

if TYPE_CHECKING:
    import torch

# Each is one object, or several under their saved names.
Optimizers: TypeAlias = "torch.optim.Optimizer | Mapping[str, torch.optim.Optimizer] | None"
Scalers: TypeAlias = "torch.amp.GradScaler | Mapping[str, torch.amp.GradScaler] | None"

_AVERAGE_WORDS = {"ema", "swa", "average", "averaged", "avg"}
COUNT = "n_averaged"
LIGHTNINGS_COUNT = ("averaging_state", COUNT)


def by_saved_name(kind: str, given: object, states: Mapping[str, object]) -> dict[str, Any]:
    """`given` is None, one object for the only state, or several under their saved names."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        if len(states) != 1:
            hint = f" ({', '.join(states)}): pass a dict with one for each of these names" if states else ""
            raise CheckpointError(f"the checkpoint has {len(states)} {kind}s{hint}")
        given = dict.fromkeys(states, given)
    for name in given:
        if name not in states:
            raise CheckpointError(f"the checkpoint has no {kind} under {name!r}, only under {list(states)}")
    return {name: unwrapped(thing) for name, thing in given.items()}


def is_scaler(node: object) -> bool:
    return isinstance(node, dict) and {"scale", "growth_factor", "_growth_tracker"} <= node.keys()


def is_named_as_average(form: Form, place: Place) -> bool:
    return not _AVERAGE_WORDS.isdisjoint(re.split("[._]", form.key(place).lower()))


def place_of_average(form: Form, weights: Place | None, trained: Place | None) -> Place:
    """Return where the average of the weights is.

    `weights` are those that were read. They are the average if others, the `trained` ones, are beside them.
    """
    if weights is not None and weights != trained:
        return weights
    others = [place for place in form.find(is_weights) if place != trained]
    found = [place for place in others if COUNT in form.at(place) or is_named_as_average(form, place)]
    if len(found) != 1:
        listed = f": {[form.key(place) for place in found]}" if found else ""
        raise CheckpointError(f"the checkpoint has {len(found)} averages of the weights{listed}")
    return found[0]


def inside(average: torch.nn.Module) -> torch.nn.Module:
    """The copy of the model that an `AveragedModel`, or one of timm's, holds."""
    return getattr(average, "module", average)


def names_inside(form: Form, place: Place, of_the_model: dict[str, str]) -> dict[str, str]:
    """For each of the average's weights its name in the file. `of_the_model` has those of the model's."""
    saved = form.at(place)
    found = {}
    for name, in_file in of_the_model.items():
        spellings = [x for x in (in_file, f"module.{in_file}", name, f"module.{name}") if x in saved]
        if not spellings:
            raise CheckpointError(f"the average under {form.key(place)!r} has no {name}")
        found[name] = spellings[0]
    return found


def place_of_count(form: Form, place: Place) -> Place | None:
    """Return where the checkpoint says how often the average has taken the weights."""
    if COUNT in form.at(place):
        return (*place, COUNT)
    outer, inner = LIGHTNINGS_COUNT
    return LIGHTNINGS_COUNT if inner in form.content.get(outer, ()) else None
