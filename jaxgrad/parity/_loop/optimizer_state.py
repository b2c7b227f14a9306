"""Reading the user's JAX optimizers under torch's keys and in torch's layouts."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxgrad import optim
from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.links import Link, Piece, flat_link, read_on_host
from jaxgrad._bridge.models import JaxModel, Values, by_keys, plain_keys
from jaxgrad._bridge.pairing import Pairing
from jaxgrad._params import PyTree
from jaxgrad.parity._judge.keys import Key, Kind, loss_scale_key, state_key, step_key

_FACTORS = {"row_var": "col_var", "exp_avg_sq_row": "exp_avg_sq_col"}
_OTHER_AXIS = _FACTORS | {column: row for row, column in _FACTORS.items()}


def _is_scaler_or_average(node: object) -> bool:
    return isinstance(node, optim.GradScalerState) or hasattr(node, "n_averaged")


def _is_nnx_scaler_or_average(node: object) -> bool:
    return isinstance(node, nnx.Optimizer) or _is_scaler_or_average(node)


def overflow_flags(optimizers: PyTree) -> list[Any]:
    """Return the leaves that make their loss scalers skip the next step."""
    return jax.tree.leaves([node.found_inf for node in _nodes(optimizers, optim.GradScalerState)])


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


def update_counts(optimizers: PyTree, flax: JaxModel) -> np.ndarray:
    """Return how many updates each rule has taken. One that a wrapper holds back does not count."""
    return np.array([int(on_host(state.count)) for state, _ in _states(optimizers, flax)], int)


def _nodes(tree: PyTree, kind: Any) -> list[Any]:
    return [node for node in jax.tree.leaves(tree, lambda x: isinstance(x, kind)) if isinstance(node, kind)]


def _states(optimizers: PyTree, flax: JaxModel) -> Iterator[tuple[PyTree, PyTree]]:
    """Yield the state of each optimizer that `train_step` takes, with the parameters that it is for."""
    for node in jax.tree.leaves(
        optimizers, lambda x: isinstance(x, nnx.Optimizer | optim.OptimizerState | optax.ScaleByAdamState)
    ):
        if isinstance(node, nnx.Optimizer):
            params = nnx.as_pure(nnx.state(flax.model, node.wrt))
            for state in _nodes(nnx.as_pure(node.opt_state), optim.OptimizerState | optax.ScaleByAdamState):
                yield state, params
        elif isinstance(node, optim.OptimizerState | optax.ScaleByAdamState):
            yield node, flax.params()


def _fits(slots: dict[str, Values], params: Values) -> bool:
    """Return whether every slot belongs to one of these parameters, and has its shape or a factor of it."""
    for leaves in slots.values():
        for path, slot in leaves.items():
            if path not in params:
                return False
            whole = params[path].shape
            sizes = zip(slot.shape, whole, strict=True) if slot.ndim == len(whole) else ()
            if slot.ndim > len(whole) or any(size not in (1, length) for size, length in sizes):
                return False
    return True


def _has_whole_shape(link: Link, leaves: Values, params: Values) -> bool:
    return all(np.shape(leaves[path]) == params[path].shape for path in link.paths)


def _smaller_state(link: Link, slot: str, leaves: Values, params: Values) -> tuple[str, np.ndarray] | None:
    """Return torch's slot and value for a state that is smaller than its parameter, such as Adafactor's."""
    (piece, *others) = link.pieces
    if np.shape(leaves[piece.path]) == params[piece.path].shape:
        return None
    value = on_host(leaves[piece.path])
    if not value.ndim:  # One number, such as a count, has no layout.
        return slot, value
    if others or piece != Piece(piece.path, piece.layout):  # The leaf is fused, split or stacked.
        return None
    if piece.layout.name == "same":
        return slot, value
    if piece.layout.name == "transpose" and slot in _OTHER_AXIS:
        return _OTHER_AXIS[slot], value.T
    return None


def _in_torchs_layout(
    links: list[Link], slot: str, leaves: Values, params: Values
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield each tensor's name, slot and value.

    One is left out if torch has no such, as for factors of other axes.
    """
    links = [link for link in links if all(path in leaves for path in link.paths)]
    whole = [link for link in links if _has_whole_shape(link, leaves, params)]
    for link, value in read_on_host(whole, leaves):
        yield link.name, slot, value
    for link in links:
        if (smaller := _smaller_state(link, slot, leaves, params)) is not None:
            yield link.name, *smaller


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

    def _named(self, state: PyTree, params: PyTree) -> tuple[dict[str, Values], list[Link], Values]:
        """Return the state's leaves by torch's keys, the links that lead to them, and the parameters."""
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

    def _scale_and_average(self, optimizers: PyTree, step: int) -> Iterator[tuple[Key, np.ndarray]]:
        """Yield the average of the weights, and the loss scaler's numbers."""
        states = [
            nnx.as_pure(x.opt_state) if isinstance(x, nnx.Optimizer) else x
            for x in jax.tree.leaves(optimizers, _is_nnx_scaler_or_average)
        ]
        for node in jax.tree.leaves(states, _is_scaler_or_average):
            if isinstance(node, optim.GradScalerState):
                yield loss_scale_key(step), on_host(node.scale)
                yield from self._scale_and_average(node.inner_state, step)
            elif _is_scaler_or_average(node):
                params = by_keys(self.flax.params())
                for name, _, value in _in_torchs_layout(self.links, "", by_keys(node.params), params):
                    yield step_key(Kind.AVERAGE, name, step), value

    def read(self, optimizers: PyTree, step: int) -> Iterator[tuple[Key, np.ndarray]]:
        """Yield what can be read after this step: each parameter's state, rate and average, and the scale."""
        yield from self._scale_and_average(optimizers, step)
        for state, params in _states(optimizers, self.flax):
            named, links, shapes = self._named(state, params)
            for slot, leaves in named.items():
                for name, torch_slot, value in _in_torchs_layout(links, slot, leaves, shapes):
                    yield state_key(name, torch_slot, step), value
                    if slot == "step":  # Only `jaxgrad.optim` has this slot, and its state has the rate too.
                        yield step_key(Kind.RATE, name, step), on_host(state.lr)


def _has_structure_of(slots: PyTree, params: PyTree) -> bool:
    """Return whether the slots' tree has a place, if only an empty one, for every parameter."""
    places = jax.tree.leaves_with_path(slots, lambda x: x is None or isinstance(x, optax.MaskedNode))
    paths = {plain_keys(path) for path, _ in places}
    return all(any(path[:n] in paths for n in range(len(path) + 1)) for path in by_keys(params))


def has_average(optimizers: PyTree) -> bool:
    """Return whether they keep an average of the weights, as `optim.ema` and `optax.ema` do."""
    nodes = jax.tree.leaves(optimizers, lambda x: hasattr(x, "n_averaged") or isinstance(x, optax.EmaState))
    return any(hasattr(node, "n_averaged") or isinstance(node, optax.EmaState) for node in nodes)
