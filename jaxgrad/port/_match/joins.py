"""The second half of `match`: which rows go where, and whether every leaf is filled exactly once."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxgrad._bridge import layouts
from jaxgrad._bridge.adapters.base import Shape
from jaxgrad._bridge.layouts import SAME, TRANSPOSE, Layout
from jaxgrad._bridge.links import Piece, Rows, count
from jaxgrad._bridge.models import JaxModel, Path
from jaxgrad._bridge.names import Patterns
from jaxgrad._checks import check_count
from jaxgrad.port._match.claims import Claim

GivenLayout = str | Callable[[Any], Any]


class Misfit(Exception):
    """Becomes one line of a `MatchError`."""


def _runs(sizes: Sequence[int], heads: int, part: int) -> tuple[range, ...]:
    """The rows of one part, where the parts take turns once for each head."""
    if any(size % heads for size in sizes):
        raise Misfit(f"parts of {list(sizes)} outputs cannot be interleaved over {heads} heads")
    start = sum(sizes[:part]) // heads
    length = sizes[part] // heads
    period = sum(sizes) // heads
    return tuple(range(head * period + start, head * period + start + length) for head in range(heads))


def _with_rows(claim: Claim, rows: int) -> Shape:
    return (*claim.shape[: claim.axis], rows, *claim.shape[claim.axis + 1 :])


def _in_layout(layout: Layout, shape: Shape) -> Shape | None:
    try:
        return layout.to_flax(np.empty(shape, "V0")).shape  # Elements of no bytes take no memory.
    except (ValueError, IndexError):
        return None


class Joiner:
    def __init__(
        self,
        flax: JaxModel,
        claims: Sequence[Claim],
        given: Mapping[str, GivenLayout],
        heads: Mapping[str, int],
    ) -> None:
        for key, number in heads.items():
            check_count(f"interleave[{key!r}]", number)
        self.flax = flax
        self.given = given
        self.heads = heads
        self.open_layouts: dict[str, list[str]] = {}
        """For each weight whose layout nothing says, those that fit its shape."""
        self._numbers: dict[Path, list[dict[int, int]]] = {}
        self.laid_out = Patterns("layouts", given)
        self.interleaved = Patterns("interleave", heads)
        self.shapes = {path: np.shape(value) for path, value in flax.values().items()}
        self.sharing: dict[Path, dict[tuple[int, ...], list[Claim]]] = collections.defaultdict(dict)
        """For each leaf, and each place in its stack, the tensors that go there."""
        for claim in claims:
            for path in dict.fromkeys(claim.paths):
                self.sharing[path].setdefault(claim.renamed.stack, []).append(claim)

    def pieces(self, claim: Claim) -> tuple[Piece, ...]:
        pieces = []
        for (path, target), rows in zip(claim.targets, self._rows(claim), strict=True):
            into, joined = self._place(claim, path, rows, target.into)
            layout = self._layout(claim, path, joined)
            at = self._at(claim, path, layout, joined)
            pieces.append(Piece(path, layout, rows, into, at, target.is_added))
        return tuple(pieces)

    def _heads(self, *names: str) -> int:
        found = next(filter(None, map(self.interleaved.find, names)), None)
        return self.heads[found.pattern] if found else 1

    def _rows(self, claim: Claim) -> list[Rows]:
        """A split tensor's parts are as large as their leaves."""
        if len(claim.renamed.targets) == 1:
            return [target.rows for _, target in claim.targets]
        if len(claim.targets) != len(claim.renamed.targets) or not claim.shape:
            raise Misfit(f"{claim.name} cannot be split along its outputs")
        per_row = math.prod(_with_rows(claim, 1))
        sizes = [math.prod(self.shapes[path]) // len(self.sharing[path]) // per_row for path in claim.paths]
        if sum(sizes) != claim.shape[claim.axis]:
            raise Misfit(
                f"{claim.name} has {claim.shape[claim.axis]} outputs, but "
                f"{', '.join(map(self.flax.name, claim.paths))} have room for {sizes}"
            )
        return [_runs(sizes, self._heads(claim.name), part) for part in range(len(sizes))]

    def _place(self, claim: Claim, path: Path, rows: Rows, into: Rows) -> tuple[Rows, Shape]:
        """Where the tensor's rows go among those that are joined in the leaf, and the shape of them all."""
        holders = [other for other in self.sharing[path][claim.renamed.stack] if not other.is_added_to(path)]
        holders.sort(key=lambda other: other.renamed.part)
        parts = [other.renamed.part for other in holders]
        if len(set(parts)) < len(parts) or len({part.total for part in parts}) > 1:
            first = holders[0].name
            second = holders[1].name
            raise Misfit(
                f"{first} and {second} are two tensors in torch, but both map to {self.flax.name(path)}"
            )
        if not holders or len(holders) < parts[0].total:
            raise Misfit(
                f"{claim.name} fills only a part of {self.flax.name(path)}: the other parts are missing"
            )
        if len(holders) == 1:
            if rows is None or into is not None:
                return into, claim.shape
            return None, _with_rows(claim, count(rows))
        differ_only_in_rows = all(_with_rows(other, 0) == _with_rows(claim, 0) for other in holders)
        if rows is not None or not claim.shape or not differ_only_in_rows:
            shapes = ", ".join(f"{other.name} of shape {other.shape}" for other in holders)
            raise Misfit(f"{shapes} cannot be fused along their outputs")
        sizes = [other.shape[other.axis] for other in holders]
        heads = self._heads(*(other.name for other in holders), self.flax.name(path))
        return _runs(sizes, heads, claim.renamed.part.number), _with_rows(claim, sum(sizes))

    def _with_heads(self, claim: Claim, path: Path, shape: Shape) -> Layout | None:
        """For the kernel or the bias of a `LinearGeneral` or an `Einsum`."""
        leaf = self.shapes[path]
        if len(self.sharing[path]) > 1 or (claim.renamed.stack and leaf[:1] == (1,)):
            leaf = leaf[len(claim.renamed.stack) :]
        if claim.input_axes is None or math.prod(leaf) != math.prod(shape):
            return None
        order = claim.input_axes.order or tuple(range(len(leaf)))
        if len(order) != len(leaf) or (len(leaf) <= len(shape) and order == tuple(sorted(order))):
            return None
        split = tuple(leaf[axis] for axis in order)
        numbers = [claim.input_axes.number] if claim.input_axes.order else range(1, len(split))
        if len(shape) == 2 and not any(math.prod(split[:number]) == shape[1] for number in numbers):
            return None
        return layouts.split_axes(shape, split, tuple(np.argsort(order).tolist()))

    def _layout(self, claim: Claim, path: Path, shape: Shape) -> Layout:
        is_open = claim.layout is None and len(shape) > 1
        # Fused tensors are rearranged together, so a layout for one of them is for all.
        fused = [o for o in self.sharing[path][claim.renamed.stack] if o.renamed.part.total > 1] or [claim]
        for found in filter(None, (self.laid_out.find(other.name) for other in fused)):
            if found.rest in ("", "weight") or is_open:
                try:
                    return layouts.given(self.given[found.pattern], shape)
                except (ValueError, TypeError, IndexError) as error:
                    raise Misfit(
                        f"layouts[{found.pattern!r}] does not work for {claim.name} of shape {shape}: {error}"
                    ) from error
        if not is_open:
            return self._with_heads(claim, path, shape) or claim.layout or SAME
        fitting = [x for x in (SAME, TRANSPOSE) if _in_layout(x, shape) == self.shapes[path][-2:]]
        if claim.is_matrix and len(fitting) == 1:
            return fitting[0]
        usual = ("same", "transpose") if len(shape) == 2 else ("conv", "same", "flipped_conv")
        in_jax = self.shapes[path][-len(shape) :]
        self.open_layouts[claim.name] = [x for x in usual if _in_layout(layouts.NAMED[x], shape) == in_jax]
        raise Misfit(
            f"{claim.name}: the layers do not say how it is laid out in Flax. Pass "
            f"layouts={{{claim.name!r}: ...}} with a function or one of "
            f"{', '.join(map(repr, layouts.NAMED))}"
        )

    def _stack_numbers(self, path: Path) -> list[dict[int, int]]:
        """For each axis of the leaf's stack, the index that each of torch's numbers has there."""
        if path not in self._numbers:
            places = self.sharing[path]
            if len({len(place) for place in places}) > 1:
                raise Misfit(f"{self.flax.name(path)} gets both stacked tensors and others")
            axes = (sorted(set(axis)) for axis in zip(*places, strict=True))
            self._numbers[path] = [{number: i for i, number in enumerate(axis)} for axis in axes]
        return self._numbers[path]

    def _at(self, claim: Claim, path: Path, layout: Layout, joined: Shape) -> tuple[int, ...]:
        """The place in the stack, once the leaf is known to have the right shape."""
        places = self.sharing[path]
        shape = _in_layout(layout, joined)
        if len(places) == 1 and shape == self.shapes[path]:
            return ()
        numbers = self._stack_numbers(path)
        stack = tuple(map(len, numbers))
        if shape is None or stack + shape != self.shapes[path] or math.prod(stack) != len(places):
            stacked = f", and is one of {len(places)} to stack" if stack else ""
            raise Misfit(
                f"{claim.name} of shape {claim.shape} becomes {shape or ()} in the layout "
                f"{layout.name!r}{stacked}, but {self.flax.name(path)} has shape {self.shapes[path]}"
            )
        return tuple(axis[number] for axis, number in zip(numbers, claim.renamed.stack, strict=True))
