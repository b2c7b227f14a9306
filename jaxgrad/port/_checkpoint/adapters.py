"""peft's adapters: which of a model's each saved one is. peft itself names, loads and saves their tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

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
    """For each saved adapter that the model has, its name there.

    peft puts the adapter "default" at the top of `folder`, and each other one into a folder with its name.
    """
    own = list(getattr(model, "peft_config", ()))
    if not own:
        raise CheckpointError(
            "it is an adapter from peft: load it into peft.get_peft_model(base_model, config)"
        )
    if told is not None and told not in own:
        raise ValueError(f"adapter must be one of the model's, which are {own}, got {told!r}")
    first = saved[0]
    found = {name: name for name in saved if name in own and name != told}
    free = [name for name in own if name not in found]
    is_alone = len(saved) == 1
    if told is not None:
        found[first] = told
    elif first != AT_THE_TOP:
        if not found:
            raise _unclear(own)
    elif is_alone and folder in own:
        found[first] = folder
    elif len(own) == 1 and free:
        if not is_alone and free != ["default"]:
            raise _unclear(own)
        found[first] = free[0]
    elif "default" in free and (not is_alone or _active(model) == ["default"]):
        found[first] = "default"
    elif not found:
        raise _unclear(own)
    return found


def _active(model: Any) -> list[str]:
    """peft's models have a property for this, and those of transformers a method."""
    active = getattr(model, "active_adapters", ())
    return list(active() if callable(active) else active)


def _prefix(model: torch.nn.Module, saved: Collection[str]) -> str:
    """transformers saves an adapter of its own under the names that it would have in a peft model."""
    is_prefixed = any(name.startswith(_IN_PEFT) for name in saved)
    return _IN_PEFT if is_prefixed and has_own_adapters(getattr(model, "_orig_mod", model)) else ""


def _unclear(own: list[str]) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint does not say which of the model's adapters {own} it is: pass adapter="
    )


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


def _differences(saved: Mapping[str, torch.Tensor], now: Mapping[str, torch.Tensor]) -> Iterator[str]:
    yield from (f"{name} is not in the checkpoint" for name in now if name not in saved)
    for name, tensor in saved.items():
        if name not in now:
            yield f"{name} is not in the model"
        elif now[name].shape != tensor.shape:
            yield f"{name} has shape {tuple(tensor.shape)}, but {tuple(now[name].shape)} in the model"
        elif not now[name].allclose(tensor.to(now[name]), rtol=0, atol=0, equal_nan=True):
            yield (
                f"{name} is only what the saved model computed, and not the weights that it was computed "
                "from, so training cannot go on: make the model with inference_mode=True"
            )


def load_adapter(model: torch.nn.Module, adapter: str, saved: Mapping[str, torch.Tensor]) -> list[str]:
    """Return what is wrong. The model is then left half written, for the caller to restore."""
    saved = dict(saved)
    prefix = _prefix(model, saved)
    own = {name.removeprefix(prefix): tensor for name, tensor in saved.items()}
    problems = []
    try:
        require("peft").set_peft_model_state_dict(
            getattr(model, "_orig_mod", model), own, adapter_name=adapter
        )
    except (RuntimeError, KeyError, ValueError) as error:
        problems = [f"peft cannot load it: {error}"]
    # peft passes over names that it does not know, so only saving again shows that all have arrived.
    differences = list(_differences(saved, saved_form(model, adapter, saved)))
    return [x for x in differences if "computed" not in x] + problems if problems else differences
