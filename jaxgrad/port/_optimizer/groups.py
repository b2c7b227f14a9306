"""A torch optimizer's parameter groups, lined up with a tree of JAX parameters."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import jax

from jaxgrad._bridge.links import Link, by_leaf, flat_link, traced_leaf
from jaxgrad._bridge.models import Path, PyTree, Values, by_keys
from jaxgrad.port._optimizer.counterparts import Counterpart

if TYPE_CHECKING:
    import torch


class Groups:
    """Which tensors belong to which group, and what the rules see of them.

    The rules see JAX's leaves wherever that gives torch's steps. Otherwise the leaves are turned into torch's
    tensors before each step and the updates are turned back, so the state is in torch's layout. That is so
    for rules that treat a weight as a whole, as Muon does, and where the parts of one leaf step differently.

    Attributes:
        outer_links: The parameters, with paths into the JAX tree.
        links: The same, with paths into the tree that the rules see.
        members: For each group, its links and their tensors.
        paths: For each group, its leaves in the order of that tree.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        links: list[Link],
        tensors: Mapping[str, torch.Tensor],
        params: PyTree,
    ) -> None:
        self.optimizer = optimizer
        self.counterpart = Counterpart(optimizer)
        self.outer_links = links
        self.rules = [self.counterpart.rule(group) for group in optimizer.param_groups]
        self.counts_steps = all(rule.torch_step for rule in self.rules)
        self.scalar_keys = {"step"}.union(*(rule.scalars for rule in self.rules))
        self._tensors = tensors
        self._outer_order = list(by_keys(params))
        self._outer_leaves = by_leaf(links)
        self.arrange(not all(rule.elementwise for rule in self.rules))

    def arrange(self, in_torch_layout: bool) -> None:
        """Decide whether the rules see torch's tensors or JAX's leaves, and sort those into the groups."""
        self.in_torch_layout = in_torch_layout
        if in_torch_layout:
            self.links = [flat_link(link.names) for link in self.outer_links]
            self.order = sorted(link.paths[0] for link in self.links)
        else:
            self.links = self.outer_links
            self.order = self._outer_order

        by_tensor = {}
        for link in self.links:
            for name in link.names:
                by_tensor[id(self._tensors[name])] = link
        self.members = [self._members(g, by_tensor) for g in range(len(self.optimizer.param_groups))]
        self._check_each_is_stepped_once()

        rank = {path: i for i, path in enumerate(self.order)}
        self.paths: list[list[Path]] = []
        for members in self.members:
            leaves = by_leaf(link for link, _ in members)
            self.paths.append(sorted(leaves, key=rank.__getitem__))
        self.is_partitioned = len(self.members) > 1 or len(self.paths[0]) < len(self.order)

    def _check_each_is_stepped_once(self) -> None:
        seen = set()
        for link, _ in self.all_members():
            if link.name in seen:
                raise ValueError(f"the optimizer steps {link.name} twice: make tied weights one Parameter")
            seen.add(link.name)

    def has_scheduler(self) -> bool:
        """Return whether a scheduler has been made for the optimizer, which leaves a key in its groups."""
        return any("initial_lr" in group for group in self.optimizer.param_groups)

    def _members(self, group: int, by_tensor: dict[int, Link]) -> list[tuple[Link, torch.Tensor]]:
        members = []
        for i, tensor in enumerate(self.optimizer.param_groups[group]["params"]):
            if id(tensor) in by_tensor:
                members.append((by_tensor[id(tensor)], tensor))
            elif tensor.requires_grad:
                names = (name for name, other in self._tensors.items() if other is tensor)
                name = next(names, f"param_groups[{group}]['params'][{i}]")
                raise ValueError(
                    f"the optimizer trains {name} of shape {tuple(tensor.shape)}, which is not a "
                    "parameter in JAX"
                )
        return members

    def names(self) -> frozenset[str]:
        """Return the names of the parameters, which tell this optimizer from the model's others."""
        return frozenset(link.name for link, _ in self.all_members())

    def all_members(self) -> list[tuple[Link, torch.Tensor]]:
        return list(itertools.chain.from_iterable(self.members))

    def _traits(self, group: int, tensor: torch.Tensor) -> tuple[object, ...]:
        """All that decides a tensor's step, apart from the elements of its gradient and its state."""
        state = self.optimizer.state.get(tensor, {})
        scalars = {key: float(value) for key, value in state.items() if key in self.scalar_keys}
        is_unset = {key: value is None for key, value in state.items()}
        return group, tensor.requires_grad, scalars, is_unset

    def parts_step_alike(self, zero_is_missing: Collection[str]) -> bool:
        """Whether every leaf that joins several tensors can be stepped as one."""
        traits = {}
        for g, members in enumerate(self.members):
            for link, tensor in members:
                traits[link.name] = self._traits(g, tensor)
        for first, *others in self._outer_leaves.values():
            for link in others:
                is_summed = first.is_added or link.is_added
                is_skipped = first.name in zero_is_missing or link.name in zero_is_missing
                if is_summed or is_skipped or traits.get(first.name) != traits.get(link.name):
                    return False
        return True

    def inward(self, values: Values, *, is_weight: bool = False) -> Values:
        """The leaves as the rules see them. A tensor is None if one of its leaves is."""
        if not self.in_torch_layout:
            return values
        found = {}
        for link in self.outer_links:
            is_given = all(values[path] is not None for path in link.paths)
            found[link.name,] = link.read(values, is_weight=is_weight) if is_given else None
        return found

    def outward(self, updates: Values, like: Values) -> Values:
        if not self.in_torch_layout:
            return updates
        return {
            path: traced_leaf(path, links, lambda link: updates[link.name,], like[path])
            for path, links in self._outer_leaves.items()
        }

    def tree_structure(self, params: PyTree) -> Any:
        """Return the structure of the tree that the rules see."""
        if self.in_torch_layout:
            return jax.tree.structure({link.name: 0 for link in self.links})
        return jax.tree.structure(params)

    def steps(self, fallback: int) -> dict[str, int]:
        """Each parameter's number of steps. Where torch counts none, as for SGD, it is `fallback` or 0."""
        found = {}
        for rule, members in zip(self.rules, self.members, strict=True):
            for link, tensor in members:
                state = self.optimizer.state.get(tensor, {})
                started = not rule.slots or any(state.get(key) is not None for key in rule.slots)
                found[link.name] = int(state.get("step", fallback if started else 0))
        return found

    def own(self, group: int, values: Mapping[Path, Any]) -> list[Any]:
        return [values[path] for path in self.paths[group]]
