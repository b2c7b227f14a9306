"""The first half of `match`: finding, by name alone, the leaves that each torch tensor belongs in."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgrad._bridge.adapters import adapter_of, owner
from jaxgrad._bridge.adapters.base import Along, Convention, InputAxes, JaxSite, Shape, Target, single
from jaxgrad._bridge.layouts import SAME, TRANSPOSE, Layout
from jaxgrad._bridge.models import JaxModel, Path
from jaxgrad._bridge.names import join, loose
from jaxgrad.port._match.renames import Renamed, Renames
from jaxgrad.port._match.spellings import Spelling, adapters_of, spellings

if TYPE_CHECKING:
    import torch


@dataclasses.dataclass
class Claim:
    """A torch tensor with the leaves that its name leads to."""

    name: str
    shape: Shape
    axis: int
    is_matrix: bool
    renamed: Renamed
    layer: str
    """The JAX name of its layer, or of the first if it is split."""
    targets: list[tuple[Path, Target]]
    layout: Layout | None
    input_axes: InputAxes | None
    choices: tuple[Layout, ...]
    along: Along | None
    """For a vector that broadcasts against another tensor, as `weight_g` does: that tensor's full name."""

    @property
    def paths(self) -> list[Path]:
        return [path for path, _ in self.targets]

    def is_added_to(self, leaf: Path) -> bool:
        return any(path == leaf and target.is_added for path, target in self.targets)


class Finder:
    def __init__(self, model: torch.nn.Module, flax: JaxModel, renames: Renames, problems: list[str]) -> None:
        self.model = model
        self.flax = flax
        self.renames = renames
        self.problems = problems
        self.values = flax.values()
        self.adapters = adapters_of(model)
        self._spellings: dict[str, dict[str, Path]] = {}
        for path, leaf in flax.leaves.items():
            for name in leaf.names:
                self._spellings.setdefault(loose(name), {})[name] = path
        self._objects = {loose(name): node for name, node in flax.objects.items()} | flax.objects

    def look_up(self, name: str) -> Path | None:
        found = self._spellings.get(loose(name), {})
        if name in found:
            return found[name]
        if len(set(found.values())) > 1:
            self.problems.append(f"{name} could be any of {', '.join(found)} in Flax: say which with rename=")
        return next(iter(found.values()), None)

    def _site(self, base: str) -> JaxSite:
        def shape(leaf: str) -> Shape | None:
            path = self.look_up(join(base, leaf))
            return None if path is None else np.shape(self.values[path])

        def holder(leaf: str) -> Any:
            parent = join(base, leaf).rpartition(".")[0]
            return self._objects.get(parent, self._objects.get(loose(parent)))

        return JaxSite(shape, holder, self.flax.is_haiku)

    def _options(
        self, layer: torch.nn.Module, tensor: str, target: str, is_whole: bool
    ) -> tuple[str, list[Convention]]:
        """The JAX layer's name, and where in it the tensor may be."""
        if not is_whole:
            base = target.removesuffix(tensor).rstrip(".")
            return base, adapter_of(layer).conventions(layer, tensor, self._site(base))
        base, _, last = target.rpartition(".")
        options = adapter_of(layer).conventions(layer, tensor, self._site(base))

        def named(name: str) -> list[Convention]:
            return [option for option in options if [t.name for t in option.targets] == [name]]

        if named(last):
            return base, named(last)
        for option in named(tensor):
            if option.choices or option.along:  # Its layout follows from shapes, and not from its name.
                return base, [option._replace(targets=(Target(last),))]
        # Under a name that no convention has, the layout is known only if the tensor is never rearranged.
        is_plain = last != "kernel" and all(option.layout is SAME for option in named(tensor))
        return base, [single(last, SAME if is_plain else None)]

    def _first_present(self, base: str, options: list[Convention]) -> tuple[Convention, list[Path]] | None:
        """The first convention of which the JAX layer has every leaf, with their paths."""
        for option in options:
            paths = [self.look_up(join(base, target.name)) for target in option.targets]
            present = [path for path in paths if path is not None]
            if len(present) == len(paths):
                return option, present
        return None

    def _claim(
        self, name: str, shape: Shape, layer: torch.nn.Module, tensor: str, renamed: Renamed
    ) -> Claim | None:
        targets: list[tuple[Path, Target]] = []
        bases = []
        option = single("")
        for target in renamed.targets:
            base, options = self._options(layer, tensor, target, renamed.is_whole)
            found = self._first_present(base, options)
            if found is None:
                return None
            option, paths = found
            if option.refusal:
                self.problems.append(f"{name}: {option.refusal}")
            targets += zip(paths, option.targets, strict=True)
            bases.append(base)
        adapter = adapter_of(layer)
        axis = adapter.output_axis(layer, tensor)
        is_matrix = adapter.is_matrix(layer, tensor)
        along = option.along
        if along is not None:
            along = along._replace(tensor=name.removesuffix(tensor) + along.tensor)
        return Claim(
            name=name,
            shape=shape,
            axis=axis,
            is_matrix=is_matrix,
            renamed=renamed,
            layer=bases[0],
            targets=targets,
            layout=option.layout,
            input_axes=option.input_axes,
            choices=option.choices,
            along=along,
        )

    def _claim_as(self, name: str, shape: Shape, spelling: Spelling) -> Claim | None:
        layer_name, tensor = owner(self.model, name)
        layer = self.model.get_submodule(layer_name)
        renamed = self.renames(spelling.name)
        if alias := adapter_of(layer).alias(tensor):
            by_alias = self.renames(spelling.name.removesuffix(tensor) + join(*alias))
            if by_alias.pattern != renamed.pattern and not renamed.is_whole:
                tensor = alias[1]
                renamed = by_alias
        options = [renamed]
        if stacked := self.renames.then_stacked(renamed):
            options.append(stacked)
        for option in options:
            if spelling.is_transposed_leaf:
                option = option._replace(is_whole=True)
            if found := self._claim(name, shape, layer, tensor, option):
                return dataclasses.replace(found, layout=TRANSPOSE) if spelling.is_transposed_leaf else found
        return None

    def claim(self, name: str, shape: Shape) -> Claim | None:
        """Return the claim under the first of the tensor's spellings that leads to leaves."""
        for spelling in spellings(name, self.adapters):
            if found := self._claim_as(name, shape, spelling):
                return found
        return None
