"""Finding things in the user's JAX optimizers: their counters, their loss scalers, and their arrays.

An optimizer's state holds trees that are laid out like the model, or like a part of it. In

    TrainState(opt_state=ScaleByAdamState(mu={"params": {"actor": {"kernel": ...}}}, ...))

the path of each array ends as that of its parameter does. So an array is placed by the end of its path and by
its shape, whatever is around it. Two networks of one form fit equally well, and then each is a `Placement`.
`state_reader.py` chooses among those.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxgrad import optim
from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.links import Link, flat_link
from jaxgrad._bridge.models import JaxModel, Path, Values, by_keys, plain_keys
from jaxgrad._bridge.pairing import Pairing
from jaxgrad._params import PyTree, by_path
from jaxgrad.parity._io.fields import AVERAGE
from jaxgrad.parity._judge.numbers import is_float

# For each state of optax's, the field that holds each of torch's slots. Some states are not exported, so all
# go by name. `optax.trace` is left out, since a chain may rightly scale the gradients before it.
_CENTRED_RMS = {"grad_avg": "mu", "square_avg": "nu"}
_OPTAX_FIELDS = {
    "ScaleByAdamState": {"exp_avg": "mu", "exp_avg_sq": "nu", "exp_inf": "nu"},
    "ScaleByAmsgradState": {"exp_avg": "mu", "exp_avg_sq": "nu"},
    "ScaleByBeliefState": {"exp_avg": "mu"},
    "ScaleByLionState": {"exp_avg": "mu"},
    "ScaleByRmsState": {"square_avg": "nu"},
    "ScaleByRmsWithCountState": {"square_avg": "nu"},
    "ScaleByRStdDevState": _CENTRED_RMS,
    "ScaleByRStdDevWithCountState": _CENTRED_RMS,
    "ScaleByRssState": {"sum": "sum_of_squares"},
    "ScaleByAdaDeltaState": {"square_avg": "e_g", "acc_delta": "e_x"},
}
UNNAMED = ""
"""In place of a slot, for arrays of which only their values can say what they are."""
# Each place that is tried has to be read, so an unnamed array that fits more than these is left out.
_MOST_PLACES = 16


def _nodes(tree: PyTree, kind: Any) -> list[Any]:
    return [node for node in jax.tree.leaves(tree, lambda x: isinstance(x, kind)) if isinstance(node, kind)]


def _plain(optimizers: PyTree) -> PyTree:
    """Return them with each `nnx.Optimizer` replaced by its optax state."""

    def unwrapped(node: object) -> PyTree:
        return nnx.as_pure(node.opt_state) if isinstance(node, nnx.Optimizer) else node

    return jax.tree.map(unwrapped, optimizers, is_leaf=lambda x: isinstance(x, nnx.Optimizer))


# Counters, scalers and averages


def overflow_flags(optimizers: PyTree) -> list[Any]:
    """Return the leaves that make their loss scalers skip the next step."""
    return jax.tree.leaves([node.found_inf for node in _nodes(optimizers, optim.GradScalerState)])


def loss_scales(optimizers: PyTree) -> list[np.ndarray]:
    return [on_host(node.scale) for node in _nodes(_plain(optimizers), optim.GradScalerState)]


def step_counts(optimizers: PyTree) -> dict[str, list[int]]:
    """Return the counters of each optimizer that keeps any, by its place in `check_run`'s argument."""
    kinds = nnx.Optimizer | optim.OptimizerState | optax.ScaleByAdamState
    counts = {}
    for path, node in jax.tree.leaves_with_path(optimizers, lambda x: isinstance(x, kinds)):
        if isinstance(node, kinds):
            leaves = jax.tree.leaves(nnx.state(node) if isinstance(node, nnx.Optimizer) else node)
            counters = [x for x in leaves if not x.ndim and jnp.issubdtype(x.dtype, jnp.integer)]
            counts[f"optimizer{jax.tree_util.keystr(path)}"] = [int(on_host(x)) for x in counters]
    return counts


def update_counts(optimizers: PyTree) -> np.ndarray:
    """Return how many updates each rule has taken. One that a wrapper holds back does not count."""
    states = _nodes(_plain(optimizers), optim.OptimizerState | optax.ScaleByAdamState)
    return np.array([int(on_host(state.count)) for state in states], int)


def has_multi_steps(optimizers: PyTree) -> bool:
    return bool(_nodes(_plain(optimizers), optax.MultiStepsState))


def finished_steps(optimizers: PyTree) -> list[int]:
    """Return the counters that stand still while gradients are only gathered."""
    if wrappers := _nodes(_plain(optimizers), optax.MultiStepsState):
        return [int(on_host(state.gradient_step)) for state in wrappers]
    if _nodes(_plain(optimizers), optax.ApplyEvery):  # All that is chained with it counts each call.
        return []
    kinds = optim.OptimizerState | optax.ScaleByAdamState | optax.ScaleByScheduleState
    return [int(np.max(on_host(state.count))) for state in _nodes(_plain(optimizers), kinds)]


def injected_settings(optimizers: PyTree) -> list[dict[str, float]]:
    """Return the numbers in each state of `optax.inject_hyperparams`."""
    settings = []
    for state in _nodes(_plain(optimizers), optax.InjectStatefulHyperparamsState):
        numbers = {name: x for name, x in state.hyperparams.items() if np.shape(x) == ()}
        settings.append({name: float(on_host(x).real) for name, x in numbers.items()})
    return settings


def has_average(optimizers: PyTree) -> bool:
    """Return whether they keep an average of the weights, as `optim.ema` and `optax.ema` do."""
    nodes = jax.tree.leaves(optimizers, lambda x: hasattr(x, "n_averaged") or isinstance(x, optax.EmaState))
    return any(hasattr(node, "n_averaged") or isinstance(node, optax.EmaState) for node in nodes)


# The arrays


@dataclasses.dataclass(frozen=True)
class Placement:
    """Some arrays of a state, taken to belong to some parameters.

    Attributes:
        source: Equal for all placements of the same arrays.
        slots: The arrays under torch's keys, each by the path of its parameter.
        layout: The parameters, and the links from those to torch's.
        rate: The learning rate of the latest update, if the state has it.
    """

    source: Hashable
    slots: dict[str, Values]
    layout: "Layout"
    rate: Any = None

    def links(self, slot: str) -> list[Link]:
        """Return those of the parameters that have this slot."""
        leaves = self.slots[slot]
        return [link for link in self.layout.links if all(path in leaves for path in link.paths)]


class Layout:
    """Parameters that a state may be for, which can be looked up by the end of their path."""

    def __init__(self, params: Values, links: list[Link]) -> None:
        self.params = params
        self.links = links
        self._roots: dict[Path, list[Path]] = collections.defaultdict(list)
        for path in params:
            for cut in range(len(path) + 1):
                self._roots[path[cut:]].append(path[:cut])

    def roots(self, ending: Path, shape: tuple[int, ...] | None = None) -> list[Path]:
        """Return each path that leads to a parameter, of this shape, if `ending` is added to it."""
        roots = self._roots.get(ending, [])
        return [root for root in roots if shape in (None, self.params[root + ending].shape)]

    def longest_ending(self, path: Path, shape: tuple[int, ...]) -> Path | None:
        """Return as much of the path's end as a parameter of this shape shares, or None if there is none."""
        for cut in range(len(path) + 1):
            if self.roots(path[cut:], shape):
                return path[cut:]
        return None

    def trees_in(self, leaves: Values) -> dict[Hashable, Values]:
        """Group the arrays into trees like a part of the model, each by the path that leads to it."""
        trees: dict[Hashable, Values] = collections.defaultdict(dict)
        for path, leaf in leaves.items():
            if not is_float(leaf) or (ending := self.longest_ending(path, leaf.shape)) is None:
                continue
            field: Path = ()
            # Hand-written code may keep the parameters outermost, as in {"kernel": (mean, variance)}.
            if not ending and (outer_ending := self.longest_ending(path[:-1], leaf.shape)):
                path, field, ending = path[:-1], path[-1:], outer_ending
            trees[path[: len(path) - len(ending)], field][ending] = leaf
        return trees

    def common_roots(self, tree: Values) -> list[Path]:
        """Return each part of the model that has a parameter for all these arrays."""
        votes = collections.Counter(root for path, x in tree.items() for root in self.roots(path, x.shape))
        return [root for root, count in votes.items() if count == len(tree)]

    def parts_with(self, paths: list[Path], count: int) -> tuple[int, list[Path]]:
        """Return each part of the model that has parameters at `count` of these paths.

        The paths may all begin with keys that the model lacks, such as "params". Their number comes first.
        """
        for cut in range(min(map(len, paths), default=0) + 1):
            if len({path[:cut] for path in paths}) > 1:
                break
            votes = collections.Counter(root for path in paths for root in self.roots(path[cut:]))
            if roots := [root for root in votes if votes[root] == count]:
                return cut, roots
        return 0, []


def _under(root: Path, tree: Values, cut: int = 0) -> Values:
    """Return the arrays with `root` in place of the first `cut` keys of their paths."""
    return {root + path[cut:]: leaf for path, leaf in tree.items()}


def _is_named(node: object) -> bool:
    """Return whether this is a state whose type says which of torch's slots it holds."""
    is_own = isinstance(node, optim.OptimizerState) or hasattr(node, "n_averaged")
    return is_own or type(node).__name__ in _OPTAX_FIELDS


def _is_hole(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def _is_place(node: object) -> bool:
    return node is None or _is_hole(node)


def _fits(slots: Iterable[PyTree], params: Values) -> bool:
    """Return whether every slot belongs to one of these parameters, and has its shape or a factor of it."""
    for tree in slots:
        for path, slot in by_keys(tree).items():
            if path not in params:
                return False
            whole = params[path].shape
            sizes = zip(slot.shape, whole, strict=True) if slot.ndim == len(whole) else ()
            if slot.ndim > len(whole) or any(size not in (1, length) for size, length in sizes):
                return False
    return True


def _placements_of_own(state: optim.OptimizerState, layout: Layout, source: int) -> Iterator[Placement]:
    """A state of `jaxgrad.optim` packs its small arrays, so it can be read only beside its parameters."""
    tree = next(iter(state.slots.values()))
    places = {plain_keys(path): entry for path, entry in by_path(tree).items()}
    owned = [path for path, entry in places.items() if not _is_hole(entry)]
    cut, roots = layout.parts_with(owned, len(state.step))
    structure: Any = jax.tree.structure(tree, _is_place)
    for root in roots:
        entries = [x if _is_hole(x) else layout.params.get(root + path[cut:]) for path, x in places.items()]
        params = structure.unflatten(entries)
        if not _fits(state.slots.values(), by_keys(params)):
            continue
        with contextlib.suppress(ValueError):  # The packed arrays have other shapes than this part's.
            named = optim.named_state(state, params)
            slots = {slot: _under(root, by_keys(column), cut) for slot, column in named.items()}
            yield Placement(source, slots, layout, state.lr)


class Placer:
    """Lists where the arrays of a state may belong. The order is the same for all states of one form.

    Args:
        pairing: Of the model.
        flax: The model.
        stepped: The parameters that torch's optimizers hold.
    """

    def __init__(self, pairing: Pairing, flax: JaxModel, stepped: Collection[str]) -> None:
        links = pairing.parameter_links()
        values = {path: x for path, x in flax.values().items() if is_float(x)}
        trained = [link for link in links if link.name in stepped]
        flat = jax.eval_shape(
            lambda: {
                (link.name,): link.read({path: jnp.zeros(values[path].shape) for path in link.paths})
                for link in links
            }
        )
        self._model = Layout(values, links)
        self._trained = Layout({path: values[path] for link in trained for path in link.paths}, trained)
        self._as_in_torch = Layout(flat, [flat_link(link.names) for link in links])
        """`resume` may have chosen torch's names and layouts."""
        self._shapes = {path: x.shape for path, x in by_keys(flax.params()).items()}

    def _unravelled(self, tree: PyTree) -> Values:
        """Return its arrays by their paths. Under `optax.flatten` all of them are in one vector."""
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes.values()])
        if getattr(tree, "shape", None) != (ends[-1],):
            return by_keys(tree)
        parts = zip(self._shapes.items(), np.split(on_host(tree), ends[:-1]), strict=True)
        return {path: part.reshape(shape) for (path, shape), part in parts}

    def _of_fields(self, state: object, fields: dict[str, str], source: int) -> Iterator[Placement]:
        trees = {
            slot: self._model.trees_in(self._unravelled(getattr(state, field)))
            for slot, field in fields.items()
        }
        for place, first in next(iter(trees.values())).items():
            for root in self._model.common_roots(first):
                slots = {slot: _under(root, by_place[place]) for slot, by_place in trees.items()}
                yield Placement((source, place), slots, self._model)

    def _of_own(self, state: optim.OptimizerState, source: int) -> list[Placement]:
        if not state.slots:
            return []
        for layout in (self._model, self._trained, self._as_in_torch):
            if placements := list(_placements_of_own(state, layout, source)):
                return placements
        return []

    def named(self, optimizers: PyTree) -> list[Placement]:
        """Return the placements of the states whose types say what they hold."""
        placements: list[Placement] = []
        for source, state in enumerate(filter(_is_named, jax.tree.leaves(_plain(optimizers), _is_named))):
            if isinstance(state, optim.OptimizerState):
                placements += self._of_own(state, source)
            else:
                fields = _OPTAX_FIELDS.get(type(state).__name__, {AVERAGE: "params"})
                placements += self._of_fields(state, fields, source)
        return placements

    def unnamed(self, optimizers: PyTree) -> list[Placement]:
        """Return the placements of all other arrays, such as those of a hand-written optimizer."""
        others = jax.tree.map(lambda x: None if _is_named(x) else x, _plain(optimizers), is_leaf=_is_named)
        placements = []
        for place, tree in self._model.trees_in(by_keys(others)).items():
            roots = self._model.common_roots(tree)
            if len(roots) <= _MOST_PLACES:
                placements += [Placement(place, {UNNAMED: _under(root, tree)}, self._model) for root in roots]
        return placements
