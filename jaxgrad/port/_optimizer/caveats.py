"""What a torch run may have that a port of its optimizer would not do. All of it is named."""

from __future__ import annotations

from collections.abc import Iterator

from jaxgrad._bridge.loops import Loop, Scheduler, fractional_epochs, is_plateau, position
from jaxgrad._bridge.torch_internals import has_gradient_hooks, has_step_hooks
from jaxgrad.port._optimizer.counterparts import NO_EFFECT
from jaxgrad.port._optimizer.groups import Groups
from jaxgrad.port._optimizer.options import ResumeOptions


def group_options(groups: Groups, loop: Loop) -> Iterator[str]:
    """An option of the optimizer itself that we lack is refused. Any other can only matter to the loop."""
    for g, group in enumerate(groups.optimizer.param_groups):
        for key, value in group.items():
            is_adamws_flag = key == "decoupled_weight_decay" and value
            if key in NO_EFFECT or groups.counterpart.takes(key) or is_adamws_flag:
                continue
            if key in groups.optimizer.defaults:
                raise NotImplementedError(
                    f"param_groups[{g}] has {key}={value!r}, which its counterpart in JAX does not take"
                )
            is_read_by_scheduler = key == "lr_scale" and loop.step_scheduler  # As timm's do.
            if not isinstance(value, str) and not is_read_by_scheduler:  # A string is only a label.
                yield (
                    f"a group has the option {key!r}, which torch's optimizer does not read and which is not "
                    "carried. If the loop sets the rate from it, say how with step_scheduler=; else delete it"
                )


def hooks(groups: Groups) -> Iterator[str]:
    if has_step_hooks(groups.optimizer):
        yield "the optimizer has step hooks, which are not carried: do the same around `update`, and check it"
    if hooked := [link.name for link, tensor in groups.all_members() if has_gradient_hooks(tensor)]:
        yield (
            f"{', '.join(hooked[:3])} has a gradient hook, which is not carried: do the same to "
            "the gradients in JAX, and check it"
        )


def summed_biases(groups: Groups) -> Iterator[str]:
    if summed := [link.name for link in groups.outer_links if link.is_added]:
        yield (
            f"the JAX cell keeps {summed[0]} and torch's other bias as one sum, so it trains differently. "
            "This optimizer takes the steps of both, but L2 weight decay sees only the sum, and any other "
            "optimizer takes one step for two. jaxgrad.nn.LSTM and jaxgrad.nn.GRU train exactly as torch's"
        )


def stepping(groups: Groups, scheduler: Scheduler, loop: Loop, options: ResumeOptions) -> Iterator[str]:
    """Signs that the loop does not step its scheduler as it will now be stepped."""
    if scheduler is None and any("initial_lr" in group for group in groups.optimizer.param_groups):
        yield "the optimizer has had a scheduler, but none was passed: its rate stays as it is now"
    if scheduler is None or is_plateau(scheduler) or loop.step_scheduler:
        return
    if fractional_epochs(scheduler) == "maybe":
        yield (
            "the scheduler is given its epochs, and they are taken to be whole: if the loop adds fractions, "
            "say how with step_scheduler= and total_steps="
        )
    kind = type(groups.optimizer).__name__
    taken = max(groups.steps(0).values(), default=0)
    stepped = position(scheduler)
    advice = (
        "It will now be stepped with every update: "
        "pass steps_per_epoch= to say how often it is (1 for always)"
    )
    into_epoch = options.get("steps_into_epoch")
    if options.get("scheduler_steps"):
        return
    if options.get("scaler") is not None and groups.counts_steps and stepped >= taken:
        return  # The scaler has skipped the other steps.
    if loop.scheduler_steps > 1:
        yield (
            f"the optimizer has taken {taken} steps and its scheduler {stepped}. It will go on with "
            f"{loop.scheduler_steps} for each update, as accelerate steps it on so many processes: pass "
            "scheduler_steps= to say how many it takes"
        )
    elif loop.steps_per_epoch is None and not groups.counts_steps:
        if stepped:
            yield f"{kind} counts no steps, so nothing shows how often its scheduler is stepped. {advice}"
    elif loop.steps_per_epoch is None and (taken > stepped or 0 < 2 * taken <= stepped):
        yield (
            f"the optimizer has taken {taken} steps and its scheduler {stepped}. {advice}, or step_scheduler="
        )
    elif into_epoch is None and (loop.steps_per_epoch or 1) > 1 and not groups.counts_steps:
        yield (
            f"{kind} counts no steps, so the run is taken to be at the start of an epoch: pass "
            "steps_into_epoch= to say where it is (0 for the start)"
        )
