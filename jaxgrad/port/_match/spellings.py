"""The other names that a torch tensor may have in JAX, where a wrapper has changed its own."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

# What DataParallel, torch.compile and peft put before a name.
_WRAPPERS = re.compile(r"^(?:(?:module|_orig_mod|base_model\.model)\.)+|(?<=\.)_orig_mod\.")
_LORA = re.compile(r"(?P<layer>.*?)lora_(?P<factor>[AB])\.(?P<adapter>[^.]+)\.weight")


class Spelling(NamedTuple):
    name: str
    is_transposed_leaf: bool = False
    """It is the leaf's own name, and that has the matrix as (inputs, outputs)."""


def _without_peft(name: str, adapters: list[str]) -> Iterator[Spelling]:
    if ".base_layer." in f".{name}":
        for inner in ("", "base_module."):  # As `nnx.LoRALinear` and `nnx.LoRA` have it.
            yield Spelling(name.replace("base_layer.", inner))
    if len(adapters) != 1:  # A JAX layer has room for only one.
        return
    if found := _LORA.fullmatch(name):
        for inner in ("", "lora."):
            yield Spelling(f"{found['layer']}{inner}lora_{found['factor'].lower()}", is_transposed_leaf=True)
    yield Spelling(re.sub(rf"(\.modules_to_save)?\.{re.escape(adapters[0])}(?=\.|$)", "", name))


def spellings(name: str, adapters: list[str]) -> list[Spelling]:
    """Its own first. `adapters` are the names of the model's, from peft."""
    names = name, _WRAPPERS.sub("", name)
    found = [Spelling(one) for one in names]
    for one in names:
        found += _without_peft(one, adapters)
    return list(dict.fromkeys(found))


def adapters_of(model: torch.nn.Module) -> list[str]:
    found: dict[str, None] = {}
    for module in model.modules():
        for attribute in ("peft_config", "lora_A"):
            if hasattr(table := getattr(module, attribute, None), "keys"):
                found |= dict.fromkeys(table.keys())  # type: ignore[union-attr]
    return list(found)


def is_replaced(name: str) -> bool:
    """peft keeps the original of a layer that it trains whole, and does not run it."""
    return ".original_module." in f".{name}"
