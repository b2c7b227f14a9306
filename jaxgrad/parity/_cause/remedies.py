"""Finding what the user has to change at a place. Each remedy is applied before it is offered.

The narrowest one comes first. For a Flax `LayerNorm` with the wrong epsilon, the formula of torch's layer
norm would settle the difference too, but `epsilon=1e-05` is what the user wants to read.
"""

import functools

import numpy as np

from jaxgrad._bridge.flax_internals import NORM_STATISTICS
from jaxgrad.parity._cause import fixes
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.rebuilding import Rebuilder
from jaxgrad.parity._cause.search import Divergence, Search
from jaxgrad.parity._cause.trace import TorchCall, Trace, ValueId, rounding_error
from jaxgrad.parity._cause.trials import Repair, Trials
from jaxgrad.parity._judge.tolerances import FLOOR, Locating


def _torch_call(torch_trace: Trace, place: Divergence) -> TorchCall | None:
    if place.torch_id is None or not torch_trace.values[place.torch_id].has_call:
        return None
    return torch_trace.calls[torch_trace.values[place.torch_id].call_index]


# A wrong formula in a forward pass


def _epsilon(trials: Trials, call: TorchCall) -> str:
    """Give a library's norm layer the epsilon of torch's, in place of the number that it adds."""
    in_torch = fixes.epsilon_of(call)
    if in_torch is None:
        return ""
    jax_trace = trials.jax_trace
    for jax_id in trials.window[:2]:  # The sum is the root, unless torch's variance has no sketch.
        at = jax_trace.location(jax_id)
        if jax_trace.values[jax_id].action != "sum" or at is None or not at.operation.endswith("Norm"):
            continue
        for parent in jax_trace.values[jax_id].parents:
            added = jax_trace.values[parent]
            if added.sources or added.size != 1:
                continue
            if trials.agrees_with(parent, np.full(added.shape, float(in_torch))):
                keyword = "epsilon" if jax_trace.is_made_in(jax_id, "flax") else "eps"
                return f"{keyword}={in_torch}"
    return ""


def _does_call_settle_it(trials: Trials, place: Divergence, repair: Repair | None) -> bool:
    """Return whether the sides agree once torch's call stands in for JAX's. `repair` may show that."""
    assert place.torch_id is not None and place.jax_id is not None
    values = trials.torch_trace.values
    call_index = values[place.torch_id].call_index
    if trials.search.torch_graph.is_in_a_loss(place.torch_id):
        return trials.does_fix_give_torchs_result(call_index)
    if not trials.jax_trace.values[place.jax_id].is_activation:  # The call is only given a wrong table.
        return False
    if repair is not None and not place.is_reordered and values[repair.torch_id].call_index == call_index:
        return trials.starts_from_same_values(repair)
    following = trials.search.jax_graph.descendants(place.jax_id)[: Locating.WINDOW]
    on_the_line = [x for x in following if trials.jax_trace.is_same_line(place.jax_id, x)]
    return trials.works_with_result_of(call_index, on_the_line[::-1])


def _channels_to_flatten_first(trials: Trials, place: Divergence) -> int | None:
    """Return the number of channels, if the sides agree once JAX flattens a feature map as torch does."""
    assert place.jax_id is not None
    value = trials.jax_trace.values[place.jax_id]
    if not (place.is_reordered and value.is_activation) or len(value.shape) != 2 or len(value.parents) != 1:
        return None
    image = trials.jax_trace.values[value.parents[0]]
    if len(image.shape) <= 2 or image.size != value.size:
        return None
    channels_first = np.moveaxis(trials.jax_array(value.parents[0]), -1, 1)
    return image.shape[-1] if trials.agrees_with(place.jax_id, channels_first.reshape(value.shape)) else None


def with_remedy(trials: Trials, place: Divergence, repair: Repair | None) -> Divergence:
    """Return the place with the change that settles it, if one does."""
    call = _torch_call(trials.torch_trace, place)
    if call is None or place.jax_id is None or place.only_in == "JAX":
        return place
    if (channels := _channels_to_flatten_first(trials, place)) is not None:
        return place._replace(flattened_channels=channels)
    if setting := _epsilon(trials, call):
        return place._replace(fix=setting)
    fix = fixes.fix_for(call, trials.input_shapes())
    if fix and (place.only_in == "torch" or _does_call_settle_it(trials, place, repair)):
        return place._replace(fix=fix)
    return place


# Places after which there is nothing to run


def with_last_call(torch_trace: Trace, search: Search, place: Divergence) -> Divergence:
    """Only torch goes on from JAX's result. If it takes one call more, that call is all that JAX lacks."""
    call = _torch_call(torch_trace, place)
    if call is None or place.torch_id is None or not search.torch_graph.is_in_last_call(place.torch_id):
        return place
    return place._replace(fix=fixes.fix_for(call))


def with_call_of_gradient(
    torch_trace: Trace, jax_trace: JaxTrace, search: Search, place: Divergence
) -> Divergence:
    """Offer torch's call, if JAX's line computes the same result, and the fix gives torch's gradient too."""
    call = _torch_call(torch_trace, place)
    if call is None or place.torch_id is None or place.jax_id is None or place.only_in:
        return place
    graph = search.torch_graph
    results = [x for x in graph.forward_values(place.torch_id) if graph.values[x].action != "move"]
    on_the_line = functools.partial(jax_trace.is_same_line, place.jax_id)
    computed = list(filter(on_the_line, graph.partners_of(results[-1:])))
    line = search.jax_graph.ancestors(computed, on_the_line)
    if line and Rebuilder(torch_trace, jax_trace, search, line, {}).does_fix_give_gradient(place.torch_id):
        return place._replace(fix=fixes.fix_for(call))
    return place


# A right formula that is computed with too few digits


def with_exact_variance(
    jax_trace: JaxTrace, place: Divergence, results: list[ValueId], needed_gain: float
) -> Divergence:
    """Flax's norms take the variance as `mean(x**2) - mean(x)**2`, which cancels. Try them without that.

    Args:
        jax_trace: It has been evaluated in the real dtypes too.
        place: Where JAX first is less precise than torch.
        results: Those that are too imprecise.
        needed_gain: So many times smaller their error has to become.
    """
    if place.jax_id is None:
        return place
    # Only that form can become negative, and is clipped at zero.
    variances = [x for x in jax_trace.made_by("max") if jax_trace.is_made_in(x, "flax", NORM_STATISTICS)]
    if not variances:
        return place
    before = jax_trace.with_exact([], results)
    after = jax_trace.with_exact(variances, results)
    error_before = max(rounding_error(real, exact) for exact, real in before)
    error_after = max(rounding_error(real, exact) for exact, real in after)
    if error_after <= max(error_before / needed_gain, FLOOR):
        worst = max(variances, key=lambda x: jax_trace.values[x].error)
        return place._replace(fix="use_fast_variance=False", jax_id=worst)
    return place
