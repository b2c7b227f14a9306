"""A torch optimizer's parameter groups, lined up with a tree of JAX parameters."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import optax

from jaxgrad import optim
from jaxgrad._bridge.tensors import require
from jaxgrad.optim._trees import is_gradient
from jaxgrad.port._flax import Path, by_keys, keys
from jaxgrad.port._layouts import SAME
from jaxgrad.port._mapping import Link

SCALAR_KEYS = ("step", "mu_product", "eta", "mu")
FROZEN = "frozen"


def factory_for(optimizer: Any) -> Any:
    """Ours of the same name. A subclass counts only if it has not changed `step`."""
    torch = require()
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"torch_optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
    for cls in type(optimizer).__mro__:
        name = "sparse_adam" if cls.__name__ == "SparseAdam" else cls.__name__.lower()
        if cls is getattr(torch.optim, cls.__name__, None) and name in optim.__all__:
            if inspect.unwrap(type(optimizer).step) is inspect.unwrap(cls.step):
                return getattr(optim, name)
            break
    raise NotImplementedError(
        f"{type(optimizer).__name__} has no counterpart in jaxgrad.optim, which has all of torch.optim but "
        "LBFGS"
    )


class Groups:
    """Which leaves belong to which group.

    Adafactor and Muon treat a weight as a whole, and give other steps in another layout. For them the leaves
    are turned into torch's tensors before each step and the updates turned back, so their state is torch's.

    Attributes:
        links: The trained parameters, with paths into the tree that the rules see.
        members: For each group, its links and their tensors.
    """

    def __init__(self, optimizer: Any, links: list[Link], tensors: Mapping[str, Any], params: Any) -> None:
        self.optimizer, self.factory = optimizer, factory_for(optimizer)
        self.in_torch_layout = self.factory in (optim.adafactor, optim.muon)
        self.counts_steps = self.factory not in (optim.sgd, optim.muon)
        self.outer_links = links
        self.links = (
            [dataclasses.replace(k, paths=((k.name,),), layout=SAME) for k in links]
            if self.in_torch_layout
            else links
        )
        by_tensor = {id(tensors[name]): link for link in self.links for name in link.names}
        self.members: list[list[tuple[Link, Any]]] = []
        self.labels: dict[Path, str] = {}
        for g, group in enumerate(optimizer.param_groups):
            self.members.append([])
            for i, tensor in enumerate(group["params"]):
                link = by_tensor.get(id(tensor))
                if link is None and tensor.requires_grad:
                    name = next(
                        (n for n, t in tensors.items() if t is tensor), f"param_groups[{g}]['params'][{i}]"
                    )
                    raise ValueError(
                        f"the optimizer trains {name} of shape {tuple(tensor.shape)}, which is not a "
                        "parameter in JAX"
                    )
                if link is not None:
                    if link.paths[0] in self.labels:
                        raise ValueError(
                            f"the optimizer steps {link.name} twice: make tied weights one Parameter"
                        )
                    self.members[g].append((link, tensor))
                    self.labels |= dict.fromkeys(link.paths, str(g))
        self.partitioned = len(self.members) > 1 or len(self.labels) < len(
            jax.tree.leaves(jax.eval_shape(self.inward, params))
        )

    def inward(self, tree: Any) -> Any:
        """A tree like the parameters, as the rules see it."""
        if not self.in_torch_layout:
            return tree
        leaves = by_keys(tree)
        return {link.name: link.to_torch([leaves[path] for path in link.paths]) for link in self.outer_links}

    def outward(self, tree: Any, like: Any) -> Any:
        if not self.in_torch_layout:
            return tree
        leaves = {
            p: x for k in self.outer_links for p, x in zip(k.paths, k.to_flax(tree[k.name]), strict=True)
        }
        return jax.tree.map_with_path(lambda path, x: leaves.get(keys(path), jax.numpy.zeros_like(x)), like)

    def label(self, tree: Any) -> Any:
        return jax.tree.map_with_path(
            lambda path, _: self.labels.get(keys(path), FROZEN),
            tree,
            is_leaf=lambda x: x is not None and is_gradient(x),
        )

    def share(self, group: int, tree: Any, values: Mapping[Path, Any] | None = None) -> Any:
        """`tree` as that group's optimizer sees it, with `values` for its leaves if they are given."""

        def pick(path: Path, leaf: Any) -> Any:
            if self.labels.get(keys(path)) != str(group):
                return optax.MaskedNode()
            return leaf if values is None else values.get(keys(path))

        return jax.tree.map_with_path(pick, tree)

    def states(self, state: Any) -> list[Any]:
        """Each group's part of the state."""
        if not self.partitioned:
            return [state]
        if (
            not hasattr(state, "inner_states")
            or not {str(g) for g in range(len(self.members))} <= state.inner_states.keys()
        ):
            raise ValueError("the state does not come from porting this optimizer: its groups differ")
        return [state.inner_states[str(g)].inner_state for g in range(len(self.members))]

    def with_states(self, state: Any, states: list[Any]) -> Any:
        if not self.partitioned:
            return states[0]
        return state._replace(
            inner_states=state.inner_states | {str(g): optax.MaskedState(s) for g, s in enumerate(states)}
        )

    def steps(self, fallback: int) -> dict[str, int]:
        """Each parameter's number of steps. SGD and Muon count none, so theirs is `fallback` or 0."""
        found = {}
        for group, members in zip(self.optimizer.param_groups, self.members, strict=True):
            stateless = self.factory is optim.sgd and group["momentum"] == 0
            for link, tensor in members:
                state = self.optimizer.state.get(tensor, {})
                started = stateless or state.get("momentum_buffer") is not None
                found[link.name] = int(state.get("step", fallback * started))
        return found
