"""Driving the user's own JAX step, on copies of their model and optimizer."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxgrad import optim
from jaxgrad._bridge.devices import on_host, placed, sharding_of
from jaxgrad._bridge.links import flat_link
from jaxgrad._bridge.models import JaxModel, PyTree, Values, by_keys, jax_model
from jaxgrad.parity._model.pairing import Pairing, Weights


def _own_arrays(tree: PyTree) -> PyTree:
    """A step may donate its arguments."""
    return jax.tree.map(lambda x: jnp.copy(x) if isinstance(x, jax.Array) else x, tree)


def _copied(thing: Any) -> Any:
    if not isinstance(thing, nnx.Module | nnx.Optimizer):
        return _own_arrays(thing)
    graph, state = nnx.split(thing)
    return nnx.merge(graph, _own_arrays(state))


@dataclasses.dataclass
class Driver:
    pairing: Pairing
    flax: JaxModel
    optimizer: Any
    train_step: Callable[..., Any]

    def __post_init__(self) -> None:
        self.flax = jax_model(_copied(self.flax.model))
        self.optimizer = _copied(self.optimizer)

    def step(self, weights: Weights, batch: PyTree) -> tuple[Values, Values]:
        """The leaves before and after one step from `weights`."""
        like = self.flax.values()
        before = self.pairing.leaves(weights, like)
        self.flax.write(
            (p, jnp.copy(placed(x, sharding_of(like[p], self.flax.name(p))))) for p, x in before.items()
        )
        model = self.flax.model
        result = self.train_step(self.flax.model, self.optimizer, batch)
        is_pair = isinstance(result, tuple) and len(result) >= 2
        if not isinstance(model, nnx.Module) or (is_pair and isinstance(result[0], nnx.Module)):
            if not is_pair or type(result[0]) is not type(model):
                raise TypeError(
                    "train_step must return (model, optimizer), or more after those, unless it is for NNX"
                )
            self.flax = jax_model(result[0])
            self.optimizer = result[1]
        after = self.flax.values()
        return before, {path: on_host(after[path]) for path in before}

    def state(self) -> dict[str, dict[str, Any]]:
        """For each of torch's state keys, the tensors by name. Empty if the state cannot be read."""
        is_nnx = isinstance(self.optimizer, nnx.Optimizer)
        flax = self.flax
        state = nnx.as_pure(self.optimizer.opt_state) if is_nnx else self.optimizer
        params = nnx.as_pure(nnx.state(flax.model, self.optimizer.wrt)) if is_nnx else flax.params()
        links = [
            link.moved(flax.param_path) for link in self.pairing.links if link.name in self.pairing.parameters
        ]
        adams = [
            x
            for x in jax.tree.leaves(state, lambda x: isinstance(x, optax.ScaleByAdamState))
            if hasattr(x, "mu")
        ]
        named = {"exp_avg": {}, "exp_avg_sq": {}} if adams else dict[str, Values]()
        for adam in adams:
            named["exp_avg"] |= by_keys(adam.mu)
            named["exp_avg_sq"] |= by_keys(adam.nu)
        with contextlib.suppress(ValueError):
            named = {key: by_keys(tree) for key, tree in optim.named_state(state, params).items()}
        if not named:  # `resume` may have kept it in torch's layout.
            values = by_keys(params)
            with contextlib.suppress(ValueError, KeyError):
                flat = jax.eval_shape(lambda: {link.name: link.read(values) for link in links})
                named = {key: by_keys(tree) for key, tree in optim.named_state(state, flat).items()}
                links = [flat_link(link.names) for link in links]
        found: dict[str, dict[str, Any]] = {}
        kept = jax.tree.leaves(state, lambda x: isinstance(x, optim.OptimizerState))
        counters = {"step"}.union(*(x.scalars for x in kept if isinstance(x, optim.OptimizerState)))
        for key in named.keys() - counters:
            leaves = {path: on_host(x) for path, x in named[key].items()}
            found[key] = {k.name: k.read(leaves) for k in links if all(path in leaves for path in k.paths)}
        return found
