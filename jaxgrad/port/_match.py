"""Pairing the tensors of a torch module with the leaves of a Flax model."""

import collections.abc
import difflib
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxgrad._bridge.tensors import require
from jaxgrad.port import _layouts
from jaxgrad.port._flax import FlaxModel, Path
from jaxgrad.port._layers import Convention, conventions, owner
from jaxgrad.port._layouts import Layout
from jaxgrad.port._mapping import Link, Mapping, named_tensors
from jaxgrad.port._names import Patterns, join, loose

_NAMED_LAYOUTS = {
    layout.name: layout
    for layout in (_layouts.SAME, _layouts.TRANSPOSE, _layouts.CONV, _layouts.flipped_conv(1))
}


class MatchError(ValueError):
    """Two models do not pair up. `problems` lists every reason."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return "the models do not match:\n" + "\n".join(f"  - {problem}" for problem in self.problems)


def _tied_names(model: Any) -> list[list[str]]:
    """The names of each tensor. Two parameters that are one view of one storage are tied as well."""
    groups: dict[Any, list[str]] = {}
    for name, tensor in named_tensors(model).items():
        address = 0 if tensor.is_sparse else tensor.data_ptr()
        groups.setdefault((address, tensor.shape, tensor.stride()) if address else id(tensor), []).append(
            name
        )
    return list(groups.values())


class _Matcher:
    def __init__(self, model: Any, flax: FlaxModel, rename: Any, layouts: Any, ignore: Iterable[str]) -> None:
        self.model, self.flax, self.rename, self.layouts = model, flax, rename, layouts
        self.renamed, self.laid_out, self.ignore = (
            Patterns("rename", rename),
            Patterns("layouts", layouts),
            Patterns("ignore", ignore),
        )
        self.tensors, self.values = named_tensors(model), flax.values()
        self.problems: list[str] = []
        self.claimed: dict[Path, str] = {}
        self.spellings: dict[str, dict[str, Path]] = {}
        for path, leaf in flax.leaves.items():
            for name in leaf.names:
                self.spellings.setdefault(loose(name), {})[name] = path

    def flax_name(self, name: str) -> tuple[str, bool]:
        """`name` after renaming, and whether a rule named it in full."""
        if not (found := self.renamed.find(name)):
            return name, False
        pattern, stars, rest = found
        target = self.rename[pattern]
        for star in stars:
            target = target.replace("*", star, 1)
        return join(target, rest), not rest

    def look_up(self, name: str) -> tuple[str, Path] | None:
        found = self.spellings.get(loose(name), {})
        if name in found:
            return name, found[name]
        if len(set(found.values())) > 1:
            self.problems.append(f"{name} could be any of {', '.join(found)} in Flax: say which with rename=")
        return next(iter(found.items()), None)

    def resolve(self, name: str) -> tuple[tuple[Path, ...], Layout | None] | None:
        """The leaves for the torch tensor `name`, and the layout that its layer implies."""
        layer_name, rest = owner(self.model, name)
        target, in_full = self.flax_name(name)
        base = target.rpartition(".")[0] if in_full else target.removesuffix(rest).rstrip(".")
        kernel = self.look_up(join(base, "kernel"))
        twin = kernel and self.flax.objects.get(kernel[0].rpartition(".")[0])
        options = conventions(
            self.model.get_submodule(layer_name), rest, twin, kernel and np.shape(self.values[kernel[1]])
        )
        if in_full:
            last = target.rpartition(".")[2]
            plain = last != "kernel" and all(
                option.layout is _layouts.SAME for option in options if option.names == (rest,)
            )
            options = [o for o in options if o.names == (last,)] or [
                Convention((last,), _layouts.SAME if plain else None)
            ]
        for option in options:
            found = [self.look_up(join(base, part)) for part in option.names]
            if all(found):
                return tuple(pair[1] for pair in found if pair), option.layout
        return None

    def layout(self, name: str, implied: Layout | None, parts: int) -> Layout | None:
        shape = tuple(self.tensors[name].shape)
        if not (found := self.laid_out.find(name)) or found[2] not in ("", "weight"):
            if implied is None and len(shape) > 1:
                self.problems.append(
                    f"{name}: the layers do not say how it is laid out in Flax. Pass "
                    f"layouts={{{name!r}: ...}} "
                    f"with a function or one of {', '.join(map(repr, _NAMED_LAYOUTS))}"
                )
                return None
            return implied or _layouts.SAME
        given = self.layouts[found[0]]
        try:
            if not callable(given) and given not in _NAMED_LAYOUTS:
                raise ValueError(f"it must be a function or one of {', '.join(map(repr, _NAMED_LAYOUTS))}")
            part = shape if parts == 1 else (shape[0] // parts, *shape[1:])
            return _layouts.from_function(given, part) if callable(given) else _NAMED_LAYOUTS[given]
        except (ValueError, TypeError, IndexError) as error:
            self.problems.append(f"layouts[{found[0]!r}] does not work for {name} of shape {shape}: {error}")
            return None

    def link(self, names: list[str], resolved: dict[str, Any]) -> Link | None:
        (name, (paths, implied)), *others = resolved.items()
        for other, (other_paths, other_layout) in others:
            if other_paths != paths:
                self.problems.append(
                    f"{name} and {other} are tied in torch, but {self.describe(paths[0])} and "
                    f"{self.describe(other_paths[0])} are two variables in Flax: the tie would be lost"
                )
            elif implied and other_layout and implied.name != other_layout.name:
                self.problems.append(
                    f"{name} and {other} share {self.describe(paths[0])}, but need it in two layouts"
                )
        for path in {path for found, _ in resolved.values() for path in found}:
            if self.claimed.setdefault(path, name) != name:
                self.problems.append(
                    f"{self.claimed[path]} and {name} are two tensors in torch, but both map to "
                    f"{self.describe(path)}"
                )
        if (layout := self.layout(name, implied, len(paths))) is None:
            return None
        link, tensor = Link((name, *(n for n in names if n != name)), paths, layout), self.tensors[name]
        try:
            shapes = [part.shape for part in link.to_flax(np.empty(tuple(tensor.shape), "V0"))]
        except ValueError:
            shapes = [()] * len(paths)
        for path, shape in zip(paths, shapes, strict=True):
            value = self.values[path]
            if shape != np.shape(value):
                self.problems.append(
                    f"{name} of shape {tuple(tensor.shape)} becomes {shape} in the layout {layout.name!r}, "
                    f"but {self.describe(path)} has shape {np.shape(value)}"
                )
            elif (tensor.is_complex(), tensor.is_floating_point()) > (
                value.dtype.kind == "c",
                value.dtype.kind not in "biu",
            ):
                self.problems.append(f"{name} is {tensor.dtype}, but {self.describe(path)} is {value.dtype}")
        return link

    def describe(self, path: Path) -> str:
        return self.flax.leaves[path].names[0]

    def report_unmatched(self, lonely: list[str], spare: list[Path]) -> None:
        for name in lonely:
            tensor = self.tensors[name]
            alike = [
                self.describe(path)
                for path in spare
                if math.prod(np.shape(self.values[path])) == tensor.numel()
            ]
            close = difflib.get_close_matches(name, alike, n=3, cutoff=0)
            hint = (
                f"; of its size are {', '.join(close)}: use rename=" if close else ": use rename= or ignore="
            )
            self.problems.append(
                f"torch's {name} of shape {tuple(tensor.shape)} has no counterpart in Flax{hint}"
            )
        for path in spare:
            if self.flax.leaves[path].kind != "other" and path[-1] != "num_batches_tracked":
                self.problems.append(
                    f"Flax's {self.describe(path)} of shape {np.shape(self.values[path])} has no "
                    "counterpart in torch"
                )

    def layers(self, links: list[Link]) -> dict[str, str]:
        """The pairs of layers: those that own paired tensors, and NNX modules that just have the name."""
        modules = {loose(name): name for name, node in self.flax.objects.items() if callable(node)}
        pairs = {
            name: modules[key]
            for name, _ in self.model.named_modules()
            if (key := loose(self.flax_name(name)[0])) in modules
        }
        for link in links:
            layer, rest = owner(self.model, link.name)
            depth = 2 if link.layout.name == "heads" or "." in rest else 1
            pairs[layer] = ".".join(self.describe(link.paths[0]).split(".")[:-depth])
        return pairs

    def __call__(self) -> Mapping:
        links, lonely, ignored = [], [], []
        saved = self.model.state_dict(keep_vars=True).keys()
        for names in _tied_names(self.model):
            ignored += [name for name in names if self.ignore.find(name)]
            names = [name for name in names if name not in ignored]
            resolved = {name: found for name in names if (found := self.resolve(name))}
            if resolved and (link := self.link(names, resolved)):
                links.append(link)
            elif not resolved:
                lonely += [
                    name for name in names if name in saved and not name.endswith("num_batches_tracked")
                ][:1]
        spare = [path for path in self.flax.leaves if path not in self.claimed]
        ignored += [self.describe(path) for path in spare if self.ignore.find(self.describe(path))]
        self.report_unmatched(lonely, [path for path in spare if self.describe(path) not in ignored])
        layers = self.layers(links)
        self.problems += self.renamed.unused() + self.ignore.unused()
        if problems := self.problems or self.laid_out.unused():
            raise MatchError(list(dict.fromkeys(problems)))
        return Mapping(self.model, self.flax, links, layers, list(dict.fromkeys(ignored)))


def match(
    torch_model: Any,
    flax_model: Any,
    rename: collections.abc.Mapping[str, str] | None = None,
    *,
    layouts: collections.abc.Mapping[str, str | Callable[[Any], Any]] | None = None,
    ignore: Iterable[str] = (),
) -> Mapping:
    """Pair every parameter and buffer of a torch module with its counterpart in Flax. Nothing is written.

    Layers pair by their dotted names, and the type of the torch layer decides the layout. In the keys below,
    a name covers everything under it and `*` stands for one part.

    Args:
        torch_model: A `torch.nn.Module`. It may be on the meta device.
        flax_model: An `nnx.Module`, or Linen variables.
        rename: The Flax names of torch's layers or tensors, such as `{"features.0": "conv"}`.
        layouts: For a weight that the types do not settle: "same", "transpose", "conv", "flipped_conv", or
            a function that rearranges torch's array into Flax's, such as `after_flatten(channels)`.
        ignore: Names on either side that have no counterpart.

    Raises:
        MatchError: It lists everything that is unmatched or ambiguous.

    Examples:
        >>> port.match(torch.nn.Linear(2, 3), nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        weight  ->  kernel  transpose
        bias    ->  bias    same
    """
    if not isinstance(torch_model, require().nn.Module):
        raise TypeError(f"torch_model must be a torch.nn.Module, got {type(torch_model).__name__}")
    return _Matcher(torch_model, FlaxModel(flax_model), rename or {}, layouts or {}, ignore)()
