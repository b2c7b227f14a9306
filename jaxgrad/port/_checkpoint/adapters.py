"""peft's adapters: which of a model's each saved one is. peft itself names, loads and saves their tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from jaxgrad._bridge.tensors import require
from jaxgrad._bridge.transformers_internals import has_own_adapters
from jaxgrad.port._checkpoint.files import CheckpointError
from jaxgrad.port._checkpoint.weights import plain_names

if TYPE_CHECKING:
    import torch

_IN_PEFT = "base_model.model."
AT_THE_TOP = ""
"""The name of the saved adapter that has no folder of its own."""


def assigned(model: torch.nn.Module, saved: list[str], folder: str, told: str | None) -> dict[str, str]:
    """Return, for each saved adapter that the model has, its name there.

    peft puts the adapter "default" at the top of the checkpoint, and each other one into a folder with its
    name. So an adapter in a folder goes to its namesake, and only the one at the top needs working out.

    Args:
        model: The peft model.
        saved: The saved adapters, by the names of their folders. The first is the checkpoint's `state_dict`.
        folder: The name of the checkpoint's own folder.
        told: The user's `adapter=`, which is where the first one goes.
    """
    in_model = list(getattr(model, "peft_config", ()))
    if not in_model:
        raise CheckpointError(
            "it is an adapter from peft: load it into peft.get_peft_model(base_model, config)"
        )
    if told is not None and told not in in_model:
        raise ValueError(f"adapter must be one of the model's, which are {in_model}, got {told!r}")
    found = {name: name for name in saved if name in in_model and name != told}
    first = saved[0]
    if told is not None:
        found[first] = told
    elif first == AT_THE_TOP:
        name = _name_at_the_top(model, in_model, saved, folder)
        if name is not None:
            found[first] = name
    if not found:
        raise CheckpointError(
            f"the checkpoint does not say which of the model's adapters {in_model} it is: pass adapter="
        )
    return found


def _name_at_the_top(
    model: torch.nn.Module, in_model: list[str], saved: list[str], folder: str
) -> str | None:
    """Return which of the model's adapters is the one at the top, or None if nothing shows that."""
    if len(saved) > 1:
        # The checkpoint has all of a model's adapters, so this is the one that peft puts there.
        return "default" if "default" in in_model and "default" not in saved else None
    if folder in in_model:  # The user has read the folder of a named adapter.
        return folder
    if len(in_model) == 1:
        return in_model[0]
    if "default" in in_model and _active(model) == ["default"]:
        return "default"
    return None


def _active(model: torch.nn.Module) -> list[str]:
    """peft's models have a property for this, and those of transformers a method."""
    active = getattr(model, "active_adapters", ())
    return list(active() if callable(active) else active)


def _prefix(model: torch.nn.Module, saved: Collection[str]) -> str:
    """transformers saves an adapter of its own under the names that it would have in a peft model."""
    is_prefixed = any(name.startswith(_IN_PEFT) for name in saved)
    return _IN_PEFT if is_prefixed and has_own_adapters(getattr(model, "_orig_mod", model)) else ""


def saved_form(model: torch.nn.Module, adapter: str, saved: Collection[str]) -> dict[str, torch.Tensor]:
    """What peft would save.

    `saved` are the names in a file, which may have the base model's embeddings too.
    """
    peft = require("peft")
    found = peft.get_peft_model_state_dict(
        model, adapter_name=adapter, save_embedding_layers=False, unwrap_compiled=True
    )
    own = getattr(model, "_orig_mod", model).state_dict()
    prefix = _prefix(model, saved)
    names = [name.removeprefix(prefix) for name in saved]
    found |= {name: own[name] for name in names if name not in found and name in own}
    return {prefix + name: tensor for name, tensor in zip(plain_names(found), found.values(), strict=True)}


def _misfits(saved: Mapping[str, torch.Tensor], loaded: Mapping[str, torch.Tensor]) -> Iterator[str]:
    for name in loaded:
        if name not in saved:
            yield f"{name} is not in the checkpoint"
    for name, tensor in saved.items():
        if name not in loaded:
            yield f"{name} is not in the model"
        elif loaded[name].shape != tensor.shape:
            yield f"{name} has shape {tuple(tensor.shape)}, but {tuple(loaded[name].shape)} in the model"


def _not_restored(saved: Mapping[str, torch.Tensor], loaded: Mapping[str, torch.Tensor]) -> Iterator[str]:
    for name, tensor in saved.items():
        if name not in loaded or loaded[name].shape != tensor.shape:
            continue
        if not loaded[name].allclose(tensor.to(loaded[name]), rtol=0, atol=0, equal_nan=True):
            yield (
                f"{name} is only what the saved model computed, and not the weights that it was computed "
                "from, so training cannot go on: make the model with inference_mode=True"
            )


def load_adapter(model: torch.nn.Module, adapter: str, saved: Mapping[str, torch.Tensor]) -> list[str]:
    """Return what is wrong. The model is then left half written, for the caller to restore."""
    saved = dict(saved)
    prefix = _prefix(model, saved)
    own = {name.removeprefix(prefix): tensor for name, tensor in saved.items()}
    try:
        require("peft").set_peft_model_state_dict(
            getattr(model, "_orig_mod", model), own, adapter_name=adapter
        )
    except (RuntimeError, KeyError, ValueError):
        misfits = list(_misfits(saved, saved_form(model, adapter, saved)))
        return misfits or ["peft cannot load it: make the model with the saved adapter_config.json"]
    # peft passes over names that it does not know, so only saving again shows that all have arrived.
    loaded = saved_form(model, adapter, saved)
    return [*_misfits(saved, loaded), *_not_restored(saved, loaded)]
