"""peft's adapters: which of a model's each saved one is, and the names of its tensors."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from jaxgrad.port._checkpoint.files import CheckpointError

if TYPE_CHECKING:
    import torch

AT_THE_TOP = ""
"""The name of the saved adapter that has no folder of its own."""


def without_adapter(name: str, adapter: str) -> str:
    """A tensor's name as peft saves it. One that is not this adapter's stays as it is."""
    own = re.escape(adapter)
    return re.sub(rf"(?:\.modules_to_save)?\.{own}(?=\.|$)(?:(?<=vector\.{own})\.weight)?", "", name)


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
    found = {name: name for name in saved if name in own and name != told}
    free = [name for name in own if name not in found]
    is_alone = saved == [AT_THE_TOP]
    if told is not None:
        found[AT_THE_TOP] = told
    elif is_alone and folder in own:
        found[AT_THE_TOP] = folder
    elif len(own) == 1 and free:
        if not is_alone and free != ["default"]:
            raise _unclear(own)
        found[AT_THE_TOP] = free[0]
    elif "default" in free and (not is_alone or getattr(model, "active_adapter", None) == "default"):
        found[AT_THE_TOP] = "default"
    elif not found:
        raise _unclear(own)
    return found


def _unclear(own: list[str]) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint does not say which of the model's adapters {own} it is: pass adapter="
    )
