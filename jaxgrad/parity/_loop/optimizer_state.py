"""Reading the user's JAX optimizers under torch's keys and in torch's layouts."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxgrad import optim
from jaxgrad._bridge.links import Link, Piece, flat_link
from jaxgrad._bridge.models import JaxModel, Values, by_keys, plain_keys
from jaxgrad._params import PyTree
from jaxgrad.parity._io.fields import Arrays
from jaxgrad.parity._model.pairing import Pairing

_OTHER_AXIS = {"row_var": "col_var", "col_var": "row_var"}


def _nodes(tree: PyTree, kind: Any) -> list[Any]:
    return [node for node in jax.tree.leaves(tree, lambda x: isinstance(x, kind)) if isinstance(node, kind)]


def _states(optimizers: PyTree, flax: JaxModel) -> Iterator[tuple[PyTree, PyTree]]:
    """The state of each optimizer that `train_step` takes, with the parameters that it is for."""
    for node in jax.tree.leaves(
        optimizers, lambda x: isinstance(x, nnx.Optimizer | optim.OptimizerState | optax.ScaleByAdamState)
    ):
        if isinstance(node, nnx.Optimizer):
            params = nnx.as_pure(nnx.state(flax.model, node.wrt))
            for state in _nodes(nnx.as_pure(node.opt_state), optim.OptimizerState | optax.ScaleByAdamState):
                yield state, params
        elif isinstance(node, optim.OptimizerState | optax.ScaleByAdamState):
            yield node, flax.params()


def _fits(slots: dict[str, Values], params: Values, is_factored: bool = False) -> bool:
    """Whether every slot belongs to one of these parameters, and has its shape or a factor of it."""
    for leaves in slots.values():
        for path, slot in leaves.items():
            if path not in params or slot.ndim != params[path].ndim:
                return False
            if any(
                size not in (1, whole) for size, whole in zip(slot.shape, params[path].shape, strict=True)
            ):
                return False
    return True


def _in_torchs_layout(link: Link, key: str, leaves: Values, params: Values) -> tuple[str, np.ndarray] | None:
    """None if there is no such tensor, as for factors of other axes than torch's."""
    if not all(path in leaves for path in link.paths):
        return None
    first = leaves[link.paths[0]]
    if all(np.shape(leaves[path]) == params[path].shape for path in link.paths):
        return key, link.read({path: np.asarray(leaves[path]) for path in link.paths})
    if not np.ndim(first):  # One number for the parameter, such as its count of steps.
        return key, np.asarray(first)
    (piece, *others) = link.pieces
    if others or piece != Piece(piece.path, piece.layout):
        return None
    if piece.layout.name == "transpose" and key in _OTHER_AXIS:
        return _OTHER_AXIS[key], np.asarray(first).T
    return (key, np.asarray(first)) if piece.layout.name == "same" else None


class StateReader:
    def __init__(self, pairing: Pairing, flax: JaxModel) -> None:
        self.flax = flax
        self.links = [link.moved(flax.param_path) for link in pairing.parameter_links()]
        shapes = by_keys(flax.params())
        self.flat = jax.eval_shape(
            lambda: {
                link.name: link.read({p: jnp.zeros(shapes[p].shape) for p in link.paths})
                for link in self.links
            }
        )

    def _named(self, state: Any, params: PyTree) -> tuple[dict[str, Values], list[Link], Values]:
        """The state's leaves by torch's keys, the links that lead to them, and the parameters there."""
        is_adam = isinstance(state, optax.ScaleByAdamState)
        trees = {"exp_avg": state.mu, "exp_avg_sq": state.nu} if is_adam else state.slots
        slots = {key: by_keys(tree) for key, tree in trees.items()}
        # `resume` may have chosen torch's names and layouts, which the slots' own paths and shapes show.
        for tree, links in (
            (params, self.links),
            (self.flat, [flat_link(link.names) for link in self.links]),
        ):
            if not slots or not _fits(slots, by_keys(tree)):
                continue
            if is_adam:
                return slots, links, by_keys(tree)
            if _has_structure_of(next(iter(trees.values())), tree):
                named = optim.named_state(state, tree)
                return {key: by_keys(column) for key, column in named.items()}, links, by_keys(tree)
        return {}, [], {}

    def read(self, optimizers: PyTree) -> dict[str, Arrays]:
        """For each parameter, its state by torch's keys, and its latest rate if that is known."""
        found: dict[str, Arrays] = {}
        for state, params in _states(optimizers, self.flax):
            named, links, shapes = self._named(state, params)
            for link in links:
                for key, leaves in named.items():
                    if entry := _in_torchs_layout(link, key, leaves, shapes):
                        found.setdefault(link.name, {}).update([entry])
                        if isinstance(state, optim.OptimizerState):
                            found[link.name]["lr"] = np.asarray(state.lr)
        return found


def _has_structure_of(slots: PyTree, params: PyTree) -> bool:
    """Whether the slots' tree has a place, if only an empty one, for every parameter."""
    places = jax.tree.leaves_with_path(slots, lambda x: x is None or isinstance(x, optax.MaskedNode))
    paths = {plain_keys(path) for path, _ in places}
    return all(any(path[:n] in paths for n in range(len(path) + 1)) for path in by_keys(params))


def has_average(optimizers: PyTree) -> bool:
    """Whether they keep an average of the weights, as `optim.ema` and `optax.ema` do."""
    nodes = jax.tree.leaves(optimizers, lambda x: hasattr(x, "n_averaged") or isinstance(x, optax.EmaState))
    return any(hasattr(node, "n_averaged") or isinstance(node, optax.EmaState) for node in nodes)
