"""The user's `train_step`, as a pure function of arrays.

It takes a model, an optimizer and a batch, which may be any objects, and with NNX it changes them in place.
To be traced and run in float64 it has to take and return plain arrays. So each object is split into its
arrays and a `Skeleton`, and is built anew for each call. The user's own objects are never touched.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._bridge.models import JaxModel, Path, jax_model
from jaxgrad._params import PyTree
from jaxgrad.parity._outside.isolated import Isolated

Leaves = list[Any]
"""Arrays of NumPy or JAX, tracers, or arrays that wait on disk."""


class Outputs(NamedTuple):
    """What the step gives.

    Attributes:
        weights: The mapped ones.
        carried: All else that it hands to the next step.
        reported: The loss and the gradients, if it reports those.
        assigned: The arrays that it has assigned to variables outside itself.
    """

    weights: Leaves
    carried: Leaves
    reported: Leaves
    assigned: Leaves


def _is_nnx(node: object) -> bool:
    return isinstance(node, nnx.Module | nnx.Optimizer)


def _is_array(leaf: object) -> bool:
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return False
    holds_objects_or_text = getattr(leaf.dtype, "kind", "") in ("O", "U", "S")
    return not holds_objects_or_text


class Skeleton:
    """Any objects, without their arrays."""

    def __init__(self, objects: PyTree) -> None:
        self._outer: Any
        self._inner: Any
        nodes, self._outer = jax.tree.flatten(objects, _is_nnx)
        self._graphs = {}
        for i, node in enumerate(nodes):
            if _is_nnx(node):
                self._graphs[i], nodes[i] = nnx.split(node)
        leaves, self._inner = jax.tree.flatten(nodes)
        self._others = {i: leaf for i, leaf in enumerate(leaves) if not _is_array(leaf)}

    @classmethod
    def split(cls, objects: PyTree) -> tuple["Skeleton", Leaves]:
        nodes = [nnx.state(node) if _is_nnx(node) else node for node in jax.tree.leaves(objects, _is_nnx)]
        return cls(objects), list(filter(_is_array, jax.tree.leaves(nodes)))

    @property
    def has_python_integers(self) -> bool:
        return any(type(leaf) is int for leaf in self._others.values())

    def filled(self, arrays: Leaves) -> PyTree:
        """Return new objects, with these arrays."""
        remaining = iter(arrays)
        leaves = []
        for i in range(self._inner.num_leaves):
            leaves.append(self._others[i] if i in self._others else next(remaining))
        nodes = self._inner.unflatten(leaves)
        for i, graph in self._graphs.items():
            nodes[i] = nnx.merge(graph, nodes[i])
        return self._outer.unflatten(nodes)


class Carried(NamedTuple):
    """What goes from one step to the next: the optimizer, and the model but for its mapped weights.

    Each step starts from torch's weights, so the port's own need not be carried.
    """

    skeleton: Skeleton
    arrays: Leaves

    @classmethod
    def of(cls, flax: JaxModel, paths: list[Path], optimizer: PyTree) -> "Carried":
        model = flax.with_values(dict.fromkeys(paths, np.zeros((), bool)))
        return cls(*Skeleton.split((model, optimizer)))

    def optimizer(self) -> PyTree:
        _, optimizer = self.skeleton.filled(self.arrays)
        return optimizer


class Reported(NamedTuple):
    """What `check_training`'s own step returns after the model and the optimizer."""

    loss: jax.Array
    gradients: dict[Path, jax.Array]


def _after_the_step(model: PyTree, optimizer: PyTree, result: object) -> tuple[PyTree, PyTree]:
    """Return the model and the optimizer: those in the step's result, or those that it changed in place."""
    if isinstance(result, tuple) and len(result) >= 2 and type(result[0]) is type(model):
        return result[0], result[1]
    returns_a_module = isinstance(result, tuple) and len(result) >= 2 and isinstance(result[0], nnx.Module)
    if isinstance(model, nnx.Module) and not returns_a_module:
        return model, optimizer
    raise TypeError("train_step must return (model, optimizer), or more after those, unless it is for NNX")


@dataclasses.dataclass
class UserStep:
    """The step as a function of the mapped weights, all else that it carries, and its batches.

    It calls `train_step` once for each of those. There are several if that only gathers gradients at first.

    Attributes:
        paths: Of the mapped weights.
        carried_after: The skeleton of what it has returned, once it has been called or traced.
    """

    train_step: Isolated
    paths: list[Path]
    carried: Skeleton
    batches: Skeleton
    carried_after: Skeleton | None = None

    def __call__(self, weights: Leaves, carried: Leaves, batches: Leaves) -> Outputs:
        # A step may donate its arguments.
        weights, carried = jax.tree.map(jnp.copy, (weights, carried))
        model, optimizer = self.carried.filled(carried)
        flax = jax_model(model)
        flax.write(zip(self.paths, weights, strict=True))
        model = flax.model
        result = None
        with self.train_step.entered(model) as train_step:
            for batch in self.batches.filled(batches):
                result = train_step(model, optimizer, batch)
                model, optimizer = _after_the_step(model, optimizer, result)

        flax = jax_model(model)
        values = flax.values()
        after = Carried.of(flax, self.paths, optimizer)
        self.carried_after = self.carried_after or after.skeleton
        reported = []
        if isinstance(result, tuple) and result and isinstance(result[-1], Reported):
            reported = [result[-1].loss, *map(result[-1].gradients.get, self.paths)]
        return Outputs(
            [values[path] for path in self.paths], after.arrays, reported, self.train_step.assigned
        )
