"""The second half of `match`: which rows go where, and whether every leaf is filled exactly once.

For each leaf that a tensor has claimed, a `Joiner` answers four questions, which make a `Piece`:

1. `_rows`: which of the tensor's rows go to this leaf? A `qkv` that is split gives each leaf a third.
2. `_place`: where do they lie among the leaf's rows? A `k` that is fused lies between `q` and `v`.
3. `_layout`: how is the joined tensor rearranged? A `Linear`'s weight is transposed.
4. `_at`: where is it in the leaf's stack of layers? This also checks the leaf's shape.
"""

import collections
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxgrad._bridge import layouts
from jaxgrad._bridge.adapters.base import Along, Shape
from jaxgrad._bridge.layouts import SAME, TRANSPOSE, Layout, shape_in
from jaxgrad._bridge.links import Piece, Rows, count
from jaxgrad._bridge.models import JaxModel, Path
from jaxgrad._bridge.names import Patterns
from jaxgrad._checks import check_count
from jaxgrad.port._match.claims import Claim

GivenLayout = str | Callable[[np.ndarray], np.ndarray]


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
        self._claims = {claim.name: claim for claim in claims}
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

    def _holders(self, claim: Claim, path: Path) -> list[Claim]:
        """Return the tensors that fill the claim's place in the leaf, once each part has exactly one."""
        holders = [other for other in self.sharing[path][claim.renamed.stack] if not other.is_added_to(path)]
        holders.sort(key=lambda other: other.renamed.part)
        parts = [other.renamed.part for other in holders]
        leaf = self.flax.name(path)
        if len(set(parts)) < len(parts) or len({part.total for part in parts}) > 1:
            first, second, *_ = holders
            raise Misfit(f"{first.name} and {second.name} are two tensors in torch, but both map to {leaf}")
        if not holders or len(holders) < parts[0].total:
            raise Misfit(f"{claim.name} fills only a part of {leaf}: the other parts are missing")
        return holders

    def _place(self, claim: Claim, path: Path, rows: Rows, into: Rows) -> tuple[Rows, Shape]:
        """Return where the tensor's rows go among those that are joined in the leaf, and the shape of all."""
        holders = self._holders(claim, path)
        if len(holders) > 1:
            return self._place_among_fused(claim, path, rows, holders)
        if rows is None or into is not None:
            return into, claim.shape
        return None, _with_rows(claim, count(rows))

    def _place_among_fused(
        self, claim: Claim, path: Path, rows: Rows, fused: list[Claim]
    ) -> tuple[Rows, Shape]:
        differ_only_in_rows = all(_with_rows(other, 0) == _with_rows(claim, 0) for other in fused)
        if rows is not None or not claim.shape or not differ_only_in_rows:
            shapes = ", ".join(f"{other.name} of shape {other.shape}" for other in fused)
            raise Misfit(f"{shapes} cannot be fused along their outputs")
        sizes = [other.shape[other.axis] for other in fused]
        heads = self._heads(*(other.name for other in fused), self.flax.name(path))
        return _runs(sizes, heads, claim.renamed.part.number), _with_rows(claim, sum(sizes))

    def _unstacked_shape(self, claim: Claim, path: Path) -> Shape:
        """Return the shape of the leaf, without the axes that it stacks layers along."""
        leaf = self.shapes[path]
        if len(self.sharing[path]) > 1 or (claim.renamed.stack and leaf[:1] == (1,)):
            return leaf[len(claim.renamed.stack) :]
        return leaf

    def _with_heads(self, claim: Claim, path: Path, shape: Shape) -> Layout | None:
        """Return the layout for the kernel or the bias of a `LinearGeneral` or an `Einsum`."""
        leaf = self._unstacked_shape(claim, path)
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
        """Return how the rows that are joined in the leaf, which have this shape, are rearranged."""
        is_open = claim.layout is None and len(shape) > 1
        given = self._given_layout(claim, path, shape, is_open)
        if given is not None:
            return given
        if is_open:
            return self._layout_by_shape(claim, path, shape)
        if claim.along is not None:
            return self._layout_of_vector(claim.along, shape, self._unstacked_shape(claim, path))
        return self._with_heads(claim, path, shape) or claim.layout or SAME

    def _given_layout(self, claim: Claim, path: Path, shape: Shape, is_open: bool) -> Layout | None:
        """Return the user's. One for a whole layer is for its weight, and for what has no known layout."""
        # Fused tensors are rearranged together, so a layout for one of them is for all.
        sharing = self.sharing[path][claim.renamed.stack]
        fused = [other for other in sharing if other.renamed.part.total > 1]
        for tensor in fused or [claim]:
            found = self.laid_out.find(tensor.name)
            if found is None or not (found.rest in ("", "weight") or is_open):
                continue
            try:
                return layouts.given(self.given[found.pattern], shape)
            except (ValueError, TypeError, IndexError) as error:
                raise Misfit(
                    f"layouts[{found.pattern!r}] does not work for {claim.name} of shape {shape}: {error}"
                ) from error
        return None

    def _layout_by_shape(self, claim: Claim, path: Path, shape: Shape) -> Layout:
        """Return the only layout that gives the leaf's shape, where the layer's type allows no others."""
        if claim.choices:
            choices = claim.choices
        elif len(shape) == 2:
            choices = (SAME, TRANSPOSE)
        else:
            choices = (layouts.CONV, SAME, layouts.flipped_conv(1))
        in_jax = self.shapes[path][-len(shape) :]
        fitting = [layout for layout in choices if shape_in(layout, shape) == in_jax]
        if len(fitting) == 1 and (claim.choices or claim.is_matrix):
            return fitting[0]
        self.open_layouts[claim.name] = [layout.name for layout in fitting]
        raise Misfit(
            f"{claim.name}: the layers do not say how it is laid out in Flax. Pass "
            f"layouts={{{claim.name!r}: ...}} with a function or one of "
            f"{', '.join(map(repr, layouts.NAMED))}"
        )

    def _layout_of_vector(self, along: Along, shape: Shape, leaf: Shape) -> Layout:
        """Return the layout of a vector that broadcasts against another tensor, as `weight_g` does."""
        size = math.prod(shape)
        is_as_in_torch = leaf == shape and len(shape) != 1
        if is_as_in_torch or math.prod(leaf) != size:  # `_at` reports a wrong size.
            return SAME
        other = self._claims.get(along.tensor)
        if other is not None and math.prod(along.shape) == size > 1:
            piece, *more = self.pieces(other)
            is_whole = not more and piece.rows is None and piece.into is None
            if is_whole:
                order = layouts.order_along(piece.layout, other.shape, along.shape)
                if not np.array_equal(order, np.arange(size)):
                    return layouts.from_function(lambda x: x.ravel()[order].reshape(leaf), shape)
        return SAME if leaf == shape else layouts.reshaped(shape, leaf)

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
        shape = shape_in(layout, joined)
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
