"""Pairing the tensors of a torch module with the leaves of a JAX model.

It has two halves. For `match(model, net, {"fc": "head"})` and the tensor `fc.weight` they do this:

1. `claims` goes by names alone. The rule makes it `head.weight`, and the adapter of a `Linear` says that JAX
   may call that `head.kernel`. There is such a leaf, so the tensor claims it.
2. `joins` goes by shapes. It works out the layout, and which rows of the tensor lie where if several tensors
   have claimed the leaf. The result is the tensor's `Link`.

Problems are collected, and raised together. If tensors and leaves are left over, `alignment` pairs those by
the models' structure, and `advice` turns the pairs into a `rename=`. The models are matched once more with
that, so that the error can say whether it is enough.
"""

from __future__ import annotations

import collections.abc
import math
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from jaxgrad._bridge.adapters import adapter_of, owner
from jaxgrad._bridge.adapters.base import Shape
from jaxgrad._bridge.links import Link
from jaxgrad._bridge.mapping import Mapping
from jaxgrad._bridge.models import JaxModel, Path, Role, jax_model
from jaxgrad._bridge.names import Patterns, join, loose
from jaxgrad._bridge.tensors import named_tensors, require
from jaxgrad.port._match.advice import Advice, advised_layouts, advised_renames, numbers_starred
from jaxgrad.port._match.alignment import Alignment
from jaxgrad.port._match.claims import Claim, Finder
from jaxgrad.port._match.describing import DeclarationOrder, jax_tensor, torch_tensors
from jaxgrad.port._match.error import Leftover, MatchError, match_error
from jaxgrad.port._match.joins import GivenLayout, Joiner, Misfit
from jaxgrad.port._match.renames import Names, Renames
from jaxgrad.port._match.spellings import Spelling, is_replaced, spellings
from jaxgrad.port._match.trees import Tensor, torch_tree, tree_of

if TYPE_CHECKING:
    import torch

Model = TypeVar("Model")


class _Arguments(NamedTuple):
    rename: dict[Any, Names]
    layouts: dict[str, GivenLayout]
    ignore: list[str]
    interleave: dict[str, int]


def _tied_names(model: torch.nn.Module) -> list[list[str]]:
    """The names of each tensor. Two parameters that are one view of one storage are tied as well."""
    groups: dict[object, list[str]] = {}
    for name, tensor in named_tensors(model).items():
        address = 0 if tensor.is_sparse else tensor.data_ptr()
        identity = (address, tensor.shape, tensor.stride()) if address else id(tensor)
        groups.setdefault(identity, []).append(name)
    return list(groups.values())


class _Matcher:
    """One attempt to match two models. Making it finds the `links`, and all the `problems`."""

    def __init__(self, model: torch.nn.Module, flax: JaxModel, arguments: _Arguments) -> None:
        self.model = model
        self.flax = flax
        self.arguments = arguments
        self.renames = Renames(arguments.rename)
        self.ignore = Patterns("ignore", arguments.ignore)
        self.tensors = named_tensors(model)
        self.problems = list[str]()
        self.finder = Finder(model, flax, self.renames, self.problems)
        self.leftovers: dict[str, Leftover] = {}
        """The problems that are about a tensor without a counterpart."""
        self.ignored: list[str] = []
        self.unmatched: list[str] = []
        """The tensors that need a counterpart and have none."""
        self.optional: list[str] = []
        """Unmatched tensors that need no counterpart, but that a hand-written layer may have."""
        self.taken: set[Path | None] = set()
        self.counterparts: dict[str, str] = {}
        """The JAX layer of each torch layer that has tensors."""

        named_claims = list(self._find_claims())
        self.claims = [claim for claim, _ in named_claims]
        self.joiner = Joiner(flax, self.claims, arguments.layouts, arguments.interleave)
        self.links = self._join(named_claims)
        self.unmatched_leaves = self._unmatched_leaves()
        self._report_unmatched_tensors()
        self._report_unmatched_leaves()
        self.layers = self._pair_layers()
        self._report_unused_arguments()

    def _join(self, named_claims: list[tuple[Claim, list[str]]]) -> list[Link]:
        links = []
        for claim, names in named_claims:
            try:
                links.append(Link(tuple(names), self.joiner.pieces(claim), claim.axis))
            except Misfit as misfit:
                self.problems.append(str(misfit))
        return links

    def _report_unused_arguments(self) -> None:
        self.problems += self.renames.patterns.unused() + self.ignore.unused()
        self.problems += [f"rename still has a blank for {key!r}" for key in self.renames.blanks]
        if not self.problems:  # An earlier problem may be why these were never reached.
            self.problems += self.joiner.laid_out.unused() + self.joiner.interleaved.unused()

    def _find_claims(self) -> Iterator[tuple[Claim, list[str]]]:
        """Yield a claim for each tensor that has one, with all its names."""
        saved = self.model.state_dict(keep_vars=True).keys()
        for tied in _tied_names(self.model):
            names = []
            found = []
            for name in tied:
                if self.ignore.find(name):
                    self.ignored.append(name)
                    continue
                names.append(name)
                if claim := self.finder.claim(name, tuple(self.tensors[name].shape)):
                    found.append(claim)
            for claim in found:
                self._note(claim)
                self._check_dtype(claim)
                self._check_tie(found[0], claim)
            if found:
                yield found[0], list(dict.fromkeys([found[0].name, *names]))
            else:
                self._note_unmatched(names, saved)

    def _note_unmatched(self, names: list[str], saved: Collection[str]) -> None:
        """Sort a tensor without a claim by whether it needs one. It has several names if it is tied."""
        needed = []
        for name in names:
            # A buffer that is not saved is computed from the settings.
            if name not in saved or self._is_derived(name):
                if self._stands_for_weight(name):
                    self.optional.append(name)
            elif is_replaced(name):
                self.ignored.append(name)
            else:
                needed.append(name)
        self.unmatched += needed[:1]

    def _is_derived(self, name: str) -> bool:
        layer, rest = owner(self.model, name)
        return adapter_of(self.model.get_submodule(layer)).is_derived(rest)

    def _stands_for_weight(self, name: str) -> bool:
        layer, rest = owner(self.model, name)
        return adapter_of(self.model.get_submodule(layer)).stands_for_weight(rest)

    def _note(self, claim: Claim) -> None:
        """Mark the claim's leaves as taken, and learn from them which JAX layer is the counterpart."""
        layer, _ = owner(self.model, claim.name)
        self.taken.update(claim.paths)
        for spare in adapter_of(self.model.get_submodule(layer)).spares():
            self.taken.add(self.finder.look_up(join(claim.layer, spare)))
        path, target = claim.targets[0]
        depth = target.name.count(".") + 1
        # A shared leaf is in several layers. The one that the claim names is preferred.
        holders = [join(*name.split(".")[:-depth]) for name in self.flax.leaves[path].names]
        named = [holder for holder in holders if loose(holder) == loose(claim.layer)]
        self.counterparts.setdefault(layer, (named or holders)[0])

    def _check_dtype(self, claim: Claim) -> None:
        tensor = self.tensors[claim.name]
        for path in claim.paths:
            dtype = self.finder.values[path].dtype
            loses_imaginary_part = tensor.is_complex() and dtype.kind != "c"
            loses_fractions = tensor.is_floating_point() and dtype.kind in "biu"
            if loses_imaginary_part or loses_fractions:
                self.problems.append(f"{claim.name} is {tensor.dtype}, but {self.flax.name(path)} is {dtype}")

    def _check_tie(self, first: Claim, other: Claim) -> None:
        both = f"{first.name} and {other.name}"
        leaf = self.flax.name(first.paths[0])
        is_same_place = (
            first.renamed.stack == other.renamed.stack and first.renamed.part == other.renamed.part
        )
        if first.paths != other.paths or not is_same_place:
            self.problems.append(
                f"{both} are tied in torch, but {leaf} and {self.flax.name(other.paths[0])} are "
                "two variables in Flax: the tie would be lost"
            )
        elif first.layout and other.layout and first.layout.name != other.layout.name:
            self.problems.append(f"{both} share {leaf}, but need it in two layouts")

    def _unmatched_leaves(self) -> dict[Path, Shape]:
        shapes = {}
        for path, leaf in self.flax.leaves.items():
            if path in self.taken:
                continue
            if self.ignore.find(leaf.names[0]):
                self.ignored.append(leaf.names[0])
            else:
                shapes[path] = np.shape(self.finder.values[path])
        return shapes

    def _report_unmatched_tensors(self) -> None:
        by_size: dict[int, list[str]] = {}
        for path, shape in self.unmatched_leaves.items():
            by_size.setdefault(math.prod(shape), []).append(self.flax.name(path))
        for name in self.unmatched:
            tensor = self.tensors[name]
            problem = f"torch's {name} of shape {tuple(tensor.shape)} has no counterpart in Flax"
            alike = by_size.get(tensor.numel(), [])
            hint = ""
            if alike:
                hint = f"; candidates of that size: {', '.join(alike[:3])}"
            elif self._stands_for_weight(name):
                hint = (
                    "; do not ignore it, since torch computes the layer's weight from it. Give the JAX "
                    "layer the same normalization, or remove torch's before matching"
                )
            self._report_leftover(problem + hint, "torch", owner(self.model, name)[0] or name)

    def _report_unmatched_leaves(self) -> None:
        for path, shape in self.unmatched_leaves.items():
            if self._needs_counterpart(path):
                name = self.flax.name(path)
                problem = f"Flax's {name} of shape {shape} has no counterpart in torch"
                self._report_leftover(problem, "jax", name.rpartition(".")[0] or name)

    def _report_leftover(self, problem: str, side: str, layer: str) -> None:
        self.problems.append(problem)
        self.leftovers[problem] = Leftover(side, layer)

    def _needs_counterpart(self, path: Path) -> bool:
        return self.flax.leaves[path].role is not Role.OTHER and path[-1] != "num_batches_tracked"

    def error(self) -> MatchError:
        """Return the error for the problems, with advice that has been tried."""
        advice = self._advised_renames()
        advice.fitting_layouts = advised_layouts(self.joiner.open_layouts)
        unsettled = self.problems
        if advice.rename or advice.layouts:
            advised = self.arguments._replace(
                rename=self.arguments.rename | advice.rename, layouts=self.arguments.layouts | advice.layouts
            )
            unsettled = _Matcher(self.model, self.flax, advised).problems
        given = [name for name, value in self.arguments._asdict().items() if value]
        return match_error(list(dict.fromkeys(self.problems)), self.leftovers, advice, set(unsettled), given)

    def _leaves_to_pair(self) -> list[Path]:
        """Return the unmatched leaves that one of torch's unmatched tensors might belong to."""
        torch_shapes = {tuple(self.tensors[name].shape) for name in self.unmatched + self.optional}
        if not torch_shapes:
            return []
        paths = []
        for path, shape in self.unmatched_leaves.items():
            # A leaf that needs no counterpart could still be that of one of torch's tensors.
            if self._needs_counterpart(path) or (shape and shape in torch_shapes):
                paths.append(path)
        return paths

    def _doubtful_claims(self) -> list[Claim]:
        """torch's `Sequential` counts its activations, so layers may have matched under wrong numbers."""
        in_lists = {numbers_starred(name) for name in self.unmatched}
        return [x for x in self.claims if x.renamed.pattern is None and numbers_starred(x.name) in in_lists]

    def _advised_renames(self) -> Advice:
        """Return a `rename=` that pairs the unmatched tensors with the unmatched leaves."""
        paths = self._leaves_to_pair()
        if not paths:
            return Advice()
        names = set(self.unmatched)
        for claim in self._doubtful_claims():
            names.add(claim.name)
            paths += claim.paths

        jax_side = []
        for path in dict.fromkeys(paths):
            jax_side.append(jax_tensor(self.flax, self.flax.name(path), np.shape(self.finder.values[path])))
        lone_sizes = {math.prod(leaf.shape) for leaf in jax_side if not leaf.role}
        names.update(name for name in self.optional if self.tensors[name].numel() in lone_sizes)
        torch_side: list[Tensor] = []
        for name, tensor in self.tensors.items():
            if name in names:
                spelling = self._plainest(name)
                torch_side += torch_tensors(self.model, name, spelling, tuple(tensor.shape), lone_sizes)

        declared = DeclarationOrder(self.flax)
        alignment = Alignment(torch_tree(torch_side), tree_of(jax_side, declared), declared)
        matched = [self._plainest(claim.name).name for claim in self.claims if claim.name not in names]
        return advised_renames(alignment, self.renames, matched)

    def _plainest(self, name: str) -> Spelling:
        """Return the name to write a rule for. One under a rule of the user's has to be longer than that."""
        if self.renames(name).pattern is not None:
            return Spelling(name)
        return min(spellings(name, self.finder.adapters), key=lambda spelling: len(spelling.name))

    def _pair_layers(self) -> dict[str, str]:
        """The pairs of layers: those that own paired tensors, and JAX layers that just have the name."""
        objects = {loose(name): name for name, node in self.flax.objects.items() if callable(node)}
        pairs: dict[str, str] = {}
        for name, _ in self.model.named_modules():
            for spelling in spellings(name, []):
                if (key := loose(self.renames(spelling.name).targets[0])) in objects:
                    pairs.setdefault(name, objects[key])
        return pairs | self.counterparts


def match(
    torch_model: torch.nn.Module,
    flax_model: Model,
    rename: collections.abc.Mapping[Any, Names] | None = None,
    *,
    layouts: collections.abc.Mapping[str, GivenLayout] | None = None,
    ignore: Iterable[str] = (),
    interleave: collections.abc.Mapping[str, int] | None = None,
) -> Mapping[Model]:
    """Pair every parameter and buffer of a torch module with its counterpart in JAX. Nothing is written.

    Layers pair by their dotted names, and the type of the torch layer decides the layout. In the keys below,
    a name covers everything under it and `*` stands for one part. What `DataParallel`, `torch.compile` and
    peft add to a name may be left out.

    Args:
        torch_model: A `torch.nn.Module`. It may be on the meta device.
        flax_model: An `nnx.Module`, Linen variables, or any other pytree, such as an Equinox model. If that
            has a state, pass `(model, state)`.
        rename: The JAX names of torch's layers or tensors, such as `{"features.0": "conv"}`. A tuple of JAX
            names splits a layer along its outputs, and a tuple of torch names fuses several. A `*` that the
            JAX name lacks stacks the layers along a new first axis: `{"blocks.*": "blocks"}`.
        layouts: For a weight that the types do not settle: "same", "transpose", "conv", "flipped_conv", or
            a function that rearranges torch's array into JAX's, such as `after_flatten(channels)`.
        ignore: Names on either side that have no counterpart.
        interleave: For a fused layer whose parts take turns head by head: its number of heads.

    Returns:
        A `Mapping`, which copies weights in either direction and is what `resume` and the checks take.
            Printing it lists the pairs.

    Raises:
        MatchError: If the models do not pair up. It opens with what to do, and ends with arguments to paste.
            Its `problems` list everything that is unmatched or ambiguous.
        TypeError: If a model is of the wrong kind, or `rename` has something other than names.

    Examples:
        >>> port.match(torch.nn.Linear(2, 3), nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        weight  ->  kernel  transpose
        bias    ->  bias    same
    """
    if not isinstance(torch_model, require().nn.Module):
        raise TypeError(f"torch_model must be a torch.nn.Module, got {type(torch_model).__name__}")
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    arguments = _Arguments(dict(rename or {}), dict(layouts or {}), ignored, dict(interleave or {}))
    matcher = _Matcher(torch_model, jax_model(flax_model), arguments)
    if matcher.problems:
        raise matcher.error()
    return Mapping(
        torch_model, matcher.flax, matcher.links, matcher.layers, list(dict.fromkeys(matcher.ignored))
    )
