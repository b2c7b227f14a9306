"""What a torch run may have that a port of its optimizer would not do. All of it is refused."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flax import nnx

from jaxgrad._bridge.links import by_leaf
from jaxgrad._bridge.mapping import Mapping
from jaxgrad._bridge.models import Role, dotted
from jaxgrad._bridge.tensors import named_tensors
from jaxgrad._bridge.torch_internals import has_backward_hooks, has_gradient_hooks, has_step_hooks
from jaxgrad.port._optimizer.counterparts import NO_EFFECT
from jaxgrad.port._optimizer.groups import Groups

if TYPE_CHECKING:
    import torch


def check_group_options(groups: Groups) -> None:
    """Refuse an option that torch's step reads and the counterpart lacks. Other keys are the loop's notes."""
    for g, group in enumerate(groups.optimizer.param_groups):
        for key, value in group.items():
            is_adamws_flag = key == "decoupled_weight_decay" and value
            if key in NO_EFFECT or groups.counterpart.takes(key) or is_adamws_flag:
                continue
            if key in groups.counterpart.torch_options:
                raise NotImplementedError(
                    f"param_groups[{g}] has {key}={value!r}, which its counterpart in JAX does not take"
                )


def check_trained_are_parameters(mapping: Mapping, optimizer: torch.optim.Optimizer) -> None:
    """Refuse a trained tensor that lies in a leaf which no JAX optimizer would see."""
    trained: set[int] = set()
    for group in optimizer.param_groups:
        trained.update(id(tensor) for tensor in group["params"] if tensor.requires_grad)
    tensors = named_tensors(mapping.torch_model)
    for link in mapping.links:
        path = link.paths[0]
        if id(tensors[link.name]) not in trained or mapping.flax.leaves[path].role is Role.PARAMETER:
            continue
        # The scales are in a dict, which is an attribute of the layer.
        if isinstance(mapping.flax.objects.get(dotted(path[:-2])), nnx.WeightNorm):
            raise ValueError(
                f"the optimizer trains {link.name}, which is not a parameter in JAX, since nnx.WeightNorm "
                "does not train its scale. Write a layer with the nnx.Params weight_g and weight_v that "
                "computes its kernel as weight_g * weight_v / norm(weight_v). match pairs those by their "
                "names, in torch's layout or in Flax's. See 'Weight normalization' in docs/matching.md"
            )
        raise ValueError(
            f"the optimizer trains {link.name}, but {mapping.flax.name(path)} is not a parameter in JAX: "
            "make it one, or freeze torch's with requires_grad_(False)"
        )


def check_hooks(groups: Groups, model: torch.nn.Module | None) -> None:
    """Hooks are Python code on torch's tensors, and one that does nothing now may act in a later step."""
    found = []
    for link, tensor in groups.all_members():
        if tensor.requires_grad and has_gradient_hooks(tensor):
            found.append(f"{link.name} has a gradient hook")
    if has_step_hooks(groups.optimizer):
        found.append("the optimizer has step hooks")
    for name, module in model.named_modules() if model is not None else ():
        if has_backward_hooks(module):
            found.append(f"{name or 'the model'} has a backward hook")
    if found:
        raise ValueError(
            f"{found[0]}, which cannot be carried over. Write what it does into the JAX step, unless it only "
            "logs, and then pass ignore_hooks=True"
        )


def _step_depends_on_each_term(groups: Groups, group: int, share_one_group: bool) -> bool:
    rule = groups.rules[group]
    if rule.reads_params and not rule.elementwise:
        return True
    if not groups.optimizer.param_groups[group].get("weight_decay"):
        return False
    # A decay that is linear in the weights takes as much from the sum as from its two terms together.
    is_linear = rule.decay == "decoupled" or rule.name == "sgd"
    return not (is_linear and share_one_group)


def check_summed_biases(groups: Groups) -> None:
    """Flax's recurrent cells keep the sum of torch's two biases, and the port takes the steps of both.

    That is exact unless a step depends on how the sum is divided between them.
    """
    group_of = {}
    for group, members in enumerate(groups.members):
        for link, tensor in members:
            if tensor.requires_grad:
                group_of[link.name] = group
    for links in by_leaf(groups.outer_links).values():
        if any(link.is_added for link in links):
            _check_sum(groups, [link.name for link in links], group_of)


def _check_sum(groups: Groups, terms: list[str], group_of: dict[str, int]) -> None:
    in_groups = {group_of.get(name) for name in terms}
    for group in in_groups:
        if group is not None and _step_depends_on_each_term(groups, group, len(in_groups) == 1):
            raise ValueError(
                f"the JAX cell keeps {' and '.join(terms)} as one sum, but this optimizer's step depends on "
                "each of them. Use jaxgrad.nn.LSTM or jaxgrad.nn.GRU, which have torch's parameters"
            )
